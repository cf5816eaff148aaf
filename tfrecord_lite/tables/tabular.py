"""Records as a table, which is what Arrow and the other file formats are made from.

A column alone cannot tell an empty list from a feature with no kind or from an absent key. A
`ColumnBatch` keeps that difference beside its columns, and `Metadata` describes the whole table, so
that the same records can be stored again.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import numpy as np

from ..codec.decode.columns import Column, Values
from ..codec.decode.decoder import BlockDecoder, Decoded, Decoder, columns_of
from ..codec.decode.large import LargeRecordDecoder
from ..codec.decode.table import FeatureTable, KeyRequest
from ..codec.wire.spans import Bytes, Spans, pack
from ..inference.statistics import Key, KeyStats, Statistics
from ..schema import features
from ..schema.dtypes import Array, Kind
from ..schema.ragged import Ragged
from ..schema.schema import Schema


class Presence(IntEnum):
    """What a record has under a key. Converted files store these numbers."""

    LIST = 0  # A list of some kind, which may be empty.
    NULL = 1  # A feature with no kind.
    ABSENT = 2


@dataclass(frozen=True)
class ColumnMetadata:
    """What the values of an inferred column do not tell.

    Attributes:
        when_empty: Each `Presence` that occurs among the records with no values in this column.
        is_scalar: Whether each record has one value, or else is null or absent.
        has_null_steps: Whether the steps that have no values also have no kind.
        has_values: Whether any record has a value.
    """

    when_empty: list[int] = field(default_factory=list)
    is_scalar: bool = False
    has_null_steps: bool = False
    has_values: bool = True


DEFAULT_COLUMN = ColumnMetadata()


@dataclass
class Metadata:
    """The schema of a table. `columns` is empty unless that schema was inferred.

    `text` names the columns of bytes that Arrow is to hold as strings. It is not stored.
    """

    schema: Schema = field(default_factory=Schema)
    columns: dict[str, ColumnMetadata] = field(default_factory=dict)
    text: frozenset[str] = frozenset()

    def column(self, name: str) -> ColumnMetadata:
        return self.columns.get(name, DEFAULT_COLUMN)

    def feature(self, name: str) -> features.Feature | None:
        return self.schema.features.get(name) or self.schema.sequences.get(name)


@dataclass
class ColumnBatch:
    """Some records as columns: arrays and `Ragged`s with a row for each record.

    `presence` has each record's `Presence`, for the columns that are ever null or absent.
    """

    size: int
    columns: dict[str, Any]
    presence: dict[str, Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.size

    def derive_presence(self, metadata: Metadata) -> ColumnBatch:
        """Add `presence` for the columns whose empty rows are all null, or all absent."""
        for name, values in self.columns.items():
            codes = metadata.column(name).when_empty
            if len(codes) == 1 and codes[0] != Presence.LIST and isinstance(values, Ragged):
                self.presence.setdefault(name, (values.lengths == 0) * np.uint8(codes[0]))
        return self


def holds_strings(feature: features.Feature | None) -> bool:
    """Whether the innermost values of its column are bytes or text, and not arrays."""
    feature = getattr(feature, "element", None) or feature
    is_open_tensor = isinstance(feature, features.TensorFeature) and (
        feature.shape is None or -1 in feature.shape
    )
    return getattr(feature, "dtype", None) in (bytes, str) and not is_open_tensor


def declared_metadata(schema: Schema) -> Metadata:
    """The table for a user's schema. Each sparse column becomes the ragged lists that store it."""

    def ragged(group: dict[str, features.Feature]) -> Iterator[tuple[str, features.Feature]]:
        for name, feature in group.items():
            if isinstance(feature, features.SparseFeature):
                yield from ((key, features.RaggedFeature("int64")) for key in feature.index_key)
                yield feature.value_key, features.RaggedFeature(feature.dtype)
            elif isinstance(feature, features.VarLenFeature):
                yield name, features.RaggedFeature(feature.dtype)
            else:
                yield name, feature

    return Metadata(Schema(dict(ragged(schema.features)), dict(ragged(schema.sequences))))


def inferred_metadata(
    statistics: Statistics, decode_images: bool = False, image_size: tuple[int, int] | None = None
) -> Metadata:
    """The table that fits every record that the statistics cover."""
    schema, columns = statistics.schema(), {}
    images = set(statistics.image_keys()) if decode_images else set()
    for has_steps, group in (False, schema.features), (True, schema.sequences):
        for name, feature in group.items():
            key = _stored_key(name, feature), has_steps
            if is_image := key in images and key[0] == name:
                group[name] = _image_feature(statistics, key, image_size)
            columns[name] = _column_metadata(statistics, key, is_image)
    return Metadata(schema, columns)


def open_metadata(statistics: Statistics) -> Metadata:
    """A table of the same Arrow types as the inferred one, for statistics of only a sample.

    Later records may lack any key, and their lists may have any length.
    """
    schema, columns = statistics.schema(), {}
    for has_steps, group in (False, schema.features), (True, schema.sequences):
        for name, feature in group.items():
            key = _stored_key(name, feature)
            group[name] = features.RaggedFeature(feature.dtype, value_key=key)  # type: ignore[attr-defined]
            is_scalar = not has_steps and _is_scalar(statistics.context[key])
            columns[name] = ColumnMetadata(list(Presence), is_scalar)
    return Metadata(schema, columns)


def with_text(metadata: Metadata, statistics: Statistics) -> Metadata:
    """The table with `text` for the bytes that these statistics, with `Detail.TEXT`, call text."""
    text = set()
    for has_steps, group in (False, metadata.schema.features), (True, metadata.schema.sequences):
        for name, feature in group.items():
            values = statistics.values.get((_stored_key(name, feature), has_steps))
            is_bytes = getattr(feature, "dtype", None) is bytes
            is_stored_as_is = not isinstance(feature, features.BlobFeature)
            if is_bytes and is_stored_as_is and (values is None or values.holds_text):
                text.add(name)
    return replace(metadata, text=frozenset(text))


def _stored_key(name: str, feature: features.Feature) -> str:
    key = getattr(feature, "value_key", None)
    return name if key is None else key


def _is_scalar(stats: KeyStats) -> bool:
    return stats.longest == 1 and not stats.empties


def _column_metadata(statistics: Statistics, key: Key, is_image: bool) -> ColumnMetadata:
    name, has_steps = key
    stats = statistics.group(has_steps)[name]
    occurs = {
        Presence.LIST: stats.fewest_steps == 0 if has_steps else stats.empties,
        Presence.NULL: stats.nulls and not has_steps,
        Presence.ABSENT: stats.records < statistics.records,
    }
    codes = [int(code) for code in Presence if occurs[code]]
    is_list = has_steps or is_image or not _is_scalar(stats)
    return ColumnMetadata(
        codes,
        is_scalar=bool(codes) and not is_list,
        has_null_steps=has_steps and stats.nulls > 0 and not stats.empties,
        has_values=stats.longest > 0,
    )


def _image_feature(
    statistics: Statistics, key: Key, size: tuple[int, int] | None
) -> features.ImageFeature:
    """With one size and one plain mode throughout, the images make one array."""
    name, has_steps = key
    stats = statistics.group(has_steps)[name]
    is_single = stats.shortest == stats.longest == 1 and (
        has_steps or stats.records == statistics.records
    )
    (height, width, mode), *others = statistics.values[key].image_shapes
    if others or mode not in ("L", "LA", "RGB", "RGBA"):
        return features.ImageFeature(None, size, sequence=not is_single)
    return features.ImageFeature(mode, size or (height, width), sequence=not is_single)


@dataclass
class _PresenceColumn(Column[features.Feature]):
    """Each record's `Presence`, for a column where an empty row does not tell it."""

    request: KeyRequest

    def requests(self) -> list[KeyRequest]:
        return [self.request]

    def decode(self, table: FeatureTable) -> Values:
        null, absent = np.uint8(Presence.NULL), np.uint8(Presence.ABSENT)
        if self.has_steps:
            return table.steps(self.request).is_absent * absent
        kinds = table.lists(self.request).kinds
        return (kinds == Kind.ABSENT) * absent + (kinds == Kind.NONE) * null


class ColumnBatchDecoder(BlockDecoder[ColumnBatch]):
    """Decodes a block into the table that `metadata` describes.

    With `is_complete`, a key that has no column is an error.
    """

    def __init__(self, metadata: Metadata, is_complete: bool = False) -> None:
        self._metadata, columns = metadata, columns_of(metadata.schema)
        self._names = [column.name for column in columns]
        extras = [
            _PresenceColumn(column.name, column.feature, column.has_steps, column.requests()[0])
            for column in columns
            if len(metadata.column(column.name).when_empty) > 1
        ]
        self._presence_names = [column.name for column in extras]
        self._decoder = Decoder(
            [*columns, *extras], is_inferred=bool(metadata.columns), is_complete=is_complete
        )
        self.block_records = self._decoder.block_records

    def block_sizes(self, buffer: Bytes, payloads: Spans) -> Iterator[int]:
        return self._decoder.block_sizes(buffer, payloads)

    def decode(self, buffer: Bytes, payloads: Spans) -> ColumnBatch:
        return self.from_columns(self._decoder.decode(buffer, payloads))

    def wants(self, key: str) -> bool:
        return self._decoder.wants(key)

    def for_large_records(self) -> LargeRecordDecoder | None:
        return self._decoder.for_large_records()

    def from_columns(self, decoded: Decoded) -> ColumnBatch:
        columns, count = decoded.columns, len(self._names)
        values = dict(zip(self._names, columns[:count], strict=True))
        presence: dict[str, Any] = dict(zip(self._presence_names, columns[count:], strict=True))
        return ColumnBatch(len(decoded), values, presence).derive_presence(self._metadata)

    def empty(self) -> ColumnBatch:
        return self.decode(*pack([]))
