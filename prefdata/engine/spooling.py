"""Write rows that are in memory to a file, so that workers can read them like any other."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from prefdata.errors import require
from prefdata.sources.inputs import InMemory, InputFile
from prefdata.storage import Location

_BATCH_ROWS = 256


def spool(source: InMemory, target: Location) -> InputFile:
    with target.create() as file:
        for schema, parts in itertools.groupby(
            source.parts(), lambda p: getattr(p, "schema", None)
        ):
            if schema is None:
                for row in parts:
                    file.write(_json_line(row))
                continue
            with pa.ipc.new_stream(file, schema) as writer:
                for part in parts:
                    writer.write_table(pa.table(part), _BATCH_ROWS)
    return InputFile(source.name, target)


def _json_line(row: Any) -> bytes:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    require(isinstance(row, Mapping), f"A list of rows holds a {type(row).__name__}. Pass dicts.")
    return json.dumps(dict(row), default=plain).encode() + b"\n"
