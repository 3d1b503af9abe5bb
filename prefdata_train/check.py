"""`prefdata-train check`: packed against plain attention on random models, with no downloads."""

import copy
import time
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import transformers
from torch import Tensor

from prefdata.errors import require
from prefdata_train.batches import Batch, make_groups
from prefdata_train.config import CheckSettings
from prefdata_train.models import DTYPES
from prefdata_train.scoring import Layout, Scorer

_VOCABULARY = 8192
_PARITY_TOKENS = 1024
_TOLERANCE = {"fp32": 1e-3, "bf16": 0.1}
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"num_key_value_heads": 1},
    "qwen3": {"num_key_value_heads": 1},
    "mistral": {"num_key_value_heads": 1, "sliding_window": 100},
    "gemma2": {"num_key_value_heads": 1, "sliding_window": 100, "attn_logit_softcapping": 0.2},
    "gpt2": {},
    "gpt_neox": {},
}


def check(settings: CheckSettings) -> None:
    on_gpu = settings.device == "cuda"
    require(not on_gpu or torch.cuda.is_available(), "PyTorch sees no GPU. Try --device cpu.")
    require(
        min(settings.layers, settings.width) > 0 and settings.width % 128 == 0,
        "--layers must be 1 or more, and --width a multiple of 128.",
    )
    require(settings.tokens >= 256, "--tokens must be 256 or more.")
    layout: Layout = "flex" if on_gpu else "segments"
    precisions = ("fp32", "bf16") if on_gpu else ("fp32",)
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, torch {torch.__version__}")
    print(f"Relative error of the {layout!r} layout against the model's own fp32 forward pass:")
    failed = []
    for family in _FAMILIES:
        model = _random_model(family, 2, 128, settings.device)
        for precision in precisions:
            scores, gradients = _errors(model, layout, precision)
            print(f"  {family:9}{precision}  scores {scores:.1e}  gradients {gradients:.1e}")
            if not (scores <= _TOLERANCE[precision] and gradients <= _TOLERANCE[precision]):
                failed.append(f"{family} in {precision}")
    require(not failed, f"Parity failed for {', '.join(failed)}. Please report this output.")

    model = _random_model("llama", settings.layers, settings.width, settings.device)
    scorer = Scorer(model.to(DTYPES[precisions[-1]]), "policy", settings.tokens)
    print(f"Forward and backward, {precisions[-1]}, {settings.layers} layers of {settings.width}:")
    timed: list[Layout] = ["plain", "segments", "flex"]
    seconds = {name: _seconds(scorer, name, settings.tokens) for name in timed[: 2 + on_gpu]}
    for name, taken in seconds.items():
        print(
            f"  {name:9}{taken * 1000:8.1f} ms a pack  {seconds['plain'] / taken:.2f} times plain"
        )


def _random_model(family: str, layers: int, width: int, device: str) -> Any:
    torch.manual_seed(0)
    sizes: dict[str, Any] = {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
    }
    sizes |= {"initializer_range": 0.6 * width**-0.5}  # Large enough for attention to matter.
    heads = {"num_attention_heads": width // 64, "head_dim": 64, **_FAMILIES[family]}
    tokens = {"vocab_size": _VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, **heads, **tokens)
    attention = "eager" if family == "gemma2" else "sdpa"  # SDPA has no soft cap.
    loader: Any = transformers.AutoModelForCausalLM
    return loader.from_config(config, attn_implementation=attention).to(device)


def _random_pack(tokens: int, seed: int) -> Batch:
    """Groups shaped like Rc-BT's: a history, three prompts under it, and four responses."""
    random, groups = np.random.default_rng(seed), []
    longest = np.array([400, 20, 200, 200, 30, 200, 30, 200]) * min(tokens, 2560) // 2560
    while (lengths := random.integers(1, longest + 1)).sum() <= tokens:
        tokens -= lengths.sum()
        segments = [random.integers(3, _VOCABULARY, length).tolist() for length in lengths]
        pairs = [(a, int(lengths[a]), b, int(lengths[b])) for a, b in ((2, 3), (2, 5), (7, 3))]
        groups.append(make_groups(segments, [-1, 0, 1, 1, 0, 4, 0, 6], pairs))
    return Batch.of(pa.concat_batches(groups))


def _run(scorer: Scorer, batch: Batch) -> tuple[Tensor, Tensor]:
    scores = scorer(batch)[..., 0]
    return scores.detach(), torch.nn.utils.parameters_to_vector(
        part.flatten() for part in torch.autograd.grad(scores.sum(), list(scorer.parameters()))
    )


def _errors(model: Any, layout: Layout, precision: str) -> list[float]:
    """The worst errors in scores and gradients over three packs. Only the first may compile."""
    torch.compiler.reset()
    plain = Scorer(model, "policy")
    packed = Scorer(copy.deepcopy(model).to(DTYPES[precision]), "policy", _PARITY_TOKENS)
    packed.use(layout)
    errors = []
    for seed in range(3):
        batch = _random_pack(_PARITY_TOKENS, seed)
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            results = zip(_run(packed, batch), _run(plain, batch), strict=True)
        errors.append([float((ours - own).norm() / own.norm()) for ours, own in results])
    return list(np.max(errors, axis=0))


def _seconds(scorer: Scorer, layout: Layout, tokens: int, packs: int = 5) -> float:
    torch.compiler.reset()
    scorer.use(layout)
    marks = []
    for seed in range(packs + 1):  # The first warms up.
        loss = scorer(_random_pack(tokens, seed)).sum()
        loss.backward()
        loss.item()  # Waits for the GPU.
        marks.append(time.perf_counter())
    return (marks[-1] - marks[0]) / packs
