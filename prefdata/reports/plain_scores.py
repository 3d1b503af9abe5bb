"""Scores that come beside their pairs' text, with no evaluation set behind them."""

import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa

from prefdata.engine.collect import run_to_tables
from prefdata.engine.plan import Step
from prefdata.errors import PrefdataError, require
from prefdata.evalsets.as_given import as_given, plain_rows
from prefdata.formats.packs import SIDES
from prefdata.formats.results import Results, results_of, type_of
from prefdata.formats.sets import GAP_IN
from prefdata.io.fields import Field, plain_name
from prefdata.io.limits import BadRow
from prefdata.io.values import number_of
from prefdata.layouts import LAYOUTS, match_roles
from prefdata.layouts.options import ReadOptions
from prefdata.pipeline import own_styles
from prefdata.recognition.contents import is_number
from prefdata.support.tally import FILE, ROW, Tally
from prefdata.table.conversation import SCORED_BY
from prefdata.table.measures import gaps_of, paired_columns, word_counts
from prefdata.table.schema import Messages, in_input_order, scorers_in

_SCORES = tuple(f"{side}_score" for side in SIDES)
_AGREEING = "agreeing "
_OF_A_MODEL = re.compile(r"reward|logit|(?<![a-z])rm(?![a-z])|^chosen_score$")
_NO_SCORE = re.compile(r"^__|len|token|word|char|count|index|style|rank|(?<![a-z])idx?(?![a-z])")


def holds_plain_scores(record: Mapping[str, Any], has_sets: bool) -> bool:
    """Whether a first row has both sides' text and scores, and is no row of an evaluation set."""
    is_of_a_set = "key" in record and (has_sets or "set" in record)
    roles = _fields(list(record), ReadOptions()).keys()
    return not is_of_a_set and (roles >= {*SIDES, *_SCORES} or SCORED_BY in record)


def plain_scores(
    source: Any, name: str, notes: list[str], self_labelled: list[str]
) -> Iterator[Results]:
    plan = as_given(source, "report")
    named = tuple((role, column) for role, column in plan.options.columns if column)
    options = ReadOptions(columns=named, word_counter=plan.options.word_counter)
    context: dict[str, Any] = {
        "options": options,
        "model": PurePath(name).stem,
        "own": own_styles(plan),
    }
    context["added"] = plan.scorers
    with run_to_tables(plan.then(Step("scores", _scores, None, context, output="rows"))) as tables:
        read = tables.result.counts[0]
        if dropped := read["dropped"] | tables.result.counts[-1]["dropped"]:
            listed = ", ".join(f"{why}: {count:,}" for why, count in dropped.items())
            notes.append(f"{name}: some of its {read['in']:,} rows gave no pair ({listed}).")
        figures = tables.result.counts[-1]["figures"]
        self_labelled += (
            key.removeprefix(_AGREEING)
            for key, count in figures.items()
            if key.startswith(_AGREEING) and count == tables.result.counts[-1]["in"]
        )
        if others := [key for key in figures if not key.startswith(_AGREEING)]:
            notes.append(f"{name}: the scores are those in {' and '.join(others)}.")
        notes += (
            f"{name}: `{GAP_IN}{measure}` is not used beside the replies' text. Give both sides' "
            f"values, as in --measure {measure}=CHOSEN_COLUMN,REJECTED_COLUMN."
            for measure in tables.result.counts[-1]["skipped"]
        )
        loaders = tables.loaders("rows", fewest_rows=1)
        require(loaders, f"{name} has no pair to report on. Dropped: {dropped}. Check its rows.")
        for load in loaders:
            yield results_of(name, load())


def _scorers_columns(table: pa.Table, options: ReadOptions, own: list[str]) -> dict[str, Field]:
    """A data set may come with scores of its own, which must not be taken for the model's."""
    columns, name = table.column_names, table[FILE][0].as_py()
    if set(_SCORES) <= dict(options.columns).keys():
        return _fields(columns, options)
    found = [
        (column, other)
        for column in columns
        if (other := column.replace("chosen", "rejected").replace("Chosen", "Rejected")) != column
        and other in columns
        and not _NO_SCORE.search(plain_name(column))
        and column.removeprefix("chosen_") not in own
        and _holds_numbers(table[column])
    ]
    likely = [names for names in found if _OF_A_MODEL.search(plain_name(names[0]))] or found
    if "skipped" in columns and _SCORES in likely:  # As `prefdata_train.score` returns them.
        likely = [(_SCORES[0], _SCORES[1])]
    offers = (f"--column chosen_score={a} --column rejected_score={b}" for a, b in likely)
    require(
        len(likely) < 2,
        f"{name} has several scores for each side. Name the model's: pass {' or '.join(offers)}.",
    )
    is_usual = _fields(columns, options).keys() >= set(_SCORES)
    is_clear = likely and (_OF_A_MODEL.search(plain_name(likely[0][0])) or not is_usual)
    named = dict(zip(_SCORES, likely[0], strict=True)) if is_clear else {}
    return _fields(columns, ReadOptions(columns=tuple((named | dict(options.columns)).items())))


def _holds_numbers(column: pa.ChunkedArray) -> bool:
    first = next(filter(None, column.slice(0, 100).to_pylist()), 0)
    return all(map(is_number, first if isinstance(first, list) else [first]))


def _fields(columns: list[str], options: ReadOptions) -> dict[str, Field]:
    try:
        return match_roles(LAYOUTS["pairs"], tuple(columns), options)
    except BadRow as error:
        raise PrefdataError(f"Cannot tell the columns apart: {error}.") from None


def _scores(
    table: pa.Table,
    tally: Tally,
    *,
    options: ReadOptions,
    model: str,
    own: list[str],
    added: list[str],
) -> pa.Table:
    chosen, rejected = (Messages(table[side]).digests() for side in SIDES)
    is_same = np.array(list(map(bytes.__eq__, chosen, rejected)), bool)
    # A spreadsheet's row of totals has scores too.
    table = tally.drop(table, {"no_replies": is_same & (word_counts(table)[0] == 0)})
    if not len(table):
        return table
    table = in_input_order(table)
    scorers = [n for n in dict.fromkeys([*scorers_in(table), *added]) if n in paired_columns(table)]
    if not scorers or set(_SCORES) & dict(options.columns).keys():
        named = table["model"].to_pylist() if "model" in table.column_names else [None] * len(table)
        models = [model if each is None else str(each) for each in named]
        return _of_one_scorer(
            table, tally, _scorers_columns(table, options, own), models, options, own
        )
    tally.count("added", "further_scorers", (len(scorers) - 1) * len(table))
    parts = []
    for name in scorers:
        fields = {f"{side}_score": Field(f"{side}_{name}") for side in SIDES}
        parts.append(_of_one_scorer(table, Tally(""), fields, [name] * len(table), options, own))
        tally.count("figures", _AGREEING + name, (gaps_of(table, [name])[name] > 0).sum())
    return pa.concat_tables(parts)


def _of_one_scorer(
    table: pa.Table,
    tally: Tally,
    fields: dict[str, Field],
    models: list[str],
    options: ReadOptions,
    own: list[str],
) -> pa.Table:
    rows = plain_rows(table, options.word_counter, own, models)
    columns = {
        name: rows[name] for name in rows.column_names if type_of("scores", name) is not None
    }
    for name in table.column_names:
        if name.startswith(GAP_IN) and name not in columns:
            tally.count("skipped", name.removeprefix(GAP_IN))
    for side in SIDES:
        require(f"{side}_score" in fields, f"The pairs have no column `{side}_score`. Add that.")
        if plain_name(found := fields[f"{side}_score"].name) != f"{side}_score":
            tally.count("figures", f"`{found}`")
        scores = _side_scores(table, fields[f"{side}_score"], f"{side}_index")
        columns[f"{side}_score"] = pa.array(scores, pa.float64())
    return pa.table(columns | {"model": models})


def _side_scores(table: pa.Table, field: Field, index: str) -> Iterator[float | None]:
    """Where a side is a list of replies, its scores are a list too."""
    names = [name for name in (field.column, index, FILE, ROW) if name in table.column_names]
    for record in table.select(names).to_pylist():
        value, place = field.value_in(record), record.get(index)
        if isinstance(value, list) and isinstance(place, int) and place < len(value):
            value = value[place]
        try:
            score = number_of(value, f"`{field.name}`")
            if score is not None and abs(score) == float("inf"):
                raise BadRow(f"`{field.name}` is not finite")
        except BadRow as error:
            where = f"{record[FILE]}, row {record[ROW]}"
            raise PrefdataError(f"{where}: {error}. Write a number, or null.") from None
        yield score
