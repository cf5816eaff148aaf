"""`EpochPlan`: the records of every epoch, and which worker of which rank takes each of them.

The data is one endless sequence of *passes*, each of which goes once through all records of a
source. A mixture's sources take turns, each with passes of its own. A plain epoch is one pass, and
any other is the sequence's next stretch.

A *position* is a place in that order, which is fixed before it is divided. A *step* is one batch on
every rank. Worker `w` of `n` makes its rank's batches for the steps `w`, `w + n`, and so on, which
is the order in which a DataLoader asks its workers.

Files that are read from start to end are laid end to end and cut into *streams*. A *group* is the
workers, of one rank or several, that share a stream: each reads all of it, and decodes only its own
batches. Its positions count from the start of the stream.

Seeds keep their orders in every release, and saved states depend on that. Nothing here may change
what it returns, nor may the constants.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ..schema.dtypes import Array
from ..schema.ragged import ranges, row_ids, splits_of
from .shuffling import (
    ComputedPermutation,
    Purpose,
    file_order,
    generator,
    number_dtype,
    permutation,
)

# Stands in for a number of records that nobody has had to count.
UNCOUNTED = 1 << 60
# Workers share a stream until each stream has this many files to mix.
_FILES_PER_STREAM = 4
# A shuffled bundle has at least this many files, and the bytes of a window.
_BUNDLE_BYTES = 64 << 20
_BUNDLE_FILES = 16
# A mixture's sources are put in order for about this many turns at a time.
_TURNS_PER_CHUNK = 1 << 14
# Records are sorted by length in pools of at least this many batches. Evenly spread lengths then
# waste a fiftieth on padding, and a record still has other neighbours in each epoch.
_BATCHES_PER_POOL = 50
# A larger source is not shuffled in memory, which would delay each pass in every worker.
MAX_SHUFFLED_RECORDS = 10_000_000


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

    @cached_property
    def full_steps(self) -> int:
        return self.available // self.step_size - (len(self.short_steps) == 2)

    @property
    def records(self) -> int:
        """The number of records that all ranks get together."""
        return self.full_steps * self.step_size + sum(map(sum, self.short_steps))

    def steps(self, rank: int) -> int:
        return self.full_steps + sum(sizes[rank] > 0 for sizes in self.short_steps)

    def records_in(self, rank: int, steps: range) -> int:
        """The number of records that one rank gets in these steps."""
        full = range(steps.start, min(steps.stop, self.full_steps), steps.step)
        short = enumerate(self.short_steps, self.full_steps)
        return len(full) * self.batch_size + sum(sizes[rank] for n, sizes in short if n in steps)

    def position_after(self, steps: int) -> int:
        """Where to resume after this many steps. After the last, it may lie past the end."""
        if len(self.short_steps) == 2 and steps == self.full_steps + 1:
            return self.start + self.full_steps * self.step_size + sum(self.short_steps[0])
        return self.start + steps * self.step_size


@dataclass(frozen=True)
class Share:
    """The batches that one worker makes: those of its rank in these steps.

    Attributes:
        group: The worker and rank of all who take their batches from the same sequence of records.
            They do so step by step, and within a step rank by rank.
    """

    schedule: Schedule
    group: list[tuple[int, int]]
    rank: int
    steps: range

    @property
    def full_steps(self) -> range:
        return range(self.steps.start, self.schedule.full_steps, self.steps.step)

    @property
    def last_sizes(self) -> list[int]:
        """The sizes of its batches after the full steps."""
        short, full = self.schedule.short_steps, self.schedule.full_steps
        return [short[step - full][self.rank] for step in self.steps[len(self.full_steps) :]]

    def position(self, step: int = UNCOUNTED, rank: int = 0) -> int:
        """Where a batch begins in the group's sequence. By default, where the last one ends."""
        return self.schedule.start + sum(
            self.schedule.records_in(other, range(worker, step + (other < rank), self.steps.step))
            for worker, other in self.group
        )

    def positions(self, records_at_a_time: int) -> Iterator[Array]:
        """The positions of its records in rising order, in arrays of whole batches."""
        size, full = self.schedule.batch_size, len(self.full_steps)
        first, stride = self.position(self.steps.start, self.rank), size * len(self.group)
        count = max(1, records_at_a_time // size)
        for done in range(0, full, count):
            starts = first + stride * np.arange(done, min(done + count, full))
            yield (starts[:, None] + np.arange(size)).ravel()
        for step, size in zip(self.steps[full:], self.last_sizes, strict=True):
            yield self.position(step, self.rank) + np.arange(size)


class Start(NamedTuple):
    """Where a reader begins. All but the first two matter only after a state has been loaded.

    Attributes:
        stretch: The part of the endless sequence that the epoch takes. Earlier epochs may have had
            another size, on other ranks, so it does not always follow from the epoch's number.
        is_old: Whether release 0.1 began the epoch, which then ends by its rules.
        is_streamed: Whether the epoch was begun as a stream, and so has to end as one.
    """

    epoch: int = 0
    position: int = 0
    stretch: tuple[int, int] | None = None
    is_old: bool = False
    is_streamed: bool = False


class RecordRange(NamedTuple):
    """The records `first` to `end` of a file. With no end, all the rest."""

    file: int
    first: int = 0
    end: int | None = None


class StreamPlan(NamedTuple):
    """What one worker reads of streamed files.

    Attributes:
        ranges: The parts of files that its stream consists of.
        number: Which stream it is. Each is shuffled differently.
        first: With `steps_per_epoch`, the position from which the worker needs the endless stream.
        end: How far it reads, even past its last record, so as to find any damage. All workers of
            a group come upon that, so for all but the first of each rank this is None.
        size: The number of records that the stream should hold, if the files were counted.
    """

    ranges: list[RecordRange]
    number: int
    first: int
    end: int | None
    size: int | None


@dataclass
class EpochPlan:
    """One rank's view. An order depends on nothing else than this and a `Start`.

    Attributes:
        division: How the ranks share any number of records.
        seed: None to keep the order of the files.
        sizes: The number of records of each source, if they can be fetched by number. They are
            numbered one source after another.
        weights: Each source's share of the positions, summing to 1, if it is a mixture.
        lengths: For each source, the length of each record, if batches are grouped by length.
        file_sizes: The bytes of each file, for streaming them.
        counts: The records of each streamed file, once something has needed them.
        is_one_stream: Whether all ranks read all streamed files, as those of `shard` do.
    """

    division: Schedule
    rank: int = 0
    seed: int | None = None
    limit: int | None = None
    steps_per_epoch: int | None = None
    sizes: Sequence[int] | None = None
    weights: list[float] | None = None
    lengths: Sequence[Array] | None = None
    file_sizes: Sequence[int] = ()
    counts: list[int] | None = None
    is_one_stream: bool = False

    @property
    def is_endless(self) -> bool:
        """Whether an epoch is the next stretch of the endless sequence, and not one pass."""
        return self.steps_per_epoch is not None or self.weights is not None

    def is_streamed(self, start: Start) -> bool:
        return self.sizes is None or start.is_streamed

    def is_uncounted(self, start: Start) -> bool:
        """Whether the length of the epoch is not known yet."""
        return self.is_streamed(start) and self.counts is None and self.steps_per_epoch is None

    def schedule(self, start: Start = Start()) -> Schedule:  # noqa: B008
        """The steps from the start to the end of its epoch."""
        if self.steps_per_epoch is not None:
            total = self.steps_per_epoch * self.division.step_size
        elif self.is_streamed(start):
            total = UNCOUNTED if self.counts is None else sum(self.counts)
        else:
            total = sum(self.sizes or ())
            if self.weights and self.lengths and not (start.is_old or self.division.drop_last):
                total += -total % self.division.batch_size  # The next epoch starts a new group.
        if self.limit is not None:
            total = min(total, self.limit)
        return replace(self.division, total=total, start=start.position, may_share=not start.is_old)

    def stretch(self, start: Start) -> tuple[int, int]:
        """Where the epoch begins and ends in the endless sequence."""
        size = self.schedule().records if self.is_endless else sum(self.sizes or ())
        if self.limit is not None and self.seed is None:  # The same first records each time.
            return 0, size
        return start.stretch or (start.epoch * size, (start.epoch + 1) * size)

    def start_of(self, epoch: int, known: Start) -> Start:
        """The beginning of an epoch, for a reader that has been at `known`."""
        if known.stretch is None or epoch < known.epoch:
            return Start(epoch)
        size, (first, end) = self.schedule().records, known.stretch
        if epoch > known.epoch:
            first = end + (epoch - known.epoch - 1) * size
        return Start(epoch, 0, (first, first + size))

    def require_no_loss(self, start: Start) -> None:
        """Refuse to leave out the same records of every epoch, as an evaluation would."""
        schedule = self.schedule(start)
        lost = schedule.available - schedule.records
        is_chosen = schedule.drop_last or self.is_endless or start.is_old
        if lost and self.seed is None and not (is_chosen or self.is_uncounted(start)):
            raise ValueError(
                f"{schedule.ranks} ranks cannot take equal steps over {schedule.available:,} "
                f"records in batches of {schedule.batch_size}: the last {lost} would never be "
                "read. Pass equal_steps=False to read every record, or drop_last=True."
            )

    def groups(self, workers: int, is_streamed: bool = True) -> list[list[tuple[int, int]]]:
        """The worker and rank of those who share each stream. Records by number are one stream."""
        ids = [(worker, rank) for rank in range(self.division.ranks) for worker in range(workers)]
        files = len(self.file_sizes) if is_streamed and not self.is_one_stream else 1
        streams = max(1, min(len(ids), files // _FILES_PER_STREAM))
        bounds = [len(ids) * number // streams for number in range(streams + 1)]
        return [ids[first:end] for first, end in pairwise(bounds)]

    def by_number(
        self, start: Start, worker: int, workers: int, at_a_time: int
    ) -> tuple[Share, Iterator[Array]]:
        """A worker's batches, and the numbers of their records."""
        schedule, (everyone,) = self.schedule(start), self.groups(workers, is_streamed=False)
        steps = range(worker, schedule.steps(self.rank), workers)
        share = Share(schedule, everyone, self.rank, steps)
        order, (first, _) = _RecordOrder(self, start), self.stretch(start)
        return share, (order.records_at(first + some) for some in share.positions(at_a_time))

    def streamed(self, start: Start, worker: int, workers: int) -> tuple[Share, StreamPlan]:
        """A worker's batches, and the stream that they are taken from."""
        # Positions count from the start of the stream, also when resuming.
        schedule = self.schedule(start._replace(position=0))
        step = -(-start.position // schedule.step_size)
        if self.steps_per_epoch is not None:
            earlier = -(-self.stretch(start)[0] // schedule.step_size)
            schedule = replace(schedule, total=schedule.total + earlier * schedule.step_size)
            step += earlier
        # A DataLoader asks its first worker first, so that one takes the place of whichever worker
        # has the next step.
        own, groups = (step + worker) % workers, self.groups(workers)
        number = next(n for n, group in enumerate(groups) if (own, self.rank) in group)
        steps = range(step + worker, schedule.steps(self.rank), workers)
        share = Share(schedule, groups[number], self.rank, steps)
        is_limited = self.limit is not None or self.steps_per_epoch is not None
        is_first = (own - 1, self.rank) not in share.group
        end = (share.position() if is_limited else UNCOUNTED) if is_first else None
        if self.steps_per_epoch is not None:
            parts = list(map(RecordRange, deal_files(self.file_sizes, len(groups))[number]))
            return share, StreamPlan(parts, number, share.position(step), end, None)
        files = file_order(list(range(len(self.file_sizes))), self.seed, start.epoch)
        if self.counts is None:  # There is one group.
            return share, StreamPlan(list(map(RecordRange, files)), number, 0, end, None)
        needs = [replace(share, group=group).position() for group in groups]
        bounds = stream_bounds(needs, sum(self.counts), self.seed is not None)
        parts = ranges_between(files, self.counts, bounds[number], bounds[number + 1])
        return share, StreamPlan(parts, number, 0, end, bounds[number + 1] - bounds[number])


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


class _RecordOrder:
    """The record at each position of the endless sequence. With no seed, nothing is random."""

    def __init__(self, plan: EpochPlan, start: Start) -> None:
        self._plan, self._sizes, self._batch_size = plan, plan.sizes or (), plan.division.batch_size
        self._max_shuffled = UNCOUNTED if start.is_old else MAX_SHUFFLED_RECORDS
        self._first_numbers = splits_of(np.array(self._sizes))
        # For each source, its latest pass and the order of that pass.
        self._passes: dict[int, tuple[int, Array | ComputedPermutation]] = {}

    def records_at(self, positions: Array) -> Array:
        """The record number at each of these rising positions."""
        if self._plan.weights is None:
            return self._draw(0, positions)
        # Sources differ in their lengths, so to group by length they take turns by whole batches.
        turn_size = 1 if self._plan.lengths is None else self._batch_size
        turns, within_turn = np.divmod(positions, turn_size)
        sources, own_turns = self._take_turns(turns, np.array(self._plan.weights))
        draws, numbers = own_turns * turn_size + within_turn, self._first_numbers[sources]
        for source in np.bincount(sources).nonzero()[0].tolist():
            places = (sources == source).nonzero()[0]
            numbers[places] += self._draw(source, draws[places])
        return numbers

    def _draw(self, source: int, draws: Array) -> Array:
        """The source's own number of the record at these rising places in its passes."""
        size = self._sizes[source]
        if self._plan.seed is None and self._plan.lengths is None:
            return draws % size
        numbers = []
        while len(draws):
            pass_number = int(draws[0]) // size
            count = draws.searchsorted((pass_number + 1) * size)
            numbers.append(self._pass(source, pass_number)[draws[:count] - pass_number * size])
            draws = draws[count:]
        return np.concatenate(numbers)

    def _pass(self, source: int, number: int) -> Array | ComputedPermutation:
        if self._passes.get(source, (None,))[0] != number:
            self._passes.pop(source, None)  # Freed before its successor is made.
            self._passes[source] = number, self._new_pass(source, number)
        return self._passes[source][1]

    def _new_pass(self, source: int, number: int) -> Array | ComputedPermutation:
        size = self._sizes[source]
        if self._plan.weights is None:
            random = self._random(Purpose.RECORDS, number)
        else:
            random = self._random(Purpose.PASSES, source, number)
        if random and self._plan.lengths is None and size > self._max_shuffled:
            return ComputedPermutation(size, random)
        order = permutation(size, random) if random else np.arange(size, dtype=number_dtype(size))
        if self._plan.lengths is not None:
            lead = min(size, -number * size % self._batch_size) if self._plan.is_endless else 0
            _group_by_length(order, self._plan.lengths[source], self._batch_size, lead, random)
        return order

    def _take_turns(self, turns: Array, weights: Array) -> tuple[Array, Array]:
        """The source that has each of these rising turns, and how many turns it has had before."""
        found = []
        while len(turns):
            # Rounding may move a chunk's start by a few turns either way.
            chunk = int(turns[0]) // _TURNS_PER_CHUNK + 1
            while (start := int(_turns_before(chunk, weights).sum())) > turns[0]:
                chunk -= 1
            sources, own_turns = self._chunk(chunk, weights)
            count = turns.searchsorted(start + len(sources))
            places, turns = turns[:count] - start, turns[count:]
            found.append((sources[places], own_turns[places]))
        all_sources, all_own_turns = map(np.concatenate, zip(*found, strict=True))
        return all_sources, all_own_turns

    def _chunk(self, chunk: int, weights: Array) -> tuple[Array, Array]:
        """A source's turn `j` comes at a random time between `j / weight` and `(j + 1) / weight`.

        That holds its share to within a few turns everywhere. With fixed times, equal weights would
        alternate, and one rank could get one source alone.
        """
        first, end = _turns_before(chunk, weights), _turns_before(chunk + 1, weights)
        sources, own_turns = row_ids(end - first), ranges(first, end - first)
        random = self._random(Purpose.TURNS, chunk)
        delays = random.random_sample(len(sources)) if random else 0.5
        order = np.argsort((own_turns + delays) / weights[sources], kind="stable")
        return sources[order], own_turns[order]

    def _random(self, purpose: Purpose, *counters: int) -> np.random.RandomState | None:
        return None if self._plan.seed is None else generator(self._plan.seed, purpose, *counters)


def _turns_before(chunk: int, weights: Array) -> Array:
    """The number of turns that each source has had when the chunk begins."""
    return np.rint(chunk * _TURNS_PER_CHUNK * weights).astype(np.int64)


def _group_by_length(
    order: Array, lengths: Array, batch_size: int, lead: int, random: np.random.RandomState | None
) -> None:
    """Rearrange a pass in place, so that each batch holds records of like length.

    The first `lead` records finish the last batch of the pass before. Whole batches follow, and
    then the `rest`, which begins a batch.
    """
    batches, rest = divmod(len(order) - lead, batch_size)
    pools = max(1, batches // _BATCHES_PER_POOL)
    inner_bounds = lead + np.arange(1, pools) * batches // pools * batch_size
    for start, end in pairwise([0, *inner_bounds.tolist(), len(order)]):
        pool = order[start:end]
        pool[:] = pool[np.argsort(lengths[pool], kind="stable")]
    if random is None:
        return
    # Take the lead and the rest from random places in their pools. Otherwise the rest would be
    # the longest records, and `drop_last` would drop the same ones in every epoch.
    before, after = random.randint(batches // pools + 1, size=2, dtype=np.int64) * batch_size
    head, tail = order[: lead + before], order[len(order) - rest - after :]
    head[:] = np.roll(head, lead)
    tail[:] = np.roll(tail, -rest)
    whole = order[lead : len(order) - rest].reshape(batches, batch_size)
    whole[:] = whole[permutation(batches, random)]
