"""From one format to another, neither of them TFRecord. Values keep their types."""

import io
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.stored_form import records_in, varied
from support.wire import NO_KIND, example, framed, ints, steps, strings

import tfrecord_lite as tfr
from tfrecord_lite.conversion import from_tables
from tfrecord_lite.conversion.formats import npy

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

DOUBLES = [12345678.91, 1e-60, 1e300, 1700000000.25, 1700000001.25, 123456789.0]
SUFFIXES = ["csv", "jsonl", "npz", "parquet"]


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, values):
    if name.endswith("csv"):
        Path(name).write_text("\n".join(["x", *map(repr, values)]))
    elif name.endswith("jsonl"):
        save_lines(name, [{"x": value} for value in values])
    elif name.endswith("npz"):
        np.savez(name, x=values)
    else:
        pq.write_table(pa.table({"x": values}), name)
    return name


def save_lines(name, rows):
    Path(name).write_text("\n".join(map(json.dumps, rows)))
    return name


def values_in(name):
    if name.endswith("csv"):
        return list(map(float, Path(name).read_text().split()[1:]))
    if name.endswith("jsonl"):
        return [json.loads(line)["x"] for line in Path(name).read_text().splitlines()]
    if name.endswith("parquet"):
        return pq.read_table(name)["x"].to_pylist()
    if name.endswith("pkl"):
        return pickle.loads(Path(name).read_bytes())["x"].tolist()
    return np.load(io.BytesIO(Path(name).read_bytes()))["x"].tolist()


def rows_in(*arguments, **options):
    return pq.read_table(*tfr.convert(*arguments, **options)).to_pylist()


@pytest.mark.parametrize("target", [*SUFFIXES, "pkl"])
@pytest.mark.parametrize("source", SUFFIXES)
def test_doubles_stay_doubles(source, target):
    assert values_in(*tfr.convert(save(f"in.{source}", DOUBLES), f"out.{target}")) == DOUBLES


@pytest.mark.parametrize("values", [[123456789.0, 2.0], [1700000000.25, 1700000001.25]])
@pytest.mark.parametrize("source", SUFFIXES)
def test_doubles_that_float32_ruins_stay_out_of_tfrecord(source, values):
    ours = tfr.convert(save(f"in.{source}", values), "ours.parquet")
    for paths in f"in.{source}", ours:
        with pytest.raises(tfr.SchemaError, match="'x' holds"):
            tfr.convert(paths, "out.tfrecord")
        schema = {"x": tfr.RawFeature([], "float64")}
        kept = tfr.convert(paths, "kept.tfrecord", schema, overwrite=True)
        assert tfr.load(kept, schema)["x"].tolist() == values


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True, "seed": 3},
        {"shuffle": True, "seed": 3, "limit": 70, "epochs": 2, "shards": 3},
        {"split": "[90%:]+[:7]", "shard": (1, 2)},
        {"limit": 33},
        {"limit": 0},
        {"shards": 7, "workers": 2},
        {"max_shard_bytes": 900},
    ],
    ids=str,
)
def test_records_are_chosen_and_sharded_as_those_of_tfrecord(options, monkeypatch):
    monkeypatch.setattr(npy, "BATCH_BYTES", 200)
    monkeypatch.setattr(from_tables, "_GATHERED_BYTES", 2000)
    np.savez("in.npz", x=np.arange(200) + 0.1)
    paths = tfr.convert("in.npz", "out.parquet", **options)
    expected = tfr.convert("in.npz", "out.tfrecord", **options)
    assert list(map(values_in, paths)) == [
        [int(row["x"][0]) + 0.1 for row in tfr.read(path)] for path in expected
    ]


def test_arrays_keep_their_dtypes_and_shapes():
    arrays = {
        "pixels": np.arange(24, dtype=np.uint8).reshape(2, 3, 4),
        "hash": np.array([2**64 - 1, 0], np.uint64),
        "flag": np.array([True, False]),
    }
    np.savez("in.npz", **arrays)
    tfr.convert("in.npz", "out.npy")
    for name, array in arrays.items():
        np.testing.assert_array_equal(np.load(f"out.npy/{name}.npy"), array, strict=True)


def test_the_columns_fit_all_the_files():
    save_lines("a.jsonl", [{"t": "é", "n": 1, "l": [], "deep": [[[0.1], []]]}])
    save_lines("b.jsonl", [{"n": None, "l": [0.1, 2], "b": {"base64": "/w=="}}])
    assert rows_in("*.jsonl", "out.parquet") == [
        {"t": "é", "n": 1, "l": [], "deep": [[[0.1], []]], "b": None},
        {"t": None, "n": None, "l": [0.1, 2], "deep": None, "b": b"\xff"},
    ]
    assert next(tfr.read(tfr.convert("out.parquet", "out.tfrecord")))["deep"] == [np.float32(0.1)]
    tfr.convert("*.jsonl", "out.pkl", ["t", "l"], layout="records")
    first, second = pickle.loads(Path("out.pkl").read_bytes())
    assert (first["t"], list(second), second["l"].tolist()) == (["é".encode()], ["l"], [0.1, 2])


def test_a_file_without_values_takes_the_type_of_the_others():
    tables = [{"x": [[]], "y": [1]}, {"x": [[[0.1], []]], "y": [2]}, {"y": [3]}]
    for number, columns in enumerate(tables):
        pq.write_table(pa.table(columns), f"in-{number}.parquet")
    rows = rows_in("in-*.parquet", "out.parquet", shuffle=True, seed=1)
    assert {row["y"]: row["x"] for row in rows} == {1: [], 2: [[0.1], []], 3: None}


@pytest.mark.parametrize("suffix", ["npz", "parquet", "jsonl"])
def test_files_that_were_converted_apart_keep_their_own_blanks(suffix):
    empty = np.zeros(0, np.float32)
    parts = [[{"a": empty, "b": empty}], [{"a": [0.5], "b": empty}, {"a": [1.5]}]]
    for number, rows in enumerate(parts):
        with tfr.Writer(f"{number}.tfrecord") as writer:
            writer.write_batch(rows)
        tfr.convert(f"{number}.tfrecord", f"{number}.{suffix}")
    paths = tfr.convert(tfr.convert(f"?.{suffix}", "both.npy"), "back.tfrecord")
    assert records_in(*paths) == records_in("0.tfrecord", "1.tfrecord")


def test_a_column_that_changes_its_type_is_refused():
    with pytest.raises(tfr.SchemaError, match=r"b\.parquet: 'x' holds float64 after int64"):
        tfr.convert([save("a.parquet", [2**53 + 1]), save("b.parquet", [0.5])], "out.npz")


def test_a_table_without_rows_keeps_its_columns():
    pq.write_table(pa.table({"x": pa.array([], pa.float64())}), "in.parquet")
    assert Path(*tfr.convert("in.parquet", "out.csv")).read_text() == "x\n"


def test_a_schema_shapes_the_columns_and_keeps_doubles():
    save_lines(
        "in.jsonl", [{"x": 1e300, "m": [1, 2], "l": [0.1], "t": "a", "other": 1}, {"m": [3, 4]}]
    )
    schema = {
        "x": tfr.FixedLenFeature([], "float64", -0.1),
        "m": tfr.FixedLenFeature([2, 1], "int8"),
        "l": tfr.VarLenFeature("float64"),
        "t": tfr.FixedLenFeature([], "string", ""),
    }
    assert rows_in("in.jsonl", "out.parquet", schema, shuffle=True, seed=1) in [
        rows := [
            {"x": 1e300, "m": [[1], [2]], "l": [0.1], "t": "a"},
            {"x": -0.1, "m": [[3], [4]], "l": [], "t": ""},
        ],
        rows[::-1],
    ]
    assert (
        rows_in(tfr.convert("out.parquet", "again.npz"), "again.parquet")
        == pq.read_table("out.parquet").to_pylist()
    )
    with pytest.raises(tfr.SchemaError, match=r"in\.jsonl, record 1: 'x'"):
        tfr.convert("in.jsonl", "out.npz", {"x": tfr.FixedLenFeature([], "float64")})


@pytest.mark.parametrize("workers", [1, 2])
def test_images_are_decoded_beside_doubles(workers):
    Image.new("RGB", (4, 4), (9, 8, 7)).save(file := io.BytesIO(), "PNG")
    pq.write_table(pa.table({"x": DOUBLES, "image": [file.getvalue()] * 6}), "in.parquet")
    paths = tfr.convert("in.parquet", "out.npz", image_size=(2, 3), shards=2, workers=workers)
    assert [value for path in paths for value in values_in(path)] == DOUBLES
    with np.load(paths[1]) as arrays:
        assert arrays["image"].tolist() == [[[[9, 8, 7]] * 3] * 2] * 3
    tfr.convert("in.parquet", "photos", format="images")
    assert [path.read_bytes() for path in Path("photos").glob("*.png")] == [file.getvalue()] * 6


@pytest.mark.parametrize("second", ["npz", "parquet", "jsonl"])
@pytest.mark.parametrize("first", ["npz", "parquet", "jsonl"])
def test_records_come_back_by_way_of_two_formats(first, second):
    Path("in.tfrecord").write_bytes(varied())
    paths = tfr.convert(tfr.convert("in.tfrecord", f"a.{first}", shards=2), f"b.{second}")
    assert records_in(*tfr.convert(paths, "back.tfrecord")) == records_in("in.tfrecord")


@pytest.mark.parametrize("suffix", ["npz", "parquet", "jsonl"])
@pytest.mark.parametrize("order", [1, -1])
def test_steps_and_images_keep_the_blanks_of_each_file(suffix, order):
    Image.new("L", (2, 2), 7).save(file := io.BytesIO(), "PNG")
    images = {"images": strings(*[file.getvalue()] * 2), "k": ints(1)}
    parts = [
        [example(images, {"gappy": steps(ints(1), NO_KIND), "k": steps(ints(2))})],
        [example(images, {"gappy": steps(ints(3)), "k": steps()}), example({"k": ints(4)}, {})],
    ][::order]
    for number, payloads in enumerate(parts):
        Path(f"{number}.tfrecord").write_bytes(framed(*payloads))
        tfr.convert(f"{number}.tfrecord", f"{number}.{suffix}", decode_images=True)
    paths = tfr.convert(tfr.convert(f"?.{suffix}", "both.npy"), "back.tfrecord")
    found, expected = records_in(*paths), records_in("0.tfrecord", "1.tfrecord")
    assert [(set(context), lists) for context, lists in found] == [
        (set(context), lists) for context, lists in expected
    ]


@pytest.mark.parametrize("suffix", ["npz", "parquet"])
def test_pixels_are_kept_though_their_feature_stores_jpeg(suffix):
    pixels = np.random.default_rng(0).integers(256, size=(2, 8, 8, 3), dtype=np.uint8)
    np.savez("in.npz", image=pixels)
    schema = {"image": tfr.ImageFeature(size=(8, 8), format="jpeg", quality=50)}
    tfr.convert(tfr.convert("in.npz", f"a.{suffix}", schema), "out.npy")
    np.testing.assert_array_equal(np.load("out.npy/image.npy"), pixels, strict=True)
    assert tfr.load(tfr.convert("out.npy", "out.tfrecord"))["image"][0].startswith(b"\xff\xd8")


def test_images_are_not_resized_to_those_of_the_first_file():
    for size in 2, 3:
        np.savez("in.npz", image=np.zeros((1, size, size, 3), np.uint8))
        tfr.convert("in.npz", f"{size}.npz", {"image": tfr.ImageFeature(size=(size, size))})
    grey = np.arange(9, dtype=np.uint8).reshape(1, 3, 3, 1)
    np.savez("in.npz", image=grey)
    tfr.convert("in.npz", "4.npz", {"image": tfr.ImageFeature("L", (3, 3))})
    tfr.convert("?.npz", "out.npy")
    assert np.load("out.npy/image%3Ashapes.npy").tolist() == [[2, 2, 3], [3, 3, 3], [3, 3, 1]]
    assert np.load("out.npy/image%3Avalues.npy").tolist() == [0] * 39 + list(range(9))
    tfr.convert("in.npz", "5.npz", {"image": tfr.RawFeature([3, 3, 1], "uint8")})
    with pytest.raises(tfr.SchemaError, match=r"5\.npz: 'image' has another feature"):
        tfr.convert("?.npz", "other.npy")


def test_the_result_is_a_plain_list():
    assert type(tfr.convert(save("in.npz", DOUBLES), "out.npy")) is list


def test_doubles_are_kept_under_a_name_that_is_not_their_key():
    save_lines("in.jsonl", [{"values": [0.1, 0.2, 0.3], "n": [2, 1]}])
    partitions = [tfr.RaggedFeature.RowLengths("n")]
    schema = {"x": tfr.RaggedFeature("float64", value_key="values", partitions=partitions)}
    paths = tfr.convert("in.jsonl", "a.npz", schema)
    assert rows_in(paths, "out.parquet") == [{"x": [[0.1, 0.2], [0.3]]}]


def test_a_schema_of_doubles_gives_the_shards_of_tfrecord():
    schema = {"x": tfr.FixedLenFeature([], "float64")}
    source = save("in.npz", np.arange(20) + 0.1)
    paths = tfr.convert(source, "out.npz", schema, max_shard_bytes=200)
    expected = tfr.convert(source, "out.tfrecord", max_shard_bytes=200)
    assert [len(values_in(path)) for path in paths] == list(map(tfr.count_records, expected))
