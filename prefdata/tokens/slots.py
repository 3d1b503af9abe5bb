"""Placeholders for a chat's values, and the conditions under which real ones may replace them."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jinja2

# Any escaping, quoting or change of case spoils a placeholder, and its core then stands alone.
_CORE = "prefdataslot"
PLACEHOLDER = re.compile(f'\ue000"{_CORE}([0-9]+)"\ue001')


def placeholder(index: int) -> str:
    return f'\ue000"{_CORE}{index}"\ue001'


@dataclass
class Conditions:
    """What a non-empty text must be like for the template to treat it as it did a placeholder."""

    obstacle: str | None = None  # What the template does that no text is safe from.
    trimmed: bool = False
    shortest: int = 1
    absent: set[str] = field(default_factory=set)
    not_first: set[str] = field(default_factory=set)  # Characters.
    not_last: set[str] = field(default_factory=set)
    values: int | None = None  # How many placeholders there are, if texts may be made of them.
    made: list[Callable[[list[Any]], str]] = field(default_factory=list)  # Numbered after those.

    def written(self, value: Any, write: Callable[[Any], str]) -> str:
        """A new placeholder, for what `write` will make of the real value."""
        if self.values is None:
            return write(value)
        blank = _filled(value, [""] * (self.values + len(self.made)))
        if holds_placeholder(text := write(blank)):
            self.obstacle = self.obstacle or "alters"
        if text == write(_filled(value, ["x"] * (self.values + len(self.made)))):
            return text
        last: list[Any] = [None, ""]  # A pair's chats share their objects, and pairs their tools.

        def make(values: list[Any]) -> str:
            if (real := _filled(value, values)) is not last[0]:
                last[:] = real, write(real)
            return str(last[1])

        self.made.append(make)
        return placeholder(self.values + len(self.made) - 1)

    def texts_from(self, values: list[Any]) -> list[Any] | None:
        """What stands for each placeholder, if all of it is allowed."""
        if self.obstacle:
            return None
        for make in self.made:
            values.append(make(values))
        return values if all(self.allow(each) for each in values if type(each) is str) else None

    def allow(self, text: str) -> bool:
        if len(text) < self.shortest or text[0] in self.not_first or text[-1] in self.not_last:
            return False
        if self.trimmed and (text[0].isspace() or text[-1].isspace()):
            return False
        # Finding one character is ten times as fast, and mostly settles it.
        return not any(needle[0] in text and needle in text for needle in self.absent)

    def allow_each(self, texts: list[str]) -> list[bool]:
        return list(map(bool if self == _NONE else self.allow, texts))


_NONE = Conditions()


class Unseen(Mapping[str, Any]):
    """The placeholder for an object that is not empty. A template may only write it as JSON."""

    def __init__(self, number: int, conditions: Conditions) -> None:
        self._number, self._conditions = number, conditions

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return _CORE

    def _look(self, *_: Any) -> Any:
        self._conditions.obstacle = "looks into"
        raise TypeError

    __getitem__ = __iter__ = __len__ = _look


def _filled(value: Any, values: list[Any]) -> Any:
    if isinstance(value, str):
        return PLACEHOLDER.sub(lambda found: values[int(found[1])], value)
    if isinstance(value, Unseen):
        return values[value._number]
    if isinstance(value, dict):
        return {_filled(key, values): _filled(each, values) for key, each in value.items()}
    return [_filled(each, values) for each in value] if isinstance(value, list | tuple) else value


def as_format_string(rendered: str) -> str | None:
    """Turn placeholders into `{0}`, `{1}`, ...; None if the template altered one."""
    escaped = PLACEHOLDER.sub(r"{\1}", rendered.replace("{", "{{").replace("}", "}}"))
    return None if _CORE in escaped.lower() else escaped


def holds_placeholder(value: Any) -> bool:
    if isinstance(value, str):
        return _CORE in value.lower()
    if isinstance(value, Mapping):
        return any(map(holds_placeholder, [*value, *value.values()]))
    if isinstance(value, list | tuple):
        return any(map(holds_placeholder, value))
    # A generator cannot be looked into without using it up, so assume the worst.
    return isinstance(value, Iterable) and not isinstance(value, range | jinja2.Undefined)
