"""The groups that each step trains on. Their order depends on the seed and the epoch alone."""

import functools
import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from prefdata.formats.context import Context
from prefdata.formats.endings import groups_without_endings
from prefdata.formats.manifest import PACK_FOLDERS
from prefdata.formats.packs import SIDES, groups_of
from prefdata.formats.shards import Shards, files_in, read_row_groups
from prefdata.support.spans import Ints, Spans, numbers, offsets_of
from prefdata.support.storage import Location
from prefdata_train.forward.batches import segment_table

# Row groups shuffled together: about 64 MB of ids with 4,096-token packs.
WINDOW = 64

Place = tuple[int, int]  # A row group of the split, and a group in it.


@dataclass(frozen=True)
class Step:
    """The groups of one optimizer step, over all ranks."""

    groups: pa.RecordBatch
    pair_numbers: Ints  # Each pair's place in the split as stored.
    first_slots: Ints  # How many `slots` the pairs before it have there.

    @functools.cached_property
    def pairs(self) -> pa.StructArray:
        return self.groups["pairs"].flatten()

    def fact(self, name: str) -> Ints:
        return numbers(self.pairs.field(name))

    def both_sides(self, name: str) -> Ints:
        return np.stack([self.fact(f"{side}_{name}") for side in SIDES], axis=1)

    @functools.cached_property
    def scored_lengths(self) -> Ints:
        """[pairs, 2]: a trajectory's context is not among them."""
        sides = (Context.of(self.pairs, s).scored(self.fact(f"{s}_length")) for s in SIDES)
        return np.stack(list(sides), axis=1)

    @functools.cached_property
    def slots(self) -> Ints:
        return slots_of(self.pairs)

    def slots_in(self, rows: Ints) -> Ints:
        """Where these pairs' values are, among the step's `Scores.stop_odds`."""
        counts = self.slots.sum(1)
        every = np.arange(counts.sum(), dtype=np.int32)
        return Spans(every, offsets_of(counts)[:-1], counts)[rows].flatten().astype(np.int64)

    @property
    def sizes(self) -> Ints:
        return numbers(self.groups["tokens"].value_lengths())

    def share(
        self, rank: int, ranks: int, tokens: int, *, padded: bool = False
    ) -> Iterator[tuple[pa.RecordBatch, Ints]]:
        """One rank's micro-batches, with their pairs' rows in the step. Some may be empty."""
        first = offsets_of(numbers(self.groups["pairs"].value_lengths()))
        bins = _fill_padded(self.groups, tokens) if padded else balance(self.sizes, ranks, tokens)
        for members in (bins + [[]] * (-len(bins) % ranks))[rank::ranks]:
            rows = [row for group in members for row in range(first[group], first[group + 1])]
            yield self.groups.take(pa.array(members, pa.int64())), np.array(rows, np.int64)


def slots_of(pairs: pa.StructArray) -> Ints:
    """[pairs, 2]: how many of `Scores.stop_odds` each side has."""
    lengths = [numbers(pairs.field(f"{side}_length")) for side in SIDES]
    return np.stack(lengths, axis=1).astype(np.int64) + 1


def balance(sizes: Ints, ranks: int, limit: int) -> list[list[int]]:
    """Deal groups into even bins, equally many for each rank. Only a lone group exceeds `limit`."""
    fewest = -(-int(np.minimum(sizes, limit).sum()) // (limit * ranks))
    for rounds in itertools.count(fewest):
        bins: list[tuple[int, list[int]]] = [(0, []) for _ in range(rounds * ranks)]
        for group in np.argsort(-sizes, kind="stable").tolist():
            load, members = bins[0]
            heapq.heapreplace(bins, (load + int(sizes[group]), [*members, group]))
        if all(load <= limit or len(members) == 1 for load, members in bins):
            break
    return [members for _, members in sorted(bins, reverse=True)]


def _fill_padded(groups: pa.RecordBatch, limit: int) -> list[list[int]]:
    """Bins of groups of like length, in which each sequence is as long as the longest."""
    lengths, parents, positions, first_segment = segment_table(groups)
    is_leaf = ~np.isin(np.arange(len(lengths)), parents)
    sequences = np.add.reduceat(is_leaf, first_segment[:-1], dtype=np.int64)
    longest = np.maximum.reduceat(positions + lengths, first_segment[:-1])
    bins: list[list[int]] = []
    for group in np.argsort(-longest, kind="stable").tolist():
        if bins and sequences[[*bins[-1], group]].sum() * longest[bins[-1][0]] <= limit:
            bins[-1].append(group)
        else:
            bins.append([group])
    return bins


class Split:
    """A split's packs. It keeps a pair count for each group, and one window of token ids."""

    def __init__(self, shards: Shards, name: str, ending: Sequence[int] = ()) -> None:
        """An `ending` is taken off the replies as they are read."""
        self.name, self._ending = name, ending
        self.longest_sequence = self.largest_group = 0
        self._blocks: list[tuple[Location, int]] = []
        self._counts: list[Ints] = []
        self._first_slot = [0]
        for file in files_in(shards, PACK_FOLDERS[name]):
            outlines = read_row_groups(
                file, columns=["segment_lengths", "segment_parents", "pairs"]
            )
            for index, packs in enumerate(outlines):
                self._blocks.append((file, index))
                self._note(groups_of(packs))
        self._first_pair = offsets_of(np.array([counts.sum() for counts in self._counts], np.int64))
        self.pairs = int(self._first_pair[-1])
        self._read_block = functools.lru_cache(WINDOW)(self._decode_block)

    def _note(self, groups: pa.RecordBatch) -> None:
        counts = numbers(groups["pairs"].value_lengths())
        self._counts.append(counts.astype(np.min_scalar_type(counts.max())))
        self._first_slot.append(self._first_slot[-1] + slots_of(groups["pairs"].flatten()).sum())
        lengths, _, positions, first_segment = segment_table(groups)
        self.longest_sequence = max(self.longest_sequence, int((positions + lengths).max()))
        sizes = np.add.reduceat(lengths, first_segment[:-1])
        self.largest_group = max(self.largest_group, int(sizes.max()))

    def _decode_block(self, block: int) -> tuple[pa.RecordBatch, Ints, Ints]:
        """Its groups, each group's first pair in it, and each pair's first slot in the split."""
        file, index = self._blocks[block]
        (packs,) = read_row_groups(file, [index])
        groups = groups_of(packs)
        if self._ending:
            groups = groups_without_endings(groups, self._ending, self.name)
        slots = offsets_of(slots_of(groups["pairs"].flatten()).sum(1))
        return groups, offsets_of(self._counts[block]), self._first_slot[block] + slots

    def weightless_pairs(self) -> int:
        blocks = (self._read_block(block)[0] for block in range(len(self._blocks)))
        return sum(int((numbers(g["pairs"].flatten().field("weight")) == 0).sum()) for g in blocks)

    def epoch(self, seed: int, epoch: int, batch_size: int) -> Iterator[list[Place]]:
        """Every group once, in steps as near to `batch_size` pairs as whole groups allow."""
        places: list[Place] = []
        held = 0
        for block, group in self._shuffled(np.random.default_rng([seed, epoch])):
            count = int(self._counts[block][group])
            if places and abs(held + count - batch_size) > abs(held - batch_size):
                yield places
                places, held = [], 0
            places.append((block, group))
            held += count
        if places:
            yield places

    def _shuffled(self, random: np.random.Generator) -> Iterator[Place]:
        # Groups are shuffled, not packs: a pack's groups are sorted by size and alike in length.
        order = random.permutation(len(self._blocks))
        for window in np.array_split(order, -(-len(order) // WINDOW)):
            places = [(b, g) for b in window.tolist() for g in range(len(self._counts[b]))]
            yield from (places[index] for index in random.permutation(len(places)))

    def read(self, places: list[Place]) -> Step:
        groups, pair_numbers, first_slots = [], [], []
        for block, group in places:
            stored, first, slots = self._read_block(block)
            pairs = np.arange(first[group], first[group + 1])
            groups.append(stored.slice(group, 1))
            pair_numbers.append(self._first_pair[block] + pairs)
            first_slots.append(slots[pairs])
        return Step(pa.concat_batches(groups), *map(np.concatenate, (pair_numbers, first_slots)))


@dataclass(frozen=True)
class Schedule:
    """A run's steps. Any step can be found again from its number, so resuming needs no state."""

    split: Split
    seed: int
    batch_size: int
    epochs: int | None
    max_steps: int | None

    def _places(self) -> Iterator[tuple[int, list[Place]]]:
        endless = self.epochs is None and self.max_steps is not None
        epochs = itertools.count() if endless else range(self.epochs or 1)
        every = ((e, p) for e in epochs for p in self.split.epoch(self.seed, e, self.batch_size))
        return itertools.islice(every, self.max_steps)

    @functools.cached_property
    def length(self) -> int:
        return sum(1 for _ in self._places())

    def steps(self, start: int = 0) -> Iterator[tuple[int, Step]]:
        """Each step from number `start` on, with its epoch."""
        for epoch, places in itertools.islice(self._places(), start, None):
            yield epoch, self.split.read(places)

    def first_epoch(self) -> "Schedule":
        """The steps that hold every pair that the run will see."""
        return Schedule(self.split, self.seed, self.batch_size, 1, self.max_steps)
