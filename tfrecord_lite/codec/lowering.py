"""One record's value under one feature, as the flat lists that store it."""

from __future__ import annotations

import math
import zlib
from typing import Any

import numpy as np

from ..errors import SchemaError, plural, quoted
from ..schema import features
from ..schema.dtypes import Array, Kind, out_of_range
from ..schema.ragged import Ragged, Sparse
from ..schema.splits import row_ids, splits_of
from .flat import Flat, to_flat

Lowered = dict[str, Flat]
_BYTES_LIKE = bytes | bytearray | memoryview


def lower(name: str, feature: features.Feature, value: Any) -> Lowered:
    """The stored lists by key. Most features have one, under their own name."""
    if isinstance(feature, features.FixedLenFeature):
        flat = to_flat(value, feature.dtype)
        require_size(len(flat[1]), feature.shape)
        return {name: flat}
    if isinstance(feature, features.FixedLenSequenceFeature):
        flat = to_flat(value, feature.dtype)
        require_whole_rows(len(flat[1]), math.prod(feature.shape))
        return {name: flat}
    if isinstance(feature, features.VarLenFeature):
        return {name: to_flat(value.values if isinstance(value, Sparse) else value, feature.dtype)}
    if isinstance(feature, features.RaggedFeature):
        return _lower_ragged(name, feature, value)
    if isinstance(feature, features.SparseFeature):
        return _lower_sparse(feature, value)
    assert isinstance(feature, features.BlobFeature)
    return _lower_blobs(name, feature, value)


def is_required(feature: features.Feature, has_steps: bool) -> bool:
    """Whether reading under this feature fails where the key is absent."""
    if isinstance(feature, features.FixedLenFeature):
        return feature.default_value is None
    if isinstance(feature, features.FixedLenSequenceFeature):
        return not feature.allow_missing
    return isinstance(feature, features.BlobFeature) and not (feature.sequence or has_steps)


def require_size(count: int, shape: tuple[int, ...]) -> None:
    if count != math.prod(shape):
        raise SchemaError(
            f"has {plural(count, 'value')}, but its shape {list(shape)} takes {math.prod(shape):,}."
        )


def require_whole_rows(count: int, length: int) -> None:
    if count % length if length else count:
        raise SchemaError(
            f"has {plural(count, 'value')}, which do not divide into rows of {length}."
        )


def _lower_ragged(name: str, feature: features.RaggedFeature, value: Any) -> Lowered:
    lowered: Lowered = {}
    keyed = [isinstance(partition, features.KeyedPartition) for partition in feature.partitions]
    depth = max((level + 1 for level, is_keyed in enumerate(keyed) if is_keyed), default=0)
    for partition in feature.partitions[:depth]:
        lengths, value = _unnest(value)
        if isinstance(partition, features.KeyedPartition):
            splits = splits_of(lengths)
            numbers = {
                features.RowLengths: lengths,
                features.RowSplits: splits,
                features.RowStarts: splits[:-1],
                features.RowLimits: splits[1:],
                features.ValueRowIds: row_ids(lengths),
            }[type(partition)]
            lowered[partition.key] = Kind.INT, numbers
        elif np.count_nonzero(lengths != partition.length):  # type: ignore[attr-defined]
            raise SchemaError(f"has rows that are not all of the length that {partition!r} gives.")
    flat = to_flat(value, feature.dtype)
    row_size = math.prod(partition.length for partition in feature.partitions[depth:])  # type: ignore[attr-defined]
    require_whole_rows(len(flat[1]), row_size)
    if depth and len(flat[1]) != row_size * len(value):
        raise SchemaError(
            f"has {plural(len(flat[1]), 'value')} where its partitions take {row_size * len(value):,}."
        )
    return lowered | {name if feature.value_key is None else feature.value_key: flat}


def _unnest(rows: Any) -> tuple[Array, Any]:
    """The rows' lengths, and their items end to end."""
    if isinstance(rows, Ragged):
        return rows.lengths.astype(np.int64), rows.values
    if not is_listed(rows) or not all(map(is_listed, rows)):
        raise SchemaError("is not nested as deeply as its partitions.")
    return np.array(list(map(len, rows)), np.int64), [item for row in rows for item in row]


def is_listed(value: Any) -> bool:
    return isinstance(value, list | tuple | range | Ragged) or (
        getattr(value, "ndim", 0) > 0 and not isinstance(value, memoryview)
    )


def _lower_sparse(feature: features.SparseFeature, value: Any) -> Lowered:
    if not isinstance(value, Sparse) or value.indices.shape[1] != len(feature.size):
        raise SchemaError(
            f"is a SparseFeature, which takes a Sparse of shape {list(feature.size)}."
        )
    if np.count_nonzero((value.indices < 0) | (value.indices >= feature.size)):
        raise SchemaError(f"has an index outside its size, {list(feature.size)}.")
    indexes = {
        key: (Kind.INT, value.indices[:, axis]) for axis, key in enumerate(feature.index_key)
    }
    return indexes | {feature.value_key: to_flat(value.values, feature.dtype)}


def _lower_blobs(name: str, feature: features.BlobFeature, value: Any) -> Lowered:
    if feature.sequence and not is_listed(value):
        raise SchemaError("has sequence=True, so it takes a list of values.")
    dimensions: dict[str, list[int]] = {}
    blobs = [
        _to_blob(feature, item, dimensions) for item in (value if feature.sequence else [value])
    ]
    return {key: to_flat(sizes, np.dtype(np.int64)) for key, sizes in dimensions.items()} | {
        name: (Kind.BYTES, blobs)
    }


def _to_blob(feature: features.BlobFeature, value: Any, dimensions: dict[str, list[int]]) -> bytes:
    if isinstance(feature, features.RawFeature):
        data = _raw_bytes(feature, value, dimensions)
        return zlib.compress(data) if feature.compression else data
    if isinstance(feature, features.TensorFeature):
        return _tensor_bytes(feature, value)
    if isinstance(value, _BYTES_LIKE):
        return bytes(value)
    from .images import encode_image

    return encode_image(value, feature)


def _tensor_bytes(feature: features.TensorFeature, value: Any) -> bytes:
    from .tensors import fits_shape, serialize_tensor, to_tensor_array

    try:
        array = (
            exact_cast(value, feature.dtype)
            if isinstance(feature.dtype, np.dtype)
            else to_tensor_array(value)
        )
        if feature.dtype in (bytes, str) and array.size:
            to_flat(array, feature.dtype)
        elif feature.dtype in (bytes, str):
            array = array.astype(object)
        if not fits_shape(array.shape, feature.shape):
            raise SchemaError(f"its shape is {list(array.shape)}, not {list(feature.shape or ())}.")
        return serialize_tensor(array)
    except SchemaError as error:
        raise SchemaError(f"cannot be written as this tensor: {error}") from None


def _raw_bytes(feature: features.RawFeature, value: Any, dimensions: dict[str, list[int]]) -> bytes:
    """Bytes are taken as they are. An array also tells the dimensions that other keys store."""
    shape = feature.shape
    if isinstance(value, _BYTES_LIKE):
        data = bytes(value)
        sizes = (
            []
            if isinstance(shape, str)
            else [size for size in shape if isinstance(size, int) and size >= 0]
        )
        unit = math.prod(sizes) * feature.dtype.itemsize
        if len(data) != unit and (len(sizes) == len(shape) or not unit or len(data) % unit):
            raise SchemaError(
                f"has {len(data):,} bytes, which is no array {shape} of {feature.dtype}."
            )
        return data
    array = exact_cast(value, feature.dtype)
    if isinstance(shape, str):
        found = {shape: list(array.shape)}
    else:
        pairs = list(zip(shape, array.shape, strict=False))
        is_flat = array.ndim <= 1 and all(isinstance(size, int) and size >= 0 for size in shape)
        fits = array.ndim == len(shape) and all(
            isinstance(w, str) or w in (-1, size) for w, size in pairs
        )
        if not fits and not (is_flat and array.size == math.prod(shape)):  # type: ignore[arg-type]
            raise SchemaError(f"has the shape {list(array.shape)}, not {list(shape)}.")
        found = {}
        for key, size in pairs:
            if isinstance(key, str) and found.setdefault(key, [size]) != [size]:
                raise SchemaError(f"has the shape {list(array.shape)}, not {list(shape)}.")
    for key, sizes in found.items():
        if dimensions.setdefault(key, sizes) != sizes:
            raise SchemaError(f"has arrays of several shapes, and {quoted(key)} stores only one.")
    return array.tobytes()


def exact_cast(value: Any, dtype: np.dtype[Any]) -> Array:
    """The value as an array of this dtype. Floats may round; nothing else may change."""
    try:
        array = np.asarray(value)
        if array.dtype == dtype:
            return array
        if not isinstance(value, np.ndarray) and dtype.kind in "iu" and array.dtype.kind in "fO":
            # Python integers past int64 come out as floats or objects.
            exact = np.array(value, object)
            if all(type(item) is int for item in exact.flat) and out_of_range(exact, dtype) is None:
                return exact.astype(dtype)
        if array.dtype.kind in "biuf" or array.dtype.kind == dtype.kind == "c":
            with np.errstate(over="raise", invalid="ignore"):
                converted = array.astype(dtype)
            if dtype.kind in "fc":
                return converted
            if np.array_equal(converted, array) and out_of_range(array, dtype) is None:
                return converted
    except (ValueError, OverflowError, FloatingPointError):
        pass
    raise SchemaError(f"holds values that {dtype.name} cannot hold exactly.")
