"""A stretch of the input that one task reads."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from prefdata.io.rows import SourceRow
from prefdata.layouts.base import Conventions
from prefdata.support.spans import Ints


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of one file, and of any small files after it that are read alike."""

    name: str
    conventions: Conventions = Conventions()
    is_whole_file: bool = False
    may_be_columnar: bool = False
    number: int = 0  # Among the pieces of all files.
    rows_before: int = 0  # In its file.
    lines_before: int = 0  # What its rows' line numbers count from.
    later_files: tuple[tuple[str, int], ...] = ()  # Each name, and its first row in the piece.

    def origins(self, indices: Ints) -> tuple[pa.Array, Ints]:
        """The file of each of these rows, and the row's number there."""
        names, firsts = zip((self.name, -self.rows_before), *self.later_files, strict=True)
        files = np.searchsorted(firsts, indices, "right") - 1
        return pa.array(names).take(files), indices - np.array(firsts)[files] + 1

    def place(self, row: SourceRow) -> str:
        (name,), (number,) = self.origins(np.array([row.index]))
        if row.line is None:
            return f"{name}, row {number}"
        return f"{name}, line {row.line}" + (f", row {number}" if number > row.line else "")
