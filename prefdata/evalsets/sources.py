"""The rows that sets are made from: read once, then streamed from disk as often as needed."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import polars as pl
import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from prefdata.engine.collect import run_to_tables
from prefdata.engine.executors import Executor, LocalExecutor, Resources
from prefdata.engine.plan import Plan, Step
from prefdata.errors import PrefdataError, require
from prefdata.formats.manifest import Manifest, holds_trajectories, is_prepared, read_manifest
from prefdata.formats.packs import SIDES
from prefdata.formats.results import READ_NAMES
from prefdata.formats.sets import CANDIDATES, GAP_IN, PROMPT_SETS, STYLES, EvalSetFile, header_of
from prefdata.io.opening import InputFile
from prefdata.pipeline import Pairs, plan_of
from prefdata.steps.settings import CleanSettings
from prefdata.steps.votes import drop_duplicates
from prefdata.support.draws import uniform
from prefdata.support.process import without_collecting
from prefdata.support.settings import flag
from prefdata.support.spans import numbers
from prefdata.support.storage import Location, StrPath
from prefdata.support.tally import ROW, Tally
from prefdata.table.conversation import Message
from prefdata.table.measures import with_word_counts
from prefdata.table.other_columns import free_name
from prefdata.table.questions import question_hashes
from prefdata.table.schema import (
    COUNTS,
    ORDER,
    PAIR_KEY,
    PAIRS_OF_ROW,
    TIE_VOTES,
    Messages,
    in_input_order,
    messages_column,
    with_column,
)

logger = logging.getLogger(__name__)

# A user's column with one of these names would be taken for ours, or for a model's results.
_TAKEN = {*READ_NAMES, "chosen_prompt", "rejected_prompt", "weight"} - {"id", "tools", *STYLES}
_FROM_QUALITY = ("length", "satisfied")


Part = Callable[[], pa.Table]
T = TypeVar("T")
_PART_BYTES = 4 << 20  # All the sets of a part are 14 times that.
_PARTS_AHEAD = 4  # Workers' results wait in this process, which writes the one file.


@dataclass(frozen=True)
class Sources:
    parts: list[Part]
    counts: list[dict[str, Any]]  # What reading and cleaning did, as in a manifest.
    word_counter: str
    files: list[Location]  # That were read.
    executor: Executor = field(default_factory=lambda: LocalExecutor(1))
    are_rewrites: bool = False
    are_trajectories: bool = False

    def map(
        self, task: Callable[..., T], keywords: Sequence[Mapping[str, Any]] = ()
    ) -> Iterator[T]:
        """The workers' results for each part, with that part's `keywords`."""
        items = list(zip(self.parts, keywords or [{}] * len(self.parts), strict=True))
        return self.executor.map(functools.partial(_on_part, task), items, _PARTS_AHEAD)

    def here(self) -> "Sources":
        return dataclasses.replace(self, executor=LocalExecutor(1))

    def sample(self, size: int, seed: int) -> "Sources":
        lowest, total, firsts = np.empty(0), 0, []
        for draws in self.map(functools.partial(_draws, seed=seed)):
            lowest, total = np.union1d(lowest, draws)[:size], total + len(draws)
            firsts.append(draws.min())
        parts: list[Part] = [
            functools.partial(_sampled, part, seed, lowest[-1])
            for part, first in zip(self.parts, firsts, strict=True)
            if first <= lowest[-1]
        ]
        kept = dataclasses.replace(self, parts=parts)
        tally = Tally("sample", rows_in=total, rows_out=sum(kept.map(len)))
        tally.count("dropped", "not_sampled", total - tally.rows_out)
        return dataclasses.replace(kept, counts=[*self.counts, tally.to_json()])


def _on_part(task: Callable[..., T], item: tuple[Part, Mapping[str, Any]]) -> T:
    with without_collecting():
        return task(item[0](), **item[1])


def _draws(part: pa.Table, seed: int) -> Any:
    return uniform(part["id"].to_pylist(), seed, "evalset/sample")


def _sampled(load: Part, seed: int, highest: float) -> pa.Table:
    part = load()
    return part.filter(_draws(part, seed) <= highest)


@contextlib.contextmanager
def open_sources(
    pairs: Pairs, kinds: Sequence[str], reference: str | None, resources: Resources
) -> Iterator[Sources]:
    """No part is empty."""
    plan = plan_of(pairs)
    paths = _paths_among(plan.sources)
    if built := next((path for path in paths if header_of(path)), None):
        yield _rewrites(EvalSetFile(built), plan, kinds)
        return
    only_prompts = set(kinds) <= set(PROMPT_SETS)
    require(only_prompts or not reference, "--reference is for the set `instructions` alone.")
    with contextlib.ExitStack() as stack:

        def run(plan: Plan) -> Sources:
            step = Step("evalset", with_prompt_ids, output="rows")
            tables = stack.enter_context(run_to_tables(plan.then(step), resources))
            counts = tables.result.counts[:-1]
            return Sources(
                tables.slices("rows", _PART_BYTES),
                counts,
                plan.options.word_counter,
                [each.location for each in tables.inputs if isinstance(each, InputFile)],
                tables.executor,
                are_trajectories=plan.options.responses == "trajectory",
            )

        if reference:
            yield run(_as_prompts(plan, reference))
            return
        try:
            sources = run(_cleaned(pairs))
        except PrefdataError as not_pairs:
            if not only_prompts:
                raise
            try:
                sources = run(_as_prompts(plan, "output" if "instructions" in kinds else None))
            except PrefdataError as not_prompts:
                same = str(not_prompts) == str(not_pairs)
                both = f"As pairs: {not_pairs} As prompts: {not_prompts}"
                raise (not_pairs if same else PrefdataError(both)) from None
        yield sources


def prepared_among(sources: Sequence[Any]) -> list[Manifest]:
    """The manifests of those inputs that are prepared folders."""
    folders = map(Location.of, _paths_among(sources))
    return [read_manifest(folder) for folder in folders if is_prepared(folder)]


def as_prepared(sources: Sequence[Any], name: str, default: Any) -> Any:
    """The value of a setting with which the prepared folders among these inputs were made."""
    steps = [step for each in prepared_among(sources) for step in each["recipe"]]
    used = list({str(step[name]): step[name] for step in steps if name in step}.values())
    require(len(used) <= 1, f"The data was prepared with {used}. Choose one with {flag(name)}.")
    if used:
        logger.info("using %s %r, as the data was prepared", flag(name), used[0])
    return used[0] if used else default


def _items_among(sources: Sequence[Any]) -> list[Any]:
    return [item for s in sources for item in (s if isinstance(s, list | tuple) else [s])]


def _paths_among(sources: Sequence[Any]) -> list[StrPath]:
    paths = (item for item in _items_among(sources) if isinstance(item, str | os.PathLike))
    return [path for path in paths if not str(path).startswith("hf://")]


def _cleaned(pairs: Pairs) -> Plan:
    """Clean as the user did, in this pipeline or in preparing its folder, and deduplicate."""
    plan = plan_of(pairs)
    if own := [step for step in plan.all_steps if step.name == "clean"]:
        settings = dataclasses.asdict(own[-1].settings)
    else:
        used = [_cleaning_of(manifest) for manifest in prepared_among(plan.sources)]
        used += [{}] * (len(_items_among(plan.sources)) - len(used))
        settings = used[0] if used and all(each == used[0] for each in used) else {}
        if any(used) and not settings:
            logger.warning("the inputs were not all cleaned alike, so the defaults clean them all")
    *steps, dedup = plan_of(pairs.clean(**settings).dedup()).steps
    plan = dataclasses.replace(plan, steps=(*steps, dataclasses.replace(dedup, function=_dedup)))
    prepared = prepared_among(plan.sources)
    if any(manifest["recipe"][0]["verbatim"] for manifest in prepared):
        plan = plan.reading(verbatim=True)
    return plan.reading(responses="trajectory") if any(map(holds_trajectories, prepared)) else plan


def _cleaning_of(manifest: Manifest) -> dict[str, Any]:
    """The settings that were not the defaults."""
    cleaned = [entry for entry in manifest["recipe"] if entry["step"] == "clean"]
    entry = cleaned[-1] if cleaned else {"keep_equal_scores": True}
    return {
        key: value for key, value in entry.items() if value != getattr(CleanSettings, key, value)
    }


def with_styles(table: pa.Table, column: str) -> pa.Array:
    """The column, told apart by RM-Bench's styles: a text may stand for two, and counts twice."""
    names = [column, *(name for name in STYLES if name in table.column_names)]
    joined = pl.concat_str(pl.all().cast(pl.String), separator=" ", ignore_nulls=True)
    return pl.DataFrame(table.select(names)).select(joined).to_series().to_arrow()


def _dedup(table: pa.Table, tally: Tally) -> pa.Table:
    keys = {name: with_styles(table, name).cast(pa.string()) for name in ("id", PAIR_KEY)}
    keys |= {name: table[name] for name in (ORDER, TIE_VOTES) if name in table.column_names}
    keys["place"] = np.arange(len(table))
    return table.take(drop_duplicates(pa.table(keys), tally)["place"])


def with_prompt_ids(table: pa.Table, tally: Tally) -> pa.Table:
    names = table.column_names
    ours = _TAKEN | {name for name in names if name.startswith(GAP_IN)}
    for index, name in enumerate(names):
        names[index] = free_name(name, names, ours)
    table = in_input_order(table.rename_columns(names))
    ids = [f"{number:016x}" for number in question_hashes(table).tolist()]
    table = table.append_column("prompt_id", pa.array(ids, pa.string()))
    if PAIRS_OF_ROW not in names or "chosen_index" not in names:
        return table
    rows = (f"{id} {row}" for id, row in zip(ids, table[ROW].to_pylist(), strict=True))
    replies = (map(xxh3_64_hexdigest, Messages(table[side]).digests()) for side in SIDES)
    columns = (rows, table[PAIRS_OF_ROW].to_pylist(), *replies)
    for (name, kind), values in zip(CANDIDATES.items(), columns, strict=True):
        table = table.append_column(name, pa.array(values, kind))
    return table


def _as_prompts(plan: Plan, reference: str | None) -> Plan:
    settings = {"column": reference, "word_counter": plan.options.word_counter}
    return plan.reading(prompts_only=True).then(
        Step("references", _with_references, context=settings)
    )


def _with_references(
    table: pa.Table, tally: Tally, *, column: str | None, word_counter: str
) -> pa.Table:
    """Check rows that were read as bare prompts, and make `column` both of their responses."""
    prompt = Messages(table["prompt"])
    ends = prompt.offsets[1:][prompt.sizes > 0] - 1
    require(
        not prompt.has_role("assistant")[ends].any(),
        "A prompt ends with the assistant's reply. Name the right one with --column prompt=NAME.",
    )
    asks = prompt.has_role("user") & pl.Series(prompt.contents).str.contains(r"\S").to_numpy()
    table = tally.drop(table, {"empty_prompt": ~prompt.any_per_row(asks)})
    if column is None:
        return table
    require(
        column in table.column_names and pl.Series(table[column]).dtype == pl.String,
        f"The input has no text column {column!r}. Name the reference answers, one to a row, "
        "with --reference NAME.",
    )
    texts = table[column].to_pylist()
    answers = messages_column([(Message("assistant", text or ""),) for text in texts])
    for side in SIDES:
        table = with_column(table, side, answers)
    return with_word_counts(table.drop_columns(column), word_counter)


def _rewrites(file: EvalSetFile, plan: Plan, kinds: Sequence[str]) -> Sources:
    """The rows of a `quality` set, from which the paper makes two further sets."""
    facts = pl.DataFrame(file.facts()).filter(set="quality")
    require(
        set(kinds) <= set(_FROM_QUALITY) and len(facts) and len(plan.sources) == 1,
        f"{file.name} is an evaluation set already. Start from the pairs that it was made from; "
        "only `length` and `satisfied` can be made from one `quality` set.",
    )
    require(not plan.all_steps, f"{file.name} cannot be filtered. Filter when you make it.")

    def part() -> pa.Table:
        # Rewrites cost a model's time, so there are never too many to hold at once.
        table = pa.concat_tables(file.tables(1 << 16))
        table = table.filter(numbers(table["set"]) == "quality").combine_chunks()
        table = with_word_counts(table, facts["word_counter"][0])
        remade = {"rejected_prompt", "weight", "direction", "word_limit", *COUNTS}
        table = table.select([name for name in table.column_names if name not in remade])
        return table.append_column(ORDER, pa.array(np.arange(len(table))))

    return Sources(
        [part], [], facts["word_counter"][0], [Location.of(file.name)], are_rewrites=True
    )
