"""Finding the cells of whole episodes, and the checksum of each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from crc32c import crc32c

from ...errors import SchemaError, plural, quoted
from ...schema import features
from ...schema.dtypes import Array, Kind
from ...schema.splits import ranges, row_ids, splits_of
from ..decode.columns import divide, divide_evenly
from ..decode.decoder import BlockDecoder
from ..decode.lists import read_kinds
from ..decode.protobuf_fallback import records_holding
from ..decode.table import FeatureTable, KeyRequest
from ..wire.fields import NonCanonicalError, read_sole_field, split_items
from ..wire.spans import Bytes, Offsets, Spans, join
from .layout import StepDecoder, StoredKey

# `start` counts from the start of the payload. An absent key has the length -1.
CELL = np.dtype([("start", "<i4"), ("length", "<i4"), ("crc", "<u4")])

_MAX_EPISODE_BYTES = 2**31 - 1
# From numbers among all values of a block, and their records, to where those values start.
_Positions: TypeAlias = Callable[[Offsets, Offsets], Offsets]


class EpisodeCells(NamedTuple):
    """The number of steps of each episode, and the cells of one episode after another.

    Within an episode, each repeated key has one cell, and then each other key has one per step.
    """

    steps: Offsets
    cells: Array


def cells_per_episode(keys: Sequence[StoredKey], steps: Offsets) -> Offsets:
    repeated = sum(key.storage == "repeated" for key in keys)
    return repeated + (len(keys) - repeated) * steps


def checksums(buffer: Bytes, spans: Spans) -> Array:
    """The CRC32C of each span. There is no array operation for it, but `map` runs no Python."""
    slices = map(slice, spans.starts.tolist(), spans.ends.tolist())
    return np.fromiter(map(crc32c, map(buffer.data.__getitem__, slices)), np.uint32, len(spans))


class CellLocator(BlockDecoder[EpisodeCells]):
    block_records = 1024

    def __init__(self, decoder: StepDecoder) -> None:
        self._episodes, self.keys = decoder.episodes, [key for key, _ in decoder.stored]

    def decode(self, buffer: Bytes, payloads: Spans) -> EpisodeCells:
        if payloads.lengths.max() > _MAX_EPISODE_BYTES:
            row = int(payloads.lengths.argmax())
            raise SchemaError("an episode of 2 GiB or more cannot be read by steps.", record=row)
        try:
            return self._locate(self._episodes.table(buffer, payloads), payloads)
        except NonCanonicalError as error:
            row = int(records_holding(payloads, error.positions).argmax())
            self._decode_whole(buffer, payloads, row)
            raise SchemaError(
                "the record is not encoded as protobuf itself would, so a step's values have no "
                "place of their own. Copy the file, by giving the rows of read() to a Writer.",
                record=row,
            ) from None
        except SchemaError as error:
            if error.record is not None:
                self._decode_whole(buffer, payloads, error.record)
            raise

    def _decode_whole(self, buffer: Bytes, payloads: Spans, row: int) -> None:
        """If the record does not even fit the schema of episodes, that is the error to give."""
        try:
            self._episodes.decode(buffer, payloads[row : row + 1])
        except SchemaError as error:
            error.record = row
            raise

    def _locate(self, table: FeatureTable, payloads: Spans) -> EpisodeCells:
        repeated = [key for key in self.keys if key.storage == "repeated"]
        stepped = {key.request: _find_steps(table, key) for key in self.keys[len(repeated) :]}
        steps = self._agreed_steps([(key.key, counts) for key, (_, counts) in stepped.items()])
        splits = splits_of(cells_per_episode(self.keys, steps))
        spans = Spans(np.empty(splits[-1], np.int64), np.empty(splits[-1], np.int64))
        places = [splits[:-1] + number for number in range(len(repeated))]
        places += [
            ranges(splits[:-1] + len(repeated) + n * steps, steps) for n in range(len(stepped))
        ]
        found = [table.cells(key.request) for key in repeated] + [s for s, _ in stepped.values()]
        for place, own in zip(places, found, strict=True):
            spans.starts[place], spans.lengths[place] = own.starts, own.lengths
        cells = np.empty(len(spans), CELL)
        cells["start"] = spans.starts - payloads.starts.repeat(np.diff(splits))
        cells["length"], cells["crc"] = spans.lengths, checksums(table.buffer, _present(spans))
        return EpisodeCells(steps, cells)

    def _agreed_steps(self, counts_by_key: list[tuple[str, Offsets]]) -> Offsets:
        counts = np.array([counts for _, counts in counts_by_key])
        if not (differs := (counts != counts[0]).any(axis=0)).any():
            return counts[0]  # type: ignore[no-any-return]
        row = int(differs.argmax())
        keys_by_count: dict[int, list[str]] = {}
        for key, own in counts_by_key:
            keys_by_count.setdefault(int(own[row]), []).append(key)
        groups = sorted(keys_by_count.items(), key=lambda group: -len(group[1]))
        found = "; ".join(
            f"{plural(count, 'step')} in {', '.join(map(quoted, keys))}" for count, keys in groups
        )
        advice = "Give each key the shape of one step, or leave it out of the schema."
        if self._episodes.is_inferred:
            advice = (
                "The schema was inferred, and so takes each stored value for a step. Pass one that "
                "has the shapes, such as schema_from_tfds(folder)."
            )
        raise SchemaError(
            f"the keys of this episode disagree on its length: {found}. {advice}",
            record=row,
            key=groups[-1][1][0],
        )


def _present(cells: Spans) -> Spans:
    return Spans(cells.starts, np.maximum(cells.lengths, 0))


def _find_steps(table: FeatureTable, key: StoredKey) -> tuple[Spans, Offsets]:
    """The cell of each step of a block, and the number of steps in each record."""
    positions, counts = _find_values(table, key)
    levels: list[Offsets | int] = []
    for partition in reversed(key.partitions):
        if isinstance(partition, features.UniformRowLength):
            counts = divide_evenly(counts, partition.length, key.request.key)
            levels.append(partition.length)
        else:
            assert isinstance(partition, features.KeyedPartition)
            stored = table.lists(KeyRequest(partition.key, Kind.INT))
            splits, counts = divide(partition, stored, counts)
            levels.append(splits)
    if key.declared_steps is not None and (is_wrong := counts != key.declared_steps).any():
        raise SchemaError(
            f"{quoted(key.request.key)} has {plural(int(counts[is_wrong][0]), 'step')}, but the "
            f"schema gives it {key.declared_steps}.",
            record=int(is_wrong.argmax()),
            key=key.request.key,
        )
    bounds = np.arange(counts.sum() + 1)
    for level in reversed(levels):
        bounds = bounds * level if isinstance(level, int) else level[bounds]
    records = row_ids(counts)
    starts = positions(bounds[:-1], records)
    return Spans(starts, positions(bounds[1:], records) - starts), counts


def _find_values(table: FeatureTable, key: StoredKey) -> tuple[_Positions, Offsets]:
    """Where the key's values lie, and the number in each record. A raw array's are its bytes."""
    buffer, cells = table.buffer, _present(table.cells(key.request))
    if key.storage == "feature_list":
        items, counts = split_items(buffer, cells)
        return _uneven(cells.starts, items.ends, counts), counts
    lists = table.lists(key.request)
    if key.storage == "raw":
        if (is_wrong := lists.counts != 1).any():
            name, row = key.request.key, int(is_wrong.argmax())
            raise SchemaError(f"{quoted(name)} does not hold one array.", record=row, key=name)
        return _even(lists.values.starts, 1, lists.values.lengths), lists.values.lengths
    bodies = read_kinds(buffer, cells)[1]
    if key.request.kind == Kind.BYTES:
        return _uneven(bodies.starts, lists.values.ends, lists.counts), lists.counts
    runs = read_sole_field(buffer, bodies)[1]
    if key.request.kind == Kind.FLOAT:
        return _even(runs.starts, 4, lists.counts), lists.counts
    ends = (join(buffer, runs) < 128).nonzero()[0] + 1  # Such a byte ends a varint.
    ends += (runs.starts - splits_of(runs.lengths)[:-1]).repeat(lists.counts)
    return _uneven(runs.starts, ends, lists.counts), lists.counts


def _even(starts: Offsets, width: int, counts: Offsets) -> _Positions:
    origins = starts - width * splits_of(counts)[:-1]
    return lambda values, records: origins[records] + width * values


def _uneven(starts: Offsets, ends: Offsets, counts: Offsets) -> _Positions:
    """Each value starts where the one before it ends, and a record's first at `starts`."""
    edges = np.insert(ends, splits_of(counts)[:-1], starts)
    return lambda values, records: edges[values + records]
