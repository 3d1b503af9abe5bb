"""Trajectories, template arguments and text with no template, from shards to scores."""

import functools
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import transformers

import prefdata
from prefdata.tokens.renderer import Extras
from prefdata.tokens.rows import ChatEncoder
from prefdata_train.cli import main
from tests.support import SMOL, pair, reference_tokenizer, thinking, trl_template, user
from tests.tokens.test_trajectories import agent_rows, read
from tests.train import oracle, tiny

MOODY = tiny.TEMPLATE.replace("{% for", "{{ mood }}{% for", 1)


def policies(name):
    return [transformers.AutoModelForCausalLM.from_pretrained(name) for _ in range(2)]


def scores(model, pairs, tmp_path, *flags):
    sets, out = tmp_path / "sets.parquet", tmp_path / "scores.parquet"
    prefdata.evalset("plain", pairs).write(sets, overwrite=True)
    assert main(["score", str(model), str(sets), "--out", str(out), "--overwrite", *flags]) == 0
    return {row["id"]: row for row in pq.read_table(out).to_pylist()}


@pytest.mark.parametrize(
    ("name", "poet", "terms"),
    [
        ("dpo", "keep", {"stop_weight": 1}),
        ("dpo", "keep", {"stop_weight": 0.1, "stop_form": "likelihood", "nll_weight": 0.3}),
        ("dpo", "drop", {"stop_weight": 0.1}),
        *((name, None, {}) for name in ("lddpo", "rdpo", "simpo")),
    ],
)
def test_trajectories_train_as_in_plain_pytorch(fit, llama, tmp_path, name, poet, terms):
    tokenized = read(agent_rows(6, tools=False)).tokenize(llama, max_length=256)
    (tokenized.poet(eos=poet) if poet else tokenized).pack(512).write(tmp_path / "shards")
    run = fit(tmp_path / "shards", objective=name, epochs=3, micro_batch_tokens=300, **terms)
    (model, reference), pairs = policies(llama), oracle.flat_pairs(tmp_path / "shards")
    assert any(len(oracle.own_places(p, "chosen")) < len(p["chosen_ids"]) for p in pairs)
    ending = {"ending": (0,)} if poet == "drop" else {}
    loss = functools.partial(oracle.step_loss, name, model, reference, pairs, **terms, **ending)
    actual = [(row["loss"], row["grad_norm"]) for row in tiny.metrics_of(run)]
    np.testing.assert_allclose(actual, oracle.descend(model.parameters(), loss, 3, 1e-3), 1e-3)


def test_score_leaves_out_the_context(llama, tmp_path):
    pairs, (model, _) = read(agent_rows(6, tools=False)), policies(llama)
    found = scores(
        llama, pairs, tmp_path, "--implicit", "mean-logp", "--prefixes", "--ending", "drop"
    )
    cut = {row["id"]: row for row in pairs.tokenize(llama).poet(eos="drop").collect().to_pylist()}
    assert len(cut) > 4
    for id, row in cut.items():
        for side in oracle.SIDES:
            expected = oracle.token_logps(model, row, side).mean().item()
            assert found[id][f"{side}_cut_score"] == pytest.approx(expected, abs=1e-4)


def test_template_arguments_follow_the_model_and_the_rows(fit, llama, tmp_path):
    (tmp_path / "moody.jinja").write_text(MOODY)
    rows = tiny.make_rows(6)
    rows[0]["chat_template_kwargs"] = {"mood": "snow"}
    pairs, options = prefdata.read(rows), {"chat_template_kwargs": {"mood": "rain"}}
    pairs.tokenize(llama, chat_template=tmp_path / "moody.jinja", **options).pack().write(
        tmp_path / "shards"
    )
    trained = fit(tmp_path / "shards") / "model"
    model, _ = policies(trained)
    found = scores(trained, pairs, tmp_path, "--implicit", "mean-logp")
    for each in oracle.flat_pairs(tmp_path / "shards"):
        expected = oracle.token_logps(model, each, "chosen").mean().item()
        assert found[each["id"]]["chosen_score"] == pytest.approx(expected, abs=1e-4)

    sets, out = tmp_path / "prompts.parquet", tmp_path / "replies.jsonl"
    prefdata.evalset("prompts", pairs).write(sets)
    flags = [
        "--temperature",
        "0",
        "--max-new-tokens",
        "6",
        "--chat-template-kwargs",
        '{"mood": "sun"}',
    ]
    assert main(["generate", str(trained), str(sets), "--out", str(out), *flags]) == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained)
    for number, row in enumerate(map(json.loads, out.read_text().splitlines())):
        mood = "sun" if number else "snow"
        inputs = tokenizer.apply_chat_template(
            row["prompt"], add_generation_prompt=True, return_tensors="pt", mood=mood
        )
        ids = model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
        assert row["output"] == tokenizer.decode(ids, skip_special_tokens=True).strip()
    assert (
        main(
            [
                "score",
                str(trained),
                str(out),
                "--implicit",
                "mean-logp",
                "--out",
                str(tmp_path / "own.jsonl"),
            ]
        )
        == 0
    )


def test_rendered_text_trains_and_scores_as_its_chats_do(fit, llama, tmp_path):
    rows, tokenizer = tiny.make_rows(8), tiny.make_tokenizer()
    rendered = [
        {
            "prompt": tokenizer.apply_chat_template(
                row["prompt"], tokenize=False, add_generation_prompt=True
            )
        }
        | {side: row[side][0]["content"] + "</s>" for side in oracle.SIDES}
        for row in rows
    ]
    losses, found = [], []
    for name, data, template in (("chats", rows, None), ("text", rendered, "none")):
        prefdata.read(data).tokenize(llama, chat_template=template).poet().pack().write(
            tmp_path / name
        )
        run = fit(tmp_path / name, f"{name}-run", epochs=2, stop_weight=1)
        losses.append([row["loss"] for row in tiny.metrics_of(run)])
        results = scores(run / "model", data, tmp_path, "--reference", llama)
        found.append([row["chosen_score"] for row in results.values()])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and found[0] == pytest.approx(
        found[1], abs=1e-2
    )
    assert transformers.AutoTokenizer.from_pretrained(run / "model").chat_template == tiny.TEMPLATE


@pytest.mark.parametrize(
    ("family", "written", "output"),
    [
        ("deepseek_r1_distill", "Hm.\n</think>\n\nYes.", "<think>\nHm.\n</think>\n\nYes."),
        ("deepseek_r1_distill", "Hm, hm", "<think>\nHm, hm"),
        ("qwen3", "<think>\n\n</think>\n\nYes.", "Yes."),
        ("qwen3", "Use </think> last.", "Use </think> last."),
        ("qwen3", " Yes.<|im_start|>", "Yes."),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
            "<think>\nHm.\n</think>\n\nYes.",
        ),
    ],
)
def test_generated_reasoning_is_told_from_the_answer(family, written, output):
    terms = {"template_date": "2025-01-01", "chat_template": trl_template(family).read_text()}
    encoder = ChatEncoder(reference_tokenizer(SMOL), terms)
    asked = encoder.asking([user("Why?")], Extras())
    assert encoder.reply_text(asked, encoder.tokenizer.encode(written)) == output
    if family == "gptoss":  # Scoring it gives the model's own form back.
        response = encoder.as_response([user("Why?")], output, Extras())
        (chat,) = encoder.chats([([user("Why?")], response)], Extras())
        assert encoder.tokenizer.decode(chat.body + chat.ending) == written + "<|return|>"


def test_a_set_from_before_reasoning_was_counted_is_warned_of(classifier, tmp_path, warned):
    sets, out = tmp_path / "sets.parquet", tmp_path / "scores.parquet"
    prefdata.evalset("plain", [pair(chosen=thinking("Hm.", "Yes"))]).write(sets)
    table = pq.read_table(sets)
    pq.write_table(table.drop_columns([f"{s}_reasoning_words" for s in oracle.SIDES]), sets)
    assert main(["score", classifier, str(sets), "--out", str(out)]) == 0
    assert sum("Make it again" in warning for warning in warned) == 1
