"""Serializing flat lists as records. Keys are sorted, so equal input gives equal bytes.

A record is made of *entries*: the serialized `key, Feature` or `key, FeatureList` pairs of its
maps. One record is made by joining `bytes`. A batch is made by array operations: first all the
lengths, then one scatter for each `Fragment`. Fragments nest as the fields of `example.proto` do.

A *shortcut* turns a scalar or a plain array straight into its entry, because flattening a scalar
costs several times as much as serializing it. It returns the entry that flattening would lead to,
or None to leave the value to flattening, so it never has to report an error.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Mapping
from functools import cache, lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...errors import SchemaError
from ...limits import MAX_RECORD_BYTES
from ...schema.dtypes import Array, DType, Kind, int_range, kind_of
from ...schema.ragged import lengths_of, splits_of
from ..decode.protobuf_fallback import load_protobuf
from ..wire import fields
from ..wire.fields import BYTES_LIST_TAG, FLOAT_LIST_TAG, INT64_LIST_TAG, ITEM_TAG, LIST_TAGS
from ..wire.frames import FRAMING_BYTES, frame_all
from ..wire.spans import Bytes, Offsets, Spans, copy_spans, new_buffer, pack, windows
from ..wire.varints import encode_runs, encode_varint, field_headers
from .values import FLOAT_TYPES, KIND_BY_DTYPE, FlatColumn

# The shortcut for each exact type of value.
Shortcuts: TypeAlias = dict[type, Callable[[Any], bytes | None]]

# Up to this many steps, joining them one by one is faster than the batch path.
_FEW_STEPS = 24
# Up to this many ints, protobuf is faster than NumPy.
_FEW_INTS = 16
_TABLE_BITS = 18
_INT_TYPES: list[type] = [int, bool, *(np.dtype(code).type for code in "?bhilqBHILQ")]
_ONE_BYTE_VARINTS = [bytes([number]) for number in range(128)]
_pack_float = struct.Struct("<f").pack
# An enum's attributes are slow to look up.
_NONE, _BYTES, _FLOAT, _INT = Kind.NONE, Kind.BYTES, Kind.FLOAT, Kind.INT
# A batch is encoded in pieces, so that temporary arrays stay in the CPU's cache. Each column of a
# piece has a fixed cost, so a piece has this size times the square root of their number.
_PIECE_BYTES = 2_500_000
# Strings that are longer on average are copied one by one, and not joined first.
_LONG_STRING = 1024


# Most entries of a file repeat their key and their size, so their headers are cached.
@lru_cache(maxsize=1 << 13)
def _entry_header(key: str, size: int, *tags: int) -> bytes:
    """All of an entry before a body of this size, which lies in fields with these tags."""
    header = key_field(key) + field_headers(size, fields.VALUE_TAG, *tags)
    return field_headers(len(header) + size, ITEM_TAG) + header


def key_field(key: str) -> bytes:
    """The serialized key. Raises for one that cannot be stored."""
    try:
        encoded = str.encode(key)
    except (TypeError, UnicodeEncodeError):
        raise SchemaError(f"a key is a str of valid Unicode, not {key!r}.", key=str(key)) from None
    return field_headers(len(encoded), fields.KEY_TAG) + encoded


def _require_record_size(size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise SchemaError(
            f"the record would take {size:,} bytes, and protobuf reads less than 2 GiB."
        )


def record_parts(
    context: Mapping[str, bytes], feature_lists: Mapping[str, bytes] | None
) -> list[bytes]:
    """The record that has these entries, as parts to join. Framing then copies them only once."""
    parts: list[bytes] = []
    size = _append_map(parts, fields.CONTEXT_TAG, context)
    if feature_lists is not None:
        size += _append_map(parts, fields.FEATURE_LISTS_TAG, feature_lists)
    _require_record_size(size)
    return parts


def _append_map(parts: list[bytes], tag: int, entries: Mapping[str, bytes]) -> int:
    """Append the field that holds these entries, sorted by key, and return its size."""
    start, size = len(parts), 0
    parts.append(b"")
    for key in sorted(entries):
        parts.append(part := entries[key])
        size += len(part)
    parts[start] = header = field_headers(size, tag)
    return len(header) + size


def list_entry(key: str, kind: Kind, values: Any) -> bytes:
    feature = _feature(kind, values)
    return _entry_header(key, len(feature)) + feature


def _feature(kind: Kind, values: Any) -> bytes:
    if kind == _NONE:
        return b""
    if kind == _BYTES or not len(values):
        body = b"".join(field_headers(len(item), ITEM_TAG) + bytes(item) for item in values)
    elif kind == _FLOAT:
        floats = values.astype("<f4", copy=False).tobytes()
        return field_headers(len(floats), FLOAT_LIST_TAG, ITEM_TAG) + floats
    elif len(values) > _FEW_INTS and (run := _small_varints(values)) is not None:
        return field_headers(len(run), INT64_LIST_TAG, ITEM_TAG) + run
    else:
        message = load_protobuf().classes.Int64List()
        message.value.extend(values.tolist())
        body = message.SerializeToString()
    return field_headers(len(body), LIST_TAGS[kind]) + body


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


def steps_entry(key: str, column: FlatColumn) -> bytes:
    """The entry of a feature list, from a column that has one record."""
    kind, values, counts = column.kind, column.values, column.counts
    is_even = len(values) and not np.count_nonzero(counts != counts[0])
    if is_even and kind == _FLOAT:  # Each step is the same header and a row of floats.
        rows = np.ascontiguousarray(values, "<f4").view(np.uint8).reshape(len(counts), -1)
        header = field_headers(rows.shape[1], ITEM_TAG, FLOAT_LIST_TAG, ITEM_TAG)
        table = np.empty((len(rows), len(header) + rows.shape[1]), np.uint8)
        table[:, : len(header)] = np.frombuffer(header, np.uint8)
        table[:, len(header) :] = rows
        steps = table.tobytes()
    elif is_even and kind == _INT and counts[0] == 1:
        steps = b"".join(map(_int_step, values.tolist()))
    elif len(counts) <= _FEW_STEPS:
        parts = []
        for step, (start, end) in enumerate(pairwise(splits_of(counts).tolist())):
            has_kind = column.has_kind is None or column.has_kind[step]
            feature = _feature(kind, values[start:end]) if has_kind else b""
            parts += [field_headers(len(feature), ITEM_TAG), feature]
        steps = b"".join(parts)
    else:
        buffer, spans = _features(column).pack(1)
        steps = buffer[: spans.lengths[0]].tobytes()
    return _entry_header(key, len(steps)) + steps


@lru_cache(maxsize=1 << 15)
def _int_step(number: int) -> bytes:
    """A step of one int. These are cached because they are mostly labels or tokens."""
    run = encode_varint(number % 2**64)
    return field_headers(len(run), ITEM_TAG, INT64_LIST_TAG, ITEM_TAG) + run


def scalar_shortcuts(key: str, dtype: DType | None) -> Shortcuts:
    """The shortcuts for a list of one value of this dtype, or for any plain value if it is None."""
    kind = None if dtype is None else kind_of(dtype)
    low, high = int_range(np.dtype(dtype if kind == _INT else np.int64))
    high = min(high, 2**63 - 1)
    one_byte_header = _entry_header(key, 1, INT64_LIST_TAG, ITEM_TAG)
    float_header = _entry_header(key, 4, FLOAT_LIST_TAG, ITEM_TAG)

    def int_entry(value: Any) -> bytes | None:
        if not low <= (number := int(value)) <= high:
            return None
        if 0 <= number < 128:
            return one_byte_header + _ONE_BYTE_VARINTS[number]
        run = encode_varint(number if number >= 0 else number + 2**64)
        return _entry_header(key, len(run), INT64_LIST_TAG, ITEM_TAG) + run

    def float_entry(value: float) -> bytes | None:
        try:
            return float_header + _pack_float(value)
        except OverflowError:
            return None

    def bytes_entry(data: bytes) -> bytes:
        return _entry_header(key, len(data), BYTES_LIST_TAG, ITEM_TAG) + data

    def text_entry(text: str) -> bytes | None:
        try:
            return bytes_entry(text.encode())
        except UnicodeEncodeError:
            return None

    def array_entry(array: Array) -> bytes | None:
        own_kind = KIND_BY_DTYPE.get(array.dtype)
        return list_entry(key, own_kind, array.ravel()) if own_kind else None

    ints: Shortcuts = dict.fromkeys(_INT_TYPES, int_entry)
    floats: Shortcuts = dict.fromkeys(FLOAT_TYPES, float_entry)
    texts: Shortcuts = {str: text_entry} if dtype is str else {str: text_entry, bytes: bytes_entry}
    if kind is None:
        return ints | floats | texts | {np.ndarray: array_entry}
    return {_INT: ints, _FLOAT: floats, _BYTES: texts}[kind]


def array_shortcuts(key: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Shortcuts:
    """The shortcuts for one bytes value that holds such an array as it is in memory."""
    size = math.prod(shape) * dtype.itemsize
    header = _entry_header(key, size, BYTES_LIST_TAG, ITEM_TAG)

    def bytes_entry(data: bytes) -> bytes | None:
        return header + data if len(data) == size else None

    def array_entry(array: Array) -> bytes | None:
        return header + array.tobytes() if array.shape == shape and array.dtype == dtype else None

    return {bytes: bytes_entry, np.ndarray: array_entry}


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

    def pack(self, count: int) -> tuple[Bytes, Spans]:
        """A new buffer with the `count` messages end to end, and their spans."""
        splits = splits_of(lengths := self.each_length(count))
        buffer = new_buffer(int(splits[-1]))
        self.write(buffer, splits[:-1])
        return buffer, Spans(splits[:-1], lengths)


def _runs(data: Bytes, lengths: Offsets) -> Fragment:
    """Consecutive runs of the data."""
    if width := Spans(lengths, lengths).shared_length():
        return _rows(data[: width * len(lengths)], width)
    return spans_of(data, Spans(splits_of(lengths)[:-1], lengths))


def spans_of(data: Bytes, spans: Spans) -> Fragment:
    """One span of the data for each message."""
    return Fragment(spans.lengths, b"", partial(copy_spans, data, spans))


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
        return _runs(pack(items)[0], lengths)

    def write(target: Bytes, positions: Offsets) -> None:
        view = target.data
        for position, item in zip(positions.tolist(), items, strict=True):
            view[position : position + len(item)] = item

    return Fragment(lengths, b"", write)


def field(tag: int, body: Fragment) -> Fragment:
    """`tag, varint length, body`."""
    if isinstance(body.lengths, int):
        header = field_headers(body.lengths, tag)
        return Fragment(len(header) + body.lengths, header + body.prefix, body.write_rest)
    widest = len(encode_varint(int(body.lengths.max(initial=0))))
    widths = 1 + sum(body.lengths >= 1 << 7 * place for place in range(1, widest))

    def write(target: Bytes, positions: Offsets) -> None:
        rest, places = body.lengths, positions
        for _ in range(widest - 1):
            continues = rest > 127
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


def entry(key: str, value: Fragment) -> Fragment:
    """The entry that holds this body of a Feature or FeatureList."""
    name = key_field(key)
    return field(
        ITEM_TAG, concatenated([Fragment(len(name), name), field(fields.VALUE_TAG, value)])
    )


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
    piece_bytes = int(_PIECE_BYTES * math.sqrt(max(1, len(columns))))
    step = max(1, count * piece_bytes // max(1, size))
    bounds = np.append(np.arange(0, count, step), count)
    if size > MAX_RECORD_BYTES // 2:
        for messages in _messages(maps, bounds):
            _require_record_size(int(messages.lengths.max()))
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
            entries = []
            for key, columns in group.items():
                column = next(columns)
                entries.append(only_in(column.rows, entry(key, _features(column)), count))
            parts.append(field(tag, concatenated(entries)))
        messages = concatenated(parts)
        yield messages._replace(lengths=messages.each_length(count))


def _features(column: FlatColumn) -> Fragment:
    """The body of a Feature, or of a FeatureList, for each record that has the key."""
    rows = None if column.has_kind is None else column.has_kind.nonzero()[0]
    counts = column.counts if rows is None else column.counts[rows]
    if column.kind == Kind.NONE:
        features = Fragment(0)
    else:
        lists = field(LIST_TAGS[column.kind], _list_bodies(column, counts))
        features = only_in(rows, lists, len(column.counts))
    if column.step_counts is None:
        return features
    return repeated(field(ITEM_TAG, features), column.step_counts)


def _list_bodies(column: FlatColumn, counts: Offsets) -> Fragment:
    if column.kind == Kind.BYTES:
        return repeated(field(ITEM_TAG, strings(column.values)), counts)
    # An empty list has no run at all.
    rows = None if np.count_nonzero(counts) == len(counts) else counts.nonzero()[0]
    filled = counts if rows is None else counts[rows]
    if column.kind == Kind.FLOAT:
        data, lengths = np.ascontiguousarray(column.values, "<f4").view(np.uint8), 4 * filled
    else:
        data, lengths = encode_runs(np.asarray(column.values, np.int64), filled)
    return only_in(rows, field(ITEM_TAG, _runs(data, lengths)), len(counts))
