"""The statistics that need the values themselves, and so are computed only on request."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Flag, auto
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ..codec.arrays.signatures import file_format, image_format
from ..codec.decode.schemaless import DecodedMap
from ..codec.wire.spans import Bytes, Offsets, Spans, each_bytes, join, to_bytes
from ..errors import TFRecordError
from ..schema.dtypes import Array, Kind
from ..schema.ragged import splits_of

# Identifying a value can mean parsing it, so only this many are identified for each key.
_CONTENT_SAMPLES = 64
# Counting ends at more distinct values than this, or at a longer one, which bounds its memory.
_MAX_DISTINCT, _MAX_COUNTED_BYTES = 128, 200
# Longer lists are rarely vectors whose positions each have a meaning, so they get one mean.
_MAX_POSITIONS = 64
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_IS_CONTROL = bytes(bool(_CONTROL_BYTES.match(bytes([byte]))) for byte in range(256))
# A serialized TensorProto starts with its dtype, followed by its shape.
_TENSOR_START = re.compile(rb"\x08[\x01-\x17]\x12")


class Detail(Flag):
    """Which fields of `ValueStats` to compute."""

    NONE = 0
    # What `inspect` shows: `ranges`, `nans`, `infinities`, `moments`, `counts` and `contents`.
    SUMMARY = auto()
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


@dataclass(frozen=True, eq=False)
class Moments:
    """The mean and deviation of the finite numbers at each position of some vectors.

    They can be computed block by block. Scalars are vectors of size 1.

    Attributes:
        origin: What `offsets` are measured from. A float64 cannot tell neighbouring int64s apart
            above 2**53, as with times in nanoseconds, but it can tell their distances from this.
        counts: How many numbers each position has.
        offsets: Their means, less `origin`.
        squares: The sums of their squared distances from the mean. Sums of plain squares would
            cancel to noise where the mean is far larger than the spread.
    """

    origin: int
    counts: Array
    offsets: Array
    squares: Array

    @classmethod
    def of(cls, rows: Array) -> Moments:
        """The moments of the columns of an int64 or float32 matrix that is not empty."""
        is_finite = np.isfinite(rows)
        if rows.dtype.kind == "f":
            return _combined(0, is_finite, np.where(is_finite, rows, 0).astype(np.float64), 0.0)
        # With the origin at the point of their range that is nearest zero, nothing overflows.
        origin = min(max(0, int(rows.min())), int(rows.max()))
        return _combined(origin, is_finite, (rows - origin).astype(np.float64), 0.0)

    @property
    def mean(self) -> Array:
        """The mean at each position, or NaN where there are no finite numbers."""
        return np.where(self.counts, float(self.origin) + self.offsets, np.nan)

    @property
    def std(self) -> Array:
        """The same for the standard deviation, which divides by the count as `np.std` does."""
        return np.sqrt(self.squares / np.where(self.counts, self.counts, np.nan))

    def pooled(self) -> Moments:
        """The moments of all the positions together."""
        return _combined(
            self.origin, self.counts[:, None], self.offsets[:, None], self.squares[:, None]
        )

    def merged(self, other: Moments) -> Moments:
        """The moments of both sets of vectors, which are pooled if their sizes differ."""
        parts = [self, other]
        if len(self.counts) != len(other.counts):
            parts = [part.pooled() for part in parts]
        origin = min(self.origin, other.origin, key=abs)
        return _combined(
            origin,
            np.array([part.counts for part in parts]),
            np.array([part.offsets + float(part.origin - origin) for part in parts]),
            np.array([part.squares for part in parts]),
        )


def _combined(origin: int, counts: Array, offsets: Array, squares: Any) -> Moments:
    """The moments of groups of numbers, from those of each group along the first axis."""
    total = counts.sum(axis=0)
    offset = (counts * offsets).sum(axis=0) / np.maximum(total, 1)
    return Moments(origin, total, offset, (squares + counts * (offsets - offset) ** 2).sum(axis=0))


@dataclass
class ValueStats:
    """Statistics of the values under one key.

    Attributes:
        ranges: The smallest and largest value of each kind. For bytes, these are their lengths.
        nans: The number of NaNs, which `ranges` leaves out.
        infinities: The number of infinite values.
        moments: The mean and standard deviation of the finite numbers.
        counts: How often each value but NaN occurs, or None if there are too many to count.
        contents: What a sample of the bytes values appear to hold.
        image_sizes: For each Pillow mode, its images' `(height, width)`, or None if they differ.
        has_non_images: Whether some bytes value is not an encoded image.
        is_utf8: Whether all bytes values are valid UTF-8.
        text_margin: How many more of them are free of control characters than not.
    """

    ranges: dict[Kind, tuple[Any, Any]] = field(default_factory=dict)
    nans: int = 0
    infinities: int = 0
    moments: Moments | None = None
    counts: Counter[int | float | bytes] | None = field(default_factory=Counter)
    contents: Counter[Content] = field(default_factory=Counter)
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
        for kind, (low, high) in other.ranges.items():
            own_low, own_high = self.ranges.get(kind, (low, high))
            self.ranges[kind] = min(own_low, low), max(own_high, high)
        self.nans += other.nans
        self.infinities += other.infinities
        if other.moments:
            self.moments = self.moments.merged(other.moments) if self.moments else other.moments
        self._add_counts(other.counts)
        self.contents.update(other.contents)
        for mode, size in other.image_sizes.items():
            self._add_image(mode, size)
        self.has_non_images |= other.has_non_images
        self.is_utf8 &= other.is_utf8
        self.text_margin += other.text_margin

    def _add_counts(self, counts: Mapping[Any, int] | None) -> None:
        if self.counts is not None:
            self.counts.update(counts)
            if counts is None or len(self.counts) > _MAX_DISTINCT:
                self.counts = None

    def measure_numbers(self, kind: Kind, numbers: Array, row_size: int) -> None:
        """Summarize the numbers of one block. They form vectors of `row_size`, unless that is 1."""
        has_rows = 0 < row_size <= _MAX_POSITIONS and len(numbers) % row_size == 0
        found = ValueStats(moments=Moments.of(numbers.reshape(-1, row_size if has_rows else 1)))
        if kind == Kind.FLOAT and not np.isfinite(numbers).all():
            self.nans += int(np.isnan(numbers).sum())
            self.infinities += int(np.isinf(numbers).sum())
            numbers = numbers[~np.isnan(numbers)]
        if len(numbers):
            found.ranges[kind] = numbers.min(), numbers.max()
        self.merge(found)
        if self.counts is not None:
            distinct, counts = np.unique(numbers, return_counts=True)
            pairs = zip(distinct.tolist(), counts.tolist(), strict=True)
            self._add_counts(dict(pairs) if len(distinct) <= _MAX_DISTINCT else None)

    def measure_bytes(self, buffer: Bytes, values: Spans, detail: Detail, sampled: int) -> None:
        """Measure the bytes values of one block. Earlier blocks have `sampled` some contents."""
        filled = values[values.lengths > 0]
        if Detail.SUMMARY in detail:
            self.ranges[Kind.BYTES] = values.lengths.min(), values.lengths.max()
            is_counted = self.counts is not None and values.lengths.max() <= _MAX_COUNTED_BYTES
            self._add_counts(Counter(to_bytes(buffer, values).tolist()) if is_counted else None)
            if (count := _CONTENT_SAMPLES - sampled) > 0:
                evenly_spaced = filled[:: len(filled) // count + 1]
                self.contents.update(map(content_of, to_bytes(buffer, evenly_spaced)))
        if Detail.IMAGE_SHAPES in detail:
            self._measure_images(each_bytes(buffer, values))
        if Detail.TEXT in detail:
            self._measure_text(buffer, filled)

    def _measure_text(self, buffer: Bytes, values: Spans) -> None:
        try:
            # Images fail at their first value, which saves copying the others.
            join(buffer, values[:1]).tobytes().decode()
            (joined := join(buffer, values).tobytes()).decode()
        except UnicodeDecodeError:
            self.is_utf8 = False
            return
        # Each value is valid by itself too, unless one starts in the middle of a character.
        self.is_utf8 = not np.count_nonzero(buffer[values.starts] >> 6 == 0b10)
        is_control = np.frombuffer(joined.translate(_IS_CONTROL), bool)
        has_control = np.logical_or.reduceat(is_control, splits_of(values.lengths)[:-1])
        self.text_margin = len(values) - 2 * int(np.count_nonzero(has_control))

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


def values_by_key(
    entries: DecodedMap, rows: Offsets, row_keys: Offsets, kinds: Iterable[Kind]
) -> Iterator[tuple[str, Kind, Any]]:
    """All the values of each key and kind, in some rows of the lists: an array, or else `Spans`."""
    lists, unwanted = entries.lists, len(entries.keys)
    # NumPy's stable sort takes linear time for integers of up to 16 bits.
    list_keys = np.full(len(lists.kinds), unwanted, np.min_scalar_type(unwanted))
    list_keys[rows] = row_keys
    for kind in kinds:
        if kind not in lists.values:
            continue
        is_of_kind = lists.kinds == kind
        value_keys = list_keys[is_of_kind].repeat(lists.counts[is_of_kind])
        order = value_keys.argsort(kind="stable")
        splits = splits_of(np.bincount(value_keys, minlength=unwanted)).tolist()
        for key, (start, end) in zip(entries.keys, pairwise(splits), strict=False):
            if start < end:
                yield key, kind, lists.values[kind][order[start:end]]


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
