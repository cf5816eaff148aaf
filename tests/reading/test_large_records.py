"""Large records, which are decoded as they are read, give what the block decoder gives."""

import os
import random
import struct
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.messages import Spelling, by_protobuf, datasets, exact
from support.single import described
from support.wire import entry, example, field, flipped, floats, framed, header, ints, strings

import tfrecord_lite as tfr
from tfrecord_lite.records import large as large_records
from tfrecord_lite.records import numbered, stream

pytestmark = pytest.mark.skipif(not hasattr(os, "preadv"), reason="the path needs preadv")

SIZE = 200_000
PHOTOS = {"image": tfr.RawFeature([SIZE // 4], "float32"), "id": tfr.FixedLenFeature([], "int64")}


@contextmanager
def counting():
    """Gives a list of the sizes of the blocks that took the path for large records."""
    sizes, finish = [], large_records._finish

    def counted(*arguments):
        sizes.append(len(block := finish(*arguments)))
        return block

    with mock.patch.object(large_records, "_finish", counted):
        yield sizes


@contextmanager
def at_any_size():
    with ExitStack() as stack:
        for module, name, value in [
            (large_records, "_FIRST_CREDIT", 1 << 60),
            (large_records, "_MAX_CREDIT", 1 << 60),
            (stream, "SMALL_FILE_BYTES", 0),
            (large_records, "_MIN_FIRST_RECORD_BYTES", 0),
            (large_records, "MIN_RECORD_BYTES", 1),
            (numbered, "MIN_RECORD_BYTES", 0),
        ]:
            stack.enter_context(mock.patch.object(module, name, value))
        yield


def outcome(read):
    """Everything that a reader gives, up to and including its error."""
    found = []
    try:
        found.extend(map(described, read()))
    except tfr.TFRecordError as error:
        found.append((type(error), str(error), vars(error)))
    return found


def compare(read):
    """Asserts that both paths agree. Gives the number of records that took the one under test."""
    with mock.patch.dict(vars(os)):
        # As on Windows, where all records are decoded in blocks.
        del os.preadv
        vars(os).pop("RWF_NOWAIT", None)
        expected = outcome(read)
    with counting() as sizes:
        assert outcome(read) == expected
    return sum(sizes)


def readers(path, schema, **options):
    names = schema and list(schema)
    return [
        lambda: tfr.read_batches(path, schema, batch_size=3, **options),
        lambda: tfr.read_batches(path, schema, batch_size=3, shuffle=True, seed=1, **options),
        # A record that protobuf had to rewrite comes with its keys in another order.
        lambda: (sorted(each.items()) for each in tfr.read(path, names, **options)),
        lambda: tfr.read_records(path, **options),
    ]


def photo(number, size=SIZE):
    return example({"image": strings(random.Random(number).randbytes(size)), "id": ints(number)})


def write(path, data):
    path.write_bytes(data)
    return path


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("large") / "records"


FEATURES = {
    "int64": lambda: [tfr.FixedLenFeature([], "int32", 7), tfr.RaggedFeature("int64")],
    "float32": lambda: [tfr.FixedLenFeature([2], "float32", 0.5), tfr.VarLenFeature("float64")],
    "string": lambda: [
        tfr.FixedLenFeature([], bytes, "x"),
        tfr.RaggedFeature(str),
        tfr.RaggedFeature(bytes, row_splits_dtype="int32"),
    ],
}


@given(datasets(), st.data())
def test_small_values_in_any_spelling(scratch, dataset, data):
    payloads, dtypes, _ = dataset
    write(scratch, framed(*payloads))
    schema = {key: data.draw(st.sampled_from(FEATURES[dtype]())) for key, dtype in dtypes.items()}
    with at_any_size():
        for read in readers(scratch, schema) + readers(scratch, None):
            compare(read)


@given(st.integers(0, 2**32), st.sampled_from([0, 0, 0, 0.002]), st.booleans())
def test_values_around_the_size_of_the_window(scratch, seed, oddness, is_damaged):
    """Entries of all sizes in a random order, so that windows end in every part of one."""
    chance = random.Random(seed)
    sizes = [0, 100, 500, 1000, 1500, 2040, 2049, 5000, 20_000]
    raw, reals = chance.choice(sizes) + 2 * chance.randrange(1, 9), chance.choice(sizes) // 4 + 1
    filler = [f"{'k' * chance.randrange(300)}{number}" for number in range(chance.randrange(40))]

    def some_bytes():
        return chance.randbytes(chance.choice(sizes) + chance.randrange(16))

    def record():
        return {
            "raw": ("string", [chance.randbytes(raw - raw % 2)]),
            "reals": ("float32", [chance.randrange(1000) / 8 for _ in range(reals)]),
            "blob": ("string", [some_bytes()]),
            "blobs": ("string", [some_bytes() for _ in range(chance.randrange(3))]),
            "unread": ("string", [some_bytes()]),
            **{key: ("int64", [chance.getrandbits(chance.randrange(63))]) for key in filler},
        }

    payloads = [Spelling(chance, oddness).payload(record(), {}) for _ in range(5)]
    payloads = [payload.removesuffix(field(2)) for payload in payloads]
    schema = {
        "raw": tfr.RawFeature([raw // 2], "uint16"),
        "reals": tfr.FixedLenFeature([reals, 1], "float32"),
        "blob": tfr.FixedLenFeature([], bytes),
        "blobs": tfr.VarLenFeature(bytes),
        **dict.fromkeys(filler[::2], tfr.FixedLenFeature([], "int64")),
    }
    if is_damaged:  # With valid checksums, and among the bytes that give the record its form.
        start = payloads[-1].find(chance.choice([b"raw", b"reals", b"blob", b"unread"]))
        place = max(0, start + chance.randrange(-6, 18)) % len(payloads[-1])
        payloads[-1] = flipped(payloads[-1], place, chance.randrange(8))
    write(scratch, framed(*payloads))
    with at_any_size():
        taken = [compare(read) for read in readers(scratch, schema) + readers(scratch, None)]
        if not (oddness or is_damaged):
            assert min(taken) >= len(payloads)
            assert list(map(exact, tfr.read(scratch))) == [exact(by_protobuf(p)) for p in payloads]


def test_batches_hold_what_was_written_and_can_be_changed(tmp_path):
    path = write(tmp_path / "a", framed(*map(photo, range(100))))
    with counting() as sizes:
        batches = list(tfr.read_batches(path, PHOTOS, batch_size=16))
    assert sum(sizes) == 100
    for batch in batches:
        images = batch["image"]
        assert images.flags.c_contiguous and images.flags.aligned and images.flags.writeable
        for number, image in zip(batch["id"].tolist(), images, strict=True):
            assert image.tobytes() == random.Random(number).randbytes(SIZE)


@pytest.mark.parametrize(
    "options",
    [{"limit": 11}, {"shard": (1, 3)}, {"epochs": 2}, {"threads": 2}, {"split": "[25%:75%]"}],
    ids=str,
)
def test_reading_options(tmp_path, options):
    write(tmp_path / "a", framed(*map(photo, range(13))))
    write(tmp_path / "b", framed(photo(13), photo(14)))  # Too small to be read this way in order.
    write(tmp_path / "c", framed(*map(photo, range(15, 24))))
    in_order, shuffled, *others = map(compare, readers(tmp_path, PHOTOS, **options))
    assert shuffled and ("shard" in options or all([in_order, *others]))


def test_a_dataset_and_its_subsets(tmp_path):
    write(tmp_path / "a", framed(*map(photo, range(6))))
    write(tmp_path / "b", framed(*map(photo, range(6, 12))))
    dataset = tfr.Dataset(tmp_path, PHOTOS)
    assert compare(lambda: [dataset[[9, 2, 2, 11, 0]], dataset.select([7, 1, 3])[:]]) == 8
    assert dataset[[9, 2, 2, 11, 0]]["id"].tolist() == [9, 2, 2, 11, 0]


GOOD = framed(photo(50))
NAN = field(2, field(1, struct.pack("<I", 0x7FA00001)))  # Passing through a double changes it.
ODD_RECORDS = {
    "header": flipped(GOOD, 9),
    "key": flipped(GOOD, 24),
    "value": flipped(GOOD, SIZE // 2),
    "last value": flipped(GOOD, len(GOOD) - 5),
    "checksum": flipped(GOOD, len(GOOD) - 1),
    "huge length": header(2**40),
    "empty": framed(b""),
    "unparsable": framed(b"\x0a\x7f cut short"),
    "wrong size": framed(photo(50, SIZE + 4)),
    "absent": framed(example({"id": ints(50)})),
    "no id": framed(example({"image": strings(bytes(SIZE))})),
    "two values": framed(example({"image": strings(bytes(SIZE), b""), "id": ints(50)})),
    "wrong kind": framed(example({"image": floats(*[0] * (SIZE // 4)), "id": ints(50)})),
    "new key": framed(example({"image": strings(bytes(SIZE)), "id": ints(50), "new": NAN})),
    "overruled": framed(photo(50) + example({"image": strings(b"x" * SIZE)})),
    "repeated": framed(field(1, entry("id", ints(1)), *[entry("image", strings(b"y" * SIZE))] * 2)),
    "small, then large": framed(
        field(
            1,
            entry("image", strings(b"")),
            entry("id", ints(1)),
            entry("image", strings(b"y" * SIZE)),
            # These put another int where the first window had that of "id".
            entry("nine long", strings(b"")),
            entry("di", ints(2)),
        )
    ),
    "feature lists": framed(photo(50) + field(2, entry("steps", b""))),
}


@pytest.mark.parametrize("name", ODD_RECORDS)
def test_an_odd_record_after_a_block_of_usual_ones(tmp_path, name):
    usual = framed(*map(photo, range(60)))
    path = write(tmp_path / "a", usual + ODD_RECORDS[name] + framed(photo(51)))
    assert compare(readers(path, PHOTOS)[0]) > 0
    for read in readers(path, PHOTOS)[1:] + readers(path, PHOTOS, checksums=False)[:1]:
        compare(read)
    assert compare(lambda: tfr.read_batches(path, batch_size=3, sample=5)) > 0

    def skipping():
        errors = []
        yield from tfr.read_batches(path, PHOTOS, batch_size=3, on_error=errors.append)
        yield [(str(error), vars(error)) for error in errors]

    assert compare(skipping) > 0


@pytest.mark.parametrize(
    "options", [{}, {"batch_size": 7, "limit": 30}, {"shuffle": True}], ids=str
)
@pytest.mark.parametrize("last", ["overruled", "value", "no id", "new key"])
def test_arrow(tmp_path, options, last):
    pytest.importorskip("pyarrow")
    path = write(tmp_path / "a", framed(*map(photo, range(50))) + ODD_RECORDS[last])
    lists = {"image": tfr.FixedLenFeature([], bytes), "id": tfr.VarLenFeature("int64")}

    def rows(schema):
        for batch in tfr.read_arrow(path, schema, seed=1, sample=5, **options):
            batch.validate(full=True)
            assert len(batch) <= options.get("batch_size", 51)
            yield from (batch.take([row]).serialize().to_pybytes() for row in range(len(batch)))

    taken = [compare(lambda schema=schema: rows(schema)) for schema in (PHOTOS, lists, None)]
    assert "shuffle" in options or all(taken[:2])


def test_the_bits_of_a_nan_are_kept(tmp_path):
    payload = example({"image": strings(bytes(SIZE)), "nan": NAN})
    path = write(tmp_path / "a", framed(*[payload] * 6))
    assert all(map(compare, readers(path, {"nan": tfr.FixedLenFeature([], "float32")})))


@pytest.mark.parametrize("lost", [1, 4, 5, 20, SIZE // 2, len(GOOD) - 12, len(GOOD) - 5])
@pytest.mark.parametrize("checksums", [True, False])
def test_a_cut_file(tmp_path, lost, checksums):
    path = write(tmp_path / "a", (framed(*map(photo, range(7))) + GOOD)[:-lost])
    for read in readers(path, PHOTOS, checksums=checksums):
        compare(read)
        assert "cut short" in outcome(read)[-1][1]


def test_a_cut_between_records_shows_against_the_index(tmp_path):
    path = write(tmp_path / "a.tfrecord", framed(*map(photo, range(7))) + GOOD)
    tfr.build_index(path)
    os.truncate(path, path.stat().st_size - len(GOOD))
    with counting() as sizes, pytest.raises(tfr.CorruptRecordError, match="has 7 records, but"):
        tfr.load(path, PHOTOS)
    assert sum(sizes) == 7


def test_a_record_past_the_limit_is_refused(tmp_path):
    path = write(tmp_path / "a", framed(*map(photo, range(7))))
    with pytest.raises(tfr.CorruptRecordError, match="max_record_bytes"):
        tfr.load(path, PHOTOS, max_record_bytes=SIZE)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_file_that_is_rewritten_meanwhile(tmp_path, shuffle):
    path = write(tmp_path / "a", framed(*map(photo, range(100))))
    batches = tfr.read_batches(path, PHOTOS, batch_size=4, shuffle=shuffle)
    seen = next(batches)["id"].tolist()
    with open(path, "r+b") as file:
        file.write(framed(*[photo(127)] * 100))
    os.utime(path, (0, 0))
    with counting() as sizes, pytest.raises(tfr.CorruptRecordError, match="has changed"):
        for batch in batches:
            seen += batch["id"].tolist()
    assert 127 not in seen and not sizes


def test_records_that_are_appended_meanwhile_are_read(tmp_path):
    path = write(tmp_path / "a", framed(*map(photo, range(60))))
    records = tfr.read(path, PHOTOS)
    next(records)
    with open(path, "ab") as file:
        file.write(framed(photo(60)))
    assert [record["id"] for record in records] == list(range(1, 61))


def test_records_that_turn_small_go_back_to_the_block_decoder(tmp_path):
    small = [photo(number, 10) for number in range(5000)]
    path = write(tmp_path / "a", framed(*map(photo, range(50)), *small))
    schema = PHOTOS | {"image": tfr.FixedLenFeature([], bytes)}
    assert 0 < compare(lambda: tfr.read_batches(path, schema, batch_size=8)) < 500


def test_a_block_stays_bounded_when_records_grow(tmp_path):
    path = write(tmp_path / "a", framed(photo(0, 70_000), *[photo(1, 2 << 20)] * 20))
    with counting() as sizes:
        assert len(list(tfr.read(path))) == 21
    assert sum(sizes) == 21 and max(sizes) * (2 << 20) <= 16 << 20


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_block_stays_bounded_when_defaults_are_large(tmp_path, shuffle):
    path = write(tmp_path / "a", framed(*map(photo, range(60))))
    schema = PHOTOS | {"absent": tfr.FixedLenFeature([1 << 19], "int64", 0)}
    with counting() as sizes:
        assert sum(1 for _ in tfr.read_batches(path, schema, batch_size=1, shuffle=shuffle)) == 60
    assert max(sizes, default=0) * (4 << 20) <= 20 << 20


def test_a_few_records_keep_little_more_than_their_own_memory(tmp_path):
    path = write(tmp_path / "a", framed(*map(photo, range(60))))
    for batch in (
        tfr.load(path, PHOTOS, limit=1),
        next(tfr.read_batches(path, PHOTOS, batch_size=2)),
    ):
        assert batch["image"].base.nbytes == batch["image"].nbytes


@pytest.mark.parametrize("last", [GOOD, ODD_RECORDS["overruled"]], ids=["usual", "unusual"])
def test_a_file_that_is_deleted_meanwhile_is_read_to_its_end(tmp_path, last):
    records = tfr.read(path := write(tmp_path / "a", framed(*map(photo, range(50))) + last), PHOTOS)
    next(records)
    path.unlink()
    assert [record["id"] for record in records] == list(range(1, 51))


@pytest.mark.parametrize("workers", [0, 2])
def test_the_loader(tmp_path, workers):
    pytest.importorskip("torch")
    from tfrecord_lite.torch import TFRecordLoader

    path = write(tmp_path / "a", framed(*map(photo, range(300))))
    loader = TFRecordLoader(path, PHOTOS, batch_size=8, shuffle=True, num_workers=workers)
    with counting() as sizes:
        batches = list(loader)  # Kept, so that shared memory which was reused too soon would show.
    assert sum(sizes) == (0 if workers else 300)  # A worker counts in its own process.
    numbers = np.concatenate([batch["id"].numpy() for batch in batches]).tolist()
    images = np.concatenate([batch["image"].numpy() for batch in batches])
    assert sorted(numbers) == list(range(300))
    assert images.tobytes() == b"".join(random.Random(n).randbytes(SIZE) for n in numbers)
