"""Reading and checking the frames that lie at known places in files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..codec.wire import frames
from ..codec.wire.frames import FRAMING_BYTES, HEADER_BYTES
from ..codec.wire.spans import Spans, windows
from ..errors import CorruptRecordError
from ..schema.dtypes import Array
from ..storage.files import SourceFile
from ..storage.ranges import read_spans
from .blocks import Block, Event, in_order


class Origins(NamedTuple):
    """For each of some records: which of the files holds it, its number there, and its offset."""

    files: Array
    numbers: Array
    offsets: Array


def read_frames_at(
    files: Sequence[SourceFile],
    names: Sequence[str],
    origins: Origins,
    sizes: Array,
    checksums: bool,
) -> Iterator[Event]:
    """The records in the order given. An error stands in place of each damaged one."""
    # By file and then by offset. One key sorts several times faster than `lexsort` does two.
    order = np.argsort(origins.files * (origins.offsets.max(initial=0) + 1) + origins.offsets)
    origins, sizes = Origins(*(column[order] for column in origins)), sizes[order]
    buffer, starts = read_spans(files, origins.files, Spans(origins.offsets, sizes))
    block = Block(buffer, Spans(starts + HEADER_BYTES, sizes - FRAMING_BYTES), names, *origins)
    rows = np.empty_like(order)
    rows[order] = np.arange(len(order))
    errors = {int(order[row]): _error_at(block, row) for row in _damaged_rows(block, checksums)}
    return in_order(block, rows, errors)


def _damaged_rows(block: Block, checksums: bool) -> list[int]:
    if not checksums:
        claimed = windows(block.buffer, "<i8")[block.payloads.starts - HEADER_BYTES]
        return (claimed != block.payloads.lengths).nonzero()[0].tolist()
    damaged: list[int] = []
    row = frames.count_valid_frames(block.buffer, block.payloads)
    while row < len(block):
        damaged.append(row)
        row += 1 + frames.count_valid_frames(block.buffer, block.payloads[row + 1 :])
    return damaged


def _error_at(block: Block, row: int) -> CorruptRecordError:
    view, header = block.buffer.data, int(block.payloads.starts[row]) - HEADER_BYTES
    length = int(block.payloads.lengths[row])
    kind, problem = "payload", "the checksum of the payload is wrong, so it is damaged."
    if not frames.is_valid_header(view, header) or frames.claimed_length(view, header) != length:
        kind = "header"
        problem = (
            "the header is damaged, or the file has changed since it was opened or indexed. "
            "If it has an index, remove or rebuild that."
        )
    error = block.locate(CorruptRecordError(problem), row)
    error.kind, error.size = kind, length + FRAMING_BYTES
    return error
