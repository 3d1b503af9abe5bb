"""The work that runs on workers. Each task writes whole files, then returns its receipt."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import pyarrow as pa

from prefdata.engine.exchange import Exchange, scatter
from prefdata.engine.steps import Step, run_steps
from prefdata.errors import require
from prefdata.shards.format import DROPPED
from prefdata.sources.inputs import InputFile
from prefdata.sources.options import ReadOptions
from prefdata.sources.reading import read_piece
from prefdata.sources.rows import Piece
from prefdata.sources.scan import open_rows
from prefdata.sources.survey import survey
from prefdata.storage import Location
from prefdata.tally import Tally, dropped_table

Receipt = dict[str, Any]
# Writes a table of the named output for the numbered task, and describes the file, if any.
Sink = Callable[[str, int, pa.Table], dict[str, Any] | None]
Shared = Mapping[int, Mapping[str, Any]]

_ROW_OVERHEAD_BYTES = 256  # So that very short rows do not make a piece of a million pairs.


def file_state(file: InputFile) -> list[int]:
    info = file.location.info()
    return [info.size, info.mtime_ns]


def scan_file(
    file: InputFile, state: list[int], folder: Location, options: ReadOptions, piece_bytes: int
) -> Receipt:
    notes: Counter[str] = Counter()
    kind, batches = open_rows(file, options, notes, piece_bytes)
    first = next(batches, None)
    require(first is not None, f"{file.name} has no rows. Check that it is the file you meant.")
    found = survey(file.name, kind, first, options)
    pieces = []
    limit = float("inf") if found.needs_whole_file else piece_bytes
    for number, group in _in_pieces(itertools.chain([first], batches), limit):
        rows = size = 0
        leader = next(group)
        target = folder / f"{number}.arrow"
        with target.create() as sink, pa.ipc.new_stream(sink, leader.schema) as writer:
            for batch in itertools.chain([leader], group):
                writer.write_batch(batch)
                rows, size = rows + len(batch), size + _weight(batch)
        pieces.append({"rows": rows, "bytes": size})
    require(file_state(file) == state, f"{file.name} changed while it was read. Run the job again.")
    return {"format": kind, "survey": msgspec.to_builtins(found), "pieces": pieces, "notes": +notes}


def _weight(batch: pa.RecordBatch) -> int:
    return int(batch.nbytes + _ROW_OVERHEAD_BYTES * len(batch))


def _in_pieces(
    batches: Iterator[pa.RecordBatch], limit: float
) -> Iterator[tuple[int, Iterator[Any]]]:
    number, size, schema = -1, 0, None

    def piece_of(batch: pa.RecordBatch) -> int:
        nonlocal number, size, schema
        if schema is None or size >= limit or batch.schema != schema:
            number, size, schema = number + 1, 0, batch.schema
        size += _weight(batch)
        return number

    return itertools.groupby(batches, piece_of)


def read_and_scatter(
    piece: Piece,
    source: Location,
    *,
    options: ReadOptions,
    buckets: int,
    folder: Location,
    sink: Sink,
) -> Receipt:
    with source.map() as file:
        rows = pa.ipc.open_stream(file).read_all()
    tally = Tally("read")
    table = read_piece(piece, rows, options, tally)
    del rows
    schema = scatter(table, buckets, folder / f"{piece.number}.arrow")
    return _receipt([tally], [], piece.number, sink) | {"schema": schema}


@dataclass(frozen=True)
class Stage:
    """Steps that each bucket goes through without hearing from the others."""

    source: Exchange
    steps: Sequence[Step]
    split: str
    buckets: int
    first_task: int  # Tasks are numbered across stages, and name their files so.
    sink: Sink
    scatter_to: Location | None

    def count(self, bucket: int, shared: Shared, *, position: int) -> Receipt:
        table, _ = run_steps(self.source.gather(bucket), self.steps[:position], shared, None)
        census = self.steps[position].census
        return {"summary": census.count(table) if census else None}

    def process(self, bucket: int, shared: Shared) -> Receipt:
        number, files = self.first_task + bucket, list[dict[str, Any]]()

        def emit(output: str, table: pa.Table) -> None:
            files.extend(_write(self.sink, output, number, table))

        table, tallies = run_steps(self.source.gather(bucket), self.steps, shared, emit, self.split)
        receipt = _receipt(tallies, files, number, self.sink)
        if self.scatter_to:
            receipt["schema"] = scatter(table, self.buckets, self.scatter_to / f"{bucket}.arrow")
        return receipt


def _receipt(tallies: list[Tally], files: list[dict[str, Any]], number: int, sink: Sink) -> Receipt:
    dropped = dropped_table(tallies)
    files = files + _write(sink, DROPPED, number, dropped)
    examples = (
        dropped.filter(dropped["detail"].is_valid()).slice(0, 1).drop_columns("text").to_pylist()
    )
    return {"counts": [tally.to_json() for tally in tallies], "files": files, "examples": examples}


def _write(sink: Sink, output: str, number: int, table: pa.Table) -> list[dict[str, Any]]:
    file = sink(output, number, table)
    return [{"output": output} | file] if file else []
