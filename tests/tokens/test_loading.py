"""Tokenizers on a mock Hub, and Mistral's."""

# ruff: noqa: F811

import re
import shutil
from importlib import resources
from pathlib import Path

import pytest
import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

import prefdata
from prefdata import PrefdataError, cli
from prefdata.tokens.describe import describe
from tests.mock_hub import TOKEN, hub  # noqa: F401
from tests.support import (
    CHATML,
    assistant,
    pair,
    reference_tokenizer,
    save_toy_tokenizer,
    user,
    write_jsonl,
)


def files_of(folder):
    return {file.name: file.read_text() for file in Path(folder).iterdir()}


def template_of(name):
    return f"load_tokenizer({name!r}, None, '2025-01-01').template.text"


def follow_the_remedy(message, model):
    shutil.copytree(model, "copy")
    exec(re.search(r"`(transformers\..*?)`", message)[1], {"transformers": transformers})


@pytest.mark.slow
def test_a_revision_online_and_offline(hub, toy_tokenizer, tmp_path):
    old = CHATML + "{# old #}"
    hub.add("owner/model", files_of(toy_tokenizer))
    hub.add("owner/model", files_of(save_toy_tokenizer(tmp_path / "old", old)), "v1")
    names = ("owner/model", "owner/model@v1", "owner/model@v2")
    *templates, error = hub.evaluate(*map(template_of, names))
    assert templates == [CHATML, old] and "no such revision" in error
    hub.requests.clear()
    *templates, error = hub.evaluate(*map(template_of, names), HF_HUB_OFFLINE="1")
    assert templates == [CHATML, old] and "not in the cache" in error
    assert not hub.requests


@pytest.mark.slow
def test_a_gated_model(hub, toy_tokenizer):
    hub.add("owner/model", files_of(toy_tokenizer))
    hub.gated.add("owner/model")
    trainers = (
        "__import__('prefdata_train.model').model.load_model('owner/model', 'policy', 'fp32')"
    )
    for error in hub.evaluate(template_of("owner/model"), trainers):
        assert "owner/model is gated" in error and "hf auth login" in error
    assert hub.evaluate(template_of("owner/model"), HF_TOKEN=TOKEN) == [CHATML]


def test_a_folder_has_no_revisions_but_may_have_the_sign_in_its_name(toy_tokenizer, tmp_path):
    pairs = prefdata.read([pair()])
    with pytest.raises(PrefdataError, match="OWNER/MODEL@REVISION"):
        pairs.tokenize(f"{toy_tokenizer}@v1")
    assert len(pairs.tokenize(shutil.copytree(toy_tokenizer, tmp_path / "toy@v1")).collect()) == 1


def test_mistral_common_is_refused_by_name(monkeypatch):
    backend = type("MistralCommonBackend", (), {})
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: backend())
    assert b"through mistral-common" in describe("owner/model", "")


@pytest.mark.slow
def test_the_remedy_for_mistral_common_works(tmp_path, monkeypatch):
    pytest.importorskip("mistral_common", reason="it needs an older numpy than the pinned one")
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    Path("model/config.json").write_text('{"model_type": "mistral"}')
    shutil.copy(resources.files("mistral_common") / "data/tekken_240911.json", "model/tekken.json")
    pairs = prefdata.read([pair("Is 'The' a word?", "Yes, 12345 times.")])
    with pytest.raises(PrefdataError, match="through mistral-common") as refusal:
        pairs.tokenize("model")
    follow_the_remedy(str(refusal.value), "model")
    Path("copy/tekken.json").unlink()
    (row,) = pairs.tokenize("copy").collect().to_pylist()
    theirs = transformers.AutoTokenizer.from_pretrained("model", mode="finetuning")
    chat = [user("Is 'The' a word?"), assistant("Yes, 12345 times.")]
    ids = theirs.apply_chat_template(chat, return_dict=False)
    assert row["chosen_prompt_ids"] + row["chosen_ids"] == ids


@pytest.mark.slow
def test_mistrals_wrong_word_pattern_is_warned_of_until_mended(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    words = [*sorted(alphabet), *(f"w{n}" for n in range(100_000))]  # Fewer are not checked.
    backend = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, []))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r"\p{L}+|\s+"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=CHATML
    )
    made.save_pretrained("model")
    Path("model/config.json").write_text('{"model_type": "mistral"}')
    rows = str(write_jsonl(tmp_path / "rows.jsonl", [pair()]))

    def said(name):
        capsys.readouterr()
        assert cli.main(["inspect", rows, "--tokenizer", name]) == 0
        return capsys.readouterr().err

    follow_the_remedy(said("model"), "model")
    assert "Mistral" not in said("copy")


TURNS = (
    "{% for m in messages if m.role != 'system' %}[{{ m.role }}]SYSTEM{{ m.content }}END"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
WHILE_LAST = "{{ messages[0].content if loop.last and m.role == 'user' and messages[1] == m }}"


def with_template(tmp_path, toy_tokenizer, system, end, **settings):
    (tmp_path / "t.jinja").write_text(TURNS.replace("SYSTEM", system).replace("END", end))
    pairs = prefdata.read([pair("Why?", "Rain.", "No.", system="Be brief. ")])
    (row,) = (
        pairs.tokenize(toy_tokenizer, chat_template=tmp_path / "t.jinja", **settings)
        .collect()
        .to_pylist()
    )
    return [
        reference_tokenizer(toy_tokenizer).decode(row[f"chosen_{part}"])
        for part in ("prompt_ids", "ids")
    ]


def test_system_text_that_inference_has_is_kept_in_training(tmp_path, toy_tokenizer, warned):
    found = with_template(tmp_path, toy_tokenizer, WHILE_LAST, "<|im_end|>")
    assert found == ["[user]Be brief. Why?<|im_end|>[assistant]", "Rain.<|im_end|>"] and not warned


@pytest.mark.parametrize(("system", "reasoning"), [("", "auto"), (WHILE_LAST, "template")])
def test_system_text_that_is_lost_is_counted(tmp_path, toy_tokenizer, warned, system, reasoning):
    with_template(tmp_path, toy_tokenizer, system, "<|im_end|>", reasoning=reasoning)
    assert any(w.startswith("2 replies follow a system message whose text is lost") for w in warned)


def test_a_template_that_ends_no_reply_is_named(tmp_path, toy_tokenizer, warned):
    with_template(tmp_path, toy_tokenizer, WHILE_LAST, "")
    assert [w for w in warned if "no ending" in w and "chat_template" in w]
