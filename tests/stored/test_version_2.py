"""`version_2/` stands for what users stored before defaults changed. Never write it again."""

import json
import re
import shutil
from pathlib import Path

import pytest

import prefdata
import prefdata.cli
import prefdata_train.cli
from prefdata.formats.upgrade import training_facts_today
from prefdata.steps.settings import PoetSettings, RcbtSettings
from tests.support import folder_hashes, shard_pairs
from tests.train.tiny import metrics_of

FIT = "--model start --batch-size 6 --max-steps 4 --learning-rate 0.01"
FIT += " --lora-rank 2 --lora-targets v_proj"
TREATED = "prepare pairs.jsonl --tokenizer start --eval-fraction 0.4 --poet --rcbt"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    first = Path(__file__).with_name("version_1")
    monkeypatch.chdir(shutil.copytree(first.with_name("version_2"), tmp_path / "copy"))
    shutil.copytree(first / "start", "start")
    shutil.copy(first / "pairs.jsonl", ".")


def status(cli, line):
    return cli.main(line.split())


@pytest.mark.parametrize(
    ("shards", "run", "typed", "needed"),
    [
        ("plain", "baseline", "", ""),
        ("treated", "published", "", "--stop-weight 0.0"),
        ("treated", "stopping", "--stop-weight 1 --nll-weight 0.5", "--stop-form likelihood"),
    ],
)
def test_a_run_resumes_as_it_was_or_names_the_flags(capsys, shards, run, typed, needed):
    stored, command = metrics_of(Path(run)), f"fit {shards} {FIT} --out {run} {typed}"
    if needed:
        assert status(prefdata_train.cli, command) == 1
        assert f"To resume it, pass {needed}, or" in capsys.readouterr().err
    assert status(prefdata_train.cli, f"{command} {needed}") == 0
    said = capsys.readouterr().err
    assert "Resuming after step 3" in said and "Reference log-probabilities" not in said
    for key in ("loss", "grad_norm"):
        assert metrics_of(Path(run))[3][key] == pytest.approx(stored[3][key], rel=1e-4)


def test_old_shards_are_not_taken_for_those_of_todays_defaults(capsys):
    before = folder_hashes("treated")
    assert status(prefdata.cli, f"{TREATED} --out treated") == 1
    (flags,) = re.findall(r"It was made with (.*): add that", capsys.readouterr().err)
    assert flags == "--no-rcbt-both --poet-within response"
    assert status(prefdata.cli, f"{TREATED} {flags} --out treated") == 0
    assert folder_hashes("treated") == before

    assert status(prefdata.cli, f"{TREATED} {flags} --out again") == 0
    again, stored = (shard_pairs(prefdata.open_shards(name)) for name in ("again", "treated"))
    assert again == stored


def test_shards_that_no_new_default_would_change_stay():
    before, pairs = folder_hashes("mixed"), prefdata.read("pairs.jsonl")
    mixed = prefdata.mix({"a": pairs.balance(), "b": pairs}).sample(12).near_duplicates()
    mixed.count_tokens("start").tokenize("start").pack().write("mixed")
    assert folder_hashes("mixed") == before
    assert [prefdata.verify(name) for name in ("mixed", "plain", "treated")] == [[]] * 3


def test_every_setting_is_recorded_now():
    assert status(prefdata.cli, f"{TREATED} --out new") == 0
    manifest = json.loads(Path("new/manifest.json").read_text())
    steps = {step["step"]: step for step in manifest["recipe"]}
    assert steps["poet"] == {"step": "poet", **vars(PoetSettings())}
    assert steps["rcbt"] == {"step": "rcbt", **vars(RcbtSettings(both=True))}
    assert prefdata.open_shards("new").manifest == manifest

    assert status(prefdata_train.cli, f"fit new {FIT} --out run") == 0
    identity = json.loads(Path("run/run.json").read_text())["identity"]
    assert [identity[key] for key in ("stop_weight", "rc_both_weight", "lora_alpha")] == [1, 2, 4]
    facts = json.loads(Path("run/model/prefdata.json").read_text())
    assert training_facts_today(facts) == facts and facts["reasoning"] == "auto"


def test_a_model_of_old_shards_keeps_their_terms():
    assert status(prefdata_train.cli, "export baseline/checkpoints/step-000003 --out model") == 0
    assert json.loads(Path("model/prefdata.json").read_text())["reasoning"] == "template"
