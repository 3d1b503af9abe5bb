"""Trim replies, and drop pairs that can teach nothing."""

import numpy as np
import polars as pl
import pyarrow as pa

from prefdata.formats.packs import SIDES
from prefdata.steps.settings import CleanSettings
from prefdata.support.spans import Mask, numbers, owners_of
from prefdata.support.tally import Tally
from prefdata.table.measures import are_blank, word_counts
from prefdata.table.schema import (
    SCORE_LEAD,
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
    is_changed, may_change = np.zeros(len(table), bool), ~flagged(table, VERBATIM)
    for side in SIDES:
        messages = Messages(table[side])
        owners, texts = owners_of(messages.sizes), strings(messages.contents)
        places = np.flatnonzero(messages.padded() & may_change[owners])
        if len(places):
            new = pl.Series(map(trimmed, texts.gather(places)))
            is_changed[owners[places[mask_of(new != texts.gather(places))]]] = True
            contents = texts.scatter(places, new).to_arrow()
            table = with_column(table, side, messages.with_contents(contents))
    tally.count("changed", "white_space_around_a_reply", is_changed.sum())
    return with_identity(table) if is_changed.any() else table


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
