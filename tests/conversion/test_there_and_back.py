import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
from support.stored_form import parsed, records_in, varied
from support.wire import NO_KIND, example, flipped, floats, framed, ints, numbered, steps, strings

import tfrecord_lite as tfr
from tfrecord_lite.conversion.formats import npy

RELEASED = Path(__file__).with_name("version-1")


@pytest.fixture(params=["npz", "npy", "parquet", "jsonl", "jsonl.gz"])
def suffix(request):
    if request.param == "parquet":
        pytest.importorskip("pyarrow")
    return request.param


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "in.tfrecord").write_bytes(varied())
    return path


def there_and_back(source, folder, suffix, *schema, **options):
    paths = tfr.convert(source, folder / f"out.{suffix}", *schema, **options)
    return tfr.convert(paths, folder / "back.tfrecord")[0]


def test_every_shape_of_column_comes_back_exactly(source, tmp_path, suffix):
    assert records_in(there_and_back(source, tmp_path, suffix)) == records_in(source)


def test_it_comes_back_from_shards_read_in_small_parts(source, tmp_path, suffix, monkeypatch):
    monkeypatch.setattr(npy, "BATCH_BYTES", 500)
    assert records_in(there_and_back(source, tmp_path, suffix, shards=5)) == records_in(source)


def test_public_files_come_back_exactly(corpus_entry, tmp_path, suffix):
    if corpus_entry["payload"] == "other":
        with pytest.raises(tfr.SchemaError, match="read_records"):
            tfr.convert(corpus_entry["path"], tmp_path / f"out.{suffix}")
        assert not list(tmp_path.iterdir())
    elif suffix != "jsonl.gz":
        back = there_and_back(corpus_entry["path"], tmp_path, suffix)
        assert records_in(back) == parsed(tfr.read_records(corpus_entry["path"]))


def test_files_of_version_1_still_come_back(tmp_path, suffix):
    tfr.convert(RELEASED / f"varied.{suffix}", tmp_path / "back.tfrecord")
    assert records_in(tmp_path / "back.tfrecord") == records_in(RELEASED / "varied.tfrecord")


def test_metadata_of_a_later_version_is_refused(source, tmp_path):
    tfr.convert(source, tmp_path / "out.npy")
    metadata = tmp_path / "out.npy" / "tfrecord_lite.json"
    metadata.write_text(json.dumps({**json.loads(metadata.read_text()), "version": 2}))
    with pytest.raises(tfr.TFRecordError, match="version 2"):
        tfr.convert(tmp_path / "out.npy", tmp_path / "back.tfrecord")


@pytest.mark.parametrize("suffix", ["npz", "npy", "jsonl"])
def test_absent_null_and_empty_stay_apart(tmp_path, suffix):
    rows = [{"a": ints(1)}, {"a": ints()}, {"a": NO_KIND}, {}]
    lists = [{"s": steps(ints(1))}, {"s": steps()}, {}, {}]
    (source := tmp_path / "in.tfrecord").write_bytes(framed(*map(example, rows, lists)))
    assert records_in(there_and_back(source, tmp_path, suffix)) == records_in(source)


def test_declared_features_come_back(tmp_path, suffix):
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    schema = tfr.Schema(
        {
            "raw": tfr.RawFeature([2, 3], "float64"),
            "open": tfr.RawFeature(["h", 2], "uint16"),
            "tensor": tfr.TensorFeature("int16", [-1, 2]),
            "image": tfr.ImageFeature(),
            "frames": tfr.ImageFeature("RGB", (2, 4), sequence=True),
            "text": tfr.FixedLenFeature([2], str),
            "flag": tfr.FixedLenFeature([], "bool"),
            "bag": tfr.VarLenFeature("int64"),
            "nested": tfr.RaggedFeature("int64", partitions=[tfr.RaggedFeature.RowLengths("n")]),
        },
        {"steps": tfr.FixedLenSequenceFeature([2], "float32", default_value=-1)},
    )
    with tfr.Writer(source := tmp_path / "in.tfrecord", schema) as writer:
        for i in range(1, 5):
            writer.write(
                {
                    "raw": np.full((2, 3), i / 3),
                    "open": np.full((i, 2), 60000 + i),
                    "tensor": np.full((i, 2), -i),
                    "image": pixels[:, :i],
                    "frames": [pixels] * i,
                    "text": ["é", "b" * i],
                    "flag": i % 2,
                    "bag": list(range(i)),
                    "nested": [[i], [], [1, 2]],
                    "steps": np.ones((i, 2)),
                }
            )
    assert records_in(there_and_back(source, tmp_path, suffix, schema)) == records_in(source)


def test_npz_has_the_documented_arrays(source, tmp_path):
    tfr.convert(source, tmp_path / "out.npz", ["big", "tokens", "name", "words"], limit=3)
    with np.load(tmp_path / "out.npz") as arrays:
        found = {name: arrays[name].tolist() for name in arrays.files}
    assert found == {
        "big": [[-(2**63), 2**63 - 1 - i] for i in range(3)],
        "tokens:values": [0, 0, 1],
        "tokens:row_splits": [0, 0, 1, 3],
        "name:values": list("naïve 0\nnaïve 1\nnaïve 2\n".encode()),
        "name:row_splits": [0, 9, 18, 27],
        "words:values:values": list(b"ww"),
        "words:values:row_splits": [0, 1, 2, 2],
        "words:row_splits": [0, 0, 1, 3],
    }


def test_padding_reaches_the_longest_record_of_all(tmp_path):
    payloads = [example({}, {"s": steps(*[ints(5)] * length)}) for length in (1, 3, 0)]
    (source := tmp_path / "in.tfrecord").write_bytes(framed(*payloads))
    schema = tfr.Schema({}, {"s": tfr.FixedLenSequenceFeature([], "int32", default_value=-1)})
    tfr.convert(source, tmp_path / "out", schema, format="npy")
    padded = np.load(tmp_path / "out" / "s.npy", mmap_mode="r")
    assert (padded.dtype, padded.tolist()) == (np.int32, [[5, -1, -1], [5, 5, 5], [-1, -1, -1]])
    assert np.load(tmp_path / "out" / "s%3Alength.npy").tolist() == [1, 3, 0]


def test_shapes_fit_all_the_records_and_not_a_sample(tmp_path):
    payloads = [example({"a": ints(1)})] * 9000 + [example({"a": ints(1, 2), "late": floats(3)})]
    (source := tmp_path / "in.tfrecord").write_bytes(framed(*payloads))
    assert records_in(there_and_back(source, tmp_path, "npz")) == records_in(source)


def test_npz_and_pickle_load_without_this_package(source, tmp_path):
    for name, layout in ("a.npz", "columns"), ("b.pkl", "columns"), ("c.pkl", "records"):
        tfr.convert(source, tmp_path / name, layout=layout)
    program = """
import pickle, sys, numpy
sys.modules["tfrecord_lite"] = None
columns, records = (pickle.load(open(name, "rb")) for name in ("b.pkl", "c.pkl"))
print(numpy.load("a.npz")["id"][3], columns["tokens"][3], end=" ")
print(columns["id:steps"][2], records[3]["blob"][1])
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "3 [0 1 2] [array([2, 0]), array([2, 1])] b'ab\\x00\\x00'\n", done.stderr


def test_pickled_records_follow_the_schema(source, tmp_path):
    schema = {"id": tfr.FixedLenFeature([], "int32"), "tokens": tfr.VarLenFeature("int64")}
    tfr.convert(source, tmp_path / "out.pickle", schema, layout="records")
    record = pickle.loads((tmp_path / "out.pickle").read_bytes())[2]
    assert (type(record["id"]), record["id"], record["tokens"].tolist()) == (np.int32, 2, [0, 1])


def test_parquet_opens_in_pandas_with_nulls(source, tmp_path):
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")
    tfr.convert(source, tmp_path / "out.parquet")
    frame = pandas.read_parquet(tmp_path / "out.parquet")
    assert frame["id"].tolist() == list(range(12))
    assert frame["rare"].isna().tolist() == [i % 5 != 1 for i in range(12)]
    assert (frame["rare"][1], frame["tokens"][3].tolist(), len(frame["tokens"][0])) == (
        7,
        [0, 1, 2],
        0,
    )


def test_json_lines_are_plain(source, tmp_path):
    tfr.convert(source, tmp_path / "out.jsonl", ["name", "blob", "score", "rare", "null"])
    assert json.loads((tmp_path / "out.jsonl").read_text("utf-8").splitlines()[1]) == {
        "name": "naïve 1\n",
        "blob": [{"base64": "/wA="}, "ab\0\0"],
        "score": [0.1, float("inf"), pytest.approx(7.038531e-26)],
        "rare": 7,
        "null": 1.5,
    }


HOSTILE_KEYS = [
    "../up",
    "/root",
    "a/b",
    "A/B",
    "..",
    "",
    "nul",
    "x\0y",
    "c:\\d",
    "k" * 400,
    "é",
    "50%",
]


@pytest.mark.parametrize("suffix", ["npz", "npy"])
def test_keys_never_lead_outside_the_target(tmp_path, suffix):
    (source := tmp_path / "in.tfrecord").write_bytes(
        framed(example({key: ints(i) for i, key in enumerate(HOSTILE_KEYS)}))
    )
    assert records_in(there_and_back(source, tmp_path, suffix)) == records_in(source)
    assert sorted(os.listdir(tmp_path)) == ["back.tfrecord", "in.tfrecord", f"out.{suffix}"]
    if suffix == "npz":
        with zipfile.ZipFile(tmp_path / "out.npz") as archive:
            assert not [name for name in archive.namelist() if name.startswith(("/", "../"))]
    else:
        names = os.listdir(tmp_path / "out.npy")
        assert len({name.lower() for name in names}) == len(HOSTILE_KEYS) + 1
        assert {"a/b.npy", "../up.npy", "50%.npy"} <= set(map(unquote, names))


def test_colliding_array_names_are_refused(tmp_path):
    (source := tmp_path / "in.tfrecord").write_bytes(
        framed(example({"a": strings(b"x"), "a:values": ints(1)}))
    )
    with pytest.raises(tfr.SchemaError, match="a:values"):
        tfr.convert(source, tmp_path / "out.npz")


def test_mixed_kinds_name_the_record(tmp_path):
    (source := tmp_path / "in.tfrecord").write_bytes(
        numbered(5) + framed(example({"id": floats(1)}))
    )
    with pytest.raises(tfr.SchemaError) as caught:
        tfr.convert(source, tmp_path / "out.npz")
    assert (caught.value.path, caught.value.record, caught.value.key) == (str(source), 5, "id")


def test_an_empty_source_gives_an_empty_target(tmp_path, suffix):
    (source := tmp_path / "in.tfrecord").touch()
    schema = {"a": tfr.FixedLenFeature([2], "int64"), "b": tfr.RaggedFeature("string")}
    assert records_in(there_and_back(source, tmp_path, suffix, schema)) == []


def test_a_target_is_replaced_only_on_request(source, tmp_path, suffix):
    target = tmp_path / f"out.{suffix}"
    tfr.convert(source, target, ["id"], shards=2)
    with pytest.raises(FileExistsError, match="overwrite"):
        tfr.convert(source, target, ["id"])
    for limit in 5, 3:
        tfr.convert(source, target, ["big"], overwrite=True, limit=limit)
    assert sorted(os.listdir(tmp_path)) == ["in.tfrecord", target.name]
    assert tfr.count_records(tfr.convert(target, tmp_path / "back.tfrecord")) == 3


def test_a_failure_leaves_the_old_target_and_nothing_else(tmp_path, suffix):
    data, target = numbered(50), tmp_path / f"out.{suffix}"
    (source := tmp_path / "in.tfrecord").write_bytes(data)
    tfr.convert(source, target, limit=2)
    source.write_bytes(flipped(data, len(data) - 6))
    with pytest.raises(tfr.CorruptRecordError, match="record 49"):
        tfr.convert(source, target, {"id": tfr.FixedLenFeature([], "int64")}, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["in.tfrecord", target.name]
    assert tfr.count_records(tfr.convert(target, tmp_path / "back.tfrecord")) == 2


def test_the_source_is_never_the_target(source):
    with pytest.raises(ValueError, match="its own source"):
        tfr.convert(source, source, overwrite=True, shards=2)
    with pytest.raises(ValueError, match="its own source"):
        tfr.convert(source, source.parent, format="npy", overwrite=True)
    assert source.read_bytes() == varied()


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("out.xlsx", {}, "tells no format"),
        ("out", {"format": "hdf5"}, "the formats are"),
        ("out.npz", {"layout": "records"}, "pickle alone"),
        ("out.npz", {"target_compression": "gzip"}, "cannot be written with gzip"),
        ("out.npz", {"shards": 2, "max_shard_bytes": 9}, "not both"),
        ("out.npz", {"epochs": None}, "never end"),
    ],
)
def test_bad_arguments_are_refused(source, tmp_path, target, options, message):
    with pytest.raises(ValueError, match=message):
        tfr.convert(source, tmp_path / target, **options)


def test_shards_replace_a_whole_target_with_its_metadata(source, tmp_path, suffix):
    target = tmp_path / "out" / f"o.{suffix}"
    tfr.convert(source, target)
    paths = tfr.convert(source, target, ["big"], shards=2, overwrite=True)
    assert sorted(map(str, target.parent.iterdir())) == paths


def test_a_random_subset_is_the_same_in_both_passes(tmp_path):
    payloads = [example({f"key {i}": ints(i)}) for i in range(50)]
    (source := tmp_path / "in.tfrecord").write_bytes(framed(*payloads))
    records = records_in(there_and_back(source, tmp_path, "npz", shuffle=True, limit=5))
    assert len(records) == 5 and all(record in parsed(payloads) for record in records)


@pytest.mark.parametrize("name", ["", "o.npy@3"])
def test_npy_shards_are_found_and_must_all_be_there(source, tmp_path, name):
    paths = tfr.convert(source, tmp_path / "out" / "o.npy", shards=3)
    back = tfr.convert(tmp_path / "out" / name, tmp_path / "back.tfrecord")
    assert records_in(*back) == records_in(source)
    shutil.rmtree(paths[1])
    with pytest.raises(FileNotFoundError, match="00001-of-00003"):
        tfr.convert(tmp_path / "out" / name, tmp_path / "other.tfrecord")


def test_having_no_images_to_decode_is_an_error(source, tmp_path):
    with pytest.raises(tfr.SchemaError, match="none to decode"):
        tfr.convert(source, tmp_path / "out.npz", decode_images=True)


def test_a_key_with_no_values_stays_beside_a_longer_one(tmp_path, suffix):
    payload = example({"a": NO_KIND, "a/b": ints(1), "c": ints(), "c/d": ints(2)})
    (source := tmp_path / "in.tfrecord").write_bytes(framed(payload))
    assert records_in(there_and_back(source, tmp_path, suffix)) == records_in(source)
