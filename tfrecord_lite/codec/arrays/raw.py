"""The values of a RawFeature: the memory of an array, perhaps compressed with zlib."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...errors import CorruptRecordError, SchemaError, numbering, quoted
from ...limits import EXPANSION_ALLOWANCE, MAX_EXPANSION, check_expansion
from ...schema.dtypes import Array
from ...schema.features import RawFeature
from ..encode.values import exact_cast, given_bytes
from ..wire.spans import Bytes, Spans, join, pack
from . import BlobCodec, Shapes, fits_shape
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
        shape = feature.shape
        self.shape_keys = (
            [shape] if isinstance(shape, str) else [n for n in shape if isinstance(n, str)]
        )
        # The shape with -1 for each size that another key stores, or None if a key stores it all.
        self._open_shape = None
        if not isinstance(shape, str):
            self._open_shape = tuple(-1 if isinstance(n, str) else n for n in shape)
        if self._open_shape is not None and -1 not in self._open_shape:
            self.layout = self._open_shape, feature.dtype
        self.may_expand = feature.compression is not None

    def encode(self, value: Any) -> bytes:
        feature = self.feature
        if (data := given_bytes(value)) is not None:
            if not self.shape_keys:  # Otherwise `collect_sizes` has checked it.
                self._shaped(np.frombuffer(data, np.uint8), feature.shape)
        else:
            array = exact_cast(value, feature.dtype)
            is_flattened = array.ndim <= 1 and array.nbytes == self.fixed_bytes()
            if not (is_flattened or fits_shape(array.shape, self._open_shape)):
                raise SchemaError(f"has the shape {list(array.shape)}, not {list(feature.shape)}.")
            data = array.tobytes()
        return zlib.compress(data) if feature.compression else data

    def decode(self, buffer: Bytes, values: Spans, shapes: Shapes) -> Array:
        if self.feature.compression:
            buffer, values = pack(list(numbering(_inflated(buffer, values, self.key))))
        if self.layout and not np.count_nonzero(values.lengths != self.fixed_bytes()):
            return self._as_dtype(join(buffer, values)).reshape(len(values), *self.layout[0])
        # Under a fixed shape, this finds the value at fault.
        return super().decode(buffer, values, shapes)

    def _arrays(self, buffer: Bytes, values: Spans, shapes: Shapes) -> Iterator[Array]:
        is_wide = self.feature.dtype.itemsize > 1
        for place, (start, end) in enumerate(values.bounds()):
            name = file_format(data := buffer[start:end].copy())
            # An array of bytes may be meant to hold a whole file, unless its samples are bytes too.
            if name and (is_wide or (name, *data[_WAV_BITS]) == ("WAV", 8)):
                raise _whole_file(name)
            yield self._shaped(data, self.feature.shape if shapes is None else shapes[place])

    def _shaped(self, data: Bytes, shape: Sequence[Any]) -> Array:
        """The bytes as an array of this shape. Raises if they do not have its size."""
        try:
            if not shape or min(shape) >= -1:  # NumPy would take any negative size for -1.
                return self._as_dtype(data).reshape(shape)
        except ValueError:
            pass
        if name := file_format(data):
            raise _whole_file(name)
        sizes, dtype = list(shape)[:64], self.feature.dtype
        need = "" if min(sizes, default=0) < 0 else f" ({math.prod(sizes) * dtype.itemsize:,})"
        raise SchemaError(
            f"has {len(data):,} bytes, which is not the size of an array {sizes} of {dtype.name}"
            f"{need}. Check the shape and the dtype; an encoded image needs an ImageFeature, and a "
            "serialized tensor a TensorFeature."
        )

    def _as_dtype(self, data: Bytes) -> Array:
        if (dtype := self.feature.dtype).kind == "b":  # NumPy assumes that a bool is 0 or 1.
            return data != 0
        return data.view(dtype) if dtype.isnative else data.view(dtype).astype(dtype.name)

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

    def collect_sizes(self, value: Any, sizes: dict[str, list[int]]) -> None:
        """Check a value against the `sizes` of its shape keys, and add those that are missing."""
        declared, dtype = self.feature.shape, self.feature.dtype
        if (data := given_bytes(value)) is not None:
            for key in self.shape_keys:
                if key not in sizes or (key != declared and len(sizes[key]) != 1):
                    raise SchemaError(f"is given as bytes, so {quoted(key)} must tell its size.")
            dimensions: Any = [declared] if isinstance(declared, str) else declared
            shape = [n for each in dimensions for n in sizes.get(each, [each])]
            self._shaped(np.frombuffer(data, np.uint8), shape)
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


def _whole_file(name: str) -> SchemaError:
    if name == "TensorProto":
        return SchemaError("holds a serialized tensor, header and all. Use a TensorFeature.")
    advice = "Read it as FixedLenFeature([], 'string'), and decode it in a transform."
    return SchemaError(
        f"holds a whole {name} file, whose header is not part of an array. "
        + ("Use an ImageFeature." if name in IMAGE_SUFFIXES else advice)
    )


def _inflated(buffer: Bytes, values: Spans, key: str) -> Iterator[bytes]:
    stored_bytes, inflated = int(values.lengths.sum()), 0
    limit = max(EXPANSION_ALLOWANCE, MAX_EXPANSION * stored_bytes)
    for start, end in values.bounds():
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
            check_expansion(inflated, stored_bytes, what, advice, key=key)
            yield piece if inflater.eof and size == len(piece) else zlib.decompress(data)
        except zlib.error as error:
            raise CorruptRecordError(
                f"{quoted(key)} does not inflate ({error}).", key=key
            ) from None
