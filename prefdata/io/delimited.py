"""CSV and TSV. Every cell stays the text that it is."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import orjson

from prefdata.io.json_text import NOT_UTF8, RawRow
from prefdata.io.limits import MAX_ROW_BYTES, TOO_LARGE, BadRow
from prefdata.io.opening import Damaged

_DELIMITERS = ",\t;|"
_TITLE_ROWS = 20


class _Header(NamedTuple):
    delimiter: str
    padded: bool  # A space follows each delimiter.
    lines_above: int
    is_recognised: bool = False


def delimited_rows(
    head: bytes,
    blocks: Iterator[bytes],
    is_header: Callable[[tuple[str, ...]], bool],
    notes: Counter[str],
) -> Iterator[RawRow]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    sample = head.decode(errors="replace")
    header = _find_header(sample, is_header)
    # If no line break at all is a bare "\n", the file was converted whole, inside its cells too.
    converted = "\r" in sample and not re.search(r"(?<!\r)\n", sample)

    lines = _text_lines(blocks)
    notes["lines_above_header"] += sum(bool(t.strip()) for t in islice(lines, header.lines_above))
    reader = csv.reader(
        lines, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True
    )
    line = header.lines_above + 1
    try:
        titles = _trimmed(next(reader, []))
        names = _named(titles)
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise Damaged(f"the header has the column {repeated[0]!r} twice. Rename one")
        known = {title.casefold() for title in titles if title}
        line = header.lines_above + reader.line_num + 1
        for cells in reader:
            if _is_another_header(cells, titles, known, is_header):
                notes["repeated_headers"] += 1
                names = _named(_trimmed(cells))  # Files joined by `cat` may order them differently.
            elif any(cell.strip() for cell in cells) and cells != ["\x1a"]:
                if converted and any("\r" in cell for cell in cells):
                    cells = [cell.replace("\r\n", "\n").replace("\r", "\n") for cell in cells]
                    notes["line_ends_in_cells"] += 1
                yield line, _as_json(names, cells)
            line = header.lines_above + reader.line_num + 1
    except csv.Error as error:
        problem = f"it is not valid CSV ({error}). Quote each cell that has a quote or a line break"
        raise Damaged(f"line {line}: {TOO_LARGE if 'limit' in str(error) else problem}") from error
    except Damaged as error:
        raise Damaged(f"line {line}: {error}") from error


def has_header(head: bytes, is_header: Callable[[tuple[str, ...]], bool]) -> bool:
    return _find_header(head.decode(errors="replace"), is_header).is_recognised


def _find_header(sample: str, is_header: Callable[[tuple[str, ...]], bool]) -> _Header:
    """The first line that names a layout's columns; failing that, the one with most cells."""
    guesses = []
    for above, line in enumerate(islice(io.StringIO(sample, newline=""), _TITLE_ROWS)):
        for delimiter in _DELIMITERS:
            try:
                cells = next(
                    csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True), []
                )
            except csv.Error:
                continue
            padded = line.count(delimiter + " ") == line.count(delimiter) > 0
            header = _Header(delimiter, padded, above)
            if is_header(tuple(_trimmed(cells))):
                return header._replace(is_recognised=True)
            filled = [cell for cell in cells if cell.strip()]
            if len(filled) > 1:
                guesses.append((above, -len(filled), header))
    return min(guesses)[2] if guesses else _Header(",", False, 0)


def _is_another_header(
    cells: list[str],
    titles: list[str],
    known: set[str],
    is_header: Callable[[tuple[str, ...]], bool],
) -> bool:
    """A row of data may hold the same words as a header, so it takes more than those."""
    if any(len(cell) > 200 for cell in cells):
        return False
    names = _trimmed(cells)
    shared = {place: name for place, name in enumerate(names) if name.casefold() in known}
    if not shared or not (names == titles or is_header(tuple(names))):
        return False
    if 2 * len(shared) > len(known) or len(names) != len(titles) or cells[0][:1] == "\ufeff":
        return True
    if not all(name in titles for name in shared.values()):  # Even their capitals differ.
        return False
    if all(titles[place] == name for place, name in shared.items()):
        return True
    raise Damaged(
        f"{', '.join(names)!r} may be a row of data, or the header of another file that was "
        "joined to this one. Pass joined files separately, or save the data as JSON Lines"
    )


def _trimmed(cells: list[str]) -> list[str]:
    names = [cell.strip('\ufeff" \t\xa0') for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _named(titles: list[str]) -> list[str]:
    return [title or f"column_{number}" for number, title in enumerate(titles, 1)]


def _as_json(names: list[str], cells: list[str]) -> bytes | BadRow:
    if len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
        return BadRow(
            f"it has {len(cells)} cells, and the header has {len(names)}; "
            "a cell with a separator or a line break in it must be quoted"
        )
    try:
        raw = orjson.dumps(dict(zip(names, cells, strict=False)))
    except orjson.JSONEncodeError:
        return BadRow(NOT_UTF8)
    return raw if len(raw) <= MAX_ROW_BYTES else BadRow(TOO_LARGE)


def _text_lines(blocks: Iterable[bytes]) -> Iterator[str]:
    rest = ""
    for text in codecs.iterdecode(blocks, "utf-8", "surrogateescape"):
        # The last line is held back: more of it, or the "\n" of its "\r\n", may follow.
        *lines, rest = io.StringIO(rest + text, newline="").readlines()
        yield from lines
        if len(rest) > MAX_ROW_BYTES:
            raise Damaged(TOO_LARGE)
    if rest:
        yield rest
