"""Each step of a pipeline, as a plain function from table to table.

They take and return tables in the layout of `Pairs.collect()`, and log what they drop.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from prefdata.errors import require
from prefdata.exports.frames import for_users, read_options_of
from prefdata.formats.packs import SIDES
from prefdata.reading.scores import with_score_leads
from prefdata.reasons import warn_of
from prefdata.steps.balance import balance_pairs, count_cells, share_cells
from prefdata.steps.clean import drop_unusable
from prefdata.steps.lift import add_lift_pairs
from prefdata.steps.limit import apply_limit
from prefdata.steps.poet import cut_to_shorter
from prefdata.steps.rcbt import add_rcbt_pairs
from prefdata.steps.settings import (
    BalanceSettings,
    CleanSettings,
    LiftSettings,
    LimitSettings,
    PoetSettings,
    RcbtSettings,
    SplitSettings,
    TokenizeInFullSettings,
)
from prefdata.steps.split import take_part
from prefdata.steps.tokenize import tokenize_pairs, tokenizer_for, tokenizing_context
from prefdata.steps.votes import drop_duplicates
from prefdata.support.arguments import checked, takes
from prefdata.support.settings import like, setting
from prefdata.support.tally import Tally
from prefdata.table.measures import with_word_counts
from prefdata.table.schema import (
    CONVERSATION_COLUMNS,
    ORDER,
    VERBATIM,
    Messages,
    with_column,
    with_identity,
)
from prefdata.tokens.encoder import FastokensDisagrees
from prefdata.tokens.tokenizer import ChatTokenizer

__all__ = ["balance", "clean", "dedup", "lift", "limit_length", "poet", "rcbt", "split", "tokenize"]

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class _Split(SplitSettings):
    eval: float = like(SplitSettings, "eval")
    part: Literal["train", "eval", "sft"] = setting("train", "the part to return")


@takes(CleanSettings)
def clean(table: pa.Table | pa.RecordBatch, settings: CleanSettings) -> pa.Table:
    """Trim replies. Drop pairs with an empty part, identical responses, or equal scores."""
    table, options = _ordinary_pairs("clean", table), read_options_of(table)
    table = with_column(table, VERBATIM, np.full(len(table), options.verbatim))
    return _run("clean", drop_unusable, with_score_leads(table, options), settings)


@checked
def dedup(table: pa.Table | pa.RecordBatch) -> pa.Table:
    """Keep each pair once, with the label that over half of its rows give it."""
    return _run("dedup", drop_duplicates, _ordinary_pairs("dedup", table))


@takes(_Split)
def split(table: pa.Table | pa.RecordBatch, settings: _Split) -> pa.Table:
    """Return one part of the pairs. No two parts share a first user turn."""
    return _run("split", take_part, _text_pairs(table), settings, part=settings.part, depth=0)


@takes(BalanceSettings)
def balance(table: pa.Table | pa.RecordBatch, settings: BalanceSettings) -> pa.Table:
    """Drop or weight pairs until the chosen side has more of each measure as often as less."""
    table = _ordinary_pairs("balance", table)
    (share,) = share_cells([count_cells(table, settings)], settings)
    return _run("balance", balance_pairs, table, settings, **share)


@takes(RcbtSettings)
def rcbt(table: pa.Table | pa.RecordBatch, settings: RcbtSettings) -> pa.Table:
    """Add Rc-BT's pairs to each pair."""
    return _run("rcbt", add_rcbt_pairs, _text_pairs(table), settings)


@takes(LiftSettings)
def lift(table: pa.Table | pa.RecordBatch, settings: LiftSettings) -> pa.Table:
    """Add LIFT's pairs, which have one length instruction on both sides."""
    return _run("lift", add_lift_pairs, _text_pairs(table), settings)


@takes(TokenizeInFullSettings)
def tokenize(table: pa.Table | pa.RecordBatch, settings: TokenizeInFullSettings) -> pa.Table:
    """Turn text pairs into token ids, at full length. `limit_length` comes after `poet`."""
    table, tokenizer = _text_pairs(table), tokenizer_for(settings)
    options = read_options_of(table)
    if any((Messages(table[side]).sizes > 1).any() for side in SIDES):
        options = replace(options, responses="trajectory")

    def run(tokenizer: ChatTokenizer) -> pa.Table:
        context = tokenizing_context(tokenizer, options)
        return _run("tokenize", tokenize_pairs, table, settings, **context)

    try:
        return run(tokenizer)
    except FastokensDisagrees:
        logger.warning("fastokens disagrees with `tokenizers` on this data, and is not used")
        return run(replace(tokenizer, use_fastokens=False))


@takes(PoetSettings)
def poet(table: pa.Table | pa.RecordBatch, settings: PoetSettings) -> pa.Table:
    """Score both sides of each ordinary pair on as many tokens as the shorter has."""
    return _run("poet", cut_to_shorter, _token_pairs("poet", table), settings)


@takes(LimitSettings)
def limit_length(table: pa.Table | pa.RecordBatch, settings: LimitSettings) -> pa.Table:
    """Drop pairs with a side that is too long, prompt included; or truncate their responses."""
    return _run("limit_length", apply_limit, _token_pairs("limit_length", table), settings)


def _run(
    name: str, step: Callable[..., pa.Table], table: pa.Table, *settings: Any, **context: Any
) -> pa.Table:
    tally = Tally(name)
    result = step(table, tally, *settings, **context)
    if tally.sections["dropped"]:
        logger.warning("%s dropped %s", name, dict(tally.sections["dropped"]))
    warn_of([{"in": len(table), **tally.sections}])
    return for_users(result)


def _text_pairs(table: pa.Table) -> pa.Table:
    """The table with the bookkeeping that `collect` took away."""
    is_pairs = all(
        name in table.column_names
        and (pa.types.is_list(kind := table[name].type) or pa.types.is_large_list(kind))
        for name in CONVERSATION_COLUMNS
    )
    require(
        is_pairs and all(Messages(table[side]).are_responses for side in SIDES),
        "This table is not in prefdata's layout. Pass it through prefdata.read(table).collect().",
    )
    table = table if "length_instruction" in table.column_names else with_identity(table)
    table = with_word_counts(table, read_options_of(table).word_counter)
    return with_column(table, ORDER, np.arange(len(table)))


def _ordinary_pairs(name: str, table: pa.Table) -> pa.Table:
    require("length_instruction" not in table.column_names, f"Call {name} before rcbt and lift.")
    return _text_pairs(table)


def _token_pairs(name: str, table: pa.Table) -> pa.Table:
    require("chosen_ending_length" in table.column_names, f"Call tokenize before {name}.")
    return table
