"""Data sets on a mock Hub, through the real client."""

# ruff: noqa: F811

import json
import subprocess
import sys

import datasets
import pytest

from tests.mock_hub import NARROW_TOKEN, TOKEN, hub  # noqa: F401
from tests.support import pair

pytestmark = pytest.mark.slow

AT = "hf://datasets/owner/set"
CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train_sft, path: data/train_sft-*}
  - {split: train_prefs, path: data/train_prefs-*}
- config_name: both
  data_files: data/train_*
---
"""
SHARDS = [f"data/train_prefs-0000{n}-of-00002.jsonl" for n in (0, 1)]
SFT = "data/train_sft-00000-of-00001.jsonl"


def files(*paths, mark=""):
    """Each has one prompt, which is its path."""
    return {path: json.dumps(pair(mark + path)) + "\n" for path in paths}


def check(hub, cases, **variables):
    """A list is the value that is expected, and a text is part of an error."""
    outcomes = hub.evaluate(*cases, **variables)
    for (expression, expected), outcome in zip(cases.items(), outcomes, strict=True):
        if isinstance(expected, str):
            assert isinstance(outcome, str) and expected in outcome, (expression, outcome)
        else:
            assert outcome == expected, expression


def test_configs_and_splits(hub):
    commit = hub.add("owner/set", files(*SHARDS, SFT) | {"README.md": CARD})
    prefs = "'owner/set', config='en', split='train_prefs'"
    named = f"prefdata.read({prefs}).filter('false').dropped()['file'].to_pylist()"
    check(
        hub,
        {f"prompts({prefs})": SHARDS, f"sorted({named})": [f"{AT}@{commit}/{p}" for p in SHARDS]},
    )
    assert not any(SFT in request for request in hub.requests)
    cases = {
        "prompts('owner/set')": "config=NAME",
        "prompts('owner/set', config='en')": 'pass split="train_prefs"',
        "prompts('owner/set', config='both')": [*SHARDS, SFT],
        "prompts('owner/set:config=en,split=train_prefs[1:]')": SHARDS[1:],
        "prefdata.read().exclude_prompts('owner/set')": "add :config=NAME",
    }
    check(hub, cases)


def test_parquet_under_a_card_that_describes_its_columns(hub, tmp_path):
    datasets.Dataset.from_list([pair("One?")]).to_parquet(tmp_path / "rows.parquet")
    features = [{"name": name, "dtype": "string"} for name in pair()]
    card = {
        "dataset_info": {"features": features, "splits": [{"name": "raw", "num_examples": 1}]},
        "configs": [{"config_name": "default", "data_files": [{"split": "raw", "path": "data/*"}]}],
    }
    content = (tmp_path / "rows.parquet").read_bytes()
    hub.add(
        "owner/set", {"README.md": f"---\n{json.dumps(card)}\n---\n", "data/a b.parquet": content}
    )
    check(hub, {"prompts('owner/set')": ["One?"]})


def test_splits_with_no_card(hub):
    hub.add("owner/set", files("train_prefs.jsonl", "train_sft.jsonl", "test_prefs.jsonl"))
    hub.add("owner/shards", files(*SHARDS, SFT))
    hub.add("owner/plain", files("a/train.jsonl", "b/train.jsonl", "dev.jsonl"))
    hub.add("owner/numbers", {"rows.csv": "prompt,chosen,rejected\n007,a,b\n"})
    cases = {
        "prompts('owner/set')": 'pass split="train_prefs"',
        "prompts('owner/set', split='train_prefs')": ["train_prefs.jsonl"],
        "prompts('owner/set', split='train[:5]')": "would mix",
        "prompts('owner/shards')": 'pass split="train_prefs"',
        "prompts('owner/shards', split='train_prefs')": SHARDS,
        "prompts('owner/plain')": ["a/train.jsonl", "b/train.jsonl"],
        "prompts('owner/plain', split='validation')": ["dev.jsonl"],
        "prompts('owner/numbers')": ["007"],
    }
    check(hub, cases)


def test_paths_and_revisions(hub):
    paths = ("helpful/train.jsonl", "helpful/test.jsonl", "harmless/train.jsonl")
    hub.add("owner/set", files(*paths))
    old = hub.add("owner/set", files(paths[0], mark="v1 "), "v1")
    hub.add("owner/set", files(paths[0], mark="pr "), "refs/pr/3")
    cases = {
        f"prompts('{AT}/helpful/test.jsonl')": [paths[1]],
        f"prompts('{AT}/helpful/')": [paths[0]],
        f"prompts('{AT}/*/train.*')": [paths[2], paths[0]],
        "prompts('owner/set', data_dir='./helpful/', split='test')": [paths[1]],
        "prompts('owner/set', revision='v1')": [f"v1 {paths[0]}"],
        "prompts('owner/set@v1')": [f"v1 {paths[0]}"],
        f"prompts('{AT}@{old}/{paths[0]}')": [f"v1 {paths[0]}"],
        f"prompts('{AT}/{paths[0]}', revision='v1')": [f"v1 {paths[0]}"],
        f"prompts('{AT}@refs/pr/3/helpful')": [f"pr {paths[0]}"],
        f"prompts('{AT}@v1', revision='main')": "Keep one",
        f"prompts('{AT}/helpful', config='en')": "Keep one",
        f"prompts('{AT}@v2')": "no such revision",
        "prompts('owner/set', data_dir='helpfull')": "Did you mean 'helpful'",
        "prompts('hf://owner/set')": "address of a model",
        "prompts('owner/set/helpful')": "write hf://datasets/OWNER/NAME/PATH",
        "prompts('owner/set.jsonl')": "no such file",
        "prompts('owner/other')": "or it is private",
    }
    check(hub, cases)


def test_a_gated_data_set(hub):
    hub.add("owner/set", files("train.jsonl"))
    hub.gated.add("owner/set")
    reads = ("prompts('owner/set')", f"prompts('{AT}/train.jsonl')")
    check(hub, dict.fromkeys(reads, "owner/set is gated"))
    check(hub, dict.fromkeys(reads, "owner/set is gated"), HF_TOKEN="of-another-account")
    check(hub, dict.fromkeys(reads, "a fine-grained token needs"), HF_TOKEN=NARROW_TOKEN)
    check(hub, {read: ["train.jsonl"] for read in reads}, HF_TOKEN=TOKEN)


def test_offline_the_cache_gives_whole_splits_or_nothing(hub):
    hub.add("owner/set", files(*SHARDS, SFT) | {"README.md": CARD})
    hub.add("owner/set", files("train.jsonl", mark="v1 "), "v1")
    hub.add("owner/fetched", files("train.jsonl"))
    loaded = hub.add("owner/loaded", files("train.jsonl"))
    cached = {
        "prompts('owner/set', config='en', split='train_prefs')": SHARDS,
        "prompts('owner/set@v1')": ["v1 train.jsonl"],
        f"prompts('{AT}/{SHARDS[1]}')": SHARDS[1:],
    }
    check(hub, cached)
    hub.evaluate(
        "__import__('huggingface_hub').snapshot_download('owner/fetched', repo_type='dataset')",
        f"len(__import__('datasets').load_dataset('owner/loaded', revision='{loaded}'))",
    )
    hub.requests.clear()
    cases = cached | {
        "prompts('owner/fetched')": ["train.jsonl"],
        "prompts('owner/loaded')": ["train.jsonl"],
        "prompts('owner/loaded@v1')": "not in the cache",
        "prompts('owner/set', config='both')": "not in the cache",
        "prompts('owner/set@v1', split='train[:1]')": "whichever revision",
        "prompts('owner/other')": "not in the cache",
    }
    for variable in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"):
        check(hub, cases, **{variable: "1"})
    assert not hub.requests


def test_a_command_asks_for_its_files_and_tells_the_hub_nothing_of_the_machine(hub):
    hub.add("owner/set", files("train.jsonl"))
    command = [sys.executable, "-m", "prefdata", "prepare", AT, "--text", "--out", "pairs.jsonl"]
    subprocess.run(command, env=hub.environment(), cwd=hub.home, check=True)
    assert hub.requests and all("owner/set" in path for path in hub.requests)
    assert not any("torch" in client for client in hub.clients)
