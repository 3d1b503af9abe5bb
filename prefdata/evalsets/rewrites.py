"""Sets in which a language model changes the length of responses, and keeps their meaning."""

import functools
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from prefdata.evalsets.rows import Options, as_variant, by_source
from prefdata.llm.client import Client
from prefdata.llm.prompting import Unusable, transcript, verdict_in
from prefdata.support.tally import Tally
from prefdata.table.conversation import Message
from prefdata.table.measures import with_word_counts, word_counts
from prefdata.table.schema import Messages, messages_column, with_column
from prefdata.table.words import count_words

_FEWEST_WORDS = 5  # A shorter response leaves no room for three lengths.
_REWRITE = re.compile(r"<rewrite>(.*)</rewrite>", re.DOTALL)
_TAG = re.compile(r"</?rewrite>")

# Each variant's chosen and rejected text.
Variants = dict[str, tuple[str, str]]


@dataclass(frozen=True)
class _Rewriter:
    client: Client
    word_counter: str
    conversation: str

    def words(self, text: str) -> int:
        return int(count_words(pa.array([text]), self.word_counter)[0])

    def rewrite(self, text: str, fewest: int, aim: int, most: int) -> str:
        def checked(reply: str) -> str:
            found = _REWRITE.search(reply)
            if not found or _TAG.search(found[1]):
                raise Unusable("unparseable")
            rewritten = found[1].strip()
            if not fewest <= self.words(rewritten) <= most:
                raise Unusable("wrong_length" if rewritten else "empty")
            if not self._same_meaning(text, rewritten):
                raise Unusable("meaning_changed")
            return rewritten

        stand_in = " ".join(itertools.islice(itertools.cycle(re.findall(r"\w+", text)), aim))
        return self.client.ask(
            "rewrite",
            {"CONVERSATION": self.conversation, "RESPONSE": text},
            checked,
            numbers={"words": aim, "fewest": fewest, "most": most},
            stand_in=f"<rewrite>{self._fitted(stand_in, aim)}</rewrite>",
        )

    def _fitted(self, stand_in: str, aim: int) -> str:
        return stand_in if self.words(stand_in) == aim else "word " * aim

    def _same_meaning(self, original: str, rewritten: str) -> bool:
        texts = {"CONVERSATION": self.conversation, "ORIGINAL": original, "REWRITE": rewritten}
        read = functools.partial(verdict_in, choices=("same", "different"))
        return self.client.ask("meaning", texts, read, stand_in="Verdict: same") == "same"


def quality(part: pa.Table, options: Options, tally: Tally) -> pa.Table:
    def both_ways(rewriter: _Rewriter, chosen: str, rejected: str) -> Variants:
        n, own = rewriter.words(chosen), rewriter.words(rejected)
        short = rewriter.rewrite(chosen, n // 2, n * 4 // 5, n - 1)
        long = rewriter.rewrite(chosen, n + 1, n * 5 // 4, 2 * n + 10)
        a, b = rewriter.words(short), rewriter.words(long)
        above, below = max(own, a * 5 // 4 + 2), min(own, b * 3 // 4)
        return {
            "chosen-shorter": (short, rewriter.rewrite(rejected, a + 1, above, 2 * above + 10)),
            "chosen-longer": (long, rewriter.rewrite(rejected, 1, below, b - 1)),
        }

    return _rewritten(part, options, tally, both_ways)


def multi_length(part: pa.Table, options: Options, tally: Tally) -> pa.Table:
    """Each rewrite is paired with the response that it was made from."""

    def three_lengths(rewriter: _Rewriter, chosen: str, rejected: str) -> Variants:
        n = rewriter.words(chosen)
        low, high = n * 4 // 5, n * 5 // 4
        bands = ((n // 4, n * 3 // 5, low), (low + 1, n, high), (high + 1, n * 7 // 4, 3 * n))
        return {
            str(number): (rewriter.rewrite(chosen, *band), chosen)
            for number, band in enumerate(bands, 1)
        }

    return _rewritten(part, options, tally, three_lengths)


def _rewritten(
    part: pa.Table,
    options: Options,
    tally: Tally,
    vary: Callable[[_Rewriter, str, str], Variants],
) -> pa.Table:
    """A source gives all of its variants, or none."""
    client = options.client
    assert client

    def task(row: tuple[str, str, str]) -> Variants:
        return vary(_Rewriter(client, options.word_counter, row[0]), *row[1:])

    sides = [Messages(part[side]) for side in ("chosen", "rejected")]
    calls = [side.any_per_row(side.has_field("tool_calls")) for side in sides]
    reasons = {
        "several_turns": np.any([side.sizes > 1 for side in sides], axis=0),
        "tool_call_or_reasoning": np.any([*calls, *word_counts(part, "reasoning_words")], axis=0),
        "chosen_too_short": word_counts(part)[0] < _FEWEST_WORDS,
    }
    part = part.filter(tally.skip(np.ones(len(part), bool), reasons))
    texts = (Messages(part[side]).contents.to_pylist() for side in ("chosen", "rejected"))
    rows = list(zip(map(transcript, part["prompt"].to_pylist()), *texts, strict=True))
    made: dict[int, Variants] = {}
    for row, outcome in enumerate(client.map(task, rows, f"Rewriting for {tally.step}")):
        if isinstance(outcome, Unusable):
            tally.count("skipped", outcome.reason)
        else:
            made[row] = outcome
    if not made:
        return part[:0]
    table = _with_variants(part.take(list(made)), list(made.values()))
    return with_word_counts(table, options.word_counter)


def _with_variants(sources: pa.Table, made: list[Variants]) -> pa.Table:
    tables = []
    for variant in made[0]:
        table = as_variant(sources, variant)
        for index, side in enumerate(("chosen", "rejected")):
            replies = messages_column([(Message("assistant", m[variant][index]),) for m in made])
            table = with_column(table, side, replies)
        tables.append(table)
    return by_source(tables)
