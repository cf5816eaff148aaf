"""Random messages read as protobuf reads them, however they are spelt and cut into blocks."""

import gzip
import io
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from google.protobuf.internal import api_implementation
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st
from support.messages import Trickle, by_protobuf, datasets, exact, nested
from support.wire import NO_KIND, entry, example, field, floats, framed, ints, steps, strings

import tfrecord_lite as tfr
from tfrecord_lite.codec.decode import protobuf_fallback
from tfrecord_lite.proto import SequenceExample
from tfrecord_lite.records import decoding
from tfrecord_lite.records.blocks import BlockSizer

# The bytes of a block, the bytes of a read, and whether the file is compressed.
CUTS = st.tuples(
    st.sampled_from([16, 100, 3000, 1 << 20]), st.sampled_from([7, 5000]), st.booleans()
)


@contextmanager
def cut_file(payloads, cut):
    block_bytes, read_bytes, is_compressed = cut
    data = framed(*payloads)
    with (
        mock.patch.object(BlockSizer, "bytes_to_read", lambda self: block_bytes),
        mock.patch.object(decoding, "BLOCK_BYTES", block_bytes),
    ):
        data = gzip.compress(data, 1) if is_compressed else data
        yield Trickle(data, max(read_bytes, len(data) // 200))


def ragged_schema(features, sequences):
    groups = (features, sequences)
    return tfr.Schema(*({k: tfr.RaggedFeature(dtype) for k, dtype in g.items()} for g in groups))


def column(payloads, key):
    return [nested(by_protobuf(payload).get(key, [])) for payload in payloads]


def test_small_blocks_are_really_small():
    payloads = [example({"a": ints(number)}) for number in range(20)]
    with (
        cut_file(payloads, (16, 7, False)) as file,
        mock.patch(
            "tfrecord_lite.codec.decode.schemaless.decode_with_fallback",
            wraps=protobuf_fallback.decode_with_fallback,
        ) as spy,
    ):
        assert len(list(tfr.read(file))) == 20
    assert spy.call_count >= 10


@given(datasets(), CUTS)
def test_with_no_schema(dataset, cut):
    with cut_file(dataset[0], cut) as file:
        assert exact(list(tfr.read(file))) == exact(list(map(by_protobuf, dataset[0])))


@given(datasets(), CUTS, st.integers(1, 9))
def test_batches_under_a_schema(dataset, cut, batch_size):
    payloads, features, sequences = dataset
    schema = ragged_schema(features, sequences)
    with cut_file(payloads, cut) as file:
        batches = list(tfr.read_batches(file, schema, batch_size=batch_size))
    for key, dtype in (features | sequences).items():
        assert [row for batch in batches for row in batch[key].to_list()] == column(payloads, key)
        assert {len(batch[key]) for batch in batches[:-1]} <= {batch_size}
        assert {batch[key].dtype.name for batch in batches} == {dtype.replace("string", "object")}


@given(datasets(), CUTS)
def test_inferred_columns(dataset, cut):
    payloads = dataset[0]
    with cut_file(payloads, cut) as file:
        loaded = tfr.load(file)
    assert loaded.keys() == {key for payload in payloads for key in by_protobuf(payload)}
    for key, values in loaded.items():
        is_scalar = isinstance(values, np.ndarray) and values.ndim == 1
        assert nested(values[:, None] if is_scalar else values) == column(payloads, key)


@given(datasets())
def test_sparse_and_padded_columns(dataset):
    payloads, features, _ = dataset
    sparse = tfr.parse_example(payloads, {k: tfr.VarLenFeature(d) for k, d in features.items()})
    schema = {
        k: tfr.FixedLenSequenceFeature([], d, allow_missing=True) for k, d in features.items()
    }
    padded = tfr.parse_example(payloads, schema)
    for key, dtype in features.items():
        rows, fill = column(payloads, key), b"" if dtype == "string" else 0
        dense = [row + [fill] * (max(map(len, rows)) - len(row)) for row in rows]
        assert padded[key].tolist() == sparse[key].to_dense().tolist() == dense
        assert sparse[key].values.tolist() == [value for row in rows for value in row]


@given(datasets())
def test_the_other_packages_functions(dataset):
    payloads, features, _ = dataset
    expected = [
        {
            key: value
            for key, value in by_protobuf(payload).items()
            if key in features and len(value)
        }
        for payload in payloads
    ]
    assert exact(list(tfr.tf_record_iterator(io.BytesIO(framed(*payloads))))) == exact(expected)
    assert exact(list(map(tfr.decode_example, payloads))) == exact(expected)


@pytest.mark.skipif(api_implementation.Type() != "upb", reason="the oracle is protobuf's upb")
@given(datasets(), st.randoms(use_true_random=True))
def test_a_changed_payload_is_read_as_protobuf_does_or_refused(dataset, random):
    valid = example({"a": ints(1)})
    for _ in range(8):
        changed = bytearray(random.choice(dataset[0]) or valid)
        place = random.randrange(min(len(changed), random.choice([40, 4000])))
        changed[place : place + random.randint(0, 2)] = random.randbytes(random.randint(0, 1))
        payload = bytes(changed)
        records = tfr.read(io.BytesIO(framed(valid, payload, valid)))
        assert exact(next(records)) == exact(by_protobuf(valid))
        try:
            found = next(records)
        except tfr.TFRecordError as error:
            assert error.record == 1 and not is_plain_example(payload)
        else:
            assert exact(found) == exact(by_protobuf(payload))


def is_plain_example(payload):
    """Whether protobuf parses it and knows all its fields."""
    try:
        message = SequenceExample.FromString(payload)
    except DecodeError:
        return False
    keys = [*message.context.feature, *message.feature_lists.feature_list]
    if not all(isinstance(key, str) for key in keys):  # Protobuf 4.22 does not check them.
        return False
    size = message.ByteSize()
    message.DiscardUnknownFields()
    return message.ByteSize() == size


def test_ordinary_variety_stays_vectorized():
    features = {"i": ints(1, -1), "f": floats(), "s": strings(b"a", b""), "n": NO_KIND}
    payloads = [
        example(features, {"q": steps(ints(1), NO_KIND, ints())}),
        example(dict(reversed(features.items()))),
        example({"f": floats(1.5)}, {"q": steps()}),
        b"",
    ]
    schema = ragged_schema({"i": "int64", "f": "float32", "s": bytes, "n": str}, {"q": "int64"})
    with mock.patch.object(
        protobuf_fallback, "parse", side_effect=AssertionError("went to protobuf")
    ):
        records = list(tfr.read(io.BytesIO(framed(*payloads))))
        assert tfr.parse_example(payloads, schema)["q"].to_list() == column(payloads, "q")
    assert exact(records) == exact(list(map(by_protobuf, payloads)))


def test_only_the_unusual_record_is_rewritten():
    unpacked = field(1, entry("a", field(3, b"\x08\x05\x08\x06")))
    payloads = [example({"a": ints(1)})] * 5 + [unpacked] + [example({"a": ints(2)})] * 5
    with mock.patch.object(protobuf_fallback, "parse", wraps=protobuf_fallback.parse) as spy:
        found = tfr.parse_example(payloads, {"a": tfr.RaggedFeature("int64")})
    assert found["a"].to_list() == [[1]] * 5 + [[5, 6]] + [[2]] * 5
    assert [call.args[0] for call in spy.call_args_list] == [unpacked]


def test_an_entry_that_crashes_protobuf_4_21_is_refused():
    payload = bytes.fromhex(
        "0a170a050a016212000a8c80000a0162120712000a030a01787a020a000a8d000a0b0a016112061a040a0201"
        "0212140a120a818000737a0b0a880012060a040000803f"
    )
    with pytest.raises(tfr.CorruptRecordError):
        tfr.parse_single_sequence_example(payload, {}, {"s": tfr.RaggedFeature("float32")})


@pytest.mark.parametrize("map_number", [1, 2], ids=["features", "feature lists"])
@pytest.mark.parametrize("unknown", [b"\x18\x01", field(3, b"abc")], ids=["varint", "bytes"])
def test_a_map_entry_with_an_unknown_field_is_refused(map_number, unknown):
    """Protobuf 4.21 crashes on these, which is why the package requires a later one."""
    value = ints(1) if map_number == 1 else steps(ints(1))
    entries = field(1, field(1, b"a"), field(2, value)), field(1, field(1, b"b"), unknown)
    with pytest.raises(tfr.CorruptRecordError, match="beside its key and value"):
        tfr.parse_single_sequence_example(
            field(map_number, *entries), {}, {"a": tfr.RaggedFeature("int64")}
        )


VALID = example({"a": ints(1)})


@pytest.mark.parametrize(
    "payload",
    [b"Lorem ipsum", b"\x4c\x0c" + VALID[2:], VALID + b"\0", VALID + b"\0\0", VALID + b"\x7c"],
    ids=["text", "a stray end of a group", "a zero", "two zeros", "the end of a group at the end"],
)
@pytest.mark.filterwarnings("error")
def test_what_the_cpp_backend_only_warns_of_is_refused(payload):
    schema = {"a": tfr.FixedLenFeature([], "int64", 0)}
    for read in (
        lambda: tfr.decode_example(payload),
        lambda: tfr.parse_single_example(payload, schema),
        lambda: tfr.load(io.BytesIO(framed(VALID, payload)), schema),
        lambda: list(tfr.read(io.BytesIO(framed(VALID, payload)), SequenceExample)),
    ):
        with pytest.raises(tfr.CorruptRecordError, match="does not parse"):
            read()
