"""Text that is filled into a template's output must be what transformers' own Jinja gives."""

import datetime
import functools
import json
import random
from types import SimpleNamespace

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

import prefdata
from prefdata.table.conversation import Message
from prefdata.tokens.renderer import Extras, Renderer, TemplateRefusal
from prefdata.tokens.template import TEMPLATE_DATE, ChatTemplate
from tests.support import CHATML, pair, random_pairs, trl_template

TEMPLATES = sorted(path.stem for path in trl_template("any").parent.glob("*.jinja"))
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "d", "parameters": {}}}]
FORMS = ("{}", " {}\n", "<think>\n{}\n</think>\n\n{}", "{}\n</think>{} ", "<think>{}", "")
PIECES = [
    *("a", "b", "ab", "x y", "{0}", "\n", '"', "\\", "<", ">", "/", "think", "<think>", "</think>"),
    *("<tool_response>", "</tool_response>", "<channel|>", "<|channel>", "[THINK]", "/no_think"),
    '\ue000"prefdataslot0"\ue001',
]


@pytest.fixture(autouse=True)
def oracle_on_the_default_date(monkeypatch):
    today = SimpleNamespace(now=lambda: datetime.datetime.fromisoformat(TEMPLATE_DATE))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", today)


@functools.lru_cache(1)
def renderer_of(text):
    return Renderer(ChatTemplate("chat", text, None, TEMPLATE_DATE, tuple(SPECIAL.items()), ()))


def assert_as_in_transformers(text, chat, tools, asks):
    renderer = renderer_of(text)
    try:
        (expected,), _ = render_jinja_template(
            [list(map(renderer._as_dict, chat))],
            tools=tools,
            chat_template=text,
            add_generation_prompt=asks,
            **SPECIAL,
        )
    except Exception:
        expected = None
    try:
        extras = Extras(json.dumps(tools) if tools else None)
        actual = renderer.render(chat, extras, add_generation_prompt=asks)
    except TemplateRefusal:
        actual = None
    assert actual == expected, chat


def agreeing_renderings(text, pieces, shapes, seed=0):
    """Render chats of a few shapes, again and again with other prose. Return the share spliced."""
    renderer, rng, count = renderer_of(text), random.Random(seed), 0
    runs = renderer.runs

    def prose():
        return "".join(rng.choices(pieces, k=rng.randint(1, 3))) if rng.random() < 0.3 else "Hi"

    for _ in range(shapes):
        roles = ["system"] * rng.randint(0, 1) + ["user", "assistant"] * rng.randint(1, 2)
        asks, has_field, has_tools = (rng.random() < 0.3 for _ in range(3))
        forms = [(role, rng.choice(FORMS[: 2 if role != "assistant" else None])) for role in roles]
        for _ in range(8):
            chat = tuple(
                Message(
                    role,
                    form.format(prose(), prose()),
                    (("reasoning_content", prose()),) * (has_field and role == "assistant"),
                )
                for role, form in forms[: -1 if asks else None]
            )
            assert_as_in_transformers(text, chat, TOOLS if has_tools else None, asks)
            count += 1
    return 1 - (renderer.runs - runs) / count


def agreeing_calls(text, pieces, *, others=(1,), count=24, seed=0):
    """Likewise, for chats whose calls all differ. With several `others`, so do their tools."""
    renderer, rng = renderer_of(text), random.Random(seed)
    runs = renderer.runs

    def word():
        return f"w{rng.getrandbits(32):08x}" + rng.choice(pieces) * (rng.random() < 0.1)

    for number in range(count):
        other = rng.choice(others)
        arguments = {"query": word(), f"k{other}": other, "more": {"of": [word()]}}
        call = {"id": word(), "type": "function", "function": {"name": "f", "arguments": arguments}}
        chat = (
            Message("user", word()),
            Message("assistant", "", (("tool_calls", json.dumps([call])),)),
            Message("tool", word(), (("tool_call_id", call["id"]),)),
        )
        tools = [{"type": "function", "function": TOOLS[0]["function"] | {"name": f"f{other}"}}]
        assert_as_in_transformers(text, chat[: 2 + number % 2], tools, bool(number % 2))
    return 1 - (renderer.runs - runs) / count


@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
def test_every_template_that_trl_ships(part):
    for name in TEMPLATES[part::4]:
        text = trl_template(name).read_text()
        try:
            renderer = renderer_of(text)
        except prefdata.PrefdataError:  # It takes only lists of parts, as for images.
            assert name.startswith(("idefics", "llava", "smolvlm")), name
            continue
        assert renderer.splice(("user",), None), name
        assert agreeing_renderings(text, PIECES, shapes=6, seed=name) > 0, name
        for others in ((1,), range(-2, 99)):
            agreeing_calls(text, [*PIECES, "\0", " ", "é"], others=others, seed=name)


@pytest.mark.parametrize(
    ("name", "others"), [("qwen3", range(999)), ("llama3_1", range(999)), ("qwen3_6", (1,))]
)
def test_calls_that_all_differ_are_filled_in(name, others):
    assert agreeing_calls(trl_template(name).read_text(), ["é"], others=others, count=100) > 0.8


@pytest.mark.parametrize(
    "written",
    [
        "{{ a }}{{ a | string | length }}",
        "{{ a is sequence }}{{ a is iterable }}{{ a is mapping }}",
        "{{ a.query }}{{ a.get('k1') }}{{ 'k1' in a }}",
        "{{ a | tojson(indent=2, sort_keys=true) }}{{ a | tojson | tojson(ensure_ascii=true) }}",
        "{{ (a | tojson)[1:] }}{{ 'k1' in a | tojson }}",
        "{{ [a, m.role, '<' ~ c.id ~ '>'] | tojson }}{{ c.id | upper | tojson }}",
        "{{ [c.id, 1] | string | tojson }}",
    ],
)
def test_templates_that_look_into_a_call(written):
    calls = "{% for c in m.tool_calls or [] %}{% set a = c.function.arguments %}"
    text = CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls + written + "{% endfor %}")
    for others in ((1,), (0, 1, 2, True)):
        assert agreeing_calls(text, PIECES, others=others) >= 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "content",
    [
        "{{ ('a' ~ m.content ~ 'b').replace('ab', '!') }}",
        "{{ (m.content ~ m.content).split('ba') | join('|') }}",
        "{{ (m.content ~ 'x' ~ m.content).count('axb') }}",
        "{{ m.content.startswith((' a', 'b')) }}{{ m.content.endswith('a\n') }}",
        "{{ ('a' ~ m.content).removeprefix('ab') }}{{ (m.content ~ 'b').removesuffix('ab') }}",
        "{{ m.content == 'ab' }}{{ 'a' == m.content }}{{ m.content != '' }}",
        "{{ m.content | length > 0 }}{{ m.content | trim | length == 1 }}",
        "{{ m.content[1:] }}{{ m.content[:-1] }}",
        "{{ m.content.find('a') }}{{ m.content.find('</think>') }}",
        "{{ [m.content, 'a'] | join('b') }}{{ 'ab' in [m.content, 'b'] | join }}",
        "{{ 'a' in [m] | join }}{{ '\"' in m.content }}",
        "{{ m.content.partition('b')[2].strip('\n') }}",
    ],
)
def test_templates_that_search_measure_and_join(content):
    text = CHATML.replace("{{ m.content }}", "{{ m.content }}" + content)
    assert agreeing_renderings(text, ["a", "b", "a", "b", "x", " ", '"'], shapes=60) >= 0


def test_a_template_that_must_run_for_each_chat_says_why_once(
    toy_tokenizer, tmp_path, warned, monkeypatch, small_tasks
):
    monkeypatch.setattr("prefdata.tokens.columns._FEW_RUNS", 10)
    pairs, template = prefdata.read(random_pairs(200)), tmp_path / "chat.jinja"
    template.write_text(CHATML.replace("m.content", "m.content | upper"))
    pairs.tokenize(toy_tokenizer, chat_template=template).collect()
    (notice,) = [text for text in warned if "slower" in text]
    assert "applies `upper` to the messages' text" in notice

    reasoned = [pair(f"Q{n}", f"<think>\n{n}\n</think>\n\nYes\n", f" No {n}") for n in range(200)]
    prefdata.read(reasoned).tokenize(toy_tokenizer, chat_template=trl_template("qwen3")).collect()
    assert [text for text in warned if "slower" in text] == [notice]
