"""Time and peak memory of awkward jobs, at a usual size and at ten times that.

python -m benchmarks.growth LONG_PAIRS_FILE [--cases ...]
"""

import argparse
import itertools
import json
import os
import random
import tempfile
from pathlib import Path
from unittest import mock

from benchmarks.measure import Usage, measure, measure_prepare, print_header, print_row

_PIECE_BYTES = 20_000
_STOCK = (
    "Read the request below with care, think about what the writer needs, and then give a reply "
    "that is correct, complete and polite."
)


def prepare(data: Path, folder: Path, *flags: object) -> Usage:
    flags = ("--poet", "--workers", 1, *flags)
    return measure_prepare(data, folder / "out", *flags, cache=folder.parent / "cache")


def corpus(source: Path, count: int, folder: Path, *flags: str) -> Path:
    measure("benchmarks.corpus", source, count, folder / "pairs.jsonl", *flags)
    return folder / "pairs.jsonl"


def plain(source: Path, count: int, folder: Path, *flags: str) -> Usage:
    return prepare(corpus(source, count, folder), folder, *flags)


def tools(source: Path, count: int, folder: Path) -> Usage:
    measure("benchmarks.stand_ins", corpus(source, 10_000, folder), folder)
    qwen = ("--tokenizer", folder / "Qwen3")
    prepare(corpus(source, 100, folder), folder, *qwen)  # Fills the tokenizer cache.
    return prepare(corpus(source, count, folder, "--tools"), folder, *qwen)


def stock(source: Path, count: int, folder: Path) -> Usage:
    """There are a tenth as many test prompts, which share only the instruction with the pairs."""
    data, tests = folder / "stock.jsonl", folder / "tests.jsonl"
    with (
        corpus(source, count, folder).open() as lines,
        data.open("w") as out,
        tests.open("w") as to,
    ):
        for number, row in enumerate(map(json.loads, lines)):
            asked = row["prompt"][0]["content"]
            print(json.dumps(row | {"prompt": f"{_STOCK} {asked}"}), file=out)
            if number % 10 == 0:
                own = random.Random(number).choices(_STOCK.split(), k=60)
                print(json.dumps({"prompt": " ".join([_STOCK, *own])}), file=to)
    return prepare(data, folder, "--exclude-prompts", tests, "--exclude-match", "ngrams")


def sets(source: Path, count: int, folder: Path) -> Usage:
    flags = ("--workers", 1, "--out", folder / "sets.parquet")
    return measure("prefdata", "evalset", "all", corpus(source, count, folder), *flags)


def pieces(source: Path, count: int, folder: Path) -> Usage:
    """Pieces of a few pairs, so that the time is what each task costs besides its pairs."""
    data = corpus(source, count * _PIECE_BYTES // 3500, folder)
    with mock.patch.dict(os.environ, PREFDATA_TASK_BYTES=str(_PIECE_BYTES)):
        return prepare(data, folder)


def files(source: Path, count: int, folder: Path) -> Usage:
    (folder / "files").mkdir()
    with corpus(source, 3 * count, folder).open("rb") as lines:
        for number in range(count):
            (folder / f"files/{number:06}.jsonl").write_bytes(b"".join(itertools.islice(lines, 3)))
    return prepare(folder / "files", folder)


def rankings(source: Path, count: int, folder: Path) -> Usage:
    with corpus(source, 200 * count, folder).open() as lines, (folder / "ranked").open("w") as out:
        for _ in range(count):
            pairs = list(map(json.loads, itertools.islice(lines, 200)))
            replies = [pair["chosen"][0]["content"][:1000] for pair in pairs]
            row = {"prompt": pairs[0]["prompt"], "responses": replies, "scores": [*range(200)]}
            print(json.dumps(row), file=out)
    return prepare(folder / "ranked", folder, "--pairing", "all")


def scores(source: Path, count: int, folder: Path) -> Usage:
    measure("benchmarks.scores", count, folder / "scores.parquet")
    return measure("prefdata", "report", folder / "scores.parquet", "--html", folder / "page.html")


CASES = {
    "plain": (plain, 32_000, "`prepare`, {:,} pairs"),
    "tools": (tools, 32_000, "`prepare`, {:,} pairs for Qwen3 with different tool calls"),
    "stock": (stock, 32_000, "`prepare --exclude-match ngrams`, {:,} with a stock instruction"),
    "near": (
        lambda *given: plain(*given, "--near-duplicates", "group"),
        32_000,
        "`prepare --near-duplicates group`, {:,} pairs",
    ),
    "sets": (sets, 32_000, "`evalset all`, {:,} pairs"),
    "pieces": (pieces, 100, "`prepare`, {:,} pieces of 20 KB"),
    "files": (files, 10_000, "`prepare`, {:,} files of three pairs"),
    "rankings": (rankings, 10, "`prepare --pairing all`, {:,} prompts with 200 responses"),
    "scores": (scores, 1_900_000, "`report`, {:,} rows"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a file of long pairs to make the corpus from")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 10])
    given = parser.parse_args()
    print_header("Job", "CPU seconds", "Wall seconds", "Peak MB")
    with tempfile.TemporaryDirectory() as scratch:
        with tempfile.TemporaryDirectory(dir=scratch) as own:  # Fills the tokenizer cache.
            prepare(corpus(given.source, 100, Path(own)), Path(own))
        for case, scale in itertools.product(given.cases, given.scales):
            job, usual, title = CASES[case]
            with tempfile.TemporaryDirectory(dir=scratch) as own:
                usage = job(given.source, usual * scale, Path(own))
            figures = (usage.cpu_seconds, usage.wall_seconds, usage.peak_megabytes)
            print_row(title.format(usual * scale), *(f"{figure:,.1f}" for figure in figures))
