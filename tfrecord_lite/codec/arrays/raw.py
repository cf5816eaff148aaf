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
from ..encode.values import exact_cast, given_bytes, named
from ..wire.spans import Bytes, Spans, join, pack
from . import BlobCodec, Shapes, Sizes, fits_shape
from .signatures import IMAGE_SUFFIXES, file_format

_WAV_BITS = slice(34, 35)
_MIN_INFLATED_BYTES = 1 << 16
# The size of a compressed value of open shape is unknown until it is inflated, so it is assumed to
# grow by this factor. Deflate's largest is 1,032, so a block can be eight times too large but no
# more. Assuming the largest would cut ordinary data into blocks too small to decode quickly.
_ASSUMED_INFLATION = 128


class RawCodec(BlobCodec[RawFeature]):
    def __init__(self, key: str, feature: RawFeature) -> None:
        super().__init__(key, feature)
        shape = self.keyed_shape = feature.shape
        self.shape_keys = (
            [shape] if isinstance(shape, str) else [n for n in shape if isinstance(n, str)]
        )
        # The shape with -1 for each size that another key stores, or None if a key stores it all.
        self._open_shape = None
        if not isinstance(shape, str):
            self._open_shape = tuple(-1 if isinstance(n, str) else n for n in shape)
        self._fixed_shape = None if -1 in (self._open_shape or ()) else self._open_shape
        if self._fixed_shape is not None and not feature.compression:
            self.verbatim_array = self._fixed_shape, feature.dtype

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
        if self.feature.compression:
            buffer, values = _inflate(buffer, values, self.key)
        shape = self._fixed_shape
        if shape is not None and not np.count_nonzero(values.lengths != self.fixed_bytes()):
            return self._as_dtype(join(buffer, values)).reshape(len(values), *shape)
        # Under a fixed shape, this finds the value at fault.
        own_shapes: list[Any] = [self.feature.shape] * len(values) if shapes is None else shapes
        arrays: list[Array] = []
        for (start, end), shape in zip(values.bounds(), own_shapes, strict=True):
            try:
                arrays.append(self._to_array(buffer[start:end], shape))
            except SchemaError as error:
                raise named(error, self.key, len(arrays)) from None
        return object_array(arrays)

    def _to_array(self, data: Bytes, shape: Any) -> Array:
        name, dtype = file_format(data), self.feature.dtype
        # An array of bytes may be meant to hold a whole file, unless its samples are bytes too.
        if name and (dtype.itemsize > 1 or (name, *data[_WAV_BITS]) == ("WAV", 8)):
            raise _whole_file(name)
        try:
            if not shape or min(shape) >= -1:  # NumPy would take any negative size for -1.
                return self._as_dtype(data.copy()).reshape(shape)
        except ValueError:
            pass
        raise _whole_file(name) if name else _wrong_size(len(data), shape, dtype)

    def _as_dtype(self, data: Bytes) -> Array:
        if (dtype := self.feature.dtype).kind == "b":  # NumPy assumes that a bool is 0 or 1.
            return data != 0
        return data.view(dtype) if dtype.isnative else data.view(dtype).astype(dtype.name)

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

    def collect_sizes(self, value: Any, sizes: Sizes) -> None:
        declared, dtype = self.feature.shape, self.feature.dtype
        if (data := given_bytes(value)) is not None:
            for key in self.shape_keys:
                if key not in sizes or (key != declared and len(sizes[key]) != 1):
                    raise SchemaError(f"is given as bytes, so {quoted(key)} must tell its size.")
            dimensions: Any = [declared] if isinstance(declared, str) else declared
            shape = [n for each in dimensions for n in sizes.get(each, [each])]
            _require_size(len(data), shape, dtype)
            return
        shape = list(exact_cast(value, dtype).shape)
        if isinstance(declared, str):
            found = [(declared, shape)]
        else:  # `encode` reports another number of dimensions.
            pairs = zip(declared, shape, strict=False)
            found = [(key, [size]) for key, size in pairs if isinstance(key, str)]
        for key, own in found:
            if not fits_shape(own, stored := sizes.setdefault(key, own)):
                raise SchemaError(f"has the shape {shape}, but {quoted(key)} is {stored}.")


def _require_size(size: int, shape: Sequence[int], dtype: np.dtype[Any]) -> None:
    """Check that an array of this shape can have `size` bytes. A dimension of -1 is open."""
    unit = math.prod(length for length in shape if length != -1) * dtype.itemsize
    fits = size % unit == 0 if -1 in shape and unit else size == unit
    if not fits or min(shape, default=0) < -1:
        raise _wrong_size(size, shape, dtype)


def _whole_file(name: str) -> SchemaError:
    if name == "TensorProto":
        return SchemaError("holds a serialized tensor, header and all. Use a TensorFeature.")
    advice = "Read it as FixedLenFeature([], 'string'), and decode it in a transform."
    return SchemaError(
        f"holds a whole {name} file, whose header is not part of an array. "
        + ("Use an ImageFeature." if name in IMAGE_SUFFIXES else advice)
    )


def _wrong_size(size: int, shape: Sequence[int], dtype: np.dtype[Any]) -> SchemaError:
    sizes = list(shape)[:64]
    need = "" if min(sizes, default=0) < 0 else f" ({math.prod(sizes) * dtype.itemsize:,})"
    return SchemaError(
        f"has {size:,} bytes, which is not the size of an array {sizes} of {dtype.name}{need}. "
        "Check the shape and the dtype; an encoded image needs an ImageFeature, and a serialized "
        "tensor a TensorFeature."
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
