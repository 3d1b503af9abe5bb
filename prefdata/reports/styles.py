"""Whether a scorer favours a measure other than the words, such as bold text or the user's own.

Longer replies have more of most things. So in each bin of gap in length, the pairs in which the
reply with more is the longer count as much as those in which it is the shorter: a scorer that
only counts words then picks the reply with more half of the time. Another style can be held even
along with length.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from prefdata.formats.sets import GAP_IN
from prefdata.reports.rewards import CORRECT, WORD_GAP, RewardFigures
from prefdata.stats.parts import Rows
from prefdata.stats.resampling import Estimate, Figures, Resampler, Totals, ratio
from prefdata.support.spans import Floats
from prefdata.table.cells import BINS, balanced_counts, cells_of
from prefdata.table.measures import measure_of, strata_of


class StyleFigures(Figures):
    def __init__(
        self,
        measure: str,
        scorer: RewardFigures,
        resampler: Resampler,
        also_even: str | None = None,
    ) -> None:
        super().__init__()
        self._measure, self._resampler, self.also_even = measure, resampler, also_even
        self._balanced(self._by_length(scorer.originals))
        self._raw(self._by_length(scorer.plain))
        self._strata(scorer.originals)

    def _by_length(self, rows: Rows) -> Totals:
        """A cell is a bin of gap in length, which side is longer, and which has more of each."""
        gaps = [
            pl.col(GAP_IN + name).fill_null(0) for name in (self.also_even, self._measure) if name
        ]
        is_length = self._measure == "tokens"  # Then there is no other length to hold even.
        gaps.insert(0, (gaps[-1] if is_length else WORD_GAP).alias("length"))

        def placed(frame: pl.DataFrame) -> pl.DataFrame:
            own = [column.to_numpy() for column in frame.drop("block", "correct")]
            cells = cells_of(own) - is_length * 3 * np.sign(own[0]).astype(np.int64)
            return frame.select("block", "correct", cell=cells)

        frames = rows.frames("block", *gaps, correct=CORRECT)
        return self._resampler.totals(map(placed, frames), BINS * 3 ** len(gaps))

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
        names = strata_of(self._measure)
        totals = self._resampler.totals(frames, 3 * len(names))
        counts, bins = totals["rows"], np.arange(len(names)).repeat(3)
        kept = balanced_counts(counts, len(names))
        right = np.nan_to_num(ratio(totals["correct"], counts)) * kept
        self.curves["strata"] = []
        for index in np.unique(bins[counts[0] > 0]).tolist():
            right_in, kept_in = (each[:, bins == index].sum(axis=1) for each in (right, kept))
            estimate = totals.estimate(ratio(right_in, kept_in), bins == index)
            self.curves["strata"].append((names[index], replace(estimate, rows=int(kept_in[0]))))


def _by_side(sums: Floats) -> Floats:
    """[the chosen side has more, or fewer; resamples; bins; how the side with more leans in what
    is held even]."""
    cells = sums.reshape(len(sums), BINS, -1, 3)
    return np.stack([cells[:, :, :, 2], cells[:, :, ::-1, 0]])


def _with_length_even(counts: Floats) -> Floats:
    return np.asarray(np.minimum(counts, counts[..., ::-1]))


def _mean(totals: Totals, rates: Floats, weights: Floats) -> Estimate:
    samples = ratio((np.nan_to_num(rates) * weights).sum(axis=(1, 2)), weights.sum(axis=(1, 2)))
    differing = np.arange(3 * weights[0].size) % 3 != 1
    return replace(totals.estimate(samples, differing), rows=int(weights[0].sum()))
