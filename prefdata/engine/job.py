"""Run a pipeline as tasks: scan each file, read each piece, then process each bucket.

How the data is divided follows from the input alone, so the output is the same on any executor.
A task whose receipt is in the job's folder is not run again, which is all that resuming takes.
"""

import functools
import itertools
import logging
import math
import os
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from operator import itemgetter
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_128

from prefdata.engine.exchange import Run, Scattered, into_buckets, scatter_again
from prefdata.engine.executors import Executor, LocalExecutor
from prefdata.engine.pairing import (
    as_part_of_reading,
    pair_and_scatter,
    rule_and_steps,
    sample_candidates,
)
from prefdata.engine.pieces import bundled, file_state, placed_pieces, scan_files, scan_range, spool
from prefdata.engine.plan import Step
from prefdata.engine.tasks import Receipt, Sink, Stage, read_and_scatter
from prefdata.errors import Resumable, require
from prefdata.formats.manifest import recipe_entry
from prefdata.layouts.options import ReadOptions
from prefdata.reading.first_pair import add_first_pairs
from prefdata.reading.pieces import Piece
from prefdata.reasons import warn_of
from prefdata.recognition.survey import Survey, check_surveys, warn_of_reversed_scores
from prefdata.sources.inputs import InMemory, Input
from prefdata.steps.sample import MAX_COPIES
from prefdata.support.notebook import notebook_progress
from prefdata.support.process import without_collecting
from prefdata.support.spans import offsets_of
from prefdata.support.storage import Location, digest, of_each
from prefdata.support.tally import add_up
from prefdata.support.terminal import Progress
from prefdata.support.version import __version__
from prefdata.table.schema import CANDIDATE_IN

logger = logging.getLogger(__name__)


_TASK_BYTES = 24 << 20  # A worker's memory is a small multiple of this.
_MOST_GROWTH = 3  # Of rows into pairs, as with `--pairing all`, before they get more buckets.
_LIBRARIES = ("pyarrow", "polars", "tokenizers", "fastokens")


@dataclass
class Result:
    inputs: list[dict[str, Any]] = field(default_factory=list)
    counts: list[dict[str, Any]] = field(default_factory=list)
    files: list[dict[str, Any]] = field(default_factory=list)
    examples: list[dict[str, Any]] = field(default_factory=list)  # Dropped rows that have a detail.
    slow: dict[str, float] = field(default_factory=dict)  # The sums of `Tally.slow`.
    tasks: int = 0  # Those that may have written files, which are named by their numbers.
    piece_pairs: list[int] = field(default_factory=list)  # Or candidates, that each piece gave.

    def add(self, receipts: list[Receipt]) -> None:
        self.tasks += len(receipts)
        self.counts += add_up(receipt["counts"] for receipt in receipts)
        self.files += [file for receipt in receipts for file in receipt["files"]]
        self.examples += [example for receipt in receipts for example in receipt["examples"]][:1]
        for reason, amount in (item for receipt in receipts for item in receipt["slow"]):
            self.slow[reason] = self.slow.get(reason, 0) + amount


class Job:
    def __init__(
        self,
        inputs: Sequence[Input],
        options: ReadOptions,
        steps: Sequence[Step],
        scratch: Location,
        *,
        is_stored: bool = True,
    ) -> None:
        self.options, self.steps = options, steps
        self._task_bytes = task_bytes()
        self._files = [
            spool(source, scratch / f"inputs/{number}") if isinstance(source, InMemory) else source
            for number, source in enumerate(inputs)
        ]
        locations = [file.location for file in self._files]
        self._states = of_each(locations, file_state)
        # A look at the first rows must not wait for a huge file's hash.
        is_hashed = is_stored or not options.first_rows
        self._hashes = of_each(locations, lambda file: file.hash(xxh3_128()) if is_hashed else "")
        self.inputs = [(f.name, own) for f, own in zip(self._files, self._hashes, strict=True)]
        self._identify(scratch)

    def _identify(self, scratch: Location, *of_reading: dict[str, Any]) -> None:
        self.versions = _installed_versions()
        reading = msgspec.to_builtins(recipe_entry("read", self.options))
        reading["task_bytes"] = self._task_bytes
        self.recipe = [reading, *of_reading, *(step.describe() for step in self.steps)]
        self.id = digest([self.inputs, self.recipe, self.versions])
        self.folder = scratch / f"job-{self.id[:16]}"

    def run(self, executor: Executor, sink: Sink, progress: Progress | None = None) -> Result:
        result = self.run_quietly(executor, sink, progress or notebook_progress())
        for notice in (reason for reason, amount in result.slow.items() if amount >= 1):
            logger.warning("%s", notice)
        warn_of(result.counts)
        return result

    def run_quietly(self, executor: Executor, sink: Sink, progress: Progress) -> Result:
        self._executor, self._progress = executor, progress
        result, folder, steps = Result(), self.folder / "buckets-0", self.steps
        pairs, buckets, size = self._read(result, sink, folder / "0")
        if CANDIDATE_IN in pairs.schema.names:
            pairs, steps, size = self._pair(result, sink, pairs, buckets, folder)
            folder = self.folder / "buckets-paired"
        most_rows = max((step.most_rows for step in steps), default=0)
        growth = min(MAX_COPIES, max(1, most_rows // max(1, result.counts[-1]["out"])))
        needed = bucket_count(size * growth, self._task_bytes)
        if needed > _MOST_GROWTH * buckets:
            buckets, grown = needed, self.folder / "buckets-grown"
            pairs = scatter_again(pairs, buckets, grown / "0", self._relays("0"))
            folder.delete()
            folder = grown
        self._through(_stages(steps), result, sink, pairs, buckets, folder)
        return result

    def _through(
        self,
        stages: list[list[Step]],
        result: Result,
        sink: Sink,
        pairs: Scattered,
        buckets: int,
        folder: Location,
        label: str = "",
    ) -> list[Scattered]:
        """With a `label`, the last stage is left to the caller, who gets its buckets."""
        split, of_branches, parts = "all", [], []
        for number, steps in enumerate(stages, 1):
            name, is_last = f"{label}{number}", number == len(stages)
            parts = into_buckets(pairs, buckets, folder, self._relays(name))
            if label and is_last:
                break
            folder = self.folder / f"buckets-{name}"
            scatter_to = None if is_last else folder / "0"
            in_order = not is_last and any(s.regroup == "order" for s in stages[number][:1])
            starts = offsets_of(np.array(result.piece_pairs)) if in_order else None
            stage = Stage(steps, split, buckets, result.tasks, sink, scatter_to, starts)
            receipts = self._process(stage, parts, name)
            own_end = len(result.counts) + len(steps)
            result.add(receipts)
            of_branches += result.counts[own_end:]
            del result.counts[own_end:]
            pairs = Scattered.of(scatter_to, receipts) if scatter_to else pairs
            split = next((s.context["part"] for s in steps[::-1] if "part" in s.context), split)
        result.counts += of_branches  # Last, whichever stage set their parts aside.
        return parts

    def _pair(
        self, result: Result, sink: Sink, read: Scattered, buckets: int, folder: Location
    ) -> tuple[Scattered, list[Step], int]:
        """Scatter the candidates' pairs. Also returns the steps that are left, and the bytes."""
        has_labels = "unlabelled" not in result.counts[0]["figures"]
        rule, early, later = rule_and_steps(self.options, self.steps, has_labels=has_labels)
        stages: list[list[Step]] = [*(_stages(early) if early else ()), []]
        parts = self._through(stages, result, sink, read, buckets, folder, "of-replies-")
        if rule.needs_a_sample and not self.options.lists_candidates:
            sample = functools.partial(sample_candidates, rule=rule, share=1 / buckets)
            samples = self._run("Sampling replies", "sample", sample, [(each,) for each in parts])
            rule = rule.fitted_to([each["sample"] for each in samples])
        target = self.folder / "buckets-paired/0"
        pair = functools.partial(
            pair_and_scatter,
            rule=rule,
            buckets=buckets,
            file_bytes=2 * self._task_bytes,
            folder=target,
            sink=sink,
        )
        receipts = self._run("Pairing", "pair", pair, list(enumerate(parts, result.tasks)))
        folder.delete()
        result.add(receipts)
        result.counts = as_part_of_reading(result.counts)
        firsts = sorted(filter(None, (each["first"] for each in receipts)), key=itemgetter(0))
        add_first_pairs(result.inputs, [pair for _, pair in firsts if pair])
        return Scattered.of(target, receipts), later, sum(each["bytes"] for each in receipts)

    def _read(self, result: Result, sink: Sink, folder: Location) -> tuple[Scattered, int, int]:
        """Scatter the input's pairs. Also returns the number of buckets, and the pairs' bytes."""
        if sum(state[0] for state in self._states) > self._task_bytes:
            self._executor.warm_up(__name__)  # While this process scans.
        pieces, size, notes, surveys = self._scan(result)
        buckets = bucket_count(size, self._task_bytes)
        read = functools.partial(
            read_and_scatter,
            options=self.options,
            buckets=buckets,
            file_bytes=2 * self._task_bytes,
            folder=folder,
            sink=sink,
        )
        linked = [each for each in pieces if each[0].is_whole_file]
        tasks = [([each],) for each in pieces if not each[0].is_whole_file]
        done = self._run("Reading", "read", read, [(linked,), *tasks] if linked else tasks)
        receipts = sorted(
            (own for each in done for own in each["pieces"]), key=itemgetter("number")
        )
        (self.folder / "pieces").delete()
        result.add(receipts)
        result.counts[0]["changed"] = dict(
            sorted((notes + Counter(result.counts[0]["changed"])).items())
        )
        warn_of_reversed_scores(surveys, result.counts[0])
        add_first_pairs(result.inputs, [each["first"] for each in receipts if each["first"]])
        result.piece_pairs = [receipt["places"] for receipt in receipts]
        return Scattered.of(folder, receipts), buckets, sum(each["bytes"] for each in receipts)

    def _scan(
        self, result: Result
    ) -> tuple[list[tuple[Piece, Location]], int, Counter[str], list[Survey]]:
        scan = functools.partial(scan_files, options=self.options, piece_bytes=self._task_bytes)
        files = list(zip(self._files, self._states, strict=True))
        bundles = [files] if self.options.first_rows else bundled(files, self._task_bytes)
        tasks = [(each, self.folder / f"pieces/{number}") for number, each in enumerate(bundles)]
        receipts = self._run("Scanning", "scan", scan, tasks)
        ranges = [
            (*bundle[0], folder, *cut)
            for (bundle, folder), receipt in zip(tasks, receipts, strict=True)
            for cut in receipt["ranges"]
        ]
        scan = functools.partial(scan_range, piece_bytes=self._task_bytes)
        of_ranges = iter(self._run("Scanning lines", "lines", scan, ranges) if ranges else ())

        surveys = [msgspec.convert(receipt["surveys"], list[Survey]) for receipt in receipts]
        check_surveys(
            self._files[0].name, all_surveys := [*itertools.chain(*surveys)], self.options
        )

        pieces: list[tuple[Piece, Location]] = []
        notes: Counter[str] = Counter()
        size, checksums = 0, iter(self._hashes)
        for (bundle, folder), receipt, found in zip(tasks, receipts, surveys, strict=True):
            parts = [next(of_ranges) for _ in receipt["ranges"]] or [receipt]
            pieces += placed_pieces(bundle, found, parts, folder, len(pieces))
            size += sum(piece["bytes"] for part in parts for piece in part["pieces"])
            notes.update(receipt["notes"])
            # `first_rows` can leave some files unread.
            for (file, state), kind, survey in zip(bundle, receipt["formats"], found, strict=False):
                facts: dict[str, Any] = {"name": file.name, "bytes": state[0]}
                facts |= {"xxh128": next(checksums), "format": kind, "layout": survey.layout}
                facts |= {"columns": dict(survey.columns), "unused": list(survey.unused)}
                result.inputs.append(facts)
        return pieces, size, notes, all_surveys

    def _relays(self, stage: str) -> Run:
        return lambda name, *work: self._run("Exchanging", f"relay-{stage}-{name}", *work)

    def _process(self, stage: Stage, parts: list[Scattered], number: str) -> list[Receipt]:
        tasks = [(bucket, pairs, dict[int, dict[str, Any]]()) for bucket, pairs in enumerate(parts)]
        for position, step in enumerate(stage.steps):
            if step.census and step.census.only_with in (None, *parts[0].schema.names):
                count = functools.partial(stage.count, position=position)
                phase = f"count-{number}-{position}"
                summaries: Sequence[Any] = [None] * len(tasks)
                if step.census.count:
                    title = f"Counting for {step.name}"
                    summaries = _Summaries(self._finish(title, phase, count, tasks))
                options = step.census.share(summaries)
                for (_, _, shared), new in zip(tasks, options, strict=True):
                    shared[position] = new
        if not any(step.runs_here for step in stage.steps):
            return self._run("Processing", f"process-{number}", stage.process, tasks)
        for bucket, _, shared in tasks:
            shared[0] = {"progress": functools.partial(self._in_part, bucket, len(tasks))}
        return self._run("Processing", f"process-{number}", stage.process, tasks, LocalExecutor(1))

    def _in_part(self, number: int, parts: int, title: str, done: int, total: int) -> None:
        self._progress(
            f"{title}, part {number + 1} of {parts}" if parts > 1 else title, done, total
        )

    def _run(self, *work: Any) -> list[Receipt]:
        return [receipt.read_json() for receipt in self._finish(*work)]

    def _finish(
        self,
        title: str,
        phase: str,
        task: Callable[..., Receipt],
        arguments: Sequence[tuple[Any, ...]],
        executor: Executor | None = None,
    ) -> list[Location]:
        folder = self.folder / f"receipts/{phase}"
        names = [f"{number}.json" for number in range(len(arguments))]
        finished = {name for name, info in folder.files().items() if info.size}
        pending = [
            (folder / n, a) for n, a in zip(names, arguments, strict=True) if n not in finished
        ]
        done = len(names) - len(pending)
        self._progress(title, done, len(names))
        for _ in (executor or self._executor).map(
            functools.partial(_leave_receipt, task, self.versions), pending
        ):
            done += 1
            self._progress(title, done, len(names))
        require(
            folder.files().keys() >= set(names),
            f"The workers' files are not in {self.folder}. Use storage that all nodes share.",
        )
        return [folder / name for name in names]


@dataclass
class _Summaries(Sequence[Any]):
    """Read one at a time, since together they can grow with the data."""

    receipts: list[Location]

    def __len__(self) -> int:
        return len(self.receipts)

    def __getitem__(self, number: Any) -> Any:
        return self.receipts[number].read_json()["summary"]


@functools.cache
def _installed_versions() -> dict[str, str]:
    return {"prefdata": __version__} | {name: metadata.version(name) for name in _LIBRARIES}


def _leave_receipt(
    task: Callable[..., Receipt], versions: dict[str, str], item: tuple[Location, tuple[Any, ...]]
) -> None:
    receipt, arguments = item
    if receipt.info().size:  # A power cut can leave an empty one.
        return
    for name, own in _installed_versions().items():
        if own != versions[name]:
            raise Resumable(
                f"A worker on {socket.gethostname()} has {name} {own}, and the job has "
                f"{versions[name]}, which could give other shards. Install one version everywhere."
            )
    with without_collecting():
        receipt.write_json(task(*arguments))


def task_bytes() -> int:
    return int(os.environ.get("PREFDATA_TASK_BYTES", _TASK_BYTES))


def bucket_count(size: int, task_bytes: int) -> int:
    count = math.ceil(size / task_bytes)
    # An even number leaves fewer workers idle at the end.
    return count + count % 2 if count > 1 else 1


def _stages(steps: Sequence[Step]) -> list[list[Step]]:
    stages: list[list[Step]] = [[]]
    for position, step in enumerate(steps):
        is_repeated = any(
            s.census and s.census.count and not s.census.only_with for s in steps[position:]
        )
        stores = any(s.runs_once or (s.is_costly and is_repeated) for s in stages[-1][-1:])
        if step.regroup or stores or (step.runs_here and stages[-1]):
            stages.append([])
        stages[-1].append(step)
    return stages
