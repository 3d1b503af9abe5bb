"""A score is a measure, and is paid for once."""

import json
from collections import Counter

import numpy as np
import pytest

import prefdata
from prefdata import PrefdataError
from prefdata.commands.adding import scored_as_given, write_scored
from prefdata.formats.length_fit import LengthFit
from prefdata.scorers.functions import FunctionScorer
from tests.evaluation.conftest import command, server  # noqa: F401
from tests.evaluation.scripted import sections
from tests.scores.made import lean, rated, said, samples
from tests.support import pair, random_pairs, texts, write_jsonl


class Owls:
    """Likes owls and length, and remembers what it was asked."""

    def __init__(self, dies_after=None):
        self.seen, self.dies_after = Counter(), dies_after

    def __call__(self, prompts, completions, **columns):
        if self.dies_after is not None and self.seen.total() >= self.dies_after:
            raise KeyboardInterrupt
        asked = [
            (p[-1]["content"], c[-1]["content"]) for p, c in zip(prompts, completions, strict=True)
        ]
        self.seen.update(asked)
        return [self.of(text) for _, text in asked]

    @staticmethod
    def of(text):
        return text.count("owls") + len(text) / 997


def unlabelled(rows):
    return [{name: row[name] for name in ("prompt", "responses")} for row in rows]


@pytest.mark.slow
def test_each_reply_is_scored_once(several_tasks, toy_tokenizer, tmp_path):
    scorer = Owls()
    pairs = prefdata.read(samples(100), pairing="all").score(scorer, name="owls")
    for row in pairs:
        assert row["rejected_owls"] == Owls.of(said(row, "rejected"))
    train, held_out = pairs.check_labels("owls").split(0.2)
    train.balance().tokenize(toy_tokenizer).pack().write(tmp_path / "out", workers=2)
    assert len(held_out) and pairs[0] and pairs.inspect()
    assert len(scorer.seen) == scorer.seen.total() == 500


def test_a_killed_job_goes_on(tmp_path):
    def scored(scorer):
        return prefdata.read(random_pairs(200)).score(scorer, cache=tmp_path / "scores.db")

    with pytest.raises(KeyboardInterrupt):
        scored(first := Owls(dies_after=100)).collect()
    rows = list(scored(second := Owls()))
    assert len(first.seen) >= 100 and (first.seen + second.seen).total() == 400
    assert all(row["chosen_rm"] == Owls.of(said(row, "chosen")) for row in rows)


@pytest.mark.parametrize("form", ["lists", "rows", "outputs"])
def test_candidates_are_scored_before_they_are_paired(form):
    rows = samples(150)
    name = {"rows": "response", "outputs": "output"}.get(form)
    given = [{"prompt": row["prompt"], name: row["response"]} for row in rated(rows)]
    given = unlabelled(rows) if form == "lists" else given
    labelled = [row | {"scores": list(map(Owls.of, row["responses"]))} for row in rows]
    usual = prefdata.read(given).clean().score(Owls())
    assert sorted(row["chosen_score"] for row in usual) == sorted(
        max(r["scores"]) for r in labelled
    )
    even = list(prefdata.read(given, pairing="even").score(scorer := Owls()))
    assert len(even) == 150 and scorer.seen.total() == 750 and lean(even)[0] < lean(list(usual))[0]
    assert all(row["chosen_score"] == row["chosen_rm"] > row["rejected_rm"] for row in even)


def test_a_label_stands_unless_the_scorer_is_named():
    rows = samples(30)
    assert texts(prefdata.read(rows).score(scorer := Owls())) == texts(prefdata.read(rows))
    assert scorer.seen.total() == 60
    for row, given in zip(prefdata.read(rows, pairing_by="rm").score(Owls()), rows, strict=True):
        assert row["chosen_rm"] == max(map(Owls.of, given["responses"]))
        assert row["source_chosen_score"] == given["scores"][row["chosen_index"]]


def test_a_function_gets_the_columns_that_it_names(warned):
    def is_right(completions, answer, **others):
        pairs = zip(completions, answer, strict=True)
        return [None if own is None else own in chat[-1]["content"] for chat, own in pairs]

    rows = [pair("Q", "It is 4", "It is 5", answer=answer) for answer in ("4", "5", None)]
    scored = prefdata.read(rows).score(is_right)
    assert [(r["chosen_rm"], r["rejected_rm"]) for r in scored] == [(1, 0), (0, 1), (None, None)]
    assert any("2 replies got no score" in each for each in warned)
    prefdata.read(random_pairs(20)).score(lambda completions: list(map(len, completions))).collect()
    assert any("all got the same score" in each for each in warned)


@pytest.mark.parametrize(
    ("scorer", "message"),
    [
        (lambda text: 1, "must take the keyword `completions`"),
        (lambda completions: [1], "gave 1 scores for 2 replies"),
        (lambda completions: ["7", "8"], "gave a str"),
        (lambda completions: [c.split() for c in completions], "line 1, raised AttributeError"),
    ],
)
def test_a_faulty_scorer_is_named(scorer, message):
    with pytest.raises(PrefdataError, match=message):
        prefdata.read([pair()]).score(scorer).collect()


def test_a_server_judges_in_both_orders(server):  # noqa: F811
    def fond_of_the_first(body):
        good = [letter for letter in "AB" if "good" in sections(body)[letter]]
        return f"Verdict: {good[0] if good else 'A'}"

    server.script = fond_of_the_first
    rows = [pair("Q1", "good", "bad"), pair("Q2", "bad", "good"), pair("Q3", "so", "so so")]
    pairs = prefdata.read(rows).score(prefdata.Server(server.url, "m"), name="judge")
    assert pairs.dry_run()["calls"] == 6 and not server.bodies
    scores = [(row["chosen_judge"], row["rejected_judge"]) for row in pairs]
    assert scores == [(1, 0), (0, 1), (0.5, 0.5)]
    assert len(pairs.check_labels("judge")) == 2 and len(server.bodies) == 6
    assert pairs.dry_run()["calls"] == 0
    with pytest.raises(PrefdataError, match="max_calls"):
        prefdata.read(rows).score(prefdata.Server(server.url, "n", max_calls=2)).collect()


def test_the_command_writes_candidates_back_as_an_input(server, command, tmp_path):  # noqa: F811
    replies = {"responses": ["poor", "a good one", "", "bad"], "model": ["a", "b", "c", "d"]}
    data = write_jsonl(tmp_path / "in.jsonl", [{"prompt": f"Q{n}", **replies} for n in range(4)])
    flags = ("--add", "judge", *server.flags)
    assert "24" in command("judge", data, *flags, "--dry-run").out and not server.bodies
    command("judge", data, *flags, "--out", out := tmp_path / "out.jsonl")
    rows = list(map(json.loads, out.read_text().splitlines()))
    assert [(r["model"], r["judge"]) for r in rows[:4]] == list(
        zip("abcd", [0.25, 1, None, 0.25], strict=True)
    )
    pairs = list(prefdata.read(out))
    assert [(said(row, "chosen"), row["rejected_model"]) for row in pairs] == [
        ("a good one", "d")
    ] * 4
    command("judge", data, *flags, "--pairing", "best-worst", "--out", tmp_path / "pairs.parquet")
    assert texts(prefdata.read(tmp_path / "pairs.parquet")) == texts(prefdata.read(out))
    assert len(server.bodies) == 24
    assert "If the labels are its own" in command("report", out).out


def test_scored_pairs_go_to_the_report_beside_the_datas_own_scores(command, tmp_path):  # noqa: F811
    rows = [row | {"chosen_score": 9, "rejected_score": 1} for row in random_pairs(80)]
    right = sum(Owls.of(row["chosen"]) > Owls.of(row["rejected"]) for row in rows) / len(rows)

    def yes(completions):
        return [chat[0]["content"].startswith("Yes") for chat in completions]

    pairs = prefdata.read(rows).score(Owls(), "owls")
    pairs.write(tmp_path / "one.jsonl")
    prefdata.read(tmp_path / "one.jsonl").score(yes, "yes").write(tmp_path / "two.jsonl")
    figures = json.loads(command("report", tmp_path / "two.jsonl", "--json").out)
    accuracy = {name: each["value"] for name, each in figures["metrics"]["accuracy"].items()}
    assert accuracy == {"owls": pytest.approx(right), "yes": 1}
    assert prefdata.report(pairs)["metrics"]["accuracy"]["owls"]["value"] == pytest.approx(right)
    assert "owls" not in prefdata.report(pairs).get("styles", {})


def test_a_length_fit_is_not_misled_by_prompts_that_get_long_replies_and_low_scores():
    rng = np.random.default_rng(0)
    prompts, hard = np.arange(500).repeat(4), rng.normal(size=500).repeat(4)
    words = np.exp(4 + hard + rng.normal(0, 0.3, 2000)).astype(int) + 1
    scores = 3 * np.log(words) - 6 * hard + rng.normal(size=2000)
    assert np.corrcoef(words, scores)[0, 1] < 0
    fit = LengthFit.of(prompts[:1000], words[:1000], scores[:1000], "rm")

    def picks_longer(scores):
        best = scores[1000:].reshape(-1, 4).argmax(axis=1)
        own = words[1000:].reshape(-1, 4)
        return np.mean(own[np.arange(250), best] > np.median(own, axis=1))

    assert picks_longer(scores) > 0.7
    assert picks_longer(scores - fit.at(words)) == pytest.approx(0.5, abs=0.07)


def of_length(completions):
    return [len(chat[0]["content"]) for chat in completions]


def test_a_further_scorer_changes_no_pair():
    pairs = prefdata.read(unlabelled(samples(40)), pairing="even").score(Owls())
    assert texts(pairs.score(of_length, "size")) == texts(pairs)
    _, held_out = pairs.split(0.3)
    assert texts(held_out.score(of_length, "size")) == texts(held_out)


def test_a_file_that_is_scored_again_is_paired_by_the_new_scores(command, tmp_path):  # noqa: F811
    def add(source, scorer, name, out):
        pairs = scored_as_given(prefdata.read(source), FunctionScorer(scorer, name, None), name)
        write_scored(pairs, str(tmp_path / out), False, [])
        return tmp_path / out

    rows = unlabelled(samples(40))
    rows += [
        rows[0] | {"responses": ["One more.", "And yet another."]},
        rows[1] | {"responses": ["Alone"]},
    ]
    first = add(rows, Owls(), "rm", "first.jsonl")
    assert len(first.read_text().splitlines()) == 203
    again = add(add(first, Owls(), "other", "second.jsonl"), of_length, "rm", "third.jsonl")
    assert texts(prefdata.read(again)) == texts(prefdata.read(rows).score(of_length))
    assert not [name for name in prefdata.read(again).columns if "_rm" in name and "source" in name]
    assert json.loads(command("report", again, "--json").out)["length_bias"]["rm"] == "longer"

    unused = add(rated(samples(40)), of_length, "rm", "rated.jsonl")
    assert lean(list(prefdata.read(unused)))[0] > 0.95


def test_unlabelled_replies_are_told_how_to_get_scores():
    with pytest.raises(PrefdataError, match="prefdata judge --add"):
        prefdata.read(unlabelled(samples(3))).collect()
