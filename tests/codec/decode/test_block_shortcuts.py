"""What a large block may skip, against protobuf: the scan of a shared layout, and unwanted keys."""

from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.wire import example, floats, ints, steps, strings

import tfrecord_lite as tfr
from tfrecord_lite.codec.decode import table
from tfrecord_lite.codec.decode.table import KeyIndex
from tfrecord_lite.proto import SequenceExample

RANDOMS = st.randoms(use_true_random=True)
KEYS = ["", "a", "b", "ab", "bb", "a long key, then a", "a long key, then b", "b long key, then a"]


def assert_parsed_as_by_protobuf(payloads, keys):
    ragged = tfr.RaggedFeature("int64")
    context, lists, _ = tfr.parse_sequence_example(
        payloads, dict.fromkeys(keys, ragged), {"s": ragged}
    )
    messages = list(map(SequenceExample.FromString, payloads))
    for key in keys:
        expected = [message.context.feature[key].int64_list.value[:] for message in messages]
        assert context[key].to_list() == expected
    assert lists["s"].to_list() == [
        [step.int64_list.value[:] for step in message.feature_lists.feature_list["s"].feature]
        for message in messages
    ]


@given(RANDOMS)
def test_records_of_one_length_with_one_that_may_differ(random):
    keys = random.sample(KEYS, random.randint(1, 4))

    def record(keys, sizes, list_key="s"):
        features = {
            key: ints(*random.choices(range(128), k=size))
            for key, size in zip(keys, sizes, strict=True)
        }
        return example(features, {list_key: steps(ints(random.randrange(128)))})

    sizes = random.choices(range(1, 4), k=len(keys))
    payloads = [record(keys, sizes) for _ in range(20)]
    renamed = [random.choice([other for other in KEYS if len(other) == len(key)]) for key in keys]
    odd = [
        record(keys[::-1], sizes),
        record(keys, sizes[::-1]),
        record(renamed, sizes),
        record(keys, sizes, "t"),
    ]
    payloads[random.randrange(20)] = random.choice(odd)
    with mock.patch.object(table, "_MIN_RECORDS_FOR_LAYOUT_CHECK", 2):
        assert_parsed_as_by_protobuf(payloads, KEYS)


def test_a_shared_layout_is_scanned_once_and_errors_still_name_their_record():
    payloads = [example({"a": floats(i), "b": strings(b"%03d" % i)}) for i in range(600)]
    schema = {"a": tfr.FixedLenFeature([], "float32"), "b": tfr.FixedLenFeature([], str)}
    with mock.patch.object(table, "scan", wraps=table.scan) as whole:
        assert tfr.parse_example(payloads, schema)["a"].tolist() == list(range(600))
    assert [len(call.args[1]) for call in whole.call_args_list] == [1]
    payloads[555] = example({"a": ints(1, 2, 3, 4), "b": strings(b"555")})
    with pytest.raises(tfr.SchemaError, match="record 555: 'a' holds int64"):
        tfr.parse_example(payloads, schema)


@given(RANDOMS, st.integers(1, 30))
def test_entries_are_scanned_in_slices(random, entries_per_slice):
    def record():
        keys = random.sample(KEYS, random.choice([0, 0, 1, 5, 8]))
        lists = {"s": steps(ints(random.randrange(999)))} if random.random() < 0.5 else {}
        return example({key: ints(random.randrange(999)) for key in keys}, lists)

    with mock.patch.object(table, "_SLICE_ENTRIES", entries_per_slice):
        assert_parsed_as_by_protobuf([record() for _ in range(17)], random.sample(KEYS, 4))


@given(RANDOMS)
def test_a_few_keys_among_many(random):
    def record():
        keys = random.sample(KEYS, 7) + [
            f"{random.randrange(99)}{random.choice(KEYS)}" for _ in range(9)
        ]
        return example({key: ints(random.randrange(999)) for key in keys}, {})

    with mock.patch.object(
        KeyIndex, "candidates", autospec=True, side_effect=KeyIndex.candidates
    ) as candidates:
        assert_parsed_as_by_protobuf([record() for _ in range(9)], random.sample(KEYS, 2))
    assert candidates.called
