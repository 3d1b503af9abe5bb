"""From text pairs to ids. A side's prompt and response ids join into the ids of its whole chat."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from prefdata.schema import (
    CONVERSATION_COLUMNS,
    FILE,
    LINE,
    ORDER,
    ROW,
    WORDS,
    Conversation,
    Message,
    Messages,
    group_numbers,
    mask_of,
    strings,
    tools_of,
    with_augmented_columns,
    with_column,
)
from prefdata.shards.format import SIDES, TOKEN_COLUMNS
from prefdata.spans import Ints, Mask, Spans, numbers
from prefdata.tally import Tally
from prefdata.tokens.chat import ChatTokenizer
from prefdata.tokens.encoder import Encoder, encoder_for
from prefdata.tokens.renderer import Frame, Renderer, TemplateRefusal, renderer_for
from prefdata.transforms.cutting import sides_are_equal, with_rc_partners
from prefdata.transforms.instructions import instructed_sides, meets, side_prompts
from prefdata.words import count_words

# A tokenizer may drop or compose these characters, and so change a count of words.
_MAY_NOT_SURVIVE = r"[\p{C}\p{M}--\s]"


@dataclass
class _Texts:
    """The distinct prompts and whole chats of a table, and which of them each side uses."""

    frames: list[Frame] = field(default_factory=list)
    frame_group: list[int] = field(default_factory=list)
    chats: list[str] = field(default_factory=list)
    chat_frame: list[int] = field(default_factory=list)
    altered: list[bool] = field(default_factory=list)  # The template changed the response's text.
    side_chats: list[tuple[int, int]] = field(default_factory=list)
    refusals: list[str | None] = field(default_factory=list)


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

    texts = _render(table, renderer, has_control, tally)
    prompts, responses, endings = _encode(texts, encoder, tally)
    side_chats = dict(zip(SIDES, np.array(texts.side_chats, int).reshape(-1, 2).T, strict=True))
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

    altered = np.array(texts.altered, bool)
    reasons = {
        "template_refused": np.array([refusal is not None for refusal in texts.refusals], bool),
        "empty_prompt": empty_prompt,
        "empty_response": empty_response,
        "identical_tokens": sides_are_equal(result, np.ones(len(result), bool)),
        "word_count_changed": _label_is_lost(
            table,
            altered[side_chats["chosen"]] | altered[side_chats["rejected"]],
            encoder,
            word_counter,
        ),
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


def _render(table: pa.Table, renderer: Renderer, has_control: Mask, tally: Tally) -> _Texts:
    texts, prompts = _Texts(), side_prompts(table)
    replies = {side: Messages(table[side]).to_python() for side in SIDES}
    # Within a group, each distinct prompt has a frame and the replies already rendered in it.
    seen: dict[Conversation, tuple[int, list[Message], list[int]]] = {}

    def chat_of(prompt: Conversation, reply: Message, tools: str | None, group: int) -> int:
        if (entry := seen.get(prompt)) is None:
            frame = renderer.frame(prompt, tools)
            entry = seen[prompt] = (len(texts.frames), [], [])
            texts.frames.append(frame)
            texts.frame_group.append(group)
        frame_index, known_replies, known_chats = entry
        if reply in known_replies:
            return known_chats[known_replies.index(reply)]
        chat, altered = renderer.chat(texts.frames[frame_index], reply)
        known_replies.append(reply)
        known_chats.append(len(texts.chats))
        texts.chats.append(chat)
        texts.chat_frame.append(frame_index)
        texts.altered.append(altered)
        return known_chats[-1]

    last_group = -1
    rows = zip(group_numbers(table).tolist(), tools_of(table), has_control.tolist(), strict=True)
    for row, (group, tools, prerendered) in enumerate(rows):
        if group != last_group:
            seen, last_group = {}, group
        chosen = prompts["chosen"][row], replies["chosen"][row][0]
        rejected = prompts["rejected"][row], replies["rejected"][row][0]
        try:
            if prerendered:
                given = chosen, rejected
                chosen, rejected = (renderer.without_repeated_marks(*side, tools) for side in given)
                tally.count("changed", "repeated_bos_or_eos_removed", (chosen, rejected) != given)
            texts.side_chats.append(
                (chat_of(*chosen, tools, group), chat_of(*rejected, tools, group))
            )
            texts.refusals.append(None)
        except TemplateRefusal as refusal:
            texts.side_chats.append((-1, -1))
            texts.refusals.append(str(refusal))

    # The empty chat that refused rows point to, in a group of its own.
    texts.chat_frame.append(len(texts.frames))
    texts.frames.append(Frame((), None, "", ""))
    texts.frame_group.append(last_group + 1)
    texts.chats.append("")
    texts.altered.append(False)
    return texts


def _encode(texts: _Texts, encoder: Encoder, tally: Tally) -> tuple[Spans, Spans, Ints]:
    """Each chat's prompt ids, its response ids, and how many of those are the template's ending."""
    encoded = encoder.encode([frame.text for frame in texts.frames] + texts.chats, tally)
    prompts, chats = encoded[np.array(texts.chat_frame)], encoded[len(texts.frames) :]

    # A prompt's last characters can merge into a response's first token. The boundary then moves
    # back for the whole group, so that its sides still share one prompt.
    groups = np.array(texts.frame_group)[texts.chat_frame]
    step_back = np.zeros(groups.max() + 1, np.int64)
    np.maximum.at(step_back, groups, prompts.sizes - prompts.common_prefix(chats))
    boundaries = np.maximum(0, prompts.sizes - step_back[groups])
    responses = chats.skip(boundaries)

    ending_lengths = np.zeros(len(chats), np.int64)
    endings = strings(pa.array([frame.ending for frame in texts.frames])).gather(texts.chat_frame)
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
