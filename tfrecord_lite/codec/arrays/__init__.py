"""Blobs: bytes values that each hold an array, as raw bytes, as a tensor or as an image.

Each `BlobFeature` has one module here, whose `BlobCodec` converts in both directions. The decoder
and the encoder find it by `codec_for`, and handle everything else: `sequence=True`, feature lists,
missing keys and the size of blocks.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from ...errors import TFRecordError, naming, numbering
from ...schema import features
from ...schema.dtypes import Array, object_array
from ..wire.spans import Bytes, Spans, pack

_CODECS: dict[type[features.BlobFeature], str] = {
    features.RawFeature: "raw.RawCodec",
    features.TensorFeature: "tensors.TensorCodec",
    features.ImageFeature: "images.ImageCodec",
}
# The shape of each value, if the codec has shape keys, or else None.
Shapes: TypeAlias = list[list[int]] | None
_Feature = TypeVar("_Feature", bound=features.BlobFeature)


class BlobCodec(Generic[_Feature]):
    """Converts between arrays and the bytes values of one feature. Threads may share it.

    A subclass defines the first three methods. The messages of their errors have no subject, since
    the callers put the key before them.
    """

    # The shape and dtype of every array, if the schema gives them.
    layout: tuple[tuple[int, ...], np.dtype[Any]] | None = None
    # Whether a decoded value can be far larger than the stored one. If not, it is the same bytes.
    may_expand = True
    # The keys of the record that the shape refers to, as ("height", "width", 3) or "shape" does.
    shape_keys: Sequence[str] = ()
    # Fetches the key's first values in the source, where it can be read again. It is called only
    # to settle a doubt, so that the answer does not depend on which record was asked for first.
    first_values: Callable[[], list[bytes]] = list

    def __init__(self, key: str, feature: _Feature) -> None:
        self.key, self.feature = key, feature

    def encode(self, value: Any) -> bytes:
        """The bytes that store one value."""
        raise NotImplementedError

    def _arrays(self, buffer: Bytes, values: Spans, shapes: Shapes) -> Iterator[Array]:
        """Decode the values, each only when its turn comes."""
        raise NotImplementedError

    def decoded_bytes(self, buffer: Bytes, values: Spans, shapes: Shapes) -> ArrayLike:
        """The size that each value will decode to. Only called if there is no fixed size."""
        raise NotImplementedError

    def decode(self, buffer: Bytes, values: Spans, shapes: Shapes) -> Array:
        """An array with one row per value. An error's `record` is the number of the value."""
        arrays = numbering(self._arrays(buffer, values, shapes))
        with naming(self.key):
            if self.layout is None:
                return object_array(list(arrays))
            shape, dtype = self.layout
            column = np.empty((0, *shape), dtype)
            for place, array in enumerate(arrays):
                if not place:  # Allocate only once the shape, which may be huge, has proved right.
                    column = np.empty((len(values), *shape), dtype)
                column[place, ...] = array
            return column

    def fixed_bytes(self) -> int | None:
        """The size of every decoded value, if the schema gives it."""
        return self.layout and math.prod(self.layout[0]) * self.layout[1].itemsize

    def declared_bytes(self, is_list: bool) -> int:
        """The size to assume for a record when choosing how many to decode together.

        `is_list` says that a record may hold any number of values.
        """
        return self.fixed_bytes() or 8


def codec_for(key: str, feature: features.BlobFeature) -> BlobCodec[Any]:
    # Codecs are named, not imported, so that only a schema with images loads Pillow.
    path = next(path for cls, path in _CODECS.items() if isinstance(feature, cls))
    module, name = path.split(".")
    return getattr(importlib.import_module(f".{module}", __name__), name)(key, feature)


def decode_image(
    data: bytes, mode: str | None = None, size: Iterable[int] | None = None, **options: Any
) -> Array:
    """Decode one image, as `ImageFeature(mode, size, **options)` gives it.

    A transform can use it to decode only the frames that it keeps.

    Args:
        data: The bytes of a JPEG, PNG, GIF, BMP or WebP file.
        mode: The channels, such as "L" or "RGB". None keeps them, or with a `size` means RGB.
        size: The (height, width) to resize to.
        **options: Those of `ImageFeature`, such as `dtype`, `resample` and `crop`.

    Returns:
        An array `[H, W, C]`.

    Raises:
        CorruptRecordError: If the bytes are not such a file, or it is damaged.
        SchemaError: If an option is invalid, or a mask is to be resized with no `resample`.

    Example:
        >>> schema = {"frame": tfr.ImageFeature(format="jpeg")}
        >>> record = tfr.encode_example({"frame": np.zeros((48, 64, 3), np.uint8)}, schema)
        >>> tfr.decode_image(tfr.decode_example(record)["frame"][0], size=(24, 32)).shape
        (24, 32, 3)
    """
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"decode_image takes the bytes of one image, not a {type(data).__name__}")
    codec = codec_for("data", features.ImageFeature(mode, size, **options))
    try:
        return codec.decode(*pack([bytes(data)]), None)[0]
    except TFRecordError as error:
        problem = error.args[0].removeprefix(repr(codec.key))  # A lone value has no key.
        raise type(error)("the value" + problem) from error.__cause__


def fits_shape(shape: Sequence[int], wanted: Sequence[int] | None) -> bool:
    """Whether a shape matches. In `wanted`, -1 matches any size and None any shape."""
    return wanted is None or (
        len(shape) == len(wanted)
        and all(w in (-1, size) for size, w in zip(shape, wanted, strict=True))
    )
