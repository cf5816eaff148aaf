"""What bytes values hold: images, text or something else. Finding that out means reading them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any, NamedTuple

import numpy as np

from ..codec.arrays.signatures import file_format, image_format
from ..codec.wire.spans import Bytes, Spans, each_bytes, join
from ..errors import TFRecordError
from ..schema.ragged import splits_of

_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_IS_CONTROL = bytes(bool(_CONTROL_BYTES.match(bytes([byte]))) for byte in range(256))
# A serialized TensorProto starts with its dtype, followed by its shape.
_TENSOR_START = re.compile(rb"\x08[\x01-\x17]\x12")


class Detail(Flag):
    """Which fields of `ValueStats` to compute."""

    NONE = 0
    IMAGE_SHAPES = auto()
    TEXT = auto()


class Content(NamedTuple):
    """What a bytes value appears to hold.

    For example ("JPEG", "640 x 480"), ("tensor", "float32 [2, 3]"), ("text", "") or ("raw", "").
    """

    format: str
    shape: str = ""

    def __str__(self) -> str:
        return " ".join(self).strip()


@dataclass
class ValueStats:
    """Statistics of the bytes values under one key.

    Attributes:
        image_sizes: For each Pillow mode, its images' `(height, width)`, or None if they differ.
        has_non_images: Whether some bytes value is not an encoded image.
        is_utf8: Whether all bytes values are valid UTF-8.
        text_margin: How many more of them are free of control characters than not.
    """

    image_sizes: dict[str, tuple[int, int] | None] = field(default_factory=dict)
    has_non_images: bool = False
    is_utf8: bool = True
    text_margin: int = 0

    @property
    def holds_text(self) -> bool:
        """Small numbers are valid UTF-8 too, and scraped text has stray control characters."""
        return self.is_utf8 and self.text_margin >= 0

    @property
    def holds_only_images(self) -> bool:
        return bool(self.image_sizes) and not self.has_non_images

    def merge(self, other: ValueStats) -> None:
        for mode, size in other.image_sizes.items():
            self._add_image(mode, size)
        self.has_non_images |= other.has_non_images
        self.is_utf8 &= other.is_utf8
        self.text_margin += other.text_margin

    def measure(self, buffer: Bytes, values: Spans, detail: Detail) -> None:
        """Add some more values."""
        if Detail.IMAGE_SHAPES in detail:
            self._measure_images(each_bytes(buffer, values))
        if Detail.TEXT in detail:
            self._measure_text(buffer, values[values.lengths > 0])

    def _measure_text(self, buffer: Bytes, values: Spans) -> None:
        try:
            # Images fail at their first value, which saves copying the others.
            join(buffer, values[:1]).tobytes().decode()
            (joined := join(buffer, values).tobytes()).decode()
        except UnicodeDecodeError:
            self.is_utf8 = False
            return
        # Each value is valid by itself too, unless one starts in the middle of a character.
        self.is_utf8 &= not np.count_nonzero(buffer[values.starts] >> 6 == 0b10)
        is_control = np.frombuffer(joined.translate(_IS_CONTROL), bool)
        has_control = np.logical_or.reduceat(is_control, splits_of(values.lengths)[:-1])
        self.text_margin += len(values) - 2 * int(np.count_nonzero(has_control))

    def _measure_images(self, values: Iterable[bytes]) -> None:
        """Read the header of every value, stopping at the first that is not an image."""
        for value in values:
            if (self.image_sizes or image_format(value)) and (image := _opened(value)):
                self._add_image(image.mode, (image.height, image.width))
            elif not image_format(value):  # A corrupt image is reported when it is decoded.
                self.has_non_images = True
                return

    def _add_image(self, mode: str, size: tuple[int, int] | None) -> None:
        self.image_sizes[mode] = size if self.image_sizes.get(mode, size) == size else None


def _opened(value: bytes) -> Any:
    """A Pillow image whose header has been read, or None."""
    from ..codec.arrays.images import open_image  # This loads Pillow.

    with suppress(TFRecordError):
        return open_image(value)


def content_of(value: bytes) -> Content:
    """Guess what a bytes value holds, from its signature or else from its characters."""
    if name := image_format(value):
        image = _opened(value)
        return Content(name, f"{image.width} x {image.height}" if image else "(broken)")
    if _TENSOR_START.match(value):
        from ..codec.arrays.tensors import parse_tensor

        with suppress(TFRecordError):
            tensor = parse_tensor(value)
            dtype = "string" if tensor.dtype == object else tensor.dtype
            return Content("tensor", f"{dtype} {list(tensor.shape)}")
    if name := file_format(value):
        return Content(name)
    try:
        value.decode()
    except UnicodeDecodeError:
        return Content("raw")
    return Content("raw" if _CONTROL_BYTES.search(value) else "text")
