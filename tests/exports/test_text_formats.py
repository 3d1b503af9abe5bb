"""Text pairs for each trainer. `scripts/check_trainers.py` gives them to the trainers' loaders."""

import json
import re
import shlex

import pytest

import prefdata
from prefdata.cli import main
from prefdata.exports.text_formats import FORMATS
from tests.exports.chats import ANSWER, ASK, CALLING, PLAIN, REFUSED, RESULT, SHAPES
from tests.support import random_pairs, write_jsonl

KEYS = {
    "trl": {"id", "prompt", "chosen", "rejected"},
    "llamafactory": {"conversations", "chosen", "rejected", "tools"},
    "axolotl": {"messages", "chosen", "rejected"},
    "openrlhf": {"chosen", "rejected"},
    "ms-swift": {"messages", "rejected_response"},
    "nemo-rl": {"context", "completions"},
    "openai": {"input", "preferred_output", "non_preferred_output"},
}


def ids(pairs):
    return pairs.collect()["id"].to_pylist()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_pair_reads_back_the_same_or_is_refused(format, shape, tmp_path):
    pairs = prefdata.read(write_jsonl(tmp_path / "in.jsonl", [PLAIN, SHAPES[shape]]))
    out = tmp_path / "out.jsonl"
    if reason := REFUSED[format].get(shape):
        with pytest.raises(prefdata.PrefdataError, match=reason):
            pairs.write(out, format=format)
        assert [each.name for each in tmp_path.iterdir()] == ["in.jsonl"]
        return
    pairs.write(out, format=format)
    assert ids(prefdata.read(out)) == ids(pairs)
    if shape == "margin":
        assert [row["margin"] or 0 for row in prefdata.read(out)] == [0, 1.5]


@pytest.mark.parametrize("format", FORMATS)
def test_the_command_writes_both_files_and_says_how_to_load_them(format, tmp_path, capsys):
    data, out = write_jsonl(tmp_path / "in.jsonl", random_pairs(40)), tmp_path / "clean.jsonl"
    flags = ["--text", "--format", format, "--eval-fraction", "0.3", "--workers", "1"]
    assert main(["prepare", str(data), *flags, "--out", str(out)]) == 0
    lines = capsys.readouterr().out.partition("To train on it with")[2]
    assert "clean.jsonl" in lines and "clean.eval.jsonl" in lines
    assert json.loads(out.read_text().splitlines()[0]).keys() == KEYS[format]
    train, held_out = prefdata.read(data).clean().dedup().split(0.3)
    assert ids(prefdata.read(out)) == ids(train)
    assert ids(prefdata.read(tmp_path / "clean.eval.jsonl")) == ids(held_out)


def test_only_ms_swift_takes_trajectories_and_none_takes_weights(tmp_path):
    row = {"prompt": [ASK], "chosen": [CALLING, RESULT, ANSWER], "rejected": [ANSWER]}
    pairs, out = prefdata.read([row], responses="trajectory"), tmp_path / "out.jsonl"
    with pytest.raises(prefdata.PrefdataError, match=r"line 1 .* several turns"):
        pairs.write(out, format="llamafactory")
    with pytest.raises(prefdata.PrefdataError, match="no weights"):
        pairs.weight("2").write(out, format="ms-swift")
    pairs.write(out, format="ms-swift")
    assert ids(prefdata.read(out, responses="trajectory")) == ids(pairs)


@pytest.mark.parametrize(
    "row",
    [SHAPES["call"], SHAPES["reasoning"], SHAPES["turns"] | {"chat_template_kwargs": {"a": 1}}],
)
def test_a_refusals_own_remedy_works(row, tmp_path, capsys):
    data = write_jsonl(tmp_path / "in.jsonl", [PLAIN, row])
    format = "axolotl" if "tools" in row else "openai"
    command = ["prepare", str(data), "--text", "--format", format, "--out", f"{tmp_path}/out.jsonl"]
    assert main(command) == 1
    remedy = re.search(r"""--drop-inexact|--map '.*?'""", capsys.readouterr().err)
    assert main([*command, *shlex.split(remedy[0])]) == 0


def test_all_that_a_trainer_would_misread_is_dropped_before_balancing(tmp_path, capsys):
    rows = random_pairs(200)
    twice = [
        row | {"prompt": [ASK, {"role": "user", "content": f"{n}?"}]}
        for n, row in enumerate(rows[:9])
    ]
    data, out = write_jsonl(tmp_path / "in.jsonl", rows + twice), tmp_path / "out.jsonl"
    flags = ["--text", "--format", "llamafactory", "--drop-inexact", "--balance"]
    assert main(["prepare", str(data), *flags, "--out", str(out)]) == 0
    assert re.search(r"trainer_would_misread +-9\b", capsys.readouterr().out)
    assert ids(prefdata.read(out)) == ids(prefdata.read(rows).clean().dedup().balance())


def test_the_messages_of_openais_input_count_as_used(tmp_path):
    prefdata.read([PLAIN]).write(out := tmp_path / "out.jsonl", format="openai")
    assert prefdata.inspect(out).figures["inputs"][0]["unused"] == []


def test_a_large_number_in_a_call_keeps_its_digits(tmp_path):
    data = write_jsonl(tmp_path / "in.jsonl", [SHAPES["call"] | {"serial": 10**20 + 1}])
    data.write_text(data.read_text().replace('"city": "Z', f'"n": {10**20 + 1}, "city": "Z'))
    (pair,) = prefdata.read(data)
    assert str(10**20 + 1) in str(pair["chosen"]) and str(pair["serial"]) == str(10**20 + 1)


def test_the_remedy_for_a_margin_works(tmp_path):
    prefdata.read([SHAPES["margin"]]).map("0 AS margin").write(
        tmp_path / "a.jsonl", format="openai"
    )
    assert len(prefdata.read(tmp_path / "a.jsonl")) == 1
