"""The fields of `example.proto`: their tags, and reading one at many positions at once.

Every field is length-delimited: `tag, varint length, body`. The vectorized decoder reads only the
*canonical* encoding, which protobuf itself writes: known fields, in order, with numbers packed in
one run. Anything else raises `NonCanonicalError`, and `decode/protobuf_fallback.py` then has
protobuf parse the record. So the vectorized code never decides that data is corrupt.

A record has two maps: its features (the context of a SequenceExample) and its feature lists. `scan`
finds the key and the value of each of their entries. Nothing is copied or decoded here.

Map entries, steps and strings are repeated *items*: `0A length item, 0A length item, ...`. Each
one's position depends on the one before. Items of one size are found by their stride. Otherwise
there are three methods, which give the same result:

- *Hopping* keeps a cursor in each body, and moves all cursors to their next item with one array
  operation, a *hop*. It suits many bodies.
- *Walking* is a Python loop over the items. It suits a few bodies with few or large items.
- *Searching* takes every 0A byte for an item, and then prunes the false ones. It suits a few
  bodies with many small items, and is twice as fast as walking for those.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np

from ...schema.dtypes import Array, Kind
from ...schema.ragged import lengths_of, splits_of
from .spans import Bytes, Offsets, Spans, all_below_128, all_start_with, copy_spans, new_buffer

# The start and the end of a field's body.
Bounds: TypeAlias = tuple[int, int]

# A tag is `field number << 3 | wire type`.
LENGTH_DELIMITED = 2

CONTEXT_TAG = 1 << 3 | LENGTH_DELIMITED  # Example.features and SequenceExample.context
FEATURE_LISTS_TAG = 2 << 3 | LENGTH_DELIMITED
# A map entry, a step of a FeatureList, a value of a BytesList, or a packed run of numbers.
ITEM_TAG = 1 << 3 | LENGTH_DELIMITED
KEY_TAG = 1 << 3 | LENGTH_DELIMITED
VALUE_TAG = 2 << 3 | LENGTH_DELIMITED
BYTES_LIST_TAG = 1 << 3 | LENGTH_DELIMITED
FLOAT_LIST_TAG = 2 << 3 | LENGTH_DELIMITED
INT64_LIST_TAG = 3 << 3 | LENGTH_DELIMITED
LIST_TAGS = {Kind.BYTES: BYTES_LIST_TAG, Kind.FLOAT: FLOAT_LIST_TAG, Kind.INT: INT64_LIST_TAG}

_MAX_LENGTH_BYTES = 5
_IMPOSSIBLE_LENGTH = 1 << 40
# A hop has a fixed cost, which fewer cursors than this do not repay. Starting takes twice as many.
_MIN_CURSORS = 32
# Cursors are counted after at most this many short hops, so that few of those are wasted.
_MAX_SHORT_HOPS = 24
# The size of an item by the first byte of its length, or 0 if the length has more bytes.
_SHORT_ITEM_SIZES = np.array([*range(2, 130), *[0] * 128], np.int64)
# Searching beats walking from this many bytes on, unless the items are few or not small.
_MIN_SEARCH_BYTES, _FEW_ITEMS, _SMALL_ITEM_BYTES = 1 << 13, 16, 256
# Strings that look like lists of items could take a round of pruning for each of those.
_MAX_PRUNINGS = 8


class UnusualRecordError(Exception):
    """The record has to go to a more general decoder. Never reaches a user."""


class NonCanonicalError(UnusualRecordError):
    """The records that hold these buffer positions are not canonical."""

    def __init__(self, positions: Offsets) -> None:
        super().__init__()
        self.positions = positions


def raise_if_noncanonical(is_noncanonical: Array, bodies: Spans) -> None:
    """Raise `NonCanonicalError` for the flagged field bodies, if there are any."""
    if np.count_nonzero(is_noncanonical):
        # Point at the length byte before the body. An empty body can start at the very end of its
        # record, and that position could be taken for the next record.
        raise NonCanonicalError(bodies.starts[is_noncanonical] - 1)


def read_field(data: bytes | memoryview, position: int, tag: int) -> Bounds:
    """The body of one field, in plain Python. The caller compares its end with its parent's."""
    try:
        length = byte = data[position + 1]
        start, shift = position + 2, 7
        while byte > 127 and shift < 7 * _MAX_LENGTH_BYTES:
            byte = data[start]
            length += (byte - 1) << shift  # The 1 cancels the previous byte's continuation bit.
            start += 1
            shift += 7
        if byte < 128 and data[position] == tag:
            return start, start + length
    except IndexError:
        pass
    raise NonCanonicalError(np.array([position]))


def read_bodies(buffer: Bytes, positions: Offsets, present: Array | None = None) -> Spans:
    """The body of the field whose one-byte tag is at each position.

    Where `present` is false, the body is empty. A body may claim to run past its buffer: the caller
    compares it with its parent before reading on.
    """
    byte = buffer[1:].take(positions, mode="clip")
    if present is not None:
        byte *= present.view(np.uint8)
    starts = positions + 2
    if all_below_128(byte):
        return Spans(starts, byte.astype(np.int64))
    lengths = (byte & 127).astype(np.int64)
    for place in range(1, _MAX_LENGTH_BYTES):
        continues = byte >> 7
        byte = buffer[1 + place :].take(positions, mode="clip")
        byte *= continues
        starts += continues
        lengths += (byte & 127).astype(np.int64) << 7 * place
        if all_below_128(byte):
            return Spans(starts, lengths)
    lengths[byte >= 128] = _IMPOSSIBLE_LENGTH
    return Spans(starts, lengths)


def read_sole_field(buffer: Bytes, parents: Spans) -> tuple[Bytes, Spans]:
    """The tag and body of the one field that fills each parent. An empty parent gives tag 0."""
    present = parents.lengths > 0
    tags = buffer.take(parents.starts)
    tags *= present.view(np.uint8)
    bodies = read_bodies(buffer, parents.starts, present)
    raise_if_noncanonical(((bodies.ends != parents.ends) | (tags == 0)) & present, parents)
    return tags, bodies


class Entries(NamedTuple):
    """The entries of one map, record after record. `counts` has the number in each record."""

    keys: Spans
    values: Spans
    counts: Offsets


def scan(buffer: Bytes, payloads: Spans) -> list[Entries]:
    """The entries of the features and of the feature lists."""
    maps = find_maps(buffer, payloads)
    return [split_entries(buffer, *find_items(buffer, bodies)) for bodies in maps]


def find_maps(buffer: Bytes, payloads: Spans) -> tuple[Spans, Spans]:
    """The body of each record's features, and of its feature lists."""
    context, rest = _optional_field(buffer, payloads, CONTEXT_TAG)
    feature_lists = rest
    if np.count_nonzero(rest.lengths):
        feature_lists, rest = _optional_field(buffer, rest, FEATURE_LISTS_TAG)
        if np.count_nonzero(rest.lengths):
            raise NonCanonicalError(payloads.starts[rest.lengths != 0])
    return context, feature_lists


def _optional_field(buffer: Bytes, parents: Spans, tag: int) -> tuple[Spans, Spans]:
    """The body of each parent's first field if it has this tag, and what follows.

    What follows has a negative length where the field overruns its parent.
    """
    present = (buffer.take(parents.starts, mode="clip") == tag) & (parents.lengths > 0)
    bodies = read_bodies(buffer, parents.starts, present)
    rest_starts = np.where(present, bodies.ends, parents.starts)
    return bodies, Spans(rest_starts, parents.ends - rest_starts)


def split_entries(buffer: Bytes, positions: Offsets, counts: Offsets) -> Entries:
    """Split each entry, which must be exactly `0A length key 12 length value`."""
    if not len(positions):
        return Entries(Spans(positions, positions), Spans(positions, positions), counts)
    entries = read_items(buffer, positions)
    keys = read_bodies(buffer, entries.starts)
    key_ends = keys.ends
    values = read_bodies(buffer, key_ends)
    is_noncanonical = values.ends != entries.ends
    is_noncanonical |= buffer.take(entries.starts) != KEY_TAG
    is_noncanonical |= buffer.take(key_ends, mode="clip") != VALUE_TAG
    raise_if_noncanonical(is_noncanonical, entries)
    return Entries(keys, values, counts)


class ItemPositions(NamedTuple):
    """The position of each item's tag, body after body, and the number of items in each body."""

    positions: Offsets
    counts: Offsets


def split_items(buffer: Bytes, bodies: Spans) -> tuple[Spans, Offsets]:
    """The items of all bodies in order, and the number that each body holds."""
    if even := split_evenly(buffer, bodies):
        return even
    positions, counts = find_items(buffer, bodies)
    return read_items(buffer, positions), counts


def read_items(buffer: Bytes, positions: Offsets) -> Spans:
    """The body of the item whose tag is at each position. Checks the tags."""
    items = read_bodies(buffer, positions)
    raise_if_noncanonical(buffer.take(positions) != ITEM_TAG, items)
    return items


def split_evenly(buffer: Bytes, bodies: Spans, *inner_tags: int) -> tuple[Spans, Offsets] | None:
    """Split the bodies by their stride, if all their items have one header.

    With `inner_tags`, each item must be just those fields, one inside the other, and the spans are
    of the innermost. Without this function, long lists of equal steps take 1.6 times as long.
    """
    if not np.count_nonzero(bodies.lengths):
        return None
    view, first = buffer.data, int(bodies.starts[bodies.lengths.argmax()])
    if view[first] != ITEM_TAG:
        return None
    start, end = read_field(view, first, ITEM_TAG)
    counts, rest = np.divmod(bodies.lengths, end - first)
    if np.count_nonzero(rest):
        return None
    for tag in inner_tags:
        if start == end or view[start] != tag:
            return None
        start, inner_end = read_field(view, start, tag)
        if inner_end != end:
            return None
    header, stride = view[first:start].tobytes(), end - first
    # Checking only each body's last item is cheap, and rejects most bodies of another form.
    if not all_start_with(buffer, (bodies.ends - stride)[counts > 0], header):
        return None
    splits = splits_of(counts) * stride
    positions = (bodies.starts - splits[:-1]).repeat(counts) + np.arange(0, splits[-1], stride)
    if not all_start_with(buffer, positions, header):
        return None
    return Spans(positions + len(header), np.full(len(positions), end - start)), counts


def find_items(buffer: Bytes, bodies: Spans) -> ItemPositions:
    """Find the items of all bodies. Their tags may be wrong: `read_items` checks those."""
    if not (size := int(bodies.lengths.sum())):
        return ItemPositions(bodies.starts[:0], bodies.lengths)
    if len(bodies) >= 2 * _MIN_CURSORS:
        return _by_hopping(buffer, bodies)
    if size >= _MIN_SEARCH_BYTES and _has_small_items(buffer, bodies):
        return _by_searching(buffer, bodies) or _by_walking(buffer, bodies)
    return _by_walking(buffer, bodies)


def _has_small_items(buffer: Bytes, bodies: Spans) -> bool:
    """Whether the longest body has many items for its size. It is walked only until that shows."""
    ((position, end),) = bodies[[bodies.lengths.argmax()]].bounds()
    view = buffer.data
    for _ in range(_FEW_ITEMS + (end - position) // _SMALL_ITEM_BYTES):
        position = read_field(view, position, ITEM_TAG)[1]
        if position >= end:
            return False
    return True


def _by_hopping(buffer: Bytes, bodies: Spans) -> ItemPositions:
    """Move one cursor per body from item to item, all together, while many are unfinished.

    A cursor stops at the end of its body, so an item that overruns it is only noticed at the end.
    """
    cursors, ends = bodies.starts, bodies.ends
    visited, length_bytes = [cursors], buffer[1:]
    # Each hop stores a cursor for every body, so this keeps the memory in proportion to the items.
    fewest = max(_MIN_CURSORS, len(bodies) // 8)
    while np.count_nonzero(is_unfinished := cursors < ends) >= fewest:
        items = read_bodies(buffer, cursors, is_unfinished)
        cursors = np.minimum(items.ends, ends)
        visited.append(cursors)
        if np.count_nonzero(items.lengths > 127):
            continue
        # More short items are likely, and a *short hop* over those takes half as long. A cursor
        # that meets a long item waits there. Index with brackets, since `take` releases the GIL.
        for _ in range(min(len(visited) // 2, _MAX_SHORT_HOPS)):
            sizes = _SHORT_ITEM_SIZES[length_bytes[cursors].astype(np.intp)]
            cursors = np.minimum(cursors + sizes, ends)
            visited.append(cursors)
    history = np.array(visited)
    has_moved = history[:-1] != history[1:]
    positions = history[:-1].T[has_moved.T]
    counts = has_moved.sum(axis=0, dtype=np.int32).astype(np.int64)
    if is_unfinished.any():
        rest = find_items(buffer, Spans(cursors, ends - cursors)[is_unfinished])
        places = counts.cumsum()[is_unfinished].repeat(rest.counts)
        positions = np.insert(positions, places, rest.positions)
        counts[is_unfinished] += rest.counts
    last_items = read_bodies(buffer, positions[counts.cumsum() - 1])
    raise_if_noncanonical((last_items.ends != ends) & (counts > 0), bodies)
    return ItemPositions(positions, counts)


def _by_walking(buffer: Bytes, bodies: Spans) -> ItemPositions:
    """Visit one item at a time. This takes linear time whatever the bytes are."""
    view, splits = buffer.data, [0]
    positions: list[int] = []
    for position, end in bodies.bounds():
        while position < end:
            positions.append(position)
            if (length := view[position + 1]) < 128:
                position += 2 + length
            else:
                position = read_field(view, position, ITEM_TAG)[1]
        if position > end:
            raise NonCanonicalError(np.array(positions[-1:]))
        splits.append(len(positions))
    return ItemPositions(np.array(positions, np.int64), lengths_of(np.array(splits)))


def _by_searching(buffer: Bytes, bodies: Spans) -> ItemPositions | None:
    """Lay the bodies end to end, and prune the 0A bytes at which no other item ends.

    Returns None unless what remains is one chain of items, through the start of each body.
    """
    splits = splits_of(bodies.lengths)
    size = int(splits[-1])
    data = new_buffer(size)
    copy_spans(buffer, bodies, data, splits[:-1])
    tags = (data[:size] == ITEM_TAG).nonzero()[0]
    successors = np.minimum(read_bodies(data, tags).ends, size + 1)
    for _ in range(_MAX_PRUNINGS):
        is_reached = np.zeros(size + 2, bool)
        is_reached[0] = is_reached[successors] = True
        kept = is_reached.take(tags).nonzero()[0]
        if len(kept) == len(tags):
            break
        tags, successors = tags.take(kept), successors.take(kept)
    chain = np.append(tags, size)
    firsts = chain.searchsorted(splits)
    if np.count_nonzero(chain[1:] != successors) or np.count_nonzero(chain[firsts] != splits):
        return None
    counts = lengths_of(firsts)
    return ItemPositions(tags + (bodies.starts - splits[:-1]).repeat(counts), counts)
