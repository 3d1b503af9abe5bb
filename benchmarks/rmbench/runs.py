"""Train one reward model, and score RM-Bench with it."""

import argparse
import shutil
from pathlib import Path

from benchmarks.experiments import command, log_in

RATE, EPOCHS, BATCH_SIZE = 3e-5, 2, 8  # As the study chose for its baseline.


def scored(given: argparse.Namespace, flags: str, seed: int) -> Path:
    log_in(out := given.work / f"seed-{seed}{flags.replace(' ', '')}")
    if (scores := out / "scores.parquet").exists():
        return scores
    shutil.rmtree(out / "run", ignore_errors=True)
    command(
        *("prefdata", "prepare", *given.pairs, "--turns", "all", *flags.split(), "--seed", seed),
        *("--exclude-prompts", given.rmbench, "--exclude-match", "ngrams", "--eval-fraction", 0),
        *("--tokenizer", given.model, "--chat-template", given.chat_template, "--workers", 1),
        *("--out", out / "shards", "--overwrite"),
    )
    command(
        *("prefdata-train", "fit", out / "shards", "--model", given.model, "--out", out / "run"),
        *("--objective", "reward", "--learning-rate", RATE, "--epochs", EPOCHS, "--seed", seed),
        *("--batch-size", BATCH_SIZE, "--precision", "fp32", "--checkpoint-every", 0),
    )
    sets = given.work / "set.parquet"
    command("prefdata-train", "score", out / "run/model", sets, "--out", scores)
    return scores
