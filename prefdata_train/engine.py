"""The DeepSpeed engine, behind the few operations that are the same at every ZeRO stage."""

import contextlib
import io
import itertools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from prefdata.errors import PrefdataError
from prefdata_train.batches import Batch, make_groups
from prefdata_train.ranks import Ranks
from prefdata_train.scoring import Scorer

MOMENTS = ("exp_avg", "exp_avg_sq")

# What a rank runs when it has no pairs: ZeRO needs equally many passes on every rank.
FILLER = Batch.of(make_groups([[0], [0]], [-1, 0], [(1, 1, 1, 1)]))


def _import_deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    with contextlib.redirect_stdout(io.StringIO()):  # It reports on operators that we do not use.
        import deepspeed
    logger = logging.getLogger("DeepSpeed")
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.setLevel(logging.ERROR)
    # Otherwise the first collective on a CPU compiles a shared-memory operator, for a minute.
    getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False
    return deepspeed


class Engine:
    def __init__(
        self, scorer: Scorer, config: dict[str, Any], ranks: Ranks, weight_decay: float
    ) -> None:
        self.scorer, self.ranks = scorer, ranks
        self.trainable = {name: p for name, p in scorer.named_parameters() if p.requires_grad}
        matrices = [p for p in self.trainable.values() if p.ndim > 1]
        vectors = [p for p in self.trainable.values() if p.ndim <= 1]
        groups: list[dict[str, Any]] = [
            {"params": matrices, "weight_decay": weight_decay},
            {"params": vectors, "weight_decay": 0.0},
        ]
        # DeepSpeed's own AdamW would need a compiler.
        self._adam = torch.optim.AdamW(groups, lr=0.0, fused=True)
        self._stage = config["zero_optimization"]["stage"]
        self._norm: Tensor | None = None
        if not self._stage and not config["bf16"]["enabled"]:  # DeepSpeed reports no norm here.
            limit = config["gradient_clipping"] or float("inf")
            self._adam.register_step_pre_hook(lambda *_: self._clip(limit))
            config = config | {"gradient_clipping": 0.0}
        self._deepspeed = _import_deepspeed(ranks.device)
        try:
            self._engine, *_ = self._deepspeed.initialize(
                model=scorer, optimizer=self._adam, config=config
            )
        except (AssertionError, ValueError) as error:
            reason = " ".join(str(error).split())
            raise PrefdataError(f"DeepSpeed refuses its configuration: {reason}") from error
        masters = [master for group in self._adam.param_groups for master in group["params"]]
        if not self._stage:
            self._masters = dict(zip([*matrices, *vectors], masters, strict=True))
        # Start AdamW's state here. ZeRO-0 in bf16 has counted a step already, and ZeRO-1 and 2
        # give access only to state that exists once their first parameter group has stepped.
        for master in masters if self._stage < 3 else ():
            moments = {part: torch.zeros_like(master) for part in MOMENTS}
            self._adam.state[master] = {"step": master.new_zeros(()), **moments}

    def _clip(self, limit: float) -> None:
        self._norm = torch.nn.utils.clip_grad_norm_(self.trainable.values(), limit)

    def __call__(self, batch: Batch) -> Tensor:
        scores: Tensor = self._engine(batch)
        return scores

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of `loss` to the step's. DeepSpeed would average over the ranks."""
        self._engine.backward(loss * self.ranks.count)

    def step(self, learning_rate: float) -> float:
        """Update the weights, and return the gradient's norm before clipping."""
        for group in self._adam.param_groups:
            group["lr"] = learning_rate
        self._engine.step()
        if not self._engine.was_step_applied():
            return float("nan")
        return float(self._engine.get_global_grad_norm() if self._norm is None else self._norm)

    def read(self, name: str, part: str = "weight") -> Tensor:
        """A whole fp32 weight or one of its `MOMENTS`. Every rank must ask."""
        parameter, utils = self.trainable[name], self._deepspeed.utils
        if not self._stage:
            value = self._local(parameter, part)
        elif part == "weight":
            value = utils.safe_get_full_fp32_param(parameter)
        else:
            value = utils.safe_get_full_optimizer_state(parameter, part)
        return value.detach()

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.read(name)) for name in self.trainable)

    def restore(self, stored: Callable[[str, str], Tensor], steps: int) -> None:
        """Take every weight and moment from `stored(name, part)`, as after `steps` updates."""
        for name in self.trainable:
            self._write(name, "weight", stored(name, "weight"))
        # A step that moves nothing copies the weights to the model, and makes ZeRO-3's state.
        self.backward(0 * self(FILLER).sum())
        self.step(0.0)
        for name, part in itertools.product(self.trainable, MOMENTS):
            self._write(name, part, stored(name, part))
        for state in self._adam.state.values():
            state["step"].fill_(steps)

    def _write(self, name: str, part: str, value: Tensor) -> None:
        parameter, utils = self.trainable[name], self._deepspeed.utils
        value = value.to(self.ranks.device)
        if not self._stage:
            self._local(parameter, part).copy_(value)
        elif part == "weight":
            utils.safe_set_full_fp32_param(parameter, value)
        else:
            utils.safe_set_full_optimizer_state(parameter, value, part)

    def _local(self, parameter: Any, part: str) -> Tensor:
        master = self._masters[parameter]
        value: Tensor = master.data if part == "weight" else self._adam.state[master][part]
        return value

    def close(self) -> None:
        self._engine.destroy()
