"""The blocks that a reading call's options ask for, epoch after epoch."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import count

from ..errors import CorruptRecordError
from ..files.compression import compression_of
from ..files.handles import SourceFile
from ..files.pace import Pace
from ..schema.dtypes import Array
from .blocks import Block, Cursor, Event
from .options import Settings
from .order import Purpose, Segment, generator, permutation
from .record_map import map_plain_files
from .streams import Streams


def can_seek(files: Sequence[SourceFile], settings: Settings) -> bool:
    """Whether records are fetched by number. If not, the files are streamed."""
    return settings.shuffle_buffer is None and all(
        file.is_near and not compression_of(file, settings.compression) for file in files
    )


def require_repeatable(files: Sequence[SourceFile], purpose: str) -> None:
    for file in files:
        if not file.can_reopen:
            raise ValueError(f"{file.name} can be read only once, and {purpose} needs it again")


def record_order(records: int, settings: Settings, epoch: int) -> Array:
    return permutation(records, generator(settings.seed or 0, Purpose.RECORDS, epoch))


def file_order(files: int, settings: Settings, epoch: int) -> list[int]:
    if not settings.shuffle:
        return list(range(files))
    return permutation(files, generator(settings.seed or 0, Purpose.FILES, epoch)).tolist()


def stream_events(
    streams: Streams, parts: list[Segment], settings: Settings, epoch: int, stream: int, pace: Pace
) -> Generator[Event]:
    """The records of an epoch's stream number `stream`, which is made of these parts of files."""
    if not settings.shuffle:
        return streams.in_order(pace, parts)
    random = generator(settings.seed or 0, Purpose.WINDOWS, epoch, stream)
    return streams.shuffled(parts, settings.shuffle_buffer, random, pace)


def read_epochs(files: Sequence[SourceFile], settings: Settings, pace: Pace) -> Generator[Event]:
    is_permuted = settings.shuffle and can_seek(files, settings)
    with closing((_permuted if is_permuted else _streamed)(files, settings, pace)) as epochs:
        for epoch in epochs:
            has_records = False
            for event in epoch:
                has_records |= isinstance(event, Block) and len(event) > 0
                yield event
            if not has_records:  # Or an endless read of nothing would never return.
                return


def _epoch_numbers(settings: Settings) -> Iterator[int]:
    return count() if settings.epochs is None else iter(range(settings.epochs))


def _permuted(
    files: Sequence[SourceFile], settings: Settings, pace: Pace
) -> Generator[Iterator[Event]]:
    damage: list[CorruptRecordError] = []
    records = map_plain_files(files, settings.framing, damage.append)
    index, shards = settings.shard or (0, 1)

    def one_epoch(epoch: int) -> Iterator[Event]:
        if settings.skips:
            yield from damage
        order = record_order(len(records), settings, epoch)
        yield from records.read_in_blocks(order[: settings.limit][index::shards], pace)
        if not settings.skips:  # The sound records come before the error.
            yield from damage[:1]

    yield from map(one_epoch, _epoch_numbers(settings))


def _streamed(
    files: Sequence[SourceFile], settings: Settings, pace: Pace
) -> Generator[Iterator[Event]]:
    streams = Streams(files, settings.framing)
    for epoch in _epoch_numbers(settings):
        parts = list(map(Segment, file_order(len(files), settings, epoch)))
        with closing(stream_events(streams, parts, settings, epoch, 0, pace)) as events:
            limited = events if settings.limit is None else Cursor(events).take(settings.limit)
            yield limited if settings.shard is None else _every_nth(limited, *settings.shard)


def _every_nth(events: Iterator[Event], first: int, step: int) -> Iterator[Event]:
    position = 0
    for event in events:
        if isinstance(event, Block):
            yield event[(first - position) % step :: step]
            position += len(event)
        else:
            yield event
