"""DeepSpeed: its processes, its configuration, and what is the same at every ZeRO stage."""

import atexit
import contextlib
import difflib
import functools
import io
import itertools
import json
import logging
import os
import socket
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from prefdata.errors import PrefdataError, require
from prefdata_train.config import FitSettings
from prefdata_train.forward.batches import Batch, make_groups
from prefdata_train.forward.scorer import Scorer, Scores

T = TypeVar("T")

_PATIENCE = timedelta(hours=1)  # With a rank that should be doing the same work.
_ERRAND = timedelta(days=7)  # With one that hashes the shards, or loads or writes the model.


@dataclass(frozen=True)
class Ranks:
    """The processes that train together: those of a launcher, or this one alone."""

    rank: int
    count: int
    device: torch.device

    @staticmethod
    def join() -> "Ranks":
        local_rank = int(os.environ.setdefault("LOCAL_RANK", "0"))
        device = torch.device("cpu")
        if torch.cuda.is_available():
            device = torch.device("cuda", local_rank)
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            alone: dict[str, Any] = {}
            if os.environ.get("WORLD_SIZE", "1") == "1":  # No rendezvous, and no open port.
                alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}  # type: ignore[attr-defined]
                for library in ("GLOO", "NCCL"):
                    os.environ.setdefault(f"{library}_SOCKET_IFNAME", socket.if_indextoname(1))
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=_PATIENCE, **alone)
            if alone:
                atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        _waiting_room(dist.group.WORLD)
        return Ranks(dist.get_rank(), dist.get_world_size(), device)

    @staticmethod
    def leave() -> None:
        """DeepSpeed remembers the group, so a process that is alone keeps it for its next run."""
        dist.barrier()
        if dist.get_world_size() > 1:
            _waiting_room.cache_clear()
            dist.destroy_process_group()

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(values)
        return values

    def any(self, condition: bool) -> bool:
        return bool(self.sum(torch.tensor([int(condition)], device=self.device)))

    def first_does(self, task: Callable[[], T]) -> T:
        """Run `task` on the first rank, and give every rank its result or its refusal."""
        return cast(T, self.each_does(task if self.is_first else lambda: None)[0])

    def each_does(self, task: Callable[[], Any]) -> list[Any]:
        """Every rank's result, however long it takes. One's refusal is raised on all."""
        if self.count == 1:
            return [task()]
        try:
            own = task(), None
        except (PrefdataError, OSError) as error:
            own = None, error  # type: ignore[assignment]
        outcomes: list[Any] = [None] * self.count
        dist.all_gather_object(outcomes, own, _waiting_room(dist.group.WORLD))
        for _, refusal in outcomes:
            if refusal:
                raise refusal
        return [result for result, _ in outcomes]


@functools.cache
def _waiting_room(world: Any) -> Any:
    """A group on the CPU. Waiting in one of NCCL's would set off its watchdog."""
    return dist.new_group(backend="gloo", timeout=_ERRAND) if world.size() > 1 else None


# A step is a varying number of micro-batches, each already weighted by its share of the step.
_FIXED = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 1,
    "managed_gradient_accumulation": False,
    "zero_force_ds_cpu_optimizer": False,
}
_NOT_YOURS = {
    "use --batch-size and --micro-batch-tokens": ("train_batch_size", *list(_FIXED)[:3]),
    "use --learning-rate, --schedule, --warmup and --weight-decay": ("optimizer", "scheduler"),
    "use --precision": ("fp16", "amp", "torch_autocast"),
    "only data parallelism is supported": ("pipeline", "tensor_parallel", "sequence_parallel_size"),
}


def engine_config(settings: FitSettings, ranks: Ranks) -> dict[str, Any]:
    """DeepSpeed's configuration, from the settings and the user's own JSON."""
    path = settings.deepspeed_config
    config = _read_config(path) if path else {}
    for remedy, keys in _NOT_YOURS.items():
        for key in keys:
            value = config.pop(key, None)
            is_off = not value or (isinstance(value, dict) and not value.get("enabled", True))
            require(is_off, f'{path} sets "{key}". Remove it: {remedy}.')

    def settle(section: dict[str, Any], key: str, name: str, asked: Any, default: Any) -> Any:
        require(
            asked is None or section.get(key, asked) == asked,
            f'{name} disagrees with "{key}": {section.get(key)} in {path}. Remove one of them.',
        )
        return section.setdefault(key, default if asked is None else asked)

    has_bf16 = ranks.device.type == "cuda" and torch.cuda.get_device_capability()[0] >= 8
    asked_bf16 = settings.precision and settings.precision == "bf16"
    bf16 = settle(config.setdefault("bf16", {}), "enabled", "--precision", asked_bf16, has_bf16)
    settle(config, "gradient_clipping", "--max-grad-norm", settings.max_grad_norm, 1.0)
    zero = config.setdefault("zero_optimization", {})
    if settings.offload_optimizer:
        settle(zero.setdefault("offload_optimizer", {}), "device", "--offload-optimizer", "cpu", "")
    offloads = zero.get("offload_optimizer", {}).get("device", "none") != "none"
    is_simple = ranks.count == 1 and not bf16 and not offloads
    stage = settle(zero, "stage", "--zero", settings.zero, 0 if is_simple else 2)
    require(stage or not offloads, "Offloading the optimizer needs --zero 1, 2 or 3.")
    # DeepSpeed's own 500-million-element buckets take gigabytes, whatever the model's size.
    zero.setdefault("reduce_bucket_size", 50_000_000)
    # Its special hooks for mixtures of experts fail with LoRA, and stacked experts need none.
    zero.setdefault("leaf_module", {"classes": []})
    if bf16 and stage:
        config.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
    return config | _FIXED


def _read_config(path: str) -> dict[str, Any]:
    def without_auto(section: dict[str, Any]) -> dict[str, Any]:
        if section.get("enabled") == "auto":
            return {}
        return {key: value for key, value in section.items() if value not in ("auto", None)}

    try:
        config = json.loads(Path(path).read_bytes(), object_hook=without_auto)
    except (OSError, ValueError) as error:
        raise PrefdataError(f"Cannot read {path} ({error}). Correct --deepspeed-config.") from error
    require(isinstance(config, dict), f"{path} must hold a JSON object. Correct it.")
    if "bfloat16" in config:  # DeepSpeed's older spelling.
        config["bf16"] = config.pop("bfloat16")
    for key in config:  # DeepSpeed passes over a key that it does not know.
        meant = difflib.get_close_matches(key, ("zero_optimization", "gradient_clipping"), 1, 0.85)
        require(meant in ([], [key]), f'{path} has "{key}". Did you mean "{"".join(meant)}"?')
    for key in ("bf16", "zero_optimization", "data_types"):
        require(isinstance(config.get(key, {}), dict), f'{path}: "{key}" must be a JSON object.')
    return dict(config)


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
    if device.type == "cpu":
        # Otherwise the first collective tries out compilers, and builds an operator for a minute.
        vars(deepspeed.ops).setdefault("__compatible_ops__", {})["deepspeed_shm_comm"] = False
    return deepspeed


@contextlib.contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except (AssertionError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise PrefdataError(f"DeepSpeed refuses its configuration: {reason}") from error


class Engine:
    def __init__(
        self, scorer: Scorer, config: dict[str, Any], ranks: Ranks, weight_decay: float
    ) -> None:
        self.scorer, self.ranks = scorer, ranks
        self.trainable: dict[str, Any] = {
            name: p for name, p in scorer.named_parameters() if p.requires_grad
        }
        matrices = [p for p in self.trainable.values() if p.ndim > 1]
        vectors = [p for p in self.trainable.values() if p.ndim <= 1]
        groups: list[dict[str, Any]] = [
            {"params": matrices, "weight_decay": weight_decay},
            {"params": vectors, "weight_decay": 0.0},
        ]
        self._stage = config["zero_optimization"]["stage"]
        self._deepspeed = _import_deepspeed(ranks.device)
        with _refusals():
            self._place(config)
        # DeepSpeed's own AdamW would need a compiler.
        # ZeRO flattens the weights, and before torch 2.9 a fused kernel's index could overflow.
        is_large = sum(getattr(p, "ds_numel", p.numel()) for p in matrices) >= 2**31
        fused = not (is_large and torch.__version__ < "2.9")
        self._adam = torch.optim.AdamW(groups, lr=0.0, fused=fused, foreach=False)
        self._norm: Tensor | None = None
        is_plain = not self._stage and not config["bf16"]["enabled"]
        if is_plain:  # DeepSpeed reports no norm here.
            limit = config["gradient_clipping"] or float("inf")
            self._adam.register_step_pre_hook(lambda *_: self._clip(limit))
            config = config | {"gradient_clipping": 0.0}
        with _refusals():
            self._engine, *_ = self._deepspeed.initialize(
                model=scorer, optimizer=self._adam, config=config
            )
        if is_plain and ranks.count == 1:  # It would copy every gradient, to add it to nothing.
            self._engine.enable_backward_allreduce = False
        masters = [master for group in self._adam.param_groups for master in group["params"]]
        if not self._stage:
            self._masters = dict(zip([*matrices, *vectors], masters, strict=True))
        # Start AdamW's state here. ZeRO-0 in bf16 has counted a step already, and ZeRO-1 and 2
        # give access only to state that exists once their first parameter group has stepped.
        for master in masters if self._stage < 3 else ():
            moments = {part: torch.zeros_like(master) for part in MOMENTS}
            self._adam.state[master] = {"step": master.new_zeros(()), **moments}

    def _place(self, config: dict[str, Any]) -> None:
        """Under ZeRO-3, each weight in turn comes from the first rank, and is partitioned."""
        scorer, device = self.scorer, self.ranks.device
        if self._stage == 3:
            for parameter in scorer.parameters():  # Loading may have kept a few in fp32.
                parameter.data = parameter.data.to(scorer.dtype)
            self._deepspeed.zero.Init(module=scorer, config_dict_or_path=config)
            for module in scorer.modules():
                for name, buffer in module.named_buffers(recurse=False):
                    setattr(module, name, shared := buffer.to(device).contiguous())
                    dist.broadcast(shared, 0)
        else:
            scorer.to(device)
        scorer.device = device

    def _clip(self, limit: float) -> None:
        self._norm = torch.nn.utils.clip_grad_norm_(self.trainable.values(), limit)

    def __call__(self, batch: Batch) -> Scores:
        scores: Scores = self._engine(batch)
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
        self.backward(0 * self(FILLER).sides.sum())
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
        elif self._stage == 3:  # Its setters of whole values forget that the last share is padded.
            size = parameter.ds_tensor.numel()
            padded = torch.nn.functional.pad(
                value.flatten(), (0, size * self.ranks.count - value.numel())
            )
            own = padded.view(-1, size)[self.ranks.rank]
            if part == "weight":
                utils.safe_set_local_fp32_param(parameter, own)
            else:
                utils.safe_set_local_optimizer_state(parameter, own, part)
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
