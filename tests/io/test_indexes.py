"""`build_index`, and when `Dataset` trusts an index."""

import os
from itertools import accumulate
from pathlib import Path

import pytest
from support import wire
from support.record_files import PACKERS, write_parts

import tfrecord_lite as tfr
from tfrecord_lite.records import frame_reader, index

PAYLOADS = [b"x" * (number % 7) for number in range(200)]


def lines(payloads, pattern="{} {}\n"):
    sizes = [len(payload) + 16 for payload in payloads]
    return "".join(map(pattern.format, accumulate(sizes, initial=0), sizes)).encode()


@pytest.fixture
def path(tmp_path):
    return Path(write_parts(tmp_path, [wire.framed(*PAYLOADS)])[0])


@pytest.fixture
def scanned(monkeypatch):
    """The files that are mapped by reading them through."""
    names, walk_frames = [], frame_reader.walk_frames

    def spy(file, *arguments):
        names.append(file.name)
        return walk_frames(file, *arguments)

    monkeypatch.setattr(frame_reader, "walk_frames", spy)
    return names


@pytest.mark.parametrize("packing", PACKERS)
def test_an_index_has_one_line_per_frame(tmp_path, packing):
    paths = write_parts(tmp_path, [wire.framed(*PAYLOADS), b""], packing)
    assert tfr.build_index(tmp_path) == [path + ".idx" for path in paths]
    assert [Path(path + ".idx").read_bytes() for path in paths] == [lines(PAYLOADS), b""]
    assert list(tfr.Dataset(tmp_path, bytes)) == PAYLOADS


def test_a_damaged_file_gets_no_index(path):
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(tfr.CorruptRecordError):
        tfr.build_index(path)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("suffix", [".tfrecord.idx", ".idx", ".index", ".tfindex"])
@pytest.mark.parametrize("pattern", ["{} {}\n", "{}\t{}\r\n"])
def test_a_intact_index_saves_the_pass(path, scanned, monkeypatch, suffix, pattern):
    monkeypatch.setattr(index, "_CHUNK_BYTES", 100)
    path.with_suffix(suffix).write_bytes(lines(PAYLOADS, pattern).rstrip())
    assert list(tfr.Dataset(path, bytes)) == PAYLOADS
    assert sorted(tfr.read_records(path, shuffle=True)) == sorted(PAYLOADS)
    assert scanned == []


def test_an_index_of_the_tfrecord_package(path, scanned):
    tools = pytest.importorskip("tfrecord.tools.tfrecord2idx")
    theirs = path.with_name("theirs")
    tools.create_index(str(path), str(theirs))
    assert list(tfr.Dataset(path, bytes, index=theirs)) == PAYLOADS
    assert scanned == []
    assert Path(tfr.build_index(path)[0]).read_text() == theirs.read_text()
    path.write_bytes(wire.framed(*PAYLOADS[::-1]))
    assert list(tfr.Dataset(path, bytes, index=theirs)) == PAYLOADS[::-1]


def test_one_index_for_each_file(tmp_path, scanned):
    paths = write_parts(tmp_path / "data", [wire.framed(b"a"), wire.framed(b"bb", b"c")])
    indexes = [tmp_path / "first", tmp_path / "second"]
    indexes[0].write_bytes(lines([b"a"]))
    with pytest.raises(FileNotFoundError, match="second"):
        tfr.Dataset(paths, bytes, index=indexes)
    with pytest.raises(ValueError, match="each of the 2 files"):
        tfr.Dataset(paths, bytes, index=indexes[0])
    indexes[1].write_bytes(lines([b"bb", b"c"]))
    assert list(tfr.Dataset(paths, bytes, index=indexes)) == [b"a", b"bb", b"c"]
    assert scanned == []


@pytest.mark.parametrize("index_is_newer", [False, True])
@pytest.mark.parametrize("payloads", [[*PAYLOADS, b"more"], PAYLOADS[::-1], PAYLOADS[3:50], [b"y"]])
def test_a_stale_index_is_passed_over(path, payloads, index_is_newer):
    (stale,) = tfr.build_index(path)
    path.write_bytes(wire.framed(*payloads))
    os.utime(path if index_is_newer else stale, (1000, 1000))
    assert list(tfr.Dataset(path, bytes)) == payloads


def test_two_wrong_lines_give_no_wrong_record(path):
    (stale,) = tfr.build_index(path)
    swapped = [PAYLOADS[0], PAYLOADS[2], PAYLOADS[1], *PAYLOADS[3:]]
    path.write_bytes(wire.framed(*swapped))
    os.utime(path, (1000, 1000))
    with pytest.raises(tfr.CorruptRecordError, match="rebuild"):
        tfr.Dataset(path, bytes)[1]
    os.remove(stale)
    assert list(tfr.Dataset(path, bytes)) == swapped


def test_an_index_that_is_older_than_its_file_is_used(path, scanned):
    os.utime(*tfr.build_index(path), (1000, 1000))
    assert list(tfr.Dataset(path, bytes)) == PAYLOADS
    assert scanned == []


def test_an_index_shows_a_cut_between_records(path):
    tfr.build_index(path)
    path.write_bytes(wire.framed(*PAYLOADS[:150]))
    with pytest.raises(tfr.CorruptRecordError, match="lists 200"):
        tfr.Dataset(path, bytes)
    tfr.build_index(path)
    assert len(tfr.Dataset(path, bytes)) == 150


@pytest.mark.parametrize(
    "text",
    [b"", b"\n", b"\xff\x00", b"0 -16\n", b"0 16\n16", b"0 " + b"9" * 30, lines(PAYLOADS)[5:]],
)
def test_what_is_no_index_is_passed_over(path, text):
    path.with_suffix(".tfrecord.idx").write_bytes(text)
    assert list(tfr.Dataset(path, bytes)) == PAYLOADS
