"""The flags of `prepare` that mend the findings, and what they would do to the sample."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl
import pyarrow as pa

from prefdata.audit.findings.marks import Mark
from prefdata.layouts.options import ReadOptions
from prefdata.steps.balance import balance_pairs, count_cells, share_cells
from prefdata.steps.clean import drop_unusable
from prefdata.steps.expressions import filter_rows, map_rows, removing, row_expression
from prefdata.steps.settings import BalanceSettings, CleanSettings
from prefdata.steps.user_measures import add_measure, parsed_measure
from prefdata.support.tally import Tally
from prefdata.table.phrases import Phrase

_COURTESY = re.compile(
    r"sure|certainly|of course|absolutely|okay|great|hello|hi|thanks?|here|好 的|当 然|當 然"
)
_END_TOKEN = re.compile(r"ends:(?:</s>|<eos>|<end_of_turn>|<[|｜]\S+[|｜]>)")


def can_be_removed(mark: Mark, answers: pl.Series) -> bool:
    """From most of the replies that have it, and with no harm to them."""
    if not (mark.written and (phrase := mark.phrase) and _is_idle(phrase, mark.written)):
        return False
    marked = answers.filter(mark.is_in(answers))
    left = pl.select(phrase.removed_from(pl.lit(marked))).to_series()
    return bool((left != marked).sum() > len(marked) / 2)


def _is_idle(phrase: Phrase, written: str) -> bool:
    if phrase.place == "has":
        return False
    if phrase.place == "ends":
        starts_a_sentence = not written.partition(":")[2][0].islower()
        is_a_sentence = phrase.is_closed and len(phrase.tokens) > 3 and starts_a_sentence
        return is_a_sentence or bool(_END_TOKEN.fullmatch(written))
    heads = (" ".join(phrase.tokens[:count]) for count in (1, 2))
    return phrase.tokens[-1] in "!！" or any(map(_COURTESY.fullmatch, heads))


def flags_of(name: str, values: Sequence[str]) -> list[str]:
    return [word for value in values for word in (name, value)]


@dataclass(frozen=True)
class Mend:
    removals: tuple[str, ...] = ()
    filters: tuple[str, ...] = ()
    marks: tuple[Mark, ...] = ()  # They become measures.
    on: tuple[str, ...] = ()  # What is balanced, apart from the marks.
    within: str | None = None

    @property
    def balanced(self) -> tuple[str, ...]:
        return (*self.on, *(mark.name for mark in self.marks))

    def flags(self) -> list[str]:
        """Those that come before any method."""
        return [
            *flags_of("--remove", self.removals),
            *flags_of("--filter", self.filters),
            *flags_of("--measure", [f"{mark.name}={mark.definition}" for mark in self.marks]),
        ]

    def selected(self, table: pa.Table, options: ReadOptions) -> pa.Table:
        """By the steps that `prepare` would run, in its order, up to balancing."""
        tally = Tally("")
        for phrase in self.removals:
            table = map_rows(
                table,
                tally,
                expressions=removing(phrase),
                word_counter=options.word_counter,
                reading=options,
            )
        for condition in self.filters:
            table = filter_rows(table, tally, condition=row_expression(condition))
        if self.removals:
            table = drop_unusable(table, tally, CleanSettings(keep_equal_scores=True))
        return table

    def evened(self, table: pa.Table) -> pa.Table:
        for mark in self.marks:
            parsed = parsed_measure(mark.name, mark.definition)
            table = add_measure(table, Tally(""), measure=mark.name, expressions=parsed)
        if not (self.balanced and len(table)):
            return table
        settings = BalanceSettings(on=self.balanced, within=self.within)
        (share,) = share_cells([count_cells(table, settings)], settings)
        return balance_pairs(table, Tally(""), settings, **share)
