"""Where servers that speak OpenAI's protocol differ: the fields they take, and how they reply."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from prefdata.table.reasoning import TAGS


class _Concession(NamedTuple):
    sign: str  # The word by which a rejection asks for it.
    replacement: str | None
    consequence: str


# The fields of ours that some servers refuse.
CONCESSIONS = {
    "max_tokens": _Concession(
        "max_completion_tokens",
        "max_completion_tokens",
        "max_completion_tokens is sent instead, which also counts the model's reasoning",
    ),
    "temperature": _Concession("temperature", None, "it samples at its own, and replies may vary"),
    "seed": _Concession("seed", None, "none is sent"),
}

_SMALLEST_CONTEXT = 512  # Context lengths, and their halves, are multiples of this.
_TOO_FEW_TO_BELIEVE = 120  # No context is so short. Some proxies report a constant.
_CHARACTERS_IN_A_TOKEN = 4.5  # More than most text has.
_WIDE = re.compile("[\u2e80-\ud7ff]")  # Chinese, Japanese and Korean, which have far fewer.


def refused_field(rejection: str, fields: Collection[str]) -> str | None:
    """The one of `fields` that a rejection is about. One that quotes the request names several."""
    named = [name for name, each in CONCESSIONS.items() if each.sign in rejection.lower()]
    return named[0] if len(named) == 1 and named[0] in fields else None


def conceded(body: Mapping[str, Any], refused: Collection[str]) -> dict[str, Any]:
    """The request for a server that refuses these fields."""
    renamed = {new: body[name] for name in refused if (new := CONCESSIONS[name].replacement)}
    return renamed | {name: value for name, value in body.items() if name not in refused}


def text_and_refusal(message: Mapping[str, Any]) -> tuple[str, bool]:
    """Content may be a list of parts, among which the model's reasoning has types of its own."""
    content = message.get("content") or ""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    text = "".join(part["text"] for part in parts if part["type"] == "text")
    return text, bool(message.get("refusal")) or any(part["type"] == "refusal" for part in parts)


def after_reasoning(reply: str, request: str) -> str:
    """The reply without the reasoning that it opens with. Reasoning that never ends leaves none."""
    for opening, closing in TAGS.items():
        if reply.lstrip().startswith(opening):
            return reply.partition(closing)[2]
    # Some templates write the opening tag themselves. But a tag from the request may be a quote.
    thought, closing, answer = reply.partition("</think>")
    return answer if closing and "<think>" not in thought and closing not in request else reply


def was_cut(messages: Sequence[Mapping[str, str]], counted: int) -> bool:
    """Whether a server that `counted` these prompt tokens can have read only a part of them.

    Ollama cuts a prompt to its context length or to half of that, give or take a few tokens, and
    reports no error. We lack its tokenizer, but none of them gives fewer tokens than words.
    """
    text = " ".join(message["content"] for message in messages)
    fewest = len(text.split())
    is_round = counted > _SMALLEST_CONTEXT - 4 and (counted + 4) % _SMALLEST_CONTEXT <= 8
    likely = max(fewest, len(text) / _CHARACTERS_IN_A_TOKEN, len(_WIDE.findall(text)) / 1.5)
    return _TOO_FEW_TO_BELIEVE < counted < (likely if is_round else 0.9 * fewest)
