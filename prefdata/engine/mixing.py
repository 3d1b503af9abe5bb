"""Run a mix: each part as a job of its own, and then the mix's steps on all their pairs."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from prefdata.engine.exchange import Scattered, scatter
from prefdata.engine.job import Job, Result, bucket_count, task_bytes
from prefdata.engine.plan import Plan
from prefdata.engine.tasks import Receipt, Sink, read_arrow, write_arrow
from prefdata.sources.inputs import Input, find_inputs
from prefdata.support.spans import numbers
from prefdata.support.storage import Location
from prefdata.support.tally import add_up
from prefdata.table.schema import ORDER, PIECE_BITS, with_column

_TO_MIX = "to-mix"


class Found(NamedTuple):
    """A plan's inputs."""

    inputs: list[Input]
    of_parts: list["Found"]

    @staticmethod
    def of(plan: Plan) -> "Found":
        if not plan.parts:
            return Found(find_inputs(plan.sources, plan.selection), [])
        parts = list(map(Found.of, plan.parts))
        return Found([each for part in parts for each in part.inputs], parts)


def job_for(plan: Plan, found: Found, scratch: Location, *, is_stored: bool = True) -> Job:
    if not plan.parts:
        return Job(found.inputs, plan.options, plan.steps, scratch, is_stored=is_stored)
    jobs = []
    for number, (part, own) in enumerate(zip(plan.parts, found.of_parts, strict=True)):
        part = replace(part, steps=(*part.steps[:-1], replace(part.steps[-1], output=_TO_MIX)))
        jobs.append(job_for(part, own, scratch / f"inputs/part-{number}", is_stored=is_stored))
    return _MixJob(plan, jobs, scratch)


class _MixJob(Job):
    def __init__(self, plan: Plan, parts: Sequence[Job], scratch: Location) -> None:
        self.options, self.steps, self._task_bytes = plan.options, plan.steps, task_bytes()
        self._parts = dict(zip(plan.part_names, parts, strict=True))
        self.inputs = [each for part in parts for each in part.inputs]
        self._identify(scratch, {"step": "mix", "sources": [part.recipe for part in parts]})

    def _read(self, result: Result, sink: Sink, folder: Location) -> tuple[Scattered, int, int]:
        tasks, size, counts = list[tuple[Any, ...]](), 0, {}
        for number, (name, part) in enumerate(self._parts.items()):
            part.folder = self.folder / f"parts/{number}"
            own_sink = functools.partial(_part_sink, sink, part.folder, result.tasks)
            own = part.run_quietly(self._executor, own_sink, self._progress)
            counts[name] = own.counts
            for file in own.files:
                if file["output"] == _TO_MIX:
                    tasks.append((Location(file["uri"]), len(result.piece_pairs), len(tasks)))
                    size += file["bytes"]
                else:
                    result.files.append(file)
            result.inputs += own.inputs
            result.examples += own.examples
            result.piece_pairs += own.piece_pairs
            result.tasks += own.tasks
            result.slow |= own.slow
        result.counts = _one_chain(counts)
        buckets = bucket_count(size, self._task_bytes)
        scatter_part = functools.partial(_scatter_part, buckets=buckets, folder=folder)
        return Scattered.of(folder, self._run("Mixing", "mix", scatter_part, tasks)), buckets, size


def _part_sink(
    sink: Sink, folder: Location, first_task: int, output: str, number: int, table: pa.Table
) -> dict[str, Any] | None:
    if output != _TO_MIX:
        return sink(output, first_task + number, table)
    return write_arrow(folder, output, number, table) | {"bytes": table.nbytes}


def _scatter_part(
    file: Location, first_piece: int, number: int, *, buckets: int, folder: Location
) -> Receipt:
    table, name = read_arrow(file), f"{number}.arrow"
    table = with_column(table, ORDER, numbers(table[ORDER]) + (first_piece << PIECE_BITS))
    return {"scattered": {name: scatter(table, buckets, folder / name)}}


def _one_chain(counts_by_source: dict[str, list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """As if all were read together, and each source's steps then let the others' pairs pass."""
    chain = add_up(counts[:1] for counts in counts_by_source.values())
    for source, counts in counts_by_source.items():
        for step in counts[1:]:
            rows = chain[-1]["out"]
            passing = {"split": "all", "in": rows, "out": rows + step["out"] - step["in"]}
            chain.append(step | passing | {"source": source})
    return chain
