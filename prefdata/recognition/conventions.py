"""Learn from the values in a file's first rows what its column names do not say."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from os.path import commonprefix
from statistics import median
from typing import Any

from prefdata.io.fields import find_field, plain_name
from prefdata.io.limits import BadRow
from prefdata.io.values import InexactNumber, decoded, number_of
from prefdata.layouts import LAYOUTS, Binding, bind
from prefdata.layouts.base import Record, Row
from prefdata.layouts.labels import MODEL_ROLES
from prefdata.layouts.messages import conversation_of, is_saved_messages
from prefdata.layouts.options import ReadOptions
from prefdata.layouts.prompts import (
    PROMPT_NAMES,
    after_joint,
    after_prompt,
    prompt_of,
    without_speakers,
)
from prefdata.layouts.ranked import responses_of, verdict_key, verdict_role
from prefdata.recognition.contents import Contents, holds_its_prompt, is_chat, is_number
from prefdata.recognition.known_sets import known_set
from prefdata.recognition.sample import SAMPLE_ROWS, SIDE_ROLES, Sample
from prefdata.table.conversation import SCORED_BY

_NEARLY_ALL = 0.8
_RM_BENCH_STYLES = 3
_SHARED_WORDS = 3  # With which the two replies of a typical row may both open.


def learn(records: Sequence[Record], options: ReadOptions, is_csv: bool) -> Sample:
    sample = Sample(records, options, is_csv)
    if options.prompts_only:  # Where its pairs would find their prompt, so shall we.
        as_pairs = learn(records, replace(options, prompts_only=False), is_csv).conventions
        kept = {role: name for role, name in as_pairs.columns if role in ("prompt", "replies")}
        sample = sample.with_conventions(has_marked_turns=as_pairs.has_marked_turns)
        return _saved_values(sample.with_columns(**kept))
    for lesson in _LESSONS:
        with contextlib.suppress(BadRow, InexactNumber):  # Reading will name the row at fault.
            sample = lesson(sample)
    return sample


def repeating_share(sample: Sample) -> float:
    """The share of rows in which both sides are texts that start with the prompt."""

    def repeats(row: Row) -> bool:
        with contextlib.suppress(BadRow, InexactNumber):
            sides, prompt = _sides_of(row), prompt_of(row)
            rests = (after_prompt(side, prompt, row.options.verbatim) for side in sides)
            return len(sides) > 1 and all(a != b for a, b in zip(rests, sides, strict=True))
        return False

    if "prompt" not in sample.fields:
        return 0.0
    return sum(map(repeats, sample.rows)) / len(sample.rows)


def holds_the_prompt(chat: Contents, sample: Sample) -> bool:
    """Whether any of these conversations has a turn that is some row's question."""
    asked = {turn.content.strip() for row in sample.rows for turn in prompt_of(row)[-1:]}
    turns = [turn for value in chat.values for turn in conversation_of(value, "user", chat.name)]
    return any(turn.content.strip() in asked for turn in turns)


def lacks_verdict(sample: Sample) -> bool:
    """Whether the rows list responses, and no role or key puts those in order."""
    if sample.layout != "ranked" or verdict_role(sample.rows[0]):
        return False
    with contextlib.suppress(BadRow):
        return not any(verdict_key(responses_of(row)) for row in sample.rows)
    return False


def _known_set(sample: Sample) -> Sample:
    known = known_set(sample.records)
    if known is None or sample.given.layout not in (None, known.layout):
        return sample
    if sample.layout not in (None, known.layout):
        return sample
    if not LAYOUTS[known.layout].roles.keys() >= sample.given_roles:
        return sample
    columns = dict(known.columns)
    if sample.binding:  # The layout has made its choices, and may only lack the prompt's path.
        prompt, taken = columns.get("prompt", ""), sample.fields.get("prompt")
        is_lacking = prompt and (taken is None or prompt.startswith(f"{taken.name}."))
        columns = {"prompt": prompt} if is_lacking else {}
    elif sample.is_given("score_a", "a_wins", "scores", "ranks"):
        columns.pop("winner", None)
    guess = replace(sample, known=known).with_columns(**columns)
    if any(side.is_chat and side.all_are(_awaits_a_reply) for side in guess.contents_of("chosen")):
        return sample
    its_label = find_field(known.columns.get("winner", ""), sample.records[0])
    values = known.winner_values if guess.fields.get("winner") == its_label else ()
    return guess.with_conventions(winner_values=values, has_marked_turns=known.has_marked_turns)


def _columns_inside_one(sample: Sample) -> Sample:
    """An object may hold the usual columns, as `data` does in Label Studio's exports."""
    for outer in () if sample.binding else sample.columns:
        if not outer.all_are(lambda value: isinstance(value, dict)):
            continue
        inner = {child.field.own_name: child.name for child in outer.children()}
        columns = tuple(dict.fromkeys([*inner, *sample.records[0]]))
        with contextlib.suppress(BadRow):
            fields = bind(columns, sample.options).fields
            found = {
                role: f"{outer.name}.{f.name}" for role, f in fields.items() if f.column in inner
            }
            return sample.with_columns(**found)
    return sample


def _nested_replies(sample: Sample) -> Sample:
    """OpenAssistant's first messages, each with the rest of its tree inside it."""
    replies = find_field("replies", sample.records[0])
    is_flat = sample.layout == "oasst-messages" and not sample.given.layout
    lacks_tree = sample.given.layout == "oasst-trees" and not sample.binding
    if replies is None or not (is_flat or lacks_tree):
        return sample
    are_roots = not any(record.get("parent_id") for record in sample.records)
    has_replies = Contents(replies, sample.records).all_list(lambda item: isinstance(item, dict))
    return sample.with_columns(replies=replies.name) if are_roots and has_replies else sample


def _unnamed_responses(sample: Sample) -> Sample:
    """One list of texts beside a list of scores needs no name that we know."""
    if sample.is_given("responses") or (sample.binding and sample.layout != "ranked"):
        return sample
    for column in sample.columns:  # Each item may be a text and its score.
        halves = [each for each in column.children() if each.field.keys[0] == "*"]
        texts, numbers = sorted(halves, key=lambda e: e.all_list(is_number)) or (None, None)
        if texts and numbers and _are_scores(numbers, column, sample):
            return sample.with_columns(responses=texts.name, scores=numbers.name)
    lists = [column for column in sample.columns if column.is_responses]
    if sample.binding or len(lists) != 1:
        return sample
    guess = sample.with_columns(responses=lists[0].name)
    is_scored = any(each.all_list(is_number) for each in guess.contents_of("scores", "ranks"))
    return guess if is_scored else sample


def _conversation_column(sample: Sample) -> Sample:
    """Messages beside bare replies are their prompt, or the whole of which it is one turn."""
    chats = [column for column in sample.spare if column.is_chat]
    if not chats or sample.is_our_own or (sample.layout or "").startswith("oasst"):
        return sample
    sides = sample.contents_of(*SIDE_ROLES)
    if any(holds_its_prompt(value) for side in sides for value in side.values):
        return sample
    asking = [chat for chat in chats if chat.all_are(_awaits_a_reply)]
    if "prompt" in sample.fields:
        named = [chat for chat in chats if plain_name(chat.name) in PROMPT_NAMES] or asking
        is_whole = len(named) == 1 and holds_the_prompt(named[0], sample)
        return sample.with_columns(chat=named[0].name) if is_whole else sample
    is_named = any(plain_name(column.name) in PROMPT_NAMES for column in sample.columns)
    if len(asking) != 1 or is_named or sample.is_given("prompt"):
        return sample
    guess = sample.with_columns(prompt=asking[0].name)
    return guess if guess.binding and sample.layout in (None, guess.layout) else sample


def _winner_of_a_list(sample: Sample) -> Sample:
    """The one label beside a list with no scores picks from it."""
    labels = [column for column in sample.spare if column.is_label]
    if len(labels) == 1 and lacks_verdict(sample) and not sample.is_given("winner"):
        sample = sample.with_columns(winner=labels[0].name)
    if sample.layout != "ranked" or sample.options.winner_values:
        return sample
    # An index shows where it starts by holding 0, or the number of responses.
    for label in sample.contents_of("winner"):
        if label.is_named_as_index and label.all_are(is_number):
            picks = [(number_of(r.get("winner"), ""), len(responses_of(r))) for r in sample.rows]
            from_0, from_1 = any(n == 0 for n, _ in picks), any(n == size for n, size in picks)
            if from_0 != from_1:
                return sample.with_conventions(winner_values=("0", "1") if from_0 else ("1", "2"))
    return sample


def _saved_values(sample: Sample) -> Sample:
    pairs = zip(sample.all_records, sample.bindings, strict=True)
    bound = [(record, binding) for record, binding in pairs if isinstance(binding, Binding)]
    cells = {column: [record.get(column) for record, _ in bound] for column in sample.records[0]}
    return sample.with_conventions(
        has_prompt=any("prompt" in binding.fields for _, binding in bound),
        saved_as_text=tuple(c for c in cells if sample.is_csv or _are_saved_messages(cells[c])),
        saved_lists=tuple(c for c in cells if _are_saved_lists(cells[c])),
    )


def _repeated_prompt(sample: Sample) -> Sample:
    """One reply may echo its question, but nearly all do so only if they were saved with it."""
    is_usual = not sample.given.layout and repeating_share(sample) >= _NEARLY_ALL
    return sample.with_conventions(sides_repeat_prompt=True) if is_usual else sample


def _speakers(sample: Sample) -> Sample:
    """One row may start with "User:" for reasons of its own."""
    rows = ((prompt_of(row), *_sides_of(row)[:2]) for row in sample.rows)
    marked = sum(len(each) == 3 and without_speakers(*each) is not None for each in rows)
    is_usual = marked >= _NEARLY_ALL * len(sample.rows) and not sample.given.verbatim
    return sample.with_conventions(names_speakers=True) if is_usual else sample


def _joint(sample: Sample) -> Sample:
    """Texts that hold their prompt part soon after the one mark that follows it in all of them."""
    if "prompt" in sample.fields:
        return sample
    rows = (sides for sides in map(_sides_of, sample.rows) if len(sides) > 1)
    texts = (sides for sides in rows if all(isinstance(side, str) for side in sides))
    shared = [commonprefix(sides) for sides in texts if len(set(sides)) > 1]
    shared = list(filter(str.strip, shared))
    for joint in ("paragraph", "line", "sentence") if shared else ():
        ends = [after_joint(text, joint) for text in shared]
        after = [len(text[end:].split()) for text, end in zip(shared, ends, strict=True)]
        prompts = {text[:end] for text, end in zip(shared, ends, strict=True)}
        is_varied = len(sample.rows) < SAMPLE_ROWS or len({each[:40] for each in prompts}) > 3
        if all(ends) and median(after) <= _SHARED_WORDS and (is_varied or joint != "sentence"):
            return sample.with_conventions(joint=joint)
    return sample


def _styles(sample: Sample) -> Sample:
    """RewardBench 2 has lists too, and counts their entries."""
    sides = (row.get(role) for row in sample.rows for role in ("chosen", "rejected"))
    are_styles = all(
        isinstance(side, list) and len(side) == _RM_BENCH_STYLES and not is_chat(side)
        for side in sides
    )
    is_rm_bench = are_styles and "num_correct" not in sample.records[0]
    return sample.with_conventions(has_styles=True) if is_rm_bench else sample


def _scored_candidates(sample: Sample) -> Sample:
    """Replies that a scorer was added to go by their label, or with none, by the first."""
    first = sample.records[0]
    if not (isinstance(first.get(SCORED_BY), str) and "response" in first):
        return sample
    scorer, given = first[SCORED_BY].split(",")[0], sample.given
    if sample.is_given("rank") or "score" in first:
        return sample if sample.is_given("rank") else sample.with_columns(score="score")
    is_no_label = given.lists_candidates or scorer in given.scorers or given.pairing_by
    return sample if is_no_label else sample.with_columns(score=scorer)


def _lone_outputs(sample: Sample) -> Sample:
    """`output` may list a row's responses, or be the one that is to be scored."""
    if sample.layout != "ranked" or not sample.given.needs_no_labels or sample.given.layout:
        return sample
    (column,) = sample.contents_of("responses")
    is_lone = column.all_are(lambda value: isinstance(value, str) and value[:1] != "[")
    return sample.with_columns(response=column.name) if is_lone else sample


def _columns_of_each_reply(sample: Sample) -> Sample:
    """Lists as long as the responses in every row, or columns named as two responses are."""
    found: list[tuple[str, ...]] = []
    if sample.layout == "ranked":
        sizes = [len(responses_of(row)) for row in sample.rows]
        for column in (each for each in sample.spare if not each.is_chat):
            if [_size_of(record[column.name]) for record in sample.records] == sizes:
                found.append((column.name,))
    elif sample.layout == "winner":
        names = [sample.fields[role].name for role in ("response_a", "response_b")]
        stem = len(commonprefix(names))
        first, second = (name[stem:] for name in names)
        idle = (sample.fields[role].name for role in MODEL_ROLES if role in sample.fields)
        spare = [*idle, *(each.name for each in sample.spare)]
        for name in spare if first and second else ():
            own = name.removesuffix(first)
            is_marked = len(first) > 1 or first.isdigit() or not own[-1:].isalnum()
            if own != name and is_marked and own + second in spare and own.strip(" _-"):
                found.append((own.strip(" _-"), name, own + second))
    return sample.with_conventions(of_each_reply=tuple(found))


def _size_of(cell: Any) -> int | None:
    with contextlib.suppress(BadRow):
        listed = decoded(cell, "") if isinstance(cell, str) and cell[:1] == "[" else cell
        return len(listed) if isinstance(listed, list) else None
    return None


# Each returns the sample with what it learned.
_LESSONS = (
    _scored_candidates,
    _lone_outputs,
    _known_set,
    _columns_inside_one,
    _nested_replies,
    _unnamed_responses,
    _conversation_column,
    _saved_values,
    _winner_of_a_list,
    _repeated_prompt,
    _speakers,
    _joint,
    _styles,
    _columns_of_each_reply,
)


def _are_scores(numbers: Contents, column: Contents, sample: Sample) -> bool:
    """Small whole numbers could be ranks."""
    has_others = sample.fields.keys() & {"scores", "ranks"} or sample.is_given("ranks", "order")
    is_ranked = any(word.startswith("rank") for word in column.words) or numbers.lists_places(1)
    are_small = numbers.all_are(lambda own: all(type(n) is int and 0 <= n <= len(own) for n in own))
    return not (has_others or is_ranked or are_small)


def _sides_of(row: Row) -> list[Any]:
    if "responses" in row.fields:
        return responses_of(row)
    return [row.get(role) for role in SIDE_ROLES if role in row.fields]


def _awaits_a_reply(chat: Any) -> bool:
    return conversation_of(chat[-1], "user", "")[0].role in ("user", "tool")


def _are_saved_messages(cells: list[Any]) -> bool:
    """One cell of JSON may be a reply about chats. Python's repr of messages is not."""
    values = list(filter(None, cells))
    saved = list(filter(is_saved_messages, values))
    return bool(saved) and (len(saved) == len(values) or any(v.startswith("[{'") for v in saved))


def _are_saved_lists(cells: list[Any]) -> bool:
    """Every cell is a list of strings, and some are in Python's quotes, as pandas saves lists."""
    texts = [v for v in cells if isinstance(v, str) and v[:2] in ("['", '["') and v[-1] == "]"]
    return len(texts) == len(cells) and any(text[1] == "'" for text in texts)
