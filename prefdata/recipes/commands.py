"""One step of a recipe: a table of settings, checked now and spelled as a command line."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from prefdata.commands import evalset, judge, prepare, report
from prefdata.errors import PrefdataError
from prefdata.support.flags import spelled
from prefdata.support.settings import convert, settings_of

_OURS = {
    "prepare": prepare.Settings,
    "evalset": evalset.Settings,
    "judge": judge.Settings,
    "report": report.Settings,
}


class Trainer(NamedTuple):
    package: str
    commands: Mapping[str, type[Any]]  # The settings of `fit`, `score` and `generate`.
    objectives: Mapping[str, Any]  # Each has the `head` that it trains, and the `split`.
    has_a_gpu: Callable[[], bool]  # It fails if the trainer is not installed.

    def settings_for(self, command: str) -> type[Any]:
        return _OURS.get(command) or self.commands[command]


def listed(value: Any) -> list[Any]:
    """A recipe may give one value where there could be several."""
    return value if isinstance(value, list) else [value]


@dataclass(frozen=True)
class Command:
    name: str
    values: Mapping[str, Any]
    place: str  # Where the recipe asks for it.
    trainer: Trainer

    def __post_init__(self) -> None:
        try:
            self.settings()
        except PrefdataError as error:  # What the settings themselves refuse names no place.
            problem = str(error).removeprefix(f"{self.place}: ")
            raise PrefdataError(f"{self.place}: {problem}") from error

    def settings(self) -> Any:
        return convert(self.values, self.trainer.settings_for(self.name), self.place)

    @property
    def package(self) -> str:
        return "prefdata" if self.name in _OURS else self.trainer.package

    @property
    def objective(self) -> Any:
        """Of the step `fit`."""
        return self.trainer.objectives[self.values["objective"]]

    def arguments(self) -> list[str]:
        known = settings_of(self.trainer.settings_for(self.name))
        return [self.name, *spelled(known.values(), self.values)]
