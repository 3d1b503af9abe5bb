"""Open a file by its content, whatever its name: undo compression, and turn text into UTF-8."""

import codecs
import functools
import gzip
import io
import json
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from prefdata.errors import PrefdataError
from prefdata.support.storage import Location

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK_BYTES = 1 << 20
_SEEK_BYTES = 1 << 16

_NOT_READABLE = {
    b"BZh91AY": "is compressed with bzip2. Unpack it, or use gzip or zstd",
    b"\xfd7zXZ": "is compressed with xz. Unpack it, or use gzip or zstd",
    b"PK\x03\x04": "is a zip archive or an Excel workbook. Unpack it, or save it as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook. Save it as CSV UTF-8",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`",
    b"<!doctype html": "is a web page, not data. Download the raw file",
    b"<html": "is a web page, not data. Download the raw file",
    b"\x80\x04\x95": "is a pickle, which is not safe to open. Save the data as Parquet or JSONL",
    b"\x80\x05\x95": "is a pickle, which is not safe to open. Save the data as Parquet or JSONL",
}


class Damaged(Exception):
    """The bytes stop making sense. Whoever counts the lines adds the place."""


def content_blocks(location: Location) -> Iterator[bytes]:
    """The file's bytes, decompressed."""
    with location.open() as file:
        # Decompressors read a few kilobytes at a time, and in an object store each is a request.
        stream = io.BufferedReader(file, 4 * BLOCK_BYTES)
        if decompress := _decompressor(stream.peek()[:4]):
            stream = decompress(stream)
        try:
            # `read1` hands over what precedes a fault, so that the fault gets its line number.
            yield from iter(lambda: stream.read1(BLOCK_BYTES), b"")
        except EOFError as error:
            raise Damaged("the compressed file ends too soon. Copy or download it again") from error
        except (zlib.error, gzip.BadGzipFile, zstd.ZstdError) as error:
            raise Damaged(f"the compressed file is damaged ({error}). Copy it again") from error


def line_blocks(location: Location, start: int, end: int) -> Iterator[bytes]:
    """The whole lines that begin at or after byte `start`, and before `end`."""
    with location.open() as file:
        at = _line_start(file, start, end)
        stop = _line_start(file, end, file.size()) if at < end else at
        for offset in range(at, stop, BLOCK_BYTES):
            yield file.read_at(min(BLOCK_BYTES, stop - offset), offset)


def _line_start(file: Any, start: int, end: int) -> int:
    """Where the first line from `start` on begins, or `end` if none does before it."""
    if start == 0:
        return 0
    for offset in range(start - 1, end, _SEEK_BYTES):
        if (newline := file.read_at(_SEEK_BYTES, offset).find(b"\n")) >= 0:
            return min(offset + int(newline) + 1, end)
    return end


def is_compressed(location: Location) -> bool:
    with location.open() as file:
        return _decompressor(file.read(4)) is not None


def table_format(head: bytes, name: str) -> str | None:
    """ "parquet", "arrow-file" or "arrow-stream"; None for text."""
    for start, problem in _NOT_READABLE.items():
        if head[:32].lstrip().lower().startswith(start.lower()):
            raise PrefdataError(f"{name} {problem}.")
    magics = {b"PAR1": "parquet", b"ARROW1": "arrow-file", b"\xff\xff\xff\xff": "arrow-stream"}
    return next((kind for magic, kind in magics.items() if head.startswith(magic)), None)


def text_encoding(head: bytes, given: str | None) -> str:
    """A byte-order mark wins over `given`."""
    found: str = json.detect_encoding(head)
    if given and found not in ("utf-8-sig", "utf-16", "utf-32"):
        found = codecs.lookup(given).name
    elif found == "utf-8" and b"\0" in head[:4]:  # That call expects ASCII at the start.
        found = "utf-16-le"
    return found.removesuffix("-sig")


def utf8_blocks(blocks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    """Text in UTF-8, with no byte-order mark. Faults within UTF-8 are left for each row to meet."""
    if encoding == "utf-8":
        yield next(blocks, b"").removeprefix(codecs.BOM_UTF8)
        yield from blocks
        return
    try:
        yield from map(str.encode, codecs.iterdecode(blocks, encoding))
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):  # The rows before the fault still count.
            yield error.object[: error.start].decode(error.encoding, "ignore").encode()
        raise Damaged(f"the text is not valid {encoding}. Name the right --encoding") from error


def _decompressor(head: bytes) -> Callable[[Any], Any] | None:
    """Not Arrow's, which refuses `zstd --long=31` and gzip that is padded with zeros."""
    if head == b"\x28\xb5\x2f\xfd" or head[1:] == b"\x2a\x4d\x18":
        return functools.partial(
            zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}
        )
    return gzip.open if head.startswith(b"\x1f\x8b") else None


@dataclass(frozen=True)
class InputFile:
    name: str
    location: Location
