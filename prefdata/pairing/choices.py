"""The pairs that each prompt's replies could make, as numbers alone."""

from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from prefdata.layouts.options import ReadOptions
from prefdata.support.spans import Floats, Ints, Mask, offsets_of, owners_of

_CHOICES_AT_ONCE = 250_000
_HUGE = 1e150  # Stands for an infinite score.
_ROUNDING = 1e-9


class Replies(NamedTuple):
    """Those that may be paired. A group's are neighbours, in the order of the input."""

    group: Ints
    scores: Floats  # [replies, scorers]
    measures: Floats  # [replies, measures]
    text: Ints  # Equal for two replies that must not make a pair.
    key: Ints  # Follows from its place in the input, and breaks ties.

    def take(self, rows: Ints | slice) -> "Replies":
        return Replies(*(each[rows] for each in self))

    def in_parts(self) -> list[slice]:
        """At least one. Each has whole groups, whose choices fit in memory."""
        sizes = run_lengths(self.group)
        parts = run_lengths(offsets_of(sizes * (sizes - 1) // 2)[:-1] // _CHOICES_AT_ONCE)
        ends = offsets_of(sizes)[offsets_of(parts)].tolist()
        return list(starmap(slice, pairwise(ends))) or [slice(0, 0)]


class Choices(NamedTuple):
    """Pairs of places in `Replies`. A group's are neighbours."""

    group: Ints
    better: Ints
    worse: Ints
    margin: Floats

    def take(self, rows: Ints | Mask) -> "Choices":
        return Choices(*(each[rows] for each in self))


def run_lengths(values: Ints) -> Ints:
    """Of each run of equal numbers, none of which is below 0."""
    return np.diff(np.flatnonzero(np.diff(values, prepend=-1, append=-1)))


def places_in_runs(sizes: Ints) -> Ints:
    return np.arange(sizes.sum()) - offsets_of(sizes)[:-1].repeat(sizes)


def choices_of(
    replies: Replies, options: ReadOptions, scales: Floats
) -> tuple[Choices, dict[str, Ints]]:
    """Also returns, for each reason in turn, the groups that it leaves with no choice.

    A margin is the mean of the scorers', each divided by its scale.
    """
    scores = replies.scores.clip(-_HUGE, _HUGE) / scales
    order = np.lexsort((-scores.mean(axis=1), replies.group))
    sizes = run_lengths(replies.group)
    ranks = places_in_runs(sizes)
    below = sizes.repeat(sizes) - 1 - ranks
    if options.pairing == "top-two":
        below = np.minimum(below, ranks == 0)
    # The worst comes first, so that of equal margins the one between the two ends is taken.
    first = owners_of(below)
    better, worse = order[first], order[first + below[first] - places_in_runs(below)]
    leads = scores[better] - scores[worse]
    choices = Choices(replies.group[better], better, worse, leads.mean(axis=1))
    tests = {
        "equal_scores": (leads != 0).any(axis=1),
        "scorers_disagree": (leads >= 0).all(axis=1),
        "margin_too_small": choices.margin >= options.min_margin * (1 - _ROUNDING),
        "identical_responses": replies.text[better] != replies.text[worse],
    }
    kept, left, lost = np.ones(len(better), bool), np.unique(choices.group), {}
    for reason, passes in tests.items():
        if not passes.all():
            kept &= passes
            lost[reason] = np.setdiff1d(left, choices.group[kept])
    return choices.take(kept), lost


def scales_of(replies: Replies) -> Floats:
    """Each scorer's root mean square margin between two replies to one prompt."""
    sizes = run_lengths(replies.group)
    if replies.scores.shape[1] == 1 or not len(sizes):
        return np.ones(replies.scores.shape[1])
    means = np.add.reduceat(replies.scores, offsets_of(sizes)[:-1]) / sizes[:, None]
    squares = sizes.repeat(sizes) @ (replies.scores - means.repeat(sizes, axis=0)) ** 2
    scales = np.sqrt(squares / max(1, (sizes * (sizes - 1) // 2).sum()))
    return np.where(scales > 0, scales, 1.0)


def best_of_each(groups: Ints, starts: Ints, values: Floats, most: int) -> Ints:
    """The places of each run's `most` highest values. Of equal ones, the first wins."""
    sizes, values, found = np.diff(starts, append=len(values)), values.copy(), [starts[:0]]
    for _ in range(min(most, sizes.max(initial=0))):
        is_top = values == np.maximum.reduceat(values, starts).repeat(sizes)
        tops = np.flatnonzero(is_top & (values > -np.inf))
        found.append(tops[np.diff(groups[tops], prepend=-1) != 0])
        values[found[-1]] = -np.inf
    return np.concatenate(found)


def starts_of(groups: Ints) -> Ints:
    return offsets_of(run_lengths(groups))[:-1]
