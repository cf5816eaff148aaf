"""The framing of a TFRecord file: writing frames, finding them in a buffer, and checking them.

A *frame* wraps one payload. Its first two parts are its *header*:

    length (8 bytes) | checksum of the length (4) | payload | checksum of the payload (4)

A checksum is a masked CRC32C. A header or payload is *valid* if it matches its checksum.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Any, TypeVar

import numpy as np
from crc32c import crc32c

from ...schema.dtypes import Array
from ...schema.ragged import splits_of
from .spans import Bytes, Offsets, Spans, new_buffer, windows

LENGTH_BYTES = 8
HEADER_BYTES = 12
CHECKSUM_BYTES = 4
FRAMING_BYTES = HEADER_BYTES + CHECKSUM_BYTES

_LENGTH = struct.Struct("<Q")
_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
# For fewer frames than this, a Python loop is faster than NumPy's overhead per call.
_FEW_FRAMES = 16
# Up to this length, `tolist` makes `bytes` of the payloads faster than slicing each one.
_SHORT_PAYLOAD = 2048

_Crc = TypeVar("_Crc", int, Array)

_MASK_DELTA = 0xA282EAD8
_ALL_BITS = 0xFFFFFFFF
# A message followed by the four bytes of `its CRC ^ _RESTART` has a CRC of zero, the same as no
# input at all.
_RESTART = 0x9BE09BAB


def mask(crc: _Crc) -> _Crc:
    """The checksum that a frame stores for a CRC. Takes an int or a uint32 array."""
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & _ALL_BITS


def unmask(stored: _Crc) -> _Crc:
    """The CRC that a stored checksum stands for. The inverse of `mask`."""
    rotated = (stored - _MASK_DELTA) & _ALL_BITS
    return (rotated >> 17 | rotated << 15) & _ALL_BITS


def all_match(buffer: Bytes, start: int, end: int, checksum_positions: Offsets) -> bool:
    """Check a sequence of `message, checksum, message, checksum, ...` with one CRC call.

    Each stored checksum is replaced by four bytes that reset the CRC to zero if, and only if, the
    checksum is right. So the CRC of a valid sequence is zero. The buffer is restored afterwards.
    """
    slots = windows(buffer, "<u4")
    stored = slots[checksum_positions]
    slots[checksum_positions] = unmask(stored) ^ _RESTART
    is_valid = crc32c(buffer.data[start:end]) == 0
    slots[checksum_positions] = stored
    return is_valid


def frame(*parts: bytes) -> bytes:
    """The frame of one payload, which may be given in parts to save joining it first."""
    crc = size = 0
    for part in parts:
        crc = crc32c(part, crc)
        size += len(part)
    return b"".join([_header(size), *parts, _CHECKSUM.pack(mask(crc))])


@lru_cache(maxsize=4096)
def _header(size: int) -> bytes:
    return _HEADER.pack(size, mask(crc32c(_LENGTH.pack(size))))


def frame_all(lengths: Offsets, write: Callable[[Bytes, Offsets], None]) -> tuple[Bytes, Offsets]:
    """A buffer of consecutive frames, and their bounds.

    `write(buffer, starts)` must put the payloads, which have these lengths, at those positions.
    """
    bounds = splits_of(lengths + FRAMING_BYTES)
    buffer = new_buffer(int(bounds[-1]))
    payloads = Spans(bounds[:-1] + HEADER_BYTES, lengths)
    write(buffer, payloads.starts)
    view, words = buffer.data, windows(buffer, "<u4")
    windows(buffer, "<i8")[payloads.starts - HEADER_BYTES] = payloads.lengths
    words[payloads.starts - CHECKSUM_BYTES] = header_checksums(payloads.lengths)
    each: Iterable[Any] = (view[start:end] for start, end in payloads.bounds())
    if (length := payloads.shared_length()) and length <= _SHORT_PAYLOAD:
        each = windows(buffer, f"V{length}")[payloads.starts[0] :: length + FRAMING_BYTES].tolist()
    words[payloads.ends] = mask(np.fromiter(map(crc32c, each), np.uint32, len(payloads)))
    return buffer[: bounds[-1]], bounds


def claimed_length(data: bytes | memoryview, position: int = 0) -> int:
    """The payload length in the header at this position, without checking it."""
    return _LENGTH.unpack_from(data, position)[0]


def valid_length(data: bytes | memoryview, position: int = 0) -> int | None:
    """The payload length in the header at this position, or None if that is cut or not valid."""
    if len(data) < position + HEADER_BYTES:
        return None
    length, stored = _HEADER.unpack_from(data, position)
    return length if mask(crc32c(data[position : position + LENGTH_BYTES])) == stored else None


def is_valid_header(data: bytes | memoryview, position: int = 0) -> bool:
    return valid_length(data, position) is not None


def is_valid_payload(data: bytes | memoryview, start: int, end: int) -> bool:
    return mask(crc32c(data[start:end])) == _CHECKSUM.unpack_from(data, end)[0]


def is_valid_frame(data: bytes, checks_payload: bool) -> bool:
    """Whether the data is exactly one frame."""
    end = len(data) - CHECKSUM_BYTES
    if end < HEADER_BYTES or not data.startswith(_header(end - HEADER_BYTES)):
        return False
    return not checks_payload or is_valid_payload(memoryview(data), HEADER_BYTES, end)


def find_payloads(buffer: Bytes, start: int, end: int, stop: int) -> Spans:
    """The payloads of the frames from `start` on that begin before `stop` and end by `end`.

    No checksum is checked, so call `count_valid_frames` or `count_valid_headers` afterwards.
    """
    view, read_length = buffer.data, _LENGTH.unpack_from
    last = min(stop - 1, end - FRAMING_BYTES)
    equal = _find_equal_frames(buffer, start, end, last)
    position = int(equal[-1])
    positions: list[int] = []
    add = positions.append
    while position <= last:
        position += read_length(view, position)[0] + FRAMING_BYTES
        add(position)
    if position > end:
        positions.pop()
    bounds = np.concatenate([equal, np.array(positions, np.int64)]) if positions else equal
    return Spans(bounds[:-1] + HEADER_BYTES, bounds[1:] - bounds[:-1] - FRAMING_BYTES)


def _find_equal_frames(buffer: Bytes, start: int, end: int, last: int) -> Offsets:
    """The bounds of the leading frames that all have one length, by one strided comparison."""
    if start <= last:
        length = claimed_length(buffer.data, start)
        stride = length + FRAMING_BYTES
        count = min((end - start) // stride, (last - start) // stride + 1)
        if count >= _FEW_FRAMES and claimed_length(buffer.data, start + stride) == length:
            differs = np.ndarray((count,), "<u8", buffer.data, start, (stride,)) != length
            count = int(differs.argmax()) or count
            return np.arange(start, start + (count + 1) * stride, stride, dtype=np.int64)
    return np.array([start], np.int64)


def count_valid_frames(buffer: Bytes, payloads: Spans) -> int:
    """The number of leading frames that pass both checksums. The frames lie end to end."""
    if len(payloads) >= _FEW_FRAMES:
        ends = payloads.ends
        slots = np.empty(2 * len(payloads), np.int64)
        slots[::2], slots[1::2] = payloads.starts - CHECKSUM_BYTES, ends
        if all_match(buffer, payloads.starts[0] - HEADER_BYTES, ends[-1] + CHECKSUM_BYTES, slots):
            return len(payloads)
    view = buffer.data
    for number, (start, end) in enumerate(payloads.bounds()):
        if not (is_valid_header(view, start - HEADER_BYTES) and is_valid_payload(view, start, end)):
            return number
    return len(payloads)


def count_valid_headers(buffer: Bytes, payloads: Spans) -> int:
    """The number of leading frames whose headers are valid."""
    stored = windows(buffer, "<u4")[payloads.starts - CHECKSUM_BYTES]
    is_wrong = header_checksums(payloads.lengths) != stored
    return int(is_wrong.argmax()) if np.count_nonzero(is_wrong) else len(payloads)


def header_checksums(lengths: Array) -> Array:
    """The stored checksum of each length below 2**32.

    A CRC is linear, so the CRC of a length is the CRC of zero XOR one table entry for each byte.
    """
    zero, tables = _length_tables()
    digits = lengths.astype("<u4").view(np.uint8)
    crcs = tables[0].take(digits[::4]) ^ np.uint32(zero)
    for place in range(1, 4):
        crcs ^= tables[place].take(digits[place::4])
    return mask(crcs)


@cache
def _length_tables() -> tuple[int, Array]:
    crcs = [[crc32c(_LENGTH.pack(byte << 8 * place)) for byte in range(256)] for place in range(4)]
    return crcs[0][0], np.array(crcs, np.uint32) ^ np.uint32(crcs[0][0])


def find_valid_header(buffer: Bytes, start: int, end: int) -> int | None:
    """The position of the first valid header with a length below 2**32, if there is one."""
    piece_bytes = 1 << 12
    while start + HEADER_BYTES <= end:
        piece = buffer[start : min(start + piece_bytes + HEADER_BYTES - 1, end)]
        is_zero = piece == 0
        two_zeros = is_zero[:-1] & is_zero[1:]
        four_zeros = two_zeros[:-2] & two_zeros[2:]
        # The top half of the length must be zero. The checksum must not be, so that zero-filled
        # regions give no candidates.
        candidates = (four_zeros[4:-4] & ~four_zeros[8:]).nonzero()[0]
        words = windows(piece, "<u4")
        is_valid = header_checksums(words[candidates]) == words[candidates + LENGTH_BYTES]
        if np.count_nonzero(is_valid):
            return start + int(candidates[is_valid.argmax()])
        start += piece_bytes
        piece_bytes = min(2 * piece_bytes, 1 << 18)
    return None
