"""`convert`: from TFRecord to other formats, and back."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from ..reading.options import ReadOptions, to_settings
from ..records.sources import Source
from ..schema.schema import SchemaLike
from ..storage.files import Location

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from typing_extensions import Unpack


def convert(
    source: Source,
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
    label: str | None = None,
    strings: bool = False,
    workers: int = 1,
    executor: Executor | None = None,
    overwrite: bool = False,
    **options: Unpack[ReadOptions],
) -> list[str]:
    """Convert a dataset to another format. The output appears whole or not at all.

    Args:
        source: TFRecord files, or data in any of the formats except pickle: a path, a URL, a glob,
            a folder or a list of them. Its format is detected.
        target: The path or URL to write. In the file's name, `{shard}` says where a shard's
            numbers go, as in "train-{shard}.parquet".
        schema: A schema, or a list of the keys to keep. Without a schema, the columns are
            inferred from all the records.
        format: The target's format, if its suffix does not tell it: "tfrecord", "npz", "npy",
            "pickle", "parquet", "jsonl", "csv", "tsv" or "images".
        layout: For pickle: "columns" for a dict of columns, "records" for a list of dicts.
        shards: Split the target into this many files of consecutive records.
        max_shard_bytes: Or into files that each hold at most this many bytes of the records,
            measured as uncompressed TFRecord.
        target_compression: "gzip", "zlib", None, or "auto" to follow the target's suffix.
        decode_images: Write encoded images as pixels.
        image_size: Decode images and resize them to this (height, width).
        label: For "images": the key whose values name the subfolders.
        strings: For Parquet: store the keys that hold text as strings, not as binary.
        workers: The number of local processes that share the work. The result is the same.
        executor: A `concurrent.futures.Executor` to use in their place, such as Dask's.
        overwrite: Replace the target if it exists.
        **options: How to read the source, as for `read`.

    Returns:
        The paths or URLs that were written: one, or one for each shard.

    Raises:
        FileExistsError: If the target exists and `overwrite` is false.
        ValueError: If the target's format is unknown, or an argument does not apply to it.
        SchemaError: If the records do not fit the schema, or the format cannot hold them.
        TFRecordError: If the source is damaged, or is a pickle.
        ImportError: If the format needs an extra that is not installed.

    Example:
        >>> tfr.convert("train.tfrecord", "train.npz", ["label", "scores"])
        ['train.npz']
        >>> tfr.convert("train.npz", "copy.tfrecord", shards=2)
        ['copy.tfrecord-00000-of-00002', 'copy.tfrecord-00001-of-00002']
    """
    # Imported here, so that a program that only reads does not load the formats.
    from .driver import run_conversion
    from .options import ConvertOptions

    checked = ConvertOptions(
        schema,
        format=format,
        layout=layout,
        shards=shards,
        max_shard_bytes=max_shard_bytes,
        target_compression=target_compression,
        decode_images=decode_images,
        image_size=image_size,
        label=label,
        strings=strings,
        workers=workers,
        overwrite=overwrite,
    )
    return run_conversion(source, target, checked, to_settings(options), executor).paths
