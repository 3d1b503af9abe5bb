"""Hand collected pairs to `datasets`."""

import json
import logging
from typing import Any

import pyarrow as pa

from prefdata.schema import CONVERSATION_COLUMNS, Messages, is_kind
from prefdata.tokens.renderer import as_dict

logger = logging.getLogger(__name__)


def to_dataset(datasets: Any, table: pa.Table) -> Any:
    if "prompt" not in table.column_names:
        return datasets.Dataset(table)
    if "length_instruction" in table.column_names and not is_kind(table, "original").all():
        logger.warning(
            "the length instructions are in `chosen_prompt` and `rejected_prompt`; a trainer that "
            "reads `prompt` will not see them. Use `prefdata export` to train on these pairs"
        )
    if not any(Messages(table[name]).optional_fields for name in CONVERSATION_COLUMNS):
        return datasets.Dataset(table)
    # Templates want tool calls as objects, whose fields differ from call to call.
    features = datasets.Features.from_arrow_schema(table.schema)
    for name in {*CONVERSATION_COLUMNS, "chosen_prompt", "rejected_prompt"} & set(
        table.column_names
    ):
        chats = Messages(table[name]).to_python()
        texts = [
            [json.dumps(as_dict(message), ensure_ascii=False) for message in chat] for chat in chats
        ]
        table = table.set_column(
            table.column_names.index(name), name, pa.array(texts, pa.list_(pa.string()))
        )
        features[name] = datasets.List(datasets.Json())
    return datasets.Dataset(table).cast(features)
