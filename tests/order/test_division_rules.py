"""The integer functions that divide an epoch among ranks and workers."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from tfrecord_lite.order.epochs import (
    EpochPlan,
    Schedule,
    Share,
    bundles,
    deal_files,
    ranges_between,
    stream_bounds,
)
from tfrecord_lite.order.shuffling import ComputedPermutation, Purpose, generator, permutation

RULES = list(product([False, True], repeat=2))


def share_of(schedule, group, worker, rank, workers):
    return Share(schedule, group, rank, range(worker, schedule.steps(rank), workers))


def batches_of(share):
    """The positions of each batch that the worker makes."""
    return [batch.tolist() for batch in share.positions(1)]


def shares_of(schedule):
    everyone = [(0, rank) for rank in range(schedule.ranks)]
    return [batches_of(share_of(schedule, everyone, *member, 1)) for member in everyone]


@pytest.mark.parametrize(("drop_last", "equal_steps"), RULES)
def test_ranks_share_the_positions_and_drop_no_more_than_they_must(drop_last, equal_steps):
    for total, start, size, ranks in product(range(30), [0, 5], [1, 2, 5], [1, 2, 3, 4]):
        schedule = Schedule(size, ranks, drop_last, equal_steps, total, start)
        shares, available = shares_of(schedule), max(0, total - start)
        given = sorted(position for share in shares for batch in share for position in batch)
        assert given == list(range(start, start + schedule.records))
        most_dropped = (size if drop_last else 1) * (ranks if equal_steps else 1) - 1
        can_give_all = not drop_last and size > 1 and available >= ranks
        assert 0 <= available - len(given) <= (0 if can_give_all else most_dropped)
        assert max(map(len, shares)) - min(map(len, shares)) <= (not equal_steps)
        for share in shares:
            assert all(len(batch) == size for batch in (share if drop_last else share[:-2]))
            assert all(0 < len(batch) <= size for batch in share)
        for step in range(len(shares[0]) + 1):
            rest = shares_of(replace(schedule, start=schedule.position_after(step)))
            assert rest == [share[step:] for share in shares]


@pytest.mark.parametrize(("drop_last", "equal_steps"), RULES)
def test_the_workers_of_a_group_use_up_its_stream(drop_last, equal_steps):
    for total, ranks, workers, files in product(range(32), [1, 2, 3], [1, 2, 3], [1, 8, 13, 40]):
        schedule = Schedule(3, ranks, drop_last, equal_steps, total)
        groups = EpochPlan(schedule, file_sizes=[1] * files).groups(workers)
        shares, members = shares_of(schedule), [member for group in groups for member in group]
        assert sorted(members) == list(product(range(workers), range(ranks)))
        for group in groups:
            taken = []
            for worker, rank in group:
                batches = batches_of(share := share_of(schedule, group, worker, rank, workers))
                assert list(map(len, batches)) == list(map(len, shares[rank][worker::workers]))
                taken += [position for batch in batches for position in batch]
            assert sorted(taken) == list(range(share.position()))


def test_endless_streams_get_like_shares_of_the_bytes():
    assert deal_files([1, 1, 1, 1, 4], 2) == [[4], [0, 1, 2, 3]]


def test_bundles_are_large_enough_to_mix():
    files, sizes = list(range(40)), [100 << 20] * 40
    assert list(map(len, bundles(files, sizes, is_shuffled=True))) == [16, 24]
    assert list(map(len, bundles(files[:10], sizes, is_shuffled=False))) == [1] * 10
    assert list(bundles(files, [1000] * 40, is_shuffled=True)) == [files]


@pytest.mark.parametrize("count", [1, 2, 17, 1000, 65_537])
def test_a_computed_order_has_each_number_once(count):
    order = ComputedPermutation(count, generator(0, Purpose.RECORDS, 0))[np.arange(count)]
    assert np.array_equal(np.sort(order), np.arange(count))


def test_a_computed_order_mixes_sorted_data_and_never_changes():
    count = 30_000_000
    orders = [ComputedPermutation(count, generator(0, Purpose.RECORDS, epoch)) for epoch in (0, 1)]
    first, second = (order[np.arange(100_000)] for order in orders)
    for neighbours in first[1:], second[:-1]:  # At the next position, and in the next epoch.
        pairs = np.bincount(first[:-1] * 10 // count * 10 + neighbours * 10 // count)
        assert len(pairs) == 100 and np.abs(pairs - 1000).max() < 130
    assert first[:3].tolist() == [10298142, 22118498, 16023390]


def test_spare_records_go_last_or_are_spread():
    assert stream_bounds([4, 4, 2], 16, is_spread=False) == [0, 4, 8, 16]
    assert stream_bounds([4, 4, 2], 16, is_spread=True) == [0, 6, 12, 16]


def test_record_ranges_are_a_slice_of_the_files_laid_end_to_end():
    counts, order = [3, 0, 1, 4, 0], [3, 1, 0, 2, 4]
    laid_out = [(file, record) for file in order for record in range(counts[file])]
    for start, end in product(range(9), repeat=2):
        parts = ranges_between(order, counts, start, end)
        found = [(file, n) for file, first, stop in parts for n in range(counts[file])[first:stop]]
        assert found == laid_out[start:end]


def test_neighbouring_seeds_and_epochs_share_no_order():
    seeds, epochs = [-1, 0, 1, 2, 2**32, 2**63], range(4)
    orders = {
        tuple(permutation(20, generator(seed, purpose, epoch)))
        for seed, purpose, epoch in product(seeds, Purpose, epochs)
    }
    assert len(orders) == len(seeds) * len(Purpose) * len(epochs)
