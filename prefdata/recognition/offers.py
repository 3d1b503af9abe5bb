"""Word a concern, and offer only options that have been tried on the file's first rows."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice

from prefdata.io.limits import BadRow
from prefdata.layouts.base import Pair, Record
from prefdata.recognition.conventions import learn
from prefdata.recognition.guesses import Guess
from prefdata.recognition.refusals import Concern, first_refusal
from prefdata.recognition.sample import Sample
from prefdata.support.terminal import one_line

_MOST_OFFERS = 6
_MOST_STEPS = 3  # Such as the responses, then their prompt, then what the label means.
_SHOWN_COLUMNS = 10
_TO_SCORE = (
    "If nothing says which is best, score them first: with `prefdata-train score --add`, with "
    "`prefdata judge --add`, or by calling score() right after read()."
)


def refusal(concern: Concern, sample: Sample) -> str:
    found = _shown(concern.record or sample.records[0])
    which = "That row" if concern.record else "Its first row"
    scoring = [_TO_SCORE] if "no scores" in concern.cause else []
    cause = f"{concern.cause}. {which} holds {found}."
    return " ".join([cause, *scoring, *_remedies(concern, sample)])


def warning(concern: Concern, sample: Sample) -> str:
    return " ".join([f"{concern.cause}.", *_remedies(concern, sample)])


def _remedies(concern: Concern, sample: Sample) -> list[str]:
    # The flags are for the pairs, and would not reach a file of prompts to exclude.
    most = 0 if sample.given.prompts_only or sample.given.ignores_labels else _MOST_OFFERS
    offers = islice(_working(concern, sample, Guess(()), _MOST_STEPS), most)
    return list(dict.fromkeys(map(str, offers))) or (
        [f"{concern.advice}."] if concern.advice else []
    )


def _working(concern: Concern, sample: Sample, so_far: Guess, steps: int) -> Iterator[Guess]:
    """The concern's guesses that give pairs, each with the further ones that it needs."""
    for guess in filter(None, map(so_far.followed_by, concern.guesses)):
        trial = learn(sample.all_records, guess.applied_to(sample.given), sample.is_csv)
        if any(name and role not in trial.fields for role, name in guess.columns.items()):
            continue
        remaining = first_refusal(trial)
        if remaining is None and _gives_pairs(trial):
            yield guess
        elif remaining and remaining.cause != concern.cause and steps > 1:
            yield from _working(remaining, sample, guess, steps - 1)


def _gives_pairs(sample: Sample) -> bool:
    outcomes = list(sample.outcomes())
    pairs = _paired(pair for each in outcomes if not isinstance(each, Exception) for pair in each)
    bad_rows = sum(isinstance(each, BadRow) for each in outcomes)
    return 2 * bad_rows < len(outcomes) and any(map(_is_usable, pairs))


def _paired(pairs: Iterable[Pair]) -> Iterator[Pair]:
    """Each candidate is set against the first of its group, unless their scores are equal."""
    firsts: dict[object, Pair] = {}
    for pair in pairs:
        first = firsts.setdefault((pair.group, pair.prompt), pair)
        if pair.group is None:
            yield pair
        elif not pair.is_labelled or abs(pair.score_lead - first.score_lead) > 0:
            yield pair._replace(rejected=first.chosen)


def _is_usable(pair: Pair) -> bool:
    parts = (pair.prompt, pair.chosen, pair.rejected)
    are_filled = all(any(m.content.strip() or m.fields for m in part) for part in parts)
    return are_filled and pair.chosen != pair.rejected


def _shown(record: Record) -> str:
    cells = [
        f"{one_line(name, 40)}={one_line(json.dumps(value, ensure_ascii=False, default=str), 44)}"
        for name, value in islice(record.items(), _SHOWN_COLUMNS)
    ]
    return ", ".join(cells + (["and more"] if len(record) > _SHOWN_COLUMNS else [])) or "nothing"
