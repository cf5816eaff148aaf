"""`convert`: check the arguments, open the source, write in a hidden folder, and publish."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from ..errors import Message, listing, option_hint
from ..limits import whole_number
from ..reading.options import ErrorHandler, ReadOptions, Settings, to_settings
from ..reading.sources import AnySource, DatasetBase
from ..records.compression import to_compression
from ..records.names import compression_by_name, is_template
from ..schema.features import ImageFeature
from ..schema.schema import SchemaLike
from ..storage.files import Location
from ..storage.staging import RemoteFolder
from ..tables.sources import StoredSource, open_stored, split_schema
from ..writing.targets import Target, metadata_name
from ..writing.writer import check_sharding
from .detect import find_files
from .formats import FORMATS, IMAGES, TFRECORD, Format, OutputSpec, format_by_suffix
from .from_records import convert_records
from .from_tables import convert_table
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
            whose payloads go into TFRecord unchanged, with every key, unless there are steps, a
            transform or a list of keys. A transform's results are stored by `schema`, or else by
            the `Dataset`'s feature for that key.
        target: The path or URL to write. In the file's name, `{shard}` says where a shard's
            numbers go, as in "train-{shard}.tfrecord".
        schema: The features of the columns, or a list of the keys to keep. Without features, a
            first pass fits the columns to all the records. From TFRecord files, only the keys that
            it names are kept. Into TFRecord, features drop no key of a `Dataset` or of another
            format: they say how to store a transform's results, or that format's values.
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
    return convert_and_count(ConvertCall(**locals()))[0]


@dataclass
class ConvertCall:
    """The arguments of `convert`, before they are checked."""

    source: Any
    target: Location
    schema: SchemaLike | None
    format: str | None
    layout: str
    shards: int | None
    max_shard_bytes: int | None
    target_compression: str | None
    decode_images: bool
    image_size: tuple[int, int] | None
    resample: str | None
    label: str | None
    strings: bool | None
    workers: int
    executor: Executor | None
    overwrite: bool
    options: Mapping[str, Any]


def convert_and_count(call: ConvertCall) -> tuple[list[str], int]:
    """As `convert`. It also returns the number of records, which the command prints."""
    settings = to_settings(call.options)
    declared, names = split_schema(call.schema)
    if settings.epochs is None:
        raise ValueError("convert cannot take epochs=None: the data would never end")
    if not isinstance(call.target, str | os.PathLike):
        raise TypeError(f"the target of convert is a path or a URL, not {call.target!r}")
    if call.layout not in ("columns", "records"):
        raise ValueError(f"layout is 'columns' or 'records', not {call.layout!r}")
    if call.resample is not None and call.image_size is None:
        problem = " says how to resize, so it needs "
        raise ValueError(Message(option_hint("resample"), problem, option_hint("image_size")))
    decodes = call.decode_images or call.image_size is not None
    compression = to_compression(call.target_compression)
    target = Target(call.target, settings.storage_options)
    with _staged(target, call.workers, call.executor, settings) as workers:
        listed = call.source if isinstance(call.source, list | tuple) else [call.source]
        if any(isinstance(each, DatasetBase) for each in listed):
            source_format, stored = TFRECORD, open_stored(call.source, declared, names, settings)
        else:
            source_format, files = find_files(call.source, settings, workers.scratch.path)
            stored = StoredSource(files, settings, declared, names)
        spec = OutputSpec(
            _target_format(call.format, target.name, source_format),
            compression_by_name(target.name) if compression == "auto" else compression,
            *check_sharding(call.shards, call.max_shard_bytes),
            as_records=call.layout == "records",
            images=ImageFeature(size=call.image_size, resample=call.resample) if decodes else None,
            label=call.label,
            strings=call.strings,
        )
        _check(spec, target.name, has_schema=bool(declared or stored.schema))
        _require_free(target, spec, [file.name for file in stored.files], call.overwrite)
        if spec.format == TFRECORD:  # A Dataset's own `origin` is no reason to change its payloads.
            stored.settings.origin &= settings.origin
        if source_format == TFRECORD:
            converted = convert_records(stored, spec, workers)
        else:
            converted = convert_table(source_format, stored, spec, workers.on_this_disk())
        return _publish(target, converted, call.overwrite), converted.records


@contextmanager
def _staged(
    target: Target, count: int, executor: Executor | None, settings: Settings
) -> Iterator[Workers]:
    """The workers, with a scratch folder that is removed afterwards."""
    count = whole_number("workers", count, least=1)
    # Both passes, and neighbouring tasks, may find the same damage.
    with target.staging() as folder, ErrorHandler(settings.on_error, once=True) as report:
        # Others must not see a private target's data meanwhile, but a cluster may be another user.
        os.mkdir(folder, 0o777 if executor and target.is_local else 0o700)
        name = os.path.basename(folder)
        url = None if executor is None or target.is_local else target.shown(name)
        scratch = ScratchFolder(folder, url, settings.storage_options)
        try:
            yield Workers(count, executor, scratch, report, settings.progress)
        finally:
            if url:
                RemoteFolder(url, settings.storage_options).remove(name)


def _check(spec: OutputSpec, name: str, has_schema: bool) -> None:
    """Refuse the arguments that do not apply to a target of this format and name."""
    format = spec.format
    if format == IMAGES and (spec.is_sharded or is_template(name)):
        raise ValueError("a folder of images cannot be sharded")
    if spec.compression and spec.compression not in format.compressions:
        raise ValueError(f"{format.name} cannot be written with {spec.compression} compression")
    if spec.as_records and format.name != "pickle":
        raise ValueError(Message(option_hint("layout", "records"), " is for pickle alone"))
    if spec.strings and format.name != "parquet":
        raise ValueError(Message(option_hint("strings", True), " is for Parquet alone"))
    if spec.label is not None and format != IMAGES:
        problem = " names the subfolders of a folder of images, which this is not"
        raise ValueError(Message(option_hint("label"), problem))
    if spec.images and format in (TFRECORD, IMAGES):
        raise ValueError(
            f"{format.name} holds images encoded, so they cannot be decoded or resized. To "
            "resize them, convert a Dataset that has a transform"
        )
    if spec.images and has_schema:
        raise ValueError("with a schema, decode images by giving them an ImageFeature")
    format.load()  # A missing extra should be reported before any records are read.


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
