"""Open a file by its content, whatever its name: undo compression, and turn text into UTF-8."""

import codecs
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import zstandard

from prefdata.errors import PrefdataError
from prefdata.storage import Location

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
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


class Damaged(Exception):
    """The bytes stop making sense. Whoever counts the lines adds the place."""


def content_blocks(location: Location) -> Iterator[bytes]:
    """The file's bytes, decompressed."""
    with location.open() as file:
        head = file.read(10)
        file.seek(0)
        blocks = _decompressor(head)
        # Decompressors read a few kilobytes at a time, and in an object store each is a request.
        source = file if blocks is _read_blocks else io.BufferedReader(file, 4 * BLOCK_BYTES)
        try:
            yield from blocks(source)
        except EOFError as error:
            raise Damaged("the compressed file ends too soon. Copy or download it again") from error
        except (zlib.error, gzip.BadGzipFile, zstandard.ZstdError) as error:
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
        return _decompressor(file.read(10)) is not _read_blocks


def table_format(head: bytes, name: str) -> str | None:
    """ "parquet", "arrow-file" or "arrow-stream"; None for text."""
    for start, problem in _NOT_READABLE.items():
        if head[:32].lstrip().lower().startswith(start.lower()):
            raise PrefdataError(f"{name} {problem}.")
    magics = {b"PAR1": "parquet", b"ARROW1": "arrow-file", b"\xff\xff\xff\xff": "arrow-stream"}
    return next((kind for magic, kind in magics.items() if head.startswith(magic)), None)


def text_encoding(head: bytes, given: str | None) -> str:
    encoding = next((name for bom, name in _BOMS.items() if head.startswith(bom)), given)
    if encoding is None and b"\0" in head[:4]:  # UTF-16 with no mark: ASCII has a zero half.
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    is_utf8 = encoding is None or codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")
    return "utf-8" if is_utf8 else str(encoding)


def utf8_blocks(blocks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    """Text in UTF-8, with no byte-order mark. Faults within UTF-8 are left for each row to meet."""
    if encoding == "utf-8":
        yield next(blocks, b"").removeprefix(codecs.BOM_UTF8)
        yield from blocks
        return
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        for block in blocks:
            yield decoder.decode(block).encode()
        yield decoder.decode(b"", final=True).encode()
    except UnicodeDecodeError as error:
        yield error.object[: error.start].decode(error.encoding, "ignore").encode()
        raise Damaged(f"the text is not valid {encoding}. Name the right --encoding") from error


def _decompressor(head: bytes) -> Callable[[Any], Iterator[bytes]]:
    if head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":
        return _zstd_blocks
    if head.startswith(b"\x1f\x8b"):
        return lambda file: _read_blocks(gzip.GzipFile(fileobj=file, mode="rb"))
    return _read_blocks


def _read_blocks(file: Any) -> Iterator[bytes]:
    # `read1` hands over what precedes a fault, so that the fault gets its line number.
    read = file.read1 if isinstance(file, io.BufferedIOBase) else file.read
    while block := read(BLOCK_BYTES):
        yield block


def _zstd_blocks(file: Any) -> Iterator[bytes]:
    """zstandard's own reader takes a cut file for a short one, so follow the frames here."""
    decompressor, frame = zstandard.ZstdDecompressor(max_window_size=1 << 31), None
    while data := file.read(1 << 12):  # Small steps bound what one call can expand to.
        while data:
            frame = frame or decompressor.decompressobj()
            if block := frame.decompress(data):
                yield block
            data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame is not None:
        raise EOFError
