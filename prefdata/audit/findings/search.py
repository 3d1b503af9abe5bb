"""What gives the labels of one table away: junk, and then length, styles and shortcuts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from prefdata.audit.advice import Figures, Lean, leans_in, scorers_of
from prefdata.audit.findings.examples import examples_of
from prefdata.audit.findings.finding import Finding, Kind, Remedy
from prefdata.audit.findings.junk import Junk, junk_in
from prefdata.audit.findings.marks import SPACE_AFTER, SPACE_BEFORE, Mark
from prefdata.audit.findings.shortcuts import Fit
from prefdata.formats.packs import SIDES
from prefdata.steps.clean import trimmed_ends
from prefdata.support.spans import Floats
from prefdata.table.conversation import LENGTHS
from prefdata.table.measures import gaps_of

_ONE_SIDED = 0.9
_NIL = 0.02  # Of the labels.
UNDECIDED: Remedy = {"sentence": "", "flags": []}


@dataclass(frozen=True)
class Terms:
    """What a search must know beside the pairs."""

    figures_of: Callable[[pa.Table], Figures]  # As `inspect` has them, of length and style.
    is_cut: bool = False  # By POET, which makes lengths equal and leaves one side with no end.
    may_be_parted: bool = True  # Whether a split is still to come that could part near duplicates.


class Search:
    def __init__(self, table: pa.Table, terms: Terms, whole: Figures | None = None) -> None:
        """`whole` has the figures of all the pairs, of which the table is a sample."""
        self.table, self._terms = table, terms
        self._scale = whole["pairs"] / len(table) if whole else 1.0
        self.junk = list(junk_in(table, ["is_cut_off"] * terms.is_cut))
        is_junk = np.any(
            [np.zeros(len(table), bool), *(j.sides.any(axis=0) for j in self.junk if j.is_rare)],
            axis=0,
        )
        # Junk is short or long for reasons of its own, and would feign a bias or hide one.
        self.fair = table.filter(~is_junk) if 0 < is_junk.sum() < len(table) else table
        is_whole = whole is not None and self.fair is table
        self.figures = whole if whole and is_whole else terms.figures_of(self.fair)
        self._of_figures = 1.0 if is_whole else self._scale
        no_styles = (*LENGTHS, "tokens", *scorers_of(whole or self.figures))
        self._styles = [name for name in self.figures["measures"] if name not in no_styles]
        self.fit = Fit(self.fair, self._styles)
        ends = zip((SPACE_BEFORE, SPACE_AFTER), trimmed_ends(self.fair), strict=True)
        gaps = ((mark, self.fit.gaps_in(has.ravel())) for mark, has in ends)
        # What cleaning has removed is left out of the fit, where it would hide all that stays.
        self.trimmed = {mark: own for mark, own in gaps if self.fit.passes(own)}
        self.marks = self.fit.find_marks(with_closers=not terms.is_cut)
        self._sways = self.fit.sways()
        self.leans = [
            e
            for e in leans_in(self.figures)
            if not (terms.is_cut and e.measure in ("words", "answer_words"))
        ]

    def predictable(self, marks: tuple[Mark, ...] = ()) -> float:
        """The share of held-out labels that all that was found predicts, and these marks."""
        fit = self.fit if self.fair is self.table else Fit(self.table, self._styles)
        others = [np.subtract(*junk.sides.astype(float)) for junk in self.junk]
        others += [fit.gaps_in(has.ravel()) for has in trimmed_ends(self.table) if self.trimmed]
        new = (
            mark for mark in dict.fromkeys([*self.marks, *marks]) if mark.name not in fit.features
        )
        return fit.accuracy(*others, *map(fit.gaps_of, new))

    def findings(self) -> Iterator[tuple[Junk | Lean | Mark, Finding]]:
        yield from ((junk, self._of_junk(junk)) for junk in self.junk)
        yield from ((lean, self._of_a_lean(lean)) for lean in self.leans)
        for mark in self.marks:
            yield mark, self._of_a_mark(mark, self.fit.features[mark.name], self._sways[mark.name])
        for mark, gaps in self.trimmed.items():
            yield mark, self._of_a_mark(mark, gaps, abs(gaps.mean()))

    def is_one_sided(self, mark: Mark) -> bool:
        return _lean_of(self.fit.features[mark.name])[1] >= _ONE_SIDED

    def _of_junk(self, junk: Junk) -> Finding:
        rows, (chosen, rejected) = np.asarray(junk.sides.any(axis=0)), map(self._count, junk.sides)
        sentence = (
            f"{self._about(rows)} pairs {junk.said}. It is the chosen reply in {chosen:,}, and the "
            f"rejected one in {rejected:,}."
        )
        # To prefer junk is worse than to reject it.
        severity = float(junk.sides[0].mean() * 2 + junk.sides[1].mean())
        examples = examples_of(self.table, rows, ~junk.sides[0], junk.pattern)
        return finding("junk", sentence, self._count(rows), rows.mean(), severity, examples)

    def _of_a_lean(self, lean: Lean) -> Finding:
        is_length, sentence = lean.measure in LENGTHS, lean.sentence
        sway = abs(self._sways["words" if is_length else lean.measure])
        if is_length and lean.is_overall and sway < _NIL:
            sentence += " But length has no effect of its own once the other findings are held."
        gaps = gaps_of(self.fair, [lean.measure])[lean.measure] * lean.way
        rows = gaps >= np.quantile(gaps[gaps > 0], 0.5) if (gaps > 0).any() else gaps > 0
        pairs, severity = (
            round(lean.pairs * self._of_figures),
            max(sway, _NIL * (not lean.is_overall)),
        )
        kind: Kind = "length" if is_length else "style"
        return finding(kind, sentence, pairs, lean.level, severity, examples_of(self.fair, rows))

    def _of_a_mark(self, mark: Mark, gaps: Floats, sway: float) -> Finding:
        way, level = _lean_of(gaps)
        side, other = SIDES[::way]
        sentence = (
            f"In {self._about(gaps == way)} pairs only the {side} reply {mark.said}, "
            f"and in {self._count(gaps == -way):,} only the {other} one."
        )
        examples = examples_of(self.fair, gaps == way, gaps < 0, mark.pattern, mark.part)
        for example in examples if mark in self.trimmed else ():
            text = example[side]  # It is shown with one space, as cleaning has taken its own.
            is_before = mark == SPACE_BEFORE
            example[side] = f" {text}" if is_before else f"{text} "
            example["mark"] = [0, 1] if is_before else [len(text), len(text) + 1]
        return finding("shortcut", sentence, self._count(gaps != 0), level, abs(sway), examples)

    def _count(self, rows: Any) -> int:
        return round(int(rows.sum()) * self._scale)

    def _about(self, rows: Any) -> str:
        return "about " * (self._scale > 1) + f"{self._count(rows):,}"


def finding(
    kind: Kind,
    sentence: str,
    pairs: int,
    level: float,
    severity: float,
    examples: list[dict[str, Any]],
    remedy: Remedy = UNDECIDED,
) -> Finding:
    return Finding(
        kind=kind,
        sentence=sentence[0].upper() + sentence[1:],
        pairs=pairs,
        level=round(float(level), 6),
        severity=round(min(1.0, float(severity)), 4),
        examples=examples,
        remedy=remedy,
    )


def _lean_of(gaps: Floats) -> tuple[int, float]:
    """The side that has it more often, as 1 for the chosen; and its share of those that differ."""
    way = 1 if gaps.sum() > 0 else -1
    return way, float((gaps == way).sum() / max(1, np.count_nonzero(gaps)))
