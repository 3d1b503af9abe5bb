"""What users' programs rely on. Lines may be added to the list, and never changed or removed."""

import argparse
import inspect
from pathlib import Path

import prefdata
import prefdata.cli
import prefdata.transforms
import prefdata_train
import prefdata_train.cli

RELEASED = Path(__file__).with_name("public_surface.txt")


def names(path, value):
    yield path
    if inspect.isclass(value):
        for name, member in inspect.getmembers(value, inspect.isfunction):
            if not name.startswith("_"):
                yield from names(f"{path}.{name}", member)
    elif inspect.isfunction(value):
        for position, parameter in enumerate(inspect.signature(value).parameters.values()):
            is_positional = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
            if parameter.name != "self":
                yield f"{path} {parameter.name}" + f" at {position}" * is_positional


def flags(path, parser):
    for action in parser._actions:
        yield from (
            f"{path} {flag}" for flag in action.option_strings if flag not in ("-h", "--help")
        )
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                yield from flags(f"{path} {name}", command)
        else:
            yield from (f"{path} {action.dest}={choice}" for choice in action.choices or ())


def surface():
    for module in (prefdata, prefdata.transforms, prefdata_train):
        for name in module.__all__:
            yield from names(f"{module.__name__}.{name}", getattr(module, name))
    yield from flags("prefdata", prefdata.cli.build_parser())
    yield from flags("prefdata-train", prefdata_train.cli.build_parser())


def test_the_public_surface_is_the_listed_one():
    assert set(surface()) == set(RELEASED.read_text().splitlines())
