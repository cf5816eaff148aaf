"""Reading a frame of a local file piece by piece, into places that the caller chooses."""

from __future__ import annotations

import os
from typing import TypeGuard

from crc32c import crc32c

from ..codec.wire.frames import CHECKSUM_BYTES, FRAMING_BYTES, HEADER_BYTES, mask, valid_length
from ..codec.wire.large import WINDOW_BYTES
from ..codec.wire.single import UnusualRecordError
from ..limits import MAX_RECORD_BYTES
from ..storage.files import SourceFile
from ..storage.local import LocalFile, LocalStream

_MIN_WINDOW_BYTES = WINDOW_BYTES // 2


def can_stream(file: SourceFile) -> TypeGuard[LocalFile]:
    return isinstance(file, LocalFile) and hasattr(os, "preadv")  # Windows has none.


class FrameStream:
    """An open file's frames, one at a time. Between `begin` and `end`, it is a `Payload`.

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

    def end(self) -> None:
        """Check the payload. Any of it that is still unread must be in the window."""
        if len(self.window) < self.remaining + CHECKSUM_BYTES:
            self.skip(self.remaining)
        window, end = self.window, self.remaining + CHECKSUM_BYTES
        stored = int.from_bytes(window[self.remaining : end], "little")
        if self._checksums and stored != mask(crc32c(window[: self.remaining], self._crc)):
            raise UnusualRecordError
        self.window, self._offset = window[end:], self._offset + end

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
