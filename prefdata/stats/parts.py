"""Scores on disk, in parts that each hold all the rows of their pairs. One is loaded at a time."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

PART_ROWS = 400_000


class Spill:
    """Takes rows in any order, and gives them back by `id`, in that order within each part."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._names = folder, itertools.count()
        self._files: list[Path] = []
        self._rows = 0
        self._kinds: dict[str, pl.DataType] = {}

    @property
    def part_count(self) -> int:
        return max(1, math.ceil(self._rows / PART_ROWS))

    def add(self, rows: pl.DataFrame) -> None:
        self._rows += len(rows)
        filled = (
            column for column in rows if column.null_count() < len(rows) or column.name == "id"
        )
        rows = pl.DataFrame(list(filled))
        self._kinds |= rows.schema
        self._files.append(self._write(rows))

    def parts(self, empty: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """Each has the columns of `empty`, and any other that a row fills."""
        empty = pl.DataFrame(schema=self._kinds | empty.schema)
        by_part: list[list[Path]] = [[] for _ in range(self.part_count)]
        for file in self._files:
            rows = self._take(file).with_columns(part=pl.col("id").hash() % len(by_part))
            for (part,), own in rows.partition_by("part", as_dict=True, include_key=False).items():
                by_part[part].append(self._write(own))
        for files in by_part:
            yield pl.concat([empty, *map(self._take, files)], how="diagonal_relaxed", rechunk=True)

    def keep(self, rows: pl.DataFrame) -> pl.LazyFrame:
        return rows.lazy() if self.part_count == 1 else pl.scan_ipc(self._write(rows), glob=False)

    def _write(self, rows: pl.DataFrame) -> Path:
        file = self._folder / f"{next(self._names)}.arrow"
        rows.write_ipc(file, compression="lz4")
        return file

    def _take(self, file: Path) -> pl.DataFrame:
        rows = pl.read_ipc(file.read_bytes())
        file.unlink()
        return rows


@dataclass(frozen=True)
class Rows:
    parts: list[pl.LazyFrame]

    @property
    def columns(self) -> list[str]:
        return self.parts[0].collect_schema().names()

    def each(self, change: Callable[[pl.LazyFrame], pl.LazyFrame]) -> "Rows":
        return Rows(list(map(change, self.parts)))

    def where(self, *conditions: pl.Expr | str, **equal: Any) -> "Rows":
        return self.each(lambda part: part.filter(*conditions, **equal))

    def frames(self, *columns: pl.Expr | str, **named: pl.Expr | str) -> Iterator[pl.DataFrame]:
        return (part.select(*columns, **named).collect() for part in self.parts)

    def sum(self, value: pl.Expr) -> Any:
        # Not in the query, whose threads would add in another order each time.
        return sum(frame.to_series().rechunk().sum() for frame in self.frames(value))

    def distinct(self, column: str) -> list[Any]:
        found = pl.concat(self.frames(pl.col(column).unique()))
        return found[column].unique().sort().to_list()
