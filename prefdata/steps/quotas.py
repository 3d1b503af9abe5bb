"""Keep an exact number of each kind of row, where the rows lie in many parts of the data.

The rows with the lowest draws are kept, so the choice does not depend on how the data is divided.
"""

import base64
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from operator import itemgetter
from typing import TypeVar

import numpy as np

from prefdata.support.sorting import Records, in_order
from prefdata.support.spans import Floats, Ints, offsets_of

Kind = TypeVar("Kind", bound=Hashable)
_ROW = np.dtype([("kind_and_draw", "<i8"), ("part", "<i8")])


def pack_draws(kinds: Ints, draws: Floats) -> str:
    """For `spread`, kind after kind."""
    return base64.b64encode(draws[np.argsort(kinds, kind="stable")].astype("<f8").data).decode()


def spread(
    parts: Iterable[tuple[Mapping[Kind, int], str]],
    held: Mapping[Kind, int],
    wanted: Mapping[Kind, int],
) -> list[dict[Kind, int]]:
    """Each part's share of what is `wanted`, from its counts and packed draws.

    Where more is wanted than is `held`, every row counts once before any counts twice.
    """
    kinds, quotas = list(held), list[Counter[Kind]]()
    numbers = {kind: number for number, kind in enumerate(kinds)}
    bits = 62 - len(kinds).bit_length()
    sizes = np.array([held[kind] for kind in kinds], np.int64)
    rounds, left = np.divmod(np.array([wanted[kind] for kind in kinds], np.int64), sizes)

    def rows() -> Iterator[Records]:
        for part, (counts, packed) in enumerate(parts):
            quotas.append(Counter({k: int(rounds[numbers[k]]) * n for k, n in counts.items()}))
            draws = np.frombuffer(base64.b64decode(packed), "<f8")
            own = np.empty(len(draws), _ROW)
            kind_of_row = np.fromiter(map(numbers.get, counts), np.int64).repeat([*counts.values()])
            own["kind_and_draw"] = (kind_of_row << bits) + (draws * 2.0**bits).astype(np.int64)
            own["part"] = part
            yield own

    seen, ends = 0, offsets_of(sizes)[:-1] + left
    for chunk in in_order(rows(), itemgetter("kind_and_draw")):
        kind_of_row = chunk["kind_and_draw"] >> bits
        is_kept = seen + np.arange(len(chunk)) < ends[kind_of_row]
        codes = (chunk["part"] * len(kinds) + kind_of_row)[is_kept]
        for code, count in zip(*np.unique(codes, return_counts=True), strict=True):
            quotas[code // len(kinds)][kinds[code % len(kinds)]] += int(count)
        seen += len(chunk)
    return list(map(dict, quotas))


def ranks_within(kinds: Ints, draws: Floats) -> Ints:
    """Each row's place, from 0, among the rows of its kind in the order of their draws."""
    order, ranks = np.lexsort((draws, kinds)), np.empty(len(kinds), np.int64)
    ranks[order] = np.arange(len(kinds)) - offsets_of(np.bincount(kinds))[kinds[order]]
    return ranks
