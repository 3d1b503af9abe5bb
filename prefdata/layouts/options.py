"""How to read, where the guess needs help."""

from dataclasses import dataclass
from typing import Literal

from prefdata.errors import PrefdataError, require
from prefdata.io.limits import Ambiguous, BadRow
from prefdata.support.settings import CheckedChoices, setting

MAX_RESPONSES = 256


class UnknownLabel(BadRow):
    """A label that names none of the responses."""


class UnclearLabel(UnknownLabel, Ambiguous):
    """A label that could be read in several ways, in this row and so in all."""


WordCounter = Literal["whitespace", "nltk"]
Pairing = Literal["best-worst", "top-two", "all"]
Turns = Literal["first", "all"]
Responses = Literal["last", "trajectory"]
OnBadRow = Literal["stop", "skip"]


@dataclass(frozen=True)
class ReadOptions(CheckedChoices):
    layout: str | None = None
    columns: tuple[tuple[str, str], ...] = ()  # (role, column)
    pairing: Pairing | None = setting(
        None, "for ranked responses (default: best-worst; top-two for OpenAssistant)"
    )
    turns: Turns = setting("first", "OpenAssistant turns to pair")
    winner_values: tuple[str, ...] = ()
    on_bad_row: OnBadRow = setting("stop", "a skipped row is kept with its reason")
    encoding: str | None = setting(None, "of text that is not Unicode", metavar="NAME")
    word_counter: WordCounter = setting("whitespace", "what a word is")
    responses: Responses = setting(
        "last", "a response is the last message, or everything after the shared history"
    )
    verbatim: bool = setting(
        False, "neither trim text nor cut it into turns, as for --chat-template none"
    )
    prompts_only: bool = False
    ignores_labels: bool = False  # Any two responses will do, since only the prompt is wanted.
    for_scoring: bool = False  # Score columns are a scorer's, and cast no doubt on the labels.
    first_rows: int | None = None  # Of all the inputs together. No more are read.

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            len(set(self.winner_values)) == len(self.winner_values) != 1,
            "Give different winner values for the first response, the second, and any for a tie.",
        )
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError as error:
            raise PrefdataError(f"Unknown encoding {self.encoding!r}. Try cp1252.") from error
