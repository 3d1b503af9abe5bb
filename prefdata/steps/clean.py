"""Drop pairs that can teach nothing."""

import numpy as np
import polars as pl
import pyarrow as pa

from prefdata.formats.packs import SIDES
from prefdata.measures import Replies, word_counts
from prefdata.schema import ORDER, PAIR_KEY, TIED, Messages, mask_of, strings
from prefdata.steps.settings import CleanSettings
from prefdata.support.spans import Mask, numbers
from prefdata.support.tally import Tally


def drop_unusable(table: pa.Table, tally: Tally, settings: CleanSettings) -> pa.Table:
    """Drop pairs with an empty prompt or response, identical responses, or equal scores."""
    prompt = Messages(table["prompt"])
    says = mask_of(strings(prompt.contents).str.contains(r"\S")) | prompt.has_field("tool_calls")
    reasons = {
        "empty_prompt": ~prompt.any_per_row(prompt.has_role("user") & says),
        "empty_response": _has_a_blank_side(table),
        "identical_responses": _are_identical(table),
        "equal_scores": numbers(table[TIED]) & (not settings.keep_equal_scores),
    }
    return tally.drop(table, reasons)


def drop_duplicates(table: pa.Table, tally: Tally) -> pa.Table:
    """Keep the first of each set of equal pairs, and none of a pair labelled both ways."""
    place = pl.col(ORDER).rank("ordinal")  # The copies that `sample` makes share their order.
    flags = (
        pl.DataFrame(table.select(["id", PAIR_KEY, ORDER]))
        .with_columns(place)
        .select(
            contradictory_labels=pl.col("id").n_unique().over(PAIR_KEY) > 1,
            duplicate=pl.col(ORDER) != pl.col(ORDER).min().over("id"),
        )
    )
    return tally.drop(table, {flag.name: mask_of(flag) for flag in flags})


def _has_a_blank_side(table: pa.Table) -> Mask:
    blank = np.zeros(len(table), bool)
    for side, words in zip(SIDES, word_counts(table), strict=True):
        rows = np.flatnonzero(words == 0)  # Punctuation is no word to NLTK, and yet is a reply.
        column = table[side].take(rows)
        replies, messages = Replies(column), Messages(column)
        has_text = (strings(replies.reasoning) + strings(replies.answer)).str.contains(r"\S")
        blank[rows] |= ~mask_of(has_text) & ~messages.any_per_row(messages.has_field("tool_calls"))
    return blank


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
