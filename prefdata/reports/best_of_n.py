"""Best-of-n accuracy, as RewardBench 2 (Malik et al., arXiv 2506.01937) has it."""

import polars as pl

from prefdata.formats.packs import SIDES
from prefdata.stats.parts import Rows

_ROW = ("block", "candidates_id")
_SCORE = pl.col("score")


def best_of_n(pairs: Rows) -> tuple[Rows, int]:
    """Each source row's `credit`, and how many rows are left out as they lack a pair.

    The credit is the share of the row's top-scored replies that lose none of their pairs.
    """
    names = (f"{side}_{part}" for side in SIDES for part in ("candidate", "score"))
    found = pl.concat(
        pairs.where(pl.col("candidate_pairs") > 1).frames(*_ROW, "candidate_pairs", *names)
    )
    whole = found.filter(pl.len().over(_ROW) == pl.col("candidate_pairs"))
    sides = (
        whole.select(*_ROW, reply=f"{side}_candidate", score=f"{side}_score", wins=side == "chosen")
        for side in SIDES
    )
    replies = (
        pl.concat(sides)
        .group_by(*_ROW, "reply", maintain_order=True)
        .agg(_SCORE.max(), pl.col("wins").all())
    )
    credit = pl.col("wins").filter(_SCORE.max() == _SCORE).mean()
    rows = replies.group_by(_ROW, maintain_order=True).agg(credit=credit)
    return Rows([rows.lazy()]), found.n_unique(_ROW) - len(rows)
