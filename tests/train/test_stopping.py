"""The stop term, the chosen side's cross-entropy and the ending shift, against plain PyTorch."""

import json
import shutil

import pytest
import torch
import transformers

import prefdata
from prefdata import PrefdataError
from prefdata.formats.manifest import seal
from prefdata_train import Objective
from prefdata_train.forward import heads
from prefdata_train.model import ending_of
from tests.support import SMOL
from tests.train import oracle, tiny
from tests.train.test_objectives import assert_follows

TERMS = {"stop_weight": 0.7, "nll_weight": 0.2}


@pytest.fixture
def prepared(llama, tmp_path):
    """Shards with held-out pairs, in which `ending` follows every turn."""

    def prepare(ending="</s>", eos="keep", keep=1.0, rcbt=False):
        template = tmp_path / "template.jinja"
        template.write_text(tiny.TEMPLATE.replace("</s>", ending))
        pairs, _ = prefdata.read(tiny.make_rows(16)).split(eval=0.4)
        tokenized = (pairs.rcbt() if rcbt else pairs).tokenize(llama, chat_template=template)
        tokenized.poet(eos=eos, keep=keep).pack(512).write(tmp_path / "shards")
        return tmp_path / "shards"

    return prepare


def plain_run(name, folder, joint=False, **terms):
    model, reference = tiny.make_model("llama"), tiny.make_model("llama")
    pairs = oracle.flat_pairs(folder)

    def loss():
        return oracle.step_loss(name, model, reference, pairs, joint, **terms)

    return oracle.descend(model.parameters(), loss, 2, 1e-3)


@pytest.mark.parametrize(
    ("name", "data", "terms"),
    [
        ("dpo", "poet", {"stop_weight": 1}),
        ("dpo", "plain", {"nll_weight": 1}),
        ("dpo", "rcbt_poet", TERMS),
        ("simpo", "poet", TERMS),
        ("ipo", "lift", TERMS),
    ],
)
def test_the_terms_follow_plain_pytorch(fit, shards, name, data, terms):
    run = fit(data, objective=name, epochs=2, micro_batch_tokens=200, **terms)
    assert_follows(run, plain_run(name, shards(data), joint=True, **terms))


@pytest.mark.parametrize(("eos", "keep"), [("keep", 1), ("drop", 1), ("drop", 0.5)])
def test_every_layout_with_an_ending_of_two_tokens(fit, prepared, monkeypatch, eos, keep):
    monkeypatch.setitem(heads.CHUNK_BYTES, "cpu", 7 * 4 * tiny.VOCABULARY)
    folder = prepared("</s>\n", eos, keep, rcbt=True)
    left_out = {"ending": ("</s>", "\n")} if eos == "drop" else {}
    expected = plain_run("dpo", folder, joint=True, **TERMS, **left_out)
    for layout in ("segments", "flat", "plain"):
        monkeypatch.setattr("prefdata_train.train.choose_layout", lambda *_, own=layout: own)
        assert_follows(fit(folder, layout, epochs=2, **TERMS), expected)


def test_the_stop_token_need_not_open_the_ending(fit, prepared):
    folder = prepared("\n</s>")
    assert_follows(fit(folder, epochs=2, **TERMS), plain_run("dpo", folder, **TERMS))


def test_a_loss_of_ones_own_gains_the_terms_too(fit):
    nothing = Objective(lambda chosen, rejected: 0 * chosen.logp, reference=False)
    (row,) = tiny.metrics_of(fit("split", objective=nothing, **TERMS))
    for part in ("", "eval_"):
        loss, stop, nll = (row[part + name] for name in ("loss", "stop_term", "nll_term"))
        assert loss == pytest.approx(0.7 * stop + 0.2 * nll) and min(stop, nll) > 1


def test_going_on_stays_finite_where_stopping_is_all_but_certain():
    output = torch.nn.Linear(1, 4, bias=False)
    output.weight.data = torch.tensor([[200.0], [0], [1], [2]])
    hidden = torch.ones(1, 1, requires_grad=True)
    *_, going_on = heads.VocabularyHead(output, None)(hidden, 0, torch.tensor([1]))[0]
    rest = torch.tensor([0.0, 1, 2])
    assert going_on.item() == pytest.approx(rest.logsumexp(0).item() - 200)
    assert torch.autograd.grad(going_on, hidden)[0].item() == pytest.approx(
        (rest.softmax(0) @ rest).item() - 200
    )


@pytest.mark.parametrize(
    ("objective", "ending", "eos"),
    [
        ("dpo", "</s>", "keep"),
        ("dpo", "</s>\n", "drop"),
        ("simpo", "</s>\n", "keep"),
        ("simpo", "\n</s>", "keep"),
    ],
)
def test_the_ending_shift_is_that_of_the_saved_model(fit, prepared, llama, objective, ending, eos):
    folder = prepared(ending, eos)
    settings = {"objective": objective, "epochs": 3, "learning_rate": 1e-2, "checkpoint_every": 2}
    run = fit(folder, **settings)
    shutil.rmtree(run / "model")
    fit(folder, **settings)  # A resumed run still measures from the starting model.
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    rows = [row for batch in prefdata.open_shards(folder).held_out() for row in batch.to_pylist()]

    def mean_logp(name):
        model, logps = transformers.AutoModelForCausalLM.from_pretrained(name), []
        for chat in (row["prompt"] + row[side] for row in rows for side in oracle.SIDES):
            text = tokenizer.apply_chat_template(chat, tokenize=False).rpartition("</s>")[0]
            logits = model(torch.tensor([tokenizer.encode(text)])).logits[0, -1]
            logps.append(logits.log_softmax(0)[tokenizer.eos_token_id].item())
        return sum(logps) / len(logps)

    expected = mean_logp(run / "model") - mean_logp(llama)
    assert tiny.metrics_of(run)[-1]["eval_ending_shift"] == pytest.approx(expected, abs=1e-4)
    assert abs(expected) > 0.01


def test_poet_alone_is_warned_of_at_the_start(fit, warnings):
    fit("plain", "a")
    fit("poet", "b", stop_weight=1)
    fit("poet_drop", "c", objective="reward")
    assert warnings == []
    fit("poet", "d")
    (warning,) = warnings
    assert "Add --stop-weight 1" in warning


@pytest.mark.parametrize(
    ("ending", "eos", "reason"),
    [
        ("\n", "keep", "no token at which generation stops"),
        ("\n</s>", "drop", "without --poet-eos"),
    ],
)
def test_the_stop_term_is_refused_where_no_end_is_known(
    fit, prepared, warnings, ending, eos, reason
):
    folder = prepared(ending, eos)
    with pytest.raises(PrefdataError, match=reason):
        fit(folder, stop_weight=1)
    assert ("eval_ending_shift" in tiny.metrics_of(fit(folder))[-1]) == (eos == "drop")
    assert reason in warnings[0]  # So that the advice to add the term does not lead to a refusal.


@pytest.mark.parametrize("term", TERMS)
@pytest.mark.parametrize("objective", ["sft", "reward"])
def test_the_terms_are_for_policies_on_pairs(fit, objective, term):
    with pytest.raises(PrefdataError, match="adds to a policy's loss on pairs"):
        fit("split", objective=objective, **{term: 1})


def test_a_run_does_not_resume_with_another_weight(fit):
    fit("plain")
    with pytest.raises(PrefdataError, match=r"stop_weight was 0\.0 and is now 1"):
        fit("plain", stop_weight=1)


def test_a_reward_model_is_warned_of_stored_shards_with_mixed_endings(fit, prepared, warnings):
    folder = prepared(eos="drop", rcbt=True)
    fit(folder, "now", objective="reward")
    assert warnings == []
    manifest = json.loads((folder / "manifest.json").read_text())
    del next(step for step in manifest["recipe"] if step["step"] == "poet")["revision"]
    (folder / "manifest.json").write_text(json.dumps(seal(manifest)))
    fit(folder, "before", objective="reward")
    assert "Prepare the data again" in warnings[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "stop", "from_end"),
    [
        (None, "<|im_end|>", 2),
        (
            "İ" * 12 + "{{ messages[0].content }}{{ messages[-1].content }}<|im_end|>",
            "<|im_end|>",
            1,
        ),
        ("{{ messages[0].content }}{{ messages[-1].content }} <|im_end|>", "<|im_end|>", 1),
    ],
)
def test_the_stop_token_of_a_real_tokenizer(template, stop, from_end):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    terms = {"chat_template": template or tokenizer.chat_template, "template_date": "2025-01-01"}
    ending = ending_of(tokenizer, None, {"poet": None, "tokenizer": terms})
    assert (tokenizer.decode(ending.token), ending.from_end) == (stop, from_end)
