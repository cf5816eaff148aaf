"""Decoding packed runs of varints: seven bits a byte, low bits first, the top bit set to go on."""

from __future__ import annotations

import numpy as np

from ..schema.dtypes import Array
from ..schema.splits import lengths_of, row_holding, splits_of
from .fields import Irregular, refuse
from .spans import Bytes, Offsets, Spans, all_below_128, copy_spans, new_buffer, windows

MAX_VARINT_BYTES = 10
# Runs are decoded in pieces whose temporaries fit the L2 cache.
_PIECE_BYTES = 48 << 10

# By a varint's width: the bytes that it takes of an 8-byte word, and its continuation bits there.
LOW_BYTES = np.array([(1 << 8 * width) - 1 for width in range(9)], np.uint64)
_TOP_BITS = np.uint64(0x8080808080808080)
_CONTINUATIONS = LOW_BYTES[[0, *range(9)]] & _TOP_BITS


def decode_runs(buffer: Bytes, runs: Spans) -> tuple[Array, Offsets]:
    """The int64 values of all runs, and the number in each."""
    if len(runs) and runs.lengths.max() <= MAX_VARINT_BYTES:
        values = _decode_if_single(buffer, runs)
        if values is not None:
            return values, np.minimum(runs.lengths, 1)
    refuse((buffer.take(runs.ends - 1) >= 128) & (runs.lengths > 0), runs)
    byte_splits = splits_of(runs.lengths)
    size = int(byte_splits[-1])
    data = new_buffer(size)
    copy_spans(buffer, runs, data, byte_splits[:-1])
    if all_below_128(data[:size]):
        return data[:size].astype(np.int64), runs.lengths
    try:
        values, value_splits = _decode_joined(data, byte_splits)
    except Irregular as overlong:
        raise Irregular(runs.starts[row_holding(byte_splits, overlong.positions)]) from None
    return values, lengths_of(value_splits)


def _decode_if_single(buffer: Bytes, runs: Spans) -> Array | None:
    """The values, if no run holds more than one varint."""
    if np.count_nonzero(runs.lengths) < len(runs):
        runs = runs[runs.lengths.nonzero()[0]]
    values, is_single = _decode_each(buffer, runs)
    return values if is_single else None


def _decode_each(buffer: Bytes, varints: Spans) -> tuple[Array, bool]:
    """Read spans of 1 to 10 bytes as one varint each, and say whether all of them were."""
    values, is_single = _decode_word(buffer, varints)
    long = (varints.lengths > 8).nonzero()[0]
    if len(long):
        high, is_rest_single = _decode_word(
            buffer, Spans(varints.starts.take(long) + 8, varints.lengths.take(long) - 8)
        )
        values[long] |= high << np.uint64(56)
        is_single &= is_rest_single
    return values.view(np.int64), is_single


def _decode_word(buffer: Bytes, varints: Spans) -> tuple[Array, bool]:
    """Close the gaps in each varint's first 8 bytes: 7 bits join into 14, then 28, then 56."""
    words = windows(buffer, "<u8")[varints.starts] & LOW_BYTES.take(varints.lengths, mode="clip")
    top_bits = words & _TOP_BITS
    is_single = not np.count_nonzero(top_bits != _CONTINUATIONS.take(varints.lengths, mode="clip"))
    words ^= top_bits
    for upper_halves, gap in (
        (0xFF00FF00FF00FF00, 1),
        (0xFFFF0000FFFF0000, 2),
        (0xFFFFFFFF << 32, 4),
    ):
        upper = np.bitwise_and(words, np.uint64(upper_halves), out=top_bits)
        words ^= upper
        upper >>= np.uint64(gap)
        words |= upper
    return words, is_single


def _decode_joined(data: Bytes, byte_splits: Offsets) -> tuple[Array, Offsets]:
    """Decode runs that lie end to end. Gives the values, and where each run's values start."""
    size = int(byte_splits[-1])
    data[size:] = 0
    values = np.empty(np.count_nonzero(data[:size] < 128), np.int64)
    value_splits = np.full(len(byte_splits), len(values))
    done = 0
    for start in range(0, size, _PIECE_BYTES):
        end = min(start + _PIECE_BYTES, size)
        # A piece owns the varints that begin in it. data[-1] is a zero, so one begins at 0.
        begins = np.empty(end - start, bool)
        begins[0] = data[start - 1] < 128
        np.less(data[start : end - 1], 128, out=begins[1:])
        firsts = begins.nonzero()[0]
        piece = data[start : end + 2 * MAX_VARINT_BYTES]
        narrow = _fold_narrow(piece)
        values[done : done + len(firsts)] = (
            _decode_wide(piece, firsts, start) if narrow is None else narrow.take(firsts)
        )
        inside = slice(*byte_splits.searchsorted((start, end)))
        value_splits[inside] = done + firsts.searchsorted(byte_splits[inside] - start)
        done += len(firsts)
    return values, value_splits


def _fold_narrow(piece: Bytes) -> Array | None:
    """The value of the varint that would begin at each byte, if none takes more than 4 bytes."""
    continues = piece >> 7
    continues_twice = continues[:-1] & continues[1:]
    if np.count_nonzero(continues_twice[:-2] & continues_twice[2:]):
        return None
    low_bits = piece & 127
    pairs = (low_bits[1:] * continues[:-1]).astype(np.uint16)
    pairs *= 1 << 7
    pairs += low_bits[:-1]
    if not np.count_nonzero(continues_twice):
        return pairs
    quads = (pairs[2:] * continues_twice[:-2]).astype(np.uint32)
    quads <<= 14
    quads += pairs[:-2]
    return quads


def _decode_wide(piece: Bytes, firsts: Offsets, piece_start: int) -> Array:
    if not len(firsts):
        return firsts
    widths = np.empty_like(firsts)
    widths[:-1] = lengths_of(firsts)
    widths[-1] = np.append(piece[firsts[-1] :][:MAX_VARINT_BYTES] < 128, True).argmax() + 1
    if widths.max() > MAX_VARINT_BYTES:
        raise Irregular(firsts[widths > MAX_VARINT_BYTES] + piece_start)
    return _decode_each(piece, Spans(firsts, widths))[0]


def encode_varint(number: int) -> bytes:
    """One number that is not negative."""
    encoded = bytearray()
    while number > 127:
        encoded.append(number & 127 | 128)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)
