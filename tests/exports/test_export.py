import json
import re
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import prefdata
from prefdata import PrefdataError
from prefdata.tokens.fast import FastTokenizer
from tests.reports.made_up import run
from tests.train import oracle, tiny


@pytest.mark.parametrize(
    ("name", "split"), [("weighted", "train"), ("split", "eval"), ("split", "sft")]
)
def test_flat_files_hold_the_pairs(prepared, tmp_path, capsys, name, split):
    expected = oracle.flat_pairs(prepared(name), split)
    facts = {"treats_length": True, "ending_ids": [0], "endings_dropped": False}
    expected = [pair | {"preparation": facts} for pair in expected]
    for format in ("parquet", "jsonl"):
        flags = ["--format", format, "--split", split, "--out", tmp_path / format]
        out = run(capsys, "export", prepared(name), *flags).out
        assert out.split("\n")[0].split() == ["Pairs", "written", str(len(expected))]
    assert pq.read_table(tmp_path / "parquet").to_pylist() == expected
    assert list(map(json.loads, (tmp_path / "jsonl").read_text().splitlines())) == expected


@pytest.mark.parametrize("scoring", ["joint", "response"])
def test_llamafactory(prepared, tmp_path, scoring):
    datasets = pytest.importorskip("datasets")
    folder, out = prepared("han"), tmp_path / "tokenized"
    prefdata.export(folder, format="llamafactory-dpo", out=out, rc_scoring=scoring)
    for row, pair in zip(datasets.load_from_disk(out), oracle.flat_pairs(folder), strict=True):
        assert row["images"] is row["videos"] is row["audios"] is None
        for side in oracle.SIDES:
            prompt, response = pair[f"{side}_prompt_ids"], pair[f"{side}_ids"]
            is_joint = scoring == "joint" and pair["kind"] in oracle.FIXED_REPLY
            assert row[f"{side}_input_ids"] == prompt + response
            assert row[f"{side}_attention_mask"] == [1] * len(prompt + response)
            assert (
                row[f"{side}_labels"] == (prompt if is_joint else [-100] * len(prompt)) + response
            )


def test_llamafactory_gets_the_held_out_pairs_as_its_validation_split(prepared, tmp_path, capsys):
    datasets = pytest.importorskip("datasets")
    flags = ["--format", "llamafactory-dpo", "--out", tmp_path / "out", "--overwrite"]

    def exported(name, *more):
        printed = run(capsys, "export", prepared(name), *flags, *more).out
        return datasets.load_from_disk(tmp_path / "out"), printed

    alone, _ = exported("split", "--split", "eval")
    held_out = alone.to_list()
    both, printed = exported("split")
    assert list(both) == ["train", "validation"]
    assert both["validation"].to_list() == held_out
    assert list(both["train"]["id"]) == [p["id"] for p in oracle.flat_pairs(prepared("split"))]
    assert re.search(rf"Validation pairs written +{len(held_out)}\n", printed)
    assert isinstance(exported("poet")[0], datasets.Dataset)
    assert len(list((tmp_path / "out").iterdir())) == 3


@pytest.mark.parametrize(
    ("name", "format", "flags", "message"),
    [
        ("weighted", "trl-dpo", [], "pairs of weight 0.5"),
        ("weighted", "trl-reward", [], "pairs of weight 0.5"),
        ("weighted", "llamafactory-dpo", [], "pairs of weight 0.5"),
        ("han", "trl-dpo", [], "other token ids"),
        ("han", "trl-dpo", ["--rc-scoring", "response"], "two different prompts"),
        ("han", "jsonl", ["--drop-inexact"], "every pair is exact"),
        ("split", "trl-dpo", ["--split", "sft"], "no rejected side"),
        ("poet", "jsonl", ["--split", "eval"], "has no eval split"),
    ],
)
def test_a_refusal_leaves_nothing(
    prepared, tmp_path, capsys, monkeypatch, name, format, flags, message
):
    monkeypatch.setattr("prefdata.exports.export._FEW_INEXACT", 0.04)  # It has 1 of 24.
    flags = [*flags, "--format", format, "--out", tmp_path / "out"]
    assert message in run(capsys, "export", prepared(name), *flags, status=1).err
    assert list(tmp_path.iterdir()) == []


def test_what_is_allowed_is_counted(prepared, tmp_path):
    counts = prefdata.export(
        prepared("weighted"), format="trl-dpo", out=tmp_path / "a", ignore_weights=True
    )
    assert (counts["pairs"], counts["weights_ignored"]) == (20, 5)
    counts = prefdata.export(prepared("han"), format="trl-dpo", out=tmp_path / "b")
    assert (counts["pairs"], counts["dropped"]) == (23, {"text_encodes_differently": 1})
    assert pq.read_metadata(tmp_path / "b").num_rows == 23
    prefdata.export(prepared("split"), format="trl-reward", out=tmp_path / "c", split="eval")
    whole = [
        p["chosen_prompt_ids"] + p["chosen_ids"]
        for p in oracle.flat_pairs(prepared("split"), "eval")
    ]
    assert pq.read_table(tmp_path / "c")["chosen_ids"].to_pylist() == [ids[:-1] for ids in whole]


def test_rc_pairs_are_dropped_together_and_spaces_survive(tmp_path):
    """This tokenizer drops a text's first space, and decodes `x` as a `y` that it cannot encode."""
    words = ["▁?", "<s>", "</s>", "▁", *(f"▁{w}" for w in ("user", "assistant", "a", "b", "x"))]
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "▁?"))
    backend.normalizer = normalizers.Lowercase()
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Sequence([decoders.Replace("x", "y"), decoders.Metaspace()])
    template = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
    template += "{{ 'assistant' if add_generation_prompt }}"
    PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template=template
    ).save_pretrained(tmp_path / "t")
    rows = [{"prompt": "a", "chosen": c, "rejected": "b b"} for c in ("a x a", "a b a")]
    text = prefdata.read(rows).rcbt(draw="near", wording="b{N}{direction}")
    text = text.tokenize(tmp_path / "t").pack().write(tmp_path / "shards")
    counts = prefdata.export(text, format="trl-dpo", out=tmp_path / "out", drop_inexact=True)
    assert counts["dropped"] == {"text_encodes_differently": 3, "rc_partner_dropped": 1}
    original = pq.read_table(tmp_path / "out").to_pylist()[0]
    assert [original[part][0]["content"] for part in ("prompt", "chosen")] == [
        "user a assistant",
        " a b a ",
    ]


@pytest.mark.parametrize(
    ("data", "format", "remedy"),
    [
        ("poet", "trl-dpo", '"sft"'),
        ("poet", "llamafactory-dpo", "pref_ftx"),
        ("rcbt_poet", "llamafactory-dpo", "no substitute"),
        ("weighted", "trl-dpo", ""),
    ],
)
def test_poet_is_exported_with_what_to_use_for_a_stop_term(
    prepared, tmp_path, capsys, data, format, remedy
):
    flags = ["--format", format, "--ignore-weights", "--out", tmp_path / "out"]
    said = run(capsys, "export", prepared(data), *flags).err
    assert ("no stop term" in said) == bool(remedy) and remedy in said


def test_trls_length_limit_is_warned_of(llama, tmp_path, capsys):
    row = {"prompt": "sun", "chosen": "moon " * 1100, "rejected": "rain"}
    prefdata.read([row]).tokenize(llama).pack().write(tmp_path / "shards")
    flags = ["--format", "trl-dpo", "--out", tmp_path / "out"]
    assert "set max_length=None" in run(capsys, "export", tmp_path / "shards", *flags).err


@pytest.mark.parametrize("format", ["trl-dpo", "llamafactory-dpo"])
def test_an_old_export_is_replaced_only_on_request_and_by_a_whole_one(prepared, tmp_path, format):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    settings = {"format": format, "out": tmp_path / "out"}
    prefdata.export(prepared("poet"), **settings)
    before = contents()
    with pytest.raises(PrefdataError, match="overwrite=True"):
        prefdata.export(prepared("rcbt_poet"), **settings)
    with pytest.raises(PrefdataError, match="no weights"):
        prefdata.export(prepared("weighted"), **settings, overwrite=True)
    assert contents() == before
    prefdata.export(prepared("rcbt_poet"), **settings, overwrite=True)
    assert contents().keys() == before.keys()
    assert contents() != before


def test_other_files_are_never_replaced(prepared, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for format, out, message in (
        ("llamafactory-dpo", tmp_path, "not an export's"),
        ("jsonl", tmp_path, "is a folder"),
        ("jsonl", prepared("poet") / "manifest.json", "part of the shards"),
        ("parquet", prepared("poet") / "train" / "flat.parquet", "part of the shards"),
    ):
        with pytest.raises(PrefdataError, match=message):
            prefdata.export(prepared("poet"), format=format, out=out, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_many_files_are_all_written(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("PREFDATA_TASK_BYTES", "60000")
    shards = prefdata.read(tiny.make_rows(400)).tokenize(llama).pack(128).write(tmp_path / "shards")
    assert len(list((tmp_path / "shards" / "train").iterdir())) > 1
    prefdata.export(shards, format="trl-dpo", out=tmp_path / "out")
    ids = [pair["id"] for pair in oracle.flat_pairs(tmp_path / "shards")]
    assert pq.read_table(tmp_path / "out")["id"].to_pylist() == ids


def test_exporting_needs_no_trainer(prepared, tmp_path):
    code = (
        "import sys, prefdata; prefdata.export(sys.argv[1], format='trl-dpo', out=sys.argv[2]); "
        "assert not {'torch', 'trl', 'datasets', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, prepared("poet"), tmp_path / "out"], check=True)


def test_a_fast_tokenizer_that_errs_is_replaced(prepared, tmp_path, monkeypatch):
    settings = {"format": "trl-dpo", "drop_inexact": True}
    expected = prefdata.export(prepared("han"), out=tmp_path / "right", **settings)

    class ErrsOnOurWords:
        def __init__(self, text):
            self.real = FastTokenizer(text)

        def encode(self, texts):
            return self.real.encode([text.replace("user", "moon") for text in texts])

    monkeypatch.setattr("prefdata.tokens.encoder._load_fastokens", ErrsOnOurWords)
    assert prefdata.export(prepared("han"), out=tmp_path / "again", **settings) == expected
    assert (tmp_path / "again").read_bytes() == (tmp_path / "right").read_bytes()
