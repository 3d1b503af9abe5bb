"""Even pairing: the widest margins at which no measure predicts the label.

Each prompt takes its pair with the highest margin, less a price on each measure's gap and another
on that gap's sign. One set of prices serves all prompts, and brings the means of both to 0. With
the sign alone, half of the gap stays. With the size alone, the share misses a half.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from prefdata.pairing.choices import (
    Choices,
    Replies,
    best_of_each,
    places_in_runs,
    run_lengths,
    starts_of,
)
from prefdata.support.draws import uniform_of_numbers
from prefdata.support.spans import Floats

# Whole-number scores tie in many prompts, which would all switch at one price.
_JITTER = 1e-3
_MOST_OF_A_LEAN = 48  # Choices that a prompt keeps, of those whose gaps have the same signs.
# What is left of a mean costs its square over twice this, in margin. So where 0 is out of reach,
# the prices stay finite, and the sign comes before the size.
_GIVE, _SIGN_FIRST = 0.01, 3.0
_CLOSE_ENOUGH, _MOST_STEPS = 1e-5, 3000


class Prices(NamedTuple):
    """In the units of the margin."""

    jitter: float
    of_leans: list[float]


def evenest(replies: Replies, choices: Choices, prices: Prices, most: int) -> Choices:
    choices, leans = _with_leans(replies, choices, most)
    values = _jittered(replies, choices, prices.jitter) - leans @ prices.of_leans
    return choices.take(best_of_each(choices.group, starts_of(choices.group), values, most))


def prices_for(replies: Replies, parts: Iterable[Choices], most: int) -> Prices:
    kept = [_with_leans(replies, each, most) for each in parts]
    choices = Choices(*map(np.concatenate, zip(*(each for each, _ in kept), strict=True)))
    leans = np.concatenate([each for _, each in kept])
    prices, sizes = np.zeros(leans.shape[1]), np.sqrt((leans**2).sum(axis=0) / max(1, len(leans)))
    # With no reasoning, the answer's words only repeat the reply's.
    telling = list({leans[:, n].tobytes(): n for n in np.flatnonzero(sizes)}.values())
    if not telling:
        return Prices(0.0, prices.tolist())
    unit = float(np.sqrt(np.mean(choices.margin**2)))
    weights = np.repeat([_SIGN_FIRST, 1.0], len(sizes) // 2)[telling] / sizes[telling]
    margins = _jittered(replies, choices, _JITTER * unit) / unit
    prices[telling] = unit * weights * _solved(choices, margins, leans[:, telling] * weights, most)
    return Prices(_JITTER * unit, prices.tolist())


def _solved(choices: Choices, margins: Floats, leans: Floats, most: int) -> Floats:
    """The ellipsoid method, on the dual. It needs only the pairs that given prices pick."""
    starts, count = starts_of(choices.group), max(2, leans.shape[1])
    leans = np.pad(leans, ((0, 0), (0, count - (given := leans.shape[1]))))
    prices, axes = np.zeros(count), np.eye(count) * _SIGN_FIRST * count / _GIVE
    best, worth, bound = prices, -np.inf, np.inf
    for _ in range(min(_MOST_STEPS, 50 * count * (count + 1))):
        picks = best_of_each(choices.group, starts, margins - leans @ prices, most)
        margin, lean = margins[picks].mean(), leans[picks].mean(axis=0)
        if (own := margin - lean @ lean / (2 * _GIVE)) > worth:
            best, worth = prices, own
        bound = min(bound, margin - prices @ lean + _GIVE * prices @ prices / 2)
        slope = axes.T @ (_GIVE * prices - lean)
        if bound - worth < _CLOSE_ENOUGH or not slope.any():
            break
        slope /= np.linalg.norm(slope)
        prices = prices - axes @ slope / (count + 1)
        shrink = 1 - np.sqrt((count - 1) / (count + 1))
        axes = (axes - shrink * np.outer(axes @ slope, slope)) * count / np.sqrt(count**2 - 1)
    return best[:given]


def _with_leans(replies: Replies, choices: Choices, most: int) -> tuple[Choices, Floats]:
    """Each measure's sign, and then each one's relative gap. Hopeless choices are left out."""
    better, worse = replies.measures[choices.better], replies.measures[choices.worse]
    gaps = np.nan_to_num((better - worse) / (np.abs(better) + np.abs(worse) + 1))
    kept, most = np.arange(len(gaps)), max(most, _MOST_OF_A_LEAN)
    if run_lengths(choices.group).max(initial=0) > most:
        cells = (np.sign(gaps) + 1) @ 3.0 ** np.arange(gaps.shape[1])
        order = np.lexsort((-_jittered(replies, choices, 1e-9), cells, choices.group))
        is_new = (np.diff(cells[order], prepend=-1) != 0) | (
            np.diff(choices.group, prepend=-1) != 0
        )
        kept = np.sort(order[places_in_runs(run_lengths(is_new.cumsum())) < most])
    return choices.take(kept), np.hstack([np.sign(gaps), gaps])[kept]


def _jittered(replies: Replies, choices: Choices, size: float) -> Floats:
    draws = uniform_of_numbers(replies.key[choices.better], replies.key[choices.worse])
    return choices.margin + size * draws
