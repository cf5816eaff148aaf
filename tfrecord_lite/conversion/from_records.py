"""From TFRecord files or `Dataset`s to any format.

The records are cut into *chunks* of consecutive ones. Where the columns or the shards' bounds
depend on the records, a first round of tasks scans the chunks. A second writes the files.
"""

from __future__ import annotations

import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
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
    Names,
    find_keys,
    holds_examples,
    offer_first_images,
    sample_statistics,
)
from ..inference.statistics import Statistics, collect_statistics
from ..inference.values import Detail
from ..reading.options import Reporter, Settings
from ..reading.reader import Reader, decoded_blocks
from ..records.blocks import Block, BlockCursor, BlockSizer, Event
from ..records.compression import compression_of
from ..records.decoding import with_partitions
from ..records.frame_reader import WHOLE_FILE, ByteRange, Framing, map_file
from ..records.numbered import Records
from ..records.stream import stream
from ..schema.dtypes import Array
from ..schema.splits import row_holding, splits_of
from ..storage.files import File
from ..storage.local import LocalFile
from ..tables.sources import StoredSource
from .formats import IMAGES, TFRECORD, OutputSpec, images
from .formats.tfrecord import Frames
from .options import WITH_IMAGE_FEATURE, ConvertOptions
from .tasks import Converted, Sharding, TaskResult, Workers, even_ranges, task_bytes

_ALL_RECORDS = 1 << 62


class _FileChunk(NamedTuple):
    """A whole file, or a byte range of one."""

    file: File
    byte_range: ByteRange = WHOLE_FILE


# An array has numbers of the shared `Records`. A `Reader` has an order that cannot be divided.
_Chunk: TypeAlias = _FileChunk | np.ndarray | Reader


class _WriteTask(NamedTuple):
    """Skip `skip` records of the chunks, and then write one file for each of the `counts`."""

    chunks: list[_Chunk]
    skip: int = 0
    counts: tuple[int, ...] = (_ALL_RECORDS,)


def convert_records(
    source: StoredSource,
    spec: OutputSpec,
    options: ConvertOptions,
    settings: Settings,
    workers: Workers,
) -> tuple[OutputSpec, Converted]:
    """Write the target's files in the scratch folder. The spec comes back with its columns."""
    if source.features is not None and (spec.format != TFRECORD or options.max_shard_bytes):
        # The records must be looked at before they are written, but a transform runs only once.
        with _planned(source, settings, workers) as plan:
            paths = plan.write(OutputSpec(TFRECORD), None).paths
        files = [LocalFile(path, os.path.getsize(path)) for path in paths]
        source = StoredSource(files, features=source.features)
        settings, workers = Settings(compression=""), workers.on_this_disk()
    with _planned(source, settings, workers, bool(options.max_shard_bytes)) as plan:
        spec = plan.with_columns(spec, options)
        return spec, plan.write(spec, options.sharding)


@contextmanager
def _planned(
    source: StoredSource, settings: Settings, workers: Workers, wants_sizes: bool = False
) -> Iterator[_Plan]:
    reader = Reader(source.data, settings, copies_any=True)
    records = reader.records if source.parts and settings.epochs == 1 else None
    is_in_order = not (settings.shuffle or settings.shard) and settings.limit is None
    can_divide = records is not None or (is_in_order and settings.epochs == 1)
    if not (can_divide and all(file.is_picklable for file in source.files)):
        workers = workers.alone()
    with workers.sharing(records):
        yield _Plan(source, reader, records, workers, wants_sizes)


class _Reading(NamedTuple):
    """How tasks read.

    Attributes:
        partitions: The keys of `key=value` folders that copied payloads are to gain.
        first_files: Their images tell every task alike whether a key holds masks.
    """

    settings: Settings
    partitions: frozenset[str]
    first_files: Sequence[File]

    def events(self, records: Records, chunks: Iterable[_Chunk]) -> Generator[Event]:
        for chunk in chunks:
            if isinstance(chunk, Reader):
                yield from chunk.blocks(BlockSizer())
            elif isinstance(chunk, _FileChunk):
                framing = self.settings.framing
                yield from stream([chunk.file], framing, BlockSizer(), None, chunk.byte_range)
            else:
                yield from records.read(chunk, BlockSizer())

    def as_copied(self, block: Block) -> Block:
        return with_partitions(block, self.partitions.__contains__) if self.partitions else block


class _Plan:
    """The chunks of one conversion, and what a scan of them has found."""

    def __init__(
        self,
        source: StoredSource,
        reader: Reader,
        records: Records | None,
        workers: Workers,
        wants_sizes: bool,
    ) -> None:
        self._source, self._reader, self._records, self._workers = source, reader, records, workers
        self._framing, self._wants_sizes = reader.settings.framing, wants_sizes
        self._counts: list[int] = []
        self._sizes: list[Array] = []
        # Tasks return their damage, so that a user's `on_error` is called in this process.
        on_error: Any = "skip" if self._framing.recovers else "raise"
        settings = replace(reader.settings, on_error=on_error, progress=False, origin=source.origin)
        self._reading = _Reading(settings, self._partition_keys(), source.files[:16])
        self._chunks: list[_Chunk] = [reader]
        if records is not None:
            self._numbers = numbers = reader.numbers()
            size = len(numbers) * records.mean_size * workers.is_parallel
            # However few bytes a transform gets, it may be slow.
            is_slow = workers.is_parallel and source.features is not None
            ranges = even_ranges(len(numbers), size, is_slow)
            self._chunks = [numbers[each.start : each.stop] for each in ranges]
        elif workers.is_parallel:
            size = task_bytes(sum(file.size or 0 for file in source.files))
            results = workers.run(partial(_split_file, self._framing, size), source.files)
            self._chunks = [chunk for result in results for chunk in result.value]

    def _partition_keys(self) -> frozenset[str]:
        """A `Dataset` gives those that it reads, and payloads of other kinds get none."""
        keys = {key for file in self._source.files for key in file.partitions}
        if parts := self._source.parts:
            return frozenset(key for key in keys if any(part.decoder.wants(key) for part in parts))
        has_keys = keys and holds_examples(self._reader.source, self._framing)
        return frozenset(keys if has_keys else ())

    def with_columns(self, spec: OutputSpec, options: ConvertOptions) -> OutputSpec:
        """The spec with the columns to write: the declared ones, or those that fit all records."""
        source, detail = self._source, options.detail(spec.format)
        schema, names = source.schema, source.names
        if schema is not None and options.images:
            raise ValueError(WITH_IMAGE_FEATURE)
        if spec.format == IMAGES and schema is not None:
            names, schema = list(schema), None
        elif spec.format == TFRECORD and source.parts:  # Features are no reason to change payloads.
            schema = None
        if schema is None and names:
            names = [*names, options.label] if options.label else names
            find_keys(self._reader.source, self._framing, names)
        if spec.format == IMAGES:
            statistics = self._scan(names, detail)
            keys = images.find_keys(statistics, options.label, source.schema or source.features)
            return replace(spec, image_keys=keys)
        if schema is not None:
            metadata = tables.declared_metadata(schema)
            if detail and (text := tables.may_be_text(metadata)):
                statistics = self._scan([key for key, _ in text.values()], detail)
                metadata = tables.with_text(metadata, statistics)
        elif spec.format == TFRECORD and names is None and not source.origin:
            return spec
        elif spec.as_records and not (options.images or source.features or source.origin):
            return replace(spec, names=names)
        else:
            metadata = self._fitted(names, detail, options)
        return replace(spec, metadata=tables.with_origin(metadata) if source.origin else metadata)

    def _fitted(self, names: Names, detail: Detail, options: ConvertOptions) -> tables.Metadata:
        statistics = self._scan(names, detail)
        options.require_images(bool(statistics.image_keys()) or not statistics.records)
        if statistics.mixed_keys():  # This raises at the record that differs.
            sample_statistics(self._reader.source, self._framing, names, None)
        statistics.check_column_size(statistics.records)
        metadata = tables.inferred_metadata(statistics, options.images)
        if self._source.features and not options.images:
            metadata = tables.with_features(metadata, statistics, self._source.features)
        return tables.with_text(metadata, statistics) if Detail.TEXT in detail else metadata

    def _scan(self, names: Names, detail: Detail | None) -> Statistics:
        """Count the chunks' records, and unless `detail` is None compute their statistics."""
        scan = partial(_scan_chunk, self._reading, names, detail, self._wants_sizes)
        total = Statistics()
        with closing(self._workers.run(scan, self._chunks, "scanned")) as results:
            for result in results:
                statistics, sizes = result.value
                total.merge(statistics)
                self._counts.append(result.records)
                self._sizes += sizes
        return total

    def write(self, spec: OutputSpec, sharding: Sharding | None) -> Converted:
        """With no `sharding`, the file of each chunk stays apart."""
        read = partial(_read_files, self._reading, spec)
        if sharding and any(sharding):
            return self._workers.write(read, self._shard_tasks(sharding), spec, joins=False)
        tasks = [_WriteTask([chunk]) for chunk in self._chunks]
        return self._workers.write(read, tasks, spec, joins=sharding is not None)

    def _shard_tasks(self, sharding: Sharding) -> list[_WriteTask]:
        """Each shard holds consecutive records, so the shards in order are the records in order."""
        if self._records is not None:
            sizes = partial(self._records.size_of, self._numbers)
            bounds = sharding.bounds(len(self._numbers), sizes)
            return [_WriteTask([self._numbers[start:end]]) for start, end in pairwise(bounds)]
        if not self._counts:
            self._scan(None, None)
        chunk_splits = splits_of(np.array(self._counts))
        bounds = sharding.bounds(int(chunk_splits[-1]), partial(np.concatenate, self._sizes))

        def chunk_of(record: int) -> int:
            return min(int(row_holding(chunk_splits, record)), len(self._chunks) - 1)

        # Shards that begin in one chunk share a task, so that the chunk is read only once for them.
        tasks = []
        for first, group in groupby(pairwise(bounds), lambda shard: chunk_of(shard[0])):
            own = list(group)
            chunks = self._chunks[first : chunk_of(own[-1][1]) + 1]
            counts = tuple(end - start for start, end in own)
            tasks.append(_WriteTask(chunks, own[0][0] - int(chunk_splits[first]), counts))
        return tasks


def _split_file(
    framing: Framing, chunk_bytes: int, _: Any, file: File, result: TaskResult
) -> list[_FileChunk]:
    """Chunks of about `chunk_bytes`. A compressed file can only be read from its start."""
    file.pin_version()  # Every later task must read the same version.
    size = file.size or 0
    if size < 2 * chunk_bytes or compression_of(file, framing.compression):
        return [_FileChunk(file)]
    # Damage is ignored here, because the task that reads its chunk reports it.
    found = map_file(file, replace(framing, checks_payloads=False), lambda error: None)
    rows = np.unique(found.offsets.searchsorted(np.arange(chunk_bytes, size, chunk_bytes)))
    rows = rows[(rows > 0) & (rows < len(found.offsets))]
    numbers = rows if found.numbers is None else found.numbers[rows]
    if part := file.part:  # The reader applies the slice. No chunk should lie wholly outside it.
        is_inside = (numbers > part.first) & (numbers < part.first + part.size)
        rows, numbers = rows[is_inside], numbers[is_inside]
    starts, numbers = found.offsets[rows].tolist(), numbers.tolist()
    return [
        _FileChunk(file, ByteRange(*bounds))
        for bounds in zip([0, *starts], [*starts, None], [0, *numbers], strict=True)
    ]


def _scan_chunk(
    reading: _Reading,
    names: Names,
    detail: Detail | None,
    wants_sizes: bool,
    records: Records,
    chunk: _Chunk,
    result: TaskResult,
) -> tuple[Statistics, list[Array]]:
    sizes = []

    def to_decode(events: Iterator[Event]) -> Iterator[Event]:
        for event in events:
            if isinstance(event, Block):
                result.count(len(event))
                if wants_sizes:
                    lengths = reading.as_copied(event).payloads.lengths
                    sizes.append((lengths + FRAMING_BYTES).astype(np.uint32))
            if detail is not None or not isinstance(event, Block):  # Damage is always passed on.
                yield event

    with closing(reading.events(records, [chunk])) as events:
        statistics = collect_statistics(
            to_decode(events),
            reading.settings.framing,
            names,
            detail=detail or Detail.NONE,
            allow_mixed=True,
            on_damage=result.damage.append,
            threads=reading.settings.threads,
        )
    return statistics, sizes


def _read_files(
    reading: _Reading, spec: OutputSpec, records: Records, task: _WriteTask, result: TaskResult
) -> Generator[Iterable[Any]]:
    """For each of the task's files, the batches that `OutputSpec` describes."""
    with closing(reading.events(records, task.chunks)) as events:
        cursor = BlockCursor(events)
        for _ in cursor.take(task.skip):
            result.count(0)
        for count in task.counts:
            with closing(_batches(reading, spec, records, cursor.take(count), result)) as batches:
                yield batches


def _batches(
    reading: _Reading,
    spec: OutputSpec,
    records: Records,
    events: Iterable[Event],
    result: TaskResult,
) -> Generator[Any]:
    settings = reading.settings
    settings = replace(settings, on_error=result.damage.append) if settings.skips else settings
    decode = partial(decoded_blocks, events, settings=settings)
    if spec.image_keys:
        decoder = Decoder(columns_of(spec.image_keys.schema), is_inferred=True)
        yield from decode(decoder, finish=partial(images.to_records, decoder))
    elif spec.metadata:
        table = tables.TableDecoder(spec.metadata)
        offer_first_images(table, records or reading.first_files, settings.framing)
        yield from decode(table, finish=table.to_table)
    elif spec.as_records:
        stored = SchemalessDecoder(spec.names)
        yield from decode(stored, finish=lambda decoded: list(stored.to_records(decoded)))
    else:
        for block in map(reading.as_copied, Reporter(settings.on_error).without_errors(events)):
            copy = partial(copy_spans, block.buffer, block.payloads)
            yield Frames(*frame_all(block.payloads.lengths, copy))
