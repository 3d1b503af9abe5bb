"""The packed forward and backward passes against one sequence at a time."""

import numpy as np
import pytest
import torch
from torch.nn.functional import logsigmoid

import prefdata
from prefdata.formats.packs import groups_of
from prefdata_train.forward import heads, parity
from prefdata_train.forward.attention import SegmentForest
from prefdata_train.forward.batches import Batch, make_groups
from prefdata_train.forward.parity import choose_layout
from prefdata_train.forward.scorer import Scorer
from tests.train import oracle, tiny


def whole_batch(folder, joint=False):
    (packs,) = prefdata.open_shards(folder).packs()
    return Batch.of(groups_of(packs), joint=joint)


def assert_same_loss_and_gradients(scorer, folder, joint=False):
    model, pairs = scorer.model, oracle.flat_pairs(folder)
    weights = torch.tensor([pair["weight"] for pair in pairs])

    def loss_and_gradients(scores):
        loss = (-logsigmoid(0.1 * (scores[:, 0] - scores[:, 1])) * weights).sum() / weights.sum()
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    def plain_score(pair, side):
        if scorer.kind == "reward":
            return oracle.reward_of(model, pair, side)
        return oracle.token_logps(model, pair, side, joint).sum()

    scores = scorer(whole_batch(folder, joint)).sides[..., 0]
    loss, gradients = loss_and_gradients(scores)
    scorer.use("plain")
    plain = torch.stack([plain_score(p, side) for p in pairs for side in oracle.SIDES]).view(-1, 2)
    plain_loss, plain_gradients = loss_and_gradients(plain)
    if not joint:
        torch.testing.assert_close(scores, plain.double(), rtol=1e-5, atol=1e-5)
    assert loss.item() == pytest.approx(plain_loss.item(), rel=1e-4)
    noise = 1e-7 * sum(gradient.norm() for gradient in plain_gradients)
    for ours, own in zip(gradients, plain_gradients, strict=True):
        assert (ours - own).norm() <= 1e-4 * own.norm() + noise


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(
    ("kind", "data", "joint"),
    [("policy", "rcbt_poet", True), ("policy", "lift", False), ("reward", "rcbt", False)],
)
def test_packed_equals_unpacked(shards, family, kind, data, joint):
    scorer = Scorer(tiny.make_model(family, kind), kind)
    assert choose_layout(scorer, 256) == "segments"
    assert_same_loss_and_gradients(scorer, shards(data), joint)


def test_the_test_shards_hold_every_kind_of_pair_and_a_deep_tree(shards):
    kinds = {pair["kind"] for name in ("rcbt", "lift") for pair in oracle.flat_pairs(shards(name))}
    assert kinds == {"original", "rc_chosen", "rc_rejected", "rc_both", "lift"}
    batch = whole_batch(shards("rcbt"))
    assert max(len(batch.path(segment)) for segment in range(len(batch.lengths))) >= 3


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi", "cohere", "granite"])
def test_the_head_works_in_chunks_with_caps_biases_and_scales(shards, monkeypatch, family):
    monkeypatch.setitem(heads.CHUNK_BYTES, "cpu", 7 * 4 * tiny.VOCABULARY)
    model = tiny.make_model(family, **({"logits_scaling": 3.0} if family == "granite" else {}))
    if family == "phi":
        torch.nn.init.normal_(model.lm_head.bias)
    scorer = Scorer(model, "policy")
    assert choose_layout(scorer, 256) == "segments"
    assert_same_loss_and_gradients(scorer, shards("rcbt"))


def test_a_second_forward_pass_does_not_spoil_the_first_ones_gradient(shards):
    scorer = Scorer(tiny.make_model("llama"), "policy")
    scorer.use("segments")
    first, second = whole_batch(shards("plain")), whole_batch(shards("lift"))
    (alone,) = torch.autograd.grad(scorer(first).sides.sum(), scorer.head.weight)
    scores = scorer(first).sides
    scorer(second)
    assert torch.equal(torch.autograd.grad(scores.sum(), scorer.head.weight)[0], alone)


def test_each_token_is_read_once_and_only_scored_ones_reach_the_head(shards):
    scorer, seen = Scorer(tiny.make_model("llama"), "policy"), []
    scorer.use("segments")
    for module in (scorer.model.get_input_embeddings(), scorer.head):
        module.register_forward_hook(lambda _, inputs, __: seen.append(inputs[-1].numel()))
    scorer(whole_batch(shards("plain")))
    pairs = oracle.flat_pairs(shards("plain"))
    responses = sum(len(pair["chosen_ids"] + pair["rejected_ids"]) for pair in pairs)
    assert seen == [sum(len(pair["chosen_prompt_ids"]) for pair in pairs) + responses, responses]


def test_joint_scoring_of_separate_roots_leaves_out_only_each_first_token():
    model = tiny.make_model("llama")
    scorer = Scorer(model, "policy")
    scorer.use("segments")
    groups = make_groups([[5, 6, 7], [8, 9], [10, 11], [8, 9]], [-1, 0, -1, 2], [(1, 2, 3, 2)])
    batch = Batch.of(groups)
    batch.joint[:] = True
    scores = scorer(batch).sides[0, :, 0].tolist()
    scorer.use("plain")
    for score, ids in zip(scores, ([5, 6, 7, 8, 9], [10, 11, 8, 9]), strict=True):
        ids = torch.tensor([ids])
        assert score == pytest.approx(-model(ids, labels=ids).loss.item() * (ids.numel() - 1))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("bloom", {}),  # Attention of its own, which would ignore the forest.
        ("lfm2", {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]}),
        ("rwkv", {"attention_hidden_size": 32, "rescale_every": 0, "use_cache": False}),
    ],
)
def test_a_model_that_cannot_be_packed_runs_flat_and_says_so(shards, warnings, family, changes):
    model = tiny.make_model(family, **changes)
    scorer = Scorer(model, "policy")
    assert choose_layout(scorer, 256) == "flat"
    assert "Falling back to flat sequences" in warnings[0]
    assert_same_loss_and_gradients(scorer, shards("rcbt"), joint=True)


def test_an_unknown_transform_of_the_logits_uses_the_models_own(shards, warnings):
    model = tiny.make_model("llama")
    model.lm_head.register_forward_hook(lambda _, __, logits: logits * 1.1)
    scorer = Scorer(model, "policy")
    assert choose_layout(scorer, 256) == "plain"
    assert "the model's own logits" in warnings[-1]
    assert_same_loss_and_gradients(scorer, shards("plain"))


def test_a_window_longer_than_the_probe_is_not_lost(warnings):
    # Llama never tells its attention function about a window, like models that mask it instead.
    model = tiny.make_model("llama", sliding_window=100)
    assert choose_layout(Scorer(model, "policy"), 100) == "segments"
    assert (
        choose_layout(Scorer(tiny.make_model("llama", sliding_window=100), "policy"), 101) == "flat"
    )
    assert "sliding window" in warnings[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_start_up_check_notices_a_leak_between_segments(monkeypatch, warnings, dtype):
    assert choose_layout(Scorer(tiny.make_model("llama").to(dtype), "policy"), 256) == "segments"
    honest = SegmentForest.__init__

    def leaky(self, batch):
        honest(self, batch)
        self._paths = [list(range(path[0], path[-1] + 1)) for path in self._paths]

    monkeypatch.setattr(SegmentForest, "__init__", leaky)
    assert choose_layout(Scorer(tiny.make_model("llama").to(dtype), "policy"), 256) == "flat"
    assert "differ" in warnings[0]


def test_a_model_that_looks_ahead_is_refused():
    with pytest.raises(prefdata.PrefdataError, match="causal, decoder-only"):
        choose_layout(Scorer(tiny.make_model("bert"), "policy"), 256)


@pytest.mark.parametrize("kind", ["policy", "reward"])
def test_a_leak_is_found_under_any_tolerance(monkeypatch, warnings, kind):
    """In bf16, a deep model's rounding can move its scores as far as a leak does."""
    monkeypatch.setitem(parity._TOLERANCE, torch.bfloat16, np.full(2, np.inf))
    model, honest = tiny.make_model("llama", kind).bfloat16(), SegmentForest.__init__
    assert choose_layout(scorer := Scorer(model, kind), 256) == "segments"

    def one_reply_sees_the_other(self, batch):
        honest(self, batch)
        self._paths[3] = [0, 1, 2, 3]

    monkeypatch.setattr(SegmentForest, "__init__", one_reply_sees_the_other)
    assert choose_layout(scorer, 256) == "flat"
    assert "must not see" in warnings[0]


def test_the_start_up_comparison_holds_no_more_than_one_pass():
    """Counted in the bytes that autograd keeps for the backward pass."""
    held, peak = 0, 0

    class Kept:
        def __init__(self, tensor):
            nonlocal held, peak
            self.tensor, self.size = tensor.detach(), tensor.nbytes * (tensor.grad_fn is not None)
            held += self.size
            peak = max(peak, held)

        def __del__(self):
            nonlocal held
            held -= self.size

    scorer = Scorer(tiny.make_model("llama"), "policy")
    with torch.autograd.graph.saved_tensors_hooks(Kept, lambda kept: kept.tensor):
        choose_layout(scorer, 256)
        comparing, peak = peak, 0
        scorer(parity._probe(scorer.config, 1)).sides.sum().backward()
    assert 0 < comparing <= 1.1 * peak


def test_a_lack_of_memory_is_not_taken_for_a_mismatch(monkeypatch, fit, warnings):
    def attend(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr(SegmentForest, "attend", attend)
    with pytest.raises(
        prefdata.PrefdataError, match=r"ran out of memory.*gradient_checkpointing=True"
    ):
        fit("plain")
    assert not warnings


def test_a_model_that_bf16_swamps_is_refused_unless_the_user_chose_it(warnings):
    scorer = Scorer(
        tiny.make_model("llama", initializer_range=1.0, num_hidden_layers=8).to(torch.bfloat16),
        "policy",
    )
    with pytest.raises(prefdata.PrefdataError, match="Pass --precision fp32"):
        choose_layout(scorer, 256, is_precision_chosen=False)
    choose_layout(scorer, 256)
    assert "swamps" in warnings[0]
