"""Parquet with text as strings."""

import pytest
from support.stored_form import records_in, varied
from support.wire import example, framed, strings

import tfrecord_lite as tfr
from tfrecord_lite.cli import main

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")


def test_the_records_come_back_the_same(tmp_path):
    (source := tmp_path / "a.tfrecord").write_bytes(varied())
    main(["convert", str(source), str(tmp_path / "a.parquet")])
    assert pq.read_table(tmp_path / "a.parquet")["name"][1].as_py() == "naïve 1\n"
    assert records_in(*tfr.convert(tmp_path / "a.parquet", tmp_path / "b")) == records_in(source)


@pytest.mark.parametrize("schema", [None, dict.fromkeys("ab", tfr.FixedLenFeature([], "string"))])
@pytest.mark.parametrize("workers", [1, 2])
def test_all_the_records_decide_the_type_in_every_shard(tmp_path, schema, workers):
    sources = [tmp_path / "0.tfrecord", tmp_path / "1.tfrecord"]
    for path, value in zip(sources, [b"text", b"\xff"], strict=True):
        path.write_bytes(framed(example({"a": strings(b"a"), "b": strings(value)})))
    target = tmp_path / "a-{shard}.parquet"
    paths = tfr.convert(sources, target, schema, shards=2, workers=workers)
    assert [pq.read_schema(path).types for path in paths] == [[pa.string(), pa.binary()]] * 2


def test_text_can_stay_binary(tmp_path):
    (source := tmp_path / "a.tfrecord").write_bytes(varied())
    main(["convert", str(source), str(tmp_path / "a.parquet"), "--no-strings"])
    assert pq.read_schema(tmp_path / "a.parquet").field("name").type == pa.binary()


def test_other_formats_refuse_it(tmp_path):
    (source := tmp_path / "a.tfrecord").write_bytes(varied())
    with pytest.raises(ValueError, match="strings=True is for Parquet alone"):
        tfr.convert(source, tmp_path / "a.npz", strings=True)
