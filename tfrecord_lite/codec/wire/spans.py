"""Byte ranges inside a buffer, and ways to copy many of them at once.

A *span* is a start and a length, and `Spans` holds many as two arrays. Every buffer ends with
`PADDING` spare bytes. A caller can choose where large results are put with `using_allocator`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...schema.dtypes import Array, object_array
from ...schema.ragged import splits_of

Bytes: TypeAlias = NDArray[np.uint8]
Offsets: TypeAlias = NDArray[np.int64]

# Every buffer has this many bytes after its last span, so that reading a whole word near the end
# of a field stays inside the buffer. Their contents do not matter.
PADDING = 32
# Longer spans are copied by a Python slice each. NumPy indexing would copy their bytes twice.
_LONG_SPAN = 2048
# The same threshold for spans of one length, which NumPy indexing handles faster.
_LONG_ROW = 1 << 15
# `LOW_BYTES[n]` is the mask that keeps the first `n` bytes of a little-endian word.
LOW_BYTES = np.array([(1 << 8 * width) - 1 for width in range(9)], np.uint64)


@dataclass(slots=True)
class Spans:
    """Byte ranges: span `i` is `buffer[starts[i] : starts[i] + lengths[i]]`."""

    starts: Offsets
    lengths: Offsets

    @property
    def ends(self) -> Offsets:
        return self.starts + self.lengths

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> Spans:
        return Spans(self.starts[index], self.lengths[index])

    def bounds(self) -> Iterator[tuple[int, int]]:
        return zip(self.starts.tolist(), self.ends.tolist(), strict=True)

    def shared_length(self) -> int | None:
        """The length of every span, or None if they differ or there are none."""
        if not len(self) or np.count_nonzero(self.lengths != self.lengths[0]):
            return None
        return int(self.lengths[0])


def all_below_128(data: Bytes) -> bool:
    """Whether no byte continues a varint."""
    # `max` has microseconds of overhead, so `isascii` is faster for short arrays.
    return data.tobytes().isascii() if len(data) < 1 << 15 else bool(data.max() < 128)


def new_buffer(size: int) -> Bytes:
    """An uninitialized buffer of `size` bytes plus the padding."""
    return np.empty(size + PADDING, np.uint8)


def pack(items: list[bytes]) -> tuple[Bytes, Spans]:
    """Copy the items end to end into a new read-only buffer. Returns it and their spans."""
    lengths = np.fromiter(map(len, items), np.int64, len(items))
    buffer = np.frombuffer(b"".join([*items, bytes(PADDING)]), np.uint8)
    return buffer, Spans(splits_of(lengths)[:-1], lengths)


def windows(buffer: Bytes, dtype: Any) -> Array:
    """A view with one item at every byte offset, so that `windows(b, "<u4")[p]` reads `b[p:p+4]`.

    Index it with brackets: `take` would copy the whole view first.
    """
    dtype = np.dtype(dtype)
    return np.ndarray((len(buffer) - dtype.itemsize + 1,), dtype, buffer.data, strides=(1,))


def read_rows(buffer: Bytes, starts: Offsets, width: int) -> Bytes:
    """A new array `[len(starts), width]` of the bytes at each start."""
    if not width or not len(starts):
        return np.empty((len(starts), width), np.uint8)
    return windows(buffer, f"V{width}")[starts].view(np.uint8).reshape(len(starts), width)


def all_start_with(buffer: Bytes, starts: Offsets, prefix: bytes) -> bool:
    return read_rows(buffer, starts, len(prefix)).tobytes() == prefix * len(starts)


def join(buffer: Bytes, spans: Spans) -> Bytes:
    """Concatenate the spans into a new array, from the current allocator if there is one."""
    width = spans.shared_length()
    if width is None or width > _LONG_ROW:
        splits = splits_of(spans.lengths)
        joined = new_values(int(splits[-1]), np.uint8)
        copy_spans(buffer, spans, joined, splits[:-1])
        return joined
    if (allocated := try_allocate(len(spans) * width)) is None:
        return read_rows(buffer, spans.starts, width).reshape(-1)
    # NumPy indexing has no `out` argument, so the rows are copied twice. Work in pieces that are
    # still in the CPU cache for the second copy.
    rows, step = allocated.reshape(len(spans), width), 8 * _LONG_ROW // width
    for first in range(0, len(spans), step):
        rows[first : first + step] = read_rows(buffer, spans.starts[first : first + step], width)
    return allocated


def copy_spans(source: Bytes, spans: Spans, target: Bytes, positions: Offsets) -> None:
    """Copy each span to its position in the target.

    A span of `w` to `2w` bytes is covered by its first `w` bytes and its last `w`. So spans of
    any lengths take two fixed-width copies for each power of two.
    """
    size_class = np.frexp(np.minimum(spans.lengths, _LONG_SPAN))[1]
    counts = np.bincount(size_class)
    for bits in (counts[1:].nonzero()[0] + 1).tolist():
        chosen = slice(None) if counts[bits] == len(spans) else (size_class == bits).nonzero()[0]
        group, targets, width = spans[chosen], positions[chosen], 1 << (bits - 1)
        if width == _LONG_SPAN or len(group) < 16:
            source_view, target_view = source.data, target.data
            for (start, end), position in zip(group.bounds(), targets.tolist(), strict=True):
                target_view[position : position + end - start] = source_view[start:end]
            continue
        source_items, target_items = windows(source, f"V{width}"), windows(target, f"V{width}")
        target_items[targets] = source_items[group.starts]
        excess = group.lengths - width
        target_items[targets + excess] = source_items[group.starts + excess]


def each_bytes(buffer: Bytes, spans: Spans) -> Iterator[bytes]:
    """Iterate over the spans as `bytes`. Long ones are copied lazily."""
    if spans.lengths.sum() <= _LONG_SPAN * len(spans):
        return iter(to_bytes(buffer, spans).tolist())
    view = buffer.data
    return (view[start:end].tobytes() for start, end in spans.bounds())


def to_bytes(buffer: Bytes, spans: Spans) -> Array:
    """An object array with each span as `bytes`."""
    if not len(spans):
        return np.empty(0, object)
    longest = int(spans.lengths.max())
    length_range = longest - int(spans.lengths.min()) + 1
    if longest > _LONG_SPAN or length_range * 24 > len(spans):
        view = buffer.data
        return object_array([view[start:end].tobytes() for start, end in spans.bounds()])
    # Spans of one length are items of one void dtype, which NumPy turns into bytes without a loop.
    order = spans.lengths.astype(np.uint16).argsort(kind="stable")
    starts = spans.starts.take(order)
    items = np.empty(len(spans), object)
    for width, (first, last) in enumerate(pairwise(splits_of(np.bincount(spans.lengths)).tolist())):
        if last > first:
            group = windows(buffer, f"V{width}")[starts[first:last]] if width else b""
            items[order[first:last]] = group
    return items


# Returns that many aligned bytes, or None if it has no room.
Allocator: TypeAlias = Callable[[int], "Array | None"]

# Smaller arrays bypass the allocator. They are cheap to copy, and are often temporary.
_MIN_ALLOCATION_BYTES = 1 << 17

_allocator: ContextVar[Allocator | None] = ContextVar("allocator", default=None)


@contextmanager
def using_allocator(allocator: Allocator | None) -> Iterator[None]:
    """Put the large arrays that are decoded in this context into the allocator's memory.

    A loader's worker passes shared memory, so that columns need no copy to leave the process.
    """
    token = _allocator.set(allocator)
    try:
        yield
    finally:
        _allocator.reset(token)


def try_allocate(size: int) -> Array | None:
    """Bytes from the current allocator, or None if the caller should use ordinary memory."""
    allocator = _allocator.get()
    return allocator(size) if allocator and size >= _MIN_ALLOCATION_BYTES else None


def new_values(count: int, dtype: Any) -> Array:
    """Like `np.empty`, but from the current allocator if there is one."""
    allocated = try_allocate(count * np.dtype(dtype).itemsize)
    return np.empty(count, dtype) if allocated is None else allocated.view(dtype)
