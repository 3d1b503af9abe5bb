"""A phrase at some place in a reply, written as `opens:Sure`, `ends:Enjoy!` or `has:I think`.

It matches whole words, in any case and with any spacing.
"""

import re
from typing import Literal, NamedTuple

import polars as pl

from prefdata.errors import require
from prefdata.table.words import HAN_OR_KANA, UNSPACED

_LONE = HAN_OR_KANA + UNSPACED  # Each of these characters is a token.
_WORD = rf"[\w--[{_LONE}]]+"
TOKEN = rf"[{_LONE}]|{_WORD}(?:['’][a-z]+)?|[^\w\s]"
# After an opener: a pleasantry or a lead-in, and never a sentence that may hold the answer.
_REST = r"(?:[^.!?:。\n]{0,120}[!:：！]|[^.!?:\n]{0,60}(?:help|assist)[^.!?:\n]{0,60}\.|，)"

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
        rest = "" if self.is_closed else _REST
        body = rf"{self.body}{rest}\s*" if self.place == "opens" else rf"\s*{self.body}"
        left = text.str.replace(self.placed(body), "")
        return pl.when(left.str.contains(r"\w")).then(left).otherwise(text)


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
