"""Prompts with replies that have no label, as rows for a model to score one by one."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from prefdata.engine.collect import run_in_order
from prefdata.engine.executors import Resources
from prefdata.engine.plan import Plan
from prefdata.errors import PrefdataError
from prefdata.exports.frames import for_users
from prefdata.formats.sets import CANDIDATE
from prefdata.io.fields import Field, find_field
from prefdata.io.limits import BadRow
from prefdata.layouts import LAYOUTS, match_roles
from prefdata.layouts.base import NO_REPLY, Conventions, Row
from prefdata.layouts.messages import conversation_of, function_list
from prefdata.layouts.options import ReadOptions
from prefdata.layouts.prompts import prompt_of, with_context
from prefdata.layouts.ranked import (
    responses_of,
    text_of_response,
    verdict_key,
    verdict_role,
)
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


@dataclass(frozen=True)
class Listed:
    """Prompts that each list some replies in `column`."""

    name: str
    column: str
    parts: Sequence[Callable[[], pa.Table]]

    def tables(self) -> Iterator[tuple[pa.Table, list[list[Record]]]]:
        """Rows, with each `prompt` as messages; and for each, its replies as rows to score."""
        numbers = itertools.count(1)
        for load in self.parts:
            table = for_users(load()).drop_columns(["id", "chosen", "rejected"])
            yield table, [self._replies(record, next(numbers)) for record in table.to_pylist()]

    def __iter__(self) -> Iterator[Record]:
        return (row for _, by_prompt in self.tables() for own in by_prompt for row in own)

    def with_scores(self, scores: Iterator[float | None]) -> Iterator[pa.Table]:
        for table, by_prompt in self.tables():
            own = [list(itertools.islice(scores, len(replies))) for replies in by_prompt]
            yield table.append_column("scores", pa.array(own, pa.list_(pa.float64())))

    def _replies(self, record: Record, number: int) -> list[Record]:
        with _at(place := f"{self.name}, row {number}"):
            replies = responses_of(_row(record)._replace(fields={"responses": Field(self.column)}))
        return [candidate(record | {"completion": text_of_response(r)}, place) for r in replies]


@contextlib.contextmanager
def listed_in(source: Any, column: str, name: str) -> Iterator[Listed]:
    plan = Plan((source,), Selection(), ReadOptions(prompts_only=True))
    with run_in_order(plan, Resources()) as tables:
        yield Listed(name, column, tables.loaders("rows", fewest_rows=1))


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
