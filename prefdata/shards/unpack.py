"""From packs to groups, and from groups to flat pairs."""

import numpy as np
import pyarrow as pa

from prefdata.shards.format import PAIR_FACTS, SIDES
from prefdata.spans import Ints, Spans, numbers, offsets_of, one_array, owners_of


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
    return pa.record_batch(columns)


def _ancestor_tokens(segments: Spans, parents: Ints, leaves: Ints) -> pa.LargeListArray:
    levels = [parents[leaves]]
    while (levels[-1] >= 0).any():
        levels.append(np.where(levels[-1] < 0, -1, parents[levels[-1]]))
    paths = np.stack(levels[::-1], axis=1)
    sizes = np.where(paths < 0, 0, segments.sizes[paths]).sum(axis=1)
    return pa.LargeListArray.from_arrays(offsets_of(sizes), segments[paths[paths >= 0]].flatten())
