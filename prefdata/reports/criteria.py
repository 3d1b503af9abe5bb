"""What one model can be better at than another, and whether it clearly is."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from prefdata.reports.catalogue import METRICS
from prefdata.reports.settings import START
from prefdata.stats.resampling import Estimate

Estimates = Mapping[str, Mapping[str, Estimate]]  # By figure, and then by model.

WORDS, ENDLESS = "response_words", "endless"
QUALITY = ("length_adjusted_win_rate", "win_rate", "pass_rate", "reply_score")
_NAMES = {
    "balanced_accuracy": "accuracy on pairs balanced for length",
    "stratified_accuracy": "accuracy on pairs balanced for length and style",
    "picks_longer": "picking the longer reply",
    "length_adjusted_win_rate": "length-adjusted win rate",
    "win_rate": "win rate",
    "pass_rate": "pass rate",
    "reply_score": "reward",
    WORDS: "words in a reply",
    ENDLESS: "replies that never end",
}
_SAME_LENGTH = 0.1  # Of the starting model's.
_SAME_ENDINGS = 0.01


class Criterion(NamedTuple):
    figure: str
    estimates: Mapping[str, Estimate]

    @property
    def name(self) -> str:
        return _NAMES[self.figure]

    def merit(self, model: str) -> float:
        """More is better. The best length is the starting model's."""
        value = self.estimates[model].value
        if self.figure == WORDS:
            return -abs(value - self.estimates[START].value)
        return -value if self.figure == ENDLESS else value

    def lead(self, model: str, other: str, tail: float) -> int:
        """1 if `model` is clearly better, -1 if `other` is, and else 0."""
        gain, least = self.merit(model) - self.merit(other), 0.0
        if self.figure in (WORDS, ENDLESS):
            least = (
                _SAME_LENGTH * self.estimates[START].value
                if self.figure == WORDS
                else _SAME_ENDINGS
            )
        low, high = self._interval(model, other, tail) or (0, 0)
        return int(math.copysign(1, gain)) if abs(gain) > least and not low <= 0 <= high else 0

    def against(self, model: str, other: str, tail: float) -> str:
        """Both figures, and the interval of their difference."""
        scale, places, unit = {"share": (100, 1, "%"), "words": (1, 0, ""), "number": (1, 2, "")}[
            METRICS[self.figure].unit
        ]
        ours, theirs = (
            f"{scale * self.estimates[m].value:z.{places}f}{unit}" for m in (model, other)
        )
        text = f"{self.name} {ours} against {theirs}"
        if interval := self._interval(model, other, tail):
            text += " (a difference of {} to {})".format(
                *(f"{scale * x:+z.{places}f}" for x in interval)
            )
        return text

    def _interval(self, model: str, other: str, tail: float) -> tuple[float, float] | None:
        difference = self.estimates[model].less(self.estimates[other])
        return difference.interval(tail) if difference else None


def criteria_for(models: list[str], estimates: Estimates, of_scorers: str) -> Iterator[Criterion]:
    """The weightiest first. A policy's implicit reward says little of what it writes."""

    def known(figure: str, *others: str) -> bool:
        return {*models, *others} <= estimates.get(figure, {}).keys()

    figures = [of_scorers] if known(of_scorers) else []
    if known(WORDS):
        figures = [*filter(known, QUALITY)][:1] + [WORDS] * known(WORDS, START)
        figures += [ENDLESS] * known(ENDLESS)
    return (Criterion(figure, estimates[figure]) for figure in figures)
