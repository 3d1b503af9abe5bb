"""The settings of a report's decision, and the names that it knows models by."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from prefdata.errors import require
from prefdata.support.settings import CheckedChoices, changed_keys, flag, setting

START = "start"  # The model that the others start from.
CONTROL = "-control"  # Ends the name of a model that has as many pairs as another, drawn at random.


def rivals_among(models: Collection[str]) -> list[str]:
    controls = {name + CONTROL for name in models}
    return [name for name in models if name not in controls]


@dataclass(frozen=True)
class DecisionSettings(CheckedChoices):
    decide: bool = setting(False, "say first which model wins. The first is the baseline")
    decide_by: Literal["balanced_accuracy", "stratified_accuracy"] = setting(
        "balanced_accuracy", "for reward models. The second is for a set that evens styles too"
    )
    full_run: tuple[str, ...] = setting(
        (), "a command to show if that model is chosen; repeatable", metavar="NAME=COMMAND"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in changed_keys(self):
            require(self.decide, f"{flag(key)} does nothing without --decide. Add that.")
