"""Keep the first rows, in the order of the input, wherever the shuffle has put them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from prefdata.support.spans import numbers
from prefdata.support.tally import Tally
from prefdata.table.schema import ORDER


def first_places(table: pa.Table, n: int) -> list[int]:
    return list(np.sort(numbers(table[ORDER]))[:n].tolist())


def share_places(places_by_part: Sequence[list[int]], n: int) -> list[dict[str, Any]]:
    """How many of the first `n` rows each part of the data holds."""
    parts = np.arange(len(places_by_part)).repeat(list(map(len, places_by_part)))
    first = np.argsort([place for own in places_by_part for place in own], kind="stable")[:n]
    return [{"own": int(own)} for own in np.bincount(parts[first], minlength=len(places_by_part))]


def take_first(table: pa.Table, tally: Tally, *, n: int, own: int) -> pa.Table:
    is_later = np.ones(len(table), bool)
    is_later[np.argsort(numbers(table[ORDER]), kind="stable")[: min(n, own)]] = False
    return tally.drop(table, {"beyond_the_head": is_later})
