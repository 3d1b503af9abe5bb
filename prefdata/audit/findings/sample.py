"""The pairs that are searched: all of a small input, and a seeded sample of a large one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from prefdata.engine.plan import Branch, Census, Step
from prefdata.support.draws import uniform
from prefdata.support.tally import Tally

OUTPUT = "sample"
FEWEST_PAIRS, MOST_PAIRS = 2_000, 20_000
_FEWEST_BYTES, _MOST_BYTES, _SHARE = 5e6, 4e7, 0.04  # Of the replies.
_VERY_LONG = 5e7  # Bytes, above which even the fewest pairs are too many.


def sampling() -> Step:
    census, branch = Census(None, _count_parts), Branch(OUTPUT, (), OUTPUT)
    return Step("sample_to_search", _mark, census=census, branches=(branch,))


def _count_parts(parts: Sequence[Any]) -> list[dict[str, Any]]:
    return [{"parts": len(parts)}] * len(parts)


def _mark(table: pa.Table, tally: Tally, *, parts: int) -> pa.Table:
    each = max(1, (table["chosen"].nbytes + table["rejected"].nbytes) / max(1, len(table)))
    budget = np.clip(_SHARE * each * len(table) * parts, _FEWEST_BYTES, _MOST_BYTES)
    quota = int(np.clip(budget / each, min(FEWEST_PAIRS, _VERY_LONG / each), MOST_PAIRS)) // parts
    draws = uniform(table["id"].to_pylist(), 0, "inspect")
    tally.aside[OUTPUT] = draws.argsort().argsort() < max(1, quota)
    return table
