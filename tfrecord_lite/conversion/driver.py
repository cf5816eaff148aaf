"""One conversion from start to end: open the source, import, export and publish."""

from __future__ import annotations

import os
import tempfile
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from ..progress import Progress
from ..reading.damage import Reporter
from ..reading.options import Settings
from ..storage.files import SourceFile
from ..storage.local import LocalFile
from ..writing.targets import METADATA_NAME, Target, metadata_name
from .detect import is_record_slice, open_source
from .exporting import Exporter
from .formats import TFRECORD, Format
from .formats.file_names import is_image_name
from .formats.interface import OutputSpec
from .importing import import_records
from .options import ConvertOptions
from .workers import ScratchFolder, local_pool


class Converted(NamedTuple):
    """The paths that a conversion wrote, and the number of records in them."""

    paths: list[str]
    records: int


def run_conversion(
    source: Any,
    location: Any,
    options: ConvertOptions,
    settings: Settings,
    executor: Executor | None = None,
) -> Converted:
    if settings.epochs is None:
        raise ValueError("convert cannot take epochs=None: the data would never end")
    if not isinstance(location, str | os.PathLike):
        raise TypeError(f"the target of convert is a path or a URL, not {location!r}")
    target = Target(location, settings.storage_options)
    with ExitStack() as stack:
        downloads = stack.enter_context(tempfile.TemporaryDirectory(prefix="tfrecord_lite-"))
        format, files = open_source(source, settings, downloads)
        spec = options.output_spec(target.name, format)
        if spec.format.holds_only_images:
            target.written_files = lambda _, names: filter(is_image_name, names)
        elif spec.format.is_folder:
            target.written_files = lambda _, names: names if METADATA_NAME in names else ()
        _require_free(target, files, options)
        folder = stack.enter_context(target.staging())
        os.mkdir(folder)

        if format != TFRECORD:
            # Any other format first becomes one TFRecord file, which may already be the target.
            is_sliced = is_record_slice(settings.split)
            is_rearranged = options.is_sharded or is_sliced or _reorders(settings)
            is_final = spec.format == TFRECORD and not is_rearranged
            final_spec = spec if is_final else None
            imported, records = _import(format, files, final_spec, options, settings, folder)
            if is_final:
                return Converted(_publish(target, spec, [imported.path], options), records)
            # The keys have been chosen, and only another format needs the schema again.
            options = replace(options, schema=None if spec.format == TFRECORD else options.declared)
            settings = replace(settings, compression="")
            files = _slice_of(imported, settings) if is_sliced else [imported]
            # With a remote target, `folder` is on this machine, where a cluster cannot read it.
            executor = executor if target.is_local else None

        scratch = ScratchFolder(folder)
        is_in_order = not _reorders(settings) and settings.limit is None
        if not is_in_order or not all(file.is_picklable for file in files):
            executor = None  # The work cannot be divided.
        elif executor is None and options.workers > 1:
            executor = stack.enter_context(local_pool(options.workers))
        elif executor is not None and not target.is_local:
            url = target.shown(os.path.basename(folder))
            scratch = ScratchFolder(folder, url, settings.storage_options)
            stack.callback(scratch.remove_remote)
        # Both passes, and neighbouring tasks, may find the same damage.
        report = stack.enter_context(Reporter(settings.on_error, once=True))
        exporter = Exporter(files, options, settings, executor, scratch, report)
        spec = exporter.with_columns(spec)
        paths = exporter.write(spec)
        return Converted(_publish(target, spec, paths, options), exporter.records)


def _reorders(settings: Settings) -> bool:
    return bool(settings.shuffle or settings.shard or settings.epochs != 1)


def _require_free(target: Target, sources: list[SourceFile], options: ConvertOptions) -> None:
    if not target.written_files:
        target.require_no_folder()
    target.require_free([file.name for file in sources], options.overwrite)
    target.require_room(target.names(options.shards))


def _import(
    format: Format,
    files: list[SourceFile],
    final_spec: OutputSpec | None,
    options: ConvertOptions,
    settings: Settings,
    folder: str,
) -> tuple[LocalFile, int]:
    """The sources as one TFRecord file, and its number of records.

    `final_spec` is None unless that file will be the target.
    """
    path = os.path.join(folder, "imported")
    limit = None if settings.shuffle or is_record_slice(settings.split) else settings.limit
    with Progress(settings.progress, "converted" if final_spec else "read") as progress:
        spec = final_spec or OutputSpec(TFRECORD)
        records = import_records(format, files, path, spec, options, limit, progress)
    imported = LocalFile(path, os.path.getsize(path))
    imported.name = files[0].name  # Errors should name the user's file.
    return imported, records


def _slice_of(imported: LocalFile, settings: Settings) -> list[SourceFile]:
    files = settings.files(imported.path)
    for file in files:
        file.name = imported.name
    return files


def _publish(
    target: Target, spec: OutputSpec, paths: list[str], options: ConvertOptions
) -> list[str]:
    """Give the staged files their final names, and return those."""
    names = target.names(len(paths) if options.is_sharded else None)
    staged = dict(zip(names, paths, strict=True))
    if spec.format.has_sidecar:
        for name, path in zip(names, paths, strict=True):
            if sidecar := spec.format.load().write_sidecar(path, spec.metadata):
                staged[metadata_name(name)] = sidecar
    if not options.overwrite:
        target.require_new()  # Something else may have made it in the meantime.
    target.publish(staged)
    return list(map(target.shown, names))
