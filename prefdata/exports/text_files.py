"""Save pairs as text, in files that `read` and other tools take."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from prefdata.engine.collect import run_in_order
from prefdata.engine.executors import Resources
from prefdata.engine.job import Result
from prefdata.engine.lease import lease
from prefdata.engine.outputs import require_rows, with_source_counts
from prefdata.engine.plan import Plan, Step
from prefdata.engine.promises import require_promises_kept
from prefdata.engine.questions_in import questions_in
from prefdata.errors import PrefdataError, require, require_choice
from prefdata.exports.frames import WEIGHTS_IN_A_COLUMN, for_users
from prefdata.exports.text_formats import FORMATS, TRL, TextFormat
from prefdata.exports.text_rows import rows_for
from prefdata.formats.contents import Contents
from prefdata.formats.manifest import WORK_FOLDER
from prefdata.formats.own_files import Output, claim_output, locations_of
from prefdata.io.opening import InputFile
from prefdata.io.writing import write_rows, write_tables
from prefdata.reading.pairs import count_leans
from prefdata.sources.inputs import names_among
from prefdata.sources.peek import first_record
from prefdata.steps.contents import contents_of
from prefdata.support.storage import Location, StrPath
from prefdata.support.tally import Tally
from prefdata.table.conversation import SCORED_BY, from_stored, with_parsed_calls
from prefdata.table.other_columns import free_name
from prefdata.table.schema import (
    CONVERSATION_COLUMNS,
    PROMPT_MAY_END_AT,
    SAVED_MAY_END_AT,
    are_candidates,
    scorers_in,
    with_column,
)

logger = logging.getLogger(__name__)


def _count_lengths(table: pa.Table, tally: Tally) -> pa.Table:
    count_leans(table, tally)
    return table


_COUNTING = Step("count_lengths", _count_lengths)


def _claim(plan: Plan, out: StrPath, overwrite: bool) -> Location:
    require(
        not plan.is_augmented,
        "A file of text pairs has no place for the length instructions of Rc-BT and LIFT. Save "
        "the pairs before that step, and apply it when you read them. For another trainer, use "
        "tokenize(...).to_trl(...), or `prefdata export`.",
    )
    require(
        str(out).lower().endswith((".jsonl", ".parquet")),
        f"The name {out} must end in .jsonl or .parquet, which sets the format. To write a folder "
        "of shards, call tokenize(...).pack() first, or leave out --text.",
    )
    reads = [*names_among(plan.sources), *plan.also_reads]
    return claim_output(out, overwrite, Output.PAIRS, reads)


def held_out_name(out: StrPath) -> str:
    stem, _, suffix = str(out).rpartition(".")
    return f"{stem}.eval.{suffix}"


def write_text_files(
    plan: Plan,
    held_out: Plan | None,
    out: StrPath,
    overwrite: bool,
    resources: Resources,
    format: str = TRL,
) -> list[Result]:
    """Write the pairs, and any held-out ones beside them. Returns what each plan did.

    Both files are staged. An older held-out file goes first and the new one comes last, so that
    however this ends, no held-out file stands beside training pairs from another run.
    """
    require_choice("format", format, FORMATS)
    require(
        format == TRL or str(out).lower().endswith(".jsonl"),
        f"{FORMATS[format].title} gets JSON Lines, so the name {out} must end in .jsonl.",
    )
    plans = {str(out): plan} | ({held_out_name(out): held_out} if held_out else {})
    targets = [_claim(each, name, overwrite) for name, each in plans.items()]
    if plan.gives_weights and format == TRL:
        logger.warning(WEIGHTS_IN_A_COLUMN)
    with _staging(targets[0]) as (folder, still_held):
        staged = [folder / str(number) for number in range(len(plans))]
        results, contents = zip(
            *(
                _stage(each, name, file, overwrite, resources, FORMATS[format])
                for (name, each), file in zip(plans.items(), staged, strict=True)
            ),
            strict=True,
        )
        require_rows(results[0], "rows", "to write")
        require_promises_kept(plan, contents[:1], contents[1:] if held_out else None)
        still_held()
        if held_out or _is_stale(held_out_name(out), contents[0], plan, targets[0].is_file()):
            Location.of(held_out_name(out)).delete()
        for file, target in zip(staged, targets, strict=True):
            file.move_to(target)
    return [replace(result, counts=result.counts[:-1]) for result in results]


@contextlib.contextmanager
def _staging(target: Location) -> Iterator[tuple[Location, Callable[[], None]]]:
    """A hidden folder beside the file, which one job holds at a time."""
    parent, _, name = target.uri.rpartition("/")
    work = Location(f"{parent}/.{name}.{WORK_FOLDER}")
    try:
        with lease(work / "leases", target) as still_held:
            try:
                yield work / "staged", still_held
            finally:
                (work / "staged").delete()
    finally:
        work.delete_if_empty()


def _stage(
    plan: Plan, name: str, file: Location, overwrite: bool, resources: Resources, format: TextFormat
) -> tuple[Result, Contents]:
    contents = []

    def noted(table: pa.Table) -> pa.Table:
        contents.append(contents_of(table))
        return table

    def as_it_is(table: pa.Table) -> pa.Table:
        if PROMPT_MAY_END_AT in table.column_names:  # So that a later split knows it too.
            table = table.rename_columns({PROMPT_MAY_END_AT: SAVED_MAY_END_AT})
        if scorers := dict.fromkeys([*scorers_in(table), *plan.scorers]):
            table = with_column(table, SCORED_BY, pa.repeat(",".join(scorers), len(table)))
        if are_candidates(table).any():
            table = table.drop_columns(["id", "rejected"])
            names = (
                free_name(name, table.column_names, {"response"}) for name in table.column_names
            )
            table = table.rename_columns(list(names)).rename_columns({"chosen": "response"})
        return for_users(table)

    with run_in_order(with_source_counts(plan).then(_COUNTING), resources) as tables:
        inputs = [each.location for each in tables.inputs if isinstance(each, InputFile)]
        claim_output(name, overwrite, Output.PAIRS, inputs)
        loaders = tables.loaders("rows", fewest_rows=1)
        parts = (noted(load()) for load in loaders)
        if format.row:
            write_rows(rows_for(format, parts), file)
        elif loaders:
            write_tables(map(as_it_is, parts), file, name, _with_calls)
        return tables.result, Contents.total(contents)


def _is_stale(name: str, written: Contents, plan: Plan, replaces_a_file: bool) -> bool:
    """Whether an earlier run left held-out pairs here, which the new file would train on."""
    file, tested = Location.of(name), written.questions[:0]
    with contextlib.suppress(PrefdataError):  # It may hold something else altogether.
        tested = questions_in([name], plan).hashes if file.is_file() else tested
    if not np.isin(tested, written.questions).any():
        return False
    is_ours = re.fullmatch(r"[0-9a-f]{32}", str(first_record(name).get("id")))
    is_read = any(
        map(file.is_same_as, locations_of([*names_among(plan.sources), *plan.also_reads]))
    )
    require(
        replaces_a_file and is_ours and not is_read,
        f"{name} holds questions that would be in the new file too, so it could not be tested on. "
        "Choose another name for the output, or move that file.",
    )
    logger.warning("removing %s: it was held out from the old file, and not from this one", name)
    return True


def _with_calls(row: dict[str, Any]) -> dict[str, Any]:
    for name in CONVERSATION_COLUMNS if "id" in row else ("prompt", "response"):
        if row[name] and len(row[name][0]) > 2:  # More than a role and a content.
            row[name] = [with_parsed_calls(from_stored(message)) for message in row[name]]
    return row
