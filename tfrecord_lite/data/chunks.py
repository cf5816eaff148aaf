"""Decoding several of a worker's batches at once, and filling the places of skipped records."""

from __future__ import annotations

from contextlib import closing
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..codec.decoder import Decoded, Decoder, concatenate
from ..errors import CorruptRecordError, TFRecordError
from ..files.pace import Pace
from ..schema.dtypes import Array
from ..schema.splits import splits_of
from .blocks import Cursor, Event
from .decoding import decode_around_errors
from .streams import Streams

_SPARE_RECORDS = 64


class Fetched(NamedTuple):
    """The undecoded records of some batches, with the position and the size meant for each batch.

    An error among `events` holds the place of a record only if records were fetched by number.
    """

    events: list[Event]
    starts: Array
    sizes: Array
    is_by_number: bool = False


class Chunk(NamedTuple):
    """Consecutive batches of one worker. Batch `i` is the rows `splits[i]` to `splits[i + 1]`.

    `failure` is the error that ends reading after them.
    """

    decoded: Decoded
    splits: list[int]
    skipped: list[CorruptRecordError]
    failure: TFRecordError | None = None


def decode_chunk(decoder: Decoder, fetched: Fetched, skips: bool, is_checked: bool) -> Chunk:
    """A skipped record leaves its batch short. A batch that holds a failure is left out."""
    parts, skipped, failure = [], [], None
    sound_places, place = [np.empty(0, np.int64)], 0
    for event in fetched.events:
        for result in decode_around_errors(decoder, event, skips, is_checked):
            if not isinstance(result, TFRecordError):
                parts.append(result[1])
                sound_places.append(np.arange(place, place + len(parts[-1])))
                place += len(parts[-1])
            elif skips and isinstance(result, CorruptRecordError):
                skipped.append(result)
                place += fetched.is_by_number or result is not event
            else:
                failure = result
        if failure:
            break
    bounds = splits_of(fetched.sizes)
    if failure:
        bounds = bounds[bounds <= place]
    splits = np.concatenate(sound_places).searchsorted(bounds).tolist()
    return Chunk(concatenate(parts or [decoder.empty()]), splits, skipped, failure)


class Refiller:
    """Brings short batches to their size by repeating sound records.

    The choice depends on the batch alone and not on its chunk, so a resumed run makes the same.
    """

    def __init__(self, streams: Streams, decoder: Decoder) -> None:
        self._streams, self._decoder = streams, decoder
        self._spares: Decoded | None = None

    def refill(self, chunk: Chunk, fetched: Fetched) -> Chunk:
        sizes = fetched.sizes[: len(chunk.splits) - 1]
        if chunk.splits[-1] == sizes.sum():
            return chunk
        batches = []
        for (low, high), start, size in zip(
            pairwise(chunk.splits), fetched.starts.tolist(), sizes.tolist(), strict=False
        ):
            if high > low:
                batches.append(chunk.decoded[low + np.arange(size) % (high - low)])
            else:
                self._spares = self._spares or self._first_sound_records()
                batches.append(self._spares[np.arange(start, start + size) % len(self._spares)])
        return chunk._replace(decoded=concatenate(batches), splits=splits_of(sizes).tolist())

    def _first_sound_records(self) -> Decoded:
        with closing(self._streams.in_order(Pace())) as events:
            cursor = Cursor(events)
            while not cursor.is_spent:
                parts = [
                    result[1]
                    for event in cursor.take(_SPARE_RECORDS)
                    for result in decode_around_errors(self._decoder, event, skips=True)
                    if not isinstance(result, TFRecordError)
                ]
                if parts:
                    return concatenate(parts)
        raise CorruptRecordError(
            "every record is damaged, so there is none to repeat.", path=self._streams.names[0]
        )
