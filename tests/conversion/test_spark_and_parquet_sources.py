"""Nested and dictionary-encoded Parquet, and the folders that Spark leaves around other formats."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tfrecord_lite as tfr

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, rows, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), name, **options)
    else:
        Path(name).write_text("\n".join(map(json.dumps, rows)))


def plain(value):
    return list(map(plain, value)) if isinstance(value, list) else np.array(value, object).tolist()


def records(source):
    return [{key: plain(value) for key, value in row.items()} for row in tfr.read(source)]


def converted(source, **options):
    return records(tfr.convert(source, "converted.tfrecord", overwrite=True, **options))


CHATS = [
    {"id": 0, "turns": [{"role": "a", "by": {"n": 1}}, {"role": "b", "by": {"n": 2}}]},
    {"id": 1, "turns": []},
    {"id": 2, "turns": None},
    {"id": 3, "turns": [{"role": "c", "tokens": [1, 2]}, {"role": "d", "tokens": []}]},
]
FLAT_CHATS = [
    {"id": [0], "turns/role": [b"a", b"b"], "turns/by/n": [1, 2]},
    {"id": [1]},
    {"id": [2]},
    {"id": [3], "turns/role": [b"c", b"d"], "turns/tokens": [[1, 2], []]},
]


@pytest.mark.parametrize("row_group_size", [1, 2, 5])
def test_a_list_of_structs_converts_as_from_json_lines(row_group_size):
    save("chats.parquet", CHATS, row_group_size=row_group_size)
    save("chats.jsonl", CHATS)
    assert converted("chats.parquet") == converted("chats.jsonl") == FLAT_CHATS


def test_lists_of_structs_inside_each_other_give_a_feature_list():
    save("chats.parquet", [{"turns": [{"calls": [{"name": "f"}, {"name": "g"}]}, {"calls": []}]}])
    assert converted("chats.parquet") == [{"turns/calls/name": [[b"f", b"g"], []]}]


def test_write_batch_takes_a_slice_of_a_list_of_structs():
    flat = [{"turns": [{"role": role}] * count} for count, role in enumerate("abcd")]
    with tfr.Writer("chats.tfrecord") as writer:
        writer.write_batch(pa.Table.from_pylist(flat).slice(2))
    assert records("chats.tfrecord") == [{"turns/role": [b"c"] * 2}, {"turns/role": [b"d"] * 3}]


def test_a_member_that_only_some_structs_have_is_refused_by_name_and_can_be_left_out():
    save("chats.parquet", [{"turns": [{"role": "a", "tool": "x"}, {"role": "b"}]}])
    for options in {}, {"schema": ["turns"]}:
        with pytest.raises(tfr.SchemaError, match="'turns/tool' has a null inside a list"):
            converted("chats.parquet", **options)
    assert converted("chats.parquet", schema=["turns/role"]) == [{"turns/role": [b"a", b"b"]}]


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("store_schema", [False, True])
def test_a_dictionary_with_one_long_value_keeps_every_row(store_schema, is_nested):
    values = [b"a", b"bc", b"long" * 250_000]
    codes = [None] * 100 + [0, 1] * 150 + [2, None, 1] + [0] * 200
    column = pa.DictionaryArray.from_arrays(pa.array(codes, pa.int32()), pa.array(values))
    if is_nested:
        column = pa.StructArray.from_arrays([column], ["y"])
    table = pa.table({"id": range(len(codes)), "x": column})
    pq.write_table(table, "repeats.parquet", store_schema=store_schema, row_group_size=450)
    key = "x/y" if is_nested else "x"
    assert converted("repeats.parquet") == [
        {"id": [row]} | ({} if code is None else {key: [values[code]]})
        for row, code in enumerate(codes)
    ]


def test_strings_that_share_their_start():
    rows = [{"x": f"{'x' * 2000}{number}"} for number in range(3000)]
    save("delta.parquet", rows, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY")
    assert converted("delta.parquet") == [{"x": [row["x"].encode()]} for row in rows]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_spark_output_in_other_formats(suffix):
    for number, folder in enumerate(["day=mon", "day=tue", "_temporary/0/day=mon"]):
        save(f"out/{folder}/part.{suffix}", [{"id": number}])
        save(f"kept/{folder}/part.{suffix}", [{"day": number}])
    assert converted("out/**") == [{"id": [0], "day": [b"mon"]}, {"id": [1], "day": [b"tue"]}]
    assert converted("out/**", schema=["day"]) == [{"day": [b"mon"]}, {"day": [b"tue"]}]
    assert converted("out/**", schema={"id": tfr.RaggedFeature("int64")}) == [
        {"id": [0]},
        {"id": [1]},
    ]
    assert converted("out/**", schema=["id"]) == [{"id": [0]}, {"id": [1]}]
    assert converted("kept/**") == [{"day": [0]}, {"day": [1]}]


@pytest.mark.parametrize("target", ["tfrecord", "npz", "npy", "parquet", "jsonl", "csv"])
@pytest.mark.parametrize("suffix", ["tfrecord", "npy", "parquet", "jsonl", "csv"])
def test_partition_keys_are_kept_in_every_format(suffix, target):
    for day, rows in ("mon", [{"id": 0}]), ("tue", [{"id": 1, "day": "own"}, {"id": 2}]):
        with tfr.Writer("part.tfrecord") as writer:
            writer.write_batch(rows)
        tfr.convert("part.tfrecord", f"in/day={day}/part-0.{suffix}")
    assert converted(tfr.convert("in/*/*", f"out.{target}")) == [
        {"id": [number], "day": [day]} for number, day in enumerate([b"mon", b"own", b"tue"])
    ]


def test_payloads_of_another_kind_get_no_partition_keys():
    for day in "mon", "tue":
        with tfr.Writer(f"in/day={day}/part") as writer:
            writer.write_record(day.encode())
    assert list(tfr.read_records(tfr.convert("in/*/*", "out.tfrecord"))) == [b"mon", b"tue"]


@pytest.mark.parametrize("source", ["photos", "photos/*"])
def test_unfinished_output_is_no_class_of_images(source):
    for folder in "cat", "_temporary":
        Path("photos", folder).mkdir(parents=True)
        Image.new("L", (1, 1)).save(f"photos/{folder}/{folder}.png")
    (record,) = converted(source)
    assert record["filename"][0].endswith(b"cat.png")
