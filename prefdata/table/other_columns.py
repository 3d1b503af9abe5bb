"""The user's other columns, whose types may differ from piece to piece."""

import json
from collections.abc import Container, Iterable
from typing import Any

import pyarrow as pa

from prefdata.errors import require
from prefdata.io.limits import MAX_COLUMNS
from prefdata.support.spans import is_text, one_array
from prefdata.table.schema import RESERVED

# An object with more fields, or deeper, is a map or a tree rather than a record: it becomes JSON.
_MAX_FIELDS = 200
_MAX_DEPTH = 12


def free_name(name: str, taken: Iterable[str], ours: Container[str] = RESERVED) -> str:
    """A column named like one of prefdata's own gets `source_` before its name."""
    if name not in ours:
        return name
    taken = set(taken)
    while name in taken or name in ours:
        name = f"source_{name}"
    return name


def column_of(values: list[Any]) -> pa.Array:
    """Typed where the values agree; otherwise text, in which anything but a string is JSON."""
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) <= 1 or all(issubclass(kind, int | float) and kind is not bool for kind in kinds):
        try:
            column = pa.array(values)
            if _is_storable(column.type):
                return column
        except (pa.ArrowException, OverflowError):
            pass
    return as_text(values)


def unify(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Every column of every schema, with a type that holds all of its values."""
    kinds: dict[str, pa.DataType] = {}
    for schema in schemas:
        for field in schema:
            known = kinds.setdefault(field.name, field.type)
            if known != field.type:
                kinds[field.name] = _common_type(known, field.type)
        check_column_count(len(kinds.keys() - RESERVED))
    return pa.schema(kinds)


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    if table.schema == schema:
        return table
    columns = []
    for field in schema:
        if field.name not in table.column_names:
            columns.append(pa.nulls(len(table), field.type))
        elif field.type == pa.string() and not is_text(table[field.name].type):
            columns.append(as_text(table[field.name].to_pylist()))
        else:
            columns.append(one_array(table[field.name]).cast(field.type, safe=False))
    return pa.table(columns, schema=schema)


def check_column_count(count: int, name: str = "The input") -> None:
    require(
        count <= MAX_COLUMNS, f"{name} has over {MAX_COLUMNS} columns. Remove those not needed."
    )


def _common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    if is_text(first) and is_text(second):
        return pa.string()
    try:
        schemas = [pa.schema({"column": kind}) for kind in (first, second)]
        common = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return pa.string()
    return common if _is_storable(common) else pa.string()


def as_text(values: list[Any]) -> pa.Array:
    texts = [
        value
        if value is None or isinstance(value, str)
        else json.dumps(value, ensure_ascii=False, default=str)
        for value in values
    ]
    return pa.array(texts, pa.string())


def _is_storable(kind: pa.DataType, depth: int = 0) -> bool:
    if pa.types.is_struct(kind) and not 0 < kind.num_fields <= _MAX_FIELDS:
        return False
    children = (kind.field(index).type for index in range(kind.num_fields))
    return depth <= _MAX_DEPTH and all(_is_storable(child, depth + 1) for child in children)
