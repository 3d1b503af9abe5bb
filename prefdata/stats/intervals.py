"""Intervals that take a prompt, and not a pair, as the unit that was sampled."""

import math
from statistics import NormalDist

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
        variance = float(np.sum((hits - share * trials) ** 2)) / total**2
        variance *= clusters / (clusters - 1)
        worth = min(pairs, share * (1 - share) / variance) if variance else pairs
    pull = Z**2 / worth
    middle = (share + pull / 2) / (1 + pull)
    radius = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return share, max(0.0, min(share, middle - radius)), min(1.0, max(share, middle + radius))
