"""Balancing: the chosen side has more of each measure as often as it has less. See `cells.py`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from prefdata.errors import require
from prefdata.steps.groups import MAX_GROUPS, group_values
from prefdata.steps.quotas import pack_draws, ranks_within, spread
from prefdata.steps.settings import BalanceSettings
from prefdata.support.draws import uniform
from prefdata.support.spans import Floats, Ints, Mask, numbers
from prefdata.support.tally import Tally
from prefdata.table.cells import cells_of, mirror_of
from prefdata.table.conversation import LENGTHS
from prefdata.table.measures import gaps_of, measure_of
from prefdata.table.schema import ARE_CUT_ALIKE, LEANS, flagged, is_kind, weights_of, with_column

Key = tuple[str | None, int]  # A group of `within`, and a cell.
# For each key in a part of the data: the key, its pairs, and their weights' sum and squares.
Counts = list[tuple[str | None, int, int, float, float]]
Summary = tuple[Counts, str]  # With the packed draws.


class Placed(NamedTuple):
    keys: list[Key]  # Those that occur.
    key_of_row: Ints
    is_too_wide: Mask  # Such rows have a key of their own, with no mirror.
    is_missing: Mask
    leans: Ints  # In base 3, a digit for each measure: 1 if the chosen side has more, 2 if fewer.

    def each_row(self, by_key: Mapping[Key, Any]) -> Ints:
        return np.array([by_key[key] for key in self.keys])[self.key_of_row]


_TOO_WIDE = -1


def place(table: pa.Table, settings: BalanceSettings) -> Placed:
    names, capped = settings.measures, settings.capped_length
    gaps = gaps_of(table, dict.fromkeys([*names, capped]))
    for name in gaps.keys() & {*LENGTHS, "tokens"}:
        gaps[name][flagged(table, ARE_CUT_ALIKE)] = 0
    signs = np.sign(np.nan_to_num([gaps[name] for name in names])).astype(np.int64)
    leans = 3 ** np.arange(len(names)) @ (signs % 3)
    cells = cells_of([gaps[name] for name in names], measure_of(names[0]).edges)
    is_too_wide = np.abs(gaps[capped]) > (np.inf if settings.max_gap is None else settings.max_gap)
    cells, cell_of_row = np.unique(np.where(is_too_wide, _TOO_WIDE, cells), return_inverse=True)
    groups, group_of_row = group_values(table, settings.within)
    codes, key_of_row = np.unique(group_of_row * len(cells) + cell_of_row, return_inverse=True)
    keys = [(groups[code // len(cells)], int(cells[code % len(cells)])) for code in codes.tolist()]
    return Placed(keys, key_of_row, is_too_wide, np.isnan(sum(gaps.values())), leans)


def count_cells(table: pa.Table, settings: BalanceSettings) -> Summary:
    placed, weights = place(table, settings), weights_of(table)
    sums = (np.bincount(placed.key_of_row, each).tolist() for each in (None, weights, weights**2))
    counts = [(*key, *figures) for key, *figures in zip(placed.keys, *sums, strict=True)]
    return counts, pack_draws(placed.key_of_row, _draws(table, settings))


def _draws(table: pa.Table, settings: BalanceSettings) -> Floats:
    return uniform(table["id"].to_pylist(), settings.seed, "balance")


class Balanced:
    """What balancing does to each cell of the whole data."""

    def __init__(self, counts_by_part: Iterable[Counts], settings: BalanceSettings) -> None:
        totals: dict[Key, Any] = defaultdict(float)
        for group, cell, *figures in (each for counts in counts_by_part for each in counts):
            totals[group, cell] += np.array(figures, np.float64)
        require(
            len({group for group, _ in totals}) <= MAX_GROUPS,
            f"The column {settings.within!r} has over {MAX_GROUPS:,} values. Balance within a "
            "coarser one.",
        )
        self.pairs = {key: int(figures[0]) for key, figures in totals.items()}
        self.has_weights = any((figures != figures[0]).any() for figures in totals.values())
        self.kept: dict[Key, int] = {}
        self.factors: dict[Key, float] = {}
        mass = squares = 0.0
        for key, (pairs, own, own_squares) in totals.items():
            mirror = key[0], mirror_of(key[1], len(settings.measures))
            other = totals[mirror][1] if mirror in totals and key[1] != _TOO_WIDE else 0.0
            self.kept[key] = round(pairs * min(own, other) / own)
            # Of all weights that even a cell with its mirror, these lose least to variance.
            self.factors[key] = factor = float(2 * other / (own + other))
            mass, squares = mass + factor * own, squares + factor**2 * own_squares
        self.effective_pairs = round(mass**2 / squares) if squares else 0

    def quotas(self, parts: Iterable[Summary]) -> list[dict[str, Any]]:
        counted = (({(g, cell): n for g, cell, n, *_ in counts}, draws) for counts, draws in parts)
        return [{"quotas": own} for own in spread(counted, self.pairs, self.kept)]

    def weights(self, parts: Iterable[Summary]) -> list[dict[str, Any]]:
        own = ({(g, cell): self.factors[g, cell] for g, cell, *_ in counts} for counts, _ in parts)
        first, *others = ({"factors": factors} for factors in own)
        return [first | {"effective_pairs": self.effective_pairs}, *others]  # They are added up.


def share_cells(parts: Sequence[Summary], settings: BalanceSettings) -> list[dict[str, Any]]:
    cells = Balanced((counts for counts, _ in parts), settings)
    # A sample of pairs with unequal weights would be even only on average.
    return cells.weights(parts) if settings.weighted or cells.has_weights else cells.quotas(parts)


def balance_pairs(
    table: pa.Table,
    tally: Tally,
    settings: BalanceSettings,
    *,
    quotas: Mapping[Key, int] | None = None,
    factors: Mapping[Key, float] | None = None,
    effective_pairs: int = 0,
) -> pa.Table:
    """Drop a seeded sample of each cell that outnumbers its mirror, or else weight both."""
    placed = place(table, settings)
    table = with_column(table, LEANS, placed.leans)
    tally.count("figures", "measure_missing", placed.is_missing.sum())
    tally.count("figures", "effective_pairs", effective_pairs)
    if factors is None:
        ranks = ranks_within(placed.key_of_row, _draws(table, settings))
        is_surplus = ranks >= placed.each_row(quotas or {})
    else:
        scale = placed.each_row(factors)
        table, is_surplus = with_column(table, "weight", weights_of(table) * scale), scale == 0
        tally.count("changed", "weight", ((scale != 1) & ~is_surplus).sum())
    is_of_length = set(settings.measures) <= {*LENGTHS, "tokens"}
    reason = "length_balancing" if is_of_length else "style_balancing"
    return tally.drop(table, {"length_gap_too_wide": placed.is_too_wide, reason: is_surplus})


def leans_of(table: pa.Table) -> Floats:
    """Of the ordinary pairs that were balanced, as `Contents.leans` has them."""
    if LEANS not in table.column_names:
        return np.zeros((0, 3))
    digits, weights = (
        numbers(table[LEANS].fill_null(0)),
        weights_of(table) * is_kind(table, "original"),
    )
    sums = []
    while digits.any():
        digits, own = np.divmod(digits, 3)
        sums.append(
            [weights[own == 1].sum(), weights[own == 2].sum(), (weights[own > 0] ** 2).sum()]
        )
    return np.reshape(sums, (-1, 3))
