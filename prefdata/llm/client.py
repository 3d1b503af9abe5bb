"""Ask a language model for something usable, and never pay twice for one reply."""

import contextlib
import hashlib
import json
import logging
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, TypeVar

from prefdata.errors import require_choice
from prefdata.llm.dialects import after_reasoning, was_cut
from prefdata.llm.prompting import Unusable, fenced, load_prompts
from prefdata.llm.server import Server
from prefdata.llm.transport import Reply, Stopped, Transport
from prefdata.support.storage import Location, cache_folder
from prefdata.support.terminal import Progress

logger = logging.getLogger(__name__)

T = TypeVar("T")
Item = TypeVar("Item")

_BYTES_IN_TOKEN = 4  # For estimates only: the server's tokenizer is unknown.
_REASONING_TOKENS = 60  # What a judge is assumed to write before its verdict.
_RETRY_TEMPERATURE = 0.7  # At 0, another attempt would fail in the same way.


class Client:
    def __init__(
        self,
        server: Server,
        seed: int = 0,
        progress: Progress | None = None,
        *,
        dry_run: bool = False,
    ) -> None:
        self.server, self._seed, self.progress = server, seed, progress or (lambda *_: None)
        self.prompts = load_prompts(server.prompts)
        self._stop = threading.Event()
        self._transport = None if dry_run else Transport(server, self._stop)
        self._cache = Location.of(server.cache or cache_folder("replies"))
        self._usage: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._in_flight: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._planned: set[str] = set()

    def usage(self) -> dict[str, int]:
        """What this job spent; in a dry run, what it would if every reply were usable."""
        names = ("calls", "cached", "input_tokens", "output_tokens")
        sent = {"calls": self._transport.calls} if self._transport else {}
        return {name: self._usage[name] for name in names} | sent

    def map(
        self, task: Callable[[Item], T], items: Sequence[Item], title: str
    ) -> list[T | Unusable]:
        """Run `task`, which may `ask`, on several items at once. The order is kept."""

        def attempt(item: Item) -> T | Unusable:
            try:
                return task(item)
            except Unusable as failure:
                return failure
            except BaseException:
                self._stop.set()
                raise

        with ThreadPoolExecutor(self.server.concurrency) as threads:
            try:
                futures = [threads.submit(attempt, item) for item in items]
                for done, future in enumerate(as_completed(futures), 1):
                    with contextlib.suppress(Stopped):
                        future.result()
                    self.progress(title, done, len(items))
            except BaseException:
                # Requests under way are paid for, so they finish and reach the cache.
                self._stop.set()
                threads.shutdown(cancel_futures=True)
                raise
        return [future.result() for future in futures]

    def ask(
        self,
        prompt: str,
        texts: Mapping[str, str],
        read: Callable[[str], T],
        *,
        stand_in: str,
        numbers: Mapping[str, int] | None = None,
    ) -> T:
        """What `read` makes of the first reply for which it raises no `Unusable`.

        A dry run takes `stand_in` for any reply that is not in the cache.
        """
        require_choice("prompt", prompt, self.prompts)
        messages, mark = fenced(self.prompts[prompt], texts, numbers or {})
        for attempt in range(self.server.attempts):
            body = {
                "model": self.server.model,
                "messages": messages,
                "max_tokens": self.server.max_tokens,
                "temperature": _RETRY_TEMPERATURE if attempt else 0.0,
                "seed": self._seed + attempt,
            } | self.server.extra_fields()
            body = {name: value for name, value in body.items() if value is not None}
            try:
                answer = _answer_in(self._reply(body, attempt, stand_in), messages[-1]["content"])
                if prompt == "rewrite" and mark in answer:  # A fence must not end up in a row.
                    raise Unusable("unparseable")
                return read(answer)
            except Unusable as failure:
                if failure.final or attempt + 1 == self.server.attempts:
                    raise Unusable(failure.reason, final=True) from None
        raise AssertionError("unreachable: there is at least one attempt")

    def _reply(self, body: dict[str, Any], attempt: int, stand_in: str) -> Reply:
        request = json.dumps([self.server.base_url.rstrip("/"), body, attempt], sort_keys=True)
        key = hashlib.sha256(request.encode()).hexdigest()
        file = self._cache / f"{key[:2]}/{key}.json"
        with self._lock:
            turn = self._in_flight.setdefault(key, threading.Lock())
        with turn:  # Of two equal requests, the second finds the first's reply.
            with contextlib.suppress(FileNotFoundError, ValueError):
                reply: Reply = file.read_json()
                if not was_cut(body["messages"], reply["input_tokens"]):
                    self._count(cached=1)
                    if self._transport:
                        self._transport.count_as_working()
                    return reply
            if self._transport:
                # The folder must be known to work before anything is paid for.
                with file.create(durable=True) as sink:
                    reply = self._transport.send(body)
                    self._require_read_whole(body, reply)
                    sink.write(json.dumps(reply).encode())
            else:
                reply = _imagined(body, stand_in)
                if key in self._planned:
                    return reply
                self._planned.add(key)
        tokens = reply["input_tokens"], reply["output_tokens"]
        self._count(calls=1, input_tokens=tokens[0], output_tokens=tokens[1])
        return reply

    def _require_read_whole(self, body: dict[str, Any], reply: Reply) -> None:
        if not was_cut(body["messages"], tokens := reply["input_tokens"]):
            return
        with self._lock:
            self._usage.update(cut=1, input_tokens=tokens, output_tokens=reply["output_tokens"])
            if self._usage["cut"] == 1:
                logger.warning(
                    "the server read only %s tokens of a longer prompt. Such replies are counted "
                    "as prompt_cut_by_server, and not cached. Raise its context length, for Ollama "
                    "with OLLAMA_CONTEXT_LENGTH, and run this again",
                    f"{tokens:,}",
                )
        raise Unusable("prompt_cut_by_server", final=True)

    def _count(self, **amounts: int) -> None:
        with self._lock:
            self._usage.update(amounts)


def _answer_in(reply: Reply, request: str) -> str:
    if reply["refused"] or reply["finish_reason"] == "content_filter":
        raise Unusable("refused")
    if reply["finish_reason"] in ("length", "abort", "error", "repetition"):
        raise Unusable("cut_off")
    answer = after_reasoning(reply["text"], request)
    if not answer.strip():
        raise Unusable("empty")
    return answer


def _imagined(body: dict[str, Any], stand_in: str) -> Reply:
    sent = sum(len(message["content"].encode()) for message in body["messages"])
    return {
        "text": stand_in,
        "finish_reason": "stop",
        "refused": False,
        "input_tokens": sent // _BYTES_IN_TOKEN,
        "output_tokens": max(_REASONING_TOKENS, len(stand_in.encode()) // _BYTES_IN_TOKEN),
    }
