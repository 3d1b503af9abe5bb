"""One response and its score to a row. Rows with the same prompt make pairs."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from prefdata.io.limits import BadRow
from prefdata.layouts.base import Layout, NoPair, Outcome, Pair, Row
from prefdata.layouts.labels import score_of
from prefdata.layouts.prompts import PROMPT_ROLES, pair_of, prompt_of
from prefdata.layouts.ranked import BLANK_LEFT_OUT, pick_pairs, without_blanks
from prefdata.table.conversation import Conversation


def _join(rows: Sequence[Row]) -> list[Outcome]:
    """A pair belongs to the row of its chosen response."""
    outcomes: list[Outcome] = [NoPair("not_in_a_ranked_pair")] * len(rows)
    groups: dict[Any, list[tuple[int, float | None, Pair]]] = defaultdict(list)
    for index, row in enumerate(rows):
        try:
            response, name = row.get("response"), row.name("response")
            alone = pair_of(row, response, response, (name, name))
            if row.options.ignores_labels:
                outcomes[index] = [alone]
                continue
            role, sign = ("score", 1) if "score" in row.fields else ("rank", -1)
            score = score_of(row.get(role), row.name(role))
            groups[_opening(row, alone), alone.tools].append((index, score and sign * score, alone))
        except (BadRow, NoPair) as error:
            outcomes[index] = error

    pairs: dict[int, list[Pair]] = {}
    for group in groups.values():
        indexes, scores, alones = zip(*group, strict=True)
        blanks = (not any(m.content.strip() or m.fields for m in each.chosen) for each in alones)
        usable = scores if rows[0].options.for_scoring else without_blanks(scores, blanks)
        try:
            picks = pick_pairs(usable, rows[0].options.pairing or "best-worst")
        except (BadRow, NoPair) as error:
            for index in indexes:
                outcomes[index] = error
            continue
        for better, worse in picks:
            pair = alones[better]._replace(rejected=alones[worse].chosen)
            if (row := rows[indexes[better]]).options.responses == "trajectory":
                sides = (rows[indexes[each]].get("response") for each in (better, worse))
                pair = pair_of(row, next(sides), next(sides), (row.name("response"),) * 2)
            if tuple(usable) != scores:
                pair = pair._replace(change=BLANK_LEFT_OUT)
            pairs.setdefault(indexes[better], []).append(pair)
            pairs.setdefault(indexes[worse], [])
    return [pairs.get(index, outcome) for index, outcome in enumerate(outcomes)]


def _opening(row: Row, alone: Pair) -> Conversation:
    """What rows must share to be paired. Trajectories may part at the assistant's first turn."""
    if row.options.responses != "trajectory":
        return alone.prompt
    opening = tuple(itertools.takewhile(lambda m: m.role != "assistant", alone.prompt))
    return prompt_of(row) if "prompt" in row.fields else opening


LAYOUTS = [
    Layout(
        name="rated",
        roles={
            "response": ("response", "completion", "output", "answer"),
            # These are always named, since data for fine-tuning has such columns too.
            "score": (),
            "rank": (),
            **PROMPT_ROLES,
        },
        needs=[("prompt", "response", "score"), ("prompt", "response", "rank")],
        join=_join,
        kept=("score", "rank"),
        order=6,
    )
]
