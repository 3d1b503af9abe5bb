"""From the arguments of a Python function to the settings of its command."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

from prefdata.errors import require
from prefdata.support.arguments import plain
from prefdata.support.settings import convert
from prefdata_train.inference.settings import UNNAMED, Loaded

StrPath = str | os.PathLike[str]
T = TypeVar("T")


@runtime_checkable
class Model(Protocol):
    """One that transformers or peft has loaded."""

    def named_parameters(self) -> Any: ...


@runtime_checkable
class Shards(Protocol):
    """What `write` and `prefdata.open_shards` return."""

    @property
    def folder(self) -> Any: ...


def settings_for(
    settings: type[T], given: Mapping[str, Any], source: Any, tokenizer: Any
) -> tuple[T, Loaded]:
    """Of `score` or `generate`, whose data is `source`."""
    values, models = {key: plain(value) for key, value in given.items()}, {}
    for role in ("model", "reference"):
        if isinstance(model := values.get(role), Model):
            models[role], values[role] = model, _name_of(model)
            require(
                values[role] != UNNAMED or tokenizer is not None,
                f"The {role} names no folder that holds its tokenizer. Pass that as tokenizer=.",
            )
    require(
        not models or values.get("precision", "fp32") == "fp32",
        "A loaded model keeps its own precision. Leave `precision` out.",
    )
    values["evalsets"] = [os.fspath(source)] if isinstance(source, str | os.PathLike) else []
    values["out"] = values.get("out") or ""
    return convert(values, settings, "Settings"), Loaded(tokenizer=tokenizer, **models)


def _name_of(model: Any) -> str:
    """Where it was loaded from, if that is still there."""
    require(hasattr(model, "config"), "Pass a model of transformers or peft, or its name.")
    name = str(getattr(model, "name_or_path", ""))
    is_gone = name.startswith(("/", ".")) and not Path(name).is_dir()
    return UNNAMED if is_gone or not name else name
