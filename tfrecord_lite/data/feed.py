"""One rank's batches of an epoch, for any one of its workers. It knows nothing of PyTorch."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..codec.decoder import Decoded, Decoder, concatenate
from ..errors import CorruptRecordError, TFRecordError
from ..files.handles import SourceFile
from ..files.pace import BLOCK_BYTES, Pace
from ..schema.dtypes import Array
from ..schema.splits import ranges, splits_of
from .blocks import Block, Cursor, Event, resized
from .cache import Cache
from .decoding import decode_around_errors, in_threads
from .epochs import can_seek, file_order, require_repeatable
from .options import Settings
from .order import (
    Deal,
    Lane,
    Purpose,
    Segment,
    generator,
    group_bounds,
    lane_groups,
    permutation,
    segments,
)
from .record_map import map_plain_files
from .streams import Streams

# Stands in for the total of streamed files that nobody has had to count.
_UNCOUNTED = 1 << 60
_MOST_RECORDS_PER_CHUNK = 8192


class Chunk(NamedTuple):
    """Some consecutive batches of one worker. Batch `i` is the rows `splits[i]` to `splits[i + 1]`."""

    decoded: Decoded
    splits: list[int]
    skipped: list[CorruptRecordError]


class _Fetched(NamedTuple):
    """A chunk's records before decoding. `takes_place` says if an error stands for one of them."""

    events: list[Event]
    sizes: Array
    error_takes_place: bool


class Feed:
    """`deal` holds the rules. Its total and its start are filled in for each epoch."""

    def __init__(
        self,
        files: Sequence[SourceFile],
        decoder: Decoder,
        settings: Settings,
        deal: Deal,
        rank: int,
        cache: Cache,
    ) -> None:
        require_repeatable(files, "a loader")
        self.files, self.settings, self.rank = (
            files,
            replace(settings, on_error="skip" if settings.skips else "raise"),
            rank,
        )
        self._decoder, self._deal, self._cache = decoder, deal, cache
        self._streams = Streams(files, settings.framing)
        self.counts: list[int] | None = None
        # Damage that was met while mapping the files, and so will not be met again.
        self.damage: list[CorruptRecordError] = []
        self.records = None
        if can_seek(files, settings):
            self.records = map_plain_files(files, settings.framing, self.damage.append)
            if self.damage and not settings.skips:
                raise self.damage[0]
        mean_size = self._sampled_size() if self.records is None else self.records.mean_size
        records = min(
            BLOCK_BYTES / max(1.0, mean_size), decoder.block_records, _MOST_RECORDS_PER_CHUNK
        )
        self.steps_per_chunk = max(1, int(records) // deal.batch_size)

    def _sampled_size(self) -> float:
        with closing(self._streams.in_order(Pace())) as events:
            first = next(events, None)
        return first.payload_bytes / len(first) if isinstance(first, Block) else 0.0

    def needs_counts(self, workers: int) -> bool:
        """One rank that reads one stream can deal as it goes."""
        is_simple = self._deal.ranks == 1 and len(lane_groups(workers, 1, len(self.files))) == 1
        return self.records is None and (not is_simple or self.settings.skips)

    def count(self, numbers: range) -> list[int]:
        return [self._cache.count(self.files[number], self.settings.framing) for number in numbers]

    def ensure_counts(self) -> None:
        if self.records is None and self.counts is None:
            self.counts = self.count(range(len(self.files)))

    def deal(self, start: int = 0) -> Deal:
        total = self._available()
        return replace(
            self._deal,
            start=start,
            total=total if self.settings.limit is None else min(total, self.settings.limit),
        )

    def _available(self) -> int:
        if self.records is not None:
            return len(self.records)
        return _UNCOUNTED if self.counts is None else sum(self.counts)

    def run(self, epoch: int, position: int, worker: int, workers: int) -> Generator[Chunk]:
        """The batches from `position` on, of which this worker makes every `workers`-th."""
        if self.needs_counts(workers):
            self.ensure_counts()
        fetch = self._fetch_streamed if self.records is None else self._fetch_by_number
        spare: Decoded | None = None
        with (
            closing(fetch(epoch, position, worker, workers)) as fetched,
            closing(in_threads(self._decode, fetched, self.settings.threads)) as decoded,
        ):
            for chunk, sizes, failure in decoded:
                if (
                    len(chunk.decoded) < sum(sizes)
                    and self.settings.skips
                    and self._deal.equal_steps
                    and not failure
                ):
                    chunk = _refilled(chunk, sizes, spare or self._any_sound_record())
                if self.settings.skips and len(chunk.decoded):
                    spare = chunk.decoded
                yield chunk
                if failure:
                    raise failure

    def _in_chunks(self, steps: range) -> Iterator[range]:
        return (
            steps[first : first + self.steps_per_chunk]
            for first in range(0, len(steps), self.steps_per_chunk)
        )

    def _fetch_by_number(
        self, epoch: int, position: int, worker: int, workers: int
    ) -> Generator[_Fetched]:
        assert self.records is not None
        deal, order = self.deal(position), None
        if self.settings.shuffle:
            order = permutation(
                len(self.records), generator(self.settings.seed or 0, Purpose.RECORDS, epoch)
            )
        for steps in self._in_chunks(range(worker, deal.steps(self.rank), workers)):
            starts, sizes = deal.batches(self.rank, steps)
            positions = ranges(starts, sizes)
            yield _Fetched(
                list(self.records.read(positions if order is None else order[positions])),
                sizes,
                True,
            )

    def _fetch_streamed(
        self, epoch: int, position: int, worker: int, workers: int
    ) -> Generator[_Fetched]:
        deal = self.deal()
        # A DataLoader asks its first worker first, so on resuming the workers change lanes.
        first_step = -(-position // (deal.ranks * deal.batch_size)) + worker
        lane = Lane(first_step % workers, self.rank)
        groups = lane_groups(workers, deal.ranks, len(self.files))
        number = next(number for number, group in enumerate(groups) if lane in group)
        parts, size = self._segments(epoch, deal, groups, number, workers)
        if self.settings.shuffle:
            random = generator(self.settings.seed or 0, Purpose.WINDOWS, epoch, number)
            events = self._streams.shuffled(parts, self.settings.shuffle_buffer, random, Pace())
        else:
            events = self._streams.in_order(Pace(), parts)
        with closing(events):
            cursor = Cursor(events)
            for steps in self._in_chunks(range(first_step, deal.steps(self.rank), workers)):
                starts, sizes = deal.batches_in_group(groups[number], lane, steps, workers)
                found = list(resized(cursor.pick(ranges(starts, sizes)), _UNCOUNTED))
                if (
                    cursor.is_spent
                    and not self.settings.skips
                    and all(isinstance(e, Block) for e in found)
                ):
                    if self.counts is not None:
                        raise self._miscounted("fewer")
                    sizes = _sizes_for(sum(map(len, found)), deal)  # type: ignore[arg-type]
                    yield _Fetched(found, sizes, False)
                    return
                yield _Fetched(found, sizes, False)
            if lane == groups[number][0] and self.settings.limit is None:
                # What is wrong with the end of a file shows only there.
                errors: list[Event] = [
                    e for e in cursor.take(_UNCOUNTED) if not isinstance(e, Block)
                ]
                if cursor.position > size:
                    raise self._miscounted("more")
                if errors:
                    yield _Fetched(errors, np.empty(0, np.int64), False)

    def _segments(
        self, epoch: int, deal: Deal, groups: list[list[Lane]], number: int, workers: int
    ) -> tuple[list[Segment], int]:
        """The parts of files that a group reads, and their number of records."""
        order = file_order(len(self.files), self.settings, epoch)
        if self.counts is None:
            return list(map(Segment, order)), _UNCOUNTED
        bounds = group_bounds(
            deal, groups, workers, sum(self.counts), is_spread=self.settings.shuffle
        )
        start, end = bounds[number : number + 2]
        return segments(order, self.counts, start, end), end - start

    def _miscounted(self, how: str) -> TFRecordError:
        return TFRecordError(
            f"the files hold {how} records than were counted. They have changed since, or their "
            "dataset_info.json or index is out of date.",
            path=self.files[0].name if len(self.files) == 1 else None,
        )

    def _decode(self, fetched: _Fetched) -> tuple[Chunk, list[int], TFRecordError | None]:
        """The chunk, the sizes that its batches should have, and the error that cut it short."""
        parts, places, skipped, failure, place = [], [], [], None, 0
        for event in fetched.events:
            for result in decode_around_errors(self._decoder, event, self.settings.skips):
                if not isinstance(result, TFRecordError):
                    parts.append(result[1])
                    places.append(np.arange(place, place := place + len(result[1])))
                elif isinstance(result, CorruptRecordError) and self.settings.skips:
                    skipped.append(result)
                    place += fetched.error_takes_place or result is not event
                else:
                    failure = result
            if failure:
                break
        wanted = splits_of(fetched.sizes)
        splits = np.concatenate([np.empty(0, np.int64), *places]).searchsorted(
            wanted[wanted <= place] if failure else wanted
        )
        decoded = concatenate(parts) if parts else self._decoder.empty()
        return Chunk(decoded, splits.tolist(), skipped), fetched.sizes.tolist(), failure

    def _any_sound_record(self) -> Decoded:
        with closing(self._streams.in_order(Pace())) as events:
            for event in resized(events, 64):
                for result in decode_around_errors(self._decoder, event, skips=True):
                    if not isinstance(result, TFRecordError):
                        return result[1]
        raise CorruptRecordError(
            "every record is damaged, so there is none to repeat.", path=self.files[0].name
        )


def _sizes_for(records: int, deal: Deal) -> Array:
    full, rest = divmod(records, deal.batch_size)
    return np.array([deal.batch_size] * full + [rest] * (rest > 0 and not deal.drop_last), np.int64)


def _refilled(chunk: Chunk, sizes: list[int], spare: Decoded) -> Chunk:
    """Bring each batch to its size by repeating its own records, or others if it has none."""
    parts = []
    for (start, end), size in zip(pairwise(chunk.splits), sizes, strict=True):
        sound = chunk.decoded[start:end] or chunk.decoded or spare
        parts.append(sound[np.arange(size) % len(sound)])
    return Chunk(concatenate(parts), splits_of(np.array(sizes)).tolist(), chunk.skipped)
