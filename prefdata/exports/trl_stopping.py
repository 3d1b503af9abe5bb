"""The stop term on TRL's batches, which hold every chosen side and then every rejected one."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from prefdata.exports.sequences import is_rc
from prefdata.formats.packs import SIDES
from prefdata.stop_term import RC_EMPHASIS, WEIGHTS, Ending, drift, side_roles, stop_term
from prefdata.support.spans import Spans, numbers

# Columns of a prepared data set, each with an entry for both sides.
FACTS, START_ODDS = "stop_facts", "start_odds"
_SURE = -1e-6  # TRL's log-probabilities are fp32, so log(1 - p) means nothing past this one.


def facts_of(pairs: pa.Table) -> pa.Array:
    """For each side: its prompt's tokens, the tokens cut off it, its roles, and `is_a_reply`."""
    starts = [Spans.of(pairs[f"{side}_prompt_ids"]).sizes for side in SIDES]
    cut_off = [
        numbers(pairs[f"{side}_uncut_length"]) - Spans.of(pairs[f"{side}_ids"]).sizes
        for side in SIDES
    ]
    by_side = (starts, cut_off, *(role.T for role in side_roles(pairs)), [~is_rc(pairs)] * 2)
    return pa.array(np.array(by_side, np.int64).T.tolist())


def collated(examples: list[dict[str, Any]]) -> dict[str, Tensor]:
    found = {}
    if FACTS in examples[0]:
        found[FACTS] = torch.tensor([each[FACTS][side] for side in (0, 1) for each in examples])
    if START_ODDS in examples[0]:
        sides = (each[START_ODDS][side] for side in (0, 1) for each in examples)
        found[START_ODDS] = torch.cat(list(map(torch.tensor, sides)))
    return found


def slopes(args: Any, lengths: Tensor) -> Tensor:
    """How hard TRL's loss pulls on a token at the start, as `Method.slopes` works out for ours."""
    beta = torch.full_like(lengths, args.beta)
    unlike_dpo = {
        "hinge": 2 * beta,
        "sigmoid_norm": beta / lengths,
        "ipo": 2 / (beta * lengths),
        "sppo_hard": 2 / beta,
        "sft": 0 * beta,
    }
    weights = args.loss_weights or [1] * len(args.loss_type)
    parts = zip(args.loss_type, weights, strict=True)
    return torch.stack([weight * unlike_dpo.get(name, beta) for name, weight in parts]).sum(0)


class _Pass(NamedTuple):
    logps: Tensor  # [sides]
    of_lengths: Tensor  # [sides]: the log-likelihood of stopping where the side does, or going on.
    odds: Tensor  # [sides, places]


class StopBatch:
    """One batch. Place t of a row is where the model predicts that row's token t + 1."""

    def __init__(self, batch: dict[str, Any], ending: Ending, weight: float) -> None:
        inputs, self._weight = dict(batch), weight
        self._start_odds = inputs.pop(START_ODDS, None)
        start, cut_off, self._is_plain, self._is_met, self._is_a_reply = inputs.pop(FACTS).T
        ids, self._scored = inputs["input_ids"], pad(inputs["completion_mask"][:, 1:], (0, 1)) > 0
        places, next_ids = torch.arange(1, ids.shape[1] + 1).to(ids), ids.roll(-1, 1)
        self._in_reply = self._scored & (places >= start[:, None])
        # With no ending stored, the whole length still tells whether it would have come next.
        is_bare = (cut_off >= ending.from_end) & (not ending.is_stored)
        after = is_bare[:, None] & (places == inputs["attention_mask"].sum(1, keepdim=True))
        self._read = self._in_reply | after
        ends_next = (cut_off == ending.from_end)[:, None]
        self._stops = torch.where(after, ends_next, next_ids == ending.token)
        # TRL hands the model whatever else a batch holds.
        self.inputs = inputs | {
            "shift_labels": next_ids.where(self._scored | after, -100),
            "score_ids": torch.full_like(ids, ending.token)[..., None],
        }
        self._passes: list[_Pass] = []

    @contextlib.contextmanager
    def watching(self, *models: Any) -> Iterator[None]:
        """Note what TRL's calls of these models say of stopping: the policy's comes first."""
        with contextlib.ExitStack() as stack:
            for model in models:
                if model is not None:
                    stack.enter_context(model.register_forward_hook(self._note))
            yield

    def _note(self, model: Any, arguments: Any, outputs: Any) -> None:
        if getattr(outputs, "score_log_probs", None) is None:
            return
        logp = outputs.score_log_probs[..., 0].double().clamp(max=_SURE)
        odds = logp - (-logp.expm1()).log()
        logps = outputs.log_probs * self._scored
        of_lengths = (logsigmoid(torch.where(self._stops, odds, -odds)) * self._read).sum(1)
        self._passes.append(_Pass(logps.sum(1), of_lengths, odds))
        # TRL sums each row, so the emphasis may go to any place of it.
        emphasis = RC_EMPHASIS * self._weight * (1 - self._is_a_reply) * of_lengths
        outputs.log_probs = logps + pad(emphasis.to(logps)[:, None], (0, logps.shape[1] - 1))
        for name, values in list(outputs.items()):  # TRL expects no place after the last token.
            if values.ndim > 1:
                outputs[name] = values[:, :-1]

    def odds_by_pair(self) -> list[list[Any]]:
        """For the column `START_ODDS`, after a pass of the reference."""
        odds, read = self._passes[-1].odds.float().cpu().numpy(), self._read.cpu().numpy()
        sides = [row[places] for row, places in zip(odds, read, strict=True)]
        return list(map(list, zip(sides[: len(sides) // 2], sides[len(sides) // 2 :], strict=True)))

    def terms(self, args: Any) -> dict[str, tuple[Tensor, Tensor]]:
        """Each term's weight and value for each pair, as in `prefdata-train`."""
        logps, of_lengths, odds = self._passes[0]
        start = self._passes[1].odds[self._read] if self._start_odds is None else self._start_odds
        drifts = (0 * odds).masked_scatter(self._read, drift(odds[self._read], start.double()))
        per_side = (drifts.sum(1), of_lengths, self._is_plain, self._is_met)
        lengths = _by_pair(self._in_reply.sum(1)).double()
        weights = self._weight * slopes(args, lengths.mean(1))
        terms = {"stop": (weights, stop_term(*map(_by_pair, per_side)))}
        if "sft" not in args.loss_type:  # Which is the user's own weight of the cross-entropy.
            counts = _by_pair(self._is_a_reply)[:, 0]
            shares = counts * len(counts) / (counts * lengths[:, 0]).sum().clamp(min=1)
            nll = -_by_pair(logps)[:, 0] * shares
            terms["nll"] = (WEIGHTS["cross_entropy"] * weights * counts.double().mean(), nll)
        return terms


def _by_pair(values: Tensor) -> Tensor:
    return values.view(2, -1).T
