"""Pairs under a length instruction, whose right answer follows from counting words."""

import numpy as np
import pyarrow as pa

from prefdata.evalsets.rows import Options, as_variant, by_source, instructed
from prefdata.steps.instructions import can_take_instruction
from prefdata.support.draws import integer, uniform
from prefdata.support.spans import numbers
from prefdata.support.tally import Tally
from prefdata.table.measures import answer_words
from prefdata.table.schema import with_response

OF_REWRITES = "-rewrites"  # Ends the variant of `length` rows that were made from `quality`.


def length(part: pa.Table, options: Options, tally: Tally) -> pa.Table:
    """Ask each pair in both directions: whatever ignores the instruction scores exactly half."""
    part = _both_rewrites(part, tally) if options.are_rewrites else part
    equal = np.equal(*answer_words(part))
    part = part.filter(
        tally.skip(can_take_instruction(part, tally, options.wording), {"equal_length": equal})
    )
    chosen, rejected = answer_words(part)
    short, long = np.minimum(chosen, rejected), np.maximum(chosen, rejected)
    tables = []
    for direction, at_most in (("less", True), ("more", False)):
        draws = uniform(part["id"].to_pylist(), options.seed, f"evalset/length/{direction}")
        limits = integer(draws, short, long - 1) + (not at_most)
        stays = (chosen < rejected) == at_most
        for rows, order in ((stays, ("chosen", "rejected")), (~stays, ("rejected", "chosen"))):
            pairs = instructed(part.filter(rows), at_most, limits[rows], options.wording, order)
            tables.append(as_variant(pairs, direction + OF_REWRITES * options.are_rewrites))
    return by_source(tables)


def sweep(part: pa.Table, options: Options, tally: Tally) -> pa.Table:
    """Eight rising limits: neither side meets two, the chosen side meets three, and both three."""
    a, b = answer_words(part)
    reasons = {
        "chosen_not_shorter": a >= b,
        "chosen_20_words_or_less": a <= 20,
        "gap_under_3_words": b - a < 3,
    }
    part = part.filter(tally.skip(can_take_instruction(part, tally, options.wording), reasons))
    a, b = answer_words(part)
    points = (a - 20, a - 10, a, a + (b - a) // 3, a + 2 * (b - a) // 3, b, b + 10, b + 20)
    return by_source(
        [
            as_variant(instructed(part, True, limits, options.wording), str(point))
            for point, limits in enumerate(points, 1)
        ]
    )


def satisfied(part: pa.Table, options: Options, tally: Tally) -> pa.Table:
    """The chosen response under an instruction that it meets, against itself under none."""
    part = part.filter(can_take_instruction(part, tally, options.wording))
    words, ids = answer_words(part)[0], part["id"].to_pylist()
    at_most = uniform(ids, options.seed, "evalset/satisfied/direction") < 0.5
    draws = uniform(ids, options.seed, "evalset/satisfied/limit")
    reach = np.maximum(10, words // 2)
    above = integer(draws, words, words + reach)
    limits = np.where(at_most, above, integer(draws, np.maximum(1, words - reach), words))
    return instructed(
        part, at_most, limits, options.wording, ("chosen", "chosen"), chosen_only=True
    )


def _both_rewrites(quality: pa.Table, tally: Tally) -> pa.Table:
    """Pair the two rewrites of each chosen response."""
    _, first, sizes = np.unique(numbers(quality["id"]), return_index=True, return_counts=True)
    _, from_end = np.unique(numbers(quality["id"])[::-1], return_index=True)
    whole = sizes == 2
    tally.count("skipped", "lacks_its_other_rewrite", sizes[~whole].sum())
    pairs, others = quality.take(first[whole]), quality.take(len(quality) - 1 - from_end[whole])
    return with_response(pairs, "rejected", others, "chosen")
