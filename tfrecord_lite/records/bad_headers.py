"""What to make of a header that is not valid: what else the file is, and where frames go on."""

from __future__ import annotations

import re

from crc32c import crc32c

from ..codec.arrays.signatures import image_format
from ..codec.wire.fields import ITEM_TAG
from ..codec.wire.frames import (
    CHECKSUM_BYTES,
    FRAMING_BYTES,
    HEADER_BYTES,
    LENGTH_BYTES,
    claimed_length,
    count_valid_headers,
    find_payloads,
    find_valid_header,
    is_valid_header,
    mask,
    unmask,
)
from ..codec.wire.varints import encode_varint
from ..errors import Message, option_hint
from .compression import ReadBuffer, sniff

# How far past a candidate the evidence is sought, in bytes and in runs of frames.
_LOOKAHEAD_BYTES = 64 << 20
_LOOKAHEAD_RUNS = 4
_SEARCH_BYTES = 1 << 20
_FIRST_STRIDE_BYTES = 1 << 11
_CRC_POLYNOMIAL = 0x82F63B78

HEAD_BYTES = 512
_UNPACK = "Unpack it first."
_COMPRESSED_TWICE = "It was compressed twice: unpack it once."
_CONVERT = "`tfrecord-lite convert` can turn it into one."
# A kind of file is listed only if people get it in place of TFRecord data: from a failed download,
# as the archive around the data, or as another form of a dataset.
# Each has a pattern for the file's first bytes, a name, and advice. The first match counts.
_SIGNATURES = [
    (rb"version https://git-lfs", "a Git LFS pointer", "Run `git lfs pull` to fetch the data."),
    (rb"(\.\./|/)*(\.git/)?annex/objects/", "a git-annex pointer", "Run `git annex get`."),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|!--|\?xml|Error>)",
        "an HTML or XML page",
        "The download probably failed or needs a login.",
    ),
    (rb"\0{64}", "nothing but zeros", "It may be a download that was reserved and never filled."),
    (rb"PK\x03\x04.{26,120}?\.npy", "a NumPy .npz (zip) archive", _CONVERT),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive", _UNPACK),
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (rb"\x04\x22\x4d\x18", "LZ4 data", _UNPACK),
    (rb"\xff\x06\0\0sNaPpY", "Snappy data in its framing format (.sz)", _UNPACK),
    (rb"PAR1", "a Parquet file", _CONVERT),
    (rb"\x93NUMPY", "a NumPy .npy file", _CONVERT),
    (rb"\x80[\x04\x05]\x95|\x80[\x02-\x05][\]}(c]", "a Python pickle", ""),
    # TensorFlow Datasets can prepare a folder in these formats too.
    (rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f", "an ArrayRecord or Riegeli file", ""),
    # It starts with a 64-bit length as well, so it would pass for a damaged TFRecord file.
    (rb"....\0\0\0\0\{\"[ -~]{8}", "a safetensors file", ""),
    (rb"II\*\0\x08|MM\0\*", "a TIFF image", ""),
]
_TEXT_SIGNATURES = [
    (rb"(\d+ \d+\r?\n)+[\d ]*\r?\Z", "the index of a TFRecord file", "Name the file itself."),
    (rb"(\xef\xbb\xbf)?\s*[\[{]", "JSON text", "`tfrecord-lite convert` reads JSON Lines."),
    (rb"[^\n,]*,[^\n]*\n[^\n,]*,", "CSV text", _CONVERT),
]
_BARE_EXAMPLE = rb"\x0a[\x80-\xff]{0,4}[^\0]\x0a[\x80-\xff]{0,4}[^\0]\x0a"


def describe_other_format(head: bytes, compression: str) -> str | None:
    """A message for a file that starts with these bytes, if they are of a known kind."""
    if found := _identify(head, compression):
        name, advice = found
        subject = f"what this {compression} file holds" if compression else "this"
        return f"{subject} looks like {name}, not a TFRecord file." + (advice and " " + advice)
    if re.match(_BARE_EXAMPLE, head):
        return "this looks like a serialized Example with no framing. Use parse_single_example."
    return None


def _identify(head: bytes, compression: str) -> tuple[str, str] | None:
    is_text = len(head) > 3 and not re.search(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]", head)
    for pattern, name, advice in _SIGNATURES + _TEXT_SIGNATURES * is_text:
        if re.match(pattern, head, re.S):
            return name, advice
    if is_text:
        return "text", f"It starts with {head[:60].decode(errors='replace')!r}."
    if inner := sniff(head):
        advice = Message(option_hint("compression", "auto", "Read it with {}."))
        return f"{inner} data", _COMPRESSED_TWICE if compression else advice
    if format := image_format(head):
        return f"a {format} image", "`tfrecord-lite convert` takes a folder of images."
    return None


def skip_to_next_frame(buffer: ReadBuffer) -> None:
    """Advance from a damaged header to the next frame of the same file, or to the end.

    A valid header is not enough: a payload may hold a whole TFRecord file, whose frames are just as
    valid. If either half of the damaged header is intact, it tells where the next frame is.
    Otherwise three things tell the outer file's frames from the inner ones. If the damage has left
    none of them, inner frames can come out as records.

    1. The bytes between the damaged header and an outer frame end in their own checksum.
    2. A run of inner frames ends four bytes, one checksum, before an outer frame or the end.
    3. A run of inner frames follows the protobuf tag and length of the value that holds it.
    """
    found = _FrameSearch(buffer).next_frame()
    buffer.advance(len(buffer) if found is None else found - buffer.offset)


def _length_with_checksum(stored: int) -> int:
    """The one length below 2**32 that has this checksum, by running the CRC backwards."""
    register = unmask(stored) ^ 0xFFFFFFFF
    for _ in range(8 * LENGTH_BYTES):
        register = (register ^ _CRC_POLYNOMIAL) << 1 | 1 if register >> 31 else register << 1
    return register ^ 0xFFFFFFFF


class _FrameSearch:
    """Positions are stream offsets. The buffer keeps a few bytes before the current candidate."""

    def __init__(self, buffer: ReadBuffer) -> None:
        self._buffer, self._payload_start = buffer, buffer.offset + HEADER_BYTES
        # The CRC of the damaged record's payload, up to an offset.
        self._crc, self._crc_end = 0, self._payload_start

    def next_frame(self) -> int | None:
        """None if there is none, and then the buffer holds all that is left."""
        if (declared := self._declared_end()) is not None:
            return declared
        position = self._buffer.offset + 1
        while (candidate := self._next_header(position, may_discard=True)) is not None:
            self._discard_before(candidate)
            if candidate < self._payload_start or self._ends_payload(candidate):
                return candidate
            run_end = self._follow(candidate)
            if run_end is None:
                return candidate
            if not self._is_inner(candidate, run_end):
                return self._proven_frame_after(run_end) or candidate
            position = run_end
        return None

    def _declared_end(self) -> int | None:
        """Where the frame ends by its checksum or by its length, if a frame or nothing follows."""
        header = bytes(self._buffer.view[:HEADER_BYTES])
        if len(header) < HEADER_BYTES:
            return None
        stored = int.from_bytes(header[LENGTH_BYTES:], "little")
        for length in (_length_with_checksum(stored), claimed_length(header)):
            end = self._payload_start + length + CHECKSUM_BYTES
            if length <= _LOOKAHEAD_BYTES and self._is_boundary(end):
                return end
        return None

    def _has(self, end: int) -> bool:
        wanted = end - self._buffer.offset
        if wanted > len(self._buffer):  # Doubling keeps the copying linear.
            self._buffer.fill(max(wanted, 2 * len(self._buffer), _SEARCH_BYTES))
        return wanted <= len(self._buffer)

    def _bytes(self, start: int, end: int) -> memoryview:
        return self._buffer.view[start - self._buffer.offset : end - self._buffer.offset]

    def _next_header(self, position: int, may_discard: bool) -> int | None:
        buffer = self._buffer
        while self._has(position + HEADER_BYTES):
            base = buffer.offset - buffer.start
            found = find_valid_header(buffer.array, position - base, buffer.end)
            if found is not None:
                return found + base
            position = base + buffer.end - HEADER_BYTES + 1
            if may_discard:
                self._discard_before(position)
            elif len(buffer) > _LOOKAHEAD_BYTES:
                break
        return None

    def _discard_before(self, position: int) -> None:
        kept = position - HEADER_BYTES
        if kept > self._crc_end:
            self._crc, self._crc_end = crc32c(self._bytes(self._crc_end, kept), self._crc), kept
            self._buffer.advance(kept - self._buffer.offset)

    def _ends_payload(self, position: int) -> bool:
        end = position - CHECKSUM_BYTES
        if end < self._crc_end:
            return False
        crc = crc32c(self._bytes(self._crc_end, end), self._crc)
        return mask(crc).to_bytes(CHECKSUM_BYTES, "little") == self._bytes(end, position)

    def _is_header(self, position: int) -> bool:
        self._has(position + HEADER_BYTES)
        return is_valid_header(self._buffer.view, position - self._buffer.offset)

    def _is_boundary(self, position: int) -> bool:
        """Whether a frame starts here, or the stream ends."""
        return self._is_header(position) or position == self._buffer.offset + len(self._buffer)

    def _follow(self, position: int) -> int | None:
        """Where a run of valid headers breaks; None if it reaches the end or goes on and on."""
        buffer, stride = self._buffer, _FIRST_STRIDE_BYTES
        while self._is_header(position):
            start = position - buffer.offset + buffer.start
            payloads = find_payloads(buffer.array, start, buffer.end, start + stride)
            # A frame that is not at hand as a whole is not among the payloads.
            last = payloads[: count_valid_headers(buffer.array, payloads)][-1:]
            if len(last):
                position += int(last.ends[0]) + CHECKSUM_BYTES - start
            else:
                position += claimed_length(buffer.array.data, start) + FRAMING_BYTES
            stride = min(2 * stride, _SEARCH_BYTES)
            if position - buffer.offset > _LOOKAHEAD_BYTES or not self._has(position + 1):
                return None
        return position

    def _is_inner(self, start: int, end: int) -> bool:
        prefix = bytes([ITEM_TAG]) + encode_varint(end - start)
        is_value = self._bytes(start - len(prefix), start) == prefix
        return is_value or self._is_boundary(end + CHECKSUM_BYTES)

    def _proven_frame_after(self, position: int | None) -> int | None:
        """A later frame, or the end, that the damaged record's own checksum vouches for."""
        for _ in range(_LOOKAHEAD_RUNS):
            if position is None:
                break
            candidate = self._next_header(position, may_discard=False)
            end = self._buffer.offset + len(self._buffer) if candidate is None else candidate
            if self._ends_payload(end):
                return end
            position = None if candidate is None else self._follow(candidate)
        return None
