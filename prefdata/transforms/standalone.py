"""Let a step run on a user's own table, outside any pipeline."""

import dataclasses
import functools
import inspect
import logging
import os
from collections.abc import Callable
from typing import Concatenate, ParamSpec

import numpy as np
import pyarrow as pa

from prefdata.errors import require
from prefdata.schema import (
    CONVERSATION_COLUMNS,
    ORDER,
    TIED,
    Messages,
    with_column,
    with_identity,
    without_bookkeeping,
)
from prefdata.tally import Tally
from prefdata.tokens.encoder import FastokensDisagrees
from prefdata.tokens.resolve import TEMPLATE_DATE, load_tokenizer
from prefdata.transforms import tokenizing
from prefdata.transforms.instructions import with_side_prompts
from prefdata.words import with_word_counts

logger = logging.getLogger(__name__)
Options = ParamSpec("Options")

_TAKE_TOKENS = ("poet", "limit_length")
_TAKE_AUGMENTED = ("rcbt", "lift", "split", "tokenize")


def standalone(
    step: Callable[Concatenate[pa.Table, Tally, Options], pa.Table],
) -> Callable[Concatenate[pa.Table, Options], pa.Table]:
    name = step.__name__

    def run(table: pa.Table, /, *args: Options.args, **options: Options.kwargs) -> pa.Table:
        tally = Tally(name)
        if name in _TAKE_TOKENS:
            require("chosen_ending_length" in table.column_names, f"Call tokenize before {name}.")
        else:
            augmented = "length_instruction" in table.column_names
            require(name in _TAKE_AUGMENTED or not augmented, f"Call {name} before rcbt and lift.")
            table = _with_bookkeeping(table, augmented)
        result = step(table, tally, *args, **options)
        if tally.sections["dropped"]:
            logger.warning("%s dropped %s", name, dict(tally.sections["dropped"]))
        return for_users(result)

    signature = inspect.signature(step)
    parameters = [value for key, value in signature.parameters.items() if key != "tally"]
    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return functools.update_wrapper(run, step, ("__name__", "__doc__"), ())


def tokenize(
    table: pa.Table,
    tokenizer: str | os.PathLike[str],
    *,
    chat_template: str | os.PathLike[str] | None = None,
    template_date: str = TEMPLATE_DATE,
    allow_control_tokens: bool = False,
) -> pa.Table:
    """Turn text pairs into token ids, at full length. `limit_length` comes after `poet`."""
    run = functools.partial(
        standalone(tokenizing.tokenize), allow_control_tokens=allow_control_tokens
    )
    loaded = load_tokenizer(tokenizer, chat_template, template_date)
    try:
        return run(table, tokenizer=loaded)
    except FastokensDisagrees:
        logger.warning("fastokens disagrees with `tokenizers` on this data, and is not used")
        return run(table, tokenizer=dataclasses.replace(loaded, use_fastokens=False))


def for_users(table: pa.Table) -> pa.Table:
    """No bookkeeping, ordinary lists of ids, and each side's prompt where instructions differ."""
    return with_side_prompts(without_bookkeeping(tokenizing.with_plain_lists(table)))


def _with_bookkeeping(table: pa.Table, augmented: bool) -> pa.Table:
    is_pairs = all(
        name in table.column_names
        and (pa.types.is_list(kind := table[name].type) or pa.types.is_large_list(kind))
        for name in CONVERSATION_COLUMNS
    )
    require(
        is_pairs
        and all((Messages(table[side]).sizes == 1).all() for side in ("chosen", "rejected")),
        "This table is not in prefdata's layout. Pass it through prefdata.read(table).collect().",
    )
    table = with_word_counts(table if augmented else with_identity(table))
    table = with_column(table, TIED, np.zeros(len(table), bool))
    return with_column(table, ORDER, np.arange(len(table)))
