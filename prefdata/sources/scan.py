"""The one pass that must go through a file in order: cut it into pieces that can be read apart."""

import contextlib
import math
import tempfile
from collections import Counter, deque
from collections.abc import Iterator
from itertools import chain, groupby
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from prefdata.errors import PrefdataError, require
from prefdata.sources.delimited import delimited_rows, has_header
from prefdata.sources.inputs import InputFile
from prefdata.sources.json_text import RawRow, has_json_line, json_rows, starts_as_json
from prefdata.sources.layouts import bind
from prefdata.sources.opening import (
    BLOCK_BYTES,
    Damaged,
    content_blocks,
    is_compressed,
    table_format,
    utf8_blocks,
)
from prefdata.sources.options import BadRow, ReadOptions
from prefdata.sources.rows import TEXT_ROWS, bad_row_error

_BATCH_BYTES = 4 << 20
_BATCH_ROWS = 4096


def open_rows(
    file: InputFile, options: ReadOptions, notes: Counter[str], piece_bytes: int
) -> tuple[str, Iterator[pa.RecordBatch]]:
    """The file's format, and its rows in small batches: `TEXT_ROWS`, or its own Arrow columns."""
    batch_bytes = min(_BATCH_BYTES, piece_bytes)
    head, blocks = _peek(content_blocks(file.location))
    if kind := table_format(head, file.name):
        return kind, _resized(_table_batches(file, kind, blocks), batch_bytes)
    head, blocks = _peek(utf8_blocks(head, blocks, options.encoding))
    require(
        head[:512].count(b"\0") < 8, f"{file.name} is not JSON, CSV, Parquet or Arrow. Convert it."
    )

    def is_header(names: tuple[str, ...]) -> bool:
        try:
            return bool(bind(names, options))
        except BadRow:
            return False

    if starts_as_json(head) or (has_json_line(head) and not has_header(head, is_header)):
        return "json", _text_batches(file, json_rows(head, blocks), options, batch_bytes)
    return "csv", _text_batches(
        file, delimited_rows(head, blocks, is_header, notes), options, batch_bytes
    )


def _peek(blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """The first megabyte, and all of the blocks. A fault in it is raised again in its place."""
    first: list[bytes] = []

    def fail(error: Damaged) -> Iterator[bytes]:
        yield from ()
        raise error

    try:
        while sum(map(len, first)) < BLOCK_BYTES and (block := next(blocks, None)) is not None:
            first.append(block)
    except Damaged as error:
        blocks = fail(error)
    head = b"".join(first)
    return head, chain([head], blocks)


def _text_batches(
    file: InputFile, rows: Iterator[RawRow], options: ReadOptions, batch_bytes: int
) -> Iterator[pa.RecordBatch]:
    lines: list[int] = []
    texts: list[bytes] = []
    problems: list[str | None] = []
    size = 0
    try:
        for line, raw in rows:
            is_bad = isinstance(raw, BadRow)
            if is_bad and options.on_bad_row == "stop":
                raise bad_row_error(f"{file.name}, line {line}", raw)
            lines.append(line)
            texts.append(raw if isinstance(raw, bytes) else b"")
            problems.append(str(raw) if is_bad else None)
            size += len(texts[-1])
            if size >= batch_bytes or len(lines) >= _BATCH_ROWS:
                yield pa.record_batch([lines, texts, problems], schema=TEXT_ROWS)
                lines, texts, problems, size = [], [], [], 0
    except Damaged as error:
        raise PrefdataError(f"{file.name}, {error}.") from error
    if lines:
        yield pa.record_batch([lines, texts, problems], schema=TEXT_ROWS)


def _table_batches(file: InputFile, kind: str, blocks: Iterator[bytes]) -> Iterator[pa.RecordBatch]:
    rows = 0
    try:
        with _seekable(file, _refuse_joined(file, blocks)) as source:
            for batch in _read_batches(source, kind):
                batch.validate(full=True)
                yield pa.record_batch(list(map(_plain, batch.columns)), names=batch.schema.names)
                rows += len(batch)
    except (pa.ArrowException, OSError, Damaged) as error:
        raise PrefdataError(
            f"{file.name}, after row {rows}: this {kind} file is cut short or damaged ({error}). "
            "Copy or download it again."
        ) from error


def _refuse_joined(file: InputFile, blocks: Iterator[bytes]) -> Iterator[bytes]:
    """A reader sees only the last footer of files joined by `cat`, and may not even fail."""
    tail = b""
    for block in blocks:
        for seam in (b"\0PAR1PAR1", b"\0ARROW1ARROW1"):
            is_joined = seam in block or seam in tail + block[:16]
            require(not is_joined, f"{file.name} is several files joined. Pass them separately.")
        tail = block[-16:]
        yield block


def _resized(batches: Iterator[pa.RecordBatch], batch_bytes: int) -> Iterator[pa.RecordBatch]:
    """Cut large batches and join small ones."""
    for _, alike in groupby(batches, lambda batch: batch.schema):
        held: list[pa.RecordBatch] = []
        fullness = 0.0
        for batch in alike:
            row_share = max(batch.nbytes / max(1, len(batch)) / batch_bytes, 1 / _BATCH_ROWS)
            step = math.ceil(1 / row_share)
            for start in range(0, len(batch), step):
                held.append(batch.slice(start, step))
                if (fullness := fullness + len(held[-1]) * row_share) >= 1:
                    yield pa.concat_batches(held)
                    held, fullness = [], 0.0
        if held:
            yield pa.concat_batches(held)


def _read_batches(source: Any, kind: str) -> Iterator[pa.RecordBatch]:
    if kind == "parquet":
        # Buffered reads hold a page at a time, even where the file is one row group.
        parquet = pq.ParquetFile(
            source, buffer_size=BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        yield from parquet.iter_batches(batch_size=256, use_threads=False)
    elif kind == "arrow-file":
        reader = pa.ipc.open_file(source)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        while source.tell() < source.size():  # `cat` joins streams.
            yield from pa.ipc.open_stream(source)


@contextlib.contextmanager
def _seekable(file: InputFile, blocks: Iterator[bytes]) -> Iterator[pa.NativeFile]:
    if not is_compressed(file.location):
        deque(blocks, maxlen=0)
        with file.location.open() as source:
            yield source
        return
    with tempfile.NamedTemporaryFile() as copy:
        copy.writelines(blocks)
        copy.flush()
        with pa.OSFile(copy.name) as source:
            yield source


def _plain(column: pa.Array) -> pa.Array:
    """Without dictionaries, views or extension types, so that any two batches can be joined."""
    if pa.types.is_dictionary(column.type):  # Arrow cannot cast a dictionary of views directly.
        return _plain(column.dictionary).take(column.indices)
    return column.cast(_plain_type(column.type))


def _plain_type(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return _plain_type(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _plain_type(kind.value_type)
    if pa.types.is_string_view(kind):
        return pa.large_string()
    if pa.types.is_binary_view(kind):
        return pa.large_binary()
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.large_list(_plain_type(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _plain_type(field.type)) for field in kind])
    return kind
