"""The one way to name a value of a row: a column, a path into it, or several of those."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from prefdata.io.limits import BadRow
from prefdata.io.values import decoded

_INDEX = re.compile(r"-?\d+")
_SLICE = re.compile(r"(-?\d+)?:(-?\d+)?")
_BRACKETS = re.compile(r"\[([-\d:*]*)\]")


@dataclass(frozen=True)
class Field:
    column: str
    keys: tuple[str, ...] = ()  # Each is a name, several as `a|b`, an index or a slice.
    # After `*`, the keys apply to each item of a list.
    others: tuple["Field", ...] = ()  # With these, the value is a list of all of their values.

    @cached_property
    def name(self) -> str:
        """As `--column` takes it."""
        return ",".join(".".join((part.column, *part.keys)) for part in self.parts)

    @cached_property
    def parts(self) -> tuple["Field", ...]:
        return (Field(self.column, self.keys), *self.others) if self.others else (self,)

    @property
    def own_name(self) -> str:
        return self.keys[-1] if self.keys else self.column

    def child(self, key: str) -> "Field":
        return Field(self.column, (*self.keys, key))

    def value_in(self, record: Mapping[str, Any]) -> Any:
        """None where the path leads nowhere."""
        if self.others:
            return [part.value_in(record) for part in self.parts]
        return _at(record.get(self.column), self.keys, self.column)


@lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip("\ufeff \t\xa0").casefold())


def find_field(name: str, columns: Iterable[str]) -> Field | None:
    """Find a column by its exact name, else whatever its case, else read the name as a path."""
    columns = list(columns)
    if name in columns:
        return Field(name)
    alike = [column for column in columns if plain_name(column) == plain_name(name)]
    if len(alike) > 1:
        raise BadRow(
            f"the columns {alike[0]!r} and {alike[1]!r} could both be `{name}`. Rename one"
        )
    if alike:
        return Field(alike[0])
    if "," in name:
        parts = [field for part in name.split(",") if (field := find_field(part, columns))]
        is_whole = len(parts) > name.count(",")
        return Field(parts[0].column, parts[0].keys, tuple(parts[1:])) if is_whole else None
    outer, dot, inner = _BRACKETS.sub(r".\1", name).partition(".")
    found = find_field(outer, columns) if dot else None
    # A name reaches into each item of a list by itself.
    keys = tuple(filter(None, re.sub(r"\*(?!\.+-?\d)", "", inner).split(".")))
    return found and Field(found.column, keys)


def _at(value: Any, keys: tuple[str, ...], column: str) -> Any:
    for place, key in enumerate(keys):
        if isinstance(value, str) and value[:1] in ("{", "["):
            value = decoded(value, f"`{column}`")
        if key == "*" and isinstance(value, list):
            return [_at(item, keys[place + 1 :], column) for item in value]
        value = _step(value, key, column)
    return value


def _step(value: Any, key: str, column: str) -> Any:
    if isinstance(value, dict):
        found = (value.get(name) for name in (key, *key.split("|")))
        return next((child for child in found if child is not None), None)
    if not isinstance(value, list):
        return None
    if _INDEX.fullmatch(key):
        return value[int(key)] if -len(value) <= int(key) < len(value) else None
    if ends := _SLICE.fullmatch(key):
        return value[slice(*(int(end) if end else None for end in ends.groups()))]
    return [_at(item, (key,), column) for item in value]
