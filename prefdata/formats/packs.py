"""Packs, groups and pairs as shards store them. See docs/formats.md."""

import numpy as np
import pyarrow as pa

from prefdata.formats.context import STRETCH
from prefdata.support.spans import Ints, Mask, Spans, numbers, offsets_of, one_array, owners_of

RC_KINDS = ("rc_chosen", "rc_rejected")  # They hold a reply fixed, and compare two prompts.
RCBT_KINDS = (*RC_KINDS, "rc_both")
KINDS = ("original", *RCBT_KINDS, "lift", "sft")
SIDES = ("chosen", "rejected")
# For each side, the kinds of pair in which its prompt has the length instruction.
INSTRUCTED = {
    "chosen": ("rc_rejected", "rc_both", "lift"),
    "rejected": ("rc_chosen", "rc_both", "lift"),
}

# What a pair keeps from text to shard, whatever its tokens.
PAIR_FACTS = pa.schema(
    [
        ("id", pa.string()),
        ("kind", pa.string()),
        ("weight", pa.float64()),
        ("direction", pa.string()),  # "less", "more", or null with no length instruction
        ("word_limit", pa.int32()),
        ("chosen_words", pa.int32()),  # Words and uncut lengths describe the whole response.
        ("rejected_words", pa.int32()),
        ("chosen_uncut_length", pa.int32()),
        ("rejected_uncut_length", pa.int32()),
    ]
)


def meets(words: Ints, at_most: Mask, limits: Ints) -> Mask:
    """Limits are inclusive."""
    return np.where(at_most, words <= limits, words >= limits)


def _list_of(kind: pa.DataType) -> pa.ListType:
    return pa.list_(pa.field("element", kind, nullable=False))


# A side holds the first `length` tokens of a segment; the segment's ancestors are its prompt.
_PLACES = [(f"{side}_{part}", pa.int32()) for side in SIDES for part in ("segment", "length")]
CONTEXT_COLUMNS = tuple(f"{side}_context" for side in SIDES)  # In format version 2 alone.


def group_schema(*, trajectories: bool = False) -> pa.Schema:
    """A group is a forest of non-empty segments in preorder. Indices count from its start."""
    context = [(name, _list_of(STRETCH)) for name in CONTEXT_COLUMNS if trajectories]
    return pa.schema(
        [
            ("tokens", _list_of(pa.int32())),
            ("segment_lengths", _list_of(pa.int32())),
            ("segment_parents", _list_of(pa.int32())),  # -1 for a root
            ("pairs", _list_of(pa.struct([*PAIR_FACTS, *_PLACES, *context]))),
        ]
    )


def pack_schema(*, trajectories: bool = False) -> pa.Schema:
    """A pack has one entry in each column for each of its groups."""
    fields = group_schema(trajectories=trajectories)
    return pa.schema([pa.field(each.name, _list_of(each.type), nullable=False) for each in fields])


TOKEN_COLUMNS = ("chosen_prompt_ids", "chosen_ids", "rejected_prompt_ids", "rejected_ids")


def groups_of(packs: pa.Table | pa.RecordBatch) -> pa.RecordBatch:
    """One row for each group, in stored order."""
    columns = [one_array(column).flatten() for column in packs.columns]
    return pa.record_batch(columns, names=packs.column_names)


def segments_of(groups: pa.RecordBatch) -> tuple[Ints, Ints, Ints]:
    """Each segment's length and parent, and each group's first segment, over all the groups."""
    lengths = numbers(groups["segment_lengths"].flatten()).astype(np.int64)
    counts = numbers(groups["segment_lengths"].value_lengths())
    first_segment = offsets_of(counts)
    parents = numbers(groups["segment_parents"].flatten())
    parents = np.where(parents < 0, -1, parents + first_segment[owners_of(counts)])
    return lengths, parents, first_segment


def pairs_of(groups: pa.RecordBatch) -> pa.RecordBatch:
    """One row for each pair, with the token lists that the trainer scores."""
    lengths, parents, first_segment = segments_of(groups)
    segments = Spans(numbers(groups["tokens"].flatten()), offsets_of(lengths)[:-1], lengths)
    pairs = groups["pairs"].flatten()
    pair_base = first_segment[owners_of(numbers(groups["pairs"].value_lengths()))]
    columns = {name: pairs.field(name) for name in PAIR_FACTS.names}
    for side in SIDES:
        response = numbers(pairs.field(f"{side}_segment")) + pair_base
        scored = numbers(pairs.field(f"{side}_length"))
        columns[f"{side}_prompt_ids"] = _ancestor_tokens(segments, parents, response)
        columns[f"{side}_ids"] = segments[response].head(scored).to_lists()
    columns |= {name: pairs.field(name) for name in CONTEXT_COLUMNS if name in pairs.type.names}
    return pa.record_batch(columns)


def _ancestor_tokens(segments: Spans, parents: Ints, leaves: Ints) -> pa.LargeListArray:
    levels = [parents[leaves]]
    while (levels[-1] >= 0).any():
        levels.append(np.where(levels[-1] < 0, -1, parents[levels[-1]]))
    paths = np.stack(levels[::-1], axis=1)
    sizes = np.where(paths < 0, 0, segments.sizes[paths]).sum(axis=1)
    return pa.LargeListArray.from_arrays(offsets_of(sizes), segments[paths[paths >= 0]].flatten())
