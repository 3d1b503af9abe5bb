"""How to read, where the guess needs help."""

import math
from dataclasses import dataclass
from typing import Literal

from prefdata.errors import PrefdataError, require
from prefdata.io.limits import Ambiguous, BadRow
from prefdata.support.settings import CheckedChoices, listed, setting

MAX_RESPONSES = 256


class UnknownLabel(BadRow):
    """A label that names none of the responses."""


class UnclearLabel(UnknownLabel, Ambiguous):
    """A label that could be read in several ways, in this row and so in all."""


WordCounter = Literal["whitespace", "nltk"]
Pairing = Literal["best-worst", "top-two", "all", "even"]
Turns = Literal["first", "all"]
Responses = Literal["last", "trajectory"]
OnBadRow = Literal["stop", "skip"]


@dataclass(frozen=True)
class ReadOptions(CheckedChoices):
    layout: str | None = None
    columns: tuple[tuple[str, str], ...] = ()  # (role, column)
    pairing: Pairing | None = setting(
        None,
        "of several scored replies to a prompt. even: so that length does not predict the label "
        "(default: best-worst; top-two for OpenAssistant)",
    )
    pairing_on: tuple[str, ...] = setting(
        (), "what even pairing evens (default: the length in words)", metavar="MEASURE,..."
    )
    pairing_by: tuple[str, ...] = setting(
        (), "pair by these scores, none of which may disagree", metavar="NAME,..."
    )
    min_margin: float = setting(0.0, "pair only replies whose scores are this far apart")
    pairs_per_prompt: int | None = setting(None, "at most (default: 1; with `all`, no limit)")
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
    scorers: tuple[str, ...] = ()  # Steps will add these, so the replies need no label.
    lists_candidates: bool = False  # They are left unpaired.
    first_rows: int | None = None  # Of all the inputs together. No more are read.

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("pairing_on", "pairing_by"):
            object.__setattr__(self, name, tuple(dict.fromkeys(listed(getattr(self, name)))))
        require(self.pairing == "even" or not self.pairing_on, "--pairing-on needs --pairing even.")
        require(0 <= self.min_margin < math.inf, "--min-margin must be 0 or more.")
        most = self.pairs_per_prompt
        require(most is None or most >= 1, "--pairs-per-prompt must be 1 or more.")
        require(
            len(set(self.winner_values)) == len(self.winner_values) != 1,
            "Give different winner values for the first response, the second, and any for a tie.",
        )
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError as error:
            raise PrefdataError(f"Unknown encoding {self.encoding!r}. Try cp1252.") from error

    @property
    def pairs_later(self) -> bool:
        """Whether pairing takes more than one row's own scores, or more than a simple rule."""
        rules = self.pairing_by, self.min_margin, self.pairs_per_prompt, self.lists_candidates
        return self.pairing == "even" or any(rules)

    @property
    def pairing_measures(self) -> tuple[str, ...]:
        return (*self.pairing_by, *self.pairing_on)

    @property
    def needs_no_labels(self) -> bool:
        return bool(self.scorers or self.pairing_by)
