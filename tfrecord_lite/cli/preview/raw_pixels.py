"""Finds the shape of uint8 pixels that are stored without an image format."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...codec.arrays.pixels import CHANNEL_COUNTS, to_pixels
from ...codec.arrays.tensors import parse_tensor
from ...inference.values import content_of
from ...schema.dtypes import Array

Shape = tuple[int, ...]


def raw_pixels(value: bytes, record: dict[str, Any], given: Shape | None) -> Array | None:
    """The pixels of a bytes value, or None if no shape is known that fits it.

    Args:
        value: The memory of an array, or a serialized tensor.
        record: The record that holds it, whose other keys may give its shape.
        given: The user's shape. If it is only a height and a width, the record may still tell
            whether the channels come first.
    """
    for array in _arrays(value, record, given):
        pixels = to_pixels(array)
        if pixels is not None and (given in (None, array.shape, pixels.shape[:2])):
            return pixels
    return None


def _arrays(value: bytes, record: dict[str, Any], given: Shape | None) -> Iterator[Array]:
    """The arrays that the value may hold, most likely first."""
    content = content_of(value)
    if content.format == "tensor" and content.shape.startswith("uint8"):
        yield parse_tensor(value)
    for shape in _stated_shapes(record) + ([given] if given else []):
        sizes = [shape] if len(shape) != 2 else [(*shape, count) for count in CHANNEL_COUNTS]
        for size in sizes:
            if min(size) > 0 and math.prod(size) == len(value):
                yield np.frombuffer(value, np.uint8).reshape(size)


def _stated_shapes(record: dict[str, Any]) -> list[Shape]:
    """The shapes under keys such as `shape`, and pairs such as `image/height` and `image/width`."""
    ints = {
        key: tuple(values.tolist())
        for key, values in record.items()
        if isinstance(values, np.ndarray) and values.dtype.kind == "i" and 1 <= len(values) <= 3
    }
    return [sizes for key, sizes in ints.items() if key.endswith("shape")] + [
        sizes + ints.get(key.removesuffix("height") + "width", ())
        for key, sizes in ints.items()
        if key.endswith("height")
    ]
