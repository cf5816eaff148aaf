"""Fetching and decoding in one step, for large records in plain local files.

The blocks come already decoded (see `codec/decode/large.py`). At the first record that is damaged
or unusual, or once the records prove too small, the whole block is left to the ordinary steps, and
so is the rest of the pass. So nothing here reports damage, and at most one block is read twice.
"""

from __future__ import annotations

from collections.abc import Generator, Sequence
from itertools import groupby

import numpy as np

from ..codec.decode.decoder import Decoded
from ..codec.decode.large import MIN_RECORD_BYTES, LargeRecordDecoder
from ..codec.wire.frames import FRAMING_BYTES
from ..codec.wire.single import UnusualRecordError
from ..codec.wire.spans import Offsets, Spans, new_buffer
from ..errors import SchemaError
from ..schema.splits import lengths_of
from ..storage.files import SourceFile
from ..storage.local import LocalStream
from ..storage.ranges import any_uncached
from .block_size import BlockSizer
from .blocks import Block
from .frame_reader import WHOLE_FILE, ByteRange, Framing
from .frame_stream import FrameStream, can_stream
from .frames_at import Origins

# A file that starts with a smaller record is not tried.
_MIN_FIRST_RECORD_BYTES = 1 << 12
# The sizes of upcoming records are a guess, so a block ends at this multiple of its planned bytes.
_MAX_OVERSHOOT = 1.5
# The ordinary steps word each of these: a value that does not fit its dtype, text that is not
# UTF-8, a record that does not fit in memory, and all else.
_UNSUITABLE = (SchemaError, UnicodeError, MemoryError, UnusualRecordError)
_NO_BYTES = new_buffer(0)


def read_large_in_order(
    opened: LocalStream, names: Sequence[str], file: int, framing: Framing, sizer: BlockSizer
) -> Generator[Block, None, ByteRange]:
    """A file's first records, which may be all or none. Returns the part that is still to read."""
    rest, file_size = WHOLE_FILE, opened.source.size or 0
    stream = FrameStream(opened, framing.checks_payloads, framing.max_record_bytes)
    try:
        if not file_size or (mean_size := stream.begin(0)) < _MIN_FIRST_RECORD_BYTES:
            return rest
        while rest.start < file_size and (decoder := sizer.large_records):
            size = max(mean_size, MIN_RECORD_BYTES)
            capacity = _next_block(-(-(file_size - rest.start) // size), size, decoder, sizer)
            stop = min(file_size, rest.start + int(_MAX_OVERSHOOT * capacity * size))
            bounds = _add_consecutive(stream, decoder, capacity, rest.start, stop)
            count, first = len(bounds) - 1, rest.first_number
            origins = Origins(np.full(count, file), np.arange(first, first + count), bounds[:-1])
            block = _finish(decoder, names, origins, lengths_of(bounds))
            mean_size = (int(bounds[-1]) - rest.start) // count
            rest = ByteRange(int(bounds[-1]), None, first + count, int(bounds[-2]))
            yield block
    except _UNSUITABLE:
        sizer.large_records = None
    return rest


def _next_block(left: int, size: int, decoder: LargeRecordDecoder, sizer: BlockSizer) -> int:
    """How many records to read now, of about `left` that each have about this size."""
    # Blocks start at one batch and double. A batch keeps its whole block alive, which would be a
    # waste for a caller that wants only a few records.
    most = sizer.batch_size + min(decoder.records_added, 2 * sizer.target_bytes // size)
    return sizer.records_to_decode(np.full(min(left, most), size))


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
    if not (decoder := sizer.large_records) or sizer.records_to_decode(sizes) < len(sizes):
        return None
    rows = np.lexsort((origins.offsets, origins.files)).tolist()
    file_numbers, offsets = origins.files.tolist(), origins.offsets.tolist()
    frame_sizes = sizes.tolist()
    if len(rows) > 1 and any_uncached(files, origins.files, Spans(origins.offsets, sizes)):
        for row in rows:  # One read at a time would leave the disk idle between them.
            files[file_numbers[row]].prefetch([offsets[row]], [frame_sizes[row]])
    try:
        decoder.start(len(rows))
        for number, own_rows in groupby(rows, file_numbers.__getitem__):
            if not can_stream(file := files[number]):
                raise UnusualRecordError
            with file.open() as opened:
                stream = FrameStream(opened, checksums)
                for row in own_rows:
                    if stream.begin(offsets[row]) != frame_sizes[row]:
                        raise UnusualRecordError
                    decoder.add(row, stream)
                    stream.end()
                stream.require_unchanged()
        return _finish(decoder, names, origins, sizes)
    except _UNSUITABLE:
        sizer.large_records = None
        return None


def _finish(
    decoder: LargeRecordDecoder, names: Sequence[str], origins: Origins, sizes: Offsets
) -> Block:
    decoded = Decoded(len(sizes), decoder.finish(len(sizes)))
    payloads = Spans(np.zeros(len(sizes), np.int64), sizes - FRAMING_BYTES)
    return Block(_NO_BYTES, payloads, names, *origins, decoded=decoded)
