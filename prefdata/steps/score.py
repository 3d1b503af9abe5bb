"""Add a scorer's scores as a measure."""

from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from prefdata.formats.packs import SIDES
from prefdata.steps.user_measures import with_measure
from prefdata.support.spans import Floats, Mask
from prefdata.support.tally import Tally
from prefdata.support.terminal import Progress
from prefdata.table.measures import are_blank
from prefdata.table.schema import are_candidates, rows_of_sides, scorers_in


class Scorer(Protocol):
    def describe(self) -> dict[str, Any]:
        """What its scores depend on, for a job's recipe."""

    def scores(self, table: pa.Table, wanted: Mask, tally: Tally, progress: Progress) -> Floats: ...


def add_scores(
    table: pa.Table, tally: Tally, *, measure: str, scorer: Scorer, progress: Progress
) -> pa.Table:
    wanted = np.array(rows_of_sides(table)).reshape(len(SIDES), -1)
    wanted[0] &= ~(are_candidates(table) & are_blank(table, "chosen"))
    scores = scorer.scores(table, wanted, tally, progress)
    tally.count("figures", "no_score", (wanted & np.isnan(scores)).sum())
    older = [f"{side}_{measure}" for side in SIDES if measure in scorers_in(table)]
    tally.count("changed", "scored_again", len(table) * bool(older))
    return with_measure(table, tally, measure, scores, taken_from=older)
