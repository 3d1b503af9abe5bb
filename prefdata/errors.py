"""The exception that users are meant to see, and helpers that word it."""

import difflib
import shlex
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Any


class PrefdataError(Exception):
    """Bad input or settings. The message names the place and the remedy."""


class WrongArgument(PrefdataError, TypeError):
    """A call that does not fit a function's signature."""


class WrongStage(PrefdataError, AttributeError):
    """A step that pipelines have, but not at this stage."""


class Resumable(PrefdataError):
    """The machine failed, not the input, so the work done so far is kept."""

    def __str__(self) -> str:
        return f"{super().__str__()} Run the same command again to resume."


def require(condition: object, message: str) -> None:
    if not condition:
        raise PrefdataError(message)


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else all of them."""
    options = sorted(known)
    nearest = difflib.get_close_matches(word, options, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(options)}."


def choices(word: str, known: Iterable[str]) -> str:
    """As `suggestion`, but it lists all the known words in any case."""
    options = list(known)
    nearest = difflib.get_close_matches(word, options, n=1)
    return "".join(f"Did you mean {n!r}? " for n in nearest) + f"Choose from: {', '.join(options)}."


def require_choice(setting: str, value: str, known: Iterable[str]) -> None:
    options = list(known)
    if value not in options:
        raise PrefdataError(f"Unknown {setting} {value!r}. {suggestion(str(value), options)}")


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        remedy = _how_to_install(extra)
        raise PrefdataError(f"This needs {error.name}, which is not installed. {remedy}") from error


def _how_to_install(extra: str) -> str:
    """The package's name is safe to ask for only where pip finds it installed."""
    from importlib import metadata

    if not any(metadata.distributions(name="prefdata")):
        return f'In your clone of prefdata, run: pip install ".[{extra}]"'
    return f'Run: {shlex.quote(sys.executable)} -m pip install "prefdata[{extra}]"'
