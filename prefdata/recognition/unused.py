"""Warnings of what a file's first rows hold, and reading would pass over or may have misjudged."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator

from prefdata.io.fields import Field
from prefdata.io.limits import BadRow
from prefdata.io.values import InexactNumber, label_of
from prefdata.layouts import ranked, winner
from prefdata.layouts.base import Record
from prefdata.layouts.labels import is_withdrawn
from prefdata.layouts.messages import conversation_of, text_keys
from prefdata.recognition.contents import Contents, is_prose, texts_in
from prefdata.recognition.conventions import holds_the_prompt, repeating_share
from prefdata.recognition.guesses import Guess, guess, paired_scores
from prefdata.recognition.refusals import Concern, paths_to_nowhere
from prefdata.recognition.sample import Sample

_VERDICT_ROLES = (
    *("winner", "a_wins", "b_wins", "score_a", "score_b"),
    *("scores", "ranks", "order", "score", "rank"),
)
_MANY = 0.25
_MARK = re.compile(r"\s*((?:#+ ?)?<?\w{1,12}>?[:：])")


def warnings_about(sample: Sample) -> Iterator[Concern]:
    if sample.is_our_own or (sample.layout or "").startswith("oasst"):
        return
    checks = _CHECKS[:1] if sample.given.prompts_only or sample.given.ignores_labels else _CHECKS
    for check in checks:
        with contextlib.suppress(BadRow, InexactNumber):  # Reading will name the row at fault.
            yield from check(sample)


def _unused_prompts(sample: Sample) -> Iterator[Concern]:
    if sample.is_given("input") and "input" not in sample.fields:
        return
    prompt = next((f"`{each.name}`" for each in sample.contents_of("prompt")), "in the responses")
    title = sample.known.title if sample.known else None
    for each in sample.unused:
        is_like = each.is_named_as_prompt or each.name == title or each.is_chat
        if not is_like or not any(_adds_text(each, record, sample) for record in sample.records):
            continue
        if each.name == title:
            found = guess("it should come first", prompt=title, input=sample.fields["prompt"].name)
        else:
            found = _as_part_of_the_prompt(each, sample)
        is_free = not any(role in sample.fields for role in found.columns.keys() - {"prompt"})
        yield Concern(
            f"the prompt is {prompt}, and `{each.name}` is not part of it",
            [found] if is_free else [],
        )


def _as_part_of_the_prompt(each: Contents, sample: Sample) -> Guess:
    with contextlib.suppress(BadRow, InexactNumber):
        if each.is_chat and holds_the_prompt(each, sample):
            return guess("it is the whole conversation", chat=each.name)
    if each.is_chat:
        return guess("it holds the turns before the prompt", history=each.name)
    if "system" in each.words:
        return guess("it is the system message", system=each.name)
    return guess("it should follow the prompt", input=each.name)


def _unused_turns(sample: Sample) -> Iterator[Concern]:
    """A conversation beside the prompt is used only where the responses surely answer it."""
    if "chat" not in sample.fields:
        return
    for row, outcome in zip(sample.rows, sample.outcomes(), strict=True):
        if isinstance(outcome, Exception) or not outcome or not row.get("chat"):
            continue
        used = " ".join(message.content for message in outcome[0].prompt)
        turns = conversation_of(row.get("chat"), "user", row.name("chat"))
        if any(turn.role == "user" and turn.content.strip() not in used for turn in turns):
            name = sample.fields["chat"].name
            yield Concern(
                f"the prompt is {row.name('prompt')}, and `{name}` is not part of it",
                [guess("it is the prompt", prompt=name)] if turns[-1].role != "assistant" else [],
            )
            return


def _unused_reasoning(sample: Sample) -> Iterator[Concern]:
    for each in sample.unused:
        names_a_side = {"chosen", "rejected", "content"}.intersection(each.words)
        if (
            each.is_prose
            and names_a_side
            and {"reasoning", "thinking", "thought"}.intersection(each.words)
        ):
            advice = "If it is a reply's reasoning, put it in that message's `reasoning_content`"
            yield Concern(f"`{each.name}` is not part of any response", advice=advice)


def _unused_labels(sample: Sample) -> Iterator[Concern]:
    if sample.is_given(*_VERDICT_ROLES):
        return
    are_for_a_report = sample.given.for_scoring  # Which says what scores it takes.
    deciding = _deciding(sample)
    idle = sample.contents_of(*_VERDICT_ROLES)
    silent = (
        *deciding,
        *sample.given.pairing_by,
        *(sample.known.restatements if sample.known else ()),
    )
    others = [
        each
        for each in (*idle, *sample.unused)
        if each.name not in silent
        and (
            each.is_label
            or (each.is_score and not are_for_a_report)
            or (each in idle and each.values)
        )
    ]
    if others:
        names = ", ".join(f"`{each.name}`" for each in others[:6])
        by = " and ".join(f"`{name}`" for name in deciding) or "the scorer"
        yield Concern(
            f"the preference is taken from {by}. These labels or scores are not used: {names}",
            _other_verdicts(sample, others),
        )


def _unclear_counting(sample: Sample) -> Iterator[Concern]:
    """A label of 1 alone fits counting from 0 and from 1."""
    if sample.layout != "winner" or sample.options.winner_values:
        return
    row = sample.rows[0]
    if winner.verdict_roles(row) != ("winner",):
        return
    seen = {label_of(value) for value in sample.contents_of("winner")[0].values}
    if {label for label in seen if label.isdigit()} != {"1"}:
        return
    names = row.name("response_a"), row.name("response_b")
    is_first = sample.fields["response_a"].own_name.strip().endswith("1")
    taken, other = names[:: 1 if is_first else -1]
    yield Concern(
        f"{row.name('winner')} holds no number but 1 in the first {len(sample.records)} rows. "
        f"That was taken to mean {taken}",
        [Guess((f"it means {other}",), winner_values=("0", "1") if is_first else ("1", "2"))],
    )


def by_scores(sample: Sample) -> Guess | None:
    """What to offer if some row, wherever it is, has the higher score on its rejected side."""
    scores = [each.name for each in sample.contents_of("chosen_score", "rejected_score")]
    if len(scores) < 2 or sample.given.for_scoring or sample.is_our_own:
        return None
    columns = _as_two_responses(sample) | {"score_a": scores[0], "score_b": scores[1]}
    return guess("the scores should decide", **columns)


def _repeated_prompts(sample: Sample) -> Iterator[Concern]:
    if sample.conventions.sides_repeat_prompt:
        keep = Guess(("it is part of the responses",), layout=sample.layout)
        yield Concern("the responses start with their prompt, which is removed from them", [keep])
    elif (share := repeating_share(sample)) >= _MANY:
        yield Concern(
            f"in {share:.0%} of the first rows the responses start with their prompt, and keep it",
            [guess("all responses hold their prompt", prompt="")],
        )


def _marks_before_replies(sample: Sample) -> Iterator[Concern]:
    pairs = [each[0] for each in sample.outcomes() if each and not isinstance(each, Exception)]
    for side in ("chosen", "rejected") if len(pairs) > 1 and not sample.given.verbatim else ():
        found = (_MARK.match(getattr(pair, side)[0].content) for pair in pairs)
        mark, count = Counter(each and each[1] for each in found).most_common(1)[0]
        if mark and count >= (1 - _MANY) * len(pairs):
            yield Concern(
                f"the {side} replies start with {mark!r}, which a model will learn to write",
                advice=f"If that only names the speaker, remove it by a --map of `{side}_text`",
            )
            return


def _withdrawn_rows(sample: Sample) -> Iterator[Concern]:
    """In other layouts, such a row is no vote."""
    if sample.layout != "winner" and (count := sum(map(is_withdrawn, sample.records))):
        yield Concern(
            f"{count} of the first {len(sample.records)} rows are used though discarded",
            advice="To leave them out, pass --filter with a condition on that column",
        )


def _idle_options(sample: Sample) -> Iterator[Concern]:
    for role, field in paths_to_nowhere(sample).items():
        cause = f"none of the first {len(sample.records)} rows has `{field.name}`"
        yield Concern(cause, advice=f"Check --column {role}=NAME")
    columns = {column.name for column in sample.columns}
    for role, name in sample.given.columns:
        if name in columns and role not in sample.fields:
            yield Concern(f"--column {role}={name} does nothing in the layout {sample.layout}")


_CHECKS = (
    _unused_prompts,
    _unused_turns,
    _unused_reasoning,
    _unused_labels,
    _unclear_counting,
    _repeated_prompts,
    _marks_before_replies,
    _withdrawn_rows,
    _idle_options,
)


def _adds_text(each: Contents, record: Record, sample: Sample) -> bool:
    """Whether this field has prose that the row's pair lacks."""
    texts = list(filter(is_prose, texts_in(each.field.value_in(record))))
    if not texts:
        return False
    values = [field.value_in(record) for field in sample.fields.values()]
    held = [
        value[keys[0]] if (keys := text_keys(value, "user")) and "messages" not in value else value
        for value in values
    ]
    used = " ".join(texts_in(held))
    return any(text.strip() not in used for text in texts)


def used_columns(sample: Sample) -> dict[str, str]:
    """The field behind each role that has a part in making the pairs."""
    deciding = _deciding(sample) if sample.layout in ("winner", "ranked") else None
    used = {
        role: field.name if sample.is_given(role) else _as_found(field, sample).name
        for role, field in sample.fields.items()
        if deciding is None or role not in _VERDICT_ROLES or field.name in deciding
        if not field.keys or sample.rows[0].was_named(role) or sample.contents_of(role)[0].values
    }
    inner = [name for name in deciding or () if name not in used.values()]
    return used | ({"scores": inner[0]} if inner else {})


def _as_found(field: Field, sample: Sample) -> Field:
    """Of a key with several names, the one that the rows have."""
    names = field.own_name.split("|") if len(field.keys) == 1 and not field.others else ()
    each = (Field(field.column, (name,)) for name in names)
    return next((own for own in each if Contents(own, sample.records).values), field)


def _deciding(sample: Sample) -> list[str]:
    """The names of the fields that say which response is better."""
    row = sample.rows[0]
    if sample.layout == "winner":
        return [sample.fields[role].name for role in winner.verdict_roles(row)]
    if sample.layout != "ranked":
        return [each.name for each in sample.contents_of("chosen", "rejected")]
    if role := ranked.verdict_role(row):
        return [sample.fields[role].name]
    keys = filter(None, (ranked.verdict_key(ranked.responses_of(each)) for each in sample.rows))
    responses, key = sample.fields["responses"], None
    with contextlib.suppress(BadRow):
        key = next(keys, None)
    return [responses.child(key).name if key else responses.name]


def _other_verdicts(sample: Sample, others: list[Contents]) -> Iterator[Guess]:
    if {"score_a", "score_b"} <= sample.fields.keys() and "winner" in sample.fields:
        yield guess("the scores should decide", winner="")
    for a, b in paired_scores(others, *sample.contents_of("chosen", "rejected")):
        yield guess("pairs with equal scores are ties", chosen_score=a.name, rejected_score=b.name)
    for each in others:
        condition = f"`{each.name}` should decide"
        if sample.layout == "rated":
            yield guess(condition, **{"rank" if each.is_named_as_rank else "score": each.name})
        elif sample.layout == "ranked" and each.all_are(lambda value: isinstance(value, list)):
            yield guess(condition, **{"ranks" if each.is_named_as_rank else "scores": each.name})
        elif each.is_label and not each.is_named_as_worse:
            yield guess(condition, **_as_two_responses(sample), winner=each.name)


def _as_two_responses(sample: Sample) -> dict[str, str]:
    names = [each.name for each in sample.contents_of("chosen", "rejected")]
    return dict(zip(("response_a", "response_b"), names, strict=False))
