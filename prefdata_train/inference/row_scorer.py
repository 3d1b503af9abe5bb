"""Give rows of text their scores, with one model at a time."""

import gc
import logging
import math
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from prefdata.errors import require
from prefdata.formats.packs import SIDES
from prefdata.formats.results import (
    GENERATED,
    type_of,
)
from prefdata.formats.sets import CANDIDATE, ORIGINAL_SETS
from prefdata.reasons import REASONS, warning
from prefdata.tokens.rows import Chat, ChatEncoder, Skip, extras_of
from prefdata_train.inference import loading
from prefdata_train.inference.cross_encoder import PairEncoder
from prefdata_train.inference.inputs import Row
from prefdata_train.inference.rewards import Scores, Text, log_probabilities, reward_scores
from prefdata_train.inference.settings import Loaded, ScoreSettings

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 256
# For each of a row's columns of scores, the text to score, or a list of them.
Wanted = dict[str, Text | list[Text]]


class RowScorer:
    def __init__(self, settings: ScoreSettings, loaded: Loaded) -> None:
        self._settings, self._loaded = settings, [loaded.model]
        tokenizer = loading.load_tokenizer(settings.model, settings, loaded.tokenizer)
        self._ending = loading.as_trained(settings.model, "ending", settings.ending, "keep")
        if loaded.model is not None and not settings.ending:
            loading.warn_of_no_record(settings.model)
        self._encoder: ChatEncoder | PairEncoder
        if settings.chat_template == "pair":
            self._encoder = PairEncoder(
                tokenizer, allow_control_tokens=settings.allow_control_tokens
            )
        else:
            self._encoder = loading.encoder_of(tokenizer, settings)
        self._tokenizer, self._longest = tokenizer, math.inf
        default = "log-ratio" if settings.reference else None
        self._implicit = loading.as_trained(settings.model, "implicit", settings.implicit, default)
        require(
            not (self._implicit and settings.chat_template == "pair"),
            "--chat-template pair is for reward models alone.",
        )
        self.models = [settings.model]
        if self._implicit and self._implicit.endswith("ratio"):
            require(
                settings.reference,
                f"{settings.model} is a policy. Pass its starting model as --reference.",
            )
            self.models.insert(0, reference := str(settings.reference))
            self._loaded.insert(0, loaded.reference)
            own = None if loaded.reference is None else loaded.tokenizer
            require(
                loading.load_tokenizer(reference, settings, own).get_vocab()
                == tokenizer.get_vocab(),
                f"{settings.model} and {reference} have different tokenizers. "
                "Pass the model that the policy started from as --reference.",
            )
            loading.warn_of_another_base(settings.model, reference)
            # So that a broken policy is found now, and not after the reference's whole pass.
            loading.load_trained(
                settings.model, settings, tokenizer, reward=False, loaded=loaded.model
            )
        self._scores: Scores | None = None
        self._team = loaded.team
        self.rows_at_once = _ROWS_AT_ONCE * (self._team.size if self._team else 1)
        self.lengths: Any = None
        if settings.length_fit or settings.save_length_fit:
            from prefdata_train.inference.lengths import Lengths  # It needs polars.

            self.lengths = Lengths(settings, is_loaded=loaded.model is not None)
        # Sets overlap. This saves their second scoring, and makes equal texts tie exactly.
        self._known: dict[bytes, float] = {}

    @property
    def is_policy(self) -> bool:
        return bool(self._implicit)

    @property
    def is_verbatim(self) -> bool:
        return isinstance(self._encoder, ChatEncoder) and self._encoder.template.is_verbatim

    def load(self, number: int) -> Scores:
        """From now on, give the scores of this one of `models`, less those of the one before."""
        settings, self._scores = self._settings, None
        if self._team:
            self._team.load(number)
        if self.lengths:
            self.lengths.forget()
        if number:
            gc.collect()  # The hooks of the model before refer to it.
        self._earlier, self._known = self._known, {}
        getattr(self._encoder, "doubts", {}).clear()
        name, loaded = self.models[number], self._loaded[number]
        model = loading.load_trained(
            name, settings, self._tokenizer, reward=not self._implicit, loaded=loaded
        )
        self._longest = min(self._longest, loading.longest_sequence(model, settings.max_length))
        sizes = int(self._longest), settings.batch_tokens
        if self._implicit:
            self._scores = log_probabilities(model, *sizes, mean=self._implicit != "log-ratio")
        else:
            pair = self._encoder if isinstance(self._encoder, PairEncoder) else None
            self._scores = reward_scores(model, *sizes, pair.reply_type() if pair else None)
        return self._scores

    def score(self, rows: list[Row]) -> list[Row]:
        results, wanted = [], list[Wanted]()
        for row in rows:
            facts = {n: value for n, value in row.items() if type_of("scores", n) is not None}
            result = {"model": self._settings.shown_name, **facts, "skipped": None}
            result["ending"] = self._ending
            results.append(result | {"chosen_score": None, "rejected_score": None})
            try:
                whole = self._chats(row)
                chats = list(map(self._truncated, whole)) if self._settings.truncate else whole
                wanted.append(self._texts(row, chats))
                if self._settings.truncate:
                    results[-1]["truncated_tokens"] = _tokens(whole) - _tokens(chats)
            except Skip as reason:
                wanted.append({})
                results[-1]["skipped"] = str(reason)
        self._learn([t for each in wanted for texts in each.values() for t in _listed(texts)])
        for result, each in zip(results, wanted, strict=True):
            scores = {c: [self._known[_digest(t)] for t in _listed(ts)] for c, ts in each.items()}
            if not all(math.isfinite(value) for values in scores.values() for value in values):
                result["skipped"] = "score_not_finite"
                continue
            result |= {c: v if isinstance(each[c], list) else v[0] for c, v in scores.items()}
            if "chosen_prefix_scores" in each:
                result["prefix_tokens"] = self._settings.prefix_lengths
        if self.lengths:
            self.lengths.apply_to(rows, results)
        return results

    def forget(self) -> None:
        self._known.clear()

    def warn(self) -> None:
        """Of what `prepare` would. Only a policy has a use for the prompt of inference."""
        for name, count in getattr(self._encoder, "doubts", {}).items():
            matters = self._implicit or name.startswith(("lost_", "text_"))
            if REASONS[name].warns == "always" and matters:
                logger.warning("%s", warning(name, count))

    def _learn(self, texts: list[Text]) -> None:
        new = {key: text for text in texts if (key := _digest(text)) not in self._known}
        assert self._scores
        own = list(new.values())
        scores = self._team.scores(own, self._scores) if self._team else self._scores(own)
        for key, value in zip(new, scores, strict=True):
            self._known[key] = value - self._earlier.get(key, 0)

    def _texts(self, row: Row, sides: list[Chat]) -> Wanted:
        chats = dict(zip(SIDES, sides, strict=False))
        is_empty = not all(chat.body or (chat.ending and self._ending == "keep") for chat in sides)
        if is_empty and (row["set"] != CANDIDATE or self._implicit):  # GRPO must rank it too.
            raise Skip("empty_response")
        wanted: Wanted = {f"{side}_score": self._text(chat) for side, chat in chats.items()}
        if self._settings.prefixes and row["set"] in (*ORIGINAL_SETS, GENERATED):
            cut = min(len(chat.body) - len(chat.context) for chat in chats.values())
            for side, chat in chats.items():
                lengths = self._settings.prefix_lengths
                wanted[f"{side}_prefix_scores"] = [self._text(chat, n) for n in lengths]
                if row["set"] != GENERATED:
                    wanted[f"{side}_cut_score"] = self._text(chat, cut)
        return wanted

    def _chats(self, row: Row) -> list[Chat]:
        if row["chosen"][0]["content"] is None:
            raise Skip("no_output")
        sides = [(row["prompt"], row["chosen"])]
        if "rejected" in row:
            sides.append((row["rejected_prompt"], row["rejected"]))
        elif isinstance(self._encoder, ChatEncoder) and row["set"] == CANDIDATE:
            *earlier, last = row["chosen"]
            ending = self._encoder.reply_ending  # Of text that was trained on with no template.
            ended = last | {"content": last["content"].removesuffix(ending) + ending}
            sides = [(row["prompt"], [*earlier, ended])]
        elif isinstance(self._encoder, ChatEncoder):
            output = row["chosen"][0]["content"]
            sides = [
                (row["prompt"], self._encoder.as_response(row["prompt"], output, extras_of(row)))
            ]
        return self._encoder.chats(sides, extras_of(row))

    def _truncated(self, chat: Chat) -> Chat:
        """The reply loses its end. A prompt that would take over half the room loses its start."""
        room = int(self._longest) - len(chat.ending) * (self._ending == "keep")
        prompt, most = chat.prompt, max(2, room // 2, room - len(chat.body))
        if len(prompt) > most:  # The first token stays: it is often a mark of the start.
            prompt = prompt[:1] + prompt[1 - most :]
        body = chat.body[: max(1, room - len(prompt))]
        context = frozenset(place for place in chat.context if place < len(body))
        return Chat(prompt, body, chat.ending, context)

    def _text(self, chat: Chat, length: int | None = None) -> Text:
        """The conversation up to the assistant's first `length` tokens, or with all of them."""
        own = [place for place in range(len(chat.body)) if place not in chat.context][:length]
        body = chat.body if length is None else chat.body[: max(own, default=-1) + 1]
        reply = body + (chat.ending if self._ending == "keep" else ())
        if not chat.prompt:
            raise Skip("empty_prompt")
        if len(chat.prompt) + len(reply) > self._longest:
            raise Skip("too_long")
        context = tuple(sorted(place for place in chat.context if place < len(body)))
        return Text(chat.prompt + reply, len(chat.prompt), context)


def _tokens(chats: list[Chat]) -> int:
    return sum(len(chat.prompt) + len(chat.body) for chat in chats)


def _listed(texts: Text | list[Text]) -> list[Text]:
    return texts if isinstance(texts, list) else [texts]


def _digest(text: Text) -> bytes:
    return xxh3_128_digest(np.array([*text.ids, -1, *text.context], np.int32).tobytes(), text.start)
