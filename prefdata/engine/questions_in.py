"""The questions of a test set, found as they would be in training data."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from prefdata.engine.collect import run_to_tables
from prefdata.engine.plan import Plan, Step
from prefdata.errors import PrefdataError
from prefdata.layouts.options import ReadOptions
from prefdata.sources.inputs import find_inputs
from prefdata.sources.selection import Selection
from prefdata.steps.overlap import Tested
from prefdata.support.tally import Tally
from prefdata.table.questions import hashes_of, questions_of, shorter_questions


class _Found(NamedTuple):
    questions: set[str]
    others: set[int]  # Hashes of what else a question may be.
    dropped: dict[str, int]


def questions_in(sources: Iterable[Any], training: Plan) -> Tested:
    """Each file is read with no flags, and with those of the `training` data."""
    selection = Selection(is_eval_set=True)
    readings = dict.fromkeys(map(_for_questions, [ReadOptions(), *training.all_options]))
    found = [
        each
        for source in find_inputs(tuple(sources), selection)
        for each in _in_one(source, list(readings))
    ]
    questions = sorted(set[str]().union(*(each.questions for each in found)) - {""})
    others = np.array(sorted(set[int]().union(*(each.others for each in found))), np.uint64)
    return Tested(questions, np.unique(hashes_of(questions)), others)


def _for_questions(options: ReadOptions) -> ReadOptions:
    """With the flags that decide where a prompt is, and so that no row is lost to its label."""
    return ReadOptions(
        layout=options.layout,
        columns=options.columns,
        encoding=options.encoding,
        verbatim=options.verbatim,
        pairing="best-worst",
        turns="all",
        responses="trajectory",
        on_bad_row="skip",
        ignores_labels=True,
    )


def _in_one(source: Any, readings: list[ReadOptions]) -> list[_Found]:
    as_pairs, _ = _tried(source, readings)
    if any(not each.dropped for each in as_pairs):
        return as_pairs
    bare = (dataclasses.replace(each, prompts_only=True, on_bad_row="stop") for each in readings)
    as_prompts, errors = _tried(source, bare)
    if as_prompts or any("bad_row" not in each.dropped for each in as_pairs):
        return as_pairs + as_prompts
    raise errors[0]


def _tried(
    source: Any, readings: Iterable[ReadOptions]
) -> tuple[list[_Found], list[PrefdataError]]:
    found, errors = [], []
    for options in readings:
        plan = Plan((source,), Selection(), options, (Step("list", _listed, output="rows"),))
        try:
            with run_to_tables(plan) as tables:
                own = _Found(set(), set(), tables.result.counts[0]["dropped"])
                for table in tables.of("rows"):
                    own.questions.update(table["question"].to_pylist())
                    own.others.update(table["others"].combine_chunks().flatten().to_pylist())
            found.append(own)
        except PrefdataError as error:
            errors.append(error)
    return found, errors


def _listed(table: pa.Table, tally: Tally) -> pa.Table:
    shorter = shorter_questions(table)
    others = [
        hashes_of(each.text for each in shorter.get(row, ())).tolist() for row in range(len(table))
    ]
    if {"set", "prompt_id", "word_counter"} <= set(table.column_names):
        # In a set of ours, a prompt may have gained an instruction since it was hashed.
        others = [[int(each, 16)] if each else [] for each in table["prompt_id"].to_pylist()]
    questions = pa.array(questions_of(table), pa.string())
    return pa.table({"question": questions, "others": pa.array(others, pa.list_(pa.uint64()))})
