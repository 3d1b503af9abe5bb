"""Tell a file's format by its content, and cut it into rows."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

import pyarrow as pa

from prefdata.errors import PrefdataError, require
from prefdata.io import json_text
from prefdata.io.delimited import delimited_rows, has_header
from prefdata.io.json_text import RawRow
from prefdata.io.limits import BadRow
from prefdata.io.opening import (
    BLOCK_BYTES,
    Damaged,
    InputFile,
    content_blocks,
    is_compressed,
    table_format,
    text_encoding,
    utf8_blocks,
)
from prefdata.io.rows import BATCH_ROWS, TEXT_ROWS, bad_row_error
from prefdata.io.table_files import table_batches

_BATCH_BYTES = 4 << 20


class OpenFile(NamedTuple):
    format: str
    batches: Iterator[pa.RecordBatch]  # `TEXT_ROWS`, or the file's own Arrow columns.
    is_plain_lines: bool = False  # Uncompressed UTF-8 JSON Lines, which can be read from anywhere.


def open_rows(
    file: InputFile,
    notes: Counter[str],
    piece_bytes: int = _BATCH_BYTES,
    *,
    is_header: Callable[[tuple[str, ...]], bool],
    encoding: str | None = None,
    stops: bool = True,
) -> OpenFile:
    """`is_header` tells CSV's column names from a title. A bad row is an error if it `stops`."""
    batch_bytes = min(_BATCH_BYTES, piece_bytes)
    head, blocks = _peek(content_blocks(file.location))
    if kind := table_format(head, file.name):
        return OpenFile(kind, table_batches(file, kind, blocks, batch_bytes))
    encoding = text_encoding(head, encoding)
    head, blocks = _peek(utf8_blocks(blocks, encoding))
    require(
        head[:512].count(b"\0") < 8, f"{file.name} is not JSON, CSV, Parquet or Arrow. Convert it."
    )

    if json_text.starts_as_json(head) or (
        json_text.has_json_line(head) and not has_header(head, is_header)
    ):
        batches = _text_batches(file, json_text.json_rows(head, blocks), stops, batch_bytes)
        is_plain = encoding == "utf-8" and not is_compressed(file.location)
        # A file of one line may be a whole table.
        is_lines = b"\n{" in head.lstrip() and json_text.is_json_lines(head)
        return OpenFile("json", batches, is_plain and is_lines)
    rows = delimited_rows(head, blocks, is_header, notes)
    return OpenFile("csv", _text_batches(file, rows, stops, batch_bytes))


def line_batches(
    file: InputFile, blocks: Iterator[bytes], piece_bytes: int
) -> Iterator[pa.RecordBatch]:
    """The rows of some lines of a plain file. Reading names a bad one, once its line is known."""
    return _text_batches(file, json_text.line_rows(blocks), False, min(_BATCH_BYTES, piece_bytes))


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
    file: InputFile, rows: Iterator[RawRow], stops: bool, batch_bytes: int
) -> Iterator[pa.RecordBatch]:
    lines: list[int] = []
    texts: list[bytes] = []
    problems: list[str | None] = []
    size = 0
    try:
        for line, raw in rows:
            is_bad = isinstance(raw, BadRow)
            if is_bad and stops:
                raise bad_row_error(f"{file.name}, line {line}", raw)
            lines.append(line)
            texts.append(raw if isinstance(raw, bytes) else b"")
            problems.append(str(raw) if is_bad else None)
            size += len(texts[-1])
            if size >= batch_bytes or len(lines) >= BATCH_ROWS:
                yield pa.record_batch([lines, texts, problems], schema=TEXT_ROWS)
                lines, texts, problems, size = [], [], [], 0
    except Damaged as error:
        raise PrefdataError(f"{file.name}, {error}.") from error
    if lines:
        yield pa.record_batch([lines, texts, problems], schema=TEXT_ROWS)
