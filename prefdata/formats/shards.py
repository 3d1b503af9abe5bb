"""Read and write the files of a prepared folder. This needs pyarrow and numpy alone."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from prefdata.errors import PrefdataError, require, require_choice
from prefdata.formats.contents import QUESTIONS, hashes_in
from prefdata.formats.manifest import (
    DROPPED,
    EVAL_TEXT,
    PACK_FOLDERS,
    TOKENIZER,
    Manifest,
    file_problems,
    read_manifest,
)
from prefdata.formats.packs import groups_of, pairs_of
from prefdata.support.arguments import checked
from prefdata.support.storage import Location


@checked
def open_shards(path: str | os.PathLike[str], *, checksums: bool = False) -> "Shards":
    """Open a finished folder, refusing one with a missing, extra or cut file.

    Each Parquet page is checked as it is read. `checksums` also hashes every file now.
    """
    folder = Location.of(path)
    manifest = read_manifest(folder)
    problem = next(file_problems(folder, manifest, checksums=checksums), None)
    require(
        problem is None,
        f"{folder} is damaged: {problem}. Restore the folder, or prepare the data again.",
    )
    return Shards(folder, manifest)


@dataclass(frozen=True)
class Shards:
    """A prepared folder. Every reader streams; `split` is "train", "eval" or "sft"."""

    folder: Location
    manifest: Manifest = field(repr=False)

    def pairs(self, split: str = "train") -> Iterator[pa.RecordBatch]:
        """One row a pair, with the token ids exactly as the trainer scores them."""
        return (pairs_of(groups_of(packs)) for packs in self.packs(split))

    def packs(self, split: str = "train") -> Iterator[pa.RecordBatch]:
        """One row a pack, as stored."""
        require_choice("split", split, PACK_FOLDERS)
        return self._read_folder(PACK_FOLDERS[split])

    def held_out(self) -> Iterator[pa.RecordBatch]:
        """The held-out pairs as text, uncut and unaugmented."""
        return self._read_folder(EVAL_TEXT)

    def dropped(self) -> Iterator[pa.RecordBatch]:
        """The place and reason of everything that was dropped."""
        return self._read_folder(DROPPED)

    def card(self, *, examples: int = 0) -> str:
        """A data card for the Hugging Face Hub, to save in the folder as README.md."""
        return str(import_module("prefdata.audit.card").card_of(self, examples=examples))

    def _read_folder(self, name: str) -> Iterator[pa.RecordBatch]:
        for file in files_in(self, name):
            yield from read_row_groups(file)


def files_in(shards: Shards, name: str) -> list[Location]:
    paths = (entry["path"] for entry in shards.manifest["files"])
    return [shards.folder / path for path in paths if path.startswith(f"{name}/")]


def stored_tokenizer(shards: Shards) -> str:
    """The `tokenizer.json` that made the ids."""
    (file,) = files_in(shards, TOKENIZER)
    return file.read_bytes().decode()


def stored_questions(file: Location) -> Any:
    """The hashes of the questions in a file of packs, or None if it does not list them."""
    with file.open() as source:
        listed = (pq.read_metadata(source).metadata or {}).get(QUESTIONS.encode())
    return None if listed is None else hashes_in(listed)


def read_row_groups(
    file: Location, indices: Sequence[int] | None = None, columns: Sequence[str] | None = None
) -> Iterator[pa.RecordBatch]:
    """One batch for each of a file's row groups, or for those at `indices`."""
    try:
        with file.open() as source:
            parquet = pq.ParquetFile(source, page_checksum_verification=True)
            for index in range(parquet.num_row_groups) if indices is None else indices:
                table = parquet.read_row_group(index, columns=columns, use_threads=False)
                yield from table.combine_chunks().to_batches()
    except (OSError, pa.ArrowException) as error:
        raise PrefdataError(
            f"{file} is damaged ({error}). Restore it, or prepare the data again."
        ) from error


_PACKS_IN_ROW_GROUP = 64
_TEXT_ROWS_IN_ROW_GROUP = 1024
_TOKENS = "tokens.list.element.list.element"


def stage_table(
    staged: Location, folder: str, number: int, table: pa.Table, questions: str | None = None
) -> dict[str, Any]:
    holds_packs = folder in PACK_FOLDERS.values()
    buffer, table = pa.BufferOutputStream(), table.replace_schema_metadata()
    with pq.ParquetWriter(
        buffer,
        table.schema,
        compression="zstd",
        compression_level=1,
        # Splitting ids into byte planes halves the time to compress them, for 4% more bytes.
        column_encoding={_TOKENS: "BYTE_STREAM_SPLIT"} if holds_packs else None,
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
        write_batch_size=1 << 16 if holds_packs else None,
    ) as writer:
        writer.write_table(table, _PACKS_IN_ROW_GROUP if holds_packs else _TEXT_ROWS_IN_ROW_GROUP)
        if holds_packs and questions:
            writer.add_key_value_metadata({QUESTIONS: questions})
    return stage_bytes(staged, folder, number, ".parquet", buffer.getvalue(), len(table))


def stage_bytes(
    staged: Location, folder: str, number: int, suffix: str, content: bytes | pa.Buffer, rows: int
) -> dict[str, Any]:
    sha256 = hashlib.sha256(content).hexdigest()
    path = f"{folder}/{number:05d}-{sha256[:12]}{suffix}"
    (staged / path).write_bytes(content, durable=True)
    return {"path": path, "bytes": len(content), "sha256": sha256, "rows": rows}
