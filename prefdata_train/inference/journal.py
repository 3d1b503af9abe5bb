"""The replies written so far, kept beside the output until that is whole."""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from prefdata.errors import PrefdataError, require

# From the identity that a journal holds, if any, to this job's.
Identify = Callable[[dict[str, Any]], dict[str, Any]]


class Journal:
    """One line of JSON for the job's identity, and then one for each finished batch."""

    def __init__(self, file: IO[bytes], identify: Identify) -> None:
        self._file = file
        file.seek(0)
        lines, size = [], 0
        with contextlib.suppress(ValueError):
            for line in file:
                if line.endswith(b"\n"):  # A crash may have torn the last.
                    lines.append(json.loads(line))
                    size += len(line)
        identity = identify(lines[0] if lines else {})
        stored = lines[0] if lines else identity
        changed = [name for name in identity if stored.get(name) != identity[name]]
        require(
            not changed,
            f"{file.name} holds the work of a job with another {' and '.join(changed)}. "
            "Go back to those settings, or delete that file.",
        )
        file.truncate(size)
        if not lines:
            self._append(identity)
        self.replies: dict[str, Any] = {key: r for batch in lines[1:] for key, r in batch.items()}

    def add(self, replies: dict[str, Any]) -> None:
        self._append(replies)
        self.replies |= replies

    def _append(self, value: dict[str, Any]) -> None:
        self._file.write(json.dumps(value).encode() + b"\n")
        self._file.flush()
        os.fsync(self._file.fileno())


@contextlib.contextmanager
def unsaved_journal() -> Iterator[Journal]:
    """For a job with no file, which cannot be resumed."""
    with tempfile.TemporaryFile() as file:
        yield Journal(file, lambda stored: {})


@contextlib.contextmanager
def open_journal(out: str, identify: Identify) -> Iterator[Journal]:
    """The journal is deleted when the block ends well."""
    path, lock = Path(f"{out}.partial"), FileLock(f"{out}.lock", blocking=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire()
    except Timeout as error:
        raise PrefdataError(f"Another process is writing {out}. Wait for it.") from error
    try:
        with path.open("a+b") as file:
            yield Journal(file, identify)
        path.unlink()
    finally:
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)
