"""Signs in a file's first rows that it cannot be read as it stands, or would be misread."""

from collections.abc import Iterable
from itertools import chain, count, takewhile
from typing import NamedTuple

from prefdata.io.fields import Field, find_field
from prefdata.io.limits import Ambiguous, BadRow
from prefdata.layouts.base import Record
from prefdata.layouts.messages import is_saved_messages
from prefdata.layouts.options import UnknownLabel
from prefdata.recognition import guesses
from prefdata.recognition.contents import Contents, holds_its_prompt, with_descendants
from prefdata.recognition.conventions import lacks_verdict
from prefdata.recognition.guesses import Guess, guess
from prefdata.recognition.sample import SAMPLE_ROWS, SIDE_ROLES, TEXT_ROLES, Sample
from prefdata.table.transcripts import transcript_turns

_SHORTEST_PROMPT = 12  # Characters. Two replies often share fewer by chance.


class Concern(NamedTuple):
    cause: str
    guesses: Iterable[Guess] = ()
    advice: str = ""  # For when no guess works.
    record: Record | None = None  # The row that shows it, if one does.


def first_refusal(sample: Sample) -> Concern | None:
    if sample.binding is None:
        error = sample.bindings[0]
        assert isinstance(error, BadRow)
        return Concern(error.cause, guesses.layouts(sample), error.advice, sample.records[0])
    return next(filter(None, (concern(sample) for concern in _REFUSALS)), None)


def paths_to_nowhere(sample: Sample) -> dict[str, Field]:
    """The roles that were given a path, of which no row has the end."""
    named = {role: field for role, field in sample.fields.items() if sample.is_given(role)}
    return {
        role: part
        for role, field in named.items()
        for part in field.parts
        if part.keys and not any(_has_leaf(v) for v in Contents(part, sample.records).values)
    }


def _already_augmented(sample: Sample) -> Concern | None:
    if not {"chosen_prompt", "rejected_prompt"} <= {column.name for column in sample.spare}:
        return None
    return Concern(
        "each side has a prompt of its own, as after Rc-BT or LIFT, and the labels would be wrong "
        "under the shared one",
        advice="Read the pairs from before that step",
    )


def _path_to_nowhere(sample: Sample) -> Concern | None:
    """Later rows may have a label that the first ones lack, but hardly their only texts."""
    for role, field in paths_to_nowhere(sample).items():
        if role in TEXT_ROLES or len(sample.all_records) < SAMPLE_ROWS:
            inside = [each for each in sample.everything if each.field.column == field.column]
            leaves = [each for each in inside if each.field.keys and not each.children()]
            leaves.sort(key=lambda each: -guesses.likeness(each.name, field.name))
            meant = (guess(f"you meant `{each.name}`", **{role: each.name}) for each in leaves[:2])
            return Concern(f"no row has `{field.name}`", meant, f"Correct --column {role}=NAME")
    return None


def _single_responses(sample: Sample) -> Concern | None:
    if sample.layout != "ranked" or sample.fields["responses"].others:
        return None
    (responses,) = sample.contents_of("responses")
    if not responses.all_are(
        lambda value: isinstance(value, str) and value.lstrip()[:1] not in "[{"
    ):
        return None
    return Concern(
        f"`{responses.name}` holds one response to a row, as in data for fine-tuning",
        guesses.layouts(sample),
        "prefdata needs two responses to one prompt, and which is better",
    )


def _sides_that_point_elsewhere(sample: Sample) -> Concern | None:
    if "chosen" not in sample.fields or sample.given.layout:
        return None
    chosen, rejected = sample.contents_of("chosen", "rejected")
    labels = {str(record[chosen.field.column]) for record in sample.records}
    lists = [c for c in sample.spare if str(sample.records[0][c.name]).startswith("[")]
    if labels <= {column.name for column in sample.spare}:
        named = labels | set(map(str, rejected.values))
        sides = dict(zip(("response_a", "response_b"), sorted(named), strict=False))
        columns = (sides if len(named) == 2 else {}) | {"winner": chosen.name}
        found = [Guess(("it names the better of two columns",), columns, layout="winner")]
    elif lists and all(map(str.isdigit, labels)):
        twos = (each for each in lists if each.all_are(lambda value: len(value) == 2))
        found = [
            guess(f"it picks from `{each.name}`", responses=each.name, winner=chosen.name)
            for each in twos
        ]
    else:
        return None
    return Concern(
        f"`{chosen.name}` seems to point to a response, not to hold one",
        [*found, Guess(("it is the response itself",), layout="pairs")],
        "Name the responses and the label with --column",
    )


def _a_third_response(sample: Sample) -> Concern | None:
    if "response_b" not in sample.fields or sample.given.layout:
        return None
    responses = _series(sample, "response_a", "response_b")
    if len(responses) < 3:
        return None
    columns = {"responses": ",".join(responses)}
    if "winner" in sample.fields:
        columns["winner"] = sample.fields["winner"].name
    elif "score_a" in sample.fields:
        columns["scores"] = ",".join(_series(sample, "score_a", "score_b"))
    return Concern(
        f"`{responses[2]}` would be ignored",
        [
            guess("all of them compete", **columns),
            Guess(("only the first two do",), layout="winner"),
        ],
        "Name all of them with --column responses=A,B,C",
    )


def _unnamed_prompt(sample: Sample) -> Concern | None:
    """Plain replies beside prose or messages: those are probably their prompt."""
    if sample.conventions.has_prompt or sample.is_given("prompt"):
        return None
    sides = sample.contents_of("chosen", "response_a", "responses")
    values = [v for side in sides for value in side.values for v in _each_side(value, side)]
    if not any(map(_is_bare_reply, values)):
        return None
    inside = list(with_descendants(sample.unused))
    texts = [each for each in inside if each.is_chat or each.is_prose]
    if guesses.start_alike(sample.contents_of(*SIDE_ROLES), _SHORTEST_PROMPT):
        texts = [e for e in texts if not e.field.keys or e.is_chat or e.is_named_as_prompt]
    history = sample.contents_of("history")
    if not texts or (history and history[0].is_chat):
        return None
    return Concern(
        f"no column is named as a prompt, and `{texts[0].name}` may be it",
        guesses.prompts(sample, inside),
        "Name it with --column prompt=NAME, or pass --column prompt= if the responses hold it",
    )


def _labels_beside_a_list(sample: Sample) -> Concern | None:
    labels = [column.name for column in sample.spare if column.is_label]
    if len(labels) < 2 or sample.is_given("winner") or not lacks_verdict(sample):
        return None
    (responses,) = sample.contents_of("responses")
    return Concern(
        f"it has several labels ({', '.join(labels)})",
        guesses.verdicts(sample, responses),
        "Name one with --column winner=NAME",
    )


def _rows_that_fail(sample: Sample) -> Concern | None:
    """A fault of every row, or one that makes all of them unclear, is not a row's to mend."""
    if sample.layout == "oasst-messages":  # Its rows refer to others beyond these.
        return None
    faults = []
    for record, outcome in zip(sample.records, sample.outcomes(), strict=True):
        if isinstance(outcome, Ambiguous):
            return Concern(outcome.cause, _mends(sample, outcome), outcome.advice, record)
        if isinstance(outcome, BadRow):
            faults.append((outcome, record))
        elif sample.layout == "pairs":  # It has no label to be unclear.
            return None
    labels = [fault for fault in faults if isinstance(fault[0], UnknownLabel)]
    if sample.given.on_bad_row == "skip":
        is_general = len(labels) == len(sample.all_records)
    else:
        is_general = len(faults) == len(sample.all_records) or 2 * len(labels) > len(sample.records)
    if not is_general:
        return None
    error, record = (labels or faults)[0]
    advice = error.advice or "Mend the rows, or pass --on-bad-row skip if later ones differ"
    return Concern(error.cause, _mends(sample, error), advice, record)


_REFUSALS = (
    _already_augmented,
    _path_to_nowhere,
    _single_responses,
    _sides_that_point_elsewhere,
    _a_third_response,
    _unnamed_prompt,
    _labels_beside_a_list,
    _rows_that_fail,
)


def _mends(sample: Sample, error: BadRow) -> Iterable[Guess]:
    orders = (g for each in sample.contents_of("responses") for g in guesses.verdicts(sample, each))
    if isinstance(error, UnknownLabel):
        return guesses.meanings(sample) if "winner" in sample.fields else orders
    asking = sample.contents_of("prompt", "history")
    prompts = guesses.prompts(sample, list(with_descendants(asking)))
    return chain(prompts, orders, guesses.layouts(sample))


def _series(sample: Sample, first: str, second: str) -> list[str]:
    """The fields of two roles, and the columns whose names count on from theirs."""
    names = [sample.fields[role].name for role in (first, second)]
    stem, mark = names[1].strip()[:-1], names[1].strip()[-1:] or " "
    spare = [each.name for each in sample.unused]
    marks = (str(int(mark) + n) if mark.isdecimal() else chr(ord(mark) + n) for n in count(1))
    further = (find_field(stem + each, spare) for each in marks)
    return names + [field.name for field in takewhile(bool, further) if field]


def _each_side(value: object, side: Contents) -> list[object]:
    return value if isinstance(value, list) and not side.is_chat else [value]


def _is_bare_reply(side: object) -> bool:
    if isinstance(side, str):
        return not (is_saved_messages(side) or transcript_turns(side))
    return not holds_its_prompt(side) and not (isinstance(side, dict) and "messages" in side)


def _has_leaf(value: object) -> bool:
    return any(map(_has_leaf, value)) if isinstance(value, list) else value is not None
