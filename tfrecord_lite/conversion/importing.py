"""From any other format to one TFRecord file."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator
from contextlib import closing

from ..errors import TFRecordError
from ..progress import Progress
from ..records.names import partition_keys, warn_of_dropped_keys
from ..schema.schema import Schema
from ..storage.files import SourceFile
from ..storage.local import LocalFile
from .detect import local_copy
from .formats import Format
from .formats.interface import Batches, ColumnSelection, LocalSource, OutputSpec
from .formats.tfrecord import Framed, to_frames
from .options import ConvertOptions


def import_records(
    format: Format,
    files: list[SourceFile],
    path: str,
    spec: OutputSpec,
    options: ConvertOptions,
    limit: int | None,
    progress: Progress,
) -> int:
    """Write the first `limit` records of the files to `path`, and return their number."""
    folder, written = os.path.dirname(path), 0
    copies = [file if isinstance(file, LocalFile) else local_copy(file, folder) for file in files]
    sources = [LocalSource(copy.name, copy.path) for copy in copies]

    def limited(frames: Iterator[Framed]) -> Iterator[Framed]:
        nonlocal written
        for data, bounds in frames:
            bounds = bounds if limit is None else bounds[: limit - written + 1]
            written += len(bounds) - 1
            progress.add(len(bounds) - 1)
            yield data[: bounds[-1]], bounds
            if written == limit:
                return

    selection = ColumnSelection(options.names, options.declared)
    with closing(read_frames(format, sources, options.declared, selection)) as frames:
        spec.format.load().write(path, limited(frames), spec)
    return written


def read_frames(
    format: Format, sources: list[LocalSource], schema: Schema | None, selection: ColumnSelection
) -> Generator[Framed]:
    """The records of the sources, encoded under `schema` or else as their metadata says."""
    each_source = format.load().read(sources, selection)
    folder_keys = list(filter(selection.wants, partition_keys([name for name, _ in sources])))
    for source, batches in zip(sources, each_source, strict=True):
        with source.named_in_errors(), closing(batches):
            yield from _encode(batches, schema, folder_keys)


def _encode(batches: Batches, schema: Schema | None, folder_keys: list[str]) -> Iterator[Framed]:
    """`folder_keys` come from folder names such as `year=2024`, and are not imported.

    The first batch of all warns of those that it has no column for, and empties the list.
    """
    first_record = 0
    for metadata, batch in batches:
        warn_of_dropped_keys(key for key in folder_keys if key not in batch.columns)
        folder_keys.clear()
        try:
            yield from to_frames(metadata, batch, schema)
        except TFRecordError as error:
            error.record = None if error.record is None else error.record + first_record
            raise
        first_record += len(batch)
