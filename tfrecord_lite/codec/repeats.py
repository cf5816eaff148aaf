"""Splitting message bodies into their repeated items: map entries, steps, or strings.

A body is `0A length item, 0A length item, ...`, and each item's place depends on the one before.
Every way of finding them here gives the same result, and differs only in what it costs.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..schema.splits import lengths_of, ranges, splits_of
from .fields import Irregular, read_bodies, refuse
from .spans import Bytes, Offsets, Spans, all_below_128, copy_spans, new_buffer, windows
from .varints import LOW_BYTES
from .wire import ITEM_TAG

# Rough costs in nanoseconds. They choose the way, so only their ratios matter.
_HOP_COST = 10_000  # moving all cursors once, before any cost per cursor
_HOPPED_ITEM_COST = 20
_WALKED_ITEM_COST = 350
_TAG_SEARCH_COST = 150_000
_TAGGED_ITEM_COST = 45
_TAGGED_BYTE_COST = 1.5
# Hops that are spent on a few stragglers before the way is chosen anew.
_PATIENCE = 6
_MAX_PRUNINGS = 8
# A tag, and a length below 128.
_HEADER_BYTES = np.uint8(2)


class _Found(NamedTuple):
    """Where the items' tags are, body after body, and how many each body has."""

    positions: Offsets
    counts: Offsets


def split_items(buffer: Bytes, bodies: Spans) -> tuple[Spans, Offsets]:
    """The items of all bodies in order, and the number that each body holds."""
    present = bodies.lengths > 0
    filled = bodies if np.count_nonzero(present) == len(bodies) else bodies[present.nonzero()[0]]
    items = read_bodies(buffer, filled.starts)
    if not np.count_nonzero(items.ends != filled.ends):
        positions, counts = filled.starts, present.astype(np.int64)
    else:
        sizes = items.ends - filled.starts
        if even := _by_stride(buffer, bodies, filled, items):
            return even
        positions, counts = _find(buffer, bodies, float(sizes.sum()) / len(sizes))
        items = read_bodies(buffer, positions)
    refuse(buffer.take(positions) != ITEM_TAG, items)
    return items, counts


def _by_stride(
    buffer: Bytes, bodies: Spans, filled: Spans, firsts: Spans
) -> tuple[Spans, Offsets] | None:
    """Guess that every item has the header of the very first, and check the guess."""
    if (length := firsts.shared_length()) is None:
        return None
    header = int(firsts.starts[0] - filled.starts[0])
    stride, words = header + length, windows(buffer, "<u8")
    counts, rest = np.divmod(bodies.lengths, stride)
    if np.count_nonzero(rest) or buffer[filled.starts[0]] != ITEM_TAG:
        return None

    def have_the_header(positions: Offsets) -> bool:
        return not np.count_nonzero(
            (words[positions] ^ words[filled.starts[0]]) & LOW_BYTES[header]
        )

    # A look at the last items turns most wrong guesses away before they cost anything.
    if not have_the_header(filled.ends - stride):
        return None
    splits = splits_of(counts) * stride
    positions = (bodies.starts - splits[:-1]).repeat(counts) + np.arange(0, splits[-1], stride)
    if not have_the_header(positions):
        return None
    return Spans(positions + header, np.full(len(positions), length)), counts


def _find(buffer: Bytes, bodies: Spans, item_size: float) -> _Found:
    """Take the way that is cheapest if the items are about this size."""
    size = int(bodies.lengths.sum())
    items, hops = size / item_size, int(bodies.lengths.max()) / item_size
    # One long body among many short ones is a straggler, and is dealt with after them.
    hopping = _HOP_COST * min(hops, 4 * items / len(bodies)) + _HOPPED_ITEM_COST * items
    walking = _WALKED_ITEM_COST * max(items, 2 * len(bodies))
    searching = _TAG_SEARCH_COST + _TAGGED_ITEM_COST * items + _TAGGED_BYTE_COST * size
    if hopping < min(walking, searching):
        return _by_hopping(buffer, bodies, patience=int(2 * min(walking, searching) / _HOP_COST))
    return (_by_tags(buffer, bodies) if searching < walking else None) or _by_walking(
        buffer, bodies
    )


def _by_hopping(buffer: Bytes, bodies: Spans, patience: int) -> _Found:
    """Keep one cursor per body and move them all together, for as long as many are left."""
    cursors, ends, length_bytes = bodies.starts, bodies.ends, buffer[1:]
    visited: list[Offsets] = []
    while (live_count := np.count_nonzero(live := cursors < ends)) and len(visited) <= patience:
        visited.append(cursors)
        byte = length_bytes.take(cursors, mode="clip")
        if live_count < len(live):
            byte *= live.view(np.uint8)
        if not all_below_128(byte):
            cursors = np.where(live, read_bodies(buffer, cursors, live).ends, cursors)
        else:
            byte += (
                _HEADER_BYTES if live_count == len(live) else live.view(np.uint8) * _HEADER_BYTES
            )
            cursors = byte.astype(np.int64) + cursors
        if live_count * 8 <= len(bodies):
            patience = min(patience, len(visited) + _PATIENCE)
    refuse(cursors > ends, bodies)

    trails = np.array(visited)
    inside = trails < ends
    if np.count_nonzero(inside) == inside.size:
        found = _Found(trails.T.ravel(), np.full(len(bodies), len(visited)))
    else:
        found = _Found(trails.T.ravel()[inside.T.ravel()], inside.sum(axis=0))
    if not live_count:
        return found
    stragglers = live.nonzero()[0]
    tails = Spans(cursors, ends - cursors)[stragglers]
    item_size = int((tails.starts - bodies.starts[stragglers]).sum()) / (live_count * len(visited))
    return _with_tails(found, stragglers, _find(buffer, tails, item_size))


def _with_tails(heads: _Found, stragglers: Offsets, tails: _Found) -> _Found:
    counts = heads.counts.copy()
    counts[stragglers] += tails.counts
    splits = splits_of(counts)
    positions = np.empty(splits[-1], np.int64)
    positions[ranges(splits[:-1], heads.counts)] = heads.positions
    positions[ranges(splits[1:][stragglers] - tails.counts, tails.counts)] = tails.positions
    return _Found(positions, counts)


def _by_tags(buffer: Bytes, bodies: Spans) -> _Found | None:
    """Take every 0A byte for an item, drop those that nothing leads to, and check the chain."""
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
    return _Found(tags + (bodies.starts - splits[:-1]).repeat(counts), counts)


def _by_walking(buffer: Bytes, bodies: Spans) -> _Found:
    """One item at a time: best for a few large items, and linear whatever the bytes are."""
    view, positions, splits = buffer.data, [], [0]
    for position, end in bodies.bounds():
        while position < end:
            positions.append(position)
            position += 2
            length = byte = view[position - 1]
            shift = 7
            while byte > 127 and shift < 35:
                byte = view[position]
                length += (byte - 1) << shift  # the 1 takes back the continuation bit before it
                position += 1
                shift += 7
            position += length
            if position > end or byte > 127:
                raise Irregular(np.array(positions[-1:]))
        splits.append(len(positions))
    return _Found(np.array(positions, np.int64), lengths_of(np.array(splits)))
