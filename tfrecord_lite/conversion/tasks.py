"""The work of an export, in tasks that any process can run, and run twice without harm.

There are three: split a file into chunks, scan a chunk, and write files from some chunks. A task
writes only under random names, which it returns. Whatever a failed attempt left behind is never
referred to, and is removed with the scratch folder.
"""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..codec.decode.decoder import BlockDecoder, Decoder, columns_of
from ..codec.decode.schemaless import SchemalessDecoder
from ..codec.wire.frames import FRAMING_BYTES
from ..codec.wire.spans import Bytes, Spans
from ..errors import CorruptRecordError
from ..inference.statistics import Statistics, collect_statistics
from ..reading.options import Settings
from ..reading.reader import Reader, decoded_blocks
from ..records.block_size import BlockSizer
from ..records.blocks import Block, BlockCursor, Event
from ..records.compression import compression_of
from ..records.file_map import map_file
from ..records.frame_reader import WHOLE_FILE, ByteRange
from ..records.stream import stream
from ..schema.dtypes import Array
from ..storage.files import SourceFile
from ..tables.tabular import ColumnBatchDecoder
from .formats.interface import OutputSpec
from .formats.raw_pixels import PngDecoder
from .formats.tfrecord import Reframer
from .workers import ScratchFolder, raise_if_stopped

_ALL_RECORDS = 1 << 62
# Called with the number of records in each block, to show the progress of a task that runs here.
OnRecords: TypeAlias = Callable[[int], None] | None
# `collect_statistics`, with its options bound.
Collect: TypeAlias = Callable[[Iterator[Event], Settings], Statistics]


class InputChunk(NamedTuple):
    """Consecutive records of the source: whole files, or a byte range of one."""

    files: list[SourceFile]
    byte_range: ByteRange = WHOLE_FILE


class WriteTask(NamedTuple):
    """Skip `skip` records of the chunks, and then write one file for each of the `counts`."""

    chunks: list[InputChunk]
    skip: int = 0
    counts: tuple[int, ...] = (_ALL_RECORDS,)


@dataclass
class TaskResult:
    """What a scan or a write found. `files` are names in the scratch folder."""

    records: int = 0
    damage: list[CorruptRecordError] = field(default_factory=list)
    frame_sizes: list[Array] = field(default_factory=list)
    statistics: Statistics = field(default_factory=Statistics)
    files: list[str] = field(default_factory=list)


def split_file(settings: Settings, chunk_bytes: int, file: SourceFile) -> list[InputChunk]:
    """Chunks of about `chunk_bytes`. A compressed file can only be read from its start."""
    file.pin_version()  # Every later task must read the same version.
    size = file.size or 0
    if size < 2 * chunk_bytes or compression_of(file, settings.compression):
        return [InputChunk([file])]
    # Damage is ignored here, because the task that reads its chunk reports it.
    found = map_file(file, replace(settings.framing, checks_payloads=False), lambda error: None)
    rows = np.unique(found.offsets.searchsorted(np.arange(chunk_bytes, size, chunk_bytes)))
    rows = rows[(rows > 0) & (rows < len(found.offsets))]
    numbers = rows if found.numbers is None else found.numbers[rows]
    if part := file.part:  # The reader applies the slice. No chunk should lie wholly outside it.
        is_inside = (numbers > part.first) & (numbers < part.first + part.size)
        rows, numbers = rows[is_inside], numbers[is_inside]
    starts, numbers = found.offsets[rows].tolist(), numbers.tolist()
    return [
        InputChunk([file], ByteRange(*bounds))
        for bounds in zip([0, *starts], [*starts, None], [0, *numbers], strict=True)
    ]


def scan_chunk(
    settings: Settings,
    collect: Collect | None,
    wants_sizes: bool,
    chunk: InputChunk,
    on_records: OnRecords = None,
) -> TaskResult:
    """Count the chunk's records, and with `collect` compute their statistics."""
    result = TaskResult()
    settings = _collecting_damage(settings, result)

    def to_decode(events: Iterator[Event]) -> Iterator[Event]:
        for event in _counted(events, result, on_records):
            if isinstance(event, Block) and wants_sizes:
                sizes = event.payloads.lengths + FRAMING_BYTES
                result.frame_sizes.append(sizes.astype(np.uint32))
            if collect or not isinstance(event, Block):  # Damage is always passed on.
                yield event

    with closing(_read_chunks([chunk], settings)) as events:
        result.statistics = (collect or collect_statistics)(
            to_decode(events),
            settings.framing,
            on_damage=result.damage.append,
            threads=settings.threads,
        )
    return result


def write_files(
    settings: Settings,
    spec: OutputSpec,
    scratch: ScratchFolder,
    spools: bool,
    task: WriteTask,
    on_records: OnRecords = None,
) -> TaskResult:
    """Write files of the target's format, or with `spools` decoded batches for `read_spool`."""
    result, decoder = TaskResult(), _decoder_for(spec)
    settings = _collecting_damage(settings, result)
    write = _write_spool if spools else partial(write_batches, spec)
    with closing(_read_chunks(task.chunks, settings)) as events:
        cursor = BlockCursor(events)
        for _ in cursor.take(task.skip):
            raise_if_stopped()
        for count in task.counts:
            own = _counted(cursor.take(count), result, on_records)
            with closing(decoded_blocks(own, decoder, settings)) as batches:
                result.files.append(scratch.create(partial(write, batches)))
    return result


def write_batches(spec: OutputSpec, batches: Iterable[Any], path: str) -> None:
    """Write one file or folder of the target's format."""

    def at_least_one() -> Iterator[Any]:
        batch = None
        for batch in batches:
            yield batch
        if batch is None and spec.metadata and not spec.as_records:
            yield ColumnBatchDecoder(spec.metadata).empty()  # An empty table still has columns.

    spec.format.load().write(path, at_least_one(), spec)


def _write_spool(batches: Iterable[Any], path: str) -> None:
    with open(path, "xb") as file:
        for batch in batches:
            pickle.dump(batch, file, 5)


def read_spool(path: str) -> Iterator[Any]:
    """The batches that one of this conversion's own tasks left. No user's file is unpickled."""
    with open(path, "rb") as file:
        while file.peek(1):
            yield pickle.load(file)
    os.remove(path)


def _decoder_for(spec: OutputSpec) -> Any:
    """The decoder whose results are the batches that `OutputSpec` describes."""
    if spec.image_keys and spec.image_keys.pixels:
        return PngDecoder(spec.image_keys.pixels, spec.image_keys.as_stored())
    if spec.metadata is None:
        return _RecordsDecoder(SchemalessDecoder(spec.names)) if spec.as_records else Reframer()
    if not spec.as_records:
        return ColumnBatchDecoder(spec.metadata)
    columns = columns_of(spec.metadata.schema)
    return _RecordsDecoder(Decoder(columns, is_inferred=bool(spec.metadata.columns)))


class _RecordsDecoder(BlockDecoder[list[dict[str, Any]]]):
    """Gives another decoder's result as one dict per record."""

    def __init__(self, decoder: Any) -> None:
        self._decoder, self.block_records = decoder, decoder.block_records

    def block_sizes(self, buffer: Bytes, payloads: Spans) -> Iterator[int]:
        yield from self._decoder.block_sizes(buffer, payloads)

    def decode(self, buffer: Bytes, payloads: Spans) -> list[dict[str, Any]]:
        return list(self._decoder.to_records(self._decoder.decode(buffer, payloads)))


def _collecting_damage(settings: Settings, result: TaskResult) -> Settings:
    return replace(settings, on_error=result.damage.append) if settings.skips else settings


def _counted(events: Iterator[Event], result: TaskResult, on_records: OnRecords) -> Iterator[Event]:
    for event in events:
        raise_if_stopped()
        if isinstance(event, Block):
            result.records += len(event)
            if on_records:
                on_records(len(event))
        yield event


def _read_chunks(chunks: list[InputChunk], settings: Settings) -> Generator[Event]:
    for files, byte_range in chunks:
        if byte_range == WHOLE_FILE:
            yield from Reader(files, settings, copies_any=True).blocks(BlockSizer())
        else:
            yield from stream(files, settings.framing, BlockSizer(), byte_range=byte_range)
