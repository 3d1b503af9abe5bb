"""Score both sides of a batch's pairs, reading each shared token once."""

from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from prefdata.errors import require
from prefdata.stop_term import Ending
from prefdata.support.spans import Ints, Mask, offsets_of
from prefdata_train.forward.attention import IMPLEMENTATION, Forest, SegmentForest
from prefdata_train.forward.batches import Batch
from prefdata_train.forward.flex import FlexForest
from prefdata_train.forward.heads import RewardHead, VocabularyHead, named_tokens, next_token_logps
from prefdata_train.objectives import HeadKind

# From fastest to most general. "flat" runs padded sequences with the model's own attention, and
# "plain" also uses its own logits.
Layout = Literal["flex", "segments", "flat", "plain"]

COLUMNS = {
    # `stop_logp` sums log p where a reply stops and log(1 - p) where it goes on, p being the stop
    # token's probability. `ending_logp` is the first part alone, and `ends` is 1 if there is one.
    "policy": ("logp", "tail_logp", "stop_logp", "ending_logp", "ends"),
    "reward": ("reward",),
    "odin": ("reward", "length_reward", "head_overlap"),
}


_NO_ENDING = Ending(token=0, from_end=0)  # A place past every response.


class Scores(NamedTuple):
    sides: Tensor  # [pairs, 2 sides, columns]
    # A policy's log-odds of stopping, side after side: at each place of the response, and at the
    # one after it. They are 0 wherever the stop term does not look.
    stop_odds: Tensor


class Scorer(nn.Module):
    """A transformers model that maps a `Batch` to `Scores` in float64.

    It stays in evaluation mode, so no dropout separates a policy from its reference. Call
    `parity.choose_layout` before use.
    """

    def __init__(
        self, model: Any, kind: HeadKind, capacity: int = 0, ending: Ending | None = None
    ) -> None:
        super().__init__()
        self.ending = ending or _NO_ENDING
        self.model, self.kind, self.capacity = model, kind, capacity
        self.columns, self.dtype = COLUMNS[kind], model.dtype
        is_offloaded = model.device.type == "meta"  # As `score` leaves a model that it has spread.
        self.device = torch.device("cpu") if is_offloaded else model.device
        self.config = model.config.get_text_config()
        self.head = (
            VocabularyHead(model.get_output_embeddings(), self.config)
            if kind == "policy"
            else RewardHead(model.score, odin=kind == "odin")
        )
        self.layout: Layout = "plain"
        self.windows_seen: set[int | None] = set()
        # A fused kernel's gradient can be far off in fp32: see `attention._centred`.
        is_exact = model.dtype == torch.float32
        self._own_attention = "eager" if is_exact else model.config._attn_implementation
        self.eval()

    @property
    def is_packed(self) -> bool:
        return self.layout in ("flex", "segments")

    def use(self, layout: Layout) -> None:
        self.layout = layout
        self.model.set_attn_implementation(
            IMPLEMENTATION if self.is_packed else self._own_attention
        )

    def forward(self, batch: Batch | Tensor) -> Any:
        """`Scores`; or for plain ids, the model's logits. ZeRO-3 needs all passes to start here."""
        if isinstance(batch, Tensor):
            return self.model(input_ids=batch, use_cache=False).logits
        require_embedding(self.config, batch.tokens.max(), "The data")
        if self.kind != "policy":
            rewards = self.head(self._outputs(batch, batch.last_tokens)).double()
            return Scores(rewards, rewards.new_zeros(0))
        return self._policy_scores(batch)

    def _policy_scores(self, batch: Batch) -> Scores:
        ending, lengths = self.ending, batch.side_lengths.ravel()
        ending_places = batch.whole_lengths.ravel() - ending.from_end
        tokens, sides, places = batch.scored_tokens()
        distinct, rows = np.unique(tokens, return_inverse=True)
        at, targets = batch.predecessors[distinct], batch.tokens[distinct]
        stops = targets[rows] == ending.token
        if not ending.is_stored:
            # The whole length still tells whether a side's next token would have been the ending.
            bare = np.flatnonzero((lengths > 0) & (lengths <= ending_places))
            rows = np.append(rows, len(at) + np.arange(len(bare)))
            at = np.append(at, batch.last_tokens.ravel()[bare])
            targets = np.append(targets, np.full(len(bare), ending.token))
            sides, places = np.append(sides, bare), np.append(places, lengths[bare])
            stops = np.append(stops, lengths[bare] == ending_places[bare])

        logp, stopping, going_on = self._next_token(batch, at, targets)[self._tensor(rows)].T
        is_scored = places < lengths[sides]
        in_tail = is_scored & (places >= batch.tail_starts.ravel()[sides])
        masks = [is_scored, in_tail, places >= 0, *[stops & (places == ending_places[sides])] * 2]
        either = torch.where(self._tensor(stops), stopping, going_on)
        columns = torch.stack([logp, logp, either, stopping, torch.ones_like(logp)], dim=1)
        columns = columns * self._tensor(np.stack(masks, axis=1))
        sums = columns.new_zeros(len(lengths), len(self.columns))
        sums = sums.index_add(0, self._tensor(sides), columns).view(-1, 2, len(self.columns))
        firsts, in_reply = offsets_of(lengths + 1), np.flatnonzero(places >= 0)
        slots = self._tensor((firsts[sides] + places)[in_reply])
        odds = (stopping - going_on)[self._tensor(in_reply)]
        return Scores(sums, odds.new_zeros(firsts[-1]).index_copy(0, slots, odds))

    def token_logps(self, batch: Batch, tokens: Ints) -> Tensor:
        """The log-probability of the batch's tokens at these indices."""
        return self._next_token(batch, batch.predecessors[tokens], batch.tokens[tokens])[:, 0]

    def _next_token(self, batch: Batch, at: Ints, targets: Ints) -> Tensor:
        """`next_token_logps` after each of these tokens."""
        outputs = self._outputs(batch, at)
        if self.layout != "plain":
            logps: Tensor = self.head(outputs, self.ending.token, self._tensor(targets))
            return logps
        logits, named = outputs.float(), named_tokens(self.ending.token, self._tensor(targets))
        others = logits.scatter(1, named, -torch.inf).logsumexp(1)
        return next_token_logps(named, logits.gather(1, named), others)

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

    def _tensor(self, values: Ints | Mask) -> Tensor:
        return torch.as_tensor(values, device=self.device)


def require_embedding(config: Any, token: int, holder: str) -> None:
    require(
        token < config.vocab_size,
        f"{holder} has token {token}, and the model has embeddings for {config.vocab_size}. "
        "Resize them to fit its tokenizer.",
    )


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
