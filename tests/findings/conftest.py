import json
import shlex

import pytest

from prefdata.cli import main


@pytest.fixture
def inspected(capsys, tmp_path, monkeypatch):
    """The figures of the command, which runs in a folder of its own."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        assert main(["inspect", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def follow(figures, route="text"):
    assert main(shlex.split(figures["remedy"]["commands"][route])[1:]) == 0


def kinds(figures):
    return [each["kind"] for each in figures["findings"]]
