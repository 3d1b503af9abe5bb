"""LOWESS of score on length. Lengths are whole numbers, so it runs on their totals, not on rows."""

import numpy as np

from prefdata.support.spans import Floats, Ints

SPAN = 1 / 3  # The share of the replies that each local line is fitted to.
_MOST_FITS = 500  # With more distinct lengths, those between are interpolated.


def lowess(distinct: Ints, counts: Ints, means: Floats) -> Floats:
    """The fitted score of each length, given in order with its replies' number and mean score.

    It takes local lines, tricube weights and no robustness passes.
    """
    neighbours = max(2, int(SPAN * counts.sum() + 1e-10))
    knots = np.linspace(0, len(distinct) - 1, min(len(distinct), _MOST_FITS)).round().astype(int)
    fitted = means[knots]
    for index, length in enumerate(distinct[knots]):
        offsets = (distinct - length).astype(float)
        order = np.argsort(np.abs(offsets), kind="stable")
        radius = abs(offsets[order[np.searchsorted(np.cumsum(counts[order]), neighbours)]])
        near = np.abs(offsets) < radius
        if near.sum() > 1:
            x, y = offsets[near], means[near]
            weights = counts[near] * (1 - np.abs(x / radius) ** 3) ** 3
            weights /= weights.sum()
            centre = weights @ x
            slope = weights @ ((x - centre) * y) / (weights @ (x - centre) ** 2)
            fitted[index] = weights @ y - slope * centre
    return np.asarray(np.interp(distinct, distinct[knots], fitted))
