"""What a large or long run meets: too little memory or disk, preemption, and other people."""

import dataclasses
import json
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
import weakref

import pyarrow.parquet as pq
import pytest
import torch
import transformers
from safetensors.torch import load_file

import prefdata
from prefdata import PrefdataError
from prefdata.tokens.template import with_ending, without_ending
from prefdata_train import checkpoint, memory
from prefdata_train.cli import main
from prefdata_train.inference import loading
from tests.support import assistant, trl_template, user
from tests.train import tiny

LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
GIB = 1 << 30


def test_a_run_that_cannot_fit_is_refused_before_any_weight_is_read(fit, tmp_path, monkeypatch):
    tiny.make_config("llama", **LLAMA_8B).save_pretrained(tmp_path / "8b")
    tiny.make_tokenizer().save_pretrained(tmp_path / "8b")
    monkeypatch.setattr("prefdata_train.train.device_bytes", lambda _: 40 * GIB)
    with pytest.raises(PrefdataError, match="cannot fit") as refusal:
        fit("plain", model=tmp_path / "8b", precision="bf16")
    assert "lora_rank" in str(refusal.value)

    # With those flags, it gets as far as the weights, which this folder lacks.
    advised = {"gradient_checkpointing": True, "lora_rank": 16}
    with pytest.raises(PrefdataError, match="Cannot load the model"):
        fit("plain", model=tmp_path / "8b", precision="bf16", **advised)


def test_the_estimate_has_zeros_published_figures():
    """Rajbhandari et al., arXiv 1910.02054, Figure 1: 7.5 billion parameters on 64 devices."""
    sizes = dict.fromkeys(("layers", "hidden", "inner", "vocabulary", "tokens"), 0)
    run = memory.Footprint(
        parameters=7_500_000_000,
        trained=7_500_000_000,
        width=2,
        ranks=64,
        stage=0,
        recomputes=False,
        offloads=False,
        on_gpu=True,
        **sizes,
    )
    gigabytes = [dataclasses.replace(run, stage=stage).state / 1e9 for stage in range(4)]
    assert gigabytes == pytest.approx([120, 31.4, 16.6, 1.9], abs=0.05)
    assert dataclasses.replace(run, stage=3, offloads=True, offloads_weights=True).state == 0


def test_a_disk_that_is_too_small_is_refused_and_the_advice_works(fit, monkeypatch, llama):
    room = 5 * os.path.getsize(f"{llama}/model.safetensors")  # noqa: PTH202
    monkeypatch.setattr(
        memory.shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(room, 0, room)
    )
    with monkeypatch.context() as patch, pytest.raises(PrefdataError, match="checkpoint_every=0"):
        patch.setattr("prefdata_train.train.load_model", None)
        fit("plain", epochs=3, checkpoint_every=1)
    assert (fit("plain", epochs=3, checkpoint_every=0) / "model").is_dir()


@pytest.mark.parametrize("full_at", ["checkpoints/.step-000002.partial", ".model.partial"])
def test_a_full_disk_is_an_error_and_the_run_resumes(fit, tmp_path, monkeypatch, full_at):
    begin, limits = checkpoint._begin, resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_up(target):
        if (staging := begin(target)) == tmp_path / "run" / full_at:
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        return staging

    settings, lost = {"epochs": 3, "checkpoint_every": 1}, "back to step 2" * ("step" in full_at)
    try:
        with (
            monkeypatch.context() as patch,
            pytest.raises(PrefdataError, match=rf"Cannot write.*{lost}.*to resume"),
        ):
            patch.setattr(checkpoint, "_begin", fill_up)
            fit("plain", **settings)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list((tmp_path / "run").rglob("*.partial"))
    resumed, whole = (
        load_file(fit("plain", out, **settings) / "model/model.safetensors")
        for out in ("run", "whole")
    )
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_what_is_saved_follows_the_umask(fit):
    before = os.umask(0o027)
    try:
        run = fit("plain", checkpoint_every=1)
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in run.rglob("*.safetensors")} == {0o640}


@pytest.mark.parametrize(
    "settings",
    [
        {"zero": 3},
        {"zero": 2, "objective": "odin"},
        {"objective": "reward", "lora_rank": 2},
        {"lora_rank": 2, "lora_merge": True},
    ],
    ids=str,
)
def test_a_checkpoint_exports_as_the_run_would_have_saved_it(fit, tmp_path, monkeypatch, settings):
    monkeypatch.chdir(tmp_path)
    tiny.save_model(tmp_path / "start")
    longer = fit("plain", model="start", epochs=3, checkpoint_every=1, **settings)
    expected = fit("plain", "shorter", model="start", epochs=2, **settings) / "model"
    monkeypatch.chdir(longer)
    assert main(["export", "checkpoints/step-000002", "--out", "../exported"]) == 0
    for file in expected.iterdir():
        exported = tmp_path / "exported" / file.name
        if file.suffix == ".safetensors":
            torch.testing.assert_close(load_file(exported), load_file(file), rtol=0, atol=0)
        elif not settings.get("lora_rank"):  # An adapter names its base as the path was typed.
            assert exported.read_text() == file.read_text()

    next((longer / "checkpoints/step-000003").glob("*down_proj*")).unlink()
    assert main(["export", "checkpoints/step-000003", "--out", "../broken"]) == 1
    assert main(["export", ".", "--out", "../broken"]) == 1 and not (tmp_path / "broken").exists()


@pytest.fixture
def score(tmp_path):
    prefdata.evalset("plain", tiny.make_rows(4)).write(sets := tmp_path / "sets.parquet")

    def run(model, *flags):
        out = tmp_path / "scores.parquet"
        status = main(
            ["score", str(model), str(sets), "--out", str(out), "--overwrite", *map(str, flags)]
        )
        return status or pq.read_table(out)["chosen_score"].to_pylist()

    return run


def test_an_adapter_finds_its_own_base_or_none(fit, score, tmp_path, monkeypatch, capsys):
    tiny.save_model(tmp_path / "here/start")
    tiny.save_model(tmp_path / "there/start", seed=1)
    monkeypatch.chdir(tmp_path / "here")
    adapter = fit("plain", model="start", objective="reward", lora_rank=2) / "model"
    expected = score(adapter)
    monkeypatch.chdir(tmp_path / "there")
    assert score(adapter) == expected
    (tmp_path / "here").rename(tmp_path / "moved")
    assert score(adapter) == 1 and "gone or has changed" in capsys.readouterr().err
    monkeypatch.chdir(tmp_path / "moved")
    assert score(adapter) == expected
    config = tmp_path / "moved/start/config.json"
    config.write_text(config.read_text().replace("silu", "gelu"))
    assert score(adapter) == 1


def test_a_reference_that_is_not_the_adapters_base_is_named(fit, score, tmp_path, llama, capsys):
    adapter = fit("plain", lora_rank=2) / "model"
    score(adapter, "--reference", shutil.copytree(llama, tmp_path / "copy"))
    assert "is an adapter of" not in capsys.readouterr().err
    score(adapter, "--reference", tiny.save_model(tmp_path / "other", seed=1))
    assert "is an adapter of" in capsys.readouterr().err


def test_an_adapter_may_be_pointed_at_the_hub(tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr(loading.logger, "warning", lambda text, *_: said.append(text))
    known = {"base": {"typed": "start", "hash": "0"}}
    (tmp_path / "prefdata.json").write_text(json.dumps(known))
    assert loading._base_of(str(tmp_path), {"base_model_name_or_path": "a/b"}) == "a/b"
    assert "Check that this is it" in said[0]


def test_a_lack_of_memory_while_saving_loses_no_step(fit, tmp_path, monkeypatch):
    def fail(*_):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(PrefdataError, match=r"memory.*export"):
        patch.setattr("prefdata_train.saving.load_model", fail)
        fit("plain", epochs=3)
    last = tmp_path / "run/checkpoints/step-000003"
    assert main(["export", str(last), "--out", str(tmp_path / "model")]) == 0


def test_score_holds_one_model_at_a_time(score, llama, tmp_path, monkeypatch):
    loaded, load = [], loading.load_trained

    def watched(*arguments, **options):
        assert not any(model() for model in loaded)
        loaded.append(weakref.ref(model := load(*arguments, **options)))
        return model

    monkeypatch.setattr(loading, "load_trained", watched)
    assert any(score(tiny.save_model(tmp_path / "policy", seed=1), "--reference", llama))
    assert len(loaded) == 3


@pytest.mark.parametrize("kind", ["policy", "reward"])
def test_a_model_that_is_spread_over_devices_scores_the_same(score, tmp_path, monkeypatch, kind):
    model, load = tiny.save_model(tmp_path / "model", kind=kind), loading.load_trained
    flags = ["--implicit", "mean-logp"] * (kind == "policy")
    expected, places = score(model, *flags), set()

    def spread(*arguments, **options):
        spread = loading.spread(
            load(*arguments, **options), {"cpu": 100_000}, str(tmp_path / "off")
        )
        places.update(spread.hf_device_map.values())
        return spread

    monkeypatch.setattr(loading, "load_trained", spread)
    assert score(model, *flags) == pytest.approx(expected, abs=1e-4) and places == {"cpu", "disk"}


def test_other_tools_score_a_reward_model_without_the_ending_that_it_never_saw(fit, score):
    saved = fit("poet_drop", objective="reward") / "model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(saved)
    chats = [row["prompt"] + row["chosen"] for row in tiny.make_rows(4)]
    theirs = [
        model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item()
        for chat in chats
    ]
    assert score(saved) == pytest.approx(theirs, abs=1e-4) != score(saved, "--ending", "keep")
    assert tokenizer.apply_chat_template(chats[1], tokenize=False).count("</s>") == 3


@pytest.mark.parametrize("family", ["qwen3", "llama3_1", "gptoss", "gemma4", "mistral_v3", "phi3"])
def test_leaving_the_ending_off_changes_nothing_else(family):
    own, tokenizer = trl_template(family).read_text(), tiny.make_tokenizer()
    tokenizer.bos_token, chat = "<s>", [user("a"), assistant("b"), user("c"), assistant("Last")]
    whole = tokenizer.apply_chat_template(chat, chat_template=own, tokenize=False)
    changed = without_ending(own, ending := whole.rpartition("Last")[2])
    shorter = tokenizer.apply_chat_template(chat, chat_template=changed, tokenize=False)
    assert shorter == whole.removesuffix(ending)
    assert with_ending(changed) == own


@pytest.mark.parametrize("template", [None, "plain"])
def test_a_saved_model_keeps_its_other_templates(fit, tmp_path, template):
    tokenizer = tiny.make_tokenizer()
    own = {"default": tiny.TEMPLATE, "tool_use": "T" + tiny.TEMPLATE, "rag": "R" + tiny.TEMPLATE}
    tokenizer.chat_template = own
    start = tiny.save_model(tmp_path / "start", tokenizer=tokenizer)
    prefdata.read(tiny.make_rows(4)).tokenize(start, chat_template=template).pack().write(
        tmp_path / "s"
    )
    saved = transformers.AutoTokenizer.from_pretrained(fit(tmp_path / "s", model=start) / "model")
    # Under `plain`, chats with tools were trained in `plain` too.
    assert (
        saved.chat_template.keys() == {"default", "rag"} if template else saved.chat_template == own
    )


def test_a_recipes_run_passes_sigterm_on(tmp_path):
    step = (
        "import signal, sys, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: (print('saved', flush=True), sys.exit(143)))\n"
        "print('ready', flush=True); time.sleep(60)"
    )
    call = f"call({[sys.executable, '-c', step]!r}, None)"
    code = f"from prefdata.recipes.run import call; {call}; print('next step')"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as run:
        assert run.stdout.readline() == "ready\n"
        run.send_signal(signal.SIGTERM)
        assert run.stdout.read() == "saved\n" and run.wait() == 143
