"""Bootstrap intervals. Every figure is a function of sums, so a resample reads no rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import Any

import numpy as np
import polars as pl

from prefdata.stats.intervals import radius_over_seeds
from prefdata.stats.parts import Rows
from prefdata.support.spans import Floats

RESAMPLES = 1000
# Beyond this many prompts, fixed groups of them are resampled, which gives the same spread.
_MOST_BLOCKS = 2000
_FEWEST_BLOCKS = 5  # With fewer, an interval would only look narrow.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Estimate:
    samples: Floats  # The figure on the data itself, and then on each resample.
    rows: int
    blocks: int
    seeds: tuple[Sequence[float], ...] = ()  # Each seed's figure, for each pooled model in it.
    bounds: tuple[int, int] | None = None  # As of a share or a correlation.

    @property
    def value(self) -> float:
        return float(self.samples[0])

    def having(self, samples: Floats) -> "Estimate":
        return Estimate(samples, self.rows, self.blocks)

    def as_a_share(self) -> "Estimate":
        return replace(self, bounds=(0, 1))

    def interval(self, tail: float = 0.025) -> tuple[float, float] | None:
        others, units = self.samples[1:][np.isfinite(self.samples[1:])], min(self.rows, self.blocks)
        if units < _FEWEST_BLOCKS or not len(others):
            return None
        if self.seeds:
            radius = radius_over_seeds(float(others.var()), self.seeds, tail)
            low, high = self.value - radius, self.value + radius
        else:
            low, high = np.quantile(others, [tail, 1 - tail]).tolist()
        least, most = self.bounds or (-np.inf, np.inf)
        if high - low > _ROUNDING * max(1, abs(high)):
            return max(low, least), min(high, most)
        if not self.bounds:
            return None
        # All rows agree, so every resample does. Wilson's bound says how many others might not.
        unseen = 1 / (1 + units / NormalDist().inv_cdf(tail) ** 2)
        return low - unseen * (low - least), high + unseen * (most - high)

    def less(self, other: "Estimate") -> "Estimate | None":
        """The paired difference, where there is one."""
        width = self.bounds[1] - self.bounds[0] if self.bounds else 0
        samples, bounds = self.samples - other.samples, self.bounds and (-width, width)
        difference = replace(self, samples=samples, seeds=self.seeds + other.seeds, bounds=bounds)
        return difference if np.isfinite(samples[0]) else None

    def pooled_with(self, others: Sequence["Estimate"]) -> "Estimate":
        """The mean with the same figure of other seeds."""
        samples = np.array([each.samples for each in (self, *others)])
        seeds = (samples[:, 0].tolist(),) if np.isfinite(samples[:, 0]).all() else ()
        return replace(self, samples=samples.mean(axis=0), seeds=seeds)

    def to_json(self) -> dict[str, Any]:
        low, high = self.interval() or (None, None)
        known = self.value if np.isfinite(self.value) else None
        seeds = {"seeds": self.seeds[0]} if len(self.seeds) == 1 else {}
        return {"value": known, "low": low, "high": high, "rows": self.rows} | seeds


@dataclass(frozen=True)
class _Lowest(Estimate):
    """A minimum's own resamples lie too low, so they give it no interval and no difference."""

    parts: Sequence[Estimate] = ()

    def as_a_share(self) -> Estimate:
        return lowest([part.as_a_share() for part in self.parts])

    def interval(self, tail: float = 0.025) -> tuple[float, float] | None:
        # Bonferroni: where all the parts' intervals hold at once, so does this.
        known = [found for part in self.parts if (found := part.interval(tail / len(self.parts)))]
        if len(known) < len(self.parts):
            return None
        return min(low for low, _ in known), min(high for _, high in known)

    def less(self, other: Estimate) -> None:
        return None

    def pooled_with(self, others: Sequence[Any]) -> Estimate:
        by_part = zip(self.parts, *(each.parts for each in others), strict=True)
        return lowest([first.pooled_with(rest) for first, *rest in by_part])


def lowest(parts: Sequence[Estimate]) -> Estimate:
    return _Lowest(**vars(min(parts, key=lambda part: part.value)), parts=parts)


@dataclass(frozen=True)
class Totals:
    """Sums of some columns, and of `rows`, in each cell."""

    _weights: Floats
    _by_block: dict[str, Floats]  # [blocks, cells]

    def __getitem__(self, column: str) -> Floats:
        """[1 + resamples, cells]."""
        return np.asarray(self._weights @ self._by_block[column])

    def estimate(self, samples: Floats, cells: Any = slice(None)) -> Estimate:
        """A figure that rests on the rows of these cells."""
        rows = self._by_block["rows"][:, cells]
        return Estimate(samples, int(rows.sum()), int(np.count_nonzero(rows.sum(axis=1))))

    def means(self, column: str) -> list[Estimate]:
        means = ratio(self[column], self["rows"])
        return [self.estimate(samples, [cell]) for cell, samples in enumerate(means.T)]


class Resampler:
    """One set of resamples of the prompts, which all figures and models share."""

    def __init__(self, prompt_ids: pl.Series | None, seed: int) -> None:
        """With too many prompts to list, each one's hash decides its group."""
        self._prompts = None if prompt_ids is None else prompt_ids.unique().sort()
        count = _MOST_BLOCKS if self._prompts is None else max(1, len(self._prompts))
        self._count, self._seed = min(count, _MOST_BLOCKS), seed % 2**64
        random = np.random.default_rng(self._seed)
        self._blocks = random.permutation(count) % self._count
        draws = random.multinomial(self._count, np.full(self._count, 1 / self._count), RESAMPLES)
        self._weights = np.vstack([np.ones(self._count), draws])

    def with_blocks(self, rows: pl.DataFrame) -> pl.DataFrame:
        """The rows with `block` in place of `prompt_id`."""
        prompts = rows["prompt_id"]
        if self._prompts is None:
            places = prompts.hash(self._seed) % self._count
        else:
            places = self._prompts.search_sorted(prompts)
        return rows.drop("prompt_id").with_columns(block=self._blocks[places.to_numpy()])

    def totals(self, frames: Iterable[pl.DataFrame], cells: int = 1) -> Totals:
        """Each frame has `block`, `cell` if there are several, and the columns to add up."""
        sums: dict[str, Any] = {}
        for frame in frames:
            cell = frame["cell"].to_numpy().astype(np.int64) if "cell" in frame else 0
            places = frame["block"].to_numpy() * cells + cell
            columns = frame.drop("block", "cell", strict=False).cast(pl.Float64)
            for name, values in {"rows": None, **{c.name: c.to_numpy() for c in columns}}.items():
                own = np.bincount(places, values, self._count * cells).reshape(self._count, cells)
                sums[name] = sums.get(name, 0.0) + own
        return Totals(self._weights, sums)

    def mean(self, rows: Rows, value: pl.Expr | str) -> Estimate:
        return self.totals(rows.frames("block", value=value)).means("value")[0]

    def means_by(self, rows: Rows, column: str, value: pl.Expr | str) -> dict[Any, Estimate]:
        """In the order of the column's values."""
        if not (keys := rows.distinct(column)):
            return {}
        cell = pl.col(column).replace_strict(keys, range(len(keys)), return_dtype=pl.Int64)
        totals = self.totals(rows.frames("block", cell=cell, value=value), len(keys))
        return dict(zip(keys, totals.means("value"), strict=True))


def ratio(above: Floats, below: Floats) -> Floats:
    """Not a number where a resample has none of the rows."""
    unknown = np.full(np.shape(above), np.nan)
    return np.asarray(np.divide(above, below, out=unknown, where=below > 0))


@dataclass
class Figures:
    metrics: dict[str, Estimate] = field(default_factory=dict)
    curves: dict[str, list[tuple[float | str, Estimate]]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
