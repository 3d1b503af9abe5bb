"""`score`, `generate` and `RewardModel` from Python, against plain transformers and in TRL."""

# ruff: noqa: F811

import json

import numpy as np
import peft
import pytest
import torch
import transformers

import prefdata
import prefdata_train
import prefdata_train.cli
from prefdata import PrefdataError
from tests.support import assistant, user, write_jsonl
from tests.train import tiny
from tests.train.conftest import classifier, llama  # noqa: F401

ROWS = [row | {"topic": n} for n, row in enumerate(tiny.make_rows(12))]
Classifier = transformers.AutoModelForSequenceClassification


def plain_reward(folder, chat=None, ids=None):
    ids = ids or tiny.make_tokenizer().apply_chat_template(chat, return_dict=False)
    with torch.no_grad():
        reward = Classifier.from_pretrained(folder)(torch.tensor([ids])).logits.item()
    return pytest.approx(reward, abs=1e-5)


def scores_of(table):
    return pytest.approx(
        [*table["chosen_score"].to_pylist(), *table["rejected_score"].to_pylist()], abs=1e-5
    )


@pytest.mark.slow
def test_every_form_of_pairs_gives_the_models_scores_in_their_order(classifier, tmp_path):
    rows = [*ROWS, ROWS[0]]
    table = prefdata_train.score(classifier, rows)
    assert table["topic"].to_pylist() == [*range(12), 0]
    for row, found in zip(rows, table.to_pylist(), strict=True):
        assert found["chosen"] == row["chosen"]
        assert found["rejected_score"] == plain_reward(classifier, row["prompt"] + row["rejected"])
    right = np.greater(table["chosen_score"], table["rejected_score"]).mean()
    assert prefdata.report({"m": table})["metrics"]["accuracy"]["m"]["value"] == pytest.approx(
        right
    )

    sets = prefdata.evalset("plain", ROWS)
    sets.write(tmp_path / "set.parquet")
    file = write_jsonl(tmp_path / "pairs.jsonl", ROWS)
    for source in (prefdata.read(ROWS), file, sets, sets.collect(), tmp_path / "set.parquet"):
        found = prefdata_train.score(classifier, source).sort_by("topic")
        assert scores_of(found).expected == scores_of(table.slice(0, 12))
    command = ["score", classifier, str(file), "--name", "m", "--out", str(tmp_path / "s.jsonl")]
    assert prefdata_train.cli.main(command) == 0
    assert prefdata.report(tmp_path / "s.jsonl")["metrics"]["accuracy"]["m"]["rows"] == 12


def test_a_loaded_model_scores_alike_and_is_left_as_it_was(classifier):
    model = Classifier.from_pretrained(classifier).train()
    attention = model.config._attn_implementation
    expected = scores_of(prefdata_train.score(classifier, ROWS))
    assert scores_of(prefdata_train.score(model, ROWS)).expected == expected
    assert model.training and model.config._attn_implementation == attention
    assert all(p.requires_grad and p.grad is None for p in model.parameters())

    nameless = tiny.make_model("llama", "reward")
    with pytest.raises(PrefdataError, match="Pass that as tokenizer="):
        prefdata_train.score(nameless, ROWS)
    found = prefdata_train.score(nameless, ROWS, tokenizer=tiny.make_tokenizer())
    assert scores_of(found).expected == expected


def test_a_loaded_adapter_is_used_or_refused(classifier, warned):
    base = Classifier.from_pretrained(classifier)
    tuned = peft.get_peft_model(
        base, peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)
    )
    for model, message in ((tuned, "learns a prompt"), (base.model, "has no head")):
        with pytest.raises(PrefdataError, match=message):
            prefdata_train.score(model, ROWS)
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["v_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(Classifier.from_pretrained(classifier), lora).eval()
    chat = ROWS[0]["prompt"] + ROWS[0]["chosen"]
    ids = tiny.make_tokenizer().apply_chat_template(chat, return_tensors="pt")
    (found,) = prefdata_train.score(tuned, ROWS[:1])["chosen_score"].to_pylist()
    assert found == pytest.approx(tuned(**ids).logits.item(), abs=1e-5)
    assert found != plain_reward(classifier, chat)
    assert any("no record of its training" in text for text in warned)


@pytest.mark.slow
def test_loaded_policies_score_and_generate_as_their_folders_do(llama, tmp_path):
    tuned = tiny.save_model(tmp_path / "tuned", seed=1)
    policy, start = map(transformers.AutoModelForCausalLM.from_pretrained, (tuned, llama))
    expected = scores_of(prefdata_train.score(tuned, ROWS, reference=llama))
    assert scores_of(prefdata_train.score(policy, ROWS, reference=start)).expected == expected
    with pytest.raises(PrefdataError, match="is a policy"):
        prefdata_train.score(policy, ROWS)

    before, prompts = (
        policy.generation_config.to_dict(),
        ["the sun", [user("rain")]],
    )
    replies = prefdata_train.generate(policy, prompts, max_new_tokens=6, temperature=0)
    assert policy.generation_config.to_dict() == before
    tokenizer = tiny.make_tokenizer()
    for row in replies.to_pylist():
        asked = tokenizer.apply_chat_template(
            row["prompt"], add_generation_prompt=True, return_tensors="pt"
        )
        written = policy.generate(**asked, max_new_tokens=6, do_sample=False)[
            0, asked["input_ids"].shape[1] :
        ]
        assert row["output"] == tokenizer.decode(written, skip_special_tokens=True).strip()
    out = tmp_path / "replies.jsonl"
    assert (
        prefdata_train.generate(tuned, prompts, max_new_tokens=6, temperature=0, out=out) == replies
    )
    assert prefdata.report(out)["metrics"] == prefdata.report(replies)["metrics"]


def test_any_number_of_candidates(classifier):
    lists = [[], ["sun", "the moon", "rain and snow"], ["a leaf"], ["hill", "hill"]]
    rows = [{"prompt": f"tree {n}", "responses": own, "n": n} for n, own in enumerate(lists)]
    table = prefdata_train.score(classifier, rows)
    assert table["n"].to_pylist() == [0, 1, 2, 3]
    for row, scores in zip(rows, table["scores"].to_pylist(), strict=True):
        chats = ([user(row["prompt"]), assistant(reply)] for reply in row["responses"])
        assert scores == [plain_reward(classifier, chat) for chat in chats]
    best = rows[1]["responses"][np.argmax(table["scores"][1].as_py())]
    assert prefdata.read(table).collect()["chosen"][0].as_py() == [assistant(best)]


@pytest.mark.slow
def test_ranked_candidates_give_best_of_n(classifier, tmp_path):
    replies, reward = (
        ["sun", "the moon", "rain and snow", "a bird is"],
        prefdata_train.RewardModel(classifier),
    )
    rows = [
        {"prompt": word, "responses": replies, "ratings": np.roll(range(4), n).tolist()}
        for n, word in enumerate(tiny.WORDS)
    ]
    picks = [np.argmax(reward(row["prompt"], replies)) == np.argmax(row["ratings"]) for row in rows]
    prefdata.evalset("plain", prefdata.read(rows, pairing="all")).write(tmp_path / "set.parquet")
    for source in (rows, tmp_path / "set.parquet"):
        figures = prefdata.report(prefdata_train.score(classifier, source, name="m"))
        assert (
            0
            < figures["metrics"]["best_of_n_accuracy"]["m"]["value"]
            == pytest.approx(np.mean(picks))
        )


def test_truncation_is_asked_for_and_counted(classifier, warned):
    rows = [
        {"prompt": "sun", "chosen": "moon " * 40 + "end", "rejected": "rain"},
        {"prompt": "sun", "chosen": "a", "rejected": "the"},
    ]
    assert prefdata_train.score(classifier, rows, max_length=20)["skipped"].to_pylist() == [
        "too_long",
        None,
    ]
    table = prefdata_train.score(classifier, rows, max_length=30, truncate=True)
    chat = [user("sun"), assistant(rows[0]["chosen"])]
    ids = tiny.make_tokenizer().apply_chat_template(chat, return_dict=False)
    assert table["chosen_score"][0].as_py() == plain_reward(classifier, ids=ids[:29] + ids[-1:])
    assert table["truncated_tokens"].to_pylist() == [len(ids) - 30, 0]
    assert any("truncated 1 of 2 rows" in text for text in warned)
    assert "1 of 2 rows were truncated" in " ".join(prefdata.report(table)["notes"])

    long_prompt = [user("tree " * 50 + "end"), assistant("moon " * 40 + "end")]
    ids = tiny.make_tokenizer().apply_chat_template(long_prompt, return_dict=False)
    asked = len(
        tiny.make_tokenizer().apply_chat_template(
            long_prompt[:1], add_generation_prompt=True, return_dict=False
        )
    )
    reward = prefdata_train.RewardModel(classifier, max_length=21, truncate=True)
    kept = ids[:1] + ids[asked - 9 : asked + 10] + ids[-1:]
    assert reward(long_prompt[:1], [long_prompt[1:]]) == [plain_reward(classifier, ids=kept)]
    assert reward.truncated == 1


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["keep", "drop"])
def test_a_reward_model_equals_score_with_its_own_ending(ending, tmp_path):
    folder = tiny.save_model(tmp_path, kind="reward")
    (tmp_path / "prefdata.json").write_text(json.dumps({"ending": ending}))
    prompts, completions = ([row[name] for row in ROWS] for name in ("prompt", "chosen"))
    expected = pytest.approx(
        prefdata_train.score(folder, ROWS)["chosen_score"].to_pylist(), abs=1e-5
    )
    for model in (folder, Classifier.from_pretrained(folder)):
        reward = prefdata_train.RewardModel(model)
        assert reward(prompts=prompts, completions=completions, other=1) == expected
    ids = tiny.make_tokenizer().apply_chat_template([user("sun"), assistant("")], return_dict=False)
    assert reward(["sun"], [""]) == [
        plain_reward(folder, ids=ids[: None if ending == "keep" else -1])
    ]
    with pytest.raises(PrefdataError, match="Completion 1 cannot be scored: too_long"):
        reward("sun", ["moon", "moon " * 300])
    with pytest.raises(PrefdataError, match="one prompt for each of the 1"):
        reward(["sun", "moon"], ["rain"])


@pytest.mark.slow
def test_a_step_of_grpo_gets_its_rewards(classifier, llama, tmp_path):
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    seen = []

    def plain(prompts, completions, **_):
        seen.extend(
            plain_reward(classifier, p + c).expected
            for p, c in zip(prompts, completions, strict=True)
        )
        return [0.0] * len(prompts)

    args = trl.GRPOConfig(
        tmp_path,
        max_steps=1,
        num_generations=4,
        per_device_train_batch_size=8,
        max_completion_length=8,
        use_cpu=True,
        bf16=False,
        report_to=[],
        save_strategy="no",
        logging_steps=1,
    )
    reward = prefdata_train.RewardModel(classifier, name="mine", allow_control_tokens=True)
    data = datasets.Dataset.from_list(ROWS).select_columns(["prompt", "topic"])
    trainer = trl.GRPOTrainer(llama, [reward, plain], args, data)
    trainer.train()
    step = trainer.state.log_history[0]
    assert step["rewards/mine/mean"] == pytest.approx(np.mean(seen), abs=1e-5)
    assert step["grad_norm"] > 0
