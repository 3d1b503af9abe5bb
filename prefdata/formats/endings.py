"""Take the endings off pairs that POET cut, since an ending tells a reward model which is shorter.

The stored lengths say where each ending starts, so the result is that of `poet(eos="drop")`, or
with a `keep` below 1 a few tokens longer.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from prefdata.errors import require
from prefdata.formats.context import Context
from prefdata.formats.manifest import endings_in
from prefdata.formats.packs import SIDES, pairs_of
from prefdata.support.spans import Ints, Mask, Spans, nest, numbers


def require_one_ending(counts: list[dict[str, Any]], holder: str) -> None:
    require(
        len(endings_in(counts).keys() - {""}) <= 1,
        f"POET left an ending on the shorter side only in {holder}, from which a reward model "
        "would learn length. The replies end in several ways, so the stored lengths do not say "
        "where. Prepare the data again with --poet-eos drop.",
    )


def lengths_without_endings(
    pairs: pa.Table | pa.RecordBatch, ending: Sequence[int], split: str
) -> tuple[Ints, Mask]:
    """[sides, pairs]: the tokens that stay; and the pairs that are then empty or identical."""
    responses = [Spans.of(pairs[f"{side}_ids"]) for side in SIDES]
    contexts, scored, surplus = [Context.of(pairs, side) for side in SIDES], [], []
    for side, ids, context in zip(SIDES, responses, contexts, strict=True):
        cut_off = numbers(pairs[f"{side}_uncut_length"]) - ids.sizes
        scored.append(context.scored(ids.sizes))
        surplus.append(np.where(cut_off > 0, len(ending) - cut_off, ids.common_suffix(ending)))
    over = np.maximum(0, surplus)
    is_cut = (numbers(pairs["kind"]) == "original") & (split == "train")
    left = np.array(scored) - np.where(is_cut, over.max(axis=0), over)
    lengths = np.array([c.reach(np.maximum(1, n)) for c, n in zip(contexts, left, strict=True)])
    prompts = [Spans.of(pairs[f"{side}_prompt_ids"]) for side in SIDES]
    are_equal = responses[0].head(lengths[0]).equals(responses[1].head(lengths[1]))
    return lengths, (left < 1).any(axis=0) | (are_equal & prompts[0].equals(prompts[1]))


def groups_without_endings(
    groups: pa.RecordBatch, ending: Sequence[int], split: str
) -> pa.RecordBatch:
    """A pair that is left empty or identical keeps its place, with a weight of 0."""
    lengths, is_spoilt = lengths_without_endings(pairs_of(groups), ending, split)
    pairs = groups["pairs"].flatten()
    fields = dict(zip(pairs.type.names, pairs.flatten(), strict=True))
    fields["weight"] = pa.array(numbers(fields["weight"]) * ~is_spoilt)
    for side, own in zip(SIDES, lengths, strict=True):
        fields[f"{side}_length"] = pa.array(own, pa.int32())
    changed = pa.StructArray.from_arrays(list(fields.values()), fields=list(pairs.type))
    column = nest(changed, numbers(groups["pairs"].value_lengths()))
    return groups.set_column(groups.schema.get_field_index("pairs"), "pairs", column)
