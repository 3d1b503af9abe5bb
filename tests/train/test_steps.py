"""The order of an epoch, and how a step is dealt to ranks."""

import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import prefdata
from prefdata_train.data import Schedule, Split, balance
from prefdata_train.train import rate_factor
from tests.train import oracle, tiny


@pytest.fixture(scope="module")
def many(tmp_path_factory, llama):
    """Groups of three pairs, in several row groups."""
    folder = tmp_path_factory.mktemp("many") / "shards"
    pairs = prefdata.read(tiny.make_rows(900)).rcbt()
    pairs.tokenize(llama, max_length=256).pack(512).write(folder)
    return folder


def ids_by_epoch(plan):
    epochs = collections.defaultdict(list)
    for epoch, step in plan.steps():
        epochs[epoch] += step.fact("id").tolist()
    return list(epochs.values())


def test_every_pair_is_seen_once_an_epoch_in_a_fresh_seeded_order(many, monkeypatch):
    monkeypatch.setattr("prefdata_train.data.WINDOW", 2)
    split, stored = Split(prefdata.open_shards(many), "train"), oracle.flat_pairs(many)
    first, second = ids_by_epoch(Schedule(split, 0, 64, 2, None))
    assert sorted(first) == sorted(second) == sorted(pair["id"] for pair in stored)
    assert first != second
    assert ids_by_epoch(Schedule(split, 0, 64, 1, None)) == [first]
    assert ids_by_epoch(Schedule(split, 1, 64, 1, None)) != [first]
    for _, step in Schedule(split, 0, 64, 1, 3).steps():
        assert [stored[number]["id"] for number in step.pair_numbers] == step.fact("id").tolist()


def test_only_a_window_of_row_groups_is_held_and_each_is_read_once(many, monkeypatch):
    monkeypatch.setattr("prefdata_train.data.WINDOW", 2)
    split = Split(prefdata.open_shards(many), "train")
    row_groups = sum(1 for _ in prefdata.open_shards(many).packs())
    assert row_groups > 4
    ids_by_epoch(Schedule(split, 0, 3, 1, None))
    cache = split._read_block.cache_info()
    assert (cache.misses, cache.currsize) == (row_groups, 2)


def test_a_step_does_not_inherit_the_packs_order_by_size(many):
    plan = Schedule(Split(prefdata.open_shards(many), "train"), 0, 64, 1, None)
    sizes = np.concatenate([step.sizes for _, step in plan.steps()])
    assert abs(np.corrcoef(sizes[:-1], sizes[1:])[0, 1]) < 0.1


@pytest.mark.parametrize(("asked", "held"), [(1, 4), (9, 8), (11, 12), (12, 12)])
def test_a_step_is_as_near_the_batch_size_as_whole_groups_allow(shards, asked, held):
    plan = Schedule(Split(prefdata.open_shards(shards("rcbt")), "train"), 0, asked, 1, None)
    assert [len(step.pairs) for _, step in plan.steps()] == [held] * (24 // held)


@pytest.mark.parametrize(
    ("epochs", "max_steps", "expected"), [(None, None, 3), (2, None, 6), (None, 7, 7), (2, 7, 6)]
)
def test_a_run_ends_at_the_nearer_limit(shards, epochs, max_steps, expected):
    split = Split(prefdata.open_shards(shards("plain")), "train")
    assert Schedule(split, 0, 4, epochs, max_steps).length == expected


@given(
    st.lists(st.integers(1, 300), min_size=1, max_size=40), st.integers(1, 8), st.integers(1, 400)
)
def test_ranks_get_equally_many_micro_batches_and_each_group_once(sizes, ranks, limit):
    bins = balance(np.array(sizes), ranks, limit)
    assert len(bins) % ranks == 0
    assert sorted(group for members in bins for group in members) == list(range(len(sizes)))
    assert all(len(members) == 1 or sum(sizes[g] for g in members) <= limit for members in bins)


@pytest.mark.parametrize(
    ("warmup", "schedule", "expected"),
    [
        (2, "cosine", [0.5, 1, 1, 0.75, 0.25]),
        (0.4, "linear", [0.5, 1, 1, 2 / 3, 1 / 3]),
        (0, "constant", [1] * 5),
        (10, "cosine", [0.1, 0.2, 0.3, 0.4, 0.5]),
    ],
)
def test_schedules(warmup, schedule, expected):
    assert [rate_factor(n, 5, warmup, schedule) for n in range(1, 6)] == pytest.approx(expected)
