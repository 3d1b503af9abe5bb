"""Each measure's own effect on the label: a logistic fit on all of them at once.

That is LMArena's style control. The gap in a measure is (a - b) / (a + b + 1). There is no
intercept, since swapping the sides must swap the label.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from prefdata.stats.intervals import CLUSTERS, Z
from prefdata.stats.logistic import fit_logistic, sigmoid
from prefdata.support.spans import Floats, Ints
from prefdata.table.conversation import LENGTHS

_FOLDS = 5
_ALIKE, _ENOUGH_TO_COMPARE = 0.95, 20  # A correlation of two measures' gaps, and pairs.


class _Part(NamedTuple):
    gaps: Floats  # [pairs, measures]
    weights: Floats
    clusters: Ints


def fit_styles(pairs: Callable[[], Iterator[pl.DataFrame]], names: Sequence[str]) -> dict[str, Any]:
    """Each call of `pairs` gives all the measured pairs."""
    sums: Any = 0.0
    products = np.zeros((len(names), len(names)))
    for part in (_part(frame, names) for frame in pairs()):
        totals = (part.weights.sum(), (part.weights**2).sum())
        sums += np.r_[(part.gaps != 0).sum(axis=0), np.abs(part.gaps).sum(axis=0), totals]
        products += part.gaps.T @ part.gaps
    differing, spread = np.reshape(sums[:-2], (2, -1))

    def parts() -> Iterator[_Part]:
        """With weights that add up to the number of pairs that they are worth."""
        for part in (_part(frame, names) for frame in pairs()):
            yield part._replace(weights=part.weights * sums[-2] / sums[-1])

    everything, lengths = np.ones(len(names), bool), np.isin(names, (*LENGTHS, "tokens"))
    # The first model sees all pairs. Each of the others leaves out a fold.
    uses = np.array([everything, *[everything] * _FOLDS, *[lengths] * _FOLDS])
    folds = np.array([-1, *range(_FOLDS), *range(_FOLDS)])[:, None]
    effects, curvature = fit_logistic(
        lambda: ((p.gaps, 1.0, p.weights * (p.clusters % _FOLDS != folds)) for p in parts()),
        uses,
        ridge=0.01,
        settled=1e-4,
    )
    errors = _standard_errors(parts(), effects[0], curvature[0])
    accuracy, of_length = _held_out_accuracy(parts(), effects[1:].reshape(2, _FOLDS, -1))
    return {
        "effects": {
            name: _effect(*figures)
            for name, *figures in zip(names, effects[0], errors, differing, spread, strict=True)
        },
        "accuracy": accuracy,
        "accuracy_of_length": of_length if lengths.any() else None,
        "alike": [
            [names[a], names[b]]
            for a, b in combinations(range(len(names)), 2)
            if min(differing[a], differing[b]) >= _ENOUGH_TO_COMPARE
            and products[a, b] ** 2 > _ALIKE**2 * products[a, a] * products[b, b]
        ],
    }


def _part(pairs: pl.DataFrame, names: Sequence[str]) -> _Part:
    def gap(name: str) -> pl.Expr:
        a, b = (pl.col(f"{side}_{name}").cast(pl.Float64) for side in ("chosen", "rejected"))
        return ((a - b) / (a.abs() + b.abs() + 1)).fill_null(0)

    clusters = (pairs["prompt"].to_numpy() % CLUSTERS).astype(np.int64)
    return _Part(pairs.select(map(gap, names)).to_numpy(), pairs["weight"].to_numpy(), clusters)


def _standard_errors(parts: Iterator[_Part], effects: Floats, curvature: Floats) -> Floats:
    """Pairs with one prompt tend to agree, so the prompt is the unit that was sampled."""
    pulls = np.zeros((CLUSTERS, len(effects)))
    for gaps, weights, clusters in parts:
        np.add.at(pulls, clusters, gaps * (weights * sigmoid(-gaps @ effects))[:, None])
    inverse = np.linalg.inv(curvature)
    # With few prompts, their spread alone would give too narrow an interval.
    return np.asarray(np.sqrt(np.maximum(((pulls @ inverse) ** 2).sum(axis=0), inverse.diagonal())))


def _held_out_accuracy(parts: Iterator[_Part], effects: Floats) -> list[float]:
    """`effects` is [models, folds, measures]. A tie is half right."""
    right, total = np.zeros(len(effects)), 0.0
    for gaps, weights, clusters in parts:
        margins = (effects[:, clusters % _FOLDS] * gaps).sum(axis=2)
        right, total = right + (np.sign(margins) + 1) @ weights / 2, total + weights.sum()
    return [round(share, 6) for share in (right / total).tolist()]


def _effect(effect: float, error: float, differing: float, spread: float) -> dict[str, Any] | None:
    """`wins` is the chance of the side with more, at the mean gap and with all else equal."""
    if not differing:
        return None
    bounds = {"": effect, "_low": effect - Z * error, "_high": effect + Z * error}
    figures = {f"effect{end}": bound for end, bound in bounds.items()}
    figures |= {f"wins{end}": sigmoid(bound * spread / differing) for end, bound in bounds.items()}
    # The last digits depend on how many threads multiply the matrices.
    return {"pairs": int(differing)} | {key: round(float(x), 6) for key, x in figures.items()}
