"""`prefdata-train run`, and the papers' recipes on a tiny model."""

import json
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import prefdata
import prefdata_train
from prefdata.recipes.run import call_here
from prefdata.table.questions import questions_of
from prefdata_train.cli import main
from tests.evaluation.conftest import server  # noqa: F401
from tests.support import write_jsonl
from tests.train import tiny

RECIPES = sorted(Path(__file__).parents[2].glob("recipes/*.toml"))
TWO_MODELS = """
[prepare]
inputs = ["pairs.jsonl"]
eval-fraction = 0.3
[fit]
model = "{model}"
objective = "reward"
max_steps = 2
batch_size = 4
[evalset]
kind = "plain"
[models.plain]
[models.rc]
prepare.rcbt = true
"""


WORDED = ("models.rc.prepare.wording=Use {N} words or {direction}.",)
TUNED = ("sft.epochs=3", "prepare.sft_fraction=0.3")


def oasst_messages(count):
    for number, row in enumerate(tiny.make_rows(count)):
        shared = {"lang": "en" if number % 5 else "de", "deleted": False}
        root = {"message_id": f"p{number}", "parent_id": None, "role": "prompter", "rank": None}
        yield root | shared | {"text": row["prompt"][-1]["content"]}
        for rank, side in enumerate(("chosen", "rejected")):
            reply = {"message_id": f"{side}{number}", "parent_id": f"p{number}", "rank": rank}
            yield reply | shared | {"role": "assistant", "text": row[side][0]["content"]}


def with_all_responses(row):
    """A string prompt beside whole conversations, and beside the ranking that they came from."""
    replies = [row[side][0]["content"] for side in ("rejected", "chosen")]
    sides = {side: row["prompt"] + row[side] for side in ("chosen", "rejected")}
    ranking = {"all_generated_responses": replies, "all_rm_scores": [0.1, 0.2]}
    return {"prompt_id": "a1", "prompt": row["prompt"][0]["content"], **sides, **ranking}


@pytest.fixture
def steps(monkeypatch):
    """The commands that were run."""
    ran = []

    def call(line, stdout):
        ran.append(line[3:])
        return call_here(line, stdout)

    for name in ("call", "call_here"):
        monkeypatch.setattr(f"prefdata.recipes.run.{name}", call)
    return ran


@pytest.fixture
def recipe(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "pairs.jsonl", tiny.make_rows(30))
    (tmp_path / "recipe.toml").write_text(TWO_MODELS.format(model=llama))
    return tmp_path / "recipe.toml"


def setting_flags(*assignments):
    return [word for assignment in assignments for word in ("--set", assignment)]


@pytest.mark.slow
@pytest.mark.parametrize("file", RECIPES, ids=lambda file: file.stem)
def test_each_recipe_runs_from_data_to_report(file, llama, steps, tmp_path):
    written = tomllib.loads(file.read_text())
    is_oasst = "oasst" in written["prepare"]["inputs"][0]
    rows = oasst_messages(40) if is_oasst else tiny.make_rows(30)
    if "armorm" in written["prepare"]["inputs"][0]:
        rows = map(with_all_responses, rows[::2] + tiny.make_rows(30, seed=1)[::2])
    data, out = write_jsonl(tmp_path / "data.jsonl", rows), tmp_path / "out"
    smaller = setting_flags(
        *(f"prepare.inputs={data}", "prepare.eval_fraction=0.3", "prepare.max_length=200"),
        *(f"fit.model={llama}", "fit.max_steps=2", "fit.batch_size=4", "generate.max_new_tokens=4"),
    )
    assert main(["run", str(file), "--out", str(out), *smaller]) == 0

    page = (out / "report.html").read_text()
    held_out = set()
    for name, own in written["models"].items():
        used = json.loads((out / name / "run/run.json").read_text())["settings"]
        wanted = written["fit"] | own.get("fit", {})
        wanted |= {"batch_size": 4, "model": str(out / "start/run/model") if is_oasst else llama}
        assert wanted.items() <= used.items() and name in page
        shards, asked = prefdata.open_shards(out / name / "shards"), own.get("prepare", {})
        kinds = {kind for batch in shards.pairs() for kind in batch["kind"].to_pylist()}
        assert bool(shards.manifest["poet"]) == ("poet" in asked)
        assert bool(kinds - {"original"}) == bool(asked.keys() & {"rcbt", "lift_plus"})
        assert "rc_both" not in kinds and "stop_term" not in tiny.metrics_of(out / name / "run")[0]
        held_out.add(frozenset(i for batch in shards.held_out() for i in batch["id"].to_pylist()))
        is_policy = used["objective"] not in ("reward", "odin")
        assert (out / name / "replies.jsonl").exists() == is_policy
    assert len(held_out) == 1


@pytest.mark.slow
def test_a_rerun_redoes_only_what_has_changed(recipe, steps):
    def scored(*flags):
        steps.clear()
        assert main(["run", "recipe.toml", "--out", "out", *flags]) == 0
        return [Path(step[1]).parts[1] for step in steps if step[0] == "score"]

    assert scored() == ["plain", "rc"]
    assert scored() == []
    shutil.rmtree("out/rc")
    assert scored("--set", "models.rc.fit.learning_rate=0.01") == ["rc"]
    shutil.rmtree("out/plain/run")
    assert scored("--only", "plain", "--set", "fit.seed=1") == ["plain"]
    assert scored("--only", "plain", *setting_flags("fit.seed=1", "evalset.kind=plain,length"))
    assert main(["run", "recipe.toml", "--out", "out"]) == 1  # Other settings, in the same folder.


@pytest.mark.slow
def test_policies_are_judged_against_their_start(recipe, steps, server, capsys):  # noqa: F811
    flags = setting_flags(
        *("fit.objective=dpo", "evalset.kind=plain,prompts", "generate.max_new_tokens=4"),
        *(f"judge.base_url={server.url}", "judge.model=scripted", "report.json=true"),
    )
    assert main(["run", "recipe.toml", "--out", "out", "--only", "rc", *flags]) == 0
    verdicts = Path("out/rc/verdicts.jsonl").read_text().splitlines()
    assert {json.loads(line)["baseline"] for line in verdicts} == {"start"}
    assert '"quality_win_ratio"' in capsys.readouterr().out


@pytest.mark.slow
def test_a_mix_is_reported_by_source_and_in_the_users_measure(recipe, steps):
    rows = tiny.make_rows(90)
    write_jsonl(Path("chat.jsonl"), rows[:60])
    write_jsonl(Path("code.jsonl"), rows[60:])
    settings = {
        "prepare.inputs": ["chat.jsonl", "code.jsonl"],
        "prepare.shares": [0.6, 0.4],
        "prepare.size": 50,
        "prepare.measure": ["letters=LENGTH(text)"],
        "models.plain.prepare.balance_on": ["letters"],
    }
    report = prefdata_train.run("recipe.toml", out="out", set=settings)
    assert report["sources"].keys() == {"chat.jsonl", "code.jsonl"}
    assert all("letters" in report["style_bias"][name] for name in ("plain", "rc"))
    splits = prefdata.open_shards("out/start/shards").manifest["splits"]
    assert splits["train"]["pairs"] + splits["eval"]["pairs"] == 50


@pytest.mark.slow
def test_real_processes_and_a_launcher(recipe):
    launcher = f"{sys.executable} -m torch.distributed.run --standalone --local-addr 127.0.0.1"
    flags = ["--only", "rc", "--launcher", launcher, "--set", "report.json=true"]
    command = [sys.executable, "-m", "prefdata_train", "run", "recipe.toml", "--out", "out", *flags]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert list(report["metrics"]["accuracy"]) == ["rc"]


def test_a_dry_run_prints_commands_and_writes_nothing(recipe, capsys):
    flags = setting_flags("prepare.filter=id != 'a b'", "fit.gradient-checkpointing=false")
    assert main(["run", "recipe.toml", "--out", "out", "--dry-run", *flags]) == 0
    lines = [shlex.split(line)[3:] for line in capsys.readouterr().out.splitlines()[1:]]
    verbs = ["prepare", "prepare", "prepare", "evalset", "fit", "score", "fit", "score", "report"]
    assert [line[0] for line in lines] == verbs and not Path("out").exists()
    assert "id != 'a b'" in lines[0] and "--no-gradient-checkpointing" in lines[4]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set", "models.rc.fit.epoch=2"], "[models.rc]: [fit] has no key 'epoch'. Did you"),
        (["--set", "score.batch_tokens=many"], "[score] of plain: Expected `int`"),
        (["--set", "fit.batch_size=0"], "[fit] of plain: --batch-size must be more than 0"),
        (["--set", "fit.objective=rewrd"], "Did you mean 'reward'"),
        (["--set", "fitt.epochs=1"], "Did you mean 'fit'"),
        (["--set", "epochs=1"], "TABLE.KEY=VALUE"),
        (["--set", "models.rcc.fit.epochs=1"], "Unknown model 'rcc'"),
        (["--set", "models.rc.prepare.seed=1"], "would not share the others' held-out"),
        (["--set", "judge.modle=a"], "Did you mean 'model'"),
        (["--set", "evalset.dry_run=true"], "sets evalset's `dry_run` itself"),
        (setting_flags("prepare.inputs=a", "prepare.inputs=b"), "is set twice"),
        (setting_flags("fit.objective=dpo", "generate.seed=1"), "nothing to answer"),
        (setting_flags(*WORDED, "models.plain.prepare.lift=true"), "word their length"),
        (setting_flags(*TUNED, "models.rc.fit.model=other"), "a starting model of its own"),
        (["--set", "fit.out=elsewhere"], "sets fit's `out` itself"),
        (["--set", "sft.epochs=1"], "Set `sft_fraction`"),
        (["--set", "prepare.poet_keep=0.5"], "does nothing without --poet"),
        (["--only", "other"], "Unknown model 'other'"),
        (["--out", "."], "is not the folder of a recipe's run"),
    ],
)
def test_a_mistake_is_named_before_any_work(recipe, steps, capsys, flags, message):
    assert main(["run", "recipe.toml", "--out", "out", *flags]) == 1
    assert message in capsys.readouterr().err and not steps


def test_settings_reach_the_steps_that_they_are_for(recipe, capsys):
    flags = setting_flags(*WORDED, *TUNED, "fit.epochs=1", "fit.lora_rank=2")
    assert main(["run", "recipe.toml", "--out", "o", "--only", "plain", "--dry-run", *flags]) == 0
    _, _, _, evalset, sft, fit, *_ = capsys.readouterr().out.splitlines()
    assert "o/start/shards" in evalset and "Use {N} words" in evalset
    assert "--epochs 3" in sft and "--lora-merge" in sft
    assert "--epochs 1" in fit and "--model o/start/run/model" in fit


def test_sets_that_hold_training_pairs_are_refused(recipe, steps, capsys):
    assert main(["run", "recipe.toml", "--out", "o", "--set", "evalset.inputs=pairs.jsonl"]) == 1
    assert "of the 30 questions in o/sets.parquet are trained on" in capsys.readouterr().err
    assert steps[-1][0] == "evalset"


def test_one_command_refuses_a_recipe_of_several_models(recipe, capsys):
    assert main(["fit", "shards", "--out", "run", "--recipe", "recipe.toml"]) == 1
    assert "prefdata-train run recipe.toml" in capsys.readouterr().err


@pytest.mark.slow
def test_python_runs_a_recipe_and_gets_its_report(recipe, steps):
    name = next(iter(tomllib.loads(recipe.read_text())["models"]))
    overrides = {
        "fit.max_steps": 1,
        "evalset.kind": "plain",
        "prepare.chat_template_kwargs": {"a": [True]},
    }
    figures = prefdata_train.run(recipe, "out", set=overrides, only=name)
    assert list(figures["metrics"]["accuracy"]) == [name]
    assert '{"a": [true]}' in steps[0] and len(tiny.metrics_of(Path("out", name, "run"))) == 1


def test_a_model_that_reads_verbatim_holds_out_the_same_questions(recipe, steps, tmp_path):
    rows = [
        {
            side: f"\n\nHuman: {n // 3}\n\nAssistant: {n}\n\nHuman: sun\n\nAssistant: {side}"
            for side in ("chosen", "rejected")
        }
        for n in range(90)
    ]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = setting_flags("models.plain.prepare.verbatim=true", "prepare.eval_fraction=0.3")
    main(["run", "recipe.toml", "--out", "o", "--only", "plain", *flags])
    held_out = (prefdata.open_shards(f"o/{name}/shards").held_out() for name in ("start", "plain"))
    ours, theirs = ({q for rows in each for q in questions_of(rows)} for each in held_out)
    assert ours == theirs and ours and "fit" in [step[0] for step in steps]
