"""A run's folder and its checkpoints: who may write there, and whether a command resumes it.

A checkpoint is a safetensors file for each trained parameter, with its AdamW moments. It holds
whole tensors, so any number of ranks and any ZeRO stage can resume from it, and no pickle.
DeepSpeed's own checkpoints offer neither.
"""

import contextlib
import functools
import itertools
import json
import os
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from prefdata.errors import PrefdataError, Resumable, require
from prefdata.formats.upgrade import run_identity_today
from prefdata.support.flags import spelled
from prefdata.support.settings import flag, settings_of
from prefdata.support.storage import Location
from prefdata_train.config import FitSettings
from prefdata_train.engine import MOMENTS, Engine
from prefdata_train.model import checksum

FORMAT_VERSION = 1  # Of `run.json`.
_CHECKPOINT_VERSION = "1"

Values = dict[str, Any]


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self._record = self.path / "run.json"
        self._lock = FileLock(self.path / ".lock", blocking=False)

    @property
    def is_a_run(self) -> bool:
        return self._record.is_file()

    def check_ownership(self) -> None:
        is_free = not self.path.exists() or (
            self.path.is_dir() and all(entry.name[0] == "." for entry in self.path.iterdir())
        )
        require(
            is_free or self.is_a_run,
            f"{self.path} exists, and is not a run of prefdata-train. Choose another --out.",
        )

    def claim(self, identity: Values, settings: Values) -> None:
        """Lock the folder, and refuse it if it holds the work of a run with another `identity`."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout as error:
            raise PrefdataError(
                f"Another process is training in {self.path}. Wait, or choose another --out."
            ) from error
        identity = json.loads(json.dumps(identity))
        if not self.has_work():
            record = {"format_version": FORMAT_VERSION, "identity": identity, "settings": settings}
            Location.of(self._record).write_json(record, durable=True)
        stored = self.stored_identity()
        keys = sorted(
            k for k in stored.keys() | identity.keys() if stored.get(k) != identity.get(k)
        )
        changes = (f"{key} was {stored.get(key)} and is now {identity.get(key)}" for key in keys)
        require(
            not keys,
            f"{self.path} holds a different run: {'; '.join(changes)}. "
            f"{_how_to_resume({key: stored.get(key) for key in keys})}, or choose another --out.",
        )

    def release(self) -> None:
        self._lock.release()

    def has_work(self) -> bool:
        return bool(self.model.exists() or self.checkpoints.exists() or self.history())

    def recorded_model(self) -> str | None:
        """The fingerprint of the model that the work here started from, if there is any work."""
        return self.stored_identity().get("model") if self.has_work() else None

    def stored_identity(self) -> Values:
        return run_identity_today(self._stored("identity"))

    def stored_settings(self) -> Values:
        return self._stored("settings")

    def newest_checkpoint(self) -> Path:
        return _folder(self, max(_saved_steps(self), default=0))

    def _stored(self, part: str) -> Values:
        try:
            record = json.loads(self._record.read_bytes())
            require(
                record["format_version"] == FORMAT_VERSION,
                f"{self._record} has format version {record['format_version']}, and this release "
                f"reads version {FORMAT_VERSION}. Upgrade prefdata.",
            )
            return dict(record[part])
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


def _how_to_resume(stored: Values) -> str:
    """`stored` has the run's own value of everything that differs."""
    known = settings_of(FitSettings)
    if "joint_scoring" in stored:
        stored["rc_scoring"] = None if stored.pop("joint_scoring") else "response"
    if stored.keys() - (known.keys() - {"shards", "model"}):
        return "Use the inputs and settings in its run.json to resume it"
    given = {key: value for key, value in stored.items() if value not in (None, [])}
    flags = {
        "pass": shlex.join(spelled(known.values(), given)),
        "leave out": " ".join(flag(key) for key in stored if key not in given),
    }
    return "To resume it, " + " and ".join(f"{do} {own}" for do, own in flags.items() if own)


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
    with _writing(target):
        yield _begin(target)
        _finish(target)


@contextlib.contextmanager
def _writing(target: Path, loss: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers report a full disk in types of their own.
        if not (isinstance(error, OSError) or "os error" in str(error)):
            raise
        shutil.rmtree(staging_for(target), ignore_errors=True)
        reason = getattr(error, "strerror", None) or error
        raise Resumable(
            f"Cannot write {target} ({reason}). Check the path and its free space.{loss}"
        ) from error


def _begin(target: Path) -> Path:
    shutil.rmtree(staging := staging_for(target), ignore_errors=True)
    staging.mkdir(parents=True)
    return staging


def _finish(target: Path) -> None:
    staging = staging_for(target)
    for path in staging.rglob("*"):
        if path.is_file():  # safetensors writes for the owner alone, whatever the umask.
            path.chmod(staging.stat().st_mode & 0o666)
        sync(path)
    sync(staging)
    staging.rename(target)
    sync(target.parent)


def _saved_steps(run: RunFolder) -> list[int]:
    names = (path.name.removeprefix("step-") for path in run.checkpoints.glob("step-*"))
    return sorted(int(name) for name in names if name.isdecimal())


def _folder(run: RunFolder, step: int) -> Path:
    return run.checkpoints / f"step-{step:06}"


def save_checkpoint(engine: Engine, run: RunFolder, step: int, keep: int) -> None:
    ranks, names, target = engine.ranks, list(engine.trainable), _folder(run, step)
    if ranks.first_does(target.is_dir):
        return
    last = ranks.first_does(lambda: max(_saved_steps(run), default=0))
    loss = f" The run will go back to step {last + 1}."
    writing = functools.partial(_writing, target, loss)

    def write(name: str, parts: dict[str, Tensor]) -> None:
        sums = {part: checksum({part: value}) for part, value in parts.items()}
        path = staging_for(target) / f"{name}.safetensors"
        with writing():
            save_file(parts, path, {"format_version": _CHECKPOINT_VERSION, **sums})
            sync(path)

    ranks.first_does(writing()(lambda: sync(run.metrics)))
    ranks.first_does(writing()(lambda: _begin(target)))
    for start in range(0, len(names), ranks.count):  # The ranks write one file each at a time.
        own: dict[str, dict[str, Tensor]] = {}
        for writer, name in enumerate(names[start : start + ranks.count]):
            for part in ("weight", *MOMENTS):
                value = engine.read(name, part)
                if writer == ranks.rank:
                    own.setdefault(name, {})[part] = value.cpu().contiguous()
        ranks.each_does(functools.partial(list, itertools.starmap(write, own.items())))
    ranks.first_does(writing()(lambda: _finish(target)))
    ranks.first_does(lambda: _prune(run, keep))


def _prune(run: RunFolder, keep: int) -> None:
    for step in _saved_steps(run)[:-keep]:  # Renamed first, so that none is ever seen in part.
        _folder(run, step).rename(run.checkpoints / f".pruned-{step}.partial")
    for leftover in run.checkpoints.glob(".*.partial"):
        shutil.rmtree(leftover)


def restore_checkpoint(engine: Engine, run: RunFolder) -> int:
    """Load the newest checkpoint, if there is one, and return the number of steps done."""
    step = engine.ranks.first_does(lambda: max(_saved_steps(run), default=0))
    if step:
        engine.restore(functools.partial(stored_tensor, _folder(run, step)), step)
    return step


def stored_names(checkpoint: Path) -> list[str]:
    return sorted(path.stem for path in checkpoint.glob("*.safetensors"))


def stored_tensor(checkpoint: Path, name: str, part: str) -> Tensor:
    path = checkpoint / f"{name}.safetensors"
    with contextlib.suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        value: Tensor = file.get_tensor(part)
        metadata = file.metadata() or {}
        is_known = metadata.get("format_version") == _CHECKPOINT_VERSION
        if is_known and metadata.get(part) == checksum({part: value}):
            return value
    raise PrefdataError(
        f"{path} is missing, damaged or from a newer release. "
        f"Restore it, or delete {checkpoint} to resume from the checkpoint before."
    )
