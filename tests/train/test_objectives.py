"""Each loss against values worked out by hand, and whole runs against plain PyTorch."""

import math

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import logsigmoid, normalize
from torch.nn.utils import parameters_to_vector

import prefdata
from prefdata import PrefdataError
from prefdata_train import Objective, Side
from prefdata_train.objectives import OBJECTIVES, pearson
from tests.train import oracle, tiny


def side(**values):
    return Side(
        **{name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}
    )


def softplus(x):
    return math.log(1 + math.exp(x))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sft", 3.0),
        ("reward", softplus(-0.75)),
        ("dpo", softplus(-0.3)),  # 0.1 * (2 + 1)
        ("rdpo", softplus(-0.32)),  # 0.3 + 0.01 * (4 - 2)
        ("simpo", softplus(-3.0)),  # 2 * (-3 + 5) - 1
        ("ipo", 16.0),  # (0.5 + 0.5 - 5) ** 2
        ("dpo_norm", softplus(-5.0)),
        ("lddpo", softplus(-0.26)),  # 0.1 * (1.2 + 0.5 * 0.8 + 1)
    ],
)
def test_losses_by_hand(name, expected):
    chosen = side(length=[4], logp=[-12], log_ratio=[2], tail_log_ratio=[0.8], reward=[1.0])
    rejected = side(length=[2], logp=[-10], log_ratio=[-1], tail_log_ratio=[0], reward=[0.25])
    assert OBJECTIVES[name].loss(chosen, rejected).item() == pytest.approx(expected)


def test_odin_by_hand():
    chosen = side(length=[9, 4], reward=[1, 0], length_reward=[2, 1], head_overlap=[-0.2, -0.2])
    rejected = side(length=[3, 6], reward=[3, 1], length_reward=[0, 2], head_overlap=[-0.2, -0.2])
    lengths = [9, 4, 3, 6]
    penalty = abs(np.corrcoef([1, 0, 3, 1], lengths)[0, 1]) + 0.2
    penalty += 1 - np.corrcoef([2, 1, 0, 2], lengths)[0, 1]
    expected = [softplus(0) + penalty, softplus(2) + penalty]
    assert OBJECTIVES["odin"].loss(chosen, rejected).tolist() == pytest.approx(expected)


def test_correlation_with_a_constant_is_zero_and_has_a_finite_gradient():
    x = torch.tensor([1.0, 2.0, 4.0], dtype=torch.float64, requires_grad=True)
    for correlation in (pearson(x, torch.full_like(x, 7)), pearson(0 * x, x)):
        assert correlation == 0
        assert torch.autograd.grad(correlation, x)[0].isfinite().all()


def assert_follows(run, expected):
    actual = [(row["loss"], row["grad_norm"]) for row in tiny.metrics_of(run)]
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "data", "scoring"),
    [
        ("sft", "split", None),
        ("dpo", "rcbt_poet", None),
        ("dpo", "rcbt", "response"),
        ("rdpo", "rcbt", "joint"),
        ("simpo", "poet", None),
        ("ipo", "rcbt", "response"),
        ("dpo_norm", "lift", None),
        ("lddpo", "plain", None),
    ],
)
def test_a_policy_follows_plain_pytorch(fit, shards, name, data, scoring):
    published = {"objective": name, "rc_scoring": scoring, "stop_weight": 0}
    run = fit(data, **published, epochs=3, micro_batch_tokens=200)
    model, reference = tiny.make_model("llama"), tiny.make_model("llama")
    pairs = oracle.flat_pairs(shards(data), "sft" if name == "sft" else "train")

    def loss():
        return oracle.step_loss(name, model, reference, pairs, joint=scoring != "response")

    assert_follows(run, oracle.descend(model.parameters(), loss, 3, 1e-3))
    saved = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    ours, plain, start = (parameters_to_vector(m.parameters()) for m in (saved, model, reference))
    # Adam makes a whole step of a gradient that is only rounding, and one such is 0.2% of this.
    assert (ours - plain).norm() < 1e-2 * (plain - start).norm()


@pytest.mark.parametrize("data", ["rcbt", "poet_drop"])
def test_a_reward_model_follows_plain_pytorch(fit, shards, classifier, data):
    run = fit(data, model=classifier, objective="reward", epochs=3, micro_batch_tokens=200)
    model, pairs = tiny.make_model("llama", "reward"), oracle.flat_pairs(shards(data))
    expected = oracle.descend(
        model.parameters(), lambda: oracle.step_loss("reward", model, None, pairs), 3, 1e-3
    )
    assert_follows(run, expected)


def test_the_users_column_weights_the_loss(fit, classifier, tmp_path):
    rows = [row | {"trust": 0.1 + n**2} for n, row in enumerate(tiny.make_rows(8))]
    pairs = prefdata.read(rows)
    trust = dict(pairs.to_polars().select("id", "trust").rows())
    pairs.weight("trust").tokenize(classifier).pack(512).write(folder := tmp_path / "shards")
    run = fit(folder, model=classifier, objective="reward", epochs=3)
    model = tiny.make_model("llama", "reward")
    weighted = [pair | {"weight": trust[pair["id"]]} for pair in oracle.flat_pairs(folder)]
    expected = oracle.descend(
        model.parameters(), lambda: oracle.step_loss("reward", model, None, weighted), 3, 1e-3
    )
    assert_follows(run, expected)


@pytest.mark.parametrize("tokens", [60, 4096])
def test_odin_correlates_over_the_whole_step_and_saves_the_quality_head(
    fit, shards, classifier, monkeypatch, tokens
):
    direction = torch.linspace(-1, 2, 32)[None]
    with monkeypatch.context() as patch:
        patch.setattr(torch, "randn", lambda shape: direction.clone())
        run = fit("plain", model=classifier, objective="odin", epochs=3, micro_batch_tokens=tokens)
    model, pairs = tiny.make_model("llama", "reward"), oracle.flat_pairs(shards("plain"))
    heads = torch.nn.Parameter(normalize(torch.cat([model.score.weight.data, direction])))
    sides = [(p[f"{s}_prompt_ids"], p[f"{s}_ids"]) for s in oracle.SIDES for p in pairs]

    def rewards():
        last = [model.model(torch.tensor([x + y])).last_hidden_state[0, -1] for x, y in sides]
        return normalize(heads) @ torch.stack(last).T

    def loss():
        both, lengths = rewards(), torch.tensor([[float(len(y)) for _, y in sides]])
        quality, length, _ = torch.corrcoef(torch.cat([both, lengths]))[2]
        chosen, rejected = both.sum(0).chunk(2)
        overlap = torch.cosine_similarity(*heads, dim=0).abs()
        return -logsigmoid(chosen - rejected).mean() + quality.abs() + 1 - length + overlap

    assert_follows(run, oracle.descend([*model.model.parameters(), heads], loss, 3, 1e-3))
    saved = transformers.AutoModelForSequenceClassification.from_pretrained(run / "model")
    scores = [oracle.reward_of(saved, pair, s).item() for s in oracle.SIDES for pair in pairs]
    assert scores == pytest.approx(rewards()[0].tolist(), abs=1e-3)


def test_the_first_dpo_loss_is_ln_2_even_where_the_model_has_dropout(fit, tmp_path):
    gpt2 = tiny.save_model(tmp_path / "gpt2", "gpt2")
    (row,) = tiny.metrics_of(fit("rcbt", model=gpt2, gradient_checkpointing=True, stop_weight=0))
    assert row["loss"] == pytest.approx(math.log(2), abs=1e-12)
    assert row["accuracy"] == 0.5


def test_a_loss_of_ones_own(fit, shards):
    def hinge(chosen, rejected, beta=0.1):
        return torch.relu(1 - beta * (chosen.log_ratio - rejected.log_ratio))

    run = fit("plain", objective=Objective(hinge), beta=0.5, epochs=3)
    model, reference = tiny.make_model("llama"), tiny.make_model("llama").requires_grad_(False)

    def margin(of, pair):
        return torch.sub(*(oracle.token_logps(of, pair, side).sum() for side in oracle.SIDES))

    def loss():
        margins = [
            margin(model, p) - margin(reference, p) for p in oracle.flat_pairs(shards("plain"))
        ]
        return torch.relu(1 - 0.5 * torch.stack(margins)).mean()

    assert_follows(run, oracle.descend(model.parameters(), loss, 3, 1e-3))


@pytest.mark.parametrize(
    ("data", "settings", "reason"),
    [
        ("poet", {"rc_both_weight": 2}, "no rc_both pairs"),
        ("plain", {"stop_form": "likelihood"}, "does nothing without the stop term"),
        ("poet", {"objective": Objective(lambda w, r: (r.logp - w.logp).relu())}, "it has none"),
        ("poet", {"objective": "rdpo"}, "would be plain dpo"),
        ("poet", {"objective": "lddpo"}, "would be plain dpo"),
        ("rcbt", {"objective": "simpo"}, "no reference model"),
        ("rcbt", {"objective": "ipo"}, 'rc_scoring="response"'),
        ("rcbt", {"objective": "dpo_norm"}, 'rc_scoring="response"'),
        ("rcbt", {"objective": Objective(lambda w, r: w.logp)}, 'rc_scoring="response"'),
        ("rcbt", {"objective": "reward", "rc_scoring": "joint"}, "applies to policies"),
        ("plain", {"objective": "sft"}, "sft="),
        ("plain", {"objective": "reward", "beta": 0.1}, "no use for `beta`"),
        ("plain", {"objective": "dpo", "alpha": 0.1}, "no use for `alpha`"),
        ("plain", {"objective": "lddpo", "alpha": 2.0}, "from 0 to 1"),
        ("plain", {"objective": "dop"}, "Did you mean 'dpo'"),
        ("plain", {"objective": lambda w, r: w.logp}, "Wrap your loss"),
        ("plain", {"objective": Objective(lambda w, r: w.logp.mean())}, "one value for each pair"),
        ("plain", {"objective": Objective(lambda w, r: w.reward)}, "reads `reward`"),
    ],
)
def test_a_combination_that_would_mean_something_else_is_refused(fit, data, settings, reason):
    with pytest.raises(PrefdataError, match=reason):
        fit(data, **settings)
