"""Tell the splits of a data set apart, and pick one."""

import difflib
import logging
import os
import re
from collections.abc import Sequence

from prefdata.errors import PrefdataError, require
from prefdata.sources.selection import Selection

logger = logging.getLogger(__name__)

_HELD_OUT = "(?:test|val|valid|dev|eval)(?:s|set|data)?|testing|validation|evaluation|h[eo]ld.?out"
_PART = f"train(?:ing|set|data)?|{_HELD_OUT}"
_NOT_PAIRS = "sft|gen|kto|ppo"
_PURPOSE = f"prefs?|preferences?|dpo|rm|reward|rlhf|{_NOT_PAIRS}"
# As `push_to_hub` names its files.
_SHARD = re.compile(r"(?:^|/)(\w+)-\d{5}-of-\d{5}[^/]*$")


def _word(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{pattern})(?![a-z])")


_PLAIN = _word(_PART)
_WITH_PURPOSE = _word(rf"(?:{_PART})[-_.](?:{_PURPOSE})|(?:{_PURPOSE})[-_.](?:{_PART})")


def qualified_split(path: str) -> str | None:
    """The split that a file is named for, if it has a name of its own, such as `train_prefs`."""
    path = path.lower()
    shard = _SHARD.search(path)
    if shard and _PLAIN.search(shard[1]) and not _PLAIN.fullmatch(shard[1].rstrip("_0123456789")):
        return shard[1]
    found = _WITH_PURPOSE.search(path)
    return found[0] if found else None


def splits_of(paths: Sequence[str]) -> dict[str, str | None]:
    """`NAME.eval.jsonl` is what `prepare --text` holds out of `NAME.jsonl`, whatever NAME is."""
    ours = {path: path.replace(".eval.", ".") for path in paths if ".eval." in path}
    of = {path: "eval" if path in ours else _split_of(path) for path in paths}
    return of | {path: None for path in ours.values() if is_held_out(of.get(path))}


def _split_of(path: str) -> str | None:
    """A name that is just a split's decides, as in `train/web_dev.jsonl`; else the first word."""
    names = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", path).lower().split("/")[::-1]
    whole = (_PLAIN.fullmatch(name.split(".")[0].rstrip("-_0123456789")) for name in names)
    found = next(filter(None, (*whole, *map(_PLAIN.search, names))), None)
    if (qualified := qualified_split(path)) or not found:
        return qualified
    return "train" if found[0].startswith("train") else found[0]


def is_held_out(split: str | None) -> bool:
    return bool(split and _word(_HELD_OUT).search(split) and not split.startswith("train"))


def files_of_split(name: str, paths: list[str], selection: Selection) -> list[str]:
    """Of files whose names alone tell their splits, those to read. Two splits are never mixed."""
    of = splits_of(paths)
    splits = sorted(set(filter(None, of.values())))
    tests = [path for path in paths if is_held_out(of[path])]
    if not selection.split:
        if selection.is_eval_set and tests:
            return [path for path in paths if path in tests or not of[path]]
        if tests and None in of.values() and all(map(is_held_out, splits)):
            return without_tests(name, paths, selection)
        if len(splits) <= 1:
            return paths
    wanted = (selection.split or "train").lower()
    named = _word(re.escape(wanted))
    matches = [path for path in paths if of[path] == wanted]
    matches = matches or [path for path in paths if named.search(path.lower())]
    if len({of[path] for path in matches}) != 1:
        raise _no_such_split(name, wanted, splits, selection)
    _note_the_default(name, of[matches[0]], splits, selection)
    return matches


def tests_beside_others(paths: Sequence[str]) -> list[str]:
    """The files that are named as held-out data, going by where their paths differ; unless all."""
    start = os.path.commonprefix(paths).rfind("/") + 1
    of = splits_of([path[start:] for path in paths])
    tests = [path for path in paths if is_held_out(of[path[start:]])]
    return tests if len(tests) < len(paths) else []


def without_tests(name: str, paths: list[str], selection: Selection) -> list[str]:
    """Of what a folder or a glob gives."""
    tests = [] if selection.is_eval_set or selection.split else tests_beside_others(paths)
    if not tests:
        return paths
    logger.warning(
        "%s: left out %s, named as held-out data. To read such a file, name it as an input",
        name,
        ", ".join(tests[:3]) + (f" and {len(tests) - 3:,} more" if len(tests) > 3 else ""),
    )
    return [path for path in paths if path not in tests]


def pick_split(name: str, splits: Sequence[str], selection: Selection) -> str:
    tests = [split for split in splits if selection.is_eval_set and is_held_out(split)]
    usual = splits[0] if len(splits) == 1 else "test" if len(tests) > 1 else [*tests, "train"][0]
    split = selection.split or usual
    if split not in splits:
        raise _no_such_split(name, split, splits, selection)
    _note_the_default(name, split, splits, selection)
    return split


def _note_the_default(
    name: str, split: str | None, splits: Sequence[str], selection: Selection
) -> None:
    if len(splits) > 1 and not selection.split:
        note = f"{name}: reading the split {split!r} of {', '.join(splits)}"
        if selection.is_eval_set:  # Its other splits may be tested on too.
            logger.warning("%s; for another, %s", note, selection.how_to_set("split"))
        else:
            logger.info("%s", note)


def _no_such_split(
    name: str, wanted: str, splits: Sequence[str], selection: Selection
) -> PrefdataError:
    require(splits, f"No file in {name} is named for the split {wanted!r}. Leave out the split.")
    meant = "test" if selection.is_eval_set and not selection.split else wanted
    # By spelling alone, `train` is nearer to `train_sft` than to `train_prefs`.
    not_pairs = _word(_NOT_PAIRS)
    likely = [split for split in splits if not_pairs.search(meant) or not not_pairs.search(split)]
    near = [split for split in likely if meant in split] or difflib.get_close_matches(
        meant, likely, 1
    )
    guess = near[0] if len(near) == 1 else None
    hint = f"Did you mean {guess!r}? If so" if guess else "To choose one"
    return PrefdataError(
        f"{name} has no split {wanted!r}, but it has {', '.join(splits)}. "
        f"{hint}, {selection.how_to_set('split', guess or 'NAME')}."
    )
