"""Sort records of a fixed size in flat memory, through temporary files that have no name."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefdata.support.spans import Ints

Records = NDArray[Any]
RUN_BYTES = 8 << 20


class Spool:
    """Records on the disk, to be read any number of times while the block lasts."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._dtype, self.size = dtype, 0

    def __enter__(self) -> "Spool":
        self._file = tempfile.TemporaryFile()
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()

    def add(self, records: Records) -> None:
        self._file.seek(self.size * self._dtype.itemsize)
        self._file.write(records.data)
        self.size += len(records)

    def read(self, start: int, end: int) -> Records:
        self._file.seek(start * self._dtype.itemsize)
        return np.frombuffer(self._file.read((end - start) * self._dtype.itemsize), self._dtype)

    def __iter__(self) -> Iterator[Records]:
        step = RUN_BYTES // self._dtype.itemsize
        return (self.read(start, start + step) for start in range(0, self.size, step))


def in_order(chunks: Iterable[Records], key: Callable[[Records], Ints]) -> Iterator[Records]:
    """A stable sort. No chunk that it yields is empty."""

    def joined(parts: list[Records]) -> Records:
        # As plain bytes, which NumPy moves many times faster than fields.
        whole = np.concatenate([part.view(f"V{part.itemsize}") for part in parts])
        order = np.argsort(np.concatenate(list(map(key, parts))), kind="stable")
        return whole.take(order).view(parts[0].dtype)

    runs = map(joined, _gathered(chunks))
    if (run := next(runs, None)) is None:
        return
    with Spool(run.dtype) as spool:
        ends = []
        while run is not None:
            spool.add(run)
            ends.append(spool.size)
            run = next(runs, None)
        yield from map(joined, _merged(spool, ends, key))


def _gathered(chunks: Iterable[Records]) -> Iterator[list[Records]]:
    held, size = [], 0
    for chunk in filter(len, chunks):
        held.append(chunk)
        if (size := size + chunk.nbytes) >= RUN_BYTES * 0.9:
            yield held
            held, size = [], 0
    if held:
        yield held


def _merged(
    spool: Spool, ends: list[int], key: Callable[[Records], Ints]
) -> Iterator[list[Records]]:
    """In each round, the records of each run that come before all that is yet to be read."""
    starts, step = [0, *ends[:-1]], max(64, 2 * ends[0] // len(ends))
    while starts != ends:
        heads = [spool.read(at, min(at + step, end)) for at, end in zip(starts, ends, strict=True)]
        cut = [run for run, at in enumerate(starts) if at + step < ends[run]]
        if cut:
            last, bounding = min((key(heads[run][-1:])[0], run) for run in cut)
            heads = [
                head[: np.searchsorted(key(head), last, "right" if run <= bounding else "left")]
                for run, head in enumerate(heads)
            ]
        starts = [at + len(head) for at, head in zip(starts, heads, strict=True)]
        yield heads
