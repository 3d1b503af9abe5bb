"""Fill `Chats` from a table of pairs, as whole columns where the template allows."""

from collections.abc import Iterable
from itertools import chain, compress, repeat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prefdata.support.spans import Ints, Mask, nest, numbers
from prefdata.support.tally import Tally
from prefdata.table.measures import word_counts
from prefdata.table.schema import (
    CONVERSATION_COLUMNS,
    Messages,
    group_numbers,
    instructed_sides,
    mask_of,
    side_prompts,
    strings,
)
from prefdata.tokens.chats import Chats, outline_of_splice
from prefdata.tokens.outline import PLAIN
from prefdata.tokens.rendered import RENDERED
from prefdata.tokens.renderer import NO_EXTRAS, Extras, Renderer, Splice
from prefdata.tokens.rows import extras_of
from prefdata.tokens.template import ARGUMENTS

Texts = list[str]
_FEW_RUNS = 1000  # Of a template: less than a second.


def holds_control_token(table: pa.Table, tokens: list[str]) -> Mask:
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


def is_rendered(prompts: Messages) -> Mask:
    """Whether each prompt has been through a chat template."""
    return mask_of(strings(prompts.user_turn(last=False)).str.contains(RENDERED))


def extras_in(table: pa.Table) -> list[Extras]:
    names = [name for name in ("tools", ARGUMENTS) if name in table.column_names]
    return (
        list(map(extras_of, table.select(names).to_pylist())) if names else [NO_EXTRAS] * len(table)
    )


def render_table(table: pa.Table, renderer: Renderer, prerendered: Mask, tally: Tally) -> Chats:
    chats, groups = Chats(renderer, len(table), to_train_on=True), group_numbers(table)
    is_plain = ~prerendered & (np.add(*word_counts(table, "reasoning_words")) == 0)
    if not renderer.template.moves_reasoning:
        _splice_columns(table, is_plain, groups, chats)

    rows = np.flatnonzero(chats.side_chats[:, 0] == 0)
    rest = table if len(rows) == len(table) else table.take(rows)
    chosen, rejected = (
        zip(Messages(prompts).to_python(), Messages(rest[side]).to_python(), strict=True)
        for side, prompts in side_prompts(rest).items()
    )
    sides = zip(chosen, rejected, strict=True)
    facts = (
        rows.tolist(),
        groups[rows].tolist(),
        sides,
        extras_in(rest),
        prerendered[rows].tolist(),
    )
    runs = renderer.runs
    chats.add(zip(*facts, strict=True), tally)
    if (excess := renderer.runs - runs - len(table)) > 0:
        reason = (
            "the chat template is run for each chat, which is several times slower than filling "
            f"it in: {renderer.why_it_runs()}. The ids are the same"
        )
        tally.slow[reason] = excess / _FEW_RUNS
    return chats


def _splice_columns(table: pa.Table, candidates: Mask, groups: Ints, chats: Chats) -> None:
    """What `Chats.add` would do for groups of plain pairs, with no Python call for each."""
    prompts, *replies = (Messages(table[name]) for name in CONVERSATION_COLUMNS)
    for name in {"tools", ARGUMENTS} & set(table.column_names):
        candidates = candidates & numbers(table[name].is_null())
    candidates = candidates & (replies[0].sizes == 1) & (replies[1].sizes == 1)
    for messages in (prompts, *replies):
        for name in messages.optional_fields:
            candidates = candidates & ~messages.any_per_row(messages.has_field(name))
    roles = nest(prompts.flat.field("role").cast(pa.string()), prompts.sizes)
    shapes = numbers(pc.binary_join(roles, " ").dictionary_encode().indices)

    candidates = candidates & ~np.isin(groups, groups[~candidates])
    is_instructed = np.any(list(instructed_sides(table).values()))
    sides = list(map(Messages, side_prompts(table).values())) if is_instructed else [prompts]
    for shape in np.unique(shapes[candidates]):
        rows = np.flatnonzero(candidates & (shapes == shape))
        own_roles = tuple(roles[rows[0]].as_py())
        if own_roles and (splice := chats.renderer.splice(own_roles, None)):
            asked = [[_texts(side, rows, turn) for turn in range(len(own_roles))] for side in sides]
            answers = [_texts(side, rows, 0) for side in replies]
            _splice_rows(splice, rows, groups[rows], asked, answers, chats)


def _texts(messages: Messages, rows: Ints, turn: int) -> Texts:
    return strings(messages.contents).gather(messages.offsets[rows] + turn).to_list()


def _splice_rows(
    splice: Splice,
    rows: Ints,
    groups: Ints,
    asked: list[list[Texts]],
    answers: list[Texts],
    chats: Chats,
) -> None:
    """`asked` has the turns of each side's prompt, or of the one that both sides have."""
    columns = chain(*asked, answers)
    allowed = np.all([splice.conditions.allow_each(column) for column in columns], axis=0)
    is_kept = ~np.isin(groups, groups[~allowed])
    rows, groups, kept = rows[is_kept], groups[is_kept], is_kept.tolist()

    def in_turn(sides: Iterable[Iterable[str]]) -> Texts:
        return list(chain.from_iterable(compress(zip(*sides, strict=True), kept)))

    # Pairs are taken in the order of `Chats.add`, which decides the order of a group's segments.
    prompts = in_turn(map(splice.prompt.format, *turns) for turns in asked)
    owners = groups.repeat(len(asked))
    firsts, prompt_of = _distinct(owners, prompts)
    prompt_of = prompt_of.repeat(2 // len(asked)) + len(chats.prompts)
    chats.prompts += map(prompts.__getitem__, firsts.tolist())
    chats.prompt_group += owners[firsts].tolist()

    replies = in_turn(answers)
    is_shared = len(rows) > len(np.unique(groups)) or any(map(str.__eq__, *answers))
    firsts, chat_of = _distinct(prompt_of, replies) if is_shared else [np.arange(len(replies))] * 2
    chats.side_chats[rows] = chat_of.reshape(-1, 2) + len(chats.texts)
    own_prompts = prompt_of[firsts].tolist()
    parts = zip(
        map(chats.prompts.__getitem__, own_prompts),
        repeat(splice.lead),
        map(replies.__getitem__, firsts.tolist()),
        repeat(splice.ending),
    )
    chats.texts += map("".join, parts)
    chats.endings += [splice.ending] * len(firsts)
    chats.chat_prompt += own_prompts
    if (outline := outline_of_splice(splice)) != PLAIN:
        chats.outlines |= dict.fromkeys(chats.side_chats[rows].ravel().tolist(), outline)


def _distinct(owners: Ints, texts: Texts) -> tuple[Ints, Ints]:
    """Where each owner's distinct texts first come, and each text's number among those."""
    if (np.diff(owners) > 0).all():
        return np.arange(len(texts)), np.arange(len(texts))
    first_place = dict[tuple[int, str], int]().setdefault
    places = map(first_place, zip(owners.tolist(), texts, strict=True), range(len(texts)))
    return np.unique(np.fromiter(places, np.int64), return_inverse=True)
