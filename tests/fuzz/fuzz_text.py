"""The small text formats. An input is a byte that picks one, and its text."""

import io
import re
import warnings

import tfrecord_lite as tfr
from tfrecord_lite.records.index import read_bounds
from tfrecord_lite.storage.files import object_file


def check(data):
    if data:
        (check_schema if data[0] % 2 else check_index)(data[1:])


def check_index(text):
    bounds = read_bounds(object_file(io.BytesIO(text)))
    expected = expected_bounds(text)
    if bounds is not None:
        assert bounds.tolist() == expected
    elif re.fullmatch(rb"(\d{1,20} \d{1,20}\r?\n)+", text):  # Any other layout may be passed over.
        assert expected is None


def expected_bounds(text):
    words = text.split()
    if len(words) % 2 or not all(word.isdigit() for word in words):
        return None
    bounds = [0]
    for start, size in zip(map(int, words[::2]), map(int, words[1::2]), strict=True):
        if start != bounds[-1] or not 16 <= size < 2**32:
            return None
        bounds.append(start + size)
    return bounds


def check_schema(text):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # NumPy's, for old dtype names.
            schema = tfr.Schema.from_json(text)
    except tfr.SchemaError:
        return
    assert tfr.Schema.from_json(schema.to_json()).to_json() == schema.to_json()
    compile(repr(schema), "repr", "eval")


def seeds():
    partitions = [tfr.RaggedFeature.RowLengths("n"), tfr.RaggedFeature.UniformRowLength(2)]
    features = [
        tfr.FixedLenFeature([2], "float32", [0.5, float("nan")]),
        tfr.FixedLenFeature([], "string", b"\xff"),
        tfr.FixedLenFeature([1, 1], "uint8", 3),
        tfr.VarLenFeature(str),
        tfr.FixedLenSequenceFeature([3], "int64", True, -1),
        tfr.RaggedFeature("int32", "v", partitions),
        tfr.SparseFeature(["x", "y"], "v", "float32", [4, 5]),
        tfr.RawFeature(["h", -1], "uint16"),
        tfr.TensorFeature("float64", [-1, 2], sequence=True),
        tfr.ImageFeature("RGB", (8, 8)),
    ]
    schemas = [tfr.Schema({"a": feature}) for feature in features]
    schemas.append(tfr.Schema({}, {"a": features[4]}))
    indexes = [b"0 20\n20 16\n36 4000\n", b"0 16\r\n16 4294967295\r\n", b"0\t17\n\n17 16"]
    return [b"\0" + index for index in indexes] + [
        b"\1" + re.sub(r"\s", "", schema.to_json()).encode() for schema in schemas
    ]
