"""Marks that give the labels away are found, no others are, and the remedy removes them."""

import itertools

import pytest

import prefdata
from benchmarks.shortcuts import shortcuts_in, swapped
from prefdata.cli import main
from tests.findings.conftest import follow, kinds
from tests.findings.made import CHINESE, ENGLISH, fair_pairs, longer_wins, planted
from tests.support import pair, texts, write_jsonl

PLANTS = {
    "opener": (ENGLISH, lambda text: f"Gladly so! {text}", "Gladly so!"),
    "closer": (ENGLISH, lambda text: f"{text} I hope it's useful.", "I hope it's useful."),
    "phrase": (ENGLISH, lambda text: text.replace(" ", " as it were ", 1), "as it were"),
    "chinese": (CHINESE, lambda text: f"{text[:3]}总而言之{text[3:]}", "总而言之"),
}


@pytest.mark.slow
@pytest.mark.parametrize("plant", PLANTS)
def test_a_planted_phrase_is_found_shown_and_mended(plant, inspected, tmp_path):
    words, change, phrase = PLANTS[plant]
    side = "chosen" if plant == "phrase" else "rejected"
    rows = planted(fair_pairs(2000, words=words), side, change)
    figures = inspected(write_jsonl(tmp_path / "pairs.jsonl", rows))
    (found,) = (each for each in figures["findings"] if each["kind"] == "shortcut")
    assert figures["findings"][0] is found and found["pairs"] == 200 and phrase in found["sentence"]
    for example in found["examples"]:
        assert phrase in example[side][slice(*example["mark"])]
        assert phrase in rows[example["line"] - 1][side] and example["side"] == side
    assert figures["predictable"]["now"] > 0.53 > figures["predictable"]["after"]
    follow(figures)
    after = inspected("clean.jsonl")
    assert after["findings"] == [] and after["pairs"] == figures["remedy"]["pairs"] > 1500


def test_words_that_only_come_with_length_are_no_shortcut():
    figures = prefdata.inspect(list(longer_wins(fair_pairs(1500), 0.85))).figures
    assert kinds(figures) == ["length"]
    assert figures["predictable"]["now"] == pytest.approx(0.85, abs=0.03)
    assert prefdata.inspect(fair_pairs(500)).figures["findings"] == []


def test_a_reply_in_many_pairs_is_one_piece_of_evidence():
    replies = [row["chosen"] for row in fair_pairs(400)]
    rows = [
        {"prompt": f"Q{n}", "responses": replies[n::20], "scores": [*range(20)]} for n in range(20)
    ]
    assert "shortcut" not in kinds(prefdata.read(rows, pairing="all").inspect().figures)


@pytest.mark.parametrize("verbatim", [False, True])
def test_white_space_is_found_though_cleaning_removes_it(verbatim):
    rows = planted(fair_pairs(200), "rejected", " {}".format, every=1)
    figures = prefdata.read(rows, verbatim=verbatim).inspect().figures
    (found,) = figures["findings"]
    assert (found["kind"], found["pairs"], figures["predictable"]["now"]) == ("shortcut", 200, 1)
    assert found["examples"][0]["rejected"][:99] == rows[0]["rejected"][:99]


@pytest.mark.slow
def test_a_large_input_is_searched_in_a_sample(monkeypatch, several_tasks):
    monkeypatch.setattr("prefdata.audit.findings.sample.MOST_PAIRS", 600)
    figures = prefdata.inspect(planted(fair_pairs(2400), "chosen", "Indeed! {}".format, 5)).figures
    assert figures["searched"] <= 600 and figures["findings"][0]["sentence"].startswith("In about")
    assert figures["findings"][0]["pairs"] == pytest.approx(480, rel=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["orca.csv", "openai_dpo.jsonl.gz", "sharegpt_zh.json.gz"])
def test_real_files_with_their_sides_swapped_raise_no_alarm(real_data, name):
    rows = list(prefdata.read(real_data / "pairs" / name))
    assert shortcuts_in(rows) and not any(shortcuts_in(swapped(rows, seed)) for seed in range(4))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "worst"), [("orca.csv", "white space"), ("openai_dpo.jsonl.gz", "“Sure”")]
)
def test_on_real_files_the_remedy_leaves_what_it_said(real_data, inspected, name, worst):
    figures = inspected(real_data / "pairs" / name)
    assert worst in figures["findings"][0]["sentence"]
    assert "seem to come from different models" in str(prefdata.inspect(real_data / "pairs" / name))
    follow(figures)
    left = [each["sentence"] for each in inspected("clean.jsonl")["findings"]]
    assert left == figures["remedy"]["left"] and not any("Sure" in each for each in left)


def test_removing_an_opener_keeps_the_answer():
    replies = {
        "Sure! Paris.": "Paris.",
        "sure, I can help with that. Paris.": "Paris.",
        "Sure, here it is:\n\nParis.": "Paris.",
        "Sure, it is Paris. Go there.": "Sure, it is Paris. Go there.",
        "Surely Paris! Yes.": "Surely Paris! Yes.",
        "Sure!": "Sure!",
        "Sure, it is Paris! Bye.": "Sure, it is Paris! Bye.",
        "Sure, it is Paris, and here is why: art.": "Sure, it is Paris, and here is why: art.",
        "Sure, I think that Paris would help. Bye.": "Sure, I think that Paris would help. Bye.",
        "<think>Hm.</think>\nSure! Paris.": "<think>Hm.</think>\nParis.",
        "<think>Hm.</think>\nSure!": "<think>Hm.</think>\nSure!",
    }
    pairs = prefdata.read([pair("Q", text) for text in replies]).remove("opens:Sure")
    assert [chosen for _, chosen, _ in texts(pairs)] == list(replies.values())


@pytest.mark.parametrize("space", ["\t", "\u00a0", "\u200b "])
def test_an_unusual_space_is_found(space):
    rows = planted(fair_pairs(400), "chosen", lambda text: text.replace(" ", space, 1), 5)
    assert kinds(prefdata.inspect(rows).figures) == ["shortcut"]


def test_a_long_closer_is_removed_whole(inspected, tmp_path):
    closer = "\n\nI hope this helps! Let me know if you have any other questions about it."
    rows = fair_pairs(300)
    marked = planted(rows, "chosen", lambda text: text + closer, 3)
    follow(inspected(write_jsonl(tmp_path / "pairs.jsonl", marked)))
    assert texts(prefdata.read("clean.jsonl")) == texts(prefdata.read(rows))


def test_a_leaked_end_token_is_removed(inspected, tmp_path):
    marked = planted(rows := fair_pairs(300), "chosen", "{}</s>".format, 1)
    follow(inspected(write_jsonl(tmp_path / "pairs.jsonl", marked)))
    assert texts(prefdata.read("clean.jsonl")) == texts(prefdata.read(rows))


def test_an_opener_whose_sentence_holds_the_answer_is_not_to_be_removed():
    rows = [
        row
        | {
            "chosen": f"Sure, it is {n}! {row['chosen']}",
            "rejected": f"So it is {n}. {row['rejected']}",
        }
        for n, row in enumerate(fair_pairs(300))
    ]
    figures = prefdata.inspect(rows).figures
    assert "shortcut" in kinds(figures) and "--remove" not in figures["remedy"]["flags"]


def reasoned(text, is_marked):
    thought = f"{'Hmm' if is_marked else 'So'} {text}"
    return [{"role": "assistant", "content": "Done.", "reasoning_content": thought}]


def called(text, is_marked):
    function = {"name": "lookup" if is_marked else "search", "arguments": {"q": text}}
    return [{"role": "assistant", "content": "", "tool_calls": [{"function": function}]}]


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (reasoned, "reasoning that"),
        (called, "tool call that"),
        (lambda text, is_marked: "<think></think>" * is_marked + text, "empty <think>"),
        (lambda text, is_marked: f"<think>Hm.</think>{' ' * is_marked}{text}", "after </think>"),
    ],
)
def test_a_mark_outside_the_answer_is_found_and_mended(reply, said, inspected, tmp_path):
    rows = [
        row
        | {"chosen": reply(row["chosen"], False), "rejected": reply(row["rejected"], n % 4 == 0)}
        for n, row in enumerate(fair_pairs(400))
    ]
    figures = inspected(write_jsonl(tmp_path / "pairs.jsonl", rows))
    (found,) = (each for each in figures["findings"] if each["kind"] == "shortcut")
    assert said in found["sentence"] and found["pairs"] == 100 and found["examples"][0]["mark"]
    follow(figures)
    assert "shortcut" not in kinds(inspected("clean.jsonl"))


def test_the_flags_for_indentation_strip_it(inspected, tmp_path):
    marked = planted(rows := fair_pairs(200), "rejected", "    {}".format, 1)
    (found,) = inspected(write_jsonl(tmp_path / "pairs.jsonl", marked))["findings"]
    assert (
        main(["prepare", "pairs.jsonl", *found["remedy"]["flags"], "--text", "--out", "a.jsonl"])
        == 0
    )
    assert texts(prefdata.read("a.jsonl")) == texts(prefdata.read(rows))


def test_a_cut_within_a_character_is_no_shortcut():
    rows = planted(fair_pairs(300, words=CHINESE), "chosen", "{}\ufffd".format, 2)
    assert "shortcut" not in kinds(prefdata.inspect(rows).figures)


def test_a_closed_set_of_answers_is_no_junk():
    sides = itertools.cycle(itertools.permutations([f"The answer is {x}." for x in "ABCD"], 2))
    rows = [pair(row["prompt"], *next(sides)) for row in fair_pairs(240)]
    assert prefdata.inspect(rows).figures["findings"] == []


def test_no_command_is_advised_that_would_keep_nothing():
    audit = prefdata.inspect(
        [row | {"chosen": row["rejected"] + " " + row["chosen"]} for row in fair_pairs(200)]
    )
    assert audit.figures["remedy"]["commands"]["text"] is None and "keep no pair" in str(audit)
