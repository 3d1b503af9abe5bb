"""Temporary folders that a later job removes if their own job was killed."""

import contextlib
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from prefdata.support.process import is_gone, machine
from prefdata.support.storage import Location, StrPath, digest

_NAME = re.compile(r"prefdata-([0-9a-f]{12})-(\d{1,7})-(\d+)-[0-9a-f]{8}")
_MOST_SECONDS = 30 * 24 * 3600  # For another machine's, whose processes we cannot see.


@contextlib.contextmanager
def temporary_folder(scratch: StrPath | None = None) -> Iterator[Location]:
    parent, here = Location.of(scratch or tempfile.gettempdir()), digest(machine())[:12]
    with contextlib.suppress(OSError):  # Another user's, say.
        for found in filter(None, map(_NAME.fullmatch, parent.names())):
            name, place, pid, started = found.group(0, 1, 2, 3)
            if is_gone(int(pid)) if place == here else time.time() - int(started) > _MOST_SECONDS:
                _remove(parent / name)
    folder = parent / f"prefdata-{here}-{os.getpid()}-{int(time.time())}-{uuid.uuid4().hex[:8]}"
    if not scratch:
        Path(folder).mkdir(0o700)
    try:
        yield folder
    finally:
        _remove(folder)


def _remove(folder: Location) -> None:
    if folder.is_local:
        shutil.rmtree(folder, ignore_errors=True)  # Which follows no link.
    else:
        folder.delete()
