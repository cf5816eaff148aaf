"""Every single-bit flip and every cut of a small file."""

import io
import itertools
import zlib

import pytest
from support import wire
from support.damaged import COMPRESSORS, Unseekable, salvaged, until_error

import tfrecord_lite as tfr
from tfrecord_lite.records import compression as inflater

PAYLOADS = [wire.example({"id": wire.ints(7)}), b"", b"\0" * 16, b"the last one"]
PLAIN = wire.framed(*PAYLOADS)
BOUNDS = [0, *itertools.accumulate(len(payload) + 16 for payload in PAYLOADS)]


@pytest.fixture(params=["isal", "zlib", "unseekable"])
def opened(request, monkeypatch):
    """Makes a file that is inflated by one library, or that can be read only once."""
    library = pytest.importorskip("isal.isal_zlib") if request.param == "isal" else zlib
    monkeypatch.setattr(inflater, "_fast_zlib", lambda: library)
    return Unseekable if request.param == "unseekable" else io.BytesIO


def flips(data, positions=None):
    for position, bit in itertools.product(positions or range(len(data)), range(8)):
        yield position, wire.flipped(data, position, bit)


def record_at(position):
    return sum(bound <= position for bound in BOUNDS) - 1


def assert_follows(error, payloads):
    assert payloads == PAYLOADS[: len(payloads)]
    assert error.path
    assert (error.record, error.offset) == (len(payloads), BOUNDS[len(payloads)])


@pytest.mark.parametrize("opened", [io.BytesIO, Unseekable])
def test_a_flip_in_a_plain_file_costs_its_record_alone(opened):
    for position, data in flips(PLAIN):
        hit = record_at(position)
        payloads, error = until_error(opened(data))
        assert len(payloads) == hit
        assert_follows(error, payloads)

        payloads, (error,) = salvaged(opened(data))
        assert payloads == PAYLOADS[:hit] + PAYLOADS[hit + 1 :]
        assert (error.record, error.offset) == (hit, BOUNDS[hit])
        assert error.size == BOUNDS[hit + 1] - BOUNDS[hit]
        assert error.kind == ("header" if position < BOUNDS[hit] + 12 else "payload")


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle_buffer": 9}])
@pytest.mark.parametrize("widths", [[3], [3, 4, 9]], ids=["even", "uneven"])
def test_a_flip_among_enough_records_to_be_checked_in_bulk(widths, options):
    payloads = [b"%0*d" % (widths[number % len(widths)], number) for number in range(60)]
    start, end = len(wire.framed(*payloads[:30])), len(wire.framed(*payloads[:31]))
    for _, data in flips(wire.framed(*payloads), range(start, end)):
        found, (error,) = salvaged(data, **options)
        assert sorted(found) == sorted(payloads[:30] + payloads[31:])
        assert (error.record, error.offset) == (30, start)


@pytest.mark.parametrize("opened", [io.BytesIO, Unseekable])
def test_a_cut_in_a_plain_file_shows_unless_it_is_between_records(opened):
    for size in range(len(PLAIN)):
        payloads, error = until_error(opened(PLAIN[:size]))
        assert payloads == PAYLOADS[: record_at(size)]
        if size in BOUNDS:
            assert error is None
        else:
            assert_follows(error, payloads)
            assert "cut short" in str(error)
        found, errors = salvaged(opened(PLAIN[:size]))
        assert (found, len(errors)) == (payloads, size not in BOUNDS)


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_a_flip_in_a_compressed_file(compression, opened):
    for _, data in flips(COMPRESSORS[compression](PLAIN)):
        payloads, error = until_error(opened(data))
        found, errors = salvaged(opened(data))
        if error is None:  # A timestamp, say.
            assert (payloads, found, errors) == (PAYLOADS, PAYLOADS, [])
        else:
            assert_follows(error, payloads)
            assert errors and found[: len(payloads)] == payloads
            # A damaged back-reference can repeat a whole frame.
            assert set(found) <= set(PAYLOADS)


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_a_cut_in_a_compressed_file_gives_all_that_inflates(compression, opened):
    data = COMPRESSORS[compression](PLAIN)
    for size in range(1, len(data)):
        inflated = zlib.decompressobj(47).decompress(data[:size])
        payloads, error = until_error(opened(data[:size]))
        assert len(payloads) == record_at(len(inflated))
        assert_follows(error, payloads)
        found, errors = salvaged(opened(data[:size]))
        assert (found, len(errors)) == (payloads, 1)


@pytest.mark.parametrize("length", [0x8B1F, 0x0178, 0x9C78, 0x1D08])
def test_a_damaged_first_length_that_looks_like_a_magic_number(length):
    for _, data in flips(wire.framed(bytes(length), b"next"), range(12)):
        if not data.startswith(b"\x1f\x8b\x08"):
            assert salvaged(data)[0] == [b"next"]


@pytest.mark.parametrize("kept", [0, 3])
def test_an_index_shows_a_cut_between_records(tmp_path, kept):
    path = tmp_path / "data.tfrecord"
    path.write_bytes(PLAIN)
    tfr.build_index(path)
    path.write_bytes(PLAIN[: BOUNDS[kept]])
    payloads, error = until_error(path)
    assert_follows(error, payloads)
    assert f"it has {kept} records, but data.tfrecord.idx lists 4" in str(error)
    assert [error.kind for error in tfr.verify(path).damage] == ["cut"]

    tfr.build_index(path)
    assert until_error(path) == (PAYLOADS[:kept], None)


def test_the_index_of_other_records_shows_nothing(tmp_path):
    path = tmp_path / "data.tfrecord"
    path.write_bytes(PLAIN)
    tfr.build_index(path)
    path.write_bytes(wire.framed(b"new"))
    assert until_error(path) == ([b"new"], None)


@pytest.mark.parametrize("options", [{}, {"shuffle": True}])
def test_dataset_info_shows_a_cut_between_records(tmp_path, options):
    (tmp_path / "toy-train.tfrecord-00000-of-00001").write_bytes(PLAIN[: BOUNDS[3]])
    info = '{"splits": [{"name": "train", "shardLengths": ["4"]}]}'
    (tmp_path / "dataset_info.json").write_text(info)
    _, error = until_error(tmp_path, **options)
    assert "it has 3 records, but dataset_info.json lists 4" in str(error)
    assert (error.kind, error.record, error.offset) == ("cut", 3, BOUNDS[3])
