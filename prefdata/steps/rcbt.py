"""Rc-BT (Cai et al., arXiv 2502.00814): hold the response fixed, and vary a length instruction."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from prefdata.formats.packs import SIDES, meets
from prefdata.steps.instructions import can_take_instruction, instructed_pairs, interleave
from prefdata.steps.settings import RcbtSettings
from prefdata.support.draws import integer, uniform
from prefdata.support.spans import Ints, Mask, offsets_of
from prefdata.support.tally import Tally
from prefdata.table.measures import answer_words
from prefdata.table.schema import is_kind

# (words, how many responses have that many), in rising order.
Histogram = list[tuple[int, int]]


def add_rcbt_pairs(
    table: pa.Table, tally: Tally, settings: RcbtSettings, *, corpus: Histogram | None = None
) -> pa.Table:
    """Add a pair whose limit the chosen response breaks, and one whose limit the rejected meets.

    With crossed arms, half of the rows swap those two responses. The fourth pair is the row's own,
    under a limit that both responses meet.
    """
    ids, words = table["id"].to_pylist(), np.stack(answer_words(table))
    eligible = can_take_instruction(table, tally, settings.wording)
    # One draw serves both arms, so that equal shares pick the same rows.
    share_draws = uniform(ids, settings.seed, "rcbt/share")
    # As published, an instruction wins only beside a rejected reply, and may come to ask for one.
    swapped = np.zeros(len(table), bool)
    if settings.arms == "crossed":
        swapped = uniform(ids, settings.seed, "rcbt/crossed") < 0.5
    if corpus is None:
        corpus = word_histogram(table)

    def drawn_limits(arm: str, wanted: Mask, short: Ints, long: Ints) -> Ints:
        """Where `wanted`, a limit outside the lengths from `short` to `long`."""
        rows, limits = np.flatnonzero(wanted), np.zeros(len(table), np.int64)
        own = [ids[row] for row in rows.tolist()]
        limits[rows] = _near_limits(short[rows], long[rows], own, settings.seed, f"rcbt/{arm}")
        if settings.draw == "corpus":
            draws = uniform(own, settings.seed, f"rcbt/{arm}/corpus")
            drawn = _corpus_limits(short[rows], long[rows], draws, corpus)
            tally.count("figures", "fell_back_to_near", (drawn == 0).sum())
            limits[rows] = np.where(drawn > 0, drawn, limits[rows])
        return limits

    def pairs(wanted: Mask, at_most: Mask, limits: Ints, **facts: Any) -> tuple[Ints, pa.Table]:
        rows = np.flatnonzero(wanted)
        facts |= {"at_most": at_most[rows], "limits": limits[rows], "wording": settings.wording}
        return rows, instructed_pairs(table.take(rows), **facts)

    added, has_both_arms = [], eligible
    for side, share in zip(SIDES, (settings.chosen_share, settings.rejected_share), strict=True):
        must_meet, wanted = side == "rejected", eligible & (share_draws < share)
        uses_rejected = swapped != must_meet
        own = np.where(uses_rejected, words[1], words[0])
        limits = drawn_limits(side, wanted, own, own)
        facts = {"kind": f"rc_{side}", "weight": settings.weight if must_meet else 1.0}
        for response, rows in zip(SIDES, (~uses_rejected, uses_rejected), strict=True):
            at_most = (own < limits) == must_meet
            added.append(pairs(wanted & rows, at_most, limits, responses=(response,) * 2, **facts))
        has_both_arms = has_both_arms & wanted

    if settings.adds_both:
        # With rc_rejected's limit, a pack holds that pair's prompt and response only once.
        short, long = words.min(axis=0), words.max(axis=0)
        needs_its_own = has_both_arms & ~meets(words, own < limits, limits).all(axis=0)
        limits = np.where(needs_its_own, drawn_limits("both", needs_its_own, short, long), limits)
        at_most = np.where(needs_its_own, long, own) < limits
        added.append(pairs(has_both_arms, at_most, limits, responses=SIDES, kind="rc_both"))
    return interleave(table, added, tally)


def word_histogram(table: pa.Table) -> Histogram:
    words = np.stack(answer_words(table))[:, is_kind(table, "original")]
    values, counts = np.unique(words[words > 0], return_counts=True)
    return list(zip(values.tolist(), counts.tolist(), strict=True))


def share_histogram(histograms: Sequence[Histogram]) -> list[dict[str, Any]]:
    """Give every part of the data the histogram of the whole."""
    total: Counter[int] = Counter()
    for histogram in histograms:
        total.update(dict(histogram))
    return [{"corpus": sorted(total.items())}] * len(histograms)


def _corpus_limits(short: Ints, long: Ints, draws: Ints, corpus: Histogram) -> Ints:
    """Draw from the corpus, at least max(2, n/10) past either length n. 0 where it offers none."""
    values, counts = np.array(corpus, np.int64).reshape(-1, 2).T
    below = offsets_of(counts)
    under, over = np.maximum(2, -(-np.stack([short, long]) // 10))
    window_start = below[np.searchsorted(values, short - under, "right")]
    window_size = below[np.searchsorted(values, long + over, "left")] - window_start
    picks = integer(draws, 0, below[-1] - window_size - 1)
    picks += np.where(picks < window_start, 0, window_size)
    return np.asarray(np.append(values, 0)[np.searchsorted(below, picks, "right") - 1])


def _near_limits(short: Ints, long: Ints, ids: list[str], seed: int, purpose: str) -> Ints:
    """Step 1 to max(10, n/2) words past either length n. The side then decides the direction."""
    reach = np.maximum(10, np.stack([short, long]) // 2)
    down, up = integer(uniform(ids, seed, f"{purpose}/distance"), 1, reach)
    go_down = (uniform(ids, seed, f"{purpose}/side") < 0.5) & (short - down >= 1)
    return np.asarray(np.where(go_down, short - down, long + up))
