"""The values of a RawFeature: the memory of an array, perhaps compressed with zlib."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...errors import CorruptRecordError, SchemaError, quoted
from ...limits import EXPANSION_ALLOWANCE, MAX_EXPANSION, check_expansion
from ...schema.dtypes import Array, object_array
from ...schema.features import RawFeature
from ..encode.values import exact_cast, given_bytes
from ..wire.spans import Bytes, Spans, join, pack
from . import BlobCodec, Shapes, Sizes, fits_shape
from .signatures import IMAGE_SUFFIXES, file_format

_WAV_BITS_PER_SAMPLE = slice(34, 35)
_MIN_INFLATED_BYTES = 1 << 16
# The size of a compressed value of open shape is unknown until it is inflated, so it is assumed to
# grow by this factor. Deflate's largest is 1,032, so a block can be eight times too large but no
# more. Assuming the largest would cut ordinary data into blocks too small to decode quickly.
_ASSUMED_INFLATION = 128


class RawCodec(BlobCodec[RawFeature]):
    def __init__(self, key: str, feature: RawFeature) -> None:
        super().__init__(key, feature)
        self.keyed_shape = feature.shape
        # The shape with -1 for each size that another key stores, or None if a key stores it all.
        self._open_shape = None
        if not isinstance(feature.shape, str):
            self._open_shape = tuple(-1 if isinstance(n, str) else n for n in feature.shape)
        self._fixed_shape = None if -1 in (self._open_shape or ()) else self._open_shape

    def encode(self, value: Any) -> bytes:
        # Sizes that other keys store are checked by `collect_sizes`.
        feature, shape, fixed = self.feature, self._open_shape, self._fixed_shape
        if (data := given_bytes(value)) is not None:
            _require_size(len(data), (-1,) if shape is None else shape, feature.dtype)
        else:
            array = exact_cast(value, feature.dtype)
            is_flattened = fixed is not None and array.ndim <= 1 and array.size == math.prod(fixed)
            if not (is_flattened or fits_shape(array.shape, shape)):
                raise SchemaError(f"has the shape {list(array.shape)}, not {list(feature.shape)}.")
            data = array.tobytes()
        return zlib.compress(data) if feature.compression else data

    def decode(self, buffer: Bytes, values: Spans, shapes: Shapes) -> Array:
        feature, shape = self.feature, self._fixed_shape
        if feature.compression:
            buffer, values = _inflate(buffer, values, self.key)
        if shape is None:
            own_shapes: list[Any] = [feature.shape] * len(values) if shapes is None else shapes
            return _each_in_its_shape(buffer, values, feature, self.key, own_shapes)
        if np.count_nonzero(is_wrong := values.lengths != self.fixed_bytes()):
            place = int(is_wrong.argmax())
            _refuse_file(
                buffer.data[values.starts[place] :][: values.lengths[place]], self.key, place
            )
            raise _wrong_size(self.key, feature, shape, int(values.lengths[place]), place)
        return _as_dtype(join(buffer, values), feature).reshape(len(values), *shape)

    def fixed_bytes(self) -> int | None:
        shape = self._fixed_shape
        return None if shape is None else math.prod(shape) * self.feature.dtype.itemsize

    def decoded_bytes(self, buffer: Bytes, values: Spans, shapes: Shapes) -> ArrayLike:
        assumed, itemsize = values.lengths * _ASSUMED_INFLATION, self.feature.dtype.itemsize
        if shapes is None:
            return assumed
        return [
            size if min(shape, default=0) < 0 else min(math.prod(shape) * itemsize, 2**62)
            for shape, size in zip(shapes, assumed.tolist(), strict=True)
        ]

    def declared_bytes(self, is_list: bool) -> int:
        return max(_MIN_INFLATED_BYTES, self.fixed_bytes() or 0) if self.feature.compression else 8

    def may_expand(self) -> bool:
        return self.feature.compression is not None

    def verbatim_array(self) -> tuple[tuple[int, ...], np.dtype[Any]] | None:
        if self._fixed_shape is None or self.feature.compression:
            return None
        return self._fixed_shape, self.feature.dtype

    def collect_sizes(self, value: Any, sizes: Sizes) -> None:
        if (data := given_bytes(value)) is not None:
            _require_size(len(data), self._shape_from(sizes), self.feature.dtype)
        else:
            _collect_shape(self.feature, exact_cast(value, self.feature.dtype).shape, sizes)

    def _shape_from(self, sizes: Sizes) -> list[int]:
        shape = self.feature.shape
        for key in self.shape_keys:
            if key not in sizes or (key != shape and len(sizes[key]) != 1):
                raise SchemaError(f"is given as bytes, so {quoted(key)} must tell its size.")
        if isinstance(shape, str):
            return sizes[shape]
        return [sizes[size][0] if isinstance(size, str) else size for size in shape]


def _collect_shape(feature: RawFeature, shape: tuple[int, ...], sizes: Sizes) -> None:
    if isinstance(feature.shape, str):
        found = [(feature.shape, list(shape))]
    elif len(shape) == len(feature.shape):
        pairs = zip(feature.shape, shape, strict=True)
        found = [(key, [size]) for key, size in pairs if isinstance(key, str)]
    else:
        raise SchemaError(f"has the shape {list(shape)}, not {list(feature.shape)}.")
    for key, own in found:
        stored = sizes.setdefault(key, own)
        if len(stored) != len(own) or any(
            a not in (b, -1) for a, b in zip(stored, own, strict=True)
        ):
            raise SchemaError(f"has the shape {list(shape)}, but {quoted(key)} is {stored}.")


def _require_size(size: int, shape: Sequence[int], dtype: np.dtype[Any]) -> None:
    """Check that an array of this shape can have `size` bytes. A dimension of -1 is open."""
    unit = math.prod(length for length in shape if length != -1) * dtype.itemsize
    fits = size % unit == 0 if -1 in shape and unit else size == unit
    if not fits or min(shape, default=0) < -1:
        raise SchemaError(
            f"has {size:,} bytes, which is not the size of an array {list(shape)} of {dtype.name}."
        )


def _each_in_its_shape(
    buffer: Bytes, values: Spans, feature: RawFeature, key: str, shapes: list[Any]
) -> Array:
    arrays, view = [], buffer.data
    for place, ((start, end), shape) in enumerate(zip(values.bounds(), shapes, strict=True)):
        # An array of bytes may be meant to hold a whole file, unless its samples are bytes too.
        data = view[start:end]
        if feature.dtype.itemsize > 1 or (
            bytes(data[_WAV_BITS_PER_SAMPLE]) == b"\x08" and file_format(data) == "WAV"
        ):
            _refuse_file(data, key, place)
        if min(shape, default=0) < -1:  # NumPy would take any negative size for -1.
            raise _wrong_size(key, feature, shape, end - start, place)
        try:
            arrays.append(_as_dtype(buffer[start:end].copy(), feature).reshape(shape))
        except ValueError:
            raise _wrong_size(key, feature, shape, end - start, place) from None
    return object_array(arrays)


def _refuse_file(data: memoryview, key: str, place: int) -> None:
    if name := file_format(data):
        advice = "Read it as FixedLenFeature([], 'string'), and decode it in a transform."
        raise SchemaError(
            f"{quoted(key)} holds a whole {name} file, whose header is not part of an array. "
            + ("Use an ImageFeature." if name in IMAGE_SUFFIXES else advice),
            record=place,
            key=key,
        )


def _as_dtype(data: Bytes, feature: RawFeature) -> Array:
    if feature.dtype == bool:  # NumPy assumes that a bool is 0 or 1.
        return data != 0
    return data.view(feature.dtype).astype(feature.dtype.newbyteorder("="), copy=False)


def _wrong_size(key: str, feature: RawFeature, shape: Any, size: int, place: int) -> SchemaError:
    sizes = list(shape)[:64]
    need = "" if min(sizes, default=0) < 0 else f" ({math.prod(sizes) * feature.dtype.itemsize:,})"
    return SchemaError(
        f"{quoted(key)} has {size:,} bytes, which is not the size of an array {sizes} of "
        f"{feature.dtype.name}{need}. Check the shape and the dtype; an encoded image needs an "
        "ImageFeature, and a serialized tensor a TensorFeature.",
        record=place,
        key=key,
    )


def _inflate(buffer: Bytes, values: Spans, key: str) -> tuple[Bytes, Spans]:
    stored_bytes = int(values.lengths.sum())
    limit, inflated, parts = max(EXPANSION_ALLOWANCE, MAX_EXPANSION * stored_bytes), 0, []
    for place, (start, end) in enumerate(values.bounds()):
        inflater = zlib.decompressobj()
        data = buffer.data[start:end]
        try:
            # Measure the output in pieces first, so that a decompression bomb takes little memory.
            piece = inflater.decompress(data, 1 << 24)
            size = len(piece)
            while inflater.unconsumed_tail and inflated + size <= limit:
                size += len(inflater.decompress(inflater.unconsumed_tail, 1 << 24))
            inflated += size
            what, advice = f"inflating {quoted(key)}", "Read it as bytes, or in smaller batches."
            check_expansion(inflated, stored_bytes, what, advice, key=key, record=place)
            parts.append(piece if inflater.eof and size == len(piece) else zlib.decompress(data))
        except zlib.error as error:
            raise CorruptRecordError(
                f"{quoted(key)} does not inflate ({error}).", record=place, key=key
            ) from None
    return pack(parts)
