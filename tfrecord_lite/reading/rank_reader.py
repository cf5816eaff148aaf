"""One rank's batches of an epoch, for any one of its workers. It knows nothing of PyTorch."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..codec.decode.decoder import Decoded, concatenate
from ..errors import CorruptRecordError
from ..order.division import UNCOUNTED, Schedule, WorkerBatches, every_nth
from ..order.records import EpochOrder
from ..order.state import ORDER_OPTIONS, describe_order
from ..order.streams import StreamDivision, WorkerId, worker_groups
from ..records.block_size import BlockSizer
from ..records.blocks import BlockCursor, Event
from ..records.cache import Cache
from ..records.decoding import decode_events
from ..records.opening import count_files
from ..records.stream import stream
from ..storage.files import State
from .batching import Batcher
from .epochs import read_indexed, read_streamed
from .loader_source import IndexedSources, LoaderSource, source_from_state
from .options import Settings

# Fewer than other readers take at a time, so that a worker's batches arrive early and evenly.
_MAX_BLOCK_RECORDS = 8192
# A batch with no valid record is filled from the first this many. Saved states depend on it.
_SUBSTITUTE_RECORDS = 64


class BatchGroup(NamedTuple):
    """Consecutive batches of one worker as runs (see `batching`), and the records just skipped."""

    runs: list[Decoded]
    skipped: list[CorruptRecordError]


class RankReader:
    """Plans, fetches, decodes and batches one rank's share of each epoch.

    Attributes:
        records: The records by number, if the source has them. Otherwise its files are streamed.
        counts: The number of records of each streamed file, once something has needed it.
        damage: Damage that was found while mapping the files, and so will not be found again.
    """

    def __init__(
        self,
        source: LoaderSource,
        settings: Settings,
        schedule: Schedule,
        rank: int,
        cache: Cache,
        steps_per_epoch: int | None = None,
    ) -> None:
        self.source, self.files, self.rank = source, source.files, rank
        # An `on_error` callable stays with the caller, since it need not be picklable.
        self.settings = replace(settings, on_error="skip" if settings.skips else "raise")
        self._decoder, self._schedule, self._cache = source.decoder, schedule, cache
        self._steps_per_epoch = steps_per_epoch
        self.counts: list[int] | None = None
        self.records = source.records if isinstance(source, IndexedSources) else None
        self.damage = source.damage if isinstance(source, IndexedSources) else []
        if steps_per_epoch is not None and self.records is not None and not len(self.records):
            raise ValueError("the source is empty: it has no record to fill steps_per_epoch with")

    def to_state(self) -> State:
        return {
            "source": self.source.to_state(),
            "settings": vars(self.settings),
            "schedule": asdict(self._schedule),
            "rank": self.rank,
            "cache": self._cache,
            "steps_per_epoch": self._steps_per_epoch,
            "counts": self.counts,
        }

    @classmethod
    def from_state(cls, state: State) -> RankReader:
        """No file is read."""
        reader = cls(
            source_from_state(state["source"]),
            Settings(**state["settings"]),
            Schedule(**state["schedule"]),
            state["rank"],
            state["cache"],
            state["steps_per_epoch"],
        )
        reader.counts = state["counts"]
        return reader

    def set_rank(self, rank: int, world_size: int) -> None:
        self.rank, self._schedule = rank, replace(self._schedule, ranks=world_size)

    def require_shareable(self) -> None:
        for file in self.files:
            if not file.is_picklable:
                raise ValueError(f"workers cannot share the file object {file.name}: give its path")

    def needs_counts(self, workers: int) -> bool:
        """One rank that reads one stream, and has no gaps to fill, can make batches as it goes."""
        is_one_stream = self._schedule.ranks == 1 == len(worker_groups(workers, 1, len(self.files)))
        return self._is_uncounted and (not is_one_stream or self.settings.skips)

    @property
    def _is_uncounted(self) -> bool:
        """Whether the length of an epoch is not known yet."""
        return self.records is None and self.counts is None and self._steps_per_epoch is None

    def count(self, numbers: range) -> list[int]:
        files, settings = [self.files[number] for number in numbers], self.settings
        remedy = ", give steps_per_epoch, or keep the counts in a cache_dir"
        return list(count_files(files, self._cache, settings.framing, settings.progress, remedy))

    def ensure_counts(self) -> None:
        if self._is_uncounted:
            self.counts = self.count(range(len(self.files)))

    def schedule(self, start: int = 0) -> Schedule:
        if self._steps_per_epoch is not None:
            total = self._steps_per_epoch * self._schedule.step_size
        elif self.records is not None:
            total = len(self.records)
        else:
            total = UNCOUNTED if self.counts is None else sum(self.counts)
        if self.settings.limit is not None:
            total = min(total, self.settings.limit)
        return replace(self._schedule, start=start, total=total)

    def describe(self, workers: int) -> dict[str, Any]:
        """What decides an epoch's order, as a loader's state holds it."""
        choices = {name: getattr(self.settings, name) for name in ORDER_OPTIONS}
        choices |= self.source.describe() | {"steps_per_epoch": self._steps_per_epoch}
        return describe_order(choices, self._schedule, workers)

    def read(self, epoch: int, position: int, worker: int, workers: int) -> Generator[BatchGroup]:
        """The batches from `position` on, of which this worker makes every `workers`-th."""
        if self.needs_counts(workers):
            self.ensure_counts()
        max_records = min(self._decoder.block_records, _MAX_BLOCK_RECORDS)
        large_records = self._decoder.for_large_records()
        sizer = BlockSizer(self._schedule.batch_size, max_records, large_records=large_records)
        batches, events = self._fetch(epoch, position, worker, workers, sizer)
        with closing(events), closing(self._decode(events, batches, sizer)) as groups:
            is_filled = self.settings.skips and self._schedule.equal_steps
            yield from self._fill_short_batches(groups, batches) if is_filled else groups

    def _fetch(
        self, epoch: int, position: int, worker: int, workers: int, sizer: BlockSizer
    ) -> tuple[WorkerBatches, Generator[Event]]:
        settings, seed = self.settings, self.settings.shuffle_seed
        if isinstance(self.source, IndexedSources):
            batches = self.schedule(position).for_worker(self.rank, worker, workers)
            order = EpochOrder(self.source.order_rules(batches.batch_size), seed, epoch)
            positions = batches.positions(_MAX_BLOCK_RECORDS)
            return batches, read_indexed(self.source.records, order, positions, sizer)
        schedule = self.schedule()
        division = StreamDivision(schedule, workers, len(self.files), seed, epoch)
        # A DataLoader asks its first worker first, so on resuming that one takes the place of
        # whichever worker had the next step.
        first_step = -(-position // schedule.step_size) + worker
        batches = division.batches(self.rank, first_step)
        own = WorkerId(first_step % workers, self.rank)
        if self._steps_per_epoch is None:
            plan = division.plan(own, self.counts, is_limited=settings.limit is not None)
        else:
            plan = division.endless_plan(own)
        plan = plan._replace(positions=batches.positions(_MAX_BLOCK_RECORDS))
        return batches, read_streamed(self.files, settings, epoch, plan, sizer)

    def _decode(
        self, events: Iterable[Event], batches: WorkerBatches, sizer: BlockSizer
    ) -> Generator[BatchGroup]:
        """A skipped record leaves its batch short, so that every later record keeps its step."""
        total = batches.records
        batcher = Batcher(self._decoder, batches.batch_size, total)
        with closing(
            decode_events(
                events, self._decoder, self.settings.framing, sizer, threads=self.settings.threads
            )
        ) as results:
            for result in results:
                if isinstance(result, CorruptRecordError):
                    # In a stream, only records with valid frames have positions.
                    has_position = self.records is not None or result.kind == "content"
                    yield BatchGroup(batcher.skip() if has_position else [], [result])
                elif runs := batcher.add(result[1]):
                    yield BatchGroup(runs, [])
        if self.settings.skips:  # A stream is short by as many records as had damaged frames.
            runs = [run for _ in range(total - batcher.position) for run in batcher.skip()]
        else:  # A stream that was not counted may end in the middle of a batch.
            runs = [] if self._schedule.drop_last else batcher.finish()
        if runs:
            yield BatchGroup(runs, [])

    def _fill_short_batches(
        self, groups: Iterable[BatchGroup], batches: WorkerBatches
    ) -> Iterator[BatchGroup]:
        """Bring each batch to its planned size by repeating valid records.

        The choice depends on the batch alone, so a resumed run makes the same one.
        """
        steps = batches.steps
        for group in groups:
            for number, run in enumerate(group.runs):
                if len(run) < batches.batch_size:
                    (start,), (size,) = batches.locate(steps[:1])
                    source, first = (run, 0) if len(run) else (self._substitutes, start)
                    group.runs[number] = source[np.arange(first, first + size) % len(source)]
                steps = steps[max(1, len(run) // batches.batch_size) :]
            yield group

    @cached_property
    def _substitutes(self) -> Decoded:
        with closing(self._all_records()) as events:
            cursor = BlockCursor(events)
            while not cursor.is_spent:
                results = decode_events(
                    cursor.take(_SUBSTITUTE_RECORDS), self._decoder, self.settings.framing
                )
                if parts := [result[1] for result in results if isinstance(result, tuple)]:
                    return concatenate(parts)
        raise CorruptRecordError(
            "every record is damaged, so there is none to repeat.", path=self.files[0].name
        )

    def _all_records(self) -> Generator[Event]:
        """In order. For a subset those are not the records of its files, which may be held out."""
        if self.records is None:
            return stream(self.files, self.settings.framing, BlockSizer())
        records, sizer = self.records, BlockSizer()
        numbers = every_nth(0, 1, len(records), _SUBSTITUTE_RECORDS)
        return (event for some in numbers for event in records.read(some, sizer))
