"""Shards, worker processes and Dask. None of them may change the records or their order."""

import gzip
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.stored_form import records_in, varied
from support.wire import flipped, framed, numbered, unframed

import tfrecord_lite as tfr
from tfrecord_lite.cli import main
from tfrecord_lite.conversion import tasks

# Python 3.12 warns of a fork once any test has left a thread behind.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A plain file that is cut into several chunks, a compressed one and an empty one."""
    monkeypatch.setattr(tasks, "_TASK_BYTES", (4000, 4000))
    (folder := tmp_path / "in").mkdir()
    for name, content in ("a", varied(60)), ("b", gzip.compress(varied(9))), ("c", b""):
        (folder / name).write_bytes(content)
    return sorted(folder.iterdir())


def back(paths, tmp_path):
    return records_in(*tfr.convert(paths, tmp_path / "back.tfrecord", overwrite=True))


@pytest.mark.parametrize("sharding", [{}, {"shards": 4}, {"max_shard_bytes": 5000}], ids=str)
@pytest.mark.parametrize(
    "name", ["o.tfrecord", "o.tfrecord.gz", "o.zlib", "o.npz", "o.npy", "o.jsonl"]
)
def test_workers_change_nothing(sources, tmp_path, name, sharding):
    alone = tfr.convert(sources, tmp_path / "one" / name, **sharding)
    together = tfr.convert(sources, tmp_path / "two" / name, workers=2, **sharding)
    assert sorted(os.listdir(tmp_path / "one")) == sorted(os.listdir(tmp_path / "two"))
    for first, second in zip(alone, together, strict=True):
        assert back(first, tmp_path) == back(second, tmp_path)
    assert back(together, tmp_path) == records_in(*sources)


def test_shards_hold_consecutive_records(tmp_path):
    payloads = [b"not an example %d" % i for i in range(10)]
    (source := tmp_path / "in").write_bytes(framed(*payloads))
    paths = tfr.convert(source, tmp_path / "out.tfrecord.zlib", shards=3)
    assert Path(paths[1]).name == "out.tfrecord-00001-of-00003.zlib"
    shards = [unframed(zlib.decompress(Path(path).read_bytes())) for path in paths]
    assert shards == [payloads[:3], payloads[3:6], payloads[6:]]
    paths = tfr.convert(source, tmp_path / "sized.tfrecord", max_shard_bytes=4 * 32 + 31)
    assert [len(unframed(Path(path).read_bytes())) for path in paths] == [4, 4, 2]
    assert [
        len(records)
        for records in map(
            list, map(tfr.read_records, tfr.convert(source, tmp_path / "many.tfr", shards=12))
        )
    ].count(0) == 2


def test_a_shuffled_copy_holds_every_record_once(tmp_path):
    (source := tmp_path / "in").write_bytes(numbered(200))
    ids = tfr.load(
        tfr.convert(source, tmp_path / "out.tfrecord", shuffle=True, shards=3, workers=2)
    )["id"].tolist()
    assert ids != sorted(ids) == list(range(200))


def test_a_compressed_file_of_any_size_is_shuffled_whole(tmp_path):
    (source := tmp_path / "in.gz").write_bytes(gzip.compress(numbered(200)))
    (plain := tmp_path / "in").write_bytes(numbered(200))
    paths = tfr.convert(source, tmp_path / "out.tfrecord", shuffle=True, seed=1, max_cache_bytes=9)
    assert list(tfr.read_records(paths)) == list(tfr.read_records(plain, shuffle=True, seed=1))


class Repeating(ThreadPoolExecutor):
    """Runs every task twice, as a cluster does after losing a worker, and notes what it ran."""

    def __init__(self):
        super().__init__(2)
        self.items = []

    def submit(self, function, item):
        self.items.append(item)
        return super().submit(lambda: [function(item), function(item)][1])


@pytest.mark.parametrize("sharding", [{}, {"shards": 3}], ids=str)
def test_a_retried_task_duplicates_nothing(sources, tmp_path, sharding):
    with Repeating() as executor:
        paths = tfr.convert(sources, tmp_path / "out" / "o.tfrecord", executor=executor, **sharding)
    assert sorted(map(str, (tmp_path / "out").iterdir())) == paths
    assert records_in(*paths) == records_in(*sources)
    writes = [item for _, item in executor.items if hasattr(item, "chunks")]
    assert any(byte_range.start > 0 for write in writes for _, byte_range in write.chunks)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("name", ["o.npz", "o.tfrecord"])
def test_damage_is_named_or_skipped_once(sources, tmp_path, workers, name):
    data = numbered(100, start=200) * 10
    size = len(data) // 1000
    sources[0].write_bytes(flipped(flipped(data, 700 * size + 14), 900 * size + 1))
    with pytest.raises(tfr.CorruptRecordError) as caught:
        tfr.convert(sources[0], tmp_path / name, workers=workers)
    assert (caught.value.path, caught.value.record) == (str(sources[0]), 700)
    errors = []
    paths = tfr.convert(
        sources[0], tmp_path / name, workers=workers, shards=3, on_error=errors.append
    )
    assert [error.record for error in errors] == [700, 900]
    assert len(back(paths, tmp_path)) == 998


def die_once_after_writing(mark):
    write = tasks.write_batches

    def write_and_die(*arguments):
        write(*arguments)
        try:
            os.mkdir(mark)
        except FileExistsError:
            return
        os._exit(1)

    tasks.write_batches = write_and_die


@pytest.mark.filterwarnings("ignore")
def test_a_dask_cluster_survives_losing_a_worker(sources, tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        client.run(die_once_after_writing, str(tmp_path / "died"))
        paths = tfr.convert(
            sources, tmp_path / "out" / "o.tfrecord", shards=4, executor=client.get_executor()
        )
        arguments = [
            sources[0].parent,
            tmp_path / "o.npz",
            "--scheduler",
            cluster.scheduler_address,
        ]
        assert main(["convert", *map(str, arguments)]) == 0
    assert (tmp_path / "died").exists()
    assert sorted(map(str, (tmp_path / "out").iterdir())) == paths
    assert records_in(*paths) == back(tmp_path / "o.npz", tmp_path) == records_in(*sources)


@pytest.mark.filterwarnings("ignore")
def test_dask_converts_a_file_that_is_named_twice(tmp_path):
    distributed = pytest.importorskip("distributed")
    (source := tmp_path / "in.tfrecord").write_bytes(numbered(5))
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        distributed.LocalCluster(
            n_workers=1, processes=False, protocol="tcp", **options
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        for name, shards in ("one.tfrecord", None), ("many.tfrecord", 4):
            paths = tfr.convert(
                [source] * 4, tmp_path / name, shards=shards, executor=client.get_executor()
            )
            assert records_in(*paths) == records_in(source) * 4
