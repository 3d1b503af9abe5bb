"""Intervals that take a prompt, and not a pair, as the unit that was sampled; and a seed too."""

import math
from collections.abc import Sequence
from statistics import NormalDist, variance

import numpy as np

from prefdata.support.spans import Floats

# Pairs with one prompt tend to agree, so intervals treat a prompt as the unit that was sampled.
# Hashing prompts into this many clusters keeps that variance, and bounds the memory.
CLUSTERS = 1024
Z = NormalDist().inv_cdf(0.975)


def share_and_interval(
    pairs: int, hits: Floats, trials: Floats
) -> tuple[float, float, float] | None:
    """Wilson's interval, on as many independent trials as the clusters' spread is worth."""
    total, clusters = float(trials.sum()), int(np.count_nonzero(trials))
    if not total:
        return None
    share = float(hits.sum()) / total
    worth = float(clusters)
    if clusters > 1 and 0 < share < 1:
        spread = float(np.sum((hits - share * trials) ** 2)) / total**2
        spread *= clusters / (clusters - 1)
        worth = min(pairs, share * (1 - share) / spread) if spread else pairs
    pull = Z**2 / worth
    middle = (share + pull / 2) / (1 + pull)
    radius = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return share, max(0.0, min(share, middle - radius)), min(1.0, max(share, middle + radius))


def radius_over_seeds(
    of_prompts: float, models: Sequence[Sequence[float]], tail: float = 0.025
) -> float:
    """Of the interval for a mean over seeds, or for the difference of two models' means.

    `models` has each seed's figure. Seeds share the test prompts, so more seeds do not shrink
    `of_prompts`, the variance that those cause.
    """
    parts = [(variance(own) / len(own), len(own) - 1) for own in models if len(own) > 1]
    total = of_prompts + sum(part for part, _ in parts)
    doubt = sum(part**2 / freedom for part, freedom in parts)
    freedom = total**2 / doubt if doubt else math.inf  # Welch and Satterthwaite's.
    return _student_quantile(1 - tail, freedom) * math.sqrt(total)


def _student_quantile(share: float, freedom: float) -> float:
    """In the angle atan(t/√freedom), the density of t is a power of the cosine."""
    freedom = min(freedom, 1e8)
    edges = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(freedom)), 4001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp((2 * share - 1) * mass[-1], mass, edges[1:]))
