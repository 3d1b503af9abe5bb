import datetime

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


def test_a_hub_name_is_loaded_with_config_split_and_revision(monkeypatch, tmp_path):
    write_jsonl(tmp_path / "train.jsonl", ROWS)
    write_jsonl(tmp_path / "test.jsonl", OTHERS)
    calls, load = [], datasets.load_dataset_builder

    def load_from_folder(*args, **options):
        calls.append((args, options))
        return load(str(tmp_path), cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets, "load_dataset_builder", load_from_folder)
    assert prompts("owner/name", config="c", split="test", revision="r") == prompts_of(OTHERS)
    assert calls == [(("owner/name", "c"), {"revision": "r"})]
    with pytest.raises(PrefdataError, match="no such file"):
        prompts("owner/name.jsonl")


def test_a_pipeline_reads_nothing_until_it_is_run(tmp_path):
    pairs = prefdata.read(tmp_path / "later.jsonl").clean().dedup()
    write_jsonl(tmp_path / "later.jsonl", ROWS)
    assert len(pairs.collect()) == len(ROWS)
