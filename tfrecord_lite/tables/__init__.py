"""Records as a table, which is what Arrow and the other file formats are made from.

A column alone cannot tell an empty list from a feature with no kind or from an absent key. A
`ColumnBatch` keeps that difference beside its columns, and `Metadata` describes the whole table, so
that the same records can be stored again.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field, replace
from enum import IntEnum
from typing import Any

import numpy as np

from ..codec.decode.columns import Column, Values
from ..codec.decode.decoder import Decoded, Decoder, columns_of
from ..codec.decode.table import FeatureTable, KeyRequest
from ..errors import SchemaError, TFRecordError, printable
from ..inference.statistics import Key, Statistics, ValueStats
from ..records.decoding import ORIGIN_PATH, ORIGIN_RECORD
from ..schema import features
from ..schema.dtypes import Array, Kind
from ..schema.ragged import Ragged
from ..schema.schema import Schema

_VERSION = 1


class Presence(IntEnum):
    """What a record has under a key. Converted files store these numbers."""

    LIST = 0  # A list of some kind, which may be empty.
    NULL = 1  # A feature with no kind.
    ABSENT = 2


@dataclass(frozen=True)
class ColumnMetadata:
    """What the values of an inferred column do not tell. Converted files store these names.

    Attributes:
        blanks: Each `Presence` that occurs among the records with no values in this column.
        is_scalar: Whether each record has one value, or else is null or absent.
        has_null_steps: Whether the steps that have no values also have no kind.
        has_values: Whether any record has a value.
    """

    blanks: list[int] = field(default_factory=list)
    is_scalar: bool = False
    has_null_steps: bool = False
    has_values: bool = True

    def __post_init__(self) -> None:
        if type(self.blanks) is not list or not set(self.blanks) <= set(Presence):
            raise ValueError("a column has an unknown kind of blank")


_DEFAULT_COLUMN = ColumnMetadata()


@dataclass
class Metadata:
    """The schema of a table. Converted files carry it as JSON, so that they convert back exactly.

    Attributes:
        columns: Has the columns whose features were inferred.
        text: The columns of bytes that Arrow is to hold as strings. It is not stored.
        origin: The columns that `origin=True` adds, which no record has. It is not stored.
    """

    schema: Schema = field(default_factory=Schema)
    columns: dict[str, ColumnMetadata] = field(default_factory=dict)
    text: frozenset[str] = frozenset()
    origin: tuple[str, ...] = ()

    def column(self, name: str) -> ColumnMetadata:
        return self.columns.get(name, _DEFAULT_COLUMN)

    def feature(self, name: str) -> features.Feature | None:
        return self.schema.features.get(name) or self.schema.sequences.get(name)

    def only(self, names: Collection[str]) -> Metadata:
        columns = {name: column for name, column in self.columns.items() if name in names}
        return replace(self, schema=only_features(self.schema, names), columns=columns)

    def __or__(self, other: Metadata) -> Metadata:
        """The columns of both. Where both have one, the other's counts."""
        schema, columns = merged_schemas(self.schema, other.schema), self.columns | other.columns
        return Metadata(schema, columns, self.text | other.text, self.origin + other.origin)

    def to_json(self, **extras: Any) -> str:
        """`extras` are a format's own entries."""
        columns = {
            name: asdict(own) for name, own in self.columns.items() if own != _DEFAULT_COLUMN
        }
        schema = json.loads(self.schema.to_json())
        return json.dumps({"version": _VERSION, "schema": schema, "columns": columns, **extras})

    @staticmethod
    def from_json(text: bytes | None, path: str) -> tuple[Metadata, dict[str, Any]]:
        """The metadata, which is empty if there is no text, and the whole document."""
        if not text:
            return Metadata(), {}
        try:
            document = json.loads(text)
            if (version := document["version"]) != _VERSION:
                raise ValueError(f"it has version {version!r}, so upgrade tfrecord_lite")
            columns = {name: ColumnMetadata(**own) for name, own in document["columns"].items()}
            if type(records := document.get("records", 0)) is not int or records < 0:
                raise ValueError("its number of records is not a count")
            if not all(isinstance(name, str) for name in document.get("files", {}).values()):
                raise ValueError("the name of an array is not text")
            return Metadata(Schema.from_json(json.dumps(document["schema"])), columns), document
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            problem = f"its metadata cannot be read: {printable(str(error)[:200])}."
            raise TFRecordError(problem, path=path) from error


def only_features(schema: Schema, names: Collection[str]) -> Schema:
    groups = schema.features, schema.sequences
    return Schema(*({name: group[name] for name in group if name in names} for group in groups))


def merged_schemas(schema: Schema, later: Schema) -> Schema:
    kept = only_features(schema, set(schema) - set(later))
    return Schema(kept.features | later.features, kept.sequences | later.sequences)


@dataclass
class ColumnBatch:
    """Some records as columns: arrays and `Ragged`s with a row for each record.

    `presence` has each record's `Presence`, for the columns that are ever null or absent. A format
    that is read may also give a `WithNulls`, and its `metadata` may describe no column.
    """

    size: int
    columns: dict[str, Any]
    metadata: Metadata = field(default_factory=Metadata)
    presence: dict[str, Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.size

    def only(self, names: Collection[str]) -> ColumnBatch:
        return replace(self, columns={k: v for k, v in self.columns.items() if k in names})

    def derive_presence(self) -> ColumnBatch:
        """Add `presence` for the columns whose empty rows are all null, or all absent."""
        for name, values in self.columns.items():
            codes = self.metadata.column(name).blanks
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
    statistics: Statistics,
    known: Schema | None = None,
    images: features.ImageFeature | None = None,
    is_sample: bool = False,
) -> Metadata:
    """The table that fits every record that the statistics cover.

    Args:
        statistics: Of the records.
        known: Those of its keys that occur get its features.
        images: The size and the resampling, if the keys that hold images are to be decoded.
        is_sample: Whether there are more records, which may lack any key or have other lengths.
    """
    schema, columns = statistics.schema(), {}
    image_keys = set(statistics.image_keys())
    for column in columns_of(schema):
        key, has_steps = _stored_key(column)
        stats = statistics.keys[key, has_steps]
        group = schema.sequences if has_steps else schema.features
        occurs = {
            Presence.LIST: stats.fewest_steps == 0 if has_steps else stats.empties,
            Presence.NULL: stats.nulls and not has_steps,
            Presence.ABSENT: stats.records < statistics.records,
        }
        blanks = [int(code) for code in Presence if occurs[code] or is_sample]
        is_scalar = bool(blanks) and stats.longest == 1 and not (has_steps or stats.empties)
        if is_sample:
            group[column.name] = features.RaggedFeature(column.feature.dtype, value_key=key)
        elif images and (key, has_steps) in image_keys and key == column.name:
            is_single = stats.shortest == stats.longest == 1 and (has_steps or not blanks)
            group[key] = _image_feature(images, statistics.values[key, has_steps], is_single)
            is_scalar = False
        has_null_steps = has_steps and stats.nulls > 0 and not stats.empties
        columns[column.name] = ColumnMetadata(blanks, is_scalar, has_null_steps, stats.longest > 0)
    declared, inferred, found = declared_metadata(known or Schema()), set(schema), []
    for column in columns_of(declared.schema):
        keys = [request.key for request in column.requests()]
        if not (statistics.records and statistics.missing(keys[:1])):
            inferred -= set(keys)
            found.append(column.name)
    return Metadata(schema, columns).only(inferred) | declared.only(found)


def _image_feature(
    wanted: features.ImageFeature, values: ValueStats, is_single: bool
) -> features.ImageFeature:
    """With one size and one plain mode throughout, the images make one array."""
    (mode, size), *others = values.image_sizes.items()
    if len(has_16_bits := {each.startswith("I") for each in values.image_sizes}) > 1:
        problem = "a key holds images of 8 bits and of 16. Choose their dtype with an ImageFeature."
        raise SchemaError(problem)
    is_uniform = size and not others and mode.startswith(("L", "RGB", "I"))
    return features.ImageFeature(
        "L" if any(has_16_bits) else mode if is_uniform else None,
        wanted.size or (size if is_uniform else None),
        dtype="uint16" if any(has_16_bits) else "uint8",
        sequence=not is_single,
        resample=wanted.resample,
    )


def may_be_text(metadata: Metadata) -> dict[str, Key]:
    """The columns of bytes that are stored as they are, with their keys."""
    return {
        column.name: _stored_key(column)
        for column in columns_of(metadata.schema)
        if getattr(feature := column.feature, "dtype", None) is bytes
        and not isinstance(getattr(feature, "element", None) or feature, features.BlobFeature)
    }


def with_text(metadata: Metadata, statistics: Statistics) -> Metadata:
    """The table with `text` for the bytes that these statistics, with `Detail.TEXT`, call text."""
    keys, values = may_be_text(metadata), statistics.values
    text = (name for name, key in keys.items() if key not in values or values[key].holds_text)
    return replace(metadata, text=frozenset(text))


def with_origin(metadata: Metadata) -> Metadata:
    dtypes = {ORIGIN_PATH: "str", ORIGIN_RECORD: "int64"}
    schema = Schema({name: features.FixedLenFeature([], dtype) for name, dtype in dtypes.items()})
    return metadata | Metadata(schema, origin=tuple(dtypes))


def _stored_key(column: Column[Any]) -> Key:
    return column.requests()[0].key, column.has_steps


@dataclass
class _PresenceColumn(Column[features.Feature]):
    """Each record's `Presence`, for a column where an empty row does not tell it."""

    request: KeyRequest

    def requests(self) -> list[KeyRequest]:
        return [self.request]

    def decode(self, table: FeatureTable) -> Values:
        null, absent = np.uint8(Presence.NULL), np.uint8(Presence.ABSENT)
        if self.has_steps:
            return table.is_absent(self.request) * absent
        kinds = table.lists(self.request).kinds
        return (kinds == Kind.ABSENT) * absent + (kinds == Kind.NONE) * null


class TableDecoder(Decoder):
    """Decodes the table that `metadata` describes. `to_table` is the `finish` of its blocks.

    With `is_complete`, a key that has no column is an error.
    """

    def __init__(self, metadata: Metadata, is_complete: bool = False) -> None:
        self.metadata = metadata
        columns = [each for each in columns_of(metadata.schema) if each.name not in metadata.origin]
        self._value_count = len(columns)
        columns += [
            _PresenceColumn(column.name, column.feature, column.has_steps, column.requests()[0])
            for column in columns
            if len(metadata.column(column.name).blanks) > 1
        ]
        super().__init__(columns, is_inferred=bool(metadata.columns), is_complete=is_complete)

    def to_table(self, decoded: Decoded) -> ColumnBatch:
        pairs = list(zip((column.name for column in self.columns), decoded.columns, strict=True))
        values, presence = dict(pairs[: self._value_count]), dict(pairs[self._value_count :])
        for name in self.metadata.origin:  # No records have no origin.
            empty = np.empty(0, object if name == ORIGIN_PATH else np.int64)
            values[name] = decoded.origin[name] if decoded.origin else empty
        return ColumnBatch(len(decoded), values, self.metadata, presence).derive_presence()  # type: ignore[arg-type]
