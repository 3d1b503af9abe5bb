"""Rows with one prompt and two replies are votes on one pair.

Reading drops a tie, but sends its key along to the pair's bucket, as a row with nothing else in it.
"""

import polars as pl
import pyarrow as pa

from prefdata.support.tally import Tally
from prefdata.table.schema import (
    ADDRESS_DIGITS,
    IS_TIE,
    ORDER,
    PAIR_KEY,
    TIE_VOTES,
    flagged,
    mask_of,
    with_column,
    without,
)


def with_ties_counted(table: pa.Table) -> pa.Table:
    """A bucket without the rows that stand for ties. Each pair has the number of its own."""
    if IS_TIE not in table.column_names:
        return table
    ties = pl.col(IS_TIE).sum().over(pl.col(PAIR_KEY).str.head(ADDRESS_DIGITS))
    counts = pl.DataFrame(table.select([PAIR_KEY, IS_TIE])).select(ties).to_series().to_arrow()
    return without(with_column(table, TIE_VOTES, counts).filter(~flagged(table, IS_TIE)), IS_TIE)


def drop_duplicates(table: pa.Table, tally: Tally) -> pa.Table:
    """Keep each pair once, with the label that over half of its rows give it, ties included."""
    names = [name for name in ("id", PAIR_KEY, ORDER, TIE_VOTES) if name in table.column_names]
    place = pl.col(ORDER).rank("ordinal")  # The copies that `sample` makes share their order.
    ties = pl.col(TIE_VOTES).fill_null(0) if TIE_VOTES in names else 0
    flags = (
        pl.DataFrame(table.select(names))
        .with_columns(place, wins=2 * pl.len().over("id") > pl.len().over(PAIR_KEY) + ties)
        .select(
            contradictory_labels=~pl.col("wins").any().over(PAIR_KEY),
            outvoted=~pl.col("wins"),
            duplicate=pl.col(ORDER) != pl.col(ORDER).min().over("id"),
        )
    )
    return without(tally.drop(table, {flag.name: mask_of(flag) for flag in flags}), TIE_VOTES)
