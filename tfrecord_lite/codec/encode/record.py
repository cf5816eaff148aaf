"""Serializing one record, by joining `bytes`.

A record is made of *entries*: the serialized `key, Feature` or `key, FeatureList` pairs of its
maps. Most entries of a file repeat their key and their size, so their headers are cached.

A *shortcut* turns a scalar or a plain array straight into its entry, because flattening a scalar
costs several times as much as serializing it. It returns the entry that flattening would lead to,
or None to leave the value to flattening, so it never has to report an error.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from ...proto import Int64List
from ...schema.dtypes import Array, DType, Kind, kind_of
from ...schema.ragged import splits_of
from ..wire.fields import CONTEXT_TAG, FEATURE_LISTS_TAG, ITEM_TAG, VALUE_TAG
from ..wire.varints import encode_varint
from .batch import encode_steps, field_header, key_field, list_tag, require_record_size
from .columns import FlatColumn
from .values import FLOAT_TYPES, KIND_BY_DTYPE

# The shortcut for each exact type of value.
Shortcuts: TypeAlias = dict[type, Callable[[Any], bytes | None]]

# Up to this many steps, joining them one by one is faster than the batch path.
_FEW_STEPS = 24
# Up to this many ints, protobuf is faster than NumPy.
_FEW_INTS = 16
_TABLE_BITS = 18
_MAX_FLOAT16 = 65504
_INT_TYPES: list[type] = [int, bool, *(np.dtype(code).type for code in "?bhilqBHILQ")]
_ONE_BYTE_VARINTS = [bytes([number]) for number in range(128)]
_pack_float = struct.Struct("<f").pack
# An enum's attributes are slow to look up.
_NONE, _BYTES, _FLOAT, _INT = Kind.NONE, Kind.BYTES, Kind.FLOAT, Kind.INT


def record_parts(
    context: Mapping[str, bytes], feature_lists: Mapping[str, bytes] | None
) -> list[bytes]:
    """The record that has these entries, as parts to join. Framing then copies them only once."""
    parts: list[bytes] = []
    size = _append_map(parts, CONTEXT_TAG, context)
    if feature_lists is not None:
        size += _append_map(parts, FEATURE_LISTS_TAG, feature_lists)
    require_record_size(size)
    return parts


def _append_map(parts: list[bytes], tag: int, entries: Mapping[str, bytes]) -> int:
    """Append the field that holds these entries, sorted by key, and return its size."""
    start, size = len(parts), 0
    parts.append(b"")
    for key in sorted(entries):
        parts.append(entry := entries[key])
        size += len(entry)
    parts[start] = header = field_header(tag, size)
    return len(header) + size


def list_entry(key: str, kind: Kind, values: Any) -> bytes:
    feature = _feature(kind, values)
    return _entry_header(key, len(feature)) + feature


def steps_entry(key: str, column: FlatColumn) -> bytes:
    """The entry of a feature list, from a column that has one record."""
    return _entry_header(key, len(steps := _steps(column))) + steps


@lru_cache(maxsize=4096)
def _item_header(key: str, kind: Kind, size: int) -> bytes:
    """All of an entry that comes before its only string, or before its run of numbers."""
    header = _feature_header(kind, size)
    return _entry_header(key, len(header) + size) + header


@lru_cache(maxsize=4096)
def _entry_header(key: str, size: int) -> bytes:
    header = key_field(key) + field_header(VALUE_TAG, size)
    return field_header(ITEM_TAG, len(header) + size) + header


@lru_cache(maxsize=4096)
def _feature_header(kind: Kind, size: int) -> bytes:
    header = field_header(ITEM_TAG, size)
    return field_header(list_tag(kind), len(header) + size) + header


def _feature(kind: Kind, values: Any) -> bytes:
    if kind == _NONE:
        return b""
    if kind == _BYTES or not len(values):
        body = b"".join(field_header(ITEM_TAG, len(item)) + bytes(item) for item in values)
    elif kind == _FLOAT:
        return _feature_header(kind, values.nbytes) + values.astype("<f4", copy=False).tobytes()
    elif len(values) > _FEW_INTS and (run := _small_varints(values)) is not None:
        return _feature_header(kind, len(run)) + run
    else:
        message = Int64List()
        message.value.extend(values.tolist())
        body = message.SerializeToString()
    return field_header(list_tag(kind), len(body)) + body


def _small_varints(values: Array) -> bytes | None:
    """Encode values such as masks and token ids by a cast or a table. None if any is too large.

    Without the table, protobuf encodes them, and a record of token ids takes 1.4 times as long to
    write. With `encode_runs` it takes 2 to 3 times as long.
    """
    if not np.count_nonzero(values >> 7):
        return values.astype(np.uint8).tobytes()
    if np.count_nonzero(values >> _TABLE_BITS):
        return None
    words, is_used = _varint_tables()
    return words.take(values).view(np.uint8).compress(is_used.take(values).view(bool)).tobytes()


@cache
def _varint_tables() -> tuple[Array, Array]:
    """For each small number its varint in four bytes, and four flags for the bytes in use."""
    shifts = np.array([0, 7, 14, 21], np.uint32)
    rests = np.arange(1 << _TABLE_BITS, dtype=np.uint32)[:, None] >> shifts
    groups = rests.astype(np.uint8) | (rests > 127) * np.uint8(128)
    is_used = rests > 0
    is_used[:, 0] = True
    return groups.view(np.uint32).ravel(), is_used.view(np.uint32).ravel()


def _steps(column: FlatColumn) -> bytes:
    kind, values, counts = column.kind, column.values, column.counts
    if len(values) and not np.count_nonzero(counts != counts[0]):
        if kind == _FLOAT:
            return _uniform_float_steps(values.reshape(len(counts), -1))
        if kind == _INT and counts[0] == 1:
            return b"".join(map(_int_step, values.tolist()))
    if len(counts) > _FEW_STEPS:
        return encode_steps(column)
    has_kind = np.ones(len(counts), bool) if column.has_kind is None else column.has_kind
    bounds = pairwise(splits_of(counts).tolist())
    return b"".join(
        _step(_feature(kind if is_typed else _NONE, values[start:end]))
        for is_typed, (start, end) in zip(has_kind.tolist(), bounds, strict=True)
    )


def _step(feature: bytes) -> bytes:
    return field_header(ITEM_TAG, len(feature)) + feature


@lru_cache(maxsize=1 << 15)
def _int_step(number: int) -> bytes:
    """A step of one int. These are cached because they are mostly labels or tokens."""
    run = encode_varint(number % 2**64)
    return _step(_feature_header(_INT, len(run)) + run)


def _uniform_float_steps(rows: Array) -> bytes:
    """Steps of equal size, which all have the same header."""
    data = np.ascontiguousarray(rows, "<f4").view(np.uint8)
    size = data.shape[1]
    header = _feature_header(_FLOAT, size)
    header = field_header(ITEM_TAG, len(header) + size) + header
    steps = np.empty((len(rows), len(header) + size), np.uint8)
    steps[:, : len(header)] = np.frombuffer(header, np.uint8)
    steps[:, len(header) :] = data
    return steps.tobytes()


def scalar_shortcuts(key: str, dtype: DType | None) -> Shortcuts:
    """The shortcuts for a list of one value of this dtype, or for any plain value if it is None."""
    if dtype is None:
        ints = _int_shortcuts(key, np.dtype(np.int64))
        floats, arrays = _float_shortcuts(key, np.dtype(np.float32)), partial(_array_entry, key)
        return ints | floats | _string_shortcuts(key, bytes) | {np.ndarray: arrays}
    if not isinstance(dtype, np.dtype):
        return _string_shortcuts(key, dtype)
    return _float_shortcuts(key, dtype) if kind_of(dtype) == _FLOAT else _int_shortcuts(key, dtype)


def _array_entry(key: str, array: Array) -> bytes | None:
    kind = KIND_BY_DTYPE.get(array.dtype)
    return list_entry(key, kind, array.ravel()) if kind else None


def _int_shortcuts(key: str, dtype: np.dtype[Any]) -> Shortcuts:
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    high, kind = min(high, 2**63 - 1), Kind.INT
    one_byte_header = _item_header(key, kind, 1)

    def entry(value: Any) -> bytes | None:
        if not low <= (number := int(value)) <= high:
            return None
        if 0 <= number < 128:
            return one_byte_header + _ONE_BYTE_VARINTS[number]
        run = encode_varint(number if number >= 0 else number + 2**64)
        return _item_header(key, kind, len(run)) + run

    return dict.fromkeys(_INT_TYPES, entry)


def _float_shortcuts(key: str, dtype: np.dtype[Any]) -> Shortcuts:
    header = _item_header(key, Kind.FLOAT, 4)

    def entry(value: float) -> bytes | None:
        try:
            return header + _pack_float(value)
        except OverflowError:
            return None

    def half_entry(value: float) -> bytes | None:
        return entry(value) if abs(value) <= _MAX_FLOAT16 else None

    return dict.fromkeys(FLOAT_TYPES, half_entry if dtype == np.float16 else entry)


def _string_shortcuts(key: str, dtype: DType) -> Shortcuts:
    kind = Kind.BYTES

    def bytes_entry(data: bytes) -> bytes:
        return _item_header(key, kind, len(data)) + data

    def text_entry(text: str) -> bytes | None:
        try:
            return bytes_entry(text.encode())
        except UnicodeEncodeError:
            return None

    return {str: text_entry} if dtype is str else {str: text_entry, bytes: bytes_entry}


def array_shortcuts(key: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Shortcuts:
    """The shortcuts for one bytes value that holds such an array as it is in memory."""
    size = math.prod(shape) * dtype.itemsize
    header = _item_header(key, _BYTES, size)

    def bytes_entry(data: bytes) -> bytes | None:
        return header + data if len(data) == size else None

    def array_entry(array: Array) -> bytes | None:
        return header + array.tobytes() if array.shape == shape and array.dtype == dtype else None

    return {bytes: bytes_entry, np.ndarray: array_entry}
