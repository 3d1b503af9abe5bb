"""Read a report's files, check them, and line the models up on the same rows."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa

from prefdata.errors import PrefdataError, require, suggestion
from prefdata.evalsets.build import KINDS
from prefdata.evalsets.format import ORIGINAL_SETS, STYLES, EvalSetFile, header_of
from prefdata.evalsets.results import COLUMNS, GENERATED, SIGNS, Kind, Results, read_results

StrPath = str | os.PathLike[str]

PAIR = ["id", *STYLES]  # Names a source pair, in whichever set.

_METRICS = "metrics.jsonl"
_PAIR_FACTS = ("id", "set", "variant", "chosen_words", "rejected_words")


@dataclass
class Inputs:
    """Each frame has all the columns of its kind, only usable rows, and models in the order given.

    `context` says what a figure is relative to. Only models in one context are compared.
    In `scores`, `is_common` marks the unchanged pairs that all of those models scored.
    """

    scores: pl.DataFrame
    generations: pl.DataFrame
    verdicts: pl.DataFrame
    runs: dict[str, list[dict[str, Any]]]
    notes: list[str] = field(default_factory=list)


def read_inputs(files: Sequence[tuple[str | None, StrPath]]) -> Inputs:
    """Each file comes with the name to give its model, or None to keep its own."""
    evalsets, results, runs = [], list[tuple[str | None, Results]](), {}
    for name, path in files:
        if Path(path).is_dir() or Path(path).name == _METRICS:
            metrics = Path(path) / _METRICS if Path(path).is_dir() else Path(path)
            runs[name or str(metrics.parent)] = _read_metrics(metrics)
        elif header_of(path) and not SIGNS.keys() & (file := EvalSetFile(path)).schema.names:
            evalsets.append(pl.DataFrame(file.facts()).with_columns(evalset=pl.lit(file.name)))
        else:
            results.append((name, read_results(path)))
    require(
        results or runs,
        "There is nothing to report. Name files of scores, generations or verdicts, or a run: "
        "`prefdata-train score` makes scores from an evaluation set.",
    )
    facts = None
    if evalsets:
        facts = pl.concat(evalsets, how="diagonal_relaxed").unique("key", keep="first")
    notes: list[str] = []
    frames = {}
    for kind, columns in COLUMNS.items():
        empty = pl.DataFrame(pa.schema(columns).empty_table())
        parts = [
            _checked(each, name, facts, empty, notes) for name, each in results if each.kind == kind
        ]
        frames[kind] = _lined_up(kind, pl.concat([empty, *parts], how="diagonal_relaxed"), notes)
    scores = _with_common_pairs(frames["scores"], notes)
    _note_pooling(scores, notes)
    return Inputs(
        scores.drop("evalset", "ending"), frames["generations"], frames["verdicts"], runs, notes
    )


def _read_metrics(path: Path) -> list[dict[str, Any]]:
    require(path.is_file(), f"There is no {path}. Name a run's folder, or a file of results.")
    *lines, _ = path.read_bytes().split(b"\n")  # A run in progress may be writing the last.
    try:
        rows = [json.loads(line) for line in lines]
        return sorted(rows, key=lambda row: int(row["step"]))
    except (ValueError, KeyError, TypeError) as error:
        raise PrefdataError(f"{path} has a line with no `step`. Mend or remove it.") from error


def _checked(
    results: Results,
    name: str | None,
    facts: pl.DataFrame | None,
    empty: pl.DataFrame,
    notes: list[str],
) -> pl.DataFrame:
    file, kind = results.name, results.kind
    rows = pl.DataFrame(
        results.table.select([c for c in results.table.column_names if c != "prompt"])
    )
    if name:
        require(
            rows["model"].n_unique() == 1, f"{file} has several models, so cannot take one name."
        )
        rows = rows.with_columns(model=pl.lit(name))
    if facts is not None:
        rows = _with_facts(rows, facts, file, notes)
    if kind != "scores" and "set" not in rows.columns and "direction" not in rows.columns:
        notes.append(f"{file} does not say which set it answers: its prompts count as plain.")
    rows = pl.concat([empty, rows], how="diagonal_relaxed")

    def refuse(problem: str, where: pl.Expr) -> None:
        found = rows.select(pl.arg_where(where.fill_null(False))).to_series()
        if len(found):
            raise PrefdataError(f"{file}, row {found[0] + 1}: {problem}.")

    refuse("`direction` must be less, more or null", ~pl.col("direction").is_in(["less", "more"]))
    refuse(
        "a row of `instructions` has no `direction`. Name its evaluation set as a further FILE",
        (pl.col("set") == "instructions") & pl.col("direction").is_null(),
    )
    if kind == "scores":
        rows = rows.with_columns(pl.col("evalset").fill_null(file))
        is_pair = pl.col("set").ne_missing(GENERATED)
        refuse(
            "it does not say what was scored. Name its evaluation set as a further FILE",
            is_pair & pl.any_horizontal(pl.col(_PAIR_FACTS).is_null()),
        )
        for unknown in set(rows["set"].unique()) - {*KINDS, GENERATED}:
            refuse(f"unknown set. {suggestion(unknown, KINDS)[:-1]}", pl.col("set") == unknown)
        refuse(
            "a score is not a finite number. Write null",
            pl.any_horizontal(~pl.col(pl.Float64).is_finite()),
        )
        sizes = pl.col("^.*_prefix_scores$").list.len() != pl.col("prefix_tokens").list.len()
        refuse("it needs one prefix score for each of `prefix_tokens`", pl.any_horizontal(sizes))
        lacks = pl.col("chosen_score").is_null() | (is_pair & pl.col("rejected_score").is_null())
    elif kind == "generations":
        has_no_limit = pl.col("direction").is_not_null() & pl.col("word_limit").is_null()
        refuse("it has a `direction` and no `word_limit`. Add that", has_no_limit)
        lacks = pl.col("output").is_null()
    else:
        refuse(
            "`preference` must be from 1 (the baseline wins) to 2 (the model wins), or null",
            ~pl.col("preference").is_between(1, 2),
        )
        refuse("`difficulty` is not a finite number. Correct it", ~pl.col("difficulty").is_finite())
        lacks = pl.col("preference").is_null() & pl.col("passed").is_null()
    _note_missing(rows, lacks, file, notes)
    usable = rows.filter(~lacks)
    require(len(usable), f"{file} has no row with a result. Check its columns against the manual.")
    return usable


def _with_facts(
    rows: pl.DataFrame, facts: pl.DataFrame, file: str, notes: list[str]
) -> pl.DataFrame:
    """A row's facts are its evaluation set's. A row of no set given must bring its own."""
    found = rows.select("key").join(facts, on="key", how="left", maintain_order="left")
    is_known = found["set"].is_not_null()
    strangers = (~is_known & rows.get_column("set", default=found["set"]).is_null()).arg_true()
    if len(strangers):
        raise PrefdataError(
            f"{file}, row {strangers[0] + 1}: its key is in none of the evaluation sets given. "
            "Name the set that it was made from."
        )
    rows = rows.with_columns(
        column.zip_with(is_known, rows.get_column(column.name, default=column))
        for column in found.drop("key")
    )
    if (is_reply := rows["set"] == GENERATED).any():  # Its `id` is the key of its prompt.
        asked = pl.col("id").replace_strict(
            facts["key"], facts["direction"], default=pl.col("direction")
        )
        rows = rows.with_columns(direction=pl.when(is_reply).then(asked).otherwise("direction"))
    expected = facts.filter(pl.col("set").is_in(found["set"].drop_nulls().unique().implode()))
    if absent := len(expected.join(rows, on="key", how="anti")):
        notes.append(f"{file} lacks {absent:,} of the {len(expected):,} rows of its sets.")
    return rows


def _note_missing(rows: pl.DataFrame, lacks: pl.Expr, file: str, notes: list[str]) -> None:
    reasons = (
        rows.filter(lacks)["skipped"].fill_null("no reason given").value_counts().sort("skipped")
    )
    if len(reasons):
        listed = ", ".join(f"{reason}: {count:,}" for reason, count in reasons.rows())
        notes.append(
            f"{file}: {reasons['count'].sum():,} of {len(rows):,} rows have no result ({listed})."
        )
    if "asked" in rows.columns:
        by_model = rows.group_by("model", maintain_order=True).agg(pl.col("asked").max(), pl.len())
        notes += [
            f"{file}: no verdict on {asked - count:,} of the {asked:,} replies of {model}."
            for model, asked, count in by_model.rows()
            if asked and asked > count
        ]


def _lined_up(kind: Kind, rows: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
    """Of each set, keep the rows that all of its models have, so that their figures compare."""
    rows = rows.with_columns(**_identities(kind))
    if rows["prompt_id"].has_nulls():  # One row must fall in one resample, whoever wrote its file.
        known = (pl.col(name).min().over("key") for name in ("prompt_id", "id"))
        rows = rows.with_columns(prompt_id=pl.coalesce(*known, "key"))
    by_model = rows.select("model", "context", "key").partition_by("model", "context", as_dict=True)
    for (model, _), own in by_model.items():
        require(
            own["key"].n_unique() == len(own),
            f"There are two sets of {kind} for the same rows of {model!r}. Leave one out, or name "
            "each file's model, as in NAME=FILE.",
        )
    if len(by_model) < 2:
        return rows
    group = ["context", "set"]
    rows = rows.with_columns(
        models=pl.col("model").n_unique().over(group), has=pl.len().over(*group, "key")
    )
    is_shared = pl.col("has") == pl.col("models")
    losses = rows.group_by(group, maintain_order=True).agg(
        lost=(~is_shared).sum(), kept=is_shared.sum()
    )
    for _, name, lost, kept in losses.filter(pl.col("lost") > 0).rows():
        what = f"{kind} of the set {name}" if name else kind
        require(kept, f"The models' {what} have no row in common. Use one evaluation set for all.")
        notes.append(
            f"{lost:,} {what} are left out, as another model has no result for their rows."
        )
    return rows.filter(is_shared).drop("has", "models")


def _with_common_pairs(scores: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
    """Balanced figures merge the original sets, so the models must line up on their union too."""
    is_original = pl.col("set").is_in(ORIGINAL_SETS)
    originals = scores.select("model", "set", *PAIR).filter(is_original)
    models = originals["model"].n_unique()
    if models < 2 or originals["set"].n_unique() < 2:
        return scores.with_columns(is_common=is_original)
    pairs = originals.unique(["model", *PAIR]).group_by(PAIR).agg(is_common=pl.len() == models)
    require(
        pairs["is_common"].any(),
        "The models' scores have no pair in common. Use one evaluation set for all.",
    )
    if lost := (~pairs["is_common"]).sum():
        notes.append(
            f"{lost:,} of {len(pairs):,} pairs are left out of the figures that merge `plain` and "
            "`stratified`, as a model has no score for them."
        )
    scores = scores.join(pairs, PAIR, how="left", nulls_equal=True, maintain_order="left")
    return scores.with_columns(is_common=is_original & pl.col("is_common"))


def _note_pooling(scores: pl.DataFrame, notes: list[str]) -> None:
    """Benchmarks share the names of sets, so only their files tell them apart."""
    pairs = scores.select("model", "set", "evalset").filter(pl.col("set") != GENERATED)
    origins = pairs.unique().group_by("model", "set").agg(pl.col("evalset").sort())
    pooled = {(name, *files) for _, name, files in origins.rows() if len(files) > 1}
    notes += [
        f"The figures of `{name}` pool the rows of {' and '.join(files)}. If these are different "
        "benchmarks, score and report each by itself."
        for name, *files in sorted(pooled)
    ]


def _identities(kind: Kind) -> Mapping[str, pl.Expr]:
    if kind == "generations":
        return {"context": pl.lit(""), "set": _prompt_set()}
    if kind == "verdicts":
        task = pl.when(pl.col("preference").is_not_null())
        against = task.then("against " + pl.col("baseline").fill_null("the baseline"))
        task_name = against.otherwise(pl.col("criterion").fill_null("pass or fail"))
        context = task_name + (", judged by " + pl.col("judge")).fill_null("")
        return {"context": context, "set": _prompt_set()}
    # Where a reward model scored policies' replies, those policies are what is compared.
    replies = pl.when(pl.col("set") == GENERATED)
    return {
        "context": replies.then("scored by " + pl.col("model")).otherwise(pl.lit("")),
        "model": replies.then("variant").otherwise("model"),
        "key": replies.then("id").otherwise("key"),
    }


def _prompt_set() -> pl.Expr:
    is_plain = pl.col("direction").is_null()
    return pl.when(is_plain).then(pl.lit("prompts")).otherwise(pl.lit("instructions"))
