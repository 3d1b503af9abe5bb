"""The settings of `inspect`, as flags and as keywords."""

from dataclasses import dataclass

from prefdata.steps.settings import PoetSettings, TokenizeAndLimitSettings
from prefdata.support.settings import CheckedChoices, included, setting

_TOKENS = "tokens, the length limit and POET"


@dataclass(frozen=True)
class InspectSettings(CheckedChoices):
    by: tuple[str, ...] = setting(
        (), "group by this column; repeatable (default: file and source)", metavar="COLUMN"
    )
    on: tuple[str, ...] = setting(
        (), "fit the labels on these measures (default: all but tokens)", metavar="MEASURE,..."
    )
    check_labels: tuple[str, ...] = setting(
        (),
        "compare the labels with these scorers (default: those that were added)",
        metavar="NAME,...",
    )
    tokenize: TokenizeAndLimitSettings = included(group=_TOKENS)
    poet: PoetSettings = included("poet_", group=_TOKENS)
