"""Add up measured pairs, bucket by bucket, in memory that does not grow with their number."""

from collections import Counter
from typing import Any

import numpy as np
import polars as pl

from prefdata.stats.intervals import CLUSTERS, share_and_interval
from prefdata.table.cells import cells_of
from prefdata.table.measures import measure_of, spans_of, strata_of

OUTCOMES = ("more", "equal", "fewer")


class Histogram:
    """Numbers that take few values, counted exactly."""

    def __init__(self) -> None:
        self.counts: Counter[float] = Counter()

    def add(self, values: pl.Series) -> None:
        self.counts.update(dict(values.drop_nulls().value_counts().iter_rows()))

    def quantile(self, share: float) -> float | None:
        """The least value that is no less than this share of them."""
        if not self.counts:
            return None
        values = sorted(self.counts)
        counts = [self.counts[value] for value in values]
        place = np.quantile(range(len(values)), share, weights=counts, method="inverted_cdf")
        return values[int(place)]


class Comparison:
    """How often the chosen side has more of something than the rejected, for each group."""

    def __init__(self, measure: str) -> None:
        self._gap = pl.col(f"chosen_{measure}") - pl.col(f"rejected_{measure}")
        self._counts: list[pl.DataFrame] = []

    def add(self, pairs: pl.DataFrame, group: pl.Expr) -> None:
        rows = pairs.filter(self._gap.is_not_null()).with_columns(group=group)
        outcomes = rows.select(
            "group",
            cluster=pl.col("prompt") % CLUSTERS,
            more=(self._gap > 0).cast(pl.Int64),
            equal=(self._gap == 0).cast(pl.Int64),
            fewer=(self._gap < 0).cast(pl.Int64),
            hits=(self._gap > 0) * pl.col("weight"),
            trials=(self._gap != 0) * pl.col("weight"),
        )
        self._counts = [pl.concat([*self._counts, outcomes]).group_by("group", "cluster").sum()]

    def of(self, group: str | None) -> dict[str, Any]:
        """`share` is `more` among the unequal pairs, by weight. `low` to `high` is its interval."""
        rows = self._counts[0].filter(pl.col("group").eq_missing(group)).sort("cluster")
        more, equal, fewer = (rows[name].to_numpy() for name in OUTCOMES)
        counts = {"more": int(more.sum()), "equal": int(equal.sum()), "fewer": int(fewer.sum())}
        weighted = (rows[name].to_numpy() for name in ("hits", "trials"))
        estimate = share_and_interval(counts["more"] + counts["fewer"], *weighted) or [None] * 3
        return counts | dict(zip(("share", "low", "high"), estimate, strict=True))


class Distribution:
    """All that is reported of one measure, over all pairs."""

    def __init__(self, measure: str) -> None:
        self._measure, self._columns = measure, (f"chosen_{measure}", f"rejected_{measure}")
        self._cells = np.zeros(3 * len(strata_of(measure)), np.int64)
        self._comparison, self._gaps = Comparison(measure), Histogram()
        self._totals = {"chosen_total": 0, "rejected_total": 0}

    def add(self, pairs: pl.DataFrame) -> None:
        chosen, rejected = pairs.select(self._columns).drop_nulls()
        self._comparison.add(pairs, pl.lit(None, pl.String))
        gaps = chosen - rejected
        self._gaps.add(gaps if gaps.dtype.is_integer() else gaps.round_sig_figs(3))
        cells = cells_of([gaps.to_numpy()], measure_of(self._measure).edges)
        self._cells += np.bincount(cells, minlength=len(self._cells))
        self._totals["chosen_total"] += chosen.to_numpy().sum().item()
        self._totals["rejected_total"] += rejected.to_numpy().sum().item()

    def to_json(self) -> dict[str, Any]:
        counts = self._cells.reshape(-1, 3)[1:].tolist()
        bins = [
            {"from": start, "to": end, "more": more, "fewer": fewer}
            for (start, end), (fewer, _, more) in zip(spans_of(self._measure), counts, strict=True)
        ]
        distribution = {"median_gap": self._gaps.quantile(0.5), "gaps": bins}
        return self._comparison.of(None) | self._totals | distribution
