"""One conversion from start to end: what was asked, checked, and the steps that it takes."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from ..data.damage import Reporter
from ..data.inference import declared_decoder, is_declared, survey_sample, to_names
from ..data.maintenance import require_free
from ..data.options import Settings, whole_number
from ..data.progress import Progress
from ..data.writer import check_sharding
from ..errors import import_extra
from ..files.compression import to_compression
from ..files.handles import LocalFile, SourceFile
from ..files.shard_names import compression_by_name, shard_name
from ..files.targets import PARTIAL_SUFFIX, Target
from ..schema.features import ImageFeature
from ..schema.schema import to_schema
from . import detection, image_folder, jsonl, records
from .census import Census, CensusTaker, without_sparse
from .exporting import Export
from .importing import import_frames
from .layout import Layout
from .output import Output
from .selection import Selection
from .tasks import Scratch


@dataclass
class Conversion:
    """The arguments of `convert`. After `run`, `records` is the number written."""

    source: Any
    target: Any
    schema: Any
    settings: Settings
    format: str | None = None
    layout: str = "columns"
    shards: int | None = None
    max_shard_bytes: int | None = None
    target_compression: str | None = "auto"
    decode_images: bool = False
    image_size: tuple[int, int] | None = None
    label: str | None = None
    workers: int = 1
    executor: Executor | None = None
    overwrite: bool = False
    records: int = 0

    def __post_init__(self) -> None:
        self.shards, self.max_shard_bytes = check_sharding(self.shards, self.max_shard_bytes)
        self.workers = whole_number("workers", self.workers, least=1)
        if self.layout not in ("columns", "records"):
            raise ValueError(f"layout is 'columns' or 'records', not {self.layout!r}")
        if self.settings.epochs is None:
            raise ValueError("convert cannot take epochs=None: the data would never end")
        if not isinstance(self.target, str | os.PathLike):
            raise TypeError(f"the target of convert is a path or a URL, not {self.target!r}")
        self.decode_images = self.decode_images or self.image_size is not None
        ImageFeature(size=self.image_size)
        self._declared = to_schema(self.schema) if is_declared(self.schema) else None
        self._names = None if self._declared is not None else to_names(self.schema)
        if self._declared is not None:
            declared_decoder(self._declared)
            if self.decode_images:
                raise ValueError("with a schema, decode images by giving them an ImageFeature")
        self._target = Target(self.target, self.settings.storage_options)

    def run(self) -> list[str]:
        """The paths that were written."""
        with ExitStack() as stack:
            downloads = stack.enter_context(tempfile.TemporaryDirectory(prefix="tfrecord_lite-"))
            source_format, sources = detection.open_source(self.source, self.settings, downloads)
            output = self._plain_output(source_format)
            self._require_free(sources, output)
            folder = stack.enter_context(self._work_folder())
            if source_format == "tfrecord":
                return self._export(sources, output, folder, stack)
            return self._import(source_format, sources, output, folder, stack)

    @property
    def _is_sharded(self) -> bool:
        return bool(self.shards or self.max_shard_bytes)

    def _plain_output(self, source_format: str) -> Output:
        """The output, as far as the arguments alone tell it."""
        by_name = detection.by_name(self._target.name)
        format = by_name if self.format is None else detection.checked(self.format)
        if source_format != "tfrecord" and (
            format is None or format == source_format != by_name == "tfrecord"
        ):
            format = "tfrecord"  # `format` named the source, or nothing did.
        if format is None:
            raise ValueError(
                f"the suffix of {self._target.name!r} tells no format. End it in .npz, .npy, .pkl, "
                f".parquet, .jsonl or .tfrecord, or give a format: {', '.join(detection.FORMATS)}."
            )
        compression = to_compression(self.target_compression)
        if compression == "auto":
            compression = compression_by_name(self._target.name)
        if compression and format != "tfrecord" and (format, compression) != ("jsonl", "gzip"):
            raise ValueError(f"{format} cannot be written with {compression} compression")
        if self.layout == "records" and format != "pickle":
            raise ValueError("layout='records' is for pickle alone")
        if format == "images" and self._is_sharded:
            raise ValueError("a folder of images cannot be sharded")
        if self.label is not None and format != "images":
            raise ValueError("label names the subfolders of a folder of images, which this is not")
        if self.decode_images and format in ("images", "tfrecord"):
            raise ValueError(f"{format} holds images encoded, so they cannot be decoded or resized")
        if format == "parquet":
            import_extra("pyarrow.parquet", "parquet", "Parquet")
        return Output(format, compression=compression, as_records=self.layout == "records")

    def _require_free(self, sources: list[Any], output: Output) -> None:
        if self._target.is_folder() and output.format not in ("npy", "images"):
            raise IsADirectoryError(
                errno.EISDIR, "The target is a folder; name a file in it", os.fsdecode(self.target)
            )
        files = [LocalFile(source, 0) if isinstance(source, str) else source for source in sources]
        require_free(self._target, files, self.overwrite)

    @contextmanager
    def _work_folder(self) -> Iterator[str]:
        """Beside the target, so that finished files get there by a rename."""
        beside = os.path.dirname(self._target.partial(self._target.name))
        folder = os.path.join(
            beside, f".{self._target.name[:64]}.{os.urandom(6).hex()}{PARTIAL_SUFFIX}"
        )
        os.mkdir(folder)
        try:
            yield folder
        finally:
            shutil.rmtree(folder if self._target.is_local else beside, ignore_errors=True)

    def _import(
        self, format: str, sources: list[Any], output: Output, folder: str, stack: ExitStack
    ) -> list[str]:
        """Anything but a plain TFRecord target is reached by way of one."""
        settings, path = self.settings, os.path.join(folder, "imported")
        is_reordered = settings.shuffle or settings.shard or settings.epochs != 1
        is_final = output.format == "tfrecord" and not (self._is_sharded or is_reordered)
        limit = None if settings.shuffle else settings.limit
        frames = import_frames(
            format, sources, self._declared, Selection(self._names), limit, folder
        )
        with (
            closing(frames),
            Progress(settings.progress, "converted" if is_final else "read") as progress,
        ):

            def counted() -> Iterator[records.Framed]:
                for data, bounds in frames:
                    self.records += len(bounds) - 1
                    progress.add(len(bounds) - 1)
                    yield data, bounds

            Output("tfrecord", compression=output.compression if is_final else "").write(
                path, counted()
            )
        if is_final:
            return self._publish(output, [path])
        imported = LocalFile(path, os.path.getsize(path))
        imported.name = sources[0] if isinstance(sources[0], str) else sources[0].name
        self.settings, self._names = replace(settings, compression=""), None
        if output.format == "tfrecord":
            self._declared = None
        return self._export([imported], output, folder, stack)

    def _export(
        self, files: list[SourceFile], output: Output, folder: str, stack: ExitStack
    ) -> list[str]:
        executor, scratch = self.executor, Scratch(folder)
        if executor is None and self.workers > 1:
            executor = ProcessPoolExecutor(self.workers)
            stack.callback(executor.shutdown, cancel_futures=True)
        elif executor is not None and not self._target.is_local:
            scratch = Scratch(
                self._target.shown(os.path.basename(folder)), self.settings.storage_options
            )
            stack.callback(scratch.remove_remote)
        export = Export(
            files, self.settings, executor, stack.enter_context(Reporter(self.settings.on_error))
        )
        output = self._fitted(output, files, export)
        if self._is_sharded:
            names = export.write_shards(output, scratch, self.shards, self.max_shard_bytes)
        else:
            names = [export.write_one(output, scratch, folder)]
        self.records = export.records
        return self._publish(output, [scratch.fetch(name, folder) for name in names])

    def _fitted(self, output: Output, files: list[SourceFile], export: Export) -> Output:
        """The output with its columns, after a survey of all records if it takes one."""
        declared, names, wants_images = self._declared, self._names, output.format == "images"
        if wants_images and declared is not None:
            names, declared = list(declared), None
        if names:
            names = [*names, self.label] if self.label else names
            survey_sample(files, self.settings, 16, names, allows_mixed=True)
        is_as_stored = (output.format == "tfrecord" and names is None) or (
            output.as_records and not self.decode_images
        )
        taker = (
            None
            if declared is not None or is_as_stored
            else CensusTaker(names, wants_images or self.decode_images)
        )
        census = (
            export.survey(taker, bool(self.max_shard_bytes))
            if taker or self._is_sharded
            else Census()
        )
        if declared is not None:
            return replace(output, layout=Layout(without_sparse(declared)))
        if is_as_stored:
            return replace(output, names=names)
        survey = census.survey
        if wants_images:
            return replace(
                output,
                image_keys=image_folder.Keys.find(
                    survey, [key for key, _ in census.image_keys()], self.label
                ),
            )
        if any(
            tally.is_mixed
            for group in (survey.context, survey.feature_lists)
            for tally in group.values()
        ):
            survey_sample(files, self.settings, None, names)  # This finds the record to blame.
        survey.require_proportion(survey.records)
        return replace(output, layout=census.layout(self.decode_images, self.image_size))

    def _publish(self, output: Output, paths: list[str]) -> list[str]:
        names = [self._target.name]
        if self._is_sharded:
            names = [
                shard_name(self._target.name, number, len(paths)) for number in range(len(paths))
            ]
        files = dict(zip(names, paths, strict=True))
        if output.format == "jsonl" and output.layout and jsonl.needs_metadata(output.layout):
            for name, path in list(files.items()):
                with open(f"{path}.metadata", "w", encoding="ascii") as file:
                    file.write(output.layout.to_json(fingerprint=jsonl.fingerprint(path)))
                files[jsonl.metadata_name(name)] = file.name
        for path in filter(os.path.isfile, files.values()):
            with open(path, "ab") as finished:
                os.fsync(finished.fileno())
        self._target.publish(files)
        return list(map(self._target.shown, names))
