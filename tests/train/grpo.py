"""One rank of a GRPO run under ZeRO-3, whose reward is a `RewardModel`."""

import json
import os
import sys
from pathlib import Path

import accelerate
import datasets
import torch
import trl

import prefdata_train
from prefdata_train.engine import _import_deepspeed

CHAT = [{"role": "user", "content": "sun and rain"}]
ZERO_3 = {"zero_optimization": {"stage": 3}, "zero_allow_untested_optimizer": True} | dict.fromkeys(
    ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto"
)

if __name__ == "__main__":
    policy, reward_model, out = sys.argv[1:]
    _import_deepspeed(torch.device("cpu"))  # So that it compiles nothing.
    os.environ.update(DS_ACCELERATOR="cpu", ACCELERATE_USE_DEEPSPEED="true")
    accelerate.PartialState(backend="gloo")  # Left to itself, it takes each CPU rank to be alone.
    args = trl.GRPOConfig(
        out,
        deepspeed=ZERO_3,
        max_steps=1,
        per_device_train_batch_size=2,
        num_generations=2,
        max_completion_length=4,
        bf16=False,
        accelerator_config={"use_configured_state": True},
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
    )
    reward = prefdata_train.RewardModel(reward_model, allow_control_tokens=True)
    prompts = datasets.Dataset.from_list([{"prompt": CHAT}] * 4)
    trainer = trl.GRPOTrainer(policy, reward_funcs=reward, args=args, train_dataset=prompts)
    steps = trainer.train().global_step
    is_partitioned = all(hasattr(each, "ds_id") for each in trainer.model.parameters())
    result = [steps, is_partitioned, reward([CHAT], ["moon"])[0]]
    Path(out, f"{os.environ['RANK']}.json").write_text(json.dumps(result))
