"""`stream`: the records of files that are read from start to end, in order or shuffled.

A *window* is the records that are held in memory and shuffled together. It is filled from several
open files, which take *turns*, so that files sorted by class still mix.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import islice

import numpy as np

from ..order.epochs import RecordRange
from ..order.shuffling import permutation
from ..storage.fetching import read_ahead
from ..storage.files import File
from .blocks import Block, BlockCursor, BlockJoiner, BlockSizer, Event
from .compression import SMALL_FILE_BYTES
from .frame_reader import WHOLE_FILE, ByteRange, Framing, read_frames
from .index import index_ends
from .large import LargeRecordDecoder, read_large_in_order

# With no shuffle_buffer, a window is full at either of these. Saved states depend on all four.
WINDOW_BYTES = 64 << 20
WINDOW_RECORDS = 100_000
_OPEN_FILES = 16
_TURNS_PER_FILE = 4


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
    # The read-ahead would download all of a file of which only a byte range is wanted.
    order = [each.file for each in ranges] if byte_range == WHOLE_FILE else []
    with downloading(files, order) as sources:
        for record_range in ranges:
            yield from _read_range(sources, record_range, framing, sizer, byte_range)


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
    records, ranges = window_records or WINDOW_RECORDS, list(ranges)
    max_bytes = None if window_records else WINDOW_BYTES
    small_reads = BlockSizer(max_records=sizer.max_records, target_bytes=1 << 19)
    with ExitStack() as stack:
        order = [each.file for each in ranges]
        files = stack.enter_context(downloading(files, order, True, window_records))
        readers = (_read_range(files, each, framing, replace(small_reads)) for each in ranges)
        cursor = BlockCursor(stack.enter_context(closing(_in_turns(readers, records))))
        while not cursor.is_spent:
            # Copying each block at once lets the files' buffers be freed and used again.
            window, first, failure = BlockJoiner(2 * (max_bytes or 0)), cursor.position, None
            for event in cursor.take(records, max_bytes):
                if isinstance(event, Block):
                    window.add(event)
                elif framing.recovers:
                    yield event
                else:
                    failure = event
                    break
            if count := cursor.position - first:
                yield window.finish(files)[permutation(count, random)]
            if failure:
                yield failure
                return


@contextmanager
def downloading(
    files: Sequence[File],
    order: list[int],
    shuffles: bool = False,
    window_records: int | None = None,
) -> Iterator[Sequence[File]]:
    """The files again, of which those in `order` are read ahead if they are remote.

    They may be given to several streams in a row, so that each is fetched during the one before.
    """
    width = min(len(order), _OPEN_FILES) if shuffles else 1
    window = WINDOW_BYTES if shuffles and not window_records else 0
    with read_ahead([files[number] for number in order], width, window, index_ends) as upcoming:
        ahead = {n: file for n, file in zip(order, upcoming, strict=True) if file is not files[n]}
        yield [ahead.get(number, file) for number, file in enumerate(files)] if ahead else files


def _in_turns(readers: Iterator[Generator[Event]], window_records: int) -> Generator[Event]:
    """A few records of each open file in turn. When one ends, the next is opened."""
    cursors = deque(map(BlockCursor, islice(readers, _OPEN_FILES)))
    turns = len(cursors) * _TURNS_PER_FILE
    try:
        while cursors:
            yield from cursors[0].take(max(1, window_records // turns), WINDOW_BYTES // turns)
            if cursors[0].is_spent:
                cursors.popleft()
                cursors.extend(map(BlockCursor, islice(readers, 1)))
            else:
                cursors.rotate(-1)
    finally:
        cursors.clear()  # Closes the files, which a traceback would otherwise keep open.


def _read_range(
    files: Sequence[File],
    record_range: RecordRange,
    framing: Framing,
    sizer: BlockSizer,
    byte_range: ByteRange = WHOLE_FILE,
) -> Generator[Event]:
    file_number, first, end = record_range
    file = files[file_number]
    if part := file.part:
        first, end = part.first + first, part.end if end is None else part.first + end
    with closing(_read_file(file, framing, sizer, byte_range, may_decode=not first)) as events:
        for event in events:
            if isinstance(event, Block):
                event.sources, event.files[:] = files, file_number
                number, count = int(event.numbers[0]), len(event)
                if first > number or end is not None:
                    stop = None if end is None else max(0, end - number)
                    event = event[max(0, first - number) : stop]
                if len(event):
                    yield event
            else:
                number, count = event.record or 0, 1
                if number >= first or not framing.recovers:
                    yield event
            if end is not None and number + count >= end:
                return


def _read_file(
    file: File, framing: Framing, sizer: BlockSizer, byte_range: ByteRange, may_decode: bool
) -> Generator[Event]:
    may_decode &= byte_range == WHOLE_FILE and framing.compression in ("auto", "")
    large: LargeRecordDecoder | None = sizer.large_records
    # A small file's blocks will be joined, which only undecoded ones can be.
    if may_decode and (file.size or 0) > SMALL_FILE_BYTES and large and large.can_read(file):
        # Both readers use one open file, since its name may be gone by the second's turn.
        with file.open() as opened:
            rest = yield from read_large_in_order(opened, framing, sizer)
            opened.seek(rest.start)
            yield from read_frames(file, framing, sizer, rest, opened)
    else:
        yield from read_frames(file, framing, sizer, byte_range)
