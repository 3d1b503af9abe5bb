"""Responses of several turns. The oracle is the assistant's mask in TRL's training templates."""

import json
import random
from pathlib import Path

import datasets
import pyarrow.parquet as pq
import pytest

import prefdata
from prefdata import PrefdataError, transforms
from prefdata.cli import main
from tests.support import (
    SMOL,
    WORDS,
    assistant,
    drops,
    pair,
    reference_tokenizer,
    shard_pairs,
    trl_template,
    user,
    write_jsonl,
)
from tests.tokens.test_exactness import oracle_on_the_default_date  # noqa: F401

SIDES = ("chosen", "rejected")
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "look",
            "description": "d",
            "parameters": {
                "type": "object",
                "properties": {"at": {"type": "string", "description": "d"}},
            },
        },
    }
]


def agent_rows(count, *, tools=True, seed=0):
    """Whatever is not the assistant's is in capitals."""
    rng = random.Random(seed)

    def text():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 9)))

    def step():
        if not tools or rng.random() < 0.25:
            return [assistant(text()), user(text().upper())]
        call = {
            "id": "call00001",
            "type": "function",
            "function": {"name": "look", "arguments": {"at": text()}},
        }
        result = {
            "role": "tool",
            "name": "look",
            "tool_call_id": "call00001",
            "content": text().upper(),
        }
        return [assistant("") | {"tool_calls": [call]}, result]

    def side(fewest):
        return [m for _ in range(rng.randint(fewest, 3)) for m in step()] + [assistant(text())]

    extra = {"tools": TOOLS} if tools else {}
    return [pair([user(f"TASK {n}")], side(1), side(0), **extra) for n in range(count)]


def read(rows):
    return prefdata.read(rows, responses="trajectory")


def scored(row, side):
    context = {p for each in row[f"{side}_context"] for p in range(each["start"], each["stop"])}
    return [token for place, token in enumerate(row[f"{side}_ids"]) if place not in context]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "tools"),
    [
        (family, True)
        for family in ("qwen2_5", "qwen3", "llama3_1", "glm4moe", "qwen3_coder", "gptoss")
    ]
    + [(family, False) for family in ("smollm2", "gemma3", "llama3", "mistral", "cohere")],
)
def test_only_the_assistants_tokens_are_scored(family, tools):
    rows, template = agent_rows(12, tools=tools), trl_template(f"{family}_training")
    tokenizer = reference_tokenizer(SMOL)
    found = read(rows).tokenize(SMOL, chat_template=template, max_length=9999).collect().to_pylist()
    assert len(found) == len(rows)
    for source, row in zip(rows, found, strict=True):
        for side in SIDES:
            expected = tokenizer.apply_chat_template(
                source["prompt"] + source[side],
                tools=source.get("tools"),
                chat_template=template.read_text(),
                return_assistant_tokens_mask=True,
            )
            assert row[f"{side}_prompt_ids"] + row[f"{side}_ids"] == expected["input_ids"]
            theirs = tokenizer.decode(
                [
                    t
                    for t, m in zip(expected["input_ids"], expected["assistant_masks"], strict=True)
                    if m
                ]
            )
            # This tokenizer spells others' marks out, so that a token may lie across a boundary.
            assert letters(tokenizer.decode(scored(row, side))) == letters(theirs)


def letters(text):
    return "".join(filter(str.isalnum, text))


@pytest.mark.slow
def test_every_published_template_hides_the_context_or_refuses():
    rows, tried = agent_rows(2) + agent_rows(2, tools=False, seed=1), 0
    for template in sorted(trl_template("qwen3").parent.glob("*.jinja"))[::4]:
        try:
            tokenized = transforms.tokenize(read(rows).collect(), SMOL, chat_template=template)
        except PrefdataError:  # It is for images.
            continue
        for row in tokenized.to_pylist():
            text, tried = reference_tokenizer(SMOL).decode(scored(row, "chosen")), tried + 1
            assert not {"TASK", *map(str.upper, WORDS)} & set(text.replace("<", " ").split()), (
                template
            )
    assert tried > 100


def test_a_template_that_rewrites_the_prompt_has_none_of_it_scored():
    """Qwen3 drops earlier reasoning once a user speaks again."""
    call, result = agent_rows(1, seed=3)[0]["chosen"][:2]
    prompt = [user("TASK"), call | {"reasoning_content": "HISTORY"}, result]
    rows = [pair(prompt, [assistant("fox"), user("MORE"), assistant("dog")], [assistant("owl")])]
    (row,) = read(rows).tokenize(SMOL, chat_template=trl_template("qwen3")).collect().to_pylist()
    texts = [reference_tokenizer(SMOL).decode(scored(row, side)) for side in SIDES]
    empty = "<think>\n\n</think>\n\n"
    assert texts == [f"fox<|im_end|>\n{empty}dog<|im_end|>\n", f"{empty}owl<|im_end|>\n"]


def test_what_a_template_cannot_show_is_dropped(toy_tokenizer):
    rows = agent_rows(1, seed=3)
    assert drops(read(rows).tokenize(toy_tokenizer)) == {
        "template_refused": 1
    }  # It prints no calls.
    rows = [pair("Q", [assistant("a"), {"role": "tool", "content": "b"}, assistant("c")])]
    assert drops(read(rows).tokenize(SMOL, chat_template=trl_template("phi3"))) == {
        "template_refused": 1
    }


def test_context_after_the_last_reply_is_left_out_and_counted(toy_tokenizer):
    tokenized = read([pair("Q", [assistant("a"), user("THANKS")], "b")]).tokenize(toy_tokenizer)
    assert tokenized.counts()[1]["changed"] == {"trailing_context_left_out": 1}
    assert (
        reference_tokenizer(toy_tokenizer).decode(tokenized.collect()["chosen_ids"][0].as_py())
        == "a<|im_end|>\n"
    )


@pytest.mark.parametrize("eos", ["keep", "drop"])
def test_poet_counts_the_assistants_tokens(toy_tokenizer, tmp_path, eos):
    whole = read(agent_rows(40, tools=False)).tokenize(toy_tokenizer, max_length=90, truncate=True)
    uncut = read(agent_rows(40, tools=False)).tokenize(toy_tokenizer)
    by_id = {row["id"]: row for row in uncut.collect().to_pylist()}
    for row in shard_pairs(uncut.poet(eos=eos).pack().write(tmp_path / "poet")):
        shorter = min(len(scored(by_id[row["id"]], side)) for side in SIDES) - 2 * (eos == "drop")
        for side in SIDES:
            assert scored(row, side) == scored(by_id[row["id"]], side)[:shorter]
    for row in shard_pairs(whole.pack().write(tmp_path / "truncated")):
        assert row["chosen_ids"][-1] == scored(row, "chosen")[-1]
    assert prefdata.verify(tmp_path / "poet") == prefdata.verify(tmp_path / "truncated") == []


def test_the_audit_counts_only_the_assistant(toy_tokenizer):
    rows = agent_rows(30, tools=False)
    measures = prefdata.inspect(read(rows), tokenizer=toy_tokenizer).figures["measures"]
    said = [m["content"] for row in rows for m in row["chosen"] if m["role"] == "assistant"]
    assert measures["words"]["chosen_total"] == len(" ".join(said).split())
    encode = reference_tokenizer(toy_tokenizer).encode
    assert measures["tokens"]["chosen_total"] == sum(
        len(encode(f"{text}<|im_end|>\n")) for text in said
    )


@pytest.mark.slow
@pytest.mark.usefixtures("small_tasks")
def test_from_the_command_line_to_every_reader(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = agent_rows(60)
    whole = [{"tools": TOOLS} | {side: row["prompt"] + row[side] for side in SIDES} for row in rows]
    write_jsonl(Path("agents.jsonl"), whole)
    prepare = [
        "prepare",
        "agents.jsonl",
        "--tokenizer",
        SMOL,
        "--chat-template",
        str(trl_template("qwen2_5")),
        "--out",
        "shards",
    ]
    assert main(prepare) == 1 and "--responses trajectory" in capsys.readouterr().err
    assert (
        main(
            [
                *prepare,
                "--responses",
                "trajectory",
                "--poet",
                "--rcbt",
                "--eval-fraction",
                "0.3",
                "--sft-fraction",
                "0.2",
            ]
        )
        == 0
    )
    shards = prefdata.open_shards("shards")
    assert shards.manifest["format_version"] == 2 and prefdata.verify("shards") == []

    capsys.readouterr()
    assert main(["show", "shards", "--count", "30"]) == 0
    lines = [line.split("|", 1) for line in capsys.readouterr().out.splitlines() if " | " in line]
    capitals = {
        mark.strip()
        for mark, text in lines
        if set(text.replace("↵", "").split()) & {"FOX", "DOG", "OAK"}
    }
    assert capitals == {"context"}

    assert main(["evalset", "all", "shards", "--out", "sets.parquet"]) == 0
    assert json.loads(pq.read_metadata("sets.parquet").metadata[b"prefdata"])["format_version"] == 2
    plain = [row for row in pq.read_table("sets.parquet").to_pylist() if row["set"] == "plain"]
    assert {row["id"] for row in plain} == {row["id"] for row in shard_pairs(shards, "eval")}

    with pytest.raises(PrefdataError, match="holds trajectories"):
        prefdata.export(shards, format="trl-dpo", out="trl.parquet")
    prefdata.export(shards, format="llamafactory-dpo", out="factory")
    exported = datasets.load_from_disk("factory")
    exported = exported["train"] if isinstance(exported, datasets.DatasetDict) else exported
    for ours, theirs in zip(shard_pairs(shards), exported, strict=True):
        assert [label for label in theirs["chosen_labels"] if label != -100] == scored(
            ours, "chosen"
        )


def test_expressions_and_cleaning_see_the_last_reply():
    same = [assistant("a"), user("B"), assistant("c")]
    pairs = read(
        [pair("Q", same, [assistant("a"), user("X"), assistant("d e")]), pair("R", same, same)]
    ).clean()
    (row,) = (
        pairs.map("UPPER(rejected_text) AS rejected_text", n="rejected_words").collect().to_pylist()
    )
    assert [m["content"] for m in row["rejected"]] == ["a", "X", "D E"] and row["n"] == 3
    assert drops(pairs) == {"identical_responses": 1}


def test_stored_shards_of_version_2_open_whole():
    folder = Path(__file__).parents[1] / "shards/version_2"
    expected = json.loads((folder / "expected.json").read_text())
    shards = prefdata.open_shards(folder / "shards", checksums=True)
    assert {split: shard_pairs(shards, split) for split in expected} == expected
    assert any(row["chosen_context"] for row in expected["train"])
    assert prefdata.verify(folder / "shards") == []


def test_an_empty_think_block_spares_no_earlier_turn():
    rows = [pair("Q", [assistant("fox " * 20), user("MORE"), assistant("dog")], "owl owl")]
    cut = read(rows).tokenize(SMOL, chat_template=trl_template("qwen3")).poet(within="answer")
    (row,) = cut.collect().to_pylist()
    assert len(scored(row, "chosen")) == len(scored(row, "rejected"))


def test_rated_rollouts_are_paired_by_their_opening():
    rows = agent_rows(3)
    rated = [
        {"messages": r["prompt"] + r[side], "reward": -n, "tools": TOOLS}
        for r in rows
        for n, side in enumerate(SIDES)
    ]
    with pytest.raises(PrefdataError, match='"response": "NAME", "prompt": ""'):
        read(rated).collect()
    columns = {"response": "messages", "score": "reward", "prompt": ""}
    paired = prefdata.read(rated, columns=columns, responses="trajectory").collect()
    assert paired["id"] == read(rows).collect()["id"]
