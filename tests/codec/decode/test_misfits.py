"""What would read as infinite or empty is an error, through every way of reading."""

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.duration_pb2 import Duration
from google.protobuf.struct_pb2 import ListValue
from support.wire import example, field, floats, framed, ints, steps, strings

import tfrecord_lite as tfr
from tfrecord_lite.proto import Example

READERS = {
    "load": tfr.load,
    "read": lambda path, schema: list(tfr.read(path, schema)),
    "getitem": lambda path, schema: tfr.Dataset(path, schema)[1],
}
every_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


def write(folder, *payloads):
    (folder / "records").write_bytes(framed(*payloads))
    return folder / "records"


@every_reader
@pytest.mark.parametrize("padding", [0, 300_000], ids=["small", "large"])
@pytest.mark.parametrize(
    "feature",
    [
        tfr.FixedLenFeature([], "float16"),
        tfr.FixedLenSequenceFeature([], "float16"),
        tfr.RaggedFeature("float16"),
        tfr.VarLenFeature("float16"),
        tfr.SparseFeature("i", "x", "float16", 1),
    ],
    ids=lambda feature: type(feature).__name__,
)
def test_a_float_beyond_float16(tmp_path, read, feature, padding):
    others = {"i": ints(0), "padding": strings(bytes(padding))}
    path = write(tmp_path, *(example({"x": floats(x)} | others) for x in (1, -1e6)))
    with pytest.raises(tfr.SchemaError, match=r"record 1: 'x' holds -1.*Read it as float32"):
        read(path, {"x": feature})


@every_reader
@pytest.mark.parametrize("count", [1, 1000], ids=["short", "long"])
def test_a_step_beyond_float16(tmp_path, read, count):
    path = write(tmp_path, *(example({}, {"x": steps(*[floats(x)] * count)}) for x in (1, 65520)))
    with pytest.raises(tfr.SchemaError, match="record 1: 'x' holds 65520"):
        read(path, tfr.Schema({}, {"x": tfr.FixedLenSequenceFeature([], "float16")}))


def test_floats_that_float16_can_hold_are_rounded():
    payload = example({"x": floats(65519, 1e-10, float("-inf"))})
    found = tfr.parse_single_example(payload, {"x": tfr.RaggedFeature("float16")})["x"]
    assert found.tolist() == [65504, 0, float("-inf")]


OPTIONAL = [
    tfr.RawFeature([4], "uint8", sequence=True),
    tfr.RaggedFeature(bytes),
    tfr.VarLenFeature(bytes),
    tfr.FixedLenSequenceFeature([], bytes, allow_missing=True),
]


@every_reader
@pytest.mark.parametrize("feature", [*OPTIONAL, tfr.FixedLenFeature([], bytes, b"")], ids=repr)
def test_a_feature_list_named_as_a_feature(tmp_path, read, feature):
    path = write(tmp_path, example({}), example({}, {"rgb": steps(strings(b"abcd"))}))
    with pytest.raises(tfr.SchemaError, match=r"record 1: .*'rgb' is a feature list here"):
        read(path, {"rgb": feature})


@every_reader
@pytest.mark.parametrize("feature", OPTIONAL, ids=repr)
def test_a_feature_named_as_a_feature_list(tmp_path, read, feature):
    path = write(tmp_path, example({}), example({"rgb": strings(b"abcd")}))
    with pytest.raises(tfr.SchemaError, match=r"record 1: .*'rgb' is a feature here"):
        read(path, tfr.Schema({}, {"rgb": feature}))


def test_parsing_gives_what_tensorflow_does_for_the_features_that_it_has():
    payload = example({}, {"rgb": steps(strings(b"abcd"))})
    assert len(tfr.parse_single_example(payload, {"rgb": tfr.RaggedFeature(bytes)})["rgb"]) == 0
    with pytest.raises(tfr.SchemaError, match="'rgb' is a feature list here"):
        tfr.parse_single_example(payload, {"rgb": OPTIONAL[0]})


def test_a_key_of_both_maps_may_be_absent_from_one(tmp_path):
    path = write(tmp_path, example({"k": ints(1)}), example({}, {"k": steps(ints(2))}))
    schema = tfr.Schema({"k": tfr.RaggedFeature("int64")}, {"s": tfr.RaggedFeature("int64", "k")})
    dataset = tfr.Dataset(path, schema)
    assert dataset[:]["k"].to_list() == [[1], []] and dataset[1]["s"].to_list() == [[2]]
    assert len(dataset.filter(lambda batch: batch["k"].lengths > 0, "k")) == 1


@pytest.mark.parametrize("reader", ["read", "getitem"])
@pytest.mark.parametrize(
    ("message_class", "payload"),
    [
        (Duration, example({"id": ints(1)})),
        (ListValue, example({"id": ints(1)})),
        (FileDescriptorSet, field(1, b"\xf8\x07\x01")),
        (Example, Duration(seconds=3).SerializeToString()),
    ],
)
def test_another_message_class(tmp_path, reader, message_class, payload):
    with pytest.raises(tfr.SchemaError, match=r"record 1: .*only fields that it lacks"):
        READERS[reader](write(tmp_path, b"", payload), message_class)


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "seed": 0}], ids=["joined", "shuffled"])
@pytest.mark.parametrize("own", [Duration(seconds=3), ListValue(values=[{"number_value": 1}])])
def test_one_small_file_of_another_message_class(tmp_path, own, options):
    for number in range(9):
        payload = example({"id": ints(1)}) if number == 6 else own.SerializeToString()
        (tmp_path / f"{number}.tfrecord").write_bytes(framed(payload, payload))
    with pytest.raises(tfr.SchemaError, match=r"6\.tfrecord.*only fields that it lacks"):
        list(tfr.read(tmp_path, type(own), **options))


def test_a_newer_message_keeps_the_fields_that_its_class_lacks(tmp_path):
    payload = Duration(seconds=3).SerializeToString() + field(9, b"new")
    (message,) = tfr.read(write(tmp_path, payload), Duration)
    assert message.seconds == 3 and message.SerializeToString() == payload
