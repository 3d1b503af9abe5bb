"""From text pairs to ids. A side's prompt and response ids join into the ids of its whole chat."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from prefdata.formats.manifest import ENDING
from prefdata.formats.packs import CONTEXT_COLUMNS, SIDES, meets
from prefdata.layouts.options import ReadOptions
from prefdata.steps.limit import sides_are_equal
from prefdata.steps.settings import TokenizerSettings, TokenizeSettings
from prefdata.support.spans import Ints, Mask, numbers
from prefdata.support.tally import FILE, LINE, ROW, Tally
from prefdata.table.measures import Replies, answer_words, word_counts
from prefdata.table.other_columns import as_text, free_name
from prefdata.table.questions import question_hashes
from prefdata.table.schema import (
    LEANS,
    ORDER,
    QUESTION,
    RESERVED,
    Messages,
    group_numbers,
    instructed_sides,
    is_kind,
    mask_of,
    strings,
    weights_of,
    with_augmented_columns,
    with_column,
    with_rc_partners,
    with_response,
)
from prefdata.table.words import count_words
from prefdata.tokens.chats import Chats, Encoded
from prefdata.tokens.columns import extras_in, holds_control_token, is_rendered, render_table
from prefdata.tokens.encoder import Encoder, encoder_for
from prefdata.tokens.renderer import Renderer, renderer_for
from prefdata.tokens.template import ARGUMENTS, arguments_in
from prefdata.tokens.tokenizer import ChatTokenizer, load_tokenizer

# A tokenizer may drop or compose these characters, and so change a count of words.
_MAY_NOT_SURVIVE = r"[\p{C}\p{M}--\s]"
_OUR_COLUMNS = {*RESERVED, "chosen_prompt", "rejected_prompt"}


def tokenizer_for(settings: TokenizerSettings) -> ChatTokenizer:
    terms = {ARGUMENTS: settings.chat_template_kwargs, "reasoning": settings.reasoning}
    loaded = load_tokenizer(
        settings.tokenizer, settings.chat_template, settings.template_date, **terms
    )
    return replace(loaded, use_fastokens=settings.fastokens)


def tokenizing_context(tokenizer: ChatTokenizer, options: ReadOptions) -> dict[str, Any]:
    """The keywords of `tokenize_pairs`, for pairs that were read with these options."""
    context = {"tokenizer": tokenizer, "word_counter": options.word_counter}
    return context | ({"trajectories": True} if options.responses == "trajectory" else {})


def tokenize_pairs(
    table: pa.Table,
    tally: Tally,
    settings: TokenizeSettings,
    *,
    tokenizer: ChatTokenizer,
    word_counter: str,
    trajectories: bool = False,
    chosen_only: bool = False,
) -> pa.Table:
    """`chosen_only` makes SFT examples: pairs whose rejected side has no tokens."""
    renderer, encoder = renderer_for(tokenizer.template), encoder_for(tokenizer)
    table = with_augmented_columns(table)
    if chosen_only:
        table = with_response(table, "rejected", table, "chosen")
        table = with_column(table, "kind", pa.repeat("sft", len(table)))
    table, has_control = _screened(table, tally, renderer, settings)

    texts = render_table(table, renderer, has_control, tally)
    encoded = texts.encode(encoder, tally, for_sft=chosen_only)
    words = _words(table, texts, word_counter)
    kept = ("id", "kind", "weight", "direction", "word_limit", FILE, LINE, ROW, ORDER, LEANS)
    result = table.select([name for name in kept if name in table.column_names])
    result = with_column(result, QUESTION, question_hashes(table))
    empty_prompt, empty_response = np.zeros((2, len(table)), bool)
    for side, chats, own_words in zip(SIDES, texts.side_chats.T, words, strict=True):
        prompt, response = encoded.prompts[chats], encoded.responses[chats]
        empty_prompt |= prompt.sizes == 0
        empty_response |= ~encoded.context[chats].is_in_order(response.sizes) | (
            response.sizes == 0
        )
        used = not (chosen_only and side == "rejected")
        counts = {
            "words": own_words,
            "uncut_length": response.sizes,
            "ending_length": encoded.ending_lengths[chats],
            "answer_start": encoded.answer_starts[chats],
        }
        for name, values in {
            "prompt_ids": prompt.to_views(),
            "ids": response.head(response.sizes * used).to_views(),
            **{name: pa.array(values * used, pa.int32()) for name, values in counts.items()},
            **({"context": encoded.context[chats * used].to_arrow()} if trajectories else {}),
        }.items():
            result = result.append_column(f"{side}_{name}", values)

    result = _with_other_columns(result, table)

    altered = [chat for chat, outline in texts.outlines.items() if outline.is_altered]
    is_altered = np.isin(texts.side_chats, altered).sum(axis=1) > 0
    reasons = {
        "template_refused": np.array([refusal is not None for refusal in texts.refusals], bool),
        "empty_prompt": empty_prompt,
        "empty_response": empty_response,
        "identical_tokens": sides_are_equal(result, np.ones(len(result), bool)),
        "word_count_changed": _label_is_lost(table, is_altered, encoder, word_counter),
    }
    _count_doubts(table, texts, encoded, tally)
    return tally.drop(result, with_rc_partners(result, reasons), texts.refusals)


def _with_other_columns(tokens: pa.Table, pairs: pa.Table) -> pa.Table:
    """Add the user's own columns. One with the name of a column of ids gets `source_` before it."""
    ours = {*tokens.column_names, *CONTEXT_COLUMNS}
    for name in pairs.column_names:
        if name not in _OUR_COLUMNS:
            tokens = tokens.append_column(free_name(name, pairs.column_names, ours), pairs[name])
    return tokens


def _screened(
    table: pa.Table, tally: Tally, renderer: Renderer, settings: TokenizeSettings
) -> tuple[pa.Table, Mask]:
    """The rows that a template may be applied to, and those of them that hold control tokens."""
    if not renderer.template.is_verbatim:
        reasons = {
            "rendered_already": is_rendered(Messages(table["prompt"])) & renderer.marks_turns,
            "control_token_in_text": holds_control_token(table, renderer.control_tokens),
        }
        if settings.allow_control_tokens:
            tally.count("figures", "rendered_already", reasons["rendered_already"].sum())
            return table, reasons["control_token_in_text"]
        table = tally.drop(table, with_rc_partners(table, reasons))
    return table, np.zeros(len(table), bool)


def _words(table: pa.Table, texts: Chats, word_counter: str) -> Ints:
    """[sides, rows]: the words that the tokens hold, or beside a limit those that it counts."""
    lost = np.zeros(len(texts.texts), np.int64)
    losses = {chat: each.lost for chat, each in texts.outlines.items() if each.lost}
    lost[list(losses)] = count_words(
        pa.array(map(" ".join, losses.values()), pa.string()), word_counter
    )
    held = np.array(word_counts(table)) - lost[texts.side_chats.T]
    return np.where(is_kind(table, "original", "sft"), held, answer_words(table))


def _count_doubts(table: pa.Table, texts: Chats, encoded: Encoded, tally: Tally) -> None:
    """For `reasons.py`. A reply counts once, however many pairs were made from it."""
    renderer, is_first = texts.renderer, np.diff(group_numbers(table), prepend=-1) > 0
    counted = is_first & (texts.side_chats[:, 0] > 0)
    sides = texts.side_chats[counted]
    outlined = texts.outlines.keys() & sides.ravel().tolist() if texts.outlines else ()
    figures = Counter(doubt for chat in outlined for doubt in texts.outlines[chat].doubts)
    if {"key", "set", "prompt_id", "word_counter"} <= set(table.column_names):
        figures["of_an_evaluation_set"] = (counted & numbers(table["prompt_id"].is_valid())).sum()
    figures["weights_unused"] = unused_weights(table, counted)
    if ARGUMENTS in table.column_names:
        for extras, count in Counter(extras_in(table.filter(counted))).items():
            figures["argument_not_read"] += count * bool(
                arguments_in(extras.arguments).keys() - renderer.variables
            )
    if renderer.template.is_verbatim:
        figures.update(ENDING + texts.endings[chat] for chat in np.unique(sides).tolist())
        figures["no_ending"] = (encoded.ending_lengths[sides] == 0).all(axis=1).sum()
        figures["prompt_merges_with_reply"] = encoded.stepped_back[sides[:, 0]].sum()
    else:
        is_open = np.array([not ending.strip() for ending in texts.endings])
        figures["template_writes_no_ending"] = is_open[sides].all(axis=1).sum()
    for name, count in figures.items():
        tally.count("figures", name, count)


def _label_is_lost(table: pa.Table, altered: Mask, encoder: Encoder, word_counter: str) -> Mask:
    """Mark instructed pairs whose tokens no longer say what the words were counted on."""
    lost = np.zeros(len(table), bool)
    for (side, instructed), words in zip(
        instructed_sides(table).items(), answer_words(table), strict=True
    ):
        rows = np.flatnonzero(instructed)
        lost[rows] |= altered[rows]
        answers = strings(Replies(table[side].take(rows)).answer)
        at_risk = mask_of(answers.str.contains(_MAY_NOT_SURVIVE))
        rows = rows[at_risk]
        decoded = pa.array(
            [encoder.round_trip(text) for text in answers.filter(at_risk)], pa.string()
        )
        at_most = numbers(table["direction"].take(rows)) == "less"
        limits = numbers(table["word_limit"].take(rows))
        before = meets(words[rows], at_most, limits)
        lost[rows] |= before != meets(count_words(decoded, word_counter), at_most, limits)
    return lost


def unused_weights(table: pa.Table, counted: Mask) -> int:
    """How many of these pairs have a column `weight` of the user's that nothing has asked for."""
    if "source_weight" not in table.column_names or (weights_of(table)[counted] != 1).any():
        return 0
    own = as_text(table["source_weight"].filter(counted).to_pylist())
    return int(strings(own).cast(pl.Float64, strict=False).ne(1).sum())
