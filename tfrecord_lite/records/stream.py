"""`stream`: the records of files that are read from start to end, in order or shuffled.

A *window* is the records that are held in memory and shuffled together. It is filled from several
open files, which take *turns*, so that files sorted by class still mix.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice
from typing import TypeVar

import numpy as np

from ..order.shuffling import permutation
from ..order.streams import RecordRange
from ..storage.files import File
from ..storage.read_ahead import read_ahead
from .block_size import BlockSizer
from .blocks import Block, BlockCursor, BlockJoiner, Event
from .frame_reader import WHOLE_FILE, ByteRange, Frames, Framing, read_frames
from .index import index_ends
from .large import can_read_large, read_large_in_order

# With no shuffle_buffer, a window is full at either of these. Saved states depend on all four.
WINDOW_BYTES = 64 << 20
WINDOW_RECORDS = 100_000
_OPEN_FILES = 16
_TURNS_PER_FILE = 4

# A file up to this size takes at most so many reads, unless it is damaged or inflates a lot.
_SMALL_FILE_BYTES = 1 << 20
_SMALL_FILE_READS = 4

_Item = TypeVar("_Item")


def stream(
    files: Sequence[File],
    framing: Framing,
    sizer: BlockSizer,
    ranges: Iterable[RecordRange] | None = None,
    byte_range: ByteRange = WHOLE_FILE,
) -> Generator[Event]:
    """The given ranges of records, or else all files whole, with an error for each damaged place.

    Damage before a range is passed on only if it ends reading. `byte_range` is for one plain file.
    """
    ranges = list(map(RecordRange, range(len(files))) if ranges is None else ranges)
    reader, wanted = _RangeReader(files, framing), [files[each.file] for each in ranges]
    if byte_range != WHOLE_FILE:  # The read-ahead would download all of the file.
        yield from reader.read(wanted[0], ranges[0], sizer, byte_range)
        return
    with read_ahead(wanted, prepare=index_ends) as upcoming:
        for record_range, file in zip(ranges, upcoming, strict=True):
            yield from reader.read(file, record_range, sizer)


def stream_shuffled(
    files: Sequence[File],
    framing: Framing,
    sizer: BlockSizer,
    ranges: Iterable[RecordRange],
    window_records: int | None,
    random: np.random.RandomState,
) -> Generator[Event]:
    """Fill a window from several files in turn, give it out in a random order, and repeat.

    The order depends on the records alone, not on how reading cuts them into blocks.
    """
    records = window_records or WINDOW_RECORDS
    max_bytes = None if window_records else WINDOW_BYTES
    small_reads = BlockSizer(max_records=sizer.max_records, target_bytes=1 << 19)
    reader = _RangeReader(files, framing)
    with closing(reader.in_turns(ranges, records, max_bytes or 0, small_reads)) as events:
        cursor = BlockCursor(events)
        while not cursor.is_spent:
            # Copying each block at once lets the files' buffers be freed and used again.
            window, failure = BlockJoiner(2 * (max_bytes or 0)), None
            for event in cursor.take(records, max_bytes):
                if isinstance(event, Block):
                    window.add(event)
                elif framing.recovers:
                    yield event
                else:
                    failure = event
                    break
            if count := len(window):
                yield window.finish()[permutation(count, random)]
            if failure:
                yield failure
                return


class _RangeReader:
    """A `source` is one of `files`, or what the read-ahead gives in its place."""

    def __init__(self, files: Sequence[File], framing: Framing) -> None:
        self.files, self.framing = files, framing

    def read(
        self,
        source: File,
        record_range: RecordRange,
        sizer: BlockSizer,
        byte_range: ByteRange = WHOLE_FILE,
    ) -> Generator[Event]:
        file, first, end = record_range
        if part := source.part:
            first, end = part.first + first, part.end if end is None else part.first + end
        with closing(self._events(source, file, sizer, byte_range, first)) as events:
            for event in events:
                if isinstance(event, Block):
                    number, count = int(event.numbers[0]), len(event)
                    if first > number or end is not None:
                        stop = None if end is None else max(0, end - number)
                        event = event[max(0, first - number) : stop]
                    if len(event):
                        yield event
                else:
                    number, count = event.record or 0, 1
                    if number >= first or not self.framing.recovers:
                        yield event
                if end is not None and number + count >= end:
                    return

    def _events(
        self, source: File, file: int, sizer: BlockSizer, byte_range: ByteRange, first: int
    ) -> Generator[Event]:
        """All of the byte range. The caller will drop the records before number `first`."""
        with ExitStack() as stack:
            opened = None
            # Small files are joined into blocks, which only undecoded records can be.
            is_small = 0 < (source.size or 0) <= _SMALL_FILE_BYTES
            is_from_start = byte_range == WHOLE_FILE and not first
            may_decode = sizer.large_records and self.framing.compression in ("auto", "")
            if may_decode and is_from_start and not is_small and can_read_large(source, sizer):
                # Both readers use one open file, since its name may be gone by the second's turn.
                opened = stack.enter_context(source.open())
                large = read_large_in_order(opened, self.files, file, self.framing, sizer)
                byte_range = yield from large
                opened.seek(byte_range.start)
            found = read_frames(source, self.framing, sizer, byte_range, opened)
            stack.callback(found.close)
            # Reading a small file to its end closes it, so that a program can keep a paused
            # reader for each of thousands of files.
            for item in _first_at_once(found, _SMALL_FILE_READS) if is_small else found:
                yield self._to_block(item, file) if isinstance(item, Frames) else item

    def _to_block(self, frames: Frames, file: int) -> Block:
        numbers = np.arange(frames.first_number, frames.first_number + len(frames.offsets))
        files = np.full(len(numbers), file)
        return Block(frames.buffer, frames.payloads, self.files, files, numbers, frames.offsets)

    def in_turns(
        self, ranges: Iterable[RecordRange], window: int, window_bytes: int, sizer: BlockSizer
    ) -> Generator[Event]:
        waiting = deque(ranges)
        width = max(1, min(len(waiting), _OPEN_FILES))
        turn = max(1, window // (width * _TURNS_PER_FILE))
        turn_bytes = WINDOW_BYTES // (width * _TURNS_PER_FILE)
        readers: deque[tuple[Generator[Event], BlockCursor]] = deque()
        files = [self.files[each.file] for each in waiting]
        with read_ahead(files, width, window_bytes, index_ends) as sources:
            try:
                while waiting or readers:
                    while waiting and len(readers) < width:
                        events = self.read(next(sources), waiting.popleft(), replace(sizer))
                        readers.append((events, BlockCursor(events)))
                    cursor = readers[0][1]
                    yield from cursor.take(turn, turn_bytes)
                    if cursor.is_spent:
                        readers.popleft()
                    else:
                        readers.rotate(-1)
            finally:
                for events, _ in readers:
                    events.close()


def _first_at_once(items: Iterator[_Item], count: int) -> Iterator[_Item]:
    """The same items, of which the first `count` are fetched before any is given."""
    first = deque(islice(items, count))
    while first:
        yield first.popleft()
    yield from items
