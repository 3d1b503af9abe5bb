import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefdata.table.words import count_words
from tests.support import words_in


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("", 0),
        (" \n", 0),
        ("it's well-known, OK?", 3),
        ("a\xa0b\u3000c", 3),
        ("GPT是模型。", 5),
        ("ひらカナ", 4),
        ("한국어 말", 2),
    ],
)
def test_worked_examples(text, count):
    assert count_words(pa.array([text])).tolist() == [count]


@given(
    st.lists(st.text("ab. \n\t\x0b\x1c\x85\xa0\u2009\u200bé’你のカ🙂", max_size=150), max_size=12),
    st.integers(0, 3),
)
def test_any_slice_of_any_texts(texts, start):
    assert count_words(pa.array(texts, pa.string())[start:]).tolist() == list(
        map(words_in, texts[start:])
    )


def test_texts_longer_than_a_block():
    texts = ["ab c " * 40_001, "é " * 70_000 + "你好", "x"]
    assert count_words(pa.array(texts)).tolist() == [80_002, 70_002, 1]
