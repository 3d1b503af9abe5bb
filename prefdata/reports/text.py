"""The report in a terminal."""

import sys
from typing import TextIO

from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from prefdata.reports.catalogue import ReportJson
from prefdata.reports.tables import Cell, Table, metric_tables, verdicts
from prefdata.support.terminal import unbroken

_STYLES = {"longer": "bold red", "shorter": "bold red", "little": "bold green"}
_PIPED_WIDTH = 160


def print_report(report: ReportJson, file: TextIO | None = None) -> None:
    width = None if (file or sys.stdout).isatty() else _PIPED_WIDTH
    console = Console(file=file, width=width, force_jupyter=False)
    for verdict in verdicts(report):
        console.print(
            _text(f"{verdict.model}: {verdict.headline}", _STYLES.get(verdict.bias, "bold"))
        )
        console.print(Text(f"  {verdict.quality}\n  {verdict.explanation}"))
        for bias, sentence in verdict.styles:
            console.print(Text("  ") + _text(sentence, "bold red" * (bias in ("more", "fewer"))))
        console.print()
    tables = metric_tables(report)
    for table in tables.values():
        console.print(_text(table.title + f" ({table.context})" * bool(table.context), "bold"))
        console.print(_grid(table))
        console.print()
    for run, curves in report["training"].items():
        ends = [f"{n} {p[0]['value']:.3f} to {p[-1]['value']:.3f}" for n, p in curves.items()]
        console.print(_text(f"Training of {run}: {'; '.join(ends) or 'no steps yet'}"), end="\n\n")
    if tables:
        console.print(
            _text(
                "Brackets hold 95% intervals. A second line is the difference from the first "
                "model, with * where its interval leaves out zero.",
                "dim",
            )
        )
    for note in report["notes"]:
        console.print(_text(f"Note: {note}"))


def _grid(table: Table) -> Grid:
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    grid.add_column("", overflow="fold")
    for column in (*table.columns, "Rows"):
        grid.add_column(_text(column), justify="right", overflow="fold")
    for line in table.lines:
        grid.add_row(_text(line.metric.title), *map(_cell, line.cells), f"{line.rows:,}")
    return grid


def _cell(cell: Cell) -> Text:
    text = Text.assemble(cell.value, (f" {cell.interval}" * bool(cell.interval), "dim"))
    if cell.difference:
        text.append(f"\n{'* ' * cell.differs}{cell.difference}", "" if cell.differs else "dim")
    return text


def _text(text: str, style: str = "") -> Text:
    return Text(unbroken(text), style)
