"""From the audit's findings to the balancing that they call for, and what that would leave."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

import polars as pl

from prefdata.audit.advice import (
    Figures,
    favoured_styles,
    has_reasoning,
    opposed,
    scorers_of,
    shown_groups,
    unequal,
)
from prefdata.audit.measuring import BY
from prefdata.audit.style import fit_styles
from prefdata.steps.balance import Balanced
from prefdata.steps.settings import MAX_MEASURES, BalanceSettings
from prefdata.support.spans import Ints
from prefdata.table.cells import cells_of
from prefdata.table.conversation import LENGTHS
from prefdata.table.measures import measure_of

Frames = Callable[[], Iterator[pl.DataFrame]]  # Each call gives all the measured pairs.

_AS_GOOD_AS_ALL = 0.99


def style_figures(frames: Frames, on: list[str], figures: Figures) -> Figures:
    reasons = has_reasoning(figures)
    no_styles = (*LENGTHS, "tokens", *scorers_of(figures))
    others = [name for name in figures["measures"] if name not in no_styles]
    fitted = list(dict.fromkeys(on)) or [*(LENGTHS[1:] if reasons else LENGTHS[:1]), *others]
    style = fit_styles(frames, fitted)
    lengths = LENGTHS if reasons else LENGTHS[:1]
    favoured, columns = favoured_styles(figures["pairs"], style), shown_groups(figures)
    both_ways = {
        column: names
        for column in columns
        if (names := [name for name in (*lengths, *others) if opposed(figures, column, name)])
    }
    unlike = (c for c in columns if any(unequal(figures, c, n) for n in (*lengths, *favoured)))
    within = next(chain(both_ways, unlike), None)
    found = [*favoured, *both_ways.get(within or "", ())]
    styles = [name for name in dict.fromkeys(found) if name not in lengths]
    sway = {lengths[0]: sum(_sway(style, name) for name in (*LENGTHS, "tokens"))}
    sway |= {name: _sway(style, name) for name in styles}
    # Only the first measure is evened in the size of its gaps, so each may need its turn.
    for first in sorted(sway, key=lambda name: -sway[name]) if styles else ():
        names = list(dict.fromkeys([first, *lengths, *styles]))[:MAX_MEASURES]
        kept = kept_by_balancing(frames, names, within)
        if kept < _AS_GOOD_AS_ALL * figures["pairs"]:
            return style | {"balance_on": names, "balance_within": within, "balanced_pairs": kept}
    return style | {"balance_on": [], "balance_within": within, "balanced_pairs": None}


def _sway(style: Figures, name: str) -> float:
    """About how many labels the measure decides."""
    effect = style["effects"].get(name)
    return float(effect["pairs"] * abs(effect["wins"] - 0.5)) if effect else 0.0


def _cells_in(pairs: pl.DataFrame, names: Sequence[str]) -> Ints:
    gaps = [(pairs[f"chosen_{name}"] - pairs[f"rejected_{name}"]).to_numpy() for name in names]
    return cells_of(gaps, measure_of(names[0]).edges)


def kept_by_balancing(frames: Frames, names: Sequence[str], within: str | None = None) -> int:
    """Weighted pairs are reweighted instead. For them, this is what dropping would keep."""
    group, weight = pl.col(BY + within) if within else pl.lit(None, pl.String), pl.col("weight")
    sums: list[pl.DataFrame] = []
    for frame in frames():
        own = frame.with_columns(group=group, cell=_cells_in(frame, names), pairs=1)
        own = own.select("group", "cell", pl.col("pairs").cast(pl.Int64), weight, squares=weight**2)
        sums = [pl.concat([*sums, own]).group_by("group", "cell").sum()]
    return sum(Balanced([sums[0].rows()], BalanceSettings(on=names)).kept.values())
