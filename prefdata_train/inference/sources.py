"""Tell what `score` or `generate` was given, and have the library read it.

Its readers are imported on use, so that a set's file is scored without them.
"""

import itertools
import logging
import os
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from prefdata.formats.packs import SIDES
from prefdata.formats.results import GENERATED, answered, read_results, results_of
from prefdata.formats.sets import FACTS, TEXTS, EvalSetFile, EvalSetTable, header_of
from prefdata.tokens.template import ARGUMENTS
from prefdata_train.inference.inputs import Row

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidates:
    """Prompts that each list some replies, with no label."""

    table: pa.Table
    by_prompt: list[list[Row]]

    @property
    def rows(self) -> list[Row]:
        return [row for own in self.by_prompt for row in own]

    def with_scores(self, results: pa.Table) -> pa.Table:
        """The table with a list of `scores` for each prompt."""
        left = iter(results["chosen_score"].to_pylist())
        scores = [list(itertools.islice(left, len(own))) for own in self.by_prompt]
        return self.table.append_column("scores", pa.array(scores, pa.list_(pa.float64())))


def open_for_scoring(source: Any) -> EvalSetFile | Candidates | list[Row]:
    """A list holds a policy's replies."""
    if found := as_set(source):
        return found
    from prefdata.evalsets.as_given import plain_set
    from prefdata.evalsets.candidates import read_candidates, unlabelled_column
    from prefdata.sources.peek import first_record

    name, record = _name_of(source), first_record(source)
    if column := unlabelled_column(record):
        return Candidates(*read_candidates(source, column, name))
    is_reply = "output" in record and isinstance(record["output"], str | None)
    if is_reply and record.keys().isdisjoint(SIDES):
        return _replies(source)
    table, dropped = plain_set(source)
    if dropped:
        logger.warning("%s: reading dropped %s", name, dropped)
    return EvalSetTable(name, table)


def prompts_in(source: Any) -> EvalSetFile:
    from prefdata.evalsets.build import evalset

    return EvalSetTable(_name_of(source), evalset("prompts", source).collect())


def reply_to_score(record: Row, place: str, *, verbatim: bool) -> Row:
    from prefdata.evalsets.candidates import candidate

    return candidate(record, place, verbatim=verbatim)


def as_set(source: Any) -> EvalSetFile | None:
    """The source, if it is an evaluation set: a file, an `EvalSet`, or the table that it gives."""
    if isinstance(source, str | os.PathLike):
        return EvalSetFile(source) if header_of(source) else None
    from prefdata.evalsets.build import EvalSet
    from prefdata.sources.inputs import table_of
    from prefdata.sources.peek import first_record

    if isinstance(source, EvalSet):
        return EvalSetTable(_name_of(source), source.collect())
    is_set = first_record(source).keys() >= {*FACTS.names, *TEXTS}
    return EvalSetTable(_name_of(source), table_of(source)) if is_set else None


def _name_of(source: Any) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else type(source).__name__


def _replies(source: Any) -> list[Row]:
    """As rows with a chosen side alone."""
    from prefdata.sources.inputs import table_of

    is_file = isinstance(source, str | os.PathLike)
    results = read_results(source) if is_file else results_of("replies", table_of(source))
    return [
        {
            "key": f"{row['key']} {row['model']}",
            "id": row["key"],
            "prompt_id": row.get("prompt_id"),
            "set": GENERATED,
            "variant": row["model"],
            "direction": row.get("direction"),
            "prompt": row["prompt"],
            "tools": row.get("tools"),
            ARGUMENTS: row.get(ARGUMENTS),
            "chosen": [{"role": "assistant", "content": row["output"]}],
        }
        for row in answered(results)
    ]
