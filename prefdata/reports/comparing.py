"""Models' figures side by side as JSON, each with its difference from the first model's."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prefdata.reports.catalogue import Metric
from prefdata.reports.seeds import model_of
from prefdata.stats.resampling import Estimate, Figures

Measured = Sequence[tuple[str, str, Figures]]  # Each with its model and its context.

_ON_OWN_SCALES = ("score_by_words", "margin_by_prefix", "sweep", "multi_length")


def pooled(measured: Measured) -> Measured:
    """With each model's seeds as one."""
    grouped: dict[tuple[str, str], list[Figures]] = {}
    for run, context, own in measured:
        grouped.setdefault((model_of(run), context), []).append(own)
    return [(*key, mean_of(runs)) for key, runs in grouped.items()]


def mean_of(runs: Sequence[Figures]) -> Figures:
    """A file of scores and one of replies hold different figures of the same run."""
    metrics: dict[str, list[Estimate]] = {}
    curves: dict[str, dict[float | str, list[Estimate]]] = {}
    for own in runs:
        for name, estimate in own.metrics.items():
            metrics.setdefault(name, []).append(estimate)
        for name, points in own.curves.items():
            by_place = curves.setdefault(name, {})
            for x, estimate in points:
                by_place.setdefault(x, []).append(estimate)
    return Figures(
        {name: _mean(each) for name, each in metrics.items()},
        {name: [(x, _mean(each)) for x, each in own.items()] for name, own in curves.items()},
    )


def _mean(estimates: Sequence[Estimate]) -> Estimate:
    first, *others = estimates
    return first.pooled_with(others) if others else first


def _labelled(entries: Sequence[tuple[str, str, Any]]) -> Iterator[tuple[str, str, Any]]:
    """Add the context to a model's name wherever one figure has several."""
    several = len({context for _, context, _ in entries}) > 1
    for model, context, value in entries:
        yield f"{model} ({context})" if several else model, context, value


def _compared(entries: Sequence[tuple[str, str, Estimate]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each labelled estimate as JSON, with its difference from the first in its context."""
    firsts: dict[str, tuple[str, Estimate]] = {}
    for label, context, estimate in entries:
        first_label, first = firsts.setdefault(context, (label, estimate))
        difference = None
        if first is not estimate and (gap := estimate.less(first)):
            paired = gap.to_json()
            difference = {"from": first_label} | {k: paired[k] for k in ("value", "low", "high")}
        yield label, estimate.to_json() | {"context": context, "difference": difference}


def metrics_of(measured: Measured, wanted: Mapping[str, Metric]) -> dict[str, dict[str, Any]]:
    metrics, measured = {}, pooled(measured)
    for name, metric in wanted.items():
        entries = [
            (model, context, estimate.as_a_share() if metric.unit == "share" else estimate)
            for model, context, own in measured
            if (estimate := own.metrics.get(name)) and math.isfinite(estimate.value)
        ]
        if entries:
            metrics[name] = dict(_compared(list(_labelled(entries))))
    return metrics


def curves_of(measured: Measured) -> dict[str, dict[str, list[Any]]]:
    curves: dict[str, dict[str, list[Any]]] = {}
    measured = pooled(measured)
    for name in dict.fromkeys(name for _, _, own in measured for name in own.curves):
        entries = [(m, c, own.curves[name]) for m, c, own in measured if name in own.curves]
        by_place: dict[float | str, list[tuple[str, str, Estimate]]] = {}
        curves[name] = {}
        for label, context, points in _labelled(entries):
            curves[name][label] = []
            for x, estimate in points:
                estimate = estimate.as_a_share() if name.startswith("strata") else estimate
                by_place.setdefault(x, []).append((label, context, estimate))
                *_, (_, point) = _compared(by_place[x])
                if name in _ON_OWN_SCALES:
                    point["difference"] = None
                curves[name][label].append({"x": x} | point)
    return curves
