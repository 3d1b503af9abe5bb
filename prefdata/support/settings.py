"""Settings as dataclasses. A field is at once a flag, a recipe key and a keyword in Python."""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from prefdata.errors import PrefdataError, require, require_choice, suggestion

T = TypeVar("T")

REQUIRED: Any = dataclasses.MISSING


class Setting(NamedTuple):
    default: Any
    help: str
    key: str = ""  # In recipes, and with hyphens as a flag. By default, the field's name.
    group: str | None = None
    metavar: str | None = None
    positional: bool = False
    choices: Collection[Any] = ()  # By default, those of a `Literal` type.
    hint: Any = None


def setting(default: Any, help: str, **details: Any) -> Any:
    """A field of a dataclass of settings. `details` are the other fields of `Setting`."""
    return dataclasses.field(default=default, metadata={"flag": Setting(default, help, **details)})


def like(settings: type[Any], name: str, **changes: Any) -> Any:
    """A field with the default and help of another class's."""
    original = settings.__dataclass_fields__[name].metadata["flag"]
    return setting(**original._replace(**changes)._asdict())


def included(prefix: str = "", *, group: str | None = None) -> Any:
    """A field whose type is another class of settings, and whose flags are that class's.

    If its type allows None, it is None unless one of those flags is given.
    """
    return dataclasses.field(default=None, metadata={"prefix": prefix, "group": group})


@dataclasses.dataclass(frozen=True)
class CheckedChoices:
    """Settings that users also give from Python, where no parser has checked a `Literal`."""

    def __post_init__(self) -> None:
        for name, hint in _hints(type(self)).items():
            value, kind = getattr(self, name), first_type(hint)
            if typing.get_origin(kind) is tuple:  # A lone text would be taken for its letters.
                object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(value))
            elif typing.get_origin(kind) is Literal and (value or kind is hint):
                require_choice(f"value for {name}:", value, typing.get_args(kind))


def part_of(combined: Any, settings: type[T]) -> T:
    """The settings of one of the classes that `combined` inherits from."""
    return settings(**{name: getattr(combined, name) for name in _hints(settings)})


def settings_of(
    settings: type[Any], prefix: str = "", group: str | None = None
) -> dict[str, Setting]:
    """Each key of a class and of those that it includes. Fields with one key get one value."""
    found: dict[str, Setting] = {}
    hints = _hints(settings)
    for field in dataclasses.fields(settings):
        hint, facts = hints[field.name], field.metadata
        if own := facts.get("flag"):
            key = own.key or prefix + field.name
            found.setdefault(key, own._replace(key=key, group=own.group or group, hint=hint))
        elif facts:
            inner = settings_of(first_type(hint), facts["prefix"], facts["group"] or group)
            found |= {key: each for key, each in inner.items() if key not in found}
    return found


def values_of(settings: Any, prefix: str = "") -> dict[str, Any]:
    """The value of each key, in settings that are filled in."""
    values: dict[str, Any] = {}
    for field in dataclasses.fields(settings):
        value, facts = getattr(settings, field.name), field.metadata
        if own := facts.get("flag"):
            values.setdefault(own.key or prefix + field.name, value)
        elif facts and value:
            values = values_of(value, facts["prefix"]) | values
    return values


def changed_keys(settings: Any) -> list[str]:
    """The keys whose values are not their defaults."""
    known = settings_of(type(settings))
    return [key for key, value in values_of(settings).items() if value != _default(known[key])]


def convert(values: Mapping[str, Any], settings: type[T], place: str) -> T:
    """Check each value's key and type, and then whatever `settings` itself checks."""
    import msgspec

    known, typed = settings_of(settings), {}
    for key, value in values.items():
        require(key in known, f"{place}: unknown key {key!r}. {suggestion(key, known)}")
        hint = known[key].hint
        if typing.get_origin(first_type(hint)) is tuple and isinstance(value, str):
            value = [value]
        is_unset = value is None and type(None) in typing.get_args(hint)
        is_table = isinstance(value, dict) and takes_a_table(hint)
        try:
            typed[key] = value if is_unset or is_table else msgspec.convert(value, first_type(hint))
        except msgspec.ValidationError as error:
            problem = str(error).partition(" - at `$")[0]
            remedy = "Correct that value"
            if typing.get_origin(kind := first_type(hint)) is Literal:
                remedy = f"Choose from: {', '.join(map(str, typing.get_args(kind)))}"
            raise PrefdataError(f"{place}: {problem} for `{key}`. {remedy}.") from error
    return filled(settings, typed)


def filled(settings: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    arguments, hints = {}, _hints(settings)
    for field in dataclasses.fields(settings):  # type: ignore[arg-type]
        hint, facts = hints[field.name], field.metadata
        if own := facts.get("flag"):
            arguments[field.name] = values.get(own.key or prefix + field.name, _default(own))
        elif facts:
            inner = first_type(hint)
            if inner is hint or values.keys() & settings_of(inner, facts["prefix"]):
                arguments[field.name] = filled(inner, values, facts["prefix"])
    return settings(**arguments)


def _default(setting: Setting) -> Any:
    return None if setting.default is REQUIRED else setting.default


def listed(given: str | Sequence[Any]) -> list[str]:
    """The items of a flag that may be repeated, or hold several with commas between them."""
    texts = [given] if isinstance(given, str) else map(str, given)
    return [item.strip() for text in texts for item in text.split(",") if item.strip()]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


_type_hints: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


def _hints(settings: type[Any]) -> dict[str, Any]:
    hints = _type_hints(settings)
    return {field.name: hints[field.name] for field in dataclasses.fields(settings)}


def first_type(hint: Any) -> Any:
    """Of a union, the first type: the one that a flag or a recipe gives."""
    return alternatives(hint)[0]


def takes_a_table(hint: Any) -> bool:
    return any(typing.get_origin(kind) is Mapping for kind in typing.get_args(hint))


def alternatives(hint: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
    return typing.get_args(hint) if is_union else (hint,)
