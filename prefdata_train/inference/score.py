"""`score`: from sets, pairs, candidates or generations to a table of scores."""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pyarrow as pa

from prefdata.errors import require
from prefdata.formats.results import claim_results, results_table, write_results
from prefdata.formats.sets import PROMPT_SETS, EvalSetFile
from prefdata_train.inference.inputs import Outcome, Row, SetRows, account_for
from prefdata_train.inference.row_scorer import RowScorer
from prefdata_train.inference.settings import Loaded, ScoreSettings
from prefdata_train.inference.sources import Candidates, open_for_scoring
from prefdata_train.memory import naming_a_lack_of_memory
from prefdata_train.metrics import ProgressLog

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 256
_FIRST = ("id", "prompt", "chosen", "rejected", "chosen_score", "rejected_score", "skipped")


@naming_a_lack_of_memory("a lower --batch-tokens, or --precision bf16")
def score(
    settings: ScoreSettings,
    sources: Sequence[Any],
    loaded: Loaded,
    *,
    with_text: bool = False,
) -> Outcome:
    reads = [*settings.reads, settings.reference]
    target = settings.out and claim_results(settings.out, settings.overwrite, reads)
    opened = list(map(open_for_scoring, sources))
    sets = [each for each in opened if isinstance(each, EvalSetFile)]
    replies = [row for each in opened if isinstance(each, list) for row in each]
    require(
        len({row["key"] for row in replies}) == len(replies),
        "Two files of generations hold one model's replies to the same prompts. "
        "Give each model a name of its own in the column `model`.",
    )
    if candidates := next((each for each in opened if isinstance(each, Candidates)), None):
        require(len(opened) == 1, "Replies with no labels give another table. Score them apart.")
        replies = candidates.rows
    selection = SetRows(sets, settings.set, lambda name: name not in PROMPT_SETS)

    scorer, total = RowScorer(settings, loaded), selection.count + len(replies)
    table, account = _scored(scorer, lambda: itertools.chain(selection, replies), total)
    if candidates:
        table = candidates.with_scores(table)
    if target:
        write_results(table, target)
    if with_text and sets:
        table = _beside_their_rows(table, sets)
    elif with_text and not candidates:
        for name in ("prompt", "chosen"):
            table = table.append_column(name, pa.array([row[name] for row in replies]))
    return Outcome(table, {"out": settings.out, "model": settings.shown_name} | account)


def _scored(
    scorer: RowScorer, rows: Callable[[], Iterable[Row]], total: int
) -> tuple[pa.Table, dict[str, Any]]:
    for number, name in enumerate(scorer.models):  # So that a reference takes no further memory.
        scorer.load(number)
        left, tables, skipped = iter(rows()), list[pa.Table](), Counter[str]()
        progress = ProgressLog(f"Scoring with {name}:", math.ceil(total / _ROWS_AT_ONCE), True)
        while part := list(itertools.islice(left, _ROWS_AT_ONCE)):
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
