"""Render chats of one shape by filling in what the template made of the first.

A chat's shape is all of it but its values: the roles, the space and reasoning tags around each
text, and as much of the tools and tool calls as the template looks into.
"""

import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from prefdata.table.conversation import Conversation, Message
from prefdata.table.reasoning import FIELD, TAGS
from prefdata.tokens.slots import (
    Conditions,
    Unseen,
    as_format_string,
    holds_placeholder,
    placeholder,
)

_SHAPES_KEPT, _PARTS_KEPT = 4096, 64
_SEEN_BEFORE_LEARNING = 2  # Learning costs several renderings, and many shapes never come again.
_OPENING = re.compile(rf"\s*(?:({'|'.join(map(re.escape, TAGS))})\s*)?")
_CLOSING = TAGS["<think>"]
# Each try leaves more in the shape. Many chats may share a system text.
_OBJECTS, _NAMES = ("tools", "arguments"), ("id", "tool_call_id", "name")
_TRIES, _TRIES_WITH_TOOLS = ((), ("system",)), ((), _OBJECTS, (*_OBJECTS, *_NAMES, "system"))

Kept = tuple[str, ...]
# Renders messages and tools under a watch, which adds to the conditions.
Watched = Callable[[Conditions, list[dict[str, Any]], Any], str]


class _Slots(NamedTuple):
    """What to put in place of a stretch of prose, and of a whole object."""

    prose: Callable[[str], str]
    whole: Callable[[Any], Any]


class KnownShapes:
    def __init__(self, as_dict: Callable[[Message], dict[str, Any]]) -> None:
        self._as_dict = as_dict
        self._known: dict[Hashable, tuple[str, Conditions]] = {}
        self._seen: Counter[Hashable] = Counter()
        self._apart = functools.lru_cache(_PARTS_KEPT)(self._taken_apart)  # Sides share a prompt.

    def fill(
        self, chat: Conversation, tools: str | None, setting: Hashable, watched: Watched
    ) -> str | None:
        """The rendered chat, or None if the template itself must see it."""
        parts = (tools, *chat) if tools else chat
        for kept in _TRIES_WITH_TOOLS if tools or any(each.fields for each in chat) else _TRIES:
            apart = [self._apart(part, kept) for part in parts]
            key = (setting, kept, *[shape for shape, _ in apart])
            if (known := self._known.get(key)) is None:
                if not self._is_common(key):
                    return None
                known = self._known[key] = self._learn(chat, tools, kept, watched)
                if holds_placeholder(key):
                    known[1].obstacle = "alters"
            pattern, conditions = known
            texts = conditions.texts_from([value for _, own in apart for value in own])
            if texts is not None:
                return pattern.format(*texts)
        return None

    def _is_common(self, key: Hashable) -> bool:
        if len(self._seen) > _SHAPES_KEPT:
            self._seen.clear()
            self._known.clear()
        self._seen[key] += 1
        return self._seen[key] > _SEEN_BEFORE_LEARNING

    def _taken_apart(self, part: Message | str, kept: Kept) -> tuple[str, list[Any]]:
        values: list[Any] = []

        def take(value: Any) -> Any:
            values.append(value)
            return "\0" if isinstance(value, str) else ...

        return repr(self._with_slots(part, kept, _Slots(take, take))), values

    def _learn(
        self, chat: Conversation, tools: str | None, kept: Kept, watched: Watched
    ) -> tuple[str, Conditions]:
        numbers, conditions = itertools.count(), Conditions()
        slots = _Slots(
            lambda _: placeholder(next(numbers)), lambda _: Unseen(next(numbers), conditions)
        )
        shown = self._with_slots(tools, kept, slots) if tools else None
        messages = [self._with_slots(message, kept, slots) for message in chat]
        conditions.values = next(numbers)
        try:
            pattern = as_format_string(watched(conditions, messages, shown))
        except Exception:  # Plain Jinja then meets the fault, and reports it for each row.
            pattern = None
        if pattern is None:
            conditions.obstacle = conditions.obstacle or "alters"
        return pattern or "", conditions

    def _with_slots(self, part: Message | str, kept: Kept, slots: _Slots) -> Any:
        """A message, or the tools, as the template is given them."""
        if isinstance(part, str):
            tools = json.loads(part)
            is_whole = "tools" not in kept and isinstance(tools, list)
            return [_whole(tool, slots) for tool in tools] if is_whole else tools
        role, content, fields = part
        content = content if role in kept else _text(content, slots)
        fields = tuple((k, _text(v, slots) if k == FIELD else v) for k, v in fields)
        shown = self._as_dict(Message(role, content, fields))
        for name in ("name", "tool_call_id", "tool_calls") if fields else ():
            if name in shown:
                shown[name] = _within(name, shown[name], kept, slots)
        return shown


def _whole(value: Any, slots: _Slots) -> Any:
    return slots.whole(value) if value and isinstance(value, dict) else value


def _within(name: str, value: Any, kept: Kept, slots: _Slots) -> Any:
    if isinstance(value, str):
        return value if name == "type" or (name in _NAMES and name in kept) else _text(value, slots)
    if isinstance(value, list):
        return [_within(name, each, kept, slots) for each in value]
    if isinstance(value, dict) and (name != "arguments" or name in kept):
        return {key: _within(key, each, kept, slots) for key, each in value.items()}
    return _whole(value, slots)


def _text(text: str, slots: _Slots) -> str:
    opening = _OPENING.match(text)
    assert opening
    start, closing = opening.end(), TAGS.get(opening[1], _CLOSING)
    parts = text[start:].split(closing, 1) if closing[0] in text else [text[start:]]
    for number, part in enumerate(parts):
        if core := part.strip():
            before = len(part) - len(part.lstrip())
            parts[number] = part[:before] + slots.prose(core) + part[before + len(core) :]
    return opening[0] + closing.join(parts)
