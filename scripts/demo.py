"""Install prefdata, inspect a file of pairs, and compare treatments with tiny reward models.

Other flags go to `prefdata-train compare`.
"""

import argparse
from pathlib import Path

from environment import PYTHON, ROOT, install, run

FOR_A_CPU = (
    "--model EleutherAI/pythia-14m --chat-template plain --max-length 512 --objective reward "
    "--size 720 --eval-fraction 0.4 --batch-size 8 --learning-rate 1e-4 --eval-pairs 0"
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    sample = ROOT / "examples" / "sample.jsonl"
    parser.add_argument("file", nargs="?", default=sample, help="your pairs (default: a sample)")
    given, rest = parser.parse_known_args()
    out = Path("out", Path(given.file).name.split(".")[0] + "-trial")
    install("train")
    run(PYTHON, "-m", "prefdata", "inspect", given.file)
    compare = ("compare", given.file, *FOR_A_CPU.split(), "--out", out, *rest)
    run(PYTHON, "-m", "prefdata_train", *compare)
