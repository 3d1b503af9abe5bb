"""Time and peak memory as the input grows, for each awkward shape of input and each command."""

import argparse
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measure import Usage, measure, measure_prepare, print_header, print_row

CURATING = {
    "balance": "--balance-on words,bold,list_items",
    "near": "--near-duplicates group",
}
CASES = {
    "jsonl": "`prepare`, one JSONL file",
    "json": "`prepare`, one JSON array on one line",
    "jsonl.gz": "`prepare`, gzipped; 100,000 rows share a prompt",
    "parquet": "`prepare`, Parquet with one row group",
    "workers": "`prepare`, JSONL, two workers",
    **{case: f"`prepare {flags}`" for case, flags in CURATING.items()},
    "mix": "`prepare --shares 0.95,0.05 --repeat`, with a small second source",
    "verify": "`verify`",
    "export": "`export --format parquet`",
    "inspect": "`inspect`",
}


def run_cases(source: Path, count: int, cases: list[str], folder: Path) -> None:
    def report(case: str, usage: Usage) -> None:
        figures = (usage.cpu_seconds, usage.wall_seconds, usage.peak_megabytes)
        print_row(CASES[case], f"{count:,}", *(f"{figure:,.0f}" for figure in figures))

    def prepare(data: Path, *flags: object, workers: int = 1, more: Sequence[Path] = ()) -> Usage:
        flags = (*flags, "--poet", "--workers", workers)
        return measure_prepare(data, out, *flags, cache=folder / "cache", more=more)

    out, lines = folder / "out", folder / "pairs.jsonl"
    measure("benchmarks.corpus", source, 100, lines)
    prepare(lines)  # Fills the tokenizer cache.
    if {"jsonl", "workers", "verify", "export", "inspect", "mix", *CURATING} & set(cases):
        measure("benchmarks.corpus", source, count, lines)
        if {"jsonl", "verify", "export"} & set(cases):
            report("jsonl", prepare(lines))
        commands = {
            "verify": (out,),
            "export": (out, "--format", "parquet", "--out", folder / f"export-{count}.parquet"),
            "inspect": (lines, "--json"),
        }
        for name in (name for name in commands if name in cases):
            report(name, measure("prefdata", name, *commands[name]))
        if "workers" in cases:
            report("workers", prepare(lines, workers=2))
        for case in (case for case in CURATING if case in cases):
            report(case, prepare(lines, *CURATING[case].split()))
        if "mix" in cases:
            report(
                "mix",
                prepare(lines, "--shares", "0.95,0.05", "--size", count, "--repeat", more=[source]),
            )
    lines.unlink()
    for suffix in (suffix for suffix in ("json", "jsonl.gz", "parquet") if suffix in cases):
        data = folder / f"pairs.{suffix}"
        measure(
            "benchmarks.corpus",
            source,
            count,
            data,
            "--one-prompt",
            100_000 * suffix.endswith("gz"),
        )
        report(suffix, prepare(data))
        data.unlink()
    shutil.rmtree(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a file of long pairs to make the corpus from")
    parser.add_argument("--pairs", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    given = parser.parse_args()
    print_header("Job", "Pairs", "CPU seconds", "Wall seconds", "Peak MB a process")
    with tempfile.TemporaryDirectory() as scratch:
        for size in given.pairs:
            run_cases(given.source, size, given.cases, Path(scratch))
