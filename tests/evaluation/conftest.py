import threading

import pytest

import prefdata
from prefdata import cli
from tests.browser import browser, open_page  # noqa: F401
from tests.evaluation import made
from tests.evaluation.scripted import ScriptedServer


@pytest.fixture(scope="session")
def sets(tmp_path_factory):
    """A file with every set that needs no language model."""
    path = tmp_path_factory.mktemp("sets") / "sets.parquet"
    prefdata.evalset("all", made.make_pairs(400)).write(path)
    return path


@pytest.fixture
def command(capsys):
    """Run `prefdata` with these arguments, check its exit status, and return what it printed."""

    def run(*arguments, status=0):
        capsys.readouterr()
        actual, printed = cli.main(list(map(str, arguments))), capsys.readouterr()
        assert actual == status, printed.err
        return printed

    return run


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFDATA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ScriptedServer() as scripted:
        threading.Thread(target=scripted.serve_forever, args=(0.01,), daemon=True).start()
        scripted.flags = ("--base-url", scripted.url, "--model", "scripted")
        yield scripted
        scripted.shutdown()
