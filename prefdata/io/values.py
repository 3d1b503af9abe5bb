"""Single values of a row: text, numbers, and lists that were saved as text."""

import ast
import contextlib
import json
import math
import re
import warnings
from typing import Any

from prefdata.io.limits import MAX_NESTING, TOO_DEEP, BadRow

# A JSON or Python string, a piece of numpy's `array(..., dtype=object)`, or any other token.
_TOKEN = re.compile(
    r"""("(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+')|(array\(|,\s*dtype=[^)]{1,20}\)|\))|([\w.+-]+|\S)""",
    re.DOTALL,
)
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(\d{1,2}|\d{4,}))")
NO_VALUE = ("", "n/a", "na", "nan", "none", "null")
_BRACKETS = {"[": 1, "{": 1, "]": -1, "}": -1}


class InexactNumber(Exception):
    """A fraction stands where text should, so the row must be parsed again to keep its digits."""


class WrittenNumber(float):
    """A number that remembers how it was written."""

    text: str

    def __new__(cls, text: str) -> "WrittenNumber":
        number = super().__new__(cls, text)
        number.text = text
        return number


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def text_of(value: Any, name: str) -> str:
    """A scalar as it was written. A missing one is empty, and is then dropped as such."""
    if isinstance(value, str):
        return value
    if is_missing(value):
        return ""
    if isinstance(value, WrittenNumber):
        return value.text
    if isinstance(value, float):
        raise InexactNumber
    if isinstance(value, int):
        return json.dumps(value)
    if isinstance(value, bytes):
        raise BadRow(f"{name} holds bytes that are not UTF-8 text")
    raise BadRow(f"{name} holds a {type(value).__name__}, where text should be")


def number_of(value: Any, name: str) -> float | None:
    if isinstance(value, str):
        value = value.strip().replace("\N{MINUS SIGN}", "-")
        if value.casefold() in NO_VALUE:
            return None
        if _DECIMAL_COMMA.fullmatch(value):
            value = value.replace(",", ".")
    try:
        return None if value is None or math.isnan(number := float(value)) else number
    except (TypeError, ValueError, OverflowError):
        raise BadRow(f"{name} holds {str(value)[:40]!r}, which is not a number") from None


def label_of(value: Any) -> str:
    """A label without regard to case, spacing, or having passed through a float column."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = "" if is_missing(value) else re.sub(r"[\s_-]+", "_", str(value).strip().casefold())
    return re.sub(r"^_(?=\d)", "-", re.sub(r"(?<=\d)[.,]0+$", "", text))


def decoded(value: Any, name: str) -> Any:
    """A list or object, which may have been saved as JSON, as Python's repr or as numpy's."""
    if not isinstance(value, str):
        return None if is_missing(value) else value
    if not value.strip():
        return None
    try:
        try:
            result = json.loads(value, parse_float=WrittenNumber)
        except ValueError:
            with warnings.catch_warnings(action="ignore"):
                result = ast.literal_eval(_as_python_literal(value))
        check_nesting(result)
        json.dumps(result, ensure_ascii=False).encode()  # Refuses `...`, sets and lone surrogates.
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise BadRow(f"{name} holds {value[:40]!r}, which is not a whole list or object") from None
    return result


def check_nesting(value: Any, room: int = MAX_NESTING) -> None:
    if isinstance(value, dict | list):
        if not room:
            raise BadRow(TOO_DEEP)
        for child in value.values() if isinstance(value, dict) else value:
            if not isinstance(child, str):
                check_nesting(child, room - 1)


def with_written_numbers(value: Any) -> Any:
    """For values whose own digits are lost, each fraction is written as Python writes it."""
    if isinstance(value, dict):
        return {key: with_written_numbers(child) for key, child in value.items()}
    if isinstance(value, list):
        return [with_written_numbers(child) for child in value]
    return WrittenNumber(repr(value)) if isinstance(value, float) else value


def from_arrow(value: Any) -> Any:
    """Undo Arrow's habit of giving every object the keys of all the others, and decode bytes."""
    if isinstance(value, dict):
        return {key: from_arrow(child) for key, child in value.items() if child is not None}
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode()
    return [from_arrow(child) for child in value] if isinstance(value, list) else value


def _as_python_literal(text: str) -> str:
    """numpy leaves out commas, and Python would silently join the strings on either side."""
    tokens: list[str] = []
    depth, after_value = 0, False
    for match in _TOKEN.finditer(text):
        string, wrapper, other = match.groups()
        if wrapper:
            continue
        token = string or {"nan": "None"}.get(other, other)
        depth += _BRACKETS.get(token, 0)
        if depth > MAX_NESTING:
            raise BadRow(TOO_DEEP)
        if other in ("'", '"'):
            raise ValueError("a string is never closed")
        if after_value and token not in (",", ":", "]", "}"):
            tokens.append(",")
        tokens.append(token)
        after_value = token not in (",", ":", "[", "{")
    return "".join(tokens)


ROLE_KEYS = ("role", "from")


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(str(key).casefold() in ROLE_KEYS for key in value)
