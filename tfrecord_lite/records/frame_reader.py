"""Reading one file's frames from start to end, with the damage between them.

A *frame* is one record as it is stored: a header, the payload and its checksum. `read_frames` gives
them in blocks. `walk_frames` runs it over a whole file, to map, count, copy or index that.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn, TypeAlias

import numpy as np
from crc32c import crc32c
from numpy.typing import DTypeLike

from ..codec.arrays.signatures import CONTROL_BYTES, image_format
from ..codec.wire import frames
from ..codec.wire.fields import ITEM_TAG
from ..codec.wire.frames import CHECKSUM_BYTES, FRAMING_BYTES, HEADER_BYTES, LENGTH_BYTES
from ..codec.wire.spans import Spans
from ..codec.wire.varints import encode_varint
from ..errors import CorruptRecordError, Message, message_of, option_hint, plural
from ..limits import MAX_INFLATED_BYTES, MAX_RECORD_BYTES
from ..schema.dtypes import Array
from ..storage.files import File, Readable
from .blocks import SCAN_BLOCK_BYTES, Block, BlockSizer
from .compression import ReadBuffer, open_buffer, sniff
from .index import FileMap, map_without_reading, records_promised_past

# After damage, frames are taken a few at a time at first, in case more follows.
_SMALL_READ_BYTES = 1 << 11
# Searching inside bad payloads checks their bytes again, but never more often than this on average.
_MAX_RECHECKS = 4
# A map keeps each frame's size in 32 bits.
_LONGEST_PAYLOAD = 2**32 - 1 - FRAMING_BYTES
BAD_PAYLOAD = "the checksum of the payload is wrong, so it is damaged."
_BAD_HEADER = "the checksum of the record's length is wrong, so the header is damaged."
_BAD_FIRST_HEADER = "the first header is damaged, or this is not a TFRecord file."
_SALVAGE_ADVICE = Message(
    "Save the valid records with ",
    option_hint("on_error", "skip", "{} or "),
    "`tfrecord-lite repair`.",
)

# How far past a candidate the evidence is sought, in bytes and in runs of frames.
_LOOKAHEAD_BYTES = 64 << 20
_LOOKAHEAD_RUNS = 4
_SEARCH_BYTES = 1 << 20
_FIRST_STRIDE_BYTES = 1 << 11
_CRC_POLYNOMIAL = 0x82F63B78

_HEAD_BYTES = 512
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


@dataclass(frozen=True)
class Framing:
    """How files are opened and how far their frames are trusted."""

    compression: str = "auto"
    max_record_bytes: int = MAX_RECORD_BYTES
    max_inflated_bytes: int = MAX_INFLATED_BYTES
    checks_headers: bool = True
    checks_payloads: bool = True
    # Whether to look for more frames after damage.
    recovers: bool = False
    # Whether an index that lists more records shows the file to be cut.
    consults_index: bool = True


class ByteRange(NamedTuple):
    """A part of a plain file that begins and ends between frames, and its first record's number."""

    start: int = 0
    end: int | None = None
    first_number: int = 0
    # Where the frame before the part starts. An index is compared with a file's last frame.
    previous_start: int = 0


WHOLE_FILE = ByteRange()
OnDamage: TypeAlias = Callable[[CorruptRecordError], object]


def raise_damage(error: CorruptRecordError) -> NoReturn:
    raise error


def walk_frames(file: File, framing: Framing, on_damage: OnDamage) -> Iterator[Block]:
    """The valid frames of a whole file. Unless `framing.recovers`, the first damage ends them."""
    for event in read_frames(file, framing, BlockSizer(target_bytes=SCAN_BLOCK_BYTES)):
        if isinstance(event, Block):
            yield event
        else:
            on_damage(event)


def for_mapping(framing: Framing) -> Framing:
    """Payloads are checked ahead of reading only where the damaged ones are to be left out."""
    return replace(framing, checks_payloads=framing.recovers and framing.checks_payloads)


def map_file(file: File, framing: Framing, on_damage: OnDamage) -> FileMap:
    """A plain file's map. Payloads are read only if `framing` asks for them to be checked."""
    found = None if framing.checks_payloads else map_without_reading(file, framing.max_record_bytes)
    return found or map_by_reading(file, replace(framing, compression=""), on_damage)


def map_by_reading(
    file: File,
    framing: Framing,
    on_damage: OnDamage,
    on_block: Callable[[Block], object] = lambda block: None,
) -> FileMap:
    """Map a file by reading it through. `on_block` is given its valid frames on the way."""
    offsets, sizes, gaps = GrowingArray(np.int64), GrowingArray(np.uint32), []

    def note(error: CorruptRecordError) -> None:
        gaps.append(error.record or 0)
        on_damage(error)

    framing = replace(framing, max_record_bytes=min(framing.max_record_bytes, _LONGEST_PAYLOAD))
    for block in walk_frames(file, framing, note):
        offsets.extend(block.offsets)
        sizes.extend(block.frame_sizes)
        if not framing.compression:
            file.remember(int(block.offsets[0]), block.frames())
        on_block(block)
    count = len(sizes.array()) + len(gaps)
    numbers = np.delete(np.arange(count, dtype=np.uint32), gaps) if gaps else None
    return FileMap(offsets.array(), sizes.array(), numbers)


class GrowingArray:
    """An array that grows in place. Joining a list of parts would hold everything twice."""

    def __init__(self, dtype: DTypeLike) -> None:
        # The first part is copied only once there is a second.
        self._first, self._bytes = np.empty(0, dtype), bytearray()

    def extend(self, values: Array) -> None:
        values = np.ascontiguousarray(values, self._first.dtype)
        if not (len(self._first) or self._bytes):
            self._first = values
        else:
            self._bytes += self._first.data
            self._bytes += values.data
            self._first = np.empty(0, values.dtype)

    def array(self) -> Array:
        return np.frombuffer(self._bytes, self._first.dtype) if self._bytes else self._first


def read_frames(
    file: File,
    framing: Framing,
    sizer: BlockSizer,
    byte_range: ByteRange = WHOLE_FILE,
    stream: Readable | None = None,
) -> Generator[Block | CorruptRecordError]:
    """Every valid frame and every damaged place, in order. Each place counts as one record.

    `stream` is the file at the start of the range, if the caller has it open already.
    """
    compression = "" if byte_range.start else framing.compression
    limit = framing.max_inflated_bytes
    with open_buffer(file, compression, byte_range.start, limit, stream) as buffer:
        yield from _FrameReader(file, framing, buffer, byte_range).events(sizer)


class _FrameReader:
    """One pass over an open file. It numbers the frames, and says what is wrong with any."""

    def __init__(
        self, file: File, framing: Framing, buffer: ReadBuffer, byte_range: ByteRange
    ) -> None:
        self._file, self._framing, self._buffer = file, framing, buffer
        self._end, self._number = byte_range.end, byte_range.first_number
        self._limit = framing.max_record_bytes
        if buffer.compression:
            self._limit = min(self._limit, framing.max_inflated_bytes)
        self._last_offset, self._rechecked_bytes = byte_range.previous_start, 0

    def events(self, sizer: BlockSizer) -> Iterator[Block | CorruptRecordError]:
        """Take valid frames in bulk, and examine alone each frame at which that stops."""
        buffer, small_read, wanted, has_damage = self._buffer, 0, sizer.bytes_to_read(), False
        while self._end is None or buffer.offset < self._end:
            buffer.fill(1 if small_read else wanted)
            if not (len(buffer) or buffer.failure):
                break
            payloads, is_last = self._find(small_read or max(wanted, len(buffer) // 8))
            if len(payloads):
                if not (small_read or is_last):
                    payloads = payloads[: sizer.records_to_take(payloads.lengths, len(buffer))]
                    if not len(payloads):
                        wanted = max(sizer.bytes_to_read(), wanted + wanted // 4)
                        continue
                if valid := self._count_valid(payloads):
                    yield self._take(payloads[:valid])
                if valid == len(payloads):
                    small_read = 2 * small_read if small_read < sizer.target_bytes else 0
                    wanted = sizer.bytes_to_read()
                    continue
            if error := self._examine(is_known_bad=len(payloads) > 0):
                yield error
                if not self._framing.recovers:
                    return
                small_read, has_damage = _SMALL_READ_BYTES, True
        if self._end is None and not has_damage:
            yield from self._missing_records()

    def _find(self, within: int) -> tuple[Spans, bool]:
        """The whole frames that start in the next `within` bytes, and whether they are the last."""
        buffer = self._buffer
        is_last = buffer.is_drained and within >= len(buffer)
        if self._end is not None and self._end - buffer.offset <= min(within, len(buffer)):
            within, is_last = self._end - buffer.offset, True
        stop = buffer.start + within
        return frames.find_payloads(buffer.array, buffer.start, buffer.end, stop), is_last

    def _count_valid(self, payloads: Spans) -> int:
        if len(self._buffer) > self._limit and np.count_nonzero(payloads.lengths > self._limit):
            payloads = payloads[: (payloads.lengths > self._limit).argmax()]
        if self._framing.checks_payloads:
            return frames.count_valid_frames(self._buffer.array, payloads)
        if self._framing.checks_headers:
            return frames.count_valid_headers(self._buffer.array, payloads)
        return len(payloads)

    def _take(self, payloads: Spans) -> Block:
        buffer = self._buffer
        offsets = payloads.starts + (buffer.offset - buffer.start - HEADER_BYTES)
        numbers = np.arange(self._number, self._number + len(offsets))
        taken = Block(buffer.array, payloads, [self._file], 0 * numbers, numbers, offsets)
        self._last_offset = int(offsets[-1])
        self._number += len(payloads)
        end = self._last_offset + int(payloads.lengths[-1]) + FRAMING_BYTES
        buffer.advance(end - buffer.offset)
        return taken

    def _examine(self, is_known_bad: bool) -> CorruptRecordError | None:
        """Read the next frame whole, or else say what is wrong with it and move past."""
        buffer, offset = self._buffer, self._buffer.offset
        buffer.fill(_HEAD_BYTES)
        is_valid = frames.is_valid_header(buffer.view)
        if not offset and not is_valid and (problem := self._other_format()):
            return self._damage("format", problem, None)
        if len(buffer) < HEADER_BYTES:
            return self._cut(len(buffer), f"a header of {HEADER_BYTES}")
        if not is_valid and self._framing.checks_headers:
            return self._damage("header", _BAD_HEADER if offset else _BAD_FIRST_HEADER, None)
        length = frames.claimed_length(buffer.view)
        if length > self._limit:
            return self._too_long(length)
        size, left = length + FRAMING_BYTES, sys.maxsize
        if not buffer.compression and self._file.size is not None:
            left = max(self._file.size - offset, len(buffer))
        try:
            # Include the next header, which `_has_lost_bytes` needs, to avoid a second buffer.
            if left >= size and not buffer.fill(size + HEADER_BYTES):
                left = len(buffer)
        except MemoryError:
            problem = f"the record claims {length:,} bytes, more than fits in memory."
            return self._damage("limit", problem, size)
        if left < size:
            return self._cut(left, f"a frame of {size:,}")
        if not is_known_bad:
            return None
        return self._damage("payload", BAD_PAYLOAD, None if self._has_lost_bytes(size) else size)

    def _other_format(self) -> str | None:
        """Say what the file is, if it starts like some other type of file."""
        head = bytes(self._buffer.view[:_HEAD_BYTES])
        has_length = len(head) >= HEADER_BYTES and frames.claimed_length(head) < 2**32
        if has_length and not self._framing.checks_headers:
            return None
        if found := _identify(head, compression := self._buffer.compression):
            name, advice = found
            subject = f"what this {compression} file holds" if compression else "this"
            return f"{subject} looks like {name}, not a TFRecord file." + (advice and " " + advice)
        if re.match(_BARE_EXAMPLE, head):
            return "this looks like a serialized Example with no framing. Use parse_single_example."
        return None

    def _too_long(self, length: int) -> CorruptRecordError:
        limit, option = self._framing.max_record_bytes, "max_record_bytes"
        if length <= limit:
            limit, option = self._framing.max_inflated_bytes, "max_inflated_bytes"
        problem = Message(
            f"the record claims {length:,} bytes, past the limit of {limit:,}.",
            option_hint(option, text=" If that is its true size, raise {}."),
        )
        is_made_up = length > MAX_RECORD_BYTES  # No message is this long.
        return self._damage("limit", problem, None if is_made_up else length + FRAMING_BYTES)

    def _has_lost_bytes(self, size: int) -> bool:
        """Whether the next frame seems to start inside this one, and not at its end."""
        buffer = self._buffer
        may_recheck = self._rechecked_bytes <= _MAX_RECHECKS * (buffer.offset + size)
        if not may_recheck or len(buffer) == size or frames.is_valid_header(buffer.view, size):
            return False
        end = min(buffer.start + size + HEADER_BYTES, buffer.end)
        if frames.find_valid_header(buffer.array, buffer.start + 1, end) is None:
            return False
        self._rechecked_bytes += size
        return True

    def _cut(self, left: int, what: str) -> CorruptRecordError:
        buffer = self._buffer
        if failure := buffer.failure:
            buffer.failure, buffer.is_drained = None, False
            return self._damage("compression", message_of(failure) + ".", len(buffer))
        problem = f"the file is cut short: it ends {plural(left, 'byte')} into {what}."
        return self._damage("cut", problem, sys.maxsize)

    def _missing_records(self) -> Iterator[CorruptRecordError]:
        """A cut between two records shows only against a count that was stored elsewhere."""
        end, stated = self._buffer.offset, self._file.records
        if stated is not None and stated > self._number:
            listing = "dataset_info.json"
        elif self._framing.consults_index and (
            listed := records_promised_past(self._file, self._number, self._last_offset, end)
        ):
            listing, stated = listed
        else:
            return
        problem = (
            f"the file is cut short: it has {plural(self._number, 'record')}, but {listing} lists "
            f"{stated:,}. If it was shortened on purpose, remove or rebuild {listing}."
        )
        yield self._damage("cut", problem, 0)

    def _damage(self, kind: str, problem: str, size: int | None) -> CorruptRecordError:
        """The error for the next `size` bytes, or with None, for all up to the next valid frame."""
        buffer, offset, recovers = self._buffer, self._buffer.offset, self._framing.recovers
        if recovers and size is None:
            _skip_to_next_frame(buffer)
        elif recovers and size:
            buffer.discard(size)
        elif not recovers and kind not in ("format", "limit"):
            problem += " " + _SALVAGE_ADVICE
        error = CorruptRecordError(
            problem, path=self._file.name, record=self._number, offset=offset
        )
        error.kind, error.size = kind, buffer.offset - offset if recovers else None
        self._number += 1
        return error


def _identify(head: bytes, compression: str) -> tuple[str, str] | None:
    """The name of the kind of file that starts with these bytes, and advice."""
    is_text = len(head) > 3 and not CONTROL_BYTES.search(head)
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


def _skip_to_next_frame(buffer: ReadBuffer) -> None:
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
    register = frames.unmask(stored) ^ 0xFFFFFFFF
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
        for length in (_length_with_checksum(stored), frames.claimed_length(header)):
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
            found = frames.find_valid_header(buffer.array, position - base, buffer.end)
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
        return frames.mask(crc).to_bytes(CHECKSUM_BYTES, "little") == self._bytes(end, position)

    def _is_header(self, position: int) -> bool:
        self._has(position + HEADER_BYTES)
        return frames.is_valid_header(self._buffer.view, position - self._buffer.offset)

    def _is_boundary(self, position: int) -> bool:
        """Whether a frame starts here, or the stream ends."""
        return self._is_header(position) or position == self._buffer.offset + len(self._buffer)

    def _follow(self, position: int) -> int | None:
        """Where a run of valid headers breaks; None if it reaches the end or goes on and on."""
        buffer, stride = self._buffer, _FIRST_STRIDE_BYTES
        while self._is_header(position):
            start = position - buffer.offset + buffer.start
            payloads = frames.find_payloads(buffer.array, start, buffer.end, start + stride)
            # A frame that is not at hand as a whole is not among the payloads.
            last = payloads[: frames.count_valid_headers(buffer.array, payloads)][-1:]
            if len(last):
                position += int(last.ends[0]) + CHECKSUM_BYTES - start
            else:
                position += frames.claimed_length(buffer.array.data, start) + FRAMING_BYTES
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
