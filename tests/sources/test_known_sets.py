"""Rows of our own, in the schemas that well-known data sets and tools publish."""

import json

import pandas as pd
import pyarrow as pa
import pytest

import prefdata
from prefdata.pipeline import plan_of
from prefdata.pipeline import tested_in as questions_in
from tests.sources.support import BAD, GOOD, RIGHT, Q, both_ways
from tests.support import assistant, drops, pair, system, texts, user


def annotation(selected, **more):
    return {"result": [{"type": "pairwise", "value": {"selected": selected}}], **more}


def task(first, second, *annotations):
    data = {"prompt": Q, "answer1": first, "answer2": second}
    return {"id": 1, "data": data, "annotations": list(annotations)}


def parts(text):
    return [{"type": "text", "text": text, "image": None}]


def node(text, role="assistant", rank=None, replies=()):
    return {"message_id": text, "text": text, "role": role, "rank": rank, "replies": list(replies)}


# Each makes a row from its two responses, and the place of the better.
SETS = {
    "HelpSteer 2": lambda a, b, n: {
        "prompt": Q,
        "response_1": a,
        "response_2": b,
        "preference_strength": (-3, 1)[n],
        "preference_statement": "One of them is right.",
    },
    "HelpSteer 3": lambda a, b, n: {
        "context": [user(Q)],
        "response1": a,
        "response2": b,
        "overall_preference": (-1, 1)[n],
        "individual_preference": [{"score": 2, "reasoning": "It is right."}],
    },
    "SHP": lambda a, b, n: {
        "history": Q,
        "human_ref_A": a,
        "human_ref_B": b,
        "labels": 1 - n,
        "score_A": (7, 2)[n],
        "score_B": (2, 7)[n],
        "score_ratio": 3.5,
    },
    "WebGPT": lambda a, b, n: {
        "question": {"dataset": "made-up", "id": "q", "full_text": Q},
        "answer_0": a,
        "answer_1": b,
        "score_0": (0.5, -1.0)[n],
        "score_1": (-0.5, 1.0)[n],
    },
    "OpenAI's summaries": lambda a, b, n: {
        "info": {"id": "p", "post": None, "article": None} | {("post", "article")[n]: Q},
        "summaries": [{"text": text, "policy": "ref"} for text in (a, b)],
        "choice": n,
    },
    "RewardBench 2": lambda *_: pair(Q, [GOOD], [BAD], num_correct=1, models=["m", "n"]),
    "Arena 55k": lambda a, b, n: {
        "prompt": json.dumps([Q]),
        "response_a": json.dumps([a]),
        "response_b": json.dumps([b]),
        "winner_model_a": 1 - n,
        "winner_model_b": n,
        "winner_tie": 0,
    },
    "Arena 140k": lambda a, b, n: {
        "model_a": "m",
        "model_b": "n",
        "winner": ("model_a", "model_b")[n],
        "conversation_a": [user(parts(Q)), assistant(parts(a))],
        "conversation_b": [user(parts(Q)), assistant(parts(b))],
    },
    "Nectar": lambda a, b, n: {
        "prompt": f"\n\nHuman: {Q}\n\nAssistant: ",
        "answers": [{"answer": a, "rank": 1 + n}, {"answer": b, "rank": 2 - n}],
        "turns": 1,
    },
    "ms-swift": lambda *_: {"messages": [user(Q), assistant(GOOD)], "rejected_response": BAD},
    "ms-swift, whole": lambda *_: {
        "messages": [user(Q), assistant(GOOD)],
        "rejected_messages": [user(Q), assistant(BAD)],
    },
    "ms-swift, query": lambda *_: {"query": Q, "response": GOOD, "rejected_response": BAD},
    "Label Studio": lambda a, b, n: task(a, b, annotation(("left", "right")[n])),
    "Vertex": lambda a, b, n: {
        "contents": [{"role": "user", "parts": [{"text": Q}]}],
        "completions": [
            {"score": score, "completion": {"role": "model", "parts": [{"text": text}]}}
            for text, score in ((a, 1 - n), (b, n))
        ],
    },
    "Bedrock": lambda a, b, _: {
        "schemaVersion": "bedrock-conversation-2024",
        "messages": [
            user([{"text": Q}]),
            {
                "role": "assistant",
                "candidates": [
                    {
                        "content": [{"text": text[:3]}, {"text": text[3:]}],
                        "preferenceLabel": "preferred" if text == GOOD else "non-preferred",
                    }
                    for text in (a, b)
                ],
            },
        ],
    },
    "OpenAssistant, nested": lambda a, b, n: node(
        Q, "prompter", replies=[node(a, rank=n), node(b, rank=1 - n)]
    ),
    "transcripts with scores": lambda a, b, n: {
        "text": [f"\n\nHuman: {Q}\n\nAssistant: {text}" for text in (a, b)],
        "score": [1 - n, n],
        "source": "made-up",
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("form", ["json", "arrow", "csv"])
@pytest.mark.parametrize("name", SETS)
def test_a_known_set_reads_with_no_options_and_no_warning(name, form, warnings, tmp_path):
    source = both_ways(SETS[name])
    if form == "arrow":
        source = pa.Table.from_pylist(source)
    elif form == "csv":
        pd.DataFrame(source).to_csv(source := tmp_path / "set.csv")
    assert texts(prefdata.read(source)) == [RIGHT] * 2
    assert not warnings


@pytest.mark.parametrize("name", ["SHP", "OpenAI's summaries", "Vertex", "Bedrock", "Label Studio"])
def test_a_known_sets_prompts_can_be_excluded(name):
    assert questions_in([both_ways(SETS[name])], plan_of(prefdata.read())).questions == [Q.lower()]


def test_naming_helpsteers_label_keeps_its_scale():
    rows = both_ways(SETS["HelpSteer 3"])
    pairs = prefdata.read(
        [*rows, rows[0] | {"overall_preference": 0}], columns={"winner": "overall_preference"}
    )
    assert (texts(pairs), drops(pairs)) == ([RIGHT] * 2, {"tie": 1})


def test_helpsteers_marked_turns_become_messages():
    prompt = f"Hi\n<extra_id_1>Assistant\nHello\n<extra_id_1>User\n{Q}"
    compared = [SETS["HelpSteer 2"](GOOD, BAD, 0) | {"prompt": prompt}]
    rated = [
        {"prompt": prompt, "response": text, "helpfulness": mark, "verbosity": 2}
        for text, mark in ((BAD, 1), (GOOD, 4))
    ]
    for pairs in (prefdata.read(compared), prefdata.read(rated, columns={"score": "helpfulness"})):
        assert pairs.collect()["prompt"].to_pylist() == [[user("Hi"), assistant("Hello"), user(Q)]]


def test_a_copy_of_a_known_set_with_its_own_sides_keeps_them():
    row = SETS["HelpSteer 3"](BAD, GOOD, 0) | {"chosen": GOOD, "rejected": BAD}
    assert texts(prefdata.read([row])) == [RIGHT]


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("Vertex", {"system_instruction": {"parts": [{"text": "Be "}, {"text": "kind."}]}}),
        ("Vertex", {"systemInstruction": {"role": "system", "parts": [{"text": "Be kind."}]}}),
        ("Bedrock", {"system": [{"text": "Be kind."}]}),
    ],
)
def test_a_system_message_may_be_in_parts(name, column):
    table = prefdata.read([SETS[name](GOOD, BAD, 0) | column]).collect()
    assert table["prompt"].to_pylist() == [[system("Be kind."), user(Q)]]


def test_label_studios_annotations_go_by_their_majority():
    left, right = annotation("left"), annotation("right")
    comment = {"result": [{"type": "textarea", "value": {"text": ["Hard to say."]}}]}
    rows = [
        task(BAD, GOOD, left, right, right),
        task(GOOD, BAD, annotation("right", was_cancelled=True), comment, left),
        task(GOOD, BAD, left, right),
        task(GOOD, BAD),
    ]
    pairs = prefdata.read(rows)
    assert (texts(pairs), drops(pairs)) == ([RIGHT] * 2, {"tie": 1, "no_label": 1})


def test_ms_swifts_agent_roles_read_as_openais():
    calls = [{"name": "find", "arguments": {"town": town}} for town in ("Oslo", "Rome")]
    results = ["north", "south"]
    swift = [
        user(Q),
        assistant("Looking."),
        *({"role": "tool_call", "content": json.dumps(call)} for call in calls),
        *({"role": "tool_response", "content": text} for text in results),
        assistant(GOOD),
    ]
    openai = [
        user(Q),
        assistant("Looking.")
        | {"tool_calls": [{"type": "function", "function": c} for c in calls]},
        *({"role": "tool", "content": text} for text in results),
    ]
    found = prefdata.read([{"messages": swift, "rejected_response": BAD}]).collect()
    assert found.to_pylist() == prefdata.read([pair(openai, GOOD, BAD)]).collect().to_pylist()
