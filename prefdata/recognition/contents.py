"""What the fields of a file's first rows hold, and what their names suggest."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from prefdata.io.fields import Field
from prefdata.io.limits import BadRow
from prefdata.io.values import decoded, is_message, is_missing, number_of
from prefdata.layouts.base import Record
from prefdata.layouts.labels import is_flag_word, is_label_word, votes_in
from prefdata.layouts.messages import is_saved_messages, text_keys
from prefdata.table.transcripts import is_transcript

_MAX_DEPTH = 4
_MAX_FIELDS = 200
_PROMPT_WORDS = {
    *("prompt", "instruction", "instructions", "question", "query", "input", "inputs", "problem"),
    *("context", "system", "history", "conversation", "conversations", "messages", "dialogue"),
    *("passage", "document", "article", "post", "tools"),
}
_LABEL_WORDS = {
    *("label", "labels", "winner", "preference", "preferred", "pref", "choice", "chosen", "vote"),
    *("votes", "better", "safer", "best", "verdict", "judgment", "judgement", "selected"),
    *("pick", "swapped", "flipped", "review", "annotation", "decision"),
}
_SCORE_WORDS = {
    *("score", "scores", "rating", "ratings", "reward", "rewards", "rank", "ranks", "ranking"),
    "helpfulness",
}
_WORSE_WORDS = {"loser", "losing", "worse", "worst", "rejected", "reject", "rej", "dispreferred"}
_WORSE_WORDS |= {"neg", "negative"}
_INDEX_WORDS = {"index", "idx", "id"}


class Contents:
    """One field in a file's first rows."""

    def __init__(self, field: Field, records: Sequence[Record]) -> None:
        self.field, self.name, self._records = field, field.name, records

    @cached_property
    def values(self) -> list[Any]:
        """Those that are not empty, with saved lists and objects decoded."""
        values = []
        for record in self._records:
            with contextlib.suppress(BadRow):
                values.append(_unsaved(self.field.value_in(record)))
        return [value for value in values if not is_missing(value) and value not in ("", [], {})]

    @cached_property
    def words(self) -> list[str]:
        """The words of its own name."""
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.field.own_name)
        return re.findall(r"[^\W\d_]+", spaced.casefold()) or [""]

    def children(self) -> list["Contents"]:
        """The fields of its objects, or of the objects in its lists. A message is not opened."""
        items = (item for v in self.values for item in (v if isinstance(v, list) else [v]))
        objects = (item for item in items if isinstance(item, dict) and not is_message(item))
        keys = list(dict.fromkeys(key for each in objects for key in each))[:_MAX_FIELDS]
        if self.all_list(_is_text_and_number):
            return [Contents(self.field.child("*").child(key), self._records) for key in "01"]
        return [Contents(self.field.child(key), self._records) for key in keys]

    def all_are(self, test: Any) -> bool:
        return bool(self.values) and all(map(test, self.values))

    def all_list(self, test: Any) -> bool:
        """Whether each value is a list, and its items pass this test."""
        return self.all_are(
            lambda value: (
                isinstance(value, list)
                and any(item is not None for item in value)
                and all(item is None or test(item) for item in value)
            )
        )

    @property
    def is_prose(self) -> bool:
        return any(map(is_prose, self.values))

    @property
    def is_chat(self) -> bool:
        return self.all_list(is_message)

    @property
    def is_side(self) -> bool:
        """Whether it could be a prompt or one response."""
        is_text = self.all_are(lambda value: isinstance(value, str) or is_message(value))
        return self.is_chat or (is_text and not self.all_are(is_number))

    @property
    def is_responses(self) -> bool:
        def is_response(item: Any) -> bool:
            return is_prose(item) or is_chat(item) or bool(text_keys(item, "assistant"))

        lists = self.all_are(lambda value: isinstance(value, list))
        return lists and any(len(v) > 1 and any(map(is_response, v)) for v in self.values)

    def lists_places(self, first: int) -> bool:
        """Whether each value holds the places in a list, counted from `first`, in any order."""
        return self.all_list(is_number) and self.all_are(
            lambda value: {number_of(n, "") for n in value} == {*range(first, first + len(value))}
        )

    @property
    def is_named_as_prompt(self) -> bool:
        return self.words[-1] in _PROMPT_WORDS or self.words[-2:] == ["prompt", "text"]

    @property
    def is_named_as_label(self) -> bool:
        is_about_a_side = self.words[0] == "chosen" and not _INDEX_WORDS.issuperset(self.words[1:])
        return not (
            _LABEL_WORDS.isdisjoint(self.words) or is_about_a_side or self.is_named_as_score
        )

    @property
    def is_named_as_score(self) -> bool:
        return not _SCORE_WORDS.isdisjoint(self.words)

    @property
    def is_named_as_rank(self) -> bool:
        """Whether less of it is better."""
        return self.words[-1].startswith("rank") or self.is_named_as_worse

    @property
    def is_named_as_worse(self) -> bool:
        return not _WORSE_WORDS.isdisjoint(self.words)

    @property
    def is_named_as_index(self) -> bool:
        return not _INDEX_WORDS.isdisjoint(self.words) or self.words == ["choice"]

    @property
    def could_be_label(self) -> bool:
        def is_label(value: Any) -> bool:
            if is_number(value):
                return abs(number_of(value, "") or 0) <= 10
            if isinstance(value, list | dict):
                with contextlib.suppress(BadRow):
                    return any(isinstance(vote, str) and is_label(vote) for vote in votes_in(value))
            return isinstance(value, str) and (is_label_word(value) or is_flag_word(value))

        return 2 * sum(map(is_label, self.values)) > len(self.values)

    @property
    def is_label(self) -> bool:
        return self.is_named_as_label and self.could_be_label

    @property
    def is_score(self) -> bool:
        return self.is_named_as_score and (self.all_are(is_number) or self.all_list(is_number))


def with_descendants(contents: Iterable[Contents]) -> Iterator[Contents]:
    for each in contents:
        yield each
        if len(each.field.keys) < _MAX_DEPTH:
            yield from with_descendants(each.children())


def _is_text_and_number(item: Any) -> bool:
    is_two = isinstance(item, list) and len(item) == 2
    return is_two and all(any(isinstance(x, kind) for x in item) for kind in (str, int | float))


def is_prose(value: Any) -> bool:
    is_text = isinstance(value, str) and not is_saved_messages(value)
    return is_text and (" " in value.strip() or not value.isascii())


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def holds_its_prompt(side: Any) -> bool:
    return is_transcript(side) or (is_chat(side) and len(side) > 1)


def is_number(value: Any) -> bool:
    with contextlib.suppress(BadRow):
        return number_of(value, "") is not None
    return False


def texts_in(value: Any) -> Iterator[str]:
    value = _unsaved(value)
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from texts_in(child)


def _unsaved(value: Any) -> Any:
    if isinstance(value, str) and value[:1] in ("[", "{"):
        with contextlib.suppress(BadRow):
            return decoded(value, "")
    return value
