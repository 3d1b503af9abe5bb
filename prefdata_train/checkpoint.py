"""Checkpoints: a safetensors file for each trained parameter, with its AdamW moments.

They hold whole tensors, so any number of ranks and any ZeRO stage can resume from them, and no
pickle. DeepSpeed's own checkpoints offer neither.
"""

import contextlib
import shutil
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from prefdata.errors import PrefdataError
from prefdata_train.engine import MOMENTS, Engine
from prefdata_train.models import checksum
from prefdata_train.run_folder import RunFolder, staged, staging_for, sync

FORMAT_VERSION = "1"


def _saved_steps(run: RunFolder) -> list[int]:
    names = (path.name.removeprefix("step-") for path in run.checkpoints.glob("step-*"))
    return sorted(int(name) for name in names if name.isdecimal())


def _folder(run: RunFolder, step: int) -> Path:
    return run.checkpoints / f"step-{step:06}"


def save(engine: Engine, run: RunFolder, step: int, keep: int) -> None:
    ranks, names, target = engine.ranks, list(engine.trainable), _folder(run, step)
    if ranks.first_does(target.is_dir):
        return
    with staged(target) if ranks.is_first else contextlib.nullcontext():
        ranks.first_does(lambda: sync(run.metrics))
        for start in range(0, len(names), ranks.count):  # The ranks write one file each at a time.
            own: dict[str, Tensor] = {}
            for writer, name in enumerate(names[start : start + ranks.count]):
                for part in ("weight", *MOMENTS):
                    value = engine.read(name, part)
                    if writer == ranks.rank:
                        own[part] = value.cpu().contiguous()
            if own:
                path = staging_for(target) / f"{names[start + ranks.rank]}.safetensors"
                sums = {part: checksum({part: value}) for part, value in own.items()}
                try:
                    save_file(own, path, {"format_version": FORMAT_VERSION, **sums})
                except SafetensorError as error:
                    raise PrefdataError(f"Cannot write {path} ({error}). Free space.") from error
                sync(path)
        ranks.wait()
    ranks.first_does(lambda: _prune(run, keep))


def _prune(run: RunFolder, keep: int) -> None:
    for step in _saved_steps(run)[:-keep]:  # Renamed first, so that none is ever seen in part.
        _folder(run, step).rename(run.checkpoints / f".pruned-{step}.partial")
    for leftover in run.checkpoints.glob(".*.partial"):
        shutil.rmtree(leftover)


def restore(engine: Engine, run: RunFolder) -> int:
    """Load the newest checkpoint, if there is one, and return the number of steps done."""
    step = engine.ranks.first_does(lambda: max(_saved_steps(run), default=0))
    folder = _folder(run, step)

    def stored(name: str, part: str) -> Tensor:
        path = folder / f"{name}.safetensors"
        with contextlib.suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
            value: Tensor = file.get_tensor(part)
            metadata = file.metadata() or {}
            is_known = metadata.get("format_version") == FORMAT_VERSION
            if is_known and metadata.get(part) == checksum({part: value}):
                return value
        raise PrefdataError(
            f"{path} is missing, damaged or from a newer release. "
            f"Restore it, or delete {folder} to resume from the checkpoint before."
        )

    if step:
        engine.restore(stored, step)
    return step
