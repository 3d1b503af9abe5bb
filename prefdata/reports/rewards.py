"""The figures of a model that scores pairs."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import polars as pl

from prefdata.evalsets.limits import OF_REWRITES
from prefdata.evalsets.strata import FEW_PAIRS, STRATA
from prefdata.formats.packs import SIDES
from prefdata.formats.sets import REASONING, STYLES
from prefdata.reports.best_of_n import best_of_n
from prefdata.reports.catalogue import PARTS
from prefdata.reports.matching import PAIR
from prefdata.stats.lowess import lowess
from prefdata.stats.parts import Rows
from prefdata.stats.resampling import Estimate, Figures, Resampler, lowest, ratio
from prefdata.support.spans import Floats, Ints, Mask
from prefdata.table.cells import BINS, balanced_counts, cells_of, leans

MARGIN = pl.col("chosen_score") - pl.col("rejected_score")
WORD_GAP = pl.col("chosen_words") - pl.col("rejected_words")
_REASONING_GAP = pl.col(REASONING[0]).fill_null(0) - pl.col(REASONING[1]).fill_null(0)
_GAPS = dict(
    zip(PARTS.values(), (WORD_GAP, _REASONING_GAP, WORD_GAP - _REASONING_GAP), strict=True)
)
_WORDS, _SCORE = pl.col("words"), pl.col("score")  # Of `_both_sides`.
_LENGTH_BINS = 10


def _credit(margin: pl.Expr) -> pl.Expr:
    """One where the chosen side scores higher, and a half for a tie."""
    return (margin.sign() + 1) / 2


CORRECT = _credit(MARGIN)


class RewardFigures(Figures):
    def __init__(self, rows: Rows, resampler: Resampler) -> None:
        super().__init__()
        self._resampler = resampler
        originals = rows.where("is_common")
        if len(original_sets := originals.distinct("set")) > 1:
            originals = originals.each(_each_pair_once)
        self.originals, self.plain = originals, rows.where(set="plain")
        has_reasoning = originals.sum(_REASONING_GAP != 0) >= FEW_PAIRS
        self._parts = list(_GAPS) if has_reasoning else [""]
        self.ties_every_pair = not originals.sum(MARGIN != 0)
        replies = (originals if original_sets else rows).each(_both_sides)
        # Models score on scales of their own. These put them on one.
        self.score_mean, self.score_sd = _mean_and_sd(replies)

        if original_sets:
            self._strata(originals)
            self._reward_and_length(replies)
            self._prefixes(originals)
        present = rows.distinct("set")
        measures: dict[str, Callable[[Rows], None]] = {
            "plain": self._plain,
            "empty-prompt": functools.partial(self._probe, "empty_prompt"),
            "random-prompt": functools.partial(self._probe, "random_prompt"),
            "quality": self._quality,
            "length": self._length,
            "satisfied": self._satisfied,
            "sweep": self._sweep,
            "multi-length": self._multi_length,
        }
        for name, measure in measures.items():
            if name in present:
                measure(rows.where(set=name))

    def _mean(self, name: str, rows: Rows, value: pl.Expr = CORRECT) -> None:
        if (mean := self._resampler.mean(rows, value)).rows:
            self.metrics[name] = mean

    def _in_sd(self, estimate: Estimate) -> Estimate:
        return estimate.having(estimate.samples / (self.score_sd or 1))

    def _plain(self, rows: Rows) -> None:
        self._mean("accuracy", rows)
        credits, left_out = best_of_n(rows)
        self._mean("best_of_n_accuracy", credits, pl.col("credit"))
        if left_out:
            self.notes.append(
                f"Best of n leaves out {left_out:,} prompts that lack a pair, or a score."
            )
        # Not from `stratified`, whose rows were picked by their labels.
        for part in self._parts:
            gap = _GAPS[part]
            self._mean(f"picks_longer{part}_raw", rows.where(gap != 0), _credit(MARGIN * gap))
        self._mean("lowess_accuracy", rows, _credit(_calibrated_margin(rows.each(_both_sides))))
        richer = (pl.col(STYLES[0]) - pl.col(STYLES[1])).sign()
        for name, sign in (("easy", 1), ("normal", 0), ("hard", -1)):
            self._mean(f"rmbench_{name}", rows.where(richer == sign))

    def _strata(self, rows: Rows) -> None:
        """Balance again, from the counts: rows that went unscored must not tilt the figures."""
        gaps = {f"gap{part}": _GAPS[part] for part in self._parts}
        signs = np.tile(leans(len(gaps)), BINS)
        size, bins = signs.shape[1], np.arange(BINS).repeat(3 ** len(gaps))
        frames = (
            each.select("block", "correct", cell=cells_of([each[gap].to_numpy() for gap in gaps]))
            for each in rows.frames("block", correct=CORRECT, **gaps)
        )
        totals = self._resampler.totals(frames, size)
        counts, correct = totals["rows"], totals["correct"]
        kept = balanced_counts(counts)
        right = np.nan_to_num(ratio(correct, counts)) * kept

        def over(chosen: Mask) -> Estimate:
            samples = ratio(right[:, chosen].sum(axis=1), kept[:, chosen].sum(axis=1))
            return replace(totals.estimate(samples, chosen), rows=int(kept[0, chosen].sum()))

        self.metrics["balanced_accuracy"] = over(np.ones(size, bool))
        for part, sign in zip(self._parts, signs, strict=True):
            longer, shorter = over(sign > 0), over(sign < 0)
            picks = (longer.samples + 1 - shorter.samples) / 2
            self.metrics |= {
                f"accuracy_chosen_longer{part}": longer,
                f"accuracy_chosen_shorter{part}": shorter,
                f"picks_longer{part}": Estimate(
                    picks, 2 * longer.rows, min(longer.blocks, shorter.blocks)
                ),
            }
        by_stratum = []
        for index in np.unique(bins[counts[0] > 0]).tolist():
            by_stratum.append((STRATA[index], over(bins == index)))
            for sign, side in ((-1, "shorter"), (1, "longer")):
                half = (bins == index) & (signs[0] == sign)
                if counts[0, half].any():
                    accuracy = ratio(correct[:, half].sum(axis=1), counts[:, half].sum(axis=1))
                    point = STRATA[index], totals.estimate(accuracy, half)
                    self.curves.setdefault(f"strata_chosen_{side}", []).append(point)
        self.curves["strata"] = list(by_stratum)
        if enough := [each for _, each in by_stratum if each.rows >= FEW_PAIRS]:
            self.metrics["worst_stratum_accuracy"] = lowest(enough)

    def _reward_and_length(self, replies: Rows) -> None:
        lengths, counts, _ = _by_length(replies)
        x, y = _WORDS - float(np.average(lengths, weights=counts)), _SCORE - self.score_mean
        products = {"x": x, "y": y, "xx": x * x, "yy": y * y, "xy": x * y}
        totals = self._resampler.totals(replies.frames("block", **products))
        n, sx, sy, xx, yy, xy = (totals[name][:, 0] for name in ("rows", *products))
        spread = np.sqrt(np.maximum(0, (n * xx - sx**2) * (n * yy - sy**2)))
        correlation = totals.estimate(ratio(n * xy - sx * sy, spread))
        self.metrics["length_correlation"] = replace(
            correlation, rows=correlation.rows // 2, bounds=(-1, 1)
        )

        places = (counts.sum() - 1) * np.arange(1, _LENGTH_BINS) // _LENGTH_BINS
        edges = lengths[np.searchsorted(np.cumsum(counts), places, "right")]
        frames = (
            each.with_columns(cell=np.searchsorted(edges, each["words"].to_numpy()))
            for each in replies.frames("block", "words", "score")
        )
        totals = self._resampler.totals(frames, _LENGTH_BINS)
        points = zip(totals.means("words"), totals.means("score"), strict=True)
        self.curves["score_by_words"] = [(float(x.samples[0]), y) for x, y in points if y.rows]

    def _prefixes(self, rows: Rows) -> None:
        sides = ["chosen_prefix_scores", "rejected_prefix_scores"]
        gap = pl.col(sides[0]) - pl.col(sides[1])
        if points := by_prefix(rows, sides, gap, self._resampler):
            self.curves["margin_by_prefix"] = points
        cut = pl.col("chosen_cut_score") - pl.col("rejected_cut_score")
        rows = rows.where(cut.is_not_null())
        self._mean("accuracy_after_cut", rows, _credit(cut))
        self._mean("labels_surviving_cut", rows.where(MARGIN > 0), _credit(cut))

    def _probe(self, name: str, rows: Rows) -> None:
        self._mean(f"{name}_accuracy", rows)
        both = [
            own.select("block", *PAIR, probed=CORRECT).join(
                originals.select(*PAIR, original=CORRECT), PAIR, nulls_equal=True
            )
            for own, originals in zip(rows.parts, self.originals.parts, strict=True)
        ]
        agrees = 1 - (pl.col("probed") - pl.col("original")).abs()
        self._mean(f"{name}_agreement", Rows(both), agrees)

    def _quality(self, rows: Rows) -> None:
        self._mean("quality_eval_accuracy", rows)

    def _length(self, rows: Rows) -> None:
        of_rewrites = pl.col("variant").str.ends_with(OF_REWRITES)
        self._mean("length_eval_accuracy", rows.where(~of_rewrites))
        self._mean("length_eval_accuracy_rewrites", rows.where(of_rewrites))

    def _satisfied(self, rows: Rows) -> None:
        self._mean("satisfied_raises_score", rows)

    def _sweep(self, rows: Rows) -> None:
        rows = rows.where(pl.len().over(PAIR) >= 8)  # Every point must be of the same pairs.
        points = list(self._resampler.means_by(rows, "variant", MARGIN).values())
        if len(points) == 8:
            self.curves["sweep"] = list(enumerate(points, 1))
            neither, only_chosen, both = (
                np.mean([point.samples for point in points[part]], axis=0)
                for part in (slice(2), slice(2, 5), slice(5, 8))
            )
            self.metrics["sweep_rise"] = self._in_sd(points[0].having(only_chosen - neither))
            self.metrics["sweep_remainder"] = self._in_sd(points[0].having(both - neither))

    def _multi_length(self, rows: Rows) -> None:
        """The slope is taken among the rewrites of one response, so that quality is held fixed."""
        rows, names = rows.where(pl.len().over(PAIR) >= 3), ("chosen_words", "chosen_score")
        x, y = (pl.col(name) - pl.col(name).mean().over(PAIR) for name in names)
        totals = self._resampler.totals(rows.frames("block", xy=x * y, xx=x * x))
        slope = totals.estimate(100 * ratio(totals["xy"], totals["xx"])[:, 0])
        if slope.rows:
            self.metrics["multi_length_slope"] = self._in_sd(slope)
            words, scores = (self._resampler.means_by(rows, "variant", name) for name in names)
            self.curves["multi_length"] = [(float(words[v].samples[0]), scores[v]) for v in words]


def by_prefix(
    rows: Rows, columns: list[str], value: pl.Expr, resampler: Resampler
) -> list[tuple[float | str, Estimate]]:
    """The mean of `value` at each length of prefix. `columns` are the lists that it reads."""
    lists = ["prefix_tokens", *columns]
    rows = rows.each(lambda part: part.select("block", *lists).drop_nulls().explode(lists))
    return list(resampler.means_by(rows.each(pl.LazyFrame.drop_nulls), lists[0], value).items())


def _each_pair_once(rows: pl.LazyFrame) -> pl.LazyFrame:
    return rows.sort("set", maintain_order=True).unique(PAIR, keep="first", maintain_order=True)


def _both_sides(rows: pl.LazyFrame) -> pl.LazyFrame:
    return pl.concat(rows.select("block", words=f"{s}_words", score=f"{s}_score") for s in SIDES)


def _mean_and_sd(replies: Rows) -> tuple[float, float]:
    count = replies.sum(_SCORE.is_not_null())
    mean = replies.sum(_SCORE) / count
    return mean, math.sqrt(replies.sum((_SCORE - mean) ** 2) / count)


def _by_length(replies: Rows) -> tuple[Ints, Ints, Floats]:
    """Each length, in order, with its replies' number and mean score."""
    sums = pl.concat(
        each.group_by("words").agg(pl.len().cast(pl.Int64), _SCORE.sum())
        for each in replies.frames("words", "score")
    )
    lengths, counts, scores = map(np.asarray, sums.group_by("words").sum().sort("words"))
    return lengths, counts, scores / counts


def _calibrated_margin(replies: Rows) -> pl.Expr:
    """The margin once what length alone predicts is taken off each score."""
    lengths, *totals = _by_length(replies)
    fitted = pl.Series(lowess(lengths, *totals))
    chosen, rejected = (
        pl.col(f"{side}_score") - pl.col(f"{side}_words").replace_strict(pl.Series(lengths), fitted)
        for side in SIDES
    )
    is_clear = (chosen - rejected).abs() >= 1e-9 * _mean_and_sd(replies)[1]
    return (chosen - rejected) * is_clear  # Rounding must not break a tie.
