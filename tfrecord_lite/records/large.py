"""Fetching and decoding in one step, for large records in plain local files.

The vectorized decoder copies a value twice: from the file into a block, and from there into its
column. For records of hundreds of kilobytes that is most of the time, and a Python loop over them
is not. Here a large value is read straight into its result, and the small ones go to the readers of
`codec/decode/single.py`. The result is exactly the vectorized decoder's.

At the first record that is damaged or unusual, or once the records prove too small, the whole block
is left to the ordinary steps, and so is the rest of the pass. So nothing here reports an error, and
at most one block is read twice.
"""

from __future__ import annotations

import math
import os
from collections.abc import Generator, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, TypeGuard

import numpy as np
from crc32c import crc32c

from ..codec.decode.columns import Column, FixedLenColumn, Values, VarLenColumn, ragged
from ..codec.decode.decoder import BlockDecoder, Decoded, Decoder, PayloadDecoder
from ..codec.decode.schemaless import SchemalessDecoder
from ..codec.decode.single import list_reader, read_entries, reader_for
from ..codec.decode.table import encode_key
from ..codec.wire.fields import (
    BYTES_LIST_TAG,
    CONTEXT_TAG,
    FLOAT_LIST_TAG,
    INT64_LIST_TAG,
    ITEM_TAG,
    UnusualRecordError,
    read_field,
)
from ..codec.wire.frames import CHECKSUM_BYTES, FRAMING_BYTES, HEADER_BYTES, mask, valid_length
from ..codec.wire.spans import Offsets, Spans, new_buffer, new_values
from ..codec.wire.varints import field_headers
from ..errors import SchemaError
from ..limits import MAX_RECORD_BYTES
from ..schema import features
from ..schema.dtypes import Array, Kind, array_dtype, object_array
from ..storage.fetching import any_uncached
from ..storage.files import File, LocalFile, LocalStream
from .blocks import Block, BlockSizer, Origins
from .frame_reader import WHOLE_FILE, ByteRange, Framing

WINDOW_BYTES = 1 << 11
_MIN_WINDOW_BYTES = WINDOW_BYTES // 2
# An entry is left to the next window if it starts this near the end, where its key may be cut.
_MARGIN_BYTES = 1 << 9

# This path gains on each byte of a large value, and loses on all else. So a pass has a *credit*:
# each record earns its size and pays these costs, and the pass gives up when the credit runs out.
# The costs are measured from the sizes at which the two paths take the same time.
_RECORD_COST = 80 << 10
_ENTRY_COST = 2 << 10
_COLUMN_COST = 4 << 10
# With no schema there are no columns. A record pays for its dict, and for each value put in it.
_DICT_COST = 60 << 10
_DICT_VALUE_COST = 12 << 10
# For each byte of ints and of lists of strings, which `single.py` decodes slowly.
_SLOW_BYTE_COST = 64
# For each other byte that is not read into its result, and so is copied once more than in a block.
_COPIED_BYTE_COST = 2
# A pass starts with the first credit, and never has more than the second.
_FIRST_CREDIT, _MAX_CREDIT = 1 << 19, 1 << 22
# Records that are smaller on average cannot pay, so they need not be tried.
MIN_RECORD_BYTES = _RECORD_COST
# A file that starts with a smaller record is not tried.
_MIN_FIRST_RECORD_BYTES = 1 << 12
# The sizes of upcoming records are a guess, so a block ends at this multiple of its planned bytes.
_MAX_OVERSHOOT = 1.5

# The ordinary steps report each of these: a value that does not fit its dtype, text that is not
# UTF-8, a record that does not fit in memory, and all else.
_UNSUITABLE = (SchemaError, UnicodeError, MemoryError, UnusualRecordError)
_NO_BYTES = new_buffer(0)
# The readers take an empty Feature for an absent one.
_ABSENT = (b"", 0, 0)
_FLOAT32 = np.dtype("<f4")
_READERS_BY_TAG = {
    BYTES_LIST_TAG: list_reader(bytes),
    FLOAT_LIST_TAG: list_reader(np.dtype(np.float32)),
    INT64_LIST_TAG: list_reader(np.dtype(np.int64)),
}


class _FramePieces:
    """An open file's frames, each read from front to back through a *window* on its next bytes.

    Positions count from the start of the window. Each piece is added to the checksum as soon as it
    is read, while it is in the CPU's cache, and the window moves past it.

    Attributes:
        window: At least `_MIN_WINDOW_BYTES`, unless the payload ends sooner. It may run past that.
        remaining: The number of bytes from the start of the window to the end of the payload.
    """

    def __init__(
        self, opened: LocalStream, checksums: bool, max_record_bytes: int = MAX_RECORD_BYTES
    ) -> None:
        self._file, self._descriptor = opened.source, opened.file.fileno()
        self._checksums = checksums
        # A header may claim any length, and reading it would first ask for that much memory.
        self._max_length = min(max_record_bytes, self._file.size or 0)
        self.window, self._next_window = b"", memoryview(bytearray(WINDOW_BYTES))
        # `_offset` is that of the window in the file.
        self.remaining = self._offset = self._crc = 0

    def begin(self, offset: int) -> int:
        """Go to the payload of the frame at this offset. Returns the size of the frame."""
        window = self.window
        if offset != self._offset or len(window) < HEADER_BYTES:
            window = os.pread(self._descriptor, WINDOW_BYTES, offset)
        if (length := valid_length(window)) is None or length > self._max_length:
            raise UnusualRecordError
        self.remaining, self._offset, self._crc = HEADER_BYTES + length, offset, 0
        self._advance(HEADER_BYTES, window[HEADER_BYTES:])
        return length + FRAMING_BYTES

    def decode(self, offset: int, decoder: LargeRecordDecoder, row: int) -> int:
        """Decode the frame at this offset into a row, and check it. Returns its size."""
        size = self.begin(offset)
        decoder.add(row, self)
        # Any of the payload that is still unread must be in the window.
        if len(self.window) < self.remaining + CHECKSUM_BYTES:
            self.read(self.remaining, self.remaining)
        window, end = self.window, self.remaining + CHECKSUM_BYTES
        stored = int.from_bytes(window[self.remaining : end], "little")
        if self._checksums and stored != mask(crc32c(window[: self.remaining], self._crc)):
            raise UnusualRecordError
        self.window, self._offset = window[end:], self._offset + end
        return size

    def features(self) -> Iterator[tuple[bytes, int, int]]:
        """The key of each entry, and the start and the end of its Feature.

        A Feature is *large* if it ends beyond the window. The caller must then read up to its end.
        """
        position, end = read_field(self.window, 0, CONTEXT_TAG)
        if end != self.remaining:  # The rest is feature lists, whose values are not one piece.
            raise UnusualRecordError
        while position < (remaining := self.remaining):
            window, size = self.window, len(self.window)
            stop = remaining if remaining <= size else size - _MARGIN_BYTES
            cells, position = read_entries(window, position, stop)
            if position > remaining:
                raise UnusualRecordError
            for key, (start, end) in cells.items():
                if self.window is not window:  # A large Feature repeats an earlier entry's key.
                    raise UnusualRecordError
                yield key, start, end
            if position > size:  # The caller has moved the window past a large Feature.
                position = 0
            elif remaining > size:
                self.read(position, position)
                position = 0

    def whole_feature(self, start: int, end: int) -> tuple[bytes, int, int]:
        """Bytes that hold all of a Feature, and its start and end in them."""
        if end <= len(self.window):
            return self.window, start, end
        return self.read(start, end), 0, end - start

    def large_string(self, start: int, end: int) -> bytes | None:
        """The value of a Feature, if it is large and holds one bytes value."""
        window = self.window
        if not start < len(window) < end or window[start] != BYTES_LIST_TAG:
            return None
        start, list_end = read_field(window, start, BYTES_LIST_TAG)
        start, value_end = read_field(window, start, ITEM_TAG)
        return self.read(start, end) if end == list_end == value_end else None

    def read(self, start: int, end: int) -> bytes:
        """The bytes between these positions. Only `end` may lie beyond the window."""
        window = self.window
        if end <= len(window):
            data = window[start:end]
        else:
            data = os.pread(self._descriptor, end - start, self._offset + start)
            if len(data) < end - start:
                raise UnusualRecordError
        if self._checksums:
            self._crc = crc32c(data, crc32c(window[:start], self._crc))
        self._advance(end, window[end:])
        return data

    def read_into(self, start: int, target: memoryview) -> None:
        # The same call reads what follows the value, which saves another.
        size = len(target)
        count = os.preadv(self._descriptor, (target, self._next_window), self._offset + start)
        if count < size:
            raise UnusualRecordError
        if self._checksums:
            self._crc = crc32c(target, crc32c(self.window[:start], self._crc))
        self._advance(start + size, self._next_window[: count - size].tobytes())

    def require_unchanged(self) -> None:
        """Call this before any record that was read is used."""
        self._file.require_unchanged(self._descriptor)

    def _advance(self, count: int, window: bytes) -> None:
        """Move on by `count` bytes, to those in `window`. If these are too few, read more."""
        self._offset += count
        self.remaining -= count
        if len(window) < _MIN_WINDOW_BYTES and len(window) < self.remaining + CHECKSUM_BYTES:
            window = os.pread(self._descriptor, WINDOW_BYTES, self._offset)
            if len(window) < min(_MIN_WINDOW_BYTES, self.remaining + CHECKSUM_BYTES):
                raise UnusualRecordError
        self.window = window


class LargeRecordDecoder:
    """Decodes the blocks of one pass, on one thread. This base class gives the payloads as `bytes`.

    For each block, call `start`, then `add` for each record, and then `finish`. Each raises
    `UnusualRecordError` if the block needs the vectorized decoder, or the credit has run out.
    """

    def __init__(self, decoder: Any) -> None:
        self._decoder = decoder
        self._credit, self.records_added = _FIRST_CREDIT, 0

    def can_read(self, file: File) -> TypeGuard[LocalFile]:
        """Windows has no `preadv`, and partition keys are added to whole payloads."""
        needs_partitions = any(map(self._decoder.wants, file.partitions))
        return isinstance(file, LocalFile) and hasattr(os, "preadv") and not needs_partitions

    def start(self, capacity: int) -> None:
        """Begin a block of at most this many records."""
        self._records: list[Any] = [None] * capacity

    def add(self, row: int, payload: _FramePieces) -> None:
        """Read a payload. Rows come in any order."""
        self._credit = min(self._credit, _MAX_CREDIT) + payload.remaining
        self._pay(_RECORD_COST)
        self._read(row, payload)
        self.records_added += 1

    def finish(self, count: int) -> list[Values]:
        """The columns of the first `count` rows."""
        records, self._records = self._records[:count], []
        return [object_array(records)]

    def _read(self, row: int, payload: _FramePieces) -> None:
        self._records[row] = payload.read(0, payload.remaining)

    def _pay(self, cost: int) -> None:
        self._credit -= cost
        if self._credit < 0:
            raise UnusualRecordError


class _LargeSchemalessDecoder(LargeRecordDecoder):
    """Gives one column, of the dicts that `SchemalessDecoder.to_records` would."""

    def _read(self, row: int, payload: _FramePieces) -> None:
        record: dict[str, Any] = {}
        self._records[row] = record
        self._pay(_DICT_COST)
        for key, start, end in payload.features():
            name, value = key.decode(), payload.large_string(start, end)
            is_wanted = self._decoder.wants(name)
            self._pay(_ENTRY_COST + _DICT_VALUE_COST * is_wanted)
            if value is None:
                cell = payload.whole_feature(start, end)
                if is_wanted:
                    record[name] = self._stored_values(*cell)
            elif is_wanted:
                record[name] = [value]

    def _stored_values(self, data: bytes, start: int, end: int) -> Array | list[bytes]:
        if start == end:
            return []
        if (tag := data[start]) not in _READERS_BY_TAG:
            raise UnusualRecordError
        if tag == INT64_LIST_TAG:
            self._pay(_SLOW_BYTE_COST * (end - start))
        values = _READERS_BY_TAG[tag](data, start, end)
        if tag != BYTES_LIST_TAG:
            return values
        self._pay(_ENTRY_COST * len(values))
        return values.tolist()


class _LargeSchemaDecoder(LargeRecordDecoder):
    """Gives the columns of a schema."""

    @cached_property
    def _targets(self) -> dict[bytes, _Target]:
        """Made when first needed, since most passes have no large record."""
        targets = {encode_key(c.requests()[0].key): _Target(c) for c in self._decoder.columns}
        if len(targets) < len(self._decoder.columns):  # Two columns read one key.
            raise UnusualRecordError
        return targets

    def start(self, capacity: int) -> None:
        for target in self._targets.values():
            target.cells = [_ABSENT] * capacity

    def _read(self, row: int, payload: _FramePieces) -> None:
        targets = self._targets
        cost = _COLUMN_COST * len(targets)
        for key, start, end in payload.features():
            if target := targets.get(key):
                cost += target.byte_cost * (end - start)
                target.read(row, payload, start, end)
            elif self._decoder.is_complete:
                raise UnusualRecordError
            else:
                payload.whole_feature(start, end)
            cost += _ENTRY_COST
        self._pay(cost)

    def finish(self, count: int) -> list[Values]:
        return [target.finish(count) for target in self._targets.values()]


class _Target:
    """Collects one column of a block.

    Attributes:
        cells: For each row, the arguments of its reader, which runs at the end. Or else a large
            value that has been read: one string as `bytes`, or an array as a view of its row.
    """

    def __init__(self, column: Column[Any]) -> None:
        feature = self._feature = column.feature
        is_sparse = type(column) is VarLenColumn  # It stays ragged until it is in a batch.
        read = list_reader(feature.dtype) if is_sparse else reader_for(column)
        if read is None or column.has_steps:
            raise UnusualRecordError
        self._read = read
        self._rows: Array = np.empty(0, np.uint8)
        self.cells: list[Any] = []
        is_raw, is_fixed = type(feature) is features.RawFeature, type(column) is FixedLenColumn
        self._is_string = is_fixed and feature.dtype is bytes and not feature.shape
        # An array that is stored as its own memory is read into its row, if it is large.
        is_array = is_raw or (is_fixed and array_dtype(feature.dtype) == _FLOAT32)
        size = math.prod(feature.shape) * feature.dtype.itemsize if is_array else 0
        self._size = size if size > WINDOW_BYTES else 0
        self._header = field_headers(size, BYTES_LIST_TAG if is_raw else FLOAT_LIST_TAG, ITEM_TAG)
        is_copied = is_raw or column.requests()[0].kind == Kind.FLOAT
        cost = _COPIED_BYTE_COST if is_copied else _SLOW_BYTE_COST
        self.byte_cost = 0 if self._size or self._is_string else cost

    def read(self, row: int, payload: _FramePieces, start: int, end: int) -> None:
        """Take a Feature from `payload.features`."""
        if not (size := self._size):
            value = payload.large_string(start, end) if self._is_string else None
            self.cells[row] = payload.whole_feature(start, end) if value is None else value
            return
        header = self._header
        if start + len(header) + size != end or not payload.window.startswith(header, start):
            raise UnusualRecordError
        if not len(self._rows):  # Not before a record has shown that the schema's size is true.
            self._rows = new_values(len(self.cells) * size, np.uint8).reshape(-1, size)
        self.cells[row] = self._rows[row].data
        payload.read_into(end - size, self.cells[row])

    def finish(self, count: int) -> Values:
        feature, rows, cells = self._feature, self._rows, self.cells[:count]
        self._rows, self.cells = np.empty(0, np.uint8), []
        if self._size:
            if any(cell is _ABSENT for cell in cells):
                raise UnusualRecordError
            return rows[:count].view(feature.dtype).reshape(count, *feature.shape)
        values = [cell if type(cell) is bytes else self._read(*cell) for cell in cells]
        if isinstance(feature, features.FixedLenFeature | features.RawFeature):
            return np.array(values, array_dtype(feature.dtype))
        lengths = np.fromiter(map(len, values), np.int64, count)
        splits_dtype = getattr(feature, "row_splits_dtype", np.int64)
        return ragged(np.concatenate(values), lengths, splits_dtype)


def large_decoder(decoder: BlockDecoder[Any]) -> LargeRecordDecoder | None:
    """What stands in for the decoder on the large records of one pass, if anything can."""
    if isinstance(decoder, SchemalessDecoder):
        return _LargeSchemalessDecoder(decoder)
    if isinstance(decoder, Decoder) and decoder.columns:
        return _LargeSchemaDecoder(decoder)
    gives_bytes = isinstance(decoder, PayloadDecoder) and not decoder.message_class
    return LargeRecordDecoder(decoder) if gives_bytes else None


def read_large_in_order(
    opened: LocalStream, framing: Framing, sizer: BlockSizer
) -> Generator[Block, None, ByteRange]:
    """A file's first records, which may be all or none. Returns the part that is still to read."""
    rest, file_size = WHOLE_FILE, opened.source.size or 0
    stream = _FramePieces(opened, framing.checks_payloads, framing.max_record_bytes)
    try:
        if not file_size or (mean_size := stream.begin(0)) < _MIN_FIRST_RECORD_BYTES:
            return rest
        while rest.start < file_size and (decoder := sizer.large_records):
            size = max(mean_size, MIN_RECORD_BYTES)
            # Blocks start at one batch and double. A batch keeps its whole block alive, which
            # would be a waste for a caller that wants only a few records.
            most = sizer.batch_size + min(decoder.records_added, 2 * sizer.target_bytes // size)
            left = -(-(file_size - rest.start) // size)
            capacity = sizer.first_block(np.full(min(left, most), size), sizer.max_records)
            decoder.start(capacity)
            stop = min(file_size, rest.start + int(_MAX_OVERSHOOT * capacity * size))
            bounds = [rest.start]
            while (count := len(bounds) - 1) < capacity and bounds[-1] < stop:
                bounds.append(bounds[-1] + stream.decode(bounds[-1], decoder, count))
            stream.require_unchanged()
            numbers = rest.first_number + np.arange(count)
            origins = Origins(0 * numbers, numbers, np.array(bounds[:-1]))
            block = _finish(decoder, [opened.source], origins, np.diff(bounds))
            mean_size = (bounds[-1] - rest.start) // count
            rest = ByteRange(bounds[-1], None, rest.first_number + count, bounds[-2])
            yield block
    except _UNSUITABLE:
        sizer.large_records = None
    return rest


def read_large_at(
    files: Sequence[File], origins: Origins, sizes: Offsets, checksums: bool, sizer: BlockSizer
) -> Block | None:
    """The records in the order given, or None if they are left to the ordinary steps."""
    decoder = sizer.large_records
    if not decoder or sizer.first_block(sizes, sizer.max_records) < len(sizes):
        return None
    rows = np.lexsort((origins.offsets, origins.files)).tolist()
    file_numbers, offsets = origins.files.tolist(), origins.offsets.tolist()
    frame_sizes = sizes.tolist()
    if len(rows) > 1 and any_uncached(files, origins.files, Spans(origins.offsets, sizes)):
        for row in rows:  # One read at a time would leave the disk idle between them.
            if isinstance(file := files[file_numbers[row]], LocalFile):
                file.prefetch([offsets[row]], [frame_sizes[row]])
    try:
        decoder.start(len(rows))
        for number, own_rows in groupby(rows, file_numbers.__getitem__):
            if not decoder.can_read(file := files[number]):
                raise UnusualRecordError
            with file.open() as opened:
                stream = _FramePieces(opened, checksums)
                for row in own_rows:
                    if stream.decode(offsets[row], decoder, row) != frame_sizes[row]:
                        raise UnusualRecordError
                stream.require_unchanged()
        return _finish(decoder, files, origins, sizes)
    except _UNSUITABLE:
        sizer.large_records = None
        return None


def _finish(
    decoder: LargeRecordDecoder, files: Sequence[File], origins: Origins, sizes: Offsets
) -> Block:
    decoded = Decoded(len(sizes), decoder.finish(len(sizes)))
    payloads = Spans(np.zeros(len(sizes), np.int64), sizes - FRAMING_BYTES)
    return Block(_NO_BYTES, payloads, files, *origins, decoded=decoded)
