"""Time `prefdata report` on made-up scores: python benchmarks/report.py [--rows N] [--models N]"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

SETS = ("plain", "empty-prompt", "random-prompt", "length")


def made_up_scores(rows: int, sets: tuple[str, ...], model: int) -> pl.DataFrame:
    """Every pair has a prompt of its own, which is the most work for the resampling."""
    pairs, random = rows // len(sets), np.random.default_rng(0)
    ids = [random.bytes(16).hex() for _ in range(pairs)]
    words = random.lognormal([[4.8], [4.6]], 0.9, (2, pairs)).astype(np.int32) + 1
    random = np.random.default_rng(model + 1)
    parts = []
    for number, name in enumerate(sets):
        scores = np.log(words) / (model + 1) + random.normal([[0.5], [0]], 1, (2, pairs))
        columns = {"id": ids, "chosen_words": words[0], "rejected_words": words[1]}
        columns |= {"chosen_score": scores[0], "rejected_score": scores[1]}
        parts.append(
            pl.DataFrame(columns).with_columns(
                key=pl.col("id").str.head(31) + str(number),
                prompt_id=pl.col("id").str.head(16),
                set=pl.lit(name),
                variant=pl.lit(""),
            )
        )
    return pl.concat(parts)


def measure(files: list[Path], page: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "prefdata", "report", *map(str, files)]
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run([*command, "--html", str(page), "--overwrite"], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return {"wall_seconds": round(time.perf_counter() - started, 1), "cpu_seconds": round(cpu, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="for each model")
    parser.add_argument("--models", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder) / f"model-{number}.parquet" for number in range(arguments.models)]
        for sets in (SETS, SETS[:1]):
            for model, file in enumerate(files):
                made_up_scores(arguments.rows, sets, model).write_parquet(file)
            result = measure(files, Path(folder) / "report.html")
            print(json.dumps(vars(arguments) | {"sets": sets} | result), flush=True)


if __name__ == "__main__":
    main()
