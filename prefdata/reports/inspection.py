"""`prefdata.inspect`: what is in a set of pairs, and what `prepare` would do to it."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import polars as pl

from prefdata.engine.job import Progress, Result
from prefdata.engine.plan import run_to_tables
from prefdata.engine.steps import Step
from prefdata.errors import require
from prefdata.pipeline import Pairs, read, read_prompt_hashes
from prefdata.reports.advice import advise
from prefdata.reports.bias import Comparison, Distribution, Histogram
from prefdata.reports.inspection_views import inspection_page, inspection_text
from prefdata.reports.measuring import BY, MARKDOWN, measure, rehearsed
from prefdata.storage import StrPath
from prefdata.tokens.resolve import load_tokenizer
from prefdata.transforms.balancing import GAP_EDGES
from prefdata.transforms.cutting import check_poet

logger = logging.getLogger(__name__)

MAX_GROUPS = 1000
_MARKDOWN_EDGES = (1, 2, 3, 5, 10, 20)


@dataclass(frozen=True, repr=False)
class Inspection:
    """Prints as the terminal's report. `figures` is what `--json` gives."""

    figures: dict[str, Any]

    def __repr__(self) -> str:
        return inspection_text(self.figures)

    def html(self) -> str:
        """The report as one self-contained page."""
        return inspection_page(self.figures)


def inspect(
    pairs: Any,
    *,
    by: str | Sequence[str] = (),
    eval_sets: StrPath | Sequence[Any] = (),
    keep_equal_scores: bool = False,
    tokenizer: StrPath | None = None,
    chat_template: StrPath | None = None,
    max_length: int = 2048,
    poet_eos: Literal["keep", "drop"] = "keep",
    allow_control_tokens: bool = False,
    workers: int | None = 1,
    progress: Progress | None = None,
) -> Inspection:
    """Measure the length and formatting bias of a text pipeline, or of one input of `read`.

    The figures describe the pairs that cleaning and deduplication leave. `by` names columns to
    group by, and `eval_sets` lists inputs whose prompts should not be trained on.
    """
    require(
        isinstance(pairs, Pairs) or not hasattr(pairs, "_plan"),
        "inspect() takes pairs as text. Call it before tokenize(), and pass it tokenizer=NAME.",
    )
    pairs = pairs if isinstance(pairs, Pairs) else read(pairs)
    require(
        not (pairs._plan.last("rcbt") or pairs._plan.last("lift")),
        "inspect() measures ordinary pairs. Call it before rcbt() and lift().",
    )
    plan = pairs.clean(keep_equal_scores=keep_equal_scores).dedup()._plan
    settings: dict[str, Any] = {"by": (by,) if isinstance(by, str) else tuple(by)}
    token_settings = {
        "max_length": max_length,
        "poet_eos": poet_eos,
        "allow_control_tokens": allow_control_tokens,
    }
    if tokenizer is None:
        require(
            (chat_template, *token_settings.values()) == (None, 2048, "keep", False),
            "The settings for tokens do nothing without a tokenizer. Add --tokenizer NAME.",
        )
    else:
        require(max_length >= 2, f"The maximum length must be at least 2 tokens, not {max_length}.")
        check_poet(poet_eos, 1.0)
        settings |= token_settings | {"word_counter": plan.options.word_counter}
        settings["tokenizer"] = load_tokenizer(tokenizer, chat_template)

    listed = eval_sets if isinstance(eval_sets, list | tuple) else [eval_sets]
    totals = _Totals(settings, [_Overlap(source, n) for n, source in enumerate(listed, 1)])
    plan = plan.then(Step("measure", measure, settings, output="measured"))
    with run_to_tables(plan, workers, progress) as tables:
        for table in tables.of("measured"):
            totals.add(pl.DataFrame(table))
    figures = {"word_counter": plan.options.word_counter} | totals.to_json(tables.result)
    return Inspection(figures | {"advice": advise(figures)})


class _Overlap:
    """The prompts that the pairs share with one evaluation set."""

    def __init__(self, source: Any, number: int) -> None:
        is_path = isinstance(source, str | os.PathLike)
        self._name = os.fspath(source) if is_path else f"evaluation set {number}"
        self._hashes = read_prompt_hashes((source,))
        self._found, self._pairs = np.zeros(len(self._hashes), bool), 0

    def add(self, pairs: pl.DataFrame) -> None:
        prompts = pairs["prompt"].to_numpy()
        self._found |= np.isin(self._hashes, prompts)
        self._pairs += int(np.isin(prompts, self._hashes).sum())

    def to_json(self) -> dict[str, Any]:
        shared = {"shared_prompts": int(self._found.sum()), "pairs": self._pairs}
        return {"name": self._name, "prompts": len(self._hashes)} | shared


class _Grouping:
    """Length bias for each value of one column."""

    def __init__(self, name: str, measures: Sequence[str], *, asked_for: bool) -> None:
        self._name, self._asked_for = name, asked_for
        self._sizes: Counter[str | None] = Counter()
        self._comparisons = {measure: Comparison(measure) for measure in measures}

    def add(self, pairs: pl.DataFrame) -> None:
        if len(self._sizes) > MAX_GROUPS:
            return
        self._sizes.update(pairs[BY + self._name].to_list())
        for comparison in self._comparisons.values():
            comparison.add(pairs, pl.col(BY + self._name))
        if len(self._sizes) > MAX_GROUPS:
            problem = f"{self._name!r} has over {MAX_GROUPS:,} values"
            require(not self._asked_for, f"The column {problem}. Give --by a coarser one.")
            logger.warning("%s, so the pairs are not grouped by it", problem)

    @property
    def is_reported(self) -> bool:
        return self._asked_for or 1 < len(self._sizes) <= MAX_GROUPS

    def to_json(self) -> list[dict[str, Any]]:
        largest_first = sorted(self._sizes, key=lambda v: (-self._sizes[v], v is None, v or ""))
        return [
            {"value": value, "pairs": self._sizes[value]}
            | {measure: counts.of(value) for measure, counts in self._comparisons.items()}
            for value in largest_first
        ]


class _Totals:
    def __init__(self, settings: dict[str, Any], overlaps: list[_Overlap]) -> None:
        self._settings, self._overlaps = settings, overlaps
        self._lengths = ("words", "tokens") if "tokenizer" in settings else ("words",)
        edges = dict.fromkeys(self._lengths, tuple(GAP_EDGES))
        edges |= dict.fromkeys(MARKDOWN, _MARKDOWN_EDGES)
        self._measures = {name: Distribution(name, edges[name]) for name in edges}
        self._groupings: dict[str, _Grouping] = {}
        self._longest = Histogram()

    def add(self, pairs: pl.DataFrame) -> None:
        for name in (c.removeprefix(BY) for c in pairs.columns if c.startswith(BY)):
            fresh = _Grouping(name, self._lengths, asked_for=name in self._settings["by"])
            self._groupings.setdefault(name, fresh).add(pairs)
        for distribution in self._measures.values():
            distribution.add(pairs)
        for overlap in self._overlaps:
            overlap.add(pairs)
        if "tokens" in self._lengths:
            self._longest.add(pairs["longest"])

    def to_json(self, result: Result) -> dict[str, Any]:
        reading, *_, measuring = result.counts
        moved = {name: Counter[str]() for name in ("added", "set_aside", "dropped")}
        for counts in result.counts:
            for name, total in moved.items():
                total.update(counts[name])
        return {
            "inputs": [{k: i[k] for k in ("name", "format", "layout")} for i in result.inputs],
            "rows": reading["in"],
            **{name: dict(total) for name, total in moved.items()},
            "pairs": measuring["in"],
            "measures": {name: measure.to_json() for name, measure in self._measures.items()},
            "groups": {n: g.to_json() for n, g in self._groupings.items() if g.is_reported},
            "eval_sets": [overlap.to_json() for overlap in self._overlaps],
            "tokenizing": self._tokenizing(measuring["figures"]),
        }

    def _tokenizing(self, figures: dict[str, int]) -> dict[str, Any] | None:
        if "tokens" not in self._lengths:
            return None
        return {
            "tokenizer": self._settings["tokenizer"].name,
            "dropped": rehearsed(figures, "tokenize", "dropped"),
            "pairs": self._longest.counts.total(),
            "longer_side": {
                name: self._longest.quantile(share)
                for name, share in {"median": 0.5, "p99": 0.99, "max": 1.0}.items()
            },
            "max_length": {
                "tokens": self._settings["max_length"],
                "dropped": rehearsed(figures, "limit", "dropped"),
                "dropped_after_poet": rehearsed(figures, "limit_after_poet", "dropped"),
            },
            "poet": {
                "eos": self._settings["poet_eos"],
                "pairs_cut": rehearsed(figures, "poet", "changed").get("cut", 0),
                "tokens_cut": rehearsed(figures, "poet", "figures").get("tokens_cut", 0),
                "dropped": rehearsed(figures, "poet", "dropped"),
            },
        }
