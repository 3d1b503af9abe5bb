"""A chosen and a rejected side: text, messages, transcripts, or lists of any of them."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

from prefdata.io.limits import BadRow
from prefdata.io.values import is_message, number_of
from prefdata.layouts.base import SCORE_ROLES, Layout, Pair, Row
from prefdata.layouts.messages import is_part
from prefdata.layouts.options import MAX_RESPONSES
from prefdata.layouts.prompts import PROMPT_ROLES, pair_of
from prefdata.layouts.scored import TOO_MANY


def _side_names(side: str, *others: str) -> tuple[str, ...]:
    suffixes = ("", "_response", "_messages", "_conversation", "_completion", "_answer", "_output")
    return (*(side + suffix for suffix in suffixes), f"response_{side}", f"text_{side}", *others)


def _score_names(side: str) -> tuple[str, ...]:
    names: tuple[str, ...] = (f"{side}_score", f"score_{side}", f"{side}_rating", f"rating_{side}")
    names += (f"{side}_reward", f"reward_{side}", f"{side}_rewards", f"rewards_{side}")
    return (*names, f"metadata.{'|'.join(names)}")


def _pairs(row: Row) -> Iterator[Pair]:
    chosen, rejected = row.get("chosen"), row.get("rejected")
    names = row.name("chosen"), row.name("rejected")
    if not (_is_several(chosen) or _is_several(rejected)):
        scores = scores_of(row)
        yield pair_of(row, chosen, rejected, names, scores=scores, score_lead=lead_of(scores))
        return
    sides = [side if _is_several(side) else [side] for side in (chosen, rejected)]
    if sum(map(len, sides)) > MAX_RESPONSES:
        raise BadRow(TOO_MANY)
    if sides[0][0] == sides[1][0] and len(sides[0]) > 1:
        raise BadRow(f"{names[0]} and {names[1]} look like turns without roles; give each a `role`")
    place = "style" if row.conventions.has_styles else "index"
    for (i, better), (j, worse) in product(*map(enumerate, sides)):
        places = {f"chosen_{place}": i, f"rejected_{place}": j}
        yield pair_of(row, better, worse, names, scores=scores_of(row, (i, j)), columns=places)


def _is_several(side: Any) -> bool:
    """Whether this is a list of responses, rather than of one response's messages or parts."""
    if not (isinstance(side, list) and side):
        return False
    return all(
        isinstance(item, str | list | dict) and not (is_message(item) or is_part(item))
        for item in side
    )


def scores_of(row: Row, places: tuple[int, int] | None = None) -> tuple[Any, Any] | None:
    """`places` are those of the two replies, where the sides are lists."""
    if row.fields.keys().isdisjoint(SCORE_ROLES) or row.options.ignores_labels:
        return None
    scores: list[float | None] = []
    for side, role in enumerate(SCORE_ROLES):
        try:
            value = row.get(role)
            if places and isinstance(value, list):
                value = value[places[side]] if places[side] < len(value) else None
            scores.append(number_of(value, row.name(role)))
        except BadRow:
            if row.was_named(role) or not row.fields[role].keys:
                raise
            scores.append(None)  # We only guessed that the metadata holds a score.
    return None if scores == [None, None] else (scores[0], scores[1])


def lead_of(scores: tuple[Any, Any] | None) -> float:
    if scores is None or None in scores:
        return math.nan
    return 0.0 if scores[0] == scores[1] else float(scores[0] - scores[1])


LAYOUTS = [
    Layout(
        name="pairs",
        roles={
            "chosen": _side_names(
                "chosen", "preferred_output", "preferred", "accepted", "response_j"
            ),
            "rejected": _side_names(
                "rejected", "non_preferred_output", "dispreferred", "reject", "response_k"
            ),
            "chosen_score": _score_names("chosen"),
            "rejected_score": _score_names("rejected"),
            **PROMPT_ROLES,
        },
        needs=[("chosen", "rejected")],
        pairs=_pairs,
        kept=SCORE_ROLES,
        order=1,
    )
]
