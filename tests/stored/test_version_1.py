"""`version_1/` stands for what users have stored. Never write it again."""

import json
import shutil
import tomllib
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import transformers

import prefdata
import prefdata.cli
import prefdata_train.cli
from tests.support import folder_hashes, shard_pairs
from tests.train.tiny import metrics_of


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "copy"))


AS_THEN = ["--rcbt-arms", "published", "--reasoning", "template"]


def train(line):
    assert prefdata_train.cli.main(line.split()) == 0


def test_results_give_the_same_figures():
    metrics = prefdata.report("scores.parquet", "replies.jsonl", "verdicts.jsonl", "run")["metrics"]
    expected = json.loads(Path("expected.json").read_text())
    assert {name: metrics[name]["run"]["value"] for name in expected} == pytest.approx(expected)


def test_a_recipe_prepares_the_same_pairs():
    assert (
        prefdata.cli.main(["prepare", "--recipe", "recipe.toml", "--out", "again", *AS_THEN]) == 0
    )
    again, stored = (shard_pairs(prefdata.open_shards(name)) for name in ("again", "shards"))
    assert sorted(again, key=str) == sorted(stored, key=str)


def test_a_recipe_of_several_models_is_understood(capsys):
    train("run models.toml --out out --dry-run")
    fits = [line for line in capsys.readouterr().out.splitlines() if " fit " in line]
    assert len(fits) == 3 and "--objective sft" in fits[0] and "--beta 0.2" in fits[2]


def test_a_checkpoint_resumes_and_an_evaluation_set_is_scored(capsys):
    stored = metrics_of(Path("run"))
    train("fit shards --recipe recipe.toml --out run --stop-weight 0")
    said = capsys.readouterr().err
    # Only the held-out pairs are scored again, as that release did not score their endings.
    assert "Resuming after step 3" in said and "log-probabilities (train)" not in said
    *kept, resumed = metrics_of(Path("run"))
    assert kept == stored[:3] and resumed["loss"] == pytest.approx(stored[3]["loss"], abs=1e-4)

    train("score run/model sets.parquet --reference start --out again.parquet")
    again, stored = (pq.read_table(f"{name}.parquet").to_pydict() for name in ("again", "scores"))
    assert again["key"] == stored["key"]
    assert again["chosen_score"] == pytest.approx(stored["chosen_score"], abs=1e-2)


def test_new_defaults_of_transformers_stop_no_run(monkeypatch):
    to_dict = transformers.LlamaConfig.to_dict
    monkeypatch.setattr(transformers.LlamaConfig, "to_dict", lambda c: to_dict(c) | {"later": 1})
    settings = tomllib.loads(Path("recipe.toml").read_text())["fit"]
    settings |= {"out": "run", "stop_weight": 0}
    first_steps = metrics_of(Path("run"))[:3]
    assert prefdata_train.fit("shards", **settings)["step"] == 4
    assert metrics_of(Path("run"))[:3] == first_steps


def test_a_stored_run_still_refuses_another_model(capsys):
    config = json.loads(Path("start/config.json").read_text())
    Path("start/config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    fit = ["fit", "shards", "--recipe", "recipe.toml", "--out", "run"]
    assert prefdata_train.cli.main(fit) == 1
    assert "holds a different run: model was" in capsys.readouterr().err


def test_after_an_upgrade_the_same_job_leaves_its_shards_for_the_run(monkeypatch, capsys):
    monkeypatch.setattr("prefdata.engine.job._installed_versions", lambda: {"prefdata": "9.0"})
    prepare, before = (
        ["prepare", "--recipe", "recipe.toml", "--out", "shards", *AS_THEN],
        folder_hashes("shards"),
    )
    assert prefdata.cli.main(prepare) == 0 and folder_hashes("shards") == before
    assert "other versions made it" in capsys.readouterr().err
    assert prefdata.cli.main([*prepare, "--seed", "1"]) == 1
    assert prefdata.cli.main([*prepare, "--overwrite"]) == 0
    assert prefdata.open_shards("shards").manifest["versions"] == {"prefdata": "9.0"}
