"""A message names flags in a command, and keywords in Python."""

import json
import re

import pytest

import prefdata
import prefdata_train
from prefdata import PrefdataError
from prefdata.cli import main
from tests.support import pair, random_pairs, texts, write_jsonl


def test_what_an_error_offers_can_be_pasted(tmp_path, capsys):
    rows = [{"q": "Where is Oslo?", "good": "In Norway, of course.", "rejected": "Near Rome."}]
    with pytest.raises(PrefdataError) as refusal:
        len(prefdata.read(rows))
    columns = json.loads(re.search(r"read\(\.\.\., columns=(\{.*?\})\) if", str(refusal.value))[1])
    assert texts(prefdata.read(rows, columns=columns)) == [
        (["Where is Oslo?"], "In Norway, of course.", "Near Rome.")
    ]
    assert main(["inspect", str(write_jsonl(tmp_path / "rows.jsonl", rows))]) == 1
    assert "Pass --column chosen=good" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: list(prefdata.read([pair(), {"x": 1}])), 'on_bad_row="skip"'),
        (lambda: next(prefdata.read([pair(), {"x": 1}]).batches()), 'on_bad_row="skip"'),
        (lambda: prefdata.inspect([pair(), {"x": 1}]), r'read\(..., on_bad_row="skip"\)'),
        (lambda: prefdata.inspect([pair()], filter="a"), r"what filter\(...\) returns"),
        (lambda: prefdata.inspect([pair()], max_length=9), "tokenizer=NAME"),
        (lambda: prefdata.read(random_pairs(3)).sample(9).collect(), "repeat=True"),
        (lambda: prefdata.Server(model="m"), "`base_url`"),
        (lambda: prefdata_train.fit("s", model="m", out="o", lora_merge=True), "`lora_rank`"),
    ],
)
def test_an_error_names_the_keyword(call, expected):
    with pytest.raises(PrefdataError, match=expected) as error:
        call()
    assert "--" not in str(error.value)


def test_the_users_text_is_left_as_it_is():
    with pytest.raises(PrefdataError, match='"Try --overwrite now"'):
        len(prefdata.read([{"text": "Try --overwrite now"}]))


def test_a_function_sees_every_measure_and_is_called_once_for_the_first_pair():
    seen = []

    def has_bold(row):
        seen.append(row["id"])
        return row["chosen_bold"] and re.search("yes", row["chosen_text"])

    rows = [pair("Q1", "**no**"), pair("Q2", "yes"), pair("Q3", "**yes**")]
    assert prefdata.read(rows).filter(has_bold)[0]["chosen"][0]["content"] == "**yes**"
    assert len(seen) == 3
