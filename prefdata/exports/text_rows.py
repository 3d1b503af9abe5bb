"""Turn tables of text pairs into a trainer's rows, and refuse what that trainer would lose."""

from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl
import pyarrow as pa

from prefdata.errors import PrefdataError, require
from prefdata.exports.text_formats import FORMATS, CannotCarry, Row, TextFormat, TextPair
from prefdata.support.spans import Floats
from prefdata.support.tally import LINE, ROW, Tally
from prefdata.table.measures import as_numbers
from prefdata.table.schema import (
    CONVERSATION_COLUMNS,
    Messages,
    are_candidates,
    tools_of,
    weights_of,
)
from prefdata.tokens.template import ARGUMENTS


def margins_of(pairs: pa.Table) -> Floats:
    """As numbers, which those from CSV are not. A blank asks for no margin."""
    return np.nan_to_num(as_numbers(pairs, pl.Series("margin", pairs["margin"])))


def rows_for(format: TextFormat, tables: Iterable[pa.Table]) -> Iterator[Row]:
    for table in tables:
        require(not are_candidates(table).any(), f"{format.title} takes pairs. Set --pairing.")
        require(
            (weights_of(table) == 1).all(),
            f"{format.title} has no weights, and would count every pair alike. Leave out --weight "
            "and --balance-weighted.",
        )
        margins = margins_of(table) if "margin" in table.column_names else None
        require(
            format.takes_margins or margins is None or not margins.any(),
            f"{format.title} has no margins, and these pairs have the column `margin`. To train "
            "without it, pass --map '0 AS margin'.",
        )
        require(
            ARGUMENTS not in table.column_names or table[ARGUMENTS].null_count == len(table),
            f"{format.title} would not give the template each row's `{ARGUMENTS}`. To train "
            f"without them, pass --map 'NULL AS {ARGUMENTS}'.",
        )
        for place, row in enumerate(_rows_or_losses(format, table)):
            if isinstance(row, CannotCarry):
                line, number, id = (table[name][place].as_py() for name in (LINE, ROW, "id"))
                raise PrefdataError(
                    f"The pair {id}, from {f'line {line}' if line else f'row {number}'} of its "
                    f"input, has {row}, which {format.title} would lose or misread. Drop and count "
                    "all such pairs with --drop-inexact, or in Python with drop_inexact(FORMAT). "
                    "Or train in TRL, LLaMA-Factory or prefdata-train from shards, which keep all."
                )
            if format.takes_margins and margins is not None:
                row["margin"] = float(margins[place])
            yield row


def drop_uncarried(table: pa.Table, tally: Tally, *, format: str) -> pa.Table:
    if not FORMATS[format].row:
        return table
    rows = _rows_or_losses(FORMATS[format], table)
    lost = [f"has {row}" if isinstance(row, CannotCarry) else None for row in rows]
    return tally.drop(table, {"trainer_would_misread": np.array(lost, bool)}, lost)


def _rows_or_losses(format: TextFormat, table: pa.Table) -> Iterator[Row | CannotCarry]:
    columns = [Messages(table[name]) for name in CONVERSATION_COLUMNS]
    shape = "tools" in table.column_names, any(each.optional_fields for each in columns)
    pairs = zip(*(each.to_python() for each in columns), tools_of(table), strict=True)
    for prompt, chosen, rejected, tools in pairs:
        try:
            yield _row(format, TextPair(prompt, chosen, rejected, tools, *shape))
        except CannotCarry as lost:
            yield lost


def _row(format: TextFormat, pair: TextPair) -> Row:
    assert format.row
    messages = (*pair.prompt, *pair.chosen, *pair.rejected)
    uses_tools = pair.tools or any("tool_calls" in dict(each.fields) for each in messages)
    if uses_tools and not format.takes_tools:
        raise CannotCarry("tools")
    if len(pair.chosen + pair.rejected) > 2 and not format.takes_trajectories:
        raise CannotCarry("a reply of several turns")
    if role := next((each.role for each in messages if each.role not in format.roles), None):
        raise CannotCarry(f"a turn with the role {role!r}")
    return format.row(pair)
