"""One response and its score to a row. Rows with the same prompt are paired later."""

import itertools
from collections.abc import Iterator

from prefdata.layouts.base import Layout, Pair, Row, as_candidates
from prefdata.layouts.labels import score_of
from prefdata.layouts.prompts import PROMPT_ROLES, pair_of, prompt_of, with_context
from prefdata.table.conversation import SCORED_AMONG


def _candidates(row: Row) -> Iterator[Pair]:
    response, name = row.get("response"), row.name("response")
    alone = pair_of(row, response, response, (name, name))
    if row.options.ignores_labels:
        yield alone
        return
    role, sign = ("rank", -1) if "score" not in row.fields else ("score", 1)
    score = score_of(row.get(role), row.name(role))
    score = score and sign * score
    if row.options.responses == "trajectory":
        alone = _from_the_opening(alone, row)
    group = alone.prompt, alone.tools, str(row.record.get(SCORED_AMONG))
    yield from as_candidates(alone, [alone.chosen], group, [score] if role in row.fields else None)


def _from_the_opening(alone: Pair, row: Row) -> Pair:
    """Trajectories may part at the assistant's first turn after the prompt."""
    whole = alone.prompt + alone.chosen
    given = with_context(prompt_of(row), row) if "prompt" in row.fields else ()
    start = min(len(given), len(alone.prompt))
    start += len(list(itertools.takewhile(lambda m: m.role != "assistant", whole[start:])))
    return alone._replace(prompt=whole[:start], chosen=whole[start:])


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
        pairs=_candidates,
        kept=("score", "rank"),
        order=6,
        holds="one reply",
    )
]
