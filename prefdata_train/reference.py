"""The starting model's scores, computed once and kept on disk."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from prefdata.errors import PrefdataError
from prefdata.support.spans import offsets_of
from prefdata.support.storage import digest
from prefdata_train.data import Schedule, Step
from prefdata_train.forward.scorer import Scores

logger = logging.getLogger(__name__)

_VERSION = 1


class Reference:
    """A record for each pair: its sides' scores, any log-odds of stopping, and a checksum.

    A record that was never written, was torn by a crash or has rotted fails that checksum. All
    that the values depend on is in the file's name.
    """

    def __init__(
        self, folder: Path, schedule: Schedule, depends_on: dict[str, Any], columns: int, odds: bool
    ) -> None:
        """`columns` says how many of the scorer's are kept."""
        self.schedule, self._columns = schedule.first_epoch(), columns
        self._sides_bytes, self._slot_bytes = 2 * columns * 8, 4 * odds
        depends_on = depends_on | ({"stop_odds": True} if odds else {})
        self._key = digest([_VERSION, schedule.split.name, depends_on])[:32]
        self._path = folder / f"{schedule.split.name}-{self._key}.v{_VERSION}.bin"

    def __getitem__(self, step: Step) -> Scores:
        if (records := self._read(step)) is None:
            raise PrefdataError(f"{self._path} was damaged. Run the same command to mend it.")
        sides = np.frombuffer(b"".join(each[: self._sides_bytes] for each in records), "<f8")
        odds = np.frombuffer(b"".join(each[self._sides_bytes :] for each in records), "<f4")
        return Scores(torch.tensor(sides).view(-1, 2, self._columns), torch.tensor(odds).double())

    def missing_steps(self) -> set[int]:
        stale = list(self._path.parent.glob(f"{self.schedule.split.name}-*.bin"))
        if stale and self._path not in stale:
            logger.info("%s is for another model, precision or data: computing anew.", stale[0])
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.touch()
        steps = enumerate(self.schedule.steps())
        return {number for number, (_, step) in steps if self._read(step) is None}

    def write(self, step: Step, scores: Scores) -> None:
        sides = scores.sides[..., : self._columns].cpu().numpy().astype("<f8")
        odds = scores.stop_odds.cpu().numpy().astype("<f4")
        by_pair = zip(sides, np.split(odds, offsets_of(step.slots.sum(1))[1:-1]), strict=True)
        with self._path.open("r+b") as file:
            for (pair, start, size), parts in zip(self._places(step), by_pair, strict=True):
                record = b"".join(part.tobytes() for part in parts)[:size]
                os.pwrite(file.fileno(), record + self._checksum(pair, record), start)

    def _read(self, step: Step) -> list[bytes] | None:
        records = []
        with self._path.open("rb") as file:
            for pair, start, size in self._places(step):
                stored = os.pread(file.fileno(), size + 8, start)
                if stored[size:] != self._checksum(pair, stored[:size]):
                    return None
                records.append(stored[:size])
        return records

    def _places(self, step: Step) -> Iterator[tuple[int, int, int]]:
        """Each pair's number, where its record starts, and its size before the checksum."""
        starts = step.pair_numbers * (self._sides_bytes + 8) + step.first_slots * self._slot_bytes
        sizes = self._sides_bytes + step.slots.sum(1) * self._slot_bytes
        return zip(step.pair_numbers.tolist(), starts.tolist(), sizes.tolist(), strict=True)

    def _checksum(self, pair: int, record: bytes) -> bytes:
        return xxhash.xxh3_64_digest(self._key.encode() + record, seed=pair)[::-1]


@dataclass(frozen=True)
class Data:
    """Each step with its epoch, and with the reference's scores where the run needs them."""

    schedule: Schedule
    reference: Reference | None

    def steps(self, start: int = 0) -> Iterator[tuple[int, Step, Scores | None]]:
        for epoch, step in self.schedule.steps(start):
            yield epoch, step, self.reference[step] if self.reference else None
