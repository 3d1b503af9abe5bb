"""The command line: output, logs, and bad input."""

import json
import re
import shutil
import subprocess
import sys

import pytest

import prefdata_train
from prefdata import PrefdataError
from prefdata_train import cli, config
from prefdata_train.engine import Ranks
from prefdata_train.forward import attention
from tests.train import oracle, tiny


@pytest.fixture
def command(capsys, monkeypatch, llama, tmp_path):
    """Run `fit` in this process, and return its status, standard output and standard error."""
    monkeypatch.setattr(Ranks, "leave", lambda: None)  # Later tests use the process group.

    def run(shards, *flags):
        capsys.readouterr()
        arguments = ["fit", shards, "--model", llama, "--out", tmp_path / "run", *flags]
        return cli.main(list(map(str, arguments))), *capsys.readouterr()

    return run


@pytest.mark.slow
def test_one_process_needs_no_launcher_no_compiler_and_no_polars(shards, llama, tmp_path):
    script = "import sys, prefdata_train.cli as c; sys.exit(c.main() or 'polars' in sys.modules)"
    arguments = ["fit", shards("split_rcbt"), "--model", llama, "--out", tmp_path / "run"]
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments],
        env={"PATH": "", "HOME": str(tmp_path), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    last = tiny.metrics_of(tmp_path / "run")[-1]
    assert json.loads(done.stdout) == {"model": str(tmp_path / "run/model"), **last}
    assert [line.split()[0] for line in done.stderr.splitlines()] == [
        *("This", "These", "Reference", "Reference", "Step", "Held")
    ]


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "prefdata_train", "fit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--objective" in done.stdout
    assert "torch" not in done.stderr


def test_a_missing_extra_names_its_install_command(command, shards, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert 'pip install "prefdata[wandb]"' in command(shards("plain"), "--wandb", "project")[2]
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    monkeypatch.setattr(config, "find_spec", lambda name: None)
    assert 'pip install "prefdata[train]"' in command(shards("plain"))[2]


def test_a_recipe_sets_the_run_and_metrics_are_by_kind(command, shards, tmp_path):
    (tmp_path / "recipe.toml").write_text(
        '[fit]\nobjective = "reward"\nepochs = 9\neval-every = 2\neval-pairs = 4\n'
    )
    status, _, log = command(
        shards("split_rcbt"), "--recipe", tmp_path / "recipe.toml", "--epochs=3"
    )
    assert status == 0
    assert "Step 3/3, 0:00:00 left" in log
    rows = tiny.metrics_of(tmp_path / "run")
    assert [row.get("eval_pairs") for row in rows] == [None, 4, 4]
    pairs, row = oracle.flat_pairs(shards("split_rcbt")), rows[0]
    assert row["pairs"] == len(pairs)
    assert row["tokens_per_second"] > 0
    weights = [pair["weight"] * (0.5 if pair["kind"] == "rc_both" else 1) for pair in pairs]
    weighted = sum(w * row[f"loss_{p['kind']}"] for w, p in zip(weights, pairs, strict=True))
    assert row["loss"] == pytest.approx(weighted / sum(weights))
    assert row["accuracy"] == pytest.approx(
        sum(row[f"accuracy_{p['kind']}"] for p in pairs) / len(pairs)
    )
    assert len({row[f"loss_{kind}"] for kind in ("original", "rc_chosen", "rc_rejected")}) == 3


def test_tensorboard(fit):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = fit("plain", epochs=2, tensorboard=True)
    logged = events.EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    expected = {row["step"]: row["loss"] for row in tiny.metrics_of(run)}
    assert {event.step: event.value for event in logged} == pytest.approx(expected)


@pytest.mark.slow
def test_weights_and_biases_offline(fit, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    wandb = pytest.importorskip("wandb")
    run = fit("plain", epochs=2, wandb="project")
    wandb.teardown()
    (log,) = run.glob("wandb/offline-run-*/*.wandb")
    assert repr(tiny.metrics_of(run)[-1]["loss"]).encode() in log.read_bytes()


def assert_refused(result, tmp_path, *words):
    status, output, log = result
    log = re.sub(r"\AThis run needs .*\n", "", log)  # Some faults show only once it has started.
    assert (status, output, log.count("\n")) == (1, "", 1), log
    assert all(word in log for word in words), log
    assert not (tmp_path / "run/model").exists()


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def unfinish(path):
    (path.parent.parent / "manifest.json").unlink()
    (path.parent.parent / "_prefdata_work").mkdir(exist_ok=True)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (flip_a_bit, "checksum"),
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "should have"),
        (lambda path: shutil.copy(path, path.with_name("more.parquet")), "extra file"),
        (unfinish, "unfinished job"),
    ],
)
def test_damaged_shards_are_refused(command, shards, tmp_path, damage, reason):
    folder = shutil.copytree(shards("plain"), tmp_path / "shards")
    damage(next(folder.glob("train/*.parquet")))
    assert_refused(command(folder), tmp_path, str(folder), reason)


def test_shards_of_another_tokenizer_are_refused_naming_both(command, shards, llama, tmp_path):
    other = tiny.save_model(tmp_path / "other", tokenizer=tiny.make_tokenizer(["new", "words"]))
    assert_refused(command(shards("plain"), "--model", other), tmp_path, llama, other)


def test_a_model_that_does_not_fit_the_job_is_refused(command, shards, classifier, tmp_path):
    short = tiny.save_model(tmp_path / "short", "gpt2", max_position_embeddings=40)
    small = tiny.save_model(tmp_path / "small", vocab_size=270)
    for model, reason in (
        (short, "--max-length 40"),
        (small, "270"),
        (classifier, "no weights for lm_head.weight"),
        (tmp_path / "nothing", "Cannot load the model"),
    ):
        assert_refused(command(shards("plain"), "--model", model), tmp_path, reason)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--batch-size 0", "--batch-size must be more than 0"),
        ("--learning-rate nan", "--learning-rate must be more than 0"),
        ("--warmup -1", "--warmup must be 0 or more"),
        ("--lora-merge", "needs --lora-rank"),
        ("--lora-rank 2 --lora-targets q_proj --lora-targets nope", "no layer 'nope'"),
        ("--lora-rank 2 --lora-targets lm_head", "vocabulary head"),
        ("--model=", "--model"),
    ],
)
def test_bad_settings_are_refused(command, shards, tmp_path, flags, reason):
    assert_refused(command(shards("plain"), *flags.split()), tmp_path, reason)


def test_python_callers_get_the_same_checks():
    with pytest.raises(PrefdataError, match="Did you mean 'batch_size'"):
        prefdata_train.fit("shards", model="m", out="o", batchsize=3)
    with pytest.raises(PrefdataError, match="zero"):
        prefdata_train.fit("shards", model="m", out="o", zero=4)


@pytest.mark.slow
def test_check_passes_and_fails_when_attention_is_wrong(capsys, monkeypatch):
    from prefdata_train.forward import check

    arguments = ["check", "--device=cpu"]
    monkeypatch.setattr(check, "_PARITY_TOKENS", 256)
    monkeypatch.setattr(check, "_FAMILIES", {k: check._FAMILIES[k] for k in ("llama", "gemma2")})
    assert cli.main(arguments) == 0
    assert "gemma2" in capsys.readouterr().out
    with monkeypatch.context() as patch:
        patch.setattr(attention, "_centred", lambda key: key)
        assert cli.main(arguments) == 1
        assert "Parity failed for large logits in fp32." in capsys.readouterr().err
    attend = attention._attend
    monkeypatch.setattr(attention, "_attend", lambda *given: attend(*given[:-1], None))
    assert cli.main(arguments) == 1
    assert "Parity failed for gemma2 in fp32." in capsys.readouterr().err
