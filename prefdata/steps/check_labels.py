"""Drop the pairs whose labels the scorers dispute, or flip those that all of them do."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from prefdata.formats.packs import SIDES
from prefdata.steps.settings import CheckSettings
from prefdata.support.spans import Floats, Mask, numbers
from prefdata.support.tally import Tally
from prefdata.table.measures import gaps_of, paired_columns, word_counts
from prefdata.table.other_columns import conform, unify
from prefdata.table.schema import SCORE_LEAD, strings, with_column, with_identity


def margins_of(table: pa.Table, scorers: Sequence[str]) -> Floats:
    """[scorers, rows]."""
    return np.array(list(gaps_of(table, scorers).values()))


def squares_of(margins: Floats) -> list[list[float]]:
    """For each scorer, how many margins it has, and the sum of their squares."""
    return [(~np.isnan(margins)).sum(axis=1).tolist(), np.nansum(margins**2, axis=1).tolist()]


def scales_from(squares: Sequence[list[list[float]]]) -> list[float]:
    """Each scorer's root mean square margin, over all the parts."""
    counts, sums = np.sum(squares, axis=0)
    return list(np.where(sums > 0, np.sqrt(sums / np.maximum(counts, 1)), 1.0).tolist())


def support_of(margins: Floats, scales: Sequence[float]) -> Floats:
    """The mean of the scorers that have a margin, each on its own scale. Below 0 is a dispute."""
    scaled = margins / np.array(scales)[:, None]
    mean = np.nansum(scaled, axis=0) / np.maximum(1, (~np.isnan(scaled)).sum(axis=0))
    return np.asarray(mean.round(12))  # Rounding must not break a tie.


def count_margins(table: pa.Table, settings: CheckSettings) -> list[list[float]]:
    return squares_of(margins_of(table, settings.scorers))


def share_scales(
    squares: Sequence[list[list[float]]], settings: CheckSettings
) -> list[dict[str, Any]]:
    return [{"scales": scales_from([*squares])}] * len(squares)


def check_labels(
    table: pa.Table, tally: Tally, settings: CheckSettings, *, scales: Sequence[float]
) -> pa.Table:
    margins = margins_of(table, settings.scorers)
    tally.count("figures", "label_unchecked", np.isnan(margins).all(axis=0).sum())
    _count_bias(table, tally, "before")
    flips = np.asarray((margins < 0).all(axis=0) & settings.flip)
    is_disputed = (support_of(margins, scales) < 0) & ~flips
    if flips.any():
        table = _flipped(table, flips)
        tally.count("changed", "label_flipped", flips.sum())
    table = tally.drop(table, {"label_disputed": is_disputed})
    _count_bias(table, tally, "after")
    return table


def _count_bias(table: pa.Table, tally: Tally, when: str) -> None:
    chosen, rejected = word_counts(table)
    tally.count("figures", f"chosen_longer_{when}", (chosen > rejected).sum())
    tally.count("figures", f"chosen_shorter_{when}", (chosen < rejected).sum())


def _flipped(table: pa.Table, flips: Mask) -> pa.Table:
    """Every two columns whose names differ only in the side change places."""
    names = table.column_names
    others = {name: name.replace(*SIDES) for name in names if name.replace(*SIDES) != name}
    others = {name: other for name, other in others.items() if other in names}
    turned = table.filter(flips).rename_columns(others | {b: a for a, b in others.items()})
    turned = with_identity(turned)
    for name in (each for each in paired_columns(table) if _is_the_chosen_sides(table, each)):
        turned = with_column(turned, name, turned[f"chosen_{name}"])
    if SCORE_LEAD in names:
        turned = with_column(turned, SCORE_LEAD, -numbers(turned[SCORE_LEAD]))
    schema = unify([table.schema, turned.schema])
    both = pa.concat_tables([conform(table, schema), conform(turned, schema)])
    return both.take(np.where(flips, len(table) + flips.cumsum() - 1, np.arange(len(table))))


def _is_the_chosen_sides(table: pa.Table, name: str) -> bool:
    """Where rows held one reply, a pair has its chosen row's columns under their own names too."""
    return name in table.column_names and strings(table[name]).equals(
        strings(table[f"chosen_{name}"])
    )
