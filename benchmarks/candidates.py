"""What even pairing costs beside best-worst, in a whole `prepare`. Needs an idle machine.

python -m benchmarks.candidates LONG_PAIRS_FILE
"""

import argparse
import itertools
import json
import math
import random
import tempfile
from pathlib import Path

from benchmarks.measure import measure, measure_prepare, print_header, print_row

REPLIES, _SOURCE_PAIRS = 8, 8_000
FORMS = {"lists": (), "rows": ("--column", "score=score")}


def write_samples(pairs: Path, prompts: int, form: str, shorten: int, out: Path) -> None:
    """Every prompt and reply opens with words of its own. The scorer likes length."""
    with pairs.open() as lines:
        rows = [
            (r["prompt"][0]["content"], r["chosen"][0]["content"]) for r in map(json.loads, lines)
        ]
    draw = random.Random(0)
    with out.open("w") as file:
        for number, (asked, _) in zip(range(prompts), itertools.cycle(rows)):
            texts = [text[: len(text) // shorten] for _, text in draw.choices(rows, k=REPLIES)]
            texts = [f"{draw.getrandbits(32)}. {text}" for text in texts]
            scores = [draw.gauss(math.log(len(text)), 1) for text in texts]
            own = [{"responses": texts, "scores": scores}]
            if form == "rows":
                own = [{"response": t, "score": s} for t, s in zip(texts, scores, strict=True)]
            file.writelines(json.dumps({"prompt": f"{number}. {asked}"} | r) + "\n" for r in own)


def main(given: argparse.Namespace, folder: Path) -> None:
    pairs, data, out, cache = (folder / name for name in ("p.jsonl", "s.jsonl", "out", "cache"))
    measure("benchmarks.corpus", given.source, _SOURCE_PAIRS, pairs)
    measure_prepare(pairs, out, cache=cache)  # Fills the tokenizer cache.
    print_header("Input", "best-worst, CPU s", "even, CPU s", "Ratio", "Peak MB, of each")
    for form in given.forms:
        write_samples(pairs, given.prompts, form, given.shorten, data)
        usual, even = (
            measure_prepare(data, out, "--workers", 1, "--pairing", way, *FORMS[form], cache=cache)
            for way in ("best-worst", "even")
        )
        print_row(
            f"{given.prompts:,} prompts as {form}, {data.stat().st_size / 1e9:.1f} GB",
            *(f"{each.cpu_seconds:.0f}" for each in (usual, even)),
            f"{even.cpu_seconds / usual.cpu_seconds:.2f}",
            f"{usual.peak_megabytes:.0f}; {even.peak_megabytes:.0f}",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a file of long pairs to take the texts from")
    parser.add_argument("--prompts", type=int, default=50_000)
    parser.add_argument("--shorten", type=int, default=1, help="divide each reply's length by this")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
