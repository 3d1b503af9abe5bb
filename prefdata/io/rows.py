"""Rows as Python records, from either kind of batch that a scan makes."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from prefdata.errors import PrefdataError
from prefdata.io.json_text import NOT_UTF8, parse_row, split_joined
from prefdata.io.limits import MAX_ROW_BYTES, TOO_LARGE, Ambiguous, BadRow
from prefdata.io.values import from_arrow, with_written_numbers
from prefdata.support.spans import is_binary

TEXT_ROWS = pa.schema([("__line", pa.int64()), ("__json", pa.binary()), ("__problem", pa.string())])
BATCH_ROWS = 4096


class SourceRow:
    __slots__ = ("index", "line", "raw", "record")

    def __init__(self, index: int, line: int | None, raw: bytes | None, record: Any) -> None:
        self.index = index  # Within its piece.
        self.line = line
        self.raw = raw
        self.record: dict[str, Any] | BadRow = record

    def with_written_numbers(self) -> dict[str, Any]:
        return dict(
            parse_row(self.raw, exact=True) if self.raw else with_written_numbers(self.record)
        )


def source_rows(batch: pa.RecordBatch, first_index: int = 0) -> Iterator[SourceRow]:
    if batch.schema != TEXT_ROWS:
        yield from _table_rows(batch, first_index)
        return
    columns = (column.to_pylist() for column in batch.columns)
    for index, (line, raw, problem) in enumerate(zip(*columns, strict=True), first_index):
        record = BadRow(problem) if problem else _parse(raw)
        if isinstance(record, BadRow) and "Extra data" in str(record):
            yield from (SourceRow(index, line, part, _parse(part)) for part in split_joined(raw))
        else:
            yield SourceRow(index, line, raw, record)


def bad_row_error(place: str, problem: object) -> PrefdataError:
    has_its_own = isinstance(problem, Ambiguous) or str(problem) == NOT_UTF8
    remedy = "" if has_its_own else " Mend the row, or pass --on-bad-row skip."
    return PrefdataError(f"{place}: {problem}.{remedy}")


def _parse(raw: bytes) -> dict[str, Any] | BadRow:
    try:
        record = parse_row(raw)
    except BadRow as error:
        return error
    return (
        record if isinstance(record, dict) else BadRow("it is not a JSON object with named columns")
    )


def _table_rows(batch: pa.RecordBatch, first_index: int) -> Iterator[SourceRow]:
    columns = []
    for column in batch.columns:
        is_time = pa.types.is_temporal(column.type)  # Python's own types lack nanoseconds.
        values = (column.cast(pa.string()) if is_time else column).to_pylist()
        is_plain = not (pa.types.is_nested(column.type) or is_binary(column.type))
        columns.append(values if is_plain else list(map(from_arrow, values)))
    may_be_large = batch.nbytes > MAX_ROW_BYTES
    for offset, values in enumerate(zip(*columns, strict=True)):
        too_large = may_be_large and batch.slice(offset, 1).nbytes > MAX_ROW_BYTES
        record = (
            BadRow(TOO_LARGE) if too_large else dict(zip(batch.schema.names, values, strict=True))
        )
        yield SourceRow(first_index + offset, None, None, record)
