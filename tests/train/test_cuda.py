"""Whole runs on a GPU against plain PyTorch on the CPU. `scripts/test.py --gpu` runs these."""

import functools
import json
import math
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers

import prefdata
from prefdata_train.cli import main
from prefdata_train.forward import flex
from prefdata_train.forward.parity import choose_layout
from tests.train import oracle, tiny

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="needs a GPU, and scripts/test.py --gpu"
)

SIZES = {"hidden_size": 64, "head_dim": 16}


@pytest.fixture(autouse=True)
def layouts(monkeypatch):
    """The layout of each run, which may compile once to train and once to score."""
    chosen, choose = [], choose_layout
    monkeypatch.setattr(
        "prefdata_train.train.choose_layout", lambda *a: chosen.append(choose(*a)) or chosen[-1]
    )
    torch.compiler.reset()
    monkeypatch.setattr(flex, "MOST_KERNELS", 2)
    return chosen


@pytest.fixture
def model(tmp_path):
    return lambda family="llama", kind="policy", **changes: tiny.save_model(
        tmp_path / "start", family, kind, **SIZES | changes
    )


def assert_follows_the_cpu(run, start, folder, name, tolerance, **terms):
    loader = transformers.AutoModelForCausalLM
    if name == "reward":
        loader = transformers.AutoModelForSequenceClassification
    model, reference = (loader.from_pretrained(start, attn_implementation="eager") for _ in "ab")
    pairs = oracle.flat_pairs(folder)
    loss = functools.partial(oracle.step_loss, name, model, reference, pairs, True, **terms)
    actual = [(row["loss"], row["grad_norm"]) for row in tiny.metrics_of(run)]
    np.testing.assert_allclose(actual, oracle.descend(model.parameters(), loss, 3, 1e-3), tolerance)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.05)])
@pytest.mark.parametrize(
    "machine",
    [
        {"zero": 0},
        {"zero": 1, "gradient_checkpointing": True},
        {"zero": 2, "offload_optimizer": True},
        {"zero": 2},
        {"zero": 3, "gradient_checkpointing": True},
        {"zero": 3, "offload_optimizer": True},
    ],
    ids=str,
)
def test_every_zero_stage(fit, shards, model, layouts, precision, tolerance, machine):
    start, terms = model(), {"stop_weight": 0.1, "nll_weight": 0.2}
    settings = {"model": start, "epochs": 3, "micro_batch_tokens": 300, "precision": precision}
    run = fit("rcbt_poet", **settings, **machine, **terms, checkpoint_every=1)
    assert layouts == ["flex"]
    assert_follows_the_cpu(run, start, shards("rcbt_poet"), "dpo", tolerance, **terms)

    whole = tiny.metrics_of(run)
    for finished in ("model", "checkpoints/step-000003"):
        shutil.rmtree(run / finished)
    fit("rcbt_poet", **settings, **machine, **terms)
    assert tiny.metrics_of(run)[-1]["loss"] == pytest.approx(whole[-1]["loss"], rel=tolerance / 10)


@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        ("llama", {"num_key_value_heads": 1}, "flex"),
        ("llama", {"head_dim": 96}, "flex"),
        ("llama", {"head_dim": 128}, "flex"),
        ("llama", {"head_dim": 256}, "flex"),
        ("llama", {"head_dim": 8}, "flex"),
        ("gemma2", {}, "flex"),
        ("bloom", {}, "flat"),
    ],
    ids=str,
)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.1)])
def test_other_shapes(fit, shards, model, layouts, family, changes, layout, precision, tolerance):
    start = model(family, **changes)
    run = fit("rcbt", model=start, epochs=3, micro_batch_tokens=300, precision=precision)
    assert layouts == [layout]
    assert_follows_the_cpu(run, start, shards("rcbt"), "dpo", tolerance, stop_weight=1)


def test_a_reward_model_is_trained_saved_and_scored(fit, shards, model, tmp_path, monkeypatch):
    start = model(kind="reward")
    run = fit("rcbt", model=start, objective="reward", epochs=3, precision="fp32")
    assert_follows_the_cpu(run, start, shards("rcbt"), "reward", 1e-3)

    monkeypatch.setattr(flex, "MOST_KERNELS", 4)
    sets, out = tmp_path / "sets.parquet", tmp_path / "scores.parquet"
    prefdata.evalset("plain", prefdata.read(tiny.make_rows(10))).write(sets)
    assert main(["score", str(run / "model"), str(sets), "--out", str(out)]) == 0
    saved = transformers.AutoModelForSequenceClassification.from_pretrained(run / "model")
    expected = {p["id"]: oracle.reward_of(saved, p, "chosen").item() for p in oracle.flat_pairs(shards("plain"))}  # fmt: skip # noqa: E501
    scores = pq.read_table(out).to_pydict()
    assert dict(zip(scores["id"], scores["chosen_score"], strict=True)) == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"lora_rank": 2, "lora_targets": ["q_proj"]},
        {"lora_rank": 2, "zero": 3},
        {"objective": "odin"},
    ],
    ids=str,
)
def test_the_defaults_learn(fit, model, layouts, settings):
    rows = tiny.metrics_of(fit("split", model=model(), epochs=4, **settings))
    assert layouts == ["flex"] and rows[-1]["loss"] < rows[0]["loss"]
    assert "objective" in settings or rows[0]["loss"] == pytest.approx(math.log(2), abs=1e-9)


def test_generating_gives_the_cpus_likeliest_reply(model, tmp_path):
    start, sets, out = model(), tmp_path / "sets.parquet", tmp_path / "replies.jsonl"
    prefdata.evalset("prompts", prefdata.read(tiny.make_rows(5))).write(sets)
    flags = ["--out", str(out), "--temperature", "0", "--max-new-tokens", "8"]
    assert main(["generate", start, str(sets), *flags]) == 0
    plain, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(start),
        tiny.make_tokenizer(),
    )
    for row in map(json.loads, out.read_text().splitlines()):
        inputs = tokenizer.apply_chat_template(
            row["prompt"], add_generation_prompt=True, return_tensors="pt"
        )
        ids = plain.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
        assert row["output"] == tokenizer.decode(ids, skip_special_tokens=True).strip()
