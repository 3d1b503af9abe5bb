"""Divide pairs by their question, so that none is on both sides of a split."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from prefdata.steps.settings import SplitSettings
from prefdata.support.draws import uniform
from prefdata.support.spans import Ints
from prefdata.support.tally import Tally
from prefdata.table.questions import Opening, hashes_of, questions_of, shorter_questions
from prefdata.table.schema import PROMPT_GROUP, PROMPT_MAY_END_AT, QUESTION, with_column

PARTS = ("train", "eval", "sft")
# An opening that more prompts share is a template. Within a sentence, the first is the limit.
_FEW_PROMPTS, _MOST_PROMPTS, _MOST_SHARE = 16, 256, 0.05
_LIKELY, _POSSIBLE, _UNLIKELY = 2, 1, 0  # That a question ends there.
_OPENING = np.dtype(
    [("opening", "<u8"), ("chance", "u1"), ("question", "<u8"), ("size", "<u4"), ("part", "u1")]
)


def take_part(
    table: pa.Table,
    tally: Tally,
    settings: SplitSettings,
    *,
    part: str,
    depth: int,
    moved: Sequence[tuple[int, int]] = (),
) -> pa.Table:
    """Return one part: "eval" has that share of the questions, and "sft" that share of the rest.

    `depth` counts earlier splits of the same rows, which must not repeat their draws.
    """
    questions = questions_of(table)
    hashes, parts = hashes_of(questions), _drawn_parts(table, questions, settings, depth)
    if new := dict(moved):
        parts = np.fromiter(map(new.get, hashes.tolist(), parts), np.int64, len(table))
    for number, name in enumerate(PARTS):
        if name != part:
            tally.set_aside(name, parts == number)
    return with_column(table, QUESTION, hashes).filter(parts == PARTS.index(part))


def _drawn_parts(
    table: pa.Table, questions: list[str], settings: SplitSettings, depth: int
) -> Ints:
    if PROMPT_GROUP in table.column_names:
        groups = table[PROMPT_GROUP].to_pylist()
        questions = [group or own for group, own in zip(groups, questions, strict=True)]
    parts = np.zeros(len(table), np.int64)
    for name in ("sft", "eval"):
        if share := getattr(settings, name):
            draws = uniform(questions, settings.seed, f"split/{depth}/{name}")
            parts[draws < share] = PARTS.index(name)
    return parts


def list_openings(table: pa.Table, settings: SplitSettings, depth: int) -> str:
    """Whatever each pair's question may be. A prompt may end with words that open both replies."""
    questions, shorter = questions_of(table), shorter_questions(table)
    openings = [[Opening(own, True), *shorter.get(row, ())] for row, own in enumerate(questions)]
    counts = list(map(len, openings))
    listed = np.empty(sum(counts), _OPENING)
    listed["opening"] = hashes_of(each.text for own in openings for each in own)
    listed["chance"] = [
        _LIKELY if is_likely else _POSSIBLE if joint == "word" and " " in text else _UNLIKELY
        for own, joint in zip(openings, table[PROMPT_MAY_END_AT].to_pylist(), strict=True)
        for text, is_likely in own
    ]
    listed["question"] = hashes_of(questions).repeat(counts)
    listed["size"] = np.repeat(list(map(len, questions)), counts)
    listed["part"] = _drawn_parts(table, questions, settings, depth).repeat(counts)
    return base64.b64encode(listed.tobytes()).decode()


def join_openings(
    listed: Sequence[str], settings: SplitSettings, depth: int
) -> list[dict[str, Any]]:
    """Prompts that may be one question all go to the part of the shortest."""
    parts = [np.frombuffer(base64.b64decode(each), _OPENING) for each in listed]
    links = pl.DataFrame(np.concatenate(parts)).unique()
    most = np.clip(_MOST_SHARE * links["question"].n_unique(), _FEW_PROMPTS, _MOST_PROMPTS)
    limits = (
        pl.col("chance")
        .max()
        .over("opening")
        .replace_strict({_LIKELY: int(most), _POSSIBLE: _FEW_PROMPTS, _UNLIKELY: 0})
    )
    sharing = pl.col("question").n_unique().over("opening")
    links = links.filter(sharing.is_between(2, limits)).sort("size", "question")
    links, leader = links.with_row_index("leader"), pl.col("leader")
    while not links.equals(
        wider := links.with_columns(leader.min().over("opening")).with_columns(
            leader.min().over("question")
        )
    ):
        links = wider
    moved = links.select("question", pl.col("part").gather(leader)).unique()
    return [
        {"moved": moved.filter(np.isin(moved["question"], own["question"])).rows()} for own in parts
    ]
