"""Each set that needs no language model, by the property that defines it."""

import json
from collections import Counter

import polars as pl
import pyarrow.parquet as pq
import pytest

import prefdata
from tests.evaluation import made
from tests.evaluation.made import accuracy, rows_of, text, words
from tests.support import random_pairs, write_jsonl
from tests.train import tiny

BLIND = (made.longer, made.shorter, made.knows_quality)


def build(kind, pairs, **options):
    return prefdata.evalset(kind, pairs, **options).collect().to_pylist()


def by_id(rows):
    groups = {}
    for row in rows:
        groups.setdefault(row["id"], []).append(row)
    return groups


def stratum(row):
    gap = abs(words(row["chosen"]) - words(row["rejected"]))
    return sum(gap >= edge for edge in (1, 5, 10, 20, 40, 80, 160, 320, 640))


def test_rows_keep_their_source_and_have_keys_of_their_own(sets):
    rows, sources = rows_of(sets), prefdata.read(made.make_pairs(400)).collect()
    assert {row["id"] for row in rows} == set(sources["id"].to_pylist())
    assert len({row["key"] for row in rows}) == len(rows)
    assert all(row[f"{s}_words"] == words(row[s]) for row in rows for s in ("chosen", "rejected"))
    assert accuracy(rows_of(sets, "plain"), made.longer) > 0.6


@pytest.mark.parametrize("weighted", [False, True])
def test_counting_words_scores_half_in_every_stratum(weighted, monkeypatch):
    monkeypatch.setenv("PREFDATA_TASK_BYTES", "60000")  # Several parts.
    rows = build("stratified", made.make_pairs(400), weighted=weighted)
    assert (len(rows) == 400) == weighted
    for index in {stratum(row) for row in rows if row["weight"]}:
        within = [row for row in rows if stratum(row) == index]
        assert accuracy(within, made.longer) == pytest.approx(0.5, abs=1e-12)
        assert accuracy(within, made.knows_quality) == 1


def test_too_few_pairs_for_a_stratum_is_said(command, tmp_path):
    pairs = [
        *made.make_pairs(30, longest=9),
        {"prompt": "Q", "chosen": "a " * 700, "rejected": "b"},
    ]
    source = made.write_lines(tmp_path / "pairs.jsonl", pairs)
    printed = command("evalset", "stratified", source, "--out", tmp_path / "s.parquet")
    assert "too few pairs" in printed.err and "640+ (0 of 1)" in printed.err


def test_probes_change_the_prompt_alone():
    pairs = made.make_pairs(60)
    for number, pair in enumerate(pairs):
        pair["prompt"] = "One common question" if number % 4 else f"Question {number}"
    sources = {row["id"]: row for row in build("plain", pairs)}
    for row in (rows := build("empty-prompt,random-prompt", pairs)):
        source = sources[row["id"]]
        assert (row["chosen"], row["rejected"]) == (source["chosen"], source["rejected"])
        assert row["prompt"] == row["rejected_prompt"] != source["prompt"]
        if row["set"] == "empty-prompt":
            assert row["prompt"] == [{"role": "user", "content": "empty prompt"}]
        else:
            assert text(row["prompt"]) in {pair["prompt"] for pair in pairs}
    assert len(rows) == 120
    with pytest.raises(prefdata.PrefdataError, match="no_other_prompt"):
        build("random-prompt", pairs[1:4])


def test_only_reading_the_limit_helps_on_the_length_set(sets):
    rows = rows_of(sets, "length")
    assert all(made.obeys(row["prompt"], row["chosen"]) == 1 for row in rows)
    assert accuracy(rows, made.obeys) == 1
    assert [accuracy(rows, scorer) for scorer in BLIND] == [0.5] * 3
    assert Counter(row["direction"] for row in rows)["less"] * 2 == len(rows)
    assert all(made.LIMIT.search(text(r["prompt"]))[1] == str(r["word_limit"]) for r in rows)


def test_the_sweep_has_the_papers_limits(sets):
    lengths = {r["id"]: (words(r["chosen"]), words(r["rejected"])) for r in rows_of(sets, "plain")}
    groups = by_id(rows_of(sets, "sweep"))
    assert set(groups) == {id for id, (a, b) in lengths.items() if a > 20 and b - a >= 3}
    for id, rows in groups.items():
        a, b = lengths[id]
        inner = [int(a + (b - a) / 3), int(a + 2 * (b - a) / 3)]
        assert [r["word_limit"] for r in rows] == [a - 20, a - 10, a, *inner, b, b + 10, b + 20]
        margins = [s["chosen_score"] - s["rejected_score"] for s in made.scored(rows, made.obeys)]
        assert margins == [0, 0, 2, 2, 2, 0, 0, 0]


def test_satisfied_holds_the_response_fixed(sets):
    rows = rows_of(sets, "satisfied")
    assert all(row["chosen"] == row["rejected"] for row in rows)
    assert accuracy(rows, made.obeys) == 1
    assert not any(made.LIMIT.search(text(row["rejected_prompt"])) for row in rows)
    assert {row["direction"] for row in rows} == {"less", "more"}


def test_instructions_take_the_shortest_answer_to_a_prompt(monkeypatch):
    monkeypatch.setenv("PREFDATA_TASK_BYTES", "20000")
    pairs = [p | {"prompt": f"Question {n % 7}"} for n, p in enumerate(made.make_pairs(100))]
    rows = build("instructions", pairs)
    assert len(rows) == 14
    for row in rows:
        own = [pair for pair in pairs if text(row["prompt"]).endswith(pair["prompt"])]
        assert row["word_limit"] == min(
            len(p[s].split()) for p in own for s in ("chosen", "rejected")
        )


@pytest.mark.parametrize(
    ("counter", "published"),
    [("whitespace", "178.21"), pytest.param("nltk", "180.237", marks=pytest.mark.slow)],
)
def test_the_published_mean_limit(real_data, counter, published):
    if counter == "nltk":
        try:
            pytest.importorskip("nltk").word_tokenize("A test.")
        except LookupError:
            pytest.skip("NLTK's punkt_tab data is not installed")
    answers = prefdata.read(real_data / "evals/alpacaeval_outputs.parquet", word_counter=counter)
    rows = build("instructions", answers.filter(~pl.col("index").is_in([148, 203, 229])))
    limits = [row["word_limit"] for row in rows if row["direction"] == "less"]
    assert len(limits) == 802
    assert f"{sum(limits) / 802:.{len(published) - 4}f}" == published


def test_prompts_come_from_a_file_with_no_responses():
    rows = build("prompts", [{"prompt": "One"}, {"prompt": "Two"}, {"prompt": "One"}])
    assert [text(row["prompt"]) for row in rows] == ["One", "Two"]
    with pytest.raises(prefdata.PrefdataError, match="reference=NAME"):
        build("instructions", [{"prompt": "One"}])
    rows = build("instructions", [{"prompt": "One", "gold": "a b c"}], reference="gold")
    assert [row["word_limit"] for row in rows] == [3, 3]


def test_the_instruction_goes_before_the_last_user_turn_and_tools_stay():
    turns = [("system", "Be kind"), ("user", "Hi"), ("assistant", "Hello"), ("user", "And?")]
    prompt = [{"role": role, "content": content, "name": "n"} for role, content in turns]
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    pairs = [{"prompt": prompt, "chosen": "a", "rejected": "b c", "tools": tools}]
    rows = build("all", pairs + made.make_pairs(5))
    less = next(row for row in rows if row["set"] == "length")
    asked = "Answer the following instruction using 1 words or less.\n\nAnd?"
    assert [message["content"] for message in less["prompt"]] == ["Be kind", "Hi", "Hello", asked]
    assert less["prompt"][0]["name"] == "n" and less["tools"]
    assert not any(row["tools"] for row in rows if row["set"] == "empty-prompt")
    shuffled = [row for row in rows if row["set"] == "random-prompt"]
    assert all(bool(row["tools"]) == (len(row["prompt"]) == 4) for row in shuffled)


def test_a_users_columns_are_never_taken_for_ours():
    own = {"chosen_score": 9.0, "rejected_score": 1.0, "set": "mine", "topic": "sky"}
    (row,) = build("plain", [made.make_pairs(1)[0] | own])
    assert "chosen_score" not in row
    assert (row["source_chosen_score"], row["source_set"], row["topic"]) == (9.0, "mine", "sky")


def test_the_seed_alone_decides_the_file(command, tmp_path):
    source = made.write_lines(tmp_path / "pairs.jsonl", made.make_pairs(80))
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        out = tmp_path / f"{name}.parquet"
        command("evalset", "all", source, "--sample", 50, "--seed", seed, "--out", out)
    assert (tmp_path / "a.parquet").read_bytes() == (tmp_path / "b.parquet").read_bytes()
    first, other = (rows_of(tmp_path / f"{name}.parquet", "plain") for name in "ac")
    assert len(first) == len(other) == 50 and first != other


def test_the_file_accounts_for_every_source(sets):
    account = json.loads(pq.read_metadata(sets).metadata[b"prefdata"])
    assert account["format_version"] == 1
    for kind, counts in account["sets"].items():
        rows = rows_of(sets, kind)
        assert counts["rows"] == len(rows)
        assert len(by_id(rows)) + sum(counts["skipped"].values()) == 400


@pytest.mark.slow
def test_a_prepared_folder_gives_its_held_out_pairs(command, tmp_path):
    tiny.make_tokenizer().save_pretrained(tmp_path / "tokenizer")
    train, held_out = prefdata.read(made.make_pairs(60, longest=9)).split(0.3)
    train.tokenize(tmp_path / "tokenizer").pack().write(tmp_path / "shards")
    command("evalset", "plain", tmp_path / "shards", "--out", tmp_path / "s.parquet")
    ids = [row["id"] for row in rows_of(tmp_path / "s.parquet")]
    assert sorted(ids) == sorted(held_out.collect()["id"].to_pylist())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("lenght", "pairs.jsonl"), "Did you mean 'length'"),
        (("quality", "pairs.jsonl"), "--base-url"),
        (("plain", "pairs.jsonl", "--weighted"), "`stratified` alone"),
        (("sweep", "pairs.jsonl"), "No pair gave a row"),
        (("sweep", "made.parquet"), "an evaluation set already"),
        (("plain", "pairs.jsonl", "--out", "made.parquet"), "--overwrite"),
    ],
)
def test_a_refusal_writes_nothing(command, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    made.write_lines(tmp_path / "pairs.jsonl", made.make_pairs(5, longest=9))
    command("evalset", "plain", "pairs.jsonl", "--out", "made.parquet")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert message in command("evalset", "--out", "new.parquet", *arguments, status=1).err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_newer_format_is_refused(sets, tmp_path):
    header = json.dumps({"format": "prefdata-evalset", "format_version": 3})
    table = pq.read_table(sets).replace_schema_metadata({"prefdata": header})
    pq.write_table(table, tmp_path / "next.parquet")
    with pytest.raises(prefdata.PrefdataError, match="Upgrade prefdata"):
        prefdata.report(tmp_path / "next.parquet")


def test_no_column_of_the_user_is_taken_for_a_result():
    names = ("generator", "generator_1", "difficulty", "baseline", "judge", "finish_reason")
    pairs = [pair | dict.fromkeys(names, "theirs") for pair in made.make_pairs(3)]
    row = build("prompts", pairs)[0]
    assert not row.keys() & set(names)
    assert [row[f"source_{name}"] for name in names] == ["theirs"] * len(names)


@pytest.mark.slow
def test_a_prepared_folder_passes_on_its_wording_and_counter(command, tmp_path, monkeypatch):
    monkeypatch.setattr("nltk.word_tokenize", str.split)  # Its own needs data that may be absent.
    tiny.make_tokenizer().save_pretrained(tmp_path / "tokenizer")
    train, _ = prefdata.read(made.make_pairs(40, longest=9), word_counter="nltk").split(0.3)
    train = train.lift(wording="Use {N} or {direction}.")
    train.tokenize(tmp_path / "tokenizer").pack().write(tmp_path / "shards")
    job = ("evalset", "length", tmp_path / "shards", "--out", out := tmp_path / "s.parquet")
    command(*job)
    assert {(text(r["prompt"])[:4], r["word_counter"]) for r in rows_of(out)} == {("Use ", "nltk")}
    command(*job, "--overwrite", "--word-counter", "whitespace", "--wording", "Say {N} {direction}")
    used = {(text(row["prompt"])[:4], row["word_counter"]) for row in rows_of(out)}
    assert used == {("Say ", "whitespace")}


def test_equal_scores_stay_where_the_user_kept_them(command, toy_tokenizer, tmp_path):
    rows = [
        row | {"chosen_score": 1, "rejected_score": n % 2} for n, row in enumerate(random_pairs(60))
    ]
    data, folder, out = (
        write_jsonl(tmp_path / "pairs.jsonl", rows),
        tmp_path / "s",
        tmp_path / "e.parquet",
    )
    flags = ["--tokenizer", toy_tokenizer, "--eval-fraction", "0.5", "--keep-equal-scores"]
    command("prepare", data, *flags, "--out", folder)
    held_out = [
        row for batch in prefdata.open_shards(folder).held_out() for row in batch.to_pylist()
    ]
    assert any(row["rejected_score"] for row in held_out)
    command("evalset", "plain", folder, "--out", out)
    assert (
        len(pq.read_table(out)) == len(prefdata.evalset("plain", folder).collect()) == len(held_out)
    )

    kept = prefdata.read(data).clean(keep_equal_scores=True)
    assert [len(prefdata.evalset("plain", pairs).collect()) for pairs in (kept, data)] == [60, 30]
