"""What one step did to its rows. Nothing is dropped or changed except through here."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from prefdata.support.spans import Mask

# The columns that say where a row came from.
FILE, LINE, ROW = "__file", "__line", "__row"
CONVERSATION_COLUMNS = ("prompt", "chosen", "rejected")
MESSAGES = pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))

DROPPED_SCHEMA = pa.schema(
    [
        ("file", pa.string()),
        ("line", pa.int64()),
        ("row", pa.int64()),
        ("id", pa.string()),
        ("kind", pa.string()),
        ("split", pa.string()),
        ("step", pa.string()),
        ("reason", pa.string()),
        ("detail", pa.string()),
        ("text", pa.string()),  # Of a row that gave no pair.
        *((name, MESSAGES) for name in CONVERSATION_COLUMNS),
    ]
)

# in + added - dropped - set_aside = out. The rest is for information.
SECTIONS = ("dropped", "set_aside", "added", "skipped", "changed", "figures")


@dataclass
class Tally:
    step: str
    split: str = "all"
    rows_in: int = 0
    rows_out: int = 0
    sections: dict[str, Counter[str]] = field(
        default_factory=lambda: {name: Counter() for name in SECTIONS}
    )
    dropped_rows: list[pa.Table] = field(default_factory=list)
    aside: dict[str, Mask] = field(default_factory=dict)
    # Why the step was slow, and how much: a job says so if its tasks' amounts add up to 1. That
    # can depend on what a worker has cached, so no output holds it.
    slow: dict[str, float] = field(default_factory=dict)

    def count(self, section: str, name: str, amount: Any = 1) -> None:
        if amount:
            self.sections[section][name] += int(amount)

    def drop(
        self, table: pa.Table, reasons: Mapping[str, Mask], details: Sequence[str | None] = ()
    ) -> pa.Table:
        """Remove the rows that any mask marks, each under the first reason that applies."""
        keep = self.record_all(table, reasons, details)
        return table if keep.all() else table.filter(keep)

    def record_all(
        self, table: pa.Table, reasons: Mapping[str, Mask], details: Sequence[str | None] = ()
    ) -> Mask:
        """Count them as dropped, and return a mask of the others."""
        keep = np.ones(len(table), bool)
        sources = {"file": FILE, "line": LINE, "row": ROW}
        sources |= {name: name for name in ("id", "kind", *CONVERSATION_COLUMNS)}
        for reason, mask in reasons.items():
            rows = np.flatnonzero(mask & keep)
            if len(rows):
                keep[rows] = False
                known = {
                    n: table[c].take(rows) for n, c in sources.items() if c in table.schema.names
                }
                if details:
                    known["detail"] = [details[row] for row in rows.tolist()]
                self.record(reason, len(rows), known)
        return keep

    def record(self, reason: str, count: int, known: Mapping[str, Any]) -> None:
        """Count `count` dropped rows, and keep the columns of `DROPPED_SCHEMA` that are known."""
        self.count("dropped", reason, count)
        constants = {"split": self.split, "step": self.step, "reason": reason}
        columns = [
            known.get(
                column.name, pa.repeat(pa.scalar(constants.get(column.name), column.type), count)
            )
            for column in DROPPED_SCHEMA
        ]
        self.dropped_rows.append(pa.table(columns, schema=DROPPED_SCHEMA))

    def set_aside(self, part: str, rows: Mask) -> None:
        """Note rows of the step's input that a branch may take."""
        self.aside[part] = rows
        self.count("set_aside", part, rows.sum())

    def skip(self, candidates: Mask, reasons: Mapping[str, Mask]) -> Mask:
        """Count the candidates that a step leaves as they are, and return the others."""
        for reason, mask in reasons.items():
            self.count("skipped", reason, (candidates & mask).sum())
            candidates = candidates & ~mask
        return candidates

    def to_json(self) -> dict[str, Any]:
        total = {name: section.total() for name, section in self.sections.items()}
        if self.rows_in + total["added"] - total["dropped"] - total["set_aside"] != self.rows_out:
            raise RuntimeError(f"The step {self.step!r} lost count of its rows: {self.sections}")
        sections = {name: dict(sorted(counts.items())) for name, counts in self.sections.items()}
        head = {"step": self.step, "split": self.split, "in": self.rows_in, "out": self.rows_out}
        return head | sections


def place_of(table: pa.Table, row: Any) -> str:
    """Where a row came from, for a message."""
    known = table.select([name for name in (FILE, LINE, ROW) if name in table.column_names])
    (place,) = known.slice(row, 1).to_pylist() if known.num_columns else [{}]
    where = f"line {place[LINE]}" if place.get(LINE) else f"row {place.get(ROW, row + 1)}"
    return f"{place.get(FILE, 'The table')}, {where}"


def add_up(counts_by_task: Iterable[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """Sum the counts of tasks that ran the same steps."""
    totals = []
    for same_step in zip(*counts_by_task, strict=True):
        total = Tally(same_step[0]["step"], same_step[0]["split"])
        for counts in same_step:
            total.rows_in += counts["in"]
            total.rows_out += counts["out"]
            for name in SECTIONS:
                total.sections[name].update(counts[name])
        totals.append(total.to_json())
    return totals


def dropped_table(tallies: Iterable[Tally]) -> pa.Table:
    tables = [table for tally in tallies for table in tally.dropped_rows]
    return pa.concat_tables([DROPPED_SCHEMA.empty_table(), *tables])
