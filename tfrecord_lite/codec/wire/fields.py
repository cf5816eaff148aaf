"""The fields of `example.proto`: their tags, and reading one at many positions at once.

Every field is length-delimited: `tag, varint length, body`. The vectorized decoder reads only the
*canonical* encoding, which protobuf itself writes: known fields, in order, with numbers packed in
one run. Anything else raises `NonCanonicalError`, and `decode/protobuf_fallback.py` then has
protobuf parse the record. So the vectorized code never decides that data is corrupt.

A record has two maps: its features (the context of a SequenceExample) and its feature lists. `scan`
finds the key and the value of each of their entries. Nothing is copied or decoded here.

Map entries, steps and strings are repeated *items*: `0A length item, 0A length item, ...`. Each
one's position depends on the one before. Items of one size are found by their stride. Otherwise
there are two methods, which give the same result, and the one that should cost less is used:

- *Hopping* keeps a cursor in each body, and moves all cursors to their next item with one array
  operation, a *hop*. It suits many bodies. The few that outlast the rest are *stragglers*.
- *Walking* is a Python loop over the items. It suits a few bodies, or a few large items.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np

from ...schema.dtypes import Array, Kind
from ...schema.ragged import lengths_of, splits_of
from .spans import Bytes, Offsets, Spans, all_below_128, all_start_with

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
# Rough costs in nanoseconds. They only choose the method, so only their ratios matter. Choosing by
# the number of bodies alone makes batches of 32 records with long lists 1.3 to 2 times slower.
_HOPPING_SETUP_COST = 20_000
_HOPPED_ITEM_COST = 12
# Of one hop, however many cursors it moves, and of walking over one item.
_LONG_ITEM_COSTS, _SHORT_ITEM_COSTS = (10_000, 350), (2_500, 120)
# Once only stragglers are left, hop this many more times and then choose a new method for them.
# Without this limit, lists of log-normal lengths take up to 1.45 times as long to read.
_STRAGGLER_HOPS = 6
# The mean item size is estimated from 16 items, plus one for each this many bytes of input. With
# 16 alone, batches of records with 30 small keys and one image take 1.5 to 2.5 times as long.
_BYTES_PER_PROBE = 4096
# Items below this mean size seldom have a two-byte length, so `_hop_short_items` applies.
_SHORT_ITEM_BYTES = 64
# A *burst* is the hops of one call of `_hop_short_items`. Stragglers are only noticed between
# bursts, so without a limit, lists of log-normal lengths take up to 1.4 times as long to read.
_MAX_BURST = 64
# A tag, and a length below 128.
_HEADER_BYTES = np.int64(2)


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
    present = bodies.lengths > 0
    filled = bodies if np.count_nonzero(present) == len(bodies) else bodies[present.nonzero()[0]]
    firsts = read_bodies(buffer, filled.starts)
    if not np.count_nonzero(firsts.ends != filled.ends):
        raise_if_noncanonical(buffer.take(filled.starts) != ITEM_TAG, firsts)
        return firsts, present.astype(np.int64)
    if firsts.shared_length() is not None and (even := split_evenly(buffer, bodies)):
        return even
    positions, counts = find_items(buffer, bodies)
    return read_items(buffer, positions), counts


def read_items(buffer: Bytes, positions: Offsets) -> Spans:
    """The body of the item whose tag is at each position. Checks the tags."""
    items = read_bodies(buffer, positions)
    raise_if_noncanonical(buffer.take(positions) != ITEM_TAG, items)
    return items


def split_evenly(buffer: Bytes, bodies: Spans, *inner_tags: int) -> tuple[Spans, Offsets] | None:
    """Split the bodies by their stride, if all their items have one header. Not all may be empty.

    With `inner_tags`, each item must be just those fields, one inside the other, and the spans are
    of the innermost. Without this function, long lists of equal steps take 1.6 times as long.
    """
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
    """Find the items of all bodies, by the method whose estimated cost is lower.

    Their tags may be wrong: `read_items` checks those.
    """
    if not (size := int(bodies.lengths.sum())):
        return ItemPositions(bodies.starts[:0], bodies.lengths)
    longest = bodies.lengths.argmax()
    start, length = int(bodies.starts[longest]), int(bodies.lengths[longest])
    probed: list[int] = []
    stop = _walk(buffer.data, start, start + length, probed, 16 + size // _BYTES_PER_PROBE)
    item_size = (stop - start) / len(probed)
    items, hops = size / item_size, length / item_size
    hop_cost, walk_cost = _SHORT_ITEM_COSTS if item_size < _SHORT_ITEM_BYTES else _LONG_ITEM_COSTS
    # Cap the hops at four times the mean, since stragglers are finished by another method.
    hopping = _HOPPING_SETUP_COST + hop_cost * min(hops, 4 * items / len(bodies))
    hopping += _HOPPED_ITEM_COST * items
    walking = walk_cost * max(items, 3 * len(bodies))
    if walking <= hopping:
        return _by_walking(buffer, bodies)
    # Stop at twice the cost of walking. Each hop stores a cursor for every body, so this also keeps
    # the memory in proportion to the input.
    max_hops = int(2 * walking / (hop_cost + _HOPPED_ITEM_COST * len(bodies)))
    return _by_hopping(buffer, bodies, item_size, max_hops)


def _by_hopping(buffer: Bytes, bodies: Spans, item_size: float, max_hops: int) -> ItemPositions:
    """Move one cursor per body from item to item, all together.

    After `max_hops`, the method is chosen again for what is left of the unfinished bodies.
    """
    cursors, ends = bodies.starts, bodies.ends
    parts, hops, burst = [cursors[None]], 0, _MAX_BURST
    while (unfinished := np.count_nonzero(is_unfinished := cursors < ends)) and hops <= max_hops:
        if unfinished * 8 <= len(bodies):
            max_hops = min(max_hops, hops + _STRAGGLER_HOPS)
        if item_size < _SHORT_ITEM_BYTES and burst > 1:
            needed = int((ends - cursors).max() / item_size) + 1
            wanted = min(burst, needed, max_hops + 1 - hops)
            parts.append(_hop_short_items(buffer, cursors, ends, wanted))
            # A long item ends a burst early. Take two checked hops, then let the bursts grow again.
            burst = min(2 * burst, _MAX_BURST) if len(parts[-1]) == wanted else 0
        else:
            parts.append(read_bodies(buffer, cursors, is_unfinished).ends[None])
            burst += 1
        if len(parts[-1]):
            cursors, hops = parts[-1][-1], hops + len(parts[-1])
    history = np.concatenate(parts)
    inside = history[:-1] < ends
    counts = inside.sum(axis=0, dtype=np.int32).astype(np.int64)
    cursors = history[counts, np.arange(len(bodies))]
    raise_if_noncanonical(cursors > ends, bodies)
    positions = history[:-1].T.ravel() if inside.all() else history[:-1].T[inside.T]
    if unfinished:
        # If many are unfinished, the estimate of the item size was wrong, and could be again.
        find_rest = find_items if unfinished * 8 <= len(bodies) else _by_walking
        rest = find_rest(buffer, Spans(cursors, ends - cursors)[is_unfinished])
        places = counts.cumsum()[is_unfinished].repeat(rest.counts)
        positions = np.insert(positions, places, rest.positions)
        counts[is_unfinished] += rest.counts
    return ItemPositions(positions, counts)


def _hop_short_items(buffer: Bytes, cursors: Offsets, ends: Offsets, hops: int) -> Offsets:
    """The cursors after each hop, up to the first hop that meets a length of more than one byte.

    The hops are checked together at the end, so a cursor that has left its body holds garbage.
    Without this function, reading records with 500 keys takes about 1.3 times as long.
    """
    history = np.empty((hops + 1, len(cursors)), np.int64)
    history[0], length_bytes = cursors, buffer[1:]
    for moved in history[1:]:
        # Index with brackets. `take` releases the GIL, and getting it back from another thread
        # takes far longer than a hop.
        moved[:] = length_bytes[np.minimum(cursors, ends)]
        moved += cursors
        moved += _HEADER_BYTES
        cursors = moved
    is_long = (lengths_of(history) > _HEADER_BYTES + 127) & (history[:-1] < ends)
    if np.count_nonzero(is_long):
        hops = int(is_long.argmax()) // len(cursors)
    return history[1 : hops + 1]


def _by_walking(buffer: Bytes, bodies: Spans) -> ItemPositions:
    """Visit one item at a time. This takes linear time whatever the bytes are."""
    view, splits = buffer.data, [0]
    positions: list[int] = []
    for start, end in bodies.bounds():
        _walk(view, start, end, positions, max_items=end - start)
        splits.append(len(positions))
    return ItemPositions(np.array(positions, np.int64), lengths_of(np.array(splits)))


def _walk(view: memoryview, position: int, end: int, positions: list[int], max_items: int) -> int:
    """Add the positions of up to `max_items` items, and return the position after them."""
    for _ in range(max_items):
        if position >= end:
            break
        positions.append(position)
        if (length := view[position + 1]) < 128:
            position += 2 + length
        else:
            position = read_field(view, position, ITEM_TAG)[1]
    if position > end:
        raise NonCanonicalError(np.array(positions[-1:]))
    return position
