"""`version_1/` stands for what users have stored. Never write it again."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import prefdata
import prefdata.cli
import prefdata_train.cli
from prefdata_train.models import load_model, model_fingerprint
from tests.support import shard_pairs
from tests.train.tiny import metrics_of


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "copy"))


def train(line):
    assert prefdata_train.cli.main(line.split()) == 0


def test_results_give_the_same_figures():
    metrics = prefdata.report("scores.parquet", "replies.jsonl", "verdicts.jsonl", "run")["metrics"]
    expected = json.loads(Path("expected.json").read_text())
    assert {name: metrics[name]["run"]["value"] for name in expected} == pytest.approx(expected)


def test_a_recipe_prepares_the_same_pairs():
    assert prefdata.cli.main(["prepare", "--recipe", "recipe.toml", "--out", "again"]) == 0
    again, stored = (shard_pairs(prefdata.open_shards(name)) for name in ("again", "shards"))
    assert sorted(again, key=str) == sorted(stored, key=str)


def test_a_recipe_of_several_models_is_understood(capsys):
    train("run models.toml --out out --dry-run")
    fits = [line for line in capsys.readouterr().out.splitlines() if " fit " in line]
    assert len(fits) == 3 and "--objective sft" in fits[0] and "--beta 0.2" in fits[2]


def test_a_checkpoint_resumes_and_an_evaluation_set_is_scored():
    record, last_step = json.loads(Path("run/run.json").read_text()), metrics_of(Path("run"))[-1]
    # This follows transformers' defaults, which are not ours to keep.
    record["identity"]["model"] = model_fingerprint(load_model("start", "policy", "fp32"))
    Path("run/run.json").write_text(json.dumps(record))
    Path("run/metrics.jsonl").write_text(json.dumps({"step": 3, "stored": True}) + "\n")

    train("fit shards --recipe recipe.toml --out run")
    kept, resumed = metrics_of(Path("run"))
    assert kept["stored"] and resumed["loss"] == pytest.approx(last_step["loss"], abs=1e-4)

    train("score run/model sets.parquet --reference start --out again.parquet")
    again, stored = (pq.read_table(f"{name}.parquet").to_pydict() for name in ("again", "scores"))
    assert again["key"] == stored["key"]
    assert again["chosen_score"] == pytest.approx(stored["chosen_score"], abs=1e-2)
