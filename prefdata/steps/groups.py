"""Group pairs by the value of a column, such as their source."""

import numpy as np
import pyarrow as pa

from prefdata.errors import choices, require
from prefdata.support.spans import Ints, is_text, numbers, one_array
from prefdata.support.tally import FILE
from prefdata.table.other_columns import as_text
from prefdata.table.schema import BOOKKEEPING

MAX_GROUPS = 1000


def groupings_of(table: pa.Table) -> dict[str, str]:
    """The column behind each name by which pairs can be grouped."""
    own = {name: name for name in table.column_names if name not in BOOKKEEPING}
    return {"file": FILE} | own if FILE in table.column_names else own


def group_texts(table: pa.Table, name: str) -> pa.Array:
    known = groupings_of(table)
    require(name in known, f"The pairs have no column {name!r}. {choices(name, known)}")
    column = one_array(table[known[name]])
    return column if is_text(column.type) else as_text(column.to_pylist())


def group_values(table: pa.Table, name: str | None) -> tuple[list[str | None], Ints]:
    """The values that occur, as text, and each row's number among them."""
    if name is None:
        return [None], np.zeros(len(table), np.int64)
    encoded = group_texts(table, name).dictionary_encode(null_encoding="encode")
    return encoded.dictionary.to_pylist(), numbers(encoded.indices).astype(np.int64)
