"""Render each distinct prompt and chat of a table once."""

from dataclasses import dataclass, field
from itertools import repeat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prefdata.schema import (
    CONVERSATION_COLUMNS,
    Conversation,
    Message,
    Messages,
    group_numbers,
    is_kind,
    strings,
    tools_of,
)
from prefdata.shards.format import SIDES
from prefdata.spans import Ints, Mask, nest, numbers
from prefdata.tally import Tally
from prefdata.tokens.renderer import Frame, Renderer, TemplateRefusal
from prefdata.transforms.instructions import side_prompts


@dataclass
class Texts:
    """Prompt 0 and chat 0 are empty, in a group of their own, and stand for what was refused."""

    side_chats: Ints  # [row, side]
    refusals: list[str | None]
    prompts: list[str] = field(default_factory=lambda: [""])
    endings: list[str] = field(default_factory=lambda: [""])
    prompt_group: list[int] = field(default_factory=lambda: [-1])
    chats: list[str] = field(default_factory=lambda: [""])
    chat_prompt: list[int] = field(default_factory=lambda: [0])
    altered: list[int] = field(default_factory=list)  # Chats whose reply the template changed.


def render(table: pa.Table, renderer: Renderer, prerendered: Mask, tally: Tally) -> Texts:
    texts = Texts(np.zeros((len(table), 2), np.int64), [None] * len(table))
    groups = group_numbers(table)
    is_plain = is_kind(table, "original") & (np.bincount(groups)[groups] == 1) & ~prerendered
    _splice_columns(table, is_plain, groups, renderer, texts)
    rows = np.flatnonzero(texts.side_chats[:, 0] == 0)
    rest = table if len(rows) == len(table) else table.take(rows)
    _render_rows(rest, rows, groups[rows], prerendered[rows], renderer, texts, tally)
    return texts


def _splice_columns(
    table: pa.Table, candidates: Mask, groups: Ints, renderer: Renderer, texts: Texts
) -> None:
    """What `_render_rows` would do for pairs that stand alone, with no Python call for each."""
    prompts, *replies = (Messages(table[name]) for name in CONVERSATION_COLUMNS)
    if "tools" in table.column_names:
        candidates = candidates & numbers(table["tools"].is_null())
    for messages in (prompts, *replies):
        for name in messages.optional_fields:
            candidates = candidates & ~messages.any_per_row(messages.has_field(name))
    roles = nest(prompts.flat.field("role").cast(pa.string()), prompts.sizes)
    shapes = numbers(pc.binary_join(roles, " ").dictionary_encode().indices)

    for shape in np.unique(shapes[candidates]):
        rows = np.flatnonzero(candidates & (shapes == shape))
        if not (
            prompts.sizes[rows[0]] and (splice := renderer.splice(tuple(roles[rows[0]].as_py())))
        ):
            continue
        turns = (prompts.offsets[rows] + turn for turn in range(prompts.sizes[rows[0]]))
        series = [strings(prompts.contents).gather(turn) for turn in turns]
        series += [strings(side.contents).gather(rows) for side in replies]
        columns = [column.to_list() for column in series]
        allowed = np.all([splice.conditions.allow_each(column) for column in columns], axis=0)
        if not allowed.all():
            kept, rows = np.flatnonzero(allowed).tolist(), rows[allowed]
            columns = [[column[index] for index in kept] for column in columns]

        asked = list(map(splice.prompt.format, *columns[:-2]))
        numbered = range(len(texts.prompts), len(texts.prompts) + len(rows))
        texts.prompts += asked
        texts.endings += [splice.ending] * len(rows)
        texts.prompt_group += groups[rows].tolist()
        for side, column in enumerate(columns[-2:]):
            texts.side_chats[rows, side] = len(texts.chats) + np.arange(len(rows))
            parts = zip(asked, repeat(splice.lead), column, repeat(splice.ending))
            texts.chats += map("".join, parts)
            texts.chat_prompt += numbered


def _render_rows(
    table: pa.Table,
    rows: Ints,
    groups: Ints,
    prerendered: Mask,
    renderer: Renderer,
    texts: Texts,
    tally: Tally,
) -> None:
    prompts = side_prompts(table)
    replies = {side: Messages(table[side]).to_python() for side in SIDES}
    # Within a group, each distinct prompt has a number, a frame, and the replies rendered in it.
    seen: dict[Conversation, tuple[int, Frame, list[Message], list[int]]] = {}

    def chat_of(prompt: Conversation, reply: Message, tools: str | None, group: int) -> int:
        if (entry := seen.get(prompt)) is None:
            frame = renderer.frame(prompt, tools)
            entry = seen[prompt] = (len(texts.prompts), frame, [], [])
            texts.prompts.append(frame.text)
            texts.endings.append(frame.ending)
            texts.prompt_group.append(group)
        number, frame, known_replies, known_chats = entry
        if reply in known_replies:
            return known_chats[known_replies.index(reply)]
        chat, altered = renderer.chat(frame, reply)
        if altered:
            texts.altered.append(len(texts.chats))
        known_replies.append(reply)
        known_chats.append(len(texts.chats))
        texts.chats.append(chat)
        texts.chat_prompt.append(number)
        return known_chats[-1]

    last_group = -1
    facts = zip(rows.tolist(), groups.tolist(), tools_of(table), prerendered.tolist(), strict=True)
    for index, (row, group, tools, has_marks) in enumerate(facts):
        if group != last_group:
            seen, last_group = {}, group
        sides = [(prompts[side][index], replies[side][index][0]) for side in SIDES]
        try:
            if has_marks:
                given, sides = sides, [renderer.without_repeated_marks(*s, tools) for s in sides]
                tally.count("changed", "repeated_bos_or_eos_removed", sides != given)
            texts.side_chats[row] = [chat_of(*side, tools, group) for side in sides]
        except TemplateRefusal as refusal:
            texts.refusals[row] = str(refusal)
