"""A reward model as a scorer: in pipelines, on several ranks, and with length taken off."""

import json
from itertools import pairwise

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers

import prefdata
import prefdata_train
from prefdata import PrefdataError
from prefdata.formats.length_fit import LengthFit
from prefdata_train import cli
from prefdata_train.inference.row_scorer import RowScorer
from tests.support import write_jsonl
from tests.train import tiny
from tests.train.test_engine import launch  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFDATA_CACHE", str(tmp_path / "cache"))
    return str(tiny.save_model(tmp_path / "rm", kind="reward"))


@pytest.fixture
def scored(monkeypatch):
    """The number of rows in each call that reaches the model."""
    calls, plain = [], RowScorer.score
    monkeypatch.setattr(
        RowScorer, "score", lambda s, rows: calls.append(len(rows)) or plain(s, rows)
    )
    return calls


def plain_scores(model, chats):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(model)
    with torch.no_grad():
        ids = (tokenizer.apply_chat_template(chat, return_tensors="pt") for chat in chats)
        return [classifier(**each).logits.item() for each in ids]


def run(*arguments):
    assert cli.main(["score", *map(str, arguments)]) == 0


def test_its_scores_are_kept_until_the_model_changes(model, scored, tmp_path):
    def rows(**settings):
        reward = prefdata_train.RewardModel(model, **settings)
        return list(prefdata.read(tiny.make_rows(20)).score(reward))

    first = rows()
    expected = plain_scores(model, [row["prompt"] + row["rejected"] for row in first])
    assert [row["rejected_rm"] for row in first] == pytest.approx(expected, abs=1e-5)
    assert rows() == first and scored == [40]
    assert None in [row["chosen_rm"] for row in rows(max_length=12)]
    tiny.save_model(tmp_path / "rm", kind="reward", seed=1)
    assert rows() != first


def test_the_command_adds_scores_to_candidates_for_prepare(model, scored, tmp_path):
    rows = tiny.make_rows(24)
    rows = [
        {"prompt": row["prompt"], "responses": [row["chosen"], row["rejected"], other["chosen"]]}
        for row, other in pairwise(rows)
    ]
    data, out = write_jsonl(tmp_path / "samples.jsonl", rows), tmp_path / "scored.jsonl"
    run(model, data, "--add", "rm", "--out", out)
    written = list(map(json.loads, out.read_text().splitlines()))
    expected = plain_scores(model, [row["prompt"] + row["response"] for row in written])
    assert [row["rm"] for row in written] == pytest.approx(expected, abs=1e-5)
    run(model, data, "--add", "rm", "--pairing", "even", "--out", tmp_path / "pairs.jsonl")
    assert len(scored) == 1 and len(written) == 3 * len(rows)
    for source in (prefdata.read(out, pairing="even"), prefdata.read(tmp_path / "pairs.jsonl")):
        assert [row["chosen_rm"] > row["rejected_rm"] for row in source] == [True] * len(rows)


def test_two_ranks_give_the_scores_of_one(launch, tmp_path):  # noqa: F811
    data = write_jsonl(tmp_path / "pairs.jsonl", tiny.make_rows(30))
    policy, start = (tiny.save_model(tmp_path / str(n), seed=n) for n in range(2))
    of_a_policy = (policy, data, "--reference", start, "--out")
    launch("torchrun", "-m", "prefdata_train", "score", *of_a_policy, tmp_path / "two.parquet")
    run(*of_a_policy, tmp_path / "one.parquet")
    one, two = (pq.read_table(tmp_path / f"{n}.parquet")["chosen_score"] for n in ("one", "two"))
    assert two.to_pylist() == pytest.approx(one.to_pylist(), abs=1e-4) and len(one) == 30


def test_two_ranks_add_scores(model, launch, tmp_path):  # noqa: F811
    data, out = write_jsonl(tmp_path / "pairs.jsonl", tiny.make_rows(30)), tmp_path / "added.jsonl"
    launch("torchrun", "-m", "prefdata_train", "score", model, data, "--add", "rm", "--out", out)
    rows = list(prefdata.read(out))
    expected = plain_scores(model, [row["prompt"] + row["chosen"] for row in rows])
    assert [row["chosen_rm"] for row in rows] == pytest.approx(expected, abs=1e-5)


def test_a_saved_fit_takes_length_out_of_new_replies(model, tmp_path, monkeypatch):
    def likes_length(*_):
        return lambda texts: [(len(t.ids) - t.start) / 2 + sum(t.ids) % 7 / 7 for t in texts]

    monkeypatch.setattr("prefdata_train.inference.row_scorer.reward_scores", likes_length)
    fit, new = tmp_path / "fit.json", tiny.make_rows(200, seed=1)
    prefdata_train.score(model, tiny.make_rows(200), save_length_fit=fit)
    words = [len(row["chosen"][0]["content"].split()) for row in new]
    before = prefdata_train.score(model, new)["chosen_score"].to_pylist()
    after = prefdata_train.score(model, new, length_fit=fit)["chosen_score"].to_pylist()
    assert np.corrcoef(words, before)[0, 1] > 0.9 and abs(np.corrcoef(words, after)[0, 1]) < 0.2
    reward = prefdata_train.RewardModel(model, length_fit=fit)
    prompts, replies = ([row[name] for row in new] for name in ("prompt", "chosen"))
    assert reward(prompts, replies) == pytest.approx(after)
    longest = LengthFit.read(fit).words[-1]
    rise = np.diff(LengthFit.read(fit).at(np.array([longest, longest + 20])))
    assert rise == pytest.approx(10, rel=0.2)

    other = tiny.save_model(tmp_path / "other", kind="reward", seed=1)
    with pytest.raises(PrefdataError, match="fitted to other weights"):
        prefdata_train.RewardModel(other, length_fit=fit)
    with pytest.raises(PrefdataError, match="is not a length fit"):
        prefdata_train.RewardModel(model, length_fit=f"{model}/config.json")
