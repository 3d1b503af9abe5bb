"""Write a folder's Parquet files, each named by its content."""

import hashlib
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from prefdata.shards.format import PACK_FOLDERS
from prefdata.storage import Location

_PACKS_IN_ROW_GROUP = 64
_TEXT_ROWS_IN_ROW_GROUP = 1024
_TOKENS = "tokens.list.element.list.element"


def stage_table(staged: Location, folder: str, number: int, table: pa.Table) -> dict[str, Any]:
    holds_packs = folder in PACK_FOLDERS.values()
    buffer = pa.BufferOutputStream()
    pq.write_table(
        table,
        buffer,
        row_group_size=_PACKS_IN_ROW_GROUP if holds_packs else _TEXT_ROWS_IN_ROW_GROUP,
        compression="zstd",
        compression_level=1,
        # Splitting ids into byte planes halves the time to compress them, for 4% more bytes.
        column_encoding={_TOKENS: "BYTE_STREAM_SPLIT"} if holds_packs else None,
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
    )
    return stage_bytes(staged, folder, number, ".parquet", buffer.getvalue(), len(table))


def stage_bytes(
    staged: Location, folder: str, number: int, suffix: str, content: bytes | pa.Buffer, rows: int
) -> dict[str, Any]:
    sha256 = hashlib.sha256(content).hexdigest()
    path = f"{folder}/{number:05d}-{sha256[:12]}{suffix}"
    (staged / path).write_bytes(content, durable=True)
    return {"path": path, "bytes": len(content), "sha256": sha256, "rows": rows}
