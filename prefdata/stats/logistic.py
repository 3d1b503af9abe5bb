"""The logistic fit. Each step of Newton's method is one pass over the rows, so memory is flat."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from prefdata.support.spans import Floats, Mask

# [rows, features]; [rows], the chance of a win; and [models, rows], each model's weights.
Part = tuple[Floats, Floats | float, Floats]
_MOST_STEPS = 100


def sigmoid(logits: Any) -> Any:
    return (1 + np.tanh(logits / 2)) / 2


def fit_logistic(
    parts: Callable[[], Iterable[Part]], uses: Mask, *, ridge: float, settled: float
) -> tuple[Floats, Floats]:
    """Each model's effects, and the curvature of its loss there. `uses` is [models, features].

    The `ridge` keeps an effect finite where its feature decides every row.
    """
    effects = np.zeros(uses.shape)
    for _ in range(_MOST_STEPS):
        slope = -ridge * effects
        curvature = np.tile(ridge * np.eye(uses.shape[1]), (len(uses), 1, 1))
        for features, wins, weights in parts():
            for model, (use, weight) in enumerate(zip(uses, weights, strict=True)):
                predicted = sigmoid(features @ effects[model])
                spread = weight * predicted * (1 - predicted)
                slope[model] += weight * (wins - predicted) @ features * use
                curvature[model] += (features.T * spread) @ features * np.outer(use, use)
        step = np.linalg.solve(curvature, slope[..., None])[..., 0]
        largest = np.abs(step).max(axis=1, keepdims=True)
        effects += step / np.maximum(1, largest / 8)  # A long step could overshoot for good.
        if largest.max() < settled:
            break
    return effects, curvature
