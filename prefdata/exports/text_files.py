"""Save pairs as text, in one file that `read` and other tools take."""

import logging
from collections.abc import Iterator
from typing import Any

import orjson
import pyarrow as pa

from prefdata.conversation import from_stored, with_parsed_calls
from prefdata.engine.collect import run_in_order
from prefdata.engine.executors import Resources
from prefdata.engine.outputs import require_rows, with_source_counts
from prefdata.engine.plan import Plan
from prefdata.errors import PrefdataError, require
from prefdata.exports.frames import WEIGHTS_IN_A_COLUMN, for_users
from prefdata.exports.writers import write_parquet
from prefdata.formats.own_files import Output, claim_output
from prefdata.schema import CONVERSATION_COLUMNS
from prefdata.sources.inputs import InputFile, names_among
from prefdata.support.storage import Location, StrPath

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 1024


def claim_text_file(plan: Plan, out: StrPath, overwrite: bool) -> Location:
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


def write_text_file(
    plan: Plan, out: StrPath, overwrite: bool, resources: Resources
) -> list[dict[str, Any]]:
    """Returns each step's counts."""
    target = claim_text_file(plan, out, overwrite)
    if plan.gives_weights:
        logger.warning(WEIGHTS_IN_A_COLUMN)
    with run_in_order(with_source_counts(plan), resources) as tables:
        files = [each.location for each in tables.inputs if isinstance(each, InputFile)]
        claim_output(out, overwrite, Output.PAIRS, files)
        require_rows(tables.result, "rows", "to write")
        write = write_parquet if target.uri.lower().endswith(".parquet") else _write_lines
        write((for_users(load()) for load in tables.loaders("rows", fewest_rows=1)), target)
        return tables.result.counts[:-1]


def _write_lines(tables: Iterator[pa.Table], out: Location) -> None:
    with out.create(durable=True) as file:
        for batch in (batch for table in tables for batch in table.to_batches(_ROWS_AT_ONCE)):
            file.write(b"".join(map(_line, batch.to_pylist())))


def _line(row: dict[str, Any]) -> bytes:
    for name in CONVERSATION_COLUMNS:
        if row[name] and len(row[name][0]) > 2:  # More than a role and a content.
            row[name] = [with_parsed_calls(from_stored(message)) for message in row[name]]
    try:
        return orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)
    except orjson.JSONEncodeError as error:
        raise PrefdataError(
            f"Pair {row['id']} has a value that JSON cannot hold ({error}). Write .parquet instead."
        ) from error
