"""Reading many byte ranges of many files into one buffer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from ..codec.wire.spans import Bytes, Offsets, Spans, new_buffer
from ..schema.splits import lengths_of, splits_of
from .files import File
from .local import LocalFile
from .parallel import REQUESTS, ordered_map

# Probing the page cache takes as long as a few small reads, so it is done only for many ranges.
_MANY_RANGES, _PROBES = 16, 4


def read_spans(files: Sequence[File], file_numbers: Offsets, spans: Spans) -> tuple[Bytes, Offsets]:
    """Read span `i` from `files[file_numbers[i]]`. Give them sorted by file and then by start.

    Returns a buffer that holds them end to end, and where each starts in it.
    """
    splits = splits_of(spans.lengths)
    buffer = new_buffer(int(splits[-1]))
    # Neighbouring spans are read in one call.
    is_new_file = np.diff(file_numbers, prepend=-1) != 0
    is_first = is_new_file.copy()
    is_first[1:] |= spans.starts[1:] != spans.ends[:-1]
    firsts = is_first.nonzero()[0]
    run_splits = np.append(splits[firsts], splits[-1])
    starts, lengths = spans.starts[firsts].tolist(), lengths_of(run_splits).tolist()
    file_runs = np.append(is_new_file[firsts].nonzero()[0], len(firsts))
    is_cold = len(firsts) >= _MANY_RANGES and any_uncached(files, file_numbers, spans)
    view, places = buffer.data, pairwise(run_splits[file_runs].tolist())
    reads, requests = list[Callable[[], None]](), list[Callable[[], None]]()
    for number, (first, end), (low, high) in zip(
        file_numbers[is_new_file].tolist(), pairwise(file_runs.tolist()), places, strict=True
    ):
        file, ranges = files[number], (starts[first:end], lengths[first:end])
        if is_cold and isinstance(file, LocalFile):
            file.prefetch(*ranges)  # One read at a time would leave the disk idle between them.
        read = partial(file.read_into, view[low:high], *ranges)
        (requests if file.access == "remote" else reads).append(read)
    for local_read in reads:
        local_read()
    if requests:
        list(ordered_map(lambda request: request(), requests, REQUESTS, ahead=len(requests)))
    return buffer, splits[:-1]


def any_uncached(files: Sequence[File], file_numbers: Offsets, spans: Spans) -> bool:
    """Judged by a few spans. Their middles are probed, since mapping has read their headers."""
    rows = slice(None, None, -(-len(spans) // _PROBES))
    middles = spans.starts[rows] + spans.lengths[rows] // 2
    probes = zip([files[n] for n in file_numbers[rows].tolist()], middles.tolist(), strict=True)
    return any(isinstance(file, LocalFile) and file.is_uncached(at) for file, at in probes)
