"""Scores, and all else that is said of one reply, stay with that reply."""

import json

import pytest

import prefdata
from prefdata.cli import main
from tests.scores.made import said
from tests.support import assistant, pair, shard_pairs, user, write_jsonl

GOOD, BAD = "A good reply.", "Bad."
OBJECTS = [
    {"response": BAD, "overall_score": 2, "model": "small"},
    {"response": GOOD, "overall_score": 9, "model": "large"},
]
SIDES = {"response_a": BAD, "response_b": GOOD, "model_a": "small", "model_b": "large"}
LAYOUTS = {
    "pairs": [pair("Q", GOOD, BAD, score_chosen=9, score_rejected=2)],
    "text scores": [pair("Q", GOOD, BAD, chosen_score="9", rejected_score="2,0")],
    "metadata": [pair("Q", GOOD, BAD, metadata={"score_chosen": 9, "score_rejected": 2})],
    "lists": [pair("Q", [GOOD], [BAD], chosen_score=[9], rejected_score=[2])],
    "two scores": [{"prompt": "Q", **SIDES, "score_a": 2, "score_b": 9}],
    "winner": [{"prompt": "Q", **SIDES, "score_a": 2, "score_b": 9, "winner": "b"}],
    "objects": [{"prompt": "Q", "completions": OBJECTS}],
    "parallel": [
        {"prompt": "Q", "responses": [BAD, GOOD], "scores": [2, 9], "model": ["small", "large"]}
    ],
    "rated": [{"prompt": "Q", **each} for each in OBJECTS],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_keeps_both_scores(layout):
    columns = {"score": "overall_score"} if layout == "rated" else {}
    has_candidates = layout in ("objects", "parallel", "rated")
    for pairing in (None, "even")[: 1 + has_candidates]:
        pairs = prefdata.read(LAYOUTS[layout], columns=columns, pairing=pairing)
        (row,) = pairs.weight("ABS(chosen_score - rejected_score)")
        assert (said(row, "chosen"), row["chosen_score"], row["rejected_score"]) == (GOOD, 9, 2)
        assert row["weight"] == 7
        if "small" in json.dumps(LAYOUTS[layout]):
            assert (row["chosen_model"], row["rejected_model"]) == ("large", "small")


def test_a_rank_is_a_score_below_zero_and_an_order_is_none():
    row = {"prompt": "Q", "responses": [BAD, GOOD]}
    (ranked,) = prefdata.read([row | {"ranks": [2, 1]}])
    assert (ranked["chosen_score"], ranked["rejected_score"]) == (-1, -2)
    assert "chosen_score" not in prefdata.read([row], layout="ranked").columns


def test_columns_of_the_row_are_not_taken_for_a_replys():
    own = {"chosen_model": "x", "rejected_model": "y", "chosen_score": "mine"}
    rows = [
        {"prompt": "Q", "responses": [BAD, GOOD], "scores": [2, 9], "tags": ["a", "b"], **own},
        {"prompt": "R", "responses": [BAD, GOOD], "scores": [2, 9], "tags": ["a"], **own},
    ]
    first, _ = prefdata.read(rows, pairing="even")
    assert (first["chosen_model"], first["rejected_model"]) == ("x", "y")
    assert first["source_chosen_score"] == "mine" and "chosen_tags" not in first


def test_a_map_of_the_source_columns_changes_the_scores():
    (row,) = prefdata.read(LAYOUTS["pairs"]).map(score_rejected="score_rejected + 1")
    assert row["rejected_score"] == 3
    assert len(prefdata.read(LAYOUTS["pairs"]).map(chosen_score="rejected_score").clean()) == 0


@pytest.mark.slow
def test_the_manuals_weight_on_ultrafeedback(real_data, toy_tokenizer, tmp_path):
    data, weight = (
        real_data / "pairs/ultrafeedback_flat.jsonl.gz",
        "ABS(chosen_score - rejected_score)",
    )
    flags = ["--weight", weight, "--tokenizer", toy_tokenizer, "--out", tmp_path / "out"]
    assert main(list(map(str, ["prepare", data, *flags]))) == 0
    gaps = {
        row["id"]: abs(row["metadata"]["score_chosen"] - row["metadata"]["score_rejected"])
        for row in prefdata.read(data).clean()
    }
    rows = shard_pairs(prefdata.open_shards(tmp_path / "out"))
    assert len(rows) > 100 and all(row["weight"] == gaps[row["id"]] for row in rows)


def test_what_was_dropped_comes_with_its_text(toy_tokenizer, tmp_path):
    tie = {"prompt": "Tied?", "response_a": "One.", "response_b": "Two.", "winner": "tie"}
    files = [
        write_jsonl(
            tmp_path / "pairs.jsonl", [pair(), pair("Same?", "A", "A"), pair("Long?", "a " * 99)]
        ),
        write_jsonl(tmp_path / "votes.jsonl", [tie]),
    ]
    tokens = prefdata.read(files).clean().tokenize(toy_tokenizer, max_length=90)
    dropped = {row["reason"]: row for row in tokens.dropped().to_pylist()}
    assert json.loads(dropped["tie"]["text"]) == tie
    assert dropped["identical_responses"]["prompt"] == [user("Same?")]
    assert dropped["too_long"]["rejected"] == [assistant("No.")]
    stored = [
        row for part in tokens.pack().write(tmp_path / "out").dropped() for row in part.to_pylist()
    ]
    assert dropped["identical_responses"] in stored
