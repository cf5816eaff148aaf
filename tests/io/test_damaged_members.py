"""Compressed files of several members, as `cat` makes them."""

import gzip
import io
import random
import struct
import zlib

import pytest
from support import wire
from support.damaged import COMPRESSORS, Unseekable, salvaged, until_error

from tfrecord_lite.records import compression as member_search

each_compression = pytest.mark.parametrize("compression", COMPRESSORS)
each_kind_of_file = pytest.mark.parametrize("opened", [io.BytesIO, Unseekable])


def groups_of(records, size=40):
    generator = random.Random(records)
    return [[generator.randbytes(size).hex().encode() for _ in range(records)] for _ in range(4)]


def members_of(groups, compression):
    return [COMPRESSORS[compression](wire.framed(*group)) for group in groups]


@each_compression
@each_kind_of_file
def test_intact_members_and_padding(compression, opened):
    a, b, c, _ = groups = groups_of(5)
    members = members_of([*groups[:3], []], compression)
    data = members[3] + members[0] + members[1] + bytes(70_000) + members[2] + bytes(3)
    assert until_error(opened(data)) == (a + b + c, None)


@each_compression
@each_kind_of_file
def test_any_damaged_byte_of_one_member_spares_the_others(compression, opened):
    a, b, c, d = groups = groups_of(3, size=8)
    members = members_of(groups, compression)
    for position in range(len(members[1])):
        changed = wire.flipped(members[1], position, position % 8)
        payloads, errors = salvaged(opened(b"".join([members[0], changed, *members[2:]])))
        kept = [payload for payload in b if payload in payloads]
        assert payloads == a + kept + c + d
        assert errors or kept == b


@each_compression
@pytest.mark.parametrize("records", [20, 3000])
def test_a_cut_member_gives_its_start_and_then_the_next_member(compression, records):
    a, b, c, _ = groups = groups_of(records)
    members = members_of(groups, compression)
    payloads, errors = salvaged(members[0] + members[1][: len(members[1]) // 2] + members[2])
    kept = len(payloads) - 2 * records
    assert errors and kept > records // 3
    assert payloads == a + b[:kept] + c


@each_compression
def test_two_damaged_members_in_a_row(compression):
    groups = groups_of(20)
    members = members_of(groups, compression)
    members[1:3] = [wire.flipped(member, len(member) - 1) for member in members[1:3]]
    payloads, errors = salvaged(b"".join(members))
    assert payloads == [payload for group in groups for payload in group]
    assert [error.kind for error in errors] == ["compression"] * 2


@pytest.mark.parametrize("position", range(3))
def test_a_damaged_gzip_magic_number_at_the_start(position):
    groups = groups_of(5)
    members = members_of(groups, "gzip")
    payloads, (error,) = salvaged(wire.flipped(members[0], position) + members[1])
    assert (payloads, error.kind) == (groups[1], "compression")


@each_kind_of_file
@pytest.mark.parametrize("flagged", [0, 1])
@pytest.mark.parametrize("padded_size", [0, (1 << 17) - 2])
def test_a_reserved_gzip_flag_repeats_no_member(opened, flagged, padded_size):
    members = members_of(groups := groups_of(5), "gzip")
    members[0] = members[0].ljust(padded_size, b"\0")
    members[flagged] = wire.flipped(members[flagged], 3, 5)
    payloads, errors = salvaged(opened(b"".join(members)[:-1]))
    del groups[flagged]
    assert (payloads, len(errors)) == ([payload for group in groups for payload in group], 2)


@each_compression
def test_bytes_after_the_last_member(compression):
    data = COMPRESSORS[compression](wire.framed(b"a")) + b"trailing bytes"
    payloads, error = until_error(io.BytesIO(data))
    assert payloads == [b"a"]
    assert f"followed by bytes that are not {compression}" in str(error)


@pytest.mark.parametrize("is_inner_intact", [True, False])
@pytest.mark.parametrize("wrap", [bytes, lambda data: wire.example({"file": wire.strings(data)})])
def test_a_gzip_file_inside_a_payload_is_no_member(wrap, is_inner_intact):
    inner = gzip.compress(wire.framed(b"inner 1", b"inner 2"), mtime=0)
    holder = wrap(inner if is_inner_intact else wire.flipped(inner, len(inner) - 1))
    stored = gzip.compress(wire.framed(holder, b"b"), compresslevel=0, mtime=0)
    payloads, errors = salvaged(wire.flipped(stored, -1) + gzip.compress(wire.framed(b"c")))
    assert (payloads, len(errors)) == ([holder, b"b", b"c"], 1)


def test_the_next_file_follows_a_damaged_one(tmp_path):
    data = gzip.compress(wire.framed(b"a"))
    (tmp_path / "1.tfrecord.gz").write_bytes(data[:-3])
    (tmp_path / "2.tfrecord.gz").write_bytes(data)
    payloads, (error,) = salvaged(tmp_path)
    assert (payloads, error.path) == ([b"a", b"a"], str(tmp_path / "1.tfrecord.gz"))


@pytest.fixture
def work(monkeypatch):
    """The bytes that each call to zlib takes and gives."""
    counts, begin = [], zlib.decompressobj

    class Counting:
        def __init__(self, member):
            self._member = member

        def __getattr__(self, name):
            return getattr(self._member, name)

        def copy(self):
            return Counting(self._member.copy())

        def decompress(self, data, *most):
            counts.append(len(data))
            output = self._member.decompress(data, *most)
            counts[-1] += len(output)
            return output

    monkeypatch.setattr(zlib, "decompressobj", lambda *bits: Counting(begin(*bits)))
    return counts


def nested_members(compression, count):
    """Each member stores all the later ones, so each inflates up to the damage at the end."""
    start, data = COMPRESSORS[compression](b"")[: 10 if compression == "gzip" else 2], b""
    for _ in range(count):
        size = len(data) + 16
        data = start + struct.pack("<BHH", 0, size, size ^ 0xFFFF) + wire.framed(b"") + data
    return data + b"\xff" * 8


JUNK = {
    "gzip magic": ("gzip", lambda scale: b"\x1f\x8b\x08" * 1000 * scale),
    "endless names": ("gzip", lambda scale: b"\x1f\x8b\x08\x08" * 1000 * scale),
    "zlib magic": ("zlib", lambda scale: b"\x78\x01\x78\x9c" * 1000 * scale),
    "stored blocks": ("zlib", lambda scale: b"\x78\x01\0\xff\xff\0\0" * 1000 * scale),
    "nested gzip": ("gzip", lambda scale: nested_members("gzip", 20 * scale)),
    "nested zlib": ("zlib", lambda scale: nested_members("zlib", 20 * scale)),
}


@pytest.mark.parametrize("name", JUNK)
def test_skipping_junk_takes_work_in_proportion(work, monkeypatch, name):
    monkeypatch.setattr(member_search, "_FIRST_BUDGET_BYTES", 0)  # It would hide the growth.
    compression, junk = JUNK[name]
    a, b, *_ = groups = groups_of(3)
    first, last, *_ = members_of(groups, compression)
    totals = []
    for scale in (1, 10):
        work.clear()
        payloads, errors = salvaged(Unseekable(wire.flipped(first, -1) + junk(scale) + last))
        assert errors and (payloads[:3], payloads[-3:]) == (a, b)
        totals.append(sum(work))
    assert totals[1] < 20 * totals[0]


@each_compression
def test_many_damaged_members_take_work_in_proportion(work, compression):
    member, totals = wire.flipped(COMPRESSORS[compression](wire.framed(b"a")), -1), []
    for count in (200, 1000):
        work.clear()
        payloads, errors = salvaged(Unseekable(member * count))
        assert (payloads, len(errors)) == ([b"a"] * count, count)
        totals.append(sum(work))
    assert totals[1] < 10 * totals[0]


@each_compression
@pytest.mark.parametrize("shift", range(-3, 2))
def test_a_member_is_found_across_the_reads_of_the_search(compression, shift):
    a, b, *_ = groups = groups_of(3)
    first, last, *_ = members_of(groups, compression)
    data = first.ljust((1 << 18) + shift, b"?") + last + b"\0" * (1 << 18) + last
    payloads, errors = salvaged(data)
    assert (payloads, len(errors)) == (a + b + b, 1)


@each_compression
def test_members_that_begin_inside_records_are_found(compression):
    records = groups_of(30)[0]
    stream = wire.framed(*records)
    members = [COMPRESSORS[compression](stream[at : at + 1000]) for at in (0, 1000, 2000)]
    payloads, _ = salvaged(b"".join([wire.flipped(members[0], -1), *members[1:]]))
    assert payloads == records[:10] + records[11:]
