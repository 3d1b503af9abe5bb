"""The work that runs on workers. Each task writes whole files, then returns its receipt."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from prefdata.engine.exchange import Scattered, addressed, scatter
from prefdata.engine.plan import Step, run_steps
from prefdata.formats.manifest import DROPPED
from prefdata.layouts.options import ReadOptions
from prefdata.reading.first_pair import first_pair
from prefdata.reading.pairs import batches_of, read_piece
from prefdata.reading.pieces import Piece
from prefdata.reading.rowwise import joined
from prefdata.steps.votes import with_ties_counted
from prefdata.support.spans import Ints, numbers
from prefdata.support.storage import Location
from prefdata.support.tally import Tally, dropped_table
from prefdata.table.schema import ORDER, PIECE_BITS, RANK_BITS

Receipt = dict[str, Any]
# Writes a table of the named output for the numbered task, and describes the file, if any.
Sink = Callable[[str, int, pa.Table], dict[str, Any] | None]
Shared = Mapping[int, Mapping[str, Any]]


def read_and_scatter(
    pieces: list[tuple[Piece, Location]],
    *,
    options: ReadOptions,
    buckets: int,
    file_bytes: int,
    folder: Location,
    sink: Sink,
) -> Receipt:
    """One piece; or all those whose rows refer to others. It holds a receipt for each."""
    batches = [list(batches_of(piece, _rows_of(piece, file), options)) for piece, file in pieces]
    batches = joined(batches) if pieces[0][0].is_whole_file else batches
    receipts = []
    for (piece, _), own in zip(pieces, batches, strict=True):
        tally, scattered, size, places, first = Tally("read"), {}, 0, 0, None
        for part, table in enumerate(read_piece(piece, own, options, tally, file_bytes)):
            name, size = f"{piece.number}-{part}.arrow", size + table.nbytes
            scattered[name] = scatter(table, buckets, folder / name)
            places += len(table)
            first = first if part else first_pair(table)
        facts = {"number": piece.number, "scattered": scattered, "bytes": size, "first": first}
        facts["places"] = places
        receipts.append(receipt_of([tally], [], piece.number, sink) | facts)
    return {"pieces": receipts}


def _rows_of(piece: Piece, source: Location) -> pa.Table:
    with source.map() as file:
        rows = pa.ipc.open_stream(file).read_all()
    if piece.lines_before:
        rows = rows.set_column(0, rows.field(0), pc.add(rows[0], piece.lines_before))
    return rows


@dataclass(frozen=True)
class Stage:
    """Steps that each bucket goes through without hearing from the others."""

    steps: Sequence[Step]
    split: str
    buckets: int
    first_task: int  # Tasks are numbered across stages, and name their files so.
    sink: Sink
    scatter_to: Location | None
    piece_starts: Ints | None = None  # To scatter by order: the pairs read before each piece.

    def count(self, bucket: int, pairs: Scattered, shared: Shared, *, position: int) -> Receipt:
        table, _ = run_steps(with_ties_counted(pairs.gather()), self.steps[:position], shared, None)
        census = self.steps[position].census
        return {"summary": census.count(table) if census and census.count else None}

    def process(self, bucket: int, pairs: Scattered, shared: Shared) -> Receipt:
        number, files = self.first_task + bucket, list[dict[str, Any]]()

        def emit(output: str, table: pa.Table) -> None:
            files.extend(_write(self.sink, output, number, table))

        table = with_ties_counted(pairs.gather())
        table, tallies = run_steps(table, self.steps, shared, emit, self.split)
        receipt = receipt_of(tallies, files, number, self.sink)
        if self.scatter_to:
            name = f"{bucket}.arrow"
            if self.piece_starts is not None:
                order, starts = numbers(table[ORDER]), self.piece_starts
                places = starts[order >> PIECE_BITS] + (order % (1 << PIECE_BITS) >> RANK_BITS)
                table = addressed(table, places * self.buckets // max(1, starts[-1]))
            receipt["scattered"] = {name: scatter(table, self.buckets, self.scatter_to / name)}
        return receipt


def receipt_of(
    tallies: list[Tally], files: list[dict[str, Any]], number: int, sink: Sink
) -> Receipt:
    dropped = dropped_table(tallies)
    files = files + _write(sink, DROPPED, number, dropped)
    example = dropped.select(["line", "row", "detail"]).filter(dropped["detail"].is_valid())
    examples, counts = example.slice(0, 1).to_pylist(), [tally.to_json() for tally in tallies]
    slow = [item for tally in tallies for item in tally.slow.items()]
    return {"counts": counts, "files": files, "examples": examples, "slow": slow}


def _write(sink: Sink, output: str, number: int, table: pa.Table) -> list[dict[str, Any]]:
    file = sink(output, number, table)
    return [{"output": output} | file] if file else []


def read_arrow(file: Location) -> pa.Table:
    with file.open() as source:
        return pa.ipc.open_stream(source).read_all()


def write_arrow(folder: Location, output: str, number: int, table: pa.Table) -> dict[str, Any]:
    file = folder / f"{output}/{number}.arrow"
    with file.create() as sink, pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return {"uri": file.uri, "rows": len(table), "bytes": table.nbytes}
