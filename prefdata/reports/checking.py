"""Check one file of results, and note what it lacks."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl
import pyarrow as pa

from prefdata.errors import PrefdataError, require, suggestion
from prefdata.evalsets.build import KINDS
from prefdata.formats.results import COLUMNS, GENERATED, Kind, Results
from prefdata.formats.sets import GAP_IN

ROWS_AT_ONCE = 200_000
_PAIR_FACTS = ("id", "set", "variant", "chosen_words", "rejected_words")


def no_rows(kind: Kind) -> pl.DataFrame:
    return pl.DataFrame(pa.schema(COLUMNS[kind]).empty_table())


def checked_rows(
    parts: Iterable[Results],
    name: str | None,
    facts: pl.DataFrame | None,
    notes: list[str],
) -> Iterator[tuple[Kind, pl.DataFrame]]:
    """The rows that have a result, a part at a time. `name` replaces their model's."""
    total, truncated, models, reasons = 0, 0, set[str](), Counter[str]()
    known = None if facts is None else _Facts(facts)
    for results in parts:
        file, kind, table = results.name, results.kind, results.table
        rows = pl.DataFrame(table.select([c for c in table.column_names if c != "prompt"]))
        if name:
            models.update(rows["model"].unique())
            require(len(models) == 1, f"{file} has several models, so cannot take one name.")
            rows = rows.with_columns(model=pl.lit(name))
        if known:
            rows = known.added_to(rows, file, total)
        if kind != "scores" and "set" not in rows.columns and "direction" not in rows.columns:
            notes.append(f"{file} does not say which set it answers: its prompts count as plain.")
        rows = pl.concat([no_rows(kind), rows], how="diagonal_relaxed")
        if kind == "scores":
            rows = rows.with_columns(pl.col("evalset").fill_null(file))
        lacks = _lacks_a_result(rows, kind, file, total)
        reasons.update(rows.filter(lacks)["skipped"].fill_null("no reason given"))
        total += len(rows)
        if kind == "scores":
            truncated += int((rows["truncated_tokens"] > 0).sum())
        if len(usable := rows.filter(~lacks)):
            yield kind, usable
    require(
        total > reasons.total(),
        f"{file} has no row with a result. Check its columns against the manual.",
    )
    notes += known.notes(file) if known else ()
    if truncated:
        notes.append(
            f"{file}: {truncated:,} of {total:,} rows were truncated for scoring. Their lengths "
            "here are those of the whole replies."
        )
    if reasons:
        listed = ", ".join(f"{reason}: {count:,}" for reason, count in sorted(reasons.items()))
        notes.append(f"{file}: {reasons.total():,} of {total:,} rows have no result ({listed}).")
    if "asked" in rows.columns:  # Verdicts come in one part.
        by_model = rows.group_by("model", maintain_order=True).agg(pl.col("asked").max(), pl.len())
        notes += [
            f"{file}: no verdict on {asked - count:,} of the {asked:,} replies of {model}."
            for model, asked, count in by_model.rows()
            if asked and asked > count
        ]


def _lacks_a_result(rows: pl.DataFrame, kind: Kind, file: str, before: int) -> pl.Expr:
    """Refuses a row that is wrong in any other way."""

    def refuse(problem: str, where: pl.Expr) -> None:
        found = rows.select(pl.arg_where(where.fill_null(False))).to_series()
        if len(found):
            raise PrefdataError(f"{file}, row {before + found[0] + 1}: {problem}.")

    refuse("`direction` must be less, more or null", ~pl.col("direction").is_in(["less", "more"]))
    refuse(
        "a row of `instructions` has no `direction`. Name its evaluation set as a further FILE",
        (pl.col("set") == "instructions") & pl.col("direction").is_null(),
    )
    if kind == "scores":
        is_pair = pl.col("set").ne_missing(GENERATED)
        refuse(
            "it does not say what was scored. Name its evaluation set as a further FILE",
            is_pair & pl.any_horizontal(pl.col(_PAIR_FACTS).is_null()),
        )
        for unknown in set(rows["set"].unique()) - {*KINDS, GENERATED}:
            refuse(f"unknown set. {suggestion(unknown, KINDS)[:-1]}", pl.col("set") == unknown)
        for column in (name for name in rows.columns if name.startswith(GAP_IN)):
            refuse(f"`{column}` is not a finite number. Write null", ~pl.col(column).is_finite())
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
    return lacks


class _Facts:
    """A row's facts are its evaluation set's. A row of no set given must bring its own."""

    def __init__(self, facts: pl.DataFrame) -> None:
        self._facts, self._is_seen = facts.with_row_index("place"), np.zeros(len(facts), bool)

    def added_to(self, rows: pl.DataFrame, file: str, before: int) -> pl.DataFrame:
        facts = self._facts
        found = rows.select("key").join(facts, on="key", how="left", maintain_order="left")
        self._is_seen[found["place"].drop_nulls().to_numpy()] = True
        is_known = found["set"].is_not_null()
        strangers = (~is_known & rows.get_column("set", default=found["set"]).is_null()).arg_true()
        if len(strangers):
            raise PrefdataError(
                f"{file}, row {before + strangers[0] + 1}: its key is in none of the evaluation "
                "sets given. Name the set that it was made from."
            )
        rows = rows.with_columns(
            column.zip_with(is_known, rows.get_column(column.name, default=column))
            for column in found.drop("key", "place")
        )
        if (is_reply := rows["set"] == GENERATED).any():  # Its `id` is the key of its prompt.
            asked = pl.col("id").replace_strict(
                facts["key"], facts["direction"], default=pl.col("direction")
            )
            rows = rows.with_columns(direction=pl.when(is_reply).then(asked).otherwise("direction"))
        return rows

    def notes(self, file: str) -> Iterator[str]:
        sets = self._facts["set"]
        expected = sets.is_in(sets.filter(self._is_seen).unique().implode()).sum()
        if absent := expected - self._is_seen.sum():
            yield f"{file} lacks {absent:,} of the {expected:,} rows of its sets."
