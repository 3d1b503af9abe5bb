import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy import stats

from benchmarks.experiments import read_rows
from benchmarks.rmbench import __main__ as rmbench
from benchmarks.study import claims, data, tables
from benchmarks.study.intervals import Interval, over_seeds
from benchmarks.study.results import Results
from tests.support import write_jsonl
from tests.train import tiny

ROOT = Path(__file__).parents[1]


def seeds(values, radius):
    return [{"value": value, "low": value - radius, "high": value + radius} for value in values]


def test_an_interval_is_the_bootstraps_for_one_seed_and_students_for_exact_seeds():
    assert over_seeds(seeds([0.6], 0.04)) == pytest.approx((0.6, 0.04, 1))
    values = [0.5, 0.62, 0.57]
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    assert over_seeds(seeds(values, 0)) == pytest.approx(((low + high) / 2, (high - low) / 2, 3))


def test_intervals_cover_the_truth():
    random, trials = np.random.default_rng(0), 1000
    values = random.normal(0, 0.02, (trials, 1)) + random.normal(0, 0.02, (trials, 3))
    found = [over_seeds(seeds(row.tolist(), 1.96 * 0.02)) for row in values]
    assert 0.93 < np.mean([abs(each.value) < each.radius for each in found]) < 0.98


@pytest.mark.parametrize(
    ("value", "verdict"), [(0.2, "held"), (0.05, "cannot be told"), (-0.2, "failed")]
)
def test_a_verdict_needs_the_whole_interval(value, verdict):
    assert claims.verdict(Interval(value, 0.1, 3), (0, math.inf)) == verdict


def test_leaning_as_far_the_other_way_is_no_gain():
    (claim,) = (each for each in claims.OURS if each.arm == "poet")
    within = claim.range(lambda arm, figure: 0.7)
    verdicts = [claims.verdict(Interval(change, 0.03, 3), within) for change in (-0.2, -0.5, 0.1)]
    assert verdicts == ["held", "failed", "failed"]


def test_the_published_tables_follow_from_the_published_figures():
    folder = ROOT / "benchmarks/study/results"
    assert tables.page(Results(folder)) == (folder / "tables.md").read_text()


def test_the_published_tables_of_rm_bench_follow_from_its_figures():
    folder = ROOT / "benchmarks/rmbench/results"
    assert rmbench.page(read_rows(folder / "figures.csv")) == (folder / "tables.md").read_text()


def test_the_parts_share_no_prompt(tmp_path):
    rows = tiny.make_rows(80)
    rows += [row | {"chosen": "another reply"} for row in rows]
    benchmark = write_jsonl(tmp_path / "benchmark.jsonl", rows[:9])
    data.build([write_jsonl(tmp_path / "pairs.jsonl", rows)], {"own": benchmark}, tmp_path)
    parts = [
        pq.read_table(tmp_path / f"{n}.parquet") for n in ("validation", "test", "benchmark-own")
    ]
    parts.append(data.training_and_validation(tmp_path)[0].collect())
    prompts = [{prompt[0]["content"] for prompt in part["prompt"].to_pylist()} for part in parts]
    assert all(prompts) and sum(map(len, prompts)) == len(set.union(*prompts)) == 80


@pytest.mark.slow
def test_the_study_runs_resumes_and_refuses_other_data(tmp_path):
    model = tiny.save_model(tmp_path / "model", max_position_embeddings=512)

    def study(rows, *flags):
        pairs = write_jsonl(tmp_path / "pairs.jsonl", tiny.make_rows(rows))
        flags = [pairs, "--work", tmp_path / "work", "--model", model, "--workers", 1, *flags]
        command = [sys.executable, "-m", "benchmarks.study", *flags]
        return subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, text=True)

    flags = ("--only", "odin", "--reward-seeds", 2)
    first = study(60, *flags)
    assert first.returncode == 0, first.stderr
    assert "| ODIN | 2 |" in first.stdout and "ODIN ignores length instructions" in first.stdout
    again = study(60, *flags)
    assert again.stdout == first.stdout and "Tested" not in again.stderr
    assert "with other data or settings" in study(61, *flags).stderr
