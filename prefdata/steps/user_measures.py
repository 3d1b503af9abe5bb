"""Numbers that the user brings: a measure of each reply, and a weight for each pair."""

import logging
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from prefdata.errors import PrefdataError, require
from prefdata.formats.context import Context
from prefdata.formats.packs import SIDES
from prefdata.steps.expressions import Expression, evaluate, row_expression
from prefdata.steps.settings import TokenizeSettings
from prefdata.steps.tokenize import tokenize_pairs
from prefdata.support.spans import Floats, Spans, numbers
from prefdata.support.tally import Tally, place_of
from prefdata.table.conversation import OF_A_SIDE
from prefdata.table.measures import MEASURES, as_numbers
from prefdata.table.other_columns import free_name
from prefdata.table.phrases import WRITTEN, Phrase
from prefdata.table.schema import ORDER, are_candidates, rows_of_sides, weights_of, with_column

logger = logging.getLogger(__name__)

Definition = pl.Expr | str | Callable[[str], Any] | Sequence[pl.Expr | str] | None

_REAL = pa.float64()
_BY_POSITION = re.compile(r"(.*)(?:_a\n\1_b|_?0\n\1_?1|_?1\n\1_?2)", re.IGNORECASE)


def require_name(name: str) -> None:
    require(
        re.fullmatch(r"[^\W\d]\w*", name) and name not in {*MEASURES, *OF_A_SIDE},
        f"A measure cannot be called {name!r}. Use letters, digits and _, and none of: "
        f"{', '.join([*MEASURES, *sorted(OF_A_SIDE)])}.",
    )


def parsed_measure(name: str, definition: Definition) -> tuple[Expression, ...]:
    """One expression of a reply, or one for each side."""
    require_name(name)
    if isinstance(definition, str) and WRITTEN.fullmatch(definition):
        definition = pl.col("text").str.contains(Phrase.of(definition).pattern)
    if isinstance(definition, pl.Expr | str) or callable(definition):
        return (row_expression(definition, name),)
    sides = [f"{side}_{name}" for side in SIDES] if definition is None else definition
    require(len(sides) == 2, f"Give {name!r} two columns: the chosen side's, then the rejected's.")
    if _BY_POSITION.fullmatch("\n".join(map(str, sides))):
        logger.warning(
            "%s is taken to be of the chosen reply in every row, and %s of the rejected. If they "
            "follow the replies' places in the file, swap them where the second reply won",
            *sides,
        )
    return tuple(pl.col(each) if isinstance(each, str) else row_expression(each) for each in sides)


def add_measure(
    table: pa.Table, tally: Tally, *, measure: str, expressions: tuple[Expression, ...]
) -> pa.Table:
    values, names = np.full((len(SIDES), len(table)), np.nan), []
    for number, (side, rows) in enumerate(zip(SIDES, rows_of_sides(table), strict=True)):
        part = table if rows.all() else table.filter(rows)
        if len(expressions) == 1:
            (found,) = evaluate(part, expressions, side)
        else:
            (found,) = evaluate(part, [expressions[number]])
        values[number, rows] = as_numbers(part, found)
        names.append(found.name)
    return with_measure(table, tally, measure, values, taken_from=names)


def count_tokens(
    table: pa.Table, tally: Tally, settings: TokenizeSettings, **context: Any
) -> pa.Table:
    """The tokens that each side is scored on. A pair that `tokenize` would drop has no count."""
    trial, numbered = Tally(tally.step), with_column(table, ORDER, np.arange(len(table)))
    counts, is_lone = np.full((len(SIDES), len(table)), np.nan), are_candidates(table)
    for lone in np.unique(is_lone).tolist():
        part = numbered.filter(is_lone == lone)
        tokens = tokenize_pairs(part, trial, settings, **context, chosen_only=lone)
        for side, own in zip(SIDES[: 2 - lone], counts, strict=False):
            sizes = Spans.of(tokens[f"{side}_ids"]).sizes
            own[numbers(tokens[ORDER])] = Context.of(tokens, side).scored(sizes)
    tally.slow |= trial.slow
    return with_measure(table, tally, "tokens", counts, pa.int32())


def with_measure(
    table: pa.Table,
    tally: Tally,
    name: str,
    values: Floats,
    kind: pa.DataType = _REAL,
    taken_from: Sequence[str] = (),
) -> pa.Table:
    """Other columns of these names stay, with `source_` before them."""
    for side, own in zip(SIDES, values, strict=True):
        column = f"{side}_{name}"
        if column in table.column_names and column not in taken_from:
            table = table.rename_columns({column: free_name(column, table.column_names, {column})})
            tally.count("changed", f"column_{column}_renamed", len(table))
        table = with_column(table, column, pa.array(own, mask=np.isnan(own)).cast(kind))
    return table


def weigh_pairs(table: pa.Table, tally: Tally, *, expression: Expression) -> pa.Table:
    """Multiply each pair's weight. There, `weight` is the user's column, which reading renamed."""
    seen = table.select([name for name in table.column_names if name != "weight"])
    if "source_weight" in seen.column_names:
        seen = seen.append_column("weight", seen["source_weight"])
    (given,) = evaluate(seen, [expression])
    weights = as_numbers(table, given)
    for row in np.flatnonzero(~(weights >= 0)):
        problem = (
            f"missing. Give blanks a weight, as in 'COALESCE({given.name}, 1)'"
            if np.isnan(weights[row])
            else f"{weights[row]:g}, and must be 0 or more. Correct it"
        )
        raise PrefdataError(f"{place_of(table, row)}: the weight is {problem}.")
    tally.count("changed", "weight", ((weights != 1) & (weights != 0)).sum())
    table = with_column(table, "weight", weights_of(table) * weights)
    return tally.drop(table, {"weight_is_zero": weights == 0})
