"""Decoding large records one at a time, while they are being read.

The vectorized decoder copies a value twice: from the file into a block, and from there into its
column. For records of hundreds of kilobytes that is most of the time, and a Python loop over them
is not. Here a large value is read straight into its result, and the small ones go to the readers of
`single.py`. The result is exactly the vectorized decoder's. Anything unusual, and every error, is
left to that.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from ...schema import features
from ...schema.dtypes import Array, Kind, array_dtype, object_array
from ..wire.fields import (
    BYTES_LIST_TAG,
    CONTEXT_TAG,
    FLOAT_LIST_TAG,
    INT64_LIST_TAG,
    ITEM_TAG,
    read_field,
)
from ..wire.fields import UnusualRecordError as UnusualRecordError
from ..wire.spans import new_values
from .columns import Column, FixedLenColumn, Values, VarLenColumn, ragged
from .single import header_of_run, list_reader, read_entries, reader_for
from .table import encode_key

WINDOW_BYTES = 1 << 11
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

# The readers take an empty Feature for an absent one.
_ABSENT = (b"", 0, 0)
_FLOAT32 = np.dtype("<f4")
_READERS_BY_TAG = {
    BYTES_LIST_TAG: list_reader(bytes),
    FLOAT_LIST_TAG: list_reader(np.dtype(np.float32)),
    INT64_LIST_TAG: list_reader(np.dtype(np.int64)),
}


class Payload(Protocol):
    """A payload that is read from front to back, through a *window* that shows its next bytes.

    Positions count from the start of the window. Each method moves the window past what it reads.

    Attributes:
        window: At least half of `WINDOW_BYTES`, unless the payload ends sooner. It may run on past
            that end.
        remaining: The number of bytes from the start of the window to the end of the payload.
    """

    window: bytes
    remaining: int

    def read(self, start: int, end: int) -> bytes:
        """The bytes between these positions. Only `end` may lie beyond the window."""

    def skip(self, count: int) -> None:
        """Pass over this many bytes of the window."""

    def read_into(self, start: int, target: memoryview) -> None:
        """Fill the target with the bytes from this position in the window on."""


class LargeRecordDecoder:
    """Decodes the blocks of one pass, on one thread. This base class gives the payloads as `bytes`.

    For each block, call `start`, then `add` for each record, and then `finish`. Each raises
    `UnusualRecordError` if the block needs the vectorized decoder, or the credit has run out.
    """

    def __init__(self) -> None:
        self._credit, self.records_added = _FIRST_CREDIT, 0

    def start(self, capacity: int) -> None:
        """Begin a block of at most this many records."""
        self._records: list[Any] = [None] * capacity

    def add(self, row: int, payload: Payload) -> None:
        """Read a payload. Rows come in any order."""
        self._credit = min(self._credit, _MAX_CREDIT) + payload.remaining
        self._pay(_RECORD_COST)
        self._read(row, payload)
        self.records_added += 1

    def finish(self, count: int) -> list[Values]:
        """The columns of the first `count` rows."""
        records, self._records = self._records[:count], []
        return [object_array(records)]

    def _read(self, row: int, payload: Payload) -> None:
        self._records[row] = payload.read(0, payload.remaining)

    def _pay(self, cost: int) -> None:
        self._credit -= cost
        if self._credit < 0:
            raise UnusualRecordError


class LargeSchemalessDecoder(LargeRecordDecoder):
    """Gives one column, of the dicts that `SchemalessDecoder.to_records` would."""

    def __init__(self, names: Collection[str] | None) -> None:
        super().__init__()
        self._names = names

    def _read(self, row: int, payload: Payload) -> None:
        record: dict[str, Any] = {}
        self._records[row] = record
        self._pay(_DICT_COST)
        for key, window, start, end in _each_feature(payload):
            name, value = key.decode(), _read_large_string(payload, window, start, end)
            is_wanted = self._names is None or name in self._names
            self._pay(_ENTRY_COST + _DICT_VALUE_COST * is_wanted)
            if value is None:
                cell = _read_whole(payload, window, start, end)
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


class LargeSchemaDecoder(LargeRecordDecoder):
    """Gives the columns of a schema. With `is_complete`, any other key is an error."""

    def __init__(self, columns: list[Column[Any]], is_complete: bool) -> None:
        super().__init__()
        self._columns, self._is_complete = columns, is_complete

    @cached_property
    def _targets(self) -> dict[bytes, _Target]:
        """Made when first needed, since most passes have no large record."""
        targets = {encode_key(c.requests()[0].key): _Target(c) for c in self._columns}
        if len(targets) < len(self._columns):  # Two columns read one key.
            raise UnusualRecordError
        return targets

    def start(self, capacity: int) -> None:
        for target in self._targets.values():
            target.cells = [_ABSENT] * capacity

    def _read(self, row: int, payload: Payload) -> None:
        targets = self._targets
        cost = _COLUMN_COST * len(targets)
        for key, window, start, end in _each_feature(payload):
            if target := targets.get(key):
                cost += target.byte_cost * (end - start)
                target.read(row, payload, window, start, end)
            elif self._is_complete:
                raise UnusualRecordError
            else:
                _read_whole(payload, window, start, end)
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
        self._header = header_of_run(BYTES_LIST_TAG if is_raw else FLOAT_LIST_TAG, size)
        is_copied = is_raw or column.requests()[0].kind == Kind.FLOAT
        cost = _COPIED_BYTE_COST if is_copied else _SLOW_BYTE_COST
        self.byte_cost = 0 if self._size or self._is_string else cost

    def read(self, row: int, payload: Payload, window: bytes, start: int, end: int) -> None:
        """Take a Feature from `_each_feature`."""
        if not (size := self._size):
            value = _read_large_string(payload, window, start, end) if self._is_string else None
            self.cells[row] = _read_whole(payload, window, start, end) if value is None else value
            return
        if start + len(self._header) + size != end or not window.startswith(self._header, start):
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


def _each_feature(payload: Payload) -> Iterator[tuple[bytes, bytes, int, int]]:
    """The key of each entry, the window, and the start and the end of the entry's Feature.

    A Feature is *large* if it ends beyond the window. The caller must then read up to its end.
    """
    position, end = read_field(payload.window, 0, CONTEXT_TAG)
    if end != payload.remaining:  # The rest is feature lists, whose values are not one piece.
        raise UnusualRecordError
    while position < (remaining := payload.remaining):
        window = payload.window
        is_last = remaining <= len(window)
        stop = remaining if is_last else len(window) - _MARGIN_BYTES
        cells, position = read_entries(window, position, stop)
        if position > remaining:
            raise UnusualRecordError
        for key, (start, end) in cells.items():
            yield key, window, start, end
        if position > len(window):  # The caller has moved the window past a large Feature.
            position = 0
        elif not is_last:
            payload.skip(position)
            position = 0


def _read_whole(payload: Payload, window: bytes, start: int, end: int) -> tuple[bytes, int, int]:
    """Bytes that hold all of a Feature from `_each_feature`, and its start and end in them."""
    if end <= len(window):
        return window, start, end
    return payload.read(start, end), 0, end - start


def _read_large_string(payload: Payload, window: bytes, start: int, end: int) -> bytes | None:
    """The value of a Feature from `_each_feature`, if it is large and holds one bytes value."""
    if end <= len(window) or start >= len(window) or window[start] != BYTES_LIST_TAG:
        return None
    start, list_end = read_field(window, start, BYTES_LIST_TAG)
    start, value_end = read_field(window, start, ITEM_TAG)
    return payload.read(start, end) if end == list_end == value_end else None
