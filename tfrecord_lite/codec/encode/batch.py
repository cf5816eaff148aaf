"""Serializing a batch of records with array operations, from flat columns to frames.

Keys are sorted, so equal input gives equal bytes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from ...errors import SchemaError
from ...limits import MAX_RECORD_BYTES
from ...schema.dtypes import Kind
from ...schema.splits import lengths_of
from ..wire.fields import (
    CONTEXT_TAG,
    FEATURE_LISTS_TAG,
    ITEM_TAG,
    KEY_TAG,
    LENGTH_DELIMITED,
    VALUE_TAG,
)
from ..wire.frames import FRAMING_BYTES, frame_all
from ..wire.spans import Bytes, Offsets, Spans, new_buffer
from ..wire.varints import encode_runs
from . import assembly
from .assembly import Fragment, concatenated, field, field_header, only_in, repeated
from .columns import FlatColumn

# A batch is encoded in pieces of about this much input, so that temporary arrays stay small.
_PIECE_BYTES = 6 << 20
# Each column of a piece has a fixed cost, so a batch with many columns gets larger pieces.
_PIECE_BYTES_PER_COLUMN = 1 << 14


def encode_frames(
    context: Mapping[str, FlatColumn], feature_lists: Mapping[str, FlatColumn] | None, count: int
) -> Iterator[tuple[Bytes, Offsets]]:
    """The framed records in pieces, each with the bounds of its frames.

    A record that is too large raises an error before this returns.
    """
    maps = {CONTEXT_TAG: context}
    if feature_lists is not None:
        maps[FEATURE_LISTS_TAG] = feature_lists
    columns = [column for group in maps.values() for column in group.values()]
    size = sum(column.rough_bytes() for column in columns) + FRAMING_BYTES * count
    piece_bytes = max(_PIECE_BYTES, _PIECE_BYTES_PER_COLUMN * len(columns))
    # Ints shrink as they are encoded. Other values keep their size, and should stay in the cache.
    weight = size + 2 * sum(column.rough_bytes() for column in columns if column.kind != Kind.INT)
    step = max(1, count * piece_bytes // max(1, weight))
    bounds = np.append(np.arange(0, count, step), count)
    if size > MAX_RECORD_BYTES // 2:
        for messages in _messages(maps, bounds):
            require_record_size(int(messages.lengths.max()))
    return (frame_all(each.lengths, each.write) for each in _messages(maps, bounds))


def _messages(maps: Mapping[int, Mapping[str, FlatColumn]], bounds: Offsets) -> Iterator[Fragment]:
    """The records between each two bounds. `maps` has the columns of each field, by its tag."""
    pieces = {
        tag: {key: group[key].pieces(bounds) for key in sorted(group)}
        for tag, group in maps.items()
    }
    for count in lengths_of(bounds).tolist():
        fields = []
        for tag, group in pieces.items():
            entries = [_entry(key, next(columns), count) for key, columns in group.items()]
            fields.append(field(tag, concatenated(entries)))
        messages = concatenated(fields)
        yield messages._replace(lengths=messages.each_length(count))


def _entry(key: str, column: FlatColumn, count: int) -> Fragment:
    body = concatenated([assembly.constant(key_field(key)), field(VALUE_TAG, _features(column))])
    return only_in(column.rows, field(ITEM_TAG, body), count)


def _features(column: FlatColumn) -> Fragment:
    """The body of a Feature, or of a FeatureList, for each record that has the key."""
    rows = None if column.has_kind is None else column.has_kind.nonzero()[0]
    counts = column.counts if rows is None else column.counts[rows]
    if column.kind == Kind.NONE:
        features = concatenated([])
    else:
        lists = field(list_tag(column.kind), _list_bodies(column, counts))
        features = only_in(rows, lists, len(column.counts))
    if column.step_counts is None:
        return features
    return repeated(field(ITEM_TAG, features), column.step_counts)


def _list_bodies(column: FlatColumn, counts: Offsets) -> Fragment:
    if column.kind == Kind.BYTES:
        return repeated(field(ITEM_TAG, assembly.strings(column.values)), counts)
    if column.kind == Kind.FLOAT and (width := Spans(counts, counts).shared_length()):
        floats = np.ascontiguousarray(column.values, "<f4").reshape(-1, width)
        return field(ITEM_TAG, assembly.strings(floats.view(np.uint8)))
    # An empty list has no run at all.
    rows = None if np.count_nonzero(counts) == len(counts) else counts.nonzero()[0]
    filled = counts if rows is None else counts[rows]
    if column.kind == Kind.FLOAT:
        data, lengths = np.ascontiguousarray(column.values, "<f4").view(np.uint8), 4 * filled
    else:
        data, lengths = encode_runs(np.asarray(column.values, np.int64), filled)
    return only_in(rows, field(ITEM_TAG, assembly.runs(data, lengths)), len(counts))


def encode_steps(column: FlatColumn) -> bytes:
    """The body of the FeatureList of a column that has one record."""
    steps = _features(column)
    size = int(steps.each_length(1)[0])
    buffer = new_buffer(size)
    steps.write(buffer, np.zeros(1, np.int64))
    return buffer[:size].tobytes()


def list_tag(kind: Kind) -> int:
    return kind << 3 | LENGTH_DELIMITED


def key_field(key: str) -> bytes:
    try:
        encoded = key.encode()
    except UnicodeEncodeError:
        raise SchemaError(f"the key {key!r} is not valid Unicode.", key=key) from None
    return field_header(KEY_TAG, len(encoded)) + encoded


def require_record_size(size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise SchemaError(
            f"the record would take {size:,} bytes, and protobuf reads less than 2 GiB."
        )
