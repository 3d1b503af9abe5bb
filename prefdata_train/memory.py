"""Will it fit? An estimate of each device's memory and of the disk, before any weight is read."""

import contextlib
import logging
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from prefdata.errors import PrefdataError, require
from prefdata_train.config import FitSettings
from prefdata_train.forward.heads import CHUNK_BYTES
from prefdata_train.forward.parity import is_out_of_memory

logger = logging.getLogger(__name__)

_GIB = 1 << 30
_SAFE_SHARE = 0.9  # Of a device. The estimate leaves out what allocators and libraries hold.
_SAVERS = (
    "--gradient-checkpointing, a lower --micro-batch-tokens, --zero 3, --offload-optimizer or "
    "--lora-rank"
)


@dataclass(frozen=True)
class Footprint:
    """What decides a run's memory."""

    parameters: int
    trained: int
    width: int  # Bytes of a weight or an activation.
    layers: int
    hidden: int
    inner: int  # Of the feed-forward layers that one token passes through.
    vocabulary: int  # 0 for a reward model.
    tokens: int
    ranks: int
    stage: int
    recomputes: bool
    offloads: bool
    on_gpu: bool
    offloads_weights: bool = False
    widens: bool = False  # Whether gradients in bf16 add up in fp32.
    bucket: int = 0  # The gradients that ZeRO reduces at once.

    @staticmethod
    def of(model: Any, config: dict[str, Any], **run: Any) -> "Footprint":
        """`config` is DeepSpeed's."""
        text, zero, sizes = (
            model.config.get_text_config(),
            config["zero_optimization"],
            list(model.parameters()),
        )
        inner = next(
            filter(
                None,
                (getattr(text, n, None) for n in ("moe_intermediate_size", "intermediate_size")),
            ),
            0,
        )
        return Footprint(
            parameters=sum(each.numel() for each in sizes),
            trained=sum(each.numel() for each in sizes if each.requires_grad),
            width=model.dtype.itemsize,
            layers=text.num_hidden_layers,
            hidden=text.hidden_size,
            inner=(inner if isinstance(inner, int) and inner else 4 * text.hidden_size)
            * (getattr(text, "num_experts_per_tok", None) or 1),
            vocabulary=0 if hasattr(model, "score") else text.vocab_size,
            stage=zero["stage"],
            offloads=zero.get("offload_optimizer", {}).get("device", "none") != "none",
            offloads_weights=zero.get("offload_param", {}).get("device", "none") != "none",
            widens=config["bf16"]["enabled"]
            and config.get("data_types", {}).get("grad_accum_dtype") == "fp32",
            bucket=int(zero["reduce_bucket_size"]),
            **run,
        )

    @property
    def state(self) -> int:
        """The weights, gradients and optimizer on a device. No run can need less."""

        def share(stage: int) -> float:
            return 1 / self.ranks if self.stage >= stage else 1

        copies = 2 + (self.stage > 0 or self.width < 4)  # AdamW's moments, and an fp32 weight.
        leaves = self.offloads and self.on_gpu
        optimizer = 0 if leaves else 4 * copies * share(1)
        # Stage 2 adds wider gradients up on the device, even if it offloads.
        is_moved = leaves and (self.stage == 3 or (self.stage == 2 and not self.widens))
        gradients = 0 if is_moved else (4 if self.widens else self.width) * share(2)
        weights = 0 if self.offloads_weights and self.on_gpu else self.width * share(3)
        return int(self.parameters * weights + self.trained * (optimizer + gradients))

    @property
    def total(self) -> int:
        layer = self.tokens * (self.width * (11 * self.hidden + 4 * self.inner) + 8 * self.hidden)
        kept = self.tokens * self.hidden * self.width * self.layers + layer
        chunk = min(
            CHUNK_BYTES["cuda" if self.on_gpu else "cpu"], 4 * self.tokens * self.vocabulary
        )
        head = chunk + 4 * self.vocabulary * self.hidden * (self.trained > self.parameters / 2)
        # ZeRO steps on an fp32 copy of its share of the gradients.
        stepping = (
            4
            * self.trained
            // self.ranks
            * (self.stage > 0 and not (self.offloads and self.on_gpu))
        )
        passing = head + (kept if self.recomputes else layer * self.layers)
        bucket = self.width * min(self.trained, self.bucket) * (self.stage > 0 and self.on_gpu)
        saving = 0 if self.on_gpu else self.width * self.parameters  # A fresh copy, on the host.
        return self.state + bucket + max(stepping, passing, saving)


def device_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    whole = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return whole // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def check_memory(footprint: Footprint, available: int) -> None:
    """Refuse what surely cannot fit, and warn of what probably will not."""
    needs = (
        f"about {footprint.total / _GIB:,.1f} GiB of the {available / _GIB:,.1f} GiB on each device"
    )
    if footprint.total <= _SAFE_SHARE * available:
        logger.info("This run needs %s.", needs)
        return
    remedy = f"Try {_SAVERS}; or more devices."
    require(footprint.state <= available, f"This run cannot fit: it needs {needs}. {remedy}")
    logger.warning("This run may not fit: it needs %s. %s", needs, remedy)


def check_disk(footprint: Footprint, settings: FitSettings, steps: int) -> None:
    """A new checkpoint is whole before the oldest goes. The model comes beside those kept."""
    run, checkpoint = Path(settings.out), 12 * footprint.trained
    saved = 4 * footprint.parameters if settings.lora_merge else footprint.width * footprint.trained
    written = steps // settings.checkpoint_every if settings.checkpoint_every else 0

    def needed(keep: int) -> int:
        return max(min(written, keep + 1) * checkpoint, min(written, keep) * checkpoint + saved)

    own = sum(path.stat().st_size for path in run.glob("checkpoints/*/*"))
    disk = shutil.disk_usage(next(filter(Path.exists, (run, *run.absolute().parents))))
    room, need = disk.free + own, needed(settings.keep_checkpoints)
    remedy = (
        "--keep-checkpoints 1"
        if needed(1) <= room
        else "--checkpoint-every 0"
        if saved <= room
        else "another --out"
    )
    require(
        need <= room or not disk.total,  # Some network mounts report no size.
        f"Checkpoints and the model need {need / _GIB:,.1f} GiB in {run}, which has room for "
        f"{room / _GIB:,.1f} GiB. Free some space, or pass {remedy}.",
    )


@contextlib.contextmanager
def naming_a_lack_of_memory(remedy: str = _SAVERS) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise PrefdataError(f"The job ran out of memory. Try {remedy}.") from error
