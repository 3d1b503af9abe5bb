import datetime
import json

import datasets
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import prefdata
from prefdata import PrefdataError
from tests.support import assistant, pair, random_pairs, texts, user, write_jsonl

ROWS, OTHERS = random_pairs(5), random_pairs(3, seed=1)


def prompts(*sources, **options):
    return [prompt[-1] for prompt, _, _ in texts(prefdata.read(*sources, **options))]


def prompts_of(*parts):
    return [row["prompt"] for rows in parts for row in rows]


@pytest.mark.parametrize(
    "make",
    [
        list,
        pa.Table.from_pylist,
        pl.DataFrame,
        pl.LazyFrame,
        pd.DataFrame,
        lambda rows: pd.DataFrame(rows).set_index("prompt"),
        datasets.Dataset.from_list,
        lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
        lambda rows: datasets.Dataset.from_list(rows[::-1]).select(range(len(rows))[::-1]),
    ],
)
def test_data_in_memory(make):
    assert prompts(make(ROWS)) == prompts_of(ROWS)


def test_a_pandas_column_may_mix_text_and_messages():
    frame = pd.DataFrame([pair("One?"), pair([user("Two?")], [assistant("Yes.")])])
    assert prompts(frame) == ["One?", "Two?"]


def test_what_comes_out_goes_in_again_unchanged():
    pairs = prefdata.read(
        pa.Table.from_pylist([r | {"day": datetime.date(2024, 1, 2)} for r in ROWS])
    )
    table = pairs.collect()
    assert table.schema.field("day").type == pa.date32()
    for result in (table, pairs.to_polars(), pairs.to_dataset()):
        assert prefdata.read(result).collect().to_pylist() == table.to_pylist()


def test_folders_globs_and_several_layouts(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ROWS)
    renamed = [{"question": r["prompt"], "responses": ["x", "y"], "scores": [1, 2]} for r in OTHERS]
    (tmp_path / "deeper").mkdir()
    pq.write_table(pa.Table.from_pylist(renamed), tmp_path / "deeper/b.parquet")
    (tmp_path / "README.md").write_text("Notes.")
    both = prompts_of(ROWS, OTHERS)
    assert prompts(tmp_path) == both
    assert prompts(tmp_path / "a.jsonl", f"{tmp_path}/**/*.parquet") == both
    with pytest.raises(PrefdataError, match="No file matches"):
        prompts(f"{tmp_path}/*.csv")


def test_a_folder_of_splits_does_not_mix_them(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", ROWS)
    write_jsonl(tmp_path / "test.jsonl", OTHERS)
    write_jsonl(tmp_path / "extra.jsonl", OTHERS)
    assert prompts(tmp_path) == prompts_of(ROWS)
    assert prompts(tmp_path, split="test") == prompts_of(OTHERS)


def test_save_to_disk_and_dataset_dicts(tmp_path):
    splits = datasets.DatasetDict(
        train=datasets.Dataset.from_list(ROWS), test=datasets.Dataset.from_list(OTHERS)
    )
    splits.save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    for source in (tmp_path, splits):
        assert prompts(source) == prompts_of(ROWS)
        assert prompts(source, split="test") == prompts_of(OTHERS)
        with pytest.raises(PrefdataError, match="Did you mean 'test'"):
            prompts(source, split="tset")


def test_a_data_set_repository_with_configs(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    folder = tmp_path / "repository"
    folder.mkdir()
    write_jsonl(folder / "one.jsonl", ROWS)
    write_jsonl(folder / "two.jsonl", [pair("007"), pair([user("Mixed?")])])
    (folder / "README.md").write_text(
        "---\nconfigs:\n"
        "- {config_name: first, data_files: [{split: train, path: one.jsonl}]}\n"
        "- {config_name: second, data_files: [{split: prefs, path: two.jsonl}]}\n---\n"
    )
    assert prompts(folder, config="second") == ["007", "Mixed?"]
    assert prompts(folder, config="first", split="train[:2]") == prompts_of(ROWS[:2])
    with pytest.raises(PrefdataError, match="--config"):
        prompts(folder, config="third")


@pytest.mark.slow
def test_a_card_may_say_how_its_files_are_parsed(tmp_path):
    (tmp_path / "rows.csv").write_text("Why?,Because.,No.\nHow?,So.,No.\n")
    rows = {"meta": [pair("Not this")], "data": [pair("This")]}
    (tmp_path / "nested.json").write_text(json.dumps(rows))
    (tmp_path / "README.md").write_text(
        "---\nconfigs:\n"
        "- {config_name: bare, data_files: rows.csv, column_names: [prompt, chosen, rejected]}\n"
        "---\n"
    )
    assert prompts(tmp_path) == ["Why?", "How?"]
    card = "---\nconfigs:\n- {config_name: nested, data_files: nested.json, field: data}\n---\n"
    (tmp_path / "README.md").write_text(card)
    assert prompts(tmp_path) == ["This"]


def write_splits(folder, pattern):
    """UltraFeedback's splits. Each has one prompt, which is its name."""
    for split in ("train_prefs", "train_sft", "train_gen", "test_prefs", "test_sft"):
        (file := folder / pattern.format(split)).parent.mkdir(exist_ok=True, parents=True)
        write_jsonl(file, [pair(split)])


@pytest.mark.parametrize("has_card", [False, True])
@pytest.mark.parametrize("pattern", ["data/{}-00000-of-00001.jsonl", "{}.jsonl", "{}/rows.jsonl"])
def test_splits_for_different_purposes_are_not_mixed(tmp_path, pattern, has_card):
    write_splits(tmp_path, pattern)
    if has_card:
        names = ("train_sft", "train_gen", "train_prefs", "test_prefs")
        files = [{"split": name, "path": pattern.format(name)} for name in names]
        card = f"---\nconfigs:\n- {{config_name: default, data_files: {files}}}\n---\n"
        (tmp_path / "README.md").write_text(card)
    for split in (None, "train", "train_pref"):
        with pytest.raises(PrefdataError, match=r"train_sft\b.* pass --split train_prefs\.$"):
            prompts(tmp_path, split=split)
    with pytest.raises(PrefdataError, match="To choose one"):
        prompts(tmp_path, split="prefs")
    for split in ("train_prefs", "train_sft", "test_prefs"):
        assert prompts(tmp_path, split=split) == [split]


@pytest.mark.parametrize(
    ("train", "others"),
    [
        (["train_1", "train_2", "train_part_b", "en/train"], ["test_1"]),
        (["train-00000-of-00002", "train-00001-of-00002"], ["train_rare-00000-of-00001"]),
        (["train_prefs"], ["test_prefs"]),
        (["train"], ["sft_train"]),
    ],
)
def test_the_parts_of_one_split_are_still_joined(tmp_path, train, others):
    (tmp_path / "en").mkdir()
    for name in train + others:
        write_jsonl(tmp_path / f"{name}.jsonl", [pair(name)])
    assert sorted(prompts(tmp_path)) == sorted(prompts(tmp_path, split="train")) == sorted(train)


def test_a_folder_within_a_data_set_and_settings_for_one_input(tmp_path):
    write_splits(tmp_path / "a", "{}.jsonl")
    (tmp_path / "b").mkdir()
    write_jsonl(tmp_path / "b/train.jsonl", ROWS)
    assert prompts(tmp_path, data_dir="b") == prompts_of(ROWS)
    inputs = (tmp_path, f"{tmp_path}:data-dir=a,split=test_sft")
    assert prompts(*inputs, data_dir="b", split="train") == [*prompts_of(ROWS), "test_sft"]
    with pytest.raises(PrefdataError, match="no such file"):
        prompts(tmp_path, data_dir="c")
    with pytest.raises(PrefdataError, match="Did you mean 'config'"):
        prompts(f"{tmp_path}:split=train,confg=a")


def test_an_evaluation_set_has_a_split_of_its_own(tmp_path):
    write_splits(tmp_path, "{}.jsonl")
    pairs = prefdata.read([pair("train_prefs"), pair("test_prefs")])
    for own, left in (("", "train_prefs"), (":split=train_prefs", "test_prefs")):
        assert [p[-1] for p, _, _ in texts(pairs.exclude_prompts(f"{tmp_path}{own}"))] == [left]


def test_a_pipeline_reads_nothing_until_it_is_run(tmp_path):
    pairs = prefdata.read(tmp_path / "later.jsonl").clean().dedup()
    write_jsonl(tmp_path / "later.jsonl", ROWS)
    assert len(pairs.collect()) == len(ROWS)
