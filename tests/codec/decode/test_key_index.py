"""The hash table of wanted keys, against a dict."""

from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.buffers import RANDOMS, scattered
from support.wire import flipped

from tfrecord_lite.codec.decode.table import KeyIndex


def assert_looks_up(wanted, probes):
    index, places = KeyIndex(wanted), {key: place for place, key in enumerate(wanted)}
    found = index.lookup(*scattered(probes))
    assert found.tolist() == [places.get(probe, len(wanted)) for probe in probes]
    return index


def near_misses(key):
    return [
        key,
        key + b"\0",
        key[:-1],
        key + b"x" * 70,
        *(flipped(key, p) for p in range(len(key))),
    ]


@given(RANDOMS, st.lists(st.sampled_from([0, 1, 7, 8, 9, 31, 32, 33, 64, 65, 200]), max_size=9))
def test_key_lookup(random, sizes):
    wanted = list(dict.fromkeys(bytes(random.choices(b"\0a", k=size)) for size in sizes))
    assert_looks_up(wanted, [b"", *(probe for key in wanted for probe in near_misses(key)), b"a"])


@pytest.mark.parametrize("prefix", [b"", b"a/long/common/prefix/that/fills/several/words/"])
def test_keys_that_share_a_slot(prefix):
    keys = [prefix + b"%x" % Random(number).getrandbits(40) for number in range(6000)]
    assert assert_looks_up(keys[:3000], keys[::-1])._is_shared.any()


def test_the_few_keys_of_an_ordinary_schema_get_a_slot_each():
    for seed in range(100):
        keys = [b"%x" % Random(20 * seed + number).getrandbits(60) for number in range(20)]
        assert not KeyIndex(keys)._is_shared.any()
