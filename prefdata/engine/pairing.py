"""For candidates: the steps that must see them unpaired, and the tasks that pair them."""

import itertools
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from prefdata.engine.exchange import Scattered, scatter
from prefdata.engine.plan import Step
from prefdata.engine.tasks import Receipt, Sink, receipt_of
from prefdata.errors import require
from prefdata.layouts.options import ReadOptions
from prefdata.pairing.candidates import SAMPLED_PROMPTS, SAMPLED_REPLIES, Candidates, Rule
from prefdata.pairing.pairs import as_rows, paired
from prefdata.reading.first_pair import first_pair
from prefdata.steps.votes import with_ties_counted
from prefdata.support.spans import numbers
from prefdata.support.storage import Location
from prefdata.support.tally import Tally, add_up
from prefdata.table.schema import CANDIDATE_IN, ORDER, are_candidates


def rule_and_steps(
    options: ReadOptions, steps: Sequence[Step], *, has_labels: bool
) -> tuple[Rule, list[Step], list[Step]]:
    """How to pair; the steps that give the measures for it; and the other steps."""
    scorers = options.scorers  # A further one must not change the pairs.
    rule = Rule(options, tuple(options.pairing_by or (() if has_labels else scorers[:1])))
    needed = {*rule.by, *rule.on, *(scorers if options.lists_candidates else ())}
    end = max((n + 1 for n, step in enumerate(steps) if step.measure in needed), default=0)
    require(
        all(step.name != "map" for step in steps[:end]),
        "Replies are paired before any map(), and so cannot be paired by a measure or a score that "
        "follows one. Call map() later.",
    )
    early = [step for step in steps[:end] if step.measure]
    return rule, early, [step for n, step in enumerate(steps) if n >= end or not step.measure]


def sample_candidates(bucket: Scattered, *, rule: Rule, share: float) -> Receipt:
    """This share of the whole sample."""
    found = Candidates(_apart(bucket)[0], rule)
    return {"sample": found.sample(share * SAMPLED_REPLIES, share * SAMPLED_PROMPTS)}


def pair_and_scatter(
    number: int,
    bucket: Scattered,
    *,
    rule: Rule,
    buckets: int,
    file_bytes: int,
    folder: Location,
    sink: Sink,
) -> Receipt:
    (candidates, ready), tally = _apart(bucket), Tally("read")
    if rule.options.lists_candidates:
        require(not len(ready), "Some inputs hold pairs, and others candidates. Score them apart.")
        tables = iter([as_rows(candidates, tally)])
    else:
        tables = paired(candidates, tally, rule, file_bytes)
    scattered, size, firsts = {}, 0, []
    for part, table in enumerate(itertools.chain(tables, [ready] if len(ready) else [])):
        name, size = f"{number}-{part}.arrow", size + table.nbytes
        scattered[name] = scatter(table, buckets, folder / name)
        if len(table) and table is not ready:
            first = table.slice(int(np.argmin(numbers(table[ORDER]))), 1)
            firsts.append((first[ORDER][0].as_py(), first_pair(first)))
    facts = {
        "scattered": scattered,
        "bytes": size,
        "first": min(firsts, key=itemgetter(0), default=None),
    }
    return receipt_of([tally], [], number, sink) | facts


def _apart(bucket: Scattered) -> tuple[pa.Table, pa.Table]:
    """The candidates, and any pairs that other inputs gave."""
    table = with_ties_counted(bucket.gather())
    is_candidate = are_candidates(table)
    pairs = table.filter(~is_candidate).drop_columns(CANDIDATE_IN)
    return table.filter(is_candidate) if len(pairs) else table, pairs


def as_part_of_reading(counts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """From the counts of reading, of any steps that measured candidates, and of pairing."""
    read, *early, pairing = counts
    moved = pairing | {"in": 0, "out": pairing["out"] - pairing["in"]}
    (read,) = add_up([[read], [moved]])
    passing = {"in": read["out"], "out": read["out"]}
    return [read, *(step | passing for step in early)]
