"""A phrase at some place in a reply, written as `opens:Sure`, `ends:Enjoy!` or `has:I think`.

It matches whole words, in any case and with any spacing.
"""

import re
from typing import Literal, NamedTuple

import polars as pl

from prefdata.errors import require
from prefdata.table.reasoning import TAGS
from prefdata.table.words import HAN_OR_KANA, UNSPACED

_LONE = HAN_OR_KANA + UNSPACED  # Each of these characters is a token.
_WORD = rf"[\w--[{_LONE}]]+"
TOKEN = rf"[{_LONE}]|{_WORD}(?:['’][a-z]+)?|[^\w\s]"
# What an opener takes with it: a pleasantry or a lead-in, and nothing that may hold the answer.
_STOP = r"(?:\s+thing|可以)?\s*[!！:：，]"
_OFFER = (
    r",?(?:\s*(?:I|we|['’](?:d|m|ll)|am|can|will|would|be|happy|glad|to|certainly|definitely))+"
    r" (?:help|assist)"
    r"(?: you)?(?: out)?(?: with (?:that|this|it|your \w+))?[.!]"
)
_POINTS_ON, _UP_TO_A_COLON = r"here\b|below\b|let\b|以下|下面", r"[^.!?:。\n]{0,120}[:：]"
_REASONING = rf"(?s:.*?)(?:{'|'.join(map(re.escape, TAGS.values()))})\s*"

Place = Literal["has", "opens", "ends"]
WRITTEN = re.compile(r"(has|opens|ends):(.*)", re.DOTALL)


class Phrase(NamedTuple):
    place: Place
    tokens: tuple[str, ...]

    @staticmethod
    def of(text: str) -> "Phrase":
        found = WRITTEN.fullmatch(text)
        tokens = tuple(pl.Series([found[2] if found else ""]).str.extract_all(TOKEN)[0])
        require(found and tokens, f"Write {text!r} as in opens:Sure, ends:Enjoy! or has:sorry.")
        return Phrase(found[1], tokens)  # type: ignore[index, arg-type]

    @property
    def body(self) -> str:
        are_words = pl.Series(self.tokens).str.contains(rf"\A{_WORD}").to_list()
        pattern = _edge(self.tokens[0][0]) * are_words[0] + escaped(self.tokens[0])
        for token, before, own in zip(self.tokens[1:], are_words, are_words[1:], strict=False):
            pattern += (r"\s+" if before and own else r"\s*") + escaped(token)
        return str(pattern + _edge(self.tokens[-1][-1]) * are_words[-1])

    @property
    def pattern(self) -> str:
        return self.placed(self.body)

    def placed(self, body: str) -> str:
        return (
            "(?i)" + r"\A\s*" * (self.place == "opens") + body + r"\s*\z" * (self.place == "ends")
        )

    @property
    def is_closed(self) -> bool:
        return self.tokens[-1] in ".!:。！："

    def removed_from(self, text: pl.Expr) -> pl.Expr:
        """An opener takes the rest of a pleasantry with it. A reply is never left empty."""
        require(self.place != "has", "Only an opener or a closer can be removed, as in opens:Sure.")
        if self.place == "opens":
            pattern = rf"(?i)\A(?:\s*|({_REASONING})){self.body}{self._rest}\s*"
            left = text.str.replace(pattern, "${1}")
        else:
            left = text.str.replace(self.placed(rf"\s*{self.body}"), "")
        has_an_answer = left.str.replace(rf"\A{_REASONING}", "").str.contains(r"\w")
        return pl.when(has_an_answer).then(left).otherwise(text)

    @property
    def _rest(self) -> str:
        if self.is_closed:
            return ""
        points_on = re.search(_POINTS_ON, " ".join(self.tokens), re.IGNORECASE)
        lead_in = "" if points_on else rf"[,，]?\s*(?:{_POINTS_ON})"
        return f"(?:{lead_in}{_UP_TO_A_COLON}|{_STOP}|{_OFFER})"


def _edge(character: str) -> str:
    # In ASCII, a word also ends where a Han character follows it.
    return r"(?-u:\b)" if character.isascii() else r"\b"


def escaped(text: str) -> str:
    """For a pattern, which may stand in SQL's dollar quotes within a shell's single quotes."""
    return "".join(
        rf"\x{{{ord(each):x}}}"
        if each in "$'" or not each.isprintable()
        else "\\" * (each in r"\.+*?()|[]{}^#&~") + each
        for each in text
    )
