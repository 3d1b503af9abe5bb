"""Prompts for a policy to answer: plain, or with the length of the shortest reference as limit."""

from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from prefdata.evalsets.rows import Options, by_source, instructed
from prefdata.evalsets.sources import Sources
from prefdata.formats.packs import SIDES
from prefdata.steps.instructions import STATES_A_LENGTH
from prefdata.steps.language import count_other_languages
from prefdata.support.spans import Ints, Mask
from prefdata.support.tally import Tally
from prefdata.table.measures import answer_words
from prefdata.table.schema import Messages, ids_of, mask_of, strings, with_column
from prefdata.tokens.columns import is_rendered


def prompts(part: pa.Table, options: Options, tally: Tally, *, kept: Mask) -> pa.Table:
    tally.count("skipped", "prompt_of_another_row", (~kept).sum())
    return part.filter(kept)


def instructions(part: pa.Table, options: Options, tally: Tally, *, kept: Mask) -> pa.Table:
    part = prompts(part, options, tally, kept=kept)
    has_answer = np.maximum(*answer_words(part)) > 0
    reasons = {
        "no_reference": ~has_answer,
        "prompt_is_rendered": is_rendered(Messages(part["prompt"])),
    }
    eligible = tally.skip(np.ones(len(part), bool), reasons)
    count_other_languages(part, eligible, options.wording, tally)
    part = part.filter(eligible)
    # These stay, unlike in other sets: the published benchmark has such prompts.
    asked = strings(Messages(part["prompt"]).user_turn(last=True))
    states_length = mask_of(asked.str.contains(STATES_A_LENGTH))
    tally.count("figures", "kept_though_prompt_states_a_length", states_length.sum())
    limits = _shortest(part)
    return by_source([instructed(part, less, limits, options.wording) for less in (True, False)])


def _shortest(part: pa.Table) -> Ints:
    """The words in each row's shorter response. An empty one is no reference."""
    words = np.stack(answer_words(part))
    shortest: Ints = np.where(words > 0, words, np.iinfo(np.int32).max).min(axis=0)
    return shortest


def one_row_a_prompt(sources: Sources, options: Options) -> list[dict[str, Any]]:
    """Of the rows with one prompt, in whichever part, keep the one with the shortest response."""
    parts = list(sources.map(_index))
    index = pl.DataFrame(pa.concat_tables(parts))
    kept = index.select(pl.col("words").rank("ordinal").over("prompt") == 1).to_series().to_numpy()
    return [
        {"kept": own} for own in np.split(kept, np.cumsum([len(p) for p in parts[:-1]], dtype=int))
    ]


def _index(part: pa.Table) -> pa.Table:
    words = _shortest(part)
    for side in SIDES:
        part = with_column(part, side, part["prompt"])
    return pa.table({"prompt": ids_of(part), "words": words})
