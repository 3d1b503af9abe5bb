"""Dropping or flipping the labels that scorers dispute."""

import json
import re

import numpy as np
import pytest

import prefdata
from benchmarks.pairing import checked_labels, judged_pairs
from prefdata import PrefdataError
from prefdata.cli import main
from tests.scores.made import lean, said
from tests.support import pair, random_pairs, write_jsonl


@pytest.fixture(scope="module")
def rows():
    """Two scorers on very different scales. `a` likes length."""
    rng, made = np.random.default_rng(0), []
    for row in random_pairs(400):
        longer = (len(row["chosen"].split()) - len(row["rejected"].split())) / 20
        scores = {"chosen_a": longer + rng.normal(0.3), "chosen_b": 1000 * rng.normal(0.5)}
        made.append(row | scores | {"rejected_a": 0.0, "rejected_b": 0.0})
    return made


def support(rows):
    margins = np.array([[row["chosen_a"], row["chosen_b"]] for row in rows])
    return (margins / np.sqrt((margins**2).mean(axis=0))).mean(axis=1)


def test_each_scorer_counts_on_its_own_scale(rows, several_tasks):
    kept = [said(row, "prompt") for row in prefdata.read(rows).check_labels(by=["a", "b"])]
    assert kept == [row["prompt"] for row, own in zip(rows, support(rows), strict=True) if own >= 0]


def test_a_flip_needs_every_scorer_and_swaps_every_column():
    own = {"chosen_model": "x", "rejected_model": "y", "score_chosen": 5, "score_rejected": 4.5}
    own |= {"rejected_a": 0, "rejected_b": 0}
    rows = [
        pair(f"Q{n}", "One two", "Three", chosen_a=a, chosen_b=b, **own)
        for n, (a, b) in enumerate([(-1, -1), (-2, 0.5), (-1, None), (1, 1), (None, None)])
    ]
    checked = prefdata.read(rows).check_labels("a,b", flip=True)
    flipped, *others = checked.map(words="chosen_words")
    assert [said(row, "prompt") for row in others] == ["Q3", "Q4"]
    assert flipped["id"] == prefdata.read([pair("Q0", "Three", "One two")])[0]["id"]
    expected = {
        "chosen_model": "y",
        "rejected_model": "x",
        "score_chosen": 4.5,
        "rejected_score": 5,
    }
    assert flipped.items() >= (expected | {"rejected_a": -1, "chosen_b": 0, "words": 1}).items()
    assert checked.counts()[-1]["changed"] == {"label_flipped": 1}


def test_held_out_pairs_are_never_changed(rows):
    pairs = prefdata.read(rows)
    (train, held_out), (whole, untouched) = (
        pairs.check_labels("a", flip=True).split(),
        pairs.split(),
    )
    assert list(held_out) == list(untouched)
    assert list(train) == list(whole.check_labels("a", flip=True)) != list(whole)
    for call, message in (
        (lambda: held_out.check_labels("a"), "held out"),
        (lambda: pairs.check_labels("a").balance().split(), r"split\(\) before check_labels"),
        (lambda: prefdata.mix([pairs.check_labels("a"), pairs]).split(), "before check_labels"),
        (lambda: pairs.balance().check_labels("a"), "before balance"),
        (lambda: pairs.check_labels("c").collect(), "Unknown measure 'c'"),
    ):
        with pytest.raises(PrefdataError, match=message):
            call()


def test_the_command_checks_before_it_balances_and_shows_the_bias(rows, tmp_path, capsys):
    data, out = write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    flags = ["--check-labels", "a", "--balance", "--eval-fraction", "0.2", "--text"]
    assert main(["prepare", str(data), *flags, "--out", str(out)]) == 0
    train, held_out = prefdata.read(rows).split(0.2)
    assert len(prefdata.read(tmp_path / "out.eval.jsonl")) == len(held_out)
    assert lean(list(prefdata.read(out)))[0] == 0.5
    shown = re.findall(
        r"(?:before the label check.*?|after it) +([\d.]+)%", capsys.readouterr().out
    )
    for figure, least in zip(shown, (-np.inf, 0), strict=True):
        own = [row for row in train if row["chosen_a"] >= least]
        longer = [len(said(r, "chosen").split()) > len(said(r, "rejected").split()) for r in own]
        assert float(figure) == pytest.approx(100 * np.mean(longer), abs=0.06)
    assert float(shown[1]) > float(shown[0]) + 5


def test_inspect_gives_agreement_and_the_most_disputed(rows, tmp_path, capsys, several_tasks):
    data = str(write_jsonl(tmp_path / "in.jsonl", rows))
    assert main(["inspect", data, "--check-labels", "a,b", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    labels = figures["labels"]
    shorter = [row for row in rows if len(row["chosen"].split()) < len(row["rejected"].split())]
    for where, own in (("all", rows), ("chosen_shorter", shorter)):
        agrees = np.mean([row["chosen_a"] > 0 for row in own])
        assert labels["scorers"]["a"][where] == {"pairs": len(own), "agrees": pytest.approx(agrees)}
    assert figures["pairs"] == 400 and labels["disputed"] == (support(rows) < 0).sum()
    worst = np.argsort(support(rows))[:10]
    assert [each["line"] for each in labels["most_disputed"]] == (worst + 1).tolist()
    assert rows[worst[0]]["prompt"] in str(prefdata.inspect(data, check_labels="a,b"))
    assert prefdata.inspect(rows).figures["labels"] is None


@pytest.mark.slow
def test_it_mends_flipped_human_labels(real_data):
    judged = judged_pairs(real_data / "scored")
    outcomes = [checked_labels(judged, "the mean of three judges", seed) for seed in range(5)]
    assert np.mean([each.right for each in outcomes]) >= 0.92


def test_a_flip_of_rated_rows_takes_the_other_rows_columns():
    rows = [
        {"prompt": "Q", "response": name, "score": score, "model": name, "rm": -score}
        for name, score in (("a", 5), ("b", 3))
    ]
    (row,) = prefdata.read(rows, columns={"score": "score"}).check_labels("rm", flip=True)
    assert (said(row, "chosen"), row["model"], row["score"], row["rm"]) == ("b", "b", 3, -3)
