"""From text pairs to ids. A side's prompt and response ids join into the ids of its whole chat."""

import numpy as np
import pyarrow as pa

from prefdata.schema import (
    CONVERSATION_COLUMNS,
    FILE,
    LINE,
    ORDER,
    ROW,
    WORDS,
    Messages,
    mask_of,
    strings,
    with_augmented_columns,
    with_column,
)
from prefdata.shards.format import SIDES, TOKEN_COLUMNS
from prefdata.spans import Ints, Mask, Spans, numbers
from prefdata.tally import Tally
from prefdata.tokens.chat import ChatTokenizer
from prefdata.tokens.encoder import Encoder, encoder_for
from prefdata.tokens.renderer import renderer_for
from prefdata.transforms.cutting import sides_are_equal, with_rc_partners
from prefdata.transforms.instructions import instructed_sides, meets
from prefdata.transforms.rendering import Texts, render
from prefdata.words import count_words

# A tokenizer may drop or compose these characters, and so change a count of words.
_MAY_NOT_SURVIVE = r"[\p{C}\p{M}--\s]"


def tokenize(
    table: pa.Table,
    tally: Tally,
    *,
    tokenizer: ChatTokenizer,
    allow_control_tokens: bool = False,
    chosen_only: bool = False,
    word_counter: str = "whitespace",
) -> pa.Table:
    """`chosen_only` makes SFT examples: pairs whose rejected side has no tokens."""
    renderer, encoder = renderer_for(tokenizer), encoder_for(tokenizer)
    table = with_augmented_columns(table)
    if chosen_only:
        table = with_column(table, "rejected", table["chosen"])
        table = with_column(table, "kind", pa.repeat("sft", len(table)))
    has_control = _has_control_token(table, renderer.control_tokens)
    if not allow_control_tokens:
        table = tally.drop(table, with_rc_partners(table, {"control_token_in_text": has_control}))
        has_control = np.zeros(len(table), bool)

    texts = render(table, renderer, has_control, tally)
    prompts, responses, endings = _encode(texts, encoder, tally)
    side_chats = dict(zip(SIDES, texts.side_chats.T, strict=True))
    kept = ("id", "kind", "weight", "direction", "word_limit", FILE, LINE, ROW, ORDER)
    result = table.select([name for name in kept if name in table.column_names])
    empty_prompt, empty_response = np.zeros((2, len(table)), bool)
    for side, chats in side_chats.items():
        prompt, response = prompts[chats], responses[chats]
        empty_prompt |= prompt.sizes == 0
        empty_response |= response.sizes == 0
        used = not (chosen_only and side == "rejected")
        for name, values in {
            "prompt_ids": prompt.to_views(),
            "ids": response.head(response.sizes * used).to_views(),
            "words": pa.array(numbers(table[WORDS[side]]) * used, pa.int32()),
            "uncut_length": pa.array(response.sizes * used, pa.int32()),
            "ending_length": pa.array(endings[chats] * used, pa.int32()),
        }.items():
            result = result.append_column(f"{side}_{name}", values)

    altered = np.isin(texts.side_chats, texts.altered).sum(axis=1) > 0
    reasons = {
        "template_refused": np.array([refusal is not None for refusal in texts.refusals], bool),
        "empty_prompt": empty_prompt,
        "empty_response": empty_response,
        "identical_tokens": sides_are_equal(result, np.ones(len(result), bool)),
        "word_count_changed": _label_is_lost(table, altered, encoder, word_counter),
    }
    return tally.drop(result, with_rc_partners(result, reasons), texts.refusals)


def with_plain_lists(table: pa.Table) -> pa.Table:
    for name in TOKEN_COLUMNS:
        if name in table.column_names:
            table = with_column(table, name, Spans.of(table[name]).to_lists())
    return table


def _has_control_token(table: pa.Table, tokens: list[str]) -> Mask:
    def found_in(column: pa.Array) -> Mask:
        return mask_of(strings(column).cast(str).str.contains_any(tokens))

    found = np.zeros(len(table), bool)
    if not tokens:
        return found
    if "tools" in table.column_names:
        found |= found_in(table["tools"])
    for name in CONVERSATION_COLUMNS:
        messages = Messages(table[name])
        for part in ("content", *messages.optional_fields):
            found |= messages.any_per_row(found_in(messages.flat.field(part)))
    return found


def _encode(texts: Texts, encoder: Encoder, tally: Tally) -> tuple[Spans, Spans, Ints]:
    """Each chat's prompt ids, its response ids, and how many of those are the template's ending."""
    chat_prompt = np.array(texts.chat_prompt)
    encoded = encoder.encode(texts.prompts + texts.chats, tally)
    prompts, chats = encoded[chat_prompt], encoded[len(texts.prompts) :]

    # A prompt's last characters can merge into a response's first token. The boundary then moves
    # back for the whole group, so that its sides still share one prompt.
    groups = np.array(texts.prompt_group)[chat_prompt] + 1
    step_back = np.zeros(groups.max() + 1, np.int64)
    np.maximum.at(step_back, groups, prompts.sizes - prompts.common_prefix(chats))
    boundaries = np.maximum(0, prompts.sizes - step_back[groups])
    responses = chats.skip(boundaries)

    ending_lengths = np.zeros(len(chats), np.int64)
    endings = strings(pa.array(texts.endings)).gather(chat_prompt)
    for ending in endings.unique():
        rows = np.flatnonzero(mask_of(endings == ending))
        for distance, token in enumerate(encoder.reference_ids(ending)[::-1], 1):
            rows = rows[responses.sizes[rows] >= distance]
            ends = responses.starts[rows] + responses.sizes[rows]
            rows = rows[responses.tokens[ends - distance] == token]
            ending_lengths[rows] = distance
    return prompts.head(boundaries), responses, ending_lengths


def _label_is_lost(table: pa.Table, altered: Mask, encoder: Encoder, word_counter: str) -> Mask:
    """Mark instructed pairs whose tokens no longer say what the words were counted on."""
    lost = np.zeros(len(table), bool)
    for side, instructed in instructed_sides(table).items():
        rows = np.flatnonzero(instructed)
        lost[rows] |= altered[rows]
        contents = strings(Messages(table[side]).contents.take(rows))
        at_risk = mask_of(contents.str.contains(_MAY_NOT_SURVIVE))
        rows = rows[at_risk]
        decoded = pa.array(
            [encoder.round_trip(text) for text in contents.filter(at_risk)], pa.string()
        )
        at_most = numbers(table["direction"].take(rows)) == "less"
        limits = numbers(table["word_limit"].take(rows))
        before = meets(numbers(table[WORDS[side]])[rows], at_most, limits)
        lost[rows] |= before != meets(count_words(decoded, word_counter), at_most, limits)
    return lost
