"""Fetching and decoding in one step, for large records in plain local files.

The blocks come already decoded (see `codec/decode/large.py`). At the first record that is damaged
or unusual, or once the records prove too small, the whole block is left to the ordinary steps, and
so is the rest of the pass. So nothing here reports damage, and at most one block is read twice.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

import numpy as np

from ..codec.decode.decoder import Decoded
from ..codec.decode.large import MIN_RECORD_BYTES, LargeRecordDecoder
from ..codec.wire.frames import FRAMING_BYTES
from ..codec.wire.single import UnusualRecordError
from ..codec.wire.spans import Offsets, Spans, new_buffer
from ..errors import SchemaError
from ..io.block_size import BlockSizer
from ..io.files import SourceFile
from ..io.frame_reader import WHOLE_FILE, ByteRange, Framing
from ..io.frame_stream import FrameStream, can_stream, open_frames
from ..io.ranges import any_uncached
from ..schema.splits import lengths_of
from .blocks import Block
from .frames_at import Origins

# Files up to this size are joined into blocks, which only undecoded records can be.
_SMALL_FILE_BYTES = 1 << 20
# A file that starts with a smaller record is not tried.
_MIN_FIRST_RECORD_BYTES = 1 << 12
# The sizes of upcoming records are a guess, so a block ends at this multiple of its planned bytes.
_MAX_OVERSHOOT = 1.5
_NO_BYTES = new_buffer(0)


def read_large_in_order(
    file: SourceFile, names: Sequence[str], file_number: int, framing: Framing, sizer: BlockSizer
) -> Generator[Block, None, ByteRange]:
    """A file's first records, which may be all or none. Returns the part that is still to read."""
    rest, decoder, file_size = WHOLE_FILE, sizer.large_records, file.size or 0
    is_suitable = can_stream(file) and framing.compression in ("auto", "")
    if not (decoder and is_suitable and file_size > _SMALL_FILE_BYTES):
        return rest
    with (
        _giving_up_if_unusual(sizer),
        open_frames(file, framing.checks_payloads, framing.max_record_bytes) as stream,
    ):
        if (mean_size := stream.begin(0)) < _MIN_FIRST_RECORD_BYTES:
            return rest
        while rest.start < file_size:
            capacity, planned_bytes = _plan_block(file_size - rest.start, mean_size, sizer)
            stop = min(file_size, rest.start + int(_MAX_OVERSHOOT * planned_bytes))
            bounds = _add_consecutive(stream, decoder, capacity, rest.start, stop)
            count, first = len(bounds) - 1, rest.first_number
            files, numbers = np.full(count, file_number), np.arange(first, first + count)
            block = _finish(
                decoder, names, Origins(files, numbers, bounds[:-1]), lengths_of(bounds)
            )
            mean_size = (int(bounds[-1]) - rest.start) // count
            rest = ByteRange(int(bounds[-1]), None, first + count, int(bounds[-2]))
            yield block
    return rest


def _plan_block(bytes_left: int, mean_size: int, sizer: BlockSizer) -> tuple[int, int]:
    """The number of records to read next, and their likely size."""
    mean_size = max(mean_size, MIN_RECORD_BYTES)
    enough = 2 * sizer.target_bytes // mean_size + sizer.batch_size
    count = sizer.records_to_read(np.full(min(enough, -(-bytes_left // mean_size)), mean_size))
    return count, count * mean_size


def _add_consecutive(
    stream: FrameStream, decoder: LargeRecordDecoder, capacity: int, start: int, stop: int
) -> Offsets:
    """Give the decoder up to `capacity` frames that begin before `stop`. Returns their bounds."""
    decoder.start(capacity)
    bounds = [start]
    for row in range(capacity):
        start += stream.begin(start)
        decoder.add(row, stream)
        stream.end()
        bounds.append(start)
        if start >= stop:
            break
    stream.require_unchanged()
    return np.array(bounds, np.int64)


def read_large_at(
    files: Sequence[SourceFile],
    names: Sequence[str],
    origins: Origins,
    sizes: Offsets,
    checksums: bool,
    sizer: BlockSizer,
) -> Block | None:
    """The records in the order given, or None if they are left to `read_frames_at`."""
    file_numbers, offsets = origins.files.tolist(), origins.offsets.tolist()
    if not ((decoder := sizer.large_records) and all(can_stream(files[n]) for n in file_numbers)):
        return None
    rows, frame_sizes = np.lexsort((origins.offsets, origins.files)).tolist(), sizes.tolist()
    if len(rows) > 1 and any_uncached(files, origins.files, Spans(origins.offsets, sizes)):
        for row in rows:  # One read at a time would leave the disk idle between them.
            files[file_numbers[row]].prefetch([offsets[row]], [frame_sizes[row]])
    with _giving_up_if_unusual(sizer):
        decoder.start(len(rows))
        for file_number, own_rows in groupby(rows, file_numbers.__getitem__):
            with open_frames(files[file_number], checksums) as stream:
                for row in own_rows:
                    if stream.begin(offsets[row]) != frame_sizes[row]:
                        raise UnusualRecordError
                    decoder.add(row, stream)
                    stream.end()
                stream.require_unchanged()
        return _finish(decoder, names, origins, sizes)
    return None


@contextmanager
def _giving_up_if_unusual(sizer: BlockSizer) -> Iterator[None]:
    try:
        yield
    except (UnusualRecordError, SchemaError, UnicodeError, MemoryError):
        sizer.large_records = None


def _finish(
    decoder: LargeRecordDecoder, names: Sequence[str], origins: Origins, sizes: Offsets
) -> Block:
    decoded = Decoded(len(sizes), decoder.finish(len(sizes)))
    payloads = Spans(np.zeros(len(sizes), np.int64), sizes - FRAMING_BYTES)
    return Block(_NO_BYTES, payloads, names, *origins, decoded=decoded)
