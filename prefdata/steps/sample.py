"""Draw an exact number of pairs, or of each source's."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from prefdata.errors import require
from prefdata.formats.sets import SOURCE
from prefdata.steps.groups import MAX_GROUPS, group_values
from prefdata.steps.quotas import pack_draws, ranks_within, spread
from prefdata.steps.settings import SampleSettings
from prefdata.support.draws import uniform
from prefdata.support.spans import Floats, Ints
from prefdata.support.tally import Tally
from prefdata.table.other_columns import free_name
from prefdata.table.schema import with_column

MAX_COPIES = 100
OF_SOURCE = "source "  # Starts the name of a figure that counts one source's pairs.
Summary = tuple[list[tuple[str | None, int]], str]  # Each source's pairs, and the packed draws.


def name_source(table: pa.Table, tally: Tally, *, source: str, is_weighted: bool) -> pa.Table:
    """The last step of each part of a mix. `is_weighted` if any of the parts is."""
    if SOURCE in (names := table.column_names):
        table = table.rename_columns({SOURCE: free_name(SOURCE, names, {SOURCE})})
        tally.count("changed", "column_source_became_source_source", len(table))
    if is_weighted and "weight" not in names:
        table = with_column(table, "weight", np.ones(len(table)))
    return tally_sources(with_column(table, SOURCE, pa.repeat(source, len(table))), tally)


def tally_sources(table: pa.Table, tally: Tally) -> pa.Table:
    """For the account. Pairs that Rc-BT or LIFT made count too."""
    names, source_of_row = group_values(table, SOURCE)
    for name, count in zip(names, np.bincount(source_of_row), strict=True):
        tally.count("figures", f"{OF_SOURCE}{name}", count)
    return table


def count_sources(table: pa.Table, settings: SampleSettings) -> Summary:
    names, source_of_row, draws = _sources(table, settings)
    counts = np.bincount(source_of_row, minlength=len(names)).tolist()
    held = [(name, count) for name, count in zip(names, counts, strict=True) if count]
    return held, pack_draws(source_of_row, draws)


def share_sample(parts: Sequence[Summary], settings: SampleSettings) -> list[dict[str, Any]]:
    held = sum((Counter(dict(counts)) for counts, _ in parts), Counter[str | None]())
    counted = ((dict(counts), draws) for counts, draws in parts)
    return [{"quotas": own} for own in spread(counted, held, _wanted(held, settings))]


def take_sample(
    table: pa.Table, tally: Tally, settings: SampleSettings, *, quotas: Mapping[str | None, int]
) -> pa.Table:
    """No pair of a source is taken a second time before each has been taken once."""
    names, source_of_row, draws = _sources(table, settings)
    wanted = np.array([quotas.get(name, 0) for name in names], np.int64)
    copies, left = np.divmod(wanted[source_of_row], np.bincount(source_of_row)[source_of_row])
    copies += ranks_within(source_of_row, draws) < left
    drawn = pl.DataFrame({"id": table["id"], "source": source_of_row}).filter(copies > 0).unique()
    tally.count("figures", "drawn_from_two_sources", len(drawn) - drawn["id"].n_unique())
    # In rounds: neighbours with one id would be taken for a pair and those made from it.
    again = [table.filter(copies > round) for round in range(1, copies.max(initial=0))]
    tally.count("added", "repeated", sum(map(len, again)))
    table = pa.concat_tables([tally.drop(table, {"not_in_the_sample": copies == 0}), *again])
    return tally_sources(table, tally) if settings.shares else table


def _sources(table: pa.Table, settings: SampleSettings) -> tuple[list[str | None], Ints, Floats]:
    """The sources' names, and each row's source and draw."""
    names, source_of_row = group_values(table, SOURCE if settings.shares else None)
    require(len(names) <= MAX_GROUPS, f"The column `{SOURCE}` has over {MAX_GROUPS:,} values.")
    # By source too, or a pair that is in two would be drawn from both or from neither.
    rows = zip(table["id"].to_pylist(), source_of_row.tolist(), strict=True)
    keys = (f"{id} {names[source]}" for id, source in rows)
    return names, source_of_row, uniform(keys, settings.seed, "sample")


def _wanted(held: Counter[str | None], settings: SampleSettings) -> dict[str | None, int]:
    """Each source's number of pairs. What rounding leaves goes to the largest remainders."""
    given: Mapping[Any, float] = settings.shares or {None: 1}
    unshared = sorted(map(repr, held.keys() - given.keys()))
    require(
        not unshared,
        f"No share is given for the source {', '.join(unshared[:10])}, only for "
        f"{', '.join(map(repr, given))}. Give each one a share; 0 leaves it out.",
    )
    exact = {name: Fraction(share).limit_denominator(10**6) for name, share in given.items()}
    shares = {name: share / sum(exact.values()) for name, share in exact.items()}
    sizes = [held[name] / share for name, share in shares.items() if share]
    most = math.floor(min(sizes))
    size = int(settings.size or (math.ceil(max(sizes)) if settings.repeat else most))
    wanted = {name: math.floor(share * size) for name, share in shares.items()}
    by_remainder = sorted(shares, key=lambda name: wanted[name] - shares[name] * size)
    for name in by_remainder[: size - sum(wanted.values())]:
        wanted[name] += 1
    for name, count in wanted.items():
        subject = "The data" if name is None else f"The source {name!r}"
        require(
            held[name] or not shares[name],
            f"{subject} has no pairs left. Check its name and input, and what earlier steps drop.",
        )
        problem = f"{subject} has {held[name]:,} pairs, and {count:,} are asked of it."
        require(
            count <= held[name] or settings.repeat,
            f"{problem} Lower the size to {most:,}, or allow copies with --repeat.",
        )
        require(
            count <= MAX_COPIES * held[name],
            f"{problem} No pair is repeated over {MAX_COPIES} times. Lower the size or its share.",
        )
    return wanted
