"""Reading the fields of one record in plain Python, where NumPy's cost per call would dominate.

Like the vectorized code, this reads only the canonical encoding (see `fields.py`). It raises
`UnusualRecordError` for any other.
"""

from __future__ import annotations

from functools import lru_cache
from typing import TypeAlias

from .fields import BYTES_LIST_TAG, CONTEXT_TAG, FEATURE_LISTS_TAG, ITEM_TAG, KEY_TAG, VALUE_TAG
from .varints import encode_varint

# The start and the end of a field's body.
Bounds: TypeAlias = tuple[int, int]
# The value of each key of a map.
Cells: TypeAlias = dict[bytes, Bounds]

# For more entries or strings than this, the vectorized decoder is faster even on one record.
_MAX_ITEMS = 1024
# Two tags, and two lengths of five bytes.
_MAX_HEADER_BYTES = 12


class UnusualRecordError(Exception):
    """The record has to go to the vectorized decoder. Never reaches a user."""


def read_field(data: bytes, position: int, tag: int) -> Bounds:
    """The body of the field at this position. The caller compares its end with its parent's."""
    try:
        if data[position] != tag:
            raise UnusualRecordError
        length = byte = data[position + 1]
        position += 2
        shift = 7
        while byte > 127:
            if shift > 28:
                raise UnusualRecordError
            byte = data[position]
            length += (byte - 1) << shift  # The 1 cancels the previous byte's continuation bit.
            position += 1
            shift += 7
    except IndexError:
        raise UnusualRecordError from None
    return position, position + length


def _skip_header(data: bytes, start: int, end: int, tag: int) -> int:
    """The start of the body of the one field that fills `data[start:end]`."""
    body_start, body_end = read_field(data, start, tag)
    if body_end != end:
        raise UnusualRecordError
    return body_start


def read_maps(data: bytes, position: int, end: int) -> tuple[Cells, Cells]:
    """The features and the feature lists of the payload `data[position:end]`."""
    features: Cells = {}
    feature_lists: Cells = {}
    if position < end and data[position] == CONTEXT_TAG:
        features, position = _read_map(data, position, CONTEXT_TAG)
    if position < end:
        feature_lists, position = _read_map(data, position, FEATURE_LISTS_TAG)
    if position != end:
        raise UnusualRecordError
    return features, feature_lists


def _read_map(data: bytes, position: int, tag: int) -> tuple[Cells, int]:
    start, end = read_field(data, position, tag)
    cells, position = read_entries(data, start, end)
    if position != end:
        raise UnusualRecordError
    return cells, end


def read_entries(data: bytes, position: int, stop: int) -> tuple[Cells, int]:
    """The entries that start before `stop`, and where the last one ends, perhaps past the data.

    Each entry must be exactly `0A length 0A length key 12 length value`.
    """
    cells: Cells = {}
    try:
        for _ in range(_MAX_ITEMS + 1):
            if position >= stop:
                return cells, position
            if (length := data[position + 1]) < 128:
                # All three lengths take one byte. Calling `read_field` would take twice as long.
                key_start = position + 4
                key_end = key_start + data[position + 3]
                if data[position] != ITEM_TAG or data[position + 2] != KEY_TAG:
                    raise UnusualRecordError
                position += 2 + length
                start = key_end + 2
                if data[key_end] != VALUE_TAG or start + data[key_end + 1] != position:
                    raise UnusualRecordError
            else:
                start, position = read_field(data, position, ITEM_TAG)
                key_start, key_end = read_field(data, start, KEY_TAG)
                start, value_end = read_field(data, key_end, VALUE_TAG)
                if value_end != position:
                    raise UnusualRecordError
            # If a record repeats a key, the last entry wins, as in protobuf.
            cells[data[key_start:key_end]] = start, position
    except IndexError:  # The key of an entry runs past the end of the data.
        raise UnusualRecordError from None
    raise UnusualRecordError


def find_strings(data: bytes, start: int, end: int) -> list[Bounds]:
    """The bytes values of the Feature `data[start:end]`."""
    position = _skip_header(data, start, end, BYTES_LIST_TAG) if start < end else end
    values: list[Bounds] = []
    while position < end and len(values) < _MAX_ITEMS:
        values.append(bounds := read_field(data, position, ITEM_TAG))
        position = bounds[1]
    if position != end:
        raise UnusualRecordError
    return values


def find_run(data: bytes, start: int, end: int, tag: int) -> int:
    """Where the packed numbers of the Feature `data[start:end]` start.

    It is `tag length 0A length run`. For one with no numbers, the result is `end`.
    """
    header = _run_header(tag, end - start)
    if header and data.startswith(header, start):
        return start + len(header)
    if start < end:
        start = _skip_header(data, start, end, tag)
    return _skip_header(data, start, end, ITEM_TAG) if start < end else end


@lru_cache(maxsize=4096)
def _run_header(tag: int, length: int) -> bytes:
    """What comes before the run in a Feature of this length, or nothing if no run gives it.

    Comparing these bytes is quicker than parsing two fields.
    """
    for size in range(4, min(length, _MAX_HEADER_BYTES) + 1):
        if len(header := header_of_run(tag, length - size)) == size:
            return header
    return b""


def header_of_run(tag: int, size: int) -> bytes:
    """What comes before a run, or a sole bytes value, of this size: `tag length 0A length`."""
    inner = bytes([ITEM_TAG]) + encode_varint(size)
    return bytes([tag]) + encode_varint(size + len(inner)) + inner


def read_varints(run: bytes) -> list[int]:
    """The packed varints, as signed 64-bit numbers."""
    numbers, number, shift = [], 0, 0
    for byte in run:
        if byte > 127:
            number |= (byte & 127) << shift
            shift += 7
            continue
        if shift < 63:
            numbers.append(number | byte << shift)
        elif shift == 63 and byte == 1:  # The tenth byte holds only the sign.
            numbers.append(number - (1 << 63))
        else:
            raise UnusualRecordError
        number = shift = 0
    if shift:
        raise UnusualRecordError
    return numbers
