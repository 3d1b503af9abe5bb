"""Notice an English length instruction in data that is not English."""

import re

import polars as pl
import pyarrow as pa

from prefdata.support.spans import Mask
from prefdata.support.tally import Tally
from prefdata.table.conversation import DIRECTIONS, Wording
from prefdata.table.schema import Messages, strings

_ENGLISH_WORDING = re.compile(r"\{direction\}|\bwords?\b")
# Common in English, and rare in other languages of the Latin alphabet.
_ENGLISH = r"(?i-u:\b(?:the|and|you|your|that|this|with|are|what|how|it|can|have|not|from)\b)"
_CHARACTERS_READ = 300
_FEWEST_WORDS = 12


def count_other_languages(table: pa.Table, among: Mask, wording: Wording, tally: Tally) -> None:
    """Count the pairs that are clearly not English, if the wording is. Code is neither."""
    texts = [wording] if isinstance(wording, str) else [wording[each] for each in DIRECTIONS]
    if not any(map(_ENGLISH_WORDING.search, texts)):
        return
    parts = (
        Messages(table["prompt"]).user_turn(last=True),
        Messages(table["chosen"]).turn("assistant", last=True),
    )
    asked, answered = (strings(part).filter(among) for part in parts)
    sample = asked.str.head(_CHARACTERS_READ) + " " + answered.str.tail(_CHARACTERS_READ)
    doubtful = sample.filter(
        ~sample.str.contains(_ENGLISH) | sample.str.contains(r"[^\x00-\u024f]{4}")
    )

    def count(pattern: str) -> pl.Series:
        return doubtful.str.count_matches(pattern)

    # One Han character does the work of about three letters.
    other_script = 3 * count(r"[\p{L}--\p{Latin}]") > count(r"\p{Latin}")
    words = count(r"(?:^| )\p{L}{2,}\b")
    is_prose = (words >= _FEWEST_WORDS) & (3 * words > 2 * count(r"\S+"))
    foreign = other_script | (is_prose & (count(_ENGLISH) == 0))
    tally.count("figures", "not_in_english", foreign.sum())
