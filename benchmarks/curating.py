"""What balancing and the overlap checks cost, beside a plain `prepare`. Needs an idle machine.

python -m benchmarks.curating LONG_PAIRS_FILE
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.measure import measure, measure_prepare, print_header, print_row

# Weights and groups keep nearly every pair, so that no work is saved in the later steps.
JOBS = (
    "",
    "--balance-on words,bold,list_items",
    "--balance-on words,bold,list_items --balance-weighted",
    "--exclude-prompts TESTS",
    "--exclude-prompts TESTS --exclude-match ngrams",
    "--near-duplicates group",
)


def prompts_to_exclude(data: Path, out: Path) -> Path:
    """10,000 of the data's prompts. All but a few are reversed, so that most pairs stay."""
    with data.open() as lines, out.open("w") as file:
        for number, line in enumerate(itertools.islice(lines, 10_000)):
            words = json.loads(line)["prompt"][0]["content"].split()
            print(json.dumps({"prompt": " ".join(words[:: 1 if number < 10 else -1])}), file=file)
    return out


def main(source: Path, count: int, repeats: int, folder: Path) -> None:
    pairs, few = folder / "pairs.jsonl", folder / "few.jsonl"
    measure("benchmarks.corpus", source, count, pairs)
    measure("benchmarks.corpus", source, 100, few)
    tests = prompts_to_exclude(pairs, folder / "tests.jsonl")

    def seconds(data: Path, job: str) -> float:
        flags = [tests if word == "TESTS" else word for word in job.split()]
        out, cache = folder / "out", folder / "cache"
        return measure_prepare(data, out, "--workers", 1, *flags, cache=cache).cpu_seconds

    seconds(few, "")  # Fills the tokenizer cache.
    rounds = [{job: seconds(pairs, job) for job in JOBS} for _ in range(repeats)]
    print_header("`prepare`", "CPU ms a pair", "Times the first row")
    for job in JOBS:
        ratios = [each[job] / each[""] for each in rounds]
        print_row(
            f"`{job}`" if job else "With no flags",
            f"{1000 * median(each[job] for each in rounds) / count:.3f}",
            f"{median(ratios):.2f}" + f" ({min(ratios):.2f} to {max(ratios):.2f})" * bool(job),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a file of long pairs to make the corpus from")
    parser.add_argument("--pairs", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(given.source, given.pairs, given.repeats, Path(scratch))
