"""The numbers in `metrics.jsonl`, and where they go. Every mean is over pairs, not batches."""

import contextlib
import json
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

import numpy as np
import torch
from torch import Tensor

from prefdata.errors import import_extra
from prefdata.support.notebook import notebook_progress
from prefdata.support.storage import digest
from prefdata_train.checkpoint import RunFolder
from prefdata_train.config import FitSettings
from prefdata_train.method import Method
from prefdata_train.objectives import pearson
from prefdata_train.passes import Outcome

logger = logging.getLogger(__name__)

Metrics = dict[str, float]
_FALLEN = -0.5  # An ending that is 40% less likely. With the stop term, the testbed stays above it.


def _mean(values: Tensor, weights: Tensor) -> float:
    return float((values * weights).sum() / weights.sum()) if weights.sum() else 0.0


def _correct(values: Tensor) -> Tensor:
    """1 where the chosen side scores higher, and a half for a tie."""
    return ((values[:, 0] - values[:, 1]).sign() + 1) / 2


def of_training(outcome: Outcome) -> Metrics:
    metrics = {"loss": _mean(outcome.losses, outcome.weights)}
    for name, term in outcome.terms.items():
        metrics[f"{name}_term"] = _mean(term, outcome.weights)
    kinds, correct = outcome.step.fact("kind"), _correct(outcome.values)
    if "sft" not in kinds:  # Those have no rejected side.
        metrics["accuracy"] = float(correct.mean())
        for kind in np.unique(kinds):
            rows = torch.as_tensor(kinds == kind)
            metrics[f"loss_{kind}"] = _mean(outcome.losses[rows], outcome.weights[rows])
            metrics[f"accuracy_{kind}"] = float(correct[rows].mean())
    return metrics


def of_held_out(outcomes: list[Outcome]) -> Metrics:
    losses = torch.cat([outcome.losses for outcome in outcomes])
    weights = torch.cat([outcome.weights for outcome in outcomes])
    values = torch.cat([outcome.values for outcome in outcomes])
    words = torch.tensor(np.concatenate([outcome.step.both_sides("words") for outcome in outcomes]))
    correct, gap = _correct(values), words[:, 0] - words[:, 1]
    metrics = {
        "eval_pairs": len(values),
        "eval_loss": _mean(losses, weights),
        "eval_accuracy": float(correct.mean()),
        "eval_length_correlation": float(pearson(values.flatten(), words.flatten().double())),
    }
    for name, rows in (("longer", gap > 0), ("shorter", gap < 0)):
        if rows.any():
            metrics[f"eval_accuracy_chosen_{name}"] = float(correct[rows].mean())
    for name in outcomes[0].terms:
        terms = torch.cat([outcome.terms[name] for outcome in outcomes])
        metrics[f"eval_{name}_term"] = _mean(terms, weights)
    if len(shifts := torch.cat([outcome.ending_shifts for outcome in outcomes])):
        metrics["eval_ending_shift"] = float(shifts.mean())
    return metrics


def describe_held_out(metrics: Metrics) -> str:
    strata = [
        f"{metrics[key]:.1%} where the chosen side is {name}"
        for name in ("longer", "shorter")
        if (key := f"eval_accuracy_chosen_{name}") in metrics
    ]
    shift = metrics.get("eval_ending_shift")
    return (
        f"Held out, step {metrics['step']}: loss {metrics['eval_loss']:.4f}; accuracy "
        + ", ".join([f"{metrics['eval_accuracy']:.1%}", *strata])
        + f"; correlation of reward with length {metrics['eval_length_correlation']:+.2f}"
        + ("" if shift is None else f"; ending shift {shift:+.2f}")
    )


def warn_of_a_fall(metrics: Metrics, method: Method) -> bool:
    """Warn if endings have become much less likely, and return whether they have."""
    shift = metrics.get("eval_ending_shift", 0)
    if shift > _FALLEN or not method.compares_replies:
        return False
    remedy = "a higher --stop-weight" if method.terms.stop_weight else "--stop-weight 1"
    logger.warning(
        "After whole held-out replies, the ending is now %.2g times as likely as at the start "
        "(eval_ending_shift %.2f), so replies may grow and never end. Train again with %s.",
        math.exp(shift),
        shift,
        remedy,
    )
    return True


class ProgressLog:
    """A line now and then, with the time left. Lines suit a cluster's log as well as a terminal."""

    def __init__(self, title: str, total: int, shown: bool, done: int = 0) -> None:
        self._title, self._total, self._shown = title, total, shown
        self._done = self._skipped = done
        self._started, self._due = time.monotonic(), 0.0
        self._bar = notebook_progress()

    def advance(self, note: str = "") -> None:
        self._done += 1
        self._bar(self._title, self._done, self._total)
        now = time.monotonic()
        if self._shown and (now >= self._due or self._done == self._total):
            self._due = now + (2 if sys.stderr.isatty() else 10)
            pace = (now - self._started) / (self._done - self._skipped)
            left = timedelta(seconds=round(pace * (self._total - self._done)))
            logger.info("%s %d/%d, %s left%s", self._title, self._done, self._total, left, note)


def require_trackers(settings: FitSettings) -> None:
    for name in ("tensorboard", "wandb"):
        if getattr(settings, name):
            import_extra(name, name)


@contextlib.contextmanager
def recorder(
    settings: FitSettings, run: RunFolder, done: int, is_first: bool
) -> Iterator[Callable[[dict[str, float]], None]]:
    """A function that records one step's metrics, in a run that continues after step `done`."""
    if not is_first:
        yield lambda metrics: None
        return
    if done:
        logger.info("Resuming after step %d.", done)
    run.rewind(done)
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(run.metrics.open("a", buffering=1))
        board = tracker = None
        if settings.tensorboard:
            writer = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
            board = stack.enter_context(writer(run.path / "tensorboard", purge_step=done + 1))
        if settings.wandb:
            identity = run.stored_identity()  # Which an upgrade does not change.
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
