"""The length limit, and the cut that it shares with POET."""

import numpy as np
import pyarrow as pa

from prefdata.formats.context import Context
from prefdata.formats.packs import SIDES
from prefdata.steps.settings import LimitSettings
from prefdata.support.spans import Ints, Mask, Spans, numbers
from prefdata.support.tally import Tally
from prefdata.table.schema import is_kind, with_column, with_rc_partners


def apply_limit(table: pa.Table, tally: Tally, settings: LimitSettings) -> pa.Table:
    """Drop pairs with a side, prompt included, past `max_length` tokens; or truncate responses."""
    rooms = [settings.max_length - Spans.of(table[f"{side}_prompt_ids"]).sizes for side in SIDES]
    lengths = [Spans.of(table[f"{side}_ids"]).sizes for side in SIDES]
    over = (lengths[0] > rooms[0]) | (lengths[1] > rooms[1])
    no_room = np.minimum(*rooms) < 1
    scored = [Context.of(table, side).scored(room) for side, room in zip(SIDES, rooms, strict=True)]
    # A cut would falsify the label of a pair with a length instruction.
    to_cut = (
        over & (np.minimum(*scored) > 0) & is_kind(table, "original", "sft") & settings.truncate
    )
    for side, length, room in zip(SIDES, lengths, rooms, strict=True):
        start = numbers(table[f"{side}_answer_start"])
        had_one = start < length - numbers(table[f"{side}_ending_length"])
        tally.count(
            "figures", "truncated_before_the_answer", (to_cut & had_one & (room <= start)).sum()
        )
    table = cut_responses(table, to_cut, scored, tally)
    reasons = {
        "prompt_too_long": no_room,
        "too_long": over & ~to_cut,
        "identical_after_cut": sides_are_equal(table, to_cut),
    }
    return tally.drop(table, with_rc_partners(table, reasons))


def sides_are_equal(table: pa.Table, among: Mask) -> Mask:
    equal = among.copy()
    for part in ("ids", "prompt_ids"):
        chosen, rejected = (Spans.of(table[f"{side}_{part}"])[equal] for side in SIDES)
        equal[np.flatnonzero(equal)] = chosen.equals(rejected)
    return equal


def cut_responses(table: pa.Table, rows: Mask, limits: list[Ints], tally: Tally) -> pa.Table:
    """`limits` count the assistant's tokens, so a cut never leaves context at the end."""
    changed = np.zeros(len(table), bool)
    for side, limit in zip(SIDES, limits, strict=True):
        response, context = Spans.of(table[f"{side}_ids"]), Context.of(table, side)
        head = response.head(np.where(rows, context.reach(limit), response.sizes))
        removed = response.sizes - head.sizes
        ending = np.maximum(0, numbers(table[f"{side}_ending_length"]) - removed)
        table = with_column(table, f"{side}_ids", head.to_views())
        table = with_column(table, f"{side}_ending_length", ending.astype(np.int32))
        changed |= removed > 0
        tally.count(
            "figures",
            "tokens_cut",
            (context.scored(response.sizes) - context.scored(head.sizes)).sum(),
        )
    tally.count("changed", "cut", changed.sum())
    return table
