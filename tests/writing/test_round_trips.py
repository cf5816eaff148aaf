"""What is written reads back equal, protobuf agrees, and rows and batches give the same bytes."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from support.wire import unframed
from support.written import by_batch, by_rows, load, plain

import tfrecord_lite as tfr
from tfrecord_lite import proto

INTS = st.integers(-(2**63), 2**63 - 1) | st.integers(0, 300)
FLOATS = st.floats(width=32, allow_nan=False)
STRINGS = st.binary(max_size=4) | st.sampled_from([b"a\0", b"x" * 127, b"y" * 17000])
KINDS = st.sampled_from([INTS, st.integers(0, 127), FLOATS, STRINGS])
KEYS = st.text(max_size=3) | st.just("k" * 200)


def lists_of(items):
    return st.lists(items, max_size=3) | st.lists(items, max_size=3).map(lambda few: few * 15)


def as_feature(values):
    names = {int: "int64_list", float: "float_list", bytes: "bytes_list"}
    return proto.Feature(**{names[type(values[0])]: {"value": values}} if values else {})


@st.composite
def tables(draw, count, has_steps):
    kinds = draw(st.dictionaries(KEYS, KINDS, min_size=1, max_size=3))
    cells = {key: lists_of(kind) for key, kind in kinds.items()}
    if has_steps:
        cells = {key: lists_of(st.lists(kind, max_size=2)) for key, kind in kinds.items()}
    return {key: [draw(st.none() | cell) for _ in range(count)] for key, cell in cells.items()}


def rows_of(columns):
    return [
        {key: value for key, value in zip(columns, values, strict=True) if value is not None}
        for values in zip(*columns.values(), strict=True)
    ]


@given(st.integers(1, 5).flatmap(lambda count: tables(count, False)))
def test_examples(columns):
    rows = rows_of(columns)
    data = by_rows(rows)
    assert by_batch(columns) == data
    assert plain(list(tfr.read(io.BytesIO(data)))) == rows
    for payload, row in zip(unframed(data), rows, strict=True):
        features = proto.Features(feature={key: as_feature(each) for key, each in row.items()})
        assert proto.Example.FromString(payload) == proto.Example(features=features)
        assert len(payload) == proto.Example(features=features).ByteSize()
        assert tfr.encode_example(dict(reversed(row.items()))) == payload


@given(
    st.integers(1, 4).flatmap(lambda count: st.tuples(tables(count, False), tables(count, True)))
)
def test_sequence_examples(groups):
    context, sequences = groups[0], {f"steps/{key}": each for key, each in groups[1].items()}
    rows, lists = rows_of(context), rows_of(sequences)
    data = by_rows(rows, None, lists)
    assert by_batch(context, None, sequences) == data
    records = zip(unframed(data), tfr.read(io.BytesIO(data)), rows, lists, strict=True)
    for payload, record, row, steps in records:
        assert plain(record) == row | steps
        message = proto.SequenceExample.FromString(payload)
        assert dict(message.context.feature) == {key: as_feature(row[key]) for key in row}
        found = {key: each.feature[:] for key, each in message.feature_lists.feature_list.items()}
        assert found == {key: list(map(as_feature, each)) for key, each in steps.items()}
        assert tfr.encode_sequence_example(row, steps) == payload


def test_a_long_key_that_no_row_has():
    assert by_batch({"k" * 200: [None]}) == by_rows([{}])


NUMBER_DTYPES = st.sampled_from(["?", "i1", "u2", ">i4", "i8", "f2", ">f4", "f4"])


@given(arrays(NUMBER_DTYPES, array_shapes(min_side=0)))
def test_arrays_and_their_views(array):
    array = np.nan_to_num(array).T[::-1]
    data = by_batch({"a": array})
    assert by_rows([{"a": row} for row in array]) == by_batch({"a": list(array)}) == data
    found = [record["a"].tolist() for record in tfr.read(io.BytesIO(data))]
    assert found == [row.reshape(-1).tolist() for row in array]
    if array.ndim > 1:
        steps = [{"a": row} for row in array]
        assert by_rows([{}] * len(array), None, steps) == by_batch({}, None, {"a": array})


def some(items, **sizes):
    return st.lists(items, **({"max_size": 3} | sizes))


def exactly(count, items):
    return st.lists(items, min_size=count, max_size=count)


def pixels(dtype, shape):
    return arrays(dtype, shape, elements=st.integers(0, 100))


R = tfr.RaggedFeature
ANY_2D = array_shapes(min_dims=2, max_dims=2, min_side=0, max_side=3)
ROWS = some(some(INTS))
# Each feature, with values that read back as they were written.
ANYWHERE = [
    (tfr.FixedLenSequenceFeature([], "string"), some(STRINGS)),
    (tfr.FixedLenSequenceFeature([2], "float32", default_value=7), some(exactly(2, FLOATS))),
    (tfr.FixedLenSequenceFeature([], "bool"), some(st.booleans())),
]
PER_LIST = [
    (R("int64"), some(INTS)),
    (R(str, "other"), some(st.text(max_size=3))),
    *[(R("int64", "v", [cls("p")]), ROWS) for cls in (R.RowLengths, R.RowSplits, R.RowStarts)],
    (R("int64", partitions=[R.RowLimits("p")]), ROWS),
    (R("int64", partitions=[R.ValueRowIds("p")]), ROWS.filter(lambda rows: not rows or rows[-1])),
    (R("int64", partitions=[R.RowSplits("p"), R.RowStarts("q")]), some(ROWS)),
    (R("int64", partitions=[R.UniformRowLength(2)]), some(exactly(2, INTS))),
    (R("int64", "v", [R.UniformRowLength(2), R.RowLimits("p")]), some(exactly(2, some(INTS)))),
    (R("int64", "v", [R.RowLengths("p"), R.UniformRowLength(2)]), some(some(exactly(2, INTS)))),
    (tfr.RawFeature([], "uint64"), st.integers(0, 2**64 - 1)),
    (tfr.RawFeature([2, 3], ">u2"), pixels("u2", (2, 3))),
    (tfr.RawFeature([-1], "complex64", compression="zlib"), pixels("c8", st.integers(0, 3))),
    (tfr.RawFeature([2], "int16", sequence=True), some(pixels("i2", 2))),
    (tfr.TensorFeature(), pixels("f8", array_shapes(min_dims=0, min_side=0, max_side=2))),
    (tfr.TensorFeature("string", []), STRINGS),
    (tfr.TensorFeature(str, [2]), exactly(2, st.text(max_size=2))),
    (tfr.TensorFeature("float16", [-1, -1], sequence=True), some(pixels("f2", ANY_2D))),
    (tfr.ImageFeature(), pixels("u1", st.tuples(st.integers(1, 3), st.just(2), st.integers(1, 4)))),
    (tfr.ImageFeature("L", (2, 3), dtype="uint16"), arrays("u2", (2, 3, 1))),
    (tfr.ImageFeature("CMYK", (1, 2)), arrays("u1", (1, 2, 4))),
    (tfr.ImageFeature(size=(2, 2), sequence=True), some(pixels("u1", (2, 2, 3)))),
]
IN_CONTEXT = [
    (tfr.FixedLenFeature([], "int64"), INTS),
    (tfr.FixedLenFeature([], "uint8"), st.integers(0, 255)),
    (tfr.FixedLenFeature([], "float64"), FLOATS),
    (tfr.FixedLenFeature([], str), st.text(max_size=3)),
    (tfr.FixedLenFeature([0], "float32"), st.just([])),
    (tfr.FixedLenFeature([2, 1], "string"), exactly(2, exactly(1, STRINGS))),
    (tfr.RawFeature("shape", "float64"), pixels("f8", array_shapes(min_dims=0, min_side=0))),
    (tfr.RawFeature(["h", "w"], "bool"), arrays(bool, ANY_2D)),
]
SCHEMAS = [
    *[({"k": each}, values) for each, values in ANYWHERE + PER_LIST + IN_CONTEXT],
    *[(tfr.Schema({}, {"k": each}), values) for each, values in ANYWHERE],
    *[(tfr.Schema({}, {"k": each}), some(values)) for each, values in PER_LIST],
    (tfr.Schema({}, {"k": tfr.RawFeature(["n"], "int8")}), some(pixels("i1", 2))),
]


def assert_taken_back(data, schema):
    assert by_batch(load(data, schema), schema) == data
    assert by_rows(list(tfr.read(io.BytesIO(data), schema)), schema) == data


@pytest.mark.parametrize(("schema", "values"), SCHEMAS, ids=range(len(SCHEMAS)))
@settings(max_examples=max(1, settings().max_examples // 5))
@given(data=st.data())
def test_every_feature(schema, values, data):
    column = data.draw(some(values, min_size=1))
    written = by_rows([{"k": value} for value in column], schema)
    assert by_batch({"k": column}, schema) == written
    assert [plain(record["k"]) for record in tfr.read(io.BytesIO(written), schema)] == plain(column)
    assert_taken_back(written, schema)
    assert by_batch(load(b"", schema), schema) == b""


@given(some(some(STRINGS), min_size=1), some(some(INTS, min_size=1)))
def test_var_len(column, steps):
    schema = tfr.Schema({"k": tfr.VarLenFeature("string")}, {"s": tfr.VarLenFeature("int64")})
    data = by_rows([{"k": value, "s": steps} for value in column], schema)
    assert plain(list(tfr.read(io.BytesIO(data)))) == [{"k": each, "s": steps} for each in column]
    assert_taken_back(data, schema)


@given(arrays("i8", (3, 2, 4), elements=st.integers(0, 2)))
def test_sparse(dense):
    schema = {"k": tfr.SparseFeature(["i", "j"], "v", "int64", [2, 4])}
    sparse = tfr.Sparse(np.argwhere(dense), dense[dense != 0], dense.shape)
    data = by_batch({"k": sparse}, schema)
    assert load(data, schema)["k"].to_dense().tolist() == dense.tolist()
    assert_taken_back(data, schema)


def test_a_batch_of_many_pieces():
    rng = np.random.default_rng(0)
    columns = {
        "ids": [rng.integers(-5, 2**40, n) if n % 7 else None for n in range(700)],
        "blob": [rng.bytes(10 * n) for n in range(700)],
    }
    steps = {"steps": [rng.random((n % 40, 30), np.float32) for n in range(700)]}
    assert by_batch(columns, None, steps) == by_rows(rows_of(columns), None, rows_of(steps))


@given(st.lists(st.integers(0, 2**18), min_size=17, max_size=40))
def test_token_ids_are_encoded_as_by_protobuf(ids):
    message = proto.Example(features=proto.Features(feature={"k": as_feature(ids)}))
    assert tfr.encode_example({"k": np.array(ids)}) == message.SerializeToString()
