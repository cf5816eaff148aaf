import numpy as np
import pytest

from tfrecord_lite.codec.arrays.signatures import to_pixels

COLOUR = np.arange(5 * 6 * 3).reshape(5, 6, 3)
GREY = COLOUR[:, :, 0]


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (COLOUR, COLOUR),
        (np.stack([COLOUR[:, :, channel] for channel in range(3)]), COLOUR),
        (COLOUR[:3], COLOUR[:3]),
        (GREY, GREY),
        (GREY[None], GREY),
        (GREY[:, :, None], GREY),
    ],
)
def test_the_channels_may_be_first_last_or_absent(stored, expected):
    assert np.array_equal(to_pixels(stored), expected)


@pytest.mark.parametrize("shape", [(), (12,), (5, 6, 7), (2, 5, 6, 3), (0, 6, 3)])
def test_other_shapes_are_not_images(shape):
    assert to_pixels(np.zeros(shape)) is None
