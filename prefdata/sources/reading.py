"""From one piece of a file to a table of pairs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from prefdata.schema import (
    FILE,
    LINE,
    ORDER,
    ROW,
    TIED,
    messages_column,
    with_column,
    with_identity,
)
from prefdata.sources.layouts import Binding, bind
from prefdata.sources.layouts.base import FileHabits, NoPair, Outcome, Pair, Row
from prefdata.sources.options import Ambiguous, BadRow, ReadOptions
from prefdata.sources.riders import check_column_count, column_of, conform, rider_name, unify
from prefdata.sources.rows import TEXT_ROWS, SourceRow, bad_row_error, source_rows
from prefdata.sources.values import InexactNumber
from prefdata.tally import Tally
from prefdata.words import with_word_counts, word_counts

_KEPT_TEXT_BYTES = 1 << 20


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of one file."""

    name: str
    habits: FileHabits
    is_whole_file: bool
    number: int  # Among the pieces of all files.
    rows_before: int  # In its file.


@dataclass
class _Found:
    pairs: list[Pair] = field(default_factory=list)
    rows: list[SourceRow] = field(default_factory=list)
    riders: list[dict[str, Any]] = field(default_factory=list)


def read_piece(piece: Piece, rows: pa.Table, options: ReadOptions, tally: Tally) -> pa.Table:
    batches = rows.combine_chunks().to_batches() if piece.is_whole_file else rows.to_batches()
    tables, first = [], 0
    for batch in batches:
        tables.append(_read_batch(piece, batch, first, options, tally))
        first += len(batch)
    schema = unify(table.schema for table in tables)
    table = pa.concat_tables(conform(table, schema) for table in tables)
    table = table.append_column(ORDER, pa.array((piece.number << 32) + np.arange(len(table))))
    chosen, rejected = word_counts(table)
    tally.count("figures", "chosen_longer", (chosen > rejected).sum())
    tally.count("figures", "chosen_shorter", (chosen < rejected).sum())
    tally.rows_out = len(table)
    return table


def no_pairs() -> pa.Table:
    """A table with the columns that reading gives, and no rows."""
    table = _pairs_table(Piece("", FileHabits(), False, 0, 0), _Found())
    return with_word_counts(table).append_column(ORDER, pa.array([], pa.int64()))


def _read_batch(
    piece: Piece, batch: pa.RecordBatch, first: int, options: ReadOptions, tally: Tally
) -> pa.Table:
    found, unused = _Found(), dict[str, list[tuple[SourceRow, str | None]]]()
    for row, binding, outcome in _outcomes(source_rows(batch, first), piece, options):
        tally.rows_in += 1
        if isinstance(outcome, NoPair):
            unused.setdefault(str(outcome), []).append((row, None))
        elif isinstance(outcome, Exception):
            if options.on_bad_row == "stop" or isinstance(outcome, Ambiguous):
                raise bad_row_error(_place(piece, row), outcome)
            unused.setdefault("bad_row", []).append((row, str(outcome)))
        elif not outcome:
            tally.count("set_aside", "part_of_another_rows_pair")
        elif binding and isinstance(row.record, dict):
            if len(outcome) > 1:
                tally.count("added", "further_pairs_of_a_row", len(outcome) - 1)
            for pair in outcome:
                found.pairs.append(pair)
                found.rows.append(row)
                found.riders.append({name: row.record[name] for name in binding.riders})
    for reason, entries in unused.items():
        known = _places(piece, [row for row, _ in entries])
        texts = [row.raw if detail else None for row, detail in entries]
        known["detail"] = [detail for _, detail in entries]
        known["text"] = [
            t and t[:_KEPT_TEXT_BYTES].decode(errors="backslashreplace") for t in texts
        ]
        tally.record(reason, len(entries), known)
    table = _pairs_table(piece, found)
    table = _with_riders(table, found, batch, first)
    return with_word_counts(table, options.word_counter)


def _outcomes(
    rows: Iterable[SourceRow], piece: Piece, options: ReadOptions
) -> Iterator[tuple[SourceRow, Binding | None, Outcome]]:
    to_join: list[tuple[SourceRow, Binding]] = []
    for row in rows:
        binding = None
        outcome: Outcome
        try:
            if isinstance(row.record, BadRow):
                raise row.record
            binding = bind(tuple(row.record), options)
            if pairs := binding.layout.pairs:
                try:
                    outcome = list(pairs(Row(row.record, binding.paths, piece.habits, options)))
                except InexactNumber:
                    exact = row.with_written_numbers()
                    outcome = list(pairs(Row(exact, binding.paths, piece.habits, options)))
            elif piece.is_whole_file:
                to_join.append((row, binding))
                continue
            else:
                raise Ambiguous(
                    "OpenAssistant messages follow other rows. Give them a file of their own"
                )
        except (BadRow, NoPair) as error:
            outcome = error
        yield row, binding, outcome
    if to_join and (join := to_join[0][1].layout.join):
        exact_rows = [
            Row(r.with_written_numbers(), b.paths, piece.habits, options) for r, b in to_join
        ]
        for (row, binding), outcome in zip(to_join, join(exact_rows), strict=True):
            yield row, binding, outcome


def _place(piece: Piece, row: SourceRow) -> str:
    number = piece.rows_before + row.index + 1
    if row.line is None:
        return f"{piece.name}, row {number}"
    return f"{piece.name}, line {row.line}" + (f", row {number}" if number > row.line else "")


def _places(piece: Piece, rows: Sequence[SourceRow]) -> dict[str, Any]:
    return {
        "file": pa.repeat(piece.name, len(rows)),
        "line": pa.array([row.line for row in rows], pa.int64()),
        "row": pa.array([piece.rows_before + row.index + 1 for row in rows], pa.int64()),
    }


def _pairs_table(piece: Piece, found: _Found) -> pa.Table:
    pairs = found.pairs
    columns = {
        "id": pa.nulls(len(pairs), pa.string()),
        "prompt": messages_column([pair.prompt for pair in pairs]),
        "chosen": messages_column([(pair.chosen,) for pair in pairs]),
        "rejected": messages_column([(pair.rejected,) for pair in pairs]),
        TIED: pa.array([pair.tied for pair in pairs], pa.bool_()),
        **dict(zip((FILE, LINE, ROW), _places(piece, found.rows).values(), strict=True)),
    }
    if any(pair.tools for pair in pairs):
        columns["tools"] = pa.array([pair.tools for pair in pairs], pa.string())
    return with_identity(pa.table(columns))


def _with_riders(table: pa.Table, found: _Found, batch: pa.RecordBatch, first: int) -> pa.Table:
    names = dict.fromkeys(name for riders in found.riders for name in riders)
    check_column_count(len(names))
    for name in names:
        if batch.schema == TEXT_ROWS:
            column = column_of([riders.get(name) for riders in found.riders])
        else:
            column = batch[name].take([row.index - first for row in found.rows])
        is_own_id = name == "id" and column.to_pylist() == table["id"].to_pylist()
        if not is_own_id:
            table = table.append_column(rider_name(name, names), column)
    added = dict.fromkeys(name for pair in found.pairs if pair.columns for name in pair.columns)
    for name in added:
        table = with_column(
            table, name, column_of([(p.columns or {}).get(name) for p in found.pairs])
        )
    return table
