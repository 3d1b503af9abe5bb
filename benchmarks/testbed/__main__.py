"""Take each method through the public commands in a made-up world, where quality can be counted.

Run the same command again to resume.
"""

import argparse
import os
import sys
from concurrent.futures import as_completed
from pathlib import Path

from benchmarks.experiments import claim_folder, read_rows, replace, workers, write_rows
from benchmarks.testbed import tables
from benchmarks.testbed.methods import METHODS
from benchmarks.testbed.runs import MARKER_TASTE, Testbed, build_in_a_worker, run_in_a_worker


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.testbed", description=__doc__)
    add = parser.add_argument
    add("--taste", type=float, default=2.0, help="the labeller's, for length (default: 2)")
    add("--seeds", type=int, default=3)
    add("--only", nargs="+", choices=METHODS, metavar="METHOD", help=", ".join(METHODS))
    add("--work", type=Path, default=Path("out/testbed"), help="for shards, models and replies")
    add("--results", type=Path, help="for the figures (default: WORK/results)")
    add("--workers", type=int, default=os.cpu_count(), help="runs at once, of one core each")
    given = parser.parse_args()
    if min(given.seeds, given.workers) < 1:
        parser.error("--seeds and --workers must be 1 or more")
    results = given.results or given.work / "results"
    rows = read_rows(results / "figures.csv")
    done = {(row["method"], row["rate"], row["seed"]) for row in rows}
    runs = [(name, rate) for name in given.only or METHODS for rate in METHODS[name].group.rates]
    starts = dict.fromkeys((tables.STARTS[_has_marker(name)], 0.0) for name, _ in runs)
    wanted = [(*run, seed) for run in [*starts, *runs] for seed in range(given.seeds)]
    missing = [key for key in wanted if key not in done]
    beds = {key: _testbed(given, *key) for key in missing}

    with workers(given.workers) as pool:
        for folder in (given.work, results):
            claim_folder(folder, "testbed", {"taste": given.taste})
        list(pool.map(build_in_a_worker, set(beds.values())))
        keys = {pool.submit(run_in_a_worker, beds[key], *key[:2]): key for key in missing}
        for number, future in enumerate(as_completed(keys), 1):
            place = dict(zip(("method", "rate", "seed"), keys[future], strict=True))
            rows += [
                place | {"figure": k, "value": round(v, 4)} for k, v in future.result().items()
            ]
            rows.sort(key=lambda row: [row[key] for key in place])
            write_rows(results / "figures.csv", rows)
            print(f"{number} of {len(keys)}:", *place.values(), file=sys.stderr)
    replace(results / "tables.md", page := tables.page(rows))
    print(page)


def _has_marker(name: str) -> bool:
    return METHODS[name].group.has_marker if name in METHODS else name == tables.STARTS[True]


def _testbed(given: argparse.Namespace, name: str, rate: float, seed: int) -> Testbed:
    if _has_marker(name):
        return Testbed(given.work / f"marker-seed-{seed}", seed, given.taste, MARKER_TASTE)
    return Testbed(given.work / f"seed-{seed}", seed, given.taste)


if __name__ == "__main__":
    main()
