"""Features, casts, the forms of a Schema, and the containers for uneven rows."""

import dataclasses
import io
import pickle
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
from support.wire import NO_KIND, example, floats, framed, ints, steps, strings

import tfrecord_lite as tfr
from tfrecord_lite import FixedLenFeature, FixedLenSequenceFeature, Ragged, RaggedFeature

EVERYTHING = tfr.Schema(
    {
        "label": FixedLenFeature([], "int32", -1),
        "type": FixedLenFeature([2], "string", [b"\xff\0", "é"]),
        "text": FixedLenFeature([], str, "it's"),
        "score": FixedLenFeature([3], "float32", [np.nan, -np.inf, 0.5]),
        "tags": tfr.VarLenFeature(bytes),
        "padded": FixedLenSequenceFeature([2], "bool", True, 1),
        "nested": RaggedFeature(
            "float16",
            "values",
            [RaggedFeature.RowLengths("lengths"), RaggedFeature.UniformRowLength(2)],
            "int64",
        ),
        "sparse": tfr.SparseFeature(["x", "y"], "v", "float64", [4, 5], already_sorted=True),
        "raw": tfr.RawFeature(["height", -1, 3], ">u2", sequence=True),
        "tensor": tfr.TensorFeature("complex64", []),
        "image": tfr.ImageFeature("L", (4, 6), dtype="uint16"),
    },
    {"steps": FixedLenSequenceFeature([], "int64"), "frames": tfr.ImageFeature()},
)


def column(feature, *stored):
    return tfr.parse_example([example({"a": each}) for each in stored], {"a": feature})["a"]


def test_a_schema_survives_json_repr_and_pickle():
    assert tfr.Schema.from_json(EVERYTHING.to_json()) == EVERYTHING
    assert eval(repr(EVERYTHING), dict(vars(tfr))) == EVERYTHING
    assert pickle.loads(pickle.dumps(EVERYTHING)) == EVERYTHING != tfr.Schema(EVERYTHING.features)


def test_a_schema_is_a_mapping_over_features_and_feature_lists():
    label, tokens = FixedLenFeature([], "int64"), RaggedFeature("int64")
    schema = tfr.Schema({"a": label, "both": label}, {"both": tokens, "b": tokens})
    assert isinstance(schema, Mapping) and len(schema) == 3
    assert list(schema.items()) == [("a", label), ("both", label), ("b", tokens)]
    assert "b" in schema and schema.get("c") is None
    assert schema != dict(schema) and dict(schema) != schema


def test_an_empty_schema_is_true():
    assert tfr.Schema() and len(tfr.Schema()) == 0


def test_feature_lists_are_not_flattened_into_features():
    schema = tfr.Schema({}, {"s": RaggedFeature("int64")})
    with pytest.raises(tfr.SchemaError, match="dict of features"):
        tfr.Schema(schema)
    with pytest.raises(tfr.SchemaError, match="dict of features"):
        tfr.parse_sequence_example([example({}, {"s": steps(ints(1))})], schema)


def test_version_1_json_stays_readable():
    schema = tfr.Schema.from_json((Path(__file__).parent / "schema-v1.json").read_bytes())
    assert schema == EVERYTHING and list(schema) == list(EVERYTHING)
    assert schema["type"].default_value.tolist() == [b"\xff\0", "é".encode()]


def test_version_2_json_stays_readable_and_is_written_only_where_it_is_needed():
    jpeg = tfr.ImageFeature(format="jpeg", quality=80)
    frames = RaggedFeature("string", partitions=[RaggedFeature.RowLengths("n")], element=jpeg)
    schema = tfr.Schema({"photo": jpeg, "frames": frames})
    assert tfr.Schema.from_json((Path(__file__).parent / "schema-v2.json").read_bytes()) == schema
    assert '"version": 2' in tfr.Schema({}, {"frames": frames}).to_json()
    assert '"version": 1' in EVERYTHING.to_json()


@pytest.mark.parametrize("name", ["images-8e7f4ae.pickle", "images-5e6d267.pickle"])
def test_pickles_from_before_images_had_a_format(name):
    schema = pickle.loads((Path(__file__).parent / name).read_bytes())
    assert schema == tfr.Schema({"photo": tfr.ImageFeature("L", (2, 3))})
    assert (schema["photo"].resample, schema["photo"].format) == (None, "png")
    assert tfr.Schema.from_json(schema.to_json()) == schema
    chosen = tfr.ImageFeature(resample="bilinear")
    assert pickle.loads(pickle.dumps(chosen)).resample == "bilinear"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not the JSON"),
        ("[]", "not the JSON"),
        ('{"version": 3}', "Upgrade"),
        ('{"version": 1, "featurs": {}}', "featurs"),
        ('{"version": 1, "features": {"a": 3}}', "cannot be 3"),
        ('{"version": 1, "features": {"a": {"type": "RagedFeature"}}}', "mean 'RaggedFeature'"),
        ('{"version": 1, "features": {"a": {"type": "VarLenFeature"}}}', "dtype"),
    ],
)
def test_bad_json(text, message):
    with pytest.raises(tfr.SchemaError, match=message):
        tfr.Schema.from_json(text)


@pytest.mark.parametrize(
    "code",
    [
        "FixedLenFeature([-1], 'int64')",
        "FixedLenFeature([None], 'int64')",
        "FixedLenFeature([], 'S5')",
        "FixedLenFeature([], None)",
        "FixedLenFeature([], 'complex64')",
        "FixedLenFeature([], 'uint8', 256)",
        "FixedLenFeature([], 'int64', 0.5)",
        "FixedLenFeature([], 'string', 0)",
        "FixedLenFeature([3], 'int64', [1, 2])",
        "RaggedFeature('int64', partitions=['lengths'])",
        "RaggedFeature('int64', row_splits_dtype='int8')",
        "SparseFeature(['x', 'y'], 'v', 'int64', 3)",
        "RawFeature([-1, -1], 'uint8')",
        "Schema({}, {'a': FixedLenFeature([], 'int64')})",
        "Schema({b'a': VarLenFeature('int64')})",
        "Ragged([1, 2], [0, 3])",
        "Ragged([1, 2], [0, 2, 1, 2])",
        "Sparse([[0, 0]], [1, 2], [2, 2])",
    ],
)
def test_bad_arguments(code):
    with pytest.raises(tfr.SchemaError):
        eval(code, dict(vars(tfr)))


def test_features_cannot_change():
    for name in ("shape", "default_value"):
        with pytest.raises(AttributeError):
            setattr(FixedLenFeature([], "int64"), name, 1)


def test_spellings_of_a_dtype():
    class TensorFlowType:
        name = "string"

    for spellings in [("int32", np.int32, np.dtype("int32")), ("string", bytes, TensorFlowType())]:
        assert len({tfr.VarLenFeature(dtype) for dtype in spellings}) == 1


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "int32", "uint32", "uint64"])
def test_integer_casts_check_the_range(dtype):
    low, high = (0, 1) if dtype == "bool" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    high = min(high, 2**63 - 1)
    found = column(FixedLenFeature([2], dtype), ints(low, high))
    assert (found.dtype, found.tolist()) == (dtype, [[low, high]])
    for outside in (low - 1, high + 1):
        with pytest.raises(tfr.SchemaError, match=f"does not fit {dtype}") as raised:
            column(RaggedFeature(dtype), ints(0, 0, 0), ints(), ints(0, outside))
        assert (raised.value.record, raised.value.key) == (2, "a")


def test_float_casts():
    assert column(FixedLenFeature([], "float64"), floats(0.1)).tolist() == [float(np.float32(0.1))]
    half = column(FixedLenFeature([2], "float16", np.inf), floats(0.5, np.inf), NO_KIND)
    assert (half.dtype, half.tolist()) == ("float16", [[0.5, np.inf], [np.inf, np.inf]])
    with pytest.raises(tfr.SchemaError, match="not a value of dtype float16"):
        FixedLenFeature([], "float16", 1e6)


def test_text():
    assert column(FixedLenFeature([], str), strings("é\0".encode())).tolist() == ["é\0"]
    padded = column(FixedLenSequenceFeature([], str, True), strings(b"a"), strings())
    assert padded.tolist() == [["a"], [""]]
    with pytest.raises(tfr.SchemaError, match="not UTF-8") as raised:
        column(RaggedFeature(str), strings(b"a", b"b"), strings(b"\xff"))
    assert raised.value.record == 1


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (floats(1), "holds float32 values, not int64"),
        (ints(1, 2), r"has 2 values, but the shape \[\] takes 1"),
        (NO_KIND, "has no kind"),
    ],
)
def test_a_misfit_is_explained(stored, message):
    with pytest.raises(tfr.SchemaError, match=message) as raised:
        column(FixedLenFeature([], "int64"), ints(1), stored)
    assert (raised.value.path, raised.value.record, raised.value.key) == (None, 1, "a")


def test_raw_features():
    data = np.arange(6, dtype=">u2").tobytes()
    fixed = column(tfr.RawFeature([2, 3], ">u2"), strings(data))
    assert fixed.dtype.isnative and fixed.tolist() == [[[0, 1, 2], [3, 4, 5]]]
    payload = example({"a": strings(data), "rows": ints(3), "shape": ints(3, 2)})
    for shape in ([-1, 2], ["rows", -1], "shape"):
        found = tfr.parse_example([payload] * 2, {"a": tfr.RawFeature(shape, ">u2")})["a"]
        assert (found.shape, found[1].tolist()) == ((2,), [[0, 1], [2, 3], [4, 5]])
    with pytest.raises(tfr.SchemaError, match="12 bytes"):
        column(tfr.RawFeature([5], "uint8"), strings(data))


EPISODES = [
    example({"n": ints(1), "s": strings(b"a"), "v": ints(7, 8)}, {"q": steps(ints(1), ints(2))}),
    example({"n": ints(2), "s": strings(b"b")}, {"q": steps(ints(3))}),
]
CONTEXT = {
    "n": FixedLenFeature([], "int16"),
    "s": FixedLenFeature([], bytes),
    "v": tfr.VarLenFeature("int64"),
}
SEQUENCES = {"q": FixedLenSequenceFeature([], "int64", default_value=-1)}


def test_a_padded_key_brings_its_length_and_a_record_has_no_padding():
    schema = tfr.Schema(CONTEXT, SEQUENCES)
    batch = tfr.load(io.BytesIO(framed(*EPISODES)), schema)
    assert list(batch) == ["n", "s", "v", "q", "q:length"]
    assert (batch["q"].tolist(), batch["q:length"].tolist()) == ([[1, 2], [3, -1]], [2, 1])
    first, second = tfr.read(io.BytesIO(framed(*EPISODES)), schema)
    assert list(second) == ["n", "s", "v", "q"] and second["q"].tolist() == [3]
    assert (type(second["n"]), type(second["s"])) == (np.int16, bytes)
    assert (first["v"].indices.tolist(), first["v"].to_dense().tolist()) == ([[0], [1]], [7, 8])


def test_single_payloads():
    context, sequences = tfr.parse_single_sequence_example(EPISODES[1], CONTEXT, SEQUENCES)
    assert (context["n"], context["s"], sequences["q"].tolist()) == (2, b"b", [3])
    assert tfr.parse_single_example(bytearray(EPISODES[0]), CONTEXT)["n"].shape == ()
    assert tfr.parse_example(np.array(EPISODES, object), CONTEXT)["n"].tolist() == [1, 2]
    for wrong in (np.array(EPISODES), ["text"]):
        with pytest.raises(TypeError, match="bytes"):
            tfr.parse_example(wrong, CONTEXT)


def test_a_feature_list_asked_for_as_a_feature():
    with pytest.raises(tfr.SchemaError, match="among the sequences"):
        tfr.parse_example(EPISODES, {"q": FixedLenFeature([], "int64")})


def test_columns_that_would_collide():
    for name in ("q", "q:length"):
        with pytest.raises(tfr.SchemaError, match=f"two columns would be named '{name}'"):
            tfr.load(io.BytesIO(), tfr.Schema({name: CONTEXT["v"]}, SEQUENCES))
    with pytest.raises(tfr.SchemaError, match="two columns"):
        tfr.parse_example(EPISODES, tfr.Schema({"q": CONTEXT["v"]}, SEQUENCES))


ROWS = [[[1], [2, 3]], [], [[], [4], [5]]]
NESTED = Ragged(Ragged([1, 2, 3, 4, 5], [0, 1, 3, 3, 4, 5]), [0, 2, 2, 5])


@pytest.mark.parametrize(
    "index",
    [slice(1, None), slice(2, 1), slice(None, None, -1), [2, 0, 2], [], [True, False, True]],
)
def test_ragged_selection(index):
    assert NESTED[index].to_list() == [ROWS[row] for row in np.arange(3)[index]]


def test_ragged_rows():
    assert (len(NESTED), NESTED.lengths.tolist(), NESTED[-1][1].tolist()) == (3, [2, 0, 3], [4])
    assert [row.to_list() for row in NESTED] == pickle.loads(pickle.dumps(NESTED)).to_list() == ROWS
    with pytest.raises(IndexError):
        NESTED[3]


def test_dense_forms():
    assert NESTED[:2].to_dense(-1).tolist() == [[[1, -1], [2, 3]], [[-1, -1], [-1, -1]]]
    long = Ragged(np.ones(900), [0, 600, 900]).to_dense()
    assert long.tolist() == [[1] * 600, [1] * 300 + [0] * 300]
    texts = Ragged([b"a\0"], [0, 1, 1])
    assert (texts.to_dense().tolist(), texts.to_dense("?")[1, 0]) == ([[b"a\0"], [b""]], b"?")
    assert tfr.Sparse([[1, 0]], [5], [2, 2]).to_dense(9).tolist() == [[9, 9], [5, 9]]
    with pytest.raises(tfr.SchemaError, match="not a value of dtype"):
        NESTED.to_dense(np.nan)


def test_one_argument_can_be_replaced():
    image = dataclasses.replace(tfr.ImageFeature("RGB", (4, 6), sequence=True), backend="opencv")
    assert image == tfr.ImageFeature("RGB", (4, 6), sequence=True, backend="opencv")
    rows = [tfr.RaggedFeature.UniformRowLength(2)]
    ragged = dataclasses.replace(tfr.RaggedFeature("int64", partitions=rows), dtype="int32")
    assert ragged == tfr.RaggedFeature("int32", partitions=rows)
