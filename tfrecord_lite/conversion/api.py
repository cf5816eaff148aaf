"""`convert`: check the arguments, open the source, write in a hidden folder, and publish."""

from __future__ import annotations

import os
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from ..reading.options import ReadOptions, Reporter, Settings, to_settings
from ..reading.sources import AnySource, Opened
from ..schema.schema import SchemaLike
from ..storage.files import Location
from ..storage.local import LocalFile
from ..tables.sources import StoredSource, open_stored
from ..writing.targets import Target, metadata_name
from .detect import find_files, is_record_slice, local_copy
from .formats import IMAGES, TFRECORD, OutputSpec
from .from_records import convert_records
from .from_tables import TableSource, convert_table, import_records
from .options import ConvertOptions
from .tasks import Converted, ScratchFolder, Workers

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from typing_extensions import Unpack


def convert(
    source: AnySource,
    target: Location,
    schema: SchemaLike | None = None,
    *,
    format: str | None = None,
    layout: Literal["columns", "records"] = "columns",
    shards: int | None = None,
    max_shard_bytes: int | None = None,
    target_compression: str | None = "auto",
    decode_images: bool = False,
    image_size: tuple[int, int] | None = None,
    resample: Literal["nearest", "bilinear", "bicubic"] | None = None,
    label: str | None = None,
    strings: bool | None = None,
    workers: int = 1,
    executor: Executor | None = None,
    overwrite: bool = False,
    **options: Unpack[ReadOptions],
) -> list[str]:
    """Convert a dataset to another format. The output appears whole or not at all.

    Between two formats other than TFRecord, values keep their dtypes, so doubles stay doubles.
    Only pickle is held in memory whole. Otherwise, allow disk space for up to three copies beside
    the target, in a hidden `.partial` folder that only a process killed outright leaves behind.

    Args:
        source: TFRecord files, or data in any of the formats except pickle: a path, a URL, a glob,
            a folder or a list of them. Its format is detected. Or a `Dataset`, or a list of them,
            whose payloads go into TFRecord unchanged unless there are steps, a transform or a list
            of keys. A transform's results are stored by `schema`, or else by the `Dataset`'s
            feature for that key.
        target: The path or URL to write. In the file's name, `{shard}` says where a shard's
            numbers go, as in "train-{shard}.tfrecord".
        schema: The features of the columns, or a list of the keys to keep. Without features, a
            first pass fits the columns to all the records. Into TFRecord from another format or
            from a transform, features say how to store values, and other keys are kept too.
        format: The target's format, if its suffix does not tell it: "tfrecord", "npz", "npy",
            "pickle", "parquet", "jsonl", "csv", "tsv" or "images".
        layout: For pickle: "columns" for a dict of columns, "records" for a list of dicts.
        shards: Split the target into this many files of consecutive records, named like
            `rows-00000-of-00002.parquet` or `rows.tfrecord-00000-of-00002`.
        max_shard_bytes: Or into files that each hold at most this many bytes of the records,
            measured as uncompressed TFRecord. A larger record gets a file to itself.
        target_compression: "gzip", "zlib" (for TFRecord alone), None, or "auto" to follow the
            target's suffix.
        decode_images: Write the keys that hold encoded images throughout as pixels.
        image_size: Decode images and stretch them to this (height, width).
        resample: How `image_size` resizes, as for `ImageFeature`. Masks need "nearest".
        label: For "images": the key whose values name the subfolders. By default it is a usual
            one, such as "label_name" or "label".
        strings: In Parquet, a key whose values are all text is stored as strings. With False it
            is binary, unless its feature has the dtype `str`.
        workers: The number of local processes that share the work, including any transform. The
            result is the same. With `shards`, each is written by one worker. Files that are read
            with `shuffle`, `limit`, `shard` or `epochs` take none, and other formats are read by
            the caller. Where Python spawns its processes, as on Windows and macOS, the script
            needs an `if __name__ == "__main__":` guard, and a transform must be picklable.
        executor: A `concurrent.futures.Executor` to use in their place, such as Dask's. Its
            workers must reach the source, a `Dataset`'s `cache_dir` and the target's folder by the
            same paths or URLs. A task that is run twice duplicates nothing.
        overwrite: Replace the target, with its earlier shards, indexes and metadata. A folder is
            replaced only if a conversion wrote all that it holds.
        **options: How to read the source, as for `read`. `shuffle=True` shuffles all the records,
            whatever their size. `on_error` applies to TFRecord alone.

    Returns:
        The paths or URLs that were written: one, or one for each shard.

    Raises:
        FileExistsError: If the target exists and may not be replaced.
        ValueError: If the target's format is unknown, or an argument does not apply to it.
        SchemaError: If the records do not fit the schema, or the format cannot hold them.
        TFRecordError: If the source is damaged, or is a pickle.
        ImportError: If the format needs an extra that is not installed.

    Example:
        >>> tfr.convert("train.tfrecord", "train.npz", ["label", "scores"])
        ['train.npz']
        >>> zeros = tfr.Dataset("train.tfrecord").filter(lambda batch: batch["label"] == 0)
        >>> tfr.convert(zeros, "zeros.tfrecord", shards=2)
        ['zeros.tfrecord-00000-of-00002', 'zeros.tfrecord-00001-of-00002']
    """
    checked = ConvertOptions(
        schema,
        format=format,
        layout=layout,
        shards=shards,
        max_shard_bytes=max_shard_bytes,
        target_compression=target_compression,
        decode_images=decode_images,
        image_size=image_size,
        resample=resample,
        label=label,
        strings=strings,
        workers=workers,
        overwrite=overwrite,
    )
    return run_conversion(source, target, checked, to_settings(options), executor).paths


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
        listed = source if isinstance(source, list | tuple) else [source]
        if any(isinstance(each, Opened) for each in listed):
            format = TFRECORD
            stored = open_stored(source, options.declared, options.names, settings)
        else:
            format, files = find_files(source, settings, downloads)
            stored = StoredSource(files, options.declared, options.names, origin=settings.origin)
        spec = options.output_spec(target.name, format)
        if spec.format == TFRECORD:  # A Dataset's own `origin` is no reason to change its payloads.
            stored = stored._replace(origin=stored.origin and settings.origin)
        _require_free(target, spec, [file.name for file in stored.files], options)

        # Others must not see a private target's data meanwhile, but a cluster may be another user.
        os.mkdir(folder := stack.enter_context(target.staging()), 0o777 if executor else 0o700)
        scratch = ScratchFolder(folder)
        if executor is not None and not target.is_local:
            url = target.shown(os.path.basename(folder))
            scratch = ScratchFolder(folder, url, settings.storage_options)
            stack.callback(scratch.remove_remote)
        # Both passes, and neighbouring tasks, may find the same damage.
        report = stack.enter_context(Reporter(settings.on_error, once=True))
        workers = Workers(options.workers, executor, scratch, report, settings.progress)
        if format == TFRECORD:
            spec, staged = convert_records(stored, spec, options, settings, workers)
        else:
            local = [f if isinstance(f, LocalFile) else local_copy(f, folder) for f in stored.files]
            table = TableSource(format, local, settings)
            spec, staged = _convert_other(table, spec, options, workers.on_this_disk())
        return Converted(_publish(target, spec, staged.paths, options), staged.records)


def _convert_other(
    source: TableSource, spec: OutputSpec, options: ConvertOptions, workers: Workers
) -> tuple[OutputSpec, Converted]:
    settings, path = source.settings, os.path.join(workers.scratch.path, "imported")
    if settings.origin:
        raise ValueError(f"origin=True is for TFRecord sources, and this is {source.format.name}")
    if spec.format not in (TFRECORD, IMAGES):
        return convert_table(source, spec, options, workers)
    if spec.format == TFRECORD and not (source.is_rearranged or any(options.sharding)):
        return spec, import_records(source, spec, options, path)
    # The reader of TFRecord then chooses among the records, and they are cut into shards.
    import_records(source, replace(spec, compression=""), options, path)
    split = settings.split if is_record_slice(settings.split) else None
    settings = replace(settings, compression="", split=split)
    for file in (files := settings.files(path)):
        file.name = source.files[0].name  # Errors should name the user's file.
    stored = StoredSource(files, options.declared if spec.format == IMAGES else None)
    return convert_records(stored, spec, options, settings, workers)


def _require_free(
    target: Target, spec: OutputSpec, sources: list[str], options: ConvertOptions
) -> None:
    target.keeps_suffix_last = spec.format != TFRECORD
    if spec.format.is_folder:
        target.written_files = spec.format.load().written_files
    else:
        target.require_no_folder()
    target.require_free(sources, options.overwrite)
    target.require_room(target.names(options.shards))


def _publish(
    target: Target, spec: OutputSpec, paths: list[str], options: ConvertOptions
) -> list[str]:
    """Give the staged files their final names, and return those."""
    names = target.names(len(paths) if any(options.sharding) else None)
    staged = dict(zip(names, paths, strict=True))
    for name, path in zip(names, paths, strict=True) if spec.format.has_sidecar else ():
        if sidecar := spec.format.load().write_sidecar(path, spec.metadata):
            staged[metadata_name(name)] = sidecar
    if not options.overwrite:
        target.require_new()  # Something else may have made it in the meantime.
    target.publish(staged)
    return list(map(target.shown, names))
