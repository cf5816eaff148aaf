"""The columns that other formats give, and the one table that fits all their batches.

A format gives a key as an array in one batch, as a `Ragged` in the next, with nulls or not at all.
As *rows*, it always has one form: a `Ragged` with a flat list for each record, or for each step.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..codec.decode.decoder import concatenate_values
from ..codec.encode.columns import WithNulls
from ..codec.encode.values import exact_cast, naming, to_flat
from ..codec.wire.spans import pack
from ..errors import WITH_KEYS, Message, SchemaError
from ..inference.values import Detail, ValueStats
from ..limits import check_expansion
from ..schema.dtypes import Array, object_array
from ..schema.features import Feature, FixedLenFeature, ImageFeature, RaggedFeature
from ..schema.ragged import Ragged, splits_of, unchecked_ragged
from ..schema.schema import Schema
from ..tables import ColumnBatch, ColumnMetadata, Metadata, Presence, image_feature


def take(batch: ColumnBatch, rows: slice | Array) -> ColumnBatch:
    """Some of the records. Of a column with nulls, only the first ones can be taken."""

    def part(column: Any) -> Any:
        if isinstance(column, WithNulls):
            is_present = column.is_present[rows]
            return WithNulls(column.values[: np.count_nonzero(is_present)], is_present)
        return column[rows]

    size = len(range(len(batch))[rows] if isinstance(rows, slice) else rows)
    columns = {name: part(column) for name, column in batch.columns.items()}
    presence = {name: codes[rows] for name, codes in batch.presence.items()}
    return ColumnBatch(size, columns, batch.metadata, presence)


def concatenate(batches: Sequence[ColumnBatch]) -> ColumnBatch:
    first = batches[0]
    columns = {key: concatenate_values([b.columns[key] for b in batches]) for key in first.columns}
    presence = {key: np.concatenate([b.presence[key] for b in batches]) for key in first.presence}
    return ColumnBatch(sum(map(len, batches)), columns, first.metadata, presence)


def leaves(column: Any) -> Array:
    return leaves(column.values) if isinstance(column, Ragged | WithNulls) else column


def _with_leaves(column: Any, values: Array) -> Any:
    if isinstance(column, WithNulls):
        return WithNulls(_with_leaves(column.values, values), column.is_present)
    if isinstance(column, Ragged):
        return unchecked_ragged(_with_leaves(column.values, values), column.row_splits)
    return values


def narrowed(batch: ColumnBatch, names: Collection[str]) -> ColumnBatch:
    """The batch with these columns' doubles as float32, for an encoding that does not keep them."""
    columns = dict(batch.columns)
    for name in names:
        if (values := leaves(columns[name])).dtype.kind == "f":
            with np.errstate(all="ignore"):
                columns[name] = _with_leaves(columns[name], values.astype(np.float32))
    return replace(batch, columns=columns)


def with_constants(batch: ColumnBatch, constants: Mapping[str, bytes]) -> ColumnBatch:
    """The batch with these values in the records that lack their keys."""
    batch = replace(batch, columns=dict(batch.columns), presence=dict(batch.presence))
    for name, value in constants.items():
        rows, presence = to_rows(batch, name)
        is_absent, own = presence == Presence.ABSENT, rows.values
        if is_absent.all():
            batch.columns[name] = object_array([value] * len(batch))
        elif is_absent.any() and isinstance(own, np.ndarray) and own.dtype == object:
            values = np.insert(own, rows.row_splits[:-1][is_absent], object_array([value]))
            batch.columns[name] = unchecked_ragged(values, splits_of(rows.lengths + is_absent))
        else:
            continue
        batch.presence[name] = presence * ~is_absent
    return batch


def to_rows(batch: ColumnBatch, name: str) -> tuple[Ragged, Array]:
    """A column as rows, and each record's `Presence`. The batch may lack the column."""
    column, presence = batch.columns.get(name), batch.presence.get(name)
    if column is None:
        column = WithNulls(np.empty(0, object), np.zeros(len(batch), bool))
    with naming(name):
        rows = _flat_rows(column.values if isinstance(column, WithNulls) else column)
    if isinstance(column, WithNulls):
        is_null = Presence.NULL in batch.metadata.column(name).blanks
        presence = ~column.is_present * np.uint8(Presence.NULL if is_null else Presence.ABSENT)
        rows = unchecked_ragged(rows.values, rows.row_splits[splits_of(column.is_present)])
    return rows, np.zeros(len(batch), np.uint8) if presence is None else presence.astype(np.uint8)


def _flat_rows(values: Any) -> Ragged:
    if isinstance(values, Ragged):
        inner = _flat_rows(values.values)
        if isinstance(values.values, Ragged):
            return unchecked_ragged(inner, values.row_splits.astype(np.int64))
        return unchecked_ragged(inner.values, inner.row_splits[values.row_splits])
    flat = values.reshape(-1)
    if flat.dtype == object and len(flat) and isinstance(flat[0], np.ndarray):
        sizes = np.array([item.size for item in flat])
        flat, splits = np.concatenate(list(flat), axis=None), splits_of(sizes)
    else:
        splits = np.arange(len(values) + 1) * math.prod(values.shape[1:])
    if flat.dtype.kind not in "biuf":  # Text becomes bytes, and dates and the like are refused.
        items = to_flat(flat)[1]
        return unchecked_ragged(object_array(items) if isinstance(items, list) else items, splits)
    dtype = np.dtype(np.float64) if flat.itemsize > 8 else flat.dtype.newbyteorder("=")
    return unchecked_ragged(exact_cast(flat, dtype), splits)


def _depth(rows: Any) -> int:
    return 1 + _depth(rows.values) if isinstance(rows, Ragged) else 0


@dataclass
class _Column:
    """What the batches so far hold under one key.

    Attributes:
        dtype: Of the values. Until the key `has_values`, it and the `depth` may be replaced.
        shapes: For each batch, the shape that all its records have, or None.
        records: The number that have the key.
    """

    dtype: np.dtype[Any]
    depth: int
    has_values: bool = False
    shapes: set[tuple[int, ...] | None] = field(default_factory=set)
    records: int = 0
    longest: int = 0
    blanks: set[int] = field(default_factory=set)
    values: ValueStats = field(default_factory=ValueStats)

    def add(self, rows: Ragged, presence: Array, shape: tuple[int, ...] | None) -> None:
        values, depth, lengths = leaves(rows), _depth(rows), rows.lengths
        if self.has_values and len(values):
            dtype = np.result_type(self.dtype, values.dtype)
            kinds = {each.kind.translate(_INTEGERS) for each in (dtype, self.dtype, values.dtype)}
            if len(kinds) > 1 or depth != self.depth:
                problem = f"holds {_described(values.dtype, depth)} after "
                raise SchemaError(
                    f"{problem}{_described(self.dtype, self.depth)}, and a column has one type. "
                    "Give it a feature in a schema, or convert these files one by one."
                )
            self.dtype = dtype
        elif not self.has_values and (len(values) or depth > self.depth):
            self.dtype, self.depth, self.has_values = values.dtype, depth, bool(len(values))
        if len(rows):
            longest = int(lengths.max())
            is_even = depth == 1 and 0 < longest == lengths.min()
            self.shapes.add((shape or (longest,) * (longest > 1)) if is_even else None)
            self.longest = max(self.longest, longest)
        self.records += int(np.count_nonzero(presence != Presence.ABSENT))
        self.blanks.update(np.unique(presence[lengths == 0]).tolist())

    def describe(
        self, records: int, images: ImageFeature | None, is_dense: bool
    ) -> tuple[Feature, ColumnMetadata]:
        empty = sorted(self.blanks | ({int(Presence.ABSENT)} if self.records < records else set()))
        is_single = self.depth == self.longest == 1 and Presence.LIST not in empty
        column = ColumnMetadata(empty, has_values=self.has_values)
        dtype = "string" if self.dtype.hasobject else self.dtype
        if images and self.values.holds_only_images:
            return image_feature(images, self.values, is_single and not empty), column
        if is_dense and not empty and len(self.shapes) == 1 and None not in self.shapes:
            return FixedLenFeature(min(self.shapes), dtype), column  # type: ignore[type-var, arg-type]
        return RaggedFeature(dtype), replace(column, is_scalar=is_single and bool(empty))


_INTEGERS = str.maketrans("bu", "ii")


def _described(dtype: np.dtype[Any], depth: int) -> str:
    return f"{'text' if dtype.hasobject else dtype}{' in nested lists' * (depth - 1)}"


class ColumnFitter:
    """Sees all the batches of a source, and then gives each in the form that fits them all."""

    def __init__(self, detail: Detail) -> None:
        self._detail, self._records = detail, 0
        self._columns: dict[str, _Column] = {}

    def add(self, batch: ColumnBatch) -> ColumnBatch:
        """Note the batch's columns, and return them as rows."""
        added, self._records = ColumnBatch(len(batch), {}), self._records + len(batch)
        for name, given in batch.columns.items():
            rows, presence = added.columns[name], added.presence[name] = to_rows(batch, name)
            values = leaves(rows)
            column = self._columns.setdefault(name, _Column(values.dtype, _depth(rows)))
            with naming(name):
                column.add(rows, presence, given.shape[1:] if isinstance(given, np.ndarray) else ())
            if self._detail and values.dtype == object and len(values):
                column.values.measure(*pack(values.tolist()), self._detail)
        return added

    def metadata(self, images: ImageFeature | None, is_dense: bool) -> Metadata:
        """With `is_dense`, a key that has one shape throughout is an array."""
        check_expansion(
            8 * len(self._columns) * self._records,
            8 * sum(column.records for column in self._columns.values()),
            f"{len(self._columns):,} columns of {self._records:,} records",
            Message("Name the keys that you need", WITH_KEYS, "."),
        )
        groups: list[dict[str, Feature]] = [{}, {}]
        columns, text = {}, set()
        for name, column in self._columns.items():
            feature, columns[name] = column.describe(self._records, images, is_dense)
            groups[column.depth > 1][name] = feature
            if Detail.TEXT in self._detail and column.dtype.hasobject and column.values.holds_text:
                text.add(name)
        return Metadata(Schema(*groups), columns, frozenset(text))

    def completed(self, batch: ColumnBatch) -> ColumnBatch:
        """Rows that `add` gave, with every column in its final dtype, so that they join."""
        columns, presence = dict(batch.columns), dict(batch.presence)
        for name, column in self._columns.items():
            if name not in columns:
                columns[name], presence[name] = to_rows(batch, name)
            rows = columns[name]
            for _ in range(_depth(rows), column.depth):  # They have no values.
                empty = unchecked_ragged(leaves(rows), np.zeros(1, np.int64))
                rows = _with_leaves(rows, empty)  # type: ignore[arg-type]
            columns[name] = _with_leaves(rows, leaves(rows).astype(column.dtype, copy=False))
        return ColumnBatch(len(batch), columns, batch.metadata, presence)
