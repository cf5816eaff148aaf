"""`Reader`: fetches, decodes and batches the records that an `EpochPlan` names.

Every reading call, loader and conversion has one. There are two kinds of source. From `Records`,
any record is fetched by its number, so a shuffle covers them all. Other files are streamed.

A *run* is decoded records that make one or more full batches, or one short batch. Runs are sliced
only when their batches are used, since a block can hold tens of thousands of small batches.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cache, partial
from itertools import chain, count, repeat
from typing import Any

import numpy as np

from ..codec.decode.decoder import BlockDecoder, Decoded, Decoder, concatenate
from ..errors import CorruptRecordError, TFRecordError, plural
from ..inference.schemas import open_cursor
from ..order.epochs import (
    UNCOUNTED,
    EpochPlan,
    RecordRange,
    Schedule,
    Share,
    Start,
    StreamPlan,
    bundles,
)
from ..order.shuffling import Purpose, file_order, generator
from ..progress import Progress
from ..records.blocks import BLOCK_RECORDS, SCAN_BLOCK_BYTES, Block, BlockCursor, BlockSizer, Event
from ..records.cache import TooLargeError
from ..records.decoding import decode_events, decode_valid, sizer_for
from ..records.frame_reader import OnDamage
from ..records.numbered import Records, count_files, open_records, stored_count
from ..records.stream import downloading, stream, stream_shuffled
from ..storage.files import File
from .options import ErrorHandler, Settings

# Fewer streamed files than a window is filled from would be shuffled poorly.
_MIN_SHUFFLED_FILES = 16
# A loader takes fewer at a time than other readers, so that its batches arrive early and evenly.
_LOADER_BLOCK_RECORDS = 8192
# Stands in for the size of a streamed file that does not tell it.
_LIKELY_BYTES = 16 << 20
# A batch with no valid record is filled from the first this many. Saved states depend on it.
_SUBSTITUTE_RECORDS = 64


class Reader:
    """Reads one rank's share of each epoch. A reading call is rank 0 of 1, or its `shard`.

    It holds no open file, so it can be pickled and sent to workers.

    Args:
        source: Files are mapped, or copied, if they are to be shuffled or read by a loader.
        settings: The user's options.
        plan: A loader's. Without one, it follows from the settings.
        copies_any: Copy the files for a shuffle, however large they are.

    Attributes:
        files: The source's files, not their copies.
        records: The records by number, or None if the files are streamed.
        damage: What was found while the files were mapped, and so will not be found again.
        seen_counts: The number of records of each file that an endless stream has read through,
            or -1. Workers share it where they can, since each epoch's workers are new.
    """

    def __init__(
        self,
        source: Records | Sequence[File],
        settings: Settings,
        plan: EpochPlan | None = None,
        *,
        copies_any: bool = False,
    ) -> None:
        if isinstance(source, Records) and settings.shuffle_buffer is not None:
            raise ValueError(
                "shuffle_buffer is for streamed files. A Dataset, a mixture and length groups are "
                "shuffled over all their records: pass shuffle=True."
            )
        self.settings = settings
        self.damage: list[CorruptRecordError] = []
        self.records = source if isinstance(source, Records) else None
        self.files = source.files if isinstance(source, Records) else source
        if self.records is None and settings.shuffle_buffer is None and (settings.shuffle or plan):
            self.records = self._open_by_number(copies_any)
        self.plan = plan or settings.plan()
        self.plan.file_sizes = [_LIKELY_BYTES if f.size is None else f.size for f in self.files]
        if self.records is not None and self.plan.sizes is None:
            self.plan.sizes = [len(self.records)]
        self.seen_counts: Any = [-1] * len(self.files)

    def _open_by_number(self, copies_any: bool) -> Records | None:
        files, settings = self.files, self.settings
        if not copies_any and any(file.access == "once" for file in files):
            return None
        arguments = files, settings.framing, settings.cache, self.damage.append
        with suppress(TooLargeError):
            return open_records(
                *arguments,
                copies_remote=True,
                may_stream=not copies_any,
                is_shown=settings.progress,
            )
        self.damage.clear()  # The stream will meet it again.
        if settings.shuffle and len(files) < _MIN_SHUFFLED_FILES:
            raise ValueError(
                f"a true shuffle needs a plain local copy of {plural(len(files), 'file')}, which "
                f"would take more than max_cache_bytes={settings.max_cache_bytes:,}. Raise that, "
                "with a cache_dir that has the room. Or give a shuffle_buffer, which mixes only "
                "that many neighbouring records."
            )
        return None

    @property
    def source(self) -> Records | Sequence[File]:
        """Where to look at the first records, so that nothing is downloaded a second time."""
        has_error = self.damage and not self.settings.skips  # Only the files would show it.
        return self.files if self.records is None or has_error else self.records

    def blocks(self, sizer: BlockSizer) -> Generator[Event]:
        """The records of all the epochs that the settings ask for."""
        epochs, skips = self.settings.epochs, self.settings.skips
        whole_batches = -(-BLOCK_RECORDS // sizer.batch_size) * sizer.batch_size
        for epoch in count() if epochs is None else range(epochs):
            has_records = False
            if skips:
                yield from self.damage
            with closing(self._fetch(Start(epoch), 0, 1, sizer, whole_batches)[1]) as events:
                for event in events:
                    has_records |= isinstance(event, Block) and len(event) > 0
                    yield event
            if self.damage and not skips:  # The valid records come before the error.
                yield self.damage[0]
            if not has_records:
                return  # Or an endless read of nothing would never return.

    def decoded(
        self,
        decoder: BlockDecoder[Any],
        batch_size: int = 1,
        finish: Callable[[Any], Any] | None = None,
    ) -> Generator[Any]:
        """The `blocks`, decoded. Where it can, a block ends where a batch does."""
        sizer = sizer_for(decoder, batch_size, threads=self.settings.threads)
        with closing(self.blocks(sizer)) as events:
            yield from decoded_blocks(events, decoder, self.settings, sizer, finish)

    def checked(self, verb: str, stop_at: int | None = None) -> Generator[Block]:
        """The valid `blocks`, undecoded, with progress. Skipped records go to `on_error`."""
        events = self.blocks(BlockSizer(target_bytes=SCAN_BLOCK_BYTES))
        progress = Progress(self.settings.progress, verb)
        with closing(events), ErrorHandler(self.settings.on_error) as report, progress:
            wanted = events if stop_at is None else BlockCursor(events).take(stop_at)
            for block in report.without_errors(wanted):
                progress.add(len(block))
                yield block

    def prepare(
        self, start: Start, workers: int, counter: Callable[[], list[int]] | None = None
    ) -> None:
        """Count the streamed files, perhaps with a `counter`, if a loader's epoch needs that.

        One rank that reads one stream, and has no gaps to fill, can make batches as it goes.
        """
        plan = self.plan
        is_alone = plan.division.ranks == 1 == len(plan.groups(workers))
        if plan.is_uncounted(start) and (self.settings.skips or not is_alone):
            plan.counts = counter() if counter else self.count(self.files)

    def whole_epoch(self) -> Schedule:
        if self.plan.is_uncounted(Start()):
            self.plan.counts = self.count(self.files)
        return self.plan.schedule()

    def count(self, files: Sequence[File]) -> list[int]:
        settings = self.settings
        return list(count_files(files, settings.cache, settings.framing, settings.progress))

    def require_shareable(self) -> None:
        for file in self.files if self.records is None else self.records.files:
            if not file.is_picklable:
                raise ValueError(f"workers cannot share the file object {file.name}: give its path")

    def runs(
        self, decoder: Decoder, start: Start, on_damage: OnDamage, worker: int = 0, workers: int = 1
    ) -> Generator[list[Decoded]]:
        """A loader's batches from the start on, of which this worker makes every `workers`-th.

        It gives the runs that each block completes. A record that is skipped leaves its batch
        short, so that every later record keeps its step.
        """
        self.prepare(start, workers)
        self.plan.require_no_loss(start)
        if worker == 0:
            for error in self.damage:
                on_damage(error)
        settings, division = self.settings, self.plan.division
        sizer = sizer_for(decoder, division.batch_size, _LOADER_BLOCK_RECORDS)
        share, events = self._fetch(start, worker, workers, sizer, _LOADER_BLOCK_RECORDS)
        results = decode_events(events, decoder, sizer=sizer, **_decoding(settings))
        substitutes = cache(partial(self._first_valid, decoder))

        def blocks() -> Iterator[Decoded | None]:
            for result in results:
                if not isinstance(result, CorruptRecordError):
                    yield result[1]
                    continue
                on_damage(result)
                # In a stream, only records with valid frames have positions.
                if result.kind == "content" or not self.plan.is_streamed(start):
                    yield None
            if settings.skips:  # A stream is short by as many records as had damaged frames.
                yield from repeat(None)

        def make_up(valid: list[Decoded], size: int, number: int) -> Decoded:
            """The repeats depend on the batch alone, so that a resumed run has the same."""
            if not division.equal_steps:
                return concatenate(valid or [decoder.empty()])
            batch = concatenate(valid) if valid else substitutes()
            first = 0 if valid else share.position(share.steps[number], share.rank)
            return batch[np.arange(first, first + size) % len(batch)]

        with closing(events), closing(results):
            yield from _in_runs(blocks(), division.batch_size, division.drop_last, share, make_up)

    def seeds(self, start: Start, worker: int = 0, workers: int = 1) -> Iterator[tuple[int, ...]]:
        """For each batch of the `runs`, the numbers that seed its random transforms."""
        schedule, seed = self.plan.schedule(start), self.settings.seed or 0
        for step in count(worker, workers):
            yield seed, start.epoch, schedule.position_after(step), self.plan.rank

    def _fetch(
        self, start: Start, worker: int, workers: int, sizer: BlockSizer, at_a_time: int
    ) -> tuple[Share, Generator[Event]]:
        if (records := self.records) is not None and not start.is_streamed:
            share, numbers = self.plan.by_number(start, worker, workers, at_a_time)
            return share, (event for some in numbers for event in records.read(some, sizer))
        share, plan = self.plan.streamed(start, worker, workers)
        if len(share.group) > 1:  # The records of others are passed over without decoding.
            sizer.large_records = None
        if self.plan.steps_per_epoch is None:
            events = self._stream(self.files, plan.ranges, sizer, start.epoch, plan.number)
        else:
            events = self._endless_stream(plan, sizer)
        return share, self._pick(events, plan, share, at_a_time)

    def _stream(
        self, files: Sequence[File], ranges: Iterable[RecordRange], sizer: BlockSizer, *keys: int
    ) -> Generator[Event]:
        framing, window = self.settings.framing, self.settings.shuffle_buffer
        if self.plan.seed is None:
            return stream(files, framing, sizer, ranges)
        random = generator(self.plan.seed, Purpose.WINDOWS, *keys)
        return stream_shuffled(files, framing, sizer, ranges, window, random)

    def _pick(
        self, events: Generator[Event], plan: StreamPlan, share: Share, at_a_time: int
    ) -> Generator[Event]:
        """A worker's own records of its group's stream."""
        skips = self.settings.skips
        with closing(events):
            blocks = (event for event in events if isinstance(event, Block))
            cursor = BlockCursor(blocks if skips and plan.end is None else events)
            cursor.position = plan.first
            if len(share.group) == 1 and plan.size is None and share.steps.start == 0:
                yield from cursor.take(plan.end or 0)  # All of them, which is the common case.
                return
            for positions in share.positions(at_a_time):
                yield from cursor.pick(positions)
                if cursor.is_spent:
                    break
            # Skipped records were counted too, so with `on_error` a stream may end early.
            is_short = cursor.is_spent and not skips
            # Some damage, such as a wrong gzip trailer, shows only after the last record.
            rest = cursor.take((plan.end or 0) - cursor.position)
            yield from (event for event in rest if not isinstance(event, Block))
        if plan.size is not None and (is_short or cursor.position > plan.size):
            yield TFRecordError(
                f"the files hold {'fewer' if is_short else 'more'} records than were counted. They "
                "have changed since, or their dataset_info.json or index is out of date.",
                path=self.files[0].name if len(self.files) == 1 else None,
            )

    def _endless_stream(self, plan: StreamPlan, sizer: BlockSizer) -> Generator[Event]:
        """Pass after pass over a stream's files, from the position `plan.first` on."""
        files, skip, number = [each.file for each in plan.ranges], plan.first, 0
        seed, everything = self.plan.seed, list(range(len(self.files)))
        while True:
            order, window = file_order(files, seed, number), self.settings.shuffle_buffer
            ahead = deque(enumerate(bundles(order, self.plan.file_sizes, seed is not None, window)))
            total = 0
            while ahead and skip and (size := self._known_count(ahead[0][1])) <= skip:
                total, skip = total + size, skip - size
                ahead.popleft()
            wanted = [file for _, bundle in ahead for file in bundle]
            with downloading(self.files, wanted, seed is not None, window) as sources:
                for place, bundle in ahead:
                    counters = (number, plan.number, place) if place else (number, plan.number)
                    events = self._stream(sources, map(RecordRange, bundle), sizer, *counters)
                    with closing(events):
                        cursor = BlockCursor(self._counted(events, bundle))
                        for event in cursor.take(skip):
                            if not (isinstance(event, Block) or self.settings.skips):
                                yield event
                        yield from cursor.take(UNCOUNTED)
                    total, skip = total + cursor.position, max(0, skip - cursor.position)
            if total:
                whole_passes, skip = divmod(skip, total)
                number += 1 + whole_passes
            elif files != everything:  # This stream was dealt only empty files.
                files = everything
            else:
                yield TFRecordError("there is no record to fill steps_per_epoch batches with.")
                return

    def _known_count(self, files: list[int]) -> int:
        """The number of records in these files, or `UNCOUNTED` if that takes reading them."""
        settings, counts = self.settings, self.seen_counts
        for file in (file for file in files if counts[file] < 0):
            # A stored count includes damaged records, which a stream that skips them does not.
            arguments = self.files[file], settings.cache, settings.framing
            if settings.skips or (stored := stored_count(*arguments)) is None:
                return UNCOUNTED
            counts[file] = stored
        return sum(counts[file] for file in files)

    def _counted(self, events: Iterable[Event], files: list[int]) -> Iterator[Event]:
        """Pass on the events of these files, and at their end note how many records each had."""
        counts = np.zeros(len(self.files), np.int64)
        for event in events:
            yield event
            if isinstance(event, Block):
                counts += np.bincount(event.files, minlength=len(counts))
            elif not self.settings.skips:
                raise event  # Threads may read on past an error, and must not count on it.
        for file in files:
            self.seen_counts[file] = int(counts[file])

    def _first_valid(self, decoder: Decoder) -> Decoded:
        with open_cursor(self.source, self.settings.framing) as cursor:
            while not cursor.is_spent:
                taken = cursor.take(_SUBSTITUTE_RECORDS)
                if valid := list(decode_valid(taken, decoder, self.settings.origin)):
                    return concatenate([decoded for _, decoded in valid])
        raise CorruptRecordError(
            "every record is damaged, so there is none to repeat.", path=self.files[0].name
        )


def decoded_blocks(
    events: Iterable[Event],
    decoder: BlockDecoder[Any],
    settings: Settings,
    sizer: BlockSizer | None = None,
    finish: Callable[[Any], Any] | None = None,
) -> Generator[Any]:
    """The result for each block, with progress. Skipped records go to `on_error`."""
    results = decode_events(events, decoder, sizer=sizer, finish=finish, **_decoding(settings))
    progress = Progress(settings.progress)
    with closing(results), ErrorHandler(settings.on_error) as report, progress:
        for block, decoded in report.without_errors(results):
            if not settings.shuffle:  # Earlier files are finished, so their warnings are complete.
                report.flush(except_path=block.sources[block.files[0]].name)
            progress.add(len(block))
            yield decoded


def _decoding(settings: Settings) -> dict[str, Any]:
    """The options of `decode_events`."""
    options = {"framing": settings.framing, "threads": settings.threads, "origin": settings.origin}
    return options | {"starts_small": settings.epochs != 1}


def _in_runs(
    blocks: Iterable[Decoded | None],
    batch_size: int,
    drop_last: bool,
    share: Share | None = None,
    make_up: Any = None,
) -> Iterator[list[Decoded]]:
    """The runs that each block completes.

    Args:
        blocks: None stands for a record that was skipped.
        share: The batches to make. By default, they go on until the blocks end.
        make_up: Makes a batch that lacks records, from its valid parts, its size and its number.
    """
    full, last_sizes = (len(share.full_steps), share.last_sizes) if share else (UNCOUNTED, [])
    # The batches that are complete. Of the next: its parts, and how many records have had a place.
    done, parts, filled = 0, list[Decoded](), 0
    for block in blocks:
        if done == full + len(last_sizes):
            return
        runs, start, end = [], 0, 1 if block is None else len(block)
        while start < end:
            size = batch_size if done < full else last_sizes[done - full]
            whole = min(full - done, (end - start) // size)
            if block and whole > 0 and not filled:
                runs.append(block[start : start + whole * size])
                start, done = start + whole * size, done + whole
                continue
            count = min(end - start, size - filled)
            parts += [block[start : start + count]] if block else []
            start, filled = start + count, filled + count
            if filled == size:
                is_complete = sum(map(len, parts)) == size
                runs.append(concatenate(parts) if is_complete else make_up(parts, size, done))
                done, parts, filled = done + 1, [], 0
        yield runs
    if parts and not drop_last:
        yield [concatenate(parts)]


def slice_runs(runs: Iterable[Decoded], batch_size: int) -> Iterator[Decoded]:
    """The batches of the runs. An empty run is one empty batch."""
    for run in runs:
        if len(run) <= batch_size:
            yield run
        else:
            for start in range(0, len(run), batch_size):
                yield run[start : start + batch_size]


def in_batches(blocks: Iterable[Decoded], batch_size: int, drop_last: bool) -> Iterator[Decoded]:
    """The batches of the blocks. The valid records before an error come out before it is raised."""
    failures: list[TFRecordError] = []

    def valid() -> Iterator[Decoded]:
        try:
            yield from blocks
        except TFRecordError as error:
            failures.append(error)

    yield from slice_runs(chain.from_iterable(_in_runs(valid(), batch_size, drop_last)), batch_size)
    if failures:
        raise failures.pop()
