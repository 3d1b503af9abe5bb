"""As much of the Hugging Face Hub as its client needs for downloads, on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

TOKEN, NARROW_TOKEN = "made-up-token", "made-up-fine-grained-token"
_NAME = r"(?P<name>[^/]+/[^/]+)"
_API = rf"/api/(?:datasets|models)/{_NAME}(?:/(?P<verb>[^/]+)/(?P<revision>[^/]+)/?(?P<path>.*))?"
_FILE = rf"(?:/datasets)?/{_NAME}/(?P<verb>resolve)/(?P<revision>[^/]+)/(?P<path>.+)"
_EVALUATE = """
import json, sys, prefdata
from tests.support import texts
from prefdata.tokens.tokenizer import load_tokenizer

def prompts(*inputs, **options):
    return [prompt[-1] for prompt, _, _ in texts(prefdata.read(*inputs, **options))]

def outcome(expression):
    try:
        return eval(expression)
    except prefdata.PrefdataError as error:
        return str(error)

print(json.dumps([outcome(expression) for expression in sys.argv[1:]]))
"""


class MockHub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.home, self.gated, self.requests = home, set(), []
        self.commits, self.revisions, self.clients = {}, {}, set()

    def add(self, name, files, revision="main"):
        """`files` maps paths to texts or bytes. Returns the commit."""
        files = {path: os.fsencode(content) for path, content in files.items()}
        files[".gitattributes"] = b""
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        self.revisions.setdefault(name, {}).update({revision: commit, commit: commit})
        return commit

    def environment(self):
        return {name: value for name, value in os.environ.items() if name[:3] != "HF_"} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.home / "hf"),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "NO_PROXY": "127.0.0.1",
            "PREFDATA_CACHE": str(self.home / "prefdata"),
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        }

    def evaluate(self, *expressions, **variables):
        """Each one's value or error, in a new process, since the client reads its settings once."""
        environment = self.environment() | {"HF_HUB_DISABLE_TELEMETRY": "1"} | variables
        command = [sys.executable, "-c", _EVALUATE, *expressions]
        printed = subprocess.check_output(command, env=environment, cwd=self.home)
        return json.loads(printed)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.requests.append(url.path)
        hub.clients.add(self.headers["User-Agent"])
        asked = re.fullmatch(_API, url.path) or re.fullmatch(_FILE, url.path)
        if not asked or asked["name"] not in hub.revisions:
            return self.fail(401, "RepoNotFound")
        commit = hub.revisions[asked["name"]].get(unquote(asked["revision"] or "main"))
        if not commit:
            return self.fail(404, "RevisionNotFound")
        files, path = hub.commits[commit], unquote(asked["path"] or "")
        if asked["verb"] == "resolve":
            if self.headers["Authorization"] == f"Bearer {NARROW_TOKEN}":
                return self.answer(403, b"{}", {})
            if asked["name"] in hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
                return self.fail(403 if self.headers["Authorization"] else 401, "GatedRepo")
            if path not in files:
                return self.fail(404, "EntryNotFound", {"X-Repo-Commit": commit})
            etag = hashlib.sha1(files[path]).hexdigest()
            return self.answer(200, files[path], {"X-Repo-Commit": commit, "ETag": f'"{etag}"'})
        entries = _entries(files)
        if asked["verb"] == "paths-info":
            wanted = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            content = [entries[path] for path in wanted["paths"] if path in entries]
        elif asked["verb"] == "tree":
            if path and path not in entries:
                return self.fail(404, "EntryNotFound")
            rest = ".+" if "recursive=true" in url.query.lower() else "[^/]+"
            below = re.escape(path and f"{path}/") + rest
            content = [entry for name, entry in entries.items() if re.fullmatch(below, name)]
        else:
            content = {"id": asked["name"], "sha": commit}
        return self.answer(200, json.dumps(content).encode(), {})

    do_HEAD = do_POST = do_GET

    def fail(self, status, code, headers=None):
        self.answer(status, b"{}", {"X-Error-Code": code, **(headers or {})})

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def log_message(self, *_):
        pass


def _entries(files):
    folders = {path[: slash.start()] for path in files for slash in re.finditer("/", path)}
    return {
        path: {
            "type": "directory" if path in folders else "file",
            "path": path,
            "oid": hashlib.sha1(files.get(path, b"")).hexdigest(),
            "size": len(files.get(path, b"")),
        }
        for path in sorted({*files, *folders})
    }


@pytest.fixture
def hub(tmp_path):
    with MockHub(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
