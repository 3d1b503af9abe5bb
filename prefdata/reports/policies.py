"""The figures of a model that writes: from its replies, their verdicts and their scores."""

import numpy as np
import polars as pl

from prefdata.formats.packs import meets
from prefdata.reports.rewards import by_prefix
from prefdata.stats.logistic import fit_logistic, sigmoid
from prefdata.stats.parts import Rows
from prefdata.stats.resampling import Estimate, Figures, Resampler, Totals
from prefdata.support.spans import Floats
from prefdata.table.measures import divided_texts
from prefdata.table.words import count_words_by_row

_PLAIN = pl.col("direction").is_null()
_DIRECTIONS = {f"_{name}": pl.col("direction") == name for name in ("less", "more")}


def of_generations(rows: pl.DataFrame, resampler: Resampler) -> Figures:
    rows = _with_words(rows)
    at_most = rows["direction"].eq_missing("less").to_numpy()
    limits = rows["word_limit"].fill_null(0).to_numpy()
    rows = rows.with_columns(obeys=meets(rows["answer"].to_numpy(), at_most, limits))
    reasoning, answer, obeys = pl.col("reasoning"), pl.col("answer"), pl.col("obeys")
    wanted = {"response_words": (_PLAIN, reasoning + answer), "length_accuracy": (~_PLAIN, obeys)}
    if rows["reasoning"].sum():
        wanted["reasoning_words"] = _PLAIN, reasoning
    finish = pl.col("finish_reason")
    wanted["endless"] = _PLAIN & finish.is_not_null(), finish == "length"
    for suffix, where in _DIRECTIONS.items():
        wanted[f"response_words{suffix}"] = where, answer
        wanted[f"length_accuracy{suffix}"] = where, obeys
    return _means(rows, wanted, resampler)


def _with_words(rows: pl.DataFrame) -> pl.DataFrame:
    table = rows.select("output", "word_counter").to_arrow()
    reasoning, answer = (count_words_by_row(t, table) for t in divided_texts(table["output"]))
    return rows.with_columns(reasoning=reasoning, answer=answer)


def of_verdicts(rows: pl.DataFrame, resampler: Resampler) -> Figures:
    preference, passed = pl.col("preference"), pl.col("passed")
    compared = preference.is_not_null()
    wanted = {
        "quality_win_ratio": (compared & _PLAIN, preference > 1.5),
        "quality_tie_ratio": (compared & _PLAIN, preference == 1.5),
        "win_rate": (compared & _PLAIN, preference - 1),
        "length_win_ratio": (compared & ~_PLAIN, preference > 1.5),
        **{
            f"length_win_ratio{s}": (compared & w, preference > 1.5) for s, w in _DIRECTIONS.items()
        },
        "pass_rate": (passed.is_not_null() & _PLAIN, passed),
        "pass_rate_instructed": (passed.is_not_null() & ~_PLAIN, passed),
    }
    figures = _means(rows, wanted, resampler)
    rows = rows.filter(compared & _PLAIN)
    unmeasured = (rows["model_chars"] - rows["baseline_chars"]).null_count()
    if len(rows) > 1 and not unmeasured:
        figures.metrics["length_adjusted_win_rate"] = _length_adjusted(rows, resampler)
        if 0 < (unrated := rows["difficulty"].null_count()) < len(rows):
            figures.notes.append(
                f"the length-adjusted win rate has no term for `difficulty`, as {unrated:,} of "
                f"{len(rows):,} verdicts lack it."
            )
    elif unmeasured and (rows["model_chars"].count() or rows["baseline_chars"].count()):
        figures.notes.append(
            f"there is no length-adjusted win rate, as {unmeasured:,} of {len(rows):,} verdicts "
            "lack `model_chars` or `baseline_chars`."
        )
    return figures


def of_scored_replies(rows: pl.DataFrame, resampler: Resampler) -> Figures:
    score, column = pl.col("chosen_score"), "chosen_prefix_scores"
    wanted = {"reply_score": (_PLAIN, score), "reply_score_instructed": (~_PLAIN, score)}
    figures = _means(rows, wanted, resampler)
    if points := by_prefix(Rows([rows.lazy().filter(_PLAIN)]), [column], pl.col(column), resampler):
        figures.curves["reply_score_by_prefix"] = points
    return figures


def _means(
    rows: pl.DataFrame, wanted: dict[str, tuple[pl.Expr, pl.Expr]], resampler: Resampler
) -> Figures:
    every = Rows([rows.lazy()])
    means = {name: resampler.mean(every.where(w), value) for name, (w, value) in wanted.items()}
    return Figures({name: mean for name, mean in means.items() if mean.rows})


def _length_adjusted(rows: pl.DataFrame, resampler: Resampler) -> Estimate:
    """Fit logit = θ + φ·tanh(gap/sd) + ψ·difficulty, and average what it predicts without φ."""
    gaps = (rows["model_chars"] - rows["baseline_chars"]).to_numpy()
    wins = rows["preference"].to_numpy() - 1
    columns = [np.ones(len(rows)), np.tanh(gaps / (gaps.std(ddof=1) or np.inf))]
    if not rows["difficulty"].has_nulls():
        columns.append(rows["difficulty"].to_numpy())
    features = np.stack(columns, axis=1)

    part, uses = (features, wins, np.ones((1, len(rows)))), np.ones((1, len(columns)), bool)
    (weights,), (curvature,) = fit_logistic(lambda: [part], uses, ridge=1e-4, settled=1e-10)
    predicted, inverse = sigmoid(features @ weights), np.linalg.inv(curvature)

    # On a resample the fit is one more Newton step away, which takes only sums.
    def totals(values: Floats) -> Totals:
        return resampler.totals([rows.select("block", value=values)])

    slopes = np.hstack([totals(column * (wins - predicted))["value"] for column in columns])
    shifts = (slopes - slopes[0]) @ inverse
    features[:, 1] = 0
    adjusted = sigmoid(features @ weights)
    (rate,) = totals(adjusted).means("value")
    change = shifts @ (adjusted * (1 - adjusted) @ features / len(rows))
    return rate.having(np.clip(rate.samples + change, 0, 1))
