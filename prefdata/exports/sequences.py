"""Flat pairs as the whole sequences that other trainers take."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from prefdata.formats.context import Context
from prefdata.formats.packs import RC_KINDS
from prefdata.support.spans import Ints, Mask, Spans, nest, offsets_of, owners_of
from prefdata.table.schema import is_kind

_IGNORED_LABEL = -100


@dataclass(frozen=True)
class Sequences:
    """One side of each pair: its prompt and response joined, and where scoring starts."""

    ids: Spans
    unscored: Ints
    context: Context  # Of the responses. A pair whose prompts are scored has none.

    @staticmethod
    def of(pairs: pa.Table, side: str, *, joint: bool = True) -> "Sequences":
        """`joint` scores Rc-BT's pairs on their prompts too, as Rc-DPO does."""
        prompts, responses = (Spans.of(pairs[f"{side}_{part}"]) for part in ("prompt_ids", "ids"))
        alternating = np.arange(2 * len(pairs)).reshape(2, -1).T.ravel()
        tokens = prompts.followed_by(responses)[alternating].flatten()
        sizes = prompts.sizes + responses.sizes
        unscored = np.where(is_rc(pairs) & joint, 0, prompts.sizes)
        return Sequences(
            Spans(tokens, offsets_of(sizes)[:-1], sizes), unscored, Context.of(pairs, side)
        )

    @property
    def prompts(self) -> Spans:
        return self.ids.head(self.unscored)

    @property
    def scored(self) -> Spans:
        return self.ids.skip(self.unscored)

    def whole(self) -> pa.ListArray:
        return as_lists(self.ids)

    def labels(self) -> pa.ListArray:
        first_scored = (self.ids.starts + self.unscored)[owners_of(self.ids.sizes)]
        is_scored = np.arange(len(self.ids.tokens)) >= first_scored
        is_scored[is_scored] = self.context.is_scored(self.scored.sizes)
        return nest(pa.array(np.where(is_scored, self.ids.tokens, _IGNORED_LABEL)), self.ids.sizes)

    def attention_mask(self) -> pa.ListArray:
        return nest(pa.array(np.ones(len(self.ids.tokens), np.int8)), self.ids.sizes)


def is_rc(pairs: pa.Table) -> Mask:
    return is_kind(pairs, *RC_KINDS)


def as_lists(spans: Spans) -> pa.ListArray:
    return nest(pa.array(spans.flatten()), spans.sizes)


def longest_side(pairs: pa.Table) -> int:
    sizes = (
        Spans.of(pairs[f"{side}_prompt_ids"]).sizes + Spans.of(pairs[f"{side}_ids"]).sizes
        for side in ("chosen", "rejected")
    )
    return max(int(side.max(initial=0)) for side in sizes)
