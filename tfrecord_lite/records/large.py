"""Fetching and decoding in one step, for large records in plain local files.

The blocks come already decoded (see `codec/decode/large.py`). At the first record that is damaged
or unusual, or once the records prove too small, the whole block is left to the ordinary steps, and
so is the rest of the pass. So nothing here reports damage, and at most one block is read twice.
"""

from __future__ import annotations

import os
from collections.abc import Generator, Sequence
from itertools import groupby
from typing import TypeGuard

import numpy as np
from crc32c import crc32c

from ..codec.decode.decoder import Decoded
from ..codec.decode.large import (
    MIN_RECORD_BYTES,
    WINDOW_BYTES,
    LargeRecordDecoder,
    UnusualRecordError,
)
from ..codec.wire.frames import CHECKSUM_BYTES, FRAMING_BYTES, HEADER_BYTES, mask, valid_length
from ..codec.wire.spans import Offsets, Spans, new_buffer
from ..errors import SchemaError
from ..limits import MAX_RECORD_BYTES
from ..storage.fetching import any_uncached
from ..storage.files import File, LocalFile, LocalStream
from .blocks import Block, BlockSizer, Origins
from .frame_reader import WHOLE_FILE, ByteRange, Framing

# A file that starts with a smaller record is not tried.
_MIN_FIRST_RECORD_BYTES = 1 << 12
# The sizes of upcoming records are a guess, so a block ends at this multiple of its planned bytes.
_MAX_OVERSHOOT = 1.5
# The ordinary steps word each of these: a value that does not fit its dtype, text that is not
# UTF-8, a record that does not fit in memory, and all else.
_UNSUITABLE = (SchemaError, UnicodeError, MemoryError, UnusualRecordError)
_NO_BYTES = new_buffer(0)
_MIN_WINDOW_BYTES = WINDOW_BYTES // 2


def can_read_large(file: File, sizer: BlockSizer) -> TypeGuard[LocalFile]:
    """Windows has no `preadv`, and partition keys are added to whole payloads."""
    needs_partitions = any(map(sizer.wants, file.partitions))
    return isinstance(file, LocalFile) and hasattr(os, "preadv") and not needs_partitions


class _FramePieces:
    """An open file's frames, one at a time. To a decoder, it is the `Payload` of each.

    Each piece is added to the checksum as soon as it is read, while it is in the CPU's cache.
    Damage raises `UnusualRecordError`, and is left to the readers of blocks to describe.
    """

    def __init__(
        self, opened: LocalStream, checksums: bool, max_record_bytes: int = MAX_RECORD_BYTES
    ) -> None:
        self._file, self._descriptor = opened.source, opened.file.fileno()
        self._checksums = checksums
        # A header may claim any length, and reading it would first ask for that much memory.
        self._max_length = min(max_record_bytes, self._file.size or 0)
        self.window, self._next_window = b"", memoryview(bytearray(WINDOW_BYTES))
        # `_offset` is that of the window in the file.
        self.remaining = self._offset = self._crc = 0

    def begin(self, offset: int) -> int:
        """Go to the payload of the frame at this offset. Returns the size of the frame."""
        window = self.window
        if offset != self._offset or len(window) < HEADER_BYTES:
            window = os.pread(self._descriptor, WINDOW_BYTES, offset)
        if (length := valid_length(window)) is None or length > self._max_length:
            raise UnusualRecordError
        self.remaining, self._offset, self._crc = HEADER_BYTES + length, offset, 0
        self._advance(HEADER_BYTES, window[HEADER_BYTES:])
        return length + FRAMING_BYTES

    def decode(self, offset: int, decoder: LargeRecordDecoder, row: int) -> int:
        """Decode the frame at this offset into a row, and check it. Returns its size."""
        size = self.begin(offset)
        decoder.add(row, self)
        # Any of the payload that is still unread must be in the window.
        if len(self.window) < self.remaining + CHECKSUM_BYTES:
            self.skip(self.remaining)
        window, end = self.window, self.remaining + CHECKSUM_BYTES
        stored = int.from_bytes(window[self.remaining : end], "little")
        if self._checksums and stored != mask(crc32c(window[: self.remaining], self._crc)):
            raise UnusualRecordError
        self.window, self._offset = window[end:], self._offset + end
        return size

    def read(self, start: int, end: int) -> bytes:
        window = self.window
        if end <= len(window):
            data = window[start:end]
        else:
            data = os.pread(self._descriptor, end - start, self._offset + start)
            if len(data) < end - start:
                raise UnusualRecordError
        if self._checksums:
            self._crc = crc32c(data, crc32c(window[:start], self._crc))
        self._advance(end, window[end:])
        return data

    def skip(self, count: int) -> None:
        self.read(count, count)

    def read_into(self, start: int, target: memoryview) -> None:
        # The same call reads what follows the value, which saves another.
        size = len(target)
        count = os.preadv(self._descriptor, (target, self._next_window), self._offset + start)
        if count < size:
            raise UnusualRecordError
        if self._checksums:
            self._crc = crc32c(target, crc32c(self.window[:start], self._crc))
        self._advance(start + size, self._next_window[: count - size].tobytes())

    def require_unchanged(self) -> None:
        """Call this before any record that was read is used."""
        self._file.require_unchanged(self._descriptor)

    def _advance(self, count: int, window: bytes) -> None:
        """Move on by `count` bytes, to those in `window`. If these are too few, read more."""
        self._offset += count
        self.remaining -= count
        if len(window) < _MIN_WINDOW_BYTES and len(window) < self.remaining + CHECKSUM_BYTES:
            window = os.pread(self._descriptor, WINDOW_BYTES, self._offset)
            if len(window) < min(_MIN_WINDOW_BYTES, self.remaining + CHECKSUM_BYTES):
                raise UnusualRecordError
        self.window = window


def read_large_in_order(
    opened: LocalStream, framing: Framing, sizer: BlockSizer
) -> Generator[Block, None, ByteRange]:
    """A file's first records, which may be all or none. Returns the part that is still to read."""
    rest, file_size = WHOLE_FILE, opened.source.size or 0
    stream = _FramePieces(opened, framing.checks_payloads, framing.max_record_bytes)
    try:
        if not file_size or (mean_size := stream.begin(0)) < _MIN_FIRST_RECORD_BYTES:
            return rest
        while rest.start < file_size and (decoder := sizer.large_records):
            size = max(mean_size, MIN_RECORD_BYTES)
            # Blocks start at one batch and double. A batch keeps its whole block alive, which
            # would be a waste for a caller that wants only a few records.
            most = sizer.batch_size + min(decoder.records_added, 2 * sizer.target_bytes // size)
            left = -(-(file_size - rest.start) // size)
            capacity = sizer.first_block(np.full(min(left, most), size), sizer.max_records)
            decoder.start(capacity)
            stop = min(file_size, rest.start + int(_MAX_OVERSHOOT * capacity * size))
            bounds = [rest.start]
            while (count := len(bounds) - 1) < capacity and bounds[-1] < stop:
                bounds.append(bounds[-1] + stream.decode(bounds[-1], decoder, count))
            stream.require_unchanged()
            numbers = rest.first_number + np.arange(count)
            origins = Origins(0 * numbers, numbers, np.array(bounds[:-1]))
            block = _finish(decoder, [opened.source], origins, np.diff(bounds))
            mean_size = (bounds[-1] - rest.start) // count
            rest = ByteRange(bounds[-1], None, rest.first_number + count, bounds[-2])
            yield block
    except _UNSUITABLE:
        sizer.large_records = None
    return rest


def read_large_at(
    files: Sequence[File], origins: Origins, sizes: Offsets, checksums: bool, sizer: BlockSizer
) -> Block | None:
    """The records in the order given, or None if they are left to the ordinary steps."""
    decoder = sizer.large_records
    if not decoder or sizer.first_block(sizes, sizer.max_records) < len(sizes):
        return None
    rows = np.lexsort((origins.offsets, origins.files)).tolist()
    file_numbers, offsets = origins.files.tolist(), origins.offsets.tolist()
    frame_sizes = sizes.tolist()
    if len(rows) > 1 and any_uncached(files, origins.files, Spans(origins.offsets, sizes)):
        for row in rows:  # One read at a time would leave the disk idle between them.
            if isinstance(file := files[file_numbers[row]], LocalFile):
                file.prefetch([offsets[row]], [frame_sizes[row]])
    try:
        decoder.start(len(rows))
        for number, own_rows in groupby(rows, file_numbers.__getitem__):
            if not can_read_large(file := files[number], sizer):
                raise UnusualRecordError
            with file.open() as opened:
                stream = _FramePieces(opened, checksums)
                for row in own_rows:
                    if stream.decode(offsets[row], decoder, row) != frame_sizes[row]:
                        raise UnusualRecordError
                stream.require_unchanged()
        return _finish(decoder, files, origins, sizes)
    except _UNSUITABLE:
        sizer.large_records = None
        return None


def _finish(
    decoder: LargeRecordDecoder, files: Sequence[File], origins: Origins, sizes: Offsets
) -> Block:
    decoded = Decoded(len(sizes), decoder.finish(len(sizes)))
    payloads = Spans(np.zeros(len(sizes), np.int64), sizes - FRAMING_BYTES)
    return Block(_NO_BYTES, payloads, files, *origins, decoded=decoded)
