"""How many records make a block.

A *block* is the records that are fetched and decoded together. It should be large enough for NumPy
to be efficient, bounded in bytes, and end where a batch ends: a batch is then a slice of one
decoded block, and need not be joined from two. Sizes change how fast records come, never which.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from ..codec.decode.large import LargeRecordDecoder
from ..codec.wire.frames import FRAMING_BYTES
from ..codec.wire.spans import Offsets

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

    It knows where batches end by counting the records that the decode loop passes to `split`.

    Attributes:
        large_records: With this, a reader may decode large records as it reads them, and give
            blocks that cannot be joined. It is set to None once the records prove unsuitable.
        wants: Whether the decoder needs a partition key, which large records would not get.
    """

    batch_size: int = 1
    max_records: int = BLOCK_RECORDS
    target_bytes: int = BLOCK_BYTES
    large_records: LargeRecordDecoder | None = None
    wants: Callable[[str], bool] = bool
    _position: int = 0
    # Of the sizes of recent frames.
    _mean: float = 0.0
    _deviation: float = 0.0

    def __post_init__(self) -> None:
        keep_freed_memory()

    def split(self, lengths: Offsets) -> Iterator[slice]:
        """Cut fetched records, whose payloads have these lengths, into blocks to decode."""
        start = 0
        while start < len(lengths):
            count = self.records_to_decode(lengths[start:])
            self._position += count
            yield slice(start, start + count)
            start += count

    def records_to_decode(self, lengths: Offsets) -> int:
        """How many of the upcoming records may be decoded together."""
        return self._first_block(lengths, self.max_records)

    def records_to_read(self, lengths: Offsets) -> int:
        """How many of the upcoming records an indexed reader should fetch now."""
        # Not `max_records`: the more records a read takes, the fewer times each file is opened.
        return self._first_block(lengths, BLOCK_RECORDS)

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
        self._learn_sizes(lengths)
        count = self._whole_batches(len(lengths))
        can_read_more = self._batch_fits_a_read() and buffered_bytes < _MAX_READ_BYTES
        return count if count or can_read_more else len(lengths)

    def _first_block(self, lengths: Offsets, max_records: int) -> int:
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

    def _learn_sizes(self, lengths: Offsets) -> None:
        if len(lengths) > 16 or not self._mean:
            self._mean = float(lengths.sum()) / len(lengths) + FRAMING_BYTES
            self._deviation = float(lengths.max() - lengths.min()) / 3
        else:  # So few records say little, so they only move the estimate half-way.
            self._mean = (self._mean + sum(lengths.tolist()) / len(lengths) + FRAMING_BYTES) / 2

    def _rest_of_batch(self) -> int:
        return self.batch_size - self._position % self.batch_size

    def _whole_batches(self, records: int) -> int:
        """The largest number, up to `records`, that reaches the end of a batch."""
        return max(0, records - (self._position + records) % self.batch_size)

    def _batch_fits_a_read(self) -> bool:
        return self.batch_size * self._mean <= _MAX_READ_BYTES
