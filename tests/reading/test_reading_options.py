"""The reading calls, their options, and their errors."""

import copyreg
import gzip
import io
import pickle
import zlib
from unittest import mock

import pytest
from support.wire import example, flipped, framed, header, ints, numbered, strings

import tfrecord_lite as tfr

SCHEMA = {"id": tfr.FixedLenFeature([], "int64")}
FRAME = len(numbered(1))
COUNTERS = {
    "read": lambda source, **options: len(list(tfr.read(source, **options))),
    "read_batches": lambda s, **options: len(list(tfr.read_batches(s, batch_size=1, **options))),
    "read_records": lambda source, **options: len(list(tfr.read_records(source, **options))),
    "load": lambda source, **options: len(tfr.load(source, **options)["id"]),
    "count_records": tfr.count_records,
    "infer_schema": lambda source, **options: len(tfr.infer_schema(source, **options).features),
}


@pytest.fixture(params=COUNTERS)
def count(request):
    """Each call that takes a source, as a function that gives 1 for a file of one record."""
    return lambda data, **options: COUNTERS[request.param](io.BytesIO(data), **options)


@pytest.mark.parametrize(
    ("name", "compress"),
    [(None, bytes), ("", bytes), ("GZIP", gzip.compress), ("Zlib", zlib.compress), ("AUTO", bytes)],
)
def test_compression_by_name(count, name, compress):
    assert count(compress(numbered(1)), compression=name, split=None, storage_options=None) == 1


@pytest.mark.parametrize(("name", "compress"), [(None, gzip.compress), ("gzip", bytes)])
def test_the_wrong_compression_says_to_use_auto(count, name, compress):
    with pytest.raises(tfr.CorruptRecordError, match="'auto'"):
        count(compress(numbered(1)), compression=name)


def test_max_record_bytes(count):
    assert count(numbered(1), max_record_bytes=FRAME - 16) == 1
    for data, options in (numbered(1), {"max_record_bytes": FRAME - 17}), (header(2**31), {}):
        with pytest.raises(tfr.CorruptRecordError, match="max_record_bytes"):
            count(data, **options)


def test_checksums(count):
    for position in (8, FRAME - 1):
        with pytest.raises(tfr.CorruptRecordError):
            count(flipped(numbered(1), position))
        assert count(flipped(numbered(1), position), checksums=False) == 1


def test_a_misspelt_option(count):
    with pytest.raises(TypeError, match="Did you mean 'compression'"):
        count(b"", compresion="gzip")


@pytest.mark.parametrize(
    "option",
    [
        {"batch_size": 0},
        {"batch_size": 2.5},
        {"sample": 0},
        {"threads": 0},
        {"limit": -1},
        {"compression": "zip"},
        {"on_error": "ignore"},
        {"shard": (2, 2)},
    ],
    ids=str,
)
def test_a_bad_value_is_refused_at_the_call(option):
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        tfr.read_batches(io.BytesIO(), **{"batch_size": 1, **option})


@pytest.mark.parametrize("schema", [None, ["id"], SCHEMA])
@pytest.mark.parametrize("drop_last", [False, True])
def test_batches_run_across_files(schema, drop_last):
    files = [io.BytesIO(numbered(*part)) for part in [(3, 0), (0, 0), (1, 3), (7, 4)]]
    batches = tfr.read_batches(files, schema, batch_size=4, drop_last=drop_last)
    expected = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]]
    assert [batch["id"].tolist() for batch in batches] == expected[: 3 - drop_last]


def test_an_empty_file():
    assert list(tfr.read(io.BytesIO())) == list(tfr.read_batches(io.BytesIO(), batch_size=2)) == []
    assert tfr.load(io.BytesIO()) == {}
    column = tfr.load(io.BytesIO(), {"x": tfr.FixedLenFeature([2], "int8")})["x"]
    assert (column.shape, column.dtype) == ((0, 2), "int8")


def test_counting_stops_before_later_damage():
    data = numbered(5) + b"junk"
    assert [tfr.count_records(io.BytesIO(data), stop) for stop in (0, 3, 5)] == [0, 3, 5]
    assert tfr.count_records(io.BytesIO(numbered(5)), stop_at=9) == 5


def test_threads_and_progress_change_nothing(capsys):
    wide = SCHEMA | {"wide": tfr.FixedLenFeature([1 << 16], "int8", 0)}  # makes blocks small
    batches = tfr.read_batches(
        io.BytesIO(numbered(200)), wide, batch_size=8, threads=3, progress=True
    )
    assert [n for batch in batches for n in batch["id"].tolist()] == list(range(200))
    output = capsys.readouterr()
    assert not output.out and "200 records" in output.err


def test_threads_give_as_much_before_a_failing_disk(tmp_path):
    wide = SCHEMA | {"wide": tfr.FixedLenFeature([1 << 16], "int8", 0)}
    given = {1: [], 3: []}
    for threads, ids in given.items():
        for name in "ab":
            (tmp_path / name).write_bytes(numbered(100))
        records = tfr.read(tmp_path, wide, threads=threads)
        (tmp_path / "b").unlink()
        with pytest.raises(FileNotFoundError):
            for record in records:
                ids.append(record["id"])
    assert given[1] == given[3] != []


@pytest.mark.parametrize("schema", [None, SCHEMA])
@pytest.mark.parametrize("bad", [flipped(numbered(1), 14), framed(b"\n\x7f"), numbered(1)[:20]])
def test_intact_records_come_before_the_error(tmp_path, schema, bad):
    (tmp_path / "a").write_bytes(numbered(3))
    (tmp_path / "b").write_bytes(numbered(2, 3) + bad)
    batches = tfr.read_batches(tmp_path, schema, batch_size=4)
    assert [next(batches)["id"].tolist() for _ in range(2)] == [[0, 1, 2, 3], [4]]
    with pytest.raises(tfr.CorruptRecordError) as raised:
        next(batches)
    error = raised.value
    assert (error.path, error.record, error.offset) == (str(tmp_path / "b"), 2, 2 * FRAME)
    assert error.key is None and str(error).startswith(f"{tmp_path / 'b'}, record 2")


@pytest.mark.parametrize("read", [tfr.read, tfr.Dataset])
@pytest.mark.parametrize("schema", [None, {"id": tfr.FixedLenFeature([], "int64")}])
def test_a_first_record_that_does_not_parse_is_damage_if_its_checksum_is_wrong(read, schema):
    with pytest.raises(tfr.CorruptRecordError, match="does not parse"):
        list(read(io.BytesIO(flipped(numbered(3), 13, 6)), schema, checksums=False))


def test_a_message_says_where_what_and_what_to_do(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    payloads = [example({"lable": ints(1)}), example({"label": ints(1), "image": strings(b"")})]
    (tmp_path / "train").write_bytes(framed(*payloads))
    with pytest.raises(tfr.SchemaError) as raised:
        tfr.load("train", {"lable": tfr.FixedLenFeature([], "int64")})
    assert str(raised.value) == (
        "train, record 1: no feature 'lable'. It has 'image' and 'label'. Did you mean 'label'? "
        "If it may be absent, give it a default_value."
    )
    assert (raised.value.key, raised.value.offset) == ("lable", len(framed(payloads[0])))


def test_the_earliest_error_wins_whichever_column_has_it():
    rows = [{"a": ints(1), "b": ints(1)}, {"a": ints(1)}, {"b": ints(1)}]
    with pytest.raises(tfr.SchemaError) as raised:
        tfr.load(io.BytesIO(framed(*map(example, rows))), dict.fromkeys("ab", SCHEMA["id"]))
    assert (raised.value.record, raised.value.key) == (1, "b")


def test_keys_from_a_file_cannot_steer_a_terminal():
    keys = ["\x1b[2J", "k" * 5000, *map(str, range(500))]
    with pytest.raises(tfr.SchemaError) as raised:
        tfr.parse_example([example(dict.fromkeys(keys, ints(1)))], SCHEMA)
    assert str(raised.value).isprintable() and len(str(raised.value)) < 500


@pytest.mark.parametrize("cls", [tfr.TFRecordError, tfr.CorruptRecordError, tfr.SchemaError])
def test_errors_pickle_and_take_one_string(cls):
    error = cls("wrong", path="a", record=1, offset=2, key="k")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (cls, str(error), vars(error))
    plain = cls(str(error))
    assert isinstance(plain, ValueError) and str(plain) == str(error)
    assert (plain.path, plain.record, plain.offset, plain.key) == (None,) * 4


def test_a_missing_shard_error_pickles(tmp_path):
    (tmp_path / "t-00000-of-00002").write_bytes(numbered(1))
    with pytest.raises(tfr.TFRecordError) as raised:
        tfr.read(tmp_path)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)
    as_in_dask = pytest.importorskip("tblib.pickling_support").pickle_exception
    with mock.patch.dict(copyreg.dispatch_table, {type(raised.value): as_in_dask}):
        error = raised.value.with_traceback(None)
        assert str(pickle.loads(pickle.dumps(error))) == str(error)
