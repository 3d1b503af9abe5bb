"""What a layout is: names for the columns it needs, and a function from a row to its pairs."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, Literal, NamedTuple

from prefdata.io.fields import Field
from prefdata.io.values import decoded
from prefdata.layouts.messages import is_saved_messages
from prefdata.layouts.options import ReadOptions
from prefdata.table.conversation import Conversation, Message

Record = dict[str, Any]
SCORE_ROLES = ("chosen_score", "rejected_score")


class NoPair(Exception):
    """A well-formed row that states no preference. Its argument is the reason to count."""


class Pair(NamedTuple):
    prompt: Conversation
    chosen: Conversation  # One message of the assistant's, or a trajectory that starts with one.
    rejected: Conversation
    tools: str | None = None
    score_lead: float = math.nan  # The chosen side's score less the other's.
    scores: tuple[float | None, float | None] | None = None  # For `chosen_score` and the other.
    columns: Record | None = None  # Added to the row's own.
    change: str | None = None  # What was done to its text, to be counted.
    of_row: int | None = None  # How many pairs its row gave, if several. The reader sets it.
    may_end_at: str | None = None  # Of `JOINTS`, if the prompt is just what two texts start with.
    among: int = 2  # How many scored replies it was picked from.
    # A candidate is a chosen side alone, with its score as the lead. Those of one group are paired
    # later. A number stands for a group within one row.
    group: Hashable = None
    is_labelled: bool = True


NO_REPLY = Message("assistant", "")


def as_candidates(
    pair: Pair,
    replies: Iterable[Conversation],
    group: Hashable,
    scores: Sequence[float | None] | None,
    *,
    are_numbers: bool = True,
    columns: Iterable[Record | None] | None = None,
) -> list[Pair]:
    """Replies to the pair's prompt. `scores` order them, and may stand for a winner or a place."""
    prompt, nothing, tools = pair.prompt, (NO_REPLY,), pair.tools
    # By place, which takes half the time: the fields from `change` on.
    rest = Pair((), (), (), change=pair.change, group=group, is_labelled=bool(scores))[7:]
    candidates = []
    for reply, score, own in zip(
        replies, scores or repeat(None), columns or repeat(None), strict=False
    ):
        lead = math.nan if score is None else score
        shown = (score, None) if are_numbers and score is not None else None
        candidates.append(Pair._make((prompt, reply, nothing, tools, lead, shown, own, *rest)))
    return candidates


class Tie(NoPair):
    """A row that calls its two responses equal, and so is a vote against either label."""

    pair: Pair | None = None


@dataclass(frozen=True)
class Conventions:
    """What the first rows of a file show about all of them."""

    has_prompt: bool = False
    saved_as_text: tuple[str, ...] = ()  # Columns in which message lists were saved as text.
    saved_lists: tuple[str, ...] = ()  # Likewise, lists of strings.
    sides_repeat_prompt: bool = False
    joint: str | None = None  # Of `JOINTS`, for texts that hold both prompt and reply.
    names_speakers: bool = False  # Questions or replies start with a mark such as "Assistant:".
    has_styles: bool = False  # Each side is a list of RM-Bench's three styles.
    has_marked_turns: bool = False  # A prompt holds several turns, marked as in HelpSteer 2.
    # Each column with an item for each listed reply; or each name, with two replies' columns.
    of_each_reply: tuple[tuple[str, ...], ...] = ()
    # Options that the user need not give, as the values show them.
    columns: tuple[tuple[str, str], ...] = ()
    winner_values: tuple[str, ...] = ()

    def complete(self, options: ReadOptions) -> ReadOptions:
        """The user's options, and ours for what they leave open in this file."""
        return replace(
            options,
            columns=tuple(sorted((dict(options.columns) | dict(self.columns)).items())),
            winner_values=options.winner_values or self.winner_values,
        )


class Row(NamedTuple):
    record: Record
    fields: Mapping[str, Field]
    conventions: Conventions
    options: ReadOptions

    def get(self, role: str) -> Any:
        field = self.fields.get(role)
        if field is None:
            return None
        if field.others:
            return [self._value(part) for part in field.parts]
        return self._value(field)

    def _value(self, field: Field) -> Any:
        value = field.value_in(self.record)
        is_saved = field.column in self.conventions.saved_as_text and is_saved_messages(value)
        if is_saved or (field.column in self.conventions.saved_lists and not field.keys):
            return decoded(value, f"`{field.name}`")
        return value

    def name(self, role: str) -> str:
        return f"`{self.fields[role].name if role in self.fields else role}`"

    def was_named(self, role: str) -> bool:
        """Whether the options give this role its column, which then outranks our guesses."""
        return role in self.fields and any(role == named for named, _ in self.options.columns)


# For each row in turn: its pairs (none, if it is part of another row's), or why it gives none.
Outcome = Sequence[Pair] | Exception


@dataclass(frozen=True)
class Layout:
    name: str
    roles: Mapping[str, Sequence[str]]  # The usual column names for each role, best first.
    needs: Sequence[Sequence[str]]  # Any one of these sets of roles is enough.
    pairs: Callable[[Row], Iterable[Pair]] | None = None
    # Instead of `pairs`, for rows that refer to others.
    join: Callable[[Sequence[Row]], Sequence[Outcome]] | None = None
    kept: Sequence[str] = ()  # Roles whose columns are kept all the same.
    # Layouts are tried in this order. A new one comes last, so it takes no file from an older.
    order: int = 100
    holds: Literal["a pair", "several replies", "one reply"] = "a pair"
