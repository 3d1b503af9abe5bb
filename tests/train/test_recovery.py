"""Kills, resumes, stale caches and bad numbers."""

import itertools
import multiprocessing
import os
import shutil
import signal
import sys

import pytest
import torch
from filelock import FileLock

import prefdata_train
from prefdata import PrefdataError
from prefdata_train import Objective
from prefdata_train.passes import Passes
from tests.train import oracle, tiny
from tests.train.jobs import copy_unfinished

# Three steps an epoch, so a run resumes both inside an epoch and across its end.
SETTINGS = {"batch_size": 4, "max_steps": 7, "checkpoint_every": 2, "warmup": 2}
SETTINGS |= {"schedule": "cosine", "learning_rate": 1e-3, "weight_decay": 0.1}


def assert_identical(run, expected):
    files = [next((folder / "model").glob("*.safetensors")) for folder in (run, expected)]
    assert files[0].read_bytes() == files[1].read_bytes()
    rows = [[r | {"tokens_per_second": 0} for r in tiny.metrics_of(f)] for f in (run, expected)]
    assert rows[0] == rows[1]


def fit_until(count, shards, settings):
    """Kill this process just before its `count`th file operation in the run's folder."""
    events = itertools.count(1)

    def hook(event, arguments):
        touches = event in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir")
        path = str(arguments[0]) if touches else ""
        inside = path.startswith(str(settings["out"])) or path.endswith(".safetensors")
        if inside and next(events) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    torch.set_num_threads(1)
    prefdata_train.fit(shards, **settings)


@pytest.fixture
def killed(shards, llama, tmp_path):
    context = multiprocessing.get_context("forkserver")
    modules = ["deepspeed", "prefdata_train.train", "transformers.models.llama.modeling_llama"]
    context.set_forkserver_preload(modules)

    def run(count, out):
        settings = SETTINGS | {"model": llama, "out": tmp_path / out}
        process = context.Process(target=fit_until, args=(count, shards("plain"), settings))
        process.start()
        process.join(120)
        process.kill()
        return process.exitcode

    return run


@pytest.mark.slow
def test_after_sigkill_at_any_point_the_same_command_ends_on_the_same_weights(fit, killed):
    expected, found = fit("plain", "whole", **SETTINGS), set()
    for count in itertools.count(2, int(os.environ.get("PREFDATA_TEST_KILL_STRIDE", 19))):
        status = killed(count, f"killed-{count}")
        if status == 0:
            break
        assert status == -signal.SIGKILL
        run = expected.with_name(f"killed-{count}")
        found |= {path.name.split("-")[0] for path in run.rglob(".*.partial")}
        assert_identical(fit("plain", run.name, **SETTINGS), expected)
    assert found >= {".step", ".pruned"}


def test_sigterm_saves_first(fit, tmp_path, monkeypatch):
    accumulate, steps = Passes.accumulate, itertools.count(1)

    def interrupted(*arguments):
        if next(steps) == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        return accumulate(*arguments)

    monkeypatch.setattr(Passes, "accumulate", interrupted)
    with pytest.raises(SystemExit, match="143"):
        fit("plain", **SETTINGS)
    assert (tmp_path / "run/checkpoints/step-000003").is_dir()
    run = fit("plain", **SETTINGS)
    assert next(steps) == 8
    assert_identical(run, fit("plain", "whole", **SETTINGS))


@pytest.mark.parametrize(
    "variant",
    [
        {"zero": 2, "offload_optimizer": True},
        {"zero": 3, "lora_rank": 2},
        {"objective": "odin"},
        *({"zero": zero, "precision": "bf16"} for zero in range(4)),
    ],
    ids=str,
)
def test_resuming_is_exact(fit, tmp_path, variant):
    settings = SETTINGS | variant | {"max_steps": 5, "checkpoint_every": 3}
    expected = fit("plain", "whole", **settings)
    copy_unfinished(expected, tmp_path / "run")
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    assert_identical(fit("plain", **settings), expected)


def test_old_checkpoints_are_pruned_and_a_damaged_one_is_named(fit):
    run = fit("plain", **SETTINGS)
    kept = sorted(path.name for path in (run / "checkpoints").iterdir())
    assert kept == ["step-000004", "step-000006"]
    expected = shutil.copytree(run, run.with_name("whole"))
    shutil.rmtree(run / "model")
    victim = run / "checkpoints/step-000006/model.lm_head.weight.safetensors"
    data = bytearray(victim.read_bytes())
    data[-5] ^= 1
    victim.write_bytes(data)
    with pytest.raises(PrefdataError, match=r"lm_head.*damaged.*delete .*step-000006"):
        fit("plain", **SETTINGS)
    shutil.rmtree(victim.parent)
    assert_identical(fit("plain", **SETTINGS), expected)


def test_changed_shards_model_or_settings_refuse_to_resume(fit, tmp_path):
    run = fit("plain", **SETTINGS)
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    other = tiny.save_model(tmp_path / "other", seed=1)
    changes = [
        {"beta": 0.2},
        {"seed": 1},
        {"max_steps": 9},
        {"precision": "bf16"},
        {"model": other},
    ]
    for change in changes:
        with pytest.raises(PrefdataError, match=f"different run: .*{next(iter(change))} was"):
            fit("plain", **SETTINGS | change)
    with pytest.raises(PrefdataError, match="different run: shards was"):
        fit("poet", **SETTINGS)
    fit("plain", **SETTINGS)  # Finished already.
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_a_folder_that_is_foreign_or_busy_is_refused(fit, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").touch()
    with pytest.raises(PrefdataError, match="is not a run"):
        fit("plain", "mine")
    with FileLock(tmp_path / "run/.lock"), pytest.raises(PrefdataError, match="Another process"):
        fit("plain")


def test_the_reference_is_computed_once_and_again_when_stale(fit, tmp_path, monkeypatch):
    scored, score = [], Passes.score
    monkeypatch.setattr(Passes, "score", lambda p, s: scored.append(len(s.pairs)) or score(p, s))
    runs = (f"run-{number}" for number in itertools.count())

    def pairs_scored(data="plain", **settings):
        scored.clear()
        run = fit(data, next(runs), reference_cache=tmp_path / "cache", batch_size=4, **settings)
        first = tiny.metrics_of(run)[0]
        assert first.get("loss_rc_chosen", first["loss"]) == pytest.approx(0.693147, abs=1e-5)
        return sum(scored)

    assert pairs_scored(max_steps=1) == 4
    assert pairs_scored(epochs=3) == 6  # The last step of an epoch is a partial one.
    assert pairs_scored(beta=0.5, seed=3, objective="lddpo") == 0
    (cache,) = (tmp_path / "cache").iterdir()
    data = bytearray(cache.read_bytes())
    data[3] ^= 1
    cache.write_bytes(data)
    assert 0 < pairs_scored() <= 4
    assert pairs_scored(model=tiny.save_model(tmp_path / "other", seed=1)) == 10
    assert pairs_scored(model=tiny.save_model(tmp_path / "eps", rms_norm_eps=0.1)) == 10
    assert pairs_scored(precision="bf16") == 10
    assert pairs_scored("poet", stop_weight=0) == pairs_scored("poet", nll_weight=0) == 10
    assert pairs_scored("poet", nll_weight=0, beta=0.5, seed=1) == 0
    assert pairs_scored("rcbt") == pairs_scored("rcbt", rc_scoring="response") == 24


def test_a_loss_that_is_not_finite_stops_the_run_and_names_the_pairs(fit, shards, tmp_path):
    pairs = oracle.flat_pairs(shards("plain"))
    longest = max(len(pair["chosen_ids"]) for pair in pairs)

    def fragile(chosen, rejected):
        return chosen.logp / (longest - chosen.length)

    with pytest.raises(PrefdataError, match="loss is not finite at step 1") as caught:
        fit("plain", objective=Objective(fragile))
    for pair in pairs:
        assert (pair["id"] in str(caught.value)) == (len(pair["chosen_ids"]) == longest)
    assert not (tmp_path / "run/model").exists()


@pytest.mark.parametrize(
    "variant", [{}, {"zero": 2}, {"zero": 3}, {"precision": "bf16", "zero": 0}]
)
def test_a_gradient_that_is_not_finite_reaches_no_checkpoint(fit, tmp_path, variant):
    steep = Objective(lambda chosen, rejected: (0 * chosen.logp).sqrt(), reference=False)
    with pytest.raises(PrefdataError, match="gradient is not finite at step 1"):
        fit("plain", objective=steep, checkpoint_every=1, **variant)
    assert not (tmp_path / "run/checkpoints").exists()
