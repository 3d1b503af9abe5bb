"""Move pairs into buckets by the hash of their content: equal pairs meet, and all are shuffled.

A file holds one batch for each range of buckets. With many buckets the ranges are wide at first,
and each round of relays narrows them. So no task reads or writes more than `FAN_OUT` batches for a
piece's worth of pairs, and a bucket's pairs arrive in the same order after any number of rounds.
"""

import base64
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from prefdata.support.spans import Ints, offsets_of, one_array
from prefdata.support.storage import Location
from prefdata.table.other_columns import conform, unify
from prefdata.table.schema import ADDRESS_DIGITS, PAIR_KEY, strings, with_column

FAN_OUT = 128

# Runs a task on each tuple of arguments, as the phase with this name.
Run = Callable[[str, Callable[..., dict[str, Any]], list[tuple[Any, ...]]], object]


def _route(buckets: int) -> tuple[int, list[int]]:
    """The batches in a file, and how many buckets one batch covers in each round."""
    rounds = next(n for n in itertools.count(1) if FAN_OUT**n >= buckets)
    fan = next(n for n in itertools.count(1) if n**rounds >= buckets)
    return fan, [fan**n for n in reversed(range(rounds))]


def addressed(table: pa.Table, buckets: Ints) -> pa.Table:
    """The table with keys that send its rows to these buckets, whatever their content."""
    keys = pa.array([f"{bucket:0{ADDRESS_DIGITS}x}" for bucket in buckets.tolist()], pa.string())
    return with_column(table, PAIR_KEY, keys)


def scatter(table: pa.Table, buckets: int, file: Location, round: int = 0) -> str:
    """Write the table as a file of this round, and return its schema as text."""
    fan, widths = _route(buckets)
    keys = strings(table[PAIR_KEY]).str.head(ADDRESS_DIGITS)
    bucket_of = keys.str.to_integer(base=16).to_numpy() % buckets
    batch_of = bucket_of // widths[round] % fan
    columns = [one_array(each) for each in table.take(np.argsort(batch_of, kind="stable")).columns]
    rows = pa.record_batch(columns, schema=table.schema)
    sizes = np.bincount(batch_of, minlength=fan)
    with file.create() as sink, pa.ipc.new_file(sink, table.schema) as writer:
        for start, size in zip(offsets_of(sizes), sizes, strict=False):
            writer.write_batch(rows.slice(start, size))
    return base64.b64encode(table.schema.serialize()).decode()


@dataclass(frozen=True)
class Scattered:
    """The pairs in some files: in one batch of each, or in all."""

    files: tuple[Location, ...]
    schema: pa.Schema
    batch: int | None = None

    @staticmethod
    def of(folder: Location, receipts: Sequence[dict[str, Any]]) -> "Scattered":
        """Each receipt's `scattered` has the schema of each file that its task wrote."""
        schemas = {name: text for each in receipts for name, text in each["scattered"].items()}
        decoded = (pa.py_buffer(base64.b64decode(text)) for text in dict.fromkeys(schemas.values()))
        files = tuple(folder / name for name in schemas)
        return Scattered(files, unify(map(pa.ipc.read_schema, decoded)))

    def gather(self) -> pa.Table:
        return pa.concat_tables(self._parts()).combine_chunks()

    def _parts(self) -> Iterator[pa.Table]:
        for file in self.files:
            with file.map() as source:
                reader = pa.ipc.open_file(source)
                rows = reader.read_all() if self.batch is None else reader.get_batch(self.batch)
            yield conform(pa.table(rows), self.schema)


def scatter_again(pairs: Scattered, buckets: int, folder: Location, run: Run) -> Scattered:
    """For another number of buckets."""
    files = tuple(folder / f"{number}.arrow" for number in range(len(pairs.files)))
    tasks = [
        (replace(pairs, files=(old,)), new) for old, new in zip(pairs.files, files, strict=True)
    ]
    run("again", functools.partial(_relay, buckets=buckets, round=0), tasks)
    return replace(pairs, files=files)


def into_buckets(pairs: Scattered, buckets: int, folder: Location, run: Run) -> list[Scattered]:
    """`folder` holds the files, under 0/, and takes those of the later rounds."""
    fan, widths = _route(buckets)
    ranges, parts = [pairs.files], []
    for round, width in enumerate(widths, 1):
        count = math.ceil(buckets / width)
        parts = [replace(pairs, files=ranges[n // fan], batch=n % fan) for n in range(count)]
        if round == len(widths):
            break
        ranges, tasks = [], list[tuple[Any, ...]]()
        for number, part in enumerate(parts):
            starts = range(0, len(part.files), fan)
            ranges.append(tuple(folder / f"{round}/{number}-{start}.arrow" for start in starts))
            sources = (replace(part, files=part.files[start : start + fan]) for start in starts)
            tasks += zip(sources, ranges[-1], strict=True)
        run(str(round), functools.partial(_relay, buckets=buckets, round=round), tasks)
        (folder / str(round - 1)).delete()
    return parts


def _relay(pairs: Scattered, file: Location, *, buckets: int, round: int) -> dict[str, Any]:
    scatter(pairs.gather(), buckets, file, round)
    return {}
