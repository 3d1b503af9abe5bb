"""Balancing, trimming and lengths hold for the pairs that reach the trainer."""

import json
import random

import polars as pl
import pytest

import prefdata
from prefdata import PrefdataError, transforms
from prefdata.cli import main
from prefdata.table.white_space import trimmed
from tests.support import (
    WORDS,
    assistant,
    drops,
    pair,
    random_pairs,
    shard_pairs,
    texts,
    thinking,
    write_jsonl,
)


def long_where_the_chosen_is_longer(count=400):
    rng, rows = random.Random(0), []
    for n in range(count):
        base = 70 if n % 2 and rng.random() < 0.7 else 5
        sides = [" ".join(rng.choices(WORDS, k=base + more)) for more in (0, rng.randint(1, 9))]
        rows.append(pair(f"Item {n}?", *sides[:: -1 if n % 2 else 1]))
    return rows


def leans(pairs, name):
    gaps = [p[f"chosen_{name}"] - p[f"rejected_{name}"] for p in pairs]
    return [
        sum(p["weight"] for p, gap in zip(pairs, gaps, strict=True) if gap * s > 0) for s in (1, -1)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--max-length 64",
        "--max-length 64 --poet",
        "--max-length 64 --balance-weighted",
        "--max-length 96 --rcbt --pack-length 96",
        "--pack-length 100",
    ],
)
def test_a_limit_does_not_undo_a_balance(tmp_path, toy_tokenizer, small_tasks, flags):
    file = write_jsonl(tmp_path / "pairs.jsonl", long_where_the_chosen_is_longer(200))
    command = f"prepare {file} --tokenizer {toy_tokenizer} --balance --workers 1 {flags}"
    assert main([*command.split(), "--out", str(tmp_path / "out")]) == 0
    pairs = shard_pairs(prefdata.open_shards(tmp_path / "out"))
    longer, shorter = leans([p for p in pairs if p["kind"] == "original"], "words")
    assert longer == pytest.approx(shorter) and longer > 15


def test_pairs_that_are_truncated_alike_count_as_equal(toy_tokenizer):
    pairs = prefdata.read(long_where_the_chosen_is_longer()).balance()
    table = pairs.tokenize(toy_tokenizer, max_length=64, truncate=True).to_polars()
    gaps = table["chosen_ids"].list.len().cast(int) - table["rejected_ids"].list.len()
    assert abs((gaps > 0).sum() - (gaps < 0).sum()) <= 5 and (gaps == 0).sum() > 100


def test_each_source_of_a_mix_stays_balanced(toy_tokenizer):
    source = prefdata.read(long_where_the_chosen_is_longer()).balance()
    rows = prefdata.mix([source]).tokenize(toy_tokenizer, max_length=64).collect().to_pylist()
    longer, shorter = leans(rows, "words")
    assert longer == shorter > 30


def test_an_output_that_is_balanced_no_longer_is_refused(tmp_path, toy_tokenizer):
    undone = prefdata.read(long_where_the_chosen_is_longer()).balance().filter("chosen_words < 50")
    for write in (undone.write, undone.tokenize(toy_tokenizer).pack().write):
        with pytest.raises(PrefdataError, match=r"the side with more words wins 2\d% of the time"):
            write(tmp_path / "out.parquet")
    assert not list(tmp_path.iterdir())
    prefdata.read(random_pairs(400)).balance().sample(100).write(tmp_path / "sample.parquet")


def call(words):
    function = {"name": "search", "arguments": {"query": " ".join(WORDS[:words])}}
    return [assistant("") | {"tool_calls": [{"type": "function", "function": function}]}]


REPLIES = {
    "Thai": lambda n: "แมวนอนหลับ" * n,
    "Khmer": lambda n: "ឆ្មាកំពុងដេក" * n,
    "Burmese": lambda n: "ကြောင်အိပ်နေသည်" * n,
    "Tibetan": lambda n: "ཞི་མི་ཉལ་འདུག" * n,
    "tool calls": call,
    "calls as text": lambda n: json.dumps(dict.fromkeys(WORDS[:n], "x"), separators=(",", ":")),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REPLIES)
def test_length_means_something_in_every_kind_of_reply(name):
    sizes = [(12, 3)] * 45 + [(3, 12)] * 5
    rows = [pair(f"Item {n}?", *map(REPLIES[name], own)) for n, own in enumerate(sizes)]
    words = prefdata.inspect(rows).figures["measures"]["words"]
    assert (words["more"], words["fewer"]) == (45, 5)
    assert words["chosen_total"] > 2 * words["rejected_total"]
    assert len(prefdata.read(rows).balance()) == 10
    scores = [dict(zip(("chosen_score", "rejected_score"), own, strict=True)) for own in sizes]
    figures = prefdata.report([row | own for row, own in zip(rows, scores, strict=True)])
    assert figures["metrics"]["picks_longer"]["scores"]["value"] == 1


@pytest.mark.parametrize("tag", ["reasoning", "thought"])
def test_every_tag_that_the_judge_knows_holds_reasoning(tag):
    def counts(reply):
        table = prefdata.read([pair(chosen=reply)]).map(n="chosen_reasoning_words").collect()
        return table["n"].to_pylist()

    assert counts(f"<{tag}>a b c</{tag}>Yes.") == counts(thinking("a b c", "Yes.")) == [3]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (" Sure.", "Sure."),
        ("  Sure:\n\n  * one", "Sure:\n\n  * one"),
        ("\n\nSure. \n", "Sure."),
        ("\xa0Sure.", "Sure."),
        ("\n    return x\n", "    return x"),
        ("\tx = 1", "\tx = 1"),
        ("  return x", "  return x"),
        (" - a\n - b", " - a\n - b"),
        ("  - a\n\n  - b", "  - a\n\n  - b"),
        ("\u3000\u3000春天。", "\u3000\u3000春天。"),
    ],
)
def test_padding_goes_and_indentation_stays(reply, expected):
    assert trimmed(reply) == expected


@pytest.mark.slow
def test_clean_trims_counts_and_lets_duplicates_meet(small_tasks, toy_tokenizer):
    rows = random_pairs(100)
    padded = [row | {"rejected": f" {row['rejected']}\n"} for row in rows]
    pairs = prefdata.read(padded + rows).clean().dedup()
    assert pairs.collect() == prefdata.read(rows).collect() and drops(pairs) == {"duplicate": 100}
    assert pairs.counts()[1]["changed"] == {"white_space_around_a_reply": 100}
    assert len(prefdata.read(padded + rows).dedup()) == 200

    verbatim = prefdata.read(padded, verbatim=True)
    assert verbatim.clean().collect() == verbatim.collect()
    assert transforms.clean(verbatim.collect()) == verbatim.collect()
    plain = prefdata.read(padded).clean().tokenize(toy_tokenizer, chat_template="none")
    assert not plain.counts()[1]["changed"]


def test_no_space_gives_a_real_files_labels_away(real_data):
    replies = [b for _, _, b in texts(prefdata.read(real_data / "pairs/orca.csv").clean())]
    assert len(replies) == 100 and not any(reply[0].isspace() for reply in replies)


def test_clean_goes_by_the_scores_as_they_are_now():
    rows = [
        pair(f"{n}?", chosen_score=a, rejected_score=b)
        for n, (a, b) in enumerate([(1.2, 1.1), (2.0, 2.0)])
    ]
    rounded = prefdata.read(rows).map(
        pl.col("chosen_score").round(), pl.col("rejected_score").round()
    )
    assert len(rounded.clean()) == 0
    assert len(prefdata.read(rows).map(chosen_score=pl.col("chosen_score") + 1).clean()) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shares", "status"), [("62.5%,37.5%", 0), ("62.5,37.5", 0), ("50%,30%", 1)]
)
def test_shares_may_be_percentages(tmp_path, shares, status):
    files = [str(write_jsonl(tmp_path / f"{n}.jsonl", random_pairs(20, n))) for n in range(2)]
    flags = ["--text", "--size", "16", "--shares", shares, "--out", str(tmp_path / "mix.parquet")]
    assert main(["prepare", *files, *flags]) == status
    if not status:
        assert (pl.read_parquet(tmp_path / "mix.parquet")["source"] == "0.jsonl").sum() == 10
