"""How values are typed, which are refused, and tables from other libraries."""

import io

import numpy as np
import pytest
from support.wire import NO_KIND, example, floats, framed, ints, steps, strings
from support.written import by_batch, by_rows, load

import tfrecord_lite as tfr

STORED = [
    (True, ints(1)),
    (np.bool_(False), ints(0)),
    (np.int8(-3), ints(-3)),
    (np.uint64(2**63 - 1), ints(2**63 - 1)),
    (-(2**63), ints(-(2**63))),
    (np.array(7), ints(7)),
    (np.arange(6).reshape(2, 3).T, ints(0, 3, 1, 4, 2, 5)),
    (np.arange(60)[::-2], ints(*range(59, 0, -2))),
    (np.broadcast_to(np.float32(2), 3), floats(2, 2, 2)),
    ([np.uint64(2**62 + 1), -1], ints(2**62 + 1, -1)),
    ([[1, 2], (3,)], ints(1, 2, 3)),
    (0.1, floats(0.1)),
    (np.float16(0.5), floats(0.5)),
    ([1, 2.5, float("inf")], floats(1, 2.5, float("inf"))),
    ("é", strings("é".encode())),
    (np.array(["a", "bc"]), strings(b"a", b"bc")),
    (bytearray(b"a\0"), strings(b"a\0")),
    (b"", strings(b"")),
    (("a", "byte"), strings(b"a", b"byte")),
    ([], NO_KIND),
    (np.empty(0, int), ints()),
    (np.empty(0, object), strings()),
]


@pytest.mark.parametrize(("value", "stored"), STORED, ids=range(len(STORED)))
def test_a_value_types_itself(value, stored):
    payload = example({"k": stored})
    assert tfr.encode_example({"k": value, "absent": None}) == payload
    assert by_batch({"k": [value]}) == framed(payload)
    assert by_batch({"k": [value, None, value]}) == framed(payload, example({}), payload)


INT, R = tfr.FixedLenFeature([], "int64"), tfr.RaggedFeature
REFUSED = [
    (2**63, None, "does not fit int64"),
    ([0, -(2**63) - 1], None, "does not fit int64"),
    (np.array([2**63], np.uint64), None, "does not fit int64"),
    (np.uint64(2**63), tfr.FixedLenFeature([], "uint64"), "does not fit int64"),
    (1e39, None, "too large for float32"),
    (1e6, tfr.FixedLenFeature([], "float16"), "too large for float16"),
    ([123456789, 0.5], None, "int 123456789 among floats"),
    ((b"rose", "byte"), None, "tfrecord package"),
    ((b"rose", "byte"), tfr.RaggedFeature(bytes), "tfrecord package"),
    (([b"a", b"b"], "byte"), None, "tfrecord package"),
    ((3, "int"), None, "tfrecord package"),
    ((np.ones(2), "float"), None, "tfrecord package"),
    (1j, None, "complex"),
    ({"a": 1}, None, "a/b"),
    ([1, "a"], None, "mixes"),
    ([1, None], None, "None inside"),
    ("\ud800", None, "Unicode"),
    (np.timedelta64(1, "ns"), None, "timedelta64"),
    (np.array([1], "datetime64[ns]"), None, "datetime64"),
    (np.ma.array([1, 2], mask=[0, 1]), None, "masked"),
    (1.5, INT, "integer"),
    ("1", INT, "stores int64"),
    ([1, 2], INT, "2 values"),
    (None, INT, "missing"),
    (256, tfr.FixedLenFeature([], "uint8"), "uint8"),
    (b"\xff", tfr.FixedLenFeature([], str), "UTF-8"),
    ([1, 2, 3], tfr.FixedLenSequenceFeature([2], "int64"), "rows of 2"),
    ([1, 2], R("int64", partitions=[R.RowLengths("p")]), "nested"),
    ([[1], []], R("int64", partitions=[R.ValueRowIds("p")]), "empty row"),
    (tfr.Sparse([[3]], [1], [4]), tfr.SparseFeature("i", "v", "int64", 3), "outside"),
    (tfr.Sparse([[2]], [1], [3]), tfr.VarLenFeature("int64"), "gaps"),
    (tfr.Sparse([[1], [0]], [1, 2], [2]), tfr.VarLenFeature("int64"), "gaps"),
    (2**53 + 1, tfr.RawFeature([], "float64"), "exactly"),
    ([2**53 + 1, 0.5], None, "a key of their own"),
    ([300], tfr.RawFeature([1], "uint8"), "exactly"),
    (b"abc", tfr.RawFeature([-1], "uint16"), "3 bytes"),
    (b"abc", tfr.RawFeature(["n"], "uint8"), "'n' must tell"),
    (np.zeros((3, 2)), tfr.RawFeature([2, 3], "float64"), "shape"),
    ([1, 2], tfr.TensorFeature("int32", [3]), "shape"),
    ([1], tfr.TensorFeature("string"), "tensor"),
    (np.ma.array([1, 2], mask=[0, 1]), tfr.TensorFeature(), "masked"),
    (b"no tensor", tfr.TensorFeature("int32"), "tensor"),
    ("cat.png", tfr.ImageFeature(), "path"),
    (np.ones((2, 2, 5), np.uint8), tfr.ImageFeature(), "shape"),
    (np.full((2, 2), 0.5), tfr.ImageFeature(), "pixels"),
]


@pytest.mark.parametrize(("value", "feature", "reason"), REFUSED, ids=range(len(REFUSED)))
def test_a_refused_value_writes_nothing_and_the_writer_goes_on(value, feature, reason):
    file = io.BytesIO()
    with tfr.Writer(file, feature and {"k": feature}) as writer:
        with pytest.raises(tfr.SchemaError, match=f"'k'.*{reason}") as by_row:
            writer.write({"a": 1, "k": value})
        with pytest.raises(tfr.SchemaError, match=f"record 0: 'k'.*{reason}") as in_batch:
            writer.write_batch({"a": [1], "k": [value]})
        writer.write(b"next")
    assert by_row.value.key == in_batch.value.key == "k"
    assert file.getvalue() == framed(b"next")


@pytest.mark.parametrize(
    ("columns", "sequences", "message"),
    [
        ({"k": [1, None, 2**63]}, None, "record 2: 'k'"),
        ({"k": [1, [], b"a"]}, None, "record 2: 'k' holds strings in some rows"),
        ({}, {"k": [[1, 2], None, [], [3, 1j]]}, "record 3: 'k'"),
        ({"a": [1], "k": [1, 2]}, None, "'k' has 2 rows, but 'a' has 1"),
        ({"k": [b"a", (b"b", "byte")]}, None, "record 1: 'k'.*tfrecord package"),
        ({"k": ([b"a"], "byte")}, None, "'k'.*tfrecord package"),
        ({}, {"k": [([b"a"], "byte")]}, "'k'.*tfrecord package"),
        ({"k": [None, 0.5, 1e39]}, None, "record 2: 'k'.*too large"),
        ({"k": "text"}, None, "not a column"),
        ({3: [1]}, None, "a key is a str"),
        ({1, 2}, None, "dict of columns"),
        ({"k:length": [3]}, {"k": np.zeros((1, 2))}, "lengths do not fit"),
        ({"k": tfr.Sparse([[0, 1]], [5], [1, 2])}, None, "gaps"),
    ],
)
def test_a_refused_batch_says_where(columns, sequences, message):
    with pytest.raises(tfr.SchemaError, match=message):
        by_batch(columns, None, sequences)


def test_an_int_among_floats_is_never_rounded_under_an_int_dtype():
    data = by_batch({"k": [2**53 + 1, 1.0]}, {"k": INT})
    assert load(data)["k"].tolist() == [2**53 + 1, 1]


def test_values_never_move_to_another_record_to_fill_a_uniform_row():
    schema = {"k": R("int64", partitions=[R.RowLengths("p"), R.UniformRowLength(2)])}
    rows = tfr.Ragged(tfr.Ragged([1, 2, 3, 4], [0, 3, 4]), [0, 1, 2])
    column = tfr.Ragged(rows, [0, 1, 2])
    for given in column, column.to_list():
        with pytest.raises(tfr.SchemaError, match=r"record 0: 'k' has 3 values where .* take 2"):
            by_batch({"k": given}, schema)


def test_a_column_of_nulls_leaves_a_shared_key_to_the_other_feature():
    schema = dict.fromkeys("ab", R("int64", partitions=[R.RowLengths("p")]))
    row = {"a": [[1, 2], [3]], "b": None}
    assert by_batch([row], schema) == by_rows([row], schema)


def test_two_features_may_share_a_key_only_if_they_agree():
    schema = {key: R("int64", partitions=[R.RowLengths("n")]) for key in "ab"}
    stored = example({"a": ints(1), "b": ints(2), "n": ints(1)})
    assert by_batch({"a": [[[1]]], "b": [[[2]]]}, schema) == framed(stored)
    with pytest.raises(tfr.SchemaError, match="'n' would be written twice"):
        by_batch({"a": [[[1]]], "b": [[[2, 3]]]}, schema)
    with pytest.raises(tfr.SchemaError, match="'n' would be written twice"):
        by_rows([{"a": [[1]], "n": 2}], schema)


def test_messages_and_bytes_are_written_as_they_are():
    payload = example({"k": ints(1)})
    rows = [tfr.proto.Example.FromString(payload), b"", memoryview(b"any")]
    assert by_rows(rows) == framed(payload, b"", b"any")
    with pytest.raises(tfr.SchemaError, match="not a str"):
        by_rows(["text"])


WITH_NULLS = framed(
    example({"f": floats(0.5), "i": ints(2**62 + 1), "l": ints(1, 2), "s": strings(b"a")}),
    example({}),
)
COLUMNS = {"f": [0.5, None], "i": [2**62 + 1, None], "l": [[1, 2], None], "s": ["a", None]}


@pytest.mark.parametrize("text", ["object", "string", "category"])
def test_data_frames(text):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(COLUMNS | {"i": pd.array(COLUMNS["i"], "Int64")}, index=[9, 9])
    assert by_batch(frame.astype({"s": text})) == WITH_NULLS
    assert tfr.encode_example({"k": pd.NA}) == example({})
    with pytest.raises(tfr.SchemaError, match="'when'"):
        by_batch(pd.DataFrame({"when": pd.to_datetime(["2020-01-01"])}))


def test_a_named_index_is_data():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"id": [7, 8], "city": ["a", "b"], "x": [0.5, 1.5]})
    for indexed in frame.set_index("id", drop=False), frame.groupby(["id", "city"]).mean():
        assert by_batch(indexed) == by_batch(frame)


def test_arrow_tables():
    pa = pytest.importorskip("pyarrow")
    table = pa.table(COLUMNS)
    assert by_batch(table) == by_batch(table.to_batches()[0]) == WITH_NULLS
    assert by_batch(pa.concat_tables([table] * 3).slice(2, 4)) == WITH_NULLS * 2
    assert by_batch(COLUMNS | {"s": table["s"].dictionary_encode()}) == WITH_NULLS
    nested = pa.table({"a": [{"b": 1}], "s": [[[1], [2, 3]]]})
    assert by_batch(nested) == framed(example({"a/b": ints(1)}, {"s": steps(ints(1), ints(2, 3))}))
    cubes, schema = np.arange(12).reshape(2, 2, 3), {"k": tfr.TensorFeature()}
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(cubes)
    assert by_batch({"k": tensors}, schema) == by_batch({"k": cubes}, schema)


def test_a_null_inside_an_arrow_list_is_refused_also_by_way_of_pandas():
    pa, pd = pytest.importorskip("pyarrow"), pytest.importorskip("pandas")
    assert by_batch(pa.table(COLUMNS).to_pandas(types_mapper=pd.ArrowDtype)) == WITH_NULLS
    table = pa.table({"k": [[1, None]]})
    for each in table, table.to_pandas(types_mapper=pd.ArrowDtype):
        with pytest.raises(tfr.SchemaError, match="'k' has a null inside"):
            by_batch(each)


def test_a_batch_of_tensors_from_a_loader_is_written_back(tmp_path):
    pytest.importorskip("torch")
    schema = {"k": tfr.VarLenFeature("int64"), "r": R("int64"), "s": tfr.VarLenFeature(bytes)}
    data = by_batch({"k": [[], [1, 2]], "r": [[3], []], "s": [[b"a"], []]}, schema)
    (tmp_path / "data").write_bytes(data)
    (batch,) = tfr.torch.TFRecordLoader(tmp_path / "data", schema, batch_size=2)
    assert by_batch(batch, schema) == data


def test_the_null_of_pandas_in_a_plain_column_leaves_the_key_out():
    pd = pytest.importorskip("pandas")
    columns = {key: [first, pd.NA] for key, (first, _) in COLUMNS.items()}
    assert by_batch(columns) == by_batch(columns | {"s": np.array(columns["s"])}) == WITH_NULLS


def test_a_null_inside_one_value_does_not_turn_its_ints_into_floats():
    pa, pd = pytest.importorskip("pyarrow"), pytest.importorskip("pandas")
    for value in pa.array([1, None]), pd.Series([1, None], dtype="Int64"), [1, pd.NA]:
        with pytest.raises(tfr.SchemaError, match="'k' has None inside a list"):
            tfr.encode_example({"k": value})
    assert tfr.encode_example({"k": pd.Series([np.nan])}) == tfr.encode_example({"k": np.nan})


@pytest.mark.parametrize(
    ("feature", "remedy"),
    [
        (INT, "give it a default_value"),
        (tfr.FixedLenSequenceFeature([], "int64"), "pass allow_missing=True"),
        (tfr.ImageFeature(), "pass sequence=True"),
    ],
)
def test_a_missing_key_gets_advice_that_its_feature_can_take(feature, remedy):
    with pytest.raises(tfr.SchemaError, match=f"absent, {remedy}"):
        by_rows([{"other": 1}], {"k": feature})
    with pytest.raises(tfr.SchemaError, match=f"absent, {remedy}"):
        by_batch({"other": [1]}, {"k": feature})


def test_an_error_in_a_sparse_or_ragged_column_names_its_row():
    sparse = tfr.Sparse([[2, 0], [0, 1]], [300, 1], [3, 2])
    with pytest.raises(tfr.SchemaError, match="record 2: 'k' holds 300"):
        by_batch({"k": sparse}, {"k": tfr.SparseFeature("i", "v", "int8", 2)})
    pairs = R("int64", partitions=[R.UniformRowLength(2), R.RowLengths("n")])
    with pytest.raises(tfr.SchemaError, match="record 1: 'k' has rows of other lengths"):
        by_batch({"k": [[[[1], [2]]], [[[3]]]]}, {"k": pairs})
