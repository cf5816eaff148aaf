"""Damage that is met in a worker, and what a loop that ends early leaves behind."""

import gc
import multiprocessing
import os
import threading

import pytest
from pytorch.loaders import ABOUT_THE_MACHINE, TFRecordDataset, TFRecordLoader, id_batches, torch
from support.record_files import SCHEMA, flat, ids, write_numbered

import tfrecord_lite as tfr

pytestmark = ABOUT_THE_MACHINE
DataLoader = torch.utils.data.DataLoader
packings = pytest.mark.parametrize("packing", ["plain", "gzip"])
STREAMED = {"max_cache_bytes": 0}
with_and_without_workers = pytest.mark.parametrize("workers", [0, 2])


@packings
@with_and_without_workers
@pytest.mark.parametrize("kind", ["payload", "content"])
def test_damage_reaches_the_loop_after_the_batches_before_it(tmp_path, packing, workers, kind):
    paths, given = write_numbered(tmp_path, [10, 10], packing, {13: kind}), []
    with pytest.raises(tfr.CorruptRecordError) as caught:
        for batch in TFRecordLoader(paths, SCHEMA, batch_size=4, num_workers=workers, **STREAMED):
            given += batch["id"].tolist()
    assert (caught.value.path, caught.value.record) == (paths[1], 3)
    assert given == list(range(12))


def test_damage_in_a_file_that_is_copied_is_raised_at_the_start(tmp_path):
    paths = write_numbered(tmp_path, [10, 10], "gzip", {13: "payload"})
    with pytest.raises(tfr.CorruptRecordError) as caught:
        TFRecordLoader(paths, SCHEMA, batch_size=4)
    assert (caught.value.path, caught.value.record) == (paths[1], 3)


def test_a_schema_error_keeps_its_key(tmp_path):
    schema = {"di": tfr.FixedLenFeature([], "int64")}
    paths = write_numbered(tmp_path, [5])
    with pytest.raises(tfr.SchemaError) as caught:
        list(TFRecordLoader(paths, schema, batch_size=2, num_workers=1, on_error="skip"))
    assert (caught.value.path, caught.value.record, caught.value.key) == (paths[0], 0, "di")


@pytest.mark.parametrize("kind", [TFRecordDataset, tfr.Dataset])
def test_damage_in_a_dataloader_of_ones_own_names_its_place(tmp_path, kind):
    dataset = kind(write_numbered(tmp_path, [10, 10], damage={13: "payload"}), SCHEMA)
    batches = iter(DataLoader(dataset, 4, num_workers=1))
    with pytest.raises(tfr.CorruptRecordError, match=r"part-0001\.tfrecord, record 3"):
        list(batches)
    batches._shutdown_workers()


@packings
@with_and_without_workers
@pytest.mark.parametrize("kind", ["header", "payload", "content"])
def test_skipping_tells_the_training_process_once(tmp_path, packing, workers, kind):
    paths = write_numbered(tmp_path, [10, 10], packing, dict.fromkeys([4, 6, 19], kind))
    intact, errors = [number for number in range(20) if number not in (4, 6, 19)], []
    options = {"batch_size": 1, "num_workers": workers, "shuffle": True}
    loader = TFRecordLoader(paths, on_error=errors.append, equal_steps=False, **options)
    assert sorted(flat(id_batches(loader))) == intact
    assert sorted((e.path, e.record) for e in errors) == [
        (paths[0], 4),
        (paths[0], 6),
        (paths[1], 9),
    ]
    loader = TFRecordLoader(paths, on_error="skip", **options)
    with pytest.warns(UserWarning) as caught:
        given = flat(id_batches(loader))
    assert (len(given), sorted(set(given))) == (len(loader), intact)
    told = sorted(str(each.message) for each in caught if "skipped" in str(each.message))
    assert len(told) == 2
    assert "skipped 2 damaged records" in told[0]


@packings
def test_a_dataset_skips_too(tmp_path, packing):
    paths, errors = write_numbered(tmp_path, [6], packing, {4: "payload"}), []
    options = {"on_error": errors.append, **STREAMED}
    assert ids(TFRecordDataset(paths, equal_steps=False, **options)) == [0, 1, 2, 3, 5]
    given = ids(TFRecordDataset(paths, **options))
    assert (len(given), set(given)) == (6, {0, 1, 2, 3, 5})
    assert [error.record for error in errors] == [4, 4]


def test_persistent_workers_go_on_after_an_error(tmp_path):
    paths = write_numbered(tmp_path, [16], damage={5: "payload"})
    loader = TFRecordLoader(paths, SCHEMA, batch_size=4, num_workers=2, persistent_workers=True)
    with pytest.raises(tfr.CorruptRecordError):
        list(loader)
    loader.set_epoch(0, skip_batches=2)
    assert flat(id_batches(loader)) == list(range(8, 16))


def held():
    """This process's children, threads and open files."""
    for thread in threading.enumerate():
        if thread.name in ("QueueFeederThread", "tfrecord_lite"):  # Told to end, but not awaited.
            thread.join(60)
    return multiprocessing.active_children(), threading.enumerate(), len(os.listdir("/dev/fd"))


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="open files cannot be listed")
@packings
@with_and_without_workers
@pytest.mark.parametrize("ending", ["break", "damage", "transform"])
def test_a_loop_that_ends_early_leaves_nothing_behind(tmp_path, packing, workers, ending):
    paths = write_numbered(
        tmp_path, [300] * 3, packing, {7: "payload"} if ending == "damage" else {}
    )
    options = STREAMED | ({"transform": int} if ending == "transform" else {})
    loader = TFRecordLoader(paths, SCHEMA, batch_size=4, num_workers=workers, threads=2, **options)
    gc.collect()
    before = held()
    if ending == "break":
        for _ in loader:
            assert len(threading.enumerate()) > len(before[1])
            break
        assert held() == before
    else:
        with pytest.raises((tfr.CorruptRecordError, TypeError)) as caught:
            list(loader)
        assert held()[:2] == before[:2]
        del caught
        gc.collect()
        assert held() == before
