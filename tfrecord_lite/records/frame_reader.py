"""Reading one file's frames from start to end, with the damage between them.

A *frame* is one record as it is stored: a header, the payload and its checksum. `read_frames` gives
them in blocks. `walk_frames` runs it over a whole file, to map, count, copy or index that.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ..codec.wire import frames
from ..codec.wire.frames import FRAMING_BYTES, HEADER_BYTES
from ..codec.wire.spans import Spans
from ..errors import CorruptRecordError, Message, message_of, option_hint, plural
from ..limits import MAX_INFLATED_BYTES, MAX_RECORD_BYTES
from ..schema.dtypes import Array
from ..storage.files import File, Readable
from .bad_headers import HEAD_BYTES, describe_other_format, skip_to_next_frame
from .blocks import SCAN_BLOCK_BYTES, Block, BlockSizer
from .compression import ReadBuffer, open_buffer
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
    first_read_bytes, limit = sizer.bytes_to_read(), framing.max_inflated_bytes
    opened = open_buffer(file, compression, byte_range.start, first_read_bytes, limit, stream)
    with opened as (buffer, compression):
        yield from _FrameReader(file, framing, compression, buffer, byte_range).events(sizer)


class _FrameReader:
    """One pass over an open file. It numbers the frames, and says what is wrong with any."""

    def __init__(
        self,
        file: File,
        framing: Framing,
        compression: str,
        buffer: ReadBuffer,
        byte_range: ByteRange,
    ) -> None:
        self._file, self._framing, self._compression = file, framing, compression
        self._buffer, self._end, self._number = buffer, byte_range.end, byte_range.first_number
        self._limit = framing.max_record_bytes
        if compression:
            self._limit = min(self._limit, framing.max_inflated_bytes)
        self._last_offset, self._rechecked_bytes = byte_range.previous_start, 0
        self._has_damage = self._has_reported_failure = False

    def events(self, sizer: BlockSizer) -> Iterator[Block | CorruptRecordError]:
        yield from self._until_stream_ends(sizer)
        while self._framing.recovers and self._buffer.recover():
            yield from self._until_stream_ends(sizer)
        if self._end is None and not self._has_damage:
            yield from self._missing_records()

    def _until_stream_ends(self, sizer: BlockSizer) -> Iterator[Block | CorruptRecordError]:
        """Take valid frames in bulk, and examine alone each frame at which that stops."""
        buffer, small_read, wanted = self._buffer, 0, sizer.bytes_to_read()
        self._has_reported_failure = False
        while self._end is None or buffer.offset < self._end:
            buffer.fill(1 if small_read else wanted)
            if not len(buffer):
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
                small_read = _SMALL_READ_BYTES
        if buffer.failure and not self._has_reported_failure:
            yield self._stream_failure(buffer.failure)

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
        buffer.fill(HEAD_BYTES)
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
        if not self._compression and self._file.size is not None:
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
        head = bytes(self._buffer.view[:HEAD_BYTES])
        has_length = len(head) >= HEADER_BYTES and frames.claimed_length(head) < 2**32
        if has_length and not self._framing.checks_headers:
            return None
        return describe_other_format(head, self._compression)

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
        if self._buffer.failure:
            return self._stream_failure(self._buffer.failure)
        problem = f"the file is cut short: it ends {plural(left, 'byte')} into {what}."
        return self._damage("cut", problem, sys.maxsize)

    def _stream_failure(self, failure: Exception) -> CorruptRecordError:
        self._has_reported_failure = True
        return self._damage("compression", message_of(failure) + ".", len(self._buffer))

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
            skip_to_next_frame(buffer)
        elif recovers and size:
            buffer.discard(size)
        elif not recovers and kind not in ("format", "limit"):
            problem += " " + _SALVAGE_ADVICE
        error = CorruptRecordError(
            problem, path=self._file.name, record=self._number, offset=offset
        )
        error.kind, error.size = kind, buffer.offset - offset if recovers else None
        self._number, self._has_damage = self._number + 1, True
        return error
