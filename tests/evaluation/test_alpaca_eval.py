"""`model_outputs.json`, which both AlpacaEval and our own commands must read."""

import json

import pandas as pd
import pytest

import prefdata
from prefdata.formats.results import for_alpaca_eval, read_results, results_table, write_results
from prefdata.support.storage import Location
from tests.evaluation.scripted import sections
from tests.support import assistant, system, user

ROWS = [
    {"model": "m", "key": "a", "prompt": [user("Why?")], "output": "So.", "skipped": None},
    {
        "model": "m",
        "key": "b",
        "prompt": [system("Be brief."), user("Hi"), assistant("Hello"), user("How?")],
        "output": "",
        "skipped": None,
    },
    {"model": "m", "key": "c", "prompt": [user("When?")], "output": None, "skipped": "too_long"},
]


def written(path, rows):
    write_results([results_table("generations", rows)], Location.of(path))
    return path


def test_the_file_survives_what_alpaca_eval_does_with_it(tmp_path):
    ours = pd.read_json(written(tmp_path / "m.json", list(map(for_alpaca_eval, ROWS))))
    reference = pd.DataFrame({"instruction": ["Why?", "How?", "When?"], "output": "Thus."})
    merged = reference.merge(ours, on="instruction", suffixes=("_1", "_2")).drop_duplicates()
    assert merged["output_2"].str.len().tolist() == [3, 0, 0]
    assert set(merged["generator"]) == {"m"}


@pytest.mark.slow
@pytest.mark.parametrize("is_first_release", [False, True])
def test_our_commands_read_the_whole_prompt(server, tmp_path, is_first_release):
    old = [row | {"instruction": row["prompt"][-1]["content"], "generator": "m"} for row in ROWS]
    file = written(tmp_path / "m.json", old if is_first_release else [*map(for_alpaca_eval, ROWS)])
    assert read_results(file).table.to_pylist() == ROWS
    model = prefdata.Server(server.url, "scripted")
    account = prefdata.judge(file, tmp_path / "v.jsonl", model, criterion="safety")
    assert (account["verdicts"], account["skipped"]) == (2, {"no_output": 1})
    assert any("Be brief." in sections(body)["CONVERSATION"] for body in server.bodies)
    ours, plain = map(prefdata.report, (file, written(tmp_path / "m.jsonl", ROWS)))
    assert ours["metrics"] and ours["metrics"] == plain["metrics"]


def test_a_damaged_prompt_is_refused(tmp_path):
    (tmp_path / "m.json").write_text(json.dumps([for_alpaca_eval(ROWS[0]) | {"prompt_json": "["}]))
    with pytest.raises(prefdata.PrefdataError, match="prompt_json"):
        read_results(tmp_path / "m.json")
