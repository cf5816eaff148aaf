"""From flat lists to the bytes of Examples. Keys are sorted, so equal input gives equal bytes.

A batch is laid out with arrays. A lone record would drown in their fixed cost, so its fields are
joined one by one; the two give the same bytes.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from ..errors import SchemaError
from ..limits import MAX_RECORD_BYTES
from ..schema.dtypes import Kind
from ..schema.splits import splits_of
from . import assembly
from .assembly import Part, field, in_turn, only_in, repeated
from .flat import Flat, FlatColumn
from .frames import FRAMING_BYTES, HEADER_BYTES, seal
from .spans import Bytes, Offsets, Spans, new_buffer
from .varints import encode_runs, encode_varint
from .wire import CONTEXT_TAG, FEATURE_LISTS_TAG, ITEM_TAG, KEY_TAG, LENGTH_DELIMITED, VALUE_TAG

# A batch is encoded in pieces of about this much input, so that temporaries stay small.
_PIECE_BYTES = 2 << 20
# Each column of a piece has a fixed cost, which this much input makes up for.
_PIECE_BYTES_PER_COLUMN = 1 << 14
_BYTES, _FLOAT = Kind.BYTES, Kind.FLOAT


def encode_frames(
    context: Mapping[str, FlatColumn], feature_lists: Mapping[str, FlatColumn] | None, count: int
) -> Iterator[tuple[Bytes, Offsets]]:
    """The framed records in pieces, each with the bounds of its frames."""
    groups = [context] if feature_lists is None else [context, feature_lists]
    columns = [column for group in groups for column in group.values()]
    size = sum(column.rough_bytes() for column in columns) + FRAMING_BYTES * count
    piece_bytes = max(_PIECE_BYTES, _PIECE_BYTES_PER_COLUMN * len(columns))
    step = max(1, count * piece_bytes // max(1, size))
    bounds = np.append(np.arange(0, count, step), count)
    pieces = [
        {
            key: column.pieces(bounds)
            for key, column in sorted(group.items(), key=lambda item: item[0])
        }
        for group in groups
    ]
    for start, end in pairwise(bounds.tolist()):
        maps = [
            field(
                tag,
                in_turn(
                    [_entry(key, next(piece), end - start) for key, piece in group.items()],
                    end - start,
                ),
            )
            for tag, group in zip((CONTEXT_TAG, FEATURE_LISTS_TAG), pieces, strict=False)
        ]
        yield _framed(in_turn(maps, end - start))


def _framed(messages: Part) -> tuple[Bytes, Offsets]:
    _require_size(int(messages.lengths.max()))
    bounds = splits_of(messages.lengths + FRAMING_BYTES)
    buffer, payloads = (
        new_buffer(int(bounds[-1])),
        Spans(bounds[:-1] + HEADER_BYTES, messages.lengths),
    )
    messages.write(buffer, payloads.starts)
    seal(buffer, payloads)
    return buffer[: bounds[-1]], bounds


def _entry(key: str, column: FlatColumn, count: int) -> Part:
    value = _features(column)
    present = len(value.lengths)
    key_field = assembly.constant(_key_field(key), present)
    return only_in(
        column.rows, field(ITEM_TAG, in_turn([key_field, field(VALUE_TAG, value)], present)), count
    )


def _features(column: FlatColumn) -> Part:
    """The body of a Feature, or of a FeatureList, for each record that has the key."""
    rows = None if column.has_kind is None else column.has_kind.nonzero()[0]
    counts = column.counts if rows is None else column.counts[rows]
    if column.kind == Kind.NONE:
        features = in_turn([], len(column.counts))
    else:
        lists = field(column.kind << 3 | LENGTH_DELIMITED, _list_bodies(column, counts))
        features = only_in(rows, lists, len(column.counts))
    if column.step_counts is None:
        return features
    return repeated(field(ITEM_TAG, features), column.step_counts)


def _list_bodies(column: FlatColumn, counts: Offsets) -> Part:
    if column.kind == _BYTES:
        return repeated(field(ITEM_TAG, assembly.strings(column.values)), counts)
    # An empty list has no run at all.
    rows = None if np.count_nonzero(counts) == len(counts) else counts.nonzero()[0]
    filled = counts if rows is None else counts[rows]
    if column.kind == _FLOAT:
        data, lengths = np.ascontiguousarray(column.values, "<f4").view(np.uint8), 4 * filled
    else:
        data, lengths = encode_runs(np.asarray(column.values, np.int64), filled)
    return only_in(rows, field(ITEM_TAG, assembly.runs(data, lengths)), len(counts))


def encode_record(
    context: Mapping[str, Flat], feature_lists: Mapping[str, FlatColumn] | None
) -> bytes:
    """One payload. Each of the feature lists is a column of one record."""
    entries: list[bytes] = []
    for key in sorted(context):
        kind, values = context[key]
        if len(values) != 1:
            body = _list_body(kind, values)
            entries += _entry_header(key, kind, len(body), False), body
            continue
        # A list of one value is its run, with the run's header folded into the entry's.
        if kind == _BYTES:
            run = values[0]
        else:
            run = (
                struct.pack("<f", values[0])
                if kind == _FLOAT
                else encode_varint(int(values[0]) % 2**64)
            )
        entries += _entry_header(key, kind, len(run), True), run
    parts = [_header(CONTEXT_TAG, sum(map(len, entries))), *entries]
    if feature_lists is not None:
        entries = [_steps_entry(key, feature_lists[key]) for key in sorted(feature_lists)]
        parts += _header(FEATURE_LISTS_TAG, sum(map(len, entries))), *entries
    payload = b"".join(parts)
    _require_size(len(payload))
    return payload


def _list_body(kind: Kind, values: Any) -> bytes:
    if kind == _BYTES or not len(values):
        return b"".join([part for item in values for part in (_header(ITEM_TAG, len(item)), item)])
    if kind == _FLOAT:
        run = np.asarray(values, "<f4").tobytes()
    elif (numbers := np.asarray(values, np.int64)).view(np.uint64).max() < 128:
        run = numbers.astype(np.uint8).tobytes()
    else:
        from ..proto import Int64List

        return Int64List(value=numbers.tolist()).SerializeToString()
    return _header(ITEM_TAG, len(run)) + run


def _steps_entry(key: str, column: FlatColumn) -> bytes:
    steps = field(
        ITEM_TAG, _features(FlatColumn(column.kind, column.values, column.counts, column.has_kind))
    )
    splits = splits_of(steps.lengths)
    body = new_buffer(int(splits[-1]))
    steps.write(body, splits[:-1])
    return _entry_header(key, Kind.NONE, int(splits[-1]), False) + body[: splits[-1]].tobytes()


@lru_cache(maxsize=4096)
def _entry_header(key: str, kind: Kind, size: int, is_run: bool) -> bytes:
    """All that comes before `size` bytes of a run, of a list's body, or with no kind of a value."""
    header = _header(ITEM_TAG, size) if is_run else b""
    if kind != Kind.NONE:
        header = _header(kind << 3 | LENGTH_DELIMITED, len(header) + size) + header
    header = _key_field(key) + _header(VALUE_TAG, len(header) + size) + header
    return _header(ITEM_TAG, len(header) + size) + header


def _header(tag: int, length: int) -> bytes:
    return bytes((tag, length)) if length < 128 else bytes((tag,)) + encode_varint(length)


def _key_field(key: str) -> bytes:
    try:
        encoded = key.encode()
    except UnicodeEncodeError:
        raise SchemaError(f"the key {key!r} is not valid Unicode.", key=key) from None
    return _header(KEY_TAG, len(encoded)) + encoded


def _require_size(size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise SchemaError(
            f"the record would take {size:,} bytes, and protobuf reads less than 2 GiB."
        )
