"""Marks that predict the label with length held, added one at a time to a logistic fit.

A mark enters by the score test, at 0.01 divided by the number of marks that were tried.
"""

from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
import polars as pl
import pyarrow as pa

from prefdata.audit.findings.marks import Candidates, Mark, grown
from prefdata.formats.packs import SIDES
from prefdata.stats.logistic import fit_logistic, sigmoid
from prefdata.support.spans import Floats, Mask
from prefdata.table.conversation import LENGTHS
from prefdata.table.measures import PARTS, Replies, measured
from prefdata.table.questions import question_hashes
from prefdata.table.schema import Messages, strings, weights_of

FEWEST_PAIRS, FEWEST_SHARE = 15, 0.01  # That differ in a mark.
_LEVEL, _MOST_MARKS, _FINALISTS, _FOLDS = 0.01, 5, 100, 5
_RIDGE = 0.1
_LONGER = "is longer"
_NEARLY_AS_GOOD = 0.5


class Fit:
    """The labels of some pairs, fitted on their measures' gaps, and then on marks too."""

    def __init__(self, table: pa.Table, styles: Sequence[str]) -> None:
        replies = [Replies(table[side]) for side in SIDES]
        # A cut within a character leaves U+FFFD, which no model is shown.
        self.texts = {
            part: pl.concat(strings(each.part(part)) for each in replies).str.strip_chars_end(
                "\ufffd"
            )
            for part in PARTS
        }
        self.features: dict[str, Floats] = {}
        for name, (a, b) in measured(table, [*LENGTHS, *styles]).items():
            self.features[name] = np.nan_to_num((a - b) / (np.abs(a) + np.abs(b) + 1))
        if np.array_equal(self.features["words"], self.features["answer_words"]):
            del self.features["answer_words"], self.features["reasoning_words"]
        self.features[_LONGER] = np.sign(self.features["words"])
        self._weights = weights_of(table) / weights_of(table).mean()
        # A reply that is in several pairs is one piece of evidence.
        prompts = Messages(table["prompt"]).digests()
        sides = [list(zip(prompts, Messages(table[side]).digests(), strict=True)) for side in SIDES]
        uses = Counter(each for side in sides for each in side)
        self._evidence = self._weights / [
            max(uses[a], uses[b]) for a, b in zip(*sides, strict=True)
        ]
        self._folds = question_hashes(table) % _FOLDS

    def gaps_in(self, has: Mask) -> Floats:
        """`has` follows `texts`."""
        return np.asarray(np.subtract(*has.astype(float).reshape(len(SIDES), -1)))

    def gaps_of(self, mark: Mark) -> Floats:
        return self.gaps_in(mark.is_in(self.texts[mark.part]))

    def find_marks(self, *, with_closers: bool = True) -> list[Mark]:
        marks = list[Mark]()
        for part, texts in self.texts.items():
            if (texts != "").any():
                marks += self._marks_in(part, with_closers)
        return marks

    def _marks_in(self, part: str, with_closers: bool) -> list[Mark]:
        fewest = max(FEWEST_PAIRS, int(FEWEST_SHARE * len(self._weights)))
        candidates, marks = Candidates(self.texts[part], fewest, part), list[Mark]()
        bar = _bar(len(candidates))
        is_open = np.ones(len(candidates), bool)
        while len(marks) < _MOST_MARKS and is_open.any():
            rows, signs, numbers = candidates.rows, candidates.signs, candidates.numbers
            misses, spreads, _ = fitted = self._fitted()
            pulls = np.bincount(numbers, signs * (self._evidence * misses)[rows])
            rough = is_open * pulls**2 / np.bincount(numbers, (self._evidence * spreads)[rows])
            finalists = np.argsort(-rough, kind="stable")[: min(_FINALISTS, is_open.sum())]
            # A tie goes to a phrase, and to the longer or rarer one.
            finalists = finalists[np.lexsort((finalists, candidates.is_a_phrase[finalists]))][::-1]
            gaps = np.zeros((len(finalists), len(misses)))
            for own, number in zip(gaps, finalists, strict=True):
                entries = slice(*candidates.offsets[number : number + 2])
                own[rows[entries]] = signs[entries]
            scores = self._scores(gaps, *fitted)
            if scores.max() < bar:
                break
            # Of marks that say much the same, an opener or a closer is the easier to see and mend.
            is_plainer = candidates.is_at_an_end[finalists]
            is_plainer &= scores >= max(bar, _NEARLY_AS_GOOD * scores.max())
            best = finalists[np.argmax(scores * is_plainer if is_plainer.any() else scores)]
            is_open[best] = False
            mark = candidates[best]
            if with_closers or mark.place != "ends":
                mark = grown(mark, self.texts[part]).within(part)
                while mark.name in self.features:
                    mark = mark._replace(name=f"{mark.name}_2")
                own = self.gaps_of(mark)
                if self._scores(own[None], *fitted)[0] >= bar:
                    self.features[mark.name] = own
                    marks.append(mark)
        return marks

    def passes(self, gaps: Floats) -> bool:
        """For a mark that is tried apart from the others."""
        is_common = np.count_nonzero(gaps) >= max(FEWEST_PAIRS, FEWEST_SHARE * len(gaps))
        return bool(is_common and self._scores(gaps[None], *self._fitted())[0] >= _bar(100))

    def sways(self) -> dict[str, float]:
        """For each feature, about the share of the labels that it decides. Lengths count as one."""
        gaps, effects = self._matrix(), self._effects(self._evidence[None])[0]
        names = ["words" if name in (*LENGTHS, _LONGER) else name for name in self.features]
        whole = sigmoid(gaps @ effects)
        without = {name: sigmoid(gaps @ (effects * (np.array(names) != name))) for name in names}
        return {
            name: float(2 * np.average(whole - own, weights=self._weights))
            for name, own in without.items()
        }

    def accuracy(self, *others: Floats) -> float:
        """On held-out questions, with these features too. Guessing gives a half."""
        gaps = np.column_stack([self._matrix(), *others])
        weights = self._weights * (self._folds != np.arange(_FOLDS)[:, None])
        margins = (self._effects(weights, gaps)[self._folds] * gaps).sum(axis=1)
        return max(0.5, float(np.average((np.sign(margins) + 1) / 2, weights=self._weights)))

    def _matrix(self) -> Floats:
        return np.column_stack(list(self.features.values()))

    def _effects(self, weights: Floats, gaps: Floats | None = None) -> Floats:
        own = self._matrix() if gaps is None else gaps
        uses = np.ones((len(weights), own.shape[1]), bool)
        return fit_logistic(lambda: [(own, 1.0, weights)], uses, ridge=_RIDGE, settled=1e-3)[0]

    def _fitted(self) -> tuple[Floats, Floats, Floats]:
        """How far the fit misses each label, each label's variance, and the features."""
        chances = sigmoid((gaps := self._matrix()) @ self._effects(self._evidence[None])[0])
        return 1 - chances, chances * (1 - chances) + 1e-9, gaps

    def _scores(self, gaps: Floats, misses: Floats, spreads: Floats, known: Floats) -> Floats:
        """Each row of `gaps` is tested on what the known features leave of it."""
        weighted = known.T * (self._evidence * spreads)
        ridge = _RIDGE * np.eye(known.shape[1])
        left = gaps - (known @ np.linalg.solve(weighted @ known + ridge, weighted @ gaps.T)).T
        # The fit may be wrong about its own spread, so the larger of two estimates counts.
        variance = np.max(
            [left**2 @ (self._evidence * each) for each in (spreads, misses**2)], axis=0
        )
        return np.asarray((left @ (self._evidence * misses)) ** 2 / (variance + _RIDGE))


def _bar(tried: int) -> float:
    return NormalDist().inv_cdf(_LEVEL / 2 / max(1, tried)) ** 2
