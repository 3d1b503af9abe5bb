"""Jobs one step to the side of `prepare --poet`, beside it and beside TRL. Needs an idle machine.

python -m benchmarks.cliffs LONG_PAIRS_FILE
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.measure import TOKENIZER, measure, measure_prepare, print_header, print_row
from benchmarks.prepare import TRL_SAMPLE, peer_rate

FAMILIES = ("Llama 3", "Qwen3", "Gemma 4", "Phi-3", "Mistral")
SHAPES = {
    "reasoning in tags": ("--reasoning", "tags"),
    "reasoning in `reasoning_content`": ("--reasoning", "field"),
    "a tool call in each prompt": ("--tools",),
}


def main(source: Path, count: int, folder: Path) -> None:
    plain, few = folder / "plain.jsonl", folder / "few.jsonl"
    measure("benchmarks.corpus", source, count, plain)
    measure("benchmarks.corpus", source, 100, few)
    measure("benchmarks.stand_ins", plain, folder)

    def prepare(data: Path, tokenizer: object, *flags: object) -> float:
        flags = ("--poet", "--workers", 1, "--tokenizer", tokenizer, *flags)
        measure_prepare(few, folder / "out", *flags, cache=folder / "cache")  # Fills the cache.
        return measure_prepare(data, folder / "out", *flags, cache=folder / "cache").cpu_seconds

    def report(title: str, seconds: float, trl: float | None) -> None:
        times = f"{count / seconds / trl:.1f}" if trl else ""
        print_row(title, f"{1000 * seconds / count:.3f}", f"{seconds / headline:.2f}", times)

    print_header("Job", "CPU ms a pair", "Times the first row", "Speed over TRL's")
    trl, headline = peer_rate("trl", plain, TRL_SAMPLE), prepare(plain, TOKENIZER)
    report("`prepare --poet`, SmolLM2", headline, trl)
    published = ("--rcbt", "--rcbt-arms", "published")
    report(f"With `{' '.join(published)}`", prepare(plain, TOKENIZER, *published), trl)
    sets = ("evalset", "all", plain, "--workers", 1, "--out", folder / "sets.parquet")
    report("`evalset all`", measure("prefdata", *sets).cpu_seconds, trl)
    for name in FAMILIES:
        report(
            name, prepare(plain, folder / name), peer_rate("trl", plain, TRL_SAMPLE, folder / name)
        )
    slowest = Path(measure("benchmarks.templates", plain).output.splitlines()[-1])
    report(
        f"The slowest of TRL's templates, {slowest.stem}",
        prepare(plain, TOKENIZER, "--chat-template", slowest),
        peer_rate("trl", plain, TRL_SAMPLE, TOKENIZER, slowest),
    )
    for title, flags in SHAPES.items():
        measure("benchmarks.corpus", source, count, plain, *flags)
        trl = peer_rate("trl", plain, TRL_SAMPLE, folder / "Qwen3")
        report(f"Qwen3, with {title}", prepare(plain, folder / "Qwen3"), trl)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a file of long pairs to make the corpus from")
    parser.add_argument("--pairs", type=int, default=100_000)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(given.source, given.pairs, Path(scratch))
