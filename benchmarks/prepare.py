"""`prefdata prepare` beside its peers, in pairs per CPU second. Run it on an idle machine."""

import argparse
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.measure import measure, measure_prepare, print_header, print_row
from prefdata.support.process import ONE_THREAD

USUAL, LARGE = 32_000, 100_000
TRL_SAMPLE, SCRIPT_SAMPLE, LIMIT_SAMPLE, SLOW_SAMPLE = 2_000, 4_000, 30_000, 10_000


def peer_rate(name: str, data: Path, pairs: int, *tokenizer: object) -> float:
    usage = measure("benchmarks.peers", name, data, pairs, *tokenizer, environment=ONE_THREAD)
    return float(usage.output.split()[-1])


def one_round(folder: Path) -> Iterator[tuple[str, float, float]]:
    """Each job's title, its rate, and TRL's rate on the same pairs."""

    def ours(count: int, *flags: str, kind: str = "long") -> float:
        data, flags = folder / f"{kind}-{count}.jsonl", ("--poet", "--workers", "1", *flags)
        usage = measure_prepare(data, folder / "out", *flags, cache=folder / "cache")
        return count / usage.cpu_seconds

    long, short = (folder / f"{kind}-{LARGE}.jsonl" for kind in ("long", "short"))
    shutil.rmtree(folder / "cache", ignore_errors=True)
    first_use, trl = ours(LARGE), peer_rate("trl", long, TRL_SAMPLE)
    yield "TRL", trl, trl
    yield f"`prepare --poet`, {LARGE:,} pairs", ours(LARGE), trl
    yield f"`prepare --poet`, {USUAL:,} pairs", ours(USUAL), trl
    yield f"{USUAL:,}, with two workers", ours(USUAL, "--workers", "2"), trl
    yield f"{LARGE:,}, on first use of the tokenizer", first_use, trl
    yield f"{SLOW_SAMPLE:,}, with `--no-fastokens`", ours(SLOW_SAMPLE, "--no-fastokens"), trl
    yield "A `datasets.map(batched=True)` script", peer_rate("datasets", long, SCRIPT_SAMPLE), trl
    yield "fastokens alone", peer_rate("tokenizing", long, LIMIT_SAMPLE), trl
    if short.exists():
        trl = peer_rate("trl", short, TRL_SAMPLE)
        yield f"`prepare --poet`, {LARGE:,} short pairs", ours(LARGE, kind="short"), trl


def main(long: Path, short: Path | None, rounds: int, folder: Path) -> None:
    for count in (SLOW_SAMPLE, USUAL, LARGE):
        measure("benchmarks.corpus", long, count, folder / f"long-{count}.jsonl")
    if short:
        measure("benchmarks.corpus", short, LARGE, folder / f"short-{LARGE}.jsonl")
    runs = defaultdict(list)
    for _ in range(rounds):
        for title, rate, trl in one_round(folder):
            runs[title].append((rate, rate / trl))
    print_header("Job", "Pairs per CPU second", "Times TRL")
    for title, own in runs.items():
        rates, ratios = zip(*own, strict=True)
        spread = f"({min(ratios):.1f} to {max(ratios):.1f})"
        print_row(title, f"{median(rates):,.0f}", f"{median(ratios):.1f} {spread}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("long", type=Path, help="a file of long pairs to make the corpus from")
    parser.add_argument("short", type=Path, nargs="?", help="a file of short pairs, as HH-RLHF's")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(given.long, given.short, given.rounds, Path(scratch))
