"""Any pairs as the set `plain`, with none cleaned away: for scoring and reporting with no set."""

import contextlib
import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from prefdata.engine.collect import run_in_order
from prefdata.engine.executors import Resources
from prefdata.engine.plan import Plan, Step
from prefdata.errors import require
from prefdata.evalsets.rows import finished, with_gaps
from prefdata.evalsets.sources import with_prompt_ids
from prefdata.formats.sets import EvalSetParts
from prefdata.pipeline import ordinary_pairs, own_styles, plan_of, read
from prefdata.sources.inputs import is_data
from prefdata.support.tally import Tally
from prefdata.table.schema import ORDER, in_input_order, with_column, without_bookkeeping

logger = logging.getLogger(__name__)


def as_given(source: Any, caller: str) -> Plan:
    """Of ranked replies every pair is made, so that best-of-n sees them all."""
    pairs = read(source, pairing="all") if is_data(source) else source
    return plan_of(ordinary_pairs(pairs, caller)).reading(for_scoring=True)


@contextlib.contextmanager
def plain_set(source: Any, name: str) -> Iterator[EvalSetParts]:
    """The rows in their order, from temporary files."""
    plan = as_given(source, "score")
    context = {"word_counter": plan.options.word_counter, "own": own_styles(plan)}
    with run_in_order(plan.then(Step("plain", _as_plain, None, context)), Resources()) as tables:
        loaders, dropped = tables.loaders("rows", fewest_rows=1), tables.result.counts[0]["dropped"]
        require(loaders, f"No pair is left to score. Dropped in reading: {dropped}.")
        if dropped:
            logger.warning("%s: reading dropped %s", name, dropped)
        yield EvalSetParts(name, [functools.partial(_for_scoring, load) for load in loaders])


def _for_scoring(load: Callable[[], pa.Table]) -> pa.Table:
    return without_bookkeeping(load())


def plain_rows(
    table: pa.Table, word_counter: str, own: Sequence[str], scorers: Sequence[Any] = ()
) -> pa.Table:
    """For pairs in their order. A pair that comes again, from one scorer, gets a key of its own."""
    table = with_gaps(with_prompt_ids(table, Tally("plain")), own)
    rows = finished(table, "plain", word_counter, own)
    seen, keys = Counter[Any](), []
    for key, scorer in zip(rows["key"].to_pylist(), scorers or [None] * len(rows), strict=True):
        keys.append(f"{key} {seen[key, scorer]}" if seen[key, scorer] else key)
        seen[key, scorer] += 1
    return with_column(rows, "key", pa.array(keys, pa.string()))


def _as_plain(table: pa.Table, tally: Tally, *, word_counter: str, own: Sequence[str]) -> pa.Table:
    if not len(table):
        return table.select([ORDER])
    table = in_input_order(table)
    return plain_rows(table, word_counter, own).append_column(ORDER, table[ORDER])
