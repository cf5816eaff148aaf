"""Finding the next frame after a damaged header.

A sound header is not enough: a payload may hold a whole TFRecord file, whose frames are just as
sound. Three things tell the outer file's frames from those.

1. The bytes between the damaged header and an outer frame end in their own checksum.
2. A run of inner frames ends four bytes, one checksum, before an outer frame or the end.
3. A run of inner frames follows the protobuf tag and length of the value that holds it.
"""

from __future__ import annotations

from crc32c import crc32c

from ..codec.checksums import mask
from ..codec.frames import (
    CHECKSUM_BYTES,
    FRAMING_BYTES,
    HEADER_BYTES,
    claimed_length,
    find_sound_header,
    is_sound_header,
)
from ..codec.varints import encode_varint
from ..codec.wire import ITEM_TAG
from .window import Window

# How far past a candidate the evidence is sought, in bytes and in runs of frames.
LOOKAHEAD_BYTES = 64 << 20
_LOOKAHEAD_RUNS = 4
_SEARCH_BYTES = 1 << 20


def skip_to_next_frame(window: Window) -> None:
    """Advance from a damaged header to the next frame of the same file, or to the end."""
    _Search(window).run()


class _Search:
    """Positions are stream offsets. The window keeps a few bytes before the current candidate."""

    def __init__(self, window: Window) -> None:
        self._window, self._payload_start = window, window.offset + HEADER_BYTES
        # The CRC of the damaged record's payload, up to an offset.
        self._crc, self._crc_end = 0, self._payload_start

    def run(self) -> None:
        position = self._window.offset + 1
        while (candidate := self._next_header(position, may_discard=True)) is not None:
            self._discard_before(candidate)
            if candidate < self._payload_start or self._ends_payload(candidate):
                break
            run_end = self._follow(candidate)
            if run_end is None:
                break
            if self._is_inner(candidate, run_end):
                position = run_end
                continue
            candidate = self._proven_frame_after(run_end) or candidate
            break
        end = self._window.offset + len(self._window)
        self._window.advance((end if candidate is None else candidate) - self._window.offset)

    def _has(self, end: int) -> bool:
        wanted = end - self._window.offset
        if wanted > len(self._window):  # Doubling keeps the copying linear.
            self._window.fill(max(wanted, 2 * len(self._window), _SEARCH_BYTES))
        return wanted <= len(self._window)

    def _bytes(self, start: int, end: int) -> memoryview:
        return self._window.view[start - self._window.offset : end - self._window.offset]

    def _next_header(self, position: int, may_discard: bool) -> int | None:
        window = self._window
        while self._has(position + HEADER_BYTES):
            base = window.offset - window.start
            found = find_sound_header(window.buffer, position - base, window.end)
            if found is not None:
                return found + base
            position = base + window.end - HEADER_BYTES + 1
            if may_discard:
                self._discard_before(position)
            elif len(window) > LOOKAHEAD_BYTES:
                break
        return None

    def _discard_before(self, position: int) -> None:
        kept = position - HEADER_BYTES
        if kept > self._crc_end:
            self._crc, self._crc_end = crc32c(self._bytes(self._crc_end, kept), self._crc), kept
            self._window.advance(kept - self._window.offset)

    def _ends_payload(self, position: int) -> bool:
        end = position - CHECKSUM_BYTES
        if end < self._crc_end:
            return False
        crc = crc32c(self._bytes(self._crc_end, end), self._crc)
        return mask(crc).to_bytes(CHECKSUM_BYTES, "little") == self._bytes(end, position)

    def _is_header(self, position: int) -> bool:
        self._has(position + HEADER_BYTES)
        return is_sound_header(self._window.view, position - self._window.offset)

    def _follow(self, position: int) -> int | None:
        """Where a run of sound headers breaks; None if it reaches the end or goes on and on."""
        while self._is_header(position):
            position += (
                claimed_length(self._bytes(position, position + HEADER_BYTES)) + FRAMING_BYTES
            )
            if position - self._window.offset > LOOKAHEAD_BYTES or not self._has(position + 1):
                return None
        return position

    def _is_inner(self, start: int, end: int) -> bool:
        prefix = bytes([ITEM_TAG]) + encode_varint(end - start)
        after = end + CHECKSUM_BYTES
        return (
            self._bytes(start - len(prefix), start) == prefix
            or self._is_header(after)
            or (self._has(after) and not self._has(after + 1))
        )

    def _proven_frame_after(self, position: int | None) -> int | None:
        """A later frame, or the end, that the damaged record's own checksum vouches for."""
        for _ in range(_LOOKAHEAD_RUNS):
            if position is None:
                break
            candidate = self._next_header(position, may_discard=False)
            end = self._window.offset + len(self._window) if candidate is None else candidate
            if self._ends_payload(end):
                return end
            position = None if candidate is None else self._follow(candidate)
        return None
