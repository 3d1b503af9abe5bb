"""What users' programs rely on. Lines may be added to the list, and never changed or removed."""

import argparse
import inspect
from pathlib import Path

import prefdata
import prefdata.cli
import prefdata.transforms
import prefdata_train
import prefdata_train.cli
from prefdata.support.settings import REQUIRED, settings_of

RELEASED = Path(__file__).with_name("public_surface.txt")
LINES = RELEASED.read_text().splitlines()


def names(path, value):
    yield path
    if inspect.isclass(value) and not issubclass(value, Exception):
        yield from parameters(f"{path}()", value)
        for name, member in inspect.getmembers(value, inspect.isfunction):
            if not name.startswith("_"):
                yield from names(f"{path}.{name}", member)
    elif inspect.isfunction(value):
        yield from parameters(path, value)


def parameters(path, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        is_positional = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        if parameter.name != "self" and not parameter.name.startswith("_"):
            yield f"{path} {parameter.name}" + f" at {position}" * is_positional
            if parameter.default is not parameter.empty:
                yield f"{path} {parameter.name} default {parameter.default!r}"


def flags(path, parser):
    for action in parser._actions:
        yield from (
            f"{path} {flag}" for flag in action.option_strings if flag not in ("-h", "--help")
        )
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                yield from flags(f"{path} {name}", command)
                yield from flag_defaults(path, name)
        elif action.choices:
            yield from (f"{path} {action.dest}={choice}" for choice in action.choices)
        elif action.type is str:  # A flag that takes any text still takes the choices that it had.
            yield from (line for line in LINES if line.startswith(f"{path} {action.dest}="))


def flag_defaults(program, command):
    """A flag with no value of its own says in its help what happens without it."""
    cli = prefdata.cli if program == "prefdata" else prefdata_train.cli
    for key, setting in settings_of(cli.COMMANDS[command]).items():
        if setting.default not in (None, "", (), REQUIRED):
            yield f"{program} {command} {key} default {setting.default!r}"


def surface():
    for module in (prefdata, prefdata.transforms, prefdata_train):
        for name in module.__all__:
            yield from names(f"{module.__name__}.{name}", getattr(module, name))
    yield from flags("prefdata", prefdata.cli.build_parser())
    yield from flags("prefdata-train", prefdata_train.cli.build_parser())


def test_the_public_surface_is_the_listed_one():
    assert set(surface()) == set(LINES), (
        "Restore what has gone. To record what is new, run: python -m tests.test_public_surface"
    )


if __name__ == "__main__":
    RELEASED.write_text("\n".join(sorted({*surface(), *LINES})) + "\n")
