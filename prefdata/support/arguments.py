"""Hold the arguments of a public function against its signature, before they go deep."""

import dataclasses
import functools
import inspect
import numbers
import reprlib
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Concatenate, ParamSpec, TypeVar

from prefdata.errors import WrongArgument, suggestion
from prefdata.support.keywords import home_of, in_python
from prefdata.support.settings import REQUIRED, Setting, alternatives, settings_of

Given = ParamSpec("Given")
First = TypeVar("First")
Result = TypeVar("Result")
T = TypeVar("T")

_VARIABLE = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_WORDS: dict[Any, str] = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text",
    PathLike: "a path",
    Mapping: "a dict",
    Callable: "a function",
    type(None): "None",
    **dict.fromkeys((Sequence, list, tuple), "a list"),
}


def checked(function: Callable[Given, Result]) -> Callable[Given, Result]:
    """A wrong name or type raises `WrongArgument`. An annotation in quotes is not checked."""
    signature = inspect.signature(function)
    name = function.__qualname__.removesuffix(".__init__").rpartition(".")[2]

    @functools.wraps(function)
    def call(*args: Given.args, **keywords: Given.kwargs) -> Result:
        for key, value in _bound(name, signature, args, keywords).items():
            parameter = signature.parameters[key]
            for each in value if parameter.kind is parameter.VAR_POSITIONAL else [value]:
                if not _fits(each, parameter.annotation):
                    raise WrongArgument(
                        f"{name}() got {key}={reprlib.repr(each)}. "
                        f"Pass {_in_words(parameter.annotation)}."
                    )
        with in_python(signature.parameters):
            return function(*args, **keywords)

    return call


def takes(
    settings: Callable[Given, T],
) -> Callable[[Callable[[First, T], Result]], Callable[Concatenate[First, Given], Result]]:
    """Let a function of a value and a dataclass of settings take the fields as its arguments."""

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        def call(*args: Any, **keywords: Any) -> Result:
            given = signature.bind(*args, **keywords).arguments
            return function(given.pop(first.name), kind(**given))

        kind: Any = settings
        own, fields = inspect.signature(function), inspect.signature(kind).parameters
        first = next(iter(own.parameters.values()))
        signature = own.replace(parameters=[first, *fields.values()])
        helps = {field.name: field.metadata["flag"] for field in dataclasses.fields(kind)}
        return checked(_described(call, function, signature, helps))

    return decorate


def keywords_of(
    *kinds: type[Any], without: Sequence[str] = ()
) -> Callable[[Callable[Given, Result]], Callable[Given, Result]]:
    """Let a function's `**settings` be the keys of these classes, with their types and help."""

    def decorate(function: Callable[Given, Result]) -> Callable[Given, Result]:
        every = (each for kind in kinds for each in settings_of(kind).values())
        known = {each.key: each for each in every if not (each.positional or each.key in without)}
        own = inspect.signature(function)
        parameters = [each for each in own.parameters.values() if each.kind != each.VAR_KEYWORD]
        parameters += [_keyword(each) for key, each in known.items() if key not in own.parameters]
        signature = own.replace(parameters=parameters)
        inner = checked(_described(functools.partial(function), function, signature, known))

        @functools.wraps(inner)
        def call(*args: Any, **keywords: Any) -> Result:
            return inner(*args, **{key: plain(value) for key, value in keywords.items()})

        return call

    return decorate


def plain(value: Any) -> Any:
    """A path as text, and numpy's numbers as Python's."""
    if isinstance(value, PathLike):
        return value.__fspath__()
    return value.tolist() if type(value).__module__ == "numpy" else value


def _keyword(setting: Setting) -> inspect.Parameter:
    is_required = setting.default is REQUIRED
    default, hint = (None, setting.hint | None) if is_required else (setting.default, setting.hint)
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(setting.key, kind, default=default, annotation=hint)


def _described(
    call: Callable[..., Result],
    function: Callable[..., Result],
    signature: inspect.Signature,
    settings: Mapping[str, Setting],
) -> Callable[..., Result]:
    functools.update_wrapper(call, function, ("__module__", "__name__", "__qualname__"))
    helps = "".join(f"\n{key}: {each.help}" for key, each in settings.items())
    call.__doc__ = f"{inspect.getdoc(function)}\n{helps}"
    vars(call)["__signature__"] = signature
    return call


def checked_fields(kind: type[Result]) -> type[Result]:
    """For a dataclass: a wrong name among its arguments raises `WrongArgument`."""
    fill, signature = kind.__init__, inspect.signature(kind.__init__)

    @functools.wraps(fill)
    def init(*args: Any, **keywords: Any) -> None:
        _bound(kind.__name__, signature, args, keywords)
        with in_python(signature.parameters):
            fill(*args, **keywords)

    kind.__init__ = init  # type: ignore[method-assign]
    return kind


def _bound(
    name: str, signature: inspect.Signature, args: Sequence[Any], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    own = {key: each for key, each in signature.parameters.items() if key != "self"}
    named = [key for key, each in own.items() if each.kind not in _VARIABLE]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in own.values())
    for key in keywords:
        if key not in named and not takes_any:
            remedy = suggestion(key, named) if named else "Leave it out."
            remedy = f"Give it what {home} returns." if (home := home_of(key)) else remedy
            raise WrongArgument(f"{name}() has an unknown key {key!r}. {remedy}")
    try:
        return dict(signature.bind(*args, **keywords).arguments)
    except TypeError as error:
        by_place = [key for key, each in own.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
        usage = ", ".join([*by_place, *[f"{key}=..." for key in named if key not in by_place][:3]])
        raise WrongArgument(f"{name}(): {error}. Call it as in {name}({usage}).") from None


def _fits(value: Any, hint: Any) -> bool:
    return any(_is_a(value, option) for option in alternatives(hint))


def _is_a(value: Any, hint: Any) -> bool:
    kind = typing.get_origin(hint) or hint
    if kind is bool:  # Any text would count as true, "false" included.
        return not isinstance(value, str)
    if kind in (int, float):
        is_number = isinstance(value, numbers.Real)
        return is_number and (kind is float or float(value).is_integer())
    if kind in (Sequence, list, tuple):
        return isinstance(value, Iterable)
    if kind is Mapping and isinstance(value, Mapping) and typing.get_args(hint):
        return all(_fits(each, typing.get_args(hint)[1]) for each in value.values())
    # Whoever takes a `Literal` names its choices.
    is_open = kind in (Any, inspect.Parameter.empty) or not isinstance(kind, type)
    return is_open or isinstance(value, kind)


def _in_words(hint: Any) -> str:
    if Mapping[str, str] in alternatives(hint) and str not in alternatives(hint):
        return "a dict of texts"
    kinds = (typing.get_origin(option) or option for option in alternatives(hint))
    return " or ".join(dict.fromkeys(_WORDS.get(kind) or f"a {kind.__name__}" for kind in kinds))
