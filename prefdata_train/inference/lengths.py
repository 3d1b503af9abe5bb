"""Take a saved fit on length off the scores, or gather what makes one."""

import msgspec
import numpy as np
import pyarrow as pa

from prefdata.errors import require
from prefdata.formats.length_fit import LengthFit
from prefdata.formats.packs import SIDES
from prefdata.support.spans import Floats, Ints
from prefdata.support.storage import Location
from prefdata.table.conversation import from_stored
from prefdata.table.measures import with_word_counts, word_counts
from prefdata.table.questions import hashes_of
from prefdata.table.schema import messages_column
from prefdata_train.inference.inputs import Row
from prefdata_train.inference.loading import weights_hash
from prefdata_train.inference.settings import ScoreSettings


class Lengths:
    def __init__(self, settings: ScoreSettings, *, is_loaded: bool) -> None:
        self._name = settings.shown_name
        self._weights = None if is_loaded else weights_hash(settings.model)
        self._seen: list[tuple[Ints, Ints, Floats]] = []  # Prompts, words and scores.
        self.fit = LengthFit.read(settings.length_fit) if settings.length_fit else None
        if self.fit and self.fit.weights and self._weights:
            require(
                self.fit.weights == self._weights,
                f"{settings.length_fit} was fitted to other weights, those of {self.fit.model}. "
                "Make a fit for this model with --save-length-fit.",
            )

    def apply_to(self, rows: list[Row], results: list[Row]) -> None:
        """Changes the results in place."""
        for side in SIDES:
            column = f"{side}_score"
            scored = [n for n, result in enumerate(results) if result[column] is not None]
            replies = messages_column([tuple(map(from_stored, rows[n][side])) for n in scored])
            words = word_counts(with_word_counts(pa.table(dict.fromkeys(SIDES, replies))))[0]
            scores = np.array([results[n][column] for n in scored])
            if self.fit:
                for n, score in zip(scored, (scores - self.fit.at(words)).tolist(), strict=True):
                    results[n][column] = score
            else:
                name = "prompt" if side == "chosen" else "rejected_prompt"
                prompts = hashes_of(repr(rows[n][name]) for n in scored)
                self._seen.append((prompts, words, scores))

    def forget(self) -> None:
        self._seen.clear()

    def save(self, target: Location) -> None:
        prompts, words, scores = map(np.concatenate, zip(*self._seen, strict=True))
        fit = LengthFit.of(prompts, words, scores, self._name, self._weights)
        target.write_bytes(msgspec.json.encode(fit))
