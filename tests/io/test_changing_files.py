"""A file that changes while in use gives its old records or an error, never a mix."""

import gzip
import os
import pickle
import shutil
import tempfile
import time
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import tfrecord_lite as tfr

COUNT = 3000
SCHEMA = {"id": tfr.FixedLenFeature([], "int64")}
# All of these numbers take three bytes, so the records have one size.
OLD, NEW = np.arange(COUNT) + 100_000, np.arange(COUNT) + 200_000
ONE_NEW = np.where(np.arange(COUNT) == 1234, NEW, OLD)


def content(ids, padding=0):
    with tempfile.TemporaryDirectory() as folder:
        with tfr.Writer(path := Path(folder, "a")) as writer:
            writer.write_batch({"id": ids, "padding": [bytes(padding)] * len(ids)})
        return path.read_bytes()


def replace(path, data):
    path.with_name("next").write_bytes(data)
    later(path.with_name("next"))
    os.replace(path.with_name("next"), path)


def rewrite(path, data):
    with open(path, "r+b") as file:
        file.write(data)
    later(path)


def rewrite_keeping_times(path, data):
    before = path.stat()
    time.sleep(0.02)  # File systems keep time in coarse ticks.
    rewrite(path, data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def later(path):
    os.utime(path, (path.stat().st_mtime + 1,) * 2)


def append(path):
    with open(path, "ab") as file:
        file.write(content(NEW[:5]))


def replace_by_equal(path):
    replace(path, path.read_bytes())


changes = pytest.mark.parametrize("change", [replace, rewrite, rewrite_keeping_times])


def raises_changed():
    return pytest.raises(tfr.CorruptRecordError, match=r"data\.tfrecord: the file has changed")


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "data.tfrecord").write_bytes(content(OLD))
    return path


@changes
@pytest.mark.parametrize("new", [NEW, ONE_NEW], ids=["all", "one"])
@pytest.mark.parametrize("options", [{}, {"on_error": "skip"}, {"checksums": False}], ids=str)
def test_a_dataset_and_its_pickle_refuse_a_changed_file(path, change, new, options):
    dataset = tfr.Dataset(path, SCHEMA, **options)
    pickled = pickle.dumps(dataset)
    change(path, content(new))
    for each in dataset, dataset, pickle.loads(pickled):
        with raises_changed() as caught:
            each[1234]
        assert caught.value.kind == "changed"
    assert tfr.Dataset(path, SCHEMA)[1234]["id"] == NEW[1234]


@changes
@pytest.mark.parametrize("padding", [0, 40_000], ids=["indexed", "large records"])
def test_a_change_is_found_in_a_file_that_was_not_read_through(path, change, padding):
    old, new = (OLD[1200:1260], ONE_NEW[1200:1260])
    path.write_bytes(content(old, padding or 1000))
    if not padding:
        tfr.build_index(path)
    dataset = tfr.Dataset(path, SCHEMA)
    change(path, content(new, padding or 1000))
    with raises_changed():
        dataset[:]


@changes
@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle_buffer": 100}], ids=str)
def test_reading_on_gives_old_records_and_then_an_error(path, change, options):
    if change is replace and os.name == "nt":
        pytest.skip("Windows cannot replace a file that is being read")
    path.write_bytes(content(OLD, 4000))
    batches = tfr.read_batches(path, SCHEMA, batch_size=100, epochs=2, on_error="skip", **options)
    seen = next(batches)["id"].tolist()
    change(path, content(NEW, 4000))
    with raises_changed():
        for batch in batches:
            seen += batch["id"].tolist()
    assert set(seen) <= set(OLD)


def test_a_file_cut_between_two_records_in_mid_read_is_an_error(path):
    path.write_bytes(content(OLD, 8000))
    records = tfr.read(path, SCHEMA)
    next(records)
    os.truncate(path, path.stat().st_size // COUNT)
    with raises_changed():
        list(records)


def test_a_shard_that_is_replaced_before_its_turn_is_an_error(path):
    (first := path.with_name("first")).write_bytes(content(OLD, 4000))
    records = tfr.read([first, path], SCHEMA)
    next(records)
    replace(path, content(NEW))
    with raises_changed():
        list(records)


@pytest.mark.parametrize("url", ["{}", "file://{}"])
@pytest.mark.parametrize("harmless", [later, append, lambda path: path.chmod(0o400)])
def test_touching_and_appending_change_nothing(path, harmless, url):
    if url != "{}":
        pytest.importorskip("fsspec")
    dataset = tfr.Dataset(url.format(path), SCHEMA)
    pickled = pickle.dumps(dataset)
    records = tfr.read(url.format(path), SCHEMA, shuffle=True, epochs=None)
    next(records)
    harmless(path)
    assert dataset[:]["id"].tolist() == pickle.loads(pickled)[:]["id"].tolist() == OLD.tolist()
    assert {int(record["id"]) for record in islice(records, 3 * COUNT)} >= set(OLD)
    records.close()


def test_an_equal_file_may_take_the_place_of_one_that_was_read_through(path):
    dataset = tfr.Dataset(path, SCHEMA)
    replace_by_equal(path)
    assert dataset[:]["id"].tolist() == OLD.tolist()


def test_a_lost_copy_is_not_made_again_from_a_changed_file(path, tmp_path):
    path.write_bytes(gzip.compress(content(OLD)))
    dataset = tfr.Dataset(path, SCHEMA, cache_dir=tmp_path / "cache")
    assert dataset[0]["id"] == OLD[0]
    replace_by_equal(*(tmp_path / "cache").iterdir())  # As a slower rank does.
    assert dataset[1]["id"] == OLD[1]
    shutil.rmtree(tmp_path / "cache")
    replace(path, gzip.compress(content(ONE_NEW)))
    assert tfr.Dataset(path, SCHEMA, cache_dir=tmp_path / "cache")[1234]["id"] == NEW[1234]
    with raises_changed():
        dataset[1234]


class Meddler(Executor):
    """Pickles tasks as a cluster does, and calls `meddle` before task number `moment`."""

    def __init__(self, moment, meddle):
        self.moment, self.meddle = moment, meddle

    def submit(self, *task):
        if self.moment == 0:
            self.meddle()
        self.moment -= 1
        future, (function, *arguments) = Future(), pickle.loads(pickle.dumps(task))
        try:
            future.set_result(pickle.loads(pickle.dumps(function(*arguments))))
        except Exception as error:
            future.set_exception(error)
        return future


@changes
def test_the_tasks_of_a_conversion_read_one_version(path, tmp_path, change):
    (first := path.with_name("first")).write_bytes(content(OLD))
    executor = Meddler(4, lambda: change(path, content(NEW)))
    with raises_changed():
        tfr.convert([first, path], tmp_path / "out.tfrecord", shards=2, executor=executor)
    assert not list(tmp_path.glob("out*"))


@changes
@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader")
def test_a_loader_with_workers_refuses_a_file_that_changed_between_epochs(path, change, pack):
    pytest.importorskip("torch")
    from tfrecord_lite.torch import TFRecordLoader

    for each in (paths := [path.with_name("first"), path]):
        each.write_bytes(pack(content(OLD)))
    loader = TFRecordLoader(paths, SCHEMA, batch_size=500, num_workers=1, max_cache_bytes=0)
    assert sum(len(batch["id"]) for batch in loader) == 2 * COUNT
    change(path, pack(content(NEW)))
    with raises_changed():
        list(loader)


@contextmanager
def read_only(folder):
    """Permissions do not bind root, who therefore acts as another user meanwhile."""
    user = os.geteuid()
    folder.chmod(0o555)
    os.seteuid(user or 65534)
    try:
        with pytest.raises(PermissionError):
            (folder / "probe").touch()
        yield
    finally:
        os.seteuid(user)
        folder.chmod(0o755)


@pytest.mark.skipif(not hasattr(os, "seteuid"), reason="needs POSIX permissions")
@pytest.mark.parametrize("inner", ["", "not/yet/made"])
def test_a_read_only_cache_is_used_for_what_it_holds(inner):
    with tempfile.TemporaryDirectory() as name:  # Another user cannot enter tmp_path.
        os.chmod(name, 0o755)
        cache, known, unknown = (Path(name, each) for each in ("cache", "known", "unknown"))
        known.write_bytes(gzip.compress(content(OLD)))
        unknown.write_bytes(gzip.compress(content(NEW)))
        tfr.Dataset(known, SCHEMA, cache_dir=cache)
        with read_only(cache):
            assert tfr.Dataset(known, SCHEMA, cache_dir=cache)[5]["id"] == OLD[5]
            with pytest.warns(UserWarning, match="cache_dir .* cannot be written") as caught:
                dataset = tfr.Dataset([known, unknown, unknown], SCHEMA, cache_dir=cache / inner)
            assert dataset[[5, -1]]["id"].tolist() == [OLD[5], NEW[-1]]
            assert len(caught) == 1
