"""The processes that train together: those of a launcher, or this one alone."""

import atexit
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from prefdata.errors import PrefdataError

T = TypeVar("T")

# The others wait while the first rank hashes the shards or writes the model.
_PATIENCE = timedelta(hours=1)


@dataclass(frozen=True)
class Ranks:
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
        return Ranks(dist.get_rank(), dist.get_world_size(), device)

    @staticmethod
    def leave() -> None:
        """DeepSpeed remembers the group, so a process that is alone keeps it for its next run."""
        dist.barrier()
        if dist.get_world_size() > 1:
            dist.destroy_process_group()

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(values)
        return values

    def any(self, condition: bool) -> bool:
        return bool(self.sum(torch.tensor([int(condition)], device=self.device)))

    def wait(self) -> None:
        self.any(False)

    def first_does(self, task: Callable[[], T]) -> T:
        """Run `task` on the first rank, and give every rank its result or its refusal."""
        outcome: list[Any] = [None, None]
        if self.is_first:
            try:
                outcome[0] = task()
            except (PrefdataError, OSError) as error:
                outcome[1] = error
        if self.count > 1:
            dist.broadcast_object_list(outcome)
        if outcome[1]:
            raise outcome[1]
        return cast(T, outcome[0])
