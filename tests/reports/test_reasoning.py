"""A reply has a reasoning part and an answer part, however it was stored."""

import json
import shlex

import numpy as np
import polars as pl
import pytest

import prefdata
from prefdata.cli import main
from tests.support import pair, reasoning_pairs, thinking, trl_template, words_in, write_jsonl

FORMS = ("inline", "field", "prefilled", "mistral")
MEASURES = ("words", "reasoning_words", "answer_words")


def counted(table):
    """[measure, side, row], from pairs with the reasoning in its field."""
    rows = table.to_pylist()
    reasoning, answer = (
        np.array(
            [[words_in(row[side][0][part]) for row in rows] for side in ("chosen", "rejected")]
        )
        for part in ("reasoning_content", "content")
    )
    return dict(zip(MEASURES, (reasoning + answer, reasoning, answer), strict=True))


def test_the_audit_is_the_same_however_reasoning_is_stored():
    audits = [prefdata.inspect(reasoning_pairs(300, form)).figures for form in FORMS]
    assert all(audit["measures"] == audits[0]["measures"] for audit in audits)
    expected = counted(prefdata.read(reasoning_pairs(300, "field")).collect())
    for name, (chosen, rejected) in expected.items():
        found = audits[0]["measures"][name]
        assert (found["more"], found["chosen_total"]) == ((chosen > rejected).sum(), chosen.sum())
    advice = " ".join(audits[0]["advice"])
    assert "The longer reasoning wins" in advice and "The shorter answer wins" in advice


@pytest.mark.parametrize(
    ("reply", "reasoning", "answer"),
    [
        ("<think>a b c", 3, 0),
        ("  <thinking>a</thinking> b c", 1, 2),
        ("<think>\n\n</think>\n\nb", 0, 1),
        ("Wrap it in <think> and </think> tags.", 0, 7),
        ("Split it with `text.split('</think>')` first.", 0, 5),
        ("The </think> tag ends it.", 0, 5),
        ("Hm, `x`.</think>Yes", 2, 1),
        ("<think>a</think>Write </think> last.", 1, 3),
        ("<think>我想想</think>好的", 3, 2),
    ],
)
def test_where_reasoning_ends(reply, reasoning, answer):
    pairs = prefdata.read([pair(chosen=reply)]).map(
        r="chosen_reasoning_words", a="chosen_answer_words"
    )
    assert pairs.collect().select(["r", "a"]).to_pylist() == [{"r": reasoning, "a": answer}]


def test_a_reply_is_empty_only_with_neither_part():
    rows = [pair("A", thinking("Hm.", "", form)) for form in FORMS] + [pair("B", thinking("", ""))]
    assert prefdata.read(rows).clean().dropped()["reason"].to_pylist() == ["empty_response"]


@pytest.mark.slow
@pytest.mark.usefixtures("several_tasks")
@pytest.mark.parametrize("on", [(), *MEASURES])
def test_balancing_evens_each_measure_that_it_is_given(on):
    pairs = prefdata.read(reasoning_pairs(1500, "field"))
    for table in (
        pairs.balance(on=on).collect(),
        prefdata.evalset("stratified", pairs, on=on).collect(),
    ):
        lean = {name: np.sign(np.subtract(*sides)).mean() for name, sides in counted(table).items()}
        assert len(table) > 150 and all(lean[name] == 0 for name in ([on] if on else MEASURES))
        assert on != "words" or lean["reasoning_words"] > 0.3


def test_following_the_advice_removes_both_biases(toy_tokenizer, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = reasoning_pairs(600, "field")
    write_jsonl(tmp_path / "pairs.jsonl", rows)
    flags = ["--tokenizer", toy_tokenizer, "--chat-template", str(trl_template("qwen3"))]
    assert main(["inspect", "pairs.jsonl", *flags, "--json"]) == 0
    advice = next(
        item for item in json.loads(capsys.readouterr().out)["advice"] if "policy" in item
    )
    assert main(shlex.split(advice.split("\n")[1])[1:]) == 0
    trained = [
        id for batch in prefdata.open_shards("shards").pairs() for id in batch["id"].to_pylist()
    ]
    kept = counted(prefdata.read(rows).filter(pl.col("id").is_in(trained)).collect())
    assert trained and all(np.sign(np.subtract(*sides)).sum() == 0 for sides in kept.values())


@pytest.mark.slow
@pytest.mark.parametrize("form", ["inline", "field"])
def test_no_counter_of_words_fools_the_report(tmp_path, form):
    sets = prefdata.evalset("plain", reasoning_pairs(1200, form)).collect()
    truth = counted(prefdata.evalset("plain", reasoning_pairs(1200, "field")).collect())
    scorers = truth | {
        "terse": -truth["answer_words"],
        "perfect": np.array([[1], [0]]).repeat(1200, 1),
    }
    files = {name: tmp_path / f"{name}.parquet" for name in scorers}
    for name, (chosen, rejected) in scorers.items():
        scores = pl.DataFrame(sets).with_columns(
            chosen_score=1.0 * chosen, rejected_score=1.0 * rejected
        )
        scores.write_parquet(files[name])
    report = prefdata.report(files)
    by_measure = report["length_bias_by_measure"]
    assert all(by_measure[name][name] == "longer" for name in MEASURES)
    assert by_measure["terse"]["answer_words"] == "shorter"
    assert set(by_measure["perfect"].values()) == {report["length_bias"]["perfect"]} == {"little"}
    for name in (*MEASURES, "terse"):
        assert report["length_bias"][name] in ("longer", "shorter")
        assert report["metrics"]["balanced_accuracy"][name]["value"] == pytest.approx(0.5)
    one = prefdata.report(files["answer_words"], on="answer_words")
    assert one["metrics"]["length_correlation"]["answer_words"]["value"] == pytest.approx(1)
    page = tmp_path / "report.html"
    assert main(["report", *map(str, files.values()), "--html", str(page)]) == 0
    assert "Picks the longer reasoning in 100%: a bias" in page.read_text()


@pytest.mark.parametrize("form", FORMS)
def test_a_limit_counts_the_answer(form):
    def answer(reply):
        return words_in(reply[0]["content"].split("think>")[-1].split("THINK]")[-1])

    def meets(row, side):
        words, limit = answer(row[side]), row["word_limit"]
        return words <= limit if row["direction"] == "less" else words >= limit

    pairs = prefdata.read(reasoning_pairs(60, form))
    added = pairs.rcbt().lift(plus=True).filter("kind != 'original'").collect().to_pylist()
    assert len(added) > 150
    assert all(meets(row, "chosen") != (row["kind"] == "rc_chosen") for row in added)
    for row in prefdata.evalset("length", pairs).collect().to_pylist():
        assert meets(row, "chosen") and not meets(row, "rejected")
    for row in prefdata.evalset("instructions", pairs).collect().to_pylist():
        assert row["word_limit"] == min(answer(row["chosen"]), answer(row["rejected"]))


def test_length_accuracy_counts_the_answer(tmp_path):
    output, limit = (
        "<think>\none two three four\n</think>\n\nfive six",
        {"direction": "less", "word_limit": 2},
    )
    rows = [{"key": "a", "output": output, **limit}, {"key": "b", "output": output}]
    metrics = prefdata.report(write_jsonl(tmp_path / "m.jsonl", rows))["metrics"]
    names = ("length_accuracy", "response_words", "reasoning_words")
    assert [metrics[name]["m"]["value"] for name in names] == [1, 6, 4]


def test_the_advice_keeps_reasoning_and_says_what_balancing_costs(toy_tokenizer):
    rows = reasoning_pairs(600, "field")
    figures = prefdata.inspect(rows, tokenizer=toy_tokenizer).figures
    assert figures["balanced_pairs"] == len(prefdata.read(rows).balance().collect())
    assert figures["tokenizing"]["lost_reasoning"] == 0
    assert any("--balance --out shards" in item for item in figures["advice"])
    one_sided = [pair(f"Q{n}", thinking("a b c", "Yes"), thinking("a", "No")) for n in range(50)]
    advice = " ".join(prefdata.inspect(one_sided).figures["advice"])
    assert "too few to train on" in advice and "--balance" not in advice


@pytest.mark.parametrize(
    "parts",
    [
        [{"text": "Hm.", "thought": True}, {"text": "Yes"}],
        [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes"}],
        [{"type": "reasoning", "text": "Hm."}, {"type": "text", "text": "Yes"}],
    ],
)
def test_reasoning_in_parts(parts):
    table = prefdata.read([pair(chosen=[{"role": "assistant", "content": parts}])]).collect()
    assert (
        table["id"] == prefdata.read([pair(chosen=thinking("Hm.", "Yes", "field"))]).collect()["id"]
    )


def test_reasoning_in_a_column_of_its_own_is_not_passed_over(warned):
    prefdata.read([pair(chosen_reasoning="Let me think about it.")]).collect()
    assert any("`chosen_reasoning` is not part of any response" in warning for warning in warned)
