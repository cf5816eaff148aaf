"""The blocks that a reading call's options ask for, epoch after epoch."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import count

from ..errors import CorruptRecordError
from ..files.compression import compression_of
from ..files.handles import SourceFile
from ..files.pace import Pace
from .blocks import Block, Event
from .options import Settings
from .order import Purpose, generator, permutation
from .record_map import RecordMap, map_plain_files
from .streams import Streams, share


def can_seek(files: Sequence[SourceFile], settings: Settings) -> bool:
    """Whether records are fetched by number. If not, the files are streamed."""
    return settings.shuffle_buffer is None and all(
        file.is_near and not compression_of(file, settings.compression) for file in files
    )


def file_order(count: int, settings: Settings, epoch: int) -> list[int]:
    if not settings.shuffle:
        return list(range(count))
    return permutation(count, generator(settings.seed or 0, Purpose.FILES, epoch)).tolist()


def require_repeatable(files: Sequence[SourceFile], purpose: str) -> None:
    for file in files:
        if not file.can_reopen:
            raise ValueError(f"{file.name} can be read only once, and {purpose} needs it again")


def read_epochs(files: Sequence[SourceFile], settings: Settings, pace: Pace) -> Generator[Event]:
    streams, records = Streams(files, settings.framing), None
    if settings.shuffle and can_seek(files, settings):
        damage: list[CorruptRecordError] = []
        records = map_plain_files(files, settings.framing, damage.append)
        if settings.skips:
            yield from damage
    for epoch in count() if settings.epochs is None else range(settings.epochs):
        has_records = False
        one_epoch = (
            _streamed(streams, settings, epoch, pace)
            if records is None
            else _permuted(records, settings, epoch, pace)
        )
        with closing(one_epoch) as events:
            for event in events:
                has_records |= isinstance(event, Block) and len(event) > 0
                yield event
        if records is not None and damage and not settings.skips:
            yield damage[0]
        if not has_records:  # Or an endless read of nothing would never return.
            return


def _permuted(records: RecordMap, settings: Settings, epoch: int, pace: Pace) -> Generator[Event]:
    order = permutation(len(records), generator(settings.seed or 0, Purpose.RECORDS, epoch))
    index, shards = settings.shard or (0, 1)
    yield from records.read_in_blocks(order[: settings.limit][index::shards], pace)


def _streamed(streams: Streams, settings: Settings, epoch: int, pace: Pace) -> Generator[Event]:
    if settings.shuffle:
        whole = streams.whole_files()
        segments = [whole[file] for file in file_order(len(whole), settings, epoch)]
        random = generator(settings.seed or 0, Purpose.WINDOWS, epoch, 0)
        events = streams.shuffled(segments, settings.shuffle_buffer, random, pace)
    else:
        events = streams.in_order(pace)
    with closing(events):
        yield from share(events, settings.limit, settings.shard)
