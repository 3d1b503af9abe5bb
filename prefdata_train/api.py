"""`fit`, for Python. It checks its arguments before it imports torch."""

import dataclasses
import os
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from prefdata.errors import PrefdataError, import_extra, require_choice
from prefdata_train.config import FitSettings

if TYPE_CHECKING:
    from prefdata_train.objectives import Objective


def require_train_extra() -> None:
    for module in ("torch", "deepspeed", "peft"):
        if find_spec(module) is None:
            import_extra(module, "train")


def fit(
    shards: str | os.PathLike[str], *, objective: "str | Objective" = "dpo", **settings: Any
) -> dict[str, Any]:
    """Train, or resume, and return the last step's metrics with the saved model's path.

    `settings` are the flags of `prefdata-train fit`, with underscores; `model` and `out` are
    required. `objective` is a name, or an `Objective` that holds a loss of your own.
    """
    import msgspec

    values = {"shards": shards, **settings}
    for name, value in values.items():
        require_choice("setting", name, (field.name for field in dataclasses.fields(FitSettings)))
        values[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
    try:
        checked = msgspec.convert(values, FitSettings)
    except msgspec.ValidationError as error:
        raise PrefdataError(f"Settings: {error}. Correct that value.") from error
    require_train_extra()
    from prefdata_train.assemble import run

    return run(checked, objective)
