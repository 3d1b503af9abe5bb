"""`prefdata.inspect`: what is in a set of pairs, and what `prepare` would do to it."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import polars as pl

from prefdata.audit.advice import advise
from prefdata.audit.balancing import kept_by_balancing, style_figures
from prefdata.audit.bias import Comparison, Distribution, Histogram
from prefdata.audit.labels import label_figures
from prefdata.audit.measuring import BY, TESTED, TrialSettings, measure_pairs, tried
from prefdata.audit.settings import InspectSettings
from prefdata.audit.views import inspection_document
from prefdata.documents.blocks import Document
from prefdata.documents.shown import Shown
from prefdata.engine.collect import run_to_tables
from prefdata.engine.executors import Resources
from prefdata.engine.job import Result
from prefdata.engine.plan import Plan, Step
from prefdata.errors import require
from prefdata.evalsets.sources import prepared_among
from prefdata.pipeline import ordinary_pairs, own_measures, plan_of, repeats, tested_in
from prefdata.reasons import warnings_of
from prefdata.steps.groups import MAX_GROUPS
from prefdata.steps.settings import CleanSettings, LimitSettings, PromptMatch, TokenizeSettings
from prefdata.steps.tokenize import tokenizer_for
from prefdata.support.arguments import keywords_of
from prefdata.support.keywords import worded
from prefdata.support.settings import changed_keys, filled, listed, part_of
from prefdata.support.storage import StrPath
from prefdata.support.terminal import Progress
from prefdata.table.conversation import LENGTHS
from prefdata.table.measures import COUNTED_FROM_TEXT, MEASURES, require_measure
from prefdata.tokens.template import NO_TEMPLATE

logger = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class Inspection(Shown):
    """Prints as the terminal's report. `figures` is what `--json` gives."""

    figures: dict[str, Any]

    def __repr__(self) -> str:
        return str(self)

    def _document(self) -> Document:
        return inspection_document(self.figures)


@keywords_of(CleanSettings, InspectSettings)
def inspect(
    pairs: Any,
    *,
    eval_sets: Any = (),
    exclude_match: PromptMatch = "exact",
    workers: int | None = 1,
    progress: Progress | None = None,
    executor: Literal["local", "ray"] = "local",
    scratch: StrPath | None = None,
    **given: Any,
) -> Inspection:
    """Measure the length and formatting bias of a text pipeline, or of one input of `read`.

    The figures describe the pairs that cleaning and deduplication leave. `by` names columns to
    group by, `on` the measures to fit the labels on, and `eval_sets` inputs whose prompts should
    not be trained on. On Ray, `scratch` must be a place that all nodes share.
    """
    asked = filled(InspectSettings, given)
    tokenizer, on = given.get("tokenizer"), asked.on
    pairs = ordinary_pairs(pairs, "inspect").clean(**vars(filled(CleanSettings, given)))
    plan = plan_of(pairs if repeats(plan_of(pairs)) else pairs.dedup())  # Copies are trained on.
    plan = plan.reading(verbatim=True) if asked.tokenize.chat_template == NO_TEMPLATE else plan
    settings: dict[str, Any] = {"by": asked.by, "scorers": tuple(listed(asked.check_labels))}
    settings["added_scorers"] = tuple(plan.scorers)
    tokenize, limit = (
        part_of(asked.tokenize, TokenizeSettings),
        part_of(asked.tokenize, LimitSettings),
    )
    trial = TrialSettings(tokenize, asked.poet, limit, plan.options)
    if tokenizer is None:
        require(
            set(changed_keys(asked)) <= {"by", "on", "check_labels"},
            "The settings for tokens do nothing without a tokenizer. Add --tokenizer NAME.",
        )
    else:
        settings["tokenizer"] = tokenizer_for(asked.tokenize)
    # With a tokenizer, the trial counts the tokens.
    own = [name for name in own_measures(plan) if name != "tokens" or tokenizer is None]
    settings["measures"] = (*COUNTED_FROM_TEXT, *own)
    sets = eval_sets if isinstance(eval_sets, list | tuple) else [eval_sets]
    overlaps = [_Overlap(source, number, plan) for number, source in enumerate(sets)]
    settings["tested"] = tuple(each.tested.context(exclude_match) for each in overlaps)
    totals = _Totals(settings, trial, overlaps)
    for name in listed(on):
        require_measure(name, totals.names)
    plan = plan.then(Step("measure", measure_pairs, trial, settings, output="measured"))
    with run_to_tables(plan, Resources(workers, executor, scratch, progress)) as tables:

        def frames() -> Iterator[pl.DataFrame]:
            return map(pl.DataFrame, tables.of("measured"))

        for frame in frames():
            totals.add(frame)
        figures = {"word_counter": plan.options.word_counter} | totals.to_json(tables.result)
        figures["balanced_pairs"] = kept_by_balancing(frames, LENGTHS) if figures["pairs"] else 0
        figures["exclude_match"] = exclude_match
        figures["weighted"] = plan.gives_weights
        figures["held_out"] = bool(prepared_among(plan.sources))
        figures["labels"] = label_figures(frames)
        figures["pairing"] = plan.options.pairing
        figures["style"] = style_figures(frames, listed(on), figures) if figures["pairs"] else None
    sentences = (each.partition("\n") for each in advise(figures))
    return Inspection(figures | {"advice": [worded(a) + b + c for a, b, c in sentences]})


class _Overlap:
    """The prompts that the pairs share with one evaluation set."""

    def __init__(self, source: Any, number: int, plan: Plan) -> None:
        is_path = isinstance(source, str | os.PathLike)
        self._name = os.fspath(source) if is_path else f"evaluation set {number + 1}"
        self.tested, self._column = tested_in([source], plan), f"{TESTED}{number}"
        self._found: Counter[int] = Counter()

    def add(self, pairs: pl.DataFrame) -> None:
        self._found.update(pairs[self._column].filter(pairs[self._column] > 0))

    def to_json(self) -> dict[str, Any]:
        shared = {"shared_prompts": len(self._found), "pairs": self._found.total()}
        return {"name": self._name, "prompts": len(self.tested.questions)} | shared


class _Grouping:
    """Each measure's bias for each value of one column."""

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
    def __init__(
        self, settings: dict[str, Any], trial: TrialSettings, overlaps: list[_Overlap]
    ) -> None:
        self._settings, self._trial, self._overlaps = settings, trial, overlaps
        self._lengths = ("words", "tokens") if "tokenizer" in settings else ("words",)
        known = dict.fromkeys([*settings["measures"], *self._lengths])
        self.names = [name for name in dict.fromkeys([*MEASURES, *known]) if name in known]
        self._measures = {name: Distribution(name) for name in self.names}
        self._groupings: dict[str, _Grouping] = {}
        self._longest = Histogram()

    def add(self, pairs: pl.DataFrame) -> None:
        for name in (c.removeprefix(BY) for c in pairs.columns if c.startswith(BY)):
            fresh = _Grouping(name, self.names, asked_for=name in self._settings["by"])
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
            "inputs": [
                {key: value for key, value in each.items() if key not in ("bytes", "xxh128")}
                for each in result.inputs
            ],
            "rows": reading["in"],
            **{name: dict(total) for name, total in moved.items()},
            "pairs": measuring["in"],
            "with_three_replies": reading["figures"].get("with_three_replies", 0),
            "measures": {name: measure.to_json() for name, measure in self._measures.items()},
            "groups": {n: g.to_json() for n, g in self._groupings.items() if g.is_reported},
            "eval_sets": [overlap.to_json() for overlap in self._overlaps],
            "tokenizing": self._tokenizing(measuring["figures"]),
            "rendered": measuring["figures"].get("rendered_already", 0),
            "cautions": list(warnings_of([*result.counts[:-1], *self._tried(measuring)])),
        }

    def _tried(self, measuring: dict[str, Any]) -> list[dict[str, Any]]:
        """The counts that `prepare` would have."""
        if "tokens" not in self._lengths:
            return [measuring]
        figures = measuring["figures"]
        return [
            measuring
            | {section: tried(figures, step, section) for section in ("dropped", "figures")}
            for step in ("tokenize", "poet")
        ]

    def _tokenizing(self, figures: dict[str, int]) -> dict[str, Any] | None:
        if "tokens" not in self._lengths:
            return None
        return {
            "tokenizer": self._settings["tokenizer"].name,
            "dropped": tried(figures, "tokenize", "dropped"),
            "pairs": self._longest.counts.total(),
            "lost_reasoning": tried(figures, "tokenize", "figures").get("lost_reasoning", 0),
            "longer_side": {
                name: self._longest.quantile(share)
                for name, share in {"median": 0.5, "p99": 0.99, "max": 1.0}.items()
            },
            "max_length": {
                "tokens": self._trial.limit.max_length,
                "dropped": tried(figures, "limit", "dropped"),
                "dropped_after_poet": tried(figures, "limit_after_poet", "dropped"),
            },
            "poet": {
                "eos": self._trial.poet.eos,
                "pairs_cut": tried(figures, "poet", "changed").get("cut", 0),
                "tokens_cut": tried(figures, "poet", "figures").get("tokens_cut", 0),
                "left_without_an_answer": tried(figures, "poet", "figures").get(
                    "left_without_an_answer", 0
                ),
                "dropped": tried(figures, "poet", "dropped"),
            },
        }
