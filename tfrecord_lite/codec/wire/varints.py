"""Encoding and decoding varints, many at a time.

A varint has seven bits in each byte, low bits first. The top bit is the continuation bit, set in
every byte but the last. A *run* is the packed varints of one Int64List.
"""

from __future__ import annotations

import numpy as np

from ...schema.dtypes import Array, out_of_range
from ...schema.splits import lengths_of, row_holding, splits_of
from .fields import NonCanonicalError, raise_if_noncanonical
from .spans import (
    Bytes,
    Offsets,
    Spans,
    all_below_128,
    copy_spans,
    new_buffer,
    new_values,
    read_rows,
)

MAX_VARINT_BYTES = 10
# Runs are decoded in pieces whose temporaries stay in the CPU cache.
_PIECE_BYTES = 256 << 10
# Each fold joins pairs of numbers of this many bits into a wider dtype.
_FOLDS = [(np.uint16, 7), (np.uint32, 14), (np.uint64, 28), (np.uint64, 56)]
_INT64 = np.dtype(np.int64)


def encode_varint(number: int) -> bytes:
    """Encode one number that is not negative."""
    if number < 1 << 14:
        return bytes((number,) if number < 128 else (number & 127 | 128, number >> 7))
    encoded = bytearray()
    while number > 127:
        encoded.append(number & 127 | 128)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def encode_runs(values: Array, counts: Offsets) -> tuple[Bytes, Offsets]:
    """Encode int64 runs of `counts` values. Returns the bytes, and the size of each run."""
    numbers = values.view(np.uint64)
    largest = int(numbers.max(initial=0))
    if largest < 128:
        return numbers.astype(np.uint8), counts
    numbers = numbers.astype(np.min_scalar_type(largest))
    # Plane `k` has every varint's byte `k`, or junk where the varint is shorter.
    planes, widths = [], np.ones(len(numbers), np.uint8)
    for _ in range(-(-largest.bit_length() // 7)):
        continues = (numbers > 127).view(np.uint8)
        # The cast keeps an eighth bit, which is set only if the varint continues anyway.
        planes.append(numbers.astype(np.uint8) | continues * np.uint8(128))
        widths += continues
        numbers >>= numbers.dtype.type(7)
    splits = splits_of(widths)
    data = np.empty(splits[-1] + len(planes), np.uint8)
    # Last plane first, so that the true bytes of the next varints overwrite the junk.
    for place in reversed(range(len(planes))):
        data[place:][splits[:-1]] = planes[place]
    return data[: splits[-1]], lengths_of(splits[splits_of(counts)])


def decode_runs(buffer: Bytes, runs: Spans, dtype: np.dtype = _INT64) -> tuple[Array, Offsets]:
    """Decode the runs. Returns their values end to end, and the number in each run.

    The values have this dtype if they all fit it, and are otherwise int64.
    """
    is_filled = runs.lengths > 0
    if runs.lengths.max(initial=0) <= MAX_VARINT_BYTES:  # Probably one varint in each.
        filled = runs if np.count_nonzero(is_filled) == len(runs) else runs[is_filled.nonzero()[0]]
        numbers, widths = _decode_at(buffer, filled.starts)
        if not np.count_nonzero(widths != filled.lengths):
            return _converted(numbers, dtype), is_filled.astype(np.int64)
    raise_if_noncanonical((buffer.take(runs.ends - 1) >= 128) & is_filled, runs)
    if (width := runs.shared_length()) and all_below_128(buffer[runs.starts[0] :][:width]):
        rows = read_rows(buffer, runs.starts, width).reshape(-1)
        if all_below_128(rows):
            return _converted(rows, dtype), runs.lengths
    byte_splits = splits_of(runs.lengths)
    data = new_buffer(int(byte_splits[-1]))
    copy_spans(buffer, runs, data, byte_splits[:-1])
    if all_below_128(data[: byte_splits[-1]]):
        return _converted(data[: byte_splits[-1]], dtype), runs.lengths
    values, value_splits = _decode_joined(data, byte_splits, dtype, runs)
    return values, lengths_of(value_splits)


def _decode_joined(
    data: Bytes, byte_splits: Offsets, dtype: np.dtype, runs: Spans
) -> tuple[Array, Offsets]:
    """Decode runs that lie end to end. Returns the values, and where each run's values start."""
    size = int(byte_splits[-1])
    # A varint begins after each byte below 128.
    begins = np.empty(size, bool)
    begins[0] = True
    np.less(data[: size - 1], 128, out=begins[1:])
    values = new_values(int(np.count_nonzero(begins)), dtype)
    value_splits, done = np.full(len(byte_splits), len(values)), 0
    for start in range(0, size, _PIECE_BYTES):
        firsts = begins[start : start + _PIECE_BYTES].nonzero()[0]
        numbers, widths = _decode_at(data[start:], firsts)
        if widths.max(initial=0) > MAX_VARINT_BYTES:
            overlong = start + firsts[widths > MAX_VARINT_BYTES]
            raise NonCanonicalError(runs.starts[row_holding(byte_splits, overlong)])
        if not _fits(numbers, values.dtype):
            values = values.astype(np.int64)
        values[done : done + len(firsts)] = numbers
        inside = slice(*byte_splits.searchsorted((start, start + _PIECE_BYTES)))
        value_splits[inside] = done + firsts.searchsorted(byte_splits[inside] - start)
        done += len(firsts)
    return values, value_splits


def _decode_at(data: Bytes, starts: Offsets) -> tuple[Array, Bytes]:
    """The varint at each start, and its size in bytes, which is 11 for one that is too long.

    The first bytes of all the varints are read, then their second bytes, and so on. Their 7-bit
    groups are then folded into 14 bits, 28, 56 and 64, as far as the longest needs. The numbers
    have that dtype. NumPy takes a byte ten times as fast as a word that is not aligned.
    """
    groups: list[Array] = []
    widths, longer = np.ones(len(starts), np.uint8), starts[:0]
    continues = widths
    for place in range(MAX_VARINT_BYTES):
        byte = data[place:].take(starts, mode="wrap")  # The fastest mode. No start wraps.
        byte *= continues
        continues = (byte > 127).view(np.uint8)
        byte &= 127
        groups.append(byte)
        widths += continues
        if not (count := np.count_nonzero(continues)):
            break
        if place >= 2 and 16 * count + 8192 < len(starts):  # Such as -100 among tokens.
            longer = continues.view(bool).nonzero()[0]
            break
    for dtype, bits in _FOLDS[: (len(groups) - 1).bit_length()]:
        for low in range(len(groups) // 2):
            folded = groups.pop(low + 1).astype(dtype)
            folded *= dtype(1 << bits)
            folded += groups[low]
            groups[low] = folded
    numbers = groups[0].view(np.int64) if groups[0].itemsize == 8 else groups[0]
    if len(longer):
        numbers = numbers.astype(np.int64)
        numbers[longer], widths[longer] = _decode_at(data, starts[longer])
    return numbers, widths


def _fits(numbers: Array, dtype: np.dtype) -> bool:
    # An unsigned result of `_decode_at` never has its top bit set.
    if (
        dtype.kind != "b"
        and numbers.itemsize <= dtype.itemsize
        and numbers.dtype.kind in ("u", dtype.kind)
    ):
        return True
    return out_of_range(numbers, dtype) is None


def _converted(numbers: Array, dtype: np.dtype) -> Array:
    values = new_values(len(numbers), dtype if _fits(numbers, dtype) else np.int64)
    values[:] = numbers
    return values
