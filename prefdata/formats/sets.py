"""The evaluation-set file. Reading it takes pyarrow alone."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_128_hexdigest

from prefdata.errors import PrefdataError, require
from prefdata.support.storage import Location

FORMAT_NAME = "prefdata-evalset"
FORMAT_VERSION = 1
TRAJECTORY_VERSION = 2  # A response may have several messages.
METADATA_KEY = b"prefdata"

# Rows of these sets are for a policy to answer; those of the others, for a model to score.
PROMPT_SETS = ("prompts", "instructions")
CANDIDATE = "candidate"  # The set of a lone reply that is scored. No file holds it.
# These hold the source pairs unchanged.
ORIGINAL_SETS = ("plain", "stratified")

# What a report needs to know of a row. Scores and generations carry these along.
FACTS = pa.schema(
    [
        ("key", pa.string()),
        ("id", pa.string()),
        ("prompt_id", pa.string()),
        ("set", pa.string()),
        ("variant", pa.string()),
        ("direction", pa.string()),
        ("word_limit", pa.int32()),
        ("chosen_words", pa.int32()),
        ("rejected_words", pa.int32()),
        ("word_counter", pa.string()),
    ]
)
REASONING = ("chosen_reasoning_words", "rejected_reasoning_words")  # Of those words. Optional.
STYLES = ("chosen_style", "rejected_style")  # RM-Bench's, from plainest to richest.
# Where a row gave several pairs: which row, how many, and which two of its replies. Optional.
CANDIDATES = {
    "candidates_id": pa.string(),
    "candidate_pairs": pa.int32(),
    "chosen_candidate": pa.string(),
    "rejected_candidate": pa.string(),
}
# For a report's breakdowns, and optional: where a pair is from, and its gap in each other measure.
SOURCE, GAP_IN = "source", "gap_in_"
TEXTS = ("prompt", "chosen", "rejected", "rejected_prompt")


def breakdown_type(name: str) -> pa.DataType | None:
    return pa.float64() if name.startswith(GAP_IN) else pa.string() if name == SOURCE else None


def prompt_key(prompt: Sequence[Mapping[str, Any]], tools: str | None = None) -> str:
    """The key of a row to answer. Answers from any source meet on it."""
    messages = [sorted((k, v) for k, v in message.items() if v is not None) for message in prompt]
    return xxh3_128_hexdigest(json.dumps([messages, tools]).encode())


def header_of(path: str | os.PathLike[str]) -> dict[str, Any] | None:
    """What an evaluation set says of itself, or None if `path` is anything else."""
    location = Location.of(path)
    if not location.is_file():
        return None
    try:
        with location.open() as file:
            header = json.loads((pq.read_metadata(file).metadata or {})[METADATA_KEY])
    except (pa.ArrowException, OSError, KeyError, ValueError):
        return None
    if not isinstance(header, dict) or header.get("format") != FORMAT_NAME:
        return None
    require(
        header.get("format_version") in (FORMAT_VERSION, TRAJECTORY_VERSION),
        f"{path} has format version {header.get('format_version')}, and this release reads "
        f"up to version {TRAJECTORY_VERSION}. Upgrade prefdata.",
    )
    return header


class EvalSetFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name, self._location = os.fspath(path), Location.of(path)
        require(self._location.is_file(), f"There is no file {path}. Check the path.")
        require(
            header_of(path), f"{path} is not an evaluation set. Make one with `prefdata evalset`."
        )
        with self._location.open() as file:
            self.schema = pq.read_schema(file)
        for column in (*FACTS.names, *TEXTS):
            require(
                column in self.schema.names,
                f"{path} has lost its column {column!r}. Make it again with `prefdata evalset`.",
            )

    @property
    def fact_columns(self) -> list[str]:
        kinds = dict(zip(self.schema.names, self.schema.types, strict=True))
        columns: list[str] = FACTS.names
        for names in (REASONING, STYLES):
            if all(pa.types.is_integer(kinds.get(name, pa.null())) for name in names):
                columns += names
        columns += [name for name, kind in kinds.items() if kind == breakdown_type(name)]
        return columns + list(CANDIDATES) * (kinds.keys() >= set(CANDIDATES))

    def facts(self) -> pa.Table:
        return pa.concat_tables(self.tables(1 << 20, self.fact_columns))

    def tables(self, rows: int, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """The file in parts of at most `rows`, with those of `columns` that it has."""
        names = [name for name in columns or self.schema.names if name in self.schema.names]
        try:
            with self._location.open() as file:
                parquet = pq.ParquetFile(file, page_checksum_verification=True)
                for batch in parquet.iter_batches(rows, columns=names):
                    yield pa.Table.from_batches([batch])
        except (pa.ArrowException, OSError) as error:
            raise PrefdataError(f"{self.name} is damaged ({error}). Make it again.") from error


class EvalSetParts(EvalSetFile):
    """The same rows, in tables that are loaded one at a time."""

    def __init__(self, name: str, parts: Sequence[Callable[[], pa.Table]]) -> None:
        self.name, self.schema, self._parts = name, parts[0]().schema, parts

    @staticmethod
    def of(name: str, table: pa.Table) -> "EvalSetParts":
        return EvalSetParts(name, [lambda: table])

    def tables(self, rows: int, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        names = [name for name in columns or self.schema.names if name in self.schema.names]
        for table in (load().select(names) for load in self._parts):
            yield from (table.slice(start, rows) for start in range(0, len(table), rows))
