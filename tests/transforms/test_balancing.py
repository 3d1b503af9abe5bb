"""Balancing on any measure, the user's own measures, and the user's own weights."""

import json

import polars as pl
import pytest

import prefdata
import prefdata.cli
from prefdata import PrefdataError
from tests.styled import STYLES, count, gap, share_with_more, styled_pairs
from tests.support import (
    drops,
    folder_hashes,
    oracle_ids,
    pair,
    shard_pairs,
    write_jsonl,
)


@pytest.fixture(scope="module")
def rows():
    return styled_pairs(1500)


def rows_of(pairs):
    return pairs.collect().to_pylist()


@pytest.mark.slow
def test_three_correlated_measures_are_evened_and_most_pairs_stay(monkeypatch):
    monkeypatch.setenv("PREFDATA_TASK_BYTES", "1500000")
    rows = styled_pairs(20_000)
    assert all(share_with_more(rows, name) > 0.6 for name in STYLES)
    assert share_with_more(rows_of(prefdata.read(rows).balance()), "bold") > 0.54

    balanced = prefdata.read(rows).balance(on=STYLES)
    kept = rows_of(balanced)
    assert [share_with_more(kept, name) for name in STYLES] == [0.5] * 3
    assert len(kept) > 0.6 * len(rows)
    assert drops(balanced) == {"style_balancing": len(rows) - len(kept)}


@pytest.mark.slow
def test_weights_even_the_measures_and_are_worth_more_than_dropping(rows, several_tasks):
    weighted = prefdata.read(rows).balance(on=STYLES, weighted=True)
    kept = rows_of(weighted)
    assert [share_with_more(kept, name) for name in STYLES] == pytest.approx([0.5] * 3)
    weights = [row["weight"] for row in kept]
    effective = weighted.counts()[-1]["figures"]["effective_pairs"]
    assert effective == pytest.approx(sum(weights) ** 2 / sum(w * w for w in weights), abs=1)
    assert len(prefdata.read(rows).balance(on=STYLES)) < effective < len(kept) <= len(rows)


@pytest.mark.parametrize("weighted", [False, True])
def test_the_users_weights_are_heeded(rows, weighted):
    rows = [row | {"weight": 50 if n % 40 == 0 else 1} for n, row in enumerate(rows)]
    kept = rows_of(prefdata.read(rows).weight("weight / 2.0").balance(on="bold", weighted=weighted))
    assert share_with_more(kept, "bold") == pytest.approx(0.5)


def test_a_cap_on_the_gap(rows):
    capped = prefdata.read(rows).balance(on=["bold", "words"], max_gap=20)
    kept = rows_of(capped)
    assert max(abs(gap(row, "words")) for row in kept) == 20
    assert drops(capped)["length_gap_too_wide"] == sum(abs(gap(r, "words")) > 20 for r in rows)
    assert share_with_more(kept, "words") == share_with_more(kept, "bold") == 0.5


def test_biases_that_cancel_overall_are_removed_within_each_source(several_tasks):
    sources = {"fond": styled_pairs(500, {"bold": 3}), "averse": styled_pairs(500, {"bold": -3}, 1)}

    def shares(**options):
        kept = rows_of(prefdata.mix(sources).balance(on="bold", **options))
        return [share_with_more([r for r in kept if r["source"] == s], "bold") for s in sources]

    assert shares()[0] > 0.7 and shares()[1] < 0.3
    assert shares(within="source") == [0.5, 0.5]


def test_tokens_are_the_chat_templates(rows, toy_tokenizer):
    pairs = prefdata.read(rows[:200]).count_tokens(toy_tokenizer)
    kept = rows_of(pairs.balance(on="tokens", max_gap=40))

    def tokens(row, side):
        return len(oracle_ids(toy_tokenizer, row["prompt"] + row[side]))

    gaps = [tokens(row, "chosen") - tokens(row, "rejected") for row in kept]
    assert gaps == [row["chosen_tokens"] - row["rejected_tokens"] for row in kept]
    assert sum(g > 0 for g in gaps) == sum(g < 0 for g in gaps) > 20
    assert max(map(abs, gaps)) <= 40


@pytest.mark.parametrize(
    "definition",
    [
        None,
        ("mine", "theirs"),
        (pl.col("mine"), pl.col("theirs") + 0),
        pl.col("text").str.count_matches(r"\*\*") / 2,
        "(LENGTH(text) - LENGTH(REPLACE(text, '**', ''))) / 4",
    ],
)
def test_a_measure_of_the_users_own(rows, definition):
    names = ("chosen_stress", "rejected_stress") if definition is None else ("mine", "theirs")
    rows = [
        row | {n: count(row[s], "bold") for n, s in zip(names, ("chosen", "rejected"), strict=True)}
        for row in rows
    ]
    own = prefdata.read(rows).measure("stress", definition).balance(on=["words", "stress"])
    built_in = prefdata.read(rows).balance(on=["words", "bold"])
    assert own.collect()["id"] == built_in.collect()["id"]


def test_a_missing_value_is_counted_and_text_is_refused_by_its_place():
    rows = [pair(f"Q{n}", chosen_tone=t, rejected_tone="1") for n, t in enumerate(["0", " ", "2"])]
    counts = prefdata.read(rows).measure("tone").balance(on="tone").counts()[-1]
    assert (counts["out"], counts["figures"]) == (3, {"measure_missing": 1})
    rows[1]["chosen_tone"] = "warm"
    with pytest.raises(PrefdataError, match=r"line 2.*`chosen_tone` is 'warm'"):
        prefdata.read(rows).measure("tone").collect()


@pytest.mark.parametrize(
    ("measure", "counts"),
    [
        ("emoji", {"Plain: 1 # * © ™": 0, "🙂🙂 ✅": 3, "👍🏽 🇫🇮 👩‍👩‍👧 ❤️": 4, "```\n🙂\n```": 0}),
        ("list_items", {"* * *\n- - -": 0, "- `a`\n- **b**\n- -5": 3, "1、一\n2、二": 2}),
        ("headings", {"~~~sh\n# a\n~~~\n# b": 1, "Type ``` here.\n# a": 1, "```x```\n# a": 1}),
        ("headings", {"So: ```py\r\n# a\n```\n# b": 1, '```py title="x"\n# never closed': 0}),
        ("bold", {"**a *b* c** **d *e***": 2, "`**kw, x**` **`a`**": 1, "**a** *b* **c**": 2}),
    ],
)
def test_formatting_is_counted_as_a_reader_sees_it(measure, counts):
    pairs = prefdata.read([pair(chosen=text) for text in counts]).map(n=f"chosen_{measure}")
    assert pairs.collect()["n"].to_pylist() == list(counts.values())


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda p: p.balance(on=["bolt"]), "Unknown measure 'bolt'.*list_items.*emoji.*tokens"),
        (lambda p: p.balance(on=["tokens"]), "needs a tokenizer"),
        (lambda p: p.balance(within="origin"), "no column 'origin'.*topic"),
        (lambda p: p.measure("tone"), "chosen_tone.*topic"),
        (lambda p: p.measure("tone", ["a", "b"]), "topic"),
        (lambda p: p.measure("size", "LENGTH(txt)"), "unable to find.*txt.*, text"),
        (lambda p: p.measure("size", "LENGTH(topic)"), "the same number"),
        (lambda p: p.measure("bold", "LENGTH(text)"), "cannot be called 'bold'"),
        (lambda p: p.weight("trust"), "trust.*topic"),
        (lambda p: p.weight("0 - 2"), "line 1.*the weight is -2"),
    ],
)
def test_a_mistake_is_named_with_what_would_do(step, message):
    with pytest.raises(PrefdataError, match=f"(?s){message}"):
        step(prefdata.read([pair(topic="rain")])).collect()


def test_weights_reach_the_shards_and_the_pairs_made_from_them(rows, toy_tokenizer, tmp_path):
    rows = [row | {"weight": n % 4} for n, row in enumerate(rows[:60])]
    pairs = prefdata.read(rows).weight("weight")
    assert drops(pairs) == {"weight_is_zero": 15}
    given = {row["id"]: row["source_weight"] for row in rows_of(pairs)}
    train, _ = pairs.split(0.2, sft=0.3)
    shards = train.rcbt(weight=0.5).lift().tokenize(toy_tokenizer).pack().write(tmp_path / "out")
    stored = [row for split in ("train", "eval", "sft") for row in shard_pairs(shards, split)]
    assert len({row["kind"] for row in stored}) == 6
    for row in stored:
        assert row["weight"] == given[row["id"]] * (0.5 if row["kind"] == "rc_rejected" else 1)

    plain = pairs.tokenize(toy_tokenizer).pack().write(tmp_path / "plain")
    with pytest.raises(PrefdataError, match="ignore_weights=True"):
        prefdata.export(plain, format="trl-dpo", out=tmp_path / "for-trl")


def test_weights_that_would_be_lost_are_spoken_of(rows, toy_tokenizer, tmp_path, warned):
    pairs = prefdata.read([row | {"weight": 2} for row in rows[:9]])
    for lose, said in (
        (lambda: pairs.tokenize(toy_tokenizer).collect(), 'weight("weight")'),
        (lambda: pairs.weight("weight").to_dataset(), "other trainers"),
        (lambda: pairs.weight("weight").write(tmp_path / "pairs.jsonl"), "other trainers"),
    ):
        warned.clear()
        lose()
        assert any(said in warning for warning in warned), warned


@pytest.mark.slow
def test_the_command_gives_the_same_bytes_with_any_workers(
    rows, toy_tokenizer, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("PREFDATA_TASK_BYTES", "100000")
    file = write_jsonl(tmp_path / "pairs.jsonl", rows[:600])
    flags = ["--tokenizer", toy_tokenizer, "--measure", "size=LENGTH(text)", "--balance-weighted"]
    flags += ["--balance-on", "tokens,bold", "--balance-on", "size", "--balance-max-gap", "100"]
    for workers in "12":
        out = ["--workers", workers, "--out", str(tmp_path / workers)]
        assert prefdata.cli.main(["prepare", str(file), *flags, *out]) == 0
    assert folder_hashes(tmp_path / "1") == folder_hashes(tmp_path / "2")
    steps = json.loads((tmp_path / "1/manifest.json").read_text())["counts"]
    (balancing,) = (step for step in steps if step["step"] == "balance")
    printed = capsys.readouterr().out
    assert f"{balancing['figures']['effective_pairs']:,}" in printed
    assert "not counting weights" in printed
    assert prefdata.cli.main(["verify", str(tmp_path / "1")]) == 0


def test_measures_to_balance_on_do_not_overrule_no_balance(rows, tmp_path, capsys):
    file = write_jsonl(tmp_path / "pairs.jsonl", rows[:9])
    flags = ["--text", "--balance-on", "bold", "--no-balance", "--out", str(tmp_path / "out.jsonl")]
    assert prefdata.cli.main(["prepare", str(file), *flags]) != 0
    assert "--balance-on does nothing without --balance" in capsys.readouterr().err


def test_no_balance_gives_a_recipes_baseline(rows, tmp_path):
    file, out = write_jsonl(tmp_path / "pairs.jsonl", rows[:90]), tmp_path / "out.jsonl"
    (recipe := tmp_path / "recipe.toml").write_text('balance_on = ["bold"]\nbalance_max_gap = 5')
    flags = ["--recipe", str(recipe), "--no-balance", "--text", "--out", str(out)]
    assert prefdata.cli.main(["prepare", str(file), *flags]) == 0
    assert len(out.read_text().splitlines()) == 90
