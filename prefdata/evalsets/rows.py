"""What all builders of sets share: their settings, and the last steps from pairs to rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from prefdata.evalsets.sources import Sources, with_styles
from prefdata.formats.sets import (
    FACTS,
    GAP_IN,
    ORIGINAL_SETS,
    PROMPT_SETS,
    REASONING,
    SOURCE,
    TEXTS,
    prompt_key,
)
from prefdata.steps.instructions import instructed_pairs
from prefdata.support.spans import Ints, Mask, is_text
from prefdata.table.conversation import Wording
from prefdata.table.measures import FORMATTING, gaps_of
from prefdata.table.schema import (
    COUNTS,
    ids_of,
    in_input_order,
    tools_of,
    with_augmented_columns,
    with_column,
    with_side_prompts,
    without_bookkeeping,
)

if TYPE_CHECKING:
    from prefdata.llm.client import Client


@dataclass(frozen=True)
class Options:
    seed: int
    weighted: bool
    on: tuple[str, ...]
    wording: Wording
    word_counter: str
    are_rewrites: bool
    own_measures: tuple[str, ...] = ()
    client: "Client | None" = None


class Builder(NamedTuple):
    """`build(part, options, tally)` gives a part's rows, and counts each source that it leaves out.

    For a set that depends on all the sources, `survey` gives further keywords for each part.
    """

    build: Callable[..., pa.Table]
    survey: Callable[[Sources, Options], list[dict[str, Any]]] | None = None


def instructed(
    sources: pa.Table,
    at_most: Mask | bool,
    limits: Ints,
    wording: Wording,
    responses: tuple[str, str] = ("chosen", "rejected"),
    *,
    chosen_only: bool = False,
) -> pa.Table:
    """Pairs of the named `responses`, with the instruction written into the prompt."""
    pairs = with_side_prompts(
        instructed_pairs(
            sources,
            kind="rc_rejected" if chosen_only else "lift",
            responses=responses,
            at_most=np.broadcast_to(at_most, len(sources)),
            limits=limits,
            wording=wording,
        )
    )
    pairs = with_column(pairs, "prompt", pairs["chosen_prompt"]).drop_columns("chosen_prompt")
    return with_column(pairs, "variant", pairs["direction"])


def as_variant(table: pa.Table, variant: str) -> pa.Table:
    return with_column(table, "variant", pa.repeat(variant, len(table)))


def by_source(tables: Sequence[pa.Table]) -> pa.Table:
    """One table, in which the rows made from one source are neighbours."""
    return in_input_order(pa.concat_tables(tables, promote_options="permissive"))


def with_gaps(table: pa.Table, own: Sequence[str]) -> pa.Table:
    """`own` are the measures that columns hold."""
    for name, gap in gaps_of(table, [*FORMATTING, *own]).items():
        table = with_column(table, GAP_IN + name, pa.array(gap, mask=np.isnan(gap)))
    return table


def finished(table: pa.Table, kind: str, word_counter: str, own: Sequence[str]) -> pa.Table:
    """A builder's rows in the columns of the file. Original pairs come `with_gaps`."""
    count = len(table)
    for name in () if kind in ORIGINAL_SETS else (*FORMATTING, *own):
        table = with_column(table, GAP_IN + name, pa.nulls(count, pa.float64()))
    if SOURCE in table.column_names and is_text(table[SOURCE].type):
        table = with_column(table, SOURCE, table[SOURCE].cast(pa.string()))
    table = with_augmented_columns(table).drop_columns(["kind", "length_instruction"])
    table = table.rename_columns({column: name for name, column in COUNTS.items()})
    defaults = {"variant": pa.repeat("", count), "rejected_prompt": table["prompt"]}
    columns = {name: values for name, values in defaults.items() if name not in table.column_names}
    columns |= {"set": pa.repeat(kind, count), "word_counter": pa.repeat(word_counter, count)}
    for name, values in columns.items():
        table = with_column(table, name, values)
    table = without_bookkeeping(with_column(table, "key", pa.array(_keys(table, kind))))
    for field in FACTS:
        table = with_column(table, field.name, table[field.name].cast(field.type))
    first = ["id", *TEXTS, *FACTS.names, "weight", *REASONING]
    return table.select(list(dict.fromkeys([*first, *table.column_names])))


def _keys(table: pa.Table, kind: str) -> list[str]:
    """A key changes with a row's text, so that no score can be matched with another row."""
    if kind in PROMPT_SETS:
        return list(map(prompt_key, table["prompt"].to_pylist(), tools_of(table)))
    columns = (table["variant"], with_styles(table, "id"))
    rows = zip(*(column.to_pylist() for column in columns), ids_of(table), strict=True)
    return [xxh3_128_hexdigest(" ".join((kind, *row)).encode()) for row in rows]
