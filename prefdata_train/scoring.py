"""Score both sides of a batch's pairs, reading each shared token once."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from prefdata.errors import require
from prefdata.spans import Ints
from prefdata_train.attention import IMPLEMENTATION, Forest, SegmentForest
from prefdata_train.batches import Batch
from prefdata_train.flex import FlexForest
from prefdata_train.heads import RewardHead, VocabularyHead
from prefdata_train.objectives import HeadKind

# From fastest to most general. "flat" runs padded sequences with the model's own attention, and
# "plain" also uses its own logits.
Layout = Literal["flex", "segments", "flat", "plain"]

COLUMNS = {
    "policy": ("logp", "tail_logp"),
    "reward": ("reward",),
    "odin": ("reward", "length_reward", "head_overlap"),
}


class Scorer(nn.Module):
    """A transformers model that maps a `Batch` to float64 scores, [pairs, 2 sides, columns].

    It stays in evaluation mode, so no dropout separates a policy from its reference. Call
    `parity.choose_layout` before use.
    """

    def __init__(self, model: Any, kind: HeadKind, capacity: int = 0) -> None:
        super().__init__()
        self.model, self.kind, self.capacity = model, kind, capacity
        self.columns, self.device = COLUMNS[kind], model.device
        self.config = model.config.get_text_config()
        self.head = (
            VocabularyHead(model.get_output_embeddings(), self.config)
            if kind == "policy"
            else RewardHead(model.score, odin=kind == "odin")
        )
        self.layout: Layout = "plain"
        self.windows_seen: set[int | None] = set()
        self._own_attention = model.config._attn_implementation
        self.eval()

    @property
    def is_packed(self) -> bool:
        return self.layout in ("flex", "segments")

    def use(self, layout: Layout) -> None:
        self.layout = layout
        self.model.set_attn_implementation(
            IMPLEMENTATION if self.is_packed else self._own_attention
        )

    def forward(self, batch: Batch) -> Tensor:
        require(
            batch.tokens.max() < self.config.vocab_size,
            f"The data has token {batch.tokens.max()}, and the model has embeddings for "
            f"{self.config.vocab_size}. Resize them to fit its tokenizer.",
        )
        if self.kind != "policy":
            rewards: Tensor = self.head(self._outputs(batch, batch.last_tokens))
            return rewards.double()
        tokens, sides, in_tail = batch.scored_tokens()
        distinct, again = np.unique(tokens, return_inverse=True)
        logps = self.token_logps(batch, distinct).double()[self._tensor(again)]
        columns = torch.stack([logps, logps * self._tensor(in_tail)], dim=1)
        sums = columns.new_zeros(batch.side_lengths.size, 2)
        return sums.index_add(0, self._tensor(sides), columns).view(-1, 2, 2)

    def token_logps(self, batch: Batch, tokens: Ints) -> Tensor:
        """The log-probability of the batch's tokens at these indices."""
        outputs = self._outputs(batch, batch.predecessors[tokens])
        targets = self._tensor(batch.tokens[tokens])
        if self.layout == "plain":
            return -nn.functional.cross_entropy(outputs.float(), targets, reduction="none")
        logps: Tensor = self.head(outputs, targets)
        return logps

    def _outputs(self, batch: Batch, at: Ints) -> Tensor:
        """The last hidden states at these tokens; for a "plain" policy, the logits."""
        if self.is_packed:
            forest: Forest = (
                FlexForest(batch, self.capacity) if self.layout == "flex" else SegmentForest(batch)
            )
            outputs = self.model.base_model(
                input_ids=self._tensor(batch.tokens)[None],
                position_ids=self._tensor(batch.positions)[None],
                use_cache=False,
                forest=forest,
            ).last_hidden_state
            self.windows_seen.update(forest.masks)
        else:
            ids, places = _unpack(batch)
            wants_logits = self.layout == "plain" and self.kind == "policy"
            module = self.model if wants_logits else self.model.base_model
            outputs, at = module(input_ids=self._tensor(ids), use_cache=False)[0], places[at]
        picked: Tensor = outputs.flatten(0, 1).index_select(0, self._tensor(at.ravel()))
        return picked.view(*at.shape, -1)

    def _tensor(self, values: Ints) -> Tensor:
        return torch.as_tensor(values, device=self.device)


def _unpack(batch: Batch) -> tuple[Ints, Ints]:
    """A row of ids for each leaf, and where each token went. Causal models ignore the padding."""
    leaves = np.setdiff1d(np.arange(len(batch.lengths)), batch.parents)
    ids = np.zeros((len(leaves), batch.positions.max() + 1), np.int64)
    places = np.empty_like(batch.tokens)
    for row, leaf in enumerate(leaves.tolist()):
        tokens = batch.tokens_of(batch.path(leaf))
        ids[row, : len(tokens)] = batch.tokens[tokens]
        places[tokens] = row * ids.shape[1] + np.arange(len(tokens))
    return ids, places
