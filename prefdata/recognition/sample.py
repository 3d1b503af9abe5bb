"""A file's first rows, as one set of options would read them."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from prefdata.io.fields import Field, find_field
from prefdata.io.limits import BadRow
from prefdata.io.values import with_written_numbers
from prefdata.layouts import Binding, bind
from prefdata.layouts.base import Conventions, NoPair, Outcome, Record, Row
from prefdata.layouts.options import ReadOptions
from prefdata.recognition.contents import Contents, with_descendants
from prefdata.recognition.known_sets import KnownSet
from prefdata.table.conversation import SCORED_BY

SAMPLE_ROWS = 100
SIDE_ROLES = ("chosen", "rejected", "response_a", "response_b")
TEXT_ROLES = ("prompt", *SIDE_ROLES, "responses", "response")
_MAX_FIELDS = 300


@dataclass(frozen=True)
class Sample:
    all_records: Sequence[Record]
    given: ReadOptions  # The user's own.
    is_csv: bool = False
    conventions: Conventions = field(default_factory=Conventions)
    known: KnownSet | None = None

    @cached_property
    def options(self) -> ReadOptions:
        return self.conventions.complete(self.given)

    @cached_property
    def given_roles(self) -> set[str]:
        """A name that this file lacks is meant for another."""
        roles = set()
        for role, name in self.given.columns:
            with contextlib.suppress(BadRow):
                if not name or find_field(name, self.all_records[0]):
                    roles.add(role)
        return roles

    @cached_property
    def bindings(self) -> list[Binding | BadRow]:
        """For each record, its layout or why it has none."""
        found: dict[tuple[str, ...], Binding | BadRow] = {}
        for columns in dict.fromkeys(map(tuple, self.all_records)):
            try:
                found[columns] = bind(columns, self.options)
            except BadRow as error:
                found[columns] = error
        return [found[tuple(record)] for record in self.all_records]

    @cached_property
    def binding(self) -> Binding | None:
        return next((each for each in self.bindings if isinstance(each, Binding)), None)

    @cached_property
    def records(self) -> list[Record]:
        """Those that are read as the first readable one is; or all, if none fits a layout."""
        pairs = zip(self.all_records, self.bindings, strict=True)
        return [record for record, each in pairs if not self.binding or each is self.binding]

    @cached_property
    def rows(self) -> list[Row]:
        return [Row(record, self.fields, self.conventions, self.options) for record in self.records]

    @property
    def layout(self) -> str | None:
        return self.binding.layout.name if self.binding else None

    @cached_property
    def fields(self) -> dict[str, Field]:
        return dict(self.binding.fields) if self.binding else {}

    @cached_property
    def columns(self) -> list[Contents]:
        return [Contents(Field(column), self.records) for column in self.records[0]]

    @cached_property
    def everything(self) -> list[Contents]:
        """The columns, and the fields inside them."""
        return list(with_descendants(self.columns))[:_MAX_FIELDS]

    @cached_property
    def spare(self) -> list[Contents]:
        """The columns that no role reaches into."""
        used = {part.column for each in self.fields.values() for part in each.parts}
        return [column for column in self.columns if column.name not in used]

    @cached_property
    def unused(self) -> list[Contents]:
        """The spare columns, and the fields beside the texts that roles take from inside one."""
        texts = (self.fields[role] for role in TEXT_ROLES if role in self.fields)
        opened = {field.column for field in texts}
        inner = (child for c in self.columns if c.name in opened for child in c.children())
        parts = [part for field in self.fields.values() for part in field.parts if part.keys]
        taken = {(part.column, key) for part in parts for key in part.keys[0].split("|")}
        taken |= {(column, "messages") for column in opened}
        return [*self.spare, *(e for e in inner if (e.field.column, e.field.own_name) not in taken)]

    @property
    def is_our_own(self) -> bool:
        """Whether these are pairs that prefdata wrote, whose other columns have done their work."""
        first = self.records[0]
        if SCORED_BY in first:
            return True
        has_our_id = re.fullmatch(r"[0-9a-f]{32}", str(first.get("id"))) is not None
        return has_our_id and all(
            isinstance(first.get(name), list) for name in ("prompt", "chosen", "rejected")
        )

    def contents_of(self, *roles: str) -> list[Contents]:
        return [Contents(self.fields[role], self.records) for role in roles if role in self.fields]

    def is_given(self, *roles: str) -> bool:
        """Whether the user named one of these roles, or switched it off."""
        return not self.given_roles.isdisjoint(roles)

    def with_conventions(self, **changes: object) -> "Sample":
        return replace(self, conventions=replace(self.conventions, **changes))  # type: ignore[arg-type]

    def with_columns(self, **columns: str) -> "Sample":
        """The user's own choices stand."""
        free = {role: name for role, name in columns.items() if not self.is_given(role)}
        return self.with_conventions(columns=tuple((dict(self.conventions.columns) | free).items()))

    def outcomes(self) -> Iterator[Outcome]:
        """Read the rows, one at a time where the layout allows."""
        layout = self.binding.layout if self.binding else None
        exact = (row._replace(record=with_written_numbers(row.record)) for row in self.rows)
        if layout and layout.join:
            yield from layout.join(list(exact))
        elif layout and layout.pairs:
            for row in exact:
                try:
                    yield list(layout.pairs(row))
                except (BadRow, NoPair) as error:
                    yield error
