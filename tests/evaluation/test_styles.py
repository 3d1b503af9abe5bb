"""Strata and verdicts on any measure, for scorers whose tastes are known."""

import json
import random

import polars as pl
import pyarrow.compute as pc
import pytest

import prefdata
from prefdata import PrefdataError
from prefdata.table.words import COUNTERS
from tests.evaluation import made
from tests.styled import TASTES, count, gap, share_with_more, styled_pairs
from tests.support import reference_tokenizer


def scorer(**tastes):
    def score(prompt, reply):
        noise = random.Random(str(reply)).gauss(0, 1)
        return count(reply, "quality") + noise + sum(t * count(reply, m) for m, t in tastes.items())

    return score


def scored(rows, score):
    return [r | {f"{s}_score": score(None, r[s]) for s in ("chosen", "rejected")} for r in rows]


@pytest.fixture(scope="module")
def rows():
    return styled_pairs(3000, TASTES | {"quality": 4})


def test_strata_leave_nothing_to_counting_any_of_their_measures(rows):
    kept = prefdata.evalset("stratified", rows, on=["bold", "list_items"]).collect().to_pylist()
    assert share_with_more(kept, "bold") == share_with_more(kept, "list_items") == 0.5
    assert [row["gap_in_bold"] for row in kept] == [gap(row, "bold") for row in kept]
    for stratum in ({1}, {2}, {3, 4}, {5, 6, 7, 8, 9}):
        assert share_with_more([r for r in kept if abs(gap(r, "bold")) in stratum], "bold") == 0.5


@pytest.mark.slow
@pytest.mark.parametrize("taste", [-2, 0, 2])
def test_the_verdict_is_on_the_scorers_own_taste_whatever_the_labellers(taste):
    rows = styled_pairs(4000, {"bold": taste, "words": 1, "quality": 4})
    models = {
        "sound": scorer(),
        "wordy": scorer(words=0.3),
        "fond": scorer(bold=2),
        "averse": scorer(bold=-2),
    }
    report = prefdata.report({name: scored(rows, each) for name, each in models.items()})
    verdicts = {name: report["style_bias"][name]["bold"] for name in models}
    assert verdicts == {"sound": "little", "wordy": "little", "fond": "more", "averse": "fewer"}
    assert report["length_bias"]["wordy"] == "longer"


@pytest.mark.slow
def test_lists_are_not_blamed_for_the_bold_text_that_comes_with_them(rows):
    models = {"bold": scorer(bold=2), "both": scorer(bold=2, list_items=1.5)}
    report = prefdata.report({name: scored(rows, each) for name, each in models.items()})
    assert report["style_bias"]["bold"] == {"bold": "more", "list_items": "little"}
    assert report["style_bias"]["both"] == {"bold": "more", "list_items": "more"}
    assert "with bold spans held even too" in report.html()
    alone = prefdata.report({"bold": scored(rows, models["bold"])}, on="list_items")
    assert alone["style_bias"]["bold"] == {"list_items": "little"}


def test_bold_text_does_not_hide_a_dislike_of_the_lists_that_come_with_it(rows):
    report = prefdata.report({"model": scored(rows, scorer(bold=3, list_items=-1))})
    assert report["style_bias"]["model"] == {"bold": "more", "list_items": "fewer"}


@pytest.mark.parametrize("blank", [None, float("nan")])
def test_policies_are_compared_where_both_have_a_value(blank):
    whole = [{"prompt": f"Q{n}", "output": "**So**", "measure_tone": n / 40} for n in range(40)]
    part = [row | {"measure_tone": blank} for row in whole[:20]] + whole[20:]
    report = prefdata.report({"whole": whole, "part": [r | {"measure_bold": 7} for r in part]})
    tone, bold = (report["reply_styles"][name]["per_reply"] for name in ("tone", "bold"))
    assert tone["whole"]["value"] == tone["part"]["value"] == pytest.approx(29.5 / 40)
    assert bold["whole"]["value"] == bold["part"]["value"] == 1
    notes = "\n".join(report["notes"])
    assert "`measure_tone` leaves out 20 prompts" in notes and "`measure_bold` is not used" in notes


def test_a_policys_tokens_are_counted(command, toy_tokenizer, tmp_path):
    rows = [{"prompt": f"Q{n}", "output": "A fox. " * n, "measure_tone": 1} for n in range(1, 9)]
    flags = (
        made.write_lines(tmp_path / "m.jsonl", rows),
        "--measure",
        "tone",
        "--measure",
        "tokens",
    )
    report = json.loads(command("report", *flags, "--tokenizer", toy_tokenizer, "--json").out)
    encode = reference_tokenizer(toy_tokenizer).encode
    tokens = sum(len(encode(row["output"], add_special_tokens=False)) for row in rows)
    assert report["reply_styles"]["tokens"]["per_reply"]["m"]["value"] == pytest.approx(tokens / 8)
    assert "needs --tokenizer" in command("report", *flags, status=1).err


def test_what_a_policy_writes_is_measured(rows, command, tmp_path):
    outputs = {"start": [r["rejected"].replace("*", "") for r in rows[:300]]}
    outputs["tuned"] = [r["chosen"] for r in rows[:300]]
    files = [
        made.write_lines(
            tmp_path / f"{model}.jsonl",
            [{"prompt": f"Q{n}", "output": text} for n, text in enumerate(texts)],
        )
        for model, texts in outputs.items()
    ]
    own = ("--measure", "nines=text LIKE 'q9%' OR text = 'a,b'")
    styles = json.loads(command("report", *files, *own, "--json").out)["reply_styles"]
    assert list(styles) == ["list_items", "bold", "nines"]
    bold, words = (sum(count(text, m) for text in outputs["tuned"]) for m in ("bold", "words"))
    density = styles["bold"]["per_100_words"]
    assert density["start"]["value"] == 0 < density["tuned"]["difference"]["low"]
    assert density["tuned"]["value"] == pytest.approx(100 * bold / words)
    nines = sum(count(text, "quality") == 9 for text in outputs["tuned"])
    assert styles["nines"]["per_reply"]["tuned"]["value"] == pytest.approx(nines / 300)
    printed = command("report", *files, *own, "--on", "bold,nines").out
    assert "Bold spans in 100 words" in printed and "List items" not in printed
    assert "answer_words" in command("report", *files, "--measure", "x=LENGTH(txt)", status=1).err
    centred = "x=words - AVG(words)"  # Each model would get its own average, and so 0.
    assert "other rows" in command("report", *files, "--measure", centred, status=1).err


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_text_in_a_column_named_like_a_measure_is_passed_over(rows, suffix, tmp_path, warned):
    replies = [{"prompt": f"Q{n}", "output": "Yes", "measure_fun": n} for n in range(9)]
    scores = scored(rows[:200], scorer(bold=2))
    for plain, column in ((replies, "measure_unit"), (scores, "gap_in_labels")):
        file = tmp_path / f"{column}.{suffix}"
        frame = pl.DataFrame([row | {column: "inches"} for row in plain])
        (frame.write_ndjson if suffix == "jsonl" else frame.write_parquet)(file)
        with_text, without = (prefdata.report({"model": given}) for given in (file, plain))
        assert all(with_text[part] == without[part] for part in ("metrics", "reply_styles"))
    assert any("`measure_unit`" in warning for warning in warned)


def test_a_gap_beside_the_text_is_said_to_be_unused_and_the_remedy_works(rows, command, tmp_path):
    tones = [{"won": n % 3, "lost": n % 2, "gap_in_tone": n % 3 - n % 2} for n in range(200)]
    pairs = [a | b for a, b in zip(scored(rows[:200], scorer()), tones, strict=True)]
    file = made.write_lines(tmp_path / "m.jsonl", pairs)
    for flags, is_used in (((), False), (("--measure", "tone=won,lost"), True)):
        report = json.loads(command("report", file, *flags, "--json").out)
        assert ("tone" in report["styles"]) == is_used
        assert any("`gap_in_tone` is not used" in note for note in report["notes"]) != is_used


def test_notes_on_measured_generations_name_their_model(command, tmp_path):
    replies = [{"prompt": "Q", "output": "Yes"}, {"prompt": "R", "output": None}]
    file = made.write_lines(tmp_path / "tuned.jsonl", replies)
    report = json.loads(command("report", file, "--measure", "size=LENGTH(text)", "--json").out)
    assert "tuned: 1 of 2 rows have no result (no reason given: 1)." in report["notes"]


def test_a_gap_that_is_no_number_is_named(rows):
    facts = prefdata.evalset("plain", rows[:9]).collect().to_pylist()
    scores = made.scored(facts, scorer())
    joined = [a | b | {"gap_in_tone": float("nan")} for a, b in zip(facts, scores, strict=True)]
    with pytest.raises(prefdata.PrefdataError, match="`gap_in_tone` is not a finite number"):
        prefdata.report({"model": joined})


def test_a_style_is_counted_in_the_words_that_the_file_names(monkeypatch):
    monkeypatch.setitem(COUNTERS, "nltk", lambda texts: pc.utf8_length(texts).to_numpy())
    replies = [{"prompt": "Q", "output": "**Yes** sir", "word_counter": "nltk"}]
    replies += [{"prompt": "R", "output": "No, not at all", "word_counter": None}]
    report = prefdata.report({"model": replies})
    assert report["metrics"]["response_words"]["model"]["value"] == (11 + 4) / 2
    density = report["reply_styles"]["bold"]["per_100_words"]["model"]["value"]
    assert density == pytest.approx(100 / (11 + 4))


@pytest.mark.slow
def test_the_users_measure_travels_from_the_set_to_the_report(rows, command, tmp_path):
    file, sets = made.write_lines(tmp_path / "pairs.jsonl", rows), tmp_path / "sets.parquet"
    stars = ("--measure", "stars=LENGTH(text) - LENGTH(REPLACE(text, '*', ''))")
    command("evalset", "plain,stratified", file, *stars, "--on", "words,stars", "--out", sets)
    fond = scorer(bold=2)
    keyed = made.write_lines(tmp_path / "fond.jsonl", made.scored(made.rows_of(sets), fond))
    with_text = made.write_lines(tmp_path / "text.jsonl", scored(rows, fond))
    for files in ((sets, keyed), (f"fond={with_text}", *stars)):
        report = json.loads(command("report", *files, "--json").out)
        assert report["style_bias"]["fond"]["stars"] == "more"
    printed = command("report", sets, keyed, "--on", "stars", "--html", tmp_path / "page.html").out
    for view in (printed, (tmp_path / "page.html").read_text()):
        assert "stars: biased toward more" in view and "Bold spans" not in view
    assert "list_items" in command("report", sets, keyed, "--on", "bolt", status=1).err


@pytest.mark.slow
def test_tokens_need_a_tokenizer_and_are_judged_as_a_length(rows, toy_tokenizer):
    with pytest.raises(PrefdataError, match="needs a tokenizer"):
        prefdata.evalset("stratified", rows, on="tokens").collect()
    models = {"sound": scorer(), "wordy": scorer(words=0.3)}
    report = prefdata.report(
        {n: prefdata.read(scored(rows, s)).count_tokens(toy_tokenizer) for n, s in models.items()}
    )
    assert [report["style_bias"][name]["tokens"] for name in models] == ["little", "more"]


@pytest.mark.slow
def test_a_report_breaks_down_by_source(rows, tmp_path):
    mixed = prefdata.mix({"chat": rows[:1800], "code": rows[1800:]})
    prefdata.evalset("plain", mixed).write(sets := tmp_path / "sets.parquet")
    scorers, scores = {"chat": scorer(), "code": scorer(bold=2)}, []
    for source, each in scorers.items():
        scores += made.scored([r for r in made.rows_of(sets) if r["source"] == source], each)
    report = prefdata.report(sets, {"model": pl.DataFrame(scores)})
    for source, verdict in {"chat": "little", "code": "more"}.items():
        own, its_rows = (
            report["sources"][source],
            [r for r in made.rows_of(sets) if r["source"] == source],
        )
        assert own["style_bias"]["model"]["bold"] == verdict
        expected = made.accuracy(its_rows, scorers[source])
        assert own["metrics"]["accuracy"]["model"]["value"] == pytest.approx(expected)
    assert "The source code" in report.html()
