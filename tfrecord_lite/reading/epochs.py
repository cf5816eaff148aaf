"""Fetching the records that a plan names, for one epoch or for all that a reading call asks for.

There are two kinds of source. Plain local files are *indexed*: any record is fetched by its number,
so a shuffle covers them all. Other files are *streamed* from start to end.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from itertools import chain, count

from ..errors import CorruptRecordError, TFRecordError
from ..order.division import UNCOUNTED, every_nth
from ..order.records import EpochOrder, OrderRules
from ..order.shuffling import Purpose, file_order, generator
from ..order.streams import RecordRange, StreamPlan
from ..records.block_size import BLOCK_RECORDS, BlockSizer
from ..records.blocks import Block, BlockCursor, Event
from ..records.cache import Cache
from ..records.compression import compression_of
from ..records.numbered import Records
from ..records.opening import records_if_they_fit
from ..records.stream import stream, stream_shuffled
from ..schema.dtypes import Array
from ..storage.files import SourceFile
from .options import Settings


def can_seek(files: Sequence[SourceFile], settings: Settings) -> bool:
    """Whether the files can be read as an indexed source."""
    return settings.shuffle_buffer is None and all(
        file.can_seek_cheaply and not compression_of(file, settings.compression) for file in files
    )


def require_repeatable(files: Sequence[SourceFile], purpose: str) -> None:
    for file in files:
        if not file.can_reopen:
            raise ValueError(f"{file.name} can be read only once, and {purpose} needs it again")


def read_indexed(
    records: Records, order: EpochOrder, positions: Iterable[Array], sizer: BlockSizer
) -> Generator[Event]:
    """The records at these positions of an epoch's order."""
    for some in positions:
        yield from records.read(order.records_at(some), sizer)


def read_streamed(
    files: Sequence[SourceFile], settings: Settings, epoch: int, plan: StreamPlan, sizer: BlockSizer
) -> Generator[Event]:
    """The records that the plan takes from one of the epoch's streams."""
    with closing(_whole_stream(files, settings, epoch, plan, sizer)) as events:
        if settings.skips and not plan.reports_damage:
            cursor = BlockCursor(event for event in events if isinstance(event, Block))
        else:
            cursor = BlockCursor(events)
        if plan.positions is None:
            yield from cursor.take(plan.end)
            return
        for positions in plan.positions:
            yield from cursor.pick(positions)
            if cursor.is_spent:
                # Skipped records were counted too, so with `on_error` a stream may end early.
                if plan.size is not None and not settings.skips:
                    yield _miscount_error(files, "fewer")
                return
        # Some damage, such as a wrong gzip trailer, shows only after the last record.
        rest = cursor.take(plan.end - cursor.position)
        yield from (event for event in rest if not isinstance(event, Block))
        if plan.size is not None and cursor.position > plan.size:
            yield _miscount_error(files, "more")


def _whole_stream(
    files: Sequence[SourceFile], settings: Settings, epoch: int, plan: StreamPlan, sizer: BlockSizer
) -> Generator[Event]:
    """Each pass is shuffled by itself, so that it repeats no record before it has given all."""
    framing, empty_files = settings.framing, set[int]()
    for number, ranges in enumerate(chain([plan.ranges], plan.later_passes or ())):
        if settings.shuffle_seed is None:
            events = stream(files, framing, sizer, ranges)
        else:
            counters = (epoch, plan.number, number) if number else (epoch, plan.number)
            random = generator(settings.shuffle_seed, Purpose.WINDOWS, *counters)
            events = stream_shuffled(files, framing, sizer, ranges, settings.shuffle_buffer, random)
        if not (yield from _any_records(events)) and plan.later_passes is not None:
            empty_files.update(each.file for each in ranges)
            if len(empty_files) == len(files):
                yield TFRecordError("there is no record to fill steps_per_epoch batches with.")
                return


def _any_records(events: Generator[Event]) -> Generator[Event, None, bool]:
    """Pass the events on, and return whether there was a record among them."""
    has_records = False
    with closing(events):
        for event in events:
            has_records |= isinstance(event, Block) and len(event) > 0
            yield event
    return has_records


def _miscount_error(files: Sequence[SourceFile], how: str) -> TFRecordError:
    return TFRecordError(
        f"the files hold {how} records than were counted. They have changed since, or their "
        "dataset_info.json or index is out of date.",
        path=files[0].name if len(files) == 1 else None,
    )


def read_epochs(
    files: Sequence[SourceFile], settings: Settings, sizer: BlockSizer
) -> Generator[Event]:
    """The records that a reading call's `shuffle`, `limit`, `shard` and `epochs` ask for."""
    is_indexed = settings.shuffle and can_seek(files, settings)
    read_epoch = (_indexed_epochs if is_indexed else _streamed_epochs)(files, settings, sizer)
    for epoch in count() if settings.epochs is None else range(settings.epochs):
        if not (yield from _any_records(read_epoch(epoch))):
            return  # Or an endless read of nothing would never return.


def _indexed_epochs(
    files: Sequence[SourceFile], settings: Settings, sizer: BlockSizer
) -> Callable[[int], Generator[Event]]:
    damage: list[CorruptRecordError] = []
    records = records_if_they_fit(files, settings.framing, Cache(), damage.append)
    assert records is not None
    first, step = settings.shard or (0, 1)
    end = min(len(records), _limit(settings))
    whole_batches = -(-BLOCK_RECORDS // sizer.batch_size) * sizer.batch_size

    def read_epoch(epoch: int) -> Generator[Event]:
        if settings.skips:
            yield from damage
        positions = every_nth(first, step, end, whole_batches)
        order = EpochOrder(OrderRules([len(records)]), settings.shuffle_seed, epoch)
        yield from read_indexed(records, order, positions, sizer)
        if not settings.skips:  # The valid records come before the error.
            yield from damage[:1]

    return read_epoch


def _streamed_epochs(
    files: Sequence[SourceFile], settings: Settings, sizer: BlockSizer
) -> Callable[[int], Generator[Event]]:
    if settings.shard:  # The records of other shards should be passed over without decoding.
        sizer.large_records = None

    def read_epoch(epoch: int) -> Generator[Event]:
        ranges = list(map(RecordRange, file_order(len(files), settings.shuffle_seed, epoch)))
        end = _limit(settings)
        positions = settings.shard and every_nth(*settings.shard, end, BLOCK_RECORDS)
        return read_streamed(files, settings, epoch, StreamPlan(ranges, 0, positions, end), sizer)

    return read_epoch


def _limit(settings: Settings) -> int:
    return UNCOUNTED if settings.limit is None else settings.limit
