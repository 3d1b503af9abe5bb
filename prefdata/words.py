"""The one definition of a word, for augmentation, evaluation and reports."""

import string
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from prefdata.errors import PrefdataError, import_extra, require_choice
from prefdata.schema import WORDS, Messages, mask_of, strings, with_column
from prefdata.spans import Ints, numbers, one_array

_HAN_OR_KANA = r"\p{Han}\p{Hiragana}\p{Katakana}"
_WORD = rf"[{_HAN_OR_KANA}]|[^\s{_HAN_OR_KANA}]+"
_BEYOND_ASCII_RULES = rf"[{_HAN_OR_KANA}[\s--[:ascii:]]]"
_ROWS_IN_CACHE = 256


def count_words(texts: pa.Array | pa.ChunkedArray, counter: str = "whitespace") -> Ints:
    """Count runs between Unicode white space; each Han or kana character is a word by itself.

    `counter="nltk"` counts as LIFT does instead: NLTK's `word_tokenize`, less punctuation.
    """
    require_choice("word counter", counter, COUNTERS)
    return COUNTERS[counter](one_array(texts).cast(pa.large_string()).fill_null(""))


def with_word_counts(table: pa.Table, counter: str = "whitespace") -> pa.Table:
    for side, column in WORDS.items():
        table = with_column(table, column, count_words(Messages(table[side]).contents, counter))
    return table


def word_counts(table: pa.Table) -> tuple[Ints, Ints]:
    """The words in each row's chosen and rejected response."""
    chosen, rejected = (numbers(table[column]).astype(np.int64) for column in WORDS.values())
    return chosen, rejected


def _count_by_white_space(texts: pa.LargeStringArray) -> Ints:
    # Counting bytes is ten times as fast as the regular expression, which few rows need.
    counts, beyond_ascii = np.zeros(len(texts), np.int32), np.zeros(len(texts), bool)
    _, offset_buffer, data_buffer = texts.buffers()
    offsets = np.frombuffer(offset_buffer or bytes(8), np.int64)[texts.offset :][: len(texts) + 1]
    data = np.frombuffer(data_buffer or b"", np.uint8)
    filled = np.flatnonzero(np.diff(offsets))
    for start in range(0, len(filled), _ROWS_IN_CACHE):
        rows = filled[start : start + _ROWS_IN_CACHE]
        block = data[offsets[rows[0]] : offsets[rows[-1] + 1]]
        firsts = offsets[rows] - offsets[rows[0]]
        in_word = (block != 32) & (block - np.uint8(9) > 4)
        begins = np.empty_like(in_word)
        np.greater(in_word[1:], in_word[:-1], out=begins[1:])
        begins[firsts] = in_word[firsts]
        counts[rows] = np.add.reduceat(begins.view(np.uint8), firsts, dtype=np.int32)
        beyond_ascii[rows] = np.maximum.reduceat(block, firsts) > 127
    rows = np.flatnonzero(beyond_ascii)
    candidates = strings(texts.take(rows))
    special = mask_of(candidates.str.contains(_BEYOND_ASCII_RULES))
    counts[rows[special]] = candidates.filter(special).str.count_matches(_WORD).to_numpy()
    return counts


def _count_by_nltk(texts: pa.LargeStringArray) -> Ints:
    tokenize = import_extra("nltk", "nltk").word_tokenize
    try:
        words = (tokenize(text) for text in texts.to_pylist())
        counts = [sum(word not in string.punctuation for word in row) for row in words]
    except LookupError as error:
        raise PrefdataError(
            "NLTK's punkt data is missing. Run: python -m nltk.downloader punkt_tab"
        ) from error
    return np.array(counts, np.int32)


COUNTERS: dict[str, Callable[[pa.LargeStringArray], Ints]] = {
    "whitespace": _count_by_white_space,
    "nltk": _count_by_nltk,
}
