"""The settings of every command that reads pairs."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from prefdata.errors import require
from prefdata.layouts import LAYOUTS
from prefdata.layouts.options import ReadOptions
from prefdata.sources.selection import Selection
from prefdata.support.settings import included, setting, values_of
from prefdata.tokens.template import NO_TEMPLATE

if TYPE_CHECKING:
    from prefdata.pipeline import Pairs


@dataclass(frozen=True)
class ReadFlags:
    layout: str | None = setting(None, "instead of recognising it", choices=LAYOUTS)
    column: tuple[str, ...] = setting(
        (), "name a column, as in prompt=question or prompt=meta.q; repeatable", metavar="ROLE=NAME"
    )
    winner_values: str | None = setting(
        None,
        "what a winner column's values mean, as in 1,0 or '<0,>0,0'",
        metavar="FIRST,SECOND[,TIE]",
    )
    options: ReadOptions = included()
    selection: Selection = included()

    def for_template(self, chat_template: object) -> Self:
        if chat_template != NO_TEMPLATE:
            return self
        return replace(self, options=replace(self.options, verbatim=True))

    def pairs_in(self, *inputs: str, **usual: Any) -> "Pairs":
        """`usual` has keywords of `read` for what the flags leave open."""
        from prefdata.pipeline import read

        for mapping in self.column:
            require(
                "=" in mapping, f"Write --column {mapping} as ROLE=NAME, such as prompt=question."
            )
        values = values_of(self.options) | values_of(self.selection)
        return read(
            *inputs,
            layout=self.layout,
            columns=dict(mapping.split("=", 1) for mapping in self.column),
            winner_values=self.winner_values or (),
            **values | {key: value for key, value in usual.items() if values[key] is None},
        )


@dataclass(frozen=True)
class ReadSettings(ReadFlags):
    inputs: tuple[str, ...] = setting(
        (), "files, folders, globs or Hub data sets", metavar="INPUT", positional=True
    )

    def read(self) -> "Pairs":
        require(self.inputs, "Name an input: a file, a folder, a glob or a Hub data set.")
        return self.pairs_in(*self.inputs)
