"""Seeded fuzzing of the parsers written here, against the standard library's."""

import contextlib
import csv
import io
import json
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import prefdata
from prefdata.io.delimited import delimited_rows
from prefdata.io.json_text import json_rows
from prefdata.io.rows import TEXT_ROWS
from prefdata.io.values import decoded
from prefdata.layouts.options import ReadOptions
from prefdata.reading import columnar
from prefdata.recognition.survey import survey
from tests.sources.support import both_ways
from tests.sources.test_advice import REFUSALS, WARNINGS
from tests.sources.test_formats import FILES
from tests.sources.test_known_sets import SETS
from tests.sources.test_layouts import ONE_PAIR
from tests.support import assistant, user

TEXT = st.text(st.sampled_from("ab ,;\t\"'\\\n{}[]:é你\u2028"), max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.just(1.5) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


def in_blocks(data, size):
    return iter([data[start : start + size] for start in range(0, len(data), size)])


@given(
    st.lists(st.fixed_dictionaries({"a": VALUES}), min_size=2, max_size=5),
    st.integers(1, 9),
    st.sampled_from([0, 1, 2]),
)
def test_json_is_cut_into_the_same_rows_wherever_blocks_end(rows, size, style):
    lines = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    data = [lines, json.dumps(rows, ensure_ascii=False), json.dumps(rows, indent=1)][style].encode()
    assert [json.loads(raw) for _, raw in json_rows(data, in_blocks(data, size))] == rows


@given(
    st.lists(st.tuples(TEXT.map("x{}".format), TEXT), min_size=1, max_size=5),
    st.integers(1, 9),
    st.sampled_from(",;\t|"),
)
def test_csv_cells_survive_wherever_blocks_end(rows, size, delimiter):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([("p", "q"), *rows])
    data = buffer.getvalue().encode()
    found = delimited_rows(
        data, in_blocks(data, size), lambda names: names == ("p", "q"), Counter()
    )
    assert [tuple(json.loads(raw).values()) for _, raw in found] == rows


@given(st.lists(TEXT | st.dictionaries(TEXT, VALUES, max_size=3), min_size=1, max_size=4))
def test_saved_lists_are_decoded(items):
    for text in (json.dumps(items), repr(items), str(np.array(items, object))):
        assert decoded(text, "cell") == items


@pytest.mark.slow
def test_damaged_files_give_pairs_or_a_clear_error(tmp_path):
    rng, outcomes = random.Random(0), Counter()
    seeds = [c if isinstance(c, bytes) else c.encode() for c in FILES.values()]
    for _ in range(400):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.choice([0, 1, 1, 8, 999])] = rng.choice(
                [b"", b'"', b"\n", b"[", b"}", b",", b"\0", b"\xff", b"\\"]
            )
        (tmp_path / "input").write_bytes(data)
        try:
            prefdata.read(tmp_path / "input", on_bad_row=rng.choice(["stop", "skip"])).counts()
            outcomes["read"] += 1
        except prefdata.PrefdataError as error:
            assert "input" in str(error)
            outcomes["refused"] += 1
    assert min(outcomes["read"], outcomes["refused"]) > 40


def mutated(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.75:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value = value.copy()
        if rng.random() < 0.2:
            del value[key]
        else:
            value[key] = mutated(value[key], rng)
        return value
    oddities = [
        None,
        "",
        3,
        2.5,
        True,
        [],
        {},
        [[]],
        [None],
        {"x": 1},
        "[",
        '["a"]',
        [user("u")],
        [assistant("a")] * 2,
    ]
    return rng.choice([*oddities, "Human: a\n\nAssistant: b", [value, value]])


@pytest.mark.slow
@pytest.mark.parametrize("name", ONE_PAIR)
def test_odd_values_in_any_layout_give_pairs_or_a_reason(name):
    rng, good = random.Random(name), ONE_PAIR[name]
    rows = [row for row in (mutated(good, rng) for _ in range(150)) if isinstance(row, dict)]
    for part in ([row] for row in rows[:8]):  # Alone, a row also decides how the file is read.
        with contextlib.suppress(prefdata.PrefdataError):
            prefdata.read(part).counts()
    options = {"layout": "ranked"} if "responses" in good or "completions" in good else {}
    try:
        (counts,) = prefdata.read([good, *rows], on_bad_row="skip", **options).counts()
    except prefdata.PrefdataError as error:
        assert "--winner-values" in str(error) or "--column" in str(error)
    else:
        assert counts["in"] == len(rows) + 1 and counts["out"] >= 1


FIRST_ROWS = {name: both_ways(row) for name, row in SETS.items()} | {
    name: case[0] for name, case in (REFUSALS | WARNINGS).items()
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FIRST_ROWS)
def test_odd_first_rows_are_surveyed_or_refused_with_a_message(name):
    rng = random.Random(name)
    for _ in range(8):
        rows = [mutated(row, rng) for row in FIRST_ROWS[name]]
        rows = [mutated(row, rng) for row in rows] if rng.random() < 0.5 else rows
        texts = [json.dumps(row).encode() for row in rows]
        batch = pa.record_batch([range(len(rows)), texts, [None] * len(rows)], schema=TEXT_ROWS)
        try:
            survey("rows", "json", batch, ReadOptions())
        except prefdata.PrefdataError as error:
            assert str(error).startswith("rows") and " row holds " in str(error)


THOUGHTS = [assistant(text) | {"reasoning_content": why} for text, why in (("a", "b"), ("c", ""))]
REGULAR = {
    name: ONE_PAIR[name]
    for name in ("strings", "explicit", "implicit", "string beside conversations")
} | {
    "reasoning": {"prompt": "q", "chosen": THOUGHTS[:1], "rejected": THOUGHTS[1:]},
    "reasoning in conversations": {
        "chosen": [user("q"), THOUGHTS[0]],
        "rejected": [user("q"), THOUGHTS[0] | {"content": "d"}],
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REGULAR)
def test_reading_by_columns_equals_reading_by_rows(name, monkeypatch):
    rng, good = (
        random.Random(name),
        REGULAR[name] | {"score_chosen": 1, "score_rejected": 1, "note": "2024-01-01"},
    )
    cases = [[good] * 12, *([good] * 12 + [mutated(good, rng)] for _ in range(25))]
    cases = [rows for rows in cases if isinstance(rows[-1], dict)]

    def results():
        pipelines = (
            prefdata.read(rows, on_bad_row="skip").clean(keep_equal_scores=n % 2)
            for n, rows in enumerate(cases)
        )
        return [pairs.collect().to_pylist() for pairs in pipelines]

    taken, pair_columns = [], columnar.pair_columns
    monkeypatch.setattr(
        columnar, "pair_columns", lambda *args: taken.append(pair_columns(*args)) or taken[-1]
    )
    by_columns = results()
    assert taken[0] is not None
    monkeypatch.setattr(columnar, "pair_columns", lambda *_: None)
    assert by_columns == results()
