"""Splitting message bodies into their repeated items: map entries, steps, or strings.

A body is `0A length item, 0A length item, ...`, and each item's place depends on the one before.
Every way of finding them here gives the same result, and differs only in what it costs.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..schema.splits import lengths_of, ranges, splits_of
from .fields import Irregular, read_bodies, refuse
from .spans import Bytes, Offsets, Spans, all_below_128, copy_spans, new_buffer
from .wire import ITEM_TAG

# One hop of all cursors costs as much as finding this many items by their tags, or walking 24.
_FEW_CURSORS = 96
_FEW_WALKERS = 24
# Hops that are spent on a few stragglers before they are given another way.
_PATIENCE = 6
# Searching for tags reads every byte, so it pays only for many small items.
_SMALL_ITEM = 96
_MANY_BYTES = 4096
_MAX_PRUNINGS = 8


class _Found(NamedTuple):
    """Where the items' tags are, body after body, and how many each body has."""

    positions: Offsets
    counts: Offsets


def split_items(buffer: Bytes, bodies: Spans) -> tuple[Spans, Offsets]:
    """The items of all bodies in order, and the number that each body holds."""
    positions, counts = _find(buffer, bodies)
    items = read_bodies(buffer, positions)
    refuse(buffer.take(positions) != ITEM_TAG, items)
    return items, counts


def _find(buffer: Bytes, bodies: Spans) -> _Found:
    return _by_stride(buffer, bodies) or _by_hopping(buffer, bodies)


def _sizes(buffer: Bytes, positions: Offsets) -> Offsets:
    return read_bodies(buffer, positions).ends - positions


def _by_stride(buffer: Bytes, bodies: Spans) -> _Found | None:
    """Guess that each body's items are all the size of its first, and check the guess."""
    sizes = _sizes(buffer, bodies.starts)
    present = bodies.lengths > 0
    if not np.count_nonzero((sizes != bodies.lengths) & present):
        return _Found(bodies.starts.compress(present), present.astype(np.int64))
    # A look at the last items turns most wrong guesses away before they cost anything.
    if np.count_nonzero((_sizes(buffer, bodies.ends - sizes) != sizes) & present):
        return None
    counts, rest = np.divmod(bodies.lengths, sizes)
    if np.count_nonzero(rest):
        return None
    strides = sizes.repeat(counts)
    positions = ranges(0, counts) * strides + bodies.starts.repeat(counts)
    if np.count_nonzero(_sizes(buffer, positions) != strides):
        return None
    return _Found(positions, counts)


def _by_hopping(buffer: Bytes, bodies: Spans) -> _Found:
    """Keep one cursor per body and move them all together, for as long as many are left."""
    cursors, ends, length_bytes = bodies.starts, bodies.ends, buffer[1:]
    visited, patience, few = [], _PATIENCE, max(_FEW_WALKERS, len(bodies) // 8)
    while (live_count := np.count_nonzero(live := cursors < ends)) and patience:
        visited.append(cursors)
        byte = length_bytes.take(cursors, mode="clip")
        byte *= live
        if all_below_128(byte):
            byte += live.view(np.uint8) << 1
            cursors = cursors + byte
        else:
            cursors = np.where(live, read_bodies(buffer, cursors, live).ends, cursors)
        # With few bodies, hopping is for those with a few dozen items at most.
        patience -= live_count < few or (live_count < _FEW_CURSORS and len(visited) > 64)
    refuse(cursors > ends, bodies)

    trails = np.array(visited).T.copy()
    inside = trails < ends[:, None]
    found = _Found(trails.compress(inside.ravel()), np.count_nonzero(inside, axis=1))
    if not live_count:
        return found
    stragglers = live.nonzero()[0]
    tails = Spans(cursors, ends - cursors)[stragglers]
    if live_count >= _FEW_CURSORS:
        return _with_tails(found, stragglers, _find(buffer, tails))
    item_size = int((tails.starts - bodies.starts[stragglers]).sum()) // (live_count * len(visited))
    is_dense = item_size < _SMALL_ITEM and tails.lengths.sum() > _MANY_BYTES
    rest = (_by_tags(buffer, tails) if is_dense else None) or _by_walking(buffer, tails)
    return _with_tails(found, stragglers, rest)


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
