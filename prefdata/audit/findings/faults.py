"""Findings from what reading and cleaning dropped, from the scorers, and from other prompts."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from prefdata.audit.advice import Figures, excluding
from prefdata.audit.findings.examples import MOST, Example, dropped_examples, examples_of
from prefdata.audit.findings.finding import Finding, Kind
from prefdata.audit.findings.search import finding
from prefdata.steps.near import (
    MINHASH_VERSION,
    handle_near_duplicates,
    share_clusters,
    sign_prompts,
)
from prefdata.steps.settings import NearSettings
from prefdata.support.spans import numbers
from prefdata.support.tally import Tally
from prefdata.table.schema import is_among

_NOTABLE, _NOTABLE_NEAR, _FEWEST_NEAR = 0.01, 0.02, 5
_DROPPED: list[tuple[Kind, tuple[str, ...], str]] = [
    ("junk", ("empty_response",), "pairs have an empty reply"),
    ("junk", ("identical_responses",), "pairs have the same reply on both sides"),
    ("labels", ("contradictory_labels", "outvoted"), "rows contradict another's label for a pair"),
]


def of_drops(figures: Figures, dropped: Callable[[], Iterator[pa.Table]]) -> Iterator[Finding]:
    counts = [sum(figures["dropped"].get(why, 0) for why in reasons) for _, reasons, _ in _DROPPED]
    total = figures["pairs"] + sum(counts)
    for count, (kind, reasons, said) in zip(counts, _DROPPED, strict=True):
        if count and count >= _NOTABLE * total:
            rows: list[dict[str, Any]] = []
            for table in dropped():
                own = table.filter(is_among(table["reason"], reasons)).sort_by("row")[:MOST]
                rows = sorted([*rows, *own.to_pylist()], key=lambda row: row["row"])[:MOST]
            share, examples = count / total, dropped_examples(rows)
            remedy: Any = {"sentence": "prepare drops them by itself.", "flags": []}
            yield finding(kind, f"{count:,} {said}.", count, share, share / 2, examples, remedy)


def of_labels(figures: Figures) -> Iterator[Finding]:
    labels = figures["labels"]
    if not labels or labels["disputed"] < max(1, _NOTABLE * figures["pairs"]):
        return
    names, share = ",".join(labels["scorers"]), labels["disputed"] / figures["pairs"]
    by = "the scores beside them" if names == "score" else f"the scores of {names}"
    sentence = f"{labels['disputed']:,} labels go against {by}."
    examples = [_as_example(each) for each in labels["most_disputed"][:MOST]]
    remedy: Any = {
        "sentence": "Read some, since a scorer can be the one that is wrong. To drop them:",
        "flags": ["--check-labels", names],
    }
    yield finding("labels", sentence, labels["disputed"], share, share / 2, examples, remedy)


def of_overlaps(figures: Figures) -> Iterator[Finding]:
    for each in figures["eval_sets"]:
        if pairs := each["exact_pairs"] + each["near_pairs"]:
            sentence = (
                f"{pairs:,} pairs have a prompt of {each['name']}, so scores on it would flatter "
                f"the model. {each['exact_pairs']:,} are exact, and {each['near_pairs']:,} hold "
                "most of one."
            )
            flags = excluding(figures | {"eval_sets": [each]})
            examples = list(map(_as_example, each["examples"]))
            remedy: Any = {"sentence": "Leave them out:", "flags": flags}
            yield finding("overlap", sentence, pairs, pairs / figures["pairs"], 1, examples, remedy)


def of_near_duplicates(sample: pa.Table, pairs: int) -> Iterator[Finding]:
    (share,) = share_clusters([sign_prompts(sample, settings := NearSettings())], settings)
    kept = handle_near_duplicates(sample, Tally(""), settings, minhash=MINHASH_VERSION, **share)
    is_near = ~np.isin(numbers(sample["id"]), numbers(kept["id"]))
    if is_near.sum() >= max(_FEWEST_NEAR, _NOTABLE_NEAR * len(sample)):
        count = round(is_near.mean() * pairs)
        sentence = (
            f"{'At least ' * (pairs > len(sample))}{count:,} pairs have nearly the same prompt as "
            "an earlier one, and a split could put the two on different sides."
        )
        remedy: Any = {
            "sentence": "To keep each such group on one side, or with `drop` only its first:",
            "flags": ["--near-duplicates", "group"],
        }
        examples = examples_of(sample, is_near)
        yield finding(
            "overlap", sentence, count, is_near.mean(), is_near.mean() / 4, examples, remedy
        )


def _as_example(shown: dict[str, Any]) -> Example:
    return {key: value for key, value in shown.items() if key != "margins"} | {
        "side": None,
        "mark": None,
    }
