"""Learn from a file's first rows how to read it, and refuse it early if none of them fits."""

import os
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from prefdata.errors import PrefdataError, require
from prefdata.sources import columnar
from prefdata.sources.layouts import LAYOUTS, Binding, bind, find_column, plain_name
from prefdata.sources.layouts.base import FileHabits, Row
from prefdata.sources.layouts.prompts import PROMPT_NAMES
from prefdata.sources.messages import is_saved_messages, is_transcript
from prefdata.sources.options import BadRow, ReadOptions
from prefdata.sources.rows import source_rows

_SAMPLE_ROWS = 100


@dataclass(frozen=True)
class Survey:
    layout: str | None = None
    columns: tuple[tuple[str, str], ...] = ()
    habits: FileHabits = FileHabits()  # noqa: RUF009
    mapped_roles: tuple[str, ...] = ()  # The user's mappings that name a column of this file.
    may_be_columnar: bool = False
    warning: str | None = None

    @property
    def needs_whole_file(self) -> bool:
        return self.layout in LAYOUTS and LAYOUTS[self.layout].join is not None


def survey(name: str, kind: str, batch: pa.RecordBatch, options: ReadOptions) -> Survey:
    repeated = {column for column in batch.schema.names if batch.schema.names.count(column) > 1}
    require(not repeated, f"{name} has the column {min(repeated, default='')!r} twice. Rename one.")
    rows = source_rows(batch.slice(0, _SAMPLE_ROWS))
    records = [(row.line, row.record) for row in rows if isinstance(row.record, dict)]
    bound: list[tuple[dict[str, Any], Binding]] = []
    problems = []
    for line, record in records:
        try:
            bound.append((record, bind(tuple(record), options)))
        except BadRow as error:
            problems.append(f"{name}{f', line {line}' if line else ''}: {error}.")
    if not bound:
        require(not problems, problems[0] if problems else "")
        return Survey()  # No row parses, and reading will say why.

    first, binding = bound[0]
    habits = FileHabits(
        has_prompt=any("prompt" in binding.paths for _, binding in bound),
        saved_as_text=tuple(c for c in first if kind == "csv" or _holds_saved_messages(c, bound)),
    )
    sample = [Row(record, b.paths, habits, options) for record, b in bound if b is binding]
    _refuse_single_responses(name, binding, sample)
    if binding.layout.name in ("pairs", "winner") and not habits.has_prompt:
        _refuse_unnamed_prompt(name, binding, sample)
    return Survey(
        layout=binding.layout.name,
        columns=tuple(
            (role, ".".join(path)) for role, path in binding.paths.items() if len(path) == 1
        ),
        habits=habits,
        mapped_roles=tuple(role for role, column in options.columns if find_column(column, first)),
        may_be_columnar=columnar.fits(binding)
        and not habits.saved_as_text
        and not is_transcript(sample[0].get("chosen")),
        warning=_unused_prompt_warning(name, binding, sample),
    )


def _holds_saved_messages(column: str, bound: list[tuple[dict[str, Any], Binding]]) -> bool:
    values = [record[column] for record, _ in bound if record.get(column)]
    return bool(values) and all(map(is_saved_messages, values))


def _is_prose(value: Any) -> bool:
    return isinstance(value, str) and (" " in value.strip() or not value.isascii())


def _refuse_single_responses(name: str, binding: Binding, sample: list[Row]) -> None:
    if binding.layout.name == "ranked":
        values = (row.record[row.paths["responses"][0]] for row in sample)
        require(
            any(not isinstance(value, str) or value.lstrip()[:1] in "[{" for value in values),
            f"{name}: {sample[0].name('responses')} holds one response to a row, as in data for "
            "fine-tuning. prefdata needs two responses to one prompt, and which is better.",
        )


def _refuse_unnamed_prompt(name: str, binding: Binding, sample: list[Row]) -> None:
    """Plain texts that share no opening, beside a column of prose: that column is the prompt."""
    roles = (
        ("chosen", "rejected") if binding.layout.name == "pairs" else ("response_a", "response_b")
    )
    sides = [[row.record[row.paths[role][0]] for role in roles] for row in sample]
    plain = [
        s
        for s in sides
        if all(isinstance(t, str) and not is_transcript(t) and not is_saved_messages(t) for t in s)
    ]
    unshared = sum(len(os.path.commonprefix(texts).split()) < 2 for texts in plain)
    prose = [c for c in binding.riders if any(_is_prose(row.record[c]) for row in sample)]
    if prose and unshared > len(sample) / 5:
        raise PrefdataError(
            f"{name}: no column is named as a prompt, and the responses do not start with one. "
            f"If {prose[0]!r} holds it, pass --column prompt={prose[0]}."
        )


def _unused_prompt_warning(name: str, binding: Binding, sample: list[Row]) -> str | None:
    for column in binding.riders:
        if plain_name(column) in PROMPT_NAMES and "prompt" in binding.paths:
            pairs = ((row.record[column], row.record[row.paths["prompt"][0]]) for row in sample)
            if any(_is_prose(text) and text not in str(prompt) for text, prompt in pairs):
                return (
                    f"{name}: the prompt is {sample[0].name('prompt')}, and `{column}` is not "
                    f"part of it. To add that after the prompt, pass --column input={column}"
                )
    return None
