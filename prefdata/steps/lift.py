"""LIFT (Yuan et al., arXiv 2406.17744) and LIFT-plus: one length instruction on both sides."""

import numpy as np
import pyarrow as pa

from prefdata.formats.packs import meets
from prefdata.steps.instructions import can_take_instruction, instructed_pairs, interleave
from prefdata.steps.settings import LiftSettings
from prefdata.support.draws import integer, uniform
from prefdata.support.spans import Ints, Mask
from prefdata.support.tally import Tally
from prefdata.table.conversation import Message
from prefdata.table.measures import answer_words
from prefdata.table.schema import messages_column, with_column

EMPTY_PROMPT = "empty prompt"


def add_lift_pairs(table: pa.Table, tally: Tally, settings: LiftSettings) -> pa.Table:
    """Add a pair whose limit both responses meet (part 1), and one that only one meets (part 2)."""
    subset, margin, seed = settings.subset, settings.margin, settings.seed
    chosen, rejected = answer_words(table)
    short, long = np.minimum(chosen, rejected), np.maximum(chosen, rejected)
    eligible = tally.skip(
        can_take_instruction(table, tally, settings.wording),
        {"gap_too_small": long - short < settings.min_gap},
    )
    ids = table["id"].to_pylist()

    def draw_at_most(part: str) -> Mask:
        return uniform(ids, seed, f"lift/{part}/direction") < (0.5 if settings.plus else 1)

    def pairs(
        where: Mask, at_most: Mask, limits: Ints, responses: tuple[str, str]
    ) -> tuple[Ints, pa.Table]:
        rows = np.flatnonzero(eligible & where)
        sources = table.take(rows)
        if subset == "empty":
            prompts = messages_column([(Message("user", EMPTY_PROMPT),)] * len(rows))
            sources = with_column(sources, "prompt", prompts)
        return rows, instructed_pairs(
            sources,
            kind="lift",
            responses=responses,
            at_most=at_most[rows],
            limits=limits[rows],
            wording=settings.wording,
        )

    added = []
    if subset in ("all", "part1"):
        at_most = draw_at_most("part1") | (short - margin < 1)
        limits = np.where(at_most, long + margin, short - margin)
        added.append(pairs(eligible, at_most, limits, ("chosen", "rejected")))
    at_most = draw_at_most("part2")
    limits = integer(uniform(ids, seed, "lift/part2/limit"), short, long - 1) + ~at_most
    order_stays = meets(chosen, at_most, limits)
    if subset in ("all", "part2", "noreverse", "empty"):
        added.append(pairs(order_stays, at_most, limits, ("chosen", "rejected")))
    if subset in ("all", "part2", "reverse"):
        added.append(pairs(~order_stays, at_most, limits, ("rejected", "chosen")))
    return interleave(table, added, tally)
