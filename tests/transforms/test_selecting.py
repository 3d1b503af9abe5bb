import unicodedata
from bisect import bisect
from collections import Counter

import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import prefdata
from prefdata import PrefdataError, transforms
from prefdata.table.questions import questions_of
from tests.support import assistant, drops, pair, random_pairs, texts, user, words_in

ROWS = random_pairs(600)


def ids(pairs):
    return set(pairs.collect()["id"].to_pylist())


@pytest.mark.slow
def test_adding_rows_moves_no_old_row_between_splits(small_tasks):
    train, held_out = map(ids, prefdata.read(ROWS[:300]).split(0.2))
    more_train, more_held_out = map(ids, prefdata.read(ROWS[::-1]).split(0.2))
    assert train < more_train and held_out < more_held_out and not more_train & more_held_out
    assert len(more_held_out) == pytest.approx(120, abs=30)
    assert more_held_out != ids(prefdata.read(ROWS).split(0.2, seed=1)[1])


def test_the_split_follows_the_normalised_first_user_turn():
    variants = ["Café  no {}?", " CAFE\u0301 no {}?\n", "Ｃafé no {}?"]
    rows = [
        pair([user(v.format(n)), assistant("a"), user(v)], topic=n)
        for n in range(40)
        for v in variants
    ]
    train, held_out = (
        set(part.collect()["topic"].to_pylist()) for part in prefdata.read(rows).split(0.5)
    )
    assert train and held_out and not train & held_out


def test_a_second_split_draws_afresh():
    train, _ = prefdata.read(ROWS).split(0.2)
    assert len(ids(train.split(0.2)[1])) == pytest.approx(96, abs=30)


def test_duplicates_meet_across_pieces(small_tasks):
    flipped = [pair(row["prompt"], row["rejected"], row["chosen"]) for row in ROWS[:10]]
    pairs = prefdata.read(ROWS + ROWS[100:150] + flipped).dedup()
    assert drops(pairs) == {"duplicate": 50, "contradictory_labels": 20}
    assert [prompt[0] for prompt, _, _ in texts(pairs)] == [row["prompt"] for row in ROWS[10:]]


def test_balancing_is_exact_over_all_buckets(small_tasks):
    def cells(pairs):
        gaps = (words_in(chosen) - words_in(rejected) for _, chosen, rejected in texts(pairs))
        return Counter((bisect([1, 5, 10, 20, 40, 80], abs(gap)), gap > 0) for gap in gaps)

    before, after = cells(prefdata.read(ROWS)), cells(prefdata.read(ROWS).balance())
    assert after[0, False] == before[0, False] > 0
    for size in range(1, 6):
        assert (
            after[size, True] == after[size, False] == min(before[size, True], before[size, False])
        )


def test_filters_count_what_they_drop():
    pairs = prefdata.read([pair("a", "x y z", score=1), pair("b", score=5), pair("c", score=None)])
    assert drops(pairs.filter(pl.col("score") > 2)) == {"filtered_out": 1, "filter_gave_null": 1}
    assert len(pairs.filter("chosen_words = 3 AND prompt_text <> 'b'").collect()) == 2
    with pytest.raises(PrefdataError, match="The columns are"):
        pairs.filter("scor > 2").collect()


@pytest.mark.parametrize("condition", [pl.col("x") > pl.col("x").mean(), pl.col("x").is_unique()])
def test_an_expression_over_other_rows_is_refused(condition):
    with pytest.raises(PrefdataError, match="other rows"):
        prefdata.read([pair(x=1)]).filter(condition).collect()


@pytest.mark.parametrize(
    "condition",
    [
        "source IN ('a', 'c')",
        "score >= 9.5",
        "CAST(text AS DOUBLE) > 9.5",
        "chosen_words < 1.5 * score - 12",
        pl.col("source").map_elements(lambda name: name.encode() == b"a", return_dtype=pl.Boolean),
    ],
)
def test_everyday_filters(condition):
    rows = [pair(source="a", score=11, text="11"), pair(source="b", score=9, text="9")]
    assert prefdata.read(rows).filter(condition).collect()["source"].to_pylist() == ["a"]


def test_numbers_held_as_text_are_not_compared_as_text():
    with pytest.raises(PrefdataError, match="CAST"):
        prefdata.read([pair(a="10", b="9")]).filter("a > b").collect()


@pytest.mark.slow
def test_a_map_rewrites_text_and_dedup_sees_the_result(small_tasks):
    shouted = [row | {"chosen": row["chosen"].upper()} for row in ROWS]
    mapped = prefdata.read(ROWS + shouted).map(
        chosen_text=pl.col("chosen_text").str.to_uppercase(), gap="chosen_words - rejected_words"
    )
    assert mapped.counts()[1]["changed"] == {"text": 600}
    table = mapped.dedup().collect()
    assert table.drop_columns("gap") == prefdata.read(shouted).collect()
    assert table["gap"].to_pylist() == [
        words_in(r["chosen"]) - words_in(r["rejected"]) for r in ROWS
    ]


def test_a_map_of_the_prompt_changes_its_last_user_turn():
    pairs = prefdata.read([pair([user("a"), assistant("b"), user("c")])])
    assert texts(pairs.map(prompt_text=pl.col("prompt_text") + "!"))[0][0] == ["a", "b", "c!"]
    with pytest.raises(PrefdataError, match="set chosen_text"):
        pairs.map(chosen=pl.lit("x")).collect()


def test_prompts_of_an_evaluation_set_are_excluded():
    questions = [{"instruction": row["prompt"].upper(), "output": "An answer."} for row in ROWS[:7]]
    pairs = prefdata.read(ROWS).exclude_prompts(questions, ROWS[5:12])
    assert drops(pairs) == {"prompt_in_eval_set": 12}


def test_plain_functions_equal_the_pipeline(toy_tokenizer):
    rows = [*ROWS[:80], ROWS[0], pair(chosen="")]
    table = transforms.dedup(transforms.clean(prefdata.read(rows).collect()))
    table = transforms.lift(
        transforms.rcbt(transforms.balance(transforms.split(table, eval=0.2)), seed=3)
    )
    pairs = prefdata.read(rows).clean().dedup().split(0.2)[0].balance().rcbt(seed=3).lift()
    assert table.to_pylist() == pairs.collect().to_pylist()
    table = transforms.limit_length(
        transforms.poet(transforms.tokenize(table, toy_tokenizer)), max_length=120
    )
    assert (
        table.to_pylist()
        == pairs.tokenize(toy_tokenizer, max_length=120).poet().collect().to_pylist()
    )


def test_a_wrong_order_or_setting_fails_before_any_data_is_read():
    pairs = prefdata.read("no such file")
    assert not hasattr(pairs, "poet") and not hasattr(pairs, "pack")
    for wrong, message in [
        (lambda: pairs.rcbt().split(), "before rcbt"),
        (lambda: pairs.lift().dedup(), "before rcbt"),
        (lambda: pairs.rcbt().rcbt(), "already"),
        (lambda: pairs.split(1.5), "below 1"),
        (lambda: pairs.rcbt(draw="corpse"), "Did you mean 'corpus'"),
        (lambda: pairs.rcbt(wording="Be brief."), "needs both"),
    ]:
        with pytest.raises(PrefdataError, match=message):
            wrong()


@pytest.mark.parametrize(
    ("scores", "columns"),
    [
        (lambda a, b: {"score_chosen": a, "score_rejected": b}, None),
        (lambda a, b: {"Chosen Rating": f"{a}.0", "Rejected Rating": f"{b}"}, None),
        (lambda a, b: {"metadata": {"score_chosen": a, "score_rejected": b}}, None),
        (lambda a, b: {"up": a, "down": b}, {"chosen_score": "up", "rejected_score": "down"}),
    ],
)
def test_the_plain_function_drops_equal_scores_too(scores, columns):
    rows = [row | scores(2, 1 + number % 2) for number, row in enumerate(ROWS[:10])]
    pairs = prefdata.read(rows, columns=columns)
    table = transforms.dedup(pairs.collect())
    assert transforms.clean(table)["id"].to_pylist() == table["id"].to_pylist()[::2]
    assert transforms.clean(table) == pairs.clean().collect()
    assert len(transforms.clean(table, keep_equal_scores=True)) == 10


@pytest.mark.slow
def test_plain_functions_count_words_as_the_table_was_read(monkeypatch):
    monkeypatch.setattr("nltk.word_tokenize", lambda text: text.split() * 3)
    pairs = prefdata.read(ROWS[:20], word_counter="nltk")
    limits = transforms.rcbt(transforms.clean(pairs.collect()))["word_limit"]
    assert limits == pairs.rcbt().collect()["word_limit"]
    assert limits != prefdata.read(ROWS[:20]).rcbt().collect()["word_limit"]


@given(st.lists(st.text("aBßİ \t\n\x0b\x1c\x1f\x00\x85\u3000ﬁ", max_size=8), min_size=1))
def test_a_prompts_key_ignores_case_spacing_and_unicode_form(prompts):
    column = pa.array([[{"role": "user", "content": text}] for text in prompts])
    plain = (unicodedata.normalize("NFKC", text).casefold().split() for text in prompts)
    assert questions_of(pa.table({"prompt": column})) == list(map(" ".join, plain))
