"""Dividing files that are read from start to end among ranks and workers.

Such files are laid end to end and cut into *streams*. A *group* is the workers, of one rank or
several, that share a stream: each reads all of it, and decodes only its own batches. Positions here
are counted from the start of the stream.

Saved states depend on everything here, including the constants.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from .division import Group, Schedule, WorkerId

# Workers share a stream until each stream has this many files to mix.
_FILES_PER_STREAM = 4
# A bundle has at least this many bytes, and if it is shuffled at least this many files.
_BUNDLE_BYTES = 256 << 20
_BUNDLE_FILES = 16


class RecordRange(NamedTuple):
    """The records `first` to `end` of a file. With no end, all the rest."""

    file: int
    first: int = 0
    end: int | None = None


def worker_groups(schedule: Schedule, workers: int, files: int) -> list[Group]:
    """The workers that share each stream."""
    ids = [WorkerId(worker, rank) for rank in range(schedule.ranks) for worker in range(workers)]
    streams = max(1, min(len(ids), files // _FILES_PER_STREAM))
    bounds = [len(ids) * number // streams for number in range(streams + 1)]
    return [
        Group(schedule, sorted(ids[bounds[n] : bounds[n + 1]]), workers) for n in range(streams)
    ]


def stream_bounds(needs: list[int], available: int, is_spread: bool) -> list[int]:
    """Where each stream starts among `available` records laid end to end, and where the last ends.

    Records that no batch needs go to the last stream, or are spread so that a shuffle picks them.
    """
    spare = available - sum(needs) if is_spread else 0
    starts = enumerate(accumulate(needs[:-1], initial=0))
    return [*(start + spare * group // len(needs) for group, start in starts), available]


def record_ranges(order: list[int], counts: list[int], start: int, end: int) -> list[RecordRange]:
    """The parts of files that make up positions `start` to `end` when laid out in this order."""
    found, position, total = [], 0, sum(counts)
    for file in order:
        after = position + counts[file]
        overlaps = max(start, position) < min(end, after)
        # An empty file is read too, so that it is noticed if it should not be empty.
        is_empty_inside = position == after and (
            start <= position < end or position == end == total
        )
        if overlaps or is_empty_inside:
            stop = None if after <= end else end - position
            found.append(RecordRange(file, max(0, start - position), stop))
        position = after
    return found


def deal_files(sizes: Sequence[int], streams: int) -> list[list[int]]:
    """The files of each endless stream. Streams of like size go round equally often."""
    dealt: list[list[int]] = [[] for _ in range(streams)]
    totals = [(0, stream) for stream in range(streams)]
    for file in sorted(range(len(sizes)), key=lambda file: -sizes[file]):
        total, stream = totals[0]
        dealt[stream].append(file)
        heapq.heapreplace(totals, (total + max(1, sizes[file]), stream))
    return list(map(sorted, dealt))


def bundles(files: list[int], sizes: Sequence[int], is_shuffled: bool) -> Iterator[list[int]]:
    """Cut a pass of an endless stream into *bundles*: runs of files that are mixed together.

    A reader that starts in the middle of the pass leaves out the bundles before that place, if it
    knows how many records they hold.
    """
    least_files = _BUNDLE_FILES if is_shuffled else 1
    start, size, rest = 0, 0, sum(sizes[file] for file in files)
    for end, file in enumerate(files, 1):
        size, rest = size + sizes[file], rest - sizes[file]
        if min(size, rest) >= _BUNDLE_BYTES and min(end - start, len(files) - end) >= least_files:
            yield files[start:end]
            start, size = end, 0
    yield files[start:]
