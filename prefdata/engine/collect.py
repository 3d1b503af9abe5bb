"""Run a plan into temporary tables, for a caller in this process to read."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from prefdata.engine.executors import Executor, Resources, open_executor
from prefdata.engine.job import Result
from prefdata.engine.mixing import Found, job_for
from prefdata.engine.plan import Plan, Step, with_tokenizer_fallback
from prefdata.engine.tasks import read_arrow, write_arrow
from prefdata.sources.inputs import Input
from prefdata.support.scratch import temporary_folder
from prefdata.support.storage import Location
from prefdata.support.tally import Tally
from prefdata.table.schema import in_input_order

_ALONE = Resources()


@dataclass(frozen=True)
class Tables:
    """What a plan wrote to a temporary folder."""

    result: Result
    inputs: list[Input]
    executor: Executor  # Still open, for further work on the tables.

    def loaders(self, output: str, fewest_rows: int = 0) -> list[Callable[[], pa.Table]]:
        """One for each task that wrote this output. A worker can call them too."""
        files = (f for f in self.result.files if f["output"] == output and f["rows"] >= fewest_rows)
        return [functools.partial(read_arrow, Location(file["uri"])) for file in files]

    def slices(self, output: str, most_bytes: int) -> list[Callable[[], pa.Table]]:
        """As `loaders`, for even parts of each table. None is empty."""
        return [
            functools.partial(_read_slice, Location(file["uri"]), number, count)
            for file in self.result.files
            if file["output"] == output
            for count in [min(file["rows"], -(-file["bytes"] // most_bytes))]
            for number in range(count)
        ]

    def of(self, output: str) -> Iterator[pa.Table]:
        return (load() for load in self.loaders(output))


@contextlib.contextmanager
def run_to_tables(plan: Plan, resources: Resources = _ALONE) -> Iterator[Tables]:
    """Run a plan. Its outputs last until the block ends."""
    found = Found.of(plan)
    with temporary_folder(resources.scratch) as folder, contextlib.ExitStack() as running:

        def run(plan: Plan) -> Tables:
            running.close()  # A first try's workers.
            job = job_for(plan, found, folder, is_stored=False)
            executor = running.enter_context(open_executor(resources))
            sink = functools.partial(write_arrow, job.folder)
            return Tables(job.run(executor, sink, resources.progress), found.inputs, executor)

        yield with_tokenizer_fallback(run, plan)


def run_in_order(plan: Plan, resources: Resources) -> contextlib.AbstractContextManager[Tables]:
    """Run a plan into the output "rows", whose tables follow the order of the input."""
    return run_to_tables(
        plan.then(Step("sort", _sorted, regroup="order", output="rows")), resources
    )


def _read_slice(file: Location, number: int, count: int) -> pa.Table:
    with file.map() as source:
        table = pa.ipc.open_stream(source).read_all()
        return table.take(np.array_split(np.arange(len(table)), count)[number])


def _sorted(table: pa.Table, tally: Tally) -> pa.Table:
    return in_input_order(table)
