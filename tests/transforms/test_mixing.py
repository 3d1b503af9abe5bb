"""Mixes and samples."""

from collections import Counter

import polars as pl
import pytest

import prefdata
import prefdata.cli
from prefdata import PrefdataError
from tests.support import drops, folder_hashes, pair, random_pairs, texts, write_jsonl


@pytest.fixture
def files(tmp_path, several_tasks):
    sizes = {"chat": 900, "code": 250}
    return [
        write_jsonl(tmp_path / f"{name}.jsonl", random_pairs(size, seed))
        for seed, (name, size) in enumerate(sizes.items())
    ]


def sizes(pairs):
    return Counter(pairs.collect()["source"].to_pylist())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shares", "size", "repeat", "expected"),
    [
        ([0.8, 0.2], 1000, False, (800, 200)),
        ([2, 1], 100, False, (67, 33)),
        ([1, 0], 10, False, (10, 0)),
        ([0.5, 0.5], None, False, (250, 250)),
        ([0.5, 0.5], None, True, (900, 900)),
        (None, None, False, (900, 250)),
    ],
)
def test_counts_are_exact(files, shares, size, repeat, expected):
    found = sizes(prefdata.mix(files, shares=shares, size=size, repeat=repeat))
    assert (found["chat.jsonl"], found["code.jsonl"]) == expected


def test_each_row_knows_its_source_and_every_other_row_is_counted(files):
    mixed = prefdata.mix({"a": files[0], "b": files[1]}, {"b": 0.2, "a": 0.8}, 1000)
    rows = mixed.collect().to_pylist()
    assert all(r["prompt"][0]["content"][5] == "01"[r["source"] == "b"] for r in rows)
    assert len({row["id"] for row in rows}) == 1000
    assert drops(mixed) == {"not_in_the_sample": 150}
    assert {row["file"] for row in mixed.dropped().to_pylist()} == set(map(str, files))


def test_a_small_source_is_an_error_unless_it_may_repeat(files):
    with pytest.raises(PrefdataError, match=r"'code.jsonl' has 250 pairs, and 600.*size to 500"):
        prefdata.mix(files, [0.5, 0.5], 1200).collect()
    mixed = prefdata.mix(files, [0.5, 0.5], 1200, repeat=True)
    copies = Counter(mixed.to_polars().filter(source="code.jsonl")["id"])
    assert Counter(copies.values()) == {2: 150, 3: 100}
    assert mixed.counts()[-1]["added"] == {"repeated": 350}


def test_shares_are_of_what_each_sources_own_steps_leave(files):
    short = prefdata.read(files[0]).filter("chosen_words < 20")
    mixed = prefdata.mix({"short": short, "code": files[1]}, [0.5, 0.5], 400)
    assert sizes(mixed) == {"short": 200, "code": 200}
    assert max(len(chosen.split()) for _, chosen, _ in texts(mixed)[:200]) == 19
    counts = mixed.counts()
    assert [step["in"] for step in counts[1:]] == [step["out"] for step in counts[:-1]]
    assert sum(drops(mixed).values()) == 1150 - 400


def test_a_sample_is_seeded_and_favours_no_part_of_the_input(files):
    def numbers(seed):
        drawn = prefdata.read(files[0]).sample(300, seed=seed)
        return [int(prompt[0].split("-")[1].split(":")[0]) for prompt, *_ in texts(drawn)]

    assert numbers(0) == numbers(0) != numbers(1)
    assert len(set(numbers(0))) == 300
    assert all(80 < n < 120 for n in Counter(n // 300 for n in numbers(0)).values())


def test_one_prompt_in_two_sources_lands_in_one_split(small_tasks):
    first = random_pairs(300)
    second = [pair(row["prompt"].upper(), "Another reply.", "None.") for row in first]
    train, held_out = (
        Counter(prompt[0].lower() for prompt, *_ in texts(part))
        for part in prefdata.mix([first, second]).split(0.3)
    )
    assert set(train.values()) == set(held_out.values()) == {2}
    assert len(train) + len(held_out) == 300


def test_what_would_leak_or_repeat_between_sources_is_spoken_of(warned):
    rows = random_pairs(400)
    drawn = prefdata.mix([rows, rows], [0.5, 0.5], 200).collect()["id"].to_pylist()
    assert 10 < (twice := 200 - len(set(drawn))) < 40  # Chance gives 25.
    assert any(f"{twice} pairs were drawn from more than one" in each for each in warned)
    warned.clear()
    prefdata.mix([prefdata.read(rows).split()[0] for _ in range(2)])
    assert not warned
    prefdata.mix([prefdata.read(rows).split(seed=seed)[0] for seed in range(2)])
    assert any("not all split alike" in each for each in warned)


@pytest.mark.slow
def test_shares_may_name_the_files(files, tmp_path):
    flags = ["--shares", "code.jsonl=0.25,chat.jsonl=0.75", "--size", "40", "--text"]
    out = tmp_path / "mix.parquet"
    assert prefdata.cli.main(list(map(str, ["prepare", *files, *flags, "--out", out]))) == 0
    assert sizes(prefdata.read(out)) == {"chat.jsonl": 30, "code.jsonl": 10}


def test_sources_keep_their_own_columns_and_weights():
    rated = prefdata.read([pair("A?", source="forum", trust=2)]).weight("trust")
    mixed = prefdata.mix({"rated": rated, "plain": [pair("B?", topic="rain")]}).to_polars()
    assert mixed.select("source", "source_source", "weight", "topic").rows() == [
        ("rated", "forum", 2, None),
        ("plain", None, 1, "rain"),
    ]


def test_a_column_of_one_file_may_name_the_sources():
    rows = [row | {"source": "ab"[n % 3 == 0]} for n, row in enumerate(random_pairs(90))]
    assert sizes(prefdata.read(rows).sample(50, shares={"a": 0.4, "b": 0.6})) == {"a": 20, "b": 30}
    numbered = prefdata.read([row | {"source": n % 2} for n, row in enumerate(rows)])
    assert sizes(numbered.sample(10, shares={0: 0.3, 1: 0.7})) == {0: 3, 1: 7}
    with pytest.raises(PrefdataError, match="No share is given for the source 'b'"):
        prefdata.read(rows).sample(5, shares={"a": 1}).collect()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shares": [1]}, "1 shares for 2 sources"),
        ({"shares": [0.8, 0.1]}, "add up to 0.9"),
        ({"shares": [-1, 2]}, "0 or more"),
        ({"shares": {"x": 1}}, "a.jsonl, b.jsonl"),
        ({"size": 0}, "at least 1"),
        ({"repeat": True}, "does nothing"),
    ],
)
def test_a_wrong_setting_fails_before_any_data_is_read(options, message):
    with pytest.raises(PrefdataError, match=message):
        prefdata.mix(["a.jsonl", "b.jsonl"], **options)


@pytest.mark.slow
def test_a_recipe_mixes_as_python_does_with_any_workers(files, toy_tokenizer, tmp_path, capsys):
    (recipe := tmp_path / "recipe.toml").write_text(
        f"[prepare]\ninputs = {list(map(str, files))}\ntokenizer = {toy_tokenizer!r}\n"
        'shares = [0.5, 0.5]\nsource-names = ["chat", "code"]\nsize = 600\nrepeat = true\n'
    )
    for workers in "12":
        flags = ["--recipe", str(recipe), "--workers", workers, "--out", str(tmp_path / workers)]
        assert prefdata.cli.main(["prepare", *flags]) == 0
    assert folder_hashes(tmp_path / "1") == folder_hashes(tmp_path / "2")
    assert "Pairs by source" in capsys.readouterr().out
    assert prefdata.cli.main(["verify", str(tmp_path / "1")]) == 0

    shards = prefdata.open_shards(tmp_path / "1")
    stored = Counter(
        i for s in ("train", "eval") for b in shards.pairs(s) for i in b["id"].to_pylist()
    )
    mixed = prefdata.mix({"chat": files[0], "code": files[1]}).clean().dedup()
    mixed = mixed.sample(600, shares={"chat": 0.5, "code": 0.5}, repeat=True)
    assert stored == Counter(mixed.collect()["id"].to_pylist())
    held_out = pl.DataFrame(prefdata.evalset("plain", tmp_path / "1").collect())
    assert set(held_out["source"]) == {"chat", "code"}
