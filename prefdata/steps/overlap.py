"""Drop pairs that ask a test set's question, or that are near to one.

For the latter we use Tülu 3's rule (Lambert et al., arXiv 2411.15124), on words.
"""

import functools
from itertools import pairwise
from typing import NamedTuple, get_args

import numpy as np
import polars as pl
import pyarrow as pa

from prefdata.errors import require_choice
from prefdata.steps.settings import PromptMatch
from prefdata.support.spans import Ints, Spans, numbers, offsets_of, owners_of
from prefdata.support.tally import Tally
from prefdata.table.questions import hashes_of, question_hashes, shorter_questions
from prefdata.table.schema import QUESTION_AS_READ, Messages, strings
from prefdata.table.words import HAN_OR_KANA, UNSPACED

_N, _MANY_PROMPTS = 8, 16
_WORD = rf"[{HAN_OR_KANA}{UNSPACED}]|[\w--[{HAN_OR_KANA}{UNSPACED}]]+"
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Tested(NamedTuple):
    """What some test sets ask."""

    questions: list[str]
    hashes: Ints
    others: Ints  # Hashes of what else those questions may be.

    def context(self, match: PromptMatch) -> dict[str, Ints]:
        """For the steps here. A manifest describes each array by its hash."""
        require_choice("match", match, get_args(PromptMatch))
        context = {"hashes": self.hashes}
        if len(others := np.setdiff1d(self.others, self.hashes)):
            context["others"] = others
        if match == "ngrams":
            context["tests"] = np.frombuffer("\n".join(self.questions).encode(), np.uint8)
        return context


def tested_question(table: pa.Table, tests: Ints, **known: Ints) -> tuple[Ints, Ints]:
    """For each pair, the hash of a test question that it asks; and of one that it is near to.

    With none, that is 0.
    """
    same = _same_question(table, **known)
    return same, np.where(same > 0, same, _overlapped_question(table, tests))


def drop_tested(
    table: pa.Table, tally: Tally, tests: Ints | None = None, **known: Ints
) -> pa.Table:
    table = tally.drop(table, {"prompt_in_eval_set": _same_question(table, **known) > 0})
    if tests is None:
        return table
    return tally.drop(table, {"prompt_overlaps_eval_set": _overlapped_question(table, tests) > 0})


def _same_question(table: pa.Table, hashes: Ints, others: Ints | None = None) -> Ints:
    known = hashes if others is None else np.append(hashes, others)
    found = np.where(np.isin(own := question_hashes(table), known), own, 0)
    if QUESTION_AS_READ in table.column_names:
        before = numbers(table[QUESTION_AS_READ].fill_null(0))
        found = np.where(np.isin(before, known), before, found)
    shorter = shorter_questions(table)
    rows = np.repeat(list(shorter), list(map(len, shorter.values()))).astype(int)
    openings = hashes_of(each.text for own in shorter.values() for each in own)
    is_tested = np.isin(openings, hashes)
    found[rows[is_tested]] = openings[is_tested]
    return found


def _overlapped_question(table: pa.Table, tests: Ints) -> Ints:
    """One of which the pair's user turns cover over half with 8-grams."""
    prompts, index = Messages(table["prompt"]), _index(tests.tobytes())
    is_user = prompts.has_role("user")
    grams, turns, _, _ = _ngrams(strings(prompts.contents).filter(is_user))
    known = index.find(grams)
    rows, known = owners_of(prompts.sizes)[is_user][turns[known >= 0]], known[known >= 0]

    overlaps = np.zeros(len(table), np.uint64)
    for start, stop in pairwise([*np.flatnonzero(np.diff(rows, prepend=-1)), len(rows)]):
        overlaps[rows[start]] = index.one_mostly_of(np.unique(known[start:stop]))
    return overlaps


class _Index:
    """Where each 8-gram stands among the words of all test prompts."""

    def __init__(self, lines: bytes) -> None:
        self._hashes = hashes_of(questions := lines.decode().split("\n"))
        grams, _, starts, self._words = _ngrams(pl.Series(questions))
        self._grams, counts = np.unique(grams, return_counts=True)
        by_gram = starts[np.argsort(grams)].astype(np.int32)
        self._starts = Spans(by_gram, offsets_of(counts)[:-1], counts)
        self._prompt_at, self._is_stock = owners_of(self._words), counts > _MANY_PROMPTS
        gram_at = np.full(self._words.sum(), -1, np.int32)
        gram_at[starts] = np.searchsorted(self._grams, grams)
        self._of_prompts = Spans(gram_at, offsets_of(self._words)[:-1], self._words)
        self._by_stock_alone = functools.lru_cache(1 << 16)(self._covered_by)

    def find(self, grams: Ints) -> Ints:
        """Each one's number, or -1."""
        places = np.searchsorted(self._grams, grams)
        is_known = places < len(self._grams)
        is_known[is_known] = self._grams[places[is_known]] == grams[is_known]
        return np.where(is_known, places, -1)

    def one_mostly_of(self, grams: Ints) -> int:
        """A stock instruction is in every test prompt, so it is followed through them only once."""
        is_stock = self._is_stock[grams]
        found = self._by_stock_alone(grams[is_stock].tobytes())
        if not is_stock.all():
            prompts = np.unique(self._prompt_at[self._starts[grams[~is_stock]].flatten()])
            own = self._of_prompts[prompts]
            places = np.arange(own.sizes.sum()) + (own.starts - offsets_of(own.sizes)[:-1]).repeat(
                own.sizes
            )
            found = found + self._covered(places[np.isin(own.flatten(), grams)])
        return int(self._hashes[min(found)]) if found else 0

    def _covered_by(self, grams: bytes) -> list[int]:
        return self._covered(np.sort(self._starts[np.frombuffer(grams, np.int64)].flatten()))

    def _covered(self, starts: Ints) -> list[int]:
        """The first prompt, if any, of which the 8-grams at these places cover over half."""
        newly_covered = np.minimum(_N, np.diff(starts, prepend=-_N))
        prompts, owners = np.unique(self._prompt_at[starts], return_inverse=True)
        return list(prompts[2 * np.bincount(owners, newly_covered) > self._words[prompts]][:1])


_index = functools.lru_cache(maxsize=2)(_Index)


def _ngrams(texts: pl.Series) -> tuple[Ints, Ints, Ints, Ints]:
    """Each 8-gram's hash, its text and its first word's place among all; and each text's words."""
    words = texts.str.normalize("NFKC").str.to_lowercase()
    # `casefold`, which made the test prompts' keys, also changes these.
    words = words.str.replace_many(["ß", "ς"], ["ss", "σ"]).str.extract_all(_WORD)
    sizes = words.list.len().to_numpy().astype(np.int64)
    hashes, owners = words.explode().drop_nulls().hash().to_numpy(), owners_of(sizes)
    count = max(0, len(hashes) - _N + 1)
    grams = np.zeros(count, np.uint64)
    for offset in range(_N):
        grams = grams * _ODD + hashes[offset : offset + count]
    starts = np.flatnonzero(owners[:count] == owners[_N - 1 : _N - 1 + count])
    return grams[starts], owners[starts], starts, sizes
