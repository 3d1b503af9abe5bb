"""Whether a scorer favours a measure other than the words, such as bold text or the user's own.

Longer replies have more of most things. So in each bin of gap in length, the pairs in which the
reply with more is the longer count as much as those in which it is the shorter: a scorer that
only counts words then picks the reply with more half of the time.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from prefdata.cells import BINS, balanced_counts, cells_of
from prefdata.formats.sets import GAP_IN
from prefdata.measures import measure_of, strata_of
from prefdata.reports.parts import Rows
from prefdata.reports.resampling import Estimate, Figures, Resampler, Totals, ratio
from prefdata.reports.rewards import CORRECT, WORD_GAP
from prefdata.support.spans import Floats

_DIFFERING = np.arange(9 * BINS) % 3 != 1  # The cells in which one side has more.


class StyleFigures(Figures):
    def __init__(self, measure: str, originals: Rows, plain: Rows, resampler: Resampler) -> None:
        super().__init__()
        self._measure, self._resampler = measure, resampler
        self._balanced(self._by_length(originals))
        self._raw(self._by_length(plain))
        self._strata(originals)

    def _by_length(self, rows: Rows) -> Totals:
        """A cell is a bin of gap in length, which side is longer, and which has more."""
        gap = pl.col(GAP_IN + self._measure).fill_null(0)
        is_length = self._measure == "tokens"  # Then there is no other length to hold even.
        length = gap if is_length else WORD_GAP

        def placed(frame: pl.DataFrame) -> pl.DataFrame:
            lengths, gaps = frame["length"].to_numpy(), frame["gap"].to_numpy()
            cells = cells_of([lengths, gaps]) - is_length * 3 * np.sign(lengths).astype(np.int64)
            return frame.select("block", "correct", cell=cells)

        frames = rows.frames("block", correct=CORRECT, gap=gap, length=length)
        return self._resampler.totals(map(placed, frames), 9 * BINS)

    def _balanced(self, totals: Totals) -> None:
        counts, correct = _by_side(totals["rows"]), _by_side(totals["correct"])
        weights = _with_length_even(counts.min(axis=0))
        more, fewer = (_mean(totals, each, weights) for each in ratio(correct, counts))
        self.metrics |= {"accuracy_chosen_more": more, "accuracy_chosen_fewer": fewer}
        picks = (more.samples + 1 - fewer.samples) / 2
        self.metrics["picks_more"] = replace(more, samples=picks, rows=2 * more.rows)

    def _raw(self, totals: Totals) -> None:
        counts, correct = _by_side(totals["rows"]), _by_side(totals["correct"])
        picks = ratio(correct[0] + counts[1] - correct[1], counts.sum(axis=0))
        self.metrics["picks_more_raw"] = _mean(totals, picks, _with_length_even(counts.sum(axis=0)))

    def _strata(self, rows: Rows) -> None:
        edges = measure_of(self._measure).edges
        frames = (
            each.select("block", "correct", cell=cells_of([each["gap"].to_numpy()], edges))
            for each in rows.frames("block", correct=CORRECT, gap=GAP_IN + self._measure)
        )
        totals = self._resampler.totals(frames, 3 * BINS)
        counts, bins = totals["rows"], np.arange(BINS).repeat(3)
        kept = balanced_counts(counts)
        right = np.nan_to_num(ratio(totals["correct"], counts)) * kept
        self.curves["strata"] = []
        for index in np.unique(bins[counts[0] > 0]).tolist():
            right_in, kept_in = (each[:, bins == index].sum(axis=1) for each in (right, kept))
            estimate = totals.estimate(ratio(right_in, kept_in), bins == index)
            point = strata_of(self._measure)[index], replace(estimate, rows=int(kept_in[0]))
            self.curves["strata"].append(point)


def _by_side(sums: Floats) -> Floats:
    """[the chosen side has more, or fewer; resamples; bins; the side with more is shorter, as long,
    or longer]."""
    cells = sums.reshape(-1, BINS, 3, 3)
    return np.stack([cells[:, :, :, 2], cells[:, :, ::-1, 0]])


def _with_length_even(counts: Floats) -> Floats:
    return np.asarray(np.minimum(counts, counts[..., ::-1]))


def _mean(totals: Totals, rates: Floats, weights: Floats) -> Estimate:
    samples = ratio((np.nan_to_num(rates) * weights).sum(axis=(1, 2)), weights.sum(axis=(1, 2)))
    return replace(totals.estimate(samples, _DIFFERING), rows=int(weights[0].sum()))
