"""The fast paths for simple Features and uniform steps, against the general path."""

from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.buffers import RANDOMS, bodies_of, contents, numbers, scattered, tricky_bytes
from support.wire import field, flipped, floats, ints, strings

from tfrecord_lite.codec.decode.lists import (
    decode_if_simple,
    decode_if_uniform,
    decode_lists,
    read_kinds,
)
from tfrecord_lite.schema.dtypes import Kind


def feature_of(kind, random, size):
    """A Feature whose run or string has about so many bytes, and its values."""
    if kind == Kind.BYTES:
        values = [tricky_bytes(random, size)]
        return strings(*values), values
    if kind == Kind.FLOAT:
        values = [random.randrange(-99, 99) / 4 for _ in range(size // 4)]
        return floats(*values), values
    values = numbers(random, 64, 1) if size == 10 else [random.randrange(128) for _ in range(size)]
    return ints(*values), values


def assert_simple(kind, pairs):
    buffer, spans = scattered([feature for feature, _ in pairs])
    keys = next(count for count in (3, 2, 1) if not len(pairs) % count)
    lists = decode_if_simple(buffer, kind, spans, keys)
    kinds, bodies = read_kinds(buffer, spans)
    assert lists.kinds.tolist() == kinds.tolist()
    for values, counts in (lists.values, lists.counts), decode_lists(buffer, kind, bodies):
        found = contents(buffer, values) if kind == Kind.BYTES else values.tolist()
        assert found == [value for _, own in pairs for value in own]
        assert counts.tolist() == [len(own) for _, own in pairs]


KINDS = pytest.mark.parametrize("kind", [Kind.BYTES, Kind.FLOAT, Kind.INT], ids=lambda k: k.name)


@KINDS
@given(RANDOMS, st.lists(st.integers(0, 12) | st.integers(120, 132), min_size=1, max_size=8))
def test_simple_features(kind, random, sizes):
    empties = [(b"", []), (field(kind), [])]
    pairs = [feature_of(kind, random, size) for size in sizes] + empties[: random.randint(0, 2)]
    random.shuffle(pairs)
    assert_simple(kind, pairs)


@KINDS
def test_simple_features_end_near_16_kb(kind):
    random = Random(0)
    assert_simple(kind, [feature_of(kind, random, size) for size in (15_996, 4, 15_999)])
    for size in (16_000, 16_380, 16_384):
        buffer, spans = scattered([feature_of(kind, random, size)[0]])
        assert decode_if_simple(buffer, kind, spans) is None


@pytest.mark.parametrize(
    ("kind", "feature"),
    [
        (Kind.INT, floats(1)),
        (Kind.INT, field(3, b"\x08\x01")),
        (Kind.INT, field(3, field(1, b"\x01"), field(1, b"\x02"))),
        (Kind.INT, field(3, field(1, b"\x01"), width=2)),
        (Kind.INT, ints(1) + ints(2)),
        (Kind.BYTES, strings(b"a", b"b")),
        (Kind.FLOAT, b"\x12"),
    ],
)
def test_other_features_are_not_simple(kind, feature):
    buffer, spans = scattered([field(kind), feature])
    assert decode_if_simple(buffer, kind, spans) is None


def steps_of(groups):
    return bodies_of([[feature for feature, _ in group] for group in groups])


@KINDS
@given(RANDOMS, st.sampled_from([4, 8, *range(116, 133), 15_996]), st.data())
def test_uniform_steps(kind, random, size, data):
    counts = [*data.draw(st.lists(st.integers(0, 3), max_size=4)), 2]
    groups = [[feature_of(kind, random, size) for _ in range(count)] for count in counts]
    buffer, bodies = steps_of(groups)
    lists, step_counts = decode_if_uniform(buffer, kind, bodies)
    steps = [values for group in groups for _, values in group]
    found = contents(buffer, lists.values) if kind == Kind.BYTES else lists.values.tolist()
    assert found == [value for values in steps for value in values]
    assert lists.counts.tolist() == list(map(len, steps))
    assert step_counts.tolist() == counts and set(lists.kinds.tolist()) == {kind}


@KINDS
@pytest.mark.parametrize("size", [8, 124, 200])
def test_steps_that_differ_in_any_byte_of_their_header_are_not_uniform(kind, size):
    feature, _ = feature_of(kind, Random(0), size)
    step = field(1, feature)
    for place in range(3):
        for position in range(len(step) - size):
            body = step * place + flipped(step, position) + step * (2 - place)
            buffer, bodies = scattered([step * 2, body])
            assert decode_if_uniform(buffer, kind, bodies) is None
