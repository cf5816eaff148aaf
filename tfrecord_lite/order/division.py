"""Dividing an epoch among ranks and workers.

A *position* is a place in the epoch's order, which is fixed before it is divided. A *step* is one
batch on every rank. Worker `w` of `n` makes its rank's batches for the steps `w`, `w + n`, and so
on, which is the order in which a DataLoader asks its workers.

Files that are read from start to end are laid end to end and cut into *streams*. A *group* is the
workers, of one rank or several, that share a stream: each reads all of it, and decodes only its own
batches. Its positions count from the start of the stream.

Saved states depend on everything here, including the constants.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ..schema.dtypes import Array
from ..schema.ragged import ranges

# Stands in for a number of records that nobody has had to count.
UNCOUNTED = 1 << 60
# Workers share a stream until each stream has this many files to mix.
_FILES_PER_STREAM = 4
# A shuffled bundle has at least this many files, and the bytes of a window.
_BUNDLE_BYTES = 64 << 20
_BUNDLE_FILES = 16


@dataclass(frozen=True)
class Schedule:
    """How the positions `start` to `total` of an epoch become each rank's batches.

    Each step takes `ranks * batch_size` consecutive positions, so progress is one number whatever
    the ranks were. What is left at the end is spread evenly over the ranks, as one short step. If
    that would leave a rank without a record, the last two steps share what is left, unless
    `may_share` is off, as it is for the rest of an epoch that release 0.1 began.
    """

    batch_size: int = 1
    ranks: int = 1
    drop_last: bool = False
    equal_steps: bool = False
    total: int = 0
    start: int = 0
    may_share: bool = True

    @property
    def step_size(self) -> int:
        return self.ranks * self.batch_size

    @property
    def available(self) -> int:
        return max(0, self.total - self.start)

    @cached_property
    def short_steps(self) -> list[list[int]]:
        """Each rank's batch size, or 0, in each of the steps that follow the full ones."""
        full_steps, rest = divmod(self.available, self.step_size)
        ranks = range(self.ranks)
        if self.drop_last:
            whole = 0 if self.equal_steps else rest // self.batch_size
            return [[self.batch_size * (rank < whole) for rank in ranks]] if whole else []
        if rest >= (self.ranks if self.equal_steps else 1):
            totals = [rest]
        elif rest and full_steps and self.batch_size > 1 and self.may_share:
            totals = [(self.step_size + rest + 1) // 2, (self.step_size + rest) // 2]
        else:
            totals = []
        return [[n // self.ranks + (rank < n % self.ranks) for rank in ranks] for n in totals]

    @property
    def full_steps(self) -> int:
        return self.available // self.step_size - (len(self.short_steps) == 2)

    @property
    def records(self) -> int:
        """The number of records that all ranks get together."""
        return self.full_steps * self.step_size + sum(map(sum, self.short_steps))

    def steps(self, rank: int) -> int:
        return self.full_steps + sum(sizes[rank] > 0 for sizes in self.short_steps)

    def position_after(self, steps: int) -> int:
        """Where to resume after this many steps. After the last, it may lie past the end."""
        if len(self.short_steps) == 2 and steps == self.full_steps + 1:
            return self.start + self.full_steps * self.step_size + sum(self.short_steps[0])
        return self.start + steps * self.step_size


class WorkerId(NamedTuple):
    worker: int
    rank: int


@dataclass(frozen=True)
class Group:
    """Workers that take their batches from one sequence of records, each in its turn.

    Attributes:
        members: In the order of their turns.
        workers: The number of workers of a rank, in this group or not.
    """

    schedule: Schedule
    members: list[WorkerId]
    workers: int = 1

    @property
    def records(self) -> int:
        """The number of records in all of the group's batches."""
        steps = self.schedule.full_steps
        full = sum(len(range(worker, steps, self.workers)) for worker, _ in self.members)
        return full * self.schedule.batch_size + sum(size for _, _, size in self.short_batches())

    def short_batches(self) -> Iterator[tuple[int, int, int]]:
        """The step, the rank and the size of each of its batches after the full steps."""
        for step, sizes in enumerate(self.schedule.short_steps, self.schedule.full_steps):
            for worker, rank in self.members:
                if worker == step % self.workers:
                    yield step, rank, sizes[rank]


@dataclass(frozen=True)
class Share:
    """The batches that one worker makes: those of its rank in these steps."""

    group: Group
    rank: int
    steps: range

    @property
    def batch_size(self) -> int:
        return self.group.schedule.batch_size

    @property
    def last_sizes(self) -> list[int]:
        """The sizes of its batches after the full steps."""
        short = self.group.short_batches()
        return [size for step, rank, size in short if rank == self.rank and step in self.steps]

    def locate(self, steps: range) -> tuple[Array, Array]:
        """The first position in the group's sequence, and the size, of some of these batches."""
        group, schedule = self.group, self.group.schedule
        turn = group.members.index(WorkerId(self.steps.start % group.workers, self.rank))
        rounds = np.arange(steps.start, steps.stop, steps.step) // group.workers
        starts = schedule.start + (rounds * len(group.members) + turn) * self.batch_size
        sizes, missing = np.full(len(steps), self.batch_size), 0
        if steps and steps[-1] >= schedule.full_steps:
            for step, rank, size in group.short_batches():
                if rank == self.rank and step in steps:
                    starts[steps.index(step)] -= missing
                    sizes[steps.index(step)] = size
                missing += self.batch_size - size
        return starts, sizes

    def positions(self, records_at_a_time: int) -> Iterator[Array]:
        """The positions of its records in rising order, in arrays of whole batches."""
        count = max(1, records_at_a_time // self.batch_size)
        for first in range(0, len(self.steps), count):
            starts, sizes = self.locate(self.steps[first : first + count])
            yield starts if self.batch_size == 1 else ranges(starts, sizes)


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


def ranges_between(order: list[int], counts: list[int], start: int, end: int) -> list[RecordRange]:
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


def bundles(
    files: list[int], sizes: Sequence[int], is_shuffled: bool, shuffle_buffer: int | None = None
) -> Iterator[list[int]]:
    """Cut a pass of an endless stream into *bundles*: runs of files that are mixed together.

    A reader that starts in the middle of the pass leaves out the bundles before that place, if it
    knows how many records they hold.
    """
    least_files, least_bytes = (_BUNDLE_FILES, _BUNDLE_BYTES) if is_shuffled else (1, 0)
    least_bytes *= 4 if shuffle_buffer else 1  # Such a window's bytes are not known.
    start, size, rest = 0, 0, sum(sizes[file] for file in files)
    for end, file in enumerate(files, 1):
        size, rest = size + sizes[file], rest - sizes[file]
        if min(size, rest) >= least_bytes and min(end - start, len(files) - end) >= least_files:
            yield files[start:end]
            start, size = end, 0
    yield files[start:]
