"""Divide pairs by their first user turn, so that no prompt is on both sides of a split."""

import unicodedata
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from prefdata.schema import PROMPT_GROUP, Messages, strings
from prefdata.steps.settings import SplitSettings
from prefdata.support.draws import uniform
from prefdata.support.spans import Ints, Mask
from prefdata.support.tally import Tally

PARTS = ("train", "eval", "sft")


def prompt_keys(prompts: pa.Array | pa.ChunkedArray) -> list[str]:
    """Each first user turn, without regard to case, spacing or Unicode form."""
    turns = strings(Messages(prompts).user_turn(last=False)).fill_null("").to_list()
    return list(map(normalised, turns))


def normalised(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).casefold()
    # No white space but the space is printable, and most texts need no splitting.
    return text.strip() if text.isprintable() and "  " not in text else " ".join(text.split())


def prompt_hashes(prompts: pa.Array | pa.ChunkedArray) -> Ints:
    return hashes_of(prompt_keys(prompts))


def hashes_of(keys: Iterable[str]) -> Ints:
    return np.array([xxh3_64_intdigest(key.encode()) for key in keys], np.uint64)


def take_part(
    table: pa.Table, tally: Tally, settings: SplitSettings, *, part: str, depth: int
) -> pa.Table:
    """Return one part: "eval" has that share of the prompts, and "sft" that share of the rest.

    `depth` counts earlier splits of the same rows, which must not repeat their draws.
    """
    eval, sft, seed = settings.eval, settings.sft, settings.seed
    keys = prompt_keys(table["prompt"])
    if PROMPT_GROUP in table.column_names:
        groups = table[PROMPT_GROUP].to_pylist()
        keys = [group or key for group, key in zip(groups, keys, strict=True)]
    held_out = uniform(keys, seed, f"split/{depth}/eval") < eval
    for_sft = ~held_out & (uniform(keys, seed, f"split/{depth}/sft") < sft if sft else False)
    parts: dict[str, Mask] = {"train": ~held_out & ~for_sft, "eval": held_out, "sft": for_sft}
    for name in PARTS:
        if name != part:
            tally.set_aside(name, parts[name])
    return table.filter(parts[part])


def drop_prompts(table: pa.Table, tally: Tally, *, hashes: Ints) -> pa.Table:
    """Drop pairs whose prompt is among `hashes`, which `prompt_hashes` made of another set."""
    return tally.drop(
        table, {"prompt_in_eval_set": np.isin(prompt_hashes(table["prompt"]), hashes)}
    )
