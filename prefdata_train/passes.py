"""Run one step's pairs through the model, a micro-batch at a time, on every rank."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from prefdata_train.batches import Batch
from prefdata_train.engine import FILLER, Engine
from prefdata_train.method import Method
from prefdata_train.objectives import Side
from prefdata_train.steps import Step


@dataclass(frozen=True)
class Outcome:
    """What a step's pairs scored. Every rank has all of it."""

    step: Step
    losses: Tensor  # [pairs]
    weights: Tensor  # [pairs]
    values: Tensor  # [pairs, 2]: what accuracy compares.


@dataclass(frozen=True)
class Passes:
    engine: Engine
    method: Method
    micro_batch_tokens: int

    @torch.no_grad()
    def score(self, step: Step) -> Tensor:
        """[pairs, 2, columns]."""
        scores = self._blank(step)
        for batch, rows in self._batches(step):
            scores[rows] = self.engine(batch)[: len(rows)]
        return self.engine.ranks.sum(scores)

    def evaluate(self, step: Step, reference: Tensor | None) -> Outcome:
        return self._outcome(step, self.score(step), reference)

    def accumulate(self, step: Step, reference: Tensor | None) -> Outcome:
        """Leave the gradient of the step's weighted mean loss in the engine."""
        whole_step = self.method.objective.whole_step
        known = self.score(step) if whole_step else self._blank(step)
        weights = self._weights(step, known, reference)
        shares = weights / weights.sum().clamp(min=torch.finfo(weights.dtype).tiny)
        scores = self._blank(step)
        for batch, rows in self._batches(step):
            live = self.engine(batch)[: len(rows)]
            scores[rows] = live.detach()
            loss = 0 * live.sum()
            if len(rows):
                # A loss that couples pairs sees the others as constants. By the chain rule, the
                # micro-batches' gradients then add up to the whole step's.
                seen = slice(None) if whole_step else rows
                sides = self._sides(step, known.index_copy(0, rows, live), reference, seen)
                loss = (self.method.losses(*sides) * shares[seen]).sum()
            self.engine.backward(loss)
        return self._outcome(step, self.engine.ranks.sum(scores), reference)

    def _batches(self, step: Step) -> Iterator[tuple[Batch, Tensor]]:
        ranks = self.engine.ranks
        for groups, rows in step.share(ranks.rank, ranks.count, self.micro_batch_tokens):
            batch = Batch.of(groups, joint=self.method.joint) if len(rows) else FILLER
            yield batch, torch.as_tensor(rows, device=ranks.device)

    def _blank(self, step: Step) -> Tensor:
        return self._floats(np.zeros((len(step.pairs), 2, len(self.engine.scorer.columns))))

    def _floats(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.float64, device=self.engine.ranks.device)

    def _sides(
        self,
        step: Step,
        scores: Tensor,
        reference: Tensor | None,
        rows: Tensor | slice = slice(None),
    ) -> tuple[Side, Side]:
        values = dict(zip(self.engine.scorer.columns, scores.unbind(2), strict=True))
        values["length"] = self._floats(step.both_sides("length"))
        if reference is not None:
            values["log_ratio"], values["tail_log_ratio"] = (scores - reference.to(scores)).unbind(
                2
            )
        chosen, rejected = ({k: v[rows, side] for k, v in values.items()} for side in (0, 1))
        return Side(**chosen), Side(**rejected)

    def _weights(self, step: Step, scores: Tensor, reference: Tensor | None) -> Tensor:
        chosen, _ = self._sides(step, scores, reference)
        return self.method.weights(self._floats(step.fact("weight")), chosen)

    @torch.no_grad()
    def _outcome(self, step: Step, scores: Tensor, reference: Tensor | None) -> Outcome:
        sides = self._sides(step, scores, reference)
        values = torch.stack([self.method.objective.value_of(side) for side in sides], dim=1)
        weights = self._weights(step, scores, reference)
        return Outcome(step, self.method.losses(*sides).cpu(), weights.cpu(), values.cpu())
