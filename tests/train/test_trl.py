"""Losses and gradients against TRL's trainers, on the same ids."""

import pytest
import torch
import transformers

from tests.train import oracle, tiny

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

COMMON = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}


def last_step(fit, data, **settings):
    """The weights after one step, and our loss and gradient norm at those weights."""
    after_one = fit(data, "one", epochs=1, learning_rate=3e-3, **settings) / "model"
    row = tiny.metrics_of(fit(data, "two", epochs=2, learning_rate=3e-3, **settings))[-1]
    return str(after_one), pytest.approx((row["loss"], row["grad_norm"]), rel=1e-4)


def loss_and_norm(trainer, batch):
    loss = trainer.compute_loss(trainer.model, batch)
    loss.backward()
    return loss.item(), torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1).item()


def placeholder():
    """TRL's trainers want text to tokenize. The batches below are made from ids."""
    return datasets.Dataset.from_list(tiny.make_rows(1))


@pytest.mark.parametrize(
    ("objective", "ours", "theirs", "options"),
    [
        ("dpo", "poet", "plain", {"ld_alpha": 0.0}),
        ("dpo", "plain", "plain", {}),
        ("lddpo", "plain", "plain", {"ld_alpha": 0.5}),
        ("ipo", "plain", "plain", {"loss_type": ["ipo"]}),
        ("dpo_norm", "plain", "plain", {"loss_type": ["sigmoid_norm"], "beta": 5.0}),
    ],
)
def test_dpo_and_its_variants(fit, shards, llama, tmp_path, objective, ours, theirs, options):
    model, expected = last_step(fit, ours, objective=objective, stop_weight=0)
    trainer = trl.DPOTrainer(
        *(transformers.AutoModelForCausalLM.from_pretrained(name) for name in (model, llama)),
        args=trl.DPOConfig(str(tmp_path / "trl"), **COMMON, **options),
        train_dataset=placeholder(),
    )
    rows = [p | {"prompt_ids": p["chosen_prompt_ids"]} for p in oracle.flat_pairs(shards(theirs))]
    assert loss_and_norm(trainer, trainer.data_collator(rows)) == expected


def test_the_chosen_sides_cross_entropy(fit, shards, llama, tmp_path):
    model, expected = last_step(fit, "plain", nll_weight=0.2)
    losses = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.2]}
    trainer = trl.DPOTrainer(
        *(transformers.AutoModelForCausalLM.from_pretrained(name) for name in (model, llama)),
        args=trl.DPOConfig(str(tmp_path / "trl"), **COMMON, **losses),
        train_dataset=placeholder(),
    )
    rows = [p | {"prompt_ids": p["chosen_prompt_ids"]} for p in oracle.flat_pairs(shards("plain"))]
    assert loss_and_norm(trainer, trainer.data_collator(rows)) == expected


def test_reward(fit, shards, tmp_path):
    model, expected = last_step(fit, "plain", objective="reward")
    config = trl.RewardConfig(str(tmp_path / "trl"), **COMMON)
    trainer = trl.RewardTrainer(model, args=config, train_dataset=placeholder())
    rows = [
        {f"{side}_ids": pair[f"{side}_prompt_ids"] + pair[f"{side}_ids"] for side in oracle.SIDES}
        for pair in oracle.flat_pairs(shards("plain"))
    ]
    assert loss_and_norm(trainer, trainer.data_collator(rows)) == expected


def test_sft(fit, shards, tmp_path):
    model, expected = last_step(fit, "split", objective="sft")
    rows = [
        {
            "input_ids": pair["chosen_prompt_ids"] + pair["chosen_ids"],
            "completion_mask": [0] * len(pair["chosen_prompt_ids"]) + [1] * len(pair["chosen_ids"]),
        }
        for pair in oracle.flat_pairs(shards("split"), "sft")
    ]
    config = trl.SFTConfig(str(tmp_path / "trl"), completion_only_loss=True, **COMMON)
    trainer = trl.SFTTrainer(model, args=config, train_dataset=datasets.Dataset.from_list(rows))
    assert loss_and_norm(trainer, trainer.data_collator(list(trainer.train_dataset))) == expected


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_simpo(fit, shards, tmp_path):
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    model, expected = last_step(fit, "poet", objective="simpo", stop_weight=0)
    settings = {"loss_type": "simpo", "cpo_alpha": 0.0, "beta": 2.0, "simpo_gamma": 1.0}
    trainer = CPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(model),
        args=CPOConfig(str(tmp_path / "trl"), remove_unused_columns=False, **settings, **COMMON),
        train_dataset=placeholder(),
        processing_class=transformers.AutoTokenizer.from_pretrained(model),
    )
    rows = [{} for _ in oracle.flat_pairs(shards("poet"))]
    for row, pair in zip(rows, oracle.flat_pairs(shards("poet")), strict=True):
        for side in oracle.SIDES:
            prompt, response = pair[f"{side}_prompt_ids"], pair[f"{side}_ids"]
            row[f"{side}_input_ids"] = prompt + response
            row[f"{side}_attention_mask"] = [1] * len(prompt + response)
            row[f"{side}_labels"] = [-100] * len(prompt) + response
    assert loss_and_norm(trainer, trainer.data_collator(rows)) == expected
