"""Is the decision of `prefdata-train compare` right, in worlds where the truth is known?"""

import argparse
import os
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean

import prefdata_train
from benchmarks.experiments import Row, log_in, workers
from benchmarks.measure import print_header, print_row
from benchmarks.testbed.runs import NEW_TOKENS, Testbed, build_in_a_worker

PAIRS, TASTES = 3000, (2.0, 0.0)
RATES = {"reward": 1e-3, "dpo": 3e-4}


def decided(testbed: Testbed, objective: str, out: Path, seeds: int = 3) -> Row:
    """The report of a trial on that labeller's pairs."""
    world = testbed.world("trial")
    sampling = {"max_new_tokens": NEW_TOKENS, "temperature": 1, "batch_size": 100}
    return prefdata_train.compare(
        [world.pair() for _ in range(PAIRS)],
        model=testbed.start,
        objective=objective,
        out=out,
        seeds=seeds,
        batch_size=16,
        learning_rate=RATES[objective],
        precision="fp32",
        micro_batch_tokens=4096,
        eval_pairs=0,
        fastokens=False,
        set={f"generate.{key}": value for key, value in sampling.items() if objective == "dpo"},
    )


def truth_of(testbed: Testbed, objective: str, model: Path) -> float:
    """Over its seeds: how often it picks the truly better reply, or its replies' quality."""
    runs = sorted(model.glob("seed-*"))
    if objective == "reward":
        return fmean(testbed.of_reward_model(run / "run/model", run)["better"] for run in runs)
    return fmean(testbed.of_policy(r / "run/model", r, limits=False)["quality"] for r in runs)


def in_a_worker(testbed: Testbed, objective: str) -> list[object]:
    log_in(folder := testbed.folder / f"{objective}-taste-{testbed.taste:g}")
    winner = decided(testbed, objective, folder / "trial")["winner"]
    truths = (
        f"{truth_of(testbed, objective, folder / 'trial' / name):.1%}" if winner else ""
        for name in (winner, "baseline")
    )
    return [f"{testbed.taste:g}", testbed.seed, winner or "none", *truths]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objective", choices=RATES, default="reward")
    parser.add_argument("--worlds", type=int, default=5)
    parser.add_argument("--work", type=Path, default=Path("out/decisions"))
    given = parser.parse_args()
    beds = [Testbed(given.work / f"seed-{seed}", seed) for seed in range(given.worlds)]
    worlds = [replace(bed, taste=taste) for taste, bed in product(TASTES, beds)]
    print_header("Taste for length", "World", "Winner", "Its true quality", "The baseline's")
    with workers(os.cpu_count() or 1) as pool:
        list(pool.map(build_in_a_worker, beds))
        for row in pool.map(in_a_worker, worlds, [given.objective] * len(worlds)):
            print_row(*row)
