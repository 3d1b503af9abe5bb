"""A message names a setting by its flag. For a caller in Python, it becomes the keyword."""

import contextlib
import functools
import json
import re
import sys
from collections.abc import Collection, Iterator
from importlib import import_module
from typing import get_args

from prefdata.errors import PrefdataError
from prefdata.support.settings import Setting, first_type, settings_of

_QUOTED = r"""`[^`]*`|(?<!\w)'[^']*'(?!\w)|(?<!\w)"[^"]*\""""
_FLAG = r"(?<![\w-])--([a-z][a-z-]*[a-z])(?:([ =])(?!--)('[^']*'|\S*[^\s.,;:)]))?"
_VALUE = re.compile(r"[A-Z\d'<].*|.*[=/_,].*|none|plain|pair|weight|tokens|test|train|dpo|safety")
_STEPS = ("poet", "rcbt", "lift", "balance", "pack")  # `--poet-eos` is `poet(eos=...)`.
_OF_READING = (
    *("layout", "winner_values", "pairing", "turns", "on_bad_row", "encoding", "responses"),
    *("verbatim", "pairing_on", "pairing_by", "min_margin", "pairs_per_prompt"),
)
_ELSEWHERE = {
    **{key: f"{key}(%s)" for key in ("exclude_prompts", "near_duplicates")},
    **{
        key: f"{key}(%s)"
        for key in ("filter", "map", "remove", "weight", "measure", "check_labels")
    },
    **{key: f"read(..., {key}=%s)" for key in _OF_READING},
    "column": "read(..., columns=%s)",
    "base_url": "Server(base_url=%s)",
    "details": "details()%.0s",
    "add": "pairs.score(server, name=%s)",
    "eval_fraction": "split(eval=%s)",
    "sft_fraction": "split(sft=%s)",
    "exclude_match": "exclude_prompts(match=%s)",
    "near_similarity": "near_duplicates(similarity=%s)",
    "eval_set": "eval_sets=%s",
    "wording_less": 'wording={"less": %s}',
    "wording_more": 'wording={"more": %s}',
}
_commands_running = 0


@contextlib.contextmanager
def in_a_command() -> Iterator[None]:
    global _commands_running
    _commands_running += 1
    try:
        yield
    finally:
        _commands_running -= 1


@contextlib.contextmanager
def in_python(keywords: Collection[str] = ()) -> Iterator[None]:
    """Around a public function that has these keywords."""
    try:
        yield
    except PrefdataError as error:
        error.args = tuple(worded(str(text), keywords) for text in error.args)
        raise


def worded(text: str, keywords: Collection[str] = ()) -> str:
    """For whoever called. What stands in quotes is the user's data, or a whole command."""
    if _commands_running or "--" not in text:
        return text
    text = re.sub(f"{_QUOTED}|{_FLAG}", functools.partial(_as_keyword, keywords=keywords), text)
    text = text.replace("})\0 read(..., columns={", ", ")
    text = re.sub(r"(?<=read\(\.\.\.)([^\0]*)\)\0 read\(\.\.\.", r"\1", text)
    return re.sub(r"\0(?= \w+[=(])", ",", text).replace("\0", "")


def home_of(key: str) -> str | None:
    """Where Python takes a command's setting, if it is not the keyword of that name."""
    key = "column" if key == "columns" else key
    return _ELSEWHERE[key] % "..." if key in _ELSEWHERE else None


def _as_keyword(found: re.Match[str], keywords: Collection[str]) -> str:
    """A keyword that has its value ends with a NUL."""
    flag, joint, word = found.groups("")
    known = _settings(trainer="prefdata_train" in sys.modules)
    key = flag.replace("-", "_")
    key = key if key in known else key.removeprefix("no_")
    if key not in known:
        return found[0]
    hint, value, rest = first_type(known[key].hint), "", joint + word
    if hint is bool:
        value = str(not flag.startswith("no-"))
    elif word in (*get_args(hint), *known[key].choices) or joint == "=" or _VALUE.fullmatch(word):
        is_number = hint in (int, float) or 1 in get_args(hint)
        value, rest = _literal(key, word.strip("'"), is_number=is_number), ""
    step, _, name = key.partition("_")
    if key not in keywords and step in _STEPS:
        return f"{step}({name}={value or '...'})\0{rest}" if name else f"{step}()\0{rest}"
    if key not in keywords and key in _ELSEWHERE:
        return f"{_ELSEWHERE[key] % (value or '...')}\0{rest}"
    return f"{key}={value}\0{rest}" if value else f"`{key}`{rest}"


def _literal(key: str, text: str, *, is_number: bool) -> str:
    if key == "column":
        return json.dumps(dict([text.partition("=")[::2]]), ensure_ascii=False)
    is_as_written = is_number or text.startswith("{") or (text.isupper() and len(text) > 3)
    return text if is_as_written else json.dumps(text, ensure_ascii=False)


@functools.cache
def _settings(*, trainer: bool) -> dict[str, Setting]:
    packages = ("prefdata_train", "prefdata") if trainer else ("prefdata",)
    commands = (c for each in packages for c in import_module(f"{each}.cli").COMMANDS.values())
    return {key: each for command in commands for key, each in settings_of(command).items()}
