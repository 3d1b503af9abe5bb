"""Stream tables into a file that appears whole, or not at all."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from prefdata.errors import PrefdataError
from prefdata.support.storage import Location

Row = dict[str, Any]
_ROWS_AT_ONCE = 1024


def write_tables(
    tables: Iterable[pa.Table],
    out: Location,
    name: str,
    as_json: Callable[[Row], Row] | None = None,
) -> None:
    """As Parquet, JSON Lines or one JSON array, by the end of `name`. There must be a table."""
    tables = iter(tables)
    with out.create(durable=True) as file:
        if name.lower().endswith(".parquet"):
            first = next(tables)
            options = {"compression": "zstd", "write_statistics": False}
            with pq.ParquetWriter(file, first.schema, **options) as writer:
                for table in itertools.chain([first], tables):
                    writer.write_table(table)
        elif name.lower().endswith(".json"):
            file.write(orjson.dumps(list(_rows(tables)), option=orjson.OPT_INDENT_2))
        elif as_json:
            file.writelines(_line(as_json(row)) for row in _rows(tables))
        else:  # Many times as fast, for lists of ids.
            import polars as pl  # The trainer writes its results without it.

            file.writelines(pl.DataFrame(table).write_ndjson().encode() for table in tables)


def write_rows(rows: Iterable[Row], out: Location) -> None:
    """As JSON Lines."""
    with out.create(durable=True) as file:
        file.writelines(map(_line, rows))


def _rows(tables: Iterable[pa.Table]) -> Iterator[Row]:
    batches = (batch for table in tables for batch in table.to_batches(_ROWS_AT_ONCE))
    return (row for batch in batches for row in batch.to_pylist())


def _line(row: Row) -> bytes:
    try:
        return orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)
    except orjson.JSONEncodeError as error:
        raise PrefdataError(
            f"Row {row.get('id')} has a value that JSON cannot hold ({error}). "
            "Write .parquet instead."
        ) from error
