"""Trim replies, and drop pairs that can teach nothing."""

import numpy as np
import polars as pl
import pyarrow as pa

from prefdata.formats.packs import SIDES
from prefdata.steps.settings import CleanSettings
from prefdata.support.spans import Ints, Mask, numbers, owners_of
from prefdata.support.tally import Tally
from prefdata.table.measures import are_blank, word_counts
from prefdata.table.schema import (
    SCORE_LEAD,
    TRIMMED,
    VERBATIM,
    Messages,
    flagged,
    mask_of,
    strings,
    with_column,
    with_identity,
)
from prefdata.table.white_space import trimmed


def drop_unusable(table: pa.Table, tally: Tally, settings: CleanSettings) -> pa.Table:
    """Drop pairs with an empty prompt or response, identical responses, or equal scores."""
    prompt = Messages(table["prompt"])
    says = mask_of(strings(prompt.contents).str.contains(r"\S")) | prompt.has_field("tool_calls")
    reasons = {
        "empty_prompt": ~prompt.any_per_row(prompt.has_role("user") & says),
        "empty_response": are_blank(table, "chosen") | are_blank(table, "rejected"),
        "identical_responses": _are_identical(table),
        "equal_scores": (numbers(table[SCORE_LEAD]) == 0) & (not settings.keep_equal_scores),
    }
    return _with_trimmed_replies(tally.drop(table, reasons), tally)


def _with_trimmed_replies(table: pa.Table, tally: Tally) -> pa.Table:
    bits, may_change = np.zeros(len(table), np.int8), ~flagged(table, VERBATIM)
    for number, side in enumerate(SIDES):
        messages = Messages(table[side])
        owners, texts = owners_of(messages.sizes), strings(messages.contents)
        places = np.flatnonzero(messages.padded() & may_change[owners])
        if len(places):
            old = texts.gather(places)
            new = pl.Series(map(trimmed, old))
            ends = old.str.strip_chars_end() != new, old.str.strip_chars_end() != old
            for end, is_trimmed in enumerate(ends):
                bits[owners[places[mask_of(is_trimmed)]]] |= 1 << 2 * end + number
            contents = texts.scatter(places, new).to_arrow()
            table = with_column(table, side, messages.with_contents(contents))
    tally.count("changed", "white_space_around_a_reply", np.count_nonzero(bits))
    table = with_column(table, TRIMMED, bits | _bits(table))
    return with_identity(table) if bits.any() else table


def _bits(table: pa.Table) -> Ints:
    is_known = TRIMMED in table.column_names
    return numbers(table[TRIMMED].fill_null(0)) if is_known else np.zeros(len(table), np.int8)


def trimmed_ends(table: pa.Table) -> Mask:
    """Where cleaning took white space away, as [start or end, sides, rows]."""
    return (_bits(table) >> np.arange(4)[:, None] & 1).astype(bool).reshape(2, len(SIDES), -1)


def _are_identical(table: pa.Table) -> Mask:
    def field(messages: Messages, name: str) -> pl.Series:
        if name not in messages.flat.type.names:
            return pl.repeat("", len(messages.flat), eager=True)
        return strings(messages.flat.field(name)).fill_null("").str.strip_chars()

    identical: Mask = np.equal(*(Messages(table[side]).sizes for side in SIDES))
    identical &= np.equal(*word_counts(table))  # Which spares comparing most texts.
    alike = table.select(SIDES).take(np.flatnonzero(identical))
    chosen, rejected = (Messages(alike[side]) for side in SIDES)
    differs = np.zeros(len(chosen.flat), bool)
    for name in {"content", *chosen.optional_fields, *rejected.optional_fields}:
        differs |= mask_of(field(chosen, name) != field(rejected, name))
    identical[np.flatnonzero(identical)] = ~chosen.any_per_row(differs)
    return identical
