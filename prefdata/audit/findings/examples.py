"""A few pairs that show a finding: their places, and their text around the mark."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from prefdata.formats.packs import SIDES
from prefdata.support.spans import Mask
from prefdata.support.tally import FILE, LINE, ROW
from prefdata.table.measures import ANSWER, Replies
from prefdata.table.schema import Messages

Example = dict[str, Any]
MOST, EXCERPT = 3, 300


def examples_of(
    table: pa.Table,
    rows: Mask,
    sides: Mask | None = None,
    pattern: str | None = None,
    part: str = ANSWER,
) -> list[Example]:
    """`sides` says of each row whether the rejected reply is the one to look at.

    `mark` is where the pattern stands in that side's excerpt.
    """
    places = np.flatnonzero(rows)[:MOST]
    own = table.take(places)
    known = {"file": FILE, "line": LINE, "row": ROW, "id": "id"}
    found = own.select(list(known.values())).rename_columns(list(known)).to_pylist()
    asked = Messages(own["prompt"]).user_turn(last=True).to_pylist()
    said = {side: Replies(own[side]).part(part).to_pylist() for side in SIDES}
    for number, (example, place) in enumerate(zip(found, places, strict=True)):
        example["prompt"] = excerpt(asked[number] or "")[0]
        example |= {side: excerpt(said[side][number])[0] for side in SIDES}
        example["side"] = side = None if sides is None else SIDES[int(sides[place])]
        example["mark"] = None
        if side and pattern:
            example[side], example["mark"] = excerpt(said[side][number], pattern)
    return list(found)


def excerpt(text: str, pattern: str | None = None) -> tuple[str, Sequence[int] | None]:
    start, end, texts = 0, 0, pl.Series([text])
    if pattern and texts.str.contains(pattern)[0]:
        before, found = texts.str.extract_groups(rf"\A((?s:.*?))({pattern})")[0].values()
        start, end = len(before), len(before) + min(len(found), EXCERPT)
    first = max(0, min(start - EXCERPT // 3, len(text) - EXCERPT))
    last = max(end, first + EXCERPT)
    shown = "…" * (first > 0) + text[first:last] + "…" * (last < len(text))
    shift = (first > 0) - first
    return shown, [start + shift, end + shift] if end else None


def dropped_examples(rows: list[dict[str, Any]]) -> list[Example]:
    """From rows of the record of drops."""
    return [
        {name: row[name] for name in ("file", "line", "row", "id")}
        | {n: excerpt(row[n][-1]["content"] if row[n] else "")[0] for n in ("prompt", *SIDES)}
        | {"side": None, "mark": None}
        for row in rows[:MOST]
    ]
