"""An executor only runs tasks. A task may be run twice."""

import contextlib
import importlib
import logging
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from prefdata.errors import PrefdataError, Resumable, import_extra, require, require_choice
from prefdata.support.process import ONE_THREAD, take_process
from prefdata.support.storage import StrPath
from prefdata.support.terminal import Progress

logger = logging.getLogger(__name__)

WORKER_LOSSES_ALLOWED = 3
_DEFAULT_WORKERS_AT_MOST = 16
_QUEUED_AT_MOST = 4096

T = TypeVar("T")


class Executor(Protocol):
    def map(
        self, task: Callable[[Any], T], items: Sequence[Any], ahead: int = _QUEUED_AT_MOST
    ) -> Iterator[T]:
        """Each item's result, in order, or its error. At most `ahead` results are held at once."""

    def warm_up(self, module: str) -> None:
        """Many tasks of this module are coming. Return at once."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Resources:
    """Where and how a job runs. None of it changes a byte of the output."""

    workers: int | None = 1
    executor: str = "local"
    scratch: StrPath | None = None
    progress: Progress | None = None

    def __post_init__(self) -> None:
        require_choice("executor", self.executor, ("local", "ray"))
        workers = self.workers
        require(workers is None or workers >= 1, f"There must be at least 1 worker, not {workers}.")


@contextlib.contextmanager
def open_executor(resources: Resources) -> Iterator[Executor]:
    kind = RayExecutor if resources.executor == "ray" else LocalExecutor
    executor: Executor = kind(resources.workers)
    with contextlib.closing(executor):
        yield executor


class LocalExecutor:
    """Processes on this machine, started only when there is more than one task to run."""

    def __init__(self, workers: int | None) -> None:
        self._workers = workers
        self._pool: Any = None

    def map(
        self, task: Callable[[Any], T], items: Sequence[Any], ahead: int = _QUEUED_AT_MOST
    ) -> Iterator[T]:
        if self._workers == 1 or len(items) <= 1:
            yield from map(task, items)
            return
        from loky import BrokenProcessPool

        done = 0
        for _ in range(WORKER_LOSSES_ALLOWED + 1):
            try:
                running = deque(self._submit(task, items[done : done + ahead]))
                while running:
                    yield running.popleft().result()
                    done += 1
                    running += self._submit(task, items[done + ahead - 1 : done + ahead])
                return
            except BrokenProcessPool:
                logger.warning("a worker died; running its task again")
                self.close()
        raise Resumable("Workers keep dying, perhaps for lack of memory; try fewer --workers.")

    def warm_up(self, module: str) -> None:
        if self._workers != 1:
            self._submit(_import, [module] * self._size())

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(kill_workers=True)
            self._pool = None

    def _size(self) -> int:
        import loky

        return self._workers or min(int(loky.cpu_count()), _DEFAULT_WORKERS_AT_MOST)

    def _submit(self, task: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        import multiprocessing.resource_tracker

        import loky
        import loky.backend.resource_tracker

        if self._pool is None:
            self._pool = loky.ProcessPoolExecutor(
                self._size(),
                initializer=_exit_with_parent,
                initargs=(os.getpid(),),
                # loky would take a task's working memory for a leak, and keep restarting workers.
                env=ONE_THREAD | {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"},
            )
        # Workers inherit the mask, so Ctrl-C reaches this process alone. Starting either tracker
        # would undo it.
        loky.backend.resource_tracker.ensure_running()
        multiprocessing.resource_tracker.ensure_running()
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            return [self._pool.submit(task, item) for item in items]
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _import(module: str) -> None:
    take_process()
    importlib.import_module(module)


def _exit_with_parent(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


_RETRIES = 5
_SECONDS_WITHOUT_CPUS = 600  # Time for an autoscaler to bring a node.


class RayExecutor:
    """A Ray cluster that is already up."""

    def __init__(self, workers: int | None) -> None:
        self._ray = ray = import_extra("ray", "ray")
        self._window = workers or _QUEUED_AT_MOST
        self._running: deque[Any] = deque()
        self._connected_here = not ray.is_initialized()
        if self._connected_here:
            address = os.environ.get("RAY_ADDRESS") or "auto"
            require(
                "://" not in address or address.startswith("ray://"),
                f"RAY_ADDRESS is {address}, as for a dashboard or `ray job submit`. Set it to the "
                "head's HOST:PORT, which `ray start --head` prints, or to `auto` on a node.",
            )
            try:
                ray.init(address, logging_level=logging.ERROR)
            except (ConnectionError, ValueError, RuntimeError, ImportError) as error:
                raise PrefdataError(
                    f"Found no Ray cluster to join ({' '.join(str(error).split())[:300]}). Start "
                    "one with `ray start --head`, or set RAY_ADDRESS and the cluster's token."
                ) from error
        options = {"num_cpus": 1, "max_retries": _RETRIES, "scheduling_strategy": "SPREAD"}
        self._remote = ray.remote(**options, runtime_env={"env_vars": ONE_THREAD})(_call)

    def map(
        self, task: Callable[[Any], T], items: Sequence[Any], ahead: int = _QUEUED_AT_MOST
    ) -> Iterator[T]:
        stored_task = self._ray.put(task)  # It may hold a tokenizer: send that once to each node.
        for item in items:
            if len(self._running) >= min(ahead, self._window):
                yield self._finish_oldest()
            self._running.append(self._remote.remote(stored_task, item))
        while self._running:
            yield self._finish_oldest()

    def warm_up(self, module: str) -> None:
        """Ray keeps its own workers, and may give them to others meanwhile."""

    def close(self) -> None:
        while self._running:
            self._ray.cancel(self._running.pop(), force=True)
        if self._connected_here:
            self._ray.shutdown()

    def _finish_oldest(self) -> Any:
        ray, last_had_cpus = self._ray, time.monotonic()
        while not ray.wait([self._running[0]], timeout=5)[0]:
            if ray.cluster_resources().get("CPU"):
                last_had_cpus = time.monotonic()
            elif time.monotonic() - last_had_cpus > _SECONDS_WITHOUT_CPUS:
                raise Resumable("The Ray cluster has no CPU to run tasks on; add a node.")
        try:
            return ray.get(self._running.popleft())
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError as error:
            raise Resumable(f"Ray lost a task for good ({type(error).__name__}).") from error


def _call(task: Callable[[Any], T], item: Any) -> T:
    return task(item)
