"""Find a tokenizer and its chat template. What `AutoTokenizer` says is kept in a cache."""

import contextlib
import hashlib
import logging
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import orjson
from tokenizers import Tokenizer

from prefdata.errors import PrefdataError, require
from prefdata.formats.manifest import TokenizerEntry
from prefdata.formats.shards import Shards, stored_tokenizer
from prefdata.support.storage import Location, StrPath, cache_folder, digest
from prefdata.support.version import __version__
from prefdata.tokens.describe import describe, describe_loaded
from prefdata.tokens.renderer import renderer_for
from prefdata.tokens.template import ChatTemplate, LoadedTokenizer, chat_template_of, read_template

logger = logging.getLogger(__name__)

_TOKENIZER_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".codes", ".bpe", ".spm")


@dataclass(frozen=True)
class ChatTokenizer:
    """A tokenizer and its template as plain data, which a worker can use without transformers."""

    name: str
    fingerprint: str
    json_sha256: str
    template: ChatTemplate
    json: str = field(repr=False, compare=False)
    use_fastokens: bool = True

    def entry(self) -> TokenizerEntry:
        template = self.template
        both = template.text + (template.for_tools or "")
        return {
            "name": self.name,
            "fingerprint": self.fingerprint,
            "chat_template": template.text,
            "template_fingerprint": hashlib.sha256(both.encode()).hexdigest(),
            "template_date": template.date,
            "special_tokens": dict(template.special_tokens),
            **template.terms(),  # type: ignore[typeddict-item]
        }


def load_tokenizer(
    source: StrPath | LoadedTokenizer, chat_template: StrPath | None, date: str, **terms: Any
) -> ChatTokenizer:
    """A name is a folder or `owner/model[@revision]`. `terms` are those of `ChatTemplate`."""

    def adds_bos() -> bool:
        added = Tokenizer.from_str(facts["json"]).encode("").tokens
        return facts["special_tokens"].get("bos_token") in added[:1]

    if isinstance(source, str | os.PathLike):
        facts = _describe(name := os.fspath(source)) | terms
    else:
        name = str(source.name_or_path or type(source).__name__)
        try:
            facts = describe_loaded(source, name) | terms
        except ValueError as error:
            raise PrefdataError(
                f"Cannot use the tokenizer {name}: {error}. Pass another."
            ) from None
    if chat_template is not None:
        facts["templates"] = {"default": read_template(os.fspath(chat_template), adds_bos)}
    if facts.get("warning"):
        logger.warning("%s", facts["warning"])
    template = chat_template_of(facts, os.fspath(chat_template or name), date)
    renderer_for(template).warn_of_unread_arguments()  # A broken template fails here too.
    return _tokenizer(name, facts["fingerprint"], template, facts["json"])


def tokenizer_of(shards: Shards) -> ChatTokenizer:
    """What a prepared folder keeps: enough to render chats that have no tools."""
    entry = shards.manifest["tokenizer"]
    facts = {"templates": {"default": entry["chat_template"]}, "added_tokens": (), **entry}
    template = chat_template_of(facts, entry["name"], entry["template_date"])
    return _tokenizer(entry["name"], entry["fingerprint"], template, stored_tokenizer(shards))


def _tokenizer(name: str, fingerprint: str, template: ChatTemplate, json: str) -> ChatTokenizer:
    return ChatTokenizer(
        name, fingerprint, hashlib.sha256(json.encode()).hexdigest(), template, json
    )


def _describe(name: str) -> dict[str, Any]:
    source, _, revision = (name, "", "") if Path(name).is_dir() else name.partition("@")
    require(
        source == name or (revision and not Path(source).is_dir()),
        f"Cannot load the tokenizer {name}. Write FOLDER, or OWNER/MODEL@REVISION for the Hub.",
    )
    state = _state(source, revision)
    # Where mistral-common is installed, transformers loads some tokenizers through it.
    deciding = ("transformers", "tokenizers", "mistral-common")
    libraries = [found.version for each in deciding for found in metadata.distributions(name=each)]
    cached = cache_folder("tokenizers") / f"{digest([state, libraries, __version__])}.json"
    if state is not None:
        with contextlib.suppress(OSError, ValueError):
            return dict(orjson.loads(cached.read_bytes()))
    is_imported = "transformers.models.auto.tokenization_auto" in sys.modules
    answer = (describe if is_imported else _describe_apart)(source, revision)
    described = dict(orjson.loads(answer))
    require("error" not in described, f"Cannot load the tokenizer {name}: {described.get('error')}")
    if state is not None and state == _state(source, revision):  # It did not change meanwhile.
        with contextlib.suppress(OSError):  # A read-only home only costs time.
            Location.of(cached).write_bytes(answer)
    return described


def _state(name: str, revision: str) -> str | None:
    """Something that changes whenever the tokenizer's files do, or None if that is unknown."""
    if Path(name).is_dir():
        paths = [*Path(name).iterdir(), *Path(name).glob("additional_chat_templates/*")]
        files = [path for path in paths if path.is_file() and path.suffix in _TOKENIZER_FILES]
        return digest({path.name: Location.of(path).sha256() for path in files})
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download(name, "tokenizer_config.json", revision=revision or None)
    except Exception:  # transformers meets the same fault next, and its message is the better.
        return None
    return f"{name}@{Path(path).parent.name}"


def _describe_apart(name: str, revision: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder) / "answer.json"
        command = [
            sys.executable,
            "-P",
            "-m",
            "prefdata.tokens.describe",
            name,
            revision,
            str(answer),
        ]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        finished = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, check=False
        )
        last_line = finished.stderr.decode(errors="replace").strip().split("\n")[-1]
        require(answer.is_file(), f"transformers stopped while loading {name}: {last_line}")
        return answer.read_bytes()
