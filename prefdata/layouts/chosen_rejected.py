"""A chosen and a rejected side: text, messages, transcripts, or lists of any of them."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

from prefdata.io.limits import BadRow
from prefdata.io.values import is_message, number_of
from prefdata.layouts.base import Layout, Pair, Row
from prefdata.layouts.messages import is_part
from prefdata.layouts.options import MAX_RESPONSES
from prefdata.layouts.prompts import PROMPT_ROLES, pair_of


def _side_names(side: str, *others: str) -> tuple[str, ...]:
    suffixes = ("", "_response", "_messages", "_conversation", "_completion", "_answer", "_output")
    return (*(side + suffix for suffix in suffixes), f"response_{side}", f"text_{side}", *others)


def _score_names(side: str) -> tuple[str, ...]:
    names: tuple[str, ...] = (f"score_{side}", f"{side}_score", f"{side}_rating", f"rating_{side}")
    names += (f"{side}_reward", f"reward_{side}", f"{side}_rewards", f"rewards_{side}")
    return (*names, f"metadata.{'|'.join(names)}")


def _pairs(row: Row) -> Iterator[Pair]:
    chosen, rejected = row.get("chosen"), row.get("rejected")
    names = row.name("chosen"), row.name("rejected")
    if not (_is_several(chosen) or _is_several(rejected)):
        yield pair_of(row, chosen, rejected, names, score_lead=score_lead(row))
        return
    sides = [side if _is_several(side) else [side] for side in (chosen, rejected)]
    if sum(map(len, sides)) > MAX_RESPONSES:
        raise BadRow(f"it has more than the limit of {MAX_RESPONSES} responses")
    if sides[0][0] == sides[1][0] and len(sides[0]) > 1:
        raise BadRow(f"{names[0]} and {names[1]} look like turns without roles; give each a `role`")
    place = "style" if row.conventions.has_styles else "index"
    for (i, better), (j, worse) in product(*map(enumerate, sides)):
        places = {f"chosen_{place}": i, f"rejected_{place}": j}
        yield pair_of(row, better, worse, names, columns=places)


def _is_several(side: Any) -> bool:
    """Whether this is a list of responses, rather than of one response's messages or parts."""
    if not (isinstance(side, list) and side):
        return False
    return all(
        isinstance(item, str | list | dict) and not (is_message(item) or is_part(item))
        for item in side
    )


def _scores_of(row: Row) -> list[float | None]:
    scores: list[float | None] = []
    for role in ("chosen_score", "rejected_score"):
        try:
            scores.append(number_of(row.get(role), row.name(role)))
        except BadRow:
            if row.was_named(role) or not row.fields[role].keys:
                raise
            scores.append(None)  # We only guessed that the metadata holds a score.
    return scores


def score_lead(row: Row) -> float:
    if "chosen_score" not in row.fields or row.options.ignores_labels:
        return math.nan
    chosen, rejected = _scores_of(row)
    if chosen is None or rejected is None:
        return math.nan
    return 0.0 if chosen == rejected else chosen - rejected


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
        kept=("chosen_score", "rejected_score"),
        order=1,
    )
]
