"""Read the commonest layouts as whole columns, several times as fast as row by row.

Each function returns None at the first irregularity. The batch is then read by rows, which gives
the same pairs and can name the row at fault.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from prefdata.io.rows import source_rows
from prefdata.layouts import Binding
from prefdata.layouts.base import SCORE_ROLES
from prefdata.support.spans import Floats, is_text, nest, numbers, one_array
from prefdata.support.tally import MESSAGES
from prefdata.table.other_columns import column_of
from prefdata.table.reasoning import FIELD
from prefdata.table.schema import OPTIONAL_FIELDS, Messages

_ROWS_FOR_TYPES = 8
_ROLES = {"prompt", "chosen", "rejected", "chosen_score", "rejected_score", "chat"}


def parse_columns(batch: pa.RecordBatch) -> pa.RecordBatch | None:
    """Parse a batch of JSON texts, if all have the columns and types of the first few."""
    records: list[Any] = [row.record for row in source_rows(batch.slice(0, _ROWS_FOR_TYPES))]
    if not all(
        isinstance(record, dict) and record.keys() == records[0].keys() for record in records
    ):
        return None
    schema = pa.schema({name: column_of([r[name] for r in records]).type for name in records[0]})
    texts = batch["__json"]
    offsets = np.frombuffer(texts.buffers()[1], np.int32)[texts.offset :]
    data = texts.buffers()[2][offsets[0] : offsets[len(texts)]]
    # The texts are parsed as one, so half of a broken row could otherwise complete another.
    if not pc.all(pc.starts_with(texts, "{")).as_py():
        return None
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(
                schema, newlines_in_values=True, unexpected_field_behavior="error"
            ),
        )
        table.validate(full=True)
    except pa.ArrowException:
        return None
    return table.combine_chunks().to_batches()[0] if len(table) == len(batch) else None


def fits(binding: Binding) -> bool:
    fields = binding.fields
    texts = (field for role, field in fields.items() if not role.endswith("_score"))
    is_flat = not any(field.keys for field in texts) and not any(f.others for f in fields.values())
    return binding.layout.name == "pairs" and fields.keys() <= _ROLES and is_flat


def pair_columns(batch: pa.RecordBatch, binding: Binding) -> dict[str, pa.Array] | None:
    """`prompt`, `chosen` and `rejected`, one for each row."""
    fields = binding.fields
    if "chat" in fields and not _is_one_exchange(batch[fields["chat"].column]):
        return None
    chosen, rejected = (
        _messages(batch[fields[side].column], "assistant") for side in ("chosen", "rejected")
    )
    given = batch[fields["prompt"].column] if "prompt" in fields else None
    prompt = None if given is None else _messages(given, "user")
    if chosen is None or rejected is None or (prompt is None) != (given is None):
        return None
    histories, replies = zip(*map(_split_last, (chosen, rejected)), strict=True)
    if not (
        histories[0].equals(histories[1]) and all(_all_are(reply, "assistant") for reply in replies)
    ):
        return None
    history = Messages(histories[0])
    if not history.sizes.any():
        is_regular = prompt is not None and _all_are(_split_last(prompt)[1], "user")
    else:  # Whole conversations hold the prompt, and a question beside them only names it.
        names_it = given is None or (
            is_text(given.type)
            and any(
                given.cast(pa.string()).equals(history.user_turn(last=end)) for end in (False, True)
            )
        )
        is_regular = names_it and bool(history.sizes.all()) and _opens_as_usual(history)
        prompt = histories[0]
    columns = {"prompt": prompt, "chosen": replies[0], "rejected": replies[1]}
    if not is_regular:
        return None
    return {name: _narrowed(column) for name, column in columns.items()}


def _messages(column: pa.Array, role: str) -> pa.Array | None:
    """Non-empty lists of plain messages; plain text becomes one message with this role."""
    kind = column.type
    if column.null_count:
        return None
    if is_text(kind):
        if pc.any(pc.match_substring_regex(column, r"^[\s\pZ\pC]*Human:")).as_py():
            return None
        fields = [pa.repeat(role, len(column)), column.cast(pa.string())]
        return nest(
            pa.StructArray.from_arrays(fields, ["role", "content"]), np.ones(len(column), int)
        )
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    if not (is_list and pa.types.is_struct(kind.value_type)):
        return None
    if sorted(kind.value_type.names) not in (["content", "role"], ["content", FIELD, "role"]):
        return None
    messages = Messages(column)
    fields = [messages.flat.field("role"), messages.contents]
    if messages.flat.null_count or not all(is_text(f.type) and not f.null_count for f in fields):
        return None
    if not (messages.sizes.all() and messages.has_role("system", "user", "assistant").all()):
        return None
    names, fields = ["role", "content"], [field.cast(pa.string()) for field in fields]
    if messages.has_field(FIELD).any():
        if not is_text((thoughts := messages.flat.field(FIELD)).type):
            return None
        thoughts = pc.if_else(pc.equal(thoughts, ""), None, thoughts.cast(pa.string()))
        nothing = pa.nulls(len(thoughts), pa.string())
        names += OPTIONAL_FIELDS
        fields += [thoughts if name == FIELD else nothing for name in OPTIONAL_FIELDS]
    return nest(pa.StructArray.from_arrays(fields, names), messages.sizes)


def _narrowed(conversations: pa.Array) -> pa.Array:
    """Messages have the optional fields only where one uses them."""
    is_used = Messages(conversations).has_field(FIELD).any()
    return conversations if is_used else conversations.cast(MESSAGES)


def _is_one_exchange(column: pa.Array) -> bool:
    """Whether each conversation is one message and a reply, and so adds nothing to a prompt."""
    chats = _messages(column, "user")
    if chats is None:
        return False
    sizes = Messages(chats).sizes
    return bool((sizes == 1).all()) or (
        bool((sizes == 2).all()) and _all_are(_split_last(chats)[1], "assistant")
    )


def _split_last(conversations: pa.Array) -> tuple[pa.Array, pa.Array]:
    messages = Messages(conversations)
    if (messages.sizes == 1).all():
        return nest(messages.flat[:0], messages.sizes - 1), conversations
    is_last = np.zeros(len(messages.flat), bool)
    is_last[messages.offsets[1:] - 1] = True
    earlier = nest(messages.flat.filter(~is_last), messages.sizes - 1)
    return earlier, nest(messages.flat.filter(is_last), np.ones_like(messages.sizes))


def _all_are(conversations: pa.Array, role: str) -> bool:
    return bool(Messages(conversations).has_role(role).all())


def _opens_as_usual(history: Messages) -> bool:
    return bool(history.has_role("system", "user")[history.offsets[:-1]].all())


def score_columns(batch: pa.RecordBatch, binding: Binding) -> Floats | None:
    """As [sides, rows], with NaN for a missing one."""
    scores = []
    for field in map(binding.fields.get, SCORE_ROLES):
        column = batch[field.column] if field else pa.nulls(len(batch))
        for key in field.keys if field else ():
            if not (pa.types.is_struct(column.type) or pa.types.is_null(column.type)):
                return None
            found = list({key, *key.split("|")}.intersection(getattr(column.type, "names", ())))
            if len(found) > 1:
                return None
            column = pc.struct_field(column, found) if found else pa.nulls(len(batch))
        if not any(
            test(column.type)
            for test in (pa.types.is_floating, pa.types.is_integer, pa.types.is_null)
        ):
            return None
        scores.append(numbers(one_array(column).cast(pa.float64(), safe=False)))
    return np.array(scores)
