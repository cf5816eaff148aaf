"""`convert`: check the arguments, open the source, write in a hidden folder, and publish."""

from __future__ import annotations

import os
import re
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from ..arguments import whole_number
from ..errors import Message, listing, option_hint
from ..inference.values import Detail
from ..reading.options import ErrorHandler, ReadOptions, Settings, to_settings
from ..reading.sources import AnySource, DatasetBase
from ..records.compression import to_compression
from ..records.names import compression_by_name, is_template
from ..schema.features import ImageFeature
from ..schema.schema import SchemaLike
from ..storage.files import Location
from ..tables.sources import StoredSource, open_stored, split_schema
from ..writing.targets import Target, metadata_name
from ..writing.writer import check_sharding
from .detect import find_files, local_copy
from .formats import FORMATS, IMAGES, TFRECORD, Format, OutputSpec, format_by_suffix
from .from_records import convert_records
from .from_tables import TableSource, convert_table
from .tasks import Converted, ScratchFolder, Workers

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from typing_extensions import Unpack

# A TFRecord file may have any other name, but nobody expects records under one of these.
_FOREIGN_SUFFIX = re.compile(r"\.(json|txt|xlsx?|h5|hdf5|arrow|feather|pth?|zip|tar)$", re.I)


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
    asked = ConvertOptions(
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
    return run_conversion(source, target, schema, asked, to_settings(options), executor).paths


@dataclass
class ConvertOptions:
    """The arguments of `convert` that its command has too, before they are checked."""

    format: str | None
    layout: str
    shards: int | None
    max_shard_bytes: int | None
    target_compression: str | None
    decode_images: bool
    image_size: tuple[int, int] | None
    resample: Any
    label: str | None
    strings: bool | None
    workers: int
    overwrite: bool


def run_conversion(
    source: Any,
    location: Any,
    schema: Any,
    options: ConvertOptions,
    settings: Settings,
    executor: Executor | None = None,
) -> Converted:
    if settings.epochs is None:
        raise ValueError("convert cannot take epochs=None: the data would never end")
    if not isinstance(location, str | os.PathLike):
        raise TypeError(f"the target of convert is a path or a URL, not {location!r}")
    processes = whole_number("workers", options.workers, least=1)
    target, (declared, names) = Target(location, settings.storage_options), split_schema(schema)
    with ExitStack() as stack:
        downloads = stack.enter_context(tempfile.TemporaryDirectory(prefix="tfrecord_lite-"))
        listed = source if isinstance(source, list | tuple) else [source]
        if any(isinstance(each, DatasetBase) for each in listed):
            format, stored = TFRECORD, open_stored(source, declared, names, settings)
        else:
            format, files = find_files(source, settings, downloads)
            stored = StoredSource(files, declared, names, origin=settings.origin)
        spec = _output_spec(options, target.name, format)
        if (declared or stored.schema) and spec.images:
            raise ValueError("with a schema, decode images by giving them an ImageFeature")
        if spec.format == TFRECORD:  # A Dataset's own `origin` is no reason to change its payloads.
            stored = stored._replace(origin=stored.origin and settings.origin)
        _require_free(target, spec, [file.name for file in stored.files], options.overwrite)

        # Others must not see a private target's data meanwhile, but a cluster may be another user.
        os.mkdir(folder := stack.enter_context(target.staging()), 0o777 if executor else 0o700)
        scratch = ScratchFolder(folder)
        if executor is not None and not target.is_local:
            url = target.shown(os.path.basename(folder))
            scratch = ScratchFolder(folder, url, settings.storage_options)
            stack.callback(scratch.remove_remote)
        # Both passes, and neighbouring tasks, may find the same damage.
        report = stack.enter_context(ErrorHandler(settings.on_error, once=True))
        workers = Workers(processes, executor, scratch, report, settings.progress)
        if format == TFRECORD:
            staged = convert_records(stored, spec, settings, workers)
        else:
            local = [local_copy(file, folder) for file in stored.files]
            table = TableSource(format, local, declared, names, settings)
            staged = convert_table(table, spec, workers.on_this_disk())
        return staged._replace(paths=_publish(target, staged, options.overwrite))


def _output_spec(options: ConvertOptions, name: str, source_format: Format) -> OutputSpec:
    """Check the arguments, for a target of this name."""
    format, images = _target_format(options.format, name, source_format), None
    shards, max_shard_bytes = check_sharding(options.shards, options.max_shard_bytes)
    if (is_template(name) or shards or max_shard_bytes) and format == IMAGES:
        raise ValueError("a folder of images cannot be sharded")
    if (compression := to_compression(options.target_compression)) == "auto":
        compression = compression_by_name(name)
    if compression and compression not in format.compressions:
        raise ValueError(f"{format.name} cannot be written with {compression} compression")
    if options.layout not in ("columns", "records"):
        raise ValueError(f"layout is 'columns' or 'records', not {options.layout!r}")
    if (as_records := options.layout == "records") and format.name != "pickle":
        raise ValueError(Message(option_hint("layout", "records"), " is for pickle alone"))
    if options.strings and format.name != "parquet":
        raise ValueError(Message(option_hint("strings", True), " is for Parquet alone"))
    if options.label is not None and format != IMAGES:
        problem = " names the subfolders of a folder of images, which this is not"
        raise ValueError(Message(option_hint("label"), problem))
    if options.resample is not None and options.image_size is None:
        problem = " says how to resize, so it needs "
        raise ValueError(Message(option_hint("resample"), problem, option_hint("image_size")))
    if options.decode_images or options.image_size is not None:
        if format in (TFRECORD, IMAGES):
            raise ValueError(
                f"{format.name} holds images encoded, so they cannot be decoded or resized. To "
                "resize them, convert a Dataset that has a transform"
            )
        images = ImageFeature(size=options.image_size, resample=options.resample)
    detail = Detail.IMAGE_SHAPES if images or format == IMAGES else Detail.NONE
    if format.name == "parquet" and options.strings is not False:
        detail |= Detail.TEXT
    format.load()  # A missing extra should be reported before any records are read.
    return OutputSpec(
        format, compression, shards, max_shard_bytes, as_records, images, options.label, detail
    )


def _target_format(asked: str | None, name: str, source_format: Format) -> Format:
    by_suffix, known = format_by_suffix(name), ", ".join(FORMATS)
    if asked is not None:
        if (format := FORMATS.get(str(asked).lower())) is None:
            raise ValueError(f"the formats are {listing(FORMATS)}, not {asked!r}")
        # `convert("photos", "a.tfrecord", format="images")` means the source's format.
        return TFRECORD if format == source_format and by_suffix == TFRECORD else format
    if by_suffix is None and source_format == TFRECORD:
        suffixes = ", ".join(each.suffixes[0] for each in FORMATS.values() if each.suffixes)
        problem = f"the suffix of {name!r} tells no format. End it in one of {suffixes}"
        raise ValueError(Message(f"{problem}, or give a ", option_hint("format"), f": {known}."))
    if by_suffix is None and (suffix := _FOREIGN_SUFFIX.search(name)):
        raise ValueError(f"{suffix[0]} files cannot be written. The formats are {known}.")
    return by_suffix or TFRECORD


def _require_free(target: Target, spec: OutputSpec, sources: list[str], overwrite: bool) -> None:
    target.keeps_suffix_last = spec.format != TFRECORD
    if spec.format.is_folder:
        target.written_files = spec.format.load().written_files
    else:
        target.require_no_folder()
    target.require_free(sources, overwrite)
    target.require_room(target.names(spec.shards))


def _publish(target: Target, converted: Converted, overwrite: bool) -> list[str]:
    """Give the staged files their final names, and return those."""
    paths, _, spec = converted
    names = target.names(len(paths) if spec.is_sharded else None)
    staged = dict(zip(names, paths, strict=True))
    for name in names if spec.format.has_sidecar else ():
        if sidecar := spec.format.load().write_sidecar(staged[name], spec.metadata):
            staged[metadata_name(name)] = sidecar
    if not overwrite:
        target.require_new()  # Something else may have made it in the meantime.
    target.publish(staged)
    return list(map(target.shown, names))
