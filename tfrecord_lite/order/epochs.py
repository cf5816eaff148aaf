"""`EpochPlan`: the records of every epoch, and which worker of which rank takes each of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..schema.dtypes import Array
from . import division
from .division import UNCOUNTED, Group, RecordRange, Schedule, Share, WorkerId
from .records import MAX_SHUFFLED_RECORDS, RecordOrder
from .shuffling import file_order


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
        sizes: The number of records of each source, if they can be fetched by number.
        file_sizes: The bytes of each file, for streaming them.
        counts: The records of each streamed file, once something has needed them.
        is_one_stream: Whether all ranks read all streamed files, as those of `shard` do.

    `weights` and `lengths` are as in `RecordOrder`.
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

    def by_number(
        self, start: Start, worker: int, workers: int, at_a_time: int
    ) -> tuple[Share, Iterator[Array]]:
        """A worker's batches, and the numbers of their records."""
        schedule = self.schedule(start)
        everyone = Group(schedule, [WorkerId(0, rank) for rank in range(schedule.ranks)])
        share = Share(everyone, self.rank, range(worker, schedule.steps(self.rank), workers))
        order = RecordOrder(
            self.sizes or (),
            self.seed,
            self.weights,
            self.lengths,
            schedule.batch_size,
            joins_passes=self.is_endless,
            max_shuffled=UNCOUNTED if start.is_old else MAX_SHUFFLED_RECORDS,
        )
        first, _ = self.stretch(start)
        return share, (order.records_at(first + some) for some in share.positions(at_a_time))

    def groups(self, schedule: Schedule, workers: int) -> list[Group]:
        files = 1 if self.is_one_stream else len(self.file_sizes)
        return division.worker_groups(schedule, workers, files)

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
        own, groups = WorkerId((step + worker) % workers, self.rank), self.groups(schedule, workers)
        number, group = next(each for each in enumerate(groups) if own in each[1].members)
        share = Share(group, self.rank, range(step + worker, schedule.steps(self.rank), workers))
        is_limited = self.limit is not None or self.steps_per_epoch is not None
        is_first = own == next(member for member in group.members if member.rank == self.rank)
        end = (group.records if is_limited else UNCOUNTED) if is_first else None
        if self.steps_per_epoch is not None:
            files = division.deal_files(self.file_sizes, len(groups))[number]
            before = replace(schedule, total=step * schedule.step_size)
            first = replace(group, schedule=before).records
            return share, StreamPlan(list(map(RecordRange, files)), number, first, end, None)
        files = file_order(list(range(len(self.file_sizes))), self.seed, start.epoch)
        if self.counts is None:  # There is one group.
            return share, StreamPlan(list(map(RecordRange, files)), number, 0, end, None)
        needs = [each.records for each in groups]
        bounds = division.stream_bounds(needs, sum(self.counts), self.seed is not None)
        ranges = division.record_ranges(files, self.counts, bounds[number], bounds[number + 1])
        return share, StreamPlan(ranges, number, 0, end, bounds[number + 1] - bounds[number])
