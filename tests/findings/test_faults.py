"""Junk, doubtful labels and overlap; and the gate that fails on them."""

import pytest

import prefdata
from prefdata.cli import main
from tests.findings.conftest import follow, kinds
from tests.findings.made import fair_pairs, longer_wins, planted
from tests.support import write_jsonl

ERROR = "Error: 429 rate limit exceeded"
JUNK = {
    "one and the same reply": lambda text: ERROR,
    "loops": lambda text: text + " And so it goes on." * 30,
    "cut off": lambda text: text + " Then we would go on to look at the",
    "empty reply": lambda text: " ",
}


@pytest.mark.parametrize("said", JUNK)
def test_junk_is_named_and_not_taken_for_a_bias(said, inspected, tmp_path):
    rows = planted(fair_pairs(390), "chosen", JUNK[said], every=5)
    figures = inspected(write_jsonl(tmp_path / "pairs.jsonl", rows))
    (found,) = figures["findings"]
    assert (found["kind"], found["pairs"]) == ("junk", 78) and said in found["sentence"]
    assert [each["line"] for each in found["examples"]] == [1, 6, 11]
    assert "by counting words" not in " ".join(figures["advice"])
    follow(figures)
    after = inspected("clean.jsonl")
    assert (after["pairs"], after["findings"]) == (312, [])


def test_short_answers_and_lists_are_no_junk():
    rows = planted(fair_pairs(300), "chosen", lambda text: "Yes", 20)
    ending = "\n\n- then put all of the things that you have bought today into the big cupboard"
    rows = planted(rows[1:], "rejected", lambda text: text + ending + "\n" + "-" * 300, 20)
    assert "junk" not in kinds(prefdata.inspect(rows).figures)


def test_labels_that_contradict_each_other_or_their_scores():
    rows = [row | {"score_chosen": 5, "score_rejected": 4} for row in fair_pairs(200)]
    rows = planted(rows, "score_chosen", lambda score: 1)
    rows += [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows[1:7]]
    scores, votes = prefdata.inspect(rows).figures["findings"]
    assert (scores["kind"], scores["pairs"], votes["kind"], votes["pairs"]) == (
        "labels",
        20,
        "labels",
        12,
    )
    assert scores["remedy"]["flags"] == ["--check-labels", "score"]
    assert scores["examples"][0]["line"] % 10 == 1 and votes["examples"][0]["line"] == 2


def test_test_prompts_are_found_exactly_and_by_ngrams(inspected, tmp_path):
    rows = fair_pairs(300)
    tests = [
        {"prompt": "Now then. " * (n >= 10) + row["prompt"]} for n, row in enumerate(rows[:30])
    ]
    rows += [
        row | {"prompt": rows[100 + n]["prompt"] + "?"} for n, row in enumerate(fair_pairs(20, 1))
    ]
    flags = ("--eval-set", write_jsonl(tmp_path / "test.jsonl", tests))
    figures = inspected(write_jsonl(tmp_path / "pairs.jsonl", rows), *flags)
    shared, near = figures["findings"]
    assert (shared["kind"], shared["pairs"], near["kind"], near["pairs"]) == (
        "overlap",
        30,
        "overlap",
        20,
    )
    assert "10 are exact, and 20" in shared["sentence"] and shared["examples"][0]["line"] == 1
    follow(figures)
    after = inspected("clean.jsonl", *flags)
    assert after["pairs"] == 290 and after["findings"][0]["sentence"] == near["sentence"]


def test_a_stock_instruction_neither_hides_a_test_prompt_nor_feigns_one():
    stock = "Read the text below with care, and then answer the question that follows it. "
    rows = [row | {"prompt": stock + row["prompt"] + row["chosen"]} for row in fair_pairs(200)]
    tests = [
        {"prompt": f"Please. {row['prompt']}"}
        for row in rows[:60]
        if len(row["prompt"].split()) > 36
    ]
    kept = prefdata.read(rows).exclude_prompts(tests, match="ngrams")
    assert len(kept) == 200 - len(tests) < 180
    assert not len(
        prefdata.read(rows).exclude_prompts([*tests, {"prompt": stock + "Why?"}], match="ngrams")
    )


@pytest.mark.parametrize(
    ("gate", "status"),
    [
        *(("any", 3), ("length", 3), ("junk,overlap", 3), ("length=0.7", 3), ("junk=5%", 3)),
        *(("shortcut,style", 0), ("length=0.9,junk=0.2", 0), ("any,length=0.9,junk=0.2", 0)),
        *(("lenght", 1), ("length=0.1", 1), ("junk=some", 1)),
    ],
)
def test_the_gate(gate, status, tmp_path, capsys):
    rows = planted(list(longer_wins(fair_pairs(200), 0.83)), "rejected", lambda text: "")
    data = write_jsonl(tmp_path / "pairs.jsonl", rows)
    assert main(["inspect", str(data), "--fail-on", gate]) == status
    assert ("failed: " in capsys.readouterr().err) == (status == 3)


def test_replies_that_only_open_as_a_stock_reply_does_are_kept(inspected, tmp_path):
    opening = "I am sorry, but as a language model I am really not able to provide that. "
    rows = planted(fair_pairs(400), "chosen", lambda text: opening + text, 4)
    rows = planted(rows, "chosen", lambda text: opening + "Goodbye.", 20)
    figures = inspected(write_jsonl(tmp_path / "pairs.jsonl", rows))
    (junk,) = (each for each in figures["findings"] if each["kind"] == "junk")
    assert (
        junk["pairs"] == 20 and len(prefdata.read(rows).filter(junk["remedy"]["flags"][1])) == 380
    )


def test_errors_that_all_differ_are_junk_and_kinds_of_junk_add_up():
    rows = planted(fair_pairs(300), "chosen", lambda text: f"{ERROR} (request {hash(text)})", 25)
    audit = prefdata.inspect(planted(rows[1:], "rejected", JUNK["loops"], 25))
    assert kinds(audit.figures) == ["junk", "junk"]
    assert audit.failures("junk=5%") and not audit.failures("junk=9%")


@pytest.mark.slow
def test_shards_show_test_prompts_in_later_turns_and_no_near_duplicates(toy_tokenizer, tmp_path):
    rows, tests = fair_pairs(100), [{"prompt": row["prompt"]} for row in fair_pairs(20, 1)]
    for row, test in zip(rows, tests, strict=False):
        turns = (("user", row["prompt"]), ("assistant", "Go on."), ("user", test["prompt"]))
        row["prompt"] = [{"role": role, "content": text} for role, text in turns]
    rows += [row | {"prompt": rows[50]["prompt"] + "!" * n} for n, row in enumerate(rows[60:70])]
    shards = prefdata.read(rows).tokenize(toy_tokenizer).pack().write(tmp_path / "shards")
    (found,) = prefdata.inspect(shards, eval_sets=[tests]).failures("overlap")
    assert found["pairs"] == 20 and str(tmp_path) not in prefdata.inspect(shards).markdown()
    assert prefdata.inspect(rows).failures("overlap")
    assert not prefdata.read(rows).near_duplicates("group").inspect().failures("overlap")
