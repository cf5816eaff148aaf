"""Finding where a file's frames lie: from its index, from its headers, or by reading it through."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ..codec.wire import frames
from ..codec.wire.frames import CHECKSUM_BYTES, FRAMING_BYTES, HEADER_BYTES
from ..errors import CorruptRecordError
from ..schema.dtypes import Array
from ..storage.files import File
from ..storage.local import LocalFile, read_at
from .blocks import Block
from .frame_reader import Framing, OnDamage, frames_of, walk_frames
from .index import indexes_beside, read_pieces, records_promised_past, spot_checks, valid_bounds

# Past this frame size, reading only the headers beats reading the file through.
_LARGE_FRAME = 1 << 15
# A map keeps each frame's size in 32 bits.
_LONGEST_PAYLOAD = 2**32 - 1 - FRAMING_BYTES


class FileMap(NamedTuple):
    """One file's frames. `numbers` is None unless damage has left gaps in their numbering."""

    offsets: Array
    sizes: Array
    numbers: Array | None = None


def for_mapping(framing: Framing) -> Framing:
    """Payloads are checked ahead of reading only where the damaged ones are to be left out."""
    return replace(framing, checks_payloads=framing.recovers and framing.checks_payloads)


def map_file(file: File, framing: Framing, on_damage: OnDamage) -> FileMap:
    """A plain file's map. Payloads are read only if `framing` asks for them to be checked."""
    framing = replace(framing, compression="")
    return map_without_reading(file, framing) or map_by_reading(file, framing, on_damage)


def map_without_reading(file: File, framing: Framing, index: File | None = None) -> FileMap | None:
    """A plain file's map from an index or its headers. If anything is wrong, reading tells what."""
    if framing.checks_payloads:
        return None
    indexes = [index] if index else indexes_beside(file)
    bounds = next((b for each in indexes if (b := valid_bounds(file, each, "")) is not None), None)
    if bounds is None and isinstance(file, LocalFile):
        bounds = _hop_large_frames(file)
    if bounds is None or len(bounds) - 1 < (file.records or 0):
        return None
    sizes = np.empty(len(bounds) - 1, np.uint32)
    np.subtract(bounds[1:], bounds[:-1], out=sizes, casting="unsafe")
    if int(sizes.max(initial=0)) > framing.max_record_bytes + FRAMING_BYTES:
        return None
    if file.access == "local":  # It was not read through, so a few stored checksums stand for it.
        starts = bounds[spot_checks(len(sizes)) + 1] - CHECKSUM_BYTES
        data = read_pieces(file, starts, CHECKSUM_BYTES)
        for number, start in enumerate(starts.tolist()):
            file.remember(start, data[number * CHECKSUM_BYTES : (number + 1) * CHECKSUM_BYTES])
    return FileMap(bounds[:-1], sizes)


def map_by_reading(
    file: File,
    framing: Framing,
    on_damage: OnDamage,
    on_block: Callable[[Block], object] = lambda block: None,
) -> FileMap:
    """Map a file by reading it through. `on_block` is given its valid frames on the way."""
    offsets, sizes, gaps = GrowingArray(np.int64), GrowingArray(np.uint32), []

    def note(error: CorruptRecordError) -> None:
        gaps.append(error.record or 0)
        on_damage(error)

    framing = replace(framing, max_record_bytes=min(framing.max_record_bytes, _LONGEST_PAYLOAD))
    for block in walk_frames(file, framing, note):
        offsets.extend(block.offsets)
        sizes.extend(block.frame_sizes)
        if not framing.compression:
            file.remember(int(block.offsets[0]), frames_of(block))
        on_block(block)
    count = len(sizes.array()) + len(gaps)
    numbers = np.delete(np.arange(count, dtype=np.uint32), gaps) if gaps else None
    return FileMap(offsets.array(), sizes.array(), numbers)


class GrowingArray:
    """An array that grows in place. Joining a list of parts would hold everything twice."""

    def __init__(self, dtype: DTypeLike) -> None:
        # The first part is copied only once there is a second.
        self._first, self._bytes = np.empty(0, dtype), bytearray()

    def extend(self, values: Array) -> None:
        values = np.ascontiguousarray(values, self._first.dtype)
        if not (len(self._first) or self._bytes):
            self._first = values
        else:
            self._bytes += self._first.data
            self._bytes += values.data
            self._first = np.empty(0, values.dtype)

    def array(self) -> Array:
        return np.frombuffer(self._bytes, self._first.dtype) if self._bytes else self._first


def _hop_large_frames(file: LocalFile) -> Array | None:
    """The frames' bounds by reading headers alone; None if they are small or anything is wrong."""
    bounds, size = [0], file.size or 0
    with file.open() as stream:
        descriptor = stream.file.fileno()
        while bounds[-1] < size:
            length = frames.valid_length(read_at(descriptor, HEADER_BYTES, bounds[-1]))
            if length is None or bounds[-1] < _LARGE_FRAME * (len(bounds) - 2):
                return None
            bounds.append(bounds[-1] + length + FRAMING_BYTES)
        file.require_unchanged(descriptor)
    count = len(bounds) - 1
    if not count or bounds[-1] != size or records_promised_past(file, count, bounds[-2], size):
        return None
    return np.array(bounds, np.int64)
