"""A pipeline as data: what to read, and the steps to apply."""

import dataclasses
import functools
import hashlib
import logging
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np
import polars as pl
import pyarrow as pa

from prefdata.formats.manifest import recipe_entry
from prefdata.layouts.options import ReadOptions
from prefdata.sources.selection import Selection
from prefdata.support.storage import StrPath
from prefdata.support.tally import Tally
from prefdata.tokens.encoder import FastokensDisagrees
from prefdata.tokens.tokenizer import ChatTokenizer

logger = logging.getLogger(__name__)

T = TypeVar("T")
Emit = Callable[[str, pa.Table], None]


@dataclass(frozen=True)
class Census:
    """For a step that needs a figure of all the data.

    `count` summarises one bucket as JSON. `share` turns all summaries into context for each bucket.
    """

    count: Callable[[pa.Table], Any] | None  # None if only the number of buckets is needed.
    share: Callable[[Sequence[Any]], list[dict[str, Any]]]
    only_with: str | None = None  # A column, without which the step needs no census.

    @staticmethod
    def of(count: Callable[..., Any], share: Callable[..., Any], **keywords: Any) -> "Census":
        return Census(functools.partial(count, **keywords), functools.partial(share, **keywords))


@dataclass(frozen=True)
class Step:
    """Runs as `function(table, tally, settings, **context)`, with no `settings` if it has none."""

    name: str
    function: Callable[..., pa.Table]
    settings: Any = None  # The user's, as a dataclass.
    context: Mapping[str, Any] = field(default_factory=dict)  # What the pipeline works out.
    census: Census | None = None
    selects: bool = False  # Dropping rows is its purpose, and calls for no warning.
    augments: bool = False  # It adds pairs with a length instruction.
    # First bring equal pairs into one bucket again, or give each bucket a stretch of the input.
    regroup: Literal["content", "order"] | None = None
    output: str | None = None  # Where the step's result is written.
    branches: tuple["Branch", ...] = ()
    is_costly: bool = False  # A later census must not run it again.
    # It calls the user's Python. Its result is stored, which also gives each column one type.
    runs_once: bool = False
    # It holds a model or a connection, and so runs in the caller's process, with its `progress`.
    runs_here: bool = False
    most_rows: int = 0  # How many it may return, if it can multiply them.
    revision: int = 0  # Raised where a result is corrected, so that an older one is not reused.

    @property
    def measure(self) -> str | None:
        """The one that it puts into columns."""
        return "tokens" if self.name == "count_tokens" else self.context.get("measure")

    def describe(self) -> dict[str, Any]:
        entry = recipe_entry(self.name, self.settings) | dict(self.context)
        entry |= {"revision": self.revision} if self.revision else {}
        return {key: _as_json(value) for key, value in entry.items()}


@dataclass(frozen=True)
class Branch:
    """Further steps, for a part that a step sets aside."""

    part: str
    steps: tuple[Step, ...]
    output: str | None = None  # Where the part is written as it is.


@dataclass(frozen=True, eq=False)
class Plan:
    sources: tuple[Any, ...]
    selection: Selection
    options: ReadOptions
    steps: tuple[Step, ...] = ()
    also_reads: tuple[str, ...] = ()  # Names that steps were given, which no output may replace.
    parts: tuple["Plan", ...] = ()  # Of a mix, which takes their pairs. `sources` has all theirs.
    may_hold_out_nothing: bool = False  # Its split is `prepare`'s default, which nobody asked for.

    def with_reads(self, *names: StrPath | None) -> "Plan":
        more = (os.fspath(name) for name in names if name)
        return dataclasses.replace(self, also_reads=(*self.also_reads, *more))

    def then(self, *steps: Step) -> "Plan":
        return dataclasses.replace(self, steps=(*self.steps, *steps))

    def reading(self, **options: Any) -> "Plan":
        parts = tuple(part.reading(**options) for part in self.parts)
        changed = dataclasses.replace(self.options, **options)
        return dataclasses.replace(self, options=changed, parts=parts)

    def last(self, name: str) -> Step | None:
        return next((step for step in reversed(self.steps) if step.name == name), None)

    @property
    def all_steps(self) -> list[Step]:
        """With those of a mix's parts."""
        return [*(step for part in self.parts for step in part.all_steps), *self.steps]

    @property
    def all_options(self) -> list[ReadOptions]:
        return [self.options, *(each for part in self.parts for each in part.all_options)]

    @property
    def scorers(self) -> list[str]:
        """The names under which steps add scores."""
        named = (step.context["measure"] for step in self.all_steps if step.name == "score")
        return list(dict.fromkeys(named))

    @property
    def part_names(self) -> list[str]:
        return [part.steps[-1].context["source"] for part in self.parts]

    @property
    def needs_all_rows(self) -> bool:
        """Whether it could fail, or give other pairs altogether, on the start of its input."""
        return bool(self.parts or self.last("sample"))

    @property
    def gives_weights(self) -> bool:
        steps = self.all_steps
        return any(s.name == "weight" or getattr(s.settings, "weighted", False) for s in steps)

    @property
    def is_augmented(self) -> bool:
        return any(step.augments for step in self.steps)


def run_steps(
    table: pa.Table,
    steps: Sequence[Step],
    shared: Mapping[int, Mapping[str, Any]],
    emit: Emit | None,
    split: str = "all",
) -> tuple[pa.Table, list[Tally]]:
    """`shared` has each census's context, by position. With no `emit`, branches are left out."""
    tallies, branch_tallies = [], []
    for position, step in enumerate(steps):
        tally = Tally(step.name, split, len(table))
        settings = [step.settings] if step.settings else []
        result = step.function(table, tally, *settings, **step.context, **shared.get(position, {}))
        for branch in step.branches if emit else ():
            part = table.filter(tally.aside[branch.part])
            if branch.output and emit:
                emit(branch.output, part)
            branch_tallies += run_steps(part, branch.steps, {}, emit, branch.part)[1]
        table = result
        tally.rows_out = tally.rows_out or len(table)  # Packs count the pairs in them.
        tallies.append(tally)
        split = step.context.get("part", split)
        if step.output and emit:
            emit(step.output, table)
    return table, tallies + branch_tallies


def with_tokenizer_fallback(run: Callable[[Plan], T], plan: Plan) -> T:
    def by_reference(step: Step) -> Step:
        context = dict(step.context)
        if "tokenizer" in context:
            context["tokenizer"] = dataclasses.replace(context["tokenizer"], use_fastokens=False)
        branches = tuple(
            dataclasses.replace(branch, steps=tuple(map(by_reference, branch.steps)))
            for branch in step.branches
        )
        return dataclasses.replace(step, context=context, branches=branches)

    def without_fastokens(plan: Plan) -> Plan:
        steps, parts = map(by_reference, plan.steps), map(without_fastokens, plan.parts)
        return dataclasses.replace(plan, steps=tuple(steps), parts=tuple(parts))

    try:
        return run(plan)
    except FastokensDisagrees:
        logger.warning(
            "fastokens disagrees with `tokenizers` on this data; starting again without it"
        )
        return run(without_fastokens(plan))


def _as_json(value: Any) -> Any:
    if isinstance(value, ChatTokenizer):
        entry = value.entry()
        return {
            "name": value.name,
            "json_sha256": value.json_sha256,
            "template_fingerprint": entry["template_fingerprint"],
            "template_date": entry["template_date"],
            "special_tokens": entry["special_tokens"],
            "fastokens": value.use_fastokens,
        } | value.template.terms()
    if hasattr(value, "describe"):  # A function of the user's, or a scorer.
        return value.describe()
    if isinstance(value, pl.Expr):
        # What a Python function will do cannot be hashed, so such a job is always new.
        content = uuid.uuid4().bytes if "python_udf" in str(value) else value.meta.serialize()
        return {"expression": str(value), "sha256": hashlib.sha256(content).hexdigest()}
    if isinstance(value, np.ndarray):
        return {"count": len(value), "sha256": hashlib.sha256(value.tobytes()).hexdigest()}
    if dataclasses.is_dataclass(value):
        return {name: _as_json(inner) for name, inner in vars(value).items()}
    if isinstance(value, Mapping):
        return {name: _as_json(inner) for name, inner in sorted(value.items())}
    if isinstance(value, np.generic):
        return value.item()
    return [_as_json(item) for item in value] if isinstance(value, tuple) else value
