"""Attention over a forest: a token sees its own segment's past, and its segment's ancestors.

Sharing a prompt between a pair's responses is from Wang and Hegde, arXiv 2410.20305.
"""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from prefdata_train.forward.batches import Batch

IMPLEMENTATION = "prefdata_forest"


class Forest(Protocol):
    """A batch's attention pattern. Tensors are [1, heads, tokens, head size]."""

    masks: dict[int | None, Any]  # Built once for each sliding window, and shared by the layers.

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor: ...


def _forest_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    forest: Forest,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None or others.get("s_aux") is not None:
        raise NotImplementedError("the model adds a mask or attention sinks of its own")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if softcap is None and key.dtype == torch.float32:
        key = _centred(key)
    output = forest.attend(query, key, value, scale, sliding_window, softcap)
    return output.transpose(1, 2).contiguous(), None


def _centred(key: Tensor) -> Tensor:
    """The keys less each head's mean key, which moves a query's logits all alike.

    Softmax ignores that, but fused kernels do not: their backward pass rebuilds the weights from a
    rounded normaliser. pythia-14m's logits reach 80,000, and its gradient would be 40% off. A soft
    cap is not indifferent to the shift, and keys in bf16 have lost those digits already.
    """
    # One pair that is not finite must not spoil its neighbours.
    return key - key.detach().mean(2, keepdim=True).nan_to_num(0, 0, 0)


AttentionInterface.register(IMPLEMENTATION, _forest_attention)


class SegmentForest:
    """One SDPA call for each segment. On a CPU that beats any mask over the whole batch."""

    def __init__(self, batch: Batch) -> None:
        self.masks: dict[int | None, Any] = {}
        self._lengths = batch.lengths.tolist()
        self._paths = [batch.path(segment) for segment in range(len(self._lengths))]

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        if window not in self.masks:
            self.masks[window] = list(self._masks(window, q))
        # Slices would each cost a batch-sized gradient; `split` costs one in all.
        queries, keys, values = (torch.split(x, self._lengths, dim=2) for x in (q, k, v))
        outputs = []
        for query, path, mask in zip(queries, self._paths, self.masks[window], strict=True):
            key, value = (torch.cat([x[part] for part in path], dim=2) for x in (keys, values))
            outputs.append(_attend(query, key, value, mask, scale, cap).transpose(1, 2))
        return torch.cat(outputs, dim=1).transpose(1, 2)

    def _masks(self, window: int | None, like: Tensor) -> Iterator[Tensor | None]:
        """Additive masks, or None where plain causal attention is right."""
        for own, path in zip(self._lengths, self._paths, strict=True):
            seen = sum(self._lengths[part] for part in path)
            if own == seen and seen <= (window or seen):
                yield None
                continue
            hidden = like.new_full((own, seen), -np.inf)
            too_old = hidden.tril(seen - own - window) if window else 0
            yield hidden.triu(seen - own + 1) + too_old


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, cap: float | None
) -> Tensor:
    repeats = q.shape[1] // k.shape[1]
    # With a mask, CUDA's only kernel for shared keys takes quadratic memory.
    if cap is not None or (q.is_cuda and mask is not None):
        k, v = (x.repeat_interleave(repeats, dim=1) for x in (k, v))
    if cap is None:
        return scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=q.shape[1] > k.shape[1]
        )
    scores = cap * torch.tanh(q @ k.mT * (scale / cap))
    scores = scores + (q.new_full(scores.shape[2:], -np.inf).triu(1) if mask is None else mask)
    return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v
