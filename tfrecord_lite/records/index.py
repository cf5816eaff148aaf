"""Where a file's frames lie, found without reading it through: from an index, or from headers.

An index file has one `offset size` line per frame, as DALI and the `tfrecord` package have them.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ..codec.wire.frames import CHECKSUM_BYTES, FRAMING_BYTES, HEADER_BYTES, valid_length
from ..codec.wire.spans import Offsets
from ..errors import printable
from ..schema.dtypes import Array
from ..storage.files import File, LocalFile, read_at, read_fully
from .compression import compression_of, gzip_trailer_size

INDEX_SUFFIX = ".idx"
# Past this frame size, reading only the headers beats reading the file through.
_LARGE_FRAME = 1 << 15
_CHUNK_BYTES = 1 << 20
_LONGEST_LINE = 64
_SPOT_CHECKS = 64
# Each look at a remote file is a request, so only the headers in one range this long are checked.
_REMOTE_CHECK_BYTES = 1 << 10

_last_offsets = WeakKeyDictionary[File, int]()


class FileMap(NamedTuple):
    """One file's frames. `numbers` is None unless damage has left gaps in their numbering."""

    offsets: Array
    sizes: Array
    numbers: Array | None = None


def map_without_reading(
    file: File, max_record_bytes: int, index: File | None = None
) -> FileMap | None:
    """A plain file's map from an index or its headers. If anything is wrong, reading tells what."""
    bounds = indexed_bounds(file, "", index)
    if bounds is None and isinstance(file, LocalFile) and (file.size or 0) > _LARGE_FRAME:
        bounds = _hop_large_frames(file)
    if bounds is None or len(bounds) - 1 < (file.records or 0):
        return None
    sizes = np.empty(len(bounds) - 1, np.uint32)
    np.subtract(bounds[1:], bounds[:-1], out=sizes, casting="unsafe")
    if int(sizes.max(initial=0)) > max_record_bytes + FRAMING_BYTES:
        return None
    if file.access == "local":  # It was not read through, so a few stored checksums stand for it.
        starts = bounds[_spot_checks(len(sizes)) + 1] - CHECKSUM_BYTES
        data = read_pieces(file, starts, CHECKSUM_BYTES)
        for number, start in enumerate(starts.tolist()):
            file.remember(start, data[number * CHECKSUM_BYTES : (number + 1) * CHECKSUM_BYTES])
    return FileMap(bounds[:-1], sizes)


def _hop_large_frames(file: LocalFile) -> Array | None:
    """The frames' bounds by reading headers alone; None if they are small or anything is wrong."""
    bounds, size = [0], file.size or 0
    with file.open() as stream:
        descriptor = stream.file.fileno()
        while bounds[-1] < size:
            length = valid_length(read_at(descriptor, HEADER_BYTES, bounds[-1]))
            if length is None or bounds[-1] < _LARGE_FRAME * (len(bounds) - 2):
                return None
            bounds.append(bounds[-1] + length + FRAMING_BYTES)
        file.require_unchanged(descriptor)
    count = len(bounds) - 1
    if not count or bounds[-1] != size or records_promised_past(file, count, bounds[-2], size):
        return None
    return np.array(bounds, np.int64)


def index_names(base_name: str) -> list[str]:
    """Our name for a file's index, and then those that other tools give it."""
    stem = os.path.splitext(base_name)[0]
    return [base_name + INDEX_SUFFIX, stem + INDEX_SUFFIX, stem + ".tfindex", stem + ".index"]


def _indexes_beside(file: File) -> Iterator[File]:
    # Each look at a remote folder is a request.
    names = index_names(file.base_name)[: None if file.access == "local" else 1]
    return filter(None, map(file.beside, dict.fromkeys(names)))


def format_lines(offsets: Offsets, sizes: Offsets) -> bytes:
    numbers = np.column_stack([offsets, sizes]).ravel().tolist()
    return b"%d %d\n" * len(offsets) % tuple(numbers)


def read_bounds(index: File) -> Offsets | None:
    """Where each frame starts and where the last ends; None if this is not a whole index."""
    bounds, rest, end = bytearray(), b"", 0
    with index.open() as stream:
        while (chunk := read_fully(stream, _CHUNK_BYTES)) or rest:
            text = rest + chunk
            cut = text.rfind(b"\n") + 1 if chunk else len(text)
            text, rest = text[:cut], text[cut:]
            if text.translate(None, b"0123456789 \t\r\n") or len(rest) > _LONGEST_LINE:
                return None
            if not text.strip():
                continue
            numbers = np.fromstring(text, np.int64, sep=" ")
            starts, sizes = numbers[::2], numbers[1::2]
            if len(starts) != len(sizes) or starts[0] != end or not _lie_end_to_end(starts, sizes):
                return None
            bounds += starts.tobytes()
            end = int(starts[-1] + sizes[-1])
    bounds += np.int64(end).tobytes()
    return np.frombuffer(bounds, np.int64)


def _lie_end_to_end(starts: Offsets, sizes: Offsets) -> bool:
    are_frames = FRAMING_BYTES <= sizes.min() <= sizes.max() < 2**32
    return bool(are_frames) and np.array_equal(starts[1:], starts[:-1] + sizes[:-1])


def indexed_bounds(file: File, compression: str, named: File | None = None) -> Offsets | None:
    """The bounds of an index that describes the file as it is now: the named one, or one beside it.

    Only the content counts. Times say nothing, since downloads and copies finish in any order.
    `compression` may be "auto".
    """
    for index in [named] if named else _indexes_beside(file):
        if (bounds := read_bounds(index)) is None or file.size is None:
            continue
        # Valid headers where the index says also show that the file is plain, without sniffing it.
        if compression in ("", "auto") and bounds[-1] == file.size and _headers_agree(file, bounds):
            return bounds
        # Other compressions have nothing to compare.
        is_gzip = compression_of(file, compression) == "gzip"
        if is_gzip and gzip_trailer_size(file) == bounds[-1] % 2**32:
            return bounds
    return None


def _spot_checks(count: int) -> Offsets:
    """The numbers of a few records, spread evenly over a file of `count`."""
    return np.linspace(0, count - 1, min(count, _SPOT_CHECKS), dtype=np.int64)


def _headers_agree(file: File, bounds: Offsets) -> bool:
    """Look at a few headers. Reading checks every other, so a wrong line gives no wrong record."""
    spots = _spot_checks(len(bounds) - 1)
    if file.access == "remote" and len(spots):
        # In the middle, where a frame's offset depends on the most others being right.
        spots = np.arange((len(bounds) - 1) // 2, len(bounds) - 1)[:_SPOT_CHECKS]
        first = int(bounds[spots[0]])
        spots = spots[bounds[spots] < first + _REMOTE_CHECK_BYTES]
        places = (bounds[spots] - first).tolist()
        data = file.read(first, places[-1] + HEADER_BYTES)
    else:
        places = list(range(0, len(spots) * HEADER_BYTES, HEADER_BYTES))
        data = read_pieces(file, bounds[spots], HEADER_BYTES)
    lengths = (bounds[spots + 1] - bounds[spots] - FRAMING_BYTES).tolist()
    return [valid_length(data, place) for place in places] == lengths


def read_pieces(file: File, starts: Offsets, size: int) -> bytes:
    """The `size` bytes at each start, end to end."""
    target = memoryview(bytearray(len(starts) * size))
    file.read_into(target, starts.tolist(), [size] * len(starts))
    return target.tobytes()


def index_ends(file: File) -> list[tuple[File, int]]:
    """Each index beside the file, and where it says that the last frame starts.

    A reader asks this at the end of each file. The answers for a remote file are remembered, so
    that the read-ahead can ask first.
    """
    return [(index, _last_offset(index)) for index in _indexes_beside(file)]


def records_promised_past(
    file: File, count: int, last_offset: int, end: int
) -> tuple[str, int] | None:
    """The name and the count of an index that agrees with the whole file and then goes on."""
    for index, listed in index_ends(file):
        # Another tool's name may belong to `train.tfrecord` as well as to `train.old`.
        may_be_its_own = count or index.base_name == file.base_name + INDEX_SUFFIX
        if not may_be_its_own or listed < end:
            continue
        bounds, last_frame = read_bounds(index), [last_offset, end] if count else [end]
        if bounds is not None and bounds[max(0, count - 1) : count + 1].tolist() == last_frame:
            return printable(index.base_name), len(bounds) - 1
    return None


def _last_offset(index: File) -> int:
    """Read from the last line alone, since nearly every index ends where its file does."""
    if index not in _last_offsets:
        size = min(index.size or 0, _LONGEST_LINE)
        words = index.read(index.size - size, size).split() if index.size else []
        _last_offsets[index] = int(words[-2]) if len(words) > 1 and words[-2].isdigit() else -1
    return _last_offsets[index]
