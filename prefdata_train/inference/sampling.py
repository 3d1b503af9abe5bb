"""Sample replies in batches. Each prompt has random numbers of its own, whatever its batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from xxhash import xxh3_64_intdigest

from prefdata.stop_term import stop_tokens
from prefdata.tokens.rows import ChatEncoder, Ids
from prefdata_train.inference.settings import GenerateSettings


class Sampler:
    def __init__(self, model: Any, encoder: ChatEncoder, settings: GenerateSettings) -> None:
        self._model, self._encoder, self._settings = model, encoder, settings
        self._stops = sorted(
            stop_tokens(encoder.ending(), encoder.tokenizer, model.generation_config)
        )
        # The model's own penalties and top-k would apply unasked, and differ between models.
        model.generation_config = transformers.GenerationConfig(  # type: ignore[no-untyped-call]
            eos_token_id=self._stops or None, pad_token_id=min(self._stops, default=0)
        )

    def replies(self, prompts: dict[str, Ids], most_tokens: int) -> dict[str, dict[str, str]]:
        """For each key, the `output` and the `finish_reason`."""
        width, padding = max(map(len, prompts.values())), self._model.generation_config.pad_token_id
        ids = [(padding,) * (width - len(prompt)) + prompt for prompt in prompts.values()]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts.values()]
        draws = [_Draw(list(prompts), self._settings)] if self._settings.temperature else []
        written = self._model.generate(
            input_ids=torch.tensor(ids, device=self._model.device),
            attention_mask=torch.tensor(mask, device=self._model.device),
            max_new_tokens=most_tokens,
            do_sample=False,
            logits_processor=transformers.LogitsProcessorList(draws),
        )
        replies = map(self._reply, prompts.values(), written[:, width:].tolist())
        return dict(zip(prompts, replies, strict=True))

    def _reply(self, prompt: Ids, ids: list[int]) -> dict[str, str]:
        end = next((place for place, token in enumerate(ids) if token in self._stops), None)
        text = self._encoder.reply_text(prompt, ids[:end])
        return {"output": text, "finish_reason": "length" if end is None else "stop"}


class _Draw(transformers.LogitsProcessor):
    """Pick each row's token, and leave greedy decoding no other."""

    def __init__(self, keys: Sequence[str], settings: GenerateSettings) -> None:
        seeds = (xxh3_64_intdigest(f"{settings.seed}:{key}".encode()) for key in keys)
        self._generators = [np.random.default_rng(seed) for seed in seeds]
        self._temperature = settings.temperature
        self._top_p: Any = settings.top_p < 1 and transformers.TopPLogitsWarper(settings.top_p)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        logits = scores.double() / self._temperature
        if self._top_p:
            logits = self._top_p(input_ids, logits)
        running = logits.softmax(-1).cumsum(-1)
        draws = running.new_tensor([[generator.random()] for generator in self._generators])
        picks = torch.searchsorted(running, draws * running[:, -1:], right=True)
        return torch.full_like(scores, -torch.inf).scatter_(1, picks, 0)
