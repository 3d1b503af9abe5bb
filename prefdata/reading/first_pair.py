"""Show how an input was read: the part that each column played, and its first pair."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from prefdata.support.tally import FILE, place_of
from prefdata.support.terminal import one_line, printable
from prefdata.table.conversation import Message, from_stored
from prefdata.table.schema import CONVERSATION_COLUMNS, are_candidates

_WIDTH = 72  # Of a message's text.
_MOST_MESSAGES, _MOST_INPUTS, _MOST_UNUSED = 5, 5, 12


def first_pair(pairs: pa.Table) -> dict[str, Any] | None:
    if not len(pairs) or are_candidates(pairs.slice(0, 1)).any():
        return None
    (row,) = pairs.select([FILE, *CONVERSATION_COLUMNS]).slice(0, 1).to_pylist()
    shown = {name: _shown(list(map(from_stored, row[name]))) for name in CONVERSATION_COLUMNS}
    return {"file": row[FILE], "place": place_of(pairs, 0).rpartition(", ")[2], **shown}


def _shown(messages: list[Message]) -> list[str]:
    lines = [
        " ".join(
            [f"{role}:", *(f"[{name}] {_quoted(text)}" for name, text in fields), _quoted(said)]
        )
        for role, said, fields in messages
    ]
    if len(lines) > _MOST_MESSAGES:
        lines[2:-2] = [f"({len(lines) - 4} more messages)"]
    return lines


def _quoted(text: str) -> str:
    """In quotes, so that space at either end shows."""
    kept = _WIDTH // 2
    return repr(text if len(text) <= _WIDTH else f"{text[:kept]} ... {text[-kept:]}")


def add_first_pairs(inputs: list[dict[str, Any]], pairs: list[dict[str, Any]]) -> None:
    """To the first file of each kind, as `Result.inputs` describes them."""
    by_name = {each["name"]: each for each in reversed(inputs)}
    seen = {_kind(each) for each in inputs if "first_pair" in each}
    for pair in pairs:
        if (kind := _kind(file := by_name[pair.pop("file")])) not in seen:
            file["first_pair"] = pair
            seen.add(kind)


def _kind(file: dict[str, Any]) -> str:
    return str([file["layout"], file["columns"], file["unused"]])


def reading_lines(inputs: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Every kind of file is shown, however many files come before it."""
    shown = [each for n, each in enumerate(inputs) if n < _MOST_INPUTS or "first_pair" in each]
    for file in shown:
        yield f"{one_line(file['name'], 200)}: {file['format']}, layout {file['layout']}"
        if "first_pair" in file or not any("first_pair" in each for each in shown):
            yield from (printable(f"  {line}") for line in _details(file))
    if len(inputs) > len(shown):
        yield f"and {len(inputs) - len(shown):,} more files"


def _details(file: dict[str, Any]) -> Iterator[str]:
    used = (
        role if role == name else f"{role} from {name}" for role, name in file["columns"].items()
    )
    yield f"Columns used: {', '.join(one_line(each, 120) for each in used)}"
    if (unused := file.get("unused")) is not None:  # Older manifests do not say.
        names = [one_line(name, 40) for name in unused[:_MOST_UNUSED]]
        names += [f"and {len(unused) - len(names)} more"] if len(unused) > len(names) else []
        yield f"Columns not used: {', '.join(names) or 'none'}"
    if pair := file.get("first_pair"):
        yield f"The first pair as it was read, from {pair['place']}:"
        for name in CONVERSATION_COLUMNS:
            for number, line in enumerate(pair[name] or ["(none)"]):
                yield f"  {'' if number else name:<9}{line}"
