"""Train the same model on the same pairs here and in TRL, and compare time, tokens and memory.

    python benchmarks/train.py --hh HH_FILE --ultrafeedback ULTRAFEEDBACK_FILE

Each contender runs in its own process, on one CPU thread, in fp32, for one epoch. The clock runs
from loading the model to saving it, so it includes the reference pass. It leaves out imports and
tokenizing.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import prefdata

# name: (data, source pairs, objective, pairs in a step)
CASES = {
    "dpo-hh": ("hh", 40, "dpo", 8),
    "dpo-ultrafeedback": ("ultrafeedback", 16, "dpo", 8),
    "poet-ultrafeedback": ("ultrafeedback", 16, "dpo", 8),
    "rcbt-dpo-hh": ("hh", 8, "dpo", 12),
    "reward-hh": ("hh", 64, "reward", 8),
    "rcbt-reward-hh": ("hh", 24, "reward", 12),
}


def prepare(case, source, model, folder, scale):
    count = round(CASES[case][1] * scale)
    table = prefdata.read(source).clean().dedup().collect()
    sample = table.take(np.random.default_rng(0).choice(len(table), count, replace=False))
    pairs = prefdata.read(sample.select(["prompt", "chosen", "rejected"]))
    pairs = pairs.rcbt() if case.startswith("rcbt") else pairs
    tokenized = pairs.tokenize(model, chat_template="plain", max_length=2048)
    (tokenized.poet() if case.startswith("poet") else tokenized).pack(4096).write(folder)
    return prefdata.open_shards(folder).manifest["splits"]["train"]["pairs"]


def measure(contender, job):
    script = Path(__file__).with_name("train_contenders.py")
    one_thread = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as out:
        done = subprocess.run(
            [sys.executable, script, contender, json.dumps(job | {"out": f"{out}/run"})],
            env=os.environ | one_thread,
            capture_output=True,
            text=True,
        )
    if done.returncode:
        sys.exit(f"{contender} failed:\n{done.stderr[-3000:]}")
    result = json.loads(done.stdout.splitlines()[-1])
    print(contender, job.get("trl", ""), result, file=sys.stderr, flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hh", required=True, help="a file of HH-RLHF pairs")
    parser.add_argument("--ultrafeedback", required=True, help="a file of UltraFeedback pairs")
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of pairs")
    parser.add_argument(
        "--trl-micro-batches",
        nargs="+",
        type=int,
        default=[1],
        help="pairs in one of TRL's forward passes; its fastest result counts (default: 1)",
    )
    parser.add_argument(
        "--trl-reference",
        nargs="+",
        choices=["precomputed", "live"],
        default=["precomputed"],
        help="how TRL gets the reference's scores; its fastest result counts",
    )
    arguments = parser.parse_args()

    print("| Case | Pairs | Pairs/s, ours | TRL | Ratio | By CPU time | Tokens read | Peak MB, ours | TRL |")  # fmt: skip # noqa: E501
    print("|---|" + "--:|" * 8, flush=True)
    for case in arguments.cases:
        data, _, objective, batch_size = CASES[case]
        with tempfile.TemporaryDirectory() as folder:
            shards, model = f"{folder}/shards", arguments.model
            pairs = prepare(case, getattr(arguments, data), model, shards, arguments.scale)
            job = {
                "shards": shards,
                "model": model,
                "objective": objective,
                "batch_size": batch_size,
            }
            ours = measure("prefdata", job)
            references = arguments.trl_reference if objective == "dpo" else [None]
            tried = itertools.product(arguments.trl_micro_batches, references)
            results = [measure("trl", job | {"trl": settings}) for settings in tried]
        trl = min(results, key=lambda result: result["cpu_seconds"])
        cells = [f"{pairs / result['seconds']:.2f}" for result in (ours, trl)]
        cells += [f"{trl[key] / ours[key]:.2f}" for key in ("seconds", "cpu_seconds", "tokens")]
        cells += [f"{result['peak_megabytes']:,.0f}" for result in (ours, trl)]
        print(f"| {case} | {pairs} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
