"""Let one job at a time write a folder, on a disk or in an object store.

A job writes a file of its own, and holds the folder if a listing then shows no other. It rewrites
that file every second. A file that stops changing, or whose process is gone, was a killed job's.
"""

import contextlib
import os
import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from prefdata.errors import PrefdataError, require
from prefdata.support.process import is_gone, machine
from prefdata.support.storage import Location

BEAT_SECONDS = 1.0
EXPIRY_SECONDS = 30.0


@contextlib.contextmanager
def lease(folder: Location, guarded: Location) -> Iterator[Callable[[], None]]:
    """Hold `guarded`, with files in `folder`. Yields a check that it has not been taken over."""
    name = f"{uuid.uuid4().hex}.json"
    own, stop = folder / name, threading.Event()

    def beat() -> None:
        own.write_json({"machine": machine(), "pid": os.getpid(), "beat": time.time()})

    def keep_beating() -> None:
        while not stop.wait(BEAT_SECONDS):
            with contextlib.suppress(OSError):  # The job's own writes report a full disk.
                if own.is_file():
                    beat()

    def check() -> None:
        require(own.is_file(), f"Another job took over {guarded} while this one stood still.")

    heart = threading.Thread(target=keep_beating, daemon=True)
    try:
        while True:
            _outwait_others(folder, guarded)
            beat()
            if _holders(folder).keys() == {name}:
                break
            own.delete()
            time.sleep(random.random() / 2)
        heart.start()
        yield check
    finally:
        stop.set()
        if heart.is_alive():
            heart.join()
        with contextlib.suppress(OSError):
            own.delete()


def _outwait_others(folder: Location, guarded: Location) -> None:
    first_seen: dict[str, tuple[Any, float]] = {}
    while holders := _holders(folder):
        for name, holder in holders.items():
            before, since = first_seen.setdefault(name, (holder, time.monotonic()))
            if holder != before:
                raise PrefdataError(
                    f"Another job (process {holder['pid']} on {holder['machine'].split()[0]}) is "
                    f"writing {guarded}. Wait for it, or choose another --out."
                )
            is_dead = holder["machine"] == machine() and is_gone(holder["pid"])
            if is_dead or time.monotonic() - since > EXPIRY_SECONDS:
                (folder / name).delete()
        time.sleep(0.05)


def _holders(folder: Location) -> dict[str, Any]:
    holders = {}
    for name in folder.files():
        if name.endswith(".json"):
            try:
                holders[name] = (folder / name).read_json()
            except FileNotFoundError:
                pass
            except ValueError:  # Torn by a power cut.
                holders[name] = {"machine": "unknown", "pid": 0}
    return holders
