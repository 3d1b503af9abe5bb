"""Settings as dataclasses. A field is at once a flag, a recipe key and a keyword in Python."""

import argparse
import contextlib
import dataclasses
import functools
import inspect
import json
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Concatenate, Literal, NamedTuple, ParamSpec, TypeVar

from prefdata.errors import PrefdataError, require, require_choice, suggestion
from prefdata.support.arguments import alternatives, checked

T = TypeVar("T")
First = TypeVar("First")
Result = TypeVar("Result")
Fields = ParamSpec("Fields")

# One recipe can hold a table for each command. Keys outside any table belong to the command run.
RECIPE_TABLES = ("prepare", "fit", "sft", "evalset", "score", "generate", "judge", "report")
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
            value, kind = getattr(self, name), _plain(hint)
            if typing.get_origin(kind) is tuple:  # A lone text would be taken for its letters.
                object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(value))
            elif typing.get_origin(kind) is Literal and (value or kind is hint):
                require_choice(f"value for {name}:", value, typing.get_args(kind))


def takes(
    settings: Callable[Fields, T],
) -> Callable[[Callable[[First, T], Result]], Callable[Concatenate[First, Fields], Result]]:
    """Let a function of a value and a dataclass of settings take the fields as its arguments."""

    def decorate(
        function: Callable[[First, T], Result],
    ) -> Callable[Concatenate[First, Fields], Result]:
        def call(*args: Any, **keywords: Any) -> Result:
            given = signature.bind(*args, **keywords).arguments
            return function(given.pop(first.name), make(**given))

        make: Callable[..., T] = settings
        own, fields = inspect.signature(function), inspect.signature(settings).parameters
        first = next(iter(own.parameters.values()))
        signature = own.replace(parameters=[first, *fields.values()])
        functools.update_wrapper(
            call, function, ("__module__", "__name__", "__qualname__", "__doc__")
        )
        vars(call)["__signature__"] = signature
        return explained_by(settings)(call)

    return decorate


def explained_by(
    settings: Any,
) -> Callable[[Callable[Fields, Result]], Callable[Fields, Result]]:
    """Check a function's arguments, and add the help of those that are settings to its own."""

    def decorate(function: Callable[Fields, Result]) -> Callable[Fields, Result]:
        own = inspect.signature(function).parameters
        helps = (
            f"\n{field.name}: {field.metadata['flag'].help}"
            for field in dataclasses.fields(settings)
            if field.metadata and field.name in own
        )
        function.__doc__ = f"{inspect.getdoc(function)}\n{''.join(helps)}"
        return checked(function)

    return decorate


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
            inner = settings_of(_plain(hint), facts["prefix"], facts["group"] or group)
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
    return [key for key, value in values_of(settings).items() if value != known[key].default]


def add_commands(parser: argparse.ArgumentParser, commands: Mapping[str, type[Any]]) -> None:
    """Give `parser` a command for each class of settings, which its docstring describes."""
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, settings in commands.items():
        # A prefix that names a flag today could name two tomorrow.
        about = settings.__doc__
        command = subparsers.add_parser(name, allow_abbrev=False, help=about, description=about)
        groups: dict[str | None, Any] = {None: command}
        for key, each in settings_of(settings).items():
            if each.group not in groups:
                groups[each.group] = command.add_argument_group(each.group)
            groups[each.group].add_argument(key if each.positional else flag(key), **_options(each))
        if name in ("prepare", "fit"):
            command.add_argument("--recipe", metavar="FILE", help="TOML settings; flags win")


def load(settings: type[T], arguments: argparse.Namespace) -> T:
    """Fill `settings` from parsed flags, over the recipe that they name, over the defaults."""
    recipe, keys = getattr(arguments, "recipe", None), settings_of(settings)
    values = _recipe_values(recipe, arguments.command, keys) if recipe else {}
    flags = {key: value for key, value in vars(arguments).items() if key in keys}
    # --no-poet also sets aside the recipe's `poet_eos`, which would be refused as idle.
    switched_off = tuple(f"{key}_" for key, value in flags.items() if value is False)
    values = {key: value for key, value in values.items() if not key.startswith(switched_off)}
    return convert(values | flags, settings, recipe or "Settings")


def convert(values: Mapping[str, Any], settings: type[T], place: str) -> T:
    """Check each value's key and type, and then whatever `settings` itself checks."""
    import msgspec

    known, typed = settings_of(settings), {}
    for key, value in values.items():
        require(key in known, f"{place}: unknown key {key!r}. {suggestion(key, known)}")
        hint = known[key].hint
        if typing.get_origin(_plain(hint)) is tuple and isinstance(value, str):
            value = [value]
        is_unset = value is None and type(None) in typing.get_args(hint)
        is_table = isinstance(value, dict) and _takes_a_table(hint)
        try:
            typed[key] = value if is_unset or is_table else msgspec.convert(value, _plain(hint))
        except msgspec.ValidationError as error:
            problem = str(error).partition(" - at `$")[0]
            raise PrefdataError(f"{place}: {problem} for `{key}`. Correct that value.") from error
    return _filled(settings, typed, "")


def _filled(settings: type[T], values: Mapping[str, Any], prefix: str) -> T:
    arguments, hints = {}, _hints(settings)
    for field in dataclasses.fields(settings):  # type: ignore[arg-type]
        hint, facts = hints[field.name], field.metadata
        if own := facts.get("flag"):
            default = None if own.default is REQUIRED else own.default
            arguments[field.name] = values.get(own.key or prefix + field.name, default)
        elif facts:
            inner = _plain(hint)
            if inner is hint or values.keys() & settings_of(inner, facts["prefix"]):
                arguments[field.name] = _filled(inner, values, facts["prefix"])
    return settings(**arguments)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def spelled(settings: Iterable[Setting], values: Mapping[str, Any]) -> list[str]:
    """The command-line words that give these values to these settings."""
    words = []
    for each in sorted(settings, key=lambda each: not each.positional):
        value = values.get(each.key, ())
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, bool):
                words.append(flag(each.key if item else f"no_{each.key}"))
            elif each.positional:
                words.append(str(item))
            elif isinstance(item, Mapping):
                words += [flag(each.key), json.dumps(item, ensure_ascii=False)]
            elif str(item).startswith("-"):
                words.append(f"{flag(each.key)}={item}")
            else:
                words += [flag(each.key), str(item)]
    return words


def read_recipe(path: str) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise PrefdataError(f"Cannot read the recipe {path}: {error.strerror}.") from error
    except ValueError as error:
        raise PrefdataError(f"{path} is not valid TOML: {error}. Correct it there.") from error


def table_of(document: Mapping[str, Any], table: str, place: str) -> dict[str, Any]:
    """A table of a recipe, whose keys may be spelled as flags are."""
    own = document.get(table, {})
    require(isinstance(own, dict), f"{place}: {table!r} must be a table, written [{table}].")
    return {key.replace("-", "_"): value for key, value in own.items()}


def _recipe_values(path: str, table: str, known: Collection[str]) -> dict[str, Any]:
    document = read_recipe(path)
    require(
        "models" not in document,
        f"{path} describes several models. Run it with `prefdata-train run {path} --out DIR`.",
    )
    loose = {key: value for key, value in document.items() if key not in RECIPE_TABLES}
    for key, value in loose.items():
        if isinstance(value, dict) and key.replace("-", "_") not in known:
            raise PrefdataError(f"{path}: unknown table [{key}]. {suggestion(key, RECIPE_TABLES)}")
    return table_of({table: loose}, table, path) | table_of(document, table, path)


_type_hints: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


def _hints(settings: type[Any]) -> dict[str, Any]:
    hints = _type_hints(settings)
    return {field.name: hints[field.name] for field in dataclasses.fields(settings)}


def _plain(hint: Any) -> Any:
    """Of a union, the first type: the one that a flag or a recipe gives."""
    return alternatives(hint)[0]


def _takes_a_table(hint: Any) -> bool:
    return any(typing.get_origin(kind) is Mapping for kind in typing.get_args(hint))


def _options(each: Setting) -> dict[str, Any]:
    """For argparse. Flags that the user omits stay out of the result."""
    hint = _plain(each.hint)
    shown = hint is not bool and each.default not in (None, (), "", REQUIRED)
    text = each.help + (f" (default: {each.default})" if shown else "")
    options: dict[str, Any] = {"help": text.replace("%", "%%"), "default": argparse.SUPPRESS}
    if hint is bool:
        return options | {"action": argparse.BooleanOptionalAction}
    if choices := typing.get_args(hint) if typing.get_origin(hint) is Literal else each.choices:
        return options | {"choices": tuple(choices), "type": type(next(iter(choices)))}
    options["metavar"] = each.metavar or {int: "N", float: "X"}.get(hint, "TEXT")
    if typing.get_origin(hint) is tuple:
        repeat = {"nargs": "*"} if each.positional else {"action": "append"}
        return options | repeat | {"type": _plain(typing.get_args(hint)[0])}
    is_optional = each.positional and each.default is not REQUIRED
    parse = _text_or_table if _takes_a_table(each.hint) else hint
    return options | {"type": parse} | ({"nargs": "?"} if is_optional else {})


def _text_or_table(text: str) -> Any:
    """A flag gives as a JSON object what a recipe gives as a table."""
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    return text
