"""`prefdata.inspect`: what is in a set of pairs, and what `prepare` would do to it."""

import logging
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any, Literal, get_args

import polars as pl
import pyarrow as pa

from prefdata.audit.advice import advise, commands
from prefdata.audit.balancing import kept_by_balancing, style_figures
from prefdata.audit.bias import Comparison, Distribution, Histogram
from prefdata.audit.findings.examples import MOST
from prefdata.audit.findings.finding import OF_A_BIAS, limits_in
from prefdata.audit.findings.gather import gather
from prefdata.audit.findings.sample import OUTPUT, sampling
from prefdata.audit.findings.search import Terms
from prefdata.audit.labels import label_figures, shown_in
from prefdata.audit.measuring import BY, TESTED, TrialSettings, measure_pairs, tried
from prefdata.audit.settings import InspectSettings
from prefdata.audit.trained import trained_pairs
from prefdata.audit.views import inspection_document
from prefdata.documents.blocks import Document
from prefdata.documents.shown import Shown
from prefdata.engine.collect import run_to_tables
from prefdata.engine.executors import Resources
from prefdata.engine.job import Result
from prefdata.engine.plan import Plan, Step
from prefdata.errors import require
from prefdata.evalsets.sources import prepared_among
from prefdata.formats.manifest import DROPPED
from prefdata.formats.shards import Shards, open_shards
from prefdata.pipeline import is_grouped, ordinary_pairs, own_measures, plan_of, repeats, tested_in
from prefdata.reasons import warnings_of
from prefdata.steps.groups import MAX_GROUPS
from prefdata.steps.settings import CleanSettings, LimitSettings, PromptMatch, TokenizeSettings
from prefdata.steps.tokenize import tokenizer_for
from prefdata.support.arguments import checked, keywords_of
from prefdata.support.keywords import worded
from prefdata.support.settings import changed_keys, filled, listed, part_of
from prefdata.support.storage import StrPath
from prefdata.support.tally import Tally
from prefdata.support.terminal import Progress
from prefdata.table.conversation import LENGTHS
from prefdata.table.measures import COUNTED_FROM_TEXT, MEASURES, require_measure
from prefdata.table.schema import in_input_order
from prefdata.tokens.template import NO_TEMPLATE

logger = logging.getLogger(__name__)

_SPOILT_BY_JUNK = ("measures", "groups", "style")


@dataclass(frozen=True, repr=False)
class Inspection(Shown):
    """Prints as the command does. `figures` is what `--json` gives."""

    figures: dict[str, Any]
    _fair: dict[str, Any] = field(default_factory=dict)  # Figures with no junk in them.
    _has_details: bool = False

    def __repr__(self) -> str:
        return str(self)

    def details(self) -> "Inspection":
        """The same, but its text and its Markdown have all the tables too."""
        return replace(self, _has_details=True)

    @checked
    def failures(self, on: str | Sequence[str] = "any") -> list[dict[str, Any]]:
        """The findings that `--fail-on` would fail on, as in "junk,length=0.6"."""
        limits = limits_in(on)
        found = self.figures["findings"]

        def level(finding: dict[str, Any]) -> float:  # Shares of the pairs add up.
            kind = finding["kind"]
            alike = [finding] if kind in OF_A_BIAS else [f for f in found if f["kind"] == kind]
            return float(sum(each["level"] for each in alike))

        return [each for each in found if level(each) > limits.get(each["kind"], math.inf)]

    def _document(self) -> Document:
        return inspection_document(self.figures, details=self._has_details)


def without_junk(audit: Inspection) -> dict[str, Any]:
    return audit.figures | {key: audit._fair[key] for key in _SPOILT_BY_JUNK if key in audit._fair}


def advised(
    audit: Inspection, pairs: Sequence[str] = ("PAIRS",), model: str = "MODEL"
) -> Inspection:
    """With commands for the input `pairs`, which has any flags that it needs, and for `model`."""
    figures = without_junk(audit)
    sentences = (each.partition("\n") for each in advise(figures, pairs, model))
    new: dict[str, Any] = {"advice": [worded(a) + b + c for a, b, c in sentences]}
    if remedy := figures["remedy"]:
        new["remedy"] = remedy | {"commands": commands(figures, pairs, model)}
    return replace(audit, figures=audit.figures | new)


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
    """Find what gives away the labels of a text pipeline, or of one input of `read`.

    The figures describe the pairs that cleaning leaves, or a prepared folder's training pairs.
    `by` names columns to
    group by, `on` the measures to fit the labels on, and `eval_sets` inputs whose prompts should
    not be trained on. On Ray, `scratch` must be a place that all nodes share.
    """
    asked = filled(InspectSettings, given)
    tokenizer, on = given.get("tokenizer"), asked.on
    shards = prepared_folder(pairs)
    if shards:
        require(tokenizer is None, "A prepared folder has its tokens. Leave out --tokenizer.")
        plan = trained_pairs(shards, with_later_turns=bool(eval_sets))
    else:
        pairs = ordinary_pairs(pairs, "inspect").clean(**vars(filled(CleanSettings, given)))
        plan = plan_of(
            pairs if repeats(plan_of(pairs)) else pairs.dedup()
        )  # Copies are trained on.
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
    overlaps = [_Overlap(source, number, plan, exclude_match) for number, source in enumerate(sets)]
    settings["tested"] = tuple(each.tested.context("ngrams") for each in overlaps)
    totals = _Totals(settings, trial, overlaps)
    for name in listed(on):
        require_measure(name, totals.names)
    measuring = Step("measure", measure_pairs, trial, settings, output="measured")
    resources = Resources(workers, executor, scratch, progress)
    with run_to_tables(plan.then(sampling(), measuring), resources) as tables:

        def frames() -> Iterator[pl.DataFrame]:
            return map(pl.DataFrame, tables.of("measured"))

        for frame in frames():
            totals.add(frame)
        figures = {"word_counter": plan.options.word_counter} | totals.to_json(tables.result)
        figures["balanced_pairs"] = kept_by_balancing(frames, LENGTHS) if figures["pairs"] else 0
        figures |= {"exclude_match": exclude_match, "pairing": plan.options.pairing}
        figures |= {"weighted": plan.gives_weights, "labels": label_figures(frames)}
        figures |= {"held_out": bool(prepared_among(plan.sources)), "prepared": bool(shards)}
        figures["style"] = style_figures(frames, listed(on), figures) if figures["pairs"] else None

        def figures_of(pairs: pa.Table) -> dict[str, Any]:
            return _of_a_sample(pairs, settings, trial, figures, listed(on))

        sample = in_input_order(pa.concat_tables(tables.of(OUTPUT), promote_options="permissive"))
        is_cut = bool(shards and shards.manifest["poet"])
        terms = Terms(figures_of, is_cut, may_be_parted=not (shards or is_grouped(plan)))
        found = gather(figures, sample, lambda: tables.of(DROPPED), terms, plan.options)
    fair = found.pop("fair", {})
    return advised(Inspection(found | figures, fair))


def prepared_folder(source: Any) -> Shards | None:
    if isinstance(source, str | os.PathLike) and prepared_among([source]):
        return open_shards(source)
    return source if isinstance(source, Shards) else None


def _of_a_sample(
    pairs: pa.Table,
    settings: dict[str, Any],
    trial: TrialSettings,
    whole: dict[str, Any],
    on: list[str],
) -> dict[str, Any]:
    """The figures of length and style."""
    settings = {key: value for key, value in settings.items() if key != "tokenizer"} | {
        "tested": ()
    }
    frame = pl.DataFrame(measure_pairs(pairs, Tally("measure"), trial, **settings))
    totals = _Totals(settings, trial, [])
    totals.add(frame)
    figures = {"pairs": len(pairs), "labels": whole["labels"]} | totals.of_bias()
    on = [name for name in on if name in figures["measures"]]
    return figures | {"style": style_figures(lambda: iter([frame]), on, figures)}


class _Overlap:
    """The prompts that the pairs share with one evaluation set."""

    def __init__(self, source: Any, number: int, plan: Plan, match: PromptMatch) -> None:
        is_path = isinstance(source, str | os.PathLike)
        self._name = os.fspath(source) if is_path else f"evaluation set {number + 1}"
        self.tested, self._column, self._match = (
            tested_in([source], plan),
            f"{TESTED}{number}",
            match,
        )
        self._found = {each: Counter[int]() for each in get_args(PromptMatch)}
        self._examples: list[dict[str, Any]] = []

    def add(self, pairs: pl.DataFrame) -> None:
        for match, found in self._found.items():
            questions = pairs[f"{self._column} {match}"]
            found.update(questions.filter(questions > 0))
        shared = shown_in(pairs.filter(pl.col(f"{self._column} ngrams") > 0))
        self._examples = sorted([*self._examples, *shared], key=itemgetter("file", "row"))[:MOST]

    def to_json(self) -> dict[str, Any]:
        found, exact = self._found[self._match], self._found["exact"].total()
        return {
            "name": self._name,
            "prompts": len(self.tested.questions),
            "shared_prompts": len(found),
            "pairs": found.total(),
            "exact_pairs": exact,
            "near_pairs": self._found["ngrams"].total() - exact,
            "examples": self._examples,
        }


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

    def of_bias(self) -> dict[str, Any]:
        return {
            "measures": {name: measure.to_json() for name, measure in self._measures.items()},
            "groups": {n: g.to_json() for n, g in self._groupings.items() if g.is_reported},
        }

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
            **self.of_bias(),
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
