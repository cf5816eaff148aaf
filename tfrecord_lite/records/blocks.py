"""`Block`: the records that are fetched and decoded together, and how many those are.

A block should be large enough for NumPy to be efficient, bounded in bytes, and end where a batch
ends: a batch is then a slice of one decoded block, and need not be joined from two. Sizes change
how fast records come, never which.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from ..codec.decode.decoder import Decoded
from ..codec.wire.frames import CHECKSUM_BYTES, FRAMING_BYTES, HEADER_BYTES
from ..codec.wire.spans import PADDING, Bytes, Offsets, Spans, copy_spans, new_buffer, to_bytes
from ..errors import TFRecordError, placed
from ..schema.ragged import splits_of
from ..storage.files import File

BLOCK_BYTES = 8 << 20
BLOCK_RECORDS = 1 << 16
# For a pass that decodes nothing, and so gains more from the CPU's cache than from long arrays.
SCAN_BLOCK_BYTES = 1 << 20
# To end where a batch does, a sequential read may grow to this size...
_MAX_READ_BYTES = 24 << 20
# ...and any block to this many times its usual size, in bytes and in records.
_MAX_GROWTH = 8
# A block may be this much too large, where cutting it would leave a small rest.
_TOLERANCE = 1.25
_FIRST_READ_BYTES = 1 << 18

_Error = TypeVar("_Error", bound=TFRecordError)


class Origins(NamedTuple):
    """For each of some records: which of the files holds it, its number there, and its offset."""

    files: Offsets
    numbers: Offsets
    offsets: Offsets


@dataclass(slots=True)
class Block:
    """Record `i` is number `numbers[i]` of the file `sources[files[i]]`, at `offsets[i]`.

    If the records are `steps`, those are of their episodes. Large records may have been `decoded`
    as they were read. Only the lengths of their payloads are then kept, and the buffer is empty.
    """

    buffer: Bytes
    payloads: Spans
    sources: Sequence[File]
    files: Offsets
    numbers: Offsets
    offsets: Offsets
    steps: Offsets | None = None
    decoded: Decoded | None = None

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Any) -> Block:
        origins = self.files[rows], self.numbers[rows], self.offsets[rows]
        steps = None if self.steps is None else self.steps[rows]
        decoded = None if self.decoded is None else self.decoded[rows]
        return Block(self.buffer, self.payloads[rows], self.sources, *origins, steps, decoded)

    @property
    def payload_bytes(self) -> int:
        return int(self.payloads.lengths.sum())

    @property
    def frame_sizes(self) -> Offsets:
        return self.payloads.lengths + FRAMING_BYTES

    def records(self) -> list[bytes]:
        return to_bytes(self.buffer, self.payloads).tolist()

    def frames(self) -> memoryview:
        """The whole frames of a streamed block, which lie end to end."""
        start, end = self.payloads.starts[0], self.payloads[-1:].ends[0]
        return self.buffer.data[start - HEADER_BYTES : end + CHECKSUM_BYTES]

    def locate(self, error: _Error, row: int) -> _Error:
        path = self.sources[self.files[row]].name
        return placed(error, path=path, record=self.numbers[row], offset=self.offsets[row])


# What the fetch step yields. An error is passed along in its place among the records, and not
# raised, so that every record before it is delivered first and reading can go on after it.
Event: TypeAlias = Block | TFRecordError


@cache
def keep_freed_memory() -> None:
    """Have glibc reuse the memory of finished blocks, in place of faulting in new pages for each.

    It returns large allocations to the system until it has seen a larger one freed. The pages of
    this one are never touched, and other allocators ignore it.
    """
    np.empty(_MAX_READ_BYTES, np.uint8)


@dataclass
class BlockSizer:
    """Sizes the blocks of one pass. Readers ask it how much to fetch.

    Attributes:
        large_records: With this, a reader may decode large records as it reads them, and give
            blocks that cannot be joined. It is set to None once the records prove unsuitable.
        position: The records that the decode loop has been given, which tells where batches end.
    """

    batch_size: int = 1
    max_records: int = BLOCK_RECORDS
    target_bytes: int = BLOCK_BYTES
    large_records: Any = None  # From `large.large_decoder`.
    position: int = 0
    # Of the sizes of recent frames.
    _mean: float = 0.0
    _deviation: float = 0.0

    def __post_init__(self) -> None:
        keep_freed_memory()

    def first_block(self, lengths: Offsets, max_records: int) -> int:
        """How many of the upcoming records, which have these lengths, belong in the next block."""
        is_few = len(lengths) <= _TOLERANCE * max_records
        if is_few and lengths.sum() <= _TOLERANCE * self.target_bytes:
            return len(lengths)
        ends = lengths[:max_records].cumsum()
        fitting = max(1, int(ends.searchsorted(self.target_bytes, side="right")))
        if count := self._whole_batches(fitting):
            return count
        rest = lengths[: self._rest_of_batch()]
        if len(rest) <= _MAX_GROWTH * max_records and rest.sum() <= _MAX_GROWTH * self.target_bytes:
            return len(rest)
        return fitting

    def bytes_to_read(self) -> int:
        """How many bytes a sequential reader should have in its buffer."""
        if not self._mean:
            return min(_FIRST_READ_BYTES, self.target_bytes)
        records = max(1, min(self.max_records, int(self.target_bytes / self._mean)))
        if self._batch_fits_a_read():
            records = self._whole_batches(records) or self._rest_of_batch()
        size = int(records * self._mean + 3 * self._deviation * math.sqrt(records))
        return min(size, _MAX_READ_BYTES)

    def records_to_take(self, lengths: Offsets, buffered_bytes: int) -> int:
        """How many of the records in a sequential reader's buffer to take; 0 to read more first."""
        mean = float(lengths.sum()) / len(lengths) + FRAMING_BYTES
        if len(lengths) > 16 or not self._mean:
            self._mean, self._deviation = mean, float(lengths.max() - lengths.min()) / 3
        else:  # So few records say little, so they only move the estimate half-way.
            self._mean = (self._mean + mean) / 2
        count = self._whole_batches(len(lengths))
        can_read_more = self._batch_fits_a_read() and buffered_bytes < _MAX_READ_BYTES
        return count if count or can_read_more else len(lengths)

    def _rest_of_batch(self) -> int:
        return self.batch_size - self.position % self.batch_size

    def _whole_batches(self, records: int) -> int:
        """The largest number, up to `records`, that reaches the end of a batch."""
        return max(0, records - (self.position + records) % self.batch_size)

    def _batch_fits_a_read(self) -> bool:
        return self.batch_size * self._mean <= _MAX_READ_BYTES


def in_order(block: Block, rows: Offsets, errors: Mapping[int, TFRecordError]) -> Iterator[Event]:
    """Place `i` is row `rows[i]` of the block, unless `errors` has an entry for that place."""
    start = 0
    for place in sorted(errors):
        if place > start:
            yield block[rows[start:place]]
        yield errors[place]
        start = place + 1
    if start < len(rows):
        yield block[rows[start:]]


def merge(blocks: Sequence[Block]) -> Block:
    """One block with a buffer of its own, or the only block as it is."""
    if len(blocks) == 1:
        return blocks[0]
    extents = list(map(_extent, blocks))
    joiner = BlockJoiner(sum(size for _, size in extents))
    for block, extent in zip(blocks, extents, strict=True):
        joiner.add(block, extent)
    merged = joiner.finish(blocks[0].sources)
    if any(block.steps is not None for block in blocks):  # A mixture may have whole records too.
        merged.steps = np.concatenate([0 * b.files if b.steps is None else b.steps for b in blocks])
    return merged


class BlockJoiner:
    """Copies blocks end to end into one buffer, which starts at `capacity` bytes and grows."""

    def __init__(self, capacity: int) -> None:
        self._buffer, self._size = new_buffer(capacity), 0
        self._columns: list[tuple[Offsets, ...]] = []

    def add(self, block: Block, extent: tuple[int | None, int] | None = None) -> None:
        """With no `extent`, the records must lie in their order, as streamed ones do."""
        starts, lengths = block.payloads.starts, block.payloads.lengths
        if extent is None:
            extent = starts.item(0), starts.item(-1) + lengths.item(-1) - starts.item(0)
        first, size = extent
        position, self._size = self._size, self._size + size
        if self._size + PADDING > len(self._buffer):
            # The system provides a page only when it is written, so spare room costs nothing.
            filled, self._buffer = self._buffer[:position], new_buffer(4 * self._size)
            self._buffer[:position] = filled
        if first is None:
            starts = splits_of(lengths)[:-1] + position
            copy_spans(block.buffer, block.payloads, self._buffer, starts)
        else:
            self._buffer[position : self._size] = block.buffer[first : first + size]
            starts = starts + (position - first)
        self._columns.append((starts, lengths, block.files, block.numbers, block.offsets))

    def finish(self, sources: Sequence[File]) -> Block:
        columns = map(np.concatenate, zip(*self._columns, strict=True))
        starts, lengths, files, numbers, offsets = columns
        buffer = self._buffer[: self._size + PADDING]
        return Block(buffer, Spans(starts, lengths), sources, files, numbers, offsets)


def _extent(block: Block) -> tuple[int | None, int]:
    """The start and size of one byte range that covers the records, if it wastes little.

    Otherwise None and the size of the payloads alone, which are then copied one by one.
    """
    first, needed = int(block.payloads.starts.min()), block.payload_bytes
    size = int(block.payloads.ends.max()) - first
    return (first, size) if size <= needed * 5 // 4 + 16 * len(block) else (None, needed)


class BlockCursor:
    """Takes exact numbers of records from a stream of blocks, passing on any errors between."""

    def __init__(self, events: Iterator[Event]) -> None:
        self._events = events
        # The block of which only the records before this row have been taken.
        self._block: Block | None = None
        self._row = 0
        # Whether the events have run out.
        self.is_spent = False
        # The number of records taken or passed over.
        self.position = 0

    def pick(self, positions: Offsets) -> Iterator[Event]:
        """The records at these rising positions, passing over those between."""
        for event in self.take(int(positions[-1]) + 1 - self.position):
            if isinstance(event, Block):
                first = self.position - len(event)
                low, high = positions.searchsorted((first, self.position))
                event = event if high - low == len(event) else event[positions[low:high] - first]
            yield event

    def take(self, count: int, max_bytes: int | None = None) -> Iterator[Event]:
        """The next `count` records, or those up to the one that reaches `max_bytes`."""
        while count > 0 and (max_bytes is None or max_bytes > 0):
            event = self._block or next(self._events, None)
            if event is None:
                self.is_spent = True
                return
            if isinstance(event, Block):
                first, size = self._row, len(event)
                taken = min(count, size - first)
                if max_bytes is not None and taken:
                    totals = event.payloads.lengths[first : first + taken].cumsum()
                    if totals.item(-1) >= max_bytes:
                        taken = int(totals.searchsorted(max_bytes)) + 1
                    max_bytes -= totals.item(taken - 1)
                count -= taken
                self.position += taken
                has_rest = first + taken < size
                self._block, self._row = (event, first + taken) if has_rest else (None, 0)
                if not taken:
                    continue
                event = event if taken == size else event[first : first + taken]
            yield event
