"""What we add to a policy's loss on pairs: the stop term, and the chosen side's cross-entropy."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from prefdata.formats.packs import RC_KINDS
from prefdata.stop_term import RC_EMPHASIS, WEIGHTS, side_roles, stop_term
from prefdata_train.data import Step


@dataclass(frozen=True)
class Terms:
    """The settings of these names, with the stop term's default worked out."""

    stop_weight: float
    stop_form: str
    nll_weight: float | None

    @property
    def holds(self) -> bool:
        """Whether the starting model's probability of stopping is needed at each token."""
        return bool(self.stop_weight) and self.stop_form == "hold"

    def identity(self) -> dict[str, Any]:
        return {
            "stop_weight": self.stop_weight,
            "stop_form": self.stop_form,
            "nll_weight": self.nll_weight if self.holds else self.nll_weight or None,
        }

    def of(self, step: Step, pair_weights: Tensor, slopes: Tensor) -> "StepTerms":
        """`slopes` scale each pair's terms: for the hold form, they are the loss's own."""
        roles = side_roles(pa.RecordBatch.from_struct_array(step.pairs))
        facts = (*roles, np.isin(step.fact("kind"), RC_KINDS), step.scored_lengths[:, 0])
        is_plain, is_met, is_rc, tokens = (torch.tensor(each).to(slopes) for each in facts)
        # Rc-BT's two pairs prefer a prompt, not a reply: their chosen side may be the worse reply.
        counted = pair_weights * (1 - is_rc)
        nll_shares = (1 - is_rc) * pair_weights.sum() / (float(counted @ tokens) or 1)

        stop = self.stop_weight * slopes
        nll = torch.full_like(slopes, self.nll_weight) if self.nll_weight else None
        if self.holds and self.nll_weight is None:  # As much for a pair, whatever else a step has.
            nll = WEIGHTS["cross_entropy"] * stop * counted.sum() / (float(pair_weights.sum()) or 1)
        weights = {"stop": stop} if self.stop_weight else {}
        weights |= {} if nll is None else {"nll": nll}
        emphasis = RC_EMPHASIS * self.stop_weight * is_rc
        return StepTerms(weights, is_plain, is_met, nll_shares, emphasis)


@dataclass(frozen=True)
class StepTerms:
    """Each tensor has an entry for each pair, or for each of its sides."""

    weights: dict[str, Tensor]  # Of the terms that are in use.
    is_plain: Tensor
    is_met: Tensor
    nll_shares: Tensor  # They make the cross-entropy a mean over the step's chosen tokens.
    emphasis: Tensor  # Of the decisions to stop, in the log-ratios.

    def values(self, scores: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """[pairs] for each term, before its weight."""
        if not self.weights:
            return {}
        if "drift" in scores:
            stop = stop_term(scores["drift"], scores["stop_logp"], self.is_plain, self.is_met)
        else:
            stop = -(scores["stop_logp"] * (self.is_plain + self.is_met)).mean(1)
        values = {"stop": stop, "nll": -scores["logp"][:, 0] * self.nll_shares}
        return {name: values[name] for name in self.weights}
