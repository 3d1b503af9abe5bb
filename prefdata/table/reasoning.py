"""A reply's reasoning and its answer, whether the reasoning is in a field or in tags."""

import re

from prefdata.table.conversation import Message

FIELD = "reasoning_content"
OPENING, CLOSING = "<think>", "</think>"
TAGS = {f"<{name}>": f"</{name}>" for name in ("think", "thinking", "thought", "reasoning")}
TAGS["[THINK]"] = "[/THINK]"
MAY_HOLD_A_TAG = "|".join(re.escape(opening[1:]) for opening in TAGS)

_OPENS = re.compile(rf"\s*({'|'.join(map(re.escape, TAGS))})")


def may_hold_a_tag(text: str) -> bool:
    return CLOSING in text or _OPENS.match(text) is not None


def divided(text: str, *, may_be_open: bool = True) -> tuple[str, str]:
    """The reasoning in tags with which a text starts, and the rest. Unclosed, it has no answer.

    Where a prompt ends with the opening tag, a reply has the closing one alone, if `may_be_open`.
    """
    if opening := _OPENS.match(text):
        reasoning, _, answer = text[opening.end() :].partition(TAGS[opening[1]])
        return reasoning.strip(), answer.lstrip()
    reasoning, closing, answer = text.partition(CLOSING)
    if closing and may_be_open and not _is_a_mention(reasoning, answer):
        return reasoning.strip(), answer.lstrip()
    return "", text


def _is_a_mention(before: str, after: str) -> bool:
    """Whether a closing tag between these is in code, in quotes or within a sentence."""
    is_inline = before.endswith((" ", "'", '"')) and not after.startswith("\n")
    return is_inline or OPENING in before or before.count("`") % 2 == 1


def parts_of(message: Message) -> tuple[str, str]:
    """The reasoning and the answer of an assistant's message."""
    stored = dict(message.fields).get(FIELD, "").strip() if message.fields else ""
    inline, answer = divided(message.content, may_be_open=not stored)
    return stored or inline, answer


def in_tags(reasoning: str, answer: str | None) -> str:
    """One text, which `divided` takes apart. With no `answer`, the reasoning never ended."""
    if not reasoning:
        return answer or ""
    return f"{OPENING}\n{reasoning}" + ("" if answer is None else f"\n{CLOSING}\n\n{answer}")


def with_parts(message: Message, reasoning: str, content: str) -> Message:
    """The message with this content, and this reasoning in its field."""
    fields = [(name, value) for name, value in message.fields if name != FIELD]
    return Message(message.role, content, (*fields, *([(FIELD, reasoning)] if reasoning else [])))
