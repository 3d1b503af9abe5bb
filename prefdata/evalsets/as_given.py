"""Any pairs as the set `plain`, with none cleaned away: for scoring and reporting with no set."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from prefdata.engine.collect import run_to_tables
from prefdata.engine.plan import Plan, Step
from prefdata.errors import require
from prefdata.evalsets.rows import finished
from prefdata.evalsets.sources import with_prompt_ids
from prefdata.pipeline import ordinary_pairs, own_measures, plan_of, read
from prefdata.sources.inputs import is_data
from prefdata.support.tally import Tally
from prefdata.table.schema import ORDER, in_input_order, with_column


def as_given(source: Any, caller: str) -> Plan:
    """Of ranked replies every pair is made, so that best-of-n sees them all."""
    pairs = read(source, pairing="all") if is_data(source) else source
    return plan_of(ordinary_pairs(pairs, caller)).reading(for_scoring=True)


def plain_set(source: Any) -> tuple[pa.Table, dict[str, int]]:
    """The rows in their order, and how many reading dropped for each reason."""
    plan = as_given(source, "score")
    context = {"word_counter": plan.options.word_counter, "own": own_measures(plan)}
    with run_to_tables(plan.then(Step("plain", _as_plain, None, context, output="rows"))) as tables:
        parts = [load() for load in tables.loaders("rows", fewest_rows=1)]
        dropped = tables.result.counts[0]["dropped"]
    require(parts, f"No pair is left to score. Dropped in reading: {dropped}.")
    return in_input_order(pa.concat_tables(parts)).drop_columns(ORDER), dropped


def plain_rows(
    table: pa.Table, word_counter: str, own: Sequence[str], scorers: Sequence[Any] = ()
) -> pa.Table:
    """For pairs in their order. A pair that comes again, from one scorer, gets a key of its own."""
    rows = finished(with_prompt_ids(table, Tally("plain")), "plain", word_counter, own)
    seen, keys = Counter[Any](), []
    for key, scorer in zip(rows["key"].to_pylist(), scorers or [None] * len(rows), strict=True):
        keys.append(f"{key} {seen[key, scorer]}" if seen[key, scorer] else key)
        seen[key, scorer] += 1
    return with_column(rows, "key", pa.array(keys, pa.string()))


def _as_plain(table: pa.Table, tally: Tally, *, word_counter: str, own: Sequence[str]) -> pa.Table:
    if not len(table):
        return table
    table = in_input_order(table)
    return plain_rows(table, word_counter, own).append_column(ORDER, table[ORDER])
