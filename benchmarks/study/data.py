"""The study's pairs: short ones, in three parts that share no prompt, and their evaluation sets."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl

import prefdata
from benchmarks.study import design


def build(pairs: Sequence[str], benchmarks: Mapping[str, str], folder: Path) -> dict[str, Any]:
    """Write the parts and sets into `folder`, and return what identifies them."""
    folder.mkdir(parents=True, exist_ok=True)
    content = pl.element().struct.field("content")
    prompt_words = pl.col("prompt").list.eval(content.str.count_matches(r"\S+")).list.sum()
    short = (
        prefdata.read(*pairs, turns="all")
        .filter(pl.max_horizontal("chosen_words", "rejected_words") <= design.REPLY_WORDS)
        .filter(prompt_words <= design.PROMPT_WORDS)
        .clean()
        .dedup()
    )
    if benchmarks:
        short = short.exclude_prompts(*benchmarks.values())
    development, test = short.split(design.TEST_SHARE)
    frame = development.to_polars().select("prompt", "chosen", "rejected")
    frame.write_parquet(folder / "development.parquet")
    train, validation = training_and_validation(folder)

    def write(name: str, kind: str, source: Any, **options: Any) -> Any:
        file = folder / f"{name}.parquet"
        prefdata.evalset(kind, source, **options).write(file, overwrite=True)
        return sorted(pl.read_parquet(file, columns=["key"])["key"])

    gap = (pl.col("chosen_words") - pl.col("rejected_words")).abs() >= design.LENGTH_SET_GAP
    keys = {
        "train": sorted(train.collect()["id"].to_pylist()),
        "validation": write("validation", "plain", validation),
        "validation-length": write("validation-length", "length", validation.filter(gap)),
        "test": write("test", "plain", test),
        "test-length": write("test-length", "length,sweep", test.filter(gap)),
        "test-prompts": write(
            "test-prompts", "prompts,instructions", test, sample=design.GENERATED_PROMPTS
        ),
    }
    keys |= {name: write(f"benchmark-{name}", "plain", file) for name, file in benchmarks.items()}
    return {
        "rows": {name: len(own) for name, own in keys.items()},
        "sha256": hashlib.sha256(repr(keys).encode()).hexdigest(),
    }


def training_and_validation(folder: Path, sft: float = 0) -> tuple[prefdata.Pairs, prefdata.Pairs]:
    # Seed 0 drew the test pairs, and would draw none from those that it left.
    pairs = prefdata.read(folder / "development.parquet")
    return pairs.split(design.VALIDATION_SHARE, sft=sft, seed=1)
