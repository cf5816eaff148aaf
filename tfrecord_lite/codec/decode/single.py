"""The short path for one record, on which the vectorized decoder would spend 200 to 500 µs.

It gives exactly what `Decoder.decode` and `to_records` give, or else nothing. A record that is not
canonical (see `wire/fields.py`) or does not fit the schema is left to them, so all errors are
worded in one place.

Python walks the record, and protobuf's compiled classes decode its lists of ints and of steps.
Giving protobuf the whole record, with the checks that it then needs to agree with the block
decoder, gains under a tenth at best. For labels, masks and large values it takes up to 1.7 times as
long.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from ...errors import SchemaError, TFRecordError
from ...schema import features
from ...schema.dtypes import Array, DType, Kind, kind_of, object_array
from ..wire.fields import (
    BYTES_LIST_TAG,
    CONTEXT_TAG,
    FEATURE_LISTS_TAG,
    FLOAT_LIST_TAG,
    INT64_LIST_TAG,
    ITEM_TAG,
    KEY_TAG,
    VALUE_TAG,
    Bounds,
    UnusualRecordError,
    read_field,
)
from ..wire.spans import PADDING, Bytes, Spans
from ..wire.varints import field_headers
from .columns import (
    Column,
    FixedLenColumn,
    PaddedColumn,
    RaggedColumn,
    VarLenColumn,
    ragged,
    to_sparse,
)
from .lists import Lists, to_numbers
from .protobuf_fallback import load_protobuf
from .table import ABSENT_LENGTH, FeatureTable, KeyRequest, RequestedKeys, encode_key

# The value of each key of a map.
Cells: TypeAlias = dict[bytes, Bounds]
# Reads the Feature or FeatureList `data[start:end]`, which is empty if it is absent or has no kind.
# It returns None to leave the value to its column.
_Reader: TypeAlias = Callable[[bytes, int, int], Any]

_ABSENT = (0, 0)
_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)
_BYTE, _STORED_FLOAT = np.dtype(np.uint8), np.dtype("<f4")
_LIST_FIELDS = {Kind.BYTES: "bytes_list", Kind.FLOAT: "float_list", Kind.INT: "int64_list"}
# For more entries or strings than this, the vectorized decoder is faster even on one record.
_MAX_ITEMS = 1024
# Up to this many ints, a Python list of them is faster than asking protobuf for an array.
_FEW_INTS = 72
# Protobuf is the faster way through a FeatureList of up to this size.
_SHORT_STEPS_BYTES = 2048
# A Feature with one int has two tags, two lengths and a varint.
_MAX_SOLE_INT_BYTES = 14


class RecordDecoder:
    """Decodes single records under one schema. Threads may share it."""

    def __init__(self, columns: list[Column[Any]], requested: RequestedKeys) -> None:
        self._requested = requested
        self._plan = [
            (c.name, c.has_steps, encode_key(c.requests()[0].key), reader_for(c), c)
            for c in columns
        ]
        self._keys, self._list_keys = (set(map(encode_key, rows)) for rows in requested.rows)

    def decode(self, data: bytes, start: int, end: int) -> dict[str, Any] | None:
        """The record in the payload `data[start:end]`, or None if it needs the block decoder."""
        try:
            maps = _read_maps(data, start, end)
            if (maps[1] or self._list_keys or self._requested.is_complete) and self._is_odd(*maps):
                return None
            record, table = {}, None
            for name, has_steps, key, read, column in self._plan:
                start, end = maps[has_steps].get(key, _ABSENT)
                if read is None or (value := read(data, start, end)) is None:
                    table = table or _RecordTable(self._requested, data, maps)
                    (value,) = column.to_records(column.decode(table))
                record[name] = value
            return record
        except (UnusualRecordError, UnicodeError, TFRecordError):
            return None

    def _is_odd(self, cells: Cells, list_cells: Cells) -> bool:
        """Whether a key is new to a complete schema, or is only in the wrong map."""
        keys, list_keys = cells.keys(), list_cells.keys()
        if self._requested.is_complete:
            return not (keys <= self._keys and list_keys <= self._list_keys)
        misplaced = self._keys.intersection(list_cells) ^ self._list_keys.intersection(cells)
        return bool(misplaced) and not misplaced <= keys & list_keys


def _read_maps(data: bytes, position: int, end: int) -> list[Cells]:
    """The features and the feature lists of the payload `data[position:end]`."""
    maps = []
    for tag in CONTEXT_TAG, FEATURE_LISTS_TAG:
        cells: Cells = {}
        if position < end and data[position] == tag:
            start, map_end = read_field(data, position, tag)
            cells, position = read_entries(data, start, map_end)
            if position != map_end:
                raise UnusualRecordError
        maps.append(cells)
    if position != end:
        raise UnusualRecordError
    return maps


def read_entries(data: bytes, position: int, stop: int) -> tuple[Cells, int]:
    """The entries that start before `stop`, and where the last one ends, perhaps past the data.

    Each entry must be exactly `0A length 0A length key 12 length value`.
    """
    cells: Cells = {}
    try:
        for _ in range(_MAX_ITEMS + 1):
            if position >= stop:
                return cells, position
            if (length := data[position + 1]) < 128:
                # All three lengths take one byte. Calling `read_field` would take twice as long.
                key_start = position + 4
                key_end = key_start + data[position + 3]
                if data[position] != ITEM_TAG or data[position + 2] != KEY_TAG:
                    raise UnusualRecordError
                position += 2 + length
                start = key_end + 2
                if data[key_end] != VALUE_TAG or start + data[key_end + 1] != position:
                    raise UnusualRecordError
            else:
                start, position = read_field(data, position, ITEM_TAG)
                key_start, key_end = read_field(data, start, KEY_TAG)
                start, value_end = read_field(data, key_end, VALUE_TAG)
                if value_end != position:
                    raise UnusualRecordError
            # If a record repeats a key, the last entry wins, as in protobuf.
            cells[data[key_start:key_end]] = start, position
    except IndexError:  # The key of an entry runs past the end of the data.
        raise UnusualRecordError from None
    raise UnusualRecordError


def _skip_header(data: bytes, start: int, end: int, tag: int) -> int:
    """The start of the body of the one field that fills `data[start:end]`, if that is not empty."""
    if start == end:
        return end
    if 1 < end - start < 130 and data[start] == tag and data[start + 1] == end - start - 2:
        return start + 2
    body_start, body_end = read_field(data, start, tag)
    if body_end != end:
        raise UnusualRecordError
    return body_start


def _find_strings(data: bytes, position: int, end: int) -> list[Bounds]:
    """The values of the BytesList `data[position:end]`."""
    values: list[Bounds] = []
    while position < end and len(values) < _MAX_ITEMS:
        values.append(bounds := read_field(data, position, ITEM_TAG))
        position = bounds[1]
    if position != end:
        raise UnusualRecordError
    return values


def reader_for(column: Column[Any]) -> _Reader | None:
    """A reader for the most common features. The others are decoded by their column."""
    feature, column_type = column.feature, type(column)
    is_flat_ragged = column_type is RaggedColumn and not feature.partitions
    if column.has_steps:
        return _steps_reader(feature) if is_flat_ragged or column_type is PaddedColumn else None
    if column_type is FixedLenColumn:
        return _fixed_reader(feature)
    if is_flat_ragged:
        return list_reader(feature.dtype)
    if column_type is VarLenColumn:
        read = list_reader(feature.dtype)
        return lambda data, start, end: to_sparse(read(data, start, end))
    return _raw_reader(feature) if type(feature) is features.RawFeature else None


def _fixed_reader(feature: features.FixedLenFeature) -> _Reader:
    shape, size, default = feature.shape, math.prod(feature.shape), feature.default_value
    read_list = list_reader(feature.dtype)

    def read(data: bytes, start: int, end: int) -> Any:
        if start == end:
            if default is None:
                raise UnusualRecordError
            return np.full(shape, default) if shape else default[()]
        values = read_list(data, start, end)
        if len(values) != size:
            raise UnusualRecordError
        return values if len(shape) == 1 else values.reshape(shape) if shape else values[0]

    def read_one_int(data: bytes, start: int, end: int) -> Any:
        number = _sole_int(data[start:end]) if end - start <= _MAX_SOLE_INT_BYTES else None
        return read(data, start, end) if number is None else number

    def read_one_string(data: bytes, start: int, end: int) -> Any:
        values = _read_strings(data, start, end)
        return values[0] if len(values) == 1 else read(data, start, end)

    if not shape and read_list is _read_ints:
        return read_one_int
    return read_one_string if not shape and feature.dtype is bytes else read


@lru_cache(maxsize=4096)
def _sole_int(feature: bytes) -> Any:
    """The number in a Feature that holds one. This commonest of features is often a label."""
    size = len(feature) - 4
    if size < 1 or feature[:4] != bytes((INT64_LIST_TAG, size + 2, ITEM_TAG, size)):
        return None
    number = feature[-1]
    for byte in feature[-2:3:-1]:
        if byte < 128:
            return None
        number = (number - 1 << 7) + byte  # The 1 cancels the continuation bit.
    is_valid = feature[-1] < 128 and number < 1 << 64
    return np.int64(number - (number >> 63 << 64)) if is_valid else None


def _raw_reader(feature: features.RawFeature) -> _Reader | None:
    """A reader if each value is just the memory of an array of one shape."""
    shape: Any = feature.shape
    is_fixed = len(shape) > 0 and all(isinstance(size, int) and size > 0 for size in shape)
    is_verbatim = feature.dtype.isnative and feature.dtype != bool and not feature.compression
    if feature.sequence or not (is_fixed and is_verbatim):
        return None
    dtype, size = feature.dtype, math.prod(shape) * feature.dtype.itemsize
    header = field_headers(size, BYTES_LIST_TAG, ITEM_TAG)
    length = len(header) + size

    def read(data: bytes, start: int, end: int) -> Array:
        if end - start != length or not data.startswith(header, start):
            raise UnusualRecordError
        return np.ndarray(shape, dtype, data, end - size).copy()

    return read


def _steps_reader(feature: features.FixedLenSequenceFeature | features.RaggedFeature) -> _Reader:
    """A reader of short FeatureLists in which every step has values."""
    dtype, kind = feature.dtype, kind_of(feature.dtype)
    field, proto = _LIST_FIELDS[kind], load_protobuf()
    stored: Any = {Kind.INT: _INT64, Kind.FLOAT: _FLOAT32}.get(kind, object)

    def read(data: bytes, start: int, end: int) -> Any:
        if not (0 < end - start <= _SHORT_STEPS_BYTES and proto.is_upb):
            return None
        message = _parse(proto.classes.FeatureList, data[start:end])
        message.DiscardUnknownFields()
        if message.SerializeToString() != data[start:end]:
            raise UnusualRecordError
        rows = [getattr(step, field).value[:] for step in message.feature]
        flat, lengths = list(chain.from_iterable(rows)), list(map(len, rows))
        # A step of another kind looks empty, and a NaN's bits may change in a Python float.
        if not all(lengths) or (kind == Kind.FLOAT and math.isnan(sum(flat))):
            return None
        values = np.fromiter(map(bytes.decode, flat) if dtype is str else flat, stored, len(flat))
        if isinstance(dtype, np.dtype) and dtype != stored:
            values = to_numbers(values, dtype, "")
        if isinstance(feature, features.RaggedFeature):
            return ragged(values, np.array(lengths), feature.row_splits_dtype)
        is_even = lengths.count(math.prod(feature.shape)) == len(rows)
        return values.reshape(len(rows), *feature.shape) if is_even else None

    return read


def list_reader(dtype: DType) -> _Reader:
    """A reader of all of a Feature's values, as a new 1-D array of this dtype."""
    if dtype is bytes:
        return lambda data, start, end: object_array(_read_strings(data, start, end))
    if not isinstance(dtype, np.dtype):
        return lambda *feature: object_array(list(map(bytes.decode, _read_strings(*feature))))
    read = _read_floats if kind_of(dtype) == Kind.FLOAT else _read_ints
    if dtype in (_INT64, _FLOAT32):
        return read
    return lambda data, start, end: to_numbers(read(data, start, end), dtype, "")


def _read_strings(data: bytes, start: int, end: int) -> list[bytes]:
    position, values = _skip_header(data, start, end, BYTES_LIST_TAG), []
    # For short strings, the calls in `_find_strings` would take three times as long.
    while (
        position + 1 < end and (length := data[position + 1]) < 128 and data[position] == ITEM_TAG
    ):
        position += 2 + length
        values.append(data[position - length : position])
    if position != end:
        values += [data[low:high] for low, high in _find_strings(data, position, end)]
    return values


def _read_floats(data: bytes, start: int, end: int) -> Array:
    start = _skip_header(data, _skip_header(data, start, end, FLOAT_LIST_TAG), end, ITEM_TAG)
    if (end - start) & 3:
        raise UnusualRecordError
    return np.frombuffer(data, _STORED_FLOAT, (end - start) >> 2, start).astype(_FLOAT32)


def _read_ints(data: bytes, start: int, end: int) -> Array:
    start = _skip_header(data, start, end, INT64_LIST_TAG)
    run = data[_skip_header(data, start, end, ITEM_TAG) : end]
    if run.isascii():
        return np.frombuffer(run, _BYTE).astype(_INT64)
    # The list is known to be exactly one field, so every backend of protobuf reads it alike.
    numbers = _parse(load_protobuf().classes.Int64List, data[start:end]).value
    return np.array(numbers[:] if len(numbers) <= _FEW_INTS else numbers, _INT64)


def _parse(message_class: Any, data: bytes) -> Any:
    try:
        return message_class.FromString(data)
    except load_protobuf().failures:
        raise UnusualRecordError from None


class _RecordTable(FeatureTable):
    """The table of one record whose cells are already known, so that it needs no scan."""

    size = 1

    def __init__(self, requested: RequestedKeys, data: bytes, maps: list[Cells]) -> None:
        self._requested, self._data, self._maps = requested, data, maps

    @cached_property
    def buffer(self) -> Bytes:  # type: ignore[override]
        return np.frombuffer(self._data + bytes(PADDING), np.uint8)

    def lists(self, request: KeyRequest) -> Lists:
        cell = self._maps[False].get(encode_key(request.key))
        start, end = cell or _ABSENT
        kind = request.kind if start < end else Kind.NONE if cell else Kind.ABSENT
        values: Any
        if request.kind == Kind.BYTES:
            start = _skip_header(self._data, start, end, BYTES_LIST_TAG)
            values = _to_spans(_find_strings(self._data, start, end))
        else:
            read = _read_floats if request.kind == Kind.FLOAT else _read_ints
            values = read(self._data, start, end)
        return Lists(np.array([kind], np.uint8), np.array([len(values)], np.int64), values)

    def cells(self, request: KeyRequest) -> Spans:
        cells = self._maps[request.has_steps]
        return _to_spans([cells.get(encode_key(request.key), (0, ABSENT_LENGTH))])

    def missing(self, request: KeyRequest, record: int, advice: str) -> SchemaError:
        raise UnusualRecordError


def _to_spans(bounds: list[Bounds]) -> Spans:
    starts = np.array([start for start, _ in bounds], np.int64)
    return Spans(starts, np.array([end - start for start, end in bounds], np.int64))
