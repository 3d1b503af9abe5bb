"""A plain Python function, where `filter`, `map` and `measure` would take an expression."""

import copy
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl
import pyarrow as pa

from prefdata.errors import PrefdataError, require
from prefdata.support.tally import place_of
from prefdata.table.other_columns import column_of


@dataclass(frozen=True)
class RowFunction:
    function: Callable[[Any], Any]
    name: str | None = None  # Of the column that it gives. With none, it returns a dict of them.
    is_a_test: bool = False  # Any result counts as true or false, as in `if`.

    def __str__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def describe(self) -> dict[str, str]:
        """What a function will do cannot be hashed, so a job with one is always new."""
        return {"function": str(self), "sha256": uuid.uuid4().hex}

    def columns(self, arguments: list[Any], table: pa.Table) -> list[pl.Series]:
        """From its result for each argument. Those follow the rows of `table`."""
        results = [self._result(each, table, row) for row, each in enumerate(arguments)]
        if self.name:
            return [pl.Series(self.name, column_of(results))]
        require(
            all(isinstance(result, Mapping) for result in results),
            f"{self} must return a dict of columns. To set one column, call map(NAME={self}).",
        )
        changed = dict.fromkeys(
            name
            for given, result in zip(arguments, results, strict=True)
            for name, value in result.items()
            if name not in given or value != given[name]
        )
        rows = [{**given, **result} for given, result in zip(arguments, results, strict=True)]
        return [pl.Series(name, column_of([row.get(name) for row in rows])) for name in changed]

    def _result(self, argument: Any, table: pa.Table, row: int) -> Any:
        try:
            result = self.function(copy.deepcopy(argument) if self.name is None else argument)
            return bool(result) if self.is_a_test else result
        except Exception as error:
            raise PrefdataError(
                f"{place_of(table, row)}: {self} raised {error!r}. Correct the function."
            ) from error
