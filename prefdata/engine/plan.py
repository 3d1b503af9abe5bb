"""A whole pipeline as data: what to read, and the steps to apply."""

import contextlib
import dataclasses
import functools
import logging
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa

from prefdata.engine.executors import open_executor
from prefdata.engine.job import Job, Progress, Result
from prefdata.engine.steps import Step
from prefdata.sources.inputs import Selection, find_inputs
from prefdata.sources.options import ReadOptions
from prefdata.storage import Location
from prefdata.tokens.encoder import FastokensDisagrees

logger = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Plan:
    sources: tuple[Any, ...]
    selection: Selection
    options: ReadOptions
    steps: tuple[Step, ...] = ()

    def then(self, *steps: Step) -> "Plan":
        return dataclasses.replace(self, steps=(*self.steps, *steps))

    def last(self, name: str) -> Step | None:
        return next((step for step in reversed(self.steps) if step.name == name), None)


@dataclass(frozen=True)
class Tables:
    """What a plan wrote to a temporary folder."""

    result: Result

    def of(self, output: str) -> Iterator[pa.Table]:
        """One table for each task that had rows for this output."""
        for file in self.result.files:
            if file["output"] == output:
                with Location(file["uri"]).open() as source:
                    yield pa.ipc.open_stream(source).read_all()


@contextlib.contextmanager
def run_to_tables(
    plan: Plan, workers: int | None = 1, progress: Progress | None = None
) -> Iterator[Tables]:
    """Run a plan on this machine. Its outputs last until the block ends."""
    inputs = find_inputs(plan.sources, plan.selection)
    with tempfile.TemporaryDirectory(prefix="prefdata-") as temporary:

        def run(plan: Plan) -> Result:
            job = Job(inputs, plan.options, plan.steps, Location.of(temporary))
            with open_executor("local", workers) as executor:
                return job.run(executor, functools.partial(_write_arrow, job.folder), progress)

        yield Tables(with_tokenizer_fallback(run, plan))


def with_tokenizer_fallback(run: Callable[[Plan], T], plan: Plan) -> T:
    def by_reference(step: Step) -> Step:
        options = dict(step.options)
        if "tokenizer" in options:
            options["tokenizer"] = dataclasses.replace(options["tokenizer"], use_fastokens=False)
        branches = tuple(
            dataclasses.replace(branch, steps=tuple(map(by_reference, branch.steps)))
            for branch in step.branches
        )
        return dataclasses.replace(step, options=options, branches=branches)

    try:
        return run(plan)
    except FastokensDisagrees:
        logger.warning(
            "fastokens disagrees with `tokenizers` on this data; starting again without it"
        )
        return run(dataclasses.replace(plan, steps=tuple(map(by_reference, plan.steps))))


def _write_arrow(folder: Location, output: str, number: int, table: pa.Table) -> dict[str, Any]:
    file = folder / f"{output}/{number}.arrow"
    with file.create() as sink, pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return {"uri": file.uri}
