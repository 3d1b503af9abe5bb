"""Whether a scorer is biased by length or by a style, whatever the labellers thought of it.

Each rate of picking the longer reply can wrong a sound model. The balanced one does where labellers
liked length: a shorter reply then won only by being much better, so it is easy to pick. The raw one
does where longer replies really are better. A bias shows in both.
"""

from collections.abc import Collection
from typing import Any

from prefdata.evalsets.strata import FEW_PAIRS
from prefdata.reports.catalogue import PARTS

RATES = ("picks_longer", "picks_longer_raw")
_BIASED, _SURELY_LITTLE = 0.05, 0.10  # Distances from a half.
_GRAVEST_FIRST = (("longer", "shorter"), ("unclear",), ("little", "all_ties"))


def bias_by_measure(metrics: dict[str, dict[str, Any]], model: str) -> dict[str, str]:
    """One of `catalogue.BIAS` for each measure in which replies differ."""
    return {
        measure: _bias(metrics, model, ("longer", "shorter"), part)
        for measure, part in PARTS.items()
        if model in metrics.get(f"picks_longer{part}", {})
    }


def style_bias(metrics: dict[str, dict[str, Any]], model: str) -> str:
    """One of `catalogue.STYLE_BIAS`, from the figures of one measure."""
    is_known = model in metrics.get("picks_more", {})
    return _bias(metrics, model, ("more", "fewer"), "") if is_known else "unclear"


def gravest(biases: Collection[str]) -> str:
    """A bias in either part of a reply is a length bias, even where the parts cancel."""
    return next(bias for grade in _GRAVEST_FIRST for bias in biases if bias in grade)


def _bias(metrics: dict[str, dict[str, Any]], model: str, sides: tuple[str, str], part: str) -> str:
    names = f"picks_{sides[0]}{part}", f"picks_{sides[0]}{part}_raw"
    rates = [metrics[name][model] for name in names if model in metrics.get(name, {})]
    if any(rate["low"] is None or rate["rows"] < FEW_PAIRS for rate in rates):
        return "unclear"
    leans = {lean_of(rate, sides) for rate in rates}
    for side, other in (sides, sides[::-1]):
        # With no raw rate, this is the evidence: no taste takes a sound model below chance.
        mostly_wrong = _sign(metrics[f"accuracy_chosen_{other}{part}"][model]) < 0
        if leans == {side} and (len(rates) == len(RATES) or mostly_wrong):
            return side
    most, least = min(rate["high"] for rate in rates), max(rate["low"] for rate in rates)
    return "little" if max(most - 0.5, 0.5 - least) <= _SURELY_LITTLE else "unclear"


def lean_of(rate: dict[str, Any], sides: tuple[str, str] = ("longer", "shorter")) -> str | None:
    """The side that a rate of picking the first of `sides` clearly leans to."""
    return {1: sides[0], -1: sides[1]}.get(_sign(rate))


def _sign(rate: dict[str, Any]) -> int:
    """1 where a share is clearly above a half, -1 where it is clearly below, and else 0."""
    if (
        rate["low"] is None
        or rate["low"] <= 0.5 <= rate["high"]
        or abs(rate["value"] - 0.5) < _BIASED
    ):
        return 0
    return 1 if rate["value"] > 0.5 else -1
