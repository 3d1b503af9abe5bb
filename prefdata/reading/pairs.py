"""From one piece of a file to a table of pairs."""

import itertools
from collections.abc import Hashable, Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from prefdata.io.limits import MAX_ROW_BYTES, BadRow
from prefdata.io.rows import BATCH_ROWS, TEXT_ROWS, source_rows
from prefdata.layouts import bind
from prefdata.layouts.base import Pair
from prefdata.layouts.options import ReadOptions
from prefdata.reading import columnar
from prefdata.reading.pieces import Piece
from prefdata.reading.rowwise import Batch, Columns, columns_of, read_each, read_rows, with_own
from prefdata.reading.scores import as_columns, leads_of
from prefdata.support.spans import Ints, is_text, numbers
from prefdata.support.tally import FILE, LINE, ROW, Tally
from prefdata.table.measures import with_word_counts, word_counts
from prefdata.table.other_columns import conform, free_name, unify
from prefdata.table.schema import (
    CANDIDATE_IN,
    IS_TIE,
    ORDER,
    PAIR_KEY,
    PIECE_BITS,
    PROMPT_MAY_END_AT,
    RANK_BITS,
    SAVED_MAY_END_AT,
    SCORE_LEAD,
    VERBATIM,
    are_candidates,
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
    held, size, ties, places = list[pa.Table](), 0, list[Pair](), 0
    for batch in batches:
        whole = _read_columns(piece, batch.rows, options, tally)
        for columns in [whole] if whole else read_rows(piece, batch, options, tally, ties):
            if size >= table_bytes:
                yield _finished(held, options, tally)
                held, size = [], 0
            table = _as_table(piece, batch.rows, batch.first, columns)
            order = (piece.number << PIECE_BITS) + (places + np.arange(len(table)) << RANK_BITS)
            held.append(with_column(table, ORDER, order))
            size, places = size + table.nbytes, places + len(table)
    yield _finished(held, options, tally)
    if ties:
        keys = with_identity(pa.table(columns_of(ties, [], {}, {}).pairs))[PAIR_KEY]
        yield pa.table({PAIR_KEY: keys, IS_TIE: np.ones(len(keys), bool)})


def _finished(tables: list[pa.Table], options: ReadOptions, tally: Tally) -> pa.Table:
    schema = unify(table.schema for table in tables)
    table = pa.concat_tables(conform(table, schema) for table in tables)
    table = with_word_counts(table, options.word_counter)
    count_leans(table, tally)
    if options.verbatim:
        table = with_column(table, VERBATIM, np.ones(len(table), bool))
    return table


def count_leans(table: pa.Table, tally: Tally) -> None:
    (chosen, rejected), is_pair = word_counts(table), ~are_candidates(table)
    for name, holds in (
        ("chosen_longer", chosen > rejected),
        ("chosen_shorter", chosen < rejected),
        ("rejected_scores_higher", numbers(table[SCORE_LEAD]) < 0),
    ):
        tally.count("figures", name, (holds & is_pair).sum())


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
    pairs, scores = columnar.pair_columns(parsed, binding), columnar.score_columns(parsed, binding)
    if pairs is None or scores is None:
        return None
    tally.rows_in += len(batch)
    tally.rows_out += len(batch)
    others = {name: parsed[name] for name in binding.others}
    if not (np.isnan(scores).all() or options.for_scoring or options.ignores_labels):
        others = with_own(others, as_columns(scores))
    return Columns(np.arange(len(batch)), pairs | {SCORE_LEAD: leads_of(scores)}, others)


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
    if columns.groups:
        table = _grouped(table, columns.groups, (piece.number << PIECE_BITS) + first + rows)
    else:
        table = with_identity(table)
    for name, column in columns.others.items():
        is_own_id = name == "id" and column.to_pylist() == table["id"].to_pylist()
        if name == SAVED_MAY_END_AT and is_text(column.type):
            table = with_column(table, PROMPT_MAY_END_AT, column.cast(pa.string()))
        elif not is_own_id:
            table = table.append_column(free_name(name, columns.others), column)
    return table


def _grouped(table: pa.Table, groups: Sequence[Hashable], rows: Ints) -> pa.Table:
    """A candidate's key is its group's, whose address keeps all the groups of a row together."""
    is_pair = np.array([group is None for group in groups])
    table = with_identity(table) if is_pair.any() else table
    keys = table[PAIR_KEY].to_pylist() if is_pair.any() else [""] * len(table)
    start = 0
    for (row, group), run in itertools.groupby(zip(rows.tolist(), groups, strict=True)):
        end = start + len(list(run))
        if group is not None:
            address, own = (row, group) if isinstance(group, int) else (group, "")
            key = f"{xxh3_128_hexdigest(msgspec.msgpack.encode(address))} {own}"
            keys[start:end] = [key] * (end - start)
        start = end
    table = with_column(table, PAIR_KEY, pa.array(keys, pa.string()))
    return with_column(table, CANDIDATE_IN, pa.array(rows, mask=is_pair))
