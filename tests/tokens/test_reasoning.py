"""Reasoning and template arguments, with published templates. The oracle is transformers."""

import json

import pyarrow as pa
import pytest

import prefdata
from prefdata import PrefdataError
from prefdata.cli import main
from prefdata.tokens.renderer import Extras
from prefdata.tokens.rows import ChatEncoder
from tests.support import (
    drops,
    oracle_ids,
    pair,
    reasoning_pairs,
    reference_tokenizer,
    shard_pairs,
    thinking,
    trl_template,
    user,
    write_jsonl,
)

SMOL = "HuggingFaceTB/SmolLM3-3B"  # Its tokenizer has think tags, and splits space as Qwen's does.
NO_THINKING = {"enable_thinking": False}
EMPTY_BLOCK = "<think>\n\n</think>\n\n"


def decode(ids):
    return reference_tokenizer(SMOL).decode(ids)


def tokenized(rows, family, **settings):
    return prefdata.read(rows).tokenize(SMOL, chat_template=trl_template(family), **settings)


def first(pipeline):
    return pipeline.collect().to_pylist()[0]


def long_and_short(form):
    return [
        pair(
            "Why?",
            thinking("Let me see. " * 9 + "Clouds.", "It rains.", form),
            thinking("Guess.", "The owl is old and wise.", form),
        )
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "form"),
    [
        ("deepseek_r1_distill", "inline"),
        ("deepseek_r1_distill", "field"),
        ("smollm2", "field"),
        ("llama3_1", "field"),
    ],
)
def test_reasoning_that_a_template_would_lose_is_kept(warned, family, form):
    as_it_is = tokenized(long_and_short(form), family, reasoning="template")
    row = first(as_it_is)
    assert "Clouds" not in decode(row["chosen_ids"]) and row["chosen_words"] == 2
    assert as_it_is.counts()[1]["figures"]["lost_reasoning"] == 2

    warned.clear()
    row = first(tokenized(long_and_short(form), family))
    assert row == first(tokenized(long_and_short(form), family, reasoning="keep"))
    chat = decode(row["chosen_prompt_ids"] + row["chosen_ids"])
    asked = oracle_ids(
        SMOL,
        [user("Why?")],
        chat_template=trl_template(family).read_text(),
        add_generation_prompt=True,
        date_string="26 Jul 2024",
    )
    assert chat.startswith(decode(asked)) and chat.count("<think>") == 1
    assert "Clouds.\n</think>\n\nIt rains." in chat and row["chosen_words"] == 30 and not warned


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "gptoss", "glm4moe", "qwen3_5_think"])
def test_kept_reasoning_gives_the_templates_own_form(family, warned):
    expected = first(tokenized(long_and_short("field"), family))
    for form in ("inline", "prefilled", "mistral"):
        row = first(tokenized(long_and_short(form), family, reasoning="keep"))
        assert row["chosen_ids"] == expected["chosen_ids"]
    assert first(tokenized(long_and_short("inline"), family))["chosen_ids"] == row["chosen_ids"]
    assert (
        decode(row["chosen_ids"][row["chosen_answer_start"] :]).lstrip(">").startswith("It rains.")
    )
    # GLM's template closes a turn only by opening the next.
    assert all(family == "glm4moe" and "have no ending" in each for each in warned)


def test_dropped_reasoning_is_no_surprise(warned):
    row = first(tokenized(long_and_short("inline"), "smollm2", reasoning="drop"))
    assert decode(row["chosen_ids"]) == "It rains.<|im_end|>\n" and row["chosen_words"] == 2
    assert not warned


@pytest.mark.parametrize(
    ("family", "form"), [("qwen3", "field"), ("smollm2", "inline"), ("gptoss", "field")]
)
def test_poet_spares_the_reasoning_and_so_leaves_an_answer(warned, family, form):
    whole = tokenized(long_and_short(form), family)
    assert "It rains" not in decode(first(whole.poet(within="response"))["chosen_ids"])

    row, uncut = first(whole.poet()), first(whole)
    assert row["chosen_ids"] == uncut["chosen_ids"] and not warned
    answers = [row[f"{s}_ids"][row[f"{s}_answer_start"] :] for s in ("chosen", "rejected")]
    assert len(answers[0]) == len(answers[1]) and "The owl" in decode(answers[1])
    assert "Guess." in decode(row["rejected_ids"]) and "Guess" not in decode(answers[1])


def test_poet_within_answers_drops_a_reply_with_none():
    rows = [pair(chosen=thinking("Hm.", "Yes."), rejected="<think>Hm, hm, hm")]
    assert drops(tokenized(rows, "smollm2").poet(within="answer")) == {"no_answer": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "form"),
    [
        ("qwen3", "inline"),
        ("gptoss", "field"),
        ("qwen3_5_think", "field"),
        ("smollm2", "mistral"),
        ("deepseek_r1_distill", "inline"),
    ],
)
@pytest.mark.parametrize("eos", ["keep", "drop"])
def test_shards_with_reasoning_and_limits_are_sound(tmp_path, family, form, eos):
    pairs = prefdata.read(reasoning_pairs(20, form)).rcbt().lift()
    cut = pairs.tokenize(SMOL, chat_template=trl_template(family)).poet(within="answer", eos=eos)
    shards = cut.pack().write(tmp_path / "shards")
    assert len(shard_pairs(shards)) == len(pairs.collect())
    assert prefdata.verify(tmp_path / "shards") == []


@pytest.mark.parametrize("settings", [{}, {"chat_template_kwargs": NO_THINKING}])
def test_an_empty_block_is_in_the_prompt_as_with_thinking_off(warned, settings):
    row = first(tokenized([pair()], "qwen3", **settings))
    options = {"chat_template": trl_template("qwen3").read_text(), "add_generation_prompt": True}
    assert row["chosen_prompt_ids"] == oracle_ids(SMOL, [user("Why?")], **options, **NO_THINKING)
    assert decode(row["chosen_ids"]) == "Because it rains.<|im_end|>\n" and not warned


@pytest.mark.slow
def test_an_empty_block_is_scored_where_the_other_side_thinks(warned):
    row = first(tokenized([pair(chosen=thinking("Hm.", "Yes", "field"))], "qwen3"))
    assert decode(row["chosen_ids"]).startswith("<think>\nHm.")
    assert decode(row["rejected_ids"]).startswith(EMPTY_BLOCK)
    (warning,) = warned
    assert warning.startswith("1 replies have no reasoning")


def test_a_reply_that_the_template_keeps_whole_is_not_rewritten():
    reply = "<thinking>Hm.</thinking> Yes"
    assert decode(first(tokenized([pair(chosen=reply)], "smollm2"))["chosen_ids"]).startswith(reply)


@pytest.mark.parametrize("family", ["qwen3", "deepseek_r1_distill"])
@pytest.mark.parametrize("thought", ["", "<think>\n" + "Let me see. " * 20 + "\n</think>\n\n"])
def test_an_answer_that_mentions_the_tag_stays_whole(family, thought):
    answer = "End it with `</think>` and go on."
    reply = decode(first(tokenized([pair(chosen=thought + answer)], family))["chosen_ids"])
    assert answer in reply and reply.count("Let me see.") == thought.count("Let me see.")


def test_a_reply_that_would_lose_text_is_not_trained_on_and_can_be_scored():
    row = pair(chosen=calling("a", text="Let me look."))
    assert drops(tokenized([row], "llama3_1")) == {"template_refused": 1}
    (row,) = prefdata.read([row]).collect().to_pylist()
    terms = {"chat_template": trl_template("llama3_1").read_text(), "template_date": "2025-01-01"}
    encoder = ChatEncoder(reference_tokenizer(SMOL), terms)
    assert encoder.chats([(row["prompt"], row["chosen"])], Extras())[0].body
    assert encoder.doubts["text_altered"] == 1


def test_fine_tuning_scores_an_empty_block(tmp_path):
    train, _ = prefdata.read([pair(f"Q{n}") for n in range(9)]).split(0, sft=0.5)
    shards = train.tokenize(SMOL, chat_template=trl_template("qwen3")).pack().write(tmp_path)
    for split, is_scored in (("sft", True), ("train", False)):
        assert (
            decode(shard_pairs(shards, split)[0]["chosen_ids"]).startswith(EMPTY_BLOCK) == is_scored
        )


def test_a_bias_in_reasoning_that_poet_leaves_is_reported_and_the_remedy_removes_it(warned):
    lengths = [(9, 2)] * 60 + [(2, 9)] * 10
    sides = [
        [thinking("hm " * n, answer) for n, answer in zip(own, "AB", strict=True)]
        for own in lengths
    ]
    pairs = prefdata.read([pair(f"Q{n}", *each) for n, each in enumerate(sides)])
    assert len(pairs.balance().tokenize(SMOL).poet()) == 20 and not any(
        "stays" in w for w in warned
    )
    pairs.tokenize(SMOL).poet().collect()
    assert "longer in 60 pairs and shorter in 10, so that bias stays. Add balance()" in warned[-1]


@pytest.mark.parametrize(
    ("rows", "family", "arguments"),
    [([pair()], "deepseek_r1_distill", None), (long_and_short("field"), "qwen3", NO_THINKING)],
)
def test_a_prompt_that_inference_will_not_give_is_reported(warned, rows, family, arguments):
    tokenized(rows, family, chat_template_kwargs=arguments).collect()
    assert any(w.startswith("2 replies follow another prompt") for w in warned)


@pytest.mark.parametrize("stored", [dict, json.dumps])
def test_a_rows_own_arguments_win(stored):
    own = [{"reasoning_effort": "low"}, {"model_identity": "An owl."}, None]
    rows = [pair(f"Q{n}", chat_template_kwargs=each and stored(each)) for n, each in enumerate(own)]
    plain_ids = prefdata.read([pair(f"Q{n}") for n in range(3)]).collect()["id"]
    table = tokenized(rows, "gptoss", chat_template_kwargs={"reasoning_effort": "high"}).collect()
    prompts = list(map(decode, table["chosen_prompt_ids"].to_pylist()))
    assert [prompt.split("Reasoning: ")[1][:3] for prompt in prompts] == ["low", "hig", "hig"]
    assert ["An owl." in prompt for prompt in prompts] == [False, True, False]
    assert table["id"] == plain_ids


def test_arguments_that_nothing_reads_or_could_read(warned):
    rows = [
        pair(chat_template_kwargs={"enable_think": False}),
        pair("Q", chat_template_kwargs="[1]"),
    ]
    assert drops(tokenized(rows, "smollm2", chat_template_kwargs={"colour": 1})) == {
        "template_refused": 1
    }
    assert "`colour`" in warned[0] and warned[-1].startswith("1 rows have chat_template_kwargs")
    for wrong in ("enable_thinking=False", {"messages": []}):
        with pytest.raises(PrefdataError, match="Give a JSON object"):
            tokenized(rows, "qwen3", chat_template_kwargs=wrong)


def test_the_flag_and_the_recipe_give_what_python_does(tmp_path):
    data = write_jsonl(tmp_path / "pairs.jsonl", [pair()])
    (tmp_path / "recipe.toml").write_text("chat_template_kwargs = { enable_thinking = false }")
    common = [
        "prepare",
        str(data),
        "--tokenizer",
        SMOL,
        "--chat-template",
        str(trl_template("qwen3")),
    ]
    common += ["--eval-fraction", "0"]
    ways = {
        "flag": ["--chat-template-kwargs", json.dumps(NO_THINKING)],
        "recipe": ["--recipe", str(tmp_path / "recipe.toml")],
    }
    for name, flags in ways.items():
        assert main([*common, *flags, "--out", str(tmp_path / name)]) == 0
        shards = prefdata.open_shards(tmp_path / name)
        assert decode(shard_pairs(shards)[0]["chosen_prompt_ids"]).endswith(EMPTY_BLOCK)
        assert shards.manifest["tokenizer"]["chat_template_kwargs"] == NO_THINKING
    assert main([*common, "--out", str(tmp_path / "flag")]) == 1  # Another job.


@pytest.mark.parametrize("family", ["deepseek_r1_distill", "deepseekv3"])
def test_deepseek_gets_tool_arguments_as_text(family):
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"name": "w", "arguments": {"city": "Ås"}}],
    }
    row = first(tokenized([pair(chosen=[call])], family))
    assert 'w\n```json\n{"city": "Ås"}\n```' in decode(row["chosen_ids"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [SMOL, "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-14m"]
)
@pytest.mark.parametrize("gap", ["", " ", "\n\n"])
def test_the_answer_starts_where_the_tokenizers_offsets_say(name, gap):
    reply, tokenizer = f"<think>Hm.</think>{gap}(Yes) it is", reference_tokenizer(name)
    row = first(prefdata.read([pair(chosen=reply)]).tokenize(name, chat_template="plain"))
    chat = tokenizer.decode(row["chosen_prompt_ids"] + row["chosen_ids"])
    offsets = tokenizer(chat, add_special_tokens=False, return_offsets_mapping=True)[
        "offset_mapping"
    ]
    before = sum(stop <= chat.index("(Yes)") for _, stop in offsets)
    assert len(row["chosen_prompt_ids"]) + row["chosen_answer_start"] == before


def calling(*names, text=""):
    calls = [{"name": name, "arguments": {"city": "Ås"}} for name in names]
    return [{"role": "assistant", "content": text, "tool_calls": calls}]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "reply"),
    [("gptoss", calling("a", "b")), ("deepseek_r1_distill", calling("a", text="Again."))],
)
def test_a_reply_that_loses_any_call_is_dropped(family, reply):
    assert drops(tokenized([pair(chosen=reply)], family)) == {"template_refused": 1}


def test_text_and_tools_that_a_template_leaves_out_are_reported(warned):
    row = first(
        tokenized(
            [pair(chosen=calling("a", text="Let me look."))], "llama3_1", reasoning="template"
        )
    )
    call_alone = first(tokenized([pair(chosen=calling("a"))], "llama3_1"))
    assert row["chosen_words"] == call_alone["chosen_words"]
    assert warned[0].startswith("1 replies have text that")
    tokenized([pair(tools=[{"name": "a"}])], "smollm2").collect()
    assert warned[1].startswith("2 replies follow tool definitions")


def test_a_bare_call_has_an_empty_block_and_an_answer_too(warned):
    row = first(tokenized([pair(chosen=calling("a"))], "qwen3").poet(within="answer"))
    assert decode(row["chosen_prompt_ids"]).endswith(EMPTY_BLOCK) and not warned
    assert decode(row["chosen_ids"]).startswith("<tool_call>")


def test_truncating_before_the_answer_is_reported(warned):
    tokenized(long_and_short("field"), "qwen3", max_length=35, truncate=True).collect()
    (warning,) = warned
    assert warning.startswith("1 replies are truncated within their reasoning")


@pytest.mark.parametrize(
    ("family", "reply", "settings"),
    [
        ("gptoss", thinking("Hm.", "Yes"), {"reasoning": "template"}),
        ("qwen3", "<think>Hm, hm", {"reasoning": "template"}),
        ("deepseekv3_v6", thinking("Hm.", "Yes"), {}),
    ],
)
def test_reasoning_in_the_wrong_place_is_reported(warned, family, reply, settings):
    tokenized([pair(chosen=reply)], family, **settings).collect()
    assert any(w.startswith("1 replies have their reasoning outside") for w in warned)


def test_a_mention_of_the_tag_stays_in_the_answer():
    reply = thinking("Hm.", "It ends with\n</think>\nalways.", "field")
    row = first(tokenized([pair(chosen=reply)], "smollm2", reasoning="drop"))
    assert decode(row["chosen_ids"]) == reply[0]["content"] + "<|im_end|>\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reasoning", "reply"), [("keep", "Hm.\n</think>\n\nYes"), ("drop", "\n</think>\n\nYes")]
)
def test_a_rendered_prompt_that_opens_the_block(reasoning, reply):
    pairs = prefdata.read([pair("Q<think>\n", "Hm.\n</think>\n\nYes", "So.\n</think>\n\nNo")])
    row = first(pairs.tokenize(SMOL, chat_template="none", reasoning=reasoning))
    assert decode(row["chosen_prompt_ids"] + row["chosen_ids"]) == "Q<think>\n" + reply


def test_arguments_as_pandas_and_arrow_store_them():
    as_map = pa.array([list(NO_THINKING.items())], pa.map_(pa.string(), pa.bool_()))
    for column in (as_map, pa.array([str(NO_THINKING)])):
        table = pa.Table.from_pylist([pair()]).append_column("chat_template_kwargs", column)
        assert decode(first(tokenized(table, "qwen3"))["chosen_prompt_ids"]).endswith(EMPTY_BLOCK)
