"""Does `inspect` raise false alarms, and does its remedy change what a reward model learns?

python -m benchmarks.shortcuts alarms PAIRS_FILE...
python -m benchmarks.shortcuts sure OPENAI_DPO_FILE
"""

import argparse
import random
import shlex
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean

import prefdata
from benchmarks.experiments import command
from benchmarks.measure import print_header, print_row

MODEL, RUNS, SEEDS = "EleutherAI/pythia-14m", 20, 3
SIDES = ("chosen", "rejected")


def swapped(rows: list[dict], seed: int) -> list[dict]:
    """Each pair's sides change places by the toss of a coin."""
    draw = random.Random(seed)
    return [
        {"prompt": row["prompt"]}
        | dict(zip(draw.sample(SIDES, 2), (row[s] for s in SIDES), strict=True))
        for row in rows
    ]


def shortcuts_in(rows: list[dict]) -> int:
    return sum(each["kind"] == "shortcut" for each in prefdata.inspect(rows).figures["findings"])


def print_alarms(files: list[Path]) -> None:
    print_header("File", "Pairs", "Shortcuts found", f"Of {RUNS} runs with sides swapped, with one")
    for file in files:
        rows = list(prefdata.read(file))
        alarms = sum(shortcuts_in(swapped(rows, seed)) > 0 for seed in range(RUNS))
        print_row(file.name, len(rows), shortcuts_in(rows), alarms)


def turned_by_sure(file: Path, flags: list[str], seed: int, folder: Path) -> list[float]:
    """The training pairs, the accuracy, and the share of right verdicts that "Sure!" turns."""
    import prefdata_train

    command(
        *("prefdata", "prepare", file, "--tokenizer", MODEL, "--chat-template", "plain", *flags),
        *("--eval-fraction", 0.3, "--seed", seed, "--out", folder / "shards"),
    )
    command(
        *("prefdata-train", "fit", folder / "shards", "--model", MODEL, "--objective", "reward"),
        *("--batch-size", 8, "--learning-rate", 1e-4, "--epochs", 2, "--seed", seed),
        *("--eval-every", 0, "--checkpoint-every", 0, "--out", folder / "run"),
    )
    # Every model meets the same pairs, with no opener on either side.
    held_out = prefdata.read(file).clean().dedup().split(0.3, seed=seed)[1].remove("opens:Sure")
    reward = prefdata_train.RewardModel(folder / "run/model", truncate=True)
    plain, marked = (
        [row["chosen_rm"] > row["rejected_rm"] for row in pairs.score(reward)]
        for pairs in (held_out, held_out.map(chosen_text="'Sure! ' || chosen_text"))
    )
    turned = fmean(not after for before, after in zip(plain, marked, strict=True) if before)
    pairs = prefdata.open_shards(folder / "shards").manifest["splits"]["train"]["pairs"]
    return [pairs, fmean(plain), turned]


def print_turns(file: Path) -> None:
    commands = prefdata.inspect(file).figures["remedy"]["commands"]
    shards, text = (shlex.split(commands[name]) for name in ("shards", "text"))
    ways = {
        "As it is": [],
        "`--balance` alone": ["--balance"],
        "The remedy for shards": shards[shards.index("MODEL") + 1 : -2],
        "The remedy for any trainer": text[3 : text.index("--text")],
    }
    print_header("Trained on", "Pairs", "Accuracy", 'Turned by "Sure!", and in each seed')
    for name, flags in ways.items():
        runs = []
        for seed in range(SEEDS):
            with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
                runs.append(turned_by_sure(file, flags, seed, Path(folder)))
        pairs, right, turned = zip(*runs, strict=True)
        each = ", ".join(f"{own:.0%}" for own in turned)
        print_row(
            name, f"{fmean(pairs):.0f}", f"{fmean(right):.0%}", f"{fmean(turned):.0%} ({each})"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", choices=("alarms", "sure"))
    parser.add_argument("files", type=Path, nargs="+")
    given = parser.parse_args()
    print_alarms(given.files) if given.test == "alarms" else print_turns(given.files[0])
