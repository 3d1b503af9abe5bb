"""Random choices as a pure function of seed, purpose and key, never of order or batching."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from prefdata.support.spans import Ints


def uniform(keys: Iterable[str], seed: int, purpose: str) -> NDArray[np.float64]:
    """One number in [0, 1) for each key."""
    salt = xxh3_64_intdigest(f"{seed}:{purpose}".encode())
    hashes = np.fromiter((xxh3_64_intdigest(key.encode(), salt) for key in keys), np.uint64)
    return (hashes >> np.uint64(11)) * 2.0**-53


def integer(draws: NDArray[np.float64], low: Ints | int, high: Ints | int) -> Ints:
    """Turn uniform draws into whole numbers from `low` to `high`, both included."""
    return low + (draws * (high - low + 1)).astype(np.int64)


def uniform_of_numbers(*keys: Ints) -> NDArray[np.float64]:
    """One number in [0, 1) for each row of whole numbers, by SplitMix64's mixing."""
    state = np.zeros(len(keys[0]), np.uint64)
    for key in keys:
        state = state + key.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return (state >> np.uint64(11)) * 2.0**-53
