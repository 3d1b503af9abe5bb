"""Outcomes: follow the advice in a world where quality is known, and see what the models do.

The bounds leave room for any seed, since another CPU's rounding acts as one.
"""

import random
import re
import shlex
import subprocess
import sys
from pathlib import Path
from statistics import fmean, median

import pytest

import prefdata
from benchmarks.experiments import read_rows
from benchmarks.testbed import decisions, runs, tables
from benchmarks.testbed.methods import (
    LIMITS,
    MARKED_POLICIES,
    MARKED_REWARDS,
    METHODS,
    POLICIES,
    REWARDS,
    SAMPLED_POLICIES,
    SAMPLED_REWARDS,
    Method,
)
from benchmarks.testbed.world import World, quality
from prefdata import remedies

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/testbed/results"


@pytest.mark.slow
@pytest.mark.parametrize(("taste", "longer_wins"), [(-2, 0.33), (0, 0.5), (2, 0.67)])
def test_the_labeller_has_the_taste_that_it_is_given(taste, longer_wins):
    world = World(random.Random(0), taste)
    pairs = [world.pair() for _ in range(3000)]
    share = prefdata.inspect(pairs).figures["measures"]["words"]["share"]
    assert share == pytest.approx(longer_wins, abs=0.04)
    sides = [[quality(p["prompt"], p[side]) for p in pairs] for side in ("chosen", "rejected")]
    assert fmean(sides[0]) > fmean(sides[1]) + 0.1
    assert median(len(p[side].split()) for p in pairs for side in ("chosen", "rejected")) == 18


def test_the_published_tables_follow_from_the_published_figures():
    rows = read_rows(RESULTS / "figures.csv")
    assert tables.page(rows) == (RESULTS / "tables.md").read_text()
    wanted = {(name, rate) for name, method in METHODS.items() for rate in method.group.rates}
    assert wanted | {(name, 0) for name in tables.STARTS.values()} == tables.by_run(rows).keys()


@pytest.mark.parametrize(
    "remedy", [*remedies.REMEDIES, *remedies.FROM_SCORES], ids=lambda remedy: remedy.goal
)
def test_all_that_we_advise_has_published_figures(remedy):
    def settings(of):
        return sorted(f"{of.prepare} {of.fit} ".split("--"))

    assert settings(remedy) in map(settings, METHODS.values())


@pytest.fixture(scope="module")
def testbed(tmp_path_factory):
    built = runs.Testbed(tmp_path_factory.mktemp("testbed"), seed=0)
    built.build()
    return built


@pytest.fixture(scope="module")
def start(testbed):
    return testbed.of_policy(testbed.start, testbed.folder)


@pytest.fixture
def train(testbed, tmp_path, capsys):
    """A method's figures, and whether `fit` warned that the ending fell."""

    def run(method, rate):
        figures = testbed.run(method, rate, tmp_path)
        return figures | {"warned": "Train again with --stop-weight 1" in capsys.readouterr().err}

    return run


def following(remedy, group):
    return Method(group, remedy.prepare, remedy.fit)


def advised(testbed, goal, group):
    """The flags of the commands that `inspect` gives for the labelled pairs."""
    advice = prefdata.inspect(testbed.folder / f"{group.file}.jsonl").figures["advice"]
    (item,) = (item for item in advice if f" for {goal}:" in item)
    return Method(group, *re.findall(r" MODEL (.*) --out ", item))


@pytest.mark.slow
def test_the_advice_for_a_policy_makes_it_better_and_not_longer(testbed, start, train):
    dpo, poet = (train(METHODS[name], 3e-4) for name in ("dpo", "poet-published"))
    assert dpo["words"] > 1.7 * start["words"] and dpo["warned"]
    assert poet["endless"] > 0.25 and poet["ending_shift"] < -2 and poet["warned"]

    # The second has POET's own β, and replies twice as long as the model's.
    for method in (advised(testbed, "a policy", POLICIES), METHODS["long-poet-small-beta"]):
        ours = train(method, 3e-4)
        assert ours["quality"] > max(0.75, dpo["quality"]) and not ours["warned"]
        assert ours["words"] < 1.3 * start["words"] and ours["endless"] <= 0.02

    elsewhere = train(following(remedies.WITHOUT_A_STOP_TERM, POLICIES), 3e-4)
    assert elsewhere["quality"] > start["quality"] + 0.1
    assert elsewhere["words"] < 1.3 * start["words"] and elsewhere["endless"] <= 0.02


@pytest.mark.slow
def test_the_advice_for_limits_does_not_cost_quality(start, train):
    ours = train(following(remedies.POLICY_WITH_LIMITS, LIMITS), 5e-4)
    assert min(ours["quality_less"], ours["quality_more"]) > start["quality"] + 0.03
    assert min(ours["met_less"], ours["met_more"]) > 0.75


@pytest.mark.slow
def test_the_winner_that_compare_names_is_truly_better(tmp_path):
    """One seed, to save time, in a world where each of three was enough alone."""
    testbed, trial = runs.Testbed(tmp_path, seed=4), tmp_path / "trial"
    testbed.build()
    winner = decisions.decided(testbed, "reward", trial, seeds=1)["winner"]
    ours, baseline = (
        decisions.truth_of(testbed, "reward", trial / name) for name in (winner, "baseline")
    )
    assert ours > baseline + 0.03


@pytest.mark.slow
def test_the_advice_for_a_reward_model_lessens_its_bias(testbed, train):
    baseline = train(METHODS["reward"], 1e-3)
    assert baseline["longer"] > 0.62
    ours = train(advised(testbed, "a reward model", REWARDS), 1e-3)
    with_limits = train(following(remedies.REWARD_MODEL_WITH_LIMITS, REWARDS), 1e-3)
    of_all_pairs = train(following(remedies.REWARD_MODEL_OF_ALL_PAIRS, REWARDS), 1e-3)
    for model in (ours, with_limits, of_all_pairs):
        assert abs(model["longer"] - 0.5) < baseline["longer"] - 0.5 - 0.08
        assert model["better"] > baseline["better"] + 0.03
    assert with_limits["met"] > baseline["met"] + 0.15 and with_limits["better_instructed"] > 0.68


@pytest.mark.slow
def test_the_advice_for_scored_replies_gives_better_models(testbed, start, train):
    policy = train(advised(testbed, "a policy", SAMPLED_POLICIES), 3e-4)
    assert policy["quality"] > 0.75 and policy["words"] < 1.3 * start["words"]
    usual = train(METHODS["sampled-reward"], 1e-3)
    even = train(advised(testbed, "a reward model", SAMPLED_REWARDS), 1e-3)
    assert even["better"] > usual["better"] + 0.08 and abs(even["longer"] - 0.5) < 0.06


@pytest.mark.slow
def test_a_label_check_needs_the_balancing_that_we_advise_after_it(train):
    alone, ours = (train(METHODS[f"doubtful-checked{end}"], 1e-3) for end in ("", "-balanced"))
    assert ours["better"] > alone["better"] + 0.04 and ours["longer"] < alone["longer"] - 0.06


@pytest.mark.slow
def test_the_advice_against_a_style_keeps_models_off_it(tmp_path):
    marked = runs.Testbed(tmp_path, seed=0, marker_taste=runs.MARKER_TASTE)
    marked.build()
    start = marked.of_policy(marked.start, tmp_path, limits=False)
    of_length, ours = (
        marked.run(method, 3e-4, tmp_path / "policy")
        for method in (METHODS["marker-poet"], advised(marked, "a policy", MARKED_POLICIES))
    )
    assert of_length["markers"] > 1.8 * start["markers"]
    assert ours["markers"] < 1.2 * start["markers"] and ours["words"] < 1.4 * start["words"]
    assert ours["quality"] > start["quality"] + 0.18

    # With `--balance` alone, the published figures are 77% for both.
    ours = marked.run(advised(marked, "a reward model", MARKED_REWARDS), 1e-3, tmp_path / "reward")
    assert ours["marked_level"] < 0.67 and ours["better_level"] > 0.83


@pytest.mark.slow
def test_the_command_resumes_and_refuses_another_taste(tmp_path):
    def command(flags):
        words = [
            sys.executable,
            "-m",
            "benchmarks.testbed",
            "--work",
            tmp_path,
            *shlex.split(flags),
        ]
        return subprocess.run(words, cwd=ROOT, capture_output=True, text=True)

    (tmp_path / "results").mkdir()
    (tmp_path / "results/figures.csv").write_bytes((RESULTS / "figures.csv").read_bytes())
    assert command("").stdout.strip() == (RESULTS / "tables.md").read_text().strip()
    assert "with other data or settings" in command("--taste 0").stderr
