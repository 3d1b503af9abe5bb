"""Small files in the shapes of public data, which are kept beside the public data sets."""

import json
from pathlib import Path

import pytest

import prefdata
from tests.sources.support import offers_in, read_with_flags
from tests.support import texts

CASES = Path(__file__).parents[3] / "shared/cases"
EXPECTED = CASES / "expected.json"
pytestmark = pytest.mark.skipif(not EXPECTED.exists(), reason=f"no cases at {CASES}")
CASE = json.loads(EXPECTED.read_text()) if EXPECTED.exists() else {}
if (MORE := CASES / "open/expected.json").exists():
    CASE |= {f"open/{name}": case for name, case in json.loads(MORE.read_text()).items()}


@pytest.mark.parametrize("name", [name for name, case in CASE.items() if "pairs" in case])
def test_a_case_gives_its_pairs_with_no_options(name):
    table = prefdata.read(CASES / name).collect()
    rows = table.to_pylist()
    found = [
        [[m for m in row["prompt"] if m["role"] == "user"][-1], *row["chosen"], *row["rejected"]]
        for row in rows
    ]
    assert [[message["content"] for message in pair] for pair in found] == CASE[name]["pairs"]
    if size := CASE[name].get("prompt_messages"):
        assert {len(row["prompt"]) for row in rows} == {size}
    assert "chosen_style" not in table.column_names


def test_labels_that_fit_two_countings_say_which_was_taken(warnings):
    path = CASES / "label_one_of_zero_based.jsonl"
    taken = texts(prefdata.read(path))
    (flags,) = offers_in(warnings[0]).values()
    assert "taken to mean `response 1`" in warnings[0] and flags[0] == "--winner-values"
    assert read_with_flags(path, flags) == [(prompt, b, a) for prompt, a, b in taken]


def test_a_list_beside_a_preference_is_not_taken_as_best_first():
    with pytest.raises(prefdata.PrefdataError, match=r"`preference`.*--winner-values 0,1"):
        prefdata.read(CASES / "output_list_with_preference.jsonl").collect()
