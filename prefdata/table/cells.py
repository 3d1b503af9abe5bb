"""The cells by which pairs are balanced, in training data, evaluation sets and reports.

A pair's cell is the bin of its gap in the first measure, and which side has more of each measure.
Swapping the sides gives the mirror cell, and a balanced set has as many pairs in both.
"""

from collections.abc import Sequence

import numpy as np

from prefdata.support.spans import Ints
from prefdata.table.measures import GAP_EDGES

BINS = len(GAP_EDGES) + 1  # Of a length.


def leans(measures: int) -> Ints:
    """[measures, cells of a bin]: the sign of each gap, chosen less rejected."""
    return np.indices((3,) * measures).reshape(measures, -1) - 1


def cells_of(gaps: Sequence[Ints], edges: Sequence[float] = GAP_EDGES) -> Ints:
    """Each pair's cell, given its gap in each measure. The cells of a bin are neighbours.

    A missing gap counts as none.
    """
    known = np.nan_to_num(np.asarray(gaps, np.float64))
    cells = np.searchsorted(edges, np.abs(known[0]))
    for signs in np.sign(known).astype(np.int64):
        cells = 3 * cells + signs + 1
    return np.asarray(cells)


def mirror_of(cell: int, measures: int) -> int:
    in_a_bin: int = 3**measures
    return cell + in_a_bin - 1 - 2 * (cell % in_a_bin)


def balanced_counts(counts: Ints, bins: int = BINS) -> Ints:
    """How many pairs of each cell a balanced set keeps. The last axis is all the cells."""
    by_bin = counts.reshape(*counts.shape[:-1], bins, -1)
    return np.asarray(np.minimum(by_bin, by_bin[..., ::-1]).reshape(counts.shape))
