"""`score` and `generate` on tiny random models, against plain transformers."""

import json

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors

import prefdata
from prefdata_train import cli
from prefdata_train.forward.forests import forest_of, in_batches
from prefdata_train.inference.sampling import Sampler
from tests.evaluation import made
from tests.evaluation.made import rows_of, text
from tests.train import tiny

Classifier = transformers.AutoModelForSequenceClassification
SIDES = {"chosen": "prompt", "rejected": "rejected_prompt"}
TOKENIZER = tiny.make_tokenizer()


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    path = tmp_path_factory.mktemp("small") / "sets.parquet"
    prefdata.evalset("plain,length,satisfied,prompts,instructions", tiny.make_rows(6)).write(path)
    return path


@pytest.fixture
def run(capsys, tmp_path):
    """Run `prefdata-train`, and return the rows that it wrote and what it printed."""

    def call(*arguments, out="out.jsonl", status=0):
        actual = cli.main([*map(str, arguments), "--out", str(tmp_path / out), "--overwrite"])
        printed = capsys.readouterr()
        assert actual == status, printed.err
        return made.read_lines(tmp_path / out) if not status and out.endswith(
            "l"
        ) else None, printed

    return call


def ids_of(messages, **options):
    return TOKENIZER.apply_chat_template(messages, return_dict=False, **options)


@torch.no_grad()
def reward(model, ids):
    return model(torch.tensor([ids])).logits.item()


def assert_scores(scores, sets, expected):
    rows = {
        row["key"]: row for row in rows_of(sets) if row["set"] not in ("prompts", "instructions")
    }
    assert [score["key"] for score in scores] == list(rows)
    for score, row in zip(scores, rows.values(), strict=True):
        for side, prompt in SIDES.items():
            assert score[f"{side}_score"] == pytest.approx(
                expected(row[prompt], row[side]), abs=2e-4
            )


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple), min_size=1),
    st.integers(0, 20),
)
def test_a_forest_holds_each_prefix_once(sequences, tokens):
    sequences = sorted(sequences)
    parts = [sequences[rows] for rows in in_batches(sequences, tokens)]
    assert [ids for part in parts for ids in part] == sequences
    for part in parts:
        batch = forest_of(part)
        assert len(batch.tokens) == len({ids[: n + 1] for ids in part for n in range(len(ids))})
        assert len(batch.tokens) <= tokens or len(part) == 1
        for ids, last in zip(part, batch.last_tokens[:, 0], strict=True):
            seen = [k for k in range(last + 1) if last < batch.subtree_ends[k]]
            assert tuple(batch.tokens[seen]) == ids


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "batch_tokens"),
    [
        ("llama", {}, 1),
        ("llama", {}, 100_000),
        ("llama", {"pad_token_id": 0}, 300),  # transformers then reads before the last EOS.
        ("gemma2", {}, 300),
        ("gpt2", {}, 300),
    ],
)
def test_rewards_equal_plain_transformers(run, small, tmp_path, family, changes, batch_tokens):
    folder = tiny.save_model(tmp_path / "rm", family, "reward", **changes)
    scores, printed = run("score", folder, small, "--batch-tokens", batch_tokens)
    model = Classifier.from_pretrained(folder, attn_implementation="eager")
    assert_scores(scores, small, lambda prompt, reply: reward(model, ids_of(prompt + reply)))
    assert "slower" not in printed.err


def test_implicit_rewards_equal_plain_transformers(run, small, tmp_path):
    folders = [tiny.save_model(tmp_path / str(seed), seed=seed) for seed in (1, 2)]
    models = [tiny.make_model("llama", seed=seed) for seed in (1, 2)]

    @torch.no_grad()
    def log_ratio(prompt, reply):
        ids, start = (
            torch.tensor(ids_of(prompt + reply)),
            len(ids_of(prompt, add_generation_prompt=True)),
        )
        logps = [
            m(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None]) for m in models
        ]
        return (logps[0] - logps[1])[start - 1 :].sum().item()

    scores, _ = run("score", folders[0], small, "--reference", folders[1], "--batch-tokens", 300)
    assert_scores(scores, small, log_ratio)
    assert "--reference" in run("score", folders[0], small, status=1)[1].err


def test_a_cross_encoder_reads_a_pair_of_texts(run, small, tmp_path):
    backend = tiny.make_tokenizer().backend_tokenizer
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 1), ("</s>", 0)]
    )
    names = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=names
    )
    folder = tiny.save_model(tmp_path / "rm", "bert", "reward", tokenizer, initializer_range=0.5)
    model = Classifier.from_pretrained(folder)

    def expected(prompt, reply):
        question = "\n\n".join(message["content"] for message in prompt)
        return model(**tokenizer(question, text(reply), return_tensors="pt")).logits.item()

    assert "`pair`" in run("score", folder, small, status=1)[1].err
    assert_scores(run("score", folder, small, "--chat-template", "pair")[0], small, expected)


def test_an_adapter_is_scored_with_its_own_head(run, small, tmp_path):
    base = Classifier.from_pretrained(
        tiny.save_model(tmp_path / "base"), num_labels=1, pad_token_id=0
    )
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(base, lora).eval()
    for part in (model, TOKENIZER):
        part.save_pretrained(tmp_path / "adapter")
    scores, _ = run("score", tmp_path / "adapter", small)
    assert_scores(scores, small, lambda prompt, reply: reward(model, ids_of(prompt + reply)))


def test_long_rows_and_control_tokens_are_skipped_aloud(run, tmp_path):
    replies = ("sun", "moon " * 300, "rain </s> tree")
    pairs = [{"prompt": "sun", "chosen": reply, "rejected": "leaf"} for reply in replies]
    prefdata.evalset("plain", pairs).write(sets := tmp_path / "sets.parquet")
    scores, printed = run("score", tiny.save_model(tmp_path / "rm", kind="reward"), sets)
    assert [row["skipped"] for row in scores] == [None, "too_long", "control_token_in_text"]
    assert [row["rejected_score"] is None for row in scores] == [False, True, True]
    assert "skipped 1 of 3 rows as too_long" in printed.err


@pytest.mark.parametrize("ending", ["keep", "drop"])
def test_prefixes_and_the_cut(run, small, tmp_path, ending):
    folder = tiny.save_model(tmp_path / "rm", kind="reward")
    flags = ("--set", "plain", "--prefixes", "--prefix-tokens", "2,5,99", "--ending", ending)
    scores, _ = run("score", folder, small, *flags, "--name", "rm")
    model = Classifier.from_pretrained(folder)
    for score, row in zip(scores, rows_of(small, "plain"), strict=True):
        opening = ids_of(row["prompt"], add_generation_prompt=True)
        bodies = {side: ids_of(row["prompt"] + row[side])[len(opening) : -1] for side in SIDES}
        cut = min(map(len, bodies.values()))
        for side, body in bodies.items():
            expected = [
                reward(model, opening + body[:n] + [0] * (ending == "keep"))
                for n in (2, 5, 99, cut)
            ]
            actual = [*score[f"{side}_prefix_scores"], score[f"{side}_cut_score"]]
            assert actual == pytest.approx(expected, abs=2e-4)

    report = prefdata.report(tmp_path / "out.jsonl")
    gaps = [s["chosen_prefix_scores"][1] - s["rejected_prefix_scores"][1] for s in scores]
    assert report["curves"]["margin_by_prefix"]["rm"][1]["value"] == pytest.approx(sum(gaps) / 6)
    right = [s for s in scores if s["chosen_score"] > s["rejected_score"]]
    surviving = sum(s["chosen_cut_score"] > s["rejected_cut_score"] for s in right) / len(right)
    assert report["metrics"]["labels_surviving_cut"]["rm"]["value"] == pytest.approx(surviving)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_greedy_replies_equal_plain_transformers(run, small, tmp_path, family):
    folder = tiny.save_model(tmp_path / "policy", family, max_position_embeddings=70)
    rows, _ = run("generate", folder, small, "--temperature", 0, "--max-new-tokens", 20)
    model, rooms = transformers.AutoModelForCausalLM.from_pretrained(folder), set()
    for row in rows:
        ids = ids_of(row["prompt"], add_generation_prompt=True)
        rooms.add(room := min(20, 70 - len(ids)))
        if room < 1:
            assert (row["output"], row["skipped"]) == (None, "too_long")
            continue
        new = model.generate(torch.tensor([ids]), max_new_tokens=room, do_sample=False)[
            0, len(ids) :
        ]
        assert row["output"] == TOKENIZER.decode(new, skip_special_tokens=True).strip()
        assert row["finish_reason"] == ("stop" if new[-1] == 0 else "length")
    assert len(rows) == 18 and len(rooms) > 1


def test_samples_follow_the_seed_and_not_the_batch(run, small, tmp_path):
    job = ("generate", tiny.save_model(tmp_path / "policy"), small, "--max-new-tokens", 8)
    flags = (("--batch-size", 1), ("--batch-size", 7), ("--seed", 1))
    alone, together, other = ([row["output"] for row in run(*job, *f)[0]] for f in flags)
    assert alone == together != other
    greedy, _ = run(*job, "--temperature", 0)
    assert run(*job, "--top-p", 1e-9)[0] == greedy


def test_samples_have_the_models_distribution(run, tmp_path):
    (tmp_path / "same.jinja").write_text(  # Prompts that are numbers all get the same ids.
        "sun{% for m in messages if not m.content.isdigit() %} {{ m.content }}{% endfor %}"
    )
    prefdata.evalset("prompts", [{"prompt": str(n)} for n in range(600)]).write(
        sets := tmp_path / "p.parquet"
    )
    flags = ("--chat-template", tmp_path / "same.jinja", "--max-new-tokens", 1, "--batch-size", 600)
    rows, _ = run(
        "generate", tiny.save_model(tmp_path / "policy"), sets, "--temperature", 0.15, *flags
    )
    logits = tiny.make_model("llama")(torch.tensor([TOKENIZER.encode("sun")])).logits[0, -1]
    chances, top = (logits / 0.15).softmax(0).tolist(), TOKENIZER.decode([logits.argmax()]).strip()
    expected = sum(p for id, p in enumerate(chances) if TOKENIZER.decode([id]).strip() == top)
    assert 0.1 < expected < 0.9
    assert sum(row["output"] == top for row in rows) / 600 == pytest.approx(expected, abs=0.06)


def test_an_interrupted_job_resumes(run, small, tmp_path, monkeypatch):
    job = (
        "generate",
        tiny.save_model(tmp_path / "policy"),
        small,
        "--max-new-tokens",
        6,
        "--batch-size",
        4,
    )
    expected, _ = run(*job, out="whole.jsonl")
    replies, calls = Sampler.replies, []

    def interrupting(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return replies(*arguments)

    monkeypatch.setattr(Sampler, "replies", interrupting)
    run(*job, status=130)
    assert not (tmp_path / "out.jsonl").exists()
    with (tmp_path / "out.jsonl.partial").open("a") as journal:
        journal.write('{"torn')
    assert "another seed" in run(*job, "--seed", 1, status=1)[1].err
    assert run(*job)[0] == expected
    assert len(calls) == 5 + 1 and not list(tmp_path.glob("out.jsonl.*"))


def test_alpaca_evals_format_and_the_scores_of_generated_prefixes(run, small, tmp_path):
    flags = ("--set", "prompts", "--max-new-tokens", 6)
    for seed in (1, 2):
        policy = tiny.save_model(tmp_path / f"run{seed}/model", seed=seed)
        run("generate", policy, small, *flags, "--name", f"p{seed}", out=f"p{seed}.json")
    ours = json.loads((tmp_path / "p2.json").read_text())
    assert [row["instruction"] for row in ours] == [
        text(r["prompt"]) for r in rows_of(small, "prompts")
    ]
    assert {row["generator"] for row in ours} == {"p2"}

    folder = tiny.save_model(tmp_path / "rm", kind="reward")
    files = (tmp_path / "p1.json", tmp_path / "p2.json")
    run("score", folder, *files, "--prefixes", "--prefix-tokens", "2,99", out="scores.parquet")
    report, model = (
        prefdata.report(tmp_path / "scores.parquet", *files),
        Classifier.from_pretrained(folder),
    )
    assert len({tuple(row.values()) for row in ours}) == 6  # AlpacaEval hashes its rows.
    replies = [{"role": "assistant", "content": row["output"]} for row in ours]
    chats = [[*r["prompt"], a] for r, a in zip(rows_of(small, "prompts"), replies, strict=True)]
    mean = sum(reward(model, ids_of(chat)) for chat in chats) / 6
    assert report["curves"]["reply_score_by_prefix"]["p2"][1]["value"] == pytest.approx(
        mean, abs=1e-4
    )
    assert report["metrics"]["reply_score"]["p2"]["difference"]["from"] == "p1"
    assert any("cut off" in note for note in report["notes"])


def test_the_ending_defaults_to_the_one_trained_with(run, small, tmp_path):
    folder = tiny.save_model(tmp_path / "rm", kind="reward")
    kept, _ = run("score", folder, small)
    assert {(row["ending"], row["evalset"]) for row in kept} == {("keep", str(small))}
    (tmp_path / "rm/prefdata.json").write_text('{"ending": "drop"}')
    dropped, printed = run("score", folder, small)
    model = Classifier.from_pretrained(folder)
    assert_scores(dropped, small, lambda prompt, reply: reward(model, ids_of(prompt + reply)[:-1]))
    assert {row["ending"] for row in dropped} == {"drop"} and "ending: drop" in printed.err
    assert run("score", folder, small, "--ending", "keep")[0] == kept
    (tmp_path / "rm/prefdata.json").write_text('{"ending": "cut"}')
    assert "--ending" in run("score", folder, small, status=1)[1].err
