"""Length instructions: what Rc-BT and LIFT share."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from prefdata.errors import require
from prefdata.schema import (
    WORDS,
    Conversation,
    Messages,
    is_kind,
    mask_of,
    messages_column,
    strings,
    with_augmented_columns,
    with_column,
)
from prefdata.spans import Ints, Mask
from prefdata.tally import Tally
from prefdata.words import word_counts

WORDING = "Answer the following instruction using {N} words or {direction}."

_NUMBER = (
    r"[0-9]+|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|[a-z]+teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|single"
)
STATES_A_LENGTH = (
    rf"(?i-u:\b(?:{_NUMBER})\+?[ -]*(?:or (?:less|fewer|more) )?"
    r"(?:word|sentence|paragraph|character)s?\b|\bword (?:count|limit)\b)"
    r"|[0-9一二两三四五六七八九十百千][个個]?(?:字|文字|词|句)"
)


def instruction_text(wording: str, limit: int, direction: str) -> str:
    return wording.replace("{N}", str(limit)).replace("{direction}", direction)


def meets(words: Ints, at_most: Mask, limits: Ints) -> Mask:
    """Limits are inclusive."""
    return np.where(at_most, words <= limits, words >= limits)


def instructed_sides(table: pa.Table) -> dict[str, Mask]:
    """For each side, the rows whose prompt there carries the instruction."""
    return {
        "chosen": is_kind(table, "rc_rejected", "lift"),
        "rejected": is_kind(table, "rc_chosen", "lift"),
    }


def with_instruction(prompt: Conversation, instruction: str) -> Conversation:
    """Put the instruction and a blank line before the last user turn."""
    last = max(index for index, message in enumerate(prompt) if message.role == "user")
    turn = prompt[last]._replace(content=f"{instruction}\n\n{prompt[last].content}")
    return (*prompt[:last], turn, *prompt[last + 1 :])


def side_prompts(table: pa.Table) -> dict[str, list[Conversation]]:
    """The prompt that each side is scored under."""
    plain = Messages(table["prompt"]).to_python()
    prompts = {}
    for side, instructed in instructed_sides(table).items():
        prompts[side] = list(plain)
        if instructed.any():
            instructions = table["length_instruction"].to_pylist()
            for row in np.flatnonzero(instructed).tolist():
                prompts[side][row] = with_instruction(plain[row], instructions[row])
    return prompts


def with_side_prompts(table: pa.Table) -> pa.Table:
    """Add `chosen_prompt` and `rejected_prompt` to an augmented table."""
    if "length_instruction" in table.column_names:
        for side, prompts in side_prompts(table).items():
            column = messages_column(prompts).cast(table.schema.field("prompt").type)
            table = with_column(table, f"{side}_prompt", column)
    return table


def can_take_instruction(table: pa.Table, tally: Tally) -> Mask:
    """Mark the ordinary pairs for which a word limit has a clear meaning, and count the rest."""
    prompt = Messages(table["prompt"])
    states_length = mask_of(strings(prompt.contents).str.contains(STATES_A_LENGTH))
    chosen, rejected = Messages(table["chosen"]), Messages(table["rejected"])
    reasons = {
        "no_user_turn": ~prompt.any_per_row(prompt.has_role("user")),
        "prompt_states_a_length": prompt.any_per_row(states_length & ~prompt.has_role("assistant")),
        "tool_call": chosen.has_field("tool_calls") | rejected.has_field("tool_calls"),
        "no_words": np.minimum(*word_counts(table)) == 0,
    }
    return tally.skip(is_kind(table, "original"), reasons)


def instructed_pairs(
    sources: pa.Table,
    *,
    kind: str,
    responses: tuple[str, str],
    at_most: Mask,
    limits: Ints,
    wording: str,
    weight: float = 1.0,
) -> pa.Table:
    """New pairs whose chosen and rejected sides are the named `responses` of `sources`."""
    require(
        "{N}" in wording and "{direction}" in wording,
        f"The wording {wording!r} needs both {{N}} and {{direction}}, as in {WORDING!r}.",
    )
    directions = np.where(at_most, "less", "more").tolist()
    instructions = [
        instruction_text(wording, limit, direction)
        for limit, direction in zip(limits.tolist(), directions, strict=True)
    ]
    columns = {
        "kind": pa.repeat(kind, len(sources)),
        "weight": pa.repeat(float(weight), len(sources)),
        "direction": pa.array(directions, pa.string()),
        "word_limit": pa.array(limits, pa.int32()),
        "length_instruction": pa.array(instructions, pa.string()),
    }
    for side, source in zip(WORDS, responses, strict=True):
        columns |= {side: sources[source], WORDS[side]: sources[WORDS[source]]}
    pairs = with_augmented_columns(sources)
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
