"""Serializing many records at once: first all the lengths, then one scatter per fragment.

A `Fragment` stands for the same range of bytes in every message, such as one field. Fragments nest
as the fields of `example.proto` do. Keys are sorted, so equal input gives equal bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...errors import SchemaError
from ...limits import MAX_RECORD_BYTES
from ...schema.dtypes import Kind
from ...schema.ragged import lengths_of, splits_of
from ..wire import fields
from ..wire.fields import ITEM_TAG
from ..wire.frames import FRAMING_BYTES, frame_all
from ..wire.spans import Bytes, Offsets, Spans, copy_spans, new_buffer, pack, windows
from ..wire.varints import encode_runs, encode_varint
from .columns import FlatColumn

# A batch is encoded in pieces of about this much input, so that temporary arrays stay small.
_PIECE_BYTES = 6 << 20
# Each column of a piece has a fixed cost, so a batch with many columns gets larger pieces.
_PIECE_BYTES_PER_COLUMN = 1 << 14
# Strings that are longer on average are copied one by one, and not joined first.
_LONG_STRING = 1024


class Fragment(NamedTuple):
    """A `prefix` that all messages share, and how to write the rest at a position for each.

    `lengths` has its length in each message, or is one int where they agree. The headers around it
    are then constant too, and join the prefix, which saves a scatter for each.
    """

    lengths: Any
    prefix: bytes = b""
    write_rest: Callable[[Bytes, Offsets], None] | None = None

    def write(self, target: Bytes, positions: Offsets) -> None:
        if not len(positions):
            return
        if len(self.prefix) == 1:
            target[positions] = self.prefix[0]
        elif self.prefix:
            windows(target, f"V{len(self.prefix)}")[positions] = np.void(self.prefix)
        if self.write_rest:
            self.write_rest(target, positions + len(self.prefix))

    def each_length(self, count: int) -> Offsets:
        return np.full(count, self.lengths) if isinstance(self.lengths, int) else self.lengths


@lru_cache(maxsize=4096)
def field_header(tag: int, length: int) -> bytes:
    return bytes((tag,)) + encode_varint(length)


def constant(data: bytes) -> Fragment:
    return Fragment(len(data), data)


def runs(data: Bytes, lengths: Offsets) -> Fragment:
    """Consecutive runs of the data."""
    if width := Spans(lengths, lengths).shared_length():
        return _rows(data[: width * len(lengths)], width)
    return spans_of(data, Spans(splits_of(lengths)[:-1], lengths))


def spans_of(data: Bytes, spans: Spans) -> Fragment:
    """One span of the data for each message."""
    return Fragment(
        spans.lengths, b"", lambda target, positions: copy_spans(data, spans, target, positions)
    )


def _rows(data: Bytes, width: int) -> Fragment:
    def write(target: Bytes, positions: Offsets) -> None:
        windows(target, f"V{width}")[positions] = data.view(f"V{width}")

    return Fragment(width, b"", write if width else None)


def strings(items: list[bytes] | Bytes) -> Fragment:
    """Byte strings, or the rows of a 2-D array of bytes."""
    if isinstance(items, np.ndarray):
        return _rows(items.reshape(-1), items.shape[1])
    lengths = np.fromiter(map(len, items), np.int64, len(items))
    if lengths.sum() <= _LONG_STRING * len(items):
        return runs(pack(items)[0], lengths)

    def write(target: Bytes, positions: Offsets) -> None:
        view = target.data
        for position, item in zip(positions.tolist(), items, strict=True):
            view[position : position + len(item)] = item

    return Fragment(lengths, b"", write)


def field(tag: int, body: Fragment) -> Fragment:
    """`tag, varint length, body`."""
    if isinstance(body.lengths, int):
        header = field_header(tag, body.lengths)
        return Fragment(len(header) + body.lengths, header + body.prefix, body.write_rest)
    widest = len(encode_varint(int(body.lengths.max(initial=0))))
    widths: Any = widest
    if widest > 1 and body.lengths.min() < 1 << 7 * (widest - 1):
        widths = sum((body.lengths >= 1 << 7 * place for place in range(1, widest)), np.int64(1))

    def write(target: Bytes, positions: Offsets) -> None:
        rest, places = body.lengths, positions
        for _ in range(widest - 1):
            continues = slice(None) if isinstance(widths, int) else rest > 127
            target[places] = rest
            rest, places = rest[continues], places[continues]
            target[places] = rest | 128
            rest, places = rest >> 7, places + 1
        target[places] = rest
        body.write(target, positions + widths)

    return Fragment(body.lengths + (widths + 1), bytes((tag,)), write)


def concatenated(fragments: list[Fragment]) -> Fragment:
    """The fragments one after another."""
    lengths, prefix, rest = sum(fragment.lengths for fragment in fragments), b"", iter(fragments)
    for first in rest:
        prefix += first.prefix
        if first.write_rest:
            break
    else:
        return Fragment(lengths, prefix)
    later = [Fragment(first.lengths - len(first.prefix), b"", first.write_rest), *rest]

    def write(target: Bytes, positions: Offsets) -> None:
        for fragment in later:
            fragment.write(target, positions)
            positions = positions + fragment.lengths

    return Fragment(lengths, prefix, write if len(later) > 1 else first.write_rest)


def repeated(items: Fragment, counts: Offsets) -> Fragment:
    """A repeated field, of which message `i` has `counts[i]` items."""
    if not np.count_nonzero(counts != 1):
        return items
    count_splits = splits_of(counts)
    item_splits = splits_of(items.each_length(count_splits[-1]))
    splits = item_splits[count_splits]

    def write(target: Bytes, positions: Offsets) -> None:
        items.write(target, (positions - splits[:-1]).repeat(counts) + item_splits[:-1])

    return Fragment(lengths_of(splits), b"", write)


def only_in(rows: Offsets | None, fragment: Fragment, count: int) -> Fragment:
    """A fragment that only these rows of the `count` messages have. None means all."""
    if rows is None:
        return fragment
    lengths = np.zeros(count, np.int64)
    lengths[rows] = fragment.lengths
    return Fragment(lengths, b"", lambda target, positions: fragment.write(target, positions[rows]))


def encode_frames(
    context: Mapping[str, FlatColumn], feature_lists: Mapping[str, FlatColumn] | None, count: int
) -> Iterator[tuple[Bytes, Offsets]]:
    """The framed records in pieces, each with the bounds of its frames.

    A record that is too large raises an error before this returns.
    """
    maps = {fields.CONTEXT_TAG: context}
    if feature_lists is not None:
        maps[fields.FEATURE_LISTS_TAG] = feature_lists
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
        parts = []
        for tag, group in pieces.items():
            entries = [_entry(key, next(columns), count) for key, columns in group.items()]
            parts.append(field(tag, concatenated(entries)))
        messages = concatenated(parts)
        yield messages._replace(lengths=messages.each_length(count))


def _entry(key: str, column: FlatColumn, count: int) -> Fragment:
    body = concatenated([constant(key_field(key)), field(fields.VALUE_TAG, _features(column))])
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
        return repeated(field(ITEM_TAG, strings(column.values)), counts)
    if column.kind == Kind.FLOAT and (width := Spans(counts, counts).shared_length()):
        floats = np.ascontiguousarray(column.values, "<f4").reshape(-1, width)
        return field(ITEM_TAG, strings(floats.view(np.uint8)))
    # An empty list has no run at all.
    rows = None if np.count_nonzero(counts) == len(counts) else counts.nonzero()[0]
    filled = counts if rows is None else counts[rows]
    if column.kind == Kind.FLOAT:
        data, lengths = np.ascontiguousarray(column.values, "<f4").view(np.uint8), 4 * filled
    else:
        data, lengths = encode_runs(np.asarray(column.values, np.int64), filled)
    return only_in(rows, field(ITEM_TAG, runs(data, lengths)), len(counts))


def encode_steps(column: FlatColumn) -> bytes:
    """The body of the FeatureList of a column that has one record."""
    steps = _features(column)
    size = int(steps.each_length(1)[0])
    buffer = new_buffer(size)
    steps.write(buffer, np.zeros(1, np.int64))
    return buffer[:size].tobytes()


def list_tag(kind: Kind) -> int:
    return kind << 3 | fields.LENGTH_DELIMITED


def key_field(key: str) -> bytes:
    try:
        encoded = key.encode()
    except UnicodeEncodeError:
        raise SchemaError(f"the key {key!r} is not valid Unicode.", key=key) from None
    return field_header(fields.KEY_TAG, len(encoded)) + encoded


def require_record_size(size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise SchemaError(
            f"the record would take {size:,} bytes, and protobuf reads less than 2 GiB."
        )
