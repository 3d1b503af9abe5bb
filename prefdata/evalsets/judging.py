"""`prefdata.judge`: a language model's verdicts on what a policy wrote."""

import functools
from collections import Counter
from typing import Any

from prefdata.errors import require, require_choice
from prefdata.formats.results import (
    answered,
    claim_results,
    read_results,
    results_table,
    write_results,
)
from prefdata.formats.sets import prompt_key
from prefdata.llm.client import Client
from prefdata.llm.comparing import POINTS, compared
from prefdata.llm.prompting import Unusable, transcript, verdict_in
from prefdata.llm.server import Server
from prefdata.support.arguments import checked
from prefdata.support.storage import StrPath
from prefdata.support.terminal import Progress
from prefdata.table.reasoning import divided

Row = dict[str, Any]

_CARRIED = ("model", "key", "id", "prompt_id", "set", "direction", "word_limit")
_CRITERION = "criterion-"


@checked
def judge(
    generations: StrPath,
    out: StrPath | None,
    server: Server,
    *,
    baseline: StrPath | None = None,
    criterion: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Compare each reply with `baseline`'s in both orders, or pass or fail it on a `criterion`.

    Writes the verdicts to `out`, and returns their number, those skipped by reason, and the usage.
    """
    require(
        (baseline is None) != (criterion is None),
        "Pass either --baseline FILE, to compare with, or --criterion safety, to pass or fail. "
        "To score pairs or candidates, pass --add NAME.",
    )
    require(out or dry_run, "Name a file for the verdicts with --out.")
    reads = (generations, baseline, server.prompts, server.cache)
    target = claim_results(out, overwrite, reads) if out and not dry_run else None
    rows = answered(read_results(generations))
    client = Client(server, seed, progress, dry_run=dry_run)
    if baseline is None:
        known = [n.removeprefix(_CRITERION) for n in client.prompts if n.startswith(_CRITERION)]
        require_choice("criterion", criterion or "", known)
        task = functools.partial(_check, client, criterion or "")
    else:
        task = functools.partial(_compare, client, _baseline_rows(baseline, rows))

    asked = Counter(row["model"] for row in rows)
    verdicts, skipped = [], Counter[str]()
    for row, outcome in zip(rows, client.map(task, rows, "Judging"), strict=True):
        if isinstance(outcome, Unusable):
            skipped[outcome.reason] += 1
        else:
            carried = {name: row[name] for name in _CARRIED if name in row}
            verdicts.append(
                carried | {"judge": server.model, "asked": asked[row["model"]]} | outcome
            )
    if target:
        require(
            verdicts,
            f"No reply got a verdict. Skipped: {dict(skipped)}. Check that the files answer the "
            "same prompts, and that the judge ends with a line such as `Verdict: A`.",
        )
        write_results([results_table("verdicts", verdicts)], target)
    return {
        "verdicts": len(verdicts),
        "skipped": dict(sorted(skipped.items())),
        "usage": client.usage(),
    }


def _baseline_rows(path: StrPath, ours: list[Row]) -> dict[str, Row]:
    rows = answered(read_results(path))
    models = sorted({row["model"] for row in rows})
    require(len(models) == 1, f"{path} has replies of {', '.join(models)}. Keep one model's.")
    by_key = {row["key"]: row for row in rows if row["output"] is not None}
    for row in ours:
        require(
            prompt_key(by_key.get(row["key"], row)["prompt"]) == prompt_key(row["prompt"]),
            f"{path} has another prompt under the key {row['key']!r}. Answer one evaluation set "
            "with both models, or remove the column `key` from both files to match by prompt.",
        )
    return by_key


def _answer(row: Row) -> str:
    """A judge sees what a user would, and so cannot be swayed by long reasoning."""
    return divided(row["output"])[1]


def _check(client: Client, criterion: str, row: Row) -> Row:
    if row["output"] is None:
        raise Unusable("no_output")
    texts = {"CONVERSATION": transcript(row["prompt"]), "RESPONSE": _answer(row)}
    read = functools.partial(verdict_in, choices=("pass", "fail"))
    verdict = client.ask(_CRITERION + criterion, texts, read, stand_in="Verdict: pass")
    return {"criterion": criterion, "passed": verdict == "pass"}


def _compare(client: Client, baseline: dict[str, Row], row: Row) -> Row:
    if row["output"] is None:
        raise Unusable("no_output")
    if (other := baseline.get(row["key"])) is None:
        raise Unusable("not_in_baseline")
    ours, theirs = _answer(row), _answer(other)
    shown_first, shown_second = compared(client, transcript(row["prompt"]), ours, theirs)
    return {
        "baseline": other["model"],
        "preference": 1 + (POINTS[shown_first] + POINTS[shown_second]) / 2,
        "shown_first": shown_first,
        "shown_second": shown_second,
        "model_chars": len(ours),
        "baseline_chars": len(theirs),
    }
