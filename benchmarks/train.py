"""Train the same model on the same pairs here and in TRL, and compare time, tokens and memory.

    python -m benchmarks.train DATA

Each run has its own process and lasts one epoch: on a GPU in bf16 if there is one, and otherwise on
one CPU thread in fp32. The clock runs from loading the model to saving it, so it includes the
reference pass. It leaves out imports and tokenizing.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile

import numpy as np

import prefdata
from benchmarks.measure import print_header, print_row

# name: (objective, method, pairs in a step)
CASES = {
    "dpo": ("dpo", None, 8),
    "reward": ("reward", None, 8),
    "poet-dpo": ("dpo", "poet", 8),
    "rcbt-dpo": ("dpo", "rcbt", 12),
    "rcbt-reward": ("reward", "rcbt", 12),
}
_MADE_BY_RCBT = 3  # Pairs, from each one.


def prepare(data, count, method, model, folder):
    table = prefdata.read(data).clean().dedup().collect()
    count = min(len(table), count // (_MADE_BY_RCBT if method == "rcbt" else 1))
    sample = table.take(np.random.default_rng(0).choice(len(table), count, replace=False))
    pairs = prefdata.read(sample.select(["prompt", "chosen", "rejected"]))
    pairs = pairs.rcbt(arms="published") if method == "rcbt" else pairs
    tokenized = pairs.tokenize(model, chat_template="plain", max_length=2048)
    (tokenized.poet() if method == "poet" else tokenized).pack(4096).write(folder)
    return prefdata.open_shards(folder).manifest["splits"]["train"]


def measure(contender, job):
    """None if the device runs out of memory."""
    one_thread = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    first_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    with tempfile.TemporaryDirectory() as out:
        command = [
            "benchmarks.train_contenders",
            contender,
            json.dumps(job | {"out": f"{out}/run"}),
        ]
        done = subprocess.run(
            [sys.executable, "-m", *command],
            env=os.environ | one_thread | first_gpu,
            capture_output=True,
            text=True,
        )
    if contender == "trl" and "OutOfMemoryError" in done.stderr:
        return None
    if done.returncode:
        sys.exit(f"{contender} failed:\n{done.stderr[-3000:]}")
    result = json.loads(done.stdout.splitlines()[-1])
    own = {key: job[key] for key in ("trl", "stop_weight", "max_steps") if key in job}
    print(contender, own, result, file=sys.stderr, flush=True)
    return result


def best_of_trl(job, clock, steps):
    """Its fastest settings over the first steps: pairs in a pass, and how it gets the reference."""

    def seconds(settings):
        result = measure("trl", job | {"trl": settings, "max_steps": steps})
        return result[clock] if result else float("inf")

    best, fastest = None, float("inf")
    for pairs in (n for n in range(1, job["batch_size"] + 1) if job["batch_size"] % n == 0):
        if (taken := seconds({"pairs": pairs, "precompute": True})) >= fastest:
            break
        best, fastest = {"pairs": pairs, "precompute": True}, taken
    if best is None:
        sys.exit("TRL cannot fit one pair of this model on this device. Choose a smaller --model.")
    live = best | {"precompute": False}
    return live if job["objective"] == "dpo" and seconds(live) < fastest else best


def spread(values, digits):
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def compare(case, arguments, device):
    objective, method, batch_size = CASES[case]
    on_gpu = device["type"] == "cuda"
    clock, count = ("seconds", 2000) if on_gpu else ("cpu_seconds", 200)
    batch_size *= 4 if on_gpu else 1
    with tempfile.TemporaryDirectory() as folder:
        shards, model = f"{folder}/shards", arguments.model
        split = prepare(arguments.data, arguments.pairs or count, method, model, shards)
        job = {"shards": shards, "model": model, "objective": objective, "batch_size": batch_size}
        trial_steps = max(1, split["pairs"] // batch_size // 10)
        settings = arguments.trl or best_of_trl(job, clock, trial_steps)
        jobs = {
            "TRL": ("trl", job | {"trl": settings}),
            "prefdata": ("prefdata", job | {"stop_weight": 0}),
        }
        if objective == "dpo" and arguments.stop_term:
            jobs["prefdata, with the stop term"] = ("prefdata", job | {"stop_weight": 1})
        # In turns, so that a change in the machine's speed meets all alike.
        rounds = [
            {name: measure(*each) for name, each in jobs.items()} for _ in range(arguments.repeats)
        ]
    if not all(each["TRL"] for each in rounds):
        sys.exit(f"TRL ran out of memory with {settings}. Pass --trl with fewer pairs in a pass.")
    for name in jobs:
        runs = [each[name] for each in rounds]
        seconds = statistics.median(run[clock] for run in runs)
        print_row(
            f"{case}, {split['pairs']} pairs",
            f"TRL {json.dumps(settings)}" if name == "TRL" else name,
            spread([run[clock] for run in runs], 1),
            spread([each["TRL"][clock] / each[name][clock] for each in rounds], 2),
            f"{split['flat_tokens'] / seconds:,.0f}",
            f"{runs[0]['tokens']:,}",
            f"{runs[0]['flops'] / seconds / device['flops']:.0%}",
            f"{max(run['peak_megabytes'] for run in runs):,.0f}",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="pairs, in any form that prefdata reads")
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["dpo", "reward"])
    parser.add_argument("--pairs", type=int, help="default: 200 on a CPU, and 2,000 on a GPU")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--stop-term", action="store_true", help="also time DPO with that term")
    parser.add_argument(
        "--trl",
        type=json.loads,
        help='as in {"pairs": 1, "precompute": true} (default: the fastest in a short trial)',
    )
    parser.add_argument(
        "--peak-tflops",
        type=float,
        help="from the device's data sheet (default: what a large matrix product reaches)",
    )
    arguments = parser.parse_args()

    device = measure("device", {})
    if arguments.peak_tflops:
        device["flops"] = arguments.peak_tflops * 1e12
    print(f"{arguments.model} on {device['name']}, with a peak of {device['flops']:.3g} FLOP/s")
    seconds = "Seconds" if device["type"] == "cuda" else "CPU seconds"
    titles = ("Speed over TRL's", "Tokens/s", "Tokens read", "Share of peak", "Peak MB")
    print_header("Case", "Trainer", seconds, *titles)
    for case in arguments.cases:
        compare(case, arguments, device)


if __name__ == "__main__":
    main()
