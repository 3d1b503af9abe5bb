"""Replies that went wrong as they were generated. A filter can name each, as in `chosen_loops`."""

import re
from collections.abc import Callable

import numpy as np
import polars as pl

from prefdata.support.spans import Mask
from prefdata.table.measures import Replies
from prefdata.table.schema import mask_of, strings
from prefdata.table.words import HAN_OR_KANA

_PROBE, _FEWEST_TURNS, _SHORTEST_LOOP = 24, 4, 200  # The first and the last are characters.
_LETTER = re.compile(r"[^\W\d_]")
_SENTENCE_END = r"[.!?]\s|[。！？]"
# A long last line of prose that stops at a word or a comma. A list's items often have no stop.
_MID_SENTENCE = (
    rf"(?:(?:[^\s|]+ +){{12}}\p{{Ll}}+,?|[{HAN_OR_KANA}，、]{{25}}"
    r"| (?:the|an?|of|to|and|or|with|for|that|is|are),?)\s*\z"
)
_LAST_ITEM = r"(?:\A|\n)\s*(?:[-*+•#>]|\d+[.)、])[^\n.!?。]*\s*\z"
_AN_ERROR = (
    r"(?i)\A\W*(?:[\w.]*(?:error|exception)(?: code)?\s*(?::|\d{3}\b|\]|\")|HTTP\S* [45]\d\d"
    r"|Traceback \(most|internal server error|rate limit (?:exceeded|reached)|request timed out)"
)
_LONGEST_ERROR = 300


def loops(replies: Replies) -> Mask:
    """One stretch, over and over, fills half of the answer or the last part of it."""
    return np.fromiter(map(_loops, replies.answer.to_pylist()), bool, len(replies.answer))


def _loops(text: str) -> bool:
    for end in (len(text), 3 * len(text) // 4) if len(text) >= _SHORTEST_LOOP else ():
        probe = text[end - _PROBE : end]
        period = end - _PROBE - text.rfind(probe, 0, end - 1)
        span = max(_FEWEST_TURNS * period, _SHORTEST_LOOP, (end < len(text)) * len(text) // 2)
        if span <= end and text[end - span : end - period] == text[end - span + period : end]:
            return bool(_LETTER.search(text, end - period, end))
    return False


def is_cut_off(replies: Replies) -> Mask:
    """It has whole sentences and stops within one, or within a block of code."""
    answers = strings(replies.answer)
    tails = answers.str.tail(300)
    stops_short = tails.str.contains(_MID_SENTENCE) & ~tails.str.contains(_LAST_ITEM)
    in_code = (answers.str.count_matches("```", literal=True) % 2).cast(pl.Boolean)
    in_code &= ~tails.str.contains(r"```\s*\z")
    return mask_of((stops_short & answers.str.contains(_SENTENCE_END)) | in_code)


def is_an_error(replies: Replies) -> Mask:
    """It is short, and opens as a program's message does."""
    answers = strings(replies.answer)
    return mask_of(answers.str.contains(_AN_ERROR) & (answers.str.len_chars() <= _LONGEST_ERROR))


FLAWS: dict[str, Callable[[Replies], Mask]] = {
    each.__name__: each for each in (loops, is_cut_off, is_an_error)
}
