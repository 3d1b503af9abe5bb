"""Several scored replies to one prompt become pairs, or else candidates for `steps/pairing.py`."""

from collections.abc import Iterable, Sequence
from itertools import combinations

from prefdata.io.limits import BadRow
from prefdata.layouts.base import NoPair
from prefdata.layouts.options import MAX_RESPONSES

BLANK_LEFT_OUT = "blank_response_left_out"
TOO_MANY = f"it has more than the limit of {MAX_RESPONSES} responses"

Scores = Sequence[float | None]


def pick_pairs(scores: Scores, pairing: str) -> list[tuple[int, int]]:
    """The (better, worse) positions that a pairing rule picks. Higher scores are better."""
    scored = {index: score for index, score in enumerate(scores) if score is not None}
    require_some(len(scored))
    order = sorted(scored, key=lambda index: -scored[index])
    picks = {
        "best-worst": [(order[0], order[-1])],
        "top-two": [(order[0], order[1])],
        "all": combinations(order, 2),
    }[pairing]
    decided = [(better, worse) for better, worse in picks if scored[better] != scored[worse]]
    if not decided:
        raise NoPair("equal_scores")
    return decided


def require_some(count: int) -> None:
    if count < 2:
        raise NoPair("fewer_than_two_ranked_responses")
    if count > MAX_RESPONSES:
        raise BadRow(TOO_MANY)


def count_of(scores: Scores) -> int:
    return len(scores) - scores.count(None)


def without_blanks(scores: Scores, are_blank: Iterable[bool]) -> Scores:
    """A failed generation takes no place in a pair, if two real responses are left."""
    usable = [None if blank else score for score, blank in zip(scores, are_blank, strict=True)]
    return usable if count_of(usable) > 1 else scores
