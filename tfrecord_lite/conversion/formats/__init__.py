"""The table of file formats. All that the rest of the package knows of a format is its row here.

To add a format, add a row, and a module of the same name in this folder, with two functions:

    write(path, batches, spec)   Write the `ColumnBatch`es as one new file or folder.
    read(sources, selection)     Give one `Batches` generator for each source, in order.

`interface.py` defines their arguments. A module is imported only when its format is used.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType

from ...errors import listing
from ...records.names import SHARD, SHARD_PLACE, split_compression_suffix
from ...writing.targets import METADATA_NAME
from .file_names import is_image_name


@dataclass(frozen=True)
class Format:
    """How a file format is recognised and what it can do."""

    # Also the name of its module in this folder.
    name: str
    # Why the format is refused as a source, if it is.
    why_unreadable: str | None = None

    # In lower case, the usual one first.
    suffixes: tuple[str, ...] = ()
    # A regular expression for a file's first bytes, tried where its name has no known suffix.
    signature: bytes | None = None
    # For a format that is a folder: whether a folder is one, judged by the names of the files
    # directly in it and by those at any depth.
    matches_folder: Callable[[list[str], Iterable[str]], bool] | None = None
    # Whether such files often lie in a folder of images or arrays, to describe them. If not, a
    # folder that has one is taken for a list of files.
    may_annotate_folder: bool = False

    compressions: tuple[str, ...] = ()
    # Whether two files, end to end, make one valid file.
    can_concatenate: bool = False
    # Whether it takes `decode_images`, and `layout="records"`.
    can_hold_pixels: bool = True
    can_hold_records: bool = False
    # Whether it tells text from other bytes, and so takes `strings`.
    has_string_type: bool = False
    # Whether it holds nothing but encoded images, sorted by `label` and never sharded.
    holds_only_images: bool = False
    # Whether it has no room for metadata, which its module's `write_sidecar` puts in a second file.
    has_sidecar: bool = False

    @property
    def is_folder(self) -> bool:
        return self.matches_folder is not None

    def load(self) -> ModuleType:
        """Import the format's module. If that needs a missing extra, the error says so."""
        return importlib.import_module(f".{self.name}", __package__)


def _has_arrays(top_names: list[str], all_names: Iterable[str]) -> bool:
    return METADATA_NAME in top_names or FORMATS["npy"] in map(format_by_suffix, top_names)


def _has_images(top_names: list[str], all_names: Iterable[str]) -> bool:
    return any(map(is_image_name, all_names))


# As a source it needs no `read`, because it goes through the package's own reading pipeline.
TFRECORD = Format(
    "tfrecord",
    suffixes=(".tfrecord", ".tfrecords", ".tfrec", ".tfr", ".tf_record", ".record", ".records"),
    compressions=("gzip", "zlib"),
    can_concatenate=True,
    can_hold_pixels=False,
)
_TABLE = (
    TFRECORD,
    Format("npz", suffixes=(".npz",), signature=b"PK(\x03\x04|\x05\x06)"),
    Format("npy", suffixes=(".npy",), signature=b"\x93NUMPY", matches_folder=_has_arrays),
    Format(
        "pickle",
        why_unreadable="a pickle is never loaded, since loading one can run any code. If you trust "
        "it, load it yourself and hand the data to a Writer.",
        suffixes=(".pkl", ".pickle"),
        signature=b"\x80[\x04\x05]\x95|\x80[\x02-\x05][\\]}]",
        may_annotate_folder=True,
        can_hold_records=True,
    ),
    Format("parquet", suffixes=(".parquet", ".pq"), signature=b"PAR1", has_string_type=True),
    Format(
        "jsonl",
        suffixes=(".jsonl", ".ndjson"),
        signature=b'(\xef\xbb\xbf)?\\s*{\\s*"',
        may_annotate_folder=True,
        compressions=("gzip",),
        can_concatenate=True,
        has_sidecar=True,
    ),
    Format("csv", suffixes=(".csv",), may_annotate_folder=True, compressions=("gzip",)),
    Format("tsv", suffixes=(".tsv",), may_annotate_folder=True, compressions=("gzip",)),
    Format(
        "images",
        matches_folder=_has_images,
        can_hold_pixels=False,
        holds_only_images=True,
    ),
)
FORMATS = {format.name: format for format in _TABLE}


def format_named(name: str) -> Format:
    if str(name).lower() not in FORMATS:
        raise ValueError(f"the formats are {listing(FORMATS)}, not {name!r}")
    return FORMATS[name.lower()]


def format_by_suffix(file_name: str) -> Format | None:
    """The format that a name tells, looking past a shard's numbers and a compression's suffix."""
    if shard := SHARD.fullmatch(file_name):
        file_name = shard["stem"] + (shard["suffix"] or "")
    stem, compression = split_compression_suffix(file_name.replace(SHARD_PLACE, ""))
    suffix = os.path.splitext(stem)[1].lower()
    matches = (format for format in FORMATS.values() if suffix in format.suffixes)
    return next(matches, TFRECORD if compression else None)
