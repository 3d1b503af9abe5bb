"""Labels are checked as a reader would: by counting the words in decoded shards."""

import re
import tempfile
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import prefdata
from tests.reports.made_up import run
from tests.support import (
    SMOL,
    assistant,
    pair,
    random_pairs,
    reference_tokenizer,
    shard_pairs,
    user,
    words_in,
    write_jsonl,
)

INSTRUCTION = re.compile(
    r"user\nAnswer the following instruction using (\d+) words or (less|more)\.\n\n"
)


def verdicts(row, tokenizer):
    """For each side: whether it meets its prompt's limit (None with no limit), and its reply."""
    for side in ("chosen", "rejected"):
        prompt, reply = (tokenizer.decode(row[f"{side}_{part}"]) for part in ("prompt_ids", "ids"))
        reply = reply.removesuffix("<|im_end|>\n")
        if match := INSTRUCTION.match(prompt, prompt.rindex("user\n")):
            limit, words = int(match[1]), words_in(reply)
            assert limit >= 1
            yield (words <= limit if match[2] == "less" else words >= limit), reply
        else:
            yield None, reply


def checked_kinds(pairs, name):
    with tempfile.TemporaryDirectory() as folder:
        rows = shard_pairs(pairs.tokenize(name).poet().pack().write(folder))
        assert prefdata.verify(folder) == []
    for row in rows:
        (chosen, first), (rejected, second) = verdicts(row, reference_tokenizer(name))
        allowed = {
            "original": [(None, None)],
            "rc_chosen": [(None, False)],
            "rc_rejected": [(True, None)],
            "rc_both": [(True, True)],
            "lift": [(True, True), (True, False)],
        }
        assert (chosen, rejected) in allowed[row["kind"]]
        assert (first == second) == (row["kind"] in ("rc_chosen", "rc_rejected"))
    return Counter(row["kind"] for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "draw"),
    [
        ("oasst1_messages.jsonl.gz", "corpus"),
        ("hh_helpful.jsonl.gz", "near"),
        ("ranked_zh.json.gz", "corpus"),
    ],
)
def test_labels_on_real_files(real_data, file, draw):
    pairs = prefdata.read(real_data / "pairs" / file).clean().dedup()
    kinds = checked_kinds(pairs.rcbt(draw=draw).lift(plus=True), SMOL)
    assert kinds["rc_chosen"] == kinds["rc_rejected"] == kinds["rc_both"] > 0.9 * kinds["original"]
    assert kinds["lift"]


REPLY = st.lists(
    st.sampled_from(["a", "fox ", " ", "\n", "你", "\xa0", " \x04 ", "x " * 9]), max_size=12
).map("".join)


@pytest.mark.slow
@settings(max_examples=15)
@given(
    st.lists(st.tuples(REPLY, REPLY), max_size=6),
    st.sampled_from(["corpus", "near"]),
    st.integers(0, 9),
)
def test_labels_on_any_text(replies, draw, seed):
    history = [user("Hi"), assistant("Hello"), user("Go on")]
    rows = [pair(), *(pair(history, f"A{chosen}", f"B{rejected}") for chosen, rejected in replies)]
    arms = ("published", "crossed")[seed % 2]
    pairs = (
        prefdata.read(rows)
        .rcbt(draw=draw, arms=arms, seed=seed)
        .lift(plus=True, min_gap=1, seed=seed)
    )
    assert checked_kinds(pairs, SMOL)["original"] == len(rows)


@pytest.mark.slow
def test_crossed_arms_swap_the_replies_of_half_of_the_rows(toy_tokenizer, small_tasks):
    pairs = prefdata.read(random_pairs(400))

    def groups(**options):
        by_id = {}
        for row in pairs.rcbt(weight=0.5, **options).collect().to_pylist():
            by_id.setdefault(row["id"], {})[row["kind"]] = row
        return by_id

    published, swapped = groups(arms="published"), {seed: set() for seed in (0, 1)}
    for seed in swapped:
        for key, group in groups(both=False, seed=seed).items():
            original, *added = (group[kind] for kind in ("original", "rc_chosen", "rc_rejected"))
            assert [row["weight"] for row in added] == [1, 0.5]
            if [row["chosen"] for row in added] == [original["rejected"], original["chosen"]]:
                swapped[seed].add(key)
            else:
                assert seed or group == published[key]
    assert all(170 < len(keys) < 230 for keys in swapped.values())
    assert 70 < len(swapped[0] & swapped[1]) < 130
    kinds = checked_kinds(pairs.rcbt(arms="crossed"), toy_tokenizer)
    assert kinds["rc_chosen"] == kinds["rc_rejected"] == 400


def test_the_fourth_pair_is_the_ordinary_one_uncut_and_shares_what_it_can(toy_tokenizer, tmp_path):
    pairs = prefdata.read(random_pairs(300))
    whole = {row["id"]: row for row in pairs.tokenize(toy_tokenizer).collect().to_pylist()}
    shards = pairs.rcbt().tokenize(toy_tokenizer).poet().pack().write(tmp_path / "shards")
    groups = [group for packs in shards.packs() for row in packs["pairs"] for group in row.as_py()]
    shared = 0
    for _, _, met, both in groups:
        for side in ("chosen", "rejected"):
            assert both[f"{side}_length"] == len(whole[both["id"]][f"{side}_ids"])
        spare = [met["word_limit"] - both[f"{side}_words"] for side in ("chosen", "rejected")]
        could = min(spare) >= 0 if met["direction"] == "less" else max(spare) <= 0
        assert (
            met["chosen_segment"] in (both["chosen_segment"], both["rejected_segment"])
        ) == could
        shared += could
    assert len(groups) == 300 and shared > 150


@pytest.mark.parametrize(
    ("flags", "kinds", "form"),
    [
        ([], 4, "crossed arms and the fourth pair"),
        (["--no-rcbt-both"], 3, "crossed arms and no fourth pair"),
        (["--rcbt-arms", "published"], 3, "as published"),
    ],
)
def test_the_account_says_which_form_was_made(toy_tokenizer, tmp_path, capsys, flags, kinds, form):
    data = write_jsonl(tmp_path / "pairs.jsonl", random_pairs(9))
    flags = ["--rcbt", *flags, "--tokenizer", toy_tokenizer, "--out", tmp_path / "shards"]
    assert form in run(capsys, "prepare", data, *flags).out
    assert (
        len(prefdata.open_shards(tmp_path / "shards").manifest["splits"]["train"]["kinds"]) == kinds
    )


def limits(pairs):
    rows = [
        row for row in pairs.collect().to_pylist() if row["kind"] in ("rc_chosen", "rc_rejected")
    ]
    return [
        (words_in(row["chosen"][0]["content"]), row["word_limit"], row["direction"]) for row in rows
    ]


@pytest.mark.slow
def test_corpus_limits_follow_the_histogram_of_all_buckets(small_tasks):
    counts = [100] * 1200 + [109] * 100 + [110] * 300 + [5] * 99 + [400]
    rows = [pair(f"Q{n}", "a " * count, "b " * count) for n, count in enumerate(counts)]
    drawn = Counter(limit for words, limit, _ in limits(prefdata.read(rows).rcbt()) if words == 100)
    assert drawn.keys() == {5, 110, 400}  # 109 is nearer than a tenth.
    assert drawn[110] / drawn.total() == pytest.approx(0.75, abs=0.03)


def test_corpus_falls_back_to_near():
    pairs = prefdata.read([pair(f"Q{n}", "a " * 40, "b " * 41) for n in range(10)]).rcbt(both=False)
    assert all(1 <= abs(limit - words) <= 20 for words, limit, _ in limits(pairs))
    assert pairs.counts()[1]["figures"] == {"fell_back_to_near": 20}


@pytest.mark.parametrize(("words", "reach"), [(1, 10), (30, 15)])
def test_near_limits_cover_their_range(words, reach):
    rows = [pair(f"Q{n}", "a " * words, "b " * words) for n in range(300)]
    drawn = limits(prefdata.read(rows).rcbt(draw="near"))
    assert {limit for _, limit, _ in drawn} == set(
        range(max(1, words - reach), words + reach + 1)
    ) - {words}
    assert sum(direction == "less" for *_, direction in drawn) == pytest.approx(300, abs=45)


def test_weight_shares_and_wording(caplog):
    pairs = prefdata.read(random_pairs(400))
    wording = "At {direction} {N} {words}:"
    rows = pairs.rcbt(weight=0.3, rejected_share=0.25, wording=wording).collect().to_pylist()
    kinds = Counter((row["kind"], row["weight"]) for row in rows)
    assert kinds["original", 1] == kinds["rc_chosen", 1] == 400
    assert kinds["rc_rejected", 0.3] == pytest.approx(100, abs=25)
    assert re.match(
        r"At (less|more) \d+ \{words\}:\n\nItem", rows[1]["rejected_prompt"][0]["content"]
    )
    assert not caplog.text
    assert "rc_chosen" not in pairs.rcbt(chosen_share=0).collect()["kind"].to_pylist()
    assert "an instruction is good" in caplog.text


def test_prompts_that_state_a_length_are_skipped_and_counted():
    stating = [
        "Explain it in 50 words",
        "A 200-word essay",
        "in two sentences",
        "请用100字回答",
        "Mind the word count",
    ]
    pairs = prefdata.read(
        [pair(p) for p in [*stating, "Someone words it oddly", "Name 5 birds"]]
    ).rcbt()
    counts = pairs.counts()[1]
    assert (counts["skipped"], counts["added"]["rc_chosen"]) == ({"prompt_states_a_length": 5}, 2)


def lifted(**options):
    rows = [pair(f"Q{n}", "w " * 30, "l " * 45) for n in range(200)] + [
        pair("Close", "w", "l " * 10)
    ]
    table = prefdata.read(rows).lift(**options).filter("kind = 'lift'").collect()
    return [
        (
            row["chosen"][0]["content"][0],
            row["direction"],
            row["word_limit"],
            row["prompt"][0]["content"],
        )
        for row in table.to_pylist()
    ]


def test_lift_parts_and_subsets():
    def seen(**options):
        return {row[:3] for row in lifted(**options)}

    stays = {("w", "less", limit) for limit in range(30, 45)}
    flips = {("l", "more", limit) for limit in range(31, 46)}
    assert len(lifted()) == 400  # The pair 9 words apart is skipped.
    assert seen() == stays | {("w", "less", 55)}
    assert seen(plus=True, subset="part1", margin=5) == {("w", "less", 50), ("w", "more", 25)}
    assert seen(plus=True, subset="part2") == stays | flips
    assert seen(plus=True, subset="reverse") == flips
    assert seen(plus=True, subset="noreverse") == seen(plus=True, subset="empty") == stays
    assert {row[3] for row in lifted(subset="empty")} == {"empty prompt"}
