"""Models' figures side by side as JSON, each with its difference from the first model's."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from prefdata.stats.resampling import Estimate, Figures

Measured = Sequence[tuple[str, str, Figures]]  # Each with its model and its context.

_ON_OWN_SCALES = ("score_by_words", "margin_by_prefix", "sweep", "multi_length")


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


def metrics_of(measured: Measured, names: Iterable[str]) -> dict[str, dict[str, Any]]:
    metrics = {}
    for name in names:
        entries = [
            (model, context, own.metrics[name])
            for model, context, own in measured
            if name in own.metrics and math.isfinite(own.metrics[name].samples[0])
        ]
        if entries:
            metrics[name] = dict(_compared(list(_labelled(entries))))
    return metrics


def curves_of(measured: Measured) -> dict[str, dict[str, list[Any]]]:
    curves: dict[str, dict[str, list[Any]]] = {}
    for name in dict.fromkeys(name for _, _, own in measured for name in own.curves):
        entries = [(m, c, own.curves[name]) for m, c, own in measured if name in own.curves]
        by_place: dict[float | str, list[tuple[str, str, Estimate]]] = {}
        curves[name] = {}
        for label, context, points in _labelled(entries):
            curves[name][label] = []
            for x, estimate in points:
                by_place.setdefault(x, []).append((label, context, estimate))
                *_, (_, point) = _compared(by_place[x])
                if name in _ON_OWN_SCALES:
                    point["difference"] = None
                curves[name][label].append({"x": x} | point)
    return curves
