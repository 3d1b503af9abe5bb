"""`prefdata-train check`: the packed pass against plain PyTorch in float64."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import transformers
from torch import Tensor

from prefdata.errors import require
from prefdata_train.config import CheckSettings
from prefdata_train.forward.batches import Batch, make_groups
from prefdata_train.forward.parity import choose_layout
from prefdata_train.forward.scorer import Scorer
from prefdata_train.model import DTYPES, load_model

_VOCABULARY = 8192
_PARITY_TOKENS = 1024
_TOLERANCE = {"fp32": 0.01, "bf16": 0.1}
_RANDOM_TOLERANCE = _TOLERANCE | {"fp32": 1e-3}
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
    precisions = ("fp32", "bf16") if on_gpu else ("fp32",)
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, torch {torch.__version__}")
    print("Relative error against one sequence at a time, in plain PyTorch and float64:")
    failed, tolerance = [], _TOLERANCE if settings.model else _RANDOM_TOLERANCE
    for name, model, tried in _models(settings, precisions):
        for precision in tried:
            packed = Scorer(copy.deepcopy(model).to(DTYPES[precision]), "policy", _PARITY_TOKENS)
            torch.compiler.reset()
            packed.use("flex" if on_gpu else "segments")
            if settings.model:
                choose_layout(packed, _PARITY_TOKENS)
            scores, gradients = _errors(packed, model)
            errors = f"scores {scores:.1e}  gradients {gradients:.1e}"
            print(f"  {name:13} {packed.layout} {precision}  {errors}")
            if not (scores <= tolerance[precision] and gradients <= tolerance[precision]):
                failed.append(f"{name} in {precision}")
    only_bf16 = settings.model and failed == [f"{settings.model} in bf16"]
    remedy = "Train it with --precision fp32." if only_bf16 else "Please report this output."
    require(not failed, f"Parity failed for {', '.join(failed)}. {remedy}")


def _models(
    settings: CheckSettings, precisions: tuple[str, ...]
) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
    """Each model's name, the model, and the precisions in which it should be exact."""
    if settings.model:
        model = load_model(settings.model, "policy", "fp32", settings.trust_remote_code)
        yield settings.model, model.to(settings.device), precisions
        return
    for family in _FAMILIES:
        yield family, _random_model(family, settings.device), precisions
    # As in some trained models, all keys share a large part that does not rotate.
    model = _random_model("gpt_neox", settings.device, head=32)  # Its scale must round.
    for projection in (layer.attention.query_key_value for layer in model.base_model.layers):
        projection.weight.data.view(-1, 3, 32, 128)[:, 1, -1] = 0
        projection.bias.data.view(-1, 3, 32)[:, 1, -1] = 2**16
    yield "large logits", model, ("fp32",)


def _random_model(family: str, device: str, head: int = 64, width: int = 128) -> Any:
    torch.manual_seed(0)
    sizes: dict[str, Any] = {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": 2,
    }
    sizes |= {"initializer_range": 0.6 * width**-0.5}  # Large enough for attention to matter.
    heads = {"num_attention_heads": width // head, "head_dim": head, **_FAMILIES.get(family, {})}
    tokens = {"vocab_size": _VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, **heads, **tokens)
    loader: Any = transformers.AutoModelForCausalLM
    return loader.from_config(config).to(device)


def _random_pack(tokens: int, seed: int, vocabulary: int = _VOCABULARY) -> Batch:
    """Groups shaped like Rc-BT's: a history, three prompts under it, and four responses."""
    random, groups = np.random.default_rng(seed), []
    longest = np.array([400, 20, 200, 200, 30, 200, 30, 200]) * min(tokens, 2560) // 2560
    while (lengths := random.integers(1, longest + 1)).sum() <= tokens:
        tokens -= lengths.sum()
        segments = [random.integers(3, vocabulary, length).tolist() for length in lengths]
        pairs = [(a, int(lengths[a]), b, int(lengths[b])) for a, b in ((2, 3), (2, 5), (7, 3))]
        groups.append(make_groups(segments, [-1, 0, 1, 1, 0, 4, 0, 6], pairs))
    return Batch.of(pa.concat_batches(groups))


def _errors(packed: Scorer, model: Any) -> list[float]:
    """The worst errors in scores and gradients over three packs. Only the first may compile."""
    exact = copy.deepcopy(model).double().eval()
    # Eager attention rounds its softmax to fp32, and SDPA has no soft cap.
    has_cap = getattr(packed.config, "attn_logit_softcapping", None)
    exact.set_attn_implementation("eager" if has_cap else model.config._attn_implementation)
    errors = []
    for seed in range(3):
        batch = _random_pack(_PARITY_TOKENS, seed, min(_VOCABULARY, packed.config.vocab_size))
        packed.zero_grad()
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            scores = packed(batch).sides[..., 0].flatten()
            scores.sum().backward()
        own_scores = _one_by_one(exact, batch)
        results = ((scores.detach(), own_scores), (_gradient(packed.model), _gradient(exact)))
        errors.append([float((ours - own).norm() / own.norm()) for ours, own in results])
    return list(np.max(errors, axis=0))


def _one_by_one(model: Any, batch: Batch) -> Tensor:
    """Each side's log-probability, with the gradient of their sum left in the model."""
    model.zero_grad()
    scores = []
    for segment in batch.side_segments.flat:
        ids = torch.as_tensor(batch.tokens[batch.tokens_of(batch.path(segment))]).to(model.device)
        logps = model(ids[None, :-1], use_cache=False).logits[0].log_softmax(1)
        score = logps.gather(1, ids[1:, None])[-batch.lengths[segment] :].sum()
        score.backward()
        scores.append(score.detach())
    return torch.stack(scores)


def _gradient(model: Any) -> Tensor:
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
