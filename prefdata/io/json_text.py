"""Cut JSON Lines, JSON arrays and their common variations into one JSON text for each row."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import msgspec
import orjson

from prefdata.io.limits import MAX_ROW_BYTES, TOO_DEEP, TOO_LARGE, BadRow
from prefdata.io.opening import Damaged
from prefdata.io.values import WrittenNumber, check_nesting, is_message

NOT_UTF8 = "it is not UTF-8 text; name the file's --encoding, such as cp1252 for Excel on Windows"

# A row's line, and its JSON text or what is wrong with it.
RawRow = tuple[int, bytes | BadRow]

_BLANK = b" \t\r\n\x0c\x1a" + codecs.BOM_UTF8
_NOT_SPACE = re.compile(r"[^ \t\r\n\ufeff\x1a]")
_STARTS_AS_JSON = re.compile(rb"""\s*(\{\s*["'}]|\{\s*$|\[\s*([{\[\]]|$))""")
_EXACT = json.JSONDecoder(parse_float=WrittenNumber)


def starts_as_json(head: bytes) -> bool:
    return _STARTS_AS_JSON.match(head) is not None


def has_json_line(head: bytes) -> bool:
    """Whether JSON Lines begin a little later, in which case the first lines are bad rows."""
    return any(_is_object(line) for line in head.splitlines()[:5])


def json_rows(head: bytes, blocks: Iterator[bytes]) -> Iterator[RawRow]:
    if b"\n" not in head and b"\r" in head:  # JSON has no raw carriage return inside a string.
        head, blocks = head.replace(b"\r", b"\n"), (block.replace(b"\r", b"\n") for block in blocks)
    return _unwrap_lone_table(line_rows(blocks) if is_json_lines(head) else _values(blocks))


def is_json_lines(head: bytes) -> bool:
    first, second, *_ = [line for line in head.split(b"\n", 64) if line.strip(_BLANK)] + [b"", b""]
    return not first.lstrip().startswith(b"[") and (
        _is_object(first)
        or (first.strip() != b"{" and second.startswith(b'{"'))
        or b"{" not in first
    )


def parse_row(raw: bytes, *, exact: bool = False) -> Any:
    """`exact` keeps the digits of fractions, at some cost in speed."""
    if not exact:
        try:
            value = msgspec.json.decode(raw)  # orjson would round a large whole number.
        except (ValueError, RecursionError):
            pass  # Python's parser takes NaN as well, and words its errors better.
        else:
            check_nesting(value)
            return value
    try:
        value = _EXACT.decode(raw.decode())
        check_nesting(value)
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeDecodeError:
        raise BadRow(NOT_UTF8) from None
    except UnicodeEncodeError as error:
        escape = error.object[error.start].encode("unicode_escape").decode()
        raise BadRow(f"it has the lone surrogate {escape}, half of a character") from None
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except ValueError as error:
        raise BadRow(_not_json(error)) from None
    return value


def _not_json(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"it is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return f"it is not valid JSON ({str(error)[:60]})"


def _is_object(line: bytes) -> bool:
    try:
        return isinstance(_EXACT.raw_decode(line.strip(_BLANK).decode(errors="replace"))[0], dict)
    except (ValueError, RecursionError):
        return False


def line_rows(blocks: Iterable[bytes]) -> Iterator[RawRow]:
    number, pending, pending_bytes = 1, list[bytes](), 0
    try:
        for block in chain(blocks, [b"\n"]):
            *lines, rest = block.split(b"\n")
            if lines:
                if pending_bytes <= MAX_ROW_BYTES:
                    lines[0] = b"".join([*pending, lines[0]])
                else:
                    lines[0] = b""  # Refused already.
                pending, pending_bytes = [], 0
            for line in lines:
                if line[:1] != b"{":
                    line = line.strip(_BLANK)
                if len(line) > MAX_ROW_BYTES:
                    yield number, BadRow(TOO_LARGE)
                elif line:
                    yield number, line
                number += 1
            if pending_bytes <= MAX_ROW_BYTES:
                pending.append(rest)
                pending_bytes += len(rest)
                if pending_bytes > MAX_ROW_BYTES:
                    yield number, BadRow(TOO_LARGE)
    except Damaged as error:
        raise Damaged(f"line {number}: {error}") from error


def split_joined(raw: bytes) -> list[bytes]:
    """The rows of a line on which `cat` joined one file's last row to the next file's first."""
    try:
        rows = [row for _, row in _values(iter([raw]))]
    except Damaged:
        return [raw]
    return [row for row in rows if isinstance(row, bytes)] if len(rows) > 1 else [raw]


class _Cursor:
    """A place in text that arrives in blocks."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._text, self._at, self.line = "", 0, 1

    def peek(self) -> str:
        """Move to the next character that is not space, and return it; "" at the end."""
        while not (match := _NOT_SPACE.search(self._text, self._at)):
            self.advance(len(self._text) - self._at)
            if not self._read_more():
                return ""
        self.advance(match.start() - self._at)
        return match[0]

    def advance(self, characters: int) -> None:
        self.line += self._text.count("\n", self._at, self._at + characters)
        self._at += characters

    def take_value(self) -> bytes:
        while True:
            try:
                _, end = _EXACT.raw_decode(self._text, self._at)
            except RecursionError:
                raise Damaged(TOO_DEEP) from None
            except ValueError as error:
                # Only an open string, or a fault at the very end, can be mended by more text.
                at = getattr(error, "pos", self._at)
                is_cut = "Unterminated" in str(error) or at >= len(self._text) - 16
                if is_cut and len(self._text) - self._at > MAX_ROW_BYTES:
                    raise Damaged(
                        f"{TOO_LARGE}. Save the data as JSON Lines, a row to a line"
                    ) from None
                if not (is_cut and self._read_more()):
                    self.advance(at - self._at)
                    raise Damaged(
                        f"{_not_json(error)}. Correct it, or copy the file again"
                    ) from None
            else:
                raw = self._text[self._at : end].encode(errors="surrogateescape")
                self.advance(end - self._at)
                return raw

    def _read_more(self) -> bool:
        """Double what is pending, so that a large value is not parsed again for every block."""
        parts, wanted = [self._text[self._at :]], len(self._text) - self._at
        for block in self._blocks:
            parts.append(self._decoder.decode(block))
            if (wanted := wanted - len(block)) < 0:
                break
        if len(parts) > 1:
            self._text, self._at = "".join(parts), 0
        return len(parts) > 1


def _values(blocks: Iterator[bytes]) -> Iterator[RawRow]:
    """Each top-level object, and each item of each top-level array."""
    cursor = _Cursor(blocks)

    def row() -> RawRow:
        line, raw = cursor.line, cursor.take_value()
        return line, raw if len(raw) <= MAX_ROW_BYTES else BadRow(TOO_LARGE)

    try:
        while character := cursor.peek():
            if character != "[":
                yield row()
                continue
            cursor.advance(1)
            while (character := cursor.peek()) != "]":
                if not character:
                    raise Damaged("the file ends inside its array. Copy or download it again")
                yield row()
                if (character := cursor.peek()) == ",":
                    cursor.advance(1)
                elif character not in ("]", ""):
                    raise Damaged("it is not valid JSON (a comma is missing). Correct it")
            cursor.advance(1)
    except Damaged as error:
        raise Damaged(f"line {cursor.line}: {error}") from error


def _unwrap_lone_table(rows: Iterator[RawRow]) -> Iterator[RawRow]:
    """A file that is one object may be a whole table, such as pandas writes by default."""
    first = next(rows, None)
    if first is None:
        return
    line, raw = first
    second = next(rows, None) if isinstance(raw, bytes) else None
    if second is None and isinstance(raw, bytes):
        try:
            records = _records_in(parse_row(raw, exact=True))
        except BadRow:
            records = None
        if records is not None:
            yield from ((line, orjson.dumps(record, default=_as_written)) for record in records)
            return
    yield first
    if second is not None:
        yield second
    yield from rows


def _as_written(number: WrittenNumber) -> orjson.Fragment:
    return orjson.Fragment(number.text)


def _records_in(document: Any) -> list[Any] | None:
    def is_rows(value: Any) -> bool:
        return isinstance(value, list) and all(
            isinstance(v, dict) and not is_message(v) for v in value
        )

    if not isinstance(document, dict) or not document:
        return None
    values = list(document.values())
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        names, rows = list(map(str, document["columns"])), document["data"]
        fits = all(isinstance(row, list) and len(row) == len(names) for row in rows)
        return [dict(zip(names, row, strict=True)) for row in rows] if fits else None
    lists = [key for key, value in document.items() if isinstance(value, list)]
    wrappers = ("data", "rows", "records", "items", "examples", "samples", "pairs", "train")
    if (
        len(lists) == 1
        and (len(document) == 1 or lists[0] in wrappers)
        and is_rows(document[lists[0]])
    ):
        return list(document[lists[0]])
    if all(isinstance(value, dict) and not is_message(value) for value in values):
        if all(key.isdigit() for key in document):
            return values
        if all(value.keys() == values[0].keys() for value in values):
            return [{name: cells[key] for name, cells in document.items()} for key in values[0]]
    is_columns = len(lists) == len(document) and len({len(value) for value in values}) == 1
    if is_columns and not any(is_message(cell) for value in values for cell in value[:1]):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    return None
