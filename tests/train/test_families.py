"""Today's checkpoints: with no classifier, with experts, with a vision tower, or quantised."""

import functools
import json
import shutil

import numpy as np
import peft
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import prefdata
import prefdata_train
from prefdata_train.cli import main
from prefdata_train.config import FitSettings
from prefdata_train.families import loader_for
from prefdata_train.forward.scorer import Scorer
from prefdata_train.inference import loading
from prefdata_train.model import choose_trained_parts
from tests.train import oracle, tiny

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2}
VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}


def save(family, folder):
    if family == "olmoe":
        return tiny.save_model(folder, family, **EXPERTS)
    if family == "mistral3":
        text = tiny.make_config("mistral").to_dict()
        vision = VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
    elif family == "qwen3_5":
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 0, 0]}
        layers = {"layer_types": ["full_attention"] * 2, "num_hidden_layers": 2}
        text = tiny.make_config(
            "qwen3_5_text", num_key_value_heads=2, head_dim=8, rope_parameters=rope, **layers
        ).to_dict()
        vision = VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
    else:
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
        text = tiny.make_config(
            "qwen3_vl_text", num_key_value_heads=2, head_dim=8, rope_parameters=rope
        ).to_dict()
        vision = VISION | {
            "depth": 1,
            "num_heads": 2,
            "out_hidden_size": 32,
            "deepstack_visual_indexes": [0],
        }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 8}')
    return str(folder)


def shards_for(start, tmp_path):
    """transformers gives some families their own tokenizer's class, whatever was saved."""
    prefdata.read(tiny.make_rows(5)).tokenize(start).pack(512).write(tmp_path / "shards")
    return tmp_path / "shards"


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2}])
@pytest.mark.parametrize("family", ["olmoe", "mistral3"])
def test_a_family_with_no_classifier_becomes_a_reward_model(fit, shards, tmp_path, family, lora):
    start = save(family, tmp_path / "start")
    run = fit("split", model=start, objective="reward", epochs=3, learning_rate=1e-2, **lora)
    model, pairs = (
        prefdata_train.load_reward_model(run / "model"),
        oracle.flat_pairs(shards("split"), "eval"),
    )
    rewards = {
        p["id"]: [oracle.reward_of(model, p, side).item() for side in oracle.SIDES] for p in pairs
    }
    loss = np.mean([np.logaddexp(0, rejected - chosen) for chosen, rejected in rewards.values()])
    assert tiny.metrics_of(run)[-1]["eval_loss"] == pytest.approx(loss, rel=1e-3)

    sets, out = tmp_path / "sets.parquet", tmp_path / "scores.parquet"
    prefdata.evalset("plain", shards("split")).write(sets)
    assert main(["score", str(run / "model"), str(sets), "--out", str(out)]) == 0
    for row in pq.read_table(out).to_pylist():
        assert row["chosen_score"] == pytest.approx(rewards[row["id"]][0], abs=1e-4)


@pytest.mark.parametrize("family", ["mistral3", "qwen3_vl", "qwen3_5"])
def test_a_multimodal_checkpoint_trains_on_text_and_stays_whole(fit, tmp_path, family, warnings):
    start, load = (
        save(family, tmp_path / "start"),
        transformers.AutoModelForImageTextToText.from_pretrained,
    )
    folder = shards_for(start, tmp_path)
    run = fit(folder, model=start, epochs=3)
    model, pairs = load(start), oracle.flat_pairs(folder)
    loss = functools.partial(oracle.step_loss, "dpo", model, load(start), pairs)
    actual = [(row["loss"], row["grad_norm"]) for row in tiny.metrics_of(run)]
    np.testing.assert_allclose(actual, oracle.descend(model.parameters(), loss, 3, 1e-3), 1e-3)
    assert not warnings

    decayed = fit(folder, "decayed", model=start, weight_decay=0.5, zero=2) / "model"
    before, after = load(start).state_dict(), load(decayed).state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if "language_model" in name or "lm_head" in name}
    assert (decayed / "preprocessor_config.json").read_text() == '{"size": 8}'


@pytest.mark.parametrize("family", ["mistral3", "qwen3_vl", "jamba"])
def test_lora_leaves_towers_and_routers_alone(fit, tmp_path, family):
    hybrid = EXPERTS | {"attn_layer_period": 1, "attn_layer_offset": 0}
    start = (
        tiny.save_model(tmp_path / "start", family, **hybrid)
        if family == "jamba"
        else save(family, tmp_path / "start")
    )
    adapted = load_file(fit("plain", model=start, lora_rank=2) / "model/adapter_model.safetensors")
    assert any("q_proj" in name for name in adapted)
    assert not [
        name for name in adapted if any(part in name for part in ("vis", "projector", "router"))
    ]


@pytest.mark.parametrize("family", ["qwen3_5", "llama4", "mllama"])
def test_a_family_with_a_class_for_text_alone_is_loaded_whole(family):
    config = transformers.AutoConfig.for_model(family)
    assert loader_for(config, reward=False) is transformers.AutoModelForImageTextToText


@pytest.mark.parametrize("is_older", [False, True])
def test_an_adapter_works_on_the_class_that_it_was_trained_on(fit, tmp_path, monkeypatch, is_older):
    start = save("qwen3_5", tmp_path / "start")
    auto, folder = transformers.AutoModelForImageTextToText, shards_for(start, tmp_path)
    settings = {"lora_rank": 2, "epochs": 2, "learning_rate": 0.1, "checkpoint_every": 1}
    with monkeypatch.context() as patch:
        if is_older:
            auto = transformers.AutoModelForCausalLM
            patch.setattr("prefdata_train.model.loader_for", lambda *_, **__: auto)
        run = fit(folder, model=start, **settings)
    ids = torch.arange(3, 12)[None]
    expected = peft.PeftModel.from_pretrained(auto.from_pretrained(start), run / "model")(
        ids
    ).logits
    assert (expected - auto.from_pretrained(start)(ids).logits).abs().max() > 1e-2
    loaded = loading._load(str(run / "model"), "fp32", False, None, reward=False)
    torch.testing.assert_close(loaded(ids).logits, expected, atol=1e-4, rtol=0)

    if is_older:  # Its run resumes too.
        record = json.loads((run / "run.json").read_text())
        del record["identity"]["text_only"]
        (run / "run.json").write_text(json.dumps(record))
        before = load_file(run / "model/adapter_model.safetensors")
        shutil.rmtree(run / "model")
        fit(folder, model=start, **settings)
        torch.testing.assert_close(load_file(run / "model/adapter_model.safetensors"), before)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe", "olmoe"])
def test_lora_on_experts_gives_one_result_at_any_zero_stage(fit, tmp_path, family):
    sizes = {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    start = tiny.save_model(tmp_path / "start", family, **sizes, **EXPERTS)
    settings = {"model": start, "epochs": 2, "lora_rank": 2}
    adapter = fit("plain", zero=3, **settings) / "model"
    merged = fit("plain", "merged", lora_merge=True, **settings) / "model"
    load = transformers.AutoModelForCausalLM.from_pretrained
    before, after = load(start).state_dict(), load(merged).state_dict()
    moved = {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}
    assert "q_proj" in moved and not moved & {"gate", "shared_expert_gate", "experts"}
    reloaded = peft.PeftModel.from_pretrained(load(start), adapter).merge_and_unload()
    torch.testing.assert_close(reloaded.state_dict(), after, atol=1e-4, rtol=0)


def test_lora_adapts_experts_that_are_named_except_under_zero_3(fit, tmp_path):
    start = tiny.save_model(tmp_path / "start", "qwen3_moe", moe_intermediate_size=8, **EXPERTS)
    settings = {"model": start, "lora_rank": 2, "lora_targets": ["gate_proj", "up_proj"]}
    with pytest.raises(prefdata.PrefdataError, match="Pass zero=2"):
        fit("plain", zero=3, **settings)
    adapted = load_file(fit("plain", zero=2, **settings) / "model/adapter_model.safetensors")
    assert any("experts.lora_B" in name and value.any() for name, value in adapted.items())


def test_a_run_that_adapted_all_that_peft_could_keeps_its_adapters(tmp_path):
    start = tiny.save_model(tmp_path / "start", "qwen3_moe", moe_intermediate_size=8, **EXPERTS)
    old, new = (transformers.AutoModelForCausalLM.from_pretrained(start) for _ in range(2))

    def trained(model):
        return [f"model.{name}" for name, each in model.named_parameters() if each.requires_grad]

    peft.get_peft_model(old, peft.LoraConfig(r=2, target_modules="all-linear"))
    settings = FitSettings(shards="shards", model=start, out="run", lora_rank=2)
    choose_trained_parts(new, "policy", settings, trained(old))
    assert trained(new) == trained(old) and any("experts" in name for name in trained(new))


def test_an_added_classifier_is_the_size_of_its_checkpoint(tmp_path):
    """Gemma 4's text model shares its base class with the multimodal one."""
    transformers.AutoConfig.for_model("gemma4_text", num_hidden_layers=6).save_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    assert loader_for(config, reward=True)._class.config_class is type(config)
    with pytest.raises(prefdata.PrefdataError, match="cannot add one"):
        loader_for(transformers.AutoConfig.for_model("llama4"), reward=True)


def test_a_flat_model_fills_its_passes(fit, tmp_path, monkeypatch):
    start, shapes, outputs = tiny.save_model(tmp_path / "start", "bloom"), [], Scorer._outputs

    def watched(self, batch, at):
        if self.layout == "flat" and batch.whole_lengths.any():  # Not the probe.
            shapes.append((len(batch.side_lengths), int(batch.positions.max()) + 1))
        return outputs(self, batch, at)

    monkeypatch.setattr(Scorer, "_outputs", watched)
    filled = tiny.metrics_of(fit("plain", model=start, epochs=2, micro_batch_tokens=500))
    assert max(pairs for pairs, _ in shapes) >= 3 and all(
        2 * pairs * width <= 500 for pairs, width in shapes
    )
    alone = tiny.metrics_of(fit("plain", "alone", model=start, epochs=2, micro_batch_tokens=1))
    assert filled[-1]["loss"] == pytest.approx(alone[-1]["loss"], rel=1e-4)


def quantise(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


@pytest.mark.parametrize("method", ["gptq", "awq", "bitsandbytes", "compressed-tensors"])
def test_most_quantised_checkpoints_are_refused_at_once(fit, tmp_path, method):
    start = tiny.save_model(tmp_path / "start")
    quantise(tmp_path / "start", {"quant_method": method})
    (tmp_path / "start/model.safetensors").unlink()
    with pytest.raises(prefdata.PrefdataError, match=f"quantised with {method}"):
        fit("plain", model=start)


def test_fp8_weights_are_trained_as_the_numbers_that_they_stand_for(fit, tmp_path):
    start, plain = (tiny.save_model(tmp_path / name) for name in ("start", "plain"))
    weights = load_file(f"{start}/model.safetensors")
    small = {
        name: (8 * value).to(torch.float8_e4m3fn)
        for name, value in weights.items()
        if "_proj" in name
    }
    scales = {
        f"{name}_scale_inv": torch.full((len(w) // 16, w.shape[1] // 16), 1 / 8)
        for name, w in small.items()
    }
    save_file(weights | small | scales, f"{start}/model.safetensors")
    save_file(
        weights | {name: value.float() / 8 for name, value in small.items()},
        f"{plain}/model.safetensors",
    )
    quantise(tmp_path / "start", {"quant_method": "fp8", "weight_block_size": [16, 16]})
    runs = [
        fit("plain", f"run-{n}", model=model, epochs=2) for n, model in enumerate((start, plain))
    ]
    saved = [transformers.AutoModelForCausalLM.from_pretrained(run / "model") for run in runs]
    torch.testing.assert_close(saved[0].state_dict(), saved[1].state_dict())


def test_fp8_scales_that_transformers_would_ignore_are_refused(fit, tmp_path):
    start = tiny.save_model(tmp_path / "start")
    weights = load_file(f"{start}/model.safetensors")
    for name in [name for name in weights if "_proj" in name]:
        weights[name] = (8 * weights[name]).to(torch.float8_e4m3fn)
        weights[f"{name}_scale"] = torch.tensor(1 / 8)
    save_file(weights, f"{start}/model.safetensors")
    quantise(tmp_path / "start", {"quant_method": "fp8", "activation_scheme": "dynamic"})
    with pytest.raises(prefdata.PrefdataError, match="scales that transformers does not apply"):
        fit("plain", model=start)
