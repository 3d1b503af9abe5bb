"""`--chat-template none`, and text that has been through a template already."""

import pytest

import prefdata
from prefdata.cli import main
from tests.support import (
    PYTHIA,
    SMOL,
    assistant,
    drops,
    oracle_ids,
    pair,
    random_pairs,
    reference_tokenizer,
    save_toy_tokenizer,
    shard_pairs,
    user,
    write_jsonl,
)


def rendered(row):
    apply = reference_tokenizer(SMOL).apply_chat_template
    prompt = apply([user(row["prompt"])], tokenize=False, add_generation_prompt=True)
    return pair(prompt, *(f"{row[side]}<|im_end|>\n" for side in ("chosen", "rejected")))


@pytest.mark.slow
@pytest.mark.parametrize("eos", ["keep", "drop"])
def test_rendered_text_gives_the_ids_of_its_chat(eos, warned, tmp_path):
    rows, columns = (
        random_pairs(20),
        ["chosen_prompt_ids", "chosen_ids", "rejected_ids", "chosen_ending_length"],
    )
    cut = (
        prefdata.read(list(map(rendered, rows))).tokenize(SMOL, chat_template="none").poet(eos=eos)
    )
    expected = prefdata.read(rows).tokenize(SMOL).poet(eos=eos)
    assert cut.collect().select(columns) == expected.collect().select(columns) and not warned
    shards = cut.pack().write(tmp_path / "shards")
    assert shards.manifest["tokenizer"]["reply_ending"] == "<|im_end|>\n"
    assert prefdata.verify(tmp_path / "shards") == []


@pytest.mark.slow
def test_a_completion_is_taken_as_it_is(warned):
    rows = [pair("\n\nHuman: The capital of Peru?\n\nAssistant:", " Lima. ", " Cusco.\n")]
    encode = reference_tokenizer(PYTHIA).encode
    (row,) = prefdata.read(rows).tokenize(PYTHIA, chat_template="none").collect().to_pylist()
    assert row["chosen_prompt_ids"] == encode(rows[0]["prompt"]) and row["chosen_ids"] == encode(
        " Lima. "
    )
    (warning,) = warned
    assert "1 pairs have no ending" in warning

    ended = prefdata.read(rows).tokenize(
        PYTHIA, chat_template="none", chat_template_kwargs={"ending": "<|endoftext|>"}
    )
    (row,) = ended.collect().to_pylist()
    assert row["chosen_ids"] == encode(" Lima. <|endoftext|>") and row["chosen_ending_length"] == 1
    assert len(warned) == 1


def test_a_prompt_that_ends_in_a_space_is_reported(warned):
    prefdata.read([pair("It is ", "Lima", "Cusco")]).tokenize(
        PYTHIA, chat_template="none"
    ).collect()
    assert any("join the reply's first token" in warning for warning in warned)


@pytest.mark.parametrize("prompt", ["the fox", "<s>the fox"])
def test_the_tokenizers_bos_comes_once(tmp_path, prompt):
    name = save_toy_tokenizer(tmp_path / "bos", bos="<s>")
    table = (
        prefdata.read([pair(prompt, " jumps", " watch")])
        .tokenize(name, chat_template="none")
        .collect()
    )
    assert table["chosen_prompt_ids"][0].as_py() == reference_tokenizer(name).encode("the fox")


def test_a_chat_is_not_glued_together(toy_tokenizer):
    rows = [pair(), pair([user("a"), assistant("b"), user("c")])]
    assert drops(prefdata.read(rows).tokenize(toy_tokenizer, chat_template="none")) == {
        "template_refused": 1
    }


@pytest.mark.parametrize(
    "prompt",
    [
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n",
        "<s>[INST] Hi [/INST]",
        "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>",
        "<bos><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n",
        "<|user|>\nHi</s>\n<|assistant|>\n",
    ],
)
def test_rendered_text_is_recognised_and_the_remedy_works(toy_tokenizer, tmp_path, capsys, prompt):
    data = str(write_jsonl(tmp_path / "pairs.jsonl", [pair(prompt)]))
    command = [
        "prepare",
        data,
        "--tokenizer",
        toy_tokenizer,
        "--eval-fraction",
        "0",
        "--out",
        str(tmp_path / "out"),
    ]
    assert main(command) == 1
    error = capsys.readouterr().err
    assert "--chat-template none" in error and "--allow-control-tokens" not in error
    assert 'chat_template="none"' in " ".join(prefdata.inspect(data).figures["advice"])

    assert main([*command, "--chat-template", "none", "--rcbt"]) == 0
    (row,) = shard_pairs(prefdata.open_shards(tmp_path / "out"))  # No instruction can go into it.
    assert (
        reference_tokenizer(toy_tokenizer).decode(row["chosen_prompt_ids"] + row["chosen_ids"])
        == prompt + pair()["chosen"]
    )


def test_a_question_about_templates_is_not_rendered_text(toy_tokenizer):
    question = "What does [INST] mean?"
    (row,) = prefdata.read([pair(question)]).tokenize(toy_tokenizer).collect().to_pylist()
    assert row["chosen_prompt_ids"] == oracle_ids(
        toy_tokenizer, [user(question)], add_generation_prompt=True
    )
