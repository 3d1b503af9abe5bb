"""Filter or map pairs by the user's own expressions or functions."""

import re
from collections.abc import Sequence
from itertools import product
from typing import Any, cast

import numpy as np
import polars as pl
import pyarrow as pa

from prefdata.errors import PrefdataError, require
from prefdata.formats.packs import SIDES
from prefdata.layouts.options import ReadOptions
from prefdata.reading.scores import with_scores_renewed
from prefdata.steps.functions import RowFunction
from prefdata.support.spans import numbers, one_array, owners_of
from prefdata.support.tally import Tally
from prefdata.table.conversation import LENGTHS
from prefdata.table.flaws import FLAWS
from prefdata.table.measures import (
    FORMATTING,
    PARTS,
    Replies,
    measured,
    with_word_counts,
    word_counts,
)
from prefdata.table.phrases import Phrase
from prefdata.table.questions import question_hashes
from prefdata.table.schema import (
    CONVERSATION_COLUMNS,
    QUESTION,
    QUESTION_AS_READ,
    RESERVED,
    Messages,
    mask_of,
    with_column,
    with_identity,
    with_rc_partners,
    without,
    without_bookkeeping,
)

Expression = pl.Expr | RowFunction

# Views that spare an expression from reaching into message lists. A map may assign to them.
TEXT_VIEWS = {f"{name}_text": name for name in CONVERSATION_COLUMNS}
_REPLY_VIEWS = [f"{side}_text" for side in SIDES]
_WORD_VIEWS = {f"{side}_words" for side in SIDES}
# A bare column on either side of <, <=, > or >=, as polars prints an expression.
_ORDERED_COLUMNS = re.compile(r'\(col\("([^"]+)"\)\) (?=[<>])|[<>]=? \(col\("([^"]+)"\)\)')


def row_expression(expression: Any, name: str | None = None) -> Expression:
    """A polars expression, SQL text or a function, which gives the column `name`."""
    if callable(expression):
        return RowFunction(expression, name)
    try:
        parsed = pl.sql_expr(expression) if isinstance(expression, str) else expression
    except pl.exceptions.PolarsError as error:
        raise PrefdataError(f"Cannot parse the SQL expression {expression!r}: {error}") from error
    require(
        isinstance(parsed, pl.Expr),
        f"Expected a function, a polars expression or SQL, as in 'chosen_words < 120', "
        f"not {expression!r}.",
    )
    return parsed.alias(name) if name else parsed


def removing(phrase: str) -> list[pl.Expr]:
    """For a map that takes an opener or a closer out of both replies."""
    return [Phrase.of(phrase).removed_from(pl.col(name)).alias(name) for name in _REPLY_VIEWS]


def runs_python(expressions: Sequence[Expression]) -> bool:
    return any(isinstance(each, RowFunction) or "python_udf" in str(each) for each in expressions)


def columns_set_by(expressions: Sequence[Expression]) -> set[str]:
    """A function that returns a dict may set any of the texts."""
    names: list[str | None] = []
    for each in expressions:
        if isinstance(each, RowFunction):
            names += [each.name] if each.name else TEXT_VIEWS
        else:
            names.append(each.meta.output_name(raise_if_undetermined=False))
    return set(map(_settable, names))


def _settable(name: str | None) -> str:
    if name is None or name in (RESERVED | _WORD_VIEWS) - set(CONVERSATION_COLUMNS):
        raise PrefdataError(f"A map cannot set {name or 'several columns at once'}. Use .alias().")
    return name


def texts_among(columns: set[str]) -> set[str]:
    """The conversations that setting these columns rewrites."""
    return {TEXT_VIEWS.get(name, name) for name in columns} & set(CONVERSATION_COLUMNS)


def filter_rows(table: pa.Table, tally: Tally, *, condition: Expression) -> pa.Table:
    (keep,) = evaluate(table, [condition])
    require(
        keep.dtype in (pl.Boolean, pl.Null), f"{condition} gives {keep.dtype}, not true or false."
    )
    reasons = {
        "filter_gave_null": mask_of(keep.is_null()),
        "filtered_out": ~mask_of(keep.cast(pl.Boolean)),
    }
    return tally.drop(table, with_rc_partners(table, reasons))


def map_rows(
    table: pa.Table,
    tally: Tally,
    *,
    expressions: Sequence[Expression],
    word_counter: str,
    reading: ReadOptions,
) -> pa.Table:
    old_ids, results = numbers(table["id"]), evaluate(table, expressions)
    changed = {_settable(result.name) for result in results}
    if "prompt" in texts_among(changed) and QUESTION_AS_READ not in table.column_names:
        table = with_column(table, QUESTION_AS_READ, question_hashes(table))
    for result in results:
        values = result.to_arrow()
        if result.name in TEXT_VIEWS:
            require(
                (result.dtype == pl.String and not result.has_nulls()) or not len(result),
                f"The map must give text for {result.name} in every row. Add .fill_null().",
            )
            column = TEXT_VIEWS[result.name]
            table = with_column(table, column, _with_last_turn(table[column], column, values))
        elif result.name in CONVERSATION_COLUMNS:
            table = with_column(table, result.name, _as_messages(table, result.name, values))
        else:
            table = with_column(table, result.name, values)
    if texts_among(changed):
        table = with_word_counts(with_identity(without(table, QUESTION)), word_counter)
        tally.count("changed", "text", (old_ids != numbers(table["id"])).sum())
    return with_scores_renewed(table, reading, changed)


def evaluate(table: pa.Table, expressions: Sequence[Expression], side: str = "") -> list[pl.Series]:
    """With a `side`, its columns also go by their names without it, as `words` does."""
    if any(isinstance(each, RowFunction) for each in expressions):
        return [column for each in expressions for column in _called(table, each, side)]
    return _evaluated(table, cast(list[pl.Expr], expressions), side)


def _called(table: pa.Table, expression: Expression, side: str) -> list[pl.Series]:
    """A function gets a pair as a dict; or with a `side`, the text of that reply's answer."""
    if not isinstance(expression, RowFunction):
        return _evaluated(table, [expression], side)
    every = {f"{each}_{name}" for each in SIDES for name in (*FORMATTING, *FLAWS)}
    given = Replies(table[side]).answer if side else _views(table, every)
    return expression.columns(given.to_pylist(), table)


def _evaluated(table: pa.Table, expressions: Sequence[pl.Expr], side: str) -> list[pl.Series]:
    used = {name for expression in expressions for name in expression.meta.root_names()}
    views = _views(table, used | {f"{side}_{name}" for name in used})
    if side:
        replies, prefix = Replies(table[side]), f"{side}_"
        own = {n.removeprefix(prefix): views[n] for n in views.column_names if n.startswith(prefix)}
        own |= {name: replies.part(name) for name in PARTS}
        require(
            used & own.keys() or used - set(views.column_names),  # The next error names that.
            f"{expressions[0]} gives both replies the same number. A measure is worked out from "
            f"one reply's {', '.join(dict.fromkeys([*own, *FORMATTING]))}; or name two columns.",
        )
        for name in own:
            views = with_column(views, name, own[name])
    try:
        frame = pl.DataFrame(views)
        for expression in expressions:
            refuse_misleading(expression, frame)
        frame = frame.with_columns(expressions)
    except pl.exceptions.PolarsError as error:
        problem = str(error).split("\n")[0].partition("; valid columns")[0]
        raise PrefdataError(
            f"Cannot evaluate {', '.join(map(str, expressions))}: {problem}. The columns are "
            f"{', '.join(views.column_names)}; those from CSV are text until cast."
        ) from error
    return [frame[expression.meta.output_name()] for expression in expressions]


def _views(table: pa.Table, used: set[str]) -> pa.Table:
    """The user's columns and ours. Formatting is counted only where it is used."""
    views = without_bookkeeping(table)
    for view, name in TEXT_VIEWS.items():
        views = with_column(views, view, Messages(table[name]).turn(_speaker(name), last=True))
    counted: dict[str, Any] = {name: word_counts(table, name) for name in LENGTHS}
    formatting = [name for name in FORMATTING if used & {f"{side}_{name}" for side in SIDES}]
    for measure, sides in (*counted.items(), *measured(table, formatting).items()):
        for side, counts in zip(SIDES, sides, strict=True):
            if (name := f"{side}_{measure}") in _WORD_VIEWS or name not in views.column_names:
                views = with_column(views, name, counts.astype(np.int32))
    for side, (flaw, marked) in product(SIDES, FLAWS.items()):
        if (name := f"{side}_{flaw}") in used and name not in views.column_names:
            views = with_column(views, name, marked(Replies(table[side])))
    return views


def refuse_misleading(expression: pl.Expr, frame: pl.DataFrame) -> None:
    require(
        expression.meta.is_row_separable(schema=frame.schema),
        f"{expression} looks at other rows, but rows are processed in parts. "
        "Work out that figure first, and put the number in the expression.",
    )
    for names in _ORDERED_COLUMNS.findall(str(expression)):
        column = frame.get_column("".join(names), default=pl.Series())
        if column.dtype == pl.String and (filled := column.filter(column != "")).len():
            require(
                filled.cast(pl.Float64, strict=False).has_nulls(),
                f"{column.name} holds numbers as text, in which 9 comes after 10. "
                f"Cast it, as in CAST({column.name} AS DOUBLE).",
            )


def _speaker(column: str) -> str:
    return "user" if column == "prompt" else "assistant"


def _with_last_turn(column: pa.ChunkedArray, name: str, texts: pa.Array) -> pa.Array:
    messages = Messages(column)
    turns = np.flatnonzero(messages.has_role(_speaker(name)))[::-1]
    rows, last = np.unique(owners_of(messages.sizes)[turns], return_index=True)
    picks = np.arange(len(messages.flat))
    picks[turns[last]] = len(picks) + rows
    contents = pa.concat_arrays([messages.contents, texts.cast(pa.string())])
    return messages.with_contents(contents.take(picks))


def _as_messages(table: pa.Table, name: str, values: pa.Array) -> pa.Array:
    problem = f"The map must give {name} as {{role, content}} messages. For text, set {name}_text."
    try:
        column = one_array(values.cast(table.schema.field(name).type))
    except pa.ArrowException as error:
        raise PrefdataError(problem) from error
    require(not column.null_count, problem)
    messages = Messages(column)
    require(not (messages.contents.null_count or messages.flat.field("role").null_count), problem)
    most = np.maximum(*(Messages(table[side]).sizes for side in SIDES))
    require(
        name == "prompt" or (messages.are_responses and (messages.sizes <= most).all()),
        f"The map must give {name} as one assistant message, or a trajectory that has not grown.",
    )
    return column
