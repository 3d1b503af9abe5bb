"""The stop term, the chosen side's cross-entropy and the ending shift, against plain PyTorch."""

import json
import math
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
        *((name, "poet", {}) for name in ("dpo", "simpo", "ipo", "dpo_norm")),
        ("dpo", "poet", {"beta": 0.01}),
        ("dpo", "rcbt_poet", {}),
        ("dpo", "rcbt_poet", TERMS),
        ("dpo", "rcbt_poet", TERMS | {"stop_form": "likelihood"}),
        ("dpo", "poet", {"nll_weight": 0}),
        ("dpo", "plain", {"stop_weight": 0, "nll_weight": 1}),
        ("lddpo", "plain", {"stop_weight": 1}),
        ("rdpo", "lift", {}),
    ],
)
def test_the_terms_follow_plain_pytorch(fit, shards, name, data, terms):
    run = fit(data, objective=name, epochs=2, micro_batch_tokens=200, **terms)
    assert_follows(run, plain_run(name, shards(data), joint=True, **{"stop_weight": 1} | terms))


@pytest.mark.parametrize(
    ("treat", "is_on"),
    [
        (lambda pairs: pairs, False),
        (lambda pairs: pairs.balance(on="bold"), False),
        (lambda pairs: pairs.balance(), True),
        (lambda pairs: pairs.balance(on="bold,words", weighted=True), True),
        (lambda pairs: prefdata.mix([pairs.balance(), pairs]), True),
        (lambda pairs: pairs.rcbt(arms="published"), True),
    ],
)
def test_the_term_is_on_after_a_length_treatment(fit, llama, tmp_path, monkeypatch, treat, is_on):
    said = []
    monkeypatch.setattr("prefdata_train.method.logger.info", lambda *line: said.append(line))
    treat(prefdata.read(tiny.make_rows(20))).tokenize(llama).pack().write(tmp_path / "shards")
    (row,) = tiny.metrics_of(fit(tmp_path / "shards", max_steps=1))
    assert ("stop_term" in row) == ("nll_term" in row) == bool(said) == is_on
    assert (row["loss"] == pytest.approx(math.log(2))) != is_on


def test_the_hold_form_starts_from_nothing(fit):
    settings = ({"nll_weight": 0}, {"stop_weight": 0})
    held, published = (tiny.metrics_of(fit("poet", str(n), **s))[0] for n, s in enumerate(settings))
    assert held["stop_term"] == pytest.approx(0, abs=1e-8)
    assert held["grad_norm"] == pytest.approx(published["grad_norm"], rel=1e-4)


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
    linear = Objective(lambda chosen, rejected: 0.25 * (rejected.log_ratio - chosen.log_ratio))
    (row,) = tiny.metrics_of(fit("poet", objective=linear))
    assert row["loss"] == pytest.approx(3 * 0.5 * row["nll_term"]) and row["nll_term"] > 1

    nothing = Objective(lambda chosen, rejected: 0 * chosen.logp, reference=False)
    (row,) = tiny.metrics_of(fit("split", "b", objective=nothing, stop_form="likelihood", **TERMS))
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
    settings["stop_weight"] = 0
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


@pytest.mark.parametrize(
    ("ending", "eos", "reason"),
    [
        ("\n", "keep", "no token at which generation stops"),
        ("\n</s>", "drop", "without poet.eos"),
    ],
)
def test_the_stop_term_is_refused_where_no_end_is_known(fit, prepared, ending, eos, reason):
    folder = prepared(ending, eos)
    with pytest.raises(PrefdataError, match=f"{reason}.*pass stop_weight=0"):
        fit(folder)
    metrics = tiny.metrics_of(fit(folder, stop_weight=0))[-1]
    assert ("eval_ending_shift" in metrics) == (eos == "drop")


@pytest.mark.parametrize("term", TERMS)
@pytest.mark.parametrize("objective", ["sft", "reward"])
def test_the_terms_are_for_policies_on_pairs(fit, objective, term):
    with pytest.raises(PrefdataError, match="adds to a policy's loss on pairs"):
        fit("split", objective=objective, **{term: 1})


def test_a_run_does_not_resume_with_another_weight(fit):
    fit("plain")
    with pytest.raises(PrefdataError, match=r"stop_weight was 0\.0 and is now 1"):
        fit("plain", stop_weight=1)


def test_a_new_reward_model_refuses_stored_shards_with_mixed_endings(fit, prepared):
    folder = prepared(eos="drop", rcbt=True)
    manifest = json.loads((folder / "manifest.json").read_text())
    del next(step for step in manifest["recipe"] if step["step"] == "poet")["revision"]
    (folder / "manifest.json").write_text(json.dumps(seal(manifest)))
    with pytest.raises(PrefdataError, match="Prepare the data again with overwrite=True"):
        fit(folder, objective="reward")


@pytest.mark.parametrize("ending", ["</s>", "</s>\n"])
def test_a_reward_model_takes_the_endings_off_poets_shards(fit, prepared, tmp_path, ending):
    kept = prepared(ending, "keep", rcbt=True).rename(tmp_path / "kept")
    folders = (kept, prepared(ending, "drop", rcbt=True))
    runs = [fit(folder, str(n), objective="reward", epochs=2) for n, folder in enumerate(folders)]
    for key in ("loss", "grad_norm", "eval_loss"):
        ours, dropped = (tiny.metrics_of(run)[-1][key] for run in runs)
        assert ours == pytest.approx(dropped, rel=1e-4)
    for name in ("prefdata.json", "chat_template.jinja"):
        assert len({(run / "model" / name).read_text() for run in runs}) == 1


def test_a_pair_that_differs_only_in_its_ending_is_left_out(fit, llama, tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr("prefdata_train.train.logger.info", lambda *line: said.append(line))
    rows = [*tiny.make_rows(3), {"prompt": "sun", "chosen": "a tree is", "rejected": "a tree"}]
    losses = []
    for eos in ("keep", "drop"):
        prefdata.read(rows).tokenize(llama).poet(eos=eos).pack().write(tmp_path / eos)
        losses += [
            tiny.metrics_of(fit(tmp_path / eos, f"{eos}.run", objective="reward"))[0]["loss"]
        ]
    assert losses[0] == pytest.approx(losses[1]) and [count for _, count in said] == [1]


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
