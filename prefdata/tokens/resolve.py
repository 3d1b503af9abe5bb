"""Find a tokenizer and its chat template. What `AutoTokenizer` says is kept in a cache."""

import contextlib
import datetime
import hashlib
import os
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

import orjson

from prefdata import __version__
from prefdata.errors import PrefdataError, require
from prefdata.shards.manifest import digest
from prefdata.storage import Location, cache_folder
from prefdata.tokens.chat import ChatTokenizer
from prefdata.tokens.renderer import renderer_for
from prefdata.tokens.template_file import read_template

# What a template that prints today's date is told, so that tomorrow gives the same ids.
TEMPLATE_DATE = "2025-01-01"
_TOKENIZER_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".codes", ".bpe", ".spm")


def load_tokenizer(
    name: str | os.PathLike[str],
    chat_template: str | os.PathLike[str] | None = None,
    template_date: str = TEMPLATE_DATE,
) -> ChatTokenizer:
    """`name` is a Hub model or a folder; `chat_template` is a Jinja file, or "plain"."""
    name = os.fspath(name)
    try:
        datetime.date.fromisoformat(template_date)
    except ValueError as error:
        raise PrefdataError(f"Write the date {template_date!r} as YYYY-MM-DD.") from error
    given = read_template(os.fspath(chat_template)) if chat_template is not None else None
    described = _describe(name)
    templates = described["templates"] if given is None else {"default": given}
    require(
        "default" in templates,
        f"The tokenizer {name} has no chat template. Pass --chat-template with a Jinja file, "
        "or --chat-template plain for `User:` and `Assistant:` turns.",
    )
    tokenizer = ChatTokenizer(
        name=name,
        fingerprint=described["fingerprint"],
        json_sha256=hashlib.sha256(described["json"].encode()).hexdigest(),
        template=templates["default"],
        tool_template=templates.get("tool_use"),
        template_date=template_date,
        special_tokens=tuple(sorted(described["special_tokens"].items())),
        added_tokens=tuple((text, special) for text, special in described["added_tokens"]),
        json=described["json"],
    )
    try:
        renderer_for(tokenizer)
    except PrefdataError as error:
        raise PrefdataError(f"{chat_template or name}: {error}") from error
    return tokenizer


def _describe(name: str) -> dict[str, Any]:
    revision = _revision(name)
    libraries = [metadata.version(library) for library in ("transformers", "tokenizers")]
    cached = cache_folder("tokenizers") / f"{digest([revision, libraries, __version__])}.json"
    if revision is not None:
        with contextlib.suppress(OSError, ValueError):
            return dict(orjson.loads(cached.read_bytes()))
    answer = _ask_transformers(name)
    described = dict(orjson.loads(answer))
    require(
        "error" not in described,
        f"Cannot load the tokenizer {name}: {str(described.get('error')).rstrip('.')}. "
        "Name a model on the Hugging Face Hub, or a folder that holds a tokenizer.",
    )
    if revision is not None and revision == _revision(name, offline=True):
        with contextlib.suppress(OSError):  # A read-only home only costs time.
            Location.of(cached).write_bytes(answer)
    return described


def _revision(name: str, *, offline: bool = False) -> str | None:
    """Something that changes whenever the tokenizer's files do, or None if that is unknown."""
    if Path(name).is_dir():
        paths = [*Path(name).iterdir(), *Path(name).glob("additional_chat_templates/*")]
        files = [path for path in paths if path.is_file() and path.suffix in _TOKENIZER_FILES]
        return digest({path.name: Location.of(path).sha256() for path in files})
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download(name, "tokenizer_config.json", local_files_only=offline)
    except Exception:  # transformers meets the same fault next, and its message is the better.
        return None
    return f"{name}@{Path(path).parent.name}"


def _ask_transformers(name: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder) / "answer.json"
        command = [sys.executable, "-P", "-m", "prefdata.tokens.describe", name, str(answer)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        finished = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, check=False
        )
        last_line = finished.stderr.decode(errors="replace").strip().split("\n")[-1]
        require(answer.is_file(), f"transformers stopped while loading {name}: {last_line}")
        return answer.read_bytes()
