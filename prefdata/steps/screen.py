"""Before balancing, drop the pairs that tokenizing would, so that it evens what is trained on."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from prefdata.formats.packs import SIDES
from prefdata.steps.limit import apply_limit
from prefdata.steps.pack import fill_packs
from prefdata.steps.poet import cut_to_shorter
from prefdata.steps.settings import LimitSettings, PackSettings, PoetSettings, TokenizeSettings
from prefdata.steps.tokenize import tokenize_pairs
from prefdata.support.spans import Spans, numbers
from prefdata.support.tally import Tally, dropped_table
from prefdata.table.schema import ARE_CUT_ALIKE, mask_of, strings, with_column


@dataclass(frozen=True)
class LaterSteps:
    tokenize: TokenizeSettings
    poet: PoetSettings | None
    limit: LimitSettings
    pack: PackSettings | None  # Only if a pair within the limit may not fit a pack.


def screen_pairs(table: pa.Table, tally: Tally, later: LaterSteps, **context: Any) -> pa.Table:
    trial, ids = Tally(tally.step), strings(table["id"])
    tokens = tokenize_pairs(table, trial, later.tokenize, **context)
    tokens = cut_to_shorter(tokens, trial, later.poet) if later.poet else tokens
    tokens = apply_limit(tokens, trial, later.limit)
    if later.pack:
        fill_packs(tokens, trial, later.pack)
    if later.limit.truncate and not later.poet:
        are_cut = [
            Spans.of(tokens[f"{side}_ids"]).sizes < numbers(tokens[f"{side}_uncut_length"])
            for side in SIDES
        ]
        level = strings(tokens["id"]).filter(np.all(are_cut, axis=0))
        table = with_column(table, ARE_CUT_ALIKE, mask_of(ids.is_in(level.implode())))

    lost = dropped_table([trial])
    reasons, details = (
        dict(zip(lost["id"].to_pylist(), lost[name].to_pylist(), strict=True))
        for name in ("reason", "detail")
    )
    reason_of = np.array(list(map(reasons.get, ids)), object)
    masks = {reason: reason_of == reason for reason in trial.sections["dropped"]}
    return tally.drop(table, masks, list(map(details.get, ids)))
