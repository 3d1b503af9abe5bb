"""What a scorer gives a reply for its length alone, saved so that it can be taken off."""

from collections.abc import Mapping
from typing import Literal

import msgspec
import numpy as np

from prefdata.errors import PrefdataError, require
from prefdata.stats.lowess import lowess
from prefdata.support.spans import Floats, Ints
from prefdata.support.storage import Location, StrPath

_FEWEST_REPLIES, _FEWEST_LENGTHS = 50, 10


class LengthFit(msgspec.Struct, frozen=True, kw_only=True):
    format: Literal["prefdata-length-fit"]
    format_version: Literal[1]
    model: str
    weights: str | None  # Their hash, if the model came from files.
    replies: int
    words: list[int]
    scores: list[float]  # For each number of words, less the mean of all replies.
    slope: float  # For each word past the last.

    @staticmethod
    def of(totals: Mapping[int, Floats], model: str, weights: str | None) -> "LengthFit":
        """`totals` has, for each number of words, its replies' count and summed scores."""
        words = np.array(sorted(totals))
        counts, sums = np.reshape([totals[each] for each in words], (-1, 2)).T
        require(
            counts.sum() >= _FEWEST_REPLIES and len(words) >= _FEWEST_LENGTHS,
            f"A length fit needs {_FEWEST_REPLIES} replies of {_FEWEST_LENGTHS} lengths, and these "
            f"are {counts.sum():.0f} of {len(words)}. Score more pairs.",
        )
        fitted = lowess(words, counts, sums / counts) - sums.sum() / counts.sum()
        # Were the fit flat past its end, a policy would find that length pays again there.
        middle = min(np.searchsorted(counts.cumsum(), counts.sum() / 2), len(words) - 2)
        slope = max(0.0, (fitted[-1] - fitted[middle]) / (words[-1] - words[middle]))
        return LengthFit(
            format="prefdata-length-fit",
            format_version=1,
            model=model,
            weights=weights,
            replies=int(counts.sum()),
            words=words.tolist(),
            scores=fitted.tolist(),
            slope=float(slope),
        )

    @staticmethod
    def read(path: StrPath) -> "LengthFit":
        remedy = "Make one with `prefdata-train score --save-length-fit FILE`"
        require(Location.of(path).is_file(), f"There is no file {path}. {remedy}.")
        try:
            fit = msgspec.json.decode(Location.of(path).read_bytes(), type=LengthFit)
        except msgspec.DecodeError as error:
            raise PrefdataError(f"{path} is not a length fit ({error}). {remedy}.") from error
        is_whole = len(fit.words) == len(fit.scores) > 0 and fit.words == sorted(fit.words)
        require(is_whole, f"{path} is damaged. {remedy}.")
        return fit

    def at(self, words: Ints) -> Floats:
        beyond = (words - self.words[-1]).clip(0)
        return np.asarray(np.interp(words, self.words, self.scores) + self.slope * beyond)
