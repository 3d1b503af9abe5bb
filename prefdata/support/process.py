"""How prefdata sets up its own processes, and tells whether another one still lives."""

import atexit
import contextlib
import gc
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

# A worker is one core. Tasks are what run in parallel, so the libraries' own pools only spin.
ONE_THREAD = {
    "POLARS_MAX_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "FASTOKENS_BPE_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


def stop_hub_telemetry() -> None:
    """The Hub's client reads this as it is imported. Only our commands set it, not the library."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def take_process() -> None:
    """Set up a process that is ours alone, a command's or a worker's, to start and end quickly."""
    os.environ.update(ONE_THREAD | os.environ)
    gc.set_threshold(200_000)  # Imports make that many objects, and all of them stay.
    atexit.register(gc.freeze)
    _import_arrow_without_pandas()


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """A task makes many small objects and no cycles, so collecting only costs a fifth more time."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def _import_arrow_without_pandas() -> None:
    """pyarrow's first array imports pandas, if there is one, which takes half a second.

    It looks only once. Whatever asks for pandas by name later still gets it.
    """
    if "pandas" not in sys.modules:
        import pyarrow

        sys.meta_path.insert(0, finder := _NoPandas())
        try:
            pyarrow.array([])
        finally:
            sys.meta_path.remove(finder)


class _NoPandas:
    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def machine() -> str:
    """Equal only where process ids mean the same."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()}"
    return socket.gethostname()


def is_gone(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
