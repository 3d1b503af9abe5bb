"""Every refusal and warning offers flags, which are run here as the user would paste them."""

import pytest

import prefdata
from prefdata import PrefdataError
from tests.sources.support import (
    BAD,
    FAIR,
    GOOD,
    RIGHT,
    SWAPPED,
    Q,
    both_ways,
    offers_in,
    read_with_flags,
)
from tests.sources.test_known_sets import SETS, annotation
from tests.support import assistant, pair, system, texts, user, write_jsonl


def battle(**labels):
    """Each keyword is a column, with its values when the first response wins and the second."""
    return both_ways(
        lambda a, b, n: (
            {"prompt": Q, "response_a": a, "response_b": b}
            | {name: values[n] for name, values in labels.items()}
        )
    )


def listed(name="responses", **labels):
    return both_ways(
        lambda a, b, n: {"prompt": Q, name: [a, b]} | {k: values[n] for k, values in labels.items()}
    )


WHOLE = {"chosen": [user(Q), assistant(GOOD)], "rejected": [user(Q), assistant(BAD)]}

# The rows, and words of the one condition that is true of them.
REFUSALS = {
    "other names": ([{"frage": Q, "gut": GOOD, "übel": BAD}], "`gut` is always"),
    "one other name": ([{"prompt": Q, "worse one": BAD, "chosen": GOOD}], "`chosen` is always"),
    "history and a rejected reply": (
        [{"messages": [user(Q)], "kept": GOOD, "rejected_response": BAD}],
        "`kept` is always",
    ),
    "no prompt": ([{"task": Q, "chosen": GOOD, "rejected": BAD}], "`task` is the prompt"),
    "nested prompt": ([{"meta": {"q": Q}, "chosen": GOOD, "rejected": BAD}], "`meta.q` is"),
    "two conversations": (
        [{"asked": [user(Q)], "draft": [user("Hm?")], "chosen": GOOD, "rejected": BAD}],
        "`asked` is",
    ),
    "prompt as history": ([{"history": Q, "chosen": GOOD, "rejected": BAD}], "`history` is"),
    "another prompt": ([{"prompt": "A summary of it", **WHOLE}], "start with their prompt"),
    "objects": ([pair(Q, {"body": GOOD}, {"body": BAD})], "`chosen.body` is always"),
    "a word": (
        both_ways(
            lambda a, b, n: {"q": Q, "t_left": a, "t_right": b, "pick": ("left", "right")[n]}
        ),
        "`pick` says",
    ),
    "scores": (
        both_ways(lambda a, b, n: {"prompt": Q, "gen_x": a, "gen_y": b, "r_x": 1 - n, "r_y": n}),
        "`r_x` scores",
    ),
    "0 and 1": (battle(label=(1, 0)), "1 means `response_a`"),
    "0, 1 and 2": (battle(label=(1, 2)) + battle(label=(0, 0)), "1 means `response_a` and 2"),
    "-1 first": (battle(label=(-1, 1)), "less than 0 means `response_a`"),
    "a signed scale": (battle(preference=(2, -3)), "more than 0 means `response_a`"),
    "a probability": (battle(label=(0.8, 0.1)), "more than 0.5 means `response_a`"),
    "true": (battle(label=(True, False)), "true means `response_a`"),
    "a loser": (battle(loser="ba"), "is b where `response_a` is the better"),
    "flags on the worse": (listed(is_rejected=([False, True], [True, False])), "a lower `is_rej"),
    "own words": (battle(winner=("old", "new")), "old means `response_a`"),
    "two labels": (battle(kind_winner="AB", safe_winner="BA"), "`kind_winner` says"),
    "two labels of a list": (listed("output", best="AB", safer="BA"), "`best` names"),
    "an index": (listed("output", preference=(0, 1)), "0 means the first"),
    "a list's own name": (listed("drafts", best=(1, 2)), "1 means the first response and 2"),
    "a list's marks": (listed(marks=([1, 2], [2, 1])), "a lower `marks`"),
    "best first": (listed()[:1], "best response first"),
    "an object of lists": (
        [{"question": Q, "answers": {"text": [BAD, GOOD], "score": [1, 5]}}],
        "a higher `answers.score`",
    ),
    "two flags": (
        [
            {
                "prompt": Q,
                "responses": [
                    {"text": text, "is_best": text == GOOD, "correct": text == BAD}
                    for text in (BAD, GOOD)
                ],
            }
        ],
        "`responses.is_best`",
    ),
    "a third response": (
        [
            {"prompt": Q, "answer_1": FAIR, "answer_2": BAD, "answer_3": GOOD}
            | {"score_1": 2, "score_2": 1, "score_3": 3}
        ],
        "all of them",
    ),
    "sides that name columns": (
        [pair(Q, "new", "base", base=BAD, new=GOOD)],
        "names the better of two columns",
    ),
    "sides that index a list": (listed(chosen=(0, 1), rejected=(1, 0)), "0 means the first"),
    "ratings": (
        [
            {"prompt": Q, "response": text, "helpfulness": mark, "verbosity": 4 - mark}
            for text, mark in ((BAD, 0), (GOOD, 3))
        ],
        "a higher `helpfulness`",
    ),
    "thumbs": (
        [{"prompt": Q, "completion": text, "label": text == GOOD} for text in (BAD, GOOD)],
        "a higher `label`",
    ),
    "Label Studio's own names": (
        [{"data": {"ask": Q, "one": BAD, "two": GOOD}, "annotations": [annotation("right")]}],
        "`data.one` is the first",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_shows_the_row_and_offers_flags_that_work(name, tmp_path):
    rows, truth = REFUSALS[name]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    with pytest.raises(PrefdataError, match=r"rows.jsonl.* row holds \S") as refusal:
        prefdata.read(path).collect()
    results = {
        condition: read_with_flags(path, flags)
        for condition, flags in offers_in(str(refusal.value)).items()
    }
    (right,) = [pairs for condition, pairs in results.items() if truth in condition]
    assert right and all(each == RIGHT for each in right)
    assert all(results.values())


@pytest.mark.parametrize("name", ["a word", "scores", "two labels", "Label Studio's own names"])
def test_no_fixed_order_is_offered_where_the_rows_have_a_label(name):
    with pytest.raises(PrefdataError) as refusal:
        prefdata.read(REFUSALS[name][0]).collect()
    assert "chosen=" not in str(refusal.value)


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": Q, "output": GOOD, "model": "m1"},
        {"prompt": Q, "completion": GOOD, "label": True},
    ],
)
def test_no_flags_are_offered_for_rows_that_hold_no_pairs(row):
    with pytest.raises(PrefdataError, match="two responses") as refusal:
        prefdata.read([row]).collect()
    assert not offers_in(str(refusal.value))


def test_a_path_that_no_row_has_is_refused(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [pair(Q, [{"body": GOOD}], BAD)])
    with pytest.raises(PrefdataError, match=r"no row has `chosen\.0\.bdy`") as refusal:
        read_with_flags(path, ["--column", "chosen=chosen[0].bdy"])
    (flags,) = offers_in(str(refusal.value)).values()
    assert read_with_flags(path, flags) == [RIGHT]


# The rows, what they give, the column to be named, and what the first offer gives instead.
WARNINGS = {
    "a second label": (
        both_ways(
            lambda a, b, n: (
                {"prompt": Q, "response_0": a, "response_1": b}
                | {"better_response_id": n, "safer_response_id": 1 - n}
            )
        ),
        "`safer_response_id`",
        [SWAPPED] * 2,
    ),
    "scores beside a label": (
        battle(winner="AB", score_a=(1, 2), score_b=(2, 1)),
        "`score_a`, `score_b`",
        [SWAPPED] * 2,
    ),
    "a label beside scores": (
        listed(scores=([2, 1], [1, 2]), best="BA"),
        "`best`",
        [SWAPPED] * 2,
    ),
    "a second score": (
        [
            {
                "prompt": Q,
                "completions": [
                    {"response": text, "overall_score": mark, "fine_score": 9 - mark}
                    for text, mark in ((BAD, 1), (GOOD, 5))
                ],
            }
        ],
        "`completions.fine_score`",
        [SWAPPED],
    ),
    "a label beside sides": (
        [pair(Q, GOOD, BAD, label=n) for n in (0, 1)],
        "`label`",
        [RIGHT, SWAPPED],
    ),
    "scores against the sides": (
        [pair(Q, GOOD, BAD, score_chosen=1, score_rejected=2)],
        "higher score",
        [SWAPPED],
    ),
    "only ones, from 1": (
        [{"prompt": Q, "output_1": GOOD, "output_2": BAD, "label": 1}],
        "taken to mean `output_1`",
        [SWAPPED],
    ),
    "only ones, from 0": (
        [{"prompt": Q, "output_0": BAD, "output_1": GOOD, "label": 1}],
        "taken to mean `output_1`",
        [SWAPPED],
    ),
    "context": (
        [pair(Q, GOOD, BAD, retrievedContext="A map shows it.")],
        "`retrievedContext`",
        [([f"{Q}\nA map shows it."], GOOD, BAD)],
    ),
    "context inside the prompt": (
        [pair({"text": Q, "passage": "A map shows it."}, GOOD, BAD)],
        "`prompt.passage`",
        [([f"{Q}\nA map shows it."], GOOD, BAD)],
    ),
    "a system message": (
        [pair(Q, GOOD, BAD, custom_system_prompt="Be kind.")],
        "`custom_system_prompt`",
        [(["Be kind.", Q], GOOD, BAD)],
    ),
    "earlier turns": (
        [pair(Q, GOOD, BAD, before=[user("Hi there."), assistant("Hello.")])],
        "`before`",
        [(["Hi there.", "Hello.", Q], GOOD, BAD)],
    ),
    "another model's conversation": (
        [pair(Q, GOOD, BAD, baseline=[system("Be kind."), user(Q), assistant(GOOD)])],
        "`baseline`",
        [(["Be kind.", Q], GOOD, BAD)],
    ),
    "a title": (
        [SETS["OpenAI's summaries"](GOOD, BAD, 0) | {"info": {"title": "On maps", "post": Q}}],
        "`info.title`",
        [([f"On maps\n{Q}"], GOOD, BAD)],
    ),
    "a repeated prompt": (
        [pair(Q, f"{Q} {GOOD}", f"{Q}\n{BAD}")],
        "removed",
        [([Q], f"{Q} {GOOD}", f"{Q}\n{BAD}")],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WARNINGS)
def test_what_reading_passes_over_is_named_with_flags_that_use_it(name, tmp_path, warnings):
    rows, named, otherwise = WARNINGS[name]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    assert texts(prefdata.read(path)) == [RIGHT] * len(rows)
    (warning,) = warnings
    assert named in warning
    results = [read_with_flags(path, flags) for flags in offers_in(warning).values()]
    assert results[0] == otherwise and all(results)


@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        ([pair(chat_template_kwargs={"enable_thinking": False})], {}),
        ([pair(prompt_id="p 1", label="small talk", chosen_model="a", question="Why?")], {}),
        ([{"prompt": Q, **WHOLE, "messages": WHOLE["chosen"]}], {}),
        ([pair(label=1, context="A map shows it.")], {"winner": "", "input": ""}),
        (battle(winner="AB", safe_winner="BA"), {"winner": "winner"}),
    ],
)
def test_no_warning_for_columns_that_are_used_harmless_or_settled(rows, columns, warnings):
    assert len(prefdata.read(rows, columns=columns).collect()) == len(rows)
    assert not warnings


def test_our_own_pairs_do_not_raise_their_old_label_again(warnings):
    assert texts(prefdata.read(prefdata.read(battle(winner="AB")).collect())) == [RIGHT] * 2
    assert not warnings


def test_a_role_that_the_layout_lacks_is_not_accepted_in_silence(warnings):
    prefdata.read([pair(pick="B")], columns={"winner": "pick"}).collect()
    assert warnings == ["<rows>: --column winner=pick does nothing in the layout pairs."]
