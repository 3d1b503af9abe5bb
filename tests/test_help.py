"""What `--help` shows, and what a quick job does not."""

import inspect
import json
import re
import shlex

import pytest

import prefdata.cli
import prefdata_train.cli
from prefdata.support.settings import settings_of
from tests.support import random_pairs, write_jsonl

COMMANDS = [(cli, name) for cli in (prefdata.cli, prefdata_train.cli) for name in cli.COMMANDS]


def printed(cli, capsys, *arguments):
    with pytest.raises(SystemExit):
        cli.main(arguments)
    return capsys.readouterr().out


@pytest.mark.parametrize(("cli", "name"), COMMANDS, ids=[name for _, name in COMMANDS])
def test_help_has_examples_that_parse_and_few_flags(cli, name, capsys):
    settings = cli.COMMANDS[name]
    examples = inspect.getdoc(settings).split("\n\n")[1].splitlines()
    brief, whole = (printed(cli, capsys, name, flag) for flag in ("--help", "--help-all"))
    for example in examples:
        assert cli.build_parser().parse_args(shlex.split(example)[1:]).command == name
        assert example in brief
    flags = [re.findall(r"(?m)^  (--[\w-]+)", text) for text in (brief, whole)]
    assert len(examples) >= 2 and len(flags[0]) <= 11
    assert len(flags[1]) >= sum(not each.positional for each in settings_of(settings).values())
    assert set(getattr(settings, "COMMON", ())) <= settings_of(settings).keys()


def test_inspect_selects_as_prepare_does_and_quietly(tmp_path, capsys):
    rows = random_pairs(60)
    stock = "please do tell me all that you know of item number"
    rows = [
        row | {"prompt": f"Hi. {stock} {n}" if n < 10 else row["prompt"]}
        for n, row in enumerate(rows)
    ]
    data, tests = (
        write_jsonl(tmp_path / "a.jsonl", rows),
        write_jsonl(tmp_path / "b.jsonl", [{"prompt": stock}]),
    )
    command = ["inspect", str(data), "--exclude-match", "ngrams", "--workers", "1", "--json"]
    assert prefdata.cli.main([*command, "--eval-set", str(tests)]) == 0
    found = capsys.readouterr()
    assert json.loads(found.out)["eval_sets"][0]["pairs"] == 10 and not found.err
    assert (
        prefdata.cli.main(
            [*command, "--exclude-prompts", str(tests), "--filter", "chosen_words > 0"]
        )
        == 0
    )
    assert json.loads(capsys.readouterr().out)["pairs"] == 50
