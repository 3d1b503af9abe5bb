"""`chosen_score` and `rejected_score`, and the lead by which cleaning finds equal scores."""

import contextlib
from collections.abc import Collection

import numpy as np
import pyarrow as pa

from prefdata.io.fields import Field
from prefdata.io.limits import BadRow
from prefdata.layouts import bind
from prefdata.layouts.base import SCORE_ROLES, Conventions, Row
from prefdata.layouts.chosen_rejected import scores_of
from prefdata.layouts.options import ReadOptions
from prefdata.support.spans import Floats
from prefdata.table.schema import SCORE_LEAD, with_column


def as_columns(scores: Floats) -> dict[str, pa.Array]:
    return {n: pa.array(own, from_pandas=True) for n, own in zip(SCORE_ROLES, scores, strict=True)}


def leads_of(scores: Floats) -> pa.Array:
    with np.errstate(invalid="ignore"):
        return pa.array(np.where(scores[0] == scores[1], 0, scores[0] - scores[1]))


def with_score_leads(pairs: pa.Table, options: ReadOptions) -> pa.Table:
    """For pairs that have been read: from their columns as they are now."""
    fields = _fields(pairs.column_names, options)
    return with_column(pairs, SCORE_LEAD, leads_of(_scores_in(pairs, fields, options)))


def with_scores_renewed(
    pairs: pa.Table, options: ReadOptions, changed: Collection[str]
) -> pa.Table:
    """After a map, which may have set the scores or the columns that they were read from."""
    if any(role in changed for role in SCORE_ROLES):
        return with_score_leads(pairs, ReadOptions())
    sources = _fields([name for name in pairs.column_names if name not in SCORE_ROLES], options)
    if not any(field.column in changed for field in sources.values()):
        return pairs
    scores = _scores_in(pairs, sources, options)
    if np.isnan(scores).all() or options.for_scoring:
        return with_score_leads(pairs, options)
    for name, column in as_columns(scores).items():
        pairs = with_column(pairs, name, column)
    return with_column(pairs, SCORE_LEAD, leads_of(scores))


def _fields(columns: list[str], options: ReadOptions) -> dict[str, Field]:
    named = tuple(each for each in options.columns if each[0] in SCORE_ROLES)
    fields = bind(tuple(columns), ReadOptions("pairs", named)).fields
    return {role: field for role, field in fields.items() if role in SCORE_ROLES}


def _scores_in(pairs: pa.Table, fields: dict[str, Field], options: ReadOptions) -> Floats:
    columns = sorted({field.column for field in fields.values()})
    scores = np.full((len(SCORE_ROLES), len(pairs)), np.nan)
    for row, record in enumerate(pairs.select(columns).to_pylist() if columns else ()):
        with contextlib.suppress(BadRow):  # A cell that is no number is no score.
            scores[:, row] = scores_of(Row(record, fields, Conventions(), options)) or np.nan
    return scores
