"""A chat template as plain data, from a tokenizer or from a file that the user names."""

import ast
import contextlib
import datetime
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

from prefdata.errors import PrefdataError, require

# What a template that prints today's date is told, so that tomorrow gives the same ids.
TEMPLATE_DATE = "2025-01-01"
NO_TEMPLATE = "none"
ARGUMENTS = "chat_template_kwargs"  # TRL's name for a column of them, and ours for the setting.
Reasoning = Literal["auto", "template", "keep", "drop"]

_VERBATIM_MARK = "{#- `--chat-template none`"
_WRAP_START = "{#- This model scores a reply without its ending. -#}{% set chat %}\n"
_WRAP_END = "{%+ endset %}"
# `apply_chat_template` takes these itself, and shows no template what a user gave for them.
_NOT_VARIABLES = {
    *("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template"),
    "tokenize",
}


@dataclass(frozen=True, repr=False)
class ChatTemplate:
    name: str  # Of its file or its tokenizer.
    text: str
    for_tools: str | None  # Used instead for chats that define tools.
    date: str
    special_tokens: tuple[tuple[str, str], ...]
    added_tokens: tuple[tuple[str, bool], ...]  # (text, whether special)
    arguments: str = "{}"  # Further variables, as JSON.
    reasoning: Reasoning = "auto"

    def __post_init__(self) -> None:
        try:
            datetime.datetime.fromisoformat(self.date)
        except ValueError as error:
            raise PrefdataError(f"Write the date {self.date!r} as YYYY-MM-DD.") from error

    @property
    def is_verbatim(self) -> bool:
        return is_verbatim(self.text)

    @property
    def moves_reasoning(self) -> bool:
        """Whether a reply is rearranged before the template sees it."""
        return self.reasoning in ("keep", "drop")

    def terms(self) -> dict[str, Any]:
        """What else decides the text. `chat_template_of` reads it."""
        return {ARGUMENTS: json.loads(self.arguments), "reasoning": self.reasoning}


def is_verbatim(template_text: str) -> bool:
    return template_text.startswith(_VERBATIM_MARK)


def without_ending(template_text: str, ending: str) -> str:
    """The template, changed to leave `ending` off the last reply. `with_ending` undoes that."""
    literal = json.dumps(ending, ensure_ascii=False)
    return (
        _WRAP_START
        + template_text.removesuffix("\n")  # Jinja drops it at the end of a template.
        + _WRAP_END
        + f"{{{{- chat if add_generation_prompt else chat.removesuffix({literal}) -}}}}"
        + ("\n" if template_text.endswith("\n") else "")
    )


def with_ending(template_text: str) -> str:
    if not template_text.startswith(_WRAP_START):
        return template_text
    body = template_text.removeprefix(_WRAP_START).rpartition(_WRAP_END)[0]
    return body + ("\n" if template_text.endswith("\n") else "")


def arguments_in(value: Any) -> dict[str, Any]:
    """Template arguments, from an object or its JSON. Tables give a null for an absent one."""
    given = _parsed(value or "null") if isinstance(value, str) else value
    if not isinstance(given, Mapping | None):
        raise ValueError("it is not an object")
    arguments = {name: each for name, each in (given or {}).items() if each is not None}
    if taken := arguments.keys() & _NOT_VARIABLES:
        raise ValueError(f"`{min(taken)}` is not a variable that can be set")
    return arguments


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(text)  # As pandas writes a dict to CSV.
        raise error


def arguments_json(value: Any) -> str:
    try:
        return json.dumps(dict(sorted(arguments_in(value).items())), ensure_ascii=False)
    except (ValueError, TypeError) as error:
        raise PrefdataError(
            f"Cannot use {value!r} as {ARGUMENTS}: {error}. Give a JSON object, as in "
            """--chat-template-kwargs '{"enable_thinking": false}'."""
        ) from error


@runtime_checkable
class LoadedTokenizer(Protocol):
    """What `transformers.AutoTokenizer.from_pretrained` returns."""

    name_or_path: str
    added_tokens_decoder: Any


def template_facts(tokenizer: Any) -> dict[str, Any]:
    """What rendering needs of a tokenizer that transformers has loaded, as JSON."""
    templates, added = tokenizer.chat_template or {}, sorted(tokenizer.added_tokens_decoder.items())
    roles = tokenizer.special_tokens_map.items()
    return {
        "templates": templates if isinstance(templates, dict) else {"default": templates},
        "special_tokens": {role: text for role, text in roles if isinstance(text, str)},
        "added_tokens": [(token.content, token.special) for _, token in added],
    }


def chat_template_of(facts: Mapping[str, Any], name: str, date: str) -> ChatTemplate:
    require(
        "default" in facts["templates"],
        f"The tokenizer {name} has no chat template. Pass --chat-template with a Jinja file, "
        "--chat-template plain for `User:` and `Assistant:` turns, or --chat-template none to take "
        "the text as it is.",
    )
    return ChatTemplate(
        name=name,
        text=with_ending(facts["templates"]["default"]),
        for_tools=with_ending(facts["templates"].get("tool_use", "")) or None,
        date=date,
        special_tokens=tuple(sorted(facts["special_tokens"].items())),
        added_tokens=tuple((text, special) for text, special in facts["added_tokens"]),
        arguments=arguments_json(facts.get(ARGUMENTS)),
        reasoning=facts.get("reasoning") or ChatTemplate.reasoning,
    )


def read_template(path: str, adds_bos: Callable[[], bool]) -> str:
    """`adds_bos` says whether the tokenizer starts a plain text with its BOS."""
    if path in ("plain", NO_TEMPLATE):
        text = resources.files("prefdata.tokens").joinpath(f"{path}.jinja").read_text("utf-8")
        if is_verbatim(text):
            mark, _, body = text.partition("\n")
            return f"{mark}\n{{%- set add_bos = add_bos | default({adds_bos()}) -%}}\n{body}"
        return text
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise PrefdataError(
            f"Cannot read the chat template {path[:200]}: {getattr(error, 'strerror', error)}. "
            "Name a UTF-8 Jinja file, `plain` or `none`."
        ) from error
