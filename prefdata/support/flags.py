"""Settings as a command line and a recipe give them."""

import argparse
import contextlib
import inspect
import json
import textwrap
import typing
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from prefdata.errors import PrefdataError, require, suggestion
from prefdata.support.settings import (
    REQUIRED,
    Setting,
    convert,
    first_type,
    flag,
    settings_of,
    takes_a_table,
)

T = TypeVar("T")

# One recipe can hold a table for each command. Keys outside any table belong to the command run.
RECIPE_TABLES = (
    "prepare",
    "fit",
    "sft",
    "evalset",
    "score",
    "generate",
    "judge",
    "reward",
    "report",
)


def add_commands(parser: argparse.ArgumentParser, commands: Mapping[str, type[Any]]) -> None:
    """Give `parser` a command for each class of settings.

    A class's docstring is a line about the command, and then examples. `COMMON` has the keys that
    `--help` shows, where there are too many to show all.
    """
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    for name, settings in commands.items():
        about, _, examples = inspect.cleandoc(settings.__doc__ or "").partition("\n\n")
        known = settings_of(settings)
        places = (each.metavar or "" for each in known.values() if each.positional)
        command = subparsers.add_parser(
            name,
            help=about,
            usage=" ".join(["%(prog)s", *places, "[flags]"]),
            description=f"{about}\n\n{textwrap.indent(examples, '  ')}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # A prefix that names a flag today could name two tomorrow.
            add_help=False,
        )
        common, rare = getattr(settings, "COMMON", known), list[argparse.Action]()
        command.add_argument("-h", "--help", action=_Help, const=rare, help=argparse.SUPPRESS)
        groups: dict[str | None, Any] = {None: command}
        for key, each in known.items():
            if each.group not in groups:
                groups[each.group] = command.add_argument_group(each.group)
            own = groups[None if each.positional else each.group].add_argument(
                key if each.positional else flag(key), **_options(each)
            )
            rare += [] if each.positional or key in common else [own]
        if name in ("prepare", "fit"):
            rare += [
                command.add_argument("--recipe", metavar="FILE", help="TOML settings; flags win")
            ]
        command.add_argument("--help-all", action=_Help, const=[], help=argparse.SUPPRESS)


class _Help(argparse.Action):
    """Print the help, without the flags in `const`."""

    def __init__(self, option_strings: list[str], dest: str, **options: Any) -> None:
        super().__init__(option_strings, argparse.SUPPRESS, 0, default=argparse.SUPPRESS, **options)

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        for action in self.const:
            action.help = argparse.SUPPRESS
        for action in parser._actions:
            action.option_strings = action.option_strings[:1]  # Without each switch's `--no-`.
        if self.const:
            parser.epilog = f"--help-all shows {len(self.const)} more flags."
        else:
            parser.epilog = "To turn a switch off, write --no- before its name."
        parser.print_help()
        parser.exit()


def parsed(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        command = f"{parser.prog} {arguments.command}"
        problem = f"unrecognized arguments: {' '.join(unknown)}. See {command} --help-all"
        parser.exit(2, f"{command}: error: {problem}\n")
    return arguments


def load(settings: type[T], arguments: argparse.Namespace) -> T:
    """Fill `settings` from parsed flags, over the recipe that they name, over the defaults."""
    recipe, keys = getattr(arguments, "recipe", None), settings_of(settings)
    values = _recipe_values(recipe, arguments.command, keys) if recipe else {}
    flags = {key: value for key, value in vars(arguments).items() if key in keys}
    # --no-poet also sets aside the recipe's `poet_eos`, which would be refused as idle.
    switched_off = tuple(f"{key}_" for key, value in flags.items() if value is False)
    values = {key: value for key, value in values.items() if not key.startswith(switched_off)}
    return convert(values | flags, settings, recipe or "Settings")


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


def _options(each: Setting) -> dict[str, Any]:
    """For argparse. Flags that the user omits stay out of the result."""
    hint = first_type(each.hint)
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
        return options | repeat | {"type": first_type(typing.get_args(hint)[0])}
    is_optional = each.positional and each.default is not REQUIRED
    parse = _text_or_table if takes_a_table(each.hint) else hint
    return options | {"type": parse} | ({"nargs": "?"} if is_optional else {})


def _text_or_table(text: str) -> Any:
    """A flag gives as a JSON object what a recipe gives as a table."""
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    return text
