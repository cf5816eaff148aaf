"""`Format`, and the table of formats. All that the rest of the package knows of one is its row.

To add a format, add a row, and a module of the same name in this folder with the two functions that
`Format.read` and `Format.write` describe. A module is imported only when its format is used.
"""

from __future__ import annotations

import gzip
import importlib
import os
import re
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ...errors import (
    WITH_KEYS,
    Message,
    SchemaError,
    TFRecordError,
    error_about,
    no_such_key,
    placed,
)
from ...inference.statistics import Detail
from ...records.names import SHARD, SHARD_PLACE, split_compression_suffix
from ...schema.features import Feature, ImageFeature
from ...schema.schema import Schema
from ...storage.files import File, LocalFile, public_name
from ...tables import ColumnBatch, Metadata
from ...writing.writer import Sink

# The records of one source, each batch with the metadata that the source has stored, if any.
Batches: TypeAlias = "Generator[ColumnBatch]"
_Item = TypeVar("_Item")


class Folder(File):
    """A folder of arrays or images, which as a source counts as one file. `path` may be a URL."""

    def __init__(self, path: str, storage_options: Mapping[str, Any] | None) -> None:
        self.name, self.path, self.storage_options = public_name(path), path, storage_options


@dataclass(frozen=True)
class ColumnSelection:
    """What the user wants from a source.

    Attributes:
        names: The columns to read, or None for all.
        schema: The user's, for a format whose values do not tell their own types.
        optional: The names that the source may lack, since its `key=value` folders have them.
        keeps_doubles: Whether the target holds float64.
    """

    names: list[str] | None = None
    schema: Schema | None = None
    optional: frozenset[str] = frozenset()
    keeps_doubles: bool = False

    def feature(self, name: str) -> Feature | None:
        return Metadata(self.schema).feature(name) if self.schema else None

    def among(self, available: Iterable[str]) -> list[str]:
        """The wanted columns, in the source's order. Raises if the source lacks one."""
        known = dict.fromkeys(available)
        for name in self.names or ():
            if name not in known and name not in self.optional:
                raise no_such_key("there is no column", name, known)
        return list(filter(self.wants, known))

    def wants(self, name: str) -> bool:
        return self.names is None or name in self.names


class ImageKeys(NamedTuple):
    """The keys under which records keep their images, their label and their original file name.

    `schema` reads them all: as they are stored, or for arrays of pixels by the user's features.
    """

    images: list[str]
    label: str | None
    file_name: str | None
    schema: Schema


@dataclass(frozen=True)
class OutputSpec:
    """What a target is to be: the arguments of `convert`, and then the columns that were found.

    The batches that `write` is given are `ColumnBatch`es under `metadata`, at least one of them.
    Without `metadata`, they are lists of dicts for `as_records` or `image_keys`, or else frames.
    """

    format: Format
    compression: str = ""
    shards: int | None = None
    max_shard_bytes: int | None = None
    as_records: bool = False
    # How to decode the keys that hold images, if they are to be decoded.
    images: ImageFeature | None = None
    label: str | None = None
    strings: bool | None = None

    metadata: Metadata | None = None
    # The keys to keep in records that are decoded without `metadata`, or None for all.
    names: list[str] | None = None
    image_keys: ImageKeys | None = None

    @property
    def is_sharded(self) -> bool:
        return bool(self.shards or self.max_shard_bytes)

    @property
    def detail(self) -> Detail:
        """What must be known of the values, to choose the columns."""
        detail = Detail.IMAGE_SHAPES if self.images or self.format == IMAGES else Detail.NONE
        has_strings = self.format.name == "parquet" and self.strings is not False
        return detail | Detail.TEXT if has_strings else detail

    @property
    def can_concatenate(self) -> bool:
        """Whether two such files, end to end, are one. TensorFlow reads only one zlib stream."""
        return self.format.can_concatenate and self.compression != "zlib"

    def require_images(self, were_found: bool) -> None:
        if (self.images or self.format == IMAGES) and not were_found:
            raise SchemaError(
                "no key holds encoded images (JPEG, PNG, GIF, BMP or WebP) throughout, so there "
                "are none to decode or write. For raw pixels, give a schema such as "
                "{'image': RawFeature([28, 28, 1], 'uint8')}."
            )

    def write_bytes(self, path: str, pieces: Iterable[Any]) -> None:
        """Write a file of a format that is a plain or compressed stream."""
        with open(path, "xb") as file:
            sink = Sink(file.write, self.compression)
            for piece in pieces:
                sink.write(piece)
            sink.finish()


@dataclass(frozen=True)
class Format:
    """How a file format is recognised, what it can do, and how it is read and written."""

    name: str
    # In lower case, the usual one first.
    suffixes: tuple[str, ...] = ()
    # A regular expression for a file's first bytes, tried where its name has no known suffix.
    signature: bytes | None = None
    # The module of a format that is a folder also has `written_files`, for `Target`.
    is_folder: bool = False
    compressions: tuple[str, ...] = ()
    # Whether two files, end to end, make one valid file.
    can_concatenate: bool = False
    # Whether it has no room for metadata, which its module's `write_sidecar` puts in a second file.
    has_sidecar: bool = False
    # The name of its module in this folder, if that is not its own.
    module: str = ""

    def load(self) -> ModuleType:
        """Import the format's module. If that needs a missing extra, the error says so."""
        return importlib.import_module(f".{self.module or self.name}", __package__)

    def read(self, files: Sequence[File], selection: ColumnSelection) -> Iterator[Batches]:
        """One generator of batches for each `local_copy`, in order. Values keep their dtypes."""
        return self.load().read(files, selection)

    def write(self, path: str, batches: Iterable[Any], spec: OutputSpec) -> None:
        """Write the batches as one new file or folder."""
        self.load().write(path, batches, spec)


# As a source it needs no `read`, because it goes through the package's own `Reader`.
TFRECORD = Format(
    "tfrecord",
    (".tfrecord", ".tfrecords", ".tfrec", ".tfr", ".tf_record", ".record", ".records"),
    compressions=("gzip", "zlib"),
    can_concatenate=True,
)
IMAGES = Format("images", is_folder=True)
NPY = Format("npy", (".npy",), b"\x93NUMPY", is_folder=True)
_TABLE = (
    TFRECORD,
    Format("npz", (".npz",), b"PK(\x03\x04|\x05\x06)", module="npy"),
    NPY,
    Format("pickle", (".pkl", ".pickle"), b"\x80[\x04\x05]\x95|\x80[\x02-\x05][\\]}]"),
    Format("parquet", (".parquet", ".pq"), b"PAR1"),
    Format(
        "jsonl",
        (".jsonl", ".ndjson"),
        b'(\xef\xbb\xbf)?\\s*{\\s*"',
        compressions=("gzip",),
        can_concatenate=True,
        has_sidecar=True,
    ),
    Format("csv", (".csv",), compressions=("gzip",)),
    Format("tsv", (".tsv",), compressions=("gzip",), module="csv"),
    IMAGES,
)
FORMATS: Mapping[str, Format] = {format.name: format for format in _TABLE}


def format_by_suffix(file_name: str) -> Format | None:
    """The format that a name tells, looking past a shard's numbers and a compression's suffix."""
    if shard := SHARD.fullmatch(file_name):
        file_name = shard["stem"] + (shard["suffix"] or "")
    stem, compression = split_compression_suffix(file_name.replace(SHARD_PLACE, ""))
    suffix = os.path.splitext(stem)[1].lower()
    matches = (format for format in FORMATS.values() if suffix in format.suffixes)
    return next(matches, TFRECORD if compression else None)


def format_of(file: File) -> Format:
    """The suffix decides, or else the first bytes do."""
    if format := format_by_suffix(file.base_name):
        return format
    head = file.read(0, 64)
    return next((f for f in _TABLE if f.signature and re.match(f.signature, head)), TFRECORD)


def open_content(file: LocalFile) -> Any:
    """The bytes of a file that may be stored with gzip, as a buffered stream."""
    return gzip.open(file.path) if file.read(0, 2) == b"\x1f\x8b" else open(file.path, "rb")


@contextmanager
def naming_file(name: str) -> Iterator[None]:
    """Give the errors from reading a file the user's name for it, such as its URL."""
    try:
        yield
    except TFRecordError as error:
        raise placed(error, path=name, record=error.record) from error.__cause__
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise TFRecordError(f"the file is damaged or cut short ({error}).", path=name) from error


def leave_out_error(key: str, problem: str) -> SchemaError:
    advice = Message(" To leave it out, name the keys to keep", WITH_KEYS, ".")
    return error_about(key, problem + advice)


def in_groups(
    items: Iterable[_Item], size: Callable[[_Item], int], enough: int
) -> Iterator[list[_Item]]:
    """Consecutive items in lists, each of which ends once their sizes add up to `enough`."""
    group, total = [], 0
    for item in items:
        group.append(item)
        if (total := total + size(item)) >= enough:
            yield group
            group, total = [], 0
    if group:
        yield group
