"""Tell what `score` or `generate` was given, and have the library read it.

Its readers are imported on use, so that a set's file is scored without them.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from prefdata.formats.packs import SIDES
from prefdata.formats.results import GENERATED, answered, read_results, results_of
from prefdata.formats.sets import FACTS, TEXTS, EvalSetFile, EvalSetParts, header_of
from prefdata.tokens.template import ARGUMENTS
from prefdata_train.inference.inputs import Row

if TYPE_CHECKING:
    from prefdata.evalsets.candidates import Listed


@contextlib.contextmanager
def open_for_scoring(source: Any) -> Iterator["EvalSetFile | Listed | list[Row]"]:
    """A list holds a policy's replies."""
    if found := as_set(source):
        yield found
        return
    from prefdata.evalsets.as_given import plain_set
    from prefdata.evalsets.candidates import listed_in, unlabelled_column
    from prefdata.sources.peek import first_record

    name, record = _name_of(source), first_record(source)
    is_reply = "output" in record and isinstance(record["output"], str | None)
    if column := unlabelled_column(record):
        with listed_in(source, column, name) as listed:
            yield listed
    elif is_reply and record.keys().isdisjoint(SIDES):
        yield _replies(source)
    else:
        with plain_set(source, name) as rows:
            yield rows


def prompts_in(source: Any) -> EvalSetFile:
    from prefdata.evalsets.build import evalset

    return EvalSetParts.of(_name_of(source), evalset("prompts", source).collect())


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
        return EvalSetParts.of(_name_of(source), source.collect())
    is_set = first_record(source).keys() >= {*FACTS.names, *TEXTS}
    return EvalSetParts.of(_name_of(source), table_of(source)) if is_set else None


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
