"""Render chats of one shape by filling in what the template made of the first.

A chat's shape is all of it but its prose: the roles, the space and reasoning tags around each text,
the tools and the tool calls.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Hashable

from prefdata.table.conversation import Conversation, Message
from prefdata.table.reasoning import FIELD, TAGS
from prefdata.tokens.splice import Conditions, as_format_string, holds_placeholder, placeholder

_SHAPES_KEPT = 4096
_SEEN_BEFORE_LEARNING = 2  # Learning costs several renderings, and many shapes never come again.
_OPENING = re.compile(rf"\s*(?:({'|'.join(map(re.escape, TAGS))})\s*)?")
_CLOSING = TAGS["<think>"]

Around = tuple[
    str, ...
]  # What precedes each stretch of prose in a text, and what follows the last.
# Renders placeholders under a watch, which adds to the conditions.
Watched = Callable[[Conditions, Conversation], str]


class KnownShapes:
    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[str, Conditions]] = {}
        self._seen: Counter[Hashable] = Counter()

    def fill(self, chat: Conversation, setting: Hashable, watched: Watched) -> str | None:
        """The rendered chat, or None if the template itself must see it."""
        text = self._fill(chat, setting, watched, None)
        if text is None and chat and chat[0].role == "system":  # Which many chats may share.
            return self._fill(chat, setting, watched, "system")
        return text

    def _fill(
        self, chat: Conversation, setting: Hashable, watched: Watched, role_in_shape: str | None
    ) -> str | None:
        prose: list[str] = []
        shape = tuple(
            (
                role,
                (content,) if role == role_in_shape else _taken_apart(content, prose),
                _fields_apart(fields, prose) if fields else (),
            )
            for role, content, fields in chat
        )
        key = (shape, setting)
        if (known := self._known.get(key)) is None:
            if len(self._seen) > _SHAPES_KEPT:
                self._seen.clear()
                self._known.clear()
            self._seen[key] += 1
            if self._seen[key] <= _SEEN_BEFORE_LEARNING:
                return None
            known = self._known[key] = _learn(shape, setting, watched)
        pattern, conditions = known
        if conditions.obstacle or not all(map(conditions.allow, prose)):
            return None
        return pattern.format(*prose)


def _taken_apart(text: str, prose: list[str]) -> Around:
    opening = _OPENING.match(text)
    assert opening
    around, start = [opening[0]], opening.end()
    closing = TAGS.get(opening[1], _CLOSING)
    parts = text[start:].split(closing, 1) if closing[0] in text else [text[start:]]
    for number, part in enumerate(parts):
        rest = part.lstrip()
        around[-1] += closing * number + part[: len(part) - len(rest)]
        if core := rest.rstrip():
            prose.append(core)
            around.append(rest[len(core) :])
    return tuple(around)


def _fields_apart(
    fields: tuple[tuple[str, str], ...], prose: list[str]
) -> tuple[tuple[str, Around], ...]:
    return tuple((k, _taken_apart(v, prose) if k == FIELD else (v,)) for k, v in fields)


def _learn(
    shape: tuple[tuple[str, Around, tuple[tuple[str, Around], ...]], ...],
    setting: Hashable,
    watched: Watched,
) -> tuple[str, Conditions]:
    numbers, conditions = itertools.count(), Conditions()

    def text(around: Around) -> str:
        return around[0] + "".join(placeholder(next(numbers)) + each for each in around[1:])

    chat = tuple(
        Message(role, text(content), tuple((name, text(value)) for name, value in fields))
        for role, content, fields in shape
    )
    try:
        pattern = as_format_string(watched(conditions, chat))
    except Exception:  # Plain Jinja then meets the fault, and reports it for each row.
        pattern = None
    if pattern is None or holds_placeholder((shape, setting)):
        conditions.obstacle = conditions.obstacle or "alters"
    return pattern or "", conditions
