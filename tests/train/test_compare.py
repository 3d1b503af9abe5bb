"""`prefdata-train compare`, from a file of pairs to a decision."""

import random
import shlex
import tomllib
from pathlib import Path

import pytest

import prefdata
import prefdata.cli
import prefdata_train
from prefdata_train.cli import main
from tests.evaluation.conftest import server  # noqa: F401
from tests.support import write_jsonl
from tests.train import tiny
from tests.train.test_recipes import steps  # noqa: F401


def biased_rows(count=240):
    draw = random.Random(0)
    for number in range(count):
        sides = [" ".join(draw.choices(tiny.WORDS, k=draw.randint(2, 14))) for _ in "ab"]
        chosen, rejected = sorted(sides, key=lambda s: len(s.split()), reverse=draw.random() < 0.8)
        yield {
            "prompt": f"{number} {draw.choice(tiny.WORDS)}",
            "chosen": chosen,
            "rejected": rejected,
        }


@pytest.fixture
def compare(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "pairs.jsonl", biased_rows())
    start = ["compare", "pairs.jsonl", "--model", llama, "--objective", "reward", "--out", "trial"]
    return lambda *flags: main([*start, "--batch-size", "8", *flags])


def written():
    return tomllib.loads(Path("trial/recipe.toml").read_text())


def trained_on(model):
    return prefdata.open_shards(f"trial/{model}/shards").manifest["splits"]["train"]


@pytest.mark.slow
def test_a_trial_has_controls_says_its_cost_and_leads_to_a_full_run(compare, steps, capsys):  # noqa: F811
    flags = ("--seeds", "2", "--size", "200", "--max-steps", "1", "--max-length", "70")
    assert compare(*flags) == 0
    out, err = capsys.readouterr()
    models = list(written()["models"])
    assert models[0] == "baseline" and {"poet", "balanced", "balanced-control"} <= {*models}
    pairs = {model: trained_on(model)["pairs"] for model in models}
    assert pairs["balanced-control"] == pairs["balanced"] < 0.7 * pairs["baseline"]
    tokens = sum(2 * round(trained_on(model)["tokens"] * 8 / pairs[model]) for model in models)
    plan = err[: err.index("Step 1 of")]
    assert f"{2 * len(models)} runs, which train on {tokens:,} tokens" in plan
    assert "can show a difference of about" in plan
    assert out.startswith("The decision, over 2 seeds: ")
    assert "The decision" in Path("trial/report.html").read_text()

    first, second = (shlex.split(line) for line in out.splitlines() if "  prefdata" in line)
    assert not {"--size", "--max-steps"} & {*first, *second}
    assert prefdata.cli.main(first[1:]) == 0 and main(second[1:]) == 0

    steps.clear()
    assert compare(*flags) == 0
    assert "score" not in [step[0] for step in steps]
    assert compare(*flags, "--size", "150") == 1 and written()["prepare"]["size"] == 200
    assert "holds a trial on other pairs" in capsys.readouterr().err

    recipe = Path("trial/recipe.toml")
    recipe.write_text(recipe.read_text().replace("size = 200", "size = 230"))
    assert compare(*flags) == 1 and "is no control" in capsys.readouterr().err
    assert main(["run", str(recipe), "--out", "by-hand"]) == 1
    assert "is no control" in capsys.readouterr().err


@pytest.mark.slow
def test_a_treatment_filters_the_baselines_own_sample(compare, capsys):
    rows = list(biased_rows(400))
    for row in rows[::4]:
        row["chosen"] = "Error: 429 rate limit exceeded"
    write_jsonl(Path("pairs.jsonl"), rows)
    assert compare("--dry-run", "--size", "200", "--near-duplicates", "group") == 0
    lines = capsys.readouterr().out.splitlines()
    drawn = []
    for line in [shlex.split(line)[3:] for line in lines if " prepare " in line][:2]:
        assert prefdata.cli.main(line) == 0
        pairs = prefdata.open_shards(line[line.index("--out") + 1]).pairs()
        drawn.append({id for batch in pairs for id in batch["id"].to_pylist()})
    mended, baseline = drawn
    assert mended < baseline and len(mended) < 0.85 * len(baseline)


@pytest.mark.slow
def test_a_dry_run_writes_the_recipe_and_edits_are_never_lost(compare, capsys):
    assert compare("--dry-run", "--launcher", "torchrun") == 0
    fits = [line for line in capsys.readouterr().out.splitlines() if line.startswith("torchrun")]
    assert len(fits) == 3 * len(written()["models"]) and not list(Path("trial").glob("*/"))
    assert compare("--dry-run", "--epochs", "2") == 0 and written()["fit"]["epochs"] == 2

    recipe = Path("trial/recipe.toml")
    recipe.write_text(edited := recipe.read_text() + "\n[models.mine]\nprepare.rcbt = true\n")
    capsys.readouterr()
    assert compare("--dry-run", "--epochs", "2") == 0
    assert all("mine" in each for each in capsys.readouterr())
    assert compare("--dry-run") == 1 and recipe.read_text() == edited
    assert "has your edits" in capsys.readouterr().err


@pytest.mark.slow
def test_the_baseline_cannot_win_by_a_shortcut_or_a_style(compare):
    draw, rows = random.Random(1), list(biased_rows(600))
    for row in rows:
        row["rejected"] = "Sure! " * (draw.random() < 0.6) + row["rejected"]
        row["chosen" if draw.random() < 0.8 else "rejected"] += " **so**"
    write_jsonl(Path("pairs.jsonl"), rows)
    assert compare("--dry-run") == 0
    recipe = written()
    assert recipe["prepare"]["remove"] and recipe["models"]["baseline"]["prepare"]["remove"] == []
    assert "bold" in recipe["evalset"]["on"]
    assert recipe["report"]["decide_by"] == "stratified_accuracy"


@pytest.mark.slow
def test_python_compares_policies_by_a_reward_model_and_a_judge(llama, tmp_path, server):  # noqa: F811
    common = {"model": llama, "objective": "dpo", "seeds": 1, "max_steps": 1, "batch_size": 4}
    common |= {"out": tmp_path / "trial", "max_new_tokens": 4}
    pairs = prefdata.read(list(biased_rows()))
    rm = tiny.save_model(tmp_path / "rm", kind="reward")
    report = prefdata_train.compare(pairs, reward_model=rm, **common)
    assert report["decision"]["judged_on"] == ["reply_score", "response_words", "endless"]
    assert report["winner"] is None and "not measured" not in str(report)
    report = prefdata_train.compare(pairs, judge="scripted", base_url=server.url, **common)
    assert report["decision"]["judged_on"][0].endswith("win_rate")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--objective sft", "an objective for pairs"),
        ("--seeds 0", "--seeds must be"),
        ("--reward-model rm", "is for a policy"),
        ("--judge name", "--base-url"),
        ("--set fit.epoch=2", "Did you mean 'epochs'"),
        ("--out .", "is not the folder of a recipe's run"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(compare, capsys, flags, message):
    assert compare(*flags.split()) == 1
    assert message in capsys.readouterr().err and not Path("trial").exists()
