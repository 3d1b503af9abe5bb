"""A run's folder: who may write to it, and whether a command continues what it holds."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from prefdata.errors import PrefdataError, require
from prefdata.storage import Location

FORMAT_VERSION = 1


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self._record = self.path / "run.json"
        self._lock = FileLock(self.path / ".lock", blocking=False)

    def check_ownership(self) -> None:
        is_free = not self.path.exists() or (
            self.path.is_dir() and all(entry.name[0] == "." for entry in self.path.iterdir())
        )
        require(
            is_free or self._record.is_file(),
            f"{self.path} exists, and is not a run of prefdata-train. Choose another --out.",
        )

    def claim(self, identity: dict[str, Any], settings: dict[str, Any]) -> None:
        """Lock the folder, and refuse it if it holds the work of a run with another `identity`."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout as error:
            raise PrefdataError(
                f"Another process is training in {self.path}. Wait, or choose another --out."
            ) from error
        identity = json.loads(json.dumps(identity))
        if not (self.model.exists() or self.checkpoints.exists() or self.history()):
            record = {"format_version": FORMAT_VERSION, "identity": identity, "settings": settings}
            Location.of(self._record).write_json(record, durable=True)
        stored = self._stored_identity()
        changes = [
            f"{key} was {stored.get(key)} and is now {identity.get(key)}"
            for key in sorted(stored.keys() | identity.keys())
            if stored.get(key) != identity.get(key)
        ]
        require(
            not changes,
            f"{self.path} holds a different run: {'; '.join(changes)}. "
            "Use the settings in its run.json to resume it, or choose another --out.",
        )

    def release(self) -> None:
        self._lock.release()

    def _stored_identity(self) -> dict[str, Any]:
        try:
            record = json.loads(self._record.read_bytes())
            require(
                record["format_version"] == FORMAT_VERSION,
                f"{self._record} has format version {record['format_version']}, and this release "
                f"reads version {FORMAT_VERSION}. Upgrade prefdata.",
            )
            return dict(record["identity"])
        except (ValueError, KeyError, TypeError) as error:
            raise PrefdataError(
                f"{self._record} is damaged. Restore it, or choose another --out."
            ) from error

    def history(self) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl`, up to one that a crash has torn."""
        rows = []
        with contextlib.suppress(FileNotFoundError, ValueError), self.metrics.open("rb") as file:
            for line in file:
                rows.append(json.loads(line))
        return rows

    def rewind(self, step: int) -> None:
        """Forget the metrics of steps after `step`, which will run again."""
        kept = "".join(json.dumps(row) + "\n" for row in self.history() if row["step"] <= step)
        Location.of(self.metrics).write_bytes(kept.encode(), durable=True)


def staging_for(target: Path) -> Path:
    return target.with_name(f".{target.name}.partial")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A folder that takes the name `target` once all of it is on the disk."""
    staging = staging_for(target)
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    yield staging
    for path in (*staging.rglob("*"), staging):
        sync(path)
    staging.rename(target)
    sync(target.parent)
