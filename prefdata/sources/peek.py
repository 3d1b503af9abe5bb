"""The first row of an input, for callers that must decide what kind of input it is."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from prefdata.errors import PrefdataError
from prefdata.io.rows import source_rows
from prefdata.layouts.options import ReadOptions
from prefdata.recognition.headers import open_pairs
from prefdata.sources.inputs import InMemory, find_inputs
from prefdata.sources.selection import Selection

_BYTES = 1 << 20


def first_record(source: Any) -> dict[str, Any]:
    """Empty if there is none that can be read. Whoever reads the input then says why."""
    try:
        first = find_inputs((source,), Selection())[0]
        if isinstance(first, InMemory):
            part = next(first.parts(), {})
            found = [part] if isinstance(part, Mapping) else part.slice(0, 1).to_pylist()
        else:
            _, batches, _ = open_pairs(first, ReadOptions(), Counter(), _BYTES)
            found = [row.record for row in source_rows(next(batches).slice(0, 1))]
    except (PrefdataError, StopIteration):
        return {}
    return dict(found[0]) if found and isinstance(found[0], Mapping) else {}
