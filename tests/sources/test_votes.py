"""Labels from several people, candidates that failed, and rows that refer to other files."""

import random

import pytest

import prefdata
from prefdata import PrefdataError
from prefdata.cli import main
from tests.sources.support import BAD, FAIR, GOOD, RIGHT, SWAPPED, Q, offers_in, read_with_flags
from tests.support import drops, pair, random_pairs, texts, write_jsonl


def offered(tmp_path, rows):
    """The pairs that each offer gives, in their order."""
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    with pytest.raises(PrefdataError) as refusal:
        prefdata.read(path).collect()
    return {
        why: read_with_flags(path, flags) for why, flags in offers_in(str(refusal.value)).items()
    }


def voted(label, **columns):
    return {"prompt": Q, "response_a": GOOD, "response_b": BAD, "preference": label, **columns}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("votes", "expected"),
    [
        ("A A B A", [RIGHT]),
        ("A B B", [SWAPPED]),
        ("A A tie", [RIGHT]),
        ("A tie tie", []),
        ("A tie", []),
        ("A B", []),
        ("A A B tie tie", []),
    ],
)
def test_a_clear_majority_wins_and_ties_are_votes(votes, expected, small_tasks):
    rows = [voted(vote) for vote in votes.split()]
    rows[-1] |= {"response_a": BAD, "response_b": GOOD + " "}
    rows[-1]["preference"] = {"A": "B", "B": "A", "tie": "tie"}[rows[-1]["preference"]]
    others = [voted("A", prompt=f"Item {n}?") for n in range(150)]
    pairs = prefdata.read([*rows[:-1], *others, rows[-1]]).clean().dedup()
    assert [each for each in texts(pairs.dedup()) if each[0] == [Q]] == expected
    assert sum(drops(pairs).values()) == len(rows) - len(expected)
    assert texts(prefdata.read([voted(votes.split())])) == expected


@pytest.mark.parametrize("status", ["discarded", "draft", "DISCARDED"])
def test_a_vote_that_was_not_cast_does_not_count(status):
    votes, states = ["B", "B", "A"], [status, status, "submitted"]
    nested = [{"value": vote, "status": state} for vote, state in zip(votes, states, strict=True)]
    assert texts(prefdata.read([voted(nested)])) == [RIGHT]
    assert texts(prefdata.read([voted(votes, **{"preference.status": states})])) == [RIGHT]
    assert texts(prefdata.read([voted({"value": votes, "state": states})])) == [RIGHT]
    flags = [{"value": each["value"], status: each["status"] == status} for each in nested]
    assert texts(prefdata.read([voted(flags)])) == [RIGHT]
    rows = [voted(each["value"], status=each["status"]) for each in nested]
    assert texts(prefdata.read(rows).dedup()) == [RIGHT]
    with pytest.raises(PrefdataError, match="the status 'disputed'"):
        prefdata.read([voted([{"value": "A", "status": "disputed"}])]).collect()
    assert drops(prefdata.read([voted(nested[:2]), voted(nested)])) == {"no_label": 1}


@pytest.mark.parametrize(
    ("ranking", "expected"),
    [
        ({"rank": [2, 1], "value": ["response_b", "response_a"]}, [RIGHT]),
        ([{"rank": 1, "value": "response_b"}, {"rank": 2, "value": "response_a"}], [SWAPPED]),
        ({"rank": [1, 1], "value": ["response_b", "response_a"]}, []),
    ],
)
def test_a_ranking_is_one_vote(ranking, expected):
    assert texts(prefdata.read([voted([{"value": ranking, "status": "submitted"}])])) == expected


def test_a_review_beside_the_sides_is_named_and_offered(tmp_path, warnings):
    path = write_jsonl(
        tmp_path / "rows.jsonl", [pair(Q, GOOD, BAD, **{"vote.responses": ["rejected"]})]
    )
    assert texts(prefdata.read(path)) == [RIGHT]
    assert read_with_flags(path, offers_in(warnings[0])["`vote.responses` should decide"]) == [
        SWAPPED
    ]


@pytest.mark.parametrize("order", [[2, 0, 1], [3, 1, 2]])
def test_places_in_order_are_offered_beside_ranks(tmp_path, order):
    offers = offered(tmp_path, [{"prompt": Q, "responses": [FAIR, BAD, GOOD], "ranking": order}])
    assert offers["`ranking` lists the responses' places, best first"] == [RIGHT]
    assert offers["a lower `ranking` is better"] == [([Q], BAD, FAIR)]


def test_copies_of_the_prompt_are_no_responses(tmp_path):
    rows = [{"q_chosen": Q, "r_chosen": GOOD, "q_reject": Q, "r_reject": BAD}]
    offers = list(offered(tmp_path, rows).values())
    assert offers and all(pairs == [RIGHT] for pairs in offers)


@pytest.mark.slow
@pytest.mark.parametrize("column", ["response", "responses", "drafts"])
@pytest.mark.parametrize("way", [1, -1])
def test_each_response_may_stand_beside_its_score(tmp_path, column, way):
    assert texts(
        prefdata.read([{"query": Q, column: [[BAD, 0.0][::way], [GOOD, 1.0][::way]]}])
    ) == [RIGHT]
    offers = offered(tmp_path, [{"query": Q, column: [[BAD, 1][::way], [GOOD, 0][::way]]}])
    assert [pairs for why, pairs in offers.items() if "a lower" in why] == [[RIGHT]]


@pytest.mark.parametrize("failed", [None, "", " ", {"role": "assistant", "content": None}])
def test_a_failed_generation_is_no_candidate(failed):
    candidates, scores = [BAD, failed, GOOD], [3, 1, 5]
    rated = [{"prompt": Q, "response": r, "n": n} for r, n in zip(candidates, scores, strict=True)]
    for pairs in (
        prefdata.read([{"prompt": Q, "generations": candidates, "ratings": scores}]),
        prefdata.read(rated, columns={"score": "n"}),
    ):
        assert texts(pairs) == [RIGHT]
        assert pairs.counts()[0]["changed"] == {"blank_response_left_out": 1}


@pytest.mark.parametrize("asked", [f"Human: {Q}", f"User: {Q}\nAssistant:", Q])
def test_speaker_marks_are_no_part_of_a_turn(asked):
    rows = [pair(asked, f"Assistant: {GOOD}", f"Assistant: {BAD}")]
    assert texts(prefdata.read(rows)) == [RIGHT]
    assert prefdata.read(rows).counts()[0]["changed"] == {"speaker_marks_removed": 1}
    assert texts(prefdata.read(rows, verbatim=True))[0][1] == f"Assistant: {GOOD}"


def test_a_mark_in_one_row_stays_and_an_unknown_one_in_all_is_named(warnings):
    odd = pair("User: admin\nWhy does this login fail?", "AI: maybe.", "AI: no.")
    assert texts(prefdata.read([odd, *random_pairs(5)]))[0][:2] == ([odd["prompt"]], "AI: maybe.")
    prefdata.read(
        [row | {"rejected": f"A: {row['rejected']}"} for row in random_pairs(5)]
    ).collect()
    assert [w for w in warnings if "the rejected replies start with 'A:'" in w]


def test_rated_rows_give_the_same_pairs_however_they_are_filed(tmp_path):
    rng = random.Random(0)
    rows = [
        {"prompt": f"{n % 20}?", "response": f"Reply {n}", "stars": rng.random()} for n in range(80)
    ]
    whole = write_jsonl(tmp_path / "whole.jsonl", rows)
    halves = [write_jsonl(tmp_path / "first.jsonl", rows[:30]), tmp_path / "second.csv"]
    halves[1].write_text(
        "Prompt;response;stars\n" + "".join("{};{};{}\n".format(*r.values()) for r in rows[30:])
    )
    one, two = (prefdata.read(each, columns={"score": "stars"}) for each in (whole, halves))
    assert texts(one) == texts(two) and len(one) == 20


@pytest.mark.parametrize("score", [float, str])
def test_reversed_scores_are_found_in_any_row(warnings, score):
    rows = [
        row | {"chosen_score": score(int(n < 300)), "rejected_score": score(0.5)}
        for n, row in enumerate(random_pairs(400))
    ]
    prefdata.read(rows).collect()
    assert "higher score in 100 of the 400 pairs" in warnings[0] and offers_in(warnings[0])


@pytest.mark.parametrize(
    "command",
    [
        "inspect",
        "show",
        "prepare --text --out {}/out.jsonl",
        "prepare --tokenizer {1} --out {0}/out",
    ],
)
def test_every_command_shows_how_it_read(tmp_path, toy_tokenizer, capsys, command):
    rows = [
        {"question": Q, "answer_a": BAD, "answer_b": f"{GOOD}\x1b[2J", "label": "B", "topic": 1}
    ]
    file = write_jsonl(tmp_path / "rows.jsonl", rows)
    assert main([*command.format(tmp_path, toy_tokenizer).split(), str(file)]) == 0
    out = capsys.readouterr().out
    assert "response_a from answer_a" in out and "winner from label" in out
    assert "Columns not used: topic" in out and "\x1b" not in out
    assert out.index(Q) < out.index(GOOD) < out.index(BAD)
