"""What `RUN/model` holds, and that reloading it gives what the trainer measured."""

import functools
import json

import numpy as np
import peft
import pytest
import torch
import transformers

import prefdata
import prefdata_train
from prefdata_train.forward import parity
from prefdata_train.forward.scorer import Scorer
from tests.train import oracle, tiny

Policy = transformers.AutoModelForCausalLM
Classifier = transformers.AutoModelForSequenceClassification


def assert_held_out_metrics(run, pairs, score, loss):
    with torch.no_grad():
        scores = np.array([[float(score(pair, side)) for side in oracle.SIDES] for pair in pairs])
    words = np.array([[pair[f"{side}_words"] for side in oracle.SIDES] for pair in pairs])
    right, gap = scores[:, 0] > scores[:, 1], words[:, 0] - words[:, 1]
    expected = {
        "eval_pairs": len(pairs),
        "eval_loss": np.mean(loss(scores[:, 0] - scores[:, 1])),
        "eval_accuracy": right.mean(),
        "eval_accuracy_chosen_longer": right[gap > 0].mean(),
        "eval_accuracy_chosen_shorter": right[gap < 0].mean(),
        "eval_length_correlation": np.corrcoef(scores.ravel(), words.ravel())[0, 1],
    }
    last = tiny.metrics_of(run)[-1]
    assert {key: last[key] for key in expected} == pytest.approx(expected, rel=1e-3)


LORA = [{}, {"lora_rank": 2}, {"lora_rank": 2, "lora_merge": True}]


@pytest.mark.parametrize("lora", LORA)
def test_a_reloaded_policy_gives_the_held_out_metrics(fit, shards, lora):
    run = fit("split", epochs=3, learning_rate=1e-2, **lora)
    assert (run / "model/adapter_config.json").exists() == (lora == LORA[1])
    model, reference = Policy.from_pretrained(run / "model"), tiny.make_model("llama")

    def log_ratio(pair, side):
        return (
            oracle.token_logps(model, pair, side) - oracle.token_logps(reference, pair, side)
        ).sum()

    pairs = oracle.flat_pairs(shards("split"), "eval")
    assert_held_out_metrics(run, pairs, log_ratio, lambda margin: np.logaddexp(0, -0.1 * margin))


@pytest.mark.parametrize("lora", LORA)
def test_a_reloaded_reward_model_gives_the_held_out_metrics(fit, shards, tmp_path, lora):
    # The padding token is the ending, which transformers' classifier would skip.
    start = tiny.save_model(tmp_path / "start", pad_token_id=0)
    run = fit("split", model=start, objective="reward", epochs=3, **lora)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    options = {"num_labels": 1, "pad_token_id": tokenizer.pad_token_id} if lora == LORA[1] else {}
    model = Classifier.from_pretrained(run / "model", **options)
    pairs = oracle.flat_pairs(shards("split"), "eval")
    assert_held_out_metrics(
        run, pairs, lambda p, s: oracle.reward_of(model, p, s), lambda m: np.logaddexp(0, -m)
    )

    padded = tokenizer.pad(
        [{"input_ids": pair["chosen_prompt_ids"] + pair["chosen_ids"]} for pair in pairs],
        return_tensors="pt",
    )
    alone = [oracle.reward_of(model, pair, "chosen").item() for pair in pairs]
    assert model(**padded).logits[:, 0].tolist() == pytest.approx(alone, abs=1e-4)


def test_with_no_spare_token_a_reward_model_is_saved_without_padding(fit, tmp_path):
    tokenizer = tiny.make_tokenizer(specials=("</s>", "<s>"))
    start = tiny.save_model(tmp_path / "start", "gpt2", tokenizer=tokenizer, pad_token_id=0)
    prefdata.read(tiny.make_rows(4)).tokenize(start, max_length=256).pack(512).write(tmp_path / "s")
    run = fit(tmp_path / "s", model=start, objective="reward")
    assert Classifier.from_pretrained(run / "model").config.pad_token_id is None


def test_the_model_is_saved_with_the_shards_chat_template(fit, llama, tmp_path):
    (row,) = rows = tiny.make_rows(1)
    tokenized = prefdata.read(rows).tokenize(llama, chat_template="plain", max_length=256)
    tokenized.pack(512).write(tmp_path / "shards")
    tokenizer = transformers.AutoTokenizer.from_pretrained(fit(tmp_path / "shards") / "model")
    (pair,) = oracle.flat_pairs(tmp_path / "shards")
    ids = tokenizer.apply_chat_template(row["prompt"] + row["chosen"])["input_ids"]
    assert ids == pair["chosen_prompt_ids"] + pair["chosen_ids"]


def test_generation_stops_at_the_trained_ending_even_from_conflicting_settings(fit, tmp_path):
    start = tiny.save_model(tmp_path / "start")
    settings = '{"eos_token_id": 7, "do_sample": false, "temperature": 0.6}'
    (tmp_path / "start/generation_config.json").write_text(settings)
    saved = Policy.from_pretrained(fit("plain", model=start) / "model")
    assert saved.generation_config.eos_token_id == [7, 0]


def test_lora_follows_plain_pytorch(fit, shards):
    settings = {"lora_rank": 2, "lora_targets": ["q_proj", "down_proj"]}
    # B starts at zero, so the first step leaves A as it was drawn.
    start = fit("plain", "start", **settings) / "model"
    model = peft.PeftModel.from_pretrained(
        tiny.make_model("llama"), start, is_trainable=True
    ).eval()
    for name, parameter in model.named_parameters():
        parameter.data *= "lora_B" not in name
    pairs, reference = oracle.flat_pairs(shards("plain")), tiny.make_model("llama")
    expected = oracle.descend(
        (parameter for parameter in model.parameters() if parameter.requires_grad),
        lambda: oracle.step_loss("dpo", model, reference, pairs),
        3,
        1e-3,
    )
    rows = tiny.metrics_of(fit("plain", epochs=3, gradient_checkpointing=True, **settings))
    np.testing.assert_allclose([(r["loss"], r["grad_norm"]) for r in rows], expected, rtol=1e-4)


def test_a_merge_keeps_updates_too_small_for_bf16(fit):
    settings = {"precision": "bf16", "lora_rank": 2, "learning_rate": 1e-5, "eval_pairs": 0}
    merged = Policy.from_pretrained(fit("plain", lora_merge=True, **settings) / "model")
    before = tiny.make_model("llama").bfloat16().model.layers[0].mlp.up_proj.weight
    assert (merged.model.layers[0].mlp.up_proj.weight != before).float().mean() > 0.9


def test_merging_into_tied_embeddings_is_refused(fit, tmp_path):
    tied = tiny.save_model(tmp_path / "tied", tie_word_embeddings=True)
    with pytest.raises(prefdata.PrefdataError, match="tied embeddings"):
        fit("plain", model=tied, lora_rank=2, lora_targets=["embed_tokens"], lora_merge=True)


def test_a_policy_stops_at_the_templates_ending(fit, llama, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text("{% for m in messages %}{{ m.content }} <pad> {% endfor %}")
    tokenized = prefdata.read(tiny.make_rows(4)).tokenize(llama, chat_template=template)
    tokenized.poet(eos="drop").pack().write(tmp_path / "shards")
    saved = fit(tmp_path / "shards", stop_weight=0) / "model"
    ending = tiny.make_tokenizer().convert_tokens_to_ids("<pad>")
    assert ending in Policy.from_pretrained(saved).generation_config.eos_token_id
    facts = json.loads((saved / "prefdata.json").read_text())
    assert (facts["ending"], facts["implicit"]) == ("drop", "log-ratio")


def test_a_starting_model_that_changes_costs_no_training(fit, tmp_path):
    start, steps = tiny.save_model(tmp_path / "start"), []

    def loss(chosen, rejected):
        steps.append(tiny.save_model(tmp_path / "start", rms_norm_eps=0.5))
        return rejected.logp - chosen.logp

    settings = {"model": start, "objective": prefdata_train.Objective(loss, reference=False)}
    with pytest.raises(prefdata.PrefdataError, match="changed during the run"):
        fit("plain", **settings)
    tiny.save_model(tmp_path / "start")
    steps.clear()
    assert (fit("plain", **settings) / "model").is_dir() and not steps


def test_a_loss_with_other_bound_values_is_another_run(fit):
    def hinge(chosen, rejected, margin):
        return (margin - chosen.log_ratio + rejected.log_ratio).relu()

    fit("plain", objective=prefdata_train.Objective(functools.partial(hinge, margin=1)))
    with pytest.raises(prefdata.PrefdataError, match="different run"):
        fit("plain", objective=prefdata_train.Objective(functools.partial(hinge, margin=5)))
    with pytest.raises(prefdata.PrefdataError, match="`margin` a default"):
        fit("plain", out="other", objective=prefdata_train.Objective(hinge))


def test_the_long_probe_for_a_gpu_passes_a_right_layout():
    model = tiny.make_model("llama", max_position_embeddings=512)
    scorer, batch = Scorer(model, "policy", 1024), parity._probe(model.config, parity._STRETCH)
    assert batch.positions.max() > 2 * 128 and len(batch.tokens) > 4 * 128
    with parity._input_gradient(model) as inputs:
        scorer.use("plain")
        probe = parity._Probe(scorer, batch, inputs)
        scorer.use("segments")
        assert probe.difference() is None
        model.lm_head.weight.data *= 2
        assert probe.difference()
