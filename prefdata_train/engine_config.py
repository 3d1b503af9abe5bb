"""DeepSpeed's configuration, from the settings and the user's own JSON."""

import difflib
import json
from pathlib import Path
from typing import Any

import torch

from prefdata.errors import PrefdataError, require
from prefdata_train.config import FitSettings
from prefdata_train.ranks import Ranks

# A step is a varying number of micro-batches, each already weighted by its share of the step.
_FIXED = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 1,
    "managed_gradient_accumulation": False,
    "zero_force_ds_cpu_optimizer": False,
}
_NOT_YOURS = {
    "use --batch-size and --micro-batch-tokens": ("train_batch_size", *list(_FIXED)[:3]),
    "use --learning-rate, --schedule, --warmup and --weight-decay": ("optimizer", "scheduler"),
    "use --precision": ("fp16", "amp", "torch_autocast"),
    "only data parallelism is supported": ("pipeline", "tensor_parallel", "sequence_parallel_size"),
}


def engine_config(settings: FitSettings, ranks: Ranks) -> dict[str, Any]:
    path = settings.deepspeed_config
    config = _read(path) if path else {}
    for remedy, keys in _NOT_YOURS.items():
        for key in keys:
            value = config.pop(key, None)
            is_off = not value or (isinstance(value, dict) and not value.get("enabled", True))
            require(is_off, f'{path} sets "{key}". Remove it: {remedy}.')

    def settle(section: dict[str, Any], key: str, name: str, asked: Any, default: Any) -> Any:
        require(
            asked is None or section.get(key, asked) == asked,
            f'{name} disagrees with "{key}": {section.get(key)} in {path}. Remove one of them.',
        )
        return section.setdefault(key, default if asked is None else asked)

    has_bf16 = ranks.device.type == "cuda" and torch.cuda.get_device_capability()[0] >= 8
    asked_bf16 = settings.precision and settings.precision == "bf16"
    bf16 = settle(config.setdefault("bf16", {}), "enabled", "--precision", asked_bf16, has_bf16)
    settle(config, "gradient_clipping", "--max-grad-norm", settings.max_grad_norm, 1.0)
    zero = config.setdefault("zero_optimization", {})
    if settings.offload_optimizer:
        settle(zero.setdefault("offload_optimizer", {}), "device", "--offload-optimizer", "cpu", "")
    offloads = zero.get("offload_optimizer", {}).get("device", "none") != "none"
    is_simple = ranks.count == 1 and not bf16 and not offloads
    stage = settle(zero, "stage", "--zero", settings.zero, 0 if is_simple else 2)
    require(stage or not offloads, "Offloading the optimizer needs --zero 1, 2 or 3.")
    # DeepSpeed's own 500-million-element buckets take gigabytes, whatever the model's size.
    zero.setdefault("reduce_bucket_size", 50_000_000)
    if bf16 and stage:
        config.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
    return config | _FIXED


def _read(path: str) -> dict[str, Any]:
    def without_auto(section: dict[str, Any]) -> dict[str, Any]:
        if section.get("enabled") == "auto":
            return {}
        return {key: value for key, value in section.items() if value not in ("auto", None)}

    try:
        config = json.loads(Path(path).read_bytes(), object_hook=without_auto)
    except (OSError, ValueError) as error:
        raise PrefdataError(f"Cannot read {path} ({error}). Correct --deepspeed-config.") from error
    require(isinstance(config, dict), f"{path} must hold a JSON object. Correct it.")
    if "bfloat16" in config:  # DeepSpeed's older spelling.
        config["bf16"] = config.pop("bfloat16")
    for key in config:  # DeepSpeed passes over a key that it does not know.
        meant = difflib.get_close_matches(key, ("zero_optimization", "gradient_clipping"), 1, 0.85)
        require(meant in ([], [key]), f'{path} has "{key}". Did you mean "{"".join(meant)}"?')
    for key in ("bf16", "zero_optimization", "data_types"):
        require(isinstance(config.get(key, {}), dict), f'{path}: "{key}" must be a JSON object.')
    return dict(config)
