"""Which questions some pairs ask, and how even they are in what was balanced.

A file of packs stores the former, since its tokens do not say where a question starts and ends.
"""

import base64
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from prefdata.support.spans import Floats, Ints

QUESTIONS = "prefdata.questions"  # A key of a Parquet file's metadata.


class Contents(NamedTuple):
    questions: Ints  # Distinct hashes, in order.
    # For each measure: the weight of pairs whose chosen side has more, of those with fewer, and the
    # sum of both kinds' squared weights.
    leans: Floats

    @staticmethod
    def total(parts: Iterable["Contents"]) -> "Contents":
        questions, leans = zip(Contents(np.zeros(0, "<u8"), np.zeros((0, 3))), *parts, strict=True)
        total = np.zeros((max(map(len, leans)), 3))
        for own in leans:
            total[: len(own)] += own
        return Contents(np.unique(np.concatenate(questions)), total)

    def to_json(self) -> dict[str, Any]:
        questions = base64.b64encode(self.questions.astype("<u8").tobytes()).decode()
        return {"questions": questions, "leans": self.leans.tolist()}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Contents":
        return Contents(hashes_in(stored["questions"]), np.reshape(stored["leans"], (-1, 3)))


def hashes_in(text: str | bytes) -> Ints:
    return np.frombuffer(base64.b64decode(text), "<u8")
