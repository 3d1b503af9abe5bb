"""A pipeline as a notebook or a prompt shows it."""

import dataclasses
import os
from typing import Any

import pyarrow as pa

from prefdata.documents.html import render_page
from prefdata.engine.plan import Plan, Step
from prefdata.support.terminal import one_line
from prefdata.table.schema import CONVERSATION_COLUMNS

_MOST_SOURCES, _MOST_COLUMNS, _CELL_WIDTH = 2, 16, 240
_SHOWN = ("part", "n", "measure")  # Of a step's context.


def outline(plan: Plan) -> str:
    """The inputs and the steps, with the settings that are not their defaults."""
    sources = list(map(_source_text, plan.sources[:_MOST_SOURCES]))
    sources += ["..."] if len(plan.sources) > _MOST_SOURCES else []
    start = f"read({', '.join(sources)})"
    if plan.parts:
        start = f"mix({one_line(', '.join(plan.part_names), 120)})"
    return " > ".join([start, *map(_step_text, plan.steps)])


def preview(title: str, rows: pa.Table | None, note: str) -> str:
    names = [] if rows is None else rows.column_names
    names = sorted(names, key=lambda name: name not in CONVERSATION_COLUMNS)[:_MOST_COLUMNS]
    shown = [] if rows is None else rows.select(names).to_pylist()
    cells = [[_lines(name, value) for name, value in row.items()] for row in shown]
    return render_page("exports/preview.jinja", title=title, names=names, rows=cells, note=note)


def _source_text(source: Any) -> str:
    is_name = isinstance(source, str | os.PathLike)
    return one_line(os.fspath(source), 80) if is_name else type(source).__name__


def _step_text(step: Step) -> str:
    fields = dataclasses.fields(step.settings) if step.settings else ()
    values = {
        f.name: value for f in fields if (value := getattr(step.settings, f.name)) != f.default
    }
    values |= {name: step.context[name] for name in _SHOWN if name in step.context}
    shown = [f"{name}={value!r}" for name, value in values.items()]
    if "tokenizer" in step.context:
        shown.insert(0, step.context["tokenizer"].name)
    if "condition" in step.context:
        shown.insert(0, str(step.context["condition"]))
    return step.name + (f"({one_line(', '.join(shown), 120)})" if shown else "")


def _lines(name: str, value: Any) -> list[str]:
    if name not in CONVERSATION_COLUMNS:
        return [one_line("" if value is None else str(value), _CELL_WIDTH // 4)]
    if len(value) == 1:
        return [one_line(value[0]["content"], _CELL_WIDTH)]
    return [one_line(f"{each['role']}: {each['content']}", _CELL_WIDTH // 2) for each in value]
