"""Keep an exact number of each kind of row, where the rows lie in many parts of the data."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from prefdata.support.spans import Floats, Ints, offsets_of

Kind = TypeVar("Kind", bound=Hashable)


def spread(
    counts_by_part: Sequence[Mapping[Kind, int]], kept: Mapping[Kind, int], start: float = 0.0
) -> list[dict[Kind, int]]:
    """Divide each kind's quota among the parts, in proportion to the rows that they hold.

    `start`, from 0 to 1, decides which parts get the rows that are left over.
    """
    totals = dict.fromkeys(kept, 0)
    for counts in counts_by_part:
        for kind, count in counts.items():
            totals[kind] += count
    running = {kind: int(start * total) for kind, total in totals.items()}
    quotas: list[dict[Kind, int]] = []
    for counts in counts_by_part:
        quotas.append({})
        for kind, count in counts.items():
            quotas[-1][kind], running[kind] = divmod(
                running[kind] + count * kept[kind], totals[kind]
            )
    return quotas


def ranks_within(kinds: Ints, draws: Floats) -> Ints:
    """Each row's place, from 0, among the rows of its kind in the order of their draws."""
    order, ranks = np.lexsort((draws, kinds)), np.empty(len(kinds), np.int64)
    ranks[order] = np.arange(len(kinds)) - offsets_of(np.bincount(kinds))[kinds[order]]
    return ranks
