"""One question is one question, in every layout and with any flags, and never on both sides."""

import itertools
import json
import random
import threading
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import prefdata
from prefdata import PrefdataError
from prefdata.cli import main
from prefdata.support.storage import Location
from prefdata.table.questions import first_turn_in, questions_of
from tests.support import (
    WORDS,
    assistant,
    pair,
    random_pairs,
    reference_tokenizer,
    system,
    texts,
    trl_template,
    user,
    write_jsonl,
)

EARLIER, LATER = "Let me see.", "And then what?"


def chat(question, reply):
    return [user(question), assistant(EARLIER), user(LATER), assistant(reply)]


def transcript(question, reply):
    return "".join(
        f"\n\n{s}: {m['content']}"
        for s, m in zip(["Human", "Assistant"] * 2, chat(question, reply), strict=True)
    )


def chatml(question):
    turns = [system("Be kind."), *chat(question, "")[:-1]]
    return (
        "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in turns)
        + "<|im_start|>assistant\n"
    )


def oasst(question, good, bad):
    replies = [{"role": "assistant", "text": text, "rank": n} for n, text in enumerate((good, bad))]
    return {"role": "prompter", "text": question}, replies


def flat_oasst(question, good, bad):
    root, replies = oasst(question, good, bad)
    name = question + good + bad
    children = (r | {"message_id": f"{name}{n}", "parent_id": name} for n, r in enumerate(replies))
    return [root | {"message_id": name, "parent_id": None, "rank": None}, *children]


# From a question and two replies to rows; and the keywords that they need.
LAYOUTS = {
    "explicit": (lambda q, a, b: [pair(q, a, b)], {}),
    "spelled otherwise": (lambda q, a, b: [pair(f" {q.upper()}\n", a, b)], {}),
    "conversations": (lambda q, a, b: [{"chosen": chat(q, a), "rejected": chat(q, b)}], {}),
    "last turn as prompt": (lambda q, a, b: [pair(LATER, chat(q, a), chat(q, b))], {}),
    "history": (lambda q, a, b: [pair(LATER, a, b, history=[[q, EARLIER]])], {}),
    "transcripts": (
        lambda q, a, b: [{"chosen": transcript(q, a), "rejected": transcript(q, b)}],
        {},
    ),
    "transcript as prompt": (lambda q, a, b: [pair(transcript(q, "").rstrip(), a, b)], {}),
    "rendered": (lambda q, a, b: [pair(chatml(q), a, b)], {}),
    "rendered texts": (lambda q, a, b: [{"chosen": chatml(q) + a, "rejected": chatml(q) + b}], {}),
    "speaker marks": (lambda q, a, b: [pair(f"Human: {q}", f"AI: {a}", f"AI: {b}")], {}),
    "other marks": (lambda q, a, b: [pair(f"### human: {q}\n### bot:", a, b)], {}),
    "marked turns": (lambda q, a, b: [pair(f"<human>: {q}\n<bot>: Hm.\n<human>: So?", a, b)], {}),
    "question and answer": (lambda q, a, b: [pair(f"Question: {q}\nAnswer:", a, b)], {}),
    "paragraphs": (lambda q, a, b: [{"chosen": f"{q}\n\n{a}", "rejected": f"{q}\n\n{b}"}], {}),
    "sentences": (lambda q, a, b: [{"chosen": f"{q} {a}", "rejected": f"{q} {b}"}], {}),
    "repeated prompt": (lambda q, a, b: [pair(q, f"{q} {a}", f"{q} {b}")], {}),
    "winner": (
        lambda q, a, b: [
            {"conversation_a": chat(q, b), "conversation_b": chat(q, a), "winner": "b"}
        ],
        {},
    ),
    "named columns": (
        lambda q, a, b: [{"ask": q, "x": a, "y": b, "pick": 1}],
        {
            "columns": {"prompt": "ask", "response_a": "x", "response_b": "y", "winner": "pick"},
            "winner_values": "1,0",
        },
    ),
    "ranked": (lambda q, a, b: [{"prompt": q, "responses": [b, a], "scores": [0, 1]}], {}),
    "rated": (
        lambda q, a, b: [{"prompt": q, "response": r, "stars": n} for n, r in enumerate((b, a))],
        {"columns": {"score": "stars"}},
    ),
    "flat messages": (flat_oasst, {}),
    "trees": (
        lambda q, a, b: [
            {"message_tree_id": q, "prompt": oasst(q, a, b)[0] | {"replies": oasst(q, a, b)[1]}}
        ],
        {},
    ),
}
FLAGS = [{}, {"verbatim": True}, {"responses": "trajectory"}]


def asked(count, seed):
    """Questions, each with two pairs. The replies of the first start with the same word."""
    rng = random.Random(seed)
    questions = [f"{' '.join(rng.choices(WORDS, k=4))} {n}?" for n in range(count)]
    return [
        (q, *replies)
        for q in questions
        for replies in (("The owl.", "The fox."), ("Oaks.", "A dog."))
    ]


def in_layout(name, triples, **flags):
    make, needed = LAYOUTS[name]
    rows = [row for triple in triples for row in make(*triple)]
    return rows, prefdata.read(rows, **needed, **flags)


@pytest.mark.slow
@pytest.mark.parametrize("flags", FLAGS, ids=str)
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_holds_out_the_same_questions(name, flags):
    triples = asked(20, seed=len(name))
    expected = {p[0] for p, _, _ in texts(in_layout("explicit", triples)[1].split(0.4)[1])}
    train, held_out = (
        set(questions_of(each.collect()))
        for each in in_layout(name, triples, **flags)[1].split(0.4)
    )
    assert held_out == expected and train == {q for q, _, _ in triples} - expected


@pytest.mark.slow
@pytest.mark.parametrize("flags", FLAGS[:2], ids=str)
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_test_set_in_any_layout_is_excluded_from_any_other(name, flags):
    triples = asked(6, seed=1)
    rows, pairs = in_layout(name, triples, **flags)
    assert len(pairs.exclude_prompts(rows)) == 0
    other = random.Random(f"{name}{flags}").choice([n for n in LAYOUTS if not LAYOUTS[n][1]])
    left = pairs.exclude_prompts(in_layout(other, triples[:4])[0]).collect()
    assert set(questions_of(left)) == {q for q, _, _ in triples[4:]}


@given(st.text(min_size=1).filter(str.strip), st.sampled_from([transcript, lambda q, _: chatml(q)]))
def test_any_text_is_found_again_inside_a_chat(question, form):
    assert first_turn_in(form(question, "")).strip() == first_turn_in(question).strip()


@pytest.mark.slow
def test_the_question_is_found_in_real_templates(toy_tokenizer):
    pytest.importorskip("trl")
    found = {}
    for file in sorted(trl_template("any").parent.glob("*.jinja")):
        if "training" in file.stem:
            continue
        text = reference_tokenizer(toy_tokenizer).apply_chat_template
        try:
            chatted = text(
                chat("Why owls?", "")[:-1],
                chat_template=file.read_text(),
                tokenize=False,
                add_generation_prompt=True,
                bos_token="<s>",
            )
        except Exception:  # A vision model's, which wants parts.
            continue
        if "Why owls?" in chatted:
            found[file.stem] = first_turn_in(chatted).strip()
    assert len(found) > 20 and {n: q for n, q in found.items() if q != "Why owls?"} == {}


@pytest.mark.parametrize(
    "text",
    [
        "Go on with this.\nHuman: hi\nAssistant: hello\nWhat is odd about it?",
        "Is [INST] and [/INST] needed, or <|user|> alone?",
        "Parse <user>Bob</user> for me",
    ],
)
def test_a_question_about_a_chat_is_itself(text):
    assert first_turn_in(text) == text


def test_a_tied_test_row_is_still_a_test_question():
    tied = {"prompt": LATER, "response_a": chat("Q?", "a"), "response_b": chat("Q?", "b")}
    pairs = prefdata.read([pair("Q?"), pair("R?")])
    assert [p for p, _, _ in texts(pairs.exclude_prompts([tied | {"winner": "tie"}]))] == [["R?"]]


def test_a_set_of_ours_excludes_its_questions_though_they_have_instructions(tmp_path):
    rows = random_pairs(30)
    prefdata.evalset("instructions", rows[:10]).write(tmp_path / "set.parquet")
    assert len(prefdata.read(rows).exclude_prompts(tmp_path / "set.parquet")) == 20


@pytest.mark.parametrize("joint", ["\n\n", " "])
def test_replies_that_share_whole_lines_do_not_part_a_question(joint, small_tasks):
    rows = [
        {
            side: f"Tell me of item {n}{joint}{lead}{end} {n}"
            for side, end in (("chosen", "Owls"), ("rejected", "Foxes"))
        }
        for n in range(60)
        for lead in ("", "Dear Sir,\n\n", "Sure! Here you are.\n\n")[n % 2 :]
    ]
    train, held_out = (
        {a.split()[-1] for _, a, _ in texts(each)} for each in prefdata.read(rows).split(0.3)
    )
    assert not train & held_out and 8 < len(held_out) < 30
    left = texts(prefdata.read(rows).exclude_prompts([{"prompt": "Tell me of item 7"}]))
    assert len(left) == len(rows) - 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("question", "joint"), [("Why {}?", ""), ("Why {}?", "\n"), ("why{}", " ")]
)
def test_a_question_with_many_openings_stays_whole_through_a_saved_file(tmp_path, question, joint):
    rows = [
        {"chosen": f"{start}Owls", "rejected": f"{start}Foxes", "n": n}
        for n in range(40)
        for lead in ["", *(f"Opening {k}.\n" for k in range(20))]
        if (start := question.format(n) + joint + lead)
    ]
    prefdata.read(rows).write(tmp_path / "saved.jsonl")
    for source in (rows, tmp_path / "saved.jsonl"):
        train, held_out = (
            set(p.collect()["n"].to_pylist()) for p in prefdata.read(source).split(0.3)
        )
        assert held_out and train and not train & held_out


@pytest.mark.slow
def test_samples_of_one_model_with_no_prompt_column(real_data):
    replies = pl.read_parquet(real_data / "scored/tulu_best_of_16.parquet")
    rows = [
        {"chosen": f"{question} {a[:250]}", "rejected": f"{question} {b[:250]}", "n": n}
        for n, (question, own) in enumerate(
            replies.group_by("prompt", maintain_order=True).agg("response").rows()[::10]
        )
        for a, b in itertools.combinations(own, 2)
    ]
    train, held_out = (
        set(p.collect()["n"].to_pylist()) for p in prefdata.read(rows).clean().split(0.3)
    )
    assert len(held_out) > 10 and not train & held_out


def test_a_map_of_the_prompt_does_not_hide_a_test_question():
    rows = random_pairs(5)
    mapped = prefdata.read(rows).map("CONCAT('Be brief. ', prompt_text) AS prompt_text")
    assert len(mapped.exclude_prompts(rows[:3])) == 2


def test_a_training_file_is_not_left_out_for_its_topic(tmp_path):
    (tmp_path / "train").mkdir()
    for name in ("train/web_dev", "train/unit_test_writing", "train_self_eval", "test"):
        write_jsonl(tmp_path / f"{name}.jsonl", [pair(name)])
    assert len(prefdata.read(tmp_path)) == 3


def test_a_template_is_no_question():
    rows = [
        {side: f"Sum this up.\n\nText {n}\n\n{side}" for side in ("chosen", "rejected")}
        for n in range(100)
    ]
    assert 15 < len(prefdata.read(rows).split(0.3)[1]) < 45


@pytest.mark.slow
@pytest.mark.parametrize("joint", ["\n\n", "\n", " "])
def test_real_answers_with_no_prompt_column(real_data, joint):
    answers = pl.read_parquet(real_data / "evals/alpacaeval_outputs.parquet")
    rows = [
        {"chosen": question + joint + a, "rejected": question + joint + b, "n": n}
        for n, (question, own) in enumerate(
            answers.group_by("instruction", maintain_order=True).agg("output").rows()
        )
        for a, b in zip(own, own[1:] + own[:1], strict=True)
    ]
    pairs = prefdata.read(rows).clean().dedup()
    train, held_out = (set(each.collect()["n"].to_pylist()) for each in pairs.split(0.1))
    assert not train & held_out and 50 < len(held_out) < 120
    assert len(pairs.exclude_prompts(answers.select("instruction"))) == 0


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{"turns": "all", "pairing": "all"}, {"verbatim": True}], ids=str)
@pytest.mark.parametrize(
    "name", ["hh_helpful.jsonl.gz", "ranked_zh.json.gz", "oasst1_messages.jsonl.gz"]
)
def test_a_real_file_excluded_against_itself_leaves_nothing(real_data, name, flags):
    file = real_data / "pairs" / name
    assert len(prefdata.read(file, **flags).clean().exclude_prompts(file)) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("training", "test"),
    [
        ("pairs.jsonl", "test.jsonl"),
        ("clean.jsonl", "clean.eval.jsonl"),
        ("train.jsonl", "train.eval.jsonl"),
        ("train.jsonl", "held_out.jsonl"),
        ("latest.jsonl", "pairsTest.jsonl"),
        ("web_dev.jsonl", "web_dev.eval.jsonl"),
        ("pairs.jsonl", "testdata.jsonl"),
        ("pairs.jsonl", "held_out_from_train.jsonl"),
        ("data.jsonl", "Hold-Out.JSONL"),
        ("training.jsonl", "validation/part-1.jsonl"),
    ],
)
@pytest.mark.parametrize("pattern", ["", "/**/*.*"])
def test_a_folder_or_a_glob_leaves_its_test_file_out(tmp_path, training, test, pattern, caplog):
    for name in (training, test):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_jsonl(tmp_path / name, [pair(name)])
    assert [p for p, _, _ in texts(prefdata.read(f"{tmp_path}{pattern}"))] == [[training]]
    assert len(prefdata.read(tmp_path / training, tmp_path / test)) == 2
    assert len(prefdata.read([pair(test)]).exclude_prompts(f"{tmp_path}{pattern}")) == 0


def test_what_is_left_out_is_named(tmp_path, warned):
    files = [write_jsonl(tmp_path / name, [pair(name)]) for name in ("pairs.jsonl", "test.jsonl")]
    prefdata.read(tmp_path).collect()
    prefdata.read(*files).collect()
    assert "left out test.jsonl" in warned[0] and "--exclude-prompts" in warned[1]


class TestTextFiles:
    @pytest.fixture(autouse=True)
    def _folder(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        write_jsonl(tmp_path / "pairs.jsonl", random_pairs(60))
        assert self.save("--eval-fraction", "0.3") == 0

    def save(self, *flags):
        return main(
            ["prepare", "pairs.jsonl", "--text", "--out", "clean.jsonl", "--workers", "1", *flags]
        )

    def ids(self):
        files = map(Path, ("clean.jsonl", "clean.eval.jsonl"))
        lines = (file.read_text().splitlines() if file.exists() else [] for file in files)
        return [{json.loads(line)["id"] for line in own} for own in lines]

    def test_a_later_run_with_no_fraction_takes_the_held_out_file_away(self):
        assert self.save("--overwrite") == 0
        assert list(map(len, self.ids())) == [60, 0]
        assert sorted(path.name for path in Path().iterdir()) == ["clean.jsonl", "pairs.jsonl"]

    def test_a_file_of_the_users_is_never_removed(self, capsys):
        before = self.ids()[0]
        write_jsonl(Path("clean.eval.jsonl"), [row | {"id": "x"} for row in random_pairs(60)])
        assert self.save("--overwrite") == 1 and "move that file" in capsys.readouterr().err
        assert self.ids() == [before, {"x"}]

    def test_a_file_that_was_held_out_of_nothing_here_stays(self):
        Path("clean.jsonl").unlink()
        assert self.save("--overwrite") == 1 and self.ids()[1]
        Path("clean.eval.jsonl").write_text('{"id": "x", "accuracy": 0.7}')
        assert self.save() == 0 and self.ids()[1] == {"x"}

    def test_a_held_out_file_that_is_still_unseen_stays(self):
        before = self.ids()
        assert self.save("--overwrite", "--exclude-prompts", "clean.eval.jsonl") == 0
        assert self.ids() == before

    @pytest.mark.parametrize("moves", [0, 1])
    def test_a_job_that_dies_leaves_no_files_of_two_runs(self, monkeypatch, moves):
        move, left = Location.move_to, iter(range(moves))
        with monkeypatch.context() as patch, pytest.raises(StopIteration):
            patch.setattr(Location, "move_to", lambda *a: (next(left), move(*a)))
            self.save("--overwrite", "--eval-fraction", "0.3", "--seed", "1")
        train, held_out = self.ids()
        assert train and not train & held_out

    def test_two_jobs_never_write_at_once(self, monkeypatch, capsys):
        move, statuses = Location.move_to, []

        def move_and_let_another_in(*places):
            monkeypatch.setattr(Location, "move_to", move)
            move(*places)
            flags = ("--overwrite", "--eval-fraction", "0.3", "--seed", "2")
            other = threading.Thread(target=lambda: statuses.append(self.save(*flags)))
            other.start()
            other.join()

        monkeypatch.setattr(Location, "move_to", move_and_let_another_in)
        assert self.save("--overwrite", "--eval-fraction", "0.3", "--seed", "1") == 0
        train, held_out = self.ids()
        assert statuses == [1] and "Another job" in capsys.readouterr().err
        assert len(train | held_out) == len(train) + len(held_out) == 60


def test_a_leak_by_any_route_is_refused_before_the_commit(tmp_path, toy_tokenizer):
    train, held_out = prefdata.read(random_pairs(30)).split(0.3)
    leaky = train.map(prompt_text=pl.lit(texts(held_out)[0][0][0]))
    with pytest.raises(PrefdataError, match="1 held-out questions would be trained on"):
        leaky.tokenize(toy_tokenizer).pack().write(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_verify_finds_a_leak_in_shards_with_or_without_their_questions(
    tmp_path, toy_tokenizer, monkeypatch
):
    train, held_out = prefdata.read(random_pairs(30)).split(0.3)
    leaky = train.map(prompt_text=pl.lit(texts(held_out)[0][0][0].upper()))
    monkeypatch.setattr("prefdata.engine.commit.require_promises_kept", lambda *_: None)
    leaky.tokenize(toy_tokenizer).pack().write(tmp_path)
    expected = [f"1 of the {len(held_out)} held-out questions are in train/ too"]
    assert prefdata.verify(tmp_path) == expected
    monkeypatch.setattr("prefdata.audit.leaks.stored_questions", lambda file: None)
    assert prefdata.verify(tmp_path) == expected


@pytest.mark.parametrize("route", ["--tokenizer {} --out out", "--text --out out.jsonl"])
def test_a_held_out_set_that_was_asked_for_is_never_empty(
    tmp_path, toy_tokenizer, monkeypatch, capsys, route
):
    monkeypatch.chdir(tmp_path)
    command = [
        "prepare",
        str(write_jsonl(tmp_path / "pairs.jsonl", [pair()])),
        *route.format(toy_tokenizer).split(),
    ]
    assert main([*command, "--eval-fraction", "0.001"]) == 1
    assert "No pair is held out" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["pairs.jsonl"]
    assert main(command) == 0
