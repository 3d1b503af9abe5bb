"""The table of text pairs that every transform takes and returns."""

from itertools import pairwise, repeat, starmap

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest, xxh3_128_digest, xxh3_128_hexdigest

from prefdata.formats.packs import INSTRUCTED, RCBT_KINDS, SIDES
from prefdata.support.spans import (
    Floats,
    Ints,
    Mask,
    bytes_of,
    nest,
    numbers,
    offsets_of,
    one_array,
    owners_of,
)
from prefdata.support.tally import CONVERSATION_COLUMNS as CONVERSATION_COLUMNS
from prefdata.support.tally import FILE, LINE, ROW
from prefdata.table.conversation import SCORED_BY, Conversation, Message

# Messages have these text fields only in data that uses them. `tool_calls` holds JSON.
OPTIONAL_FIELDS = ("name", "reasoning_content", "tool_call_id", "tool_calls")

# What Rc-BT and LIFT add, and what an ordinary pair holds there.
AUGMENTED_COLUMNS = {
    "kind": ("original", pa.string()),
    "weight": (1.0, pa.float64()),
    "direction": (None, pa.string()),
    "word_limit": (None, pa.int32()),
    "length_instruction": (None, pa.string()),
}

COUNTED = ("words", "reasoning_words")  # The answer's words are the difference.

# Bookkeeping, which never reaches a user's table.
ORDER, PAIR_KEY = "__order", "__pair_key"
ADDRESS_DIGITS = 12  # Of a pair's key, which say where it meets its duplicates.
SCORE_LEAD = "__score_lead"  # The chosen side's score less the other's. NaN if either has none.
IS_TIE, TIE_VOTES = "__is_tie", "__tie_votes"  # See `steps/votes.py`.
VERBATIM = "__verbatim"  # True for text that must stay as it is.
TRIMMED = "__trimmed"  # A bit for each end of each side from which cleaning took white space.
QUESTION = "__question"  # Its hash, once a step has worked that out.
PROMPT_MAY_END_AT = "__prompt_may_end_at"  # Of `JOINTS`, where a prompt's end was guessed.
SAVED_MAY_END_AT = "prompt_may_end_at"  # The same, in a file of text pairs.
QUESTION_AS_READ = "__question_as_read"  # Its hash, if a map has rewritten the prompt.
LEANS = "__leans"  # Which side had more of each measure that was balanced.
ARE_CUT_ALIKE = "__are_cut_alike"  # Both sides will be truncated, and so have one length.
PAIRS_OF_ROW = "__pairs_of_row"  # How many its row gave. Absent or null where rows give one.
PROMPT_GROUP = "__prompt_group"  # What `split` goes by, for a prompt that has near duplicates.
CANDIDATE_IN = "__candidate_in"  # Tells its row from all others. Null for a pair.
# `ORDER` is a piece's number; below these bits, a place in it; and below those, for the pairs in
# which one candidate is chosen, the rank of the other.
PIECE_BITS, RANK_BITS = 40, 8
# Each side's counts, by the names that files and expressions give them.
COUNTS = {f"{side}_{name}": f"__{side}_{name}" for name in COUNTED for side in SIDES}
BOOKKEEPING = (
    *(FILE, LINE, ROW, ORDER, PAIR_KEY, PAIRS_OF_ROW, SCORE_LEAD, TIE_VOTES, VERBATIM),
    *(QUESTION, QUESTION_AS_READ, PROMPT_MAY_END_AT, PROMPT_GROUP, LEANS, ARE_CUT_ALIKE),
    *(CANDIDATE_IN, TRIMMED, *COUNTS.values()),
)
RESERVED = frozenset(("id", "tools", *CONVERSATION_COLUMNS, *AUGMENTED_COLUMNS, *BOOKKEEPING))


def strings(column: pa.Array | pa.ChunkedArray) -> pl.Series:
    return pl.Series(one_array(column))


def mask_of(series: pl.Series) -> Mask:
    return (series.fill_null(False) if series.has_nulls() else series).to_numpy()


def is_among(column: pa.Array | pa.ChunkedArray, values: tuple[str, ...]) -> Mask:
    return numbers(pc.is_in(column, pa.array(values, column.type)))


def with_column(table: pa.Table, name: str, values: pa.Array | Ints) -> pa.Table:
    column = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values)
    if name in table.column_names:
        return table.set_column(table.column_names.index(name), name, column)
    return table.append_column(name, column)


def with_augmented_columns(table: pa.Table) -> pa.Table:
    for name, ordinary in AUGMENTED_COLUMNS.items():
        if name not in table.column_names:
            table = table.append_column(name, pa.repeat(pa.scalar(*ordinary), len(table)))
    return table


def weights_of(table: pa.Table) -> Floats:
    return numbers(table["weight"]) if "weight" in table.column_names else np.ones(len(table))


def flagged(table: pa.Table, name: str) -> Mask:
    """The rows in which a column of flags is true. It may be absent, or null."""
    return (
        mask_of(strings(table[name])) if name in table.column_names else np.zeros(len(table), bool)
    )


def are_candidates(table: pa.Table) -> Mask:
    """The rows that hold a chosen side alone, and are yet to be paired."""
    if CANDIDATE_IN not in table.column_names:
        return np.zeros(len(table), bool)
    return numbers(table[CANDIDATE_IN].is_valid())


def scorers_in(table: pa.Table) -> list[str]:
    """Those that were added to the files that the pairs were read from."""
    if SCORED_BY not in table.column_names:
        return []
    named = pc.unique(table[SCORED_BY]).drop_null().to_pylist()
    return list(dict.fromkeys(name for each in named for name in str(each).split(",")))


def rows_of_sides(table: pa.Table) -> tuple[Mask, Mask]:
    """The rows that have a chosen side, and those that have a rejected one."""
    return np.ones(len(table), bool), ~are_candidates(table)


def without(table: pa.Table, *names: str) -> pa.Table:
    return table.drop_columns([name for name in names if name in table.column_names])


def without_bookkeeping(table: pa.Table) -> pa.Table:
    return without(table, *BOOKKEEPING)


def in_input_order(table: pa.Table) -> pa.Table:
    return table.take(np.argsort(numbers(table[ORDER]), kind="stable"))


def is_kind(table: pa.Table, *kinds: str) -> Mask:
    if "kind" not in table.column_names:
        return np.full(len(table), "original" in kinds)
    return is_among(table["kind"], kinds)


def group_numbers(table: pa.Table) -> Ints:
    """Number the runs of rows with one id: a source pair and the pairs made from it."""
    return strings(table["id"]).rle_id().to_numpy().astype(np.int64)


def with_rc_partners(table: pa.Table, reasons: dict[str, Mask]) -> dict[str, Mask]:
    """Rc-BT's pairs go together: one alone teaches that an instruction is bad, or good."""
    is_rc = is_kind(table, *RCBT_KINDS)
    lost = is_rc & np.any(list(reasons.values()), axis=0)
    groups = group_numbers(table)
    return reasons | {"rc_partner_dropped": is_rc & np.isin(groups, groups[lost])}


class Messages:
    """A column of message lists, seen as one flat run of messages."""

    def __init__(self, column: pa.Array | pa.ChunkedArray) -> None:
        lists = one_array(column)
        self.flat = lists.flatten()
        self.sizes = numbers(lists.value_lengths())
        self.offsets = offsets_of(self.sizes)

    @property
    def contents(self) -> pa.Array:
        return self.flat.field("content")

    @property
    def optional_fields(self) -> list[str]:
        return [name for name in OPTIONAL_FIELDS if name in self.flat.type.names]

    def has_role(self, *roles: str) -> Mask:
        return is_among(self.flat.field("role"), roles)

    def has_field(self, name: str) -> Mask:
        if name not in self.optional_fields:
            return np.zeros(len(self.flat), bool)
        return numbers(self.flat.field(name).is_valid())

    def any_per_row(self, mask: Mask) -> Mask:
        return np.bincount(owners_of(self.sizes)[mask], minlength=len(self.sizes)) > 0

    @property
    def are_responses(self) -> bool:
        """Whether every row starts with a message of the assistant's."""
        return bool(self.sizes.all() and self.has_role("assistant")[self.offsets[:-1]].all())

    def user_turn(self, *, last: bool) -> pa.Array:
        return self.turn("user", last=last)

    def turn(self, role: str, *, last: bool) -> pa.Array:
        """The content of each row's first or last message of a role; null where it has none."""
        picks = self._places(role, last=last)
        return self.contents.take(pa.array(picks, mask=picks < 0))

    def _places(self, role: str, *, last: bool) -> Ints:
        found = np.flatnonzero(self.has_role(role))[:: -1 if last else 1]
        rows, first = np.unique(owners_of(self.sizes)[found], return_index=True)
        picks = np.full(len(self.sizes), -1)
        picks[rows] = found[first]
        return picks

    def with_instructions(self, instructions: pa.Array) -> pa.ListArray:
        """Put each row's instruction, if it has one, and a blank line before its last user turn."""
        places = self._places("user", last=True)
        picks = np.full(len(self.flat), -1)
        picks[places[places >= 0]] = np.flatnonzero(places >= 0)
        kind = self.contents.type
        leads = instructions.take(pa.array(picks, mask=picks < 0)).cast(kind)
        joint = pa.scalar("\n\n", kind)
        texts = pc.binary_join_element_wise(leads, self.contents, joint, null_handling="skip")
        return self.with_contents(texts)

    def padded(self) -> Mask:
        """The assistant's messages that start or end with white space."""
        data, offsets = bytes_of(self.contents)
        rows = np.flatnonzero(np.diff(offsets))
        ends = data[np.stack([offsets[rows], offsets[rows + 1] - 1])]
        rows = rows[((ends <= 32) | (ends > 127)).any(axis=0)]
        texts, is_padded = strings(self.contents.take(rows)), np.zeros(len(self.flat), bool)
        is_padded[rows] = mask_of(texts.str.strip_chars().str.len_bytes() < texts.str.len_bytes())
        return is_padded & self.has_role("assistant") if is_padded.any() else is_padded

    def with_contents(self, texts: pa.Array) -> pa.ListArray:
        fields = dict(zip(self.flat.type.names, self.flat.flatten(), strict=True))
        fields["content"] = texts.cast(self.contents.type)
        return nest(pa.StructArray.from_arrays(fields.values(), list(fields)), self.sizes)

    def to_python(self) -> list[Conversation]:
        roles, contents = strings(self.flat.field("role")), strings(self.contents)
        # `tuple.__new__` skips the constructor that a NamedTuple has in Python, at half the time.
        values = zip(roles.to_list(), contents.to_list(), repeat(()))
        messages: list[Message] = list(map(tuple.__new__, repeat(Message), values))
        for name in self.optional_fields:
            for index, value in enumerate(self.flat.field(name).to_pylist()):
                if value is not None:
                    role, content, fields = messages[index]
                    messages[index] = Message(role, content, (*fields, (name, value)))
        if (self.sizes == 1).all():
            return list(zip(messages))
        return [tuple(messages[a:b]) for a, b in pairwise(self.offsets.tolist())]

    def digests(self) -> list[bytes]:
        """16 bytes for each message, joined by row."""
        roles = self.flat.field("role").dictionary_encode()
        seeds = [xxh3_64_intdigest(role.encode()) for role in roles.dictionary.to_pylist()]
        data, offsets = bytes_of(self.contents)
        texts = map(data.data.__getitem__, starmap(slice, pairwise(offsets.tolist())))
        each = list(map(xxh3_128_digest, texts, map(seeds.__getitem__, roles.indices.to_pylist())))
        for name in self.optional_fields:
            for index, value in enumerate(self.flat.field(name).to_pylist()):
                if value is not None:
                    each[index] = xxh3_128_digest(each[index] + f"{name}={value}".encode())
        if (self.sizes == 1).all():
            return each
        return [b"".join(each[a:b]) for a, b in pairwise(self.offsets.tolist())]


def messages_column(conversations: list[Conversation]) -> pa.ListArray:
    flat = [message for conversation in conversations for message in conversation]
    fields = {
        "role": pa.array([message.role for message in flat], pa.string()),
        "content": pa.array([message.content for message in flat], pa.string()),
    }
    if any(message.fields for message in flat):
        for name in OPTIONAL_FIELDS:
            fields[name] = pa.array([dict(m.fields).get(name) for m in flat], pa.string())
    structs = pa.StructArray.from_arrays(list(fields.values()), names=list(fields))
    return nest(structs, np.array([len(conversation) for conversation in conversations], int))


def with_response(table: pa.Table, side: str, source: pa.Table, its_side: str) -> pa.Table:
    """Make the responses of a side of `source`, with their counts, those of `side`."""
    table = with_column(table, side, source[its_side])
    for name in COUNTED:
        table = with_column(table, COUNTS[f"{side}_{name}"], source[COUNTS[f"{its_side}_{name}"]])
    return table


def tools_of(table: pa.Table) -> list[str | None]:
    """Each row's tool definitions as JSON."""
    if "tools" not in table.column_names:
        return [None] * len(table)
    return list(table["tools"].to_pylist())


def _digests(table: pa.Table) -> list[tuple[bytes, bytes, bytes]]:
    prompts, chosen, rejected = (Messages(table[name]).digests() for name in CONVERSATION_COLUMNS)
    contexts = [
        prompt + xxh3_128_digest(tools.encode()) if tools else prompt
        for prompt, tools in zip(prompts, tools_of(table), strict=True)
    ]
    return list(zip(contexts, chosen, rejected, strict=True))


def ids_of(table: pa.Table) -> list[str]:
    """From the content as it is now."""
    return list(map(xxh3_128_hexdigest, map(b"".join, _digests(table))))


def with_identity(table: pa.Table) -> pa.Table:
    """Set `id` from the content, and a key that is the same whichever response was chosen.

    The key's address ignores white space around the replies, so it outlasts cleaning.
    """
    digests, sides = _digests(table), [Messages(table[side]) for side in SIDES]
    ids = list(map(xxh3_128_hexdigest, map(b"".join, digests)))
    keys = list(starmap(_pair_key, digests))
    rows = np.flatnonzero(np.any([side.any_per_row(side.padded()) for side in sides], axis=0))
    bare = (stripped(Messages(table[side].take(rows))).digests() for side in SIDES)
    for row, first, second in zip(rows.tolist(), *bare, strict=True) if len(rows) else ():
        address = _pair_key(digests[row][0], first, second)[:ADDRESS_DIGITS]
        keys[row] = address + keys[row][ADDRESS_DIGITS:]
    table = with_column(table, "id", pa.array(ids, pa.string()))
    return with_column(table, PAIR_KEY, pa.array(keys, pa.string()))


def _pair_key(context: bytes, first: bytes, second: bytes) -> str:
    return xxh3_128_hexdigest(context + min(first, second) + max(first, second))


def stripped(messages: Messages) -> Messages:
    texts = strings(messages.contents)
    bare = texts.str.strip_chars().zip_with(pl.Series(messages.padded()), texts)
    return Messages(messages.with_contents(bare.to_arrow()))


def instructed_sides(table: pa.Table) -> dict[str, Mask]:
    """For each side, the rows whose prompt there carries the instruction."""
    return {side: is_kind(table, *kinds) for side, kinds in INSTRUCTED.items()}


def side_prompts(table: pa.Table) -> dict[str, pa.Array]:
    """The prompt that each side is scored under."""
    prompts = dict.fromkeys(SIDES, one_array(table["prompt"]))
    for side, instructed in instructed_sides(table).items():
        if instructed.any():
            own = pc.if_else(instructed, one_array(table["length_instruction"]), None)
            prompts[side] = Messages(prompts[side]).with_instructions(own).cast(prompts[side].type)
    return prompts


def with_side_prompts(table: pa.Table) -> pa.Table:
    """Add `chosen_prompt` and `rejected_prompt` to an augmented table."""
    if "length_instruction" in table.column_names:
        for side, prompts in side_prompts(table).items():
            table = with_column(table, f"{side}_prompt", prompts)
    return table
