"""`prefdata.report`: from files of results to figures with intervals."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import polars as pl

from prefdata.errors import require
from prefdata.evalsets.strata import FEW_PAIRS
from prefdata.formats.packs import SIDES
from prefdata.reports import policies
from prefdata.reports.breakdowns import (
    gap_measures,
    length_biases,
    of_sources,
    of_styles,
    styles_of,
)
from prefdata.reports.catalogue import METRICS, PARTS
from prefdata.reports.comparing import curves_of, metrics_of, pooled
from prefdata.reports.decision import decision_on
from prefdata.reports.inputs import Inputs, read_inputs
from prefdata.reports.reply_styles import of_replies, reply_measures
from prefdata.reports.result import Report
from prefdata.reports.rewards import CORRECT, RewardFigures
from prefdata.reports.seeds import by_model
from prefdata.reports.settings import DecisionSettings
from prefdata.reports.verdict import gravest, lean_of
from prefdata.stats.parts import Rows
from prefdata.stats.resampling import RESAMPLES, Figures, Resampler
from prefdata.support.arguments import keywords_of
from prefdata.support.scratch import temporary_folder
from prefdata.support.settings import filled, listed
from prefdata.table.reasoning import divided

FORMAT_VERSION = 1
_TRAINING_POINTS = 100
_TRAINING_CURVES = (
    *("loss", "eval_loss", "eval_accuracy", "eval_length_correlation"),
    *("eval_accuracy_chosen_longer", "eval_accuracy_chosen_shorter", "eval_ending_shift"),
)


@keywords_of(DecisionSettings)
def report(
    *files: Any, seed: int = 0, on: str | Sequence[str] | None = None, **given: Any
) -> Report:
    """The figures of `prefdata report --json`. A dict gives a name to each file's model.

    A file, a table or a frame holds scores, generations or verdicts. Scores need no evaluation
    set: rows of `prompt`, `chosen`, `rejected`, `chosen_score` and `rejected_score` will do. A
    run's folder adds its training curves. `on` names one measure to take for the length of scored
    replies, in place of all of them, and the only styles to show. Models named NAME/seed-0,
    NAME/seed-1 and so on are pooled.
    """
    deciding = filled(DecisionSettings, given)
    named: list[tuple[str | None, Any]] = []
    for file in files:
        require(
            not (isinstance(file, Mapping) and "chosen_score" in file),
            "A dict gives names to files or tables. Pass columns as pyarrow.table(columns).",
        )
        named += file.items() if isinstance(file, Mapping) else [(None, file)]
    with temporary_folder() as scratch:
        inputs = read_inputs(named, seed, Path(scratch))
        return Report(_figures(inputs, seed, listed(on or ()), deciding))


def _figures(
    inputs: Inputs, seed: int, on: list[str], deciding: DecisionSettings
) -> dict[str, Any]:
    pairs, resampler = inputs.pairs, inputs.resampler
    measures = gap_measures(pairs)
    known = dict.fromkeys([*PARTS, *measures, *reply_measures(inputs.generations)])
    for name in on:
        require(
            name in known,
            f"Unknown measure {name!r}. Choose from: {', '.join(known)}. For another, give "
            "--measure to `evalset`, or here if the results are beside their replies' text.",
        )
    lengths, asked_for = [n for n in on if n in PARTS], [n for n in on if n not in PARTS]
    require(len(lengths) < 2, f"Name at most one of {', '.join(PARTS)}. The default is all.")
    if lengths:
        pairs = pairs.each(lambda part: _measured_by(part, lengths[0]))
        inputs.notes.append(
            f"In scores, a reply's length is its {lengths[0]}, and no other is balanced."
        )
    models = dict.fromkeys(model for model, _ in inputs.scored)
    scorers = {model: RewardFigures(pairs.where(model=model), resampler) for model in models}
    for model, own in scorers.items() if deciding.decide_by == "stratified_accuracy" else ():
        rows = pairs.where(model=model, set="stratified")
        own.metrics[deciding.decide_by] = resampler.mean(rows, CORRECT)
    measured: list[tuple[str, str, Figures]] = [(name, "", own) for name, own in scorers.items()]
    for frame, measure in (
        (inputs.generations, policies.of_generations),
        (inputs.replies, policies.of_scored_replies),
        (inputs.verdicts, policies.of_verdicts),
    ):
        measured += [
            (m, context, measure(rows, resampler)) for m, context, rows in _by_model(frame)
        ]

    metrics = metrics_of(measured, METRICS)
    biases = length_biases(scorers, metrics)
    for model in set(inputs.self_labelled) & metrics.get("picks_longer_raw", {}).keys():
        # On its own labels, the balanced rate is a half whatever its taste.
        biases[model] = {"words": lean_of(metrics["picks_longer_raw"][model]) or "unclear"}
    styles = styles_of(pairs, asked_for)
    runs = dict.fromkeys(run for run, _, _ in measured)
    figures = {
        "format_version": FORMAT_VERSION,
        "resamples": RESAMPLES,
        "seed": seed,
        "seeds": {model: len(own) for model, own in by_model(runs.items()).items()},
        "length_bias": {name: gravest(each.values()) for name, each in biases.items()},
        "length_bias_by_measure": biases,
        **({"self_labelled": inputs.self_labelled} if inputs.self_labelled else {}),
        **of_styles(scorers, styles, resampler),
        "reply_styles": of_replies(inputs.generations, asked_for, resampler),
        "sources": of_sources(pairs, list(models), styles, resampler, inputs.notes),
        "metrics": metrics,
        "pick_the_longer": _pick_the_longer(pairs, inputs.scored, resampler),
        "curves": curves_of(measured),
        "scales": {
            model: {"mean": fmean(s.score_mean for s in own), "sd": fmean(s.score_sd for s in own)}
            for model, own in by_model(scorers.items()).items()
        },
        "training": {model: _training(own) for model, own in by_model(inputs.runs.items()).items()},
        "notes": [
            *inputs.notes,
            *_cautions(inputs, scorers),
            *(f"{model}: {note}" for model, _, own in measured for note in own.notes),
        ],
    }
    return (decision_on(figures, pooled(measured), deciding) if deciding.decide else {}) | figures


def _measured_by(pairs: pl.LazyFrame, measure: str) -> pl.LazyFrame:
    for side in SIDES:
        words, reasoning = pl.col(f"{side}_words"), pl.col(f"{side}_reasoning_words").fill_null(0)
        length = dict(zip(PARTS, (words, reasoning, words - reasoning), strict=True))[measure]
        pairs = pairs.with_columns(
            length.alias(f"{side}_words"), (0 * reasoning).alias(f"{side}_reasoning_words")
        )
    return pairs


def _by_model(rows: pl.DataFrame) -> Iterator[tuple[str, str, pl.DataFrame]]:
    for (model, context), own in rows.partition_by("model", "context", as_dict=True).items():
        yield model, context, own


def _pick_the_longer(
    pairs: Rows, scored: list[tuple[str, str]], resampler: Resampler
) -> dict[str, float]:
    """The figures of a model whose score is the number of words, on the same rows."""
    if not scored:
        return {}
    first_models = {name: model for model, name in reversed(scored)}
    rows = pairs.where(pl.col("model") == pl.col("set").replace(first_models)).each(
        lambda part: part.with_columns(
            chosen_score=pl.col("chosen_words").cast(pl.Float64),
            rejected_score=pl.col("rejected_words").cast(pl.Float64),
            chosen_cut_score=pl.lit(None, pl.Float64),
            prefix_tokens=pl.lit(None, pl.List(pl.Int32)),
        )
    )
    metrics = RewardFigures(rows, resampler).metrics
    return {name: each.value for name, each in metrics.items() if math.isfinite(each.value)}


def _training(seeds: list[list[dict[str, Any]]]) -> dict[str, list[dict[str, float]]]:
    """Each curve of a model, with its seeds averaged, and neighbouring steps if there are many."""
    curves = {}
    for name in _TRAINING_CURVES:
        by_step: dict[int, list[float]] = {}
        for row in (row for rows in seeds for row in rows):
            if isinstance(value := row.get(name), int | float) and math.isfinite(value):
                by_step.setdefault(row["step"], []).append(value)
        if points := [(step, fmean(values)) for step, values in sorted(by_step.items())]:
            parts = np.array_split(np.array(points, float), min(len(points), _TRAINING_POINTS))
            curves[name] = [
                dict(zip(("x", "value"), p.mean(axis=0).tolist(), strict=True)) for p in parts
            ]
    return curves


def _cautions(inputs: Inputs, scorers: dict[str, RewardFigures]) -> Iterator[str]:
    thin = dict.fromkeys(
        f"{gap} ({each.rows})"
        for own in scorers.values()
        for gap, each in own.curves.get("strata", [])
        if each.rows < FEW_PAIRS
    )
    if thin:
        yield (
            f"Too few balanced pairs (under {FEW_PAIRS}) to count for the worst stratum, at these "
            f"gaps in words: {', '.join(thin)}."
        )
    for model, own in scorers.items():
        for probe in ("empty_prompt", "random_prompt"):
            if f"{probe}_accuracy" in own.metrics and f"{probe}_agreement" not in own.metrics:
                yield f"{model}: agreement with {probe} needs scores on the set `plain` too."
        if "picks_longer" in own.metrics and "accuracy" not in own.metrics:
            yield (
                f"{model}: only a strong length bias can be told from `stratified` alone, whose "
                "rows were picked by their labels. Score the set `plain` too."
            )
        if not own.score_sd:
            yield f"{model} gives every reply the same score."
    for model, _, rows in _by_model(inputs.generations):
        for count, what in (
            ((rows["finish_reason"] == "length").sum(), "were cut off, and would have been longer"),
            (
                sum(not divided(output)[1].strip() for output in rows["output"]),
                'are empty or hold no answer, and so meet any "or less"',
            ),
        ):
            if count:
                yield f"{model}: {count:,} of {len(rows):,} replies {what}."
