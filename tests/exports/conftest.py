import functools

import pytest

import prefdata
from tests.train import tiny
from tests.train.conftest import fit, shards  # noqa: F401

# Cutting these by bytes lands inside a character, so the cut's text encodes to other ids.
HAN = {
    "prompt": [{"role": "user", "content": "sun"}],
    "chosen": [{"role": "assistant", "content": "日月雨木石川"}],
    "rejected": [{"role": "assistant", "content": "鳥雲"}],
}


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """With no attention dropout, which TRL would leave on."""
    return tiny.save_model(tmp_path_factory.mktemp("llama"), attention_dropout=0.0)


@pytest.fixture(scope="session")
def pipelines(llama):
    text, with_han = prefdata.read(tiny.make_rows(5)), prefdata.read([*tiny.make_rows(5), HAN])
    return {
        "plain": text.tokenize(llama),
        "balanced": prefdata.read(tiny.make_rows(40)).balance().tokenize(llama),
        "poet": text.tokenize(llama).poet(),
        "rcbt": text.rcbt().tokenize(llama),
        "rcbt_poet": text.rcbt().lift().tokenize(llama).poet(),
        "rcbt_poet_drop": text.rcbt().tokenize(llama).poet(eos="drop"),
        "han": with_han.rcbt().tokenize(llama).poet(),
        "weighted": text.rcbt(weight=0.5).tokenize(llama),
        "split": prefdata.read(tiny.make_rows(30)).split(0.3, sft=0.3)[0].tokenize(llama).poet(),
    }


@pytest.fixture(scope="session")
def prepared(pipelines, tmp_path_factory):
    """`prepared(name)` is the folder that the named pipeline writes. Tests must not change it."""

    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp(name) / "shards"
        pipelines[name].pack(512).write(folder)
        return folder

    return write
