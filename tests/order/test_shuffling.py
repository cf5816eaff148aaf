"""The options of the reading calls that choose records and their order."""

import gzip
import io
import subprocess
import sys
import zlib
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from support import wire
from support.record_files import SCHEMA, flat, ids, write_numbered, write_parts

import tfrecord_lite as tfr
from tfrecord_lite.records import stream as streams

WAYS = {
    "plain": ("plain", {}),
    "gzip": ("gzip", {}),
    "zlib": ("zlib", {}),
    "buffered": ("plain", {"shuffle_buffer": 16}),
}


@pytest.fixture(params=WAYS)
def shuffled(request, tmp_path):
    """Reads the ids of 60 records in uneven files, shuffled."""
    packing, way = WAYS[request.param]
    paths = write_numbered(tmp_path, [25, 0, 1, 34], packing)
    return lambda **options: ids(tfr.read(paths, SCHEMA, shuffle=True, **way, **options))


@pytest.fixture
def streamed(monkeypatch):
    """The options that shuffle compressed files in windows, however few they are."""
    monkeypatch.setattr("tfrecord_lite.reading.reader._MIN_SHUFFLED_FILES", 0)
    return {"shuffle": True, "max_cache_bytes": 0}


def test_a_seed_fixes_the_order(shuffled):
    first = shuffled(seed=1)
    assert sorted(first) == list(range(60)) != first
    assert shuffled(seed=1) == shuffled(seed=1, threads=3) == first != shuffled(seed=2)


def test_no_seed_gives_a_new_order_each_time(shuffled):
    assert shuffled() != shuffled()


def test_each_epoch_is_whole_and_new(shuffled):
    both = shuffled(seed=1, epochs=2)
    assert both[:60] == shuffled(seed=1) != both[60:]
    assert sorted(both[60:]) == list(range(60))
    assert both[60:] != shuffled(seed=2)
    assert shuffled(epochs=0) == []


def test_limit_comes_after_the_shuffle_and_before_shard(shuffled):
    both = shuffled(seed=1, epochs=2)
    assert shuffled(seed=1, epochs=2, limit=7) == both[:7] + both[60:67]
    assert shuffled(seed=1, limit=7, shard=(1, 3)) == both[:7][1::3]
    assert shuffled(seed=1, limit=0) == []


@pytest.mark.parametrize("count", [1, 3, 7])
def test_shards_share_each_epoch(shuffled, count):
    shards = [shuffled(seed=3, epochs=2, shard=(index, count)) for index in range(count)]
    assert Counter(flat(shards)) == dict.fromkeys(range(60), 2)


@pytest.mark.parametrize("packing", ["plain", "gzip"])
def test_options_without_a_shuffle(tmp_path, packing):
    paths = write_numbered(tmp_path, [4, 0, 6], packing)
    assert ids(tfr.read(paths, SCHEMA, shard=(1, 4))) == [1, 5, 9]
    assert ids(tfr.read(paths, SCHEMA, limit=3, epochs=2)) == [0, 1, 2] * 2
    assert ids(islice(tfr.read(paths, SCHEMA, epochs=None), 25)) == [n % 10 for n in range(25)]


@pytest.mark.parametrize("shuffle", [False, True])
def test_endless_epochs_of_nothing_end(tmp_path, shuffle):
    paths, options = write_numbered(tmp_path, [2, 0]), {"epochs": None, "shuffle": shuffle}
    assert list(tfr.read(paths[1], **options)) == []
    assert list(tfr.read(paths, shard=(2, 3), seed=0, **options)) == []


def test_every_call_has_the_same_order(tmp_path):
    paths, options = write_numbered(tmp_path, [25, 35]), {"shuffle": True, "seed": 4}
    expected = ids(tfr.read(paths, SCHEMA, **options))
    assert tfr.load(paths, **options)["id"].tolist() == expected
    assert flat(b["id"] for b in tfr.read_batches(paths, batch_size=7, **options)) == expected
    assert wire.framed(*tfr.read_records(paths, **options)) == b"".join(
        wire.numbered(1, number) for number in expected
    )


def test_shuffle_with_shard_needs_a_seed(tmp_path):
    with pytest.raises(ValueError, match="needs a seed"):
        tfr.read(write_numbered(tmp_path, [2]), shuffle=True, shard=(0, 2))


def test_any_record_of_a_plain_file_can_come_first(tmp_path):
    paths = write_numbered(tmp_path, [3, 7])
    firsts = Counter(
        flat(ids(tfr.read(paths, SCHEMA, shuffle=True, seed=seed, limit=1)) for seed in range(300))
    )
    assert sorted(firsts) == list(range(10))
    assert min(firsts.values()) >= 15


def test_a_buffer_bounds_how_far_a_record_moves(tmp_path):
    order = ids(tfr.read(write_numbered(tmp_path, [100]), SCHEMA, shuffle_buffer=10, seed=0))
    assert [number // 10 for number in order] == [place // 10 for place in range(100)]
    assert order != sorted(order)


def test_a_window_is_bounded_in_bytes_too(tmp_path, monkeypatch, streamed):
    monkeypatch.setattr(streams, "WINDOW_BYTES", 1000)
    paths = write_parts(tmp_path, [wire.framed(*(bytes([n]) * 100 for n in range(50)))], "gzip")
    order = [payload[0] for payload in tfr.read_records(paths, seed=0, **streamed)]
    assert [number // 10 for number in order] == [place // 10 for place in range(50)]


def test_a_window_is_filled_from_several_files(tmp_path):
    paths = write_numbered(tmp_path, [200] * 10, "gzip")
    first = ids(tfr.read(paths, SCHEMA, shuffle_buffer=100, seed=0, limit=50))
    assert len({number // 200 for number in first}) >= 9


def test_windows_do_not_depend_on_how_bytes_arrive(tmp_path):
    class Trickle(io.RawIOBase):
        def __init__(self, data):
            self.rest = io.BytesIO(data)

        def readinto(self, target):
            return self.rest.readinto(memoryview(target)[:777])

    parts = [wire.framed(*(b"%d.%d" % (f, n) * 900 for n in range(300))) for f in range(2)]
    sources = [
        write_parts(tmp_path / "plain", parts),
        write_parts(tmp_path / "gzip", parts, "gzip"),
        list(map(Trickle, parts)),
    ]
    orders = [list(tfr.read_records(source, shuffle_buffer=170, seed=1)) for source in sources]
    assert orders[0] == orders[1] == orders[2]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["header", "payload", "content"])
def test_damage_in_a_shuffle(tmp_path, way, kind):
    packing, options = WAYS[way]
    paths, errors = write_numbered(tmp_path, [10, 10], packing, {13: kind}), []
    with pytest.raises(tfr.CorruptRecordError) as caught:
        list(tfr.read(paths, SCHEMA, shuffle=True, **options))
    given = ids(tfr.read(paths, SCHEMA, shuffle=True, epochs=2, on_error=errors.append, **options))
    assert sorted(given) == sorted(2 * [number for number in range(20) if number != 13])
    assert [(e.path, e.record) for e in [caught.value, *errors]] == [(paths[1], 3)] * 3


def test_thousands_of_files_under_a_low_limit_on_open_files(tmp_path):
    pytest.importorskip("resource")
    write_numbered(tmp_path / "plain", [2] * 2000)
    write_numbered(tmp_path / "gzip", [2] * 1000, "gzip")
    program = """
import resource, sys
import tfrecord_lite as tfr
resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
for folder in sys.argv[1:]:
    shuffled = tfr.load(folder, shuffle=True)["id"]
    print(len(set(shuffled)), (tfr.Dataset(folder)[shuffled]["id"] == shuffled).all())
"""
    command = [sys.executable, "-c", program, tmp_path / "plain", tmp_path / "gzip"]
    output = subprocess.check_output(command, cwd=Path(tfr.__file__).parents[1], text=True)
    assert output.split() == ["4000", "True", "2000", "True"]


def digest_of_order(paths, options):
    order = tfr.load(paths, SCHEMA, seed=3, **options)["id"]
    return zlib.crc32(order.astype("<i8").tobytes())


def test_windows_keep_their_released_bounds(tmp_path, streamed):
    """Saved loader states depend on them, and the files in `saved` are too small to reach them."""
    many_files = write_numbered(tmp_path / "files", [9] * 20, "gzip")
    with tfr.Writer(many_records := tmp_path / "records.gz") as writer:
        writer.write_batch({"id": np.arange(100_100)})
    with tfr.Writer(many_bytes := io.BytesIO()) as writer:
        writer.write_batch({"id": np.arange(70), "padding": [bytes(1 << 20)] * 70})
    (tmp_path / "bytes.gz").write_bytes(gzip.compress(many_bytes.getvalue(), 1))
    sources = many_files, many_records, tmp_path / "bytes.gz"
    digests = [digest_of_order(source, streamed) for source in sources]
    assert digests == [1739964287, 3695504961, 1928035866]
