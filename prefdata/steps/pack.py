"""Store each source pair's sequences as a forest that holds shared tokens once, and fill packs."""

import bisect
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from prefdata.formats.context import Context
from prefdata.formats.packs import CONTEXT_COLUMNS, KINDS, PAIR_FACTS, SIDES, pack_schema
from prefdata.steps.contents import noting_contents
from prefdata.steps.settings import PackSettings
from prefdata.support.draws import uniform
from prefdata.support.spans import Ints, Spans, nest, numbers, offsets_of, owners_of
from prefdata.support.tally import Tally
from prefdata.table.schema import QUESTION, group_numbers, is_kind, with_rc_partners


@dataclass(frozen=True)
class _Forest:
    """The segments of all groups, group by group, each group in preorder."""

    segments: Spans
    groups: Ints
    parents: Ints
    sides: Ints  # The response segment of every chosen side, then of every rejected side.

    def group_tokens(self) -> Ints:
        return np.bincount(self.groups, self.segments.sizes).astype(np.int64)


def fill_packs(table: pa.Table, tally: Tally, settings: PackSettings) -> pa.Table:
    """One row for each pack of whole groups, of at most `length` tokens, in a seeded order."""
    length, seed = settings.length, settings.seed
    assert length, "the pipeline works out the default"
    groups = group_numbers(table)
    forest = _grow_forest(table, groups)
    oversize = (forest.group_tokens() > length)[groups]
    if oversize.any():  # Such a group gives up its sharing, and each pair goes alone.
        alone = _grow_forest(table, np.arange(len(table))).group_tokens()
        table = tally.drop(table, with_rc_partners(table, {"exceeds_pack_length": alone > length}))
        groups = group_numbers(table)
        oversize = (_grow_forest(table, groups).group_tokens() > length)[groups]
        groups = np.cumsum(oversize | (np.diff(groups, prepend=-1) > 0)) - 1
        forest = _grow_forest(table, groups)

    sizes, pair_counts = forest.group_tokens(), np.bincount(groups)
    ids = table["id"].take(offsets_of(pair_counts)[:-1]).to_pylist()
    packs = _best_fit_decreasing(sizes, uniform(ids, seed, "pack/ties"), length)
    pack_draws = uniform((ids[members[0]] for members in packs), seed, "pack/order")
    packs = [packs[index] for index in np.argsort(pack_draws, kind="stable")]
    _count_figures(table, sizes, len(packs), tally)

    order = np.array([group for members in packs for group in members], np.int64)
    schema = pack_schema(trajectories=CONTEXT_COLUMNS[0] in table.column_names)
    columns = _group_columns(table, forest, groups, order, schema)
    members = np.array([len(members) for members in packs], np.int64)
    packed = pa.table([nest(column, members) for column in columns], schema=schema)
    return noting_contents(packed, table) if QUESTION in table.column_names else packed


def _grow_forest(table: pa.Table, groups: Ints) -> _Forest:
    """Sequences are shared where `tokenize` made them the same window on its tokens."""
    prompts, responses = (
        Spans.of(table[f"chosen_{part}"]).followed_by(Spans.of(table[f"rejected_{part}"]))
        for part in ("prompt_ids", "ids")
    )
    side_groups = np.tile(groups, 2)
    firsts, side_prompt = _distinct(side_groups, prompts.starts, prompts.sizes)
    prompts, prompt_group = prompts[firsts], side_groups[firsts]
    firsts, side_response = _distinct(side_prompt, responses.starts)
    longest_use = np.zeros(len(firsts), np.int64)
    np.maximum.at(longest_use, side_response, responses.sizes)
    responses = Spans(responses.tokens, responses.starts[firsts], longest_use)
    response_prompt = side_prompt[firsts]

    # A group's prompts differ only from the length instruction on. What precedes it is their root.
    prompt_counts = np.bincount(prompt_group)
    leaders = offsets_of(prompt_counts)[:-1]
    later = np.setdiff1d(np.arange(len(prompts)), leaders, assume_unique=True)
    root_sizes = np.where(prompt_counts > 1, prompts.sizes[leaders] - 1, 0)
    shared = prompts[later].common_prefix(prompts[leaders[prompt_group[later]]])
    np.minimum.at(root_sizes, prompt_group[later], np.minimum(shared, prompts.sizes[later] - 1))
    rooted = np.flatnonzero(root_sizes)
    roots = prompts[leaders[rooted]].head(root_sizes[rooted])

    # Number the nodes as roots, prompts, responses; then sort them into preorder.
    root_of_group = np.where(root_sizes > 0, np.cumsum(root_sizes > 0) - 1, -1)
    nodes = roots.followed_by(prompts.skip(root_sizes[prompt_group])).followed_by(responses)
    parents = np.concatenate(
        [np.full(len(roots), -1), root_of_group[prompt_group], len(roots) + response_prompt]
    )
    node_prompt = np.concatenate([leaders[rooted], np.arange(len(prompts)), response_prompt])
    preorder = np.argsort(node_prompt, kind="stable")
    place = np.argsort(preorder)
    return _Forest(
        segments=nodes[preorder],
        groups=prompt_group[node_prompt[preorder]],
        parents=np.where(parents < 0, -1, place[parents])[preorder],
        sides=place[len(roots) + len(prompts) + side_response],
    )


def _distinct(*keys: Ints) -> tuple[Ints, Ints]:
    """The first row of each distinct key, in the keys' order, and each row's number among them."""
    order = np.lexsort(keys[::-1])
    is_new = np.any([np.diff(key[order], prepend=-1) != 0 for key in keys], axis=0)
    number = np.empty(len(order), np.int64)
    number[order] = np.cumsum(is_new) - 1
    return order[is_new], number


def _best_fit_decreasing(sizes: Ints, tie_breaks: Ints, capacity: int) -> list[list[int]]:
    packs: list[list[int]] = []
    open_packs: list[tuple[int, int]] = []  # (room left, pack), in rising order
    order = np.lexsort((tie_breaks, -sizes))
    for group, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        tightest = bisect.bisect_left(open_packs, (size, 0))
        if tightest < len(open_packs):
            room, index = open_packs.pop(tightest)
        else:
            room, index = capacity, len(packs)
            packs.append([])
        packs[index].append(group)
        bisect.insort(open_packs, (room - size, index))
    return packs


def _group_columns(
    table: pa.Table, forest: _Forest, groups: Ints, order: Ints, schema: pa.Schema
) -> list[pa.Array]:
    """The columns of `schema`, with an entry for each group in `order`."""
    segment_counts, pair_counts = np.bincount(forest.groups), np.bincount(groups)
    first_segment = offsets_of(segment_counts)
    kinds = list(schema.field("pairs").type.value_type.value_type)
    fields = {
        each.name: table[each.name].combine_chunks().cast(each.type)
        for each in kinds
        if each.name in (*PAIR_FACTS.names, *CONTEXT_COLUMNS)
    }
    for side, segments in zip(SIDES, np.split(forest.sides, 2), strict=True):
        fields[f"{side}_segment"] = pa.array(segments - first_segment[groups], pa.int32())
        fields[f"{side}_length"] = pa.array(Spans.of(table[f"{side}_ids"]).sizes, pa.int32())
    pairs = pa.StructArray.from_arrays([fields[field.name] for field in kinds], fields=kinds)

    counts = segment_counts[order]
    owners = owners_of(counts)
    picks = first_segment[order][owners] + np.arange(len(owners)) - offsets_of(counts)[owners]
    parents = np.where(forest.parents < 0, -1, forest.parents - first_segment[forest.groups])
    columns = {
        "tokens": nest(pa.array(forest.segments[picks].flatten()), forest.group_tokens()[order]),
        "segment_lengths": nest(pa.array(forest.segments.sizes[picks], pa.int32()), counts),
        "segment_parents": nest(pa.array(parents[picks], pa.int32()), counts),
        "pairs": nest(pairs, pair_counts).take(order),
    }
    return [columns[name] for name in schema.names]


def _count_figures(table: pa.Table, group_tokens: Ints, packs: int, tally: Tally) -> None:
    contexts = {side: Context.of(table, side) for side in SIDES}
    held = [Spans.of(table[f"{side}_ids"]).sizes for side in SIDES]
    scored = [contexts[side].scored(sizes) for side, sizes in zip(SIDES, held, strict=True)]
    uncut = [contexts[side].scored(numbers(table[f"{side}_uncut_length"])) for side in SIDES]
    prompts = [Spans.of(table[f"{side}_prompt_ids"]).sizes for side in SIDES]
    ordinary = is_kind(table, "original")
    figures = {kind: is_kind(table, kind).sum() for kind in KINDS} | {
        "groups": len(group_tokens),
        "packs": packs,
        "tokens": group_tokens.sum(),
        "flat_tokens": np.sum((np.add(held, prompts))[np.array(held) > 0]),
        "chosen_longer_uncut": (uncut[0] > uncut[1])[ordinary].sum(),
        "chosen_shorter_uncut": (uncut[0] < uncut[1])[ordinary].sum(),
        "chosen_longer_scored": (scored[0] > scored[1]).sum(),
        "chosen_shorter_scored": (scored[0] < scored[1]).sum(),
    }
    for name, amount in figures.items():
        tally.count("figures", name, amount)
    tally.rows_out = len(table)
