"""The arguments and results of each format's `write` and `read`."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ...errors import SchemaError, TFRecordError, did_you_mean, listing, placed, quoted
from ...schema.features import Feature
from ...schema.schema import Schema
from ...tables.tabular import ColumnBatch, Metadata
from . import Format

# The records of one source, each batch with the metadata that the source has stored, if any.
Batches: TypeAlias = "Generator[tuple[Metadata, ColumnBatch]]"


class ImageKeys(NamedTuple):
    """The keys under which records keep their images, their label and their original file name.

    `pixels` has the features of the images if they are arrays, which are to be encoded.
    """

    images: list[str]
    label: str | None
    file_name: str | None
    pixels: Schema | None = None

    def as_stored(self) -> list[str]:
        """The keys to read without a schema."""
        encoded = self.images if self.pixels is None else []
        return [*encoded, *filter(None, [self.label, self.file_name])]


@dataclass(frozen=True)
class OutputSpec:
    """What each file of a target is to be. It is pickled for the workers.

    The batches that `write` is given are `ColumnBatch`es under `metadata`, at least one of them.
    With `as_records` they are lists of dicts instead. With neither, they are TFRecord frames.
    """

    format: Format
    compression: str = ""
    metadata: Metadata | None = None
    as_records: bool = False
    # The keys to keep in records that are decoded without `metadata`, or None for all.
    names: list[str] | None = None
    image_keys: ImageKeys | None = None

    @property
    def can_concatenate(self) -> bool:
        """Whether two such files, end to end, are one. TensorFlow reads only one zlib stream."""
        return self.format.can_concatenate and self.compression != "zlib"


class LocalSource(NamedTuple):
    """A file or folder to read at `path`. `name` is the user's for it, such as its URL."""

    name: str
    path: str

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except TFRecordError as error:
            raise placed(error, path=self.name, record=error.record) from error.__cause__


@dataclass(frozen=True)
class ColumnSelection:
    """The names of the columns that the user wants from a source, or None for all.

    `schema` is the user's, for a format whose values do not tell their own types.
    """

    names: list[str] | None = None
    schema: Schema | None = None

    def feature(self, name: str) -> Feature | None:
        return None if self.schema is None else self.schema.features.get(name)

    def among(self, available: Iterable[str]) -> list[str]:
        """The wanted columns, in the source's order. Raises if the source lacks one."""
        known = list(available)
        for name in self.names or ():
            if name not in known:
                raise SchemaError(
                    f"there is no column {quoted(name)}. It has "
                    f"{listing(known) or 'none'}.{did_you_mean(name, known)}",
                    key=name,
                )
        return [name for name in known if self.wants(name)]

    def wants(self, name: str) -> bool:
        return self.names is None or name in self.names
