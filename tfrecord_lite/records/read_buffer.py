"""`ReadBuffer`, in which frames are found, and the `Decompressor` that may fill it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias

from ..codec.wire.spans import PADDING, new_buffer
from ..storage.files import Readable

_FIRST_GROWTH_BYTES = 1 << 23
_MIN_BUFFER_BYTES = 1 << 12
_DISCARD_BYTES = 1 << 20
_EMPTY = new_buffer(0)


class DecompressionError(Exception):
    """The compressed stream is damaged here. All before it has been delivered."""


# What a decompression yields: bytes-like objects of bounded size, and an error for each damaged
# place. Whatever follows an error is from where reading could go on.
Pieces: TypeAlias = Iterator[Any]


class Decompressor:
    """Pieces as a stream. Each error is raised once all the bytes before it have been read."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces, self._output = pieces, memoryview(b"")

    def readinto(self, target: memoryview, /) -> int:
        while not self._output:
            if (piece := next(self._pieces, None)) is None:
                return 0
            if isinstance(piece, DecompressionError):
                raise piece
            self._output = memoryview(piece)
        count = min(len(target), len(self._output))
        target[:count], self._output = self._output[:count], self._output[count:]
        return count

    def recover(self) -> bool:
        """Go on after an error, if possible. Errors that follow each other count as one."""
        for piece in self._pieces:
            if not isinstance(piece, DecompressionError):
                self._output = memoryview(piece)
                return True
        return False


class ReadBuffer:
    """`array[start:end]` holds the stream from `offset` on.

    Bytes that have been read are never overwritten, so blocks may keep using an earlier buffer.
    """

    def __init__(self, stream: Readable, offset: int = 0, size: int | None = None) -> None:
        self._stream, self._size = stream, size
        self.array, self.start, self.end, self.offset = _EMPTY, 0, 0, offset
        self.is_drained = False
        # The damage that ended the stream, if any.
        self.failure: DecompressionError | None = None

    def __len__(self) -> int:
        return self.end - self.start

    @property
    def view(self) -> memoryview:
        return self.array.data[self.start : self.end]

    def advance(self, count: int) -> None:
        self.start += count
        self.offset += count

    def fill(self, wanted: int) -> bool:
        """Read until `wanted` bytes are at hand, and say whether the stream had that many."""
        while len(self) < wanted and not self.is_drained:
            room = len(self.array) - PADDING
            if self.end == room or (self.start and self.start + wanted > room):
                self._move(wanted)
                room = len(self.array) - PADDING
            try:
                count = self._stream.readinto(self.array.data[self.end : room])
            except DecompressionError as error:
                count, self.failure = 0, error
            self.end += count
            self.is_drained = not count
        return len(self) >= wanted

    def discard(self, count: int) -> None:
        """Pass over so many bytes, or all that are left, without keeping them."""
        while count > len(self) and not self.is_drained:
            count -= len(self)
            self.advance(len(self))
            self.fill(min(count, _DISCARD_BYTES))
        self.advance(min(count, len(self)))

    def readinto(self, target: memoryview) -> int:
        """Hand on the buffered bytes and then the rest, as to a decompressor after sniffing."""
        if not len(self):
            self.array, self.start, self.end = _EMPTY, 0, 0
            return 0 if self.is_drained else self._stream.readinto(target)
        count = min(len(self), len(target))
        target[:count] = self.view[:count]
        self.advance(count)
        return count

    def recover(self) -> bool:
        """Read on after a `failure`, if there is one and the stream can get past it."""
        if not (self.failure and isinstance(self._stream, Decompressor) and self._stream.recover()):
            return False
        self.is_drained, self.failure = False, None
        return True

    def _move(self, wanted: int) -> None:
        """Start a new array, sized by the bytes that exist, since a header may claim any length."""
        left = -1 if self._size is None else self._size - self.offset
        # One byte more than the file has lets the next read find its end.
        likely = left + 1 if left >= len(self) else max(_FIRST_GROWTH_BYTES, 4 * len(self))
        buffer = new_buffer(min(max(wanted, _MIN_BUFFER_BYTES), likely))
        buffer[: len(self)] = self.array[self.start : self.end]
        self.array, self.start, self.end = buffer, 0, len(self)
