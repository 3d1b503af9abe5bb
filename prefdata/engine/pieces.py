"""The first tasks of a job: cut each file into pieces that can be read apart.

Most formats must be gone through in order, by one task. Plain JSON Lines are left to one task for
each range of bytes. Small files share both tasks and pieces.
"""

import itertools
import json
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from prefdata.engine.tasks import Receipt
from prefdata.errors import require
from prefdata.io.files import line_batches
from prefdata.io.opening import InputFile, line_blocks
from prefdata.layouts.options import ReadOptions
from prefdata.reading.pieces import Piece
from prefdata.recognition.headers import open_pairs
from prefdata.recognition.survey import Survey, survey
from prefdata.sources.inputs import InMemory
from prefdata.support.storage import Location

_ROW_OVERHEAD_BYTES = 256  # So that very short rows do not make a piece of a million pairs.
_RANGE_SLACK = 1.5  # So that this overhead does not cut a sliver off every range.
_SMALL_FILE_BYTES = 256 << 10
_MOST_IN_BUNDLE = 500

Bundle = list[tuple[InputFile, list[int]]]  # Files, each with its `file_state`.


class _Scanned(NamedTuple):
    batch: pa.RecordBatch
    file: int = 0  # In its bundle.
    read_as: object = ()  # Files that are read alike share pieces. None keeps a file in one.


def file_state(file: Location) -> list[int]:
    info = file.info()
    # A copy can keep a file's time of writing, but not its time of change.
    changed = Path(file.uri).stat().st_ctime_ns if file.is_local else 0
    return [info.size, info.mtime_ns, changed]


def bundled(files: Bundle, piece_bytes: int) -> list[Bundle]:
    """Small files that follow each other share a task, and every other file has its own."""
    bundles: list[Bundle] = []
    room = 0
    for file, state in files:
        size = max(state[0], piece_bytes // _MOST_IN_BUNDLE)
        if state[0] > min(_SMALL_FILE_BYTES, piece_bytes):
            size = piece_bytes + 1
        if size > room:
            bundles.append([])
            room = piece_bytes
        bundles[-1].append((file, state))
        room -= size
    return bundles


def scan_files(files: Bundle, folder: Location, options: ReadOptions, piece_bytes: int) -> Receipt:
    notes: Counter[str] = Counter()
    receipt: Receipt = {"formats": [], "surveys": [], "ranges": []}

    def scanned() -> Iterator[_Scanned]:
        wanted = options.first_rows or sys.maxsize
        for number, (file, state) in enumerate(files):
            if wanted <= 0:
                return
            kind, batches, is_plain_lines = open_pairs(file, options, notes, piece_bytes)
            first: Any = next(batches, None)
            require(
                first is not None, f"{file.name} has no rows. Check that it is the file you meant."
            )
            found, size = survey(file.name, kind, first, options), state[0]
            receipt["formats"].append(kind)
            receipt["surveys"].append(msgspec.to_builtins(found))
            is_divisible = not (found.needs_whole_file or options.first_rows)
            if is_plain_lines and size > piece_bytes and is_divisible:
                receipt["ranges"] = list(itertools.pairwise([*range(0, size, piece_bytes), size]))
            else:
                how = (found.conventions, found.columns, found.may_be_columnar)
                # A row may be paired with any later one.
                is_endless = found.needs_whole_file or found.holds == "one reply"
                for batch in itertools.chain([first], batches):
                    own = batch if is_endless else batch.slice(0, min(wanted, len(batch)))
                    yield _Scanned(own, number, None if found.needs_whole_file else how)
                    wanted -= len(batch)
                    if wanted <= 0 and not is_endless:
                        break
            _require_unchanged(file, state)

    pieces = _write_pieces(scanned(), folder, "0", piece_bytes)
    return receipt | {"pieces": pieces, "notes": +notes}


def scan_range(
    file: InputFile,
    state: list[int],
    folder: Location,
    start: int,
    end: int,
    piece_bytes: int,
) -> Receipt:
    lines = 0

    def counted_blocks() -> Iterator[bytes]:
        nonlocal lines
        for block in line_blocks(file.location, start, end):
            lines += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            yield block

    batches = line_batches(file, counted_blocks(), piece_bytes)
    pieces = _write_pieces(map(_Scanned, batches), folder, str(start), _RANGE_SLACK * piece_bytes)
    _require_unchanged(file, state)
    return {"pieces": pieces, "lines": lines}


def placed_pieces(
    files: Bundle, surveys: list[Survey], parts: list[Receipt], folder: Location, first: int
) -> list[tuple[Piece, Location]]:
    """A bundle's pieces, numbered from `first`, each with the rows and lines that precede it."""
    pieces: list[tuple[Piece, Location]] = []
    rows, lines = Counter[int](), 0
    for part in parts:
        for piece in part["pieces"]:
            (file, *later), sizes = zip(*piece["rows"], strict=True)
            name, found = files[file][0].name, surveys[file]
            how = (name, found.conventions, found.needs_whole_file, found.may_be_columnar)
            names = (files[each][0].name for each in later)
            others = tuple(zip(names, itertools.accumulate(sizes), strict=False))
            placed = Piece(*how, first + len(pieces), rows[file], lines, others)
            pieces.append((placed, folder / piece["name"]))
            rows.update(dict(piece["rows"]))
        lines += part.get("lines", 0)
    return pieces


def _require_unchanged(file: InputFile, state: list[int]) -> None:
    is_unchanged = file_state(file.location) == state
    require(is_unchanged, f"{file.name} changed while it was read. Run the job again.")


def _write_pieces(
    scanned: Iterator[_Scanned], folder: Location, prefix: str, limit: float
) -> list[dict[str, Any]]:
    pieces = []
    for number, group in _in_pieces(scanned, limit):
        name, rows, size = f"{prefix}-{number}.arrow", Counter[int](), 0
        leader = next(group)
        schema = leader.batch.schema
        with (folder / name).create() as sink, pa.ipc.new_stream(sink, schema) as writer:
            for batch, file, _ in itertools.chain([leader], group):
                writer.write_batch(batch)
                rows[file], size = rows[file] + len(batch), size + _weight(batch)
        pieces.append({"name": name, "rows": list(rows.items()), "bytes": size})
    return pieces


def _weight(batch: pa.RecordBatch) -> int:
    return int(batch.nbytes + _ROW_OVERHEAD_BYTES * len(batch))


def _in_pieces(
    scanned: Iterator[_Scanned], limit: float
) -> Iterator[tuple[int, Iterator[_Scanned]]]:
    number, size, kind = -1, 0, None

    def piece_of(each: _Scanned) -> int:
        nonlocal number, size, kind
        is_whole = each.read_as is None
        own = (each.file if is_whole else each.read_as, each.batch.schema)
        if own != kind or (size >= limit and not is_whole):
            number, size, kind = number + 1, 0, own
        size += _weight(each.batch)
        return number

    return itertools.groupby(scanned, piece_of)


_BATCH_ROWS = 256


def spool(source: InMemory, target: Location) -> InputFile:
    """Write rows that are in memory to a file, so that workers can read them like any other."""
    with target.create() as file:
        for schema, parts in itertools.groupby(
            source.parts(), lambda p: getattr(p, "schema", None)
        ):
            if schema is None:
                for row in parts:
                    file.write(_json_line(row))
                continue
            with pa.ipc.new_stream(file, schema) as writer:
                for part in parts:
                    writer.write_table(pa.table(part), _BATCH_ROWS)
    return InputFile(source.name, target)


def _json_line(row: Any) -> bytes:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    require(isinstance(row, Mapping), f"A list of rows holds a {type(row).__name__}. Pass dicts.")
    return json.dumps(dict(row), default=plain).encode() + b"\n"
