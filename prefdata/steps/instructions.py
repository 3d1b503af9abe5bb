"""Length instructions: what Rc-BT and LIFT share."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from prefdata.formats.packs import SIDES
from prefdata.steps.language import count_other_languages
from prefdata.support.spans import Ints, Mask
from prefdata.support.tally import Tally
from prefdata.table.conversation import Wording, instruction_text
from prefdata.table.measures import answer_words
from prefdata.table.schema import (
    Messages,
    is_kind,
    mask_of,
    strings,
    weights_of,
    with_augmented_columns,
    with_column,
    with_response,
)
from prefdata.tokens.columns import is_rendered

_NUMBER = (
    r"[0-9]+|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|[a-z]+teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|single"
)
STATES_A_LENGTH = (
    rf"(?i-u:\b(?:{_NUMBER})\+?[ -]*(?:or (?:less|fewer|more) )?"
    r"(?:word|sentence|paragraph|character)s?\b|\bword (?:count|limit)\b)"
    r"|[0-9一二两三四五六七八九十百千][个個]?(?:字|文字|词|句)"
)


def can_take_instruction(table: pa.Table, tally: Tally, wording: Wording) -> Mask:
    """Mark the ordinary pairs for which a word limit has a clear meaning, and count the rest."""
    prompt = Messages(table["prompt"])
    states_length = mask_of(strings(prompt.contents).str.contains(STATES_A_LENGTH))
    sides = [Messages(table[side]) for side in SIDES]
    reasons = {
        "no_user_turn": ~prompt.any_per_row(prompt.has_role("user")),
        "prompt_states_a_length": prompt.any_per_row(states_length & ~prompt.has_role("assistant")),
        "prompt_is_rendered": is_rendered(prompt),
        "several_turns": np.any([side.sizes > 1 for side in sides], axis=0),
        "tool_call": np.any([s.any_per_row(s.has_field("tool_calls")) for s in sides], axis=0),
        "no_words": np.minimum(*answer_words(table)) == 0,
    }
    eligible = tally.skip(is_kind(table, "original"), reasons)
    count_other_languages(table, eligible, wording, tally)
    return eligible


def instructed_pairs(
    sources: pa.Table,
    *,
    kind: str,
    responses: tuple[str, str],
    at_most: Mask,
    limits: Ints,
    wording: Wording,
    weight: float = 1.0,
) -> pa.Table:
    """New pairs whose chosen and rejected sides are the named `responses` of `sources`."""
    directions = np.where(at_most, "less", "more").tolist()
    instructions = [
        instruction_text(wording, limit, direction)
        for limit, direction in zip(limits.tolist(), directions, strict=True)
    ]
    columns = {
        "kind": pa.repeat(kind, len(sources)),
        "weight": pa.array(weight * weights_of(sources)),
        "direction": pa.array(directions, pa.string()),
        "word_limit": pa.array(limits, pa.int32()),
        "length_instruction": pa.array(instructions, pa.string()),
    }
    pairs = with_augmented_columns(sources)
    for side, source in zip(SIDES, responses, strict=True):
        pairs = with_response(pairs, side, sources, source)
    for name, values in columns.items():
        pairs = with_column(pairs, name, values)
    return pairs


def interleave(table: pa.Table, added: Sequence[tuple[Ints, pa.Table]], tally: Tally) -> pa.Table:
    """Put each added pair, given with its source's row number, after that source."""
    for _, pairs in added:
        for entry in pairs["kind"].value_counts().to_pylist():
            tally.count("added", entry["values"], entry["counts"])
    sources = np.concatenate([np.arange(len(table)), *(rows for rows, _ in added)])
    tables = [with_augmented_columns(table), *(pairs for _, pairs in added)]
    together = pa.concat_tables(tables, promote_options="permissive")
    return together.take(np.argsort(sources, kind="stable"))
