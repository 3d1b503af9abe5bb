"""From one piece of a file to a table of pairs."""

import contextlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from prefdata.io.fields import Field
from prefdata.io.limits import MAX_ROW_BYTES, BadRow
from prefdata.io.rows import BATCH_ROWS, TEXT_ROWS, source_rows
from prefdata.layouts import bind
from prefdata.layouts.base import Conventions, Pair, Row
from prefdata.layouts.chosen_rejected import score_lead
from prefdata.layouts.options import ReadOptions
from prefdata.reading import columnar
from prefdata.reading.pieces import Piece
from prefdata.reading.rowwise import Batch, Columns, columns_of, read_each, read_rows
from prefdata.support.spans import is_text, numbers
from prefdata.support.tally import FILE, LINE, ROW, Tally
from prefdata.table.measures import with_word_counts, word_counts
from prefdata.table.other_columns import conform, free_name, unify
from prefdata.table.schema import (
    IS_TIE,
    ORDER,
    PAIR_KEY,
    PIECE_BITS,
    PROMPT_MAY_END_AT,
    SAVED_MAY_END_AT,
    SCORE_LEAD,
    VERBATIM,
    with_column,
    with_identity,
)


def batches_of(piece: Piece, rows: pa.Table, options: ReadOptions) -> Iterator[Batch]:
    """Their rows are read only if asked for, since most batches are read as columns."""
    rows = rows.combine_chunks() if piece.is_whole_file or piece.later_files else rows
    first, options = 0, piece.conventions.complete(options)
    for batch in rows.to_batches(BATCH_ROWS if piece.later_files else None):
        yield Batch(batch, first, read_each(source_rows(batch, first), piece, options))
        first += len(batch)


def read_piece(
    piece: Piece, batches: list[Batch], options: ReadOptions, tally: Tally, table_bytes: float
) -> Iterator[pa.Table]:
    """One table, unless the pairs outgrow `table_bytes`; and then one of ties, if there are any."""
    options = piece.conventions.complete(options)
    held, size, ties = list[pa.Table](), 0, list[Pair]()
    for batch in batches:
        whole = _read_columns(piece, batch.rows, options, tally)
        for columns in [whole] if whole else read_rows(piece, batch, options, tally, ties):
            if size >= table_bytes:
                yield _finished(piece, held, options, tally)
                held, size = [], 0
            held.append(_as_table(piece, batch.rows, batch.first, columns))
            size += held[-1].nbytes
    yield _finished(piece, held, options, tally)
    if ties:
        keys = with_identity(pa.table(columns_of(ties, [], {}).pairs))[PAIR_KEY]
        yield pa.table({PAIR_KEY: keys, IS_TIE: np.ones(len(keys), bool)})


def _finished(piece: Piece, tables: list[pa.Table], options: ReadOptions, tally: Tally) -> pa.Table:
    schema = unify(table.schema for table in tables)
    table = pa.concat_tables(conform(table, schema) for table in tables)
    table = with_word_counts(table, options.word_counter)
    first = (piece.number << PIECE_BITS) + tally.rows_out
    chosen, rejected = word_counts(table)
    tally.count("figures", "chosen_longer", (chosen > rejected).sum())
    tally.count("figures", "chosen_shorter", (chosen < rejected).sum())
    tally.count("figures", "rejected_scores_higher", (numbers(table[SCORE_LEAD]) < 0).sum())
    tally.rows_out += len(table)
    if options.verbatim:
        table = with_column(table, VERBATIM, np.ones(len(table), bool))
    return table.append_column(ORDER, pa.array(first + np.arange(len(table))))


def with_score_leads(pairs: pa.Table, options: ReadOptions) -> pa.Table:
    """For pairs that have been read: from the score columns as they are now."""
    fields, columns = _score_fields(pairs, options), score_columns(pairs, options)
    leads = np.full(len(pairs), np.nan)
    for row, record in enumerate(pairs.select(columns).to_pylist() if columns else ()):
        with contextlib.suppress(BadRow):  # A cell that is no number is no score.
            leads[row] = score_lead(Row(record, fields, Conventions(), options))
    return with_column(pairs, SCORE_LEAD, leads)


def score_columns(pairs: pa.Table, options: ReadOptions) -> list[str]:
    return sorted({field.column for field in _score_fields(pairs, options).values()})


def _score_fields(pairs: pa.Table, options: ReadOptions) -> dict[str, Field]:
    named = tuple(each for each in options.columns if each[0].endswith("_score"))
    fields = bind(tuple(pairs.column_names), ReadOptions("pairs", named)).fields
    return {role: field for role, field in fields.items() if role.endswith("_score")}


def _read_columns(
    piece: Piece, batch: pa.RecordBatch, options: ReadOptions, tally: Tally
) -> Columns | None:
    if not piece.may_be_columnar or batch.nbytes > MAX_ROW_BYTES:
        return None
    parsed = columnar.parse_columns(batch) if batch.schema == TEXT_ROWS else batch
    try:
        binding = None if parsed is None else bind(tuple(parsed.schema.names), options)
    except BadRow:
        return None
    if parsed is None or binding is None or not columnar.fits(binding):
        return None
    if (pairs := columnar.pair_columns(parsed, binding)) is None:
        return None
    tally.rows_in += len(batch)
    return Columns(np.arange(len(batch)), pairs, {name: parsed[name] for name in binding.others})


def _as_table(piece: Piece, batch: pa.RecordBatch, first: int, columns: Columns) -> pa.Table:
    rows = columns.rows
    has_lines = batch.schema == TEXT_ROWS
    files, numbers = piece.origins(first + rows)
    places = {
        FILE: files,
        LINE: batch["__line"].take(rows) if has_lines else pa.nulls(len(rows), pa.int64()),
        ROW: pa.array(numbers, pa.int64()),
    }
    table = pa.table({"id": pa.nulls(len(rows), pa.string())} | columns.pairs | places)
    table = with_identity(table)
    for name, column in columns.others.items():
        is_own_id = name == "id" and column.to_pylist() == table["id"].to_pylist()
        if name == SAVED_MAY_END_AT and is_text(column.type):
            table = with_column(table, PROMPT_MAY_END_AT, column.cast(pa.string()))
        elif not is_own_id:
            table = table.append_column(free_name(name, columns.others), column)
    return table
