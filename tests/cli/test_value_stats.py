"""The means, deviations and counts that `inspect` gives, however records fall into blocks."""

import statistics
from collections import Counter

import numpy as np
import pytest
from support.wire import example, floats, ints, steps, strings

from tfrecord_lite.cli.inspect import _describe_examples
from tfrecord_lite.codec.decode.schemaless import SchemalessDecoder
from tfrecord_lite.codec.wire.spans import pack


def measure(payloads, per_block=7, group="features"):
    """The statistics of the key "x", over blocks of this many records."""
    starts = range(0, len(payloads), per_block)
    blocks = (SchemalessDecoder().decode(*pack(payloads[at : at + per_block])) for at in starts)
    return _describe_examples(blocks)[group]["x"]


@pytest.mark.parametrize("per_block", [1, 7, 100])
@pytest.mark.parametrize(
    "numbers",
    [
        [1_700_000_000_000_000_000 + n % 5 for n in range(40)],
        [-(2**63) + n for n in range(40)],
        [2**63 - 1, -(2**63), 5, 2**62],
        [float(np.float32(1e7 + n % 3)) for n in range(40)],
        [float(np.float32(sign * 3e38)) for sign in (1, 1, -1, 1)],
        [float(np.float32(0.1))] * 40,
    ],
)
def test_mean_and_std_agree_with_exact_arithmetic(numbers, per_block):
    encode = floats if isinstance(numbers[0], float) else ints
    found = measure([example({"x": encode(number)}) for number in numbers], per_block)
    assert found["mean"] == pytest.approx(statistics.mean(numbers), rel=1e-12, abs=0)
    assert found["std"] == pytest.approx(statistics.pstdev(numbers), rel=1e-9, abs=0)


@pytest.mark.filterwarnings("error")
def test_vectors_are_measured_by_position_without_nan_and_infinity():
    random = np.random.default_rng(0)
    rows = random.normal([0, 100, -5, 0], [1, 10, 0.1, 1], (50, 4)).astype(np.float32)
    rows[:8, 0], rows[20, 1], rows[30, 1], rows[:, 3] = np.nan, np.inf, -np.inf, np.nan
    found = measure([example({"x": floats(*row)}) for row in rows])
    expected = np.ma.masked_invalid(rows.astype(np.float64))
    assert (found["nan"], found["infinite"]) == (58, 2)
    means = np.array(found["mean_by_position"], float)
    np.testing.assert_allclose(means, expected.mean(axis=0).filled(np.nan))
    stds = np.array(found["std_by_position"], float)
    np.testing.assert_allclose(stds, expected.std(axis=0).filled(np.nan))
    np.testing.assert_allclose(found["std"], expected.std())


def test_lists_of_several_lengths_are_measured_together():
    lists = [[n, 2 * n] for n in range(7)] + [[n, 5, 9] for n in range(7)] + [[], [3]]
    payloads = [example({}, {"x": steps(ints(*values))}) for values in lists]
    found, numbers = measure(payloads, group="sequences"), np.concatenate(lists)
    np.testing.assert_allclose(found["mean"], numbers.mean())
    np.testing.assert_allclose(found["std"], numbers.std())
    assert found["counts"] == Counter(str(int(number)) for number in numbers)
    assert found["mean_by_position"] is None


@pytest.mark.parametrize("per_block", [7, 1000])
@pytest.mark.parametrize("encode", [ints, lambda number: strings(b"%d" % number)])
def test_counting_ends_when_there_are_too_many_values(encode, per_block):
    payloads = [example({"x": encode(number % 128)}) for number in range(256)]
    assert list(measure(payloads, per_block)["counts"].values()) == [2] * 128
    assert measure([example({"x": encode(500)}), *payloads], per_block)["counts"] is None


def test_long_values_are_not_kept_for_counting():
    assert (
        measure([example({"x": strings(b"a" * size)}) for size in (1, 201, 1)], 1)["counts"] is None
    )


def test_only_the_last_entry_of_a_repeated_key_counts():
    twice = example({"x": ints(100)}) + example({"x": ints(1)})
    found = measure([twice, example({"x": ints(3)})])
    assert (found["counts"], found["mean"]) == ({"1": 1, "3": 1}, 2)
