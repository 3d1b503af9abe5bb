"""A mark is something that a reply has or lacks. These are all that a sample's replies show."""

import re
import unicodedata
from typing import NamedTuple

import numpy as np
import polars as pl

from prefdata.support.spans import Ints, Mask, numbers, offsets_of, owners_of
from prefdata.table.measures import ANSWER, CALLS, REASONING, WHOLE
from prefdata.table.phrases import TOKEN, Phrase, Place
from prefdata.table.schema import mask_of

_LONGEST, _LONGEST_GROWN = 3, 40
# A place, three tokens, a row and a side share 64 bits.
_TOKEN_BITS, _ROW_BITS = 15, 16
_MOSTLY = 0.9
_ENDS_OF_SENTENCES = frozenset(".!?。！？")

_PLACES: tuple[Place, ...] = ("has", "opens", "ends")
_VERBS = {"has": "contains", "opens": "opens with", "ends": "ends with"}
_HAS = {REASONING: "has reasoning that", CALLS: "has a tool call that"}


class Mark(NamedTuple):
    name: str  # As a measure.
    place: Place
    pattern: str
    said: str  # As in "the reply ...".
    phrase: Phrase | None = None
    written: str = ""  # The phrase, as a flag takes it.
    part: str = ANSWER

    def is_in(self, texts: pl.Series) -> Mask:
        return mask_of(texts.str.contains(self.pattern))

    @property
    def definition(self) -> str:
        return self.written or f"{self.part} ~ $${self.pattern}$$"

    def within(self, part: str) -> "Mark":
        if part not in _HAS:
            return self._replace(part=part)
        said = f"{_HAS[part]} {self.said}"
        return self._replace(name=f"{part}_{self.name}", said=said, written="", part=part)


SPACE_BEFORE = Mark("opens_space", "opens", r"(?s)\A\s+", "opens with white space")
SPACE_AFTER = Mark("ends_space", "ends", r"(?s)\s+\z", "ends with white space")
_OF_NO_TOKEN = (
    *(SPACE_BEFORE, SPACE_AFTER),
    Mark("opens_small", "opens", r"(?s)\A\s*\p{Ll}", "opens with a lower-case letter"),
    Mark("has_two_spaces", "has", r"(?s)\S  +\S", "contains two spaces in a row"),
    Mark("has_tab", "has", r"(?s)\t", "contains a tab"),
    Mark(
        "has_odd_space", "has", r"(?s)[\p{Zs}\p{Cf}--\x20]", "contains an unusual or unseen space"
    ),
    Mark("in_capitals", "has", r"(?s)\A\P{Ll}*\p{Lu}{3}\P{Ll}*\z", "is all in capitals"),
    Mark("has_return", "has", r"(?s)\r", "contains a carriage return"),
    Mark("has_blank_line", "has", r"(?s)\n\s*\n", "contains a blank line"),
)
# Neither the reasoning nor the answer holds these.
_AROUND_TAGS = (
    Mark("empty_think", "opens", r"\A\s*<think>\s*</think>", "opens with an empty <think> block"),
    Mark("space_after_think", "has", r"</think>[^\S\n]", "has a space after </think>"),
    Mark("line_after_think", "has", r"</think>\n", "has a new line after </think>"),
    Mark("gap_after_think", "has", r"</think>\n\n", "has a blank line after </think>"),
    Mark("line_in_think", "opens", r"\A\s*<think>\n", "has a new line after <think>"),
)


def mark_of(phrase: Phrase, texts: pl.Series) -> Mark:
    """It is worded as the replies mostly have it."""
    found = texts.str.extract(phrase.pattern, 0).drop_nulls().head(99).mode().sort()
    usual = " ".join(found[0].split() if len(found) else phrase.tokens)
    words = [_name_of(token) for token in phrase.tokens if token[0].isalnum()]
    name = "_".join([phrase.place, *(words[:3] or [_name_of(phrase.tokens[0])])])[:40]
    said, written = f"{_VERBS[phrase.place]} “{usual}”", f"{phrase.place}:{usual}"
    return Mark(
        name, phrase.place, phrase.pattern, said, phrase, written if usual.isprintable() else ""
    )


def _name_of(token: str) -> str:
    if token[0].isalnum():
        return re.sub(r"\W", "", token)
    return re.sub(r"\W+", "_", unicodedata.name(token[0], "sign").lower())


def grown(mark: Mark, texts: pl.Series) -> Mark:
    """With the tokens that nearly always stand beside it: the whole of a stock phrase."""
    if not (phrase := mark.phrase):
        return mark
    own, neighbour = texts.filter(mark.is_in(texts)).head(100), f"({TOKEN})"
    for onward in {"has": (True, False), "opens": (True,), "ends": (False,)}[phrase.place]:
        while len(tokens := phrase.tokens) < _LONGEST_GROWN:
            around = rf"{phrase.body}\s*{neighbour}" if onward else rf"{neighbour}\s*{phrase.body}"
            beside = own.str.extract(phrase.placed(around)).str.to_lowercase().drop_nulls()
            counts = beside.value_counts(sort=True)
            if not len(counts) or counts[0, 1] < _MOSTLY * len(own):
                break
            wider = (*tokens, counts[0, 0]) if onward else (counts[0, 0], *tokens)
            phrase = phrase._replace(tokens=wider)
    while phrase.tokens[0] in _ENDS_OF_SENTENCES - {mark.phrase.tokens[0]}:
        phrase = phrase._replace(tokens=phrase.tokens[1:])  # That belongs to what came before.
    return mark if phrase == mark.phrase else mark_of(phrase, texts)


class Candidates:
    """The marks in which at least `fewest` pairs differ.

    Entry i says that in pair `rows[i]` only one side has mark `numbers[i]`: the chosen side if
    `signs[i]` is 1. `texts` has all the chosen replies, and then all the rejected ones.
    """

    def __init__(self, texts: pl.Series, fewest: int, part: str) -> None:
        self._texts, pairs = texts, len(texts) // 2
        self._fixed = _AROUND_TAGS if part == WHOLE else _OF_NO_TOKEN
        prose = texts.str.head(0) if part == WHOLE else texts
        lists = prose.str.to_lowercase().str.extract_all(TOKEN).to_arrow()
        encoded, sizes = lists.flatten().dictionary_encode(), numbers(lists.value_lengths())
        counts = np.bincount(numbers(encoded.indices), minlength=1)
        common = np.argsort(-counts, kind="stable")[
            : min((counts >= fewest).sum(), 2**_TOKEN_BITS - 1)
        ]
        self._tokens = [None, *encoded.dictionary.take(common).to_pylist()]
        codes = np.zeros(len(counts), np.uint64)
        codes[common] = np.arange(1, len(common) + 1)
        keys, owners = _runs(codes[numbers(encoded.indices)], sizes)
        for number, mark in enumerate(self._fixed):
            own = np.flatnonzero(mark.is_in(texts))
            keys.append(np.full(len(own), _key(len(_PLACES), number), np.uint64))
            owners.append(own)
        sides, rows = np.divmod(np.concatenate(owners), max(1, pairs))
        entries = np.sort(
            np.concatenate(keys) << _ROW_BITS + 1 | (2 * rows + sides).astype(np.uint64)
        )
        entries = entries[_are_firsts(entries)]
        is_alone = _are_firsts(entries >> 1)
        is_alone[:-1] &= is_alone[1:]
        entries = entries[is_alone]
        starts = np.flatnonzero(_are_firsts(entries >> _ROW_BITS + 1))
        sizes = np.diff(starts, append=len(entries))
        self._keys = entries[starts[sizes >= fewest]] >> _ROW_BITS + 1
        entries, sizes = entries[(sizes >= fewest).repeat(sizes)], sizes[sizes >= fewest]
        self.numbers, self.offsets = owners_of(sizes), offsets_of(sizes)
        self.rows = (entries >> 1 & (2**_ROW_BITS - 1)).astype(np.int64)
        self.signs = 1.0 - 2 * (entries & 1)
        places = self._keys >> _LONGEST * _TOKEN_BITS
        self.is_at_an_end, self.is_a_phrase = places > 0, places < len(_PLACES)

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, number: int) -> Mark:
        place, key = divmod(int(self._keys[number]), 1 << _LONGEST * _TOKEN_BITS)
        if place == len(_PLACES):
            return self._fixed[key]
        codes = (key >> n * _TOKEN_BITS & (2**_TOKEN_BITS - 1) for n in range(_LONGEST))
        tokens = tuple(self._tokens[code] for code in codes if code)
        return mark_of(Phrase(_PLACES[place], tokens), self._texts)


def _key(place: int, tokens: int) -> int:
    return place << _LONGEST * _TOKEN_BITS | tokens


def _runs(codes: Ints, sizes: Ints) -> tuple[list[Ints], list[Ints]]:
    """The key of each run of one to three common tokens, and the reply that it is in."""
    owners, ends = owners_of(sizes), offsets_of(sizes)
    keys, replies = [], []
    starts, runs = np.arange(len(codes)), np.zeros(len(codes), np.uint64)
    for n in range(_LONGEST):
        inside = starts + n < ends[owners[starts] + 1]
        starts, runs = starts[inside], runs[inside]
        is_common = codes[starts + n] > 0
        runs, starts = (runs | codes[starts + n] << n * _TOKEN_BITS)[is_common], starts[is_common]
        own = owners[starts]
        for place, picked in enumerate(
            (slice(None), starts == ends[own], starts + n + 1 == ends[own + 1])
        ):
            keys.append(runs[picked] | np.uint64(_key(place, 0)))
            replies.append(own[picked])
    return keys, replies


def _are_firsts(values: Ints) -> Mask:
    """In each run of equal values."""
    firsts = np.ones(len(values), bool)
    firsts[1:] = values[1:] != values[:-1]
    return firsts
