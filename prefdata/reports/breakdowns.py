"""Scorers' verdicts: on length, on each other measure, and within each source."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import polars as pl

from prefdata.evalsets.strata import FEW_PAIRS
from prefdata.formats.sets import GAP_IN, ORIGINAL_SETS, SOURCE
from prefdata.reports.catalogue import METRICS, SOURCE_METRICS, STYLE_METRICS
from prefdata.reports.comparing import curves_of, mean_of, metrics_of
from prefdata.reports.rewards import RewardFigures
from prefdata.reports.seeds import by_model
from prefdata.reports.styles import StyleFigures
from prefdata.reports.verdict import bias_by_measure, gravest, style_bias
from prefdata.stats.parts import Rows
from prefdata.stats.resampling import Figures, Resampler
from prefdata.table.measures import FORMATTING

_MOST_SOURCES = 20
Scorers = Mapping[str, RewardFigures]


class Styles(NamedTuple):
    judged: list[str]  # A verdict must not depend on which others are shown.
    shown: list[str]


def length_biases(scorers: Scorers, metrics: dict[str, Any]) -> dict[str, dict[str, str]]:
    seeds = by_model(scorers.items())
    return {
        name: {"words": "all_ties"} if _tie(seeds[name]) else bias_by_measure(metrics, name)
        for name in metrics.get("picks_longer", {})
    }


def _tie(seeds: Sequence[RewardFigures]) -> bool:
    return all(each.ties_every_pair for each in seeds)


def gap_measures(pairs: Rows) -> list[str]:
    """Those whose gaps the scores carry."""
    return [name.removeprefix(GAP_IN) for name in pairs.columns if name.startswith(GAP_IN)]


def styles_of(pairs: Rows, asked_for: Sequence[str]) -> Styles:
    """Formatting in which hardly any pair differs would only crowd the report."""
    measures = gap_measures(pairs)
    telling = [
        name
        for name in measures
        if name not in FORMATTING or pairs.sum(pl.col(GAP_IN + name) != 0) >= FEW_PAIRS
    ]
    shown = [name for name in asked_for if name in measures] if asked_for else telling
    return Styles(list(dict.fromkeys([*telling, *shown])) if shown else [], shown)


class _Style(NamedTuple):
    figures: Figures
    also_even: str | None

    @property
    def verdict(self) -> str:
        return style_bias(metrics_of([("", "", self.figures)], STYLE_METRICS), "")


def of_styles(scorers: Scorers, measures: Styles, resampler: Resampler) -> dict[str, Any]:
    seeds = by_model(scorers.items())
    found = {model: _each_style(own, measures, resampler) for model, own in seeds.items()}
    styles = {}
    for measure in measures.shown:
        if own := {model: each[measure] for model, each in found.items() if measure in each}:
            measured = [(model, "", style.figures) for model, style in own.items()]
            styles[measure] = {
                "metrics": metrics_of(measured, STYLE_METRICS),
                "strata": curves_of(measured)["strata"],
                "also_even": {m: style.also_even for m, style in own.items() if style.also_even},
            }
    biases = {
        model: {m: "all_ties" if _tie(seeds[model]) else style.verdict for m, style in own.items()}
        for model, own in found.items()
        if own
    }
    return {"style_bias": biases, "styles": styles}


def _each_style(
    seeds: Sequence[RewardFigures], measures: Styles, resampler: Resampler
) -> dict[str, _Style]:
    """Styles come together, so the strongest bias can feign or hide another. It is held even."""

    def style(measure: str, also_even: str | None = None) -> _Style:
        runs = (StyleFigures(measure, each, resampler, also_even) for each in seeds)
        return _Style(mean_of(list(runs)), also_even)

    styles = {
        measure: style(measure)
        for measure in measures.judged
        if seeds[0].originals.sum(pl.col(GAP_IN + measure).is_not_null())
    }
    biased = [m for m, own in styles.items() if m != "tokens" and own.verdict in ("more", "fewer")]
    shown = {measure: styles[measure] for measure in measures.shown if measure in styles}
    if not biased:
        return shown
    strongest = max(biased, key=lambda m: abs(styles[m].figures.metrics["picks_more"].value - 0.5))
    for measure in [m for m in shown if m not in (strongest, "tokens")]:
        again = style(measure, strongest)
        if again.figures.metrics["picks_more"].rows >= FEW_PAIRS:
            shown[measure] = again
    return shown


def of_sources(
    pairs: Rows, models: list[str], measures: Styles, resampler: Resampler, notes: list[str]
) -> dict[str, Any]:
    """The largest first. One source alone would repeat the whole."""
    pairs, sizes = pairs.where(pl.col("set").is_in(ORIGINAL_SETS)), Counter[str]()
    for frame in pairs.frames(SOURCE) if SOURCE in pairs.columns else ():
        sizes.update(dict(frame[SOURCE].drop_nulls().value_counts().rows()))
    if len(sizes) > _MOST_SOURCES:
        notes.append(f"Of {len(sizes):,} sources, only the {_MOST_SOURCES} largest are shown.")
    sources = {}
    for source in sorted(sizes, key=lambda name: (-sizes[name], name))[:_MOST_SOURCES]:
        own = {model: pairs.where(model=model, source=source) for model in models}
        scorers = {
            model: RewardFigures(rows, resampler)
            for model, rows in own.items()
            if len(sizes) > 1 and rows.sum(pl.col("is_common"))
        }
        metrics = metrics_of([(model, "", own) for model, own in scorers.items()], METRICS)
        if scorers:
            biases = length_biases(scorers, metrics)
            sources[source] = {
                "length_bias": {model: gravest(each.values()) for model, each in biases.items()},
                "style_bias": of_styles(scorers, measures, resampler)["style_bias"],
                "metrics": {name: metrics[name] for name in SOURCE_METRICS if name in metrics},
            }
    return sources
