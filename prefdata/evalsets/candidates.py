"""Prompts with replies that have no label, as rows for a model to score one by one."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from prefdata.engine.plan import Plan
from prefdata.errors import PrefdataError
from prefdata.formats.sets import CANDIDATE
from prefdata.io.fields import Field, find_field
from prefdata.io.limits import BadRow
from prefdata.layouts import LAYOUTS, match_roles
from prefdata.layouts.base import Conventions, Row
from prefdata.layouts.messages import conversation_of, function_list
from prefdata.layouts.options import ReadOptions
from prefdata.layouts.prompts import NO_REPLY, prompt_of, with_context
from prefdata.layouts.ranked import (
    responses_of,
    text_of_response,
    verdict_key,
    verdict_role,
)
from prefdata.pipeline import Pairs
from prefdata.sources.selection import Selection
from prefdata.table.conversation import Conversation
from prefdata.tokens.template import ARGUMENTS

Record = dict[str, Any]


def unlabelled_column(record: Record) -> str | None:
    """The column that lists a row's replies, if nothing says which is the best."""
    try:
        row = _row(record)
        if not row.fields.keys() >= {"prompt", "responses"} or find_field("chosen", record):
            return None
        is_labelled = verdict_role(row) or verdict_key(responses_of(row))
    except BadRow:
        return None
    return None if is_labelled or row.get("responses") is None else row.fields["responses"].column


def read_candidates(source: Any, column: str, name: str) -> tuple[pa.Table, list[list[Record]]]:
    """The rows, with each `prompt` as messages; and for each, its replies as rows to score."""
    table = Pairs(Plan((source,), Selection(), ReadOptions(prompts_only=True))).collect()
    table, by_prompt = table.drop_columns(["id", "chosen", "rejected"]), []
    for number, record in enumerate(table.to_pylist(), 1):
        place = f"{name}, row {number}"
        with _at(place):
            replies = responses_of(_row(record)._replace(fields={"responses": Field(column)}))
        completions = ({"completion": text_of_response(reply)} for reply in replies)
        by_prompt.append([candidate(record | each, place) for each in completions])
    return table, by_prompt


def candidate(record: Record, place: str, *, verbatim: bool = False) -> Record:
    """A `prompt` and a `completion`, each text or messages, read as a pair's would be."""
    with _at(place):
        row, given, tools = _row(record, verbatim), record["completion"], record.get("tools")
        prompt = with_context(prompt_of(row), row)
        reply = conversation_of(given, "assistant", "`completion`") or (NO_REPLY,)
        if reply[0].role != "assistant":
            raise BadRow("the completion must start with a message of the assistant's")
        tools = None if tools is None else function_list(tools, "`tools`")
    chosen = [{"role": "assistant", "content": None}] if given is None else _stored(reply)
    texts = {"prompt": _stored(prompt), "chosen": chosen, "tools": tools}
    return texts | {"set": CANDIDATE, ARGUMENTS: record.get(ARGUMENTS)}


def _row(record: Record, verbatim: bool = False) -> Row:
    options = ReadOptions(verbatim=verbatim)
    return Row(
        record, match_roles(LAYOUTS["ranked"], tuple(record), options), Conventions(), options
    )


@contextlib.contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except BadRow as error:
        raise PrefdataError(f"{place}: {error}. Correct it.") from None


def _stored(messages: Conversation) -> list[Record]:
    return [{"role": role, "content": text, **dict(fields)} for role, text, fields in messages]
