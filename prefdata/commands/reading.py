"""The settings of every command that reads pairs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from prefdata.errors import require
from prefdata.settings import setting

if TYPE_CHECKING:
    from prefdata.pipeline import Pairs

_GROUP = "reading"


@dataclass(frozen=True)
class ReadSettings:
    inputs: tuple[str, ...] = setting(
        (), "files, folders, globs or Hub data sets", metavar="INPUT", positional=True
    )
    layout: Literal["pairs", "winner", "ranked", "oasst-messages", "oasst-trees"] | None = setting(
        None, "instead of recognising it", group=_GROUP
    )
    column: tuple[str, ...] = setting(
        (), "name a column, as in prompt=question; repeatable", group=_GROUP, metavar="ROLE=NAME"
    )
    pairing: Literal["best-worst", "top-two", "all"] | None = setting(
        None, "for ranked responses (default: best-worst; top-two for OpenAssistant)", group=_GROUP
    )
    turns: Literal["first", "all"] = setting("first", "OpenAssistant turns to pair", group=_GROUP)
    winner_values: str | None = setting(
        None, "what a winner column's values mean", group=_GROUP, metavar="FIRST,SECOND[,TIE]"
    )
    on_bad_row: Literal["stop", "skip"] = setting(
        "stop", "a skipped row is kept with its reason", group=_GROUP
    )
    encoding: str | None = setting(
        None, "of text that is not Unicode", group=_GROUP, metavar="NAME"
    )
    word_counter: Literal["whitespace", "nltk"] = setting(
        "whitespace", "what a word is", group=_GROUP
    )
    config: str | None = setting(None, "of a data set", group=_GROUP, metavar="NAME")
    split: str | None = setting(
        None, "of a data set (default: train)", group=_GROUP, metavar="NAME"
    )
    revision: str | None = setting(None, "of a Hub data set", group=_GROUP, metavar="NAME")

    def read(self) -> "Pairs":
        from prefdata.pipeline import read

        require(self.inputs, "Name an input: a file, a folder, a glob or a Hub data set.")
        for mapping in self.column:
            require(
                "=" in mapping, f"Write --column {mapping} as ROLE=NAME, such as prompt=question."
            )
        return read(
            *self.inputs,
            layout=self.layout,
            columns=dict(mapping.split("=", 1) for mapping in self.column),
            pairing=self.pairing,
            turns=self.turns,
            winner_values=self.winner_values.split(",") if self.winner_values else (),
            on_bad_row=self.on_bad_row,
            encoding=self.encoding,
            word_counter=self.word_counter,
            config=self.config,
            split=self.split,
            revision=self.revision,
        )
