"""LIFT (Yuan et al., arXiv 2406.17744) and LIFT-plus: one length instruction on both sides."""

import numpy as np
import pyarrow as pa

from prefdata.draws import integer, uniform
from prefdata.errors import require, require_choice
from prefdata.schema import Message, messages_column, with_column
from prefdata.spans import Ints, Mask
from prefdata.tally import Tally
from prefdata.transforms.instructions import (
    WORDING,
    can_take_instruction,
    instructed_pairs,
    interleave,
    meets,
)
from prefdata.words import word_counts

SUBSETS = ("all", "part1", "part2", "reverse", "noreverse", "empty")
EMPTY_PROMPT = "empty prompt"


def lift(
    table: pa.Table,
    tally: Tally,
    *,
    plus: bool = False,
    subset: str = "all",
    min_gap: int = 10,
    margin: int = 10,
    wording: str = WORDING,
    seed: int = 0,
) -> pa.Table:
    """Add a pair whose limit both responses meet (part 1), and one that only one meets (part 2)."""
    require_choice("LIFT subset", subset, SUBSETS)
    require(min_gap >= 1, f"LIFT's smallest gap must be at least 1 word, not {min_gap}.")
    require(0 <= margin <= 10**6, f"LIFT's margin must be 0 to 1,000,000 words, not {margin}.")
    chosen, rejected = word_counts(table)
    short, long = np.minimum(chosen, rejected), np.maximum(chosen, rejected)
    eligible = tally.skip(
        can_take_instruction(table, tally), {"gap_too_small": long - short < min_gap}
    )
    ids = table["id"].to_pylist()

    def draw_at_most(part: str) -> Mask:
        return uniform(ids, seed, f"lift/{part}/direction") < (0.5 if plus else 1)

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
            wording=wording,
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
