"""Hybrid policies, and reward models of other families and inside other trainers."""

import json
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file

import prefdata
import prefdata_train
from prefdata_train.memory import Footprint
from tests.train import tiny
from tests.train.test_engine import launch  # noqa: F401

CHAT = [{"role": "user", "content": "sun and rain"}]
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8} | {
    f"linear_{part}": size
    for side in ("key", "value")
    for part, size in ((f"{side}_head_dim", 8), (f"num_{side}_heads", 2))
}
HYBRIDS = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": LINEAR | {"num_experts": 0},
    "qwen3_5_text": LINEAR
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 0, 0]}},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrid_trains_alike_under_zero_3(fit, tmp_path, family):
    start = tiny.save_model(tmp_path / "start", family, num_key_value_heads=2, **HYBRIDS[family])
    runs = (fit("plain", f"zero-{zero}", model=start, zero=zero, max_steps=2) for zero in (0, 3))
    plain, partitioned = (load_file(run / "model/model.safetensors") for run in runs)
    torch.testing.assert_close(partitioned, plain, atol=1e-3, rtol=0)


def test_gradients_that_add_up_in_fp32_are_counted():
    def state(**run):
        sizes = dict.fromkeys(("layers", "hidden", "inner", "vocabulary", "tokens", "ranks"), 1)
        return Footprint(1, 1, 2, **sizes, recomputes=False, on_gpu=True, widens=True, **run).state

    assert state(stage=2, offloads=True) == 2 + 4
    assert state(stage=1, offloads=False) == 2 + 4 + 12


@pytest.mark.slow
def test_a_reward_model_can_be_pickled(tmp_path):
    reward = prefdata_train.RewardModel(tiny.save_model(tmp_path, kind="reward"), name="mine")
    copy = pickle.loads(pickle.dumps(reward))
    assert copy([CHAT], ["moon"]) == reward([CHAT], ["moon"]) and copy.__name__ == "mine"


@pytest.mark.slow
def test_deberta_reads_past_its_nominal_length(tmp_path):
    relative = {"relative_attention": True, "position_biased_input": False, "position_buckets": 8}
    name = tiny.save_model(
        tmp_path, "deberta-v2", "reward", max_position_embeddings=32, pad_token_id=2, **relative
    )
    reply = [{"role": "assistant", "content": "moon " * 100}]
    ids = tiny.make_tokenizer().apply_chat_template(CHAT + reply, return_tensors="pt")["input_ids"]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    expected = model(ids).logits.item()
    assert prefdata_train.RewardModel(name)([CHAT], [reply]) == pytest.approx([expected], abs=1e-4)


@pytest.mark.parametrize("head", ["LlamaForRewardModelWithGating", "InternLM2ForRewardModel"])
def test_a_head_in_the_models_own_code_is_refused_by_name(tmp_path, head):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [head]}))
    with pytest.raises(prefdata.PrefdataError, match=r"(ArmoRM|InternLM2-reward).*pairs\.score"):
        prefdata_train.RewardModel(tmp_path)


@pytest.mark.slow
def test_a_reward_model_serves_two_ranks_of_grpo_under_zero_3(launch, tmp_path):  # noqa: F811
    policy, name = (tiny.save_model(tmp_path / kind, kind=kind) for kind in ("policy", "reward"))
    launch("torchrun", "-m", "tests.train.grpo", policy, name, tmp_path)
    (alone,) = prefdata_train.RewardModel(name)([CHAT], ["moon"])
    for rank in range(2):
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == [
            1,
            True,
            pytest.approx(alone),
        ]
