"""How much to read at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from ..codec.frames import FRAMING_BYTES
from ..codec.spans import Offsets

BLOCK_BYTES = 8 << 20
# For a pass that decodes nothing, and so gains more from the cache than from long arrays.
CACHED_BYTES = 1 << 20
# A block grows past its size, up to this, so as to end where a batch does.
_MAX_ALIGNED_BYTES = 24 << 20
_FIRST_READ_BYTES = 1 << 18


@cache
def keep_freed_memory() -> None:
    """Have glibc reuse the memory of finished blocks, in place of faulting in new pages for each.

    It returns large allocations to the system until it has seen a larger one freed. The pages of
    this one are never touched, and other allocators ignore it.
    """
    np.empty(_MAX_ALIGNED_BYTES, np.uint8)


@dataclass
class Pace:
    """Sizes reads so that blocks hold whole batches, which can then be sliced and never joined.

    It changes how fast records come, never which. One is shared by the files of a pass.
    """

    batch_size: int = 1
    block_records: int = 1 << 16
    block_bytes: int = BLOCK_BYTES
    records_given: int = 0
    _mean: float = 0.0
    _deviation: float = 0.0

    def __post_init__(self) -> None:
        keep_freed_memory()

    def observe(self, lengths: Offsets) -> None:
        """Learn the size of the records from some of them."""
        if len(lengths) > 16 or not self._mean:
            self._mean = float(lengths.sum()) / len(lengths) + FRAMING_BYTES
            self._deviation = float(lengths.max() - lengths.min()) / 3
        else:
            self._mean = (self._mean + sum(lengths.tolist()) / len(lengths) + FRAMING_BYTES) / 2

    def read_bytes(self) -> int:
        if not self._mean:
            return min(_FIRST_READ_BYTES, self.block_bytes)
        records = max(1, min(self.block_records, int(self.block_bytes / self._mean)))
        if self._can_align():
            records = self.whole_batches(records) or self.rest_of_batch()
        size = int(records * self._mean + 3 * self._deviation * math.sqrt(records))
        return min(size, _MAX_ALIGNED_BYTES)

    def rest_of_batch(self) -> int:
        return self.batch_size - self.records_given % self.batch_size

    def whole_batches(self, records: int) -> int:
        """The most of so many records that end on a batch's end."""
        return max(0, records - (self.records_given + records) % self.batch_size)

    def cut(self, records: int, bytes_at_hand: int) -> int:
        """How many of the records at hand make a block; 0 if more should be read first."""
        if not self._can_align() or bytes_at_hand >= _MAX_ALIGNED_BYTES:
            return self.whole_batches(records) or records
        return self.whole_batches(records)

    def _can_align(self) -> bool:
        return self.batch_size * self._mean <= _MAX_ALIGNED_BYTES
