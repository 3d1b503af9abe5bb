"""Read a batch row by row, through its layouts, and account for every row."""

import json
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from prefdata.io.fields import Field
from prefdata.io.limits import Ambiguous, BadRow
from prefdata.io.rows import BATCH_ROWS, TEXT_ROWS, SourceRow, bad_row_error
from prefdata.io.values import InexactNumber
from prefdata.layouts import Binding, bind
from prefdata.layouts.base import SCORE_ROLES, NoPair, Outcome, Pair, Row, Tie
from prefdata.layouts.options import ReadOptions
from prefdata.reading.pieces import Piece
from prefdata.support.spans import Ints
from prefdata.support.tally import Tally
from prefdata.table.conversation import SCORED_AMONG, SCORED_BY, reply_column
from prefdata.table.other_columns import check_column_count, column_of, free_name
from prefdata.table.schema import PAIRS_OF_ROW, PROMPT_MAY_END_AT, SCORE_LEAD, messages_column

_KEPT_TEXT_BYTES = 1 << 20


class Columns(NamedTuple):
    """The pairs of a batch."""

    rows: Ints  # The row of the batch that each came from.
    pairs: dict[str, pa.Array]
    others: dict[str, pa.Array]
    groups: Sequence[Hashable] = ()  # Given if any is a candidate.


class Read(NamedTuple):
    row: SourceRow
    binding: Binding | None
    outcome: Outcome
    waiting: Row | None = None  # For the rows that it refers to, and with no outcome yet.


class Batch(NamedTuple):
    rows: pa.RecordBatch
    first: int  # Its first row's number in its piece.
    reads: Iterable[Read]


def read_rows(
    piece: Piece, whole: Batch, options: ReadOptions, tally: Tally, ties: list[Pair]
) -> Iterator[Columns]:
    """In parts, since one row can give thousands of pairs."""
    pairs: list[Pair] = []
    rows: list[int] = []
    others: list[dict[str, Any]] = []
    unused: dict[str, list[tuple[SourceRow, str | None]]] = {}
    of_the_reply: dict[str, str] = {}
    batch, first, reads = whole
    for row, binding, outcome, _ in reads:
        tally.rows_in += 1
        if isinstance(outcome, Tie) and outcome.pair:
            ties.append(outcome.pair)
        if isinstance(outcome, NoPair):
            unused.setdefault(str(outcome), []).append((row, None))
        elif isinstance(outcome, Exception):
            if options.on_bad_row == "stop" or isinstance(outcome, Ambiguous):
                raise bad_row_error(piece.place(row), outcome)
            unused.setdefault("bad_row", []).append((row, str(outcome)))
        elif not outcome:
            tally.count("set_aside", "part_of_another_rows_pair")
        elif binding and isinstance(row.record, dict):
            made = len(outcome) if outcome[0].group is None else 1  # Pairing accounts for a row.
            tally.count("added", "further_pairs_of_a_row", made - 1)
            tally.count("figures", "unlabelled", not outcome[0].is_labelled)
            tally.count("figures", "with_three_replies", outcome[0].among > 2)
            tally.rows_out += made
            pairs += outcome if made == 1 else (pair._replace(of_row=made) for pair in outcome)
            if binding.layout.holds == "one reply" and outcome[0].group is not None:
                of_the_reply |= _reply_columns(binding)
            rows += [row.index - first] * len(outcome)
            others += [{name: row.record[name] for name in binding.others}] * len(outcome)
        while len(pairs) > BATCH_ROWS:
            part = slice(BATCH_ROWS)
            yield _as_columns(
                batch, pairs[part], rows[part], others[part], of_the_reply, options, tally
            )
            del pairs[part], rows[part], others[part]
    for reason, entries in unused.items():
        _record(reason, entries, piece, tally)
    yield _as_columns(batch, pairs, rows, others, of_the_reply, options, tally)


def _reply_columns(binding: Binding) -> dict[str, str]:
    """Where a row holds one reply, each of its columns is that reply's."""
    is_the_score = binding.fields.get("score") == Field("score")
    names = (name for name in binding.others if not (name == "score" and is_the_score))
    return {
        f"chosen_{reply_column(name)}": name
        for name in names
        if name not in (SCORED_BY, SCORED_AMONG)
    }


def _as_columns(
    batch: pa.RecordBatch,
    pairs: list[Pair],
    rows: list[int],
    others: list[dict[str, Any]],
    of_the_reply: dict[str, str],
    options: ReadOptions,
    tally: Tally,
) -> Columns:
    if options.for_scoring:  # Columns of those names will be a model's.
        pairs = [pair._replace(scores=None) for pair in pairs]
    for change in filter(None, (pair.change for pair in pairs)):
        tally.count("changed", change)
    names = dict.fromkeys(name for row_others in others for name in row_others)
    check_column_count(len(names))
    if batch.schema == TEXT_ROWS:
        columns = {
            name: column_of([row_others.get(name) for row_others in others]) for name in names
        }
    else:
        columns = {name: batch[name].take(rows) for name in names}
    own = {new: columns[name] for new, name in of_the_reply.items() if name in columns}
    return columns_of(pairs, rows, columns, own)


def columns_of(
    pairs: list[Pair], rows: list[int], others: dict[str, pa.Array], own: dict[str, pa.Array]
) -> Columns:
    """`own` has columns of the replies, beside those that the pairs hold."""
    columns = {
        "prompt": messages_column([pair.prompt for pair in pairs]),
        "chosen": messages_column([pair.chosen for pair in pairs]),
        "rejected": messages_column([pair.rejected for pair in pairs]),
        SCORE_LEAD: pa.array([pair.score_lead for pair in pairs], pa.float64()),
    }
    if any(pair.of_row for pair in pairs):
        columns[PAIRS_OF_ROW] = pa.array([pair.of_row for pair in pairs], pa.int32())
    if any(pair.may_end_at for pair in pairs):
        columns[PROMPT_MAY_END_AT] = pa.array([pair.may_end_at for pair in pairs], pa.string())
    if any(pair.tools for pair in pairs):
        columns["tools"] = pa.array([pair.tools for pair in pairs], pa.string())
    if any(pair.scores for pair in pairs):
        both = zip(*(pair.scores or (None, None) for pair in pairs), strict=True)
        scores = (pa.array(each, pa.float64()) for each in both)
        own = dict(zip(SCORE_ROLES, scores, strict=True)) | own
    for name in dict.fromkeys(name for pair in pairs if pair.columns for name in pair.columns):
        own[name] = column_of([(pair.columns or {}).get(name) for pair in pairs])
    groups = [pair.group for pair in pairs]
    if groups.count(None) == len(groups):
        return Columns(np.array(rows, np.int64), columns, with_own(others, own))
    twins = (name.replace("chosen_", "rejected_", 1) for name in own)
    own |= {name: pa.nulls(len(pairs)) for name in twins if name not in own}
    return Columns(np.array(rows, np.int64), columns, with_own(others, own), groups)


def with_own(others: dict[str, pa.Array], own: dict[str, pa.Array]) -> dict[str, pa.Array]:
    """A column of the user's with the name of one of ours stays, under another."""
    return {free_name(name, [*others, *own], own): each for name, each in others.items()} | own


def read_each(rows: Iterable[SourceRow], piece: Piece, options: ReadOptions) -> Iterator[Read]:
    bindings: dict[tuple[str, ...], Binding] = {}
    for row in rows:
        binding = None
        outcome: Outcome
        try:
            if isinstance(row.record, BadRow):
                raise row.record
            names = tuple(row.record)
            binding = bindings.get(names) or bindings.setdefault(names, bind(names, options))
            if pairs := binding.layout.pairs:
                try:
                    outcome = list(
                        pairs(Row(row.record, binding.fields, piece.conventions, options))
                    )
                except InexactNumber:
                    exact = row.with_written_numbers()
                    outcome = list(pairs(Row(exact, binding.fields, piece.conventions, options)))
            elif piece.is_whole_file:
                exact = row.with_written_numbers()
                yield Read(row, binding, (), Row(exact, binding.fields, piece.conventions, options))
                continue
            else:
                raise Ambiguous(
                    f"rows in the layout {binding.layout.name} need a file of their own"
                )
        except (BadRow, NoPair) as error:
            outcome = error.with_traceback(None)
        yield Read(row, binding, outcome)


def joined(pieces: list[list[Batch]]) -> list[list[Batch]]:
    """Give each waiting row its outcome, whichever files hold the rows that it refers to."""
    pieces = [[batch._replace(reads=list(batch.reads)) for batch in own] for own in pieces]
    waiting: dict[Any, list[Row]] = {}
    for read in (read for own in pieces for batch in own for read in batch.reads):
        if read.binding and read.waiting:
            waiting.setdefault(read.binding.layout.join, []).append(read.waiting)
    outcomes = {join: iter(join(rows)) for join, rows in waiting.items()}

    def settled(read: Read) -> Read:
        if not (read.binding and read.waiting):
            return read
        return Read(read.row, read.binding, next(outcomes[read.binding.layout.join]))

    return [[b._replace(reads=list(map(settled, b.reads))) for b in own] for own in pieces]


def _record(
    reason: str, entries: list[tuple[SourceRow, str | None]], piece: Piece, tally: Tally
) -> None:
    texts = [
        (row.raw or json.dumps(row.record, ensure_ascii=False, default=str).encode())
        for row, _ in entries
    ]
    files, numbers = piece.origins(np.array([row.index for row, _ in entries]))
    known = {
        "file": files.to_pylist(),
        "line": [row.line for row, _ in entries],
        "row": numbers.tolist(),
        "detail": [detail for _, detail in entries],
        "text": [text[:_KEPT_TEXT_BYTES].decode(errors="backslashreplace") for text in texts],
    }
    tally.record(reason, len(entries), known)
