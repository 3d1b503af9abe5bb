"""The step that `inspect` adds to a pipeline: from each pair's text to a few numbers."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from prefdata.audit.labels import margin_columns, shown_columns
from prefdata.formats.context import Context
from prefdata.formats.packs import SIDES
from prefdata.layouts.options import ReadOptions
from prefdata.steps.groups import group_texts, groupings_of
from prefdata.steps.limit import apply_limit
from prefdata.steps.overlap import tested_question
from prefdata.steps.poet import cut_to_shorter
from prefdata.steps.settings import LimitSettings, PoetSettings, TokenizeSettings
from prefdata.steps.tokenize import tokenize_pairs, tokenizing_context, unused_weights
from prefdata.support.spans import Ints, Spans
from prefdata.support.tally import Tally
from prefdata.table.measures import MEASURES, measured
from prefdata.table.questions import question_hashes
from prefdata.table.schema import Messages, strings, weights_of
from prefdata.tokens.columns import is_rendered
from prefdata.tokens.tokenizer import ChatTokenizer

DEFAULT_GROUPINGS = ("file", "source")
BY = "by "  # Starts the name of a column that holds a grouping's values.
TESTED = "in evaluation set "  # Likewise, for the question that a pair shares with one.


@dataclass(frozen=True)
class TrialSettings:
    """The settings with which `prepare`'s steps are tried out."""

    tokenize: TokenizeSettings
    poet: PoetSettings
    limit: LimitSettings
    reading: ReadOptions


def measure_pairs(
    table: pa.Table,
    tally: Tally,
    trial: TrialSettings,
    *,
    by: tuple[str, ...],
    measures: tuple[str, ...],
    scorers: tuple[str, ...],
    added_scorers: tuple[str, ...],
    tested: tuple[dict[str, Ints], ...],
    tokenizer: ChatTokenizer | None = None,
) -> pa.Table:
    """One row a pair: its prompt's hash, its groups, and each measure of each side."""
    columns: dict[str, Any] = {
        "id": strings(table["id"]),
        "prompt": question_hashes(table),
        "weight": weights_of(table),
    }
    columns |= (margins := margin_columns(table, scorers, added_scorers))
    is_shown = [own < 0 for own in margins.values()]
    for number, each in enumerate(tested):
        same, near = tested_question(table, **each)
        columns |= {f"{TESTED}{number} exact": same, f"{TESTED}{number} ngrams": near}
        is_shown.append(near > 0)
    if is_shown:
        columns |= shown_columns(table, np.any(is_shown, axis=0))
    for name, sides in measured(table, measures).items():
        for side, values in zip(SIDES, sides, strict=True):
            column = pl.Series(values, nan_to_null=True)
            columns[f"{side}_{name}"] = column.cast(pl.Int64) if name in MEASURES else column
    if not trial.reading.verbatim:
        tally.count("figures", "rendered_already", is_rendered(Messages(table["prompt"])).sum())
    for name in by or [name for name in DEFAULT_GROUPINGS if name in groupings_of(table)]:
        columns[BY + name] = strings(group_texts(table, name))
    frame = pl.DataFrame(columns)
    if tokenizer:
        tokens = _measure_tokens(table, tally, trial, tokenizer)
        frame = frame.join(tokens, on="id", how="left", maintain_order="left")
    else:
        tally.count("figures", "weights_unused", unused_weights(table, np.ones(len(table), bool)))
    return frame.drop("id").to_arrow()


def tried(figures: dict[str, int], step: str, section: str) -> dict[str, int]:
    """One section of the counts of a step that `measure_pairs` tried out."""
    prefix = f"{step}/{section}/"
    return {key.removeprefix(prefix): n for key, n in figures.items() if key.startswith(prefix)}


def _measure_tokens(
    table: pa.Table, tally: Tally, trial: TrialSettings, tokenizer: ChatTokenizer
) -> pl.DataFrame:
    """Try `prepare`'s own steps, with and without POET, and keep their counts as figures."""

    def try_out(name: str, step: Callable[..., pa.Table], rows: pa.Table, settings: Any) -> Any:
        own = Tally(name)
        result = step(rows, own, settings)
        tally.slow |= own.slow
        for section, counts in own.sections.items():
            for key, count in counts.items():
                tally.count("figures", f"{name}/{section}/{key}", count)
        return result

    tokenize = functools.partial(tokenize_pairs, **tokenizing_context(tokenizer, trial.reading))
    whole = try_out("tokenize", tokenize, table, trial.tokenize)
    try_out("limit", apply_limit, whole, trial.limit)
    cut = try_out("poet", cut_to_shorter, whole, trial.poet)
    try_out("limit_after_poet", apply_limit, cut, trial.limit)

    def sizes(column: str) -> Ints:
        return Spans.of(whole[column]).sizes

    sequences = [sizes(f"{side}_prompt_ids") + sizes(f"{side}_ids") for side in SIDES]
    return pl.DataFrame(
        {"id": strings(whole["id"]), "longest": np.maximum(*sequences)}
        | {f"{side}_tokens": Context.of(whole, side).scored(sizes(f"{side}_ids")) for side in SIDES}
    )
