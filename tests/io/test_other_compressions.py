"""The compressions that are read but not written: Snappy, bz2, xz and zstd."""

import bz2
import gzip
import io
import lzma
import struct
import sys
import tracemalloc
from random import Random

import pytest
from support import wire
from support.damaged import Unseekable, salvaged, until_error

import tfrecord_lite as tfr

ZSTD_MODULE = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"


def snappy_blocks(data, size=1 << 18):
    """TensorFlow's layout. pyarrow has Google's Snappy, so cramjam does not check itself."""
    pytest.importorskip("cramjam")
    compress = pytest.importorskip("pyarrow").compress
    pieces = [data[start : start + size] for start in range(0, len(data), size)]
    blocks = [compress(piece, "snappy", asbytes=True) for piece in pieces]
    return b"".join(struct.pack(">I", len(block)) + block for block in blocks)


def hadoop_groups(data, size=1 << 18):
    """Groups of three blocks, as Hadoop writes for a large record."""
    pieces = [data[start : start + 3 * size] for start in range(0, len(data), 3 * size)]
    return b"".join(struct.pack(">I", len(piece)) + snappy_blocks(piece, size) for piece in pieces)


def zstd(data):
    return pytest.importorskip(ZSTD_MODULE).compress(data)


PACKERS = {
    "snappy": snappy_blocks,
    "snappy-hadoop": hadoop_groups,
    "bz2": lambda data: bz2.compress(data, 1),
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": zstd,
}


@pytest.fixture(params=PACKERS)
def layout(request):
    return request.param


def noise(count, size):
    return [Random(number).randbytes(size) for number in range(count)]


@pytest.mark.parametrize("opened", [io.BytesIO, Unseekable])
@pytest.mark.parametrize(
    "payloads",
    [[b""], [b"a"] * 3, [bytes(3 << 20), b"after"], noise(100, 9000)],
    ids=["empty", "small", "zeros", "noise"],
)
def test_found_by_content_or_by_name(layout, payloads, opened):
    data = PACKERS[layout](wire.framed(*payloads))
    assert until_error(opened(data)) == (payloads, None)
    assert until_error(opened(data), compression=layout.split("-")[0].upper()) == (payloads, None)


def test_files_joined_end_to_end(layout):
    data = PACKERS[layout](wire.numbered(3)) + PACKERS[layout](wire.numbered(2, 3))
    assert tfr.load(io.BytesIO(data))["id"].tolist() == [0, 1, 2, 3, 4]


def test_a_file_with_no_records(layout):
    assert tfr.count_records(io.BytesIO(PACKERS[layout](b""))) == 0


def test_hadoop_writes_empty_groups():
    empty, data = bytes(4), hadoop_groups(wire.numbered(3))
    assert tfr.count_records(io.BytesIO(empty)) == 0
    assert tfr.count_records(io.BytesIO(empty + data + empty + data + empty)) == 6


def test_random_access_shuffling_and_repair(layout, tmp_path):
    path = tmp_path / "data"
    path.write_bytes(PACKERS[layout](wire.numbered(50)))
    assert tfr.Dataset(path)[[49, 7]]["id"].tolist() == [49, 7]
    assert sorted(tfr.load(path, shuffle=True)["id"]) == list(range(50))
    assert tfr.repair(path, tmp_path / "plain").ok
    assert (tmp_path / "plain").read_bytes() == wire.numbered(50)


def test_every_cut_is_reported(layout):
    payloads = noise(4, 20)
    data = PACKERS[layout](wire.framed(*payloads))
    for end in range(1, len(data)):
        found, error = until_error(io.BytesIO(data[:end]))
        assert found == payloads[: len(found)]
        assert error is not None, end
    assert f"the {layout.split('-')[0]} stream is cut short" in str(error)


def test_no_flipped_bit_gives_a_wrong_record_or_loses_one_in_silence(layout):
    payloads = [b"record %d " % number * 3 for number in range(4)]
    data = PACKERS[layout](wire.framed(*payloads))
    for position in range(len(data)):
        found, errors = salvaged(wire.flipped(data, position, position % 8))
        assert set(found) <= set(payloads)
        assert errors or found == payloads, position


def test_the_records_before_damage_are_given(layout):
    payloads = noise(1000, 1000)
    data = bytearray(PACKERS[layout](wire.framed(*payloads)))
    data[-5000:] = bytes([255]) * 5000
    found, error = until_error(io.BytesIO(data))
    assert found == payloads[: len(found)] and error.record == len(found)
    assert len(found) > 730  # At most one block of 256 KiB is lost.


@pytest.mark.parametrize("count", [1, 2])
def test_skipping_goes_on_at_the_next_snappy_block(count):
    first, second, third = (snappy_blocks(wire.numbered(3, start)) for start in (0, 3, 6))
    damaged = second[:5] + b"\xff" * (len(second) - 5)
    found, errors = salvaged(first + damaged * count + third)
    assert found == wire.unframed(wire.numbered(3) + wire.numbered(3, 6))
    assert [error.kind for error in errors] == ["compression"] * count


def test_the_limit_on_a_record(layout):
    data = PACKERS[layout](wire.framed(b"a", bytes(100), b"c"))
    found, errors = salvaged(data, max_inflated_bytes=99)
    assert (found, [error.kind for error in errors]) == ([b"a", b"c"], ["limit"])


@pytest.mark.parametrize("pack", [*PACKERS.values(), lambda data: snappy_blocks(data, len(data))])
def test_a_record_past_the_limit_is_not_held_in_memory(pack):
    data = pack(wire.framed(bytes(48 << 20)))
    tracemalloc.start()
    try:
        found, errors = salvaged(data, max_inflated_bytes=1000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert not found and "max_inflated_bytes" in str(errors[0])
    assert peak < 24 << 20


@pytest.mark.parametrize(
    ("pack", "module", "extra"), [(snappy_blocks, "cramjam", "snappy"), (zstd, ZSTD_MODULE, "zstd")]
)
def test_a_missing_extra_is_named_and_is_not_damage(monkeypatch, pack, module, extra):
    data = pack(wire.numbered(3))
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"pip install {module}.*\[{extra}\]"):
        tfr.load(io.BytesIO(data), on_error="skip")


def test_a_wrong_compression_argument_names_the_right_one(layout):
    data, name = PACKERS[layout](wire.numbered(30)), layout.split("-")[0]
    assert f"looks like {name} data" in str(until_error(io.BytesIO(data), compression=None)[1])
    assert "compressed twice" in str(until_error(io.BytesIO(gzip.compress(data)))[1])


@pytest.mark.parametrize("name", ["snappy", "bz2", "xz", "zstd"])
def test_they_cannot_be_written(tmp_path, name):
    with pytest.raises(ValueError, match="can only be read"):
        tfr.Writer(tmp_path / "data", compression=name)
