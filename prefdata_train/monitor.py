"""Where progress and metrics go: the terminal, `metrics.jsonl`, TensorBoard, Weights & Biases."""

import contextlib
import json
import logging
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

from prefdata.errors import import_extra
from prefdata.shards.manifest import digest
from prefdata_train.config import FitSettings
from prefdata_train.run_folder import RunFolder

_log = logging.getLogger(__name__)


class Progress:
    """A line now and then, with the time left. Lines suit a cluster's log as well as a terminal."""

    def __init__(self, title: str, total: int, shown: bool, done: int = 0) -> None:
        self._title, self._total, self._shown = title, total, shown
        self._done = self._skipped = done
        self._started, self._due = time.monotonic(), 0.0

    def advance(self, note: str = "") -> None:
        self._done += 1
        now = time.monotonic()
        if self._shown and (now >= self._due or self._done == self._total):
            self._due = now + (2 if sys.stderr.isatty() else 10)
            pace = (now - self._started) / (self._done - self._skipped)
            left = timedelta(seconds=round(pace * (self._total - self._done)))
            _log.info("%s %d/%d, %s left%s", self._title, self._done, self._total, left, note)


def require_trackers(settings: FitSettings) -> None:
    for name in ("tensorboard", "wandb"):
        if getattr(settings, name):
            import_extra(name, name)


@contextlib.contextmanager
def recorder(
    settings: FitSettings, run: RunFolder, identity: dict[str, Any], done: int, is_first: bool
) -> Iterator[Callable[[dict[str, float]], None]]:
    """A function that records one step's metrics, in a run that continues after step `done`."""
    if not is_first:
        yield lambda metrics: None
        return
    if done:
        _log.info("Resuming after step %d.", done)
    run.rewind(done)
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(run.metrics.open("a", buffering=1))
        board = tracker = None
        if settings.tensorboard:
            writer = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
            board = stack.enter_context(writer(run.path / "tensorboard", purge_step=done + 1))
        if settings.wandb:
            tracker = import_extra("wandb", "wandb").init(
                project=settings.wandb,
                name=run.path.name,
                id=digest([str(run.path.resolve()), identity])[:16],
                resume="allow",
                dir=run.path,
                config=identity,
            )
            stack.enter_context(tracker).define_metric("*", step_metric="step")

        def record(metrics: dict[str, float]) -> None:
            file.write(json.dumps(metrics) + "\n")
            if board:
                for name, value in metrics.items():
                    board.add_scalar(name, value, metrics["step"])
            if tracker:
                tracker.log(metrics)

        yield record
