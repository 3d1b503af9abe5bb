"""What a word is, and how many each text has."""

import string
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from prefdata.errors import PrefdataError, import_extra, require_choice
from prefdata.support.spans import Ints, bytes_of, offsets_of, one_array
from prefdata.table.schema import mask_of, strings

HAN_OR_KANA = r"\p{Han}\p{Hiragana}\p{Katakana}"
# These scripts do not space their words either, which have about five letters and marks each.
UNSPACED = (
    r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\p{Tai_Tham}\p{Tai_Le}\p{Tai_Viet}"
    r"\p{New_Tai_Lue}\p{Javanese}\p{Balinese}\p{Buginese}\p{Yi}"
)
_NO_SPACES = HAN_OR_KANA + UNSPACED
_WORD = (
    rf"[{HAN_OR_KANA}]|[{UNSPACED}]{{1,5}}|[^\s\x{{1361}}{_NO_SPACES}]+"  # With Ethiopic's space.
)
_BEYOND_ASCII_RULES = rf"[{_NO_SPACES}\x{{1361}}[\s--[:ascii:]]]"
_JSON_START, _JSON_JOINT = '{"', r'":[^\s*]|[^\s],["\[{]'
_BYTES_IN_CACHE = 1 << 17


def count_words(texts: pa.Array | pa.ChunkedArray, counter: str = "whitespace") -> Ints:
    """Count runs between Unicode white space; each Han or kana character is a word by itself.

    In other scripts without spaces, such as Thai, a word is five characters. JSON counts as if it
    had its usual spaces.
    `counter="nltk"` counts as LIFT does instead: NLTK's `word_tokenize`, less punctuation.
    """
    require_choice("word counter", counter, COUNTERS)
    return COUNTERS[counter](one_array(texts).cast(pa.large_string()).fill_null(""))


def count_words_by_row(texts: pa.Array | pa.ChunkedArray, rows: pa.Table) -> Ints:
    """Each text by its row's `word_counter`, or by white space where the row names none."""
    named = rows["word_counter"] if "word_counter" in rows.column_names else pa.nulls(len(rows))
    counters = np.array([name or "whitespace" for name in named.to_pylist()], object)
    counts = np.zeros(len(rows), np.int32)
    for counter in set(counters):
        counts[counters == counter] = count_words(texts.filter(counters == counter), counter)
    return counts


def _count_by_white_space(texts: pa.LargeStringArray) -> Ints:
    # Counting bits is twenty times as fast as the regular expression, which few rows need.
    data, offsets = bytes_of(texts)
    in_word = _bits_in_words(data)
    after_word = in_word << 1
    after_word[1:] |= in_word[:-1] >> 63
    # A text's first word may seem to continue the previous text's last.
    firsts = offsets[:-1]
    continues = ((in_word & after_word)[firsts >> 6] >> (firsts & 63).astype(np.uint64)) & 1
    counts: Ints = _count_bits(in_word & ~after_word, offsets) + (continues > 0) * (
        np.diff(offsets) > 0
    )
    counts = counts.astype(np.int32)

    series = strings(texts)
    rows = np.flatnonzero(mask_of(series.str.len_chars() < series.str.len_bytes()))
    rows = rows[mask_of(series.gather(rows).str.contains(_BEYOND_ASCII_RULES))]
    counts[rows] = series.gather(rows).str.count_matches(_WORD).to_numpy()
    rows = np.flatnonzero(mask_of(series.str.contains(_JSON_START, literal=True)))
    counts[rows] += series.gather(rows).str.count_matches(_JSON_JOINT).to_numpy()
    return counts


def _bits_in_words(data: Ints) -> Ints:
    packed = np.zeros(8 * (len(data) // 64 + 1), np.uint8)
    for start in range(0, len(data), _BYTES_IN_CACHE):
        block = data[start : start + _BYTES_IN_CACHE]
        bits = np.packbits((block != 32) & (block - np.uint8(9) > 4), bitorder="little")
        packed[start // 8 : start // 8 + len(bits)] = bits
    return packed.view("<u8")


def _count_bits(bits: Ints, offsets: Ints) -> Ints:
    """How many bits are set between each offset and the next."""
    below = (np.uint64(1) << (offsets & 63).astype(np.uint64)) - np.uint64(1)
    whole = offsets_of(np.bitwise_count(bits))[offsets >> 6]
    counts: Ints = np.diff(whole + np.bitwise_count(bits[offsets >> 6] & below))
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
