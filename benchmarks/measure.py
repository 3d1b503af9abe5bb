"""Run a command, and measure its whole process tree."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Usage:
    cpu_seconds: float
    wall_seconds: float
    peak_megabytes: float  # Of the largest single process.
    output: str


def measure(*arguments: object, environment: dict[str, str] | None = None) -> Usage:
    """Run `python -m ARGUMENTS`. Call this from a small process: a child inherits its peak."""
    command = [sys.executable, "-m", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        child = subprocess.Popen(
            command, stdout=output, stderr=errors, env=os.environ | (environment or {})
        )
        _, status, usage = os.wait4(child.pid, 0)
        wall, child.returncode = time.perf_counter() - start, status
        output.seek(0)
        errors.seek(0)
        if status:
            raise SystemExit(f"{' '.join(command)} failed:\n{errors.read()[-3000:]}")
        kilobytes = usage.ru_maxrss / (1024 if sys.platform == "darwin" else 1)
        return Usage(usage.ru_utime + usage.ru_stime, wall, kilobytes / 1024, output.read())


def measure_prepare(
    data: Path, out: Path, *flags: object, cache: Path, more: Sequence[Path] = ()
) -> Usage:
    """`cache` is the tokenizer cache. In an empty one, the job pays for importing transformers.

    `more` has further inputs.
    """
    shutil.rmtree(out, ignore_errors=True)
    command = ("prefdata", "prepare", data, *more, "--tokenizer", TOKENIZER, "--out", out, *flags)
    return measure(*command, environment={"PREFDATA_CACHE": str(cache)})


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print_row("---", *["---:"] * (len(titles) - 1))
