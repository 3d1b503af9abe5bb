"""Run tasks on a Ray cluster that is already up."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from prefdata.errors import PrefdataError, Resumable, import_extra
from prefdata.process import ONE_THREAD

_RETRIES = 5
_QUEUED_AT_MOST = 4096
_SECONDS_WITHOUT_CPUS = 600  # Time for an autoscaler to bring a node.


class RayExecutor:
    def __init__(self, workers: int | None) -> None:
        self._ray = ray = import_extra("ray", "ray")
        self._window = workers or _QUEUED_AT_MOST
        self._running: deque[Any] = deque()
        self._connected_here = not ray.is_initialized()
        if self._connected_here:
            try:
                ray.init(os.environ.get("RAY_ADDRESS", "auto"), logging_level=logging.ERROR)
            except ConnectionError as error:
                raise PrefdataError(
                    f"Found no Ray cluster to join ({' '.join(str(error).split())[:300]}). Start "
                    "one with `ray start --head`, or set RAY_ADDRESS and the cluster's token."
                ) from error
        options = {"num_cpus": 1, "max_retries": _RETRIES, "scheduling_strategy": "SPREAD"}
        self._remote = ray.remote(**options, runtime_env={"env_vars": ONE_THREAD})(_call)

    def map(self, task: Callable[[Any], None], items: Sequence[Any]) -> Iterator[None]:
        stored_task = self._ray.put(task)  # It may hold a tokenizer: send that once to each node.
        for item in items:
            if len(self._running) >= self._window:
                self._finish_oldest()
                yield
            self._running.append(self._remote.remote(stored_task, item))
        while self._running:
            self._finish_oldest()
            yield

    def warm_up(self, module: str) -> None:
        """Ray keeps its own workers, and may give them to others meanwhile."""

    def close(self) -> None:
        while self._running:
            self._ray.cancel(self._running.pop(), force=True)
        if self._connected_here:
            self._ray.shutdown()

    def _finish_oldest(self) -> None:
        ray, last_had_cpus = self._ray, time.monotonic()
        while not ray.wait([self._running[0]], timeout=5)[0]:
            if ray.cluster_resources().get("CPU"):
                last_had_cpus = time.monotonic()
            elif time.monotonic() - last_had_cpus > _SECONDS_WITHOUT_CPUS:
                raise Resumable("The Ray cluster has no CPU to run tasks on; add a node.")
        try:
            ray.get(self._running.popleft())
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError as error:
            raise Resumable(f"Ray lost a task for good ({type(error).__name__}).") from error


def _call(task: Callable[[Any], None], item: Any) -> None:
    task(item)
