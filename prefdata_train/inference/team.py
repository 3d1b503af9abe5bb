"""The processes that a launcher starts for `score`. The first reads and writes, and all compute."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from prefdata_train.inference.rewards import Scores, Text

_PATIENCE = timedelta(days=7)  # The others wait while the first reads a large input.
_DONE = "done"


class Team:
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def load(self, number: int) -> None:
        """Have the others load that one of the models."""
        self._hand_out([number] * self.size)

    def scores(self, texts: Sequence[Text], own: Scores) -> list[float]:
        """Each gets about as many tokens. Texts with one prompt mostly stay together."""
        order = sorted(range(len(texts)), key=texts.__getitem__)
        tokens = np.cumsum([0, *(len(texts[place].ids) for place in order)])
        cuts = np.searchsorted(tokens, np.linspace(0, tokens[-1], self.size + 1)).tolist()
        shares = [[texts[place] for place in order[a:b]] for a, b in pairwise(cuts)]
        results: list[Any] = [None] * self.size
        dist.gather_object(own(self._hand_out(shares)), results)
        by_place = dict(zip(order, (score for each in results for score in each), strict=True))
        return [by_place[place] for place in range(len(texts))]

    def serve(self, start: Callable[[], Callable[[int], Scores]]) -> None:
        """For all but the first. `start` gives the function that loads a model."""
        load: Callable[[int], Scores] | None = None
        scores: Any = None
        while (task := self._hand_out(None)) != _DONE:
            if isinstance(task, int):
                load, scores = load or start(), None  # One model is held at a time.
                scores = load(task)
            else:
                dist.gather_object(scores(task))

    def _hand_out(self, tasks: list[Any] | None) -> Any:
        own: list[Any] = [None]
        dist.scatter_object_list(own, tasks)
        return own[0]


@contextlib.contextmanager
def launched_team() -> Iterator[Team | None]:
    """None for a process that is alone."""
    if os.environ.get("WORLD_SIZE", "1") == "1":
        yield None
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    dist.init_process_group("gloo", timeout=_PATIENCE)
    team = Team()
    yield team  # After an error, the launcher ends the others.
    if team.rank == 0:
        team._hand_out([_DONE] * team.size)
    dist.destroy_process_group()
