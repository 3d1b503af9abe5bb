"""Train reward models on real pairs, with and without balancing, and score them on RM-Bench.

Run the same command again to resume.
"""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed
from pathlib import Path

import prefdata
from benchmarks.experiments import (
    Row,
    claim_folder,
    markdown,
    read_rows,
    replace,
    workers,
    write_rows,
)
from benchmarks.rmbench.runs import scored
from benchmarks.study.intervals import over_seeds

FIGURES = {
    "rmbench_hard": "Hard",
    "rmbench_normal": "Normal",
    "rmbench_easy": "Easy",
    "accuracy": "All",
    "picks_longer": "Picks the longer",
}
_INTRODUCTION = """\
# Results on RM-Bench

`python -m benchmarks.rmbench` writes this page from `figures.csv`. The method is in
`docs/results.md`. A cell holds the mean over seeds in percent, and the radius of its 95% interval.
"""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rmbench", description=__doc__)
    add = parser.add_argument
    add("pairs", nargs="+", help="files of pairs to train on")
    add("--rmbench", required=True, metavar="FILE")
    add("--on", default="words,list_items", help="the measures that `prefdata inspect` advises")
    add("--model", default="EleutherAI/pythia-14m")
    add("--chat-template", default="plain")
    add("--seeds", type=int, default=3)
    add("--work", type=Path, default=Path("out/rmbench"), help="for shards, models and scores")
    add("--results", type=Path, help="for the figures (default: WORK/results)")
    add("--workers", type=int, default=os.cpu_count(), help="runs at once, of one core each")
    given = parser.parse_args()
    results = given.results or given.work / "results"
    rows = read_rows(results / "figures.csv")
    on = f"--balance-on {given.on}"
    arms = ["", "--balance", on, f"{on} --balance-weighted"]
    seeds = sorted(set(range(given.seeds)) - {row["seed"] for row in rows})

    with workers(given.workers) as pool:
        design = {key: vars(given)[key] for key in ("model", "chat_template", "on")}
        for folder in (given.work, results):
            claim_folder(folder, "rmbench", design | {"pairs": [Path(p).name for p in given.pairs]})
        prefdata.evalset("plain", given.rmbench).write(given.work / "set.parquet", overwrite=True)
        runs = {
            seed: {pool.submit(scored, given, arm, seed): arm for arm in arms} for seed in seeds
        }
        for seed, futures in runs.items():
            scores = {futures[future]: future.result() for future in as_completed(futures)}
            for arm, versus in ((a, v) for n, a in enumerate(arms) for v in (a, *arms[:n][:2])):
                place = {"arm": arm, "versus": versus, "seed": seed}
                rows += [place | row for row in _figures(scores[arm], scores[versus])]
            write_rows(results / "figures.csv", rows)
            print(f"Seed {seed} is done", file=sys.stderr)
    replace(results / "tables.md", text := page(rows))
    print(text)


def _figures(scores: Path, versus: Path) -> Iterator[Row]:
    """The model's own figures; or, beside another model, its paired differences."""
    metrics = prefdata.report(({} if versus == scores else {"other": versus}) | {"own": scores})
    for figure in FIGURES:
        entry = metrics["metrics"][figure]["own"]
        entry = entry["difference"] or entry
        yield {"figure": figure} | {key: round(entry[key], 4) for key in ("value", "low", "high")}


def page(rows: Sequence[Row]) -> str:
    def name(arm: str) -> str:
        return f"`{arm}`" if arm else "No balancing"

    tables: dict[str, list[list[str]]] = {}
    for arm, versus in dict.fromkeys((row["arm"], row["versus"]) for row in rows):
        own = [row for row in rows if (row["arm"], row["versus"]) == (arm, versus)]
        intervals = [over_seeds([r for r in own if r["figure"] == figure]) for figure in FIGURES]
        cells = [
            f"{100 * i.value:z.1f} ± {100 * i.radius:.1f}".replace("-", "−") for i in intervals
        ]
        title = "Each model" if arm == versus else f"Differences from: {name(versus)}"
        table = tables.setdefault(title, [["`prepare`", "Seeds", *FIGURES.values()]])
        table.append([name(arm), str(intervals[0].seeds), *cells])
    return _INTRODUCTION + markdown(tables)


if __name__ == "__main__":
    main()
