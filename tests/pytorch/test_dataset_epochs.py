"""Epochs with real workers: a `TFRecordDataset` that nobody sets the epoch of, and random runs."""

import time

import pytest
from pytorch.loaders import ABOUT_THE_MACHINE, TFRecordDataset, TFRecordLoader, torch
from support.contract import KINDS, Run, batches
from support.record_files import SCHEMA, flat, write_numbered

import tfrecord_lite as tfr

pytestmark = ABOUT_THE_MACHINE
DataLoader = torch.utils.data.DataLoader
WORKERS = {
    "none": {},
    "forked": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}
ways = pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)


def dataset_of(paths, **options):
    return TFRecordDataset(paths, SCHEMA, shuffle=True, **options)


def epochs_of(paths, workers, **options):
    loader, epochs = DataLoader(dataset := dataset_of(paths, **options), 4, **workers), []
    for epoch in range(4):
        dataset.set_epoch(epoch)
        epochs.append(batches(loader))
    return epochs


@pytest.mark.parametrize("seed", range(1000, 1000 + len(KINDS)))
def test_random_runs_with_workers_keep_the_promises(tmp_path, seed):
    run = Run(tmp_path, seed, TFRecordLoader, worker_counts=(1, 2, 3))
    run.check_breaks_and_resumes()
    run.check_nothing_repeats_early()


@ways
def test_loops_breaks_and_looks_count_as_for_a_loader(tmp_path, workers):
    epochs = epochs_of(paths := write_numbered(tmp_path, [60]), workers)
    loader = DataLoader(dataset_of(paths), 4, **workers)
    assert batches(loader, 1) == epochs[0][:1]
    assert batches(loader) == epochs[0] != epochs[1]
    assert batches(loader, 2) == epochs[1][:2]
    assert batches(loader, 1) == batches(loader, 1) == epochs[2][:1]
    assert batches(loader) == epochs[3]


@ways
def test_looks_of_one_rank_do_not_move_it_ahead(tmp_path, workers):
    paths, rank = write_numbered(tmp_path, [60]), {"rank": 0, "world_size": 2}
    loader = DataLoader(dataset_of(paths, **rank), 4, **workers)
    for _ in range(3):
        batches(loader, 1)
    assert [batches(loader), batches(loader)] == epochs_of(paths, workers, **rank)[:2]


def test_it_moves_on_inside_another_dataset_and_under_spawn(tmp_path):
    paths = write_numbered(tmp_path, [20])
    chain = torch.utils.data.ChainDataset([dataset_of(paths)])
    loader = DataLoader(chain, 4, num_workers=1, multiprocessing_context="spawn")
    assert [batches(loader), batches(loader)] == epochs_of(paths, {})[:2]


def test_the_length_of_a_loaders_dataset_is_its_records_on_all_ranks(tmp_path):
    paths, options = write_numbered(tmp_path, [97]), {"batch_size": 16, "rank": 1, "world_size": 2}
    assert len(TFRecordLoader(paths, **options).dataset) == 97
    assert len(TFRecordLoader(paths, drop_last=True, **options).dataset) == 96
    assert len(TFRecordLoader(paths, steps_per_epoch=5, **options).dataset) == 160


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loop_leaves_the_callers_generator_alone(tmp_path, workers):
    loader = TFRecordLoader(write_numbered(tmp_path, [9]), batch_size=4, num_workers=workers)
    before = torch.get_rng_state()
    batches(loader)
    assert torch.get_rng_state().equal(before)


def test_a_state_moves_between_the_two_loaders(tmp_path):
    paths, options = write_numbered(tmp_path, [9, 21]), {"batch_size": 4, "shuffle": True}
    options["weights"] = [1, 1]
    plain, with_torch = (
        tfr.Loader(paths, **options),
        TFRecordLoader(paths, num_workers=2, **options),
    )
    whole = batches(tfr.Loader(paths, **options))
    batches(plain, 2)
    with_torch.load_state_dict(plain.state_dict())
    assert batches(with_torch, 3) == whole[2:5]
    plain.load_state_dict(with_torch.state_dict())
    assert batches(plain) == whole[5:]


def test_workers_take_turns_across_short_epochs_and_share_their_counts(tmp_path):
    paths = write_numbered(tmp_path, [4] * 8, "gzip")
    options = {"batch_size": 4, "steps_per_epoch": 1, "max_cache_bytes": 0, "num_workers": 2}
    loader = TFRecordLoader(paths, SCHEMA, **options)
    assert sorted(flat(flat(batches(loader) for _ in range(8)))) == list(range(32))
    batches(loader)
    assert 4 in [loader._reader.seen_counts[file] for file in range(8)]


def late_second_worker(worker):
    time.sleep(worker / 2)


def test_a_persistent_worker_that_lags_behind_a_look_keeps_to_the_epoch(tmp_path):
    epochs = epochs_of(paths := write_numbered(tmp_path, [60]), WORKERS["forked"])
    workers = {**WORKERS["persistent"], "worker_init_fn": late_second_worker}
    loader = DataLoader(dataset_of(paths), 4, **workers)
    assert batches(loader, 1) == epochs[0][:1]
    assert [batches(loader), batches(loader)] == epochs[:2]
