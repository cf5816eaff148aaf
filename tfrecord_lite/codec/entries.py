"""A lone record, joined from its map entries: `key, Feature` or `key, FeatureList`.

One record would drown in the fixed cost of the arrays that `encoder` lays a batch out with. The two
give the same bytes.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from ..proto import Int64List
from ..schema.dtypes import Array, Kind
from ..schema.splits import splits_of
from .encoder import encode_steps, field_header, key_field, list_tag, require_record_size
from .flat import Flat, FlatColumn
from .varints import encode_varint
from .wire import CONTEXT_TAG, FEATURE_LISTS_TAG, ITEM_TAG, VALUE_TAG

# Up to this many steps, joining them one by one is done before the array calls have started.
_FEW_STEPS = 24
# Up to this many ints, protobuf is done before NumPy has found the largest.
_FEW_INTS = 16
# An enum's attributes are slow to look up.
_NONE, _BYTES, _FLOAT, _INT = Kind.NONE, Kind.BYTES, Kind.FLOAT, Kind.INT


def join_record(context: Mapping[str, bytes], feature_lists: Mapping[str, bytes] | None) -> bytes:
    """The payload that holds these entries, in the order of their keys."""
    parts = _map_parts(CONTEXT_TAG, context)
    if feature_lists is not None:
        parts += _map_parts(FEATURE_LISTS_TAG, feature_lists)
    payload = b"".join(parts)
    require_record_size(len(payload))
    return payload


def _map_parts(tag: int, by_key: Mapping[str, bytes]) -> list[bytes]:
    header = field_header(tag, sum(map(len, by_key.values())))
    return [header, *map(by_key.__getitem__, sorted(by_key))]


def list_entry(key: str, flat: Flat) -> bytes:
    feature = _feature(*flat)
    return _entry_header(key, len(feature)) + feature


def steps_entry(key: str, column: FlatColumn) -> bytes:
    """The column is that of one record."""
    steps = _steps(column)
    return _entry_header(key, len(steps)) + steps


@lru_cache(maxsize=4096)
def item_header(key: str, kind: Kind, size: int) -> bytes:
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
    elif len(values) > _FEW_INTS and values.view(np.uint64).max() < 128:
        return _feature_header(kind, len(values)) + values.astype(np.uint8).tobytes()
    else:
        message = Int64List()
        message.value.extend(values.tolist())
        body = message.SerializeToString()
    return field_header(list_tag(kind), len(body)) + body


def _steps(column: FlatColumn) -> bytes:
    kind, values, counts = column.kind, column.values, column.counts
    if len(values) and not np.count_nonzero(counts != counts[0]):
        if kind == _FLOAT:
            return _even_float_steps(values.reshape(len(counts), -1))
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
    """Steps of one int are mostly labels or tokens, which repeat."""
    run = encode_varint(number % 2**64)
    return _step(_feature_header(_INT, len(run)) + run)


def _even_float_steps(rows: Array) -> bytes:
    """Steps of one size all have the same header."""
    data = np.ascontiguousarray(rows, "<f4").view(np.uint8)
    size = data.shape[1]
    header = _feature_header(_FLOAT, size)
    header = field_header(ITEM_TAG, len(header) + size) + header
    steps = np.empty((len(rows), len(header) + size), np.uint8)
    steps[:, : len(header)] = np.frombuffer(header, np.uint8)
    steps[:, len(header) :] = data
    return steps.tobytes()
