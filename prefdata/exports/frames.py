"""Collected pairs as users get them: as an Arrow table, or as a `datasets.Dataset`."""

import json
import logging
from typing import Any

import msgspec
import pyarrow as pa

from prefdata.errors import require
from prefdata.formats.packs import TOKEN_COLUMNS
from prefdata.layouts.options import ReadOptions
from prefdata.support.spans import Spans
from prefdata.table.conversation import as_dict
from prefdata.table.schema import (
    CONVERSATION_COLUMNS,
    Messages,
    weights_of,
    with_column,
    with_side_prompts,
    without_bookkeeping,
)

logger = logging.getLogger(__name__)


WEIGHTS_IN_A_COLUMN = (
    "the pairs' weights are in the column `weight`, which other trainers, TRL's among them, "
    "ignore. They reach prefdata-train through shards, with --weight weight if you read this again"
)
RESPONSE_COLUMNS = {"chosen_ids": "chosen_response_ids", "rejected_ids": "rejected_response_ids"}
_READ_WITH = b"prefdata.read"


def for_users(table: pa.Table) -> pa.Table:
    """No bookkeeping, ordinary lists of ids, and each side's prompt where instructions differ."""
    return with_side_prompts(without_bookkeeping(with_plain_lists(table)))


def with_plain_lists(table: pa.Table) -> pa.Table:
    for name in () if "prompt" in table.column_names else TOKEN_COLUMNS:  # Or they are the user's.
        if name in table.column_names:
            table = with_column(table, name, Spans.of(table[name]).to_lists())
    return table


def noting(table: pa.Table, options: ReadOptions) -> pa.Table:
    """Keep with the table what `prefdata.transforms` could not tell from its columns."""
    scores = tuple(entry for entry in options.columns if entry[0].endswith("_score"))
    kept = ReadOptions(
        columns=scores,
        word_counter=options.word_counter,
        responses=options.responses,
        verbatim=options.verbatim,
    )
    if kept == ReadOptions():
        return table
    return table.replace_schema_metadata({_READ_WITH: msgspec.json.encode(kept)})


def read_options_of(table: pa.Table) -> ReadOptions:
    return msgspec.json.decode(
        (table.schema.metadata or {}).get(_READ_WITH, "{}"), type=ReadOptions
    )


def to_pandas(pandas: Any, table: pa.Table) -> Any:
    """Arrow would give arrays, which templates and `==` do not take for lists."""
    frame = table.to_pandas()
    for field in table.schema:
        if pa.types.is_list(field.type) or pa.types.is_large_list(field.type):
            frame[field.name] = pandas.Series(table[field.name].to_pylist(), dtype=object)
    return frame


def to_dataset(datasets: Any, table: pa.Table) -> Any:
    if (weights_of(table) != 1).any():
        logger.warning(WEIGHTS_IN_A_COLUMN)
    if "prompt" not in table.column_names:
        return datasets.Dataset(table)
    require(
        "length_instruction" not in table.column_names,
        "A trainer would read `prompt`, and miss the length instructions of Rc-BT and LIFT. Call "
        "tokenize(...) first, and then to_dataset() or to_trl(...). To look at the pairs, use "
        "collect() or to_pandas().",
    )
    if not any(Messages(table[name]).optional_fields for name in CONVERSATION_COLUMNS):
        return datasets.Dataset(table)
    # Templates want tool calls as objects, whose fields differ from call to call.
    features = datasets.Features.from_arrow_schema(table.schema)
    for name in CONVERSATION_COLUMNS:
        chats = Messages(table[name]).to_python()
        texts = [
            [json.dumps(as_dict(message), ensure_ascii=False) for message in chat] for chat in chats
        ]
        table = table.set_column(
            table.column_names.index(name), name, pa.array(texts, pa.list_(pa.string()))
        )
        features[name] = datasets.List(datasets.Json())
    return datasets.Dataset(table).cast(features)
