"""From TFRecord files or `Dataset`s to any format.

The records are cut into *chunks* of consecutive ones. Where the columns or the shards' bounds
depend on the records, a first round of tasks scans the chunks. A second writes the files.
"""

from __future__ import annotations

import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .. import tables
from ..codec.decode.decoder import Decoder, columns_of
from ..codec.decode.schemaless import SchemalessDecoder
from ..codec.wire.frames import FRAMING_BYTES, frame_all
from ..codec.wire.spans import copy_spans
from ..inference.schemas import (
    ALL_RECORDS,
    FilesOrRecords,
    Names,
    find_keys,
    holds_examples,
    offer_first_images,
    sample_statistics,
)
from ..inference.statistics import Detail, Statistics, collect_statistics
from ..reading.options import ErrorHandler, Settings
from ..reading.reader import Reader, decoded_blocks
from ..records.blocks import Block, BlockCursor, BlockSizer, Event
from ..records.compression import compression_of
from ..records.decoding import with_partitions
from ..records.frame_reader import WHOLE_FILE, ByteRange, map_file
from ..records.numbered import Records
from ..records.stream import stream
from ..schema.dtypes import Array
from ..schema.ragged import row_holding, splits_of
from ..storage.files import File, LocalFile
from ..tables.sources import StoredSource
from . import tasks
from .formats import IMAGES, TFRECORD, OutputSpec, images
from .formats.tfrecord import Frames
from .tasks import Converted, TaskResult, Workers

# A whole file or a byte range of one; numbers of the shared `Records`; or a `Reader` whose order
# cannot be divided.
_Chunk: TypeAlias = tuple[File, ByteRange] | np.ndarray | Reader


class _WriteTask(NamedTuple):
    """Skip `skip` records of the chunks, and then write one file for each of the `counts`."""

    chunks: list[_Chunk]
    skip: int = 0
    counts: tuple[int, ...] = (ALL_RECORDS,)


def convert_records(source: StoredSource, spec: OutputSpec, workers: Workers) -> Converted:
    """Write the target's files in the scratch folder."""
    if source.features is not None and (spec.format != TFRECORD or spec.max_shard_bytes):
        # The records must be looked at before they are written, but a transform runs only once.
        (path,) = convert_records(source, OutputSpec(TFRECORD), workers).paths
        file = LocalFile(path, os.path.getsize(path))
        source = StoredSource([file], Settings(compression=""), features=source.features)
        workers = workers.on_this_disk()
    settings, records = source.settings, source.data if isinstance(source.data, Records) else None
    reader = Reader(source.data, settings, copies_any=True)
    can_divide = records is not None or (settings.is_in_order and settings.limit is None)
    if not (can_divide and all(file.is_picklable for file in source.files)):
        workers = workers.alone()
    # Tasks return their damage, so that a user's `on_error` is called in this process.
    settings = replace(settings, on_error="skip" if settings.skips else "raise", progress=False)
    reading = _Reading(settings, records, source.files[:16], _partition_keys(source, reader))
    with workers.sharing(reading) as workers:
        scanner = _Scanner(_chunks(source, reader, spec, workers), spec, workers)
        spec = _with_columns(spec, source, reader.source, scanner)
        writes = [_WriteTask([chunk]) for chunk in scanner.chunks]
        if spec.is_sharded and records is None:
            writes = scanner.shard_tasks()
        return workers.write(partial(_Reading.read, spec=spec), writes, spec)


def _partition_keys(source: StoredSource, reader: Reader) -> set[str]:
    """A `Dataset` gives those that it reads, and payloads of other kinds get none."""
    keys = {key for file in source.files for key in file.partitions}
    if source.parts:
        return {key for key in keys if any(part.decoder.wants(key) for part in source.parts)}
    return keys if keys and holds_examples(reader.source, source.settings.framing) else set()


def _chunks(
    source: StoredSource, reader: Reader, spec: OutputSpec, workers: Workers
) -> list[_Chunk]:
    """The records of `Dataset`s are counted already, so each shard is a chunk of theirs."""
    if isinstance(data := source.data, Records):
        numbers = tasks.numbers_to_write(len(data), source.settings)
        # However few bytes a transform gets, it may be slow.
        parts = workers.parts(len(numbers) * data.mean_size, is_slow=source.features is not None)
        bounds = tasks.cut(spec, len(numbers), partial(data.size_of, numbers), parts)
        return [*np.split(numbers, bounds[1:-1])]
    if not workers.is_parallel:
        return [reader]
    chunk_bytes = tasks.task_bytes(sum(file.size or 0 for file in data))
    split = partial(_Reading.split, chunk_bytes=chunk_bytes)
    return [chunk for result in workers.run(split, data) for chunk in result.value]


def _with_columns(
    spec: OutputSpec, source: StoredSource, first: FilesOrRecords, scanner: _Scanner
) -> OutputSpec:
    """The spec with the columns to write: the declared ones, or those that fit all records."""
    schema, names, settings = source.schema, source.names, source.settings
    if spec.format == IMAGES and schema is not None:
        names, schema = list(schema), None
    elif spec.format == TFRECORD and source.parts:  # Features are no reason to change payloads.
        schema = None
    if schema is None and names:
        names = [*names, spec.label] if spec.label else names
        find_keys(first, settings.framing, names)
    if spec.format == IMAGES:
        statistics = scanner.scan(names, spec.detail)
        keys = images.find_keys(statistics, spec.label, source.schema or source.features)
        spec.require_images(bool(keys.images) or not statistics.records)
        return replace(spec, image_keys=keys)
    if schema is not None:
        metadata, statistics = tables.declared_metadata(schema), Statistics()
        if spec.detail and (text := tables.may_be_text(metadata)):
            statistics = scanner.scan([key for key, _ in text.values()], spec.detail)
    elif spec.format == TFRECORD and names is None and not settings.origin:
        return spec
    elif spec.as_records and not (spec.images or source.features or settings.origin):
        return replace(spec, names=names)
    else:
        statistics = scanner.scan(names, spec.detail)
        spec.require_images(bool(statistics.image_keys()) or not statistics.records)
        if statistics.mixed_keys():  # This raises at the record that differs.
            sample_statistics(first, settings.framing, names, None)
        statistics.check_column_size(statistics.records)
        known = None if spec.images else source.features
        metadata = tables.inferred_metadata(statistics, known, spec.images)
    if Detail.TEXT in spec.detail:
        metadata = tables.with_text(metadata, statistics)
    return replace(spec, metadata=tables.with_origin(metadata) if settings.origin else metadata)


class _Scanner:
    """The first round of tasks, which also notes the chunks' counts and their frames' sizes."""

    def __init__(self, chunks: list[_Chunk], spec: OutputSpec, workers: Workers) -> None:
        self.chunks, self._spec, self._workers = chunks, spec, workers
        self._counts: list[int] = []
        self._sizes: list[Array] = []

    def scan(self, names: Names, detail: Detail | None) -> Statistics:
        """Count the chunks' records, and unless `detail` is None compute their statistics."""
        total, wants_sizes = Statistics(), bool(self._spec.max_shard_bytes)
        scan = partial(_Reading.scan, names=names, detail=detail, wants_sizes=wants_sizes)
        with closing(self._workers.run(scan, self.chunks, "scanned")) as results:
            for result in results:
                statistics, sizes = result.value
                total.merge(statistics)
                self._counts.append(result.records)
                self._sizes += sizes
        return total

    def shard_tasks(self) -> list[_WriteTask]:
        """Each shard holds consecutive records, so the shards in order are the records in order."""
        if not self._counts:
            self.scan(None, None)
        chunk_splits = splits_of(np.array(self._counts))
        bounds = tasks.cut(self._spec, sum(self._counts), partial(np.concatenate, self._sizes))

        def chunk_of(record: int) -> int:
            return min(int(row_holding(chunk_splits, record)), len(self.chunks) - 1)

        # Shards that begin in one chunk share a task, so that the chunk is read only once for them.
        writes = []
        for first, group in groupby(pairwise(bounds), lambda shard: chunk_of(shard[0])):
            own = list(group)
            chunks = self.chunks[first : chunk_of(own[-1][1]) + 1]
            counts = tuple(end - start for start, end in own)
            writes.append(_WriteTask(chunks, own[0][0] - int(chunk_splits[first]), counts))
        return writes


@dataclass
class _Reading:
    """The workers' side: `split`, `scan` and `read` are the tasks.

    Attributes:
        records: Those of the `Dataset`s, if the chunks are their numbers.
        first_files: Their images tell every task alike whether a key holds masks.
        partitions: The keys of `key=value` folders that copied payloads are to gain.
    """

    settings: Settings
    records: Records | None
    first_files: Sequence[File]
    partitions: set[str]

    def split(self, file: File, _: TaskResult, chunk_bytes: int) -> list[_Chunk]:
        """Chunks of about `chunk_bytes`. A compressed file can only be read from its start."""
        file.pin_version()  # Every later task must read the same version.
        size, framing = file.size or 0, replace(self.settings.framing, checks_payloads=False)
        if size < 2 * chunk_bytes or compression_of(file, framing.compression):
            return [(file, WHOLE_FILE)]
        # Damage is ignored here, because the task that reads its chunk reports it.
        found = map_file(file, framing, lambda error: None)
        rows = np.unique(found.offsets.searchsorted(np.arange(chunk_bytes, size, chunk_bytes)))
        rows = rows[(rows > 0) & (rows < len(found.offsets))]
        numbers = rows if found.numbers is None else found.numbers[rows]
        if part := file.part:  # The reader applies the slice. No chunk should lie wholly outside.
            is_inside = (numbers > part.first) & (numbers < part.first + part.size)
            rows, numbers = rows[is_inside], numbers[is_inside]
        starts = found.offsets[rows].tolist()
        ranges = map(ByteRange, [0, *starts], [*starts, None], [0, *numbers.tolist()])
        return [(file, each) for each in ranges]

    def scan(
        self,
        chunk: _Chunk,
        result: TaskResult,
        names: Names,
        detail: Detail | None,
        wants_sizes: bool,
    ) -> tuple[Statistics, list[Array]]:
        sizes = []

        def to_decode(events: Iterator[Event]) -> Iterator[Event]:
            for event in events:
                if isinstance(event, Block):
                    result.count(len(event))
                    if wants_sizes:
                        lengths = self._as_copied(event).payloads.lengths
                        sizes.append((lengths + FRAMING_BYTES).astype(np.uint32))
                if detail is not None or not isinstance(event, Block):  # Damage is passed on.
                    yield event

        with closing(self._events([chunk])) as events:
            statistics = collect_statistics(
                to_decode(events),
                self.settings.framing,
                names,
                detail=detail or Detail.NONE,
                allow_mixed=True,
                on_damage=result.damage.append,
                threads=self.settings.threads,
            )
        return statistics, sizes

    def read(self, task: _WriteTask, result: TaskResult, spec: OutputSpec) -> Generator[Any]:
        """For each of the task's files, the batches that `OutputSpec` describes."""
        with closing(self._events(task.chunks)) as events:
            cursor = BlockCursor(events)
            for _ in cursor.take(task.skip):
                result.count(0)
            for count in task.counts:
                with closing(self._batches(cursor.take(count), result, spec)) as batches:
                    yield batches

    def _events(self, chunks: Iterable[_Chunk]) -> Generator[Event]:
        for chunk in chunks:
            if isinstance(chunk, Reader):
                yield from chunk.blocks(BlockSizer())
            elif isinstance(chunk, tuple):
                file, byte_range = chunk
                yield from stream([file], self.settings.framing, BlockSizer(), None, byte_range)
            elif self.records is not None:
                yield from self.records.read(chunk, BlockSizer())

    def _as_copied(self, block: Block) -> Block:
        return with_partitions(block, self.partitions.__contains__) if self.partitions else block

    def _batches(self, events: Iterable[Event], result: TaskResult, spec: OutputSpec) -> Any:
        settings = self.settings
        settings = replace(settings, on_error=result.damage.append) if settings.skips else settings
        decode = partial(decoded_blocks, events, settings=settings)
        if spec.image_keys:
            decoder = Decoder(columns_of(spec.image_keys.schema), is_inferred=True)
            return decode(decoder, finish=partial(images.to_records, decoder))
        if spec.metadata:
            table = tables.TableDecoder(spec.metadata)
            offer_first_images(table, self.records or self.first_files, settings.framing)
            return decode(table, finish=table.to_table)
        if spec.as_records:
            stored = SchemalessDecoder(spec.names)
            return decode(stored, finish=lambda decoded: list(stored.to_records(decoded)))
        blocks = map(self._as_copied, ErrorHandler(settings.on_error).without_errors(events))
        return (
            Frames(*frame_all(b.payloads.lengths, partial(copy_spans, b.buffer, b.payloads)))
            for b in blocks
        )
