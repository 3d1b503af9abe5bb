"""An objective with its settings and added terms, checked against the shards that it reads."""

import functools
import inspect
import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefdata.errors import require, require_choice
from prefdata.formats.endings import require_one_ending
from prefdata.formats.manifest import Manifest
from prefdata.formats.packs import RC_KINDS
from prefdata.formats.upgrade import has_mixed_endings
from prefdata.stop_term import (
    BOTH_WEIGHT,
    ON_BY_DEFAULT,
    Ending,
    require_a_stop_token,
    treats_length,
)
from prefdata.support.settings import flag
from prefdata.support.spans import Floats
from prefdata.tokens.rows import ChatEncoder, Ids
from prefdata_train.config import FitSettings
from prefdata_train.data import Step
from prefdata_train.objectives import (
    LOSS_PARAMETERS,
    OBJECTIVES,
    BuiltIn,
    Objective,
    Side,
)
from prefdata_train.terms import Terms

logger = logging.getLogger(__name__)

_BOTH_WEIGHT_OF_REWARDS = 0.5  # At 1, a reward model is slow to learn limits.


@dataclass(frozen=True)
class Method:
    objective: Objective
    parameters: dict[str, Any]
    terms: Terms
    joint: bool = False
    both_weight: float | None = None  # None if the shards have no such pair.

    @property
    def split(self) -> str:
        return self.objective.split if isinstance(self.objective, BuiltIn) else "train"

    @property
    def compares_replies(self) -> bool:
        """Whether it trains a policy on pairs."""
        return self.objective.head == "policy" and self.split == "train"

    @property
    def default_learning_rate(self) -> float:
        return 2e-5 if self.split == "sft" else 1e-6 if self.objective.head == "policy" else 1e-5

    def losses(self, chosen: Side, rejected: Side) -> Tensor:
        losses = self.objective.loss(chosen, rejected, **self.parameters)
        require(
            isinstance(losses, Tensor) and losses.shape == chosen.length.shape,
            f"The loss {self.objective.name} must return a tensor with one value for each pair. "
            "Leave the averaging to the trainer.",
        )
        return losses

    @torch.enable_grad()
    def slopes(self, lengths: Tensor) -> Tensor:
        """How hard the loss pulls on a token, in pairs whose sides of these lengths score alike."""
        shifts = lengths.new_zeros(2, len(lengths)).requires_grad_()
        tails = dict.fromkeys(("tail_logp", "tail_log_ratio"), 0 * lengths)
        sides = (Side(length=lengths, logp=by - lengths, log_ratio=by, **tails) for by in shifts)
        (gradient,) = torch.autograd.grad(self.losses(*sides).sum(), shifts)
        require(
            gradient.isfinite().all() and gradient.any(),
            f"The stop term is in proportion to the slope of {self.objective.name} where two sides "
            "score alike, and it has none. Pass --stop-form likelihood, or --stop-weight 0.",
        )
        return gradient.abs().sum(0)

    def weights(self, step: Step) -> Floats:
        """Each pair's share of the mean. Cross-entropy is a mean over tokens."""
        factors = step.scored_lengths[:, 0] if self.split == "sft" else np.ones(len(step.pairs))
        if self.both_weight is not None:
            factors = np.where(step.fact("kind") == "rc_both", self.both_weight, factors)
        return np.asarray(step.fact("weight") * factors)

    def identity(self) -> dict[str, Any]:
        """What a resumed run must agree on."""
        objective = self.objective
        identity = {"objective": objective.name, **self.parameters, "joint_scoring": self.joint}
        identity |= self.terms.identity() | {"rc_both_weight": self.both_weight}
        if not isinstance(objective, BuiltIn):
            source = _source_of(objective.loss)
            identity["custom_loss"] = [source, objective.reference, objective.whole_step]
        return identity


def _source_of(loss: Any) -> Any:
    """As much of a loss as can be compared with another run's."""
    if isinstance(loss, functools.partial):
        return [_source_of(loss.func), _plain(dict(enumerate(loss.args)) | loss.keywords)]
    try:
        if inspect.isroutine(loss):
            return inspect.getsource(loss)
        return [_plain(getattr(loss, "__dict__", {})), inspect.getsource(type(loss))]
    except (OSError, TypeError):  # Typed at a prompt.
        return None


def _plain(values: dict[Any, Any]) -> dict[str, Any]:
    return {str(k): v for k, v in values.items() if isinstance(v, int | float | str | None)}


def choose_method(objective: str | Objective, settings: FitSettings, manifest: Manifest) -> Method:
    """Refuse each combination that would train, but would not be the method that it names."""
    require(not callable(objective), "Wrap your loss: objective=prefdata_train.Objective(loss).")
    if isinstance(objective, str):
        require_choice("objective", objective, OBJECTIVES)
        objective = OBJECTIVES[objective]
    require_choice("head", objective.head, ("policy", "reward", "odin"))
    name, shards, poet = objective.name, settings.shards, manifest["poet"]
    is_policy, has_one_length = objective.head == "policy", poet and poet["equal_lengths"]

    parameters = {
        key: value for key, value in objective.parameters.items() if key in LOSS_PARAMETERS
    }
    for key, default in objective.parameters.items():
        kind = inspect.signature(objective.loss).parameters[key].kind
        is_required = default is inspect.Parameter.empty and not kind.name.startswith("VAR_")
        require(
            key in LOSS_PARAMETERS or not is_required, f"Give {name}'s `{key}` a default value."
        )
    for key in LOSS_PARAMETERS:
        if (value := getattr(settings, key)) is not None:
            require(key in parameters, f"{name} has no use for {flag(key)}. Leave it out.")
            parameters[key] = value
        require(parameters.get(key) is not inspect.Parameter.empty, f"{name} needs {flag(key)}.")
    if isinstance(objective, BuiltIn):
        most = objective.alpha_at_most
        require(
            parameters.get("alpha", 0) <= most, f"Give {name}'s --alpha a value from 0 to {most:g}."
        )
    require(
        objective.needs_reference or settings.rc_scoring is None,
        f"--rc-scoring applies to policies with a reference, which {name} is not. Leave it out.",
    )

    method = Method(objective, parameters, Terms(0.0, "hold", 0.0))
    for key in ("stop_weight", "nll_weight"):
        require(
            method.compares_replies or not getattr(settings, key),
            f"{flag(key)} adds to a policy's loss on pairs, which {name} is not. Leave it out.",
        )
    by_default = float(method.compares_replies and treats_length(manifest["recipe"]))
    stop_weight = by_default if settings.stop_weight is None else settings.stop_weight
    require(
        stop_weight or settings.stop_form == FitSettings.stop_form,
        "--stop-form does nothing without the stop term. Leave it out, or add --stop-weight 1.",
    )
    method = replace(method, terms=Terms(stop_weight, settings.stop_form, settings.nll_weight))
    split = manifest["splits"].get(method.split)
    remedy = "with --sft-fraction" if method.split == "sft" else "with smaller held-out fractions"
    require(
        split and split["pairs"],
        f"{name} trains on the {method.split} split, and {shards} has none. "
        f"Prepare the data again {remedy}.",
    )
    require(
        not (has_one_length and isinstance(objective, BuiltIn) and objective.needs_length_gap),
        f"POET gave both sides one length in {shards}, so {name} would be plain dpo. "
        "Use --objective dpo, or prepare the data again without --poet.",
    )
    kinds = {kind for kind, count in manifest["splits"][method.split]["kinds"].items() if count}
    require(
        "rc_both" in kinds or settings.rc_both_weight is None,
        f"{shards} has no rc_both pairs for --rc-both-weight to weigh. Leave it out.",
    )
    if "rc_both" in kinds:
        usual = BOTH_WEIGHT if method.terms.holds else 1 if is_policy else _BOTH_WEIGHT_OF_REWARDS
        given = settings.rc_both_weight
        method = replace(method, both_weight=usual if given is None else given)
    is_balanced = any(step["step"] == "balance" for step in manifest["recipe"])
    if poet and kinds.intersection(RC_KINDS) and not (is_policy or is_balanced):
        logger.warning(
            "Rc-BT's pairs are never cut, so a reward model can learn length from them in spite "
            "of POET. For one that follows limits, prepare with --balance --rcbt"
        )
    if not (is_policy and kinds.intersection(RC_KINDS)):
        return method
    require(
        not settings.nll_weight or kinds.difference(RC_KINDS),
        f"{shards} has only Rc-BT pairs, which prefer a prompt and not a reply, so --nll-weight "
        "would do nothing. Leave it out, or prepare the data again without --augmented-only.",
    )
    require(
        objective.reference,
        f"{shards} has Rc-BT pairs, which compare one response under two prompts. With no "
        f"reference model, {name} would rank the prompts by how likely they make it already. "
        "Use --objective dpo, or prepare the data again without --rcbt.",
    )
    joint = settings.rc_scoring != "response"
    require(
        objective.joint or not joint,
        f"{shards} has Rc-BT pairs, and joint scoring is defined only for a loss on the difference "
        f"of summed log-probabilities, which {name} is not. Add --rc-scoring response.",
    )
    return replace(method, joint=joint)


def ending_to_remove(
    settings: FitSettings, method: Method, shards: Manifest, tokenizer: Any, *, is_new: bool
) -> Ids:
    """The template's ending, if the shards hold it and a reward model must not read it."""
    if method.objective.head == "policy":
        return ()
    require(
        not (is_new and has_mixed_endings(shards)),
        f"In {settings.shards}, pairs with a length instruction have an ending, and the model "
        "would score without one. Prepare the data again with --overwrite.",
    )
    if not (shards["poet"] and shards["poet"]["eos"] == "keep"):
        return ()
    require_one_ending(shards["counts"], settings.shards)
    return ChatEncoder(tokenizer, shards["tokenizer"]).ending()


def check_endings(settings: FitSettings, method: Method, ending: Ending | None) -> None:
    """Refuse a stop term that could not work, and say so where it is on by default."""
    if method.terms.stop_weight:
        require_a_stop_token(ending, settings.shards, "--stop-weight 0")
        if settings.stop_weight is None:
            logger.info(ON_BY_DEFAULT, "--stop-weight 0")
