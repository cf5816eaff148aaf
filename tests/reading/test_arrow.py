"""`read_arrow`, against protobuf, and in the libraries that it is for."""

import gzip
import io
import math
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.stored_form import varied
from support.wire import example, flipped, floats, framed, ints, numbered, strings, unframed

import tfrecord_lite as tfr
from tfrecord_lite.proto import SequenceExample

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")


def table_of(data, schema=None, **options):
    table = tfr.read_arrow(io.BytesIO(data), schema, **options).read_all()
    table.validate(full=True)
    return table


def column_file(*features):
    return framed(*(example({} if feature is None else {"x": feature}) for feature in features))


def rows_in_pandas(reader):
    pd = pytest.importorskip("pandas")
    return reader.read_pandas(types_mapper=pd.ArrowDtype).to_dict("records")


def rows_in_polars(reader):
    return pytest.importorskip("polars").DataFrame(reader).to_dicts()


def rows_in_duckdb(reader):
    with pytest.importorskip("duckdb").connect() as connection:
        relation = connection.from_arrow(reader)
        return [dict(zip(relation.columns, row, strict=True)) for row in relation.fetchall()]


LIBRARIES = [rows_in_pandas, rows_in_polars, rows_in_duckdb]


def stored_rows(payloads):
    """What protobuf reads, without the keys that have no kind."""

    def values(feature):
        kind = feature.WhichOneof("kind")
        return kind and list(getattr(feature, kind).value)

    rows = []
    for message in map(SequenceExample.FromString, payloads):
        row = {key: values(feature) for key, feature in message.context.feature.items()}
        for key, steps in message.feature_lists.feature_list.items():
            row[f"{key}:steps" if key in row else key] = [values(s) or [] for s in steps.feature]
        rows.append(row)
    return rows


def comparable(rows):
    def canonical(value):
        if isinstance(value, list | np.ndarray):
            return list(map(canonical, value))
        value = value.item() if isinstance(value, np.generic) else value
        return (
            value.encode() if isinstance(value, str) else repr(value) if value != value else value
        )

    def as_list(value):
        return canonical(value if isinstance(value, list | np.ndarray) else [value])

    return [
        {key: as_list(value) for key, value in row.items() if value is not None} for row in rows
    ]


@pytest.mark.parametrize("rows_in", LIBRARIES)
def test_every_shape_of_column_opens_with_the_stored_values(rows_in):
    data = varied()
    rows = rows_in(tfr.read_arrow(io.BytesIO(data)))
    assert comparable(rows) == comparable(stored_rows(unframed(data)))


@pytest.mark.parametrize("rows_in", LIBRARIES)
def test_public_files_open_with_the_stored_values(corpus_entry, rows_in):
    path = corpus_entry["path"]
    if corpus_entry["payload"] == "other":
        with pytest.raises(tfr.SchemaError, match="read_records"):
            tfr.read_arrow(path)
        return
    inflate = {"gzip": gzip.decompress, "zlib": zlib.decompress}
    payloads = unframed(inflate.get(corpus_entry["compression"], bytes)(path.read_bytes()))
    # A file without records has no columns either, and DuckDB needs one.
    schema = None if payloads else {"x": tfr.RaggedFeature("int64")}
    assert comparable(rows_in(tfr.read_arrow(path, schema))) == comparable(stored_rows(payloads))


def test_the_columns_are_those_of_a_parquet_conversion(tmp_path):
    (path := tmp_path / "a.tfrecord").write_bytes(varied())
    table = tfr.read_arrow(path).read_all()
    assert table.equals(pq.read_table(tfr.convert(path, tmp_path / "a.pq")[0]))
    assert table["name"].type == pa.string() and table["blob"].type == pa.list_(pa.binary())
    assert table["text"].type == pa.list_(pa.list_(pa.string()))
    assert (
        pq.read_table(tfr.convert(path, tmp_path / "b.pq", strings=False)[0])["name"].type
        == pa.binary()
    )


def test_later_records_may_lack_a_key_or_have_other_lengths():
    table = table_of(column_file(ints(2**62 + 1), None, b"", ints()), sample=1)
    assert table["x"].to_pylist() == [2**62 + 1, None, None, None]
    table = table_of(column_file(ints(1, 2), None, ints(), ints(3)), sample=1)
    assert table["x"].to_pylist() == [[1, 2], None, [], [3]]


@pytest.mark.parametrize(
    ("values", "is_text"),
    [
        (["naïve".encode(), b"", b"a\tb\r\n"], True),
        ([b"scraped\x00", b"plain", b"text"], True),
        ([b"\x00\x01\x02", b"\x03\x00\x00", b"abc"], False),
        ([b"text", b"\xff"], False),
        ([b"ends in \xc3", b"\xa9 starts"], False),
    ],
)
def test_what_counts_as_text(values, is_text):
    column = table_of(column_file(*map(strings, values)))["x"]
    assert column.type == (pa.string() if is_text else pa.binary())
    assert column.cast(pa.binary()).to_pylist() == values


@pytest.mark.parametrize(
    ("first", "later", "problem"),
    [
        (strings(b"a"), {"x": strings(b"\xff")}, "'x' holds bytes that are not UTF-8.*dtype bytes"),
        (strings(b"a", b"b"), {"x": strings(b"c", b"d", b"\xff")}, "'x' holds bytes that are not"),
        (ints(1), {"x": ints(1, 2)}, "'x' has 2 values, not one"),
        (ints(1), {"x": ints(1), "y": ints(1)}, "the key 'y' is new"),
    ],
)
def test_a_later_record_that_does_not_fit_gives_the_remedy(tmp_path, first, later, problem):
    path = tmp_path / "a.tfrecord"
    path.write_bytes(column_file(first, None, first, first) + framed(example(later)))
    reader = tfr.read_arrow(path, sample=3)
    assert len(reader.read_next_batch()) == 4
    with pytest.raises(tfr.SchemaError, match=rf"a\.tfrecord, record 4: {problem}.*sample=None"):
        reader.read_all()
    assert len(tfr.read_arrow(path, sample=None).read_all()) == 5


@pytest.mark.parametrize("rows_in", LIBRARIES)
def test_the_libraries_pass_an_error_on(rows_in):
    reader = tfr.read_arrow(io.BytesIO(column_file(strings(b"a"), strings(b"\xff"))), sample=1)
    with pytest.raises(Exception, match="record 1: 'x' holds bytes that are not UTF-8"):
        rows_in(reader)


def test_a_schema_decides_the_types():
    stored = {"a": strings(b"a"), "b": strings(b"b"), "n": ints(1, 2, 3, 4), "r": strings(b"\1\2")}
    schema = {
        "a": tfr.FixedLenFeature([], str),
        "b": tfr.FixedLenFeature([], bytes),
        "n": tfr.FixedLenFeature([2, 2], "int8"),
        "r": tfr.RawFeature([2], "uint8"),
        "default": tfr.FixedLenFeature([], "float32", 0.5),
        "list": tfr.VarLenFeature("int64"),
    }
    table = table_of(framed(example(stored)), schema)
    assert table.to_pylist() == [
        {"a": "a", "b": b"b", "n": [[1, 2], [3, 4]], "r": [1, 2], "default": 0.5, "list": []}
    ]
    assert table["n"].type == pa.list_(pa.list_(pa.int8()))
    assert table_of(b"", schema).schema == table.schema


def test_a_tensor_takes_its_type_from_the_first_value(tmp_path):
    schema = {"t": tfr.TensorFeature(sequence=True)}
    with tfr.Writer(path := tmp_path / "a.tfrecord", schema) as writer:
        for tensors in [], [np.ones(2, np.int32)], [], [np.ones((1, 1), np.int32)]:
            writer.write({"t": tensors})
    table = tfr.read_arrow(path, schema, limit=3, batch_size=1).read_all()
    assert table["t"].to_pylist() == [[], [[1, 1]], []]
    with pytest.raises(tfr.SchemaError, match=r"a\.tfrecord, record 3: 't' changes its rank"):
        tfr.read_arrow(path, schema).read_all()


@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=4),
    st.lists(st.integers(0, 3), min_size=1, max_size=3),
)
def test_batches_that_share_their_offsets_have_their_own_values(counts, shape):
    arrays = [np.arange(count * math.prod(shape)).reshape(count, *shape) for count in counts]
    files = [column_file(*(ints(*row.ravel().tolist()) for row in array)) for array in arrays]
    tables = [table_of(data, {"x": tfr.FixedLenFeature(shape, "int64")}) for data in files]
    assert [table["x"].to_pylist() for table in tables] == [array.tolist() for array in arrays]


def test_reading_options_apply():
    def ids(data=None, **options):
        return table_of(data or numbered(10), **options)["id"].to_pylist()

    assert ids(split="[80%:]") == [8, 9] and ids(limit=3, threads=2) == [0, 1, 2]
    shuffled = tfr.load(io.BytesIO(numbered(10)), shuffle=True, seed=1)["id"].tolist()
    assert ids(shuffle=True, seed=1) == shuffled
    errors = []
    assert ids(flipped(numbered(3), 14), on_error=errors.append) == [1, 2] and len(errors) == 1
    sizes = [len(batch) for batch in tfr.read_arrow(io.BytesIO(numbered(10)), batch_size=4)]
    assert sum(sizes) == 10 and max(sizes) == 4


def test_it_streams():
    reader = tfr.read_arrow(io.BytesIO(numbered(3)), epochs=None)
    assert reader.read_next_batch()["id"][:3].to_pylist() == [0, 1, 2]
    reader.close()


def test_keys_choose_the_columns():
    data = framed(example({"a": ints(1), "b": floats(2)}), example({"c": ints(3)}))
    assert table_of(data, ["b"], sample=1).to_pydict() == {"b": [2, None]}
    with pytest.raises(tfr.SchemaError, match="no record has a feature 'd'"):
        table_of(data, ["d"])
    assert table_of(framed(b"", b"")).shape == (2, 0)
