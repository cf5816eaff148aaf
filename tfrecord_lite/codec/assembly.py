"""Laying out many messages at once: first all the lengths, then one scatter per part.

A `Part` stands for the same piece of every message. Parts nest as the fields of `example.proto` do.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..schema.splits import lengths_of, splits_of
from .spans import Bytes, Offsets, Spans, copy_spans, pack, windows

_LONG_STRING = 1024


class Part(NamedTuple):
    """Its length in each message, and how to write it at a position for each."""

    lengths: Offsets
    write: Callable[[Bytes, Offsets], None]


def constant(data: bytes, count: int) -> Part:
    def write(target: Bytes, positions: Offsets) -> None:
        if count:  # With no message to hold it, the target may be shorter than the data.
            windows(target, f"V{len(data)}")[positions] = np.void(data)

    return Part(np.full(count, len(data)), write)


def runs(data: Bytes, lengths: Offsets) -> Part:
    """Consecutive runs of the data."""
    spans = Spans(splits_of(lengths)[:-1], lengths)

    def write(target: Bytes, positions: Offsets) -> None:
        if width := spans.shared_length():
            windows(target, f"V{width}")[positions] = data[: width * len(spans)].view(f"V{width}")
        else:
            copy_spans(data, spans, target, positions)

    return Part(lengths, write)


def strings(items: list[bytes] | Bytes) -> Part:
    """Byte strings, or the rows of a 2-D array of bytes."""
    if isinstance(items, np.ndarray):
        return runs(items.reshape(-1), np.full(len(items), items.shape[1]))
    lengths = np.fromiter(map(len, items), np.int64, len(items))
    if lengths.sum() <= _LONG_STRING * len(items):
        return runs(pack(items)[0], lengths)

    def write(target: Bytes, positions: Offsets) -> None:
        view = target.data
        for position, item in zip(positions.tolist(), items, strict=True):
            view[position : position + len(item)] = item

    return Part(lengths, write)


def field(tag: int, body: Part) -> Part:
    """`tag, varint length, body`."""
    width = max(1, -(-int(body.lengths.max(initial=0)).bit_length() // 7))
    header_sizes = sum((body.lengths >= 1 << 7 * place for place in range(1, width)), np.int64(2))

    def write(target: Bytes, positions: Offsets) -> None:
        target[positions] = tag
        rest, places = body.lengths, positions + 1
        for _ in range(width - 1):
            continues = rest > 127
            target[places] = rest.astype(np.uint8) | continues * np.uint8(128)
            rest, places = rest[continues] >> 7, places[continues] + 1
        target[places] = rest
        body.write(target, positions + header_sizes)

    return Part(body.lengths + header_sizes, write)


def in_turn(parts: list[Part], count: int) -> Part:
    def write(target: Bytes, positions: Offsets) -> None:
        for part in parts:
            part.write(target, positions)
            positions = positions + part.lengths

    return Part(sum((part.lengths for part in parts), np.zeros(count, np.int64)), write)


def repeated(items: Part, counts: Offsets) -> Part:
    """So many items for each message."""
    if not np.count_nonzero(counts != 1):
        return items
    item_splits = splits_of(items.lengths)
    splits = item_splits[splits_of(counts)]

    def write(target: Bytes, positions: Offsets) -> None:
        items.write(target, (positions - splits[:-1]).repeat(counts) + item_splits[:-1])

    return Part(lengths_of(splits), write)


def only_in(rows: Offsets | None, part: Part, count: int) -> Part:
    """A part that just these of the messages have. None stands for all."""
    if rows is None:
        return part
    lengths = np.zeros(count, np.int64)
    lengths[rows] = part.lengths
    return Part(lengths, lambda target, positions: part.write(target, positions[rows]))
