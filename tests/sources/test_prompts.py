"""Where the prompt ends and the responses begin."""

import pytest

import prefdata
from prefdata.engine.plan import Plan
from prefdata.layouts.options import ReadOptions
from prefdata.sources.selection import Selection
from tests.sources.support import BAD, GOOD, RIGHT, Q
from tests.sources.test_known_sets import SETS
from tests.support import assistant, drops, pair, system, texts, user

EARLIER = [system("Be kind."), user("Hi."), assistant("Hello.")]
CALL = assistant("") | {"tool_calls": [{"name": "find", "arguments": {}}]}
RESULT = {"role": "tool", "content": "north"}


def verbatim(rows):
    return texts(prefdata.Pairs(Plan((rows,), Selection(), ReadOptions(verbatim=True))))


@pytest.mark.parametrize("name", ["dialog", "history"])
def test_messages_under_any_name_are_the_prompt_of_bare_replies(name):
    row = {name: [user(Q)], "chosen": "Well, north.", "rejected": "Well, south."}
    assert texts(prefdata.read([row])) == [([Q], "Well, north.", "Well, south.")]


@pytest.mark.parametrize("ending", [[], [assistant(GOOD)], [assistant("A third reply.")]])
def test_a_question_beside_its_whole_conversation_keeps_the_earlier_turns(ending, small_tasks):
    short = [pair(Q, GOOD, BAD, messages=[user(Q), *ending])] * 300
    pairs = prefdata.read([*short, pair(Q, GOOD, BAD, messages=[*EARLIER, user(Q), *ending])])
    assert texts(pairs) == [RIGHT] * 300 + [(["Be kind.", "Hi.", "Hello.", Q], GOOD, BAD)]


def test_a_conversation_that_adds_nothing_is_still_read_by_columns(monkeypatch):
    monkeypatch.setattr("prefdata.reading.pairs.read_rows", None)
    rows = [pair(Q, GOOD, BAD, messages=[user(Q), assistant(GOOD)])]
    assert texts(prefdata.read(rows)) == [RIGHT]


def test_a_conversation_that_goes_on_past_the_prompt_is_not_passed_over(warnings):
    rows = [pair(Q, GOOD, BAD, messages=[user(Q), assistant("Hm."), user("And Rome?")])]
    assert texts(prefdata.read(rows)) == [RIGHT]
    assert "`messages` is not part of it" in warnings[0]


def test_a_repeated_prompt_is_removed_and_counted():
    rows = [pair(Q, f"{Q} {GOOD}", f"{Q}{BAD}")] * 9 + [pair(Q, GOOD, BAD)]
    assert texts(prefdata.read(rows)) == [RIGHT] * 10
    assert prefdata.read(rows).counts()[0]["changed"] == {"prompt_removed_from_responses": 9}


@pytest.mark.parametrize(
    "rows",
    [
        [pair("Hi", "Hi there.", "Hi you."), *[pair()] * 9],
        [pair("Ant", "Antelope", "Anthem")],
        [pair("Hi", "Hi there.", "Go away.")],
    ],
)
def test_a_reply_that_echoes_its_prompt_stays_whole(rows):
    assert texts(prefdata.read(rows))[0][1] == rows[0]["chosen"]


def test_verbatim_text_keeps_its_spaces_and_marks():
    assert verbatim([pair("It is", "It is blue", "It is\nred")]) == [(["It is"], " blue", "\nred")]
    marked = "Hi\n<extra_id_1>Assistant\nHello\n<extra_id_1>User\nAnd?"
    row = SETS["HelpSteer 2"](GOOD, BAD, 0) | {"prompt": marked}
    assert verbatim([row]) == [([marked], GOOD, BAD)]


def roles(rows, **options):
    """Each pair as the first letters of the roles in its prompt and in each response."""
    table = prefdata.read(rows, responses="trajectory", **options).collect()
    return [
        tuple("".join(m["role"][0] for m in row[part]) for part in pair())
        for row in table.to_pylist()
    ]


LONG, SHORT = [CALL, RESULT, assistant(GOOD)], [assistant(BAD)]
TRAJECTORIES = {
    "beside a prompt": pair([user(Q)], LONG, SHORT),
    "whole": {"chosen": [user(Q), *LONG], "rejected": [user(Q), *SHORT]},
    "one whole": pair([user(Q)], [user(Q), *LONG], BAD),
    "winner": {"prompt": Q, "response_a": SHORT, "response_b": LONG, "winner": "B"},
    "ranked": {"prompt": Q, "responses": [SHORT, LONG], "scores": [0, 1]},
    "several": pair(Q, LONG, [SHORT]),
    "ms-swift": {
        "messages": [
            user(Q),
            {"role": "tool_call", "content": '{"name": "find", "arguments": {}}'},
            {"role": "tool_response", "content": "north"},
            assistant(GOOD),
        ],
        "rejected_messages": [user(Q), *SHORT],
        "source": "made-up",
    },
}


@pytest.mark.parametrize("name", TRAJECTORIES)
def test_a_trajectory_is_all_that_follows_the_shared_history(name):
    rows = [TRAJECTORIES[name]] * 2
    assert roles(rows) == [("u", "ata", "a")] * 2
    found, plain = (
        prefdata.read(each, responses="trajectory").collect()["id"][0]
        for each in (rows, [TRAJECTORIES["beside a prompt"]] * 2)
    )
    assert found == plain
    assert drops(prefdata.read(rows)) == {"histories_differ": 2}


def test_steps_that_both_sides_share_belong_to_the_prompt():
    assert roles([pair(Q, LONG, [CALL, RESULT, *SHORT])]) == [("uat", "a", "a")]
    assert roles([{"messages": [user(Q), *LONG], "rejected_response": BAD}]) == [("uat", "a", "a")]


def test_a_shared_call_with_different_results_belongs_to_both_responses():
    other = [CALL, RESULT | {"content": "south"}, *SHORT]
    assert roles([pair(Q, LONG, other)]) == [("u", "ata", "ata")]


def test_transcripts_are_divided_at_their_first_difference():
    row = {
        side: f"\n\nHuman: Hi\n\nAssistant: {first}\n\nHuman: More\n\nAssistant: Done"
        for side, first in (("chosen", "Hello"), ("rejected", "Go away"))
    }
    assert roles([row]) == [("u", "aua", "aua")]


def test_pairs_of_one_reply_each_are_the_same_as_trajectories():
    rows = [pair([*EARLIER, user(Q)], GOOD, BAD), pair()]
    as_trajectories = prefdata.read(rows, responses="trajectory").collect()
    assert as_trajectories.to_pylist() == prefdata.read(rows).collect().to_pylist()


def test_trajectories_that_answer_different_prompts_or_nothing_are_counted():
    rows = [
        {"chosen": [user(Q), *LONG], "rejected": [user("And Rome?"), *SHORT]},
        {"chosen": [user(Q), *LONG], "rejected": [user(Q)]},
    ]
    found = drops(prefdata.read(rows, responses="trajectory"))
    assert found == {"prompts_differ": 1, "ends_without_a_reply": 1}
