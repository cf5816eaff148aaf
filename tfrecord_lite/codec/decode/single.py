"""The short path for one record, on which the vectorized decoder would spend 200 to 400 µs.

It gives exactly what `Decoder.decode` and `to_records` give, or else nothing. A record that is not
canonical or does not fit the schema is left to them, so all errors are worded in one place.

Protobuf's compiled code decodes long lists of ints, but not the whole record. That would copy a
large value twice more, and would change the bits of some NaNs.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, cached_property, lru_cache
from typing import Any, TypeAlias

import numpy as np

from ...errors import SchemaError, TFRecordError
from ...schema import features
from ...schema.dtypes import Array, DType, Kind, kind_of, object_array
from ..wire.fields import (
    BYTES_LIST_TAG,
    FLOAT_LIST_TAG,
    INT64_LIST_TAG,
    ITEM_TAG,
    NonCanonicalError,
)
from ..wire.single import (
    Bounds,
    Cells,
    UnusualRecordError,
    find_run,
    find_strings,
    header_of_run,
    read_maps,
    read_varints,
)
from ..wire.spans import PADDING, Bytes, Spans
from ..wire.varints import encode_varint
from .columns import Column, FixedLenColumn, RaggedColumn, VarLenColumn, to_sparse
from .lists import Lists, to_numbers
from .table import ABSENT_LENGTH, FeatureTable, KeyRequest, RequestedKeys

# Reads the Feature `data[start:end]`. One that is absent or has no kind is empty.
_Reader: TypeAlias = Callable[[bytes, int, int], Any]

_ABSENT = (0, 0)
_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)
_BYTE, _STORED_FLOAT = np.dtype(np.uint8), np.dtype("<f4")
# Up to this many bytes of varints, a Python loop is faster than a call of protobuf.
_SHORT_RUN_BYTES = 24


class RecordDecoder:
    """Decodes single records under one schema. Threads may share it."""

    def __init__(self, columns: list[Column[Any]], requested: RequestedKeys) -> None:
        self._requested = requested
        self._plan = [
            (column.name, encode_key(column.requests()[0].key), reader_for(column), column)
            for column in columns
        ]
        self._keys = set(map(encode_key, requested.features.rows))
        self._list_keys = set(map(encode_key, requested.feature_lists.rows))

    def decode(self, data: bytes, start: int, end: int) -> dict[str, Any] | None:
        """The record in the payload `data[start:end]`, or None if it needs the block decoder."""
        try:
            cells, list_cells = read_maps(data, start, end)
            if self._requested.is_complete and not (
                cells.keys() <= self._keys and list_cells.keys() <= self._list_keys
            ):
                return None
            record, table = {}, None
            for name, key, read, column in self._plan:
                if read is not None:
                    start, end = cells.get(key, _ABSENT)
                    record[name] = read(data, start, end)
                else:
                    table = table or _RecordTable(self._requested, data, cells, list_cells)
                    (record[name],) = column.to_records(column.decode(table))
            return record
        except (UnusualRecordError, NonCanonicalError, UnicodeError, TFRecordError):
            return None


def encode_key(key: str) -> bytes:
    return key.encode(errors="surrogatepass")


def reader_for(column: Column[Any]) -> _Reader | None:
    """A reader for the most common features. The others are decoded by their column."""
    feature = column.feature
    if column.has_steps:
        return None
    if type(column) is FixedLenColumn:
        return _fixed_reader(feature)
    if type(column) is RaggedColumn and not feature.partitions:
        return list_reader(feature.dtype)
    if type(column) is VarLenColumn:
        read = list_reader(feature.dtype)
        return lambda data, start, end: to_sparse(read(data, start, end))
    if type(feature) is features.RawFeature:
        return _raw_reader(feature)
    return None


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
        return values.reshape(shape) if shape else values[0]

    def read_one_int(data: bytes, start: int, end: int) -> Any:
        if 0 < end - start <= _SHORT_RUN_BYTES:
            number = _sole_int(data[start:end])
            if number is not None:
                return number
        return read(data, start, end)

    def read_one_string(data: bytes, start: int, end: int) -> Any:
        bounds = find_strings(data, start, end)
        return data[slice(*bounds[0])] if len(bounds) == 1 else read(data, start, end)

    scalar_readers: dict[_Reader, _Reader] = {
        _read_ints: read_one_int,
        _read_bytes: read_one_string,
    }
    return read if shape else scalar_readers.get(read_list, read)


@lru_cache(maxsize=4096)
def _sole_int(feature: bytes) -> np.int64 | None:
    """The number in a Feature that holds one. This commonest of features is often a label."""
    numbers = read_varints(feature[find_run(feature, 0, len(feature), INT64_LIST_TAG) :])
    return np.int64(numbers[0]) if len(numbers) == 1 else None


def _raw_reader(feature: features.RawFeature) -> _Reader | None:
    """A reader if each value is just the memory of an array of one shape."""
    shape: Any = feature.shape
    is_fixed = len(shape) > 0 and all(isinstance(size, int) and size > 0 for size in shape)
    is_verbatim = feature.dtype.isnative and feature.dtype != bool and not feature.compression
    if feature.sequence or not (is_fixed and is_verbatim):
        return None
    dtype, size = feature.dtype, math.prod(shape) * feature.dtype.itemsize
    header = header_of_run(BYTES_LIST_TAG, size)
    length = len(header) + size

    def read(data: bytes, start: int, end: int) -> Array:
        if end - start != length or not data.startswith(header, start):
            raise UnusualRecordError
        return np.ndarray(shape, dtype, data, end - size).copy()

    return read


def list_reader(dtype: DType) -> _Reader:
    """A reader of all of a Feature's values, as a new 1-D array of this dtype."""
    if not isinstance(dtype, np.dtype):
        return _read_bytes if dtype is bytes else _read_text
    read = _read_floats if kind_of(dtype) == Kind.FLOAT else _read_ints
    if dtype in (_INT64, _FLOAT32):
        return read
    return lambda data, start, end: to_numbers(read(data, start, end), dtype, "")


def _read_bytes(data: bytes, start: int, end: int) -> Array:
    return object_array([data[low:high] for low, high in find_strings(data, start, end)])


def _read_text(data: bytes, start: int, end: int) -> Array:
    return object_array([data[low:high].decode() for low, high in find_strings(data, start, end)])


def _read_floats(data: bytes, start: int, end: int) -> Array:
    start = find_run(data, start, end, FLOAT_LIST_TAG)
    if (end - start) & 3:
        raise UnusualRecordError
    return np.frombuffer(data, _STORED_FLOAT, (end - start) >> 2, start).astype(_FLOAT32)


def _read_ints(data: bytes, start: int, end: int) -> Array:
    run = data[find_run(data, start, end, INT64_LIST_TAG) : end]
    if run.isascii():
        return np.frombuffer(run, _BYTE).astype(_INT64)
    if len(run) <= _SHORT_RUN_BYTES:
        return np.array(read_varints(run), _INT64)
    parse, failure = _int64_list_parser()
    try:
        return np.array(parse(b"%c%b%b" % (ITEM_TAG, encode_varint(len(run)), run)).value, _INT64)
    except failure:
        raise UnusualRecordError from None


@cache
def _int64_list_parser() -> tuple[Callable[[bytes], Any], type[Exception]]:
    """Imported when first needed, to keep protobuf out of the package's start-up."""
    from google.protobuf.message import DecodeError

    from ...proto import Int64List

    return Int64List.FromString, DecodeError


class _RecordTable(FeatureTable):
    """The table of one record whose cells are already known, so that it needs no scan."""

    size = 1

    def __init__(self, requested: RequestedKeys, data: bytes, cells: Cells, lists: Cells) -> None:
        self._requested, self._data, self._cells, self._list_cells = requested, data, cells, lists

    @cached_property
    def buffer(self) -> Bytes:  # type: ignore[override]
        return np.frombuffer(self._data + bytes(PADDING), np.uint8)

    def lists(self, request: KeyRequest) -> Lists:
        cell = self._cells.get(encode_key(request.key))
        start, end = cell or _ABSENT
        kind = request.kind if start < end else Kind.NONE if cell else Kind.ABSENT
        values: Any
        if request.kind == Kind.BYTES:
            values = _to_spans(find_strings(self._data, start, end))
        else:
            read = _read_floats if request.kind == Kind.FLOAT else _read_ints
            values = read(self._data, start, end)
        return Lists(np.array([kind], np.uint8), np.array([len(values)], np.int64), values)

    def cells(self, request: KeyRequest) -> Spans:
        cells = self._list_cells if request.has_steps else self._cells
        return _to_spans([cells.get(encode_key(request.key), (0, ABSENT_LENGTH))])

    def missing(self, request: KeyRequest, record: int, advice: str) -> SchemaError:
        raise UnusualRecordError


def _to_spans(bounds: list[Bounds]) -> Spans:
    starts, ends = np.array(bounds, np.int64).reshape(-1, 2).T
    return Spans(starts.copy(), ends - starts)
