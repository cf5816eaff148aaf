"""An epoch's order and its division among ranks and workers, as pure functions of integers."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ..schema.dtypes import Array

# Readers of streamed files share a stream until each stream has this many files to mix.
# Saved states depend on it.
FILES_PER_STREAM = 4


class Purpose(IntEnum):
    """Keeps the random streams of one seed and epoch apart. Saved states depend on the numbers."""

    RECORDS = 0
    FILES = 1
    WINDOWS = 2
    MIX = 3


def generator(seed: int, purpose: Purpose, *counters: int) -> np.random.RandomState:
    """RandomState is the only generator whose streams NumPy keeps the same in every version."""
    words = [half for number in (seed, *counters) for half in divmod(number % 2**64, 2**32)]
    return np.random.RandomState([int(purpose), *words])


def permutation(count: int, random: np.random.RandomState) -> Array:
    order = np.arange(count, dtype=np.uint32 if count < 2**32 else np.int64)
    random.shuffle(order)
    return order


@dataclass(frozen=True)
class Deal:
    """How the positions `start` to `total` of an epoch become each rank's batches.

    Each step takes `ranks * batch_size` consecutive positions, so progress is one number whatever
    the ranks were. What is left at the end is spread evenly over the ranks, as one short step.
    """

    total: int
    start: int
    batch_size: int
    ranks: int
    drop_last: bool
    equal_steps: bool

    @property
    def step_size(self) -> int:
        return self.ranks * self.batch_size

    @property
    def full_steps(self) -> int:
        return max(0, self.total - self.start) // self.step_size

    def last_sizes(self) -> list[int]:
        """Each rank's batch size in the short step; 0 where it has none."""
        rest = max(0, self.total - self.start) % self.step_size
        if self.drop_last:
            whole = 0 if self.equal_steps else rest // self.batch_size
            return [self.batch_size * (rank < whole) for rank in range(self.ranks)]
        if self.equal_steps and rest < self.ranks:
            rest = 0
        return [rest // self.ranks + (rank < rest % self.ranks) for rank in range(self.ranks)]

    def steps(self, rank: int) -> int:
        return self.full_steps + (self.last_sizes()[rank] > 0)

    def batches(self, rank: int, steps: range) -> tuple[Array, Array]:
        """The first position and the size of the rank's batch in each of these steps."""
        numbers = np.arange(steps.start, steps.stop, steps.step)
        starts = self.start + (numbers * self.ranks + rank) * self.batch_size
        sizes = np.full(len(numbers), self.batch_size)
        if steps and steps[-1] == self.full_steps:
            last_sizes = self.last_sizes()
            starts[-1] += sum(last_sizes[:rank]) - rank * self.batch_size
            sizes[-1] = last_sizes[rank]
        return starts, sizes

    def batches_in_group(
        self, group: list[Lane], lane: Lane, steps: range, workers: int
    ) -> tuple[Array, Array]:
        """As `batches`, with positions counted in the stream that a group of lanes shares."""
        rounds = np.arange(steps.start, steps.stop, steps.step) // workers
        starts = (rounds * len(group) + group.index(lane)) * self.batch_size
        sizes = np.full(len(rounds), self.batch_size)
        if steps and steps[-1] == self.full_steps:
            last_sizes = self.last_sizes()
            earlier = [rank for worker, rank in group if worker == lane.worker and rank < lane.rank]
            starts[-1] -= sum(self.batch_size - last_sizes[rank] for rank in earlier)
            sizes[-1] = last_sizes[lane.rank]
        return starts, sizes

    def needs(self, group: list[Lane], workers: int) -> int:
        """The number of records in all batches of these lanes."""
        last_sizes, last_worker = self.last_sizes(), self.full_steps % workers
        full = sum(len(range(lane.worker, self.full_steps, workers)) for lane in group)
        last = sum(last_sizes[lane.rank] for lane in group if lane.worker == last_worker)
        return full * self.batch_size + last


class Lane(NamedTuple):
    """One worker of one rank. It makes the steps `worker`, `worker + workers`, and so on."""

    worker: int
    rank: int


def lane_groups(workers: int, ranks: int, files: int) -> list[list[Lane]]:
    """The lanes that share each stream, in the order in which they take their batches from it."""
    lanes = [Lane(worker, rank) for rank in range(ranks) for worker in range(workers)]
    count = max(1, min(len(lanes), files // FILES_PER_STREAM))
    return [
        sorted(lanes[len(lanes) * group // count : len(lanes) * (group + 1) // count])
        for group in range(count)
    ]


def group_bounds(needs: list[int], available: int, is_spread: bool) -> list[int]:
    """Where each group's stream starts among `available` records laid end to end.

    Records that no batch needs go to the last group, or are spread so that a shuffle picks them.
    """
    spare = available - sum(needs) if is_spread else 0
    starts = enumerate(accumulate(needs[:-1], initial=0))
    return [*(start + spare * group // len(needs) for group, start in starts), available]


class Segment(NamedTuple):
    """The records `first` to `end` of a file. With no end, all the rest."""

    file: int
    first: int = 0
    end: int | None = None


def segments(order: list[int], counts: list[int], start: int, end: int) -> list[Segment]:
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
            found.append(Segment(file, max(0, start - position), stop))
        position = after
    return found
