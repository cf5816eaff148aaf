"""Each method of finding repeated items, against the positions that the items were put at."""

from itertools import accumulate
from random import Random
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.buffers import (
    LARGE_SIZES,
    RANDOMS,
    SIZES,
    bodies_of,
    contents,
    scattered,
    spy_on,
    tricky_bytes,
)
from support.wire import field

from tfrecord_lite.codec.wire import fields
from tfrecord_lite.codec.wire.fields import NonCanonicalError


def tag_positions(groups, bodies):
    return [
        position
        for group, start in zip(groups, bodies.starts.tolist(), strict=True)
        for position in list(accumulate((len(field(1, i)) for i in group), initial=start))[:-1]
    ]


def assert_splits(groups):
    buffer, bodies = bodies_of(groups)
    items, counts = fields.split_items(buffer, bodies)
    assert counts.tolist() == list(map(len, groups))
    assert contents(buffer, items) == [item for group in groups for item in group]


@st.composite
def item_groups(draw, make=tricky_bytes):
    random = draw(RANDOMS)
    sizes = draw(st.lists(st.sampled_from(SIZES), min_size=1, max_size=3))
    counts = draw(st.lists(st.sampled_from([0, 1, 2, 3, 40]), min_size=1, max_size=12))
    groups = [[make(random, random.choice(sizes)) for _ in range(count)] for count in counts]
    return [*groups, [make(random, draw(st.sampled_from(sizes + LARGE_SIZES)))]]


@given(item_groups())
def test_split_items(groups):
    assert_splits(groups)


def assert_found(found, groups, bodies):
    assert found.positions.tolist() == tag_positions(groups, bodies)
    assert found.counts.tolist() == list(map(len, groups))


@given(item_groups())
def test_walking(groups):
    buffer, bodies = bodies_of(groups)
    assert_found(fields._by_walking(buffer, bodies), groups, bodies)


@pytest.mark.parametrize("min_cursors", [1, 3, 64])
@given(item_groups())
def test_hopping(min_cursors, groups):
    buffer, bodies = bodies_of(groups)
    with mock.patch.object(fields, "_MIN_CURSORS", min_cursors):
        assert_found(fields._by_hopping(buffer, bodies), groups, bodies)


@given(item_groups())
def test_searching_is_right_or_gives_up(groups):
    buffer, bodies = bodies_of(groups)
    if found := fields._by_searching(buffer, bodies):
        assert_found(found, groups, bodies)


@given(item_groups(lambda random, size: bytes(random.choices(b"abc", k=size))))
def test_searching_finds_words(groups):
    buffer, bodies = bodies_of(groups)
    assert_found(fields._by_searching(buffer, bodies), groups, bodies)


def test_strings_that_look_like_lists_are_walked():
    groups = [[field(1, b"v") * (20 + n % 7) for n in range(200)]] * 2
    assert fields._by_searching(*bodies_of(groups)) is None
    assert_splits(groups)


def test_a_few_items_that_hold_long_lists_are_not_searched():
    with spy_on(fields, "_by_searching") as searching:
        assert_splits([[field(1, b"v") * 9000, b"label"]] * 2)
    assert not searching.called


def test_a_long_item_among_short_ones_is_hopped_over():
    assert_splits([[b"v" * (200 if n == at else n % 5) for n in range(90)] for at in range(100)])


@pytest.mark.parametrize("size", SIZES + LARGE_SIZES)
def test_equal_items_are_found_by_stride(size):
    random = Random(size)
    with spy_on(fields, "find_items") as general:
        assert_splits([[tricky_bytes(random, size) for _ in range(n)] for n in (3, 0, 1, 5)])
    assert not general.called


def test_a_stride_that_only_adds_up_is_not_trusted():
    assert_splits([[b"abcd", b"x", b"y", b"abcd"], [b"abcd", b"abcd"]])


@pytest.mark.parametrize(
    ("method", "counts"),
    [
        ("_by_hopping", [4] * 400),
        ("_by_walking", [4] * 400 + [300]),  # For the rest of the last body.
        ("_by_searching", [4] * 400 + [3000]),
        ("_by_searching", [3000, 2000]),
        ("_by_walking", [5, 3]),
    ],
)
def test_each_method_is_chosen_for_some_shape(method, counts):
    random = Random(0)
    with spy_on(fields, method) as spy:
        assert_splits([[b"v" * random.randrange(9) for _ in range(count)] for count in counts])
    assert spy.called


@pytest.mark.parametrize("counts", [[4] * 400, [40] * 99, [3000, 2000], [5, 3], [1, 1]], ids=len)
@pytest.mark.parametrize("flaw", [b"\n\x05ab", b"\x12\x01a", b"\n", b"\n\xff\xff\xff\xff\xff\x01"])
def test_every_method_refuses_a_flawed_body(counts, flaw):
    bodies = [b"".join(field(1, b"v" * (n % 7)) for n in range(count)) for count in counts]
    bodies[1] += flaw
    buffer, spans = scattered(bodies)
    with pytest.raises(NonCanonicalError) as raised:
        fields.split_items(buffer, spans)
    assert all(spans.starts[1] - 1 <= p < spans.ends[1] for p in raised.value.positions)


@pytest.mark.parametrize("size", [8, 200])
def test_equal_items_but_for_one_tag_are_refused(size):
    item = field(1, bytes(size))
    with pytest.raises(NonCanonicalError):
        fields.split_items(*scattered([item * 2, item + field(2, bytes(size)) + item]))
