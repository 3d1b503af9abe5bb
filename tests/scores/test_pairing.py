"""Even pairing, and the other rules for several replies to a prompt."""

import json
from itertools import permutations

import numpy as np
import polars as pl
import pytest

import prefdata
from prefdata import PrefdataError
from prefdata.cli import main
from prefdata.stop_term import treats_length
from tests.scores.made import lean, margin, rated, said, samples
from tests.support import assistant, drops, folder_hashes, pair, texts, user, write_jsonl

SCORE = {"score": "score"}


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("most", [None, 3])
@pytest.mark.parametrize("form", [list, rated])
def test_length_no_longer_predicts_the_label(form, most, whole):
    rows = samples(whole=whole)
    given = {"columns": SCORE if form is rated else {}, "pairs_per_prompt": most}
    usual, even = (list(prefdata.read(form(rows), pairing=p, **given)) for p in (None, "even"))
    assert lean(usual)[0] > 0.75
    assert lean(even) == pytest.approx((0.5, 0), abs=0.006)
    assert len(even) == len(usual) == len({row["id"] for row in even})
    scores = {
        (row["prompt"], text): score
        for row in rows
        for text, score in zip(row["responses"], row["scores"], strict=True)
    }
    for row in even:
        better, worse = (scores[said(row, "prompt"), said(row, s)] for s in ("chosen", "rejected"))
        assert row["chosen_score"] == better > worse == row["rejected_score"]


@pytest.mark.slow
def test_the_margin_is_the_most_that_a_linear_program_allows():
    optimize, rows = pytest.importorskip("scipy.optimize"), samples(200, 4)
    options = [
        (n, s - t, np.sign(a - b), (a - b) / (a + b + 1))
        for n, row in enumerate(rows)
        for sizes in [[len(text.split()) for text in row["responses"]]]
        for (s, a), (t, b) in permutations(zip(row["scores"], sizes, strict=True), 2)
        if s > t
    ]
    prompts, margins, signs, gaps = np.array(options).T
    equations = [*(prompts == n for n in range(len(rows))), signs, gaps]
    best = -optimize.linprog(-margins, A_eq=equations, b_eq=[1] * len(rows) + [0, 0]).fun
    assert margin(prefdata.read(rows, pairing="even")) == pytest.approx(best / len(rows), rel=0.01)


@pytest.mark.slow
def test_on_a_real_judges_scores(real_data):
    chance = pl.col("score__gpt4_turbo_p_beats_gpt35").clip(1e-9, 1 - 1e-9)
    rows = pl.read_parquet(real_data / "scored/tulu_best_of_16.parquet")
    rows = rows.select("prompt", "response", score=(chance / (1 - chance)).log())
    usual, even = (list(prefdata.read(rows, columns=SCORE, pairing=p)) for p in (None, "even"))
    assert len(even) == len(usual) == 798
    assert lean(even)[0] == pytest.approx(0.5, abs=0.01) and lean(usual)[0] > 0.65
    assert margin(even) >= 0.97 * margin(usual)


def test_prompts_with_many_replies():
    even = list(prefdata.read(samples(200, 40), pairing="even"))
    assert len(even) == 200 and lean(even) == pytest.approx((0.5, 0), abs=0.01)


@pytest.mark.slow
def test_prices_from_a_sample_hold_for_the_other_prompts(monkeypatch):
    monkeypatch.setattr("prefdata.engine.pairing.SAMPLED_REPLIES", 0)
    even = list(prefdata.read(samples(15_000, 4), pairing="even"))
    assert len(even) == 15_000 and lean(even) == pytest.approx((0.5, 0), abs=0.015)


def test_out_of_reach_it_says_how_near_it_came(warned):
    rows = samples(100)
    rows += [
        {"prompt": f"P{n}", "responses": ["a b c d", "a"], "scores": [2, 1]} for n in range(300)
    ]
    even = list(prefdata.read(rows, pairing="even"))
    can_be_shorter = sum(
        any(s > t and len(a.split()) < len(b.split()) for (s, a), (t, b) in permutations(own, 2))
        for own in (list(zip(r["scores"], r["responses"], strict=True)) for r in rows)
    )
    assert len(even) == 400 and lean(even)[0] == pytest.approx(1 - can_be_shorter / 400, abs=0.01)
    assert any(f"{lean(even)[0]:.1%}" in each and "add balance()" in each for each in warned)
    kept = (len(prefdata.read(rows, pairing=p).balance()) for p in ("even", None))
    assert next(kept) > 2 * next(kept)


def test_any_measure_can_be_evened(toy_tokenizer):
    rows, seen = samples(), []

    def owls(text):
        seen.append(text)
        return text.count("owls")

    even = list(prefdata.read(rows, pairing="even", pairing_on="words,owls").measure("owls", owls))
    assert sorted(seen) == sorted(text for row in rows for text in row["responses"])
    assert [lean(even)[0], lean(even, owls)[0]] == pytest.approx([0.5, 0.5], abs=0.01)
    assert all(row["rejected_owls"] == owls(said(row, "rejected")) for row in even)
    tokens = prefdata.read(rows, pairing="even", pairing_on="tokens").count_tokens(toy_tokenizer)
    gaps = [
        row["chosen_uncut_length"] - row["rejected_uncut_length"]
        for row in tokens.tokenize(toy_tokenizer)
    ]
    assert abs(np.sign(gaps).sum()) <= 2


@pytest.mark.parametrize("pairing", ["best-worst", "even", "all"])
def test_no_scorer_is_reversed_whatever_its_scale(pairing):
    noise = np.random.default_rng(0).normal(size=(200, 5))
    rows = [
        row | {"b": (row["scores"] + own).tolist()}
        for row, own in zip(samples(200), noise, strict=True)
    ]
    larger = [row | {"b": [1000 * each for each in row["b"]]} for row in rows]
    pairs, same = (
        prefdata.read(each, pairing=pairing, pairing_by="score,b") for each in (rows, larger)
    )
    assert texts(pairs) == texts(same) and len(pairs) >= 200
    for row in pairs:
        assert row["chosen_b"] >= row["rejected_b"]
        assert row["source_chosen_score"] >= row["source_rejected_score"]
        assert row["chosen_score"] > row["rejected_score"]


def test_a_least_margin():
    rows = samples()
    wide = sum(max(row["scores"]) - min(row["scores"]) >= 2.5 for row in rows)
    for pairing in ("even", "best-worst"):
        pairs = prefdata.read(rows, pairing=pairing, min_margin=2.5)
        assert drops(pairs) == {"margin_too_small": len(rows) - wide} and len(pairs) == wide
        assert min(row["chosen_score"] - row["rejected_score"] for row in pairs) >= 2.5


def test_blanks_and_copies_make_no_pair():
    replies = {"responses": ["", "Same", "Same ", "A long one", None], "scores": [9, 8, 1, 4, 0]}
    rows = [{"prompt": f"Q{n}", **replies} for n in range(20)]
    pairs = prefdata.read(rows, pairing="even")
    assert len(pairs.clean()) == 20 and lean(list(pairs))[0] == 0.5
    assert pairs.counts()[0]["changed"] == {"blank_response_left_out": 20}


@pytest.mark.parametrize("pairing", ["best-worst", "top-two", "all"])
def test_rated_rows_in_many_pieces_give_the_pairs_of_their_lists(pairing, small_tasks):
    rows = samples(40, whole=True)
    flat = sorted(rated(rows), key=lambda row: row["response"][:2])  # A prompt's keep their order.
    pairs = prefdata.read(flat, columns=SCORE, pairing=pairing)
    assert sorted(texts(pairs)) == sorted(texts(prefdata.read(rows, pairing=pairing)))
    lines = {(row["prompt"], row["response"]): n for n, row in enumerate(flat)}
    places = [lines[said(row, "prompt"), said(row, "chosen")] for row in pairs]
    assert places == sorted(places) and pairs[:2] == list(pairs)[:2]


def test_trees_trajectories_and_ready_pairs(tmp_path):
    def reply(text, rank, *replies):
        return {"role": "assistant", "text": text, "rank": rank, "replies": list(replies)}

    later = {"role": "prompter", "text": "And?", "replies": [reply("x", 0), reply("y z", 1)]}
    root = {"role": "prompter", "text": "Hi", "replies": [reply("a b", 0, later), reply("c", 1)]}
    trees = write_jsonl(tmp_path / "trees.jsonl", [{"message_tree_id": "t", "prompt": root}])
    ready = write_jsonl(tmp_path / "pairs.jsonl", [pair("Q", "One", "Two")])
    assert texts(prefdata.read(trees, ready, pairing="even", turns="all")) == [
        (["Hi"], "a b", "c"),
        (["Hi", "a b", "And?"], "x", "y z"),
        (["Q"], "One", "Two"),
    ]
    start = [assistant("Let me see."), user("Go on.")]
    runs = [[*start, assistant("Right.")], [*start, assistant("Wrong.")], [assistant("Hm.")]]
    rows = [{"prompt": "Q", "responses": runs, "scores": [3, 1, 2]}]
    assert list(prefdata.read(rows, responses="trajectory", min_margin=1)) == list(
        prefdata.read(rows, responses="trajectory")
    )


@pytest.mark.slow
def test_the_command_gives_the_same_treated_shards_with_any_workers(
    toy_tokenizer, tmp_path, several_tasks, capsys
):
    data = write_jsonl(tmp_path / "rated.jsonl", rated(samples()))
    flags = ["--column", "score=score", "--pairing", "even", "--tokenizer", toy_tokenizer]
    for workers in "12":
        out = ["--workers", workers, "--out", str(tmp_path / workers)]
        assert main(["prepare", str(data), *flags, *out]) == 0
    assert folder_hashes(tmp_path / "1") == folder_hashes(tmp_path / "2")
    assert treats_length(prefdata.open_shards(tmp_path / "1").manifest["recipe"])
    assert "The first pair as it was read" in capsys.readouterr().out
    rows = prefdata.read(samples(20), pairing="even").tokenize(toy_tokenizer).to_dataset()
    assert rows[0]["preparation"]["treats_length"]


def test_a_limit_that_undoes_it_is_said(toy_tokenizer, tmp_path, warned):
    wins = [["long " * 5, "no"], ["yes", "long " * 200]]
    rows = [{"prompt": f"Q{n}", "responses": wins[n % 2], "scores": [1, 0]} for n in range(60)]
    pairs = prefdata.read(rows, pairing="even").tokenize(toy_tokenizer, max_length=150)
    pairs.pack().write(tmp_path / "out")
    assert any("more tokens in 100.0%" in each for each in warned)


def test_inspect_advises_it_and_the_advice_works(tmp_path, capsys):
    data = str(write_jsonl(tmp_path / "samples.jsonl", samples()))

    def inspected(*flags):
        assert main(["inspect", data, *flags, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert f"prepare {data} --tokenizer MODEL --pairing even" in " ".join(inspected()["advice"])
    after = inspected("--pairing", "even")
    assert after["pairs"] == 300 and "--pairing" not in " ".join(after["advice"])
    assert after["measures"]["words"]["share"] == pytest.approx(0.5, abs=0.01)
    assert "pairing" not in " ".join(prefdata.inspect(samples(50, 2)).figures["advice"])


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([pair()], {"pairing": "even"}, "holds pairs already"),
        (samples(3), {"pairing_on": "bold"}, 'needs pairing="even"'),
        (samples(3), {"pairing": "even", "pairing_on": "blod"}, "Did you mean 'bold'"),
        (samples(3), {"pairing_by": "rm"}, "Unknown measure 'rm'"),
        (rated(samples(1, 300)), {"columns": SCORE}, "limit of 256 responses"),
        ([samples(1, 2)[0] | {"scores": [0, "inf"]}], {"pairing": "even"}, "infinite"),
    ],
)
def test_refusals(rows, settings, message):
    with pytest.raises(PrefdataError, match=message):
        prefdata.read(rows, **settings).collect()
