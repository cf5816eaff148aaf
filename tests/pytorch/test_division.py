"""Exact epochs and resuming, for every combination of ranks and workers."""

import json
import os
from itertools import product, zip_longest
from types import SimpleNamespace
from unittest import mock

import pytest
from pytorch.loaders import ABOUT_THE_MACHINE, TFRecordDataset, TFRecordLoader, id_batches, torch
from support import wire
from support.record_files import SCHEMA, flat, ids, write_numbered

import tfrecord_lite as tfr

pytestmark = ABOUT_THE_MACHINE
LAYOUTS = {
    "one file": [23],
    "uneven": [9, 0, 1, 13],
    "many": [3, 0, 5, 1, 0, 7, 2, 2, 4, 1, 6, 3, 0],
    "two records": [1, 0, 1],
    "empty": [0, 0],
}
# Compressed files are then not copied.
STREAMED = {"max_cache_bytes": 0}
WORLDS = list(product([1, 2, 3], repeat=2))
packings = pytest.mark.parametrize("packing", ["plain", "gzip"])


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """These files would fit in one block, and the ends of blocks are where mistakes hide."""
    monkeypatch.setattr("tfrecord_lite.reading.reader._LOADER_BLOCK_RECORDS", 9)
    monkeypatch.setattr("tfrecord_lite.reading.reader._MIN_SHUFFLED_FILES", 0)


def datasets_of(paths, ranks, batch_size=4, **options):
    options |= STREAMED
    return [
        TFRecordDataset(paths, SCHEMA, batch_size=batch_size, rank=r, world_size=ranks, **options)
        for r in range(ranks)
    ]


def batches_of(dataset, workers=1, epoch=0):
    """What a DataLoader with so many workers gives, without the cost of starting them."""

    def of_worker(worker):
        info = SimpleNamespace(id=worker, num_workers=workers)
        with mock.patch.object(torch.utils.data._utils.worker, "_worker_info", info):
            return id_batches(dataset)

    dataset.set_epoch(epoch)
    turns = zip_longest(*map(of_worker, range(workers)))
    return [batch for turn in turns for batch in turn if batch is not None]


def loader_of(paths, rank=0, ranks=1, workers=1, **options):
    """One worker divides an epoch as none does. More are real processes, started once."""
    if workers > 1:
        options |= {"num_workers": workers, "persistent_workers": True}
    options = {"batch_size": 4, **STREAMED, **options}
    return TFRecordLoader(paths, SCHEMA, rank=rank, world_size=ranks, **options)


def batches_from(loader, position, epoch=0):
    loader.load_state_dict(loader.state_dict() | {"epoch": epoch, "position": position})
    return id_batches(loader)


@packings
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_record_comes_once(tmp_path, layout, packing, shuffle):
    paths, total = write_numbered(tmp_path, LAYOUTS[layout], packing), sum(LAYOUTS[layout])
    for ranks, workers in WORLDS:
        datasets = datasets_of(paths, ranks, shuffle=shuffle, equal_steps=False)
        given = flat(flat(batches_of(dataset, workers) for dataset in datasets))
        assert sorted(given) == list(range(total)), (ranks, workers)


@packings
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranks_take_equal_steps(tmp_path, layout, packing, drop_last):
    paths, total = write_numbered(tmp_path, LAYOUTS[layout], packing), sum(LAYOUTS[layout])
    for ranks, workers in WORLDS:
        datasets = datasets_of(paths, ranks, shuffle=True, drop_last=drop_last)
        shares = [batches_of(dataset, workers) for dataset in datasets]
        assert set(map(len, shares)) == {len(datasets[0])}
        given = flat(flat(shares))
        assert len(set(given)) == len(given) > total - ranks * (4 if drop_last else 1)


@packings
@pytest.mark.parametrize("limit", [0, 10, 99])
def test_limit_counts_the_records_of_all_ranks(tmp_path, packing, limit):
    paths = write_numbered(tmp_path, LAYOUTS["many"], packing)
    for (ranks, workers), shuffle in product(WORLDS, [False, True]):
        datasets = datasets_of(paths, ranks, shuffle=shuffle, limit=limit, equal_steps=False)
        given = flat(flat(batches_of(dataset, workers) for dataset in datasets))
        assert len(given) == len(set(given)) == min(limit, 34)
        assert shuffle or sorted(given) == list(range(len(given)))


@pytest.mark.parametrize("options", [{}, {"shuffle_buffer": 7}])
@packings
def test_one_stream_has_the_order_of_read(tmp_path, packing, options):
    paths = write_numbered(tmp_path, LAYOUTS["uneven"], packing)
    expected = ids(tfr.read(paths, SCHEMA, shuffle=True, seed=5, epochs=2, **STREAMED, **options))
    (dataset,) = datasets_of(paths, 1, shuffle=True, seed=5, threads=2, **options)
    for workers in (1, 2, 3):
        assert flat(batches_of(dataset, workers, 0) + batches_of(dataset, workers, 1)) == expected
        assert len(dataset) == 6  # From now on the files are counted.


@packings
@pytest.mark.parametrize("damage", [{}, dict.fromkeys([2, 9, 10, 11, 12, 13, 20, 30], "payload")])
def test_resuming_from_every_step(tmp_path, packing, damage):
    paths = write_numbered(tmp_path, LAYOUTS["many"], packing, damage)
    options = {"shuffle": True, "on_error": (lambda error: None) if damage else "raise"}
    for ranks, workers in WORLDS:
        loader = loader_of(paths, ranks - 1, ranks, workers, batch_size=2, **options)
        unbroken = batches_from(loader, 0, epoch=1)
        for step in range(len(unbroken) + 1):
            resumed = batches_from(loader, step * ranks * 2, epoch=1)
            assert resumed == unbroken[step:], (ranks, workers, step)


def test_files_that_seek_resume_on_other_numbers(tmp_path):
    paths = write_numbered(tmp_path, LAYOUTS["many"])
    before = [batches_of(dataset, 2) for dataset in datasets_of(paths, 2, shuffle=True)]
    options = {"batch_size": 3, "shuffle": True, "equal_steps": False}
    for ranks, workers in WORLDS:
        loaders = [loader_of(paths, rank, ranks, workers, **options) for rank in range(ranks)]
        for step in range(6):
            after = [batches_from(loader, step * 8) for loader in loaders]
            given = flat(flat([share[:step] for share in before] + after))
            assert sorted(given) == list(range(34))


def test_resuming_reads_nothing_that_came_before(tmp_path):
    paths = write_numbered(tmp_path, [20])
    unbroken = id_batches(loader_of(paths, shuffle=True))
    write_numbered(tmp_path, [20], damage=dict.fromkeys(flat(unbroken[:3]), "payload"))
    assert batches_from(loader_of(paths, shuffle=True), 12) == unbroken[3:]


@pytest.mark.parametrize("options", [{}, {"shuffle_buffer": 64}])
@pytest.mark.parametrize("counts", [[100] * 4, [100] * 12])
@packings
def test_files_sorted_by_class_mix_from_the_first_step(tmp_path, packing, counts, options):
    paths = write_numbered(tmp_path, counts, packing)
    for ranks, workers in WORLDS:
        dataset = datasets_of(paths, ranks, 32, shuffle=True, **options)[0]
        assert len({number // 100 for number in batches_of(dataset, workers)[0]}) >= 4


@packings
@pytest.mark.parametrize("kind", ["header", "payload", "content"])
@pytest.mark.parametrize("equal_steps", [False, True])
def test_skipping(tmp_path, packing, kind, equal_steps):
    damaged = [4, 12, 33]
    paths = write_numbered(tmp_path, LAYOUTS["many"], packing, dict.fromkeys(damaged, kind))
    valid = set(range(34)) - set(damaged)
    for ranks, workers in WORLDS:
        reported = []
        options = {"shuffle": True, "on_error": reported.append, "equal_steps": equal_steps}
        datasets = datasets_of(paths, ranks, **options)
        shares = [batches_of(dataset, workers) for dataset in datasets]
        given = flat(flat(shares))
        if equal_steps:
            assert set(map(len, shares)) == {len(datasets[0])}
            assert all(len(batch) == 4 for share in shares for batch in share[:-1])
            assert set(given) <= valid
            assert len(valid - set(given)) < ranks
        else:
            assert sorted(given) == sorted(valid)
        places = {(paths.index(error.path), error.record) for error in reported}
        assert places == {(2, 1), (5, 3), (11, 2)}
        if ranks == 1:
            assert len(reported) == 3


@pytest.mark.parametrize("options", [{}, {"shuffle_buffer": 2}])
def test_nothing_to_repeat_is_an_error(tmp_path, options):
    paths = write_numbered(tmp_path, [3], "plain", dict.fromkeys(range(3), "payload"))
    with pytest.raises(tfr.CorruptRecordError, match="none to repeat"):
        list(loader_of(paths, batch_size=2, on_error=lambda error: None, **options))


@packings
def test_the_batches_before_damage_come_first(tmp_path, packing):
    paths = write_numbered(tmp_path, [5, 9], packing, {9: "payload"})
    batches = iter(loader_of(paths))
    assert id_batches([next(batches), next(batches)]) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    with pytest.raises(tfr.CorruptRecordError) as caught:
        next(batches)
    assert (caught.value.path, caught.value.record) == (paths[1], 4)


def test_a_wrong_gzip_trailer_is_found_after_the_last_batch(tmp_path):
    (path,) = write_numbered(tmp_path, [8], "gzip")
    tfr.build_index(path)
    file = tmp_path / "part-0000.tfrecord"
    file.write_bytes(wire.flipped(file.read_bytes(), -6))
    os.utime(f"{path}.idx")  # The index still counts the records, so no pass does.
    loader = loader_of([path])
    assert len(loader) == 2
    with pytest.raises(tfr.CorruptRecordError):
        list(loader)


def write_tfds_shard(folder, count, stated):
    (path,) = write_numbered(folder, [count], "gzip")
    os.rename(path, folder / "set-train.tfrecord-00000-of-00001")
    info = {"splits": [{"name": "train", "shardLengths": [str(stated)]}]}
    (folder / "dataset_info.json").write_text(json.dumps(info))


@pytest.mark.parametrize(("now", "how"), [(7, "fewer"), (13, "more")])
def test_a_count_that_is_out_of_date_is_an_error(tmp_path, now, how):
    paths, folder = write_numbered(tmp_path / "data", [now], "gzip"), tmp_path / "cache"
    assert len(loader_of(paths, batch_size=1, cache_dir=folder)) == now
    (stored,) = folder.glob("*.count")
    stored.write_text("10\n")
    loader = loader_of(paths, cache_dir=folder)
    assert len(loader) == 3
    with pytest.raises(tfr.TFRecordError, match=f"{how} records than were counted"):
        list(loader)


@pytest.mark.parametrize("now", [7, 13])
def test_files_that_changed_since_counting_are_an_error(tmp_path, now):
    loader = loader_of(write_numbered(tmp_path, [10], "gzip"))
    assert len(loader) == 3
    write_numbered(tmp_path, [now], "gzip")
    with pytest.raises(tfr.TFRecordError, match="changed"):
        list(loader)


def spoil(path):
    """Damage the middle of a file, so that reading it through fails. Its size and time stay."""
    status = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(20)
        file.write(bytes(status.st_size - 28))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def count_of(paths, **options):
    return len(loader_of(paths, batch_size=1, **options))


def test_one_stream_is_not_counted(tmp_path):
    paths = write_numbered(tmp_path, [5, 6], "gzip")
    options = {"shuffle": True, "workers": 2, "cache_dir": tmp_path / "cache"}
    assert len(id_batches(loader_of(paths, **options))) == 3
    assert list(tmp_path.glob("cache/*.count")) == []
    assert len(loader_of(paths, **options)) == 3
    assert len(list(tmp_path.glob("cache/*.count"))) == 2


def test_counts_are_kept_until_a_file_changes(tmp_path):
    paths, folder = write_numbered(tmp_path / "data", [5, 6], "gzip"), tmp_path / "cache"
    assert count_of(paths, cache_dir=folder) == 11
    for stored in folder.glob("*.count"):
        stored.write_text("20\n")
    assert (count_of(paths, cache_dir=folder), count_of(paths)) == (40, 11)
    write_numbered(tmp_path / "data", [50], "gzip")
    assert count_of(paths, cache_dir=folder) == 70


def test_counts_come_from_an_index(tmp_path):
    paths = write_numbered(tmp_path, [5, 6], "gzip")
    tfr.build_index(paths[1])
    spoil(paths[1])
    assert count_of(paths) == 11


def test_counts_come_from_dataset_info(tmp_path):
    write_tfds_shard(tmp_path, 5, stated=9)
    assert count_of(tmp_path) == 9


def test_a_stream_opens_only_its_own_files(tmp_path):
    paths = write_numbered(tmp_path, [4] * 8, "gzip")
    loader = loader_of(paths, rank=1, ranks=2)
    for path in paths[:4]:
        os.remove(path)
    assert flat(id_batches(loader)) == list(range(16, 32))


def test_a_worker_with_large_replies_does_not_run_far_ahead(tmp_path):
    """Its batches would pile up in the training process. A report shows how far it has come."""
    # Skipped records cut the first worker's stream, ids 0 to 199, into tiny replies.
    damage = dict.fromkeys([*range(1, 200, 2), 399], "content")
    paths, batches, reported_at = write_numbered(tmp_path, [50] * 8, "gzip", damage), [], {}

    def report(error):
        reported_at[error.path] = len(batches)

    batches.extend(loader_of(paths, workers=2, batch_size=1, on_error=report))
    assert len(batches) == 400
    assert reported_at[paths[-1]] > 300
