"""How to read, where the guess needs help."""

from dataclasses import dataclass

from prefdata.errors import PrefdataError, require, require_choice
from prefdata.words import COUNTERS

# Far above real data, whose largest rows are about a megabyte and a few dozen levels deep.
MAX_ROW_BYTES = 32 << 20
MAX_NESTING = 100
MAX_COLUMNS = 1000
MAX_RESPONSES = 256

TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_BYTES >> 20} MiB"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"


class BadRow(Exception):
    """A row that cannot be read. The reader adds its place, and stops or skips it."""


class Ambiguous(BadRow):
    """A row that casts doubt on how the whole file is read, so that skipping it is no remedy."""


@dataclass(frozen=True)
class ReadOptions:
    layout: str | None = None
    columns: tuple[tuple[str, str], ...] = ()  # (role, column)
    pairing: str | None = None
    turns: str = "first"
    winner_values: tuple[str, ...] = ()
    on_bad_row: str = "stop"
    encoding: str | None = None
    word_counter: str = "whitespace"
    prompts_only: bool = False

    def __post_init__(self) -> None:
        require_choice("pairing", self.pairing or "all", ("best-worst", "top-two", "all"))
        require_choice("choice of turns", self.turns, ("first", "all"))
        require_choice("rule for bad rows", self.on_bad_row, ("stop", "skip"))
        require_choice("word counter", self.word_counter, COUNTERS)
        require(
            len(set(self.winner_values)) == len(self.winner_values) != 1,
            "Give different winner values for the first response, the second, and any for a tie.",
        )
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError as error:
            raise PrefdataError(f"Unknown encoding {self.encoding!r}. Try cp1252.") from error
