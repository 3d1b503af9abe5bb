"""Stream a Parquet or Arrow file in small batches of plain types."""

import contextlib
import math
import tempfile
from collections import deque
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from prefdata.errors import PrefdataError, require
from prefdata.io.opening import BLOCK_BYTES, Damaged, InputFile, is_compressed
from prefdata.io.rows import BATCH_ROWS
from prefdata.support.spans import is_binary


def table_batches(
    file: InputFile, kind: str, blocks: Iterator[bytes], batch_bytes: int
) -> Iterator[pa.RecordBatch]:
    return _resized(_checked_batches(file, kind, blocks), batch_bytes)


def _checked_batches(
    file: InputFile, kind: str, blocks: Iterator[bytes]
) -> Iterator[pa.RecordBatch]:
    rows = 0
    try:
        with _seekable(file, _refuse_joined(file, blocks)) as source:
            for batch in _read_batches(source, kind):
                batch.validate(full=True)
                yield pa.record_batch(list(map(_plain, batch.columns)), names=batch.schema.names)
                rows += len(batch)
    except (pa.ArrowException, OSError, Damaged) as error:
        raise PrefdataError(
            f"{file.name}, after row {rows}: this {kind} file is cut short or damaged ({error}). "
            "Copy or download it again."
        ) from error


def _refuse_joined(file: InputFile, blocks: Iterator[bytes]) -> Iterator[bytes]:
    """A reader sees only the last footer of files joined by `cat`, and may not even fail."""
    tail = b""
    for block in blocks:
        for seam in (b"\0PAR1PAR1", b"\0ARROW1ARROW1"):
            is_joined = seam in block or seam in tail + block[:16]
            require(not is_joined, f"{file.name} is several files joined. Pass them separately.")
        tail = block[-16:]
        yield block


def _resized(batches: Iterator[pa.RecordBatch], batch_bytes: int) -> Iterator[pa.RecordBatch]:
    """Cut large batches and join small ones."""
    for _, alike in groupby(batches, lambda batch: batch.schema):
        held: list[pa.RecordBatch] = []
        fullness = 0.0
        for batch in alike:
            row_share = max(batch.nbytes / max(1, len(batch)) / batch_bytes, 1 / BATCH_ROWS)
            step = math.ceil(1 / row_share)
            for start in range(0, len(batch), step):
                held.append(batch.slice(start, step))
                if (fullness := fullness + len(held[-1]) * row_share) >= 1:
                    yield pa.concat_batches(held)
                    held, fullness = [], 0.0
        if held:
            yield pa.concat_batches(held)


def _read_batches(source: Any, kind: str) -> Iterator[pa.RecordBatch]:
    if kind == "parquet":
        # Buffered reads hold a page at a time, even where the file is one row group.
        parquet = pq.ParquetFile(
            source, buffer_size=BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        yield from parquet.iter_batches(batch_size=256, use_threads=False)
    elif kind == "arrow-file":
        reader = pa.ipc.open_file(source)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        while source.tell() < source.size():  # `cat` joins streams.
            yield from pa.ipc.open_stream(source)


@contextlib.contextmanager
def _seekable(file: InputFile, blocks: Iterator[bytes]) -> Iterator[pa.NativeFile]:
    if not is_compressed(file.location):
        deque(blocks, maxlen=0)
        with file.location.open() as source:
            yield source
        return
    with tempfile.NamedTemporaryFile() as copy:
        copy.writelines(blocks)
        copy.flush()
        with pa.OSFile(copy.name) as source:
            yield source


def _plain(column: pa.Array) -> pa.Array:
    """Without dictionaries, views or extension types, so that any two batches can be joined."""
    if pa.types.is_dictionary(column.type):  # Arrow cannot cast a dictionary of views directly.
        return _plain(column.dictionary).take(column.indices)
    # Some writers store text as bytes. Other bytes, such as an image's, stay as they are.
    with contextlib.suppress(pa.ArrowInvalid):
        return column.cast(_plain_type(column.type, pa.large_string()))
    return column.cast(_plain_type(column.type, pa.large_binary()))


def _plain_type(kind: pa.DataType, for_bytes: pa.DataType, in_list: bool = False) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return _plain_type(kind.storage_type, for_bytes, in_list)
    if pa.types.is_dictionary(kind):
        return _plain_type(kind.value_type, for_bytes)
    if pa.types.is_string_view(kind):
        return pa.large_string()
    if is_binary(kind):
        return for_bytes
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.large_list(_plain_type(kind.value_type, for_bytes, in_list=True))
    if pa.types.is_struct(kind):
        # Inside a list, Arrow's cast gives a field of the null type the wrong length.
        kinds = {f.name: pa.string() if in_list and f.type == pa.null() else f.type for f in kind}
        return pa.struct({name: _plain_type(k, for_bytes, in_list) for name, k in kinds.items()})
    return kind
