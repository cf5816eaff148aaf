"""From TFRecord files to any format: dividing the work into tasks, and joining their results.

A first pass scans the records, where the columns or the shards' bounds depend on them. A second
writes the files.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, pairwise
from typing import Any

import numpy as np

from ..errors import warn
from ..inference.schemas import find_keys, sample_statistics
from ..inference.statistics import Statistics, collect_statistics
from ..inference.values import Detail
from ..progress import Progress
from ..reading.damage import Reporter
from ..reading.options import Settings
from ..schema.splits import row_holding, splits_of
from ..storage.files import SourceFile
from ..tables.tabular import declared_metadata, inferred_metadata, with_text
from ..writing.shards import cuts_by_size
from . import tasks
from .formats import TFRECORD
from .formats.interface import OutputSpec
from .options import ConvertOptions
from .tasks import InputChunk, TaskResult, WriteTask
from .workers import ScratchFolder, map_tasks

# Large uncompressed files are split so as to give about this many chunks, within these sizes.
_CHUNKS = 64
_CHUNK_BYTES = (4 << 20, 256 << 20)


class Exporter:
    """Call `with_columns` and then `write`, after which `records` is the number written.

    With no executor, all the files are one chunk, and the tasks run in this process.
    """

    def __init__(
        self,
        files: list[SourceFile],
        options: ConvertOptions,
        settings: Settings,
        executor: Executor | None,
        scratch: ScratchFolder,
        report: Reporter,
    ) -> None:
        self._files, self._options, self._settings = files, options, settings
        self._executor, self._scratch, self._report = executor, scratch, report
        # Tasks return their damage, so that a user's `on_error` is called in this process.
        on_error: Any = "skip" if settings.skips else "raise"
        self._task_settings = replace(settings, on_error=on_error, progress=False)
        self._scans: list[TaskResult] = []
        self.records = 0
        self._chunks = [InputChunk(files)]
        if executor:
            size = int(np.clip(sum(file.size or 0 for file in files) // _CHUNKS, *_CHUNK_BYTES))
            split = partial(tasks.split_file, self._task_settings, size)
            self._chunks = list(chain.from_iterable(map_tasks(executor, split, files)))

    def with_columns(self, spec: OutputSpec) -> OutputSpec:
        """The spec with the columns to write: the declared ones, or those that fit all records."""
        files, options, settings = self._files, self._options, self._settings
        schema, names = options.declared, options.names
        if spec.format.holds_only_images and schema is not None:
            names, schema = list(schema), None
        if names:
            names = [*names, options.label] if options.label else names
            find_keys(files, settings.framing, names)
        text = Detail.TEXT if options.strings else Detail.NONE
        if schema is not None:
            metadata = declared_metadata(schema)
            if text:
                collect = partial(collect_statistics, detail=text, allow_mixed=True)
                metadata = with_text(metadata, self._scan(collect))
            return replace(spec, metadata=metadata)
        is_copy = spec.format == TFRECORD and names is None
        if is_copy or (spec.as_records and not options.decode_images):
            return replace(spec, names=names)

        needs_images = spec.format.holds_only_images or options.decode_images
        detail = text | (Detail.IMAGE_SHAPES if needs_images else Detail.NONE)
        statistics = self._scan(
            partial(collect_statistics, names=names, detail=detail, allow_mixed=True)
        )
        if spec.format.holds_only_images:
            keys = spec.format.load().find_keys(statistics, options.label, options.declared)
            return replace(spec, as_records=True, names=keys.as_stored(), image_keys=keys)
        if options.decode_images and statistics.records and not statistics.image_keys():
            warn("no key holds encoded images throughout, so none were decoded")
        if statistics.mixed_keys():
            sample_statistics(files, settings.framing, names, None)  # Raises at that record.
        statistics.check_column_size(statistics.records)
        metadata = inferred_metadata(statistics, options.decode_images, options.image_size)
        return replace(spec, metadata=with_text(metadata, statistics) if text else metadata)

    def write(self, spec: OutputSpec) -> list[str]:
        """The local paths of the target's files, in order."""
        if not self._options.is_sharded:
            return [self._write_one(spec)]
        with closing(self._write(spec, self._shard_tasks())) as paths:
            return list(paths)

    def _scan(self, collect: tasks.Collect | None) -> Statistics:
        wants_sizes, total = bool(self._options.max_shard_bytes), Statistics()
        scan = partial(tasks.scan_chunk, self._task_settings, collect, wants_sizes)
        with closing(self._run(scan, self._chunks, "scanned")) as results:
            for result in results:
                total.merge(result.statistics)
                self._scans.append(replace(result, statistics=Statistics()))
        return total

    def _shard_tasks(self) -> list[WriteTask]:
        """Each shard holds consecutive records, so the shards in order are the records in order."""
        if not self._scans:
            self._scan(None)
        chunk_splits = splits_of(np.array([scan.records for scan in self._scans]))
        total, shards = int(chunk_splits[-1]), self._options.shards or 1
        if self._options.max_shard_bytes and total:
            sizes = np.concatenate([sizes for scan in self._scans for sizes in scan.frame_sizes])
            bounds = cuts_by_size(splits_of(sizes), self._options.max_shard_bytes)
        else:
            bounds = [total * shard // shards for shard in range(shards + 1)]

        def chunk_of(record: int) -> int:
            return min(int(row_holding(chunk_splits, record)), len(self._chunks) - 1)

        # Shards that begin in one chunk share a task, so that the chunk is read only once for them.
        writes = []
        for first, group in groupby(pairwise(bounds), lambda shard: chunk_of(shard[0])):
            own = list(group)
            chunks = self._chunks[first : chunk_of(own[-1][1]) + 1]
            counts = tuple(end - start for start, end in own)
            writes.append(WriteTask(chunks, own[0][0] - int(chunk_splits[first]), counts))
        return writes

    def _write_one(self, spec: OutputSpec) -> str:
        is_split = len(self._chunks) > 1
        # Tasks leave decoded batches, to be written here, if their files could not be joined. The
        # same goes for a folder that would be uploaded, since an object store has no empty folders.
        spools = (is_split and not spec.can_concatenate) or (
            spec.format.is_folder and self._scratch.url is not None
        )
        writes = [WriteTask([chunk]) for chunk in self._chunks]
        joined = os.path.join(self._scratch.path, "joined")
        with closing(self._write(spec, writes, spools)) as paths:
            if spools:
                tasks.write_batches(spec, chain.from_iterable(map(tasks.read_spool, paths)), joined)
            elif is_split:
                _concatenate(paths, joined)
            else:
                (joined,) = paths
        return joined

    def _write(
        self, spec: OutputSpec, writes: list[WriteTask], spools: bool = False
    ) -> Generator[str]:
        write = partial(tasks.write_files, self._task_settings, spec, self._scratch, spools)
        with closing(self._run(write, writes, "converted")) as results:
            for result in results:
                undecodable = sum(error.kind == "content" for error in result.damage)
                self.records += result.records - undecodable
                yield from map(self._scratch.fetch, result.files)

    def _run(
        self, task: Callable[..., TaskResult], items: list[Any], verb: str
    ) -> Generator[TaskResult]:
        with Progress(self._settings.progress, verb) as progress:
            if self._executor:
                results = map_tasks(self._executor, task, items)
            else:
                results = (task(item, progress.add) for item in items)
            with closing(results):
                for result in results:
                    progress.add(result.records if self._executor else 0)
                    for error in result.damage:
                        self._report(error)
                    yield result


def _concatenate(paths: Iterable[str], joined: str) -> None:
    with open(joined, "xb") as output:
        for path in paths:
            with open(path, "rb") as file:
                shutil.copyfileobj(file, output, 1 << 20)
            os.remove(path)
