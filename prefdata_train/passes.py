"""Run one step's pairs through the model, a micro-batch at a time, on every rank."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from prefdata.stop_term import drift
from prefdata.support.spans import Ints, owners_of
from prefdata_train.data import Step
from prefdata_train.engine import FILLER, Engine
from prefdata_train.forward.batches import Batch
from prefdata_train.forward.scorer import Scorer, Scores
from prefdata_train.method import Method
from prefdata_train.objectives import Side

RATIOS = {"logp": "log_ratio", "tail_logp": "tail_log_ratio"}


@dataclass(frozen=True)
class Outcome:
    """What a step's pairs scored. Every rank has all of it."""

    step: Step
    losses: Tensor  # [pairs]
    weights: Tensor  # [pairs]
    values: Tensor  # [pairs, 2]: what accuracy compares.
    terms: dict[str, Tensor]  # [pairs] each: the added terms, before their weights.
    ending_shifts: Tensor  # Of each whole side, where the starting model's scores have endings.


@dataclass(frozen=True)
class Passes:
    engine: Engine
    method: Method
    micro_batch_tokens: int

    @torch.no_grad()
    def score(self, step: Step) -> Scores:
        sides = self._floats(np.zeros((len(step.pairs), 2, len(self.engine.scorer.columns))))
        odds = sides.new_zeros(step.slots.sum() if self.method.terms.holds else 0)
        for batch, rows in self._batches(step):
            scores = self.engine(batch)
            sides[rows] = scores.sides[: len(rows)]
            if len(odds) and len(rows):
                odds[step.slots_in(rows)] = scores.stop_odds
        return Scores(self.engine.ranks.sum(sides), self.engine.ranks.sum(odds))

    def evaluate(self, step: Step, reference: Scores | None) -> Outcome:
        loss = StepLoss(self.method, step, reference, self.engine.scorer)
        return loss.outcome(loss.table(self.score(step), np.arange(len(step.pairs))))

    def accumulate(self, step: Step, reference: Scores | None) -> Outcome:
        """Leave the gradient of the step's weighted mean loss in the engine."""
        loss = StepLoss(self.method, step, reference, self.engine.scorer)
        whole_step, every_row = self.method.objective.whole_step, np.arange(len(step.pairs))
        known = loss.table(self.score(step), every_row) if whole_step else loss.blank()
        shares = loss.weights / loss.weights.sum().clamp(min=torch.finfo(torch.float64).tiny)
        table = loss.blank()
        for batch, rows in self._batches(step):
            scores = self.engine(batch)
            # ZeRO-3 hangs unless every rank's backward pass starts from the same outputs.
            total = scores.sides[:0].sum() + scores.stop_odds[:0].sum()
            if len(rows):
                live, at = loss.table(scores, rows), torch.as_tensor(rows, device=table.device)
                table[at] = live.detach()
                # A loss that couples pairs sees the others as constants. By the chain rule, the
                # micro-batches' gradients then add up to the whole step's.
                seen = slice(None) if whole_step else at
                losses = loss.of_pairs(known.index_copy(0, at, live), seen)
                total = total + (losses * shares[seen]).sum()
            self.engine.backward(total)
        return loss.outcome(self.engine.ranks.sum(table))

    def _batches(self, step: Step) -> Iterator[tuple[Batch, Ints]]:
        ranks = self.engine.ranks
        padded = not self.engine.scorer.is_packed
        for groups, rows in step.share(
            ranks.rank, ranks.count, self.micro_batch_tokens, padded=padded
        ):
            yield Batch.of(groups, joint=self.method.joint) if len(rows) else FILLER, rows

    def _floats(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.float64, device=self.engine.ranks.device)


class StepLoss:
    """One step's loss, from a table of scores: [pairs, 2 sides, columns]."""

    def __init__(self, method: Method, step: Step, start: Scores | None, scorer: Scorer) -> None:
        self._method, self._step = method, step
        self._columns = [*scorer.columns, "drift"] if method.terms.holds else scorer.columns
        self._lengths = torch.tensor(step.scored_lengths, dtype=torch.float64, device=scorer.device)
        self._start = self._named(start.sides.to(scorer.device)) if start else {}
        self._start_odds = start.stop_odds.to(scorer.device) if start else torch.empty(0)
        lengths = self._lengths.mean(1)
        self.weights = torch.tensor(method.weights(step)).to(lengths)
        slopes = method.slopes(lengths) if method.terms.holds else torch.ones_like(lengths)
        self._terms = method.terms.of(step, self.weights, slopes)

    def blank(self) -> Tensor:
        return self._lengths.new_zeros(*self._lengths.shape, len(self._columns))

    def table(self, scores: Scores, rows: Ints) -> Tensor:
        """The table's rows for these pairs, from their scores."""
        if not self._method.terms.holds:
            return scores.sides
        drifts = drift(scores.stop_odds, self._start_odds[self._step.slots_in(rows)])
        owners = torch.as_tensor(owners_of(self._step.slots[rows].ravel()), device=drifts.device)
        sums = drifts.new_zeros(2 * len(rows)).index_add(0, owners, drifts)
        return torch.cat([scores.sides, sums.view(-1, 2, 1)], dim=2)

    def of_pairs(self, table: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        losses = self._method.losses(*self._sides(table, rows))
        for name, term in self._terms.values(self._named(table)).items():
            losses = losses + (self._terms.weights[name] * term)[rows]
        return losses

    @torch.no_grad()
    def outcome(self, table: Tensor) -> Outcome:
        values = [self._method.objective.value_of(side) for side in self._sides(table)]
        scores, start, shifts = self._named(table), self._start, table.new_zeros(0)
        if "ends" in start:
            shifts = (scores["ending_logp"] - start["ending_logp"])[start["ends"] > 0]
        return Outcome(
            self._step,
            self.of_pairs(table).cpu(),
            self.weights.cpu(),
            torch.stack(values, dim=1).cpu(),
            {name: term.cpu() for name, term in self._terms.values(scores).items()},
            shifts.cpu(),
        )

    def _named(self, table: Tensor) -> dict[str, Tensor]:
        """[pairs, 2] for each column. A reference may hold only the first few."""
        return dict(zip(self._columns, table.unbind(2), strict=False))

    def _sides(self, table: Tensor, rows: Tensor | slice = slice(None)) -> tuple[Side, Side]:
        scores = self._named(table)
        values = {k: v for k, v in scores.items() if k in Side.__annotations__}
        values["length"] = self._lengths
        if self._method.objective.needs_reference:
            values |= {ratio: values[name] - self._start[name] for name, ratio in RATIOS.items()}
            if self._method.terms.holds:
                of_stopping = scores["stop_logp"] - self._start["stop_logp"]
                values["log_ratio"] += self._terms.emphasis[:, None] * of_stopping
        chosen, rejected = ({k: v[rows, side] for k, v in values.items()} for side in (0, 1))
        return Side(**chosen), Side(**rejected)
