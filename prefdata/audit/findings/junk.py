"""Replies that answer nothing: one text for many prompts, a loop, or a text that was cut off."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from prefdata.formats.packs import SIDES
from prefdata.support.spans import Mask
from prefdata.table.flaws import FLAWS
from prefdata.table.measures import Replies, word_counts
from prefdata.table.phrases import escaped
from prefdata.table.questions import question_hashes
from prefdata.table.schema import Messages, mask_of, strings

_FEWEST_PAIRS, _FEWEST_SHARE, _MOST_DROPPED = 5, 0.01, 0.6
_FEWEST_PROMPTS, _SHARE_OF_PROMPTS, _MOST_TEXTS = 8, 0.005, 20  # For one text to count as stock.
_FEWEST_WORDS, _QUOTED = 3, 60  # "Yes" or a class's name may well answer many prompts.
_A_FAILURE = r"(?i)error|exception|time.?out|fail|null|none|nan|n/a|undefined"
_WHOLE = 200  # Characters at each end, by which a long reply is known.
_OF_FLAWS = {
    "is_an_error": ("have an error message for a reply", r"\A.{1,80}"),
    "loops": ("have a reply that loops", r"(?s).{1,80}\z"),
    "is_cut_off": ("have a reply that seems to be cut off", r"\S{1,30}\s*\z"),
}


class Junk(NamedTuple):
    said: str  # As in "20 pairs ...".
    sides: Mask  # [sides, rows]
    keeps: str  # SQL for the other pairs.
    pattern: str  # What to show of it.

    @property
    def is_rare(self) -> bool:
        """Enough for its pairs to be dropped."""
        return bool(self.sides.any(axis=0).mean() <= _MOST_DROPPED)


def junk_in(table: pa.Table, overlooked: Collection[str] = ()) -> Iterator[Junk]:
    is_found = np.zeros((len(SIDES), len(table)), bool)
    for junk in _stock_replies(table):
        is_found |= junk.sides
        yield junk
    replies = [Replies(table[side]) for side in SIDES]
    for name, (said, pattern) in _OF_FLAWS.items():
        sides = np.array([FLAWS[name](each) for each in replies]) & ~is_found
        enough = max(_FEWEST_PAIRS, _FEWEST_SHARE * len(table))
        if name not in overlooked and sides.any(axis=0).sum() >= enough:
            is_found |= sides
            yield Junk(said, sides, f"NOT (chosen_{name} OR rejected_{name})", pattern)


def _stock_replies(table: pa.Table) -> Iterator[Junk]:
    texts = pl.concat([strings(Messages(table[s]).turn("assistant", last=True)) for s in SIDES])
    questions = question_hashes(table)
    replies = pl.DataFrame(
        {
            "text": texts.str.strip_chars(),
            "question": np.tile(questions, len(SIDES)),
            "words": np.concatenate(word_counts(table, "answer_words")),
        }
    )
    text, fewest = pl.col("text"), max(_FEWEST_PROMPTS, _SHARE_OF_PROMPTS * len(set(questions)))
    fails = text.str.contains(rf"\A\W*(?:{_A_FAILURE})\b")
    telling = (pl.col("words") >= _FEWEST_WORDS) | fails
    is_common, opponents = pl.col("prompts") >= fewest, np.roll(np.arange(len(texts)), len(table))
    common = (
        replies.with_columns(prompts=pl.col("question").n_unique().over(text))
        # Where the other side is as common, the replies are a closed set, as in multiple choice.
        .with_columns(is_a_choice=is_common.gather(opponents))
        .filter(telling, text != "", is_common)
        .group_by(text)
        .agg(pl.first("prompts"), pl.mean("is_a_choice"))
        .filter((pl.col("is_a_choice") <= 0.5) | fails)
        .select("text", "prompts")
        .sort("prompts", "text", descending=True)
    )
    for reply, prompts in common.head(_MOST_TEXTS).iter_rows():
        ends = [reply[:_WHOLE], reply[-_WHOLE:]] if len(reply) > 2 * _WHOLE else [reply]
        pattern = r"\A\s*" + "(?s:.*)".join(map(escaped, ends)) + r"\s*\z"
        shown = " ".join(reply[:_QUOTED].split()) + "…" * (len(reply) > _QUOTED)
        yield Junk(
            f"have one and the same reply, to {prompts:,} different prompts: “{shown}”",
            mask_of(texts.str.contains(pattern)).reshape(len(SIDES), -1),
            " AND ".join(f"{side}_text !~ $${pattern}$$" for side in SIDES),
            pattern,
        )
