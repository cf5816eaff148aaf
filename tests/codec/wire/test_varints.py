"""Each method of decoding and encoding varints, against an encoder written in plain Python."""

from random import Random
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.buffers import (
    RANDOMS,
    numbers,
    scattered,
    spy_on,
)
from support.wire import example, ints, varint

import tfrecord_lite as tfr
from tfrecord_lite.codec.wire import varints
from tfrecord_lite.codec.wire.fields import NonCanonicalError


def assert_decodes(runs, width=1):
    encoded = {number: varint(number, width) for number in set().union(*runs)}
    buffer, spans = scattered([b"".join(map(encoded.get, run)) for run in runs])
    values, counts = varints.decode_runs(buffer, spans)
    assert values.dtype == np.int64 and values.tolist() == [n for run in runs for n in run]
    assert counts.tolist() == list(map(len, runs))


BITS = [7, 8, 14, 15, 16, 17, 21, 28, 29, 35, 49, 56, 57, 63, 64]


@pytest.mark.parametrize("bits", BITS)
def test_single_varints(bits):
    with spy_on(varints, "copy_spans") as general:
        assert_decodes([[], *([number] for number in numbers(Random(bits), bits, 200)), []])
    assert not general.called


@given(RANDOMS, st.sampled_from(BITS), st.sampled_from([1, 1, 2, 5, 10]), st.data())
def test_varint_runs(random, bits, width, data):
    counts = data.draw(st.lists(st.sampled_from([0, 1, 2, 3, 11, 127, 128]), max_size=20))
    with mock.patch.object(varints, "_PIECE_BYTES", data.draw(st.sampled_from([16, 61, 1 << 15]))):
        assert_decodes([numbers(random, bits, count) for count in counts], width)


@pytest.mark.parametrize("width", [1, 3, 10])
def test_a_few_wide_numbers_among_many_narrow_ones(width):
    random = Random(width)
    edges = [sign * 2**bits + step for bits in BITS[:-2] for sign in (-1, 1) for step in (-1, 0, 1)]
    many = random.choices(range(300), k=15_000) + edges + numbers(random, 64, 50)
    random.shuffle(many)
    assert_decodes([many, [-1]], width)
    assert_decodes([[number] for number in many], width)


@pytest.mark.parametrize("largest", [2**16 - 1, 2**16, 2**21, -1])
def test_mostly_small_numbers_take_the_narrow_path_up_to_16_bits(largest):
    with spy_on(varints, "_decode_at") as general:
        assert_decodes([[1] * 20 + [127, 128, 2**14 - 1, 2**14], [], [largest, 0, largest]])
    assert general.called == (largest != 2**16 - 1)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint64"])
@pytest.mark.parametrize("count", [1, 40], ids=["short", "long"])
def test_a_narrow_dtype_is_right_or_refused(dtype, count):
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    schema = {"x": tfr.RaggedFeature(dtype)}
    for number in {low - 1, low, 1, high, high + 1} - {2**64 - 1, 2**64}:
        rows = [[1] * count, [], [0] * (count - 1) + [number]]
        payloads = [example({"x": ints(*row)}) for row in rows]
        with mock.patch.object(varints, "_PIECE_BYTES", 16):
            if low <= number <= high:
                found = tfr.parse_example(payloads, schema)["x"]
                assert (found.dtype, found.to_list()) == (dtype, rows)
            else:
                with pytest.raises(tfr.SchemaError, match=f"record 2: 'x' holds {number}, which"):
                    tfr.parse_example(payloads, schema)


@given(RANDOMS, st.sampled_from([5, 9, 10]), st.sampled_from([16, 61, 1 << 15]))
def test_wide_varints_that_protobuf_may_decode(random, width, piece_bytes):
    runs = [numbers(random, 64, random.choice([0, 1, 3, 300])) for _ in range(6)]
    with mock.patch.multiple(varints, _PIECE_BYTES=piece_bytes, _MIN_PROTOBUF_BYTES=0):
        assert_decodes(runs, width)
        with pytest.raises(NonCanonicalError):
            varints.decode_runs(*scattered([varint(-1) * 9, b"\x80" * 25 + varint(-1)]))


@pytest.mark.parametrize("last", [5, 300], ids=["a cast", "one wider value"])
def test_runs_of_equal_size(last):
    assert_decodes([[1] * 20, [127] * 20, [0] * (20 - len(varint(last))) + [last]])


@pytest.mark.parametrize("bits", [14, 28, 35, 64])
def test_a_varint_across_the_end_of_a_piece(bits):
    wide = -1 if bits == 64 else 2**bits - 1
    with mock.patch.object(varints, "_PIECE_BYTES", 600):
        for other in (1, 300, 2**20, -5):  # Few varints go on, or most do.
            for before in range(590, 602):
                run = [other] * 50 + [1] * (before - 50 * len(varint(other)))
                assert_decodes([run, [wide], [], [2, wide]][: 2 + before % 3])


@pytest.mark.parametrize(
    "flaw", [b"\x80", b"\x01\xff", b"\x80" * 10 + b"\x01", b"\x80" * 40 + b"\0"]
)
def test_cut_and_overlong_varints_are_refused(flaw):
    buffer, spans = scattered([b"\x01", flaw, b"\x02"])
    with pytest.raises(NonCanonicalError) as raised:
        varints.decode_runs(buffer, spans)
    assert all(spans.starts[1] - 1 <= p < spans.ends[1] for p in raised.value.positions)


@given(RANDOMS, st.sampled_from([7, 8, 14, 15, 17, 18, 19]), st.sampled_from([16, 17, 200]))
def test_small_numbers_of_one_record_are_encoded_by_table_lookup(random, bits, count):
    values = [*numbers(random, bits, count - 2), 0, 2**bits - 1]
    assert tfr.encode_example({"v": np.array(values)}) == example({"v": ints(*values)})
