"""What a scorer gives a reply for its length alone, saved so that it can be taken off."""

from typing import Literal

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from prefdata.errors import PrefdataError, require
from prefdata.support.spans import Floats, Ints
from prefdata.support.storage import Location, StrPath

FEWEST_REPLIES, _REPLIES_A_KNOT, _MOST_KNOTS = 50, 200, 6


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
    def of(
        prompts: Ints, words: Ints, scores: Floats, model: str, weights: str | None = None
    ) -> "LengthFit":
        """A broken line in the logarithm of the words, fitted to replies that share a prompt.

        Only those compete. A fit across prompts would also learn which prompts score high, and
        can leave a scorer fonder of length than it was.
        """
        _, prompts, sizes = np.unique(prompts, return_inverse=True, return_counts=True)

        def centred(values: Floats) -> Floats:
            return np.asarray(values - (np.bincount(prompts, values) / sizes)[prompts])

        telling = words[np.abs(centred(words.astype(float))) > 0] if len(words) else words
        require(
            len(telling) >= FEWEST_REPLIES,
            f"A length fit needs {FEWEST_REPLIES} replies that differ in length from others to "
            f"their prompt, and these have {len(telling)}. Score more pairs.",
        )
        shares = np.linspace(0, 1, min(_MOST_KNOTS, 2 + len(telling) // _REPLIES_A_KNOT))
        knots = np.unique(np.quantile(telling, shares, method="nearest"))
        basis = np.array([_line(words, knots, each) for each in np.eye(len(knots))])
        fitted = np.linalg.lstsq(np.transpose([*map(centred, basis)]), centred(scores), 1e-8)[0]
        fitted -= (fitted @ basis).mean()
        # Were the fit flat past its end, a policy would find that length pays again there.
        middle = (len(knots) - 1) // 2
        slope = max(0.0, (fitted[-1] - fitted[middle]) / (knots[-1] - knots[middle]))
        return LengthFit(
            format="prefdata-length-fit",
            format_version=1,
            model=model,
            weights=weights,
            replies=len(telling),
            words=knots.tolist(),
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
        return np.asarray(_line(words, self.words, self.scores) + self.slope * beyond)


def _line(words: Ints, knots: ArrayLike, heights: ArrayLike) -> Floats:
    return np.asarray(np.interp(np.log1p(words), np.log1p(knots), np.asarray(heights)))
