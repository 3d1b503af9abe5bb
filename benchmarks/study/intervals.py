"""One 95% interval from the rows of several seeds, each with a bootstrap interval of its own."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from benchmarks.experiments import Row
from prefdata.stats.intervals import Z, radius_over_seeds


class Interval(NamedTuple):
    value: float
    radius: float
    seeds: int


def over_seeds(rows: Sequence[Row]) -> Interval:
    values = [row["value"] for row in rows]
    of_prompts = fmean(((row["high"] - row["low"]) / (2 * Z)) ** 2 for row in rows)
    return Interval(fmean(values), radius_over_seeds(of_prompts, [values]), len(rows))
