"""A measure is a number for a reply: a length, a count of its formatting, or the user's own."""

import functools
import json
from collections.abc import Callable, Iterable, Sequence
from itertools import starmap, zip_longest
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from prefdata.errors import PrefdataError, choices, require
from prefdata.formats.packs import SIDES
from prefdata.support.spans import Floats, Ints, Mask, numbers, owners_of
from prefdata.support.tally import place_of
from prefdata.support.terminal import one_line
from prefdata.table.conversation import LENGTHS
from prefdata.table.reasoning import FIELD, MAY_HOLD_A_TAG, divided
from prefdata.table.schema import COUNTS, Messages, mask_of, strings, with_column
from prefdata.table.words import count_words

# Bin b holds the gaps over GAP_EDGES[b - 1], up to and including GAP_EDGES[b]. Bin 0 is no gap.
GAP_EDGES = (0, 4, 9, 19, 39, 79, 159, 319, 639)
_OF_FORMATTING = (0, 1, 2, 4, 9, 19)
_OF_ANY_SCALE = (0, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 3, 5, 10, 20, 50, 200, 1000)

# A fence opens at the end of a line, so that a stray ``` in a sentence hides nothing.
_CODE = (
    r"(?:(?m:^)[ \t]*`{3,}[^`\n]*|`{3,}[\w+#.-]*[ \t\r]*)\n(?s:.*?)(?:`{3,}|$)"
    r"|(?m:^)[ \t]*~{3,}[^~\n]*\n(?s:.*?)(?:~{3,}|$)"
    r"|`+[^`\n]+`+"
)
# The texts of a reply, as a measure's expression names them.
PARTS = ANSWER, REASONING, CALLS, WHOLE = "text", "reasoning", "tool_calls", "whole_text"


class Replies:
    """What the assistant wrote in each response, however it was stored: two texts to a row."""

    def __init__(self, column: pa.Array | pa.ChunkedArray) -> None:
        self._messages = messages = Messages(column)
        if FIELD in messages.optional_fields:
            stored = strings(messages.flat.field(FIELD)).fill_null("").str.strip_chars()
            inline, answer = divided_texts(messages.contents, mask_of(stored == ""))
            reasoning = stored.zip_with(stored != "", strings(inline)).to_arrow()
        else:
            reasoning, answer = divided_texts(messages.contents)
        self.reasoning, self.answer = (_by_row(messages, part) for part in (reasoning, answer))

    @functools.cached_property
    def prose(self) -> pl.Series:
        """The answer without its code, where a comment looks like a heading."""
        return strings(self.answer).str.replace_all(_CODE, "x")

    def part(self, name: str) -> pa.Array:
        """One of `PARTS`."""
        if name == CALLS:
            return _by_row(self._messages, _calls_in(self._messages))
        if name == WHOLE:
            return _by_row(self._messages, self._messages.contents)
        return self.answer if name == ANSWER else self.reasoning


def divided_texts(texts: pa.Array, may_be_open: Mask | bool = True) -> tuple[pa.Array, pa.Array]:
    """The reasoning that each text holds in tags, and the rest of it."""
    series = strings(texts)
    rows = np.flatnonzero(mask_of(series.str.contains(MAY_HOLD_A_TAG)))
    if not len(rows):
        return pa.repeat("", len(texts)), texts
    found = zip(series.gather(rows), np.broadcast_to(may_be_open, len(texts))[rows], strict=True)
    reasonings, answers = zip(*(divided(t, may_be_open=each) for t, each in found), strict=True)
    nothing = pl.repeat("", len(texts), eager=True)
    return nothing.scatter(rows, reasonings).to_arrow(), series.scatter(rows, answers).to_arrow()


def _by_row(messages: Messages, texts: pa.Array) -> pa.Array:
    """Join the texts of each row's assistant messages. Every response has one."""
    if (messages.sizes == 1).all():
        return texts
    frame = pl.DataFrame({"row": owners_of(messages.sizes), "text": strings(texts)})
    rows = frame.filter(messages.has_role("assistant")).group_by("row", maintain_order=True)
    return rows.agg(pl.col("text").str.join("\n\n"))["text"].to_arrow()


Count = Callable[[Replies], pl.Series]


class Measure(NamedTuple):
    unit: str  # As in "the chosen side has more ...".
    edges: tuple[float, ...]  # Of the bins of its gaps.
    counted_by: Count | None = None  # None for one that the table holds.


MEASURES = {
    "words": Measure("words", GAP_EDGES),
    "reasoning_words": Measure("words of reasoning", GAP_EDGES),
    "answer_words": Measure("words of answer", GAP_EDGES),
    "tokens": Measure("tokens", GAP_EDGES),
}


def _measure(unit: str) -> Callable[[Count], Count]:
    def add(count: Count) -> Count:
        MEASURES[count.__name__] = Measure(unit, _OF_FORMATTING, count)
        return count

    return add


@_measure("list items")
def list_items(replies: Replies) -> pl.Series:
    """A rule, such as `* * *`, is none."""
    marker = r"(?:[-*+•]|[0-9]{1,3}[.)])[ \t]|[0-9]{1,3}、"
    return replies.prose.str.count_matches(rf"(?m)^[ \t]*(?:{marker})[-* \t]*[^-*\s]")


@_measure("headings")
def headings(replies: Replies) -> pl.Series:
    return replies.prose.str.count_matches(r"(?m)^ {0,3}#{1,6}[ \t]+\S")


@_measure("bold spans")
def bold(replies: Replies) -> pl.Series:
    italic = r"\*[^*\s][^*\n]*\*"
    inside = rf"[^*\s](?:(?:[^*\n]|{italic})*(?:[^*\s]|{italic}))?"
    return replies.prose.str.count_matches(rf"\*\*{inside}\*\*")


_EMOJI = r"(?:\p{Regional_Indicator}{2}|\p{Emoji_Presentation}|[\p{Emoji}--[:ascii:]]\x{FE0F})"
_JOINED = r"(?:\p{Emoji_Modifier}|\x{FE0F}|\x{200D}\p{Extended_Pictographic})*"


@_measure("emoji")
def emoji(replies: Replies) -> pl.Series:
    """A flag, a skin tone or a joined family counts once."""
    return replies.prose.str.count_matches(_EMOJI + _JOINED)


FORMATTING = tuple(name for name, measure in MEASURES.items() if measure.counted_by)


COUNTED_FROM_TEXT = (*LENGTHS, *FORMATTING)


def measure_of(name: str) -> Measure:
    return MEASURES.get(name) or Measure(name, _OF_ANY_SCALE)


def spans_of(name: str) -> list[tuple[float, float | None]]:
    """Each bin of unequal pairs, from and to. A bin of the user's own measure lacks its start."""
    edges = measure_of(name).edges
    return [(start + (name in MEASURES), end) for start, end in zip_longest(edges, edges[1:])]


def strata_of(name: str) -> tuple[str, ...]:
    """What each bin of a measure's gaps is called."""
    return ("0", *starmap(span_text, spans_of(name)))


def span_text(first: float, last: float | None) -> str:
    return f"{first}+" if last is None else str(first) if first == last else f"{first}-{last}"


def measured(table: pa.Table, names: Iterable[str], of: Sequence[str] = SIDES) -> dict[str, Floats]:
    """Each measure as [sides, rows], with NaN for a missing value.

    A measure that cannot be counted from the text is in `chosen_NAME` and `rejected_NAME`.
    """
    replies = functools.cache(lambda side: Replies(table[side]))

    def sides(name: str) -> Any:
        if name in LENGTHS:
            return word_counts(table, name)[: len(of)]
        if count := measure_of(name).counted_by:
            return [count(replies(side)).to_numpy() for side in of]
        require_measure(name, [*COUNTED_FROM_TEXT, *paired_columns(table)])
        return [as_numbers(table, pl.Series(f"{s}_{name}", table[f"{s}_{name}"])) for s in of]

    return {name: np.array(sides(name), np.float64) for name in names}


def gaps_of(table: pa.Table, names: Iterable[str]) -> dict[str, Floats]:
    """Chosen less rejected."""
    return {name: chosen - rejected for name, (chosen, rejected) in measured(table, names).items()}


def paired_columns(table: pa.Table) -> list[str]:
    """Each NAME that has a column for both sides."""
    names = table.column_names
    stems = (name.removeprefix("chosen_") for name in names if name.startswith("chosen_"))
    return [stem for stem in stems if f"rejected_{stem}" in names]


def require_measure(name: str, known: Sequence[str]) -> None:
    if name in known:
        return
    require(
        name != "tokens",
        "The measure `tokens` needs a tokenizer. Give a command `--tokenizer NAME`, or in Python "
        "call count_tokens(NAME) on the pairs first.",
    )
    raise PrefdataError(
        f"Unknown measure {name!r}. {choices(name, dict.fromkeys([*known, 'tokens']))} "
        "For the columns chosen_NAME and rejected_NAME, add --measure NAME."
    )


def as_numbers(table: pa.Table, values: pl.Series) -> Floats:
    """One value for each row, of any type that holds numbers. A blank becomes NaN."""
    kind = values.dtype
    require(
        kind.is_numeric() or kind in (pl.Boolean, pl.String, pl.Null),
        f"`{values.name}` holds {kind}, and must hold one number for each row.",
    )
    given = values.str.strip_chars().replace("", None) if kind == pl.String else values
    found = given.cast(pl.Float64, strict=False)
    for row in np.flatnonzero(mask_of(given.is_not_null() & found.is_infinite().fill_null(True))):
        raise PrefdataError(
            f"{place_of(table, row)}: `{values.name}` is {one_line(str(values[int(row)]), 40)!r}, "
            "and must be a finite number. Correct it."
        )
    return found.to_numpy()


def with_word_counts(table: pa.Table, counter: str = "whitespace") -> pa.Table:
    for side in SIDES:
        replies = Replies(table[side])
        reasoning = count_words(replies.reasoning, counter)
        words = reasoning + count_words(replies.answer, counter) + _call_words(table[side], counter)
        table = with_column(table, COUNTS[f"{side}_words"], words)
        table = with_column(table, COUNTS[f"{side}_reasoning_words"], reasoning)
    return table


def _call_words(column: pa.ChunkedArray, counter: str) -> Ints:
    messages, words = Messages(column), np.zeros(len(column), np.int32)
    if "tool_calls" in messages.optional_fields:
        np.add.at(words, owners_of(messages.sizes), count_words(_calls_in(messages), counter))
    return words


def _calls_in(messages: Messages) -> pa.Array:
    """Of each message's tool calls: the functions' names, and their arguments' keys and values."""
    said = [""] * len(messages.flat)
    if len(places := np.flatnonzero(messages.has_field("tool_calls"))):
        stored = messages.flat.field("tool_calls").take(places).to_pylist()
        for place, calls in zip(places.tolist(), map(json.loads, stored), strict=True):
            functions = (call.get("function", call) for call in calls)
            said[place] = _plainly(
                [[each.get("name"), each.get("arguments")] for each in functions]
            )
    return pa.array(said, pa.large_string())


def _plainly(value: Any) -> str:
    if isinstance(value, dict | list | tuple):
        return " ".join(map(_plainly, value.items() if isinstance(value, dict) else value))
    return str(value)


def word_counts(table: pa.Table, measure: str = "words") -> tuple[Ints, Ints]:
    """A measure in words of each row's chosen and rejected response."""
    if measure == "answer_words":
        chosen, rejected = np.subtract(word_counts(table), word_counts(table, "reasoning_words"))
    else:
        columns = (table[COUNTS[f"{side}_{measure}"]] for side in SIDES)
        chosen, rejected = (numbers(column).astype(np.int64) for column in columns)
    return chosen, rejected


def answer_words(table: pa.Table) -> tuple[Ints, Ints]:
    """What a word limit counts."""
    return word_counts(table, "answer_words")


def are_blank(table: pa.Table, side: str) -> Mask:
    words, blank = word_counts(table)[SIDES.index(side)], np.zeros(len(table), bool)
    rows = np.flatnonzero(words == 0)  # Punctuation is no word to NLTK, and yet is a reply.
    column = table[side].take(rows)
    replies, messages = Replies(column), Messages(column)
    has_text = (strings(replies.reasoning) + strings(replies.answer)).str.contains(r"\S")
    blank[rows] = ~mask_of(has_text) & ~messages.any_per_row(messages.has_field("tool_calls"))
    return blank
