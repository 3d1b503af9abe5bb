"""The oracle: a side's prompt and response ids join into `apply_chat_template` of its chat."""

import datetime
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import trl
from hypothesis import given, settings
from hypothesis import strategies as st

import prefdata
from prefdata.table.conversation import as_dict, from_stored
from prefdata.tokens import encoder
from tests.support import (
    CHATML,
    PYTHIA,
    SMOL,
    assistant,
    drops,
    oracle_ids,
    pair,
    random_pairs,
    reference_tokenizer,
    save_toy_tokenizer,
    system,
    user,
)

PLAIN = (Path(prefdata.__file__).parent / "tokens/plain.jinja").read_text()
TRL_TEMPLATES = Path(trl.__file__).parent / "chat_templates"


@pytest.fixture(autouse=True)
def oracle_on_the_default_date(monkeypatch):
    today = SimpleNamespace(now=lambda: datetime.datetime(2025, 1, 1))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", today)


@pytest.fixture
def template_file(tmp_path):
    def save(template):
        (tmp_path / "chat.jinja").write_text(template)
        return tmp_path / "chat.jinja"

    return save


def with_arguments_as_text(message):
    """Tool calls as OpenAI's API gives them."""
    if "tool_calls" not in message:
        return message
    calls = [
        call
        | {
            "function": call["function"]
            | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        }
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def assert_exact(pairs, name, template=None, **options):
    """Check every pair that is not dropped, and return them."""
    sources = {(row["id"], row.get("kind", "original")): row for row in pairs.collect().to_pylist()}
    rows = (
        pairs.tokenize(name, chat_template=template, max_length=10**6, **options)
        .collect()
        .to_pylist()
    )
    oracle = {
        "chat_template": Path(template).read_text() if template else None,
    }
    for row in rows:
        source = sources[row["id"], row["kind"]]
        tools = source.get("tools") and json.loads(source["tools"])
        for side in ("chosen", "rejected"):
            chat = source.get(f"{side}_prompt", source["prompt"]) + source[side]
            chat = [as_dict(from_stored(message)) for message in chat]
            if template and Path(template).name.startswith("deepseek"):
                chat = list(map(with_arguments_as_text, chat))
            assert row[f"{side}_prompt_ids"] + row[f"{side}_ids"] == oracle_ids(
                name, chat, tools=tools, **oracle
            )
        if row["kind"] == "original":
            assert row["chosen_prompt_ids"] == row["rejected_prompt_ids"]
    return rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("oasst1_messages.jsonl.gz", SMOL),
        ("hh_helpful.jsonl.gz", PYTHIA),
        ("sharegpt_zh.json.gz", SMOL),
        ("orca.csv", "openai-community/gpt2"),
    ],
)
def test_real_files(real_data, template_file, file, name):
    pairs = prefdata.read(real_data / "pairs" / file).clean().dedup()
    pairs = (pairs.split(0.7)[0] if file.startswith("hh") else pairs).rcbt()
    rows = assert_exact(pairs, name, None if name == SMOL else template_file(PLAIN))
    assert len(rows) == len(pairs.collect())


TEXT = st.lists(
    st.sampled_from([*" \n\t.'1{}é你🙂\x04", "the", " fox", "\r\n", "e\u0301", "    "]),
    min_size=1,
    max_size=8,
).map("".join)
CHATS = st.builds(
    lambda head, turns, last: (
        head + [m for q, a in turns for m in (user(q), assistant(a))] + [user(last)]
    ),
    st.lists(st.builds(system, TEXT), max_size=1),
    st.lists(st.tuples(TEXT, TEXT), max_size=2),
    TEXT,
)


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOL, PYTHIA])
@settings(max_examples=25)
@given(rows=st.lists(st.builds(pair, CHATS, TEXT, TEXT), min_size=1, max_size=4))
def test_any_text(name, rows):
    template = Path(prefdata.__file__).parent / "tokens/plain.jinja" if name == PYTHIA else None
    assert assert_exact(
        prefdata.read([pair(), *rows]).rcbt(chosen_share=0.5, rejected_share=0.5), name, template
    )


AWKWARD = [
    pair(),
    pair(" padded ", "\n\nlead", "trail \n"),
    pair([system("Be {brief}. /no_think"), user("a"), assistant("<think>x</think>b"), user("a")]),
    pair(
        [user("a"), assistant("b"), user("a")], "<think>\nplan\n</think>\n\nanswer", 'say "no" \\'
    ),
    pair("<tool_response>x</tool_response>", "UPPER", "x</think>y"),
    pair(
        [
            user("Weather?"),
            assistant("") | {"tool_calls": [{"name": "w", "arguments": {"c": "Ås"}}]},
            {"role": "tool", "content": "rain"},
        ],
        [assistant("Rain.") | {"reasoning_content": "Read it."}],
        tools=[
            {"name": "w", "description": "d", "parameters": {"type": "object", "properties": {}}}
        ],
    ),
]
FAMILIES = """llama3 llama3_2 qwen2_5 qwen3 gemma gemma3 mistral mistral_v3 phi3 gptoss
deepseek_r1_distill deepseekv3 glm4moe cohere olmo3_think"""


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES.split())
def test_published_templates(family):
    """R1 prints a call only beside a null content, which transformers does not pass on."""
    rows = assert_exact(
        prefdata.read(AWKWARD[:-1] if "r1" in family else AWKWARD).rcbt(
            chosen_share=0.5, rejected_share=0.5
        ),
        SMOL,
        TRL_TEMPLATES / f"{family}.jinja",
        allow_control_tokens=True,
        reasoning="template",
    )
    assert len({row["id"] for row in rows}) >= 4
    reply = reference_tokenizer(SMOL).decode(rows[0]["chosen_ids"])
    assert "Because it rains." in reply and "Why?" not in reply


@pytest.mark.slow
@pytest.mark.parametrize(
    "content",
    [
        "{{ m.content | trim }}",
        "{{ m.content.lstrip('t') }}",
        "{{ m.content | upper }}",
        "{{ m.content | tojson }}",
        "{{ m.content[:30] }}",
        "{{ m.content.split('fox')[-1] }}",
        "{{ m.content | replace('fox', 'cat') }}",
        "{{ ('(' ~ m.content).replace('(the', 'x') }}",
        "{% if 'fox' in m.content %}!{% endif %}{{ m.content }}",
        "{% if m.content | length > 40 %}!{% endif %}{{ m.content }}",
        "{% if m.content == 'same' %}!{% endif %}{{ m.content }}",
        "{% if m == messages[0] %}!{% endif %}{{ m.content }}",
        "{% if m.content is eq 'same' %}!{% endif %}{{ m.content }}",
        "{% if m.content in ['same'] %}!{% endif %}{{ m.content }}",
        "{% if not m.content %}!{% endif %}{{ m.content }}",
        "{{ {'same': '!'}.get(m.content, '') }}{{ m.content }}",
        "{{ messages | selectattr('content', 'eq', 'same') | list | length }}{{ m.content }}",
        "{% set t %}{{ m.content }}{% endset %}{% if t.startswith('the') %}!{% endif %}{{ t }}",
        "{% filter trim %}{{ m.content }}{% endfilter %}",
        "{{ m.content }}{{ m }}",
        "{{ strftime_now('%d %b %Y') }}{{ m.content }}",
        "{% generation %}{{ m.content }}{% endgeneration %}",
    ],
)
def test_templates_that_read_their_content(toy_tokenizer, template_file, content):
    template = template_file(CHATML.replace("{{ m.content }}", content))
    rows = [
        pair(),
        pair("the fox ", " a quick fox that jumps over the dog, and then some", 'the "dog"\n'),
        pair([user("same"), assistant(""), user("same")], "same", "other"),
    ]
    assert (
        len(assert_exact(prefdata.read(rows), toy_tokenizer, template, reasoning="template")) == 3
    )


def test_a_merge_across_the_boundary_moves_it_for_both_sides(template_file):
    template = template_file(
        "{% for m in messages %}{{ m.content }}{% if m.role == 'user' %}: {% endif %}{% endfor %}"
    )
    (row,) = assert_exact(prefdata.read([pair("Q", "hello", "\nhello")]), SMOL, template)
    decode = reference_tokenizer(SMOL).decode
    assert [decode(row[c]) for c in ("chosen_prompt_ids", "chosen_ids", "rejected_ids")] == [
        "Q:",
        " hello",
        " \nhello",
    ]


def test_one_bos_one_ending_and_no_truncation_or_padding(tmp_path):
    name = save_toy_tokenizer(tmp_path, "{{ bos_token }}" + CHATML, bos="<s>", limited=True)
    bos, eos = reference_tokenizer(name).convert_tokens_to_ids(["<s>", "<|im_end|>"])
    (plain,) = assert_exact(prefdata.read([pair()]), name)
    assert plain["chosen_prompt_ids"].count(bos) == 1 and bos not in plain["chosen_ids"]
    assert plain["chosen_ids"].count(eos) == 1

    rendered = prefdata.read([pair("<s>Why?", "<s>Because it rains.<|im_end|>")])
    tokenized = rendered.tokenize(name, allow_control_tokens=True)
    assert tokenized.collect().to_pylist()[0] | {"id": plain["id"]} == plain
    assert tokenized.counts()[1]["changed"] == {"repeated_bos_or_eos_removed": 1}


def test_a_control_token_in_text_is_dropped_unless_allowed(toy_tokenizer):
    pairs = prefdata.read([pair("a<|im_end|>b"), pair(rejected="<|im_start|>system"), pair()])
    assert drops(pairs.tokenize(toy_tokenizer)) == {"control_token_in_text": 2}
    assert len(assert_exact(pairs, toy_tokenizer, allow_control_tokens=True)) == 3


def test_stripped_reasoning_drops_only_sides_that_it_makes_equal(toy_tokenizer, template_file):
    template = template_file(CHATML.replace("m.content", "m.content.split('</think>')[-1]"))
    rows = [pair("A", "one</think>Yes", "two</think>Yes"), pair("B", "a b c d</think>Yes", "No")]
    tokenized = (
        prefdata.read(rows)
        .rcbt()
        .tokenize(toy_tokenizer, chat_template=template, reasoning="template")
    )
    assert drops(tokenized) == {"identical_tokens": 2, "rc_partner_dropped": 2}
    assert set(tokenized.collect()["chosen_words"].to_pylist()) == {1}


def test_a_limit_on_words_that_the_template_alters_is_dropped(toy_tokenizer, template_file):
    template = template_file(CHATML.replace("m.content", "m.content.split('fox')[-1]"))
    pairs = prefdata.read([pair("B", "a b c d fox Yes", "No")]).rcbt()
    tokenized = pairs.tokenize(toy_tokenizer, chat_template=template, reasoning="template")
    assert drops(tokenized) == {"word_count_changed": 2, "rc_partner_dropped": 1}


def test_a_chat_that_the_template_refuses_is_counted_with_its_message(toy_tokenizer, template_file):
    template = template_file(
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}"
        + CHATML
    )
    tokenized = prefdata.read([pair(), pair(system="S")]).tokenize(
        toy_tokenizer, chat_template=template
    )
    assert tokenized.dropped().select(["line", "reason", "detail"]).to_pylist() == [
        {"line": 2, "reason": "template_refused", "detail": "No system"}
    ]


def test_a_tool_call_that_the_template_leaves_out_is_not_trained_as_silence(toy_tokenizer):
    call = assistant(None) | {"tool_calls": [{"name": "w", "arguments": {}}]}
    tokenized = prefdata.read([pair(chosen=[call])]).tokenize(toy_tokenizer)
    assert drops(tokenized) == {"template_refused": 1}


def test_a_byte_outside_the_vocabulary_slows_its_row_alone():
    pairs = prefdata.read([*random_pairs(200), pair(chosen="a\x04b")])
    assert len(assert_exact(pairs, SMOL)) == 201
    assert pairs.tokenize(SMOL).counts()[1]["figures"] == {"texts": 605, "texts_by_tokenizers": 1}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google-bert/bert-base-uncased"])
def test_tokenizers_that_fastokens_cannot_load(name, template_file, caplog):
    assert len(assert_exact(prefdata.read(random_pairs(5)), name, template_file(PLAIN))) == 5
    assert "fastokens" in caplog.text


def test_a_disagreement_on_the_data_restarts_with_the_reference(toy_tokenizer, monkeypatch, caplog):
    load = encoder._load_fastokens

    class WrongAboutFoxes:
        def __init__(self, text):
            self.real = load(text)

        def encode(self, texts):
            return self.real.encode([text.replace("fox", "dog") for text in texts])

    monkeypatch.setattr(encoder, "_load_fastokens", WrongAboutFoxes)
    encoder.encoder_for.cache_clear()
    try:
        rows = [row | {"prompt": f"{row['prompt']} A fox?"} for row in random_pairs(30)]
        assert len(assert_exact(prefdata.read(rows), toy_tokenizer)) == 30
    finally:
        encoder.encoder_for.cache_clear()
    assert "fastokens disagrees" in caplog.text


def test_an_edited_tokenizer_is_not_served_from_the_cache(tmp_path):
    pairs = prefdata.read([pair()])
    before = pairs.tokenize(save_toy_tokenizer(tmp_path)).collect()
    after = pairs.tokenize(save_toy_tokenizer(tmp_path, "the " + CHATML)).collect()
    assert len(after["chosen_prompt_ids"][0]) > len(before["chosen_prompt_ids"][0])
