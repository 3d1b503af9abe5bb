"""Read a report's files, and line their rows up."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from prefdata.errors import PrefdataError, require
from prefdata.formats.results import (
    COLUMNS,
    GENERATED,
    SIGNS,
    Results,
    read_results_in_parts,
    results_of,
)
from prefdata.formats.sets import EvalSetFile, header_of
from prefdata.reports import checking
from prefdata.reports.checking import checked_rows, no_rows
from prefdata.reports.matching import LineUp
from prefdata.reports.plain_scores import holds_plain_scores, plain_scores
from prefdata.reports.reply_styles import with_shared_measures
from prefdata.sources.inputs import is_data, table_of
from prefdata.sources.peek import first_record
from prefdata.stats.parts import Rows, Spill
from prefdata.stats.resampling import Resampler

_METRICS = "metrics.jsonl"
_DONE_WITH = ("key", "skipped", "format_version", "evalset", "ending")


@dataclass
class Inputs:
    """Each frame has all the columns of its kind, only usable rows, and models in the order given.

    `context` says what a figure is relative to. Only models in one context are compared.
    In `pairs`, `is_common` marks the unchanged pairs that all of those models scored.
    """

    pairs: Rows
    scored: list[tuple[str, str]]  # Each model and set in `pairs`, in the order given.
    replies: pl.DataFrame  # Of policies, with a reward model's scores.
    generations: pl.DataFrame
    verdicts: pl.DataFrame
    runs: dict[str, list[dict[str, Any]]]
    resampler: Resampler
    notes: list[str]
    self_labelled: list[str]  # Added scorers that agree with every label.


def read_inputs(files: Sequence[tuple[str | None, Any]], seed: int, scratch: Path) -> Inputs:
    """Each file comes with the name to give its model, or None to keep its own."""
    evalsets, results, runs = [], [], {}
    for name, path in files:
        if not isinstance(path, str | os.PathLike):
            results.append((name, path))
        elif Path(path).is_dir() or Path(path).name == _METRICS:
            metrics = Path(path) / _METRICS if Path(path).is_dir() else Path(path)
            runs[name or str(metrics.parent)] = _read_metrics(metrics)
        elif header_of(path) and not SIGNS.keys() & (file := EvalSetFile(path)).schema.names:
            evalsets.append(pl.DataFrame(file.facts()).with_columns(evalset=pl.lit(file.name)))
        else:
            results.append((name, path))
    require(
        results or runs,
        "There is nothing to report. Name files of scores, generations or verdicts, or a run: "
        "`prefdata-train score` makes scores from an evaluation set.",
    )
    facts = None
    if evalsets:
        facts = pl.concat(evalsets, how="diagonal_relaxed").unique("key", keep="first")

    notes: list[str] = []
    self_labelled: list[str] = []
    line_ups, spill = {kind: LineUp(kind) for kind in COLUMNS}, Spill(scratch)
    held = {kind: [line_up.identified(no_rows(kind))] for kind, line_up in line_ups.items()}
    for number, (name, source) in enumerate(results, 1):
        label = name or ("scores" if len(results) == 1 else f"scores {number}")
        found = _results_in(source, label, bool(evalsets), notes, self_labelled)
        for kind, rows in checked_rows(found, name, facts, notes):
            (spill.add if kind == "scores" else held[kind].append)(line_ups[kind].identified(rows))
    generations, verdicts = (
        line_ups[kind].lined_up(pl.concat(held[kind], how="diagonal_relaxed"))
        for kind in ("generations", "verdicts")
    )
    generations = with_shared_measures(generations, notes)
    parts: Iterable[pl.DataFrame] = map(line_ups["scores"].lined_up, spill.parts(held["scores"][0]))
    prompts = None
    if spill.part_count == 1:
        parts = list(parts)
        prompts = pl.concat([frame["prompt_id"] for frame in (*parts, generations, verdicts)])
    resampler = Resampler(prompts, seed)

    def final(rows: pl.DataFrame) -> pl.DataFrame:
        return resampler.with_blocks(rows).drop(_DONE_WITH, strict=False)

    pairs, replies = [], []
    for part in map(final, parts):
        replies.append(part.filter(set=GENERATED))
        # Sets meet on `id`, and numbers join faster.
        part = part.filter(pl.col("set") != GENERATED).with_columns(pl.col("id").hash())
        pairs.append(spill.keep(part))
    notes += [note for line_up in line_ups.values() for note in line_up.notes()]
    entries = list(line_ups["scores"].entries)
    scored = [(model, name) for model, _, name in entries if name != GENERATED]
    in_order = [
        part.filter(model=model, context=context)
        for model, context, name in entries
        for part in replies * (name == GENERATED)
    ]
    frames = (pl.concat([replies[0].clear(), *in_order]), final(generations), final(verdicts))
    return Inputs(Rows(pairs), scored, *frames, runs, resampler, notes, self_labelled)


def _results_in(
    source: Any, label: str, has_sets: bool, notes: list[str], self_labelled: list[str]
) -> Iterable[Results]:
    """`label` stands for the name of what is no file."""
    is_file = isinstance(source, str | os.PathLike)
    if not is_data(source) or holds_plain_scores(first_record(source), has_sets):
        return plain_scores(source, os.fspath(source) if is_file else label, notes, self_labelled)
    if is_file:
        return read_results_in_parts(source, checking.ROWS_AT_ONCE)
    return [results_of(label, table_of(source))]


def _read_metrics(path: Path) -> list[dict[str, Any]]:
    require(path.is_file(), f"There is no {path}. Name a run's folder, or a file of results.")
    *lines, _ = path.read_bytes().split(b"\n")  # A run in progress may be writing the last.
    try:
        rows = [json.loads(line) for line in lines]
        return sorted(rows, key=lambda row: int(row["step"]))
    except (ValueError, KeyError, TypeError) as error:
        raise PrefdataError(f"{path} has a line with no `step`. Mend or remove it.") from error
