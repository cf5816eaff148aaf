"""`Format`, and the table of formats. All that the rest of the package knows of one is its row.

To add a format, add a row, and a module of the same name in this folder with the two functions that
`Format.read` and `Format.write` describe. A module is imported only when its format is used.
"""

from __future__ import annotations

import gzip
import importlib
import os
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import IO, Any, NamedTuple, TypeAlias, TypeVar

from ...errors import SchemaError, TFRecordError, did_you_mean, listing, placed, quoted
from ...inference.values import Detail
from ...records.names import SHARD, SHARD_PLACE, split_compression_suffix
from ...schema.features import Feature, ImageFeature
from ...schema.schema import Schema
from ...tables import ColumnBatch, Metadata
from ...writing.writer import Sink

# The records of one source, each batch with the metadata that the source has stored, if any.
Batches: TypeAlias = "Generator[ColumnBatch]"
_Item = TypeVar("_Item")


class LocalSource(NamedTuple):
    """A file or folder to read at `path`. `name` is the user's for it, such as its URL."""

    name: str
    path: str
    format: str

    def open(self) -> IO[bytes]:
        """The file's content, which may be stored with gzip."""
        with open(self.path, "rb") as file:
            open_content: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
        return open_content(self.path, "rb")

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except TFRecordError as error:
            raise placed(error, path=self.name, record=error.record) from error.__cause__
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            problem = f"the file is damaged or cut short ({error})."
            raise TFRecordError(problem, path=self.name) from error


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
                raise SchemaError(
                    f"there is no column {quoted(name)}. It has "
                    f"{listing(known) or 'none'}.{did_you_mean(name, known)}",
                    key=name,
                )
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
    # What must be known of the values, to choose the columns.
    detail: Detail = Detail.NONE

    metadata: Metadata | None = None
    # The keys to keep in records that are decoded without `metadata`, or None for all.
    names: list[str] | None = None
    image_keys: ImageKeys | None = None

    @property
    def is_sharded(self) -> bool:
        return bool(self.shards or self.max_shard_bytes)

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
    # Whether such files often lie in a folder of images or arrays, to describe them. If not, a
    # folder that has one is taken for a list of files.
    may_annotate_folder: bool = False
    # Why the format is refused as a source, if it is.
    why_unreadable: str | None = None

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

    def read(self, sources: Sequence[LocalSource], selection: ColumnSelection) -> Iterator[Batches]:
        """One generator of batches for each source, in order. Values keep their own dtypes."""
        return self.load().read(sources, selection)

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
    Format(
        "pickle",
        (".pkl", ".pickle"),
        b"\x80[\x04\x05]\x95|\x80[\x02-\x05][\\]}]",
        may_annotate_folder=True,
        why_unreadable="a pickle is never loaded, since loading one can run any code. If you trust "
        "it, load it yourself and hand the data to a Writer.",
    ),
    Format("parquet", (".parquet", ".pq"), b"PAR1"),
    Format(
        "jsonl",
        (".jsonl", ".ndjson"),
        b'(\xef\xbb\xbf)?\\s*{\\s*"',
        may_annotate_folder=True,
        compressions=("gzip",),
        can_concatenate=True,
        has_sidecar=True,
    ),
    Format("csv", (".csv",), may_annotate_folder=True, compressions=("gzip",)),
    Format("tsv", (".tsv",), may_annotate_folder=True, compressions=("gzip",), module="csv"),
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
