"""`score`: from sets, pairs, candidates or generations to a table of scores."""

import contextlib
import itertools
import json
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pyarrow as pa

from prefdata.errors import require
from prefdata.formats.own_files import Output, claim_output
from prefdata.formats.results import claim_results, results_table, write_results
from prefdata.formats.sets import PROMPT_SETS, EvalSetFile
from prefdata.support.settings import changed_keys
from prefdata_train.inference.inputs import Outcome, Row, SetRows, account_for
from prefdata_train.inference.reward_model import reward_model_of
from prefdata_train.inference.row_scorer import RowScorer
from prefdata_train.inference.settings import Loaded, ScoreCommand, ScoreSettings
from prefdata_train.inference.sources import open_for_scoring
from prefdata_train.inference.team import launched_team
from prefdata_train.memory import naming_a_lack_of_memory
from prefdata_train.metrics import ProgressLog

logger = logging.getLogger(__name__)

_SAVERS = "a lower --batch-tokens, or --precision bf16"
_FIRST = ("id", "prompt", "chosen", "rejected", "chosen_score", "rejected_score", "skipped")


def run(settings: ScoreCommand) -> None:
    """The command, in one process or in each that a launcher starts."""
    with launched_team() as team:
        if team and team.rank:
            team.serve(lambda: RowScorer(settings, Loaded()).load)
        elif settings.add:
            print(_added(settings, settings.add, Loaded(team=team)))
        else:
            sources: Sequence[Any] = settings.evalsets
            if changed_keys(settings.reading):
                sources = [settings.reading.pairs_in(*sources, pairing="all")]
            print(json.dumps(score(settings, sources, Loaded(team=team)).account, indent=1))


@naming_a_lack_of_memory(_SAVERS)
def _added(settings: ScoreCommand, name: str, loaded: Loaded) -> str:
    from prefdata.commands.adding import scored_as_given, write_scored
    from prefdata.scorers.functions import FunctionScorer

    pairs = settings.reading.for_template(settings.chat_template).pairs_in(*settings.evalsets)
    scorer = FunctionScorer(reward_model_of(settings, loaded), name, None)
    reads = [settings.model, settings.chat_template, settings.length_fit]
    return write_scored(
        scored_as_given(pairs, scorer, name), settings.out, settings.overwrite, reads
    )


@naming_a_lack_of_memory(_SAVERS)
def score(
    settings: ScoreSettings,
    sources: Sequence[Any],
    loaded: Loaded,
    *,
    with_text: bool = False,
) -> Outcome:
    reads = [*settings.reads, settings.reference, settings.length_fit]
    target = settings.out and claim_results(settings.out, settings.overwrite, reads)
    fit_file = settings.save_length_fit and claim_output(
        settings.save_length_fit, settings.overwrite, Output.FIT, [*reads, settings.out]
    )
    with contextlib.ExitStack() as files:
        opened = [files.enter_context(open_for_scoring(each)) for each in sources]
        sets = [each for each in opened if isinstance(each, EvalSetFile)]
        replies = [row for each in opened if isinstance(each, list) for row in each]
        require(
            len({row["key"] for row in replies}) == len(replies),
            "Two files of generations hold one model's replies to the same prompts. "
            "Give each model a name of its own in the column `model`.",
        )
        listed = next((each for each in opened if not isinstance(each, EvalSetFile | list)), None)
        require(
            listed is None or len(opened) == 1,
            "Replies with no labels give another table. Score them apart.",
        )
        selection = SetRows(sets, settings.set, lambda name: name not in PROMPT_SETS)
        scorer = RowScorer(settings, loaded)
        total = selection.count + sum(1 for _ in listed or replies)
        table, account = _scored(
            scorer, lambda: itertools.chain(selection, listed or replies), total
        )
        if fit_file and scorer.lengths:
            scorer.lengths.save(fit_file)

        def tables() -> Iterable[pa.Table]:
            return (
                listed.with_scores(iter(table["chosen_score"].to_pylist())) if listed else [table]
            )

        if target:
            write_results(tables(), target)
        if with_text and sets:
            table = _beside_their_rows(table, sets)
        elif with_text and listed:
            table = pa.concat_tables(tables())
        elif with_text:
            for name in ("prompt", "chosen"):
                table = table.append_column(name, pa.array([row[name] for row in replies]))
    return Outcome(table, {"out": settings.out, "model": settings.shown_name} | account)


def _scored(
    scorer: RowScorer, rows: Callable[[], Iterable[Row]], total: int
) -> tuple[pa.Table, dict[str, Any]]:
    for number, name in enumerate(scorer.models):  # So that a reference takes no further memory.
        scorer.load(number)
        left, tables, skipped = iter(rows()), list[pa.Table](), Counter[str]()
        progress = ProgressLog(
            f"Scoring with {name}:", math.ceil(total / scorer.rows_at_once), True
        )
        while part := list(itertools.islice(left, scorer.rows_at_once)):
            results = scorer.score(part)
            skipped.update(row["skipped"] for row in results if row["skipped"])
            tables.append(results_table("scores", results))
            progress.advance()
    account = account_for(skipped, total)
    scorer.warn()
    table = pa.concat_tables(tables, promote_options="default")
    if "truncated_tokens" in table.column_names:
        cuts = list(filter(None, table["truncated_tokens"].to_pylist()))
        account["truncated"] = {"rows": len(cuts), "tokens": sum(cuts)}
        if cuts:
            logger.warning(
                "truncated %d of %d rows, by %d tokens in all", len(cuts), total, sum(cuts)
            )
    return table, account


def _beside_their_rows(scores: pa.Table, sets: Sequence[EvalSetFile]) -> pa.Table:
    parts = (part for each in sets for part in each.tables(1 << 16))
    rows = pa.concat_tables(parts, promote_options="permissive")
    places = {key: place for place, key in enumerate(rows["key"].to_pylist())}
    rows = rows.take([places[key] for key in scores["key"].to_pylist()])
    columns = {name: table[name] for table in (rows, scores) for name in table.column_names}
    return pa.table({name: columns[name] for name in _FIRST} | columns)
