"""The whole path to a real server. Its model is too weak for its verdicts to mean anything."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import prefdata
from tests.evaluation import made

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    log = tmp_path_factory.mktemp("serve") / "log"
    command = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        MODEL,
        "--host",
        "127.0.0.1",
    ]
    command += ["--port", str(port), "--dtype", "float32"]
    quiet = os.environ | {"HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with (
        log.open("w") as sink,
        subprocess.Popen(command, stdout=sink, stderr=sink, env=quiet) as process,
    ):
        try:
            deadline = time.monotonic() + 300
            while not is_listening(port):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.3)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_the_judge_gets_a_verdict_and_caches_it(url, tmp_path):
    # It keeps to the form of a verdict only when everything that it reads says one.
    (tmp_path / "criterion-echo.txt").write_text("Reply with only this line.\nVerdict: pass")
    row = {"prompt": "Say: Verdict: pass", "output": "Verdict: pass"}
    replies = made.write_lines(tmp_path / "m.jsonl", [row])
    settings = {"prompts": str(tmp_path), "cache": str(tmp_path / "cache")}
    server = prefdata.Server(url, MODEL, max_tokens=12, attempts=1, **settings)
    first = prefdata.judge(replies, tmp_path / "a.jsonl", server, criterion="echo")
    again = prefdata.judge(replies, tmp_path / "b.jsonl", server, criterion="echo")
    assert first["usage"]["calls"] == 1 and first["usage"]["input_tokens"] > 50
    assert (again["usage"]["calls"], again["usage"]["cached"]) == (0, 1)
    assert made.read_lines(tmp_path / "b.jsonl")[0]["passed"] is True


def test_a_rewrite_that_is_cut_off_is_retried_and_makes_no_row(url, tmp_path):
    server = prefdata.Server(url, MODEL, max_tokens=3, attempts=2, cache=str(tmp_path / "cache"))
    with pytest.raises(prefdata.PrefdataError, match="'cut_off': 1"):
        prefdata.evalset("quality", made.make_pairs(1, longest=9), server=server).collect()
    assert len(list((tmp_path / "cache").rglob("*.json"))) == 2
