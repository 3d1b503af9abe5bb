"""`manifest.json`: written last, it makes a folder finished, and says what that must hold."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any, NotRequired, TypedDict, cast

from prefdata.errors import PrefdataError, require
from prefdata.formats.upgrade import manifest_today
from prefdata.support.storage import Location, digest

FORMAT_NAME = "prefdata-shards"
FORMAT_VERSION = 1
TRAJECTORY_VERSION = 2  # Pairs also say which of their tokens are context.

MANIFEST = "manifest.json"
WORK_FOLDER = "_prefdata_work"
JOURNAL = f"{WORK_FOLDER}/journal.json"

# The folder of each split's packs. `eval/` itself holds the held-out text.
PACK_FOLDERS = {"train": "train", "eval": "eval_packs", "sft": "sft"}
EVAL_TEXT, DROPPED, TOKENIZER = "eval", "dropped", "tokenizer"
FOLDERS = (*PACK_FOLDERS.values(), EVAL_TEXT, DROPPED, TOKENIZER)

ENDING = "ending "  # Starts the name of a figure that counts the replies with one ending.

_OWN_PATH = re.compile(rf"({'|'.join(FOLDERS)})/\d+-[0-9a-f]+\.(parquet|json)")


class FileEntry(TypedDict):
    path: str
    bytes: int
    sha256: str
    rows: int


class TokenizerEntry(TypedDict):
    name: str
    fingerprint: str
    chat_template: str
    template_fingerprint: str
    template_date: str
    special_tokens: dict[str, str]
    chat_template_kwargs: dict[str, Any]
    reasoning: str
    reply_ending: NotRequired[str]  # With no template: how most replies end by themselves.


class PoetEntry(TypedDict):
    eos: str
    keep: float
    within: str
    equal_lengths: bool  # False if some reasoning was left whole.


class SplitEntry(TypedDict):
    pairs: int
    kinds: dict[str, int]
    groups: int
    packs: int
    tokens: int
    flat_tokens: int


class Manifest(TypedDict):
    format: str
    format_version: int
    job: str
    versions: dict[str, str]
    inputs: list[dict[str, Any]]
    recipe: list[dict[str, Any]]
    tokenizer: TokenizerEntry
    word_counter: str
    max_length: int
    pack_length: int
    poet: PoetEntry | None
    counts: list[dict[str, Any]]
    splits: dict[str, SplitEntry]
    files: list[FileEntry]
    sha256: NotRequired[str]


def is_own_path(path: str) -> bool:
    """Whether prefdata could have written this. Nothing else is ever opened or deleted."""
    return _OWN_PATH.fullmatch(path) is not None


def endings_in(counts: list[dict[str, Any]]) -> dict[str, int]:
    """Of text with no template: how many replies have each ending."""
    figures = next(step["figures"] for step in counts if step["step"] == "tokenize")
    return {name.removeprefix(ENDING): n for name, n in figures.items() if name.startswith(ENDING)}


def usual_ending(counts: list[dict[str, Any]]) -> str:
    endings = endings_in(counts)
    return max(endings, key=endings.__getitem__, default="")


def holds_trajectories(manifest: Manifest) -> bool:
    return manifest["format_version"] == TRAJECTORY_VERSION


def recipe_entry(step: str, settings: Any) -> dict[str, Any]:
    """A step with all of its dataclass of settings, as `recipe` records it."""
    fields = dataclasses.fields(settings) if settings else ()
    return {"step": step} | {field.name: getattr(settings, field.name) for field in fields}


def is_prepared(folder: Location) -> bool:
    manifest = folder / MANIFEST
    return (
        folder.is_folder() and manifest.is_file() and FORMAT_NAME.encode() in manifest.read_bytes()
    )


def seal(manifest: Manifest) -> Manifest:
    """Add the manifest's own checksum, which also identifies the whole folder."""
    body = {key: value for key, value in manifest.items() if key != "sha256"}
    return cast(Manifest, body | {"sha256": digest(body)})


def read_manifest(folder: Location) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        require(
            not (folder / WORK_FOLDER).is_folder(),
            f"{folder} holds an unfinished job. Run the same `prefdata prepare` to finish it.",
        )
        problem = f"has no {MANIFEST}" if folder.is_folder() else "is not a folder"
        raise PrefdataError(f"{folder} {problem}. Name the folder that `prepare` wrote.")
    damaged = f"{path} is damaged or was edited. Restore it, or prepare the data again."
    try:
        manifest = path.read_json()
    except ValueError as error:
        raise PrefdataError(damaged) from error
    require(
        isinstance(manifest, dict) and manifest.get("format") == FORMAT_NAME,
        f"{path} is not a prefdata manifest. Name the folder that `prepare` wrote.",
    )
    require(
        manifest.get("format_version") in (FORMAT_VERSION, TRAJECTORY_VERSION),
        f"{path} has format version {manifest.get('format_version')}, and this release reads "
        f"up to version {TRAJECTORY_VERSION}. Upgrade prefdata.",
    )
    require(seal(manifest) == manifest, damaged)
    require(all(is_own_path(entry["path"]) for entry in manifest["files"]), damaged)
    return cast(Manifest, manifest_today(manifest))


def data_files(folder: Location) -> dict[str, int]:
    """The size of each file that a glob such as `train/*` would find."""
    return {
        f"{name}/{path}": info.size
        for name in FOLDERS
        for path, info in (folder / name).files().items()
        if not path.startswith(".")
    }


def journalled_files(folder: Location) -> set[str]:
    """Files that an interrupted commit may have added, or has yet to delete."""
    journal = folder / JOURNAL
    names = journal.read_bytes().decode(errors="replace").split('"') if journal.is_file() else []
    return set(filter(is_own_path, names))


def file_problems(folder: Location, manifest: Manifest, *, checksums: bool) -> Iterator[str]:
    present = data_files(folder)
    for entry in manifest["files"]:
        path, size = entry["path"], present.pop(entry["path"], None)
        if size is None:
            yield f"{path} is missing"
        elif size != entry["bytes"]:
            yield f"{path} has {size:,} bytes, and should have {entry['bytes']:,}"
        elif checksums and (folder / path).sha256() != entry["sha256"]:
            yield f"{path} does not match its checksum"
    for path in sorted(present.keys() - journalled_files(folder)):
        yield f"{path} is an extra file, not in the manifest"


# Part of the format: a change to this text changes every fingerprint.
_PROBE = "  The QUICK brown fox's den, isn't it?\n\n\tdef f(x): return x  # cafe\u0301 \ufb01 你好"


def tokenizer_fingerprint(tokenizer_json: str) -> str:
    """Hash the vocabulary, the merges and the ids of a fixed text, given `tokenizer.json`."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(tokenizer_json)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    merges = json.loads(tokenizer_json)["model"].get("merges", [])
    behaviour = [
        sorted(tokenizer.get_vocab().items()),
        [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        tokenizer.encode(_PROBE, add_special_tokens=False).ids,
    ]
    return hashlib.sha256(json.dumps(behaviour).encode()).hexdigest()
