"""Score sequences so that no score depends on which others are scored beside it."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from prefdata.errors import PrefdataError
from prefdata.support.spans import offsets_of
from prefdata.tokens.rows import Ids
from prefdata_train.forward.forests import forest_of, in_batches
from prefdata_train.forward.parity import choose_layout
from prefdata_train.forward.scorer import Scorer

logger = logging.getLogger(__name__)


class Text(NamedTuple):
    ids: Ids
    start: int  # Where the reply begins.
    context: tuple[int, ...] = ()  # The places in the reply that are not the assistant's.


class Scores(Protocol):
    def __call__(self, texts: Sequence[Text]) -> list[float]: ...


def reward_scores(model: Any, longest: int, tokens: int, reply_type: int | None) -> Scores:
    head = getattr(model, "score", None)
    is_whole = len(getattr(model, "hf_device_map", ())) <= 1
    if is_whole and reply_type is None and isinstance(head, torch.nn.Linear) and head.bias is None:
        try:
            return _Shared(Scorer(model, "reward", tokens), longest, tokens)
        except PrefdataError:
            logger.warning("This model has a way of its own to score. Using that: slower.")
    return lambda texts: [_own_forward(model, text, reply_type) for text in texts]


def log_probabilities(model: Any, longest: int, tokens: int, *, mean: bool) -> Scores:
    """Of each reply under a policy: the sum, or the mean for a token."""
    sums = _Shared(Scorer(model, "policy", tokens), longest, tokens)

    def scores(texts: Sequence[Text]) -> list[float]:
        lengths = [len(text.ids) - text.start - len(text.context) if mean else 1 for text in texts]
        return [total / length for total, length in zip(sums(texts), lengths, strict=True)]

    return scores


@torch.no_grad()
def _own_forward(model: Any, text: Text, reply_type: int | None) -> float:
    inputs = {"input_ids": torch.tensor([text.ids], device=model.device)}
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    if reply_type is not None:
        in_reply = torch.arange(len(text.ids), device=model.device) >= text.start
        inputs["token_type_ids"] = in_reply[None] * reply_type
    return float(model(**inputs).logits.squeeze())


class _Shared:
    """The trainer's forward pass over forests."""

    def __init__(self, scorer: Scorer, longest: int, tokens: int) -> None:
        if len(getattr(scorer.model, "hf_device_map", ())) > 1:  # Only its own pass can follow it.
            scorer.use("plain")
        else:
            choose_layout(scorer, longest)
        # Padded rows would share nothing, so they go one at a time.
        self._scorer, self._tokens = scorer, tokens if scorer.is_packed else 0

    @torch.no_grad()
    def __call__(self, texts: Sequence[Text]) -> list[float]:
        if self._scorer.kind == "reward":
            texts = [text._replace(ids=self._up_to_reward(text.ids)) for text in texts]
        ordered, scores = sorted(set(texts)), list[float]()
        for rows in in_batches([text.ids for text in ordered], self._tokens):
            scores += self._score(ordered[rows])
        by_text = dict(zip(ordered, scores, strict=True))
        return [by_text[text] for text in texts]

    def _up_to_reward(self, ids: Ids) -> Ids:
        """transformers reads a reward at the last token that is not the model's padding."""
        end, padding = len(ids), getattr(self._scorer.config, "pad_token_id", None)
        while end > 1 and ids[end - 1] == padding:
            end -= 1
        return ids[:end]

    def _score(self, texts: Sequence[Text]) -> list[float]:
        batch = forest_of([text.ids for text in texts])
        while self._scorer.capacity < len(batch.tokens):  # Each new size is compiled anew.
            self._scorer.capacity *= 2
        if self._scorer.kind == "reward":
            return list(self._scorer(batch).sides[:, 0, 0].tolist())
        replies = [
            np.delete(batch.tokens_of(batch.path(segment))[text.start :], list(text.context))
            for text, segment in zip(texts, batch.side_segments[:, 0].tolist(), strict=True)
        ]
        distinct, again = np.unique(np.concatenate(replies), return_inverse=True)
        logps = self._scorer.token_logps(batch, distinct).double().cpu().numpy()[again]
        starts = offsets_of(np.array([len(reply) for reply in replies]))[:-1]
        return list(np.add.reduceat(logps, starts).tolist())
