from itertools import islice, repeat

import pytest

import tfrecord_lite as tfr


def test_items_are_drawn_by_weight():
    drawn = list(islice(tfr.mix([repeat("a"), repeat("b"), repeat("c")], [3, 1, 0], seed=0), 8000))
    assert 5800 < drawn.count("a") < 6200
    assert "c" not in drawn


def test_one_that_ends_drops_out_and_each_keeps_its_order():
    drawn = list(tfr.mix([range(5), [], range(100, 3000)], [5, 5, 1], seed=0))
    assert [item for item in drawn if item < 100] == list(range(5))
    assert [item for item in drawn if item >= 100] == list(range(100, 3000))


def test_a_seed_fixes_the_draws():
    def drawn(seed):
        return list(tfr.mix(["a" * 99, "b" * 99], [1, 1], seed=seed))

    assert drawn(1) == drawn(1) != drawn(2)
    assert drawn(None) != drawn(None)


def test_nothing_is_drawn_ahead():
    source = iter(range(10))
    assert next(tfr.mix([source], [1])) == 0
    assert next(source) == 1


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, float("nan")], [1, float("inf")]])
def test_bad_weights_are_refused_at_once(weights):
    with pytest.raises(ValueError, match="weight"):
        tfr.mix(["a", "b"], weights)
