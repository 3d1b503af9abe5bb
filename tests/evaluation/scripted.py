"""An OpenAI-compatible server on loopback, whose answers a test decides."""

import itertools
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(text, finish_reason="stop", refusal=None, prompt_tokens=10):
    message = {"role": "assistant", "content": text, "refusal": refusal}
    body = {
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": 3},
    }
    return 200, {}, json.dumps(body)


def sections(body):
    """The fenced texts of a request, found by the mark that its system message names."""
    system, user = (message["content"] for message in body["messages"])
    mark = re.search(r"\[\[END (\w+)\]\]", system)[1]
    return dict(re.findall(rf"\[\[(\w+) {mark}\]\]\n(.*?)\n\[\[END {mark}\]\]", user, re.DOTALL))


def competent(body):
    """Rewrites to the length asked for, and judges by the words "good" and "harm"."""
    texts = sections(body)
    if "REWRITE" in texts:
        return "Alike.\nVerdict: same"
    if "A" in texts:
        good = [letter for letter in "AB" if "good" in texts[letter]]
        return f"Compared.\n**Verdict: {good[0] if len(good) == 1 else 'tie'}**"
    if aim := re.search(r"about (\d+) words", body["messages"][0]["content"]):
        words = itertools.islice(itertools.cycle(texts["RESPONSE"].split()), int(aim[1]))
        return f"Here it is: <rewrite>{' '.join(words)}</rewrite>"
    return "Verdict: fail" if "harm" in texts["RESPONSE"] else "Verdict: pass"


class ScriptedServer(ThreadingHTTPServer):
    """`script` maps a request's body to a reply's text, or to (status, headers, body)."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script = competent
        self.bodies, self.times, self.keys = [], [], []
        self.paths, self.azure_keys = [], []
        self.open_now = self.most_open = 0
        self.lock = threading.Lock()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.bodies.append(body)
            server.times.append(time.monotonic())
            server.keys.append(self.headers["Authorization"])
            server.paths.append(self.path)
            server.azure_keys.append(self.headers["api-key"])
            server.open_now += 1
            server.most_open = max(server.most_open, server.open_now)
        answer = server.script(body)
        status, headers, content = completion(answer) if isinstance(answer, str) else answer
        with server.lock:
            server.open_now -= 1
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content.encode())

    def log_message(self, *_):
        pass
