"""Encoding and decoding varints, many at a time.

A varint has seven bits in each byte, low bits first. The top bit is the continuation bit, set in
every byte but the last. A *run* is the packed varints of one Int64List, and a *word* is four
bytes read as one little-endian integer.
"""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from ...schema.dtypes import Array, out_of_range
from ...schema.ragged import lengths_of, row_holding, splits_of
from .fields import ITEM_TAG, NonCanonicalError, raise_if_noncanonical
from .spans import (
    LOW_BYTES,
    PADDING,
    Bytes,
    Offsets,
    Spans,
    all_below_128,
    copy_spans,
    new_buffer,
    new_values,
    read_rows,
    windows,
)

MAX_VARINT_BYTES = 10
# Runs are decoded in pieces whose temporaries stay in the CPU cache.
_PIECE_BYTES = 256 << 10
# For less, importing protobuf would cost more than it saves.
_MIN_PROTOBUF_BYTES = 64 << 10
_WORD_BYTES, _WORD = 4, np.dtype("<u4")
_LOW_BYTES_OF_WORD = LOW_BYTES[: _WORD_BYTES + 1].astype(_WORD)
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


# Most fields of a file repeat their size, so their headers are cached.
@lru_cache(maxsize=1 << 13)
def field_headers(size: int, *tags: int) -> bytes:
    """What comes before a body of this size: `tag, length` of each field, from the outside in."""
    headers = b""
    for tag in reversed(tags):
        headers = bytes((tag,)) + encode_varint(len(headers) + size) + headers
    return headers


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


def decode_runs(
    buffer: Bytes, runs: Spans, dtype: np.dtype = _INT64, words: Array | None = None
) -> tuple[Array, Offsets]:
    """Decode the runs. Returns their values end to end, and the number in each run.

    The values have this dtype if they all fit it, and are otherwise int64. `words` has a row for
    each run that holds all of it, if the caller has already read those.
    """
    is_filled = runs.lengths > 0
    if len(runs) and (longest := int(runs.lengths.max())) <= MAX_VARINT_BYTES:
        words = read_rows(buffer, runs.starts, 12).view(_WORD) if words is None else words
        if _are_single_varints(words[:, : -(-longest // _WORD_BYTES)], runs.lengths):
            firsts = is_filled.nonzero()[0] * words.shape[1]
            numbers = _decode_at(words.ravel(), firsts, step=1)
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
    return _decode_joined(data, runs, dtype)


def _are_single_varints(words: Array, lengths: Offsets) -> bool:
    """Whether each run is one varint: only its last byte lacks the continuation bit."""
    for place, word in enumerate(words.T):
        rest = lengths - _WORD_BYTES * place
        differences = word ^ _LOW_BYTES_OF_WORD.take(rest - 1, mode="clip")
        differences &= (_LOW_BYTES_OF_WORD & 0x80808080).take(rest, mode="clip")
        if np.count_nonzero(differences):
            return False
    return True


def _decode_joined(data: Bytes, runs: Spans, dtype: np.dtype) -> tuple[Array, Offsets]:
    """Decode runs that have been copied end to end, with the results of `decode_runs`."""
    byte_splits = splits_of(runs.lengths)
    size = int(byte_splits[-1])
    # A varint begins after each byte below 128.
    begins = np.empty(size, bool)
    begins[0] = True
    np.less(data[: size - 1], 128, out=begins[1:])
    counts, is_filled = np.zeros(len(runs), np.int64), runs.lengths > 0
    narrowest = np.min_scalar_type(runs.lengths.max())  # Summing in int64 takes ten times as long.
    firsts = byte_splits[:-1][is_filled]
    counts[is_filled] = np.add.reduceat(begins.view(np.uint8), firsts, dtype=narrowest)
    count = int(counts.sum())
    values, done, start = new_values(count, dtype), 0, 0
    while start < size:
        end = min(start + _PIECE_BYTES, size)
        # End the piece where a varint begins.
        end += int(np.append(begins[end : end + MAX_VARINT_BYTES], True).argmax())
        numbers = None
        if size <= 2 * count:
            numbers = _decode_16_bits(data[start : end + 2], begins[start:end])
        elif size > _WORD_BYTES * count and end - start > _MIN_PROTOBUF_BYTES:
            numbers = _by_protobuf(data[start:end])
        if numbers is None:
            # Copying the word at every byte is faster than picking out words that are not aligned.
            words = windows(data[start : end + PADDING], _WORD).copy()
            try:
                numbers = _decode_at(words, begins[start:end].nonzero()[0], _WORD_BYTES)
            except NonCanonicalError as overlong:
                flawed = row_holding(byte_splits, start + overlong.positions)
                raise NonCanonicalError(runs.starts[flawed]) from None
        if not _fits(numbers, values.dtype):
            values = values.astype(np.int64)
        values[done : done + len(numbers)] = numbers
        done, start = done + len(numbers), end
    return values, counts


def _decode_16_bits(piece: Bytes, begins: Array) -> Array | None:
    """The varints, if all fit 16 bits as most vocabularies do. Two spare bytes end the piece.

    Working out the varint that would start at every byte is a tenth faster than `_decode_at`.
    """
    second = piece[1:-1] * (piece[:-2] > 127).view(np.uint8)
    third = piece[2:] * (second > 127).view(np.uint8)
    if third.max() > 3:
        return None
    numbers = third.astype(np.uint16)
    for byte in second, piece[:-2]:
        numbers *= 128
        numbers += byte & 127
    return numbers.take(begins.nonzero()[0], mode="wrap")


def _by_protobuf(run: Bytes) -> Array | None:
    """The values of a run, if protobuf accepts it and can give an array, as it can from 7.34.

    Its compiled loop is slower than NumPy for narrow varints, but faster for wide ones.
    """
    from google.protobuf.internal import api_implementation
    from google.protobuf.message import DecodeError

    from ...proto import Int64List

    if hasattr(Int64List().value, "__array__") and api_implementation.Type() == "upb":
        with suppress(DecodeError):
            message = Int64List.FromString(field_headers(len(run), ITEM_TAG) + run.data)
            return np.asarray(message.value, np.int64)
    return None


def _decode_at(
    words: Array, firsts: Offsets, step: int, place: int = 0, is_live: Array | None = None
) -> Array:
    """The varints that start with `words[firsts]`, and go on `step` words further each time.

    A call takes 28 bits from each varint's word number `place`, and calls itself for the higher
    bits. Varints that are not `is_live` have ended already. The result is uint32 or int64.
    """
    word = words[place * step :].take(firsts, mode="wrap")  # The fastest mode. No index wraps.
    if is_live is not None:
        word *= is_live
    if place == 2 and np.count_nonzero(is_overlong := word & 0x8080 == 0x8080):
        raise NonCanonicalError(firsts[is_overlong])
    spare = word | 0x7F7F7F7F
    continues = spare == 0xFFFFFFFF if spare.max(initial=0) == 0xFFFFFFFF else None
    # Adding 1 to `spare` would carry up to the varint's last byte. This is the complement of that
    # sum, and so clears the bytes after it.
    word &= np.subtract(np.uint32(0xFFFFFFFE), spare, out=spare)
    # Close the gaps between the 7-bit groups, and then between the 14-bit ones.
    np.bitwise_and(word, 0x7F007F00, out=spare)
    word &= 0x007F007F
    spare >>= 1
    word |= spare
    np.right_shift(word, 16, out=spare)
    spare *= (1 << 16) - (1 << 14)
    word -= spare
    if continues is None:
        return word
    is_rare = 4 * np.count_nonzero(continues) < len(word)  # Such as -100 among tokens.
    longer: Any = continues.nonzero()[0] if is_rare else slice(None)
    higher = _decode_at(words, firsts[longer], step, place + 1, continues[longer])
    numbers, higher = word.astype(np.int64), higher.astype(np.int64, copy=False)
    higher <<= 28
    numbers[longer] |= higher
    return numbers


def _fits(numbers: Array, dtype: np.dtype) -> bool:
    is_wide_enough = dtype == np.int64 or (numbers.dtype.kind == "u" and dtype.itemsize >= 4)
    return is_wide_enough or out_of_range(numbers, dtype) is None  # Unsigned ones have 28 bits.


def _converted(numbers: Array, dtype: np.dtype) -> Array:
    values = new_values(len(numbers), dtype if _fits(numbers, dtype) else np.int64)
    values[:] = numbers
    return values
