"""POET (Xiao et al., Findings of ACL 2026): cut both responses to the shorter one's length."""

from fractions import Fraction

import numpy as np
import pyarrow as pa

from prefdata.formats.context import Context
from prefdata.formats.packs import SIDES
from prefdata.steps.limit import cut_responses, sides_are_equal
from prefdata.steps.settings import PoetSettings
from prefdata.support.spans import Ints, Spans, numbers
from prefdata.support.tally import Tally
from prefdata.table.schema import is_kind, weights_of


def cut_to_shorter(table: pa.Table, tally: Tally, settings: PoetSettings) -> pa.Table:
    """Score both sides of each ordinary pair on their first k tokens, k being the shorter's length.

    `eos="drop"` first removes the template's ending from both sides, of pairs with a length
    instruction too. `keep` scores that share of k. `within="answer"` leaves all reasoning whole,
    and counts from its end. Only the assistant's tokens count.
    """
    ordinary = is_kind(table, "original")
    without_endings, reasoning = _bodies(table), _reasoning_lengths(table)
    bodies = without_endings if settings.eos == "drop" else _lengths(table)
    spared = reasoning * (settings.within == "answer")
    shorter = np.min(bodies - spared, axis=0)
    share = Fraction(settings.keep).limit_denominator(10**6)  # As floats, 0.29 * 100 is below 29.
    scored = spared + np.maximum(1, shorter * share.numerator // share.denominator)

    limits = np.where(ordinary, scored, np.maximum(1, bodies))
    cut = cut_responses(table, ~is_kind(table, "sft"), list(limits), tally)
    has_answer = without_endings > reasoning
    reasons = {
        "no_answer": ordinary & ((spared > 0) & ~has_answer).any(axis=0),
        "empty_response": ordinary & (shorter <= 0),
        "identical_after_cut": sides_are_equal(cut, ordinary),
    }
    stays = ~np.any(list(reasons.values()), axis=0)
    tally.count(
        "figures", "left_without_an_answer", (has_answer & (limits <= reasoning) & stays).sum()
    )
    tally.count("figures", "reasoning_left_whole", (spared.any(axis=0) & ordinary & stays).sum())
    leads = np.sign(spared[0] - spared[1]) * (ordinary & stays) * weights_of(table)
    tally.count("figures", "chosen_reasons_longer", round(leads[leads > 0].sum()))
    tally.count("figures", "chosen_reasons_shorter", round(-leads[leads < 0].sum()))
    return tally.drop(cut, reasons)


def drop_endings(table: pa.Table, tally: Tally) -> pa.Table:
    """Whole responses, less the ending that a model trained with `eos="drop"` has never seen."""
    kept = list(np.maximum(1, _bodies(table)))
    everywhere = np.ones(len(table), bool)
    table = cut_responses(table, everywhere, kept, tally)
    return tally.drop(table, {"identical_after_cut": sides_are_equal(table, everywhere)})


def _lengths(table: pa.Table) -> Ints:
    """[sides, rows]: the assistant's tokens."""
    sizes = {side: Spans.of(table[f"{side}_ids"]).sizes for side in SIDES}
    return np.array([Context.of(table, side).scored(sizes[side]) for side in SIDES])


def _bodies(table: pa.Table) -> Ints:
    endings = [numbers(table[f"{side}_ending_length"]) for side in SIDES]
    return np.asarray(_lengths(table) - endings)


def _reasoning_lengths(table: pa.Table) -> Ints:
    """[sides, rows]: the assistant's tokens before the answer."""
    starts = {side: numbers(table[f"{side}_answer_start"]) for side in SIDES}
    return np.array([Context.of(table, side).scored(starts[side]) for side in SIDES])
