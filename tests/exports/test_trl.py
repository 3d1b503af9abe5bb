"""Train in real TRL on each export, and get our own trainer's ids, losses and gradients."""

import json
import re
from pathlib import Path

import pytest

import prefdata
from prefdata import PrefdataError
from tests.support import reasoning_pairs
from tests.tokens.test_trajectories import agent_rows, read
from tests.train import oracle, tiny

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

from prefdata.exports.trl import DPOTrainer  # noqa: E402

RATE, EOS = 3e-3, 0
SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "report_to": [],
    "save_strategy": "no",
    "disable_tqdm": True,
    "logging_steps": 1,
    "max_steps": 2,  # DPO's first loss is ln 2 on any data.
    "per_device_train_batch_size": 64,
    "learning_rate": RATE,
    "lr_scheduler_type": "constant",
}


@pytest.fixture
def exported(tmp_path):
    def load(folder, format, **settings):
        prefdata.export(folder, format=format, out=tmp_path / "export.parquet", **settings)
        return datasets.Dataset.from_parquet(str(tmp_path / "export.parquet"), cache_dir=tmp_path)

    return load


def our_steps(fit, folder, **settings):
    rows = tiny.metrics_of(fit(folder, epochs=2, learning_rate=RATE, batch_size=64, **settings))
    assert len(rows) == 2
    return pytest.approx([row[key] for row in rows for key in ("loss", "grad_norm")], rel=5e-4)


def their_steps(trainer):
    trainer.train()
    rows = trainer.state.log_history[:2]
    return [row[key] for row in rows for key in ("loss", "grad_norm")]


def their_pairs(trainer):
    """Each side's ids and scored ids, from the batch that TRL gives the model."""
    (batch,) = trainer.get_train_dataloader()
    real = batch["attention_mask"].bool()
    scored = batch.get("completion_mask", real).bool()
    sides = [
        (ids[seen].tolist(), ids[counted].tolist())
        for ids, seen, counted in zip(batch["input_ids"], real, scored, strict=True)
    ]
    return sorted(zip(sides[: len(sides) // 2], sides[len(sides) // 2 :], strict=True))


def our_pairs(pairs, whole=("rc_chosen", "rc_rejected")):
    def side(pair, name):
        ids = pair[f"{name}_prompt_ids"] + pair[f"{name}_ids"]
        return ids, ids if pair["kind"] in whole else pair[f"{name}_ids"]

    return sorted((side(pair, "chosen"), side(pair, "rejected")) for pair in pairs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["poet", "rcbt_poet"])
def test_text_in_trls_own_dpo_trainer(prepared, exported, fit, llama, tmp_path, name):
    dataset, pairs = exported(prepared(name), "trl-dpo"), oracle.flat_pairs(prepared(name))
    trainer = trl.DPOTrainer(llama, args=trl.DPOConfig(tmp_path, **SETTINGS), train_dataset=dataset)
    seen = their_pairs(trainer)
    assert seen == our_pairs(pairs)
    cut = sum(p[f"{s}_uncut_length"] > len(p[f"{s}_ids"]) for p in pairs for s in oracle.SIDES)
    assert sum(ids[-1] != EOS for pair in seen for ids, _ in pair) == cut > 0
    assert their_steps(trainer) == our_steps(fit, prepared(name), stop_weight=0)


@pytest.mark.slow
def test_ids_in_our_subclass(pipelines, prepared, exported, fit, llama, tmp_path):
    """These pairs include a cut that no text can hold."""
    expected = our_pairs(oracle.flat_pairs(prepared("han")))
    held_out = datasets.Dataset.from_list(tiny.make_rows(2))
    for dataset in (exported(prepared("han"), "parquet"), pipelines["han"].to_dataset()):
        data = {"train_dataset": dataset, "eval_dataset": held_out}
        trainer = DPOTrainer(llama, args=trl.DPOConfig(tmp_path, **SETTINGS), stop_weight=0, **data)
        assert their_pairs(trainer) == expected
    assert their_steps(trainer) == our_steps(fit, prepared("han"), stop_weight=0)
    assert trainer.evaluate()["eval_loss"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "theirs", "ours"),
    [
        ("poet", {"beta": 0.01}, {"beta": 0.01}),
        ("poet", {"loss_type": ["ipo"]}, {"objective": "ipo"}),
        ("poet", {"loss_type": ["sigmoid_norm"], "beta": 5}, {"objective": "dpo_norm"}),
        ("poet", {"loss_type": ["sigmoid", "sft"]}, {"nll_weight": 1}),
        ("rcbt_poet", {}, {}),
        ("rcbt_poet_drop", {"precompute_ref_log_probs": True}, {}),
        ("balanced", {}, {}),
        ("plain", {}, {}),
    ],
)
def test_our_subclass_has_our_default(
    pipelines, prepared, fit, llama, tmp_path, name, theirs, ours
):
    config, dataset = trl.DPOConfig(tmp_path, **SETTINGS, **theirs), pipelines[name].to_dataset()
    trainer = DPOTrainer(llama, args=config, train_dataset=dataset, eval_dataset=dataset)
    assert their_steps(trainer) == our_steps(fit, prepared(name), **ours)
    assert ("eval_stop_term" in trainer.evaluate()) == (name != "plain")


def test_the_stop_term_holds_an_adapter_to_its_base(pipelines, llama, tmp_path):
    config, lora = trl.DPOConfig(tmp_path, **SETTINGS), pytest.importorskip("peft").LoraConfig()
    dataset = pipelines["poet"].to_dataset()
    trainer = DPOTrainer(llama, args=config, train_dataset=dataset, peft_config=lora)
    trainer.train()
    first, second = (row["stop_term"] for row in trainer.state.log_history[:2])
    assert first == 0 < second


def test_a_stream_gets_the_stop_term_too(pipelines, llama, tmp_path):
    config, dataset = trl.DPOConfig(tmp_path, **SETTINGS), pipelines["poet"].to_dataset()
    trainer = DPOTrainer(llama, args=config, train_dataset=dataset.to_iterable_dataset())
    trainer.train()
    assert trainer.state.log_history[1]["stop_term"] > 0


def test_pairs_that_cannot_take_the_stop_term(pipelines, llama, tmp_path):
    (template := tmp_path / "template.jinja").write_text(tiny.TEMPLATE.replace("</s>", "\n"))
    endless = prefdata.read(tiny.make_rows(4)).tokenize(llama, chat_template=template).poet()
    unmarked = pipelines["poet"].to_dataset().remove_columns("preparation")
    for dataset in (endless.to_dataset(), unmarked):
        given = {"args": trl.DPOConfig(tmp_path, **SETTINGS), "train_dataset": dataset}
        with pytest.raises(PrefdataError, match="pass stop_weight=0"):
            DPOTrainer(llama, **given)
        assert DPOTrainer(llama, **given, stop_weight=0).train().training_loss > 0


def test_the_advice_for_a_trainer_with_no_stop_term(
    pipelines, prepared, fit, llama, tmp_path, warned
):
    pipelines["poet"].to_trl("dpo")
    losses = json.loads(warned[-1].partition("loss_type=")[2])
    config = trl.DPOConfig(tmp_path / "trl", loss_type=losses, **SETTINGS)
    trainer = trl.DPOTrainer(llama, args=config, train_dataset=pipelines["balanced"].to_trl("dpo"))
    assert their_steps(trainer) == our_steps(fit, prepared("balanced"), stop_weight=0, nll_weight=1)


def test_what_is_left_after_dropping_inexact_text(prepared, exported, llama, tmp_path):
    dataset = exported(prepared("han"), "trl-dpo", drop_inexact=True)
    trainer = trl.DPOTrainer(llama, args=trl.DPOConfig(tmp_path, **SETTINGS), train_dataset=dataset)
    ours, theirs = our_pairs(oracle.flat_pairs(prepared("han"))), their_pairs(trainer)
    assert len(theirs) == len(ours) - 1
    assert all(pair in ours for pair in theirs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rcbt", "rcbt_poet_drop"])
def test_reward_trainer(prepared, exported, fit, tmp_path, monkeypatch, name):
    warnings = []
    monkeypatch.setattr(
        "prefdata.exports.export.logger.warning", lambda m, *a: warnings.append(m % a)
    )
    folder, model = (
        prepared(name),
        tiny.save_model(tmp_path / "model", kind="reward", attention_dropout=0.0),
    )
    dataset, pairs = exported(folder, "trl-reward"), oracle.flat_pairs(folder)
    ending = sum(pair[f"{side}_ids"][-1] == EOS for pair in pairs for side in oracle.SIDES)
    assert ending == (2 * len(pairs) if name == "rcbt" else 0)
    expected = [f"{ending} sides end with </s>"] * bool(ending)
    assert [warning.split(",")[0] for warning in warnings] == expected
    config, tokenizer = trl.RewardConfig(tmp_path, **SETTINGS), tiny.make_tokenizer()
    tokenizer.pad_token = "<pad>"
    trainer = trl.RewardTrainer(model, config, train_dataset=dataset, processing_class=tokenizer)
    assert their_pairs(trainer) == our_pairs(pairs, whole=set(dataset["kind"]))
    assert their_steps(trainer) == our_steps(
        fit, folder, objective="reward", model=model, rc_both_weight=1
    )


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("poet", {"max_length": 12}, "max_length=12 would cut"),
        ("weighted", {}, "have a weight"),
        ("rcbt_poet", {"loss_type": ["ipo"]}, "scored on their prompts"),
        ("rcbt_poet", {"ld_alpha": 0.5}, "scored on their prompts"),
        (None, {}, "has no token ids"),
    ],
)
def test_our_subclass_refuses_another_method(pipelines, llama, tmp_path, name, settings, message):
    dataset = (pipelines[name] if name else prefdata.read(tiny.make_rows(2))).to_dataset()
    with pytest.raises(PrefdataError, match=message):
        DPOTrainer(
            llama, args=trl.DPOConfig(tmp_path, **SETTINGS, **settings), train_dataset=dataset
        )


def test_the_recipes_in_the_docs_run(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    page = (Path(__file__).parents[2] / "docs" / "other-trainers.md").read_text(encoding="utf-8")
    _, dpo, reward = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    script = {"datasets": datasets, "trl": trl, "model": llama, "model_name": llama}
    script["dataset"] = datasets.Dataset.from_list(tiny.make_rows(4))

    script["args"] = trl.DPOConfig(tmp_path, **SETTINGS)
    exec(dpo, script)
    assert [len(a) - len(b) for (a, _), (b, _) in their_pairs(script["trainer"])] == [0] * 4

    script["args"] = trl.RewardConfig(tmp_path, **SETTINGS)
    exec(reward, script)
    assert len(their_pairs(script["trainer"])) == 4 * 4


def test_our_subclass_scores_no_context(exported, fit, llama, tmp_path):
    read(agent_rows(6, tools=False)).tokenize(llama).poet().pack().write(tmp_path / "shards")
    config = trl.DPOConfig(tmp_path / "trl", precompute_ref_log_probs=True, **SETTINGS)
    trainer = DPOTrainer(llama, args=config, train_dataset=exported(tmp_path / "shards", "parquet"))
    assert their_steps(trainer) == our_steps(fit, tmp_path / "shards", objective="dpo")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name"), [("dpo", "rcbt_poet"), ("reward", "rcbt_poet_drop")])
def test_one_call_gives_trls_own_trainers_the_right_ids(kind, name, pipelines, llama, tmp_path):
    config, trainer = (
        getattr(trl, f"{'DPO' if kind == 'dpo' else 'Reward'}{part}")
        for part in ("Config", "Trainer")
    )
    args = config(tmp_path, max_length=None, **SETTINGS)
    trainer = trainer(llama, args=args, train_dataset=pipelines[name].to_trl(kind))
    pairs = pipelines[name].collect().to_pylist()
    whole = {pair["kind"] for pair in pairs} if kind == "reward" else ("rc_chosen", "rc_rejected")
    assert their_pairs(trainer) == our_pairs(pairs, whole)
    assert trainer.train().training_loss > 0


def test_a_margin_reaches_trl(llama):
    rows = [row | {"margin": n / 2} for n, row in enumerate(tiny.make_rows(3))]
    assert list(prefdata.read(rows).tokenize(llama).to_trl("reward")["margin"]) == [0, 0.5, 1]


def test_a_reward_trainer_cannot_train_with_no_prompts(pipelines, llama, tmp_path):
    config = trl.RewardConfig(tmp_path, **SETTINGS)
    with pytest.raises(KeyError, match="chosen"):
        trl.RewardTrainer(llama, args=config, train_dataset=pipelines["poet"].to_dataset())
    with pytest.raises(PrefdataError, match="miss the length instructions"):
        prefdata.read(tiny.make_rows(3)).rcbt().to_dataset()
    with pytest.raises(PrefdataError, match="has no weights"):
        pipelines["weighted"].to_trl("dpo")


@pytest.mark.parametrize("settings", [{}, {"chat_template": "plain"}])
def test_a_reward_export_takes_off_the_endings_as_poet_does(llama, exported, tmp_path, settings):
    prefix = {"prompt": "sun", "chosen": "a tree is", "rejected": "a tree"}
    rows = [*tiny.make_rows(8), prefix, *reasoning_pairs(4, "inline")]
    whole = prefdata.read(rows).lift().tokenize(llama, **settings)
    expected = whole.poet(eos="drop").to_trl("reward").to_list()
    assert whole.poet().to_trl("reward").to_list() == expected
    shards = whole.poet().pack().write(tmp_path / "shards")
    assert sorted(exported(shards, "trl-reward").to_list(), key=str) == sorted(expected, key=str)


def test_text_reaches_a_model_with_a_processor_as_the_same_ids(prepared, exported, llama, tmp_path):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    trainer = trl.DPOTrainer(
        llama,
        args=trl.DPOConfig(tmp_path, **SETTINGS),
        train_dataset=exported(prepared("poet"), "trl-dpo"),
        processing_class=transformers.LlavaProcessor(
            transformers.CLIPImageProcessorPil(), tokenizer
        ),
    )
    assert their_pairs(trainer) == our_pairs(oracle.flat_pairs(prepared("poet")))


def test_margins_from_csv_are_numbers_and_an_export_says_that_it_lacks_them(
    llama, tmp_path, warned
):
    (tmp_path / "pairs.csv").write_text("prompt,chosen,rejected,margin\nsun,a,b,0.5\nmoon,a,b,\n")
    pairs = prefdata.read(tmp_path / "pairs.csv").tokenize(llama)
    assert list(pairs.to_trl("reward")["margin"]) == [0.5, 0]
    prefdata.export(
        pairs.pack().write(tmp_path / "out"), format="trl-reward", out=tmp_path / "x.parquet"
    )
    assert any("`margin` is left out" in warning for warning in warned)
