"""A table of candidates as numbers, and the rule that a sample of all of them sets."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from prefdata.errors import PrefdataError
from prefdata.layouts.options import MAX_RESPONSES, ReadOptions
from prefdata.layouts.scored import TOO_MANY
from prefdata.pairing.choices import (
    Choices,
    Replies,
    best_of_each,
    choices_of,
    places_in_runs,
    run_lengths,
    scales_of,
    starts_of,
)
from prefdata.pairing.even import Prices, evenest, prices_for
from prefdata.support.draws import uniform_of_numbers
from prefdata.support.spans import Ints, Mask, numbers, one_array
from prefdata.support.tally import ROW, place_of
from prefdata.table.conversation import LENGTHS
from prefdata.table.measures import are_blank, measured, word_counts
from prefdata.table.schema import (
    CANDIDATE_IN,
    ORDER,
    PAIR_KEY,
    SCORE_LEAD,
    Messages,
    stripped,
)

# Prices are set on a sample with at least this many of each.
SAMPLED_REPLIES, SAMPLED_PROMPTS = 100_000, 5_000


@dataclass(frozen=True)
class Rule:
    options: ReadOptions
    by: tuple[str, ...]  # The scorers. With none, the data's own label decides.
    scales: tuple[float, ...] = (1.0,)
    prices: Prices | None = None

    @property
    def on(self) -> tuple[str, ...]:
        return tuple(self.options.pairing_on or LENGTHS) if self.options.pairing == "even" else ()

    @property
    def needs_a_sample(self) -> bool:
        return bool(self.on) or len(self.by) > 1

    @property
    def most(self) -> int | None:
        return self.options.pairs_per_prompt or (None if self.options.pairing == "all" else 1)

    def fitted_to(self, samples: list[str]) -> "Rule":
        """Each sample is what `Candidates.sample` gave for one bucket."""
        parts = [Replies(**np.load(io.BytesIO(base64.b64decode(each)))) for each in samples]
        groups = np.concatenate([run_lengths(part.group) for part in parts])
        replies = Replies(*map(np.concatenate, zip(*parts, strict=True)))
        replies = replies._replace(group=np.arange(len(groups)).repeat(groups))
        scales, prices = scales_of(replies), None
        if self.on:
            choices = (
                _moved(choices_of(replies.take(part), self.options, scales)[0], part.start)
                for part in replies.in_parts()
            )
            prices = prices_for(replies, choices, self.most or 1)
        return Rule(self.options, self.by, tuple(scales.tolist()), prices)

    def picks(self, replies: Replies) -> tuple[Choices, dict[str, Ints]]:
        choices, lost = choices_of(replies, self.options, np.array(self.scales))
        if self.prices:
            return evenest(replies, choices, self.prices, self.most or 1), lost
        if self.most:
            starts = starts_of(choices.group)
            choices = choices.take(best_of_each(choices.group, starts, choices.margin, self.most))
        return choices, lost


def _moved(choices: Choices, start: int) -> Choices:
    return choices._replace(better=choices.better + start, worse=choices.worse + start)


class Candidates:
    """One bucket's. `rows` has the row in the table of each of `replies`."""

    def __init__(self, table: pa.Table, rule: Rule) -> None:
        self.groups = numbers(one_array(table[PAIR_KEY]).dictionary_encode().indices)
        scores = [each[0] for each in measured(table, rule.by, ("chosen",)).values()]
        self.scores = np.column_stack(scores or [numbers(table[SCORE_LEAD])])
        for row in np.flatnonzero(np.isinf(self.scores).any(axis=1) & rule.needs_a_sample):
            raise PrefdataError(f"{place_of(table, row)}: a score is infinite. Make it a number.")
        is_scored = ~np.isnan(self.scores).any(axis=1)
        is_real = is_scored & (~are_blank(table, "chosen") | rule.options.for_scoring)
        # As in `without_blanks`. But even pairing would count on a pair that cleaning drops.
        is_usable = is_real | (is_scored & (self._count(is_real) < 2) & (not rule.on))
        self.had_a_blank = self._count(is_scored & ~is_usable) > 0
        self.sizes = self._count(is_usable)
        for row in np.flatnonzero(
            (self.sizes > MAX_RESPONSES) & (rule.options.on_bad_row == "stop")
        ):
            raise PrefdataError(
                f"{place_of(table, row)}: {TOO_MANY} to its prompt. Remove some, or pass "
                "--on-bad-row skip."
            )
        order = np.lexsort((numbers(table[ORDER]), self.groups))
        self.rows = order[(is_usable & (self.sizes >= 2) & (self.sizes <= MAX_RESPONSES))[order]]
        measures = [each[0] for each in measured(table, rule.on, ("chosen",)).values()]
        places = places_in_runs(run_lengths(numbers(table[CANDIDATE_IN])[self.rows]))
        self.replies = Replies(
            self.groups[self.rows],
            self.scores[self.rows],
            np.reshape(measures, (len(measures), len(table))).T[self.rows],
            self._texts(table)[self.rows] if rule.on else self.rows,
            numbers(table[ROW])[self.rows] * MAX_RESPONSES + places,
        )

    def sample(self, replies: float, prompts: float) -> str:
        """Whole groups, with about that many of one and no fewer of the other."""
        starts = starts_of(self.replies.group)
        share = max(replies / max(1, len(self.rows)), prompts / max(1, len(starts)))
        is_drawn = uniform_of_numbers(self.replies.key[starts]) < share
        drawn = self.replies.take(is_drawn.repeat(run_lengths(self.replies.group)))
        arrays: dict[str, Any] = drawn._asdict()
        np.savez(file := io.BytesIO(), **arrays)
        return base64.b64encode(file.getvalue()).decode()

    def _count(self, marked: Mask) -> Ints:
        """For each row, how many of its group are marked."""
        return np.asarray(np.bincount(self.groups, marked)[self.groups], np.int64)

    def _texts(self, table: pa.Table) -> Ints:
        """Only replies with as many words as another of their group's are compared."""
        cells = self.groups.astype(np.int64) << 32 | word_counts(table)[0]
        _, cell, counts = np.unique(cells, return_inverse=True, return_counts=True)
        texts, alike = np.arange(len(table)), np.flatnonzero(counts[cell] > 1)
        digests = stripped(Messages(table["chosen"].take(alike))).digests()
        texts[alike] = len(table) + numbers(
            pa.array(digests, pa.binary()).dictionary_encode().indices
        )
        return texts
