"""How each type of feature is flattened to the lists that store it.

Each layout has a `Rules` class with two methods that must agree. `flatten_value` takes one record's
value. It is the definition, and it raises the errors that users see. `_flatten_at_once` takes a
whole column with array operations. If it declines a column, by returning None or by raising a
`SchemaError`, the column goes through `flatten_value` row by row, which finds the row at fault.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from ...errors import SchemaError, plural
from ...schema import features
from ...schema.dtypes import Array, Kind, kind_of
from ...schema.ragged import Ragged, Sparse
from ...schema.splits import lengths_of, ranges, row_ids, splits_of
from ..arrays import BlobCodec, Sizes, codec_for
from ..decode.lists import rows_holding
from ..wire.spans import Offsets
from .columns import (
    FlatColumn,
    WithNulls,
    all_steps,
    gapless_values,
    holds_objects,
    join_flats,
    separate_nulls,
    sorted_by_row,
    sparse_rows,
    sparse_to_ragged,
    to_flat_column,
)
from .record import Shortcuts, array_shortcuts, scalar_shortcuts
from .values import FlatList, any_null, exact_cast, is_listed, is_null, leaves, to_flat

# What a feature stores, by key. Most features have one key, which is their name.
FlatLists: TypeAlias = dict[str, FlatList]
FlatColumns: TypeAlias = dict[str, FlatColumn]
_Feature = TypeVar("_Feature", bound=features.Feature | None)


@dataclass
class Rules(Generic[_Feature]):
    """How the values under one name are flattened. `has_steps` is true for a feature list."""

    name: str
    feature: _Feature
    has_steps: bool

    def flatten_value(self, value: Any) -> FlatLists:
        """Flatten the value of one record, or of one step."""
        raise NotImplementedError

    def _flatten_at_once(self, column: Any) -> FlatColumns | None:
        """Flatten a column that has no nulls, or decline it."""
        raise NotImplementedError

    @cached_property
    def shortcuts(self) -> Shortcuts:
        """The fast paths for one record's value."""
        return {}

    @cached_property
    def missing_advice(self) -> str | None:
        """How to make the feature optional, or None if a record can be read without it."""
        return None

    @cached_property
    def nan_is_null(self) -> bool:
        """Integers have no NaN, so under their dtypes it marks a gap, as it does in pandas."""
        dtype = getattr(self.feature, "dtype", None)
        is_list = not (dtype is None or isinstance(self.feature, features.BlobFeature))
        return is_list and kind_of(dtype) == Kind.INT  # type: ignore[arg-type]

    def _stored_keys(self) -> list[str]:
        return [self.name]

    def _from_sparse(self, column: Sparse) -> Any:
        return sparse_to_ragged(column)

    def flatten_column(self, column: Any) -> FlatColumns:
        """Flatten any column. An error's `record` is the number of the row."""
        column = separate_nulls(column, self.nan_is_null)
        if not isinstance(column, WithNulls):
            return self._flatten_steps(column) if self.has_steps else self._flatten_rows(column)
        with rows_holding(column.is_present.astype(np.int64)):
            flattened = self.flatten_column(column.values)
        rows = column.is_present.nonzero()[0]
        return {
            key: replace(flat, rows=rows if flat.rows is None else rows[flat.rows])
            for key, flat in flattened.items()
        }

    def _flatten_rows(self, column: Any) -> FlatColumns:
        if isinstance(column, Sparse):
            column = self._from_sparse(column)
        with suppress(SchemaError):
            if (flattened := self._flatten_at_once(column)) is not None:
                return flattened
        by_key: dict[str, list[FlatList]] = {}
        for row, value in enumerate(sparse_rows(column) if isinstance(column, Sparse) else column):
            try:
                for key, flat in self.flatten_value(value).items():
                    by_key.setdefault(key, []).append(flat)
            except SchemaError as error:
                error.record = row
                raise
        return {key: join_flats(flats) for key, flats in by_key.items()}

    def _flatten_steps(self, column: Any) -> FlatColumns:
        """Flatten the steps of all records as one column, with a row for each step."""
        steps, counts = all_steps(column)
        if self.feature is None and holds_objects(steps) and any_null(steps):
            steps = [[] if is_null(step) else step for step in steps]
        if len(steps):
            with rows_holding(counts):
                flattened = self._flatten_rows(steps)
        else:
            flattened = {key: join_flats([]) for key in self._stored_keys()}
        for flat in flattened.values():
            flat.step_counts = counts
        return flattened


class ListRules(Rules[Any]):
    """For a feature that is one list, or for a key that the schema does not name.

    Without a feature, the type of the value decides the kind.
    """

    def __init__(self, name: str, feature: features.Feature | None, has_steps: bool) -> None:
        super().__init__(name, feature, has_steps)
        self._dtype, shape = getattr(feature, "dtype", None), getattr(feature, "shape", None)
        self._size = None if shape is None else math.prod(shape)
        # In the context, a FixedLenSequenceFeature has all its steps in one list.
        self._is_one_row = has_steps or isinstance(feature, features.FixedLenFeature)

    def flatten_value(self, value: Any) -> FlatLists:
        if isinstance(value, Sparse) and isinstance(self.feature, features.VarLenFeature):
            value = gapless_values(value)
        flat = to_flat(value, self._dtype)
        if self._size is not None and self._is_one_row:
            _require_size(len(flat[1]), self.feature.shape)
        elif self._size is not None:
            _require_whole_rows(len(flat[1]), self._size)
        return {self.name: flat}

    def _flatten_at_once(self, column: Any) -> FlatColumns | None:
        flat = to_flat_column(column, self._dtype)
        if self._size is not None:
            flat = _if_whole_rows(flat, self._size, self._is_one_row)
        return None if flat is None else {self.name: flat}

    @cached_property
    def shortcuts(self) -> Shortcuts:
        return scalar_shortcuts(self.name, self._dtype) if self._size in (None, 1) else {}

    @cached_property
    def missing_advice(self) -> str | None:
        if isinstance(self.feature, features.FixedLenFeature):
            return "give it a default_value" if self.feature.default_value is None else None
        return None if getattr(self.feature, "allow_missing", True) else "pass allow_missing=True"


class RaggedRules(Rules[features.RaggedFeature]):
    def __init__(self, name: str, feature: features.RaggedFeature, has_steps: bool) -> None:
        super().__init__(name, feature, has_steps)
        self._value_key = name if feature.value_key is None else feature.value_key
        self._codec = feature.element and codec_for(name, feature.element)
        # The innermost uniform partitions store nothing, and only fix the size of a row.
        self._partitions, self._row_size = list(feature.partitions), 1
        while self._partitions and isinstance(
            last := self._partitions[-1], features.UniformRowLength
        ):
            self._row_size *= last.length
            self._partitions.pop()

    def flatten_value(self, value: Any) -> FlatLists:
        flattened: FlatLists = {}
        for partition in self._partitions:
            lengths, value = _unnest(value)
            if isinstance(partition, features.KeyedPartition):
                flattened[partition.key] = Kind.INT, _partition_list(partition, lengths)
            elif _breaks_uniform_length(partition, lengths):
                raise SchemaError(
                    f"has rows that are not all of the length that {partition!r} gives."
                )
        if self._codec:
            value = list(map(self._codec.encode, value))
        flat = to_flat(value, self.feature.dtype)
        _require_whole_rows(len(flat[1]), self._row_size)
        if self._partitions and len(flat[1]) != (wanted := self._row_size * len(value)):
            raise SchemaError(
                f"has {plural(len(flat[1]), 'value')} where its partitions take {wanted:,}."
            )
        flattened[self._value_key] = flat
        return flattened

    def _flatten_at_once(self, column: Any) -> FlatColumns | None:
        if self._codec:
            return None
        flat = _if_whole_rows(to_flat_column(column, self.feature.dtype), self._row_size)
        if flat is None:
            return None
        flattened = {self._value_key: flat}
        if not self._partitions:
            return flattened
        if not isinstance(column, Ragged):
            return None
        rows, splits = column.values, column.row_splits.astype(np.int64)
        for partition in self._partitions:
            if not isinstance(rows, Ragged):
                return None
            if isinstance(partition, features.KeyedPartition):
                numbers = _partition_column(partition, rows.row_splits.astype(np.int64), splits)
                if numbers is None:
                    return None
                flattened[partition.key] = numbers
            elif _breaks_uniform_length(partition, rows.lengths):
                return None
            rows, splits = rows.values, rows.row_splits[splits].astype(np.int64)
        fits = np.array_equal(flat.counts, self._row_size * lengths_of(splits))
        return flattened if fits else None

    def _stored_keys(self) -> list[str]:
        keyed = [each for each in self._partitions if isinstance(each, features.KeyedPartition)]
        return [self._value_key, *(partition.key for partition in keyed)]


class SparseRules(Rules[features.SparseFeature]):
    def flatten_value(self, value: Any) -> FlatLists:
        feature = self.feature
        if not isinstance(value, Sparse) or value.indices.shape[1] != len(feature.size):
            raise SchemaError(
                f"is a SparseFeature, which takes a Sparse of shape {list(feature.size)}."
            )
        if np.count_nonzero((value.indices < 0) | (value.indices >= feature.size)):
            raise SchemaError(f"has an index outside its size, {list(feature.size)}.")
        values = to_flat(value.values, feature.dtype)
        _require_size(len(values[1]), (len(value.indices),))
        axes = zip(feature.index_key, value.indices.T, strict=True)
        return {key: (Kind.INT, axis.copy()) for key, axis in axes} | {feature.value_key: values}

    def _flatten_at_once(self, column: Any) -> FlatColumns | None:
        if not isinstance(column, Sparse):
            return None
        # The column is sorted by row, so without its first axis it is like one long record.
        joined = Sparse(column.indices[:, 1:], column.values, column.dense_shape[1:])
        counts = np.bincount(column.indices[:, 0], minlength=len(column))
        return {key: FlatColumn(*flat, counts) for key, flat in self.flatten_value(joined).items()}

    def _from_sparse(self, column: Sparse) -> Any:
        return sorted_by_row(column)


class BlobRules(Rules[features.BlobFeature]):
    """For every feature whose bytes values each hold an array. Its codec makes the bytes."""

    def __init__(self, name: str, feature: features.BlobFeature, has_steps: bool) -> None:
        super().__init__(name, feature, has_steps)
        self.codec: BlobCodec[Any] = codec_for(name, feature)

    def flatten_value(self, value: Any) -> FlatLists:
        if self.feature.sequence and getattr(self.feature, "shape", None) == ():
            value = leaves(value)  # A list of single numbers takes what a float list would.
        elif self.feature.sequence and not is_listed(value):
            raise SchemaError("has sequence=True, so it takes a list of values.")
        items = value if self.feature.sequence else [value]
        return {self.name: (Kind.BYTES, [self.codec.encode(item) for item in items])}

    def _flatten_at_once(self, column: Any) -> FlatColumns | None:
        is_sequence, verbatim = self.feature.sequence, self.codec.verbatim_array()
        if verbatim is None or is_sequence != isinstance(column, Ragged):
            return None
        counts = column.lengths.astype(np.int64) if is_sequence else np.ones(len(column), np.int64)
        values = _bytes_of_arrays(column.values if is_sequence else column, *verbatim)
        return None if values is None else {self.name: FlatColumn(Kind.BYTES, values, counts)}

    @cached_property
    def shortcuts(self) -> Shortcuts:
        verbatim = self.codec.verbatim_array()
        if verbatim is None or self.feature.sequence:
            return {}
        return array_shortcuts(self.name, *verbatim)

    @cached_property
    def missing_advice(self) -> str | None:
        if self.feature.sequence or self.has_steps:
            return None
        return "pass sequence=True, and write lists of values"

    def collect_sizes(self, value: Any, sizes: Sizes) -> None:
        """Call the codec's `collect_sizes` on each array of one record."""
        for item in _nested_items(value, self.has_steps + self.feature.sequence):
            self.codec.collect_sizes(item, sizes)


# This is cached because `encode_example` makes an `Encoder` for every record.
@lru_cache(maxsize=4096)
def rules_for(name: str, feature: features.Feature | None, has_steps: bool) -> Rules[Any]:
    if isinstance(feature, features.BlobFeature):
        return BlobRules(name, feature, has_steps)
    if isinstance(feature, features.SparseFeature):
        return SparseRules(name, feature, has_steps)
    if isinstance(feature, features.RaggedFeature) and (
        feature.partitions or feature.value_key is not None
    ):
        return RaggedRules(name, feature, has_steps)
    return ListRules(name, feature, has_steps)


def _require_size(count: int, shape: tuple[int, ...]) -> None:
    if count != math.prod(shape):
        raise SchemaError(
            f"has {plural(count, 'value')}, but its shape {list(shape)} takes {math.prod(shape):,}."
        )


def _require_whole_rows(count: int, length: int) -> None:
    if count % length if length else count:
        raise SchemaError(
            f"has {plural(count, 'value')}, which do not divide into rows of {length}."
        )


def _if_whole_rows(flat: FlatColumn | None, length: int, is_one: bool = False) -> FlatColumn | None:
    """The column if each list is some rows of this length, or with `is_one` exactly one."""
    if flat is None:
        return None
    is_wrong = flat.counts != length if is_one or not length else flat.counts % length
    return None if np.count_nonzero(is_wrong) else flat


def _breaks_uniform_length(partition: features.Partition, lengths: Array) -> bool:
    if not isinstance(partition, features.UniformRowLength):
        return False
    return bool(np.count_nonzero(lengths != partition.length))


def _partition_list(partition: features.KeyedPartition, lengths: Array) -> Array:
    """What one record stores under a partition's key, for rows of these lengths."""
    if isinstance(partition, features.RowLengths):
        return lengths
    if isinstance(partition, features.ValueRowIds):
        if len(lengths) and not lengths[-1]:
            raise SchemaError("ends in an empty row, which ValueRowIds cannot store.")
        return row_ids(lengths).astype(np.int64, copy=False)
    splits = splits_of(lengths)
    if isinstance(partition, features.RowStarts):
        return splits[:-1]
    return splits[1:] if isinstance(partition, features.RowLimits) else splits


def _partition_column(
    partition: features.KeyedPartition, row_splits: Offsets, record_splits: Offsets
) -> FlatColumn | None:
    """`_partition_list` for many records. `record_splits` divide the rows among them."""
    lengths, counts = lengths_of(row_splits), lengths_of(record_splits)
    if isinstance(partition, features.RowLengths):
        return FlatColumn(Kind.INT, lengths, counts)
    if isinstance(partition, features.ValueRowIds):
        if not lengths[record_splits[1:][counts > 0] - 1].all():
            return None
        ids = ranges(0, counts).repeat(lengths)
        return FlatColumn(Kind.INT, ids, lengths_of(row_splits[record_splits]))
    firsts = record_splits[:-1]
    counts = counts + isinstance(partition, features.RowSplits)
    places = ranges(firsts + isinstance(partition, features.RowLimits), counts)
    return FlatColumn(Kind.INT, row_splits[places] - row_splits[firsts].repeat(counts), counts)


def _unnest(rows: Any) -> tuple[Array, Any]:
    """The rows' lengths, and their items end to end."""
    if isinstance(rows, Ragged):
        return rows.lengths.astype(np.int64), rows.values
    if not is_listed(rows) or not all(map(is_listed, rows)):
        raise SchemaError("is not nested as deeply as its partitions.")
    return np.array(list(map(len, rows)), np.int64), [item for row in rows for item in row]


def _bytes_of_arrays(values: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """The bytes of each array, as a list or as the rows of a 2-D array. None declines them."""
    size = math.prod(shape)
    if isinstance(values, np.ndarray) and values.dtype.kind in "biufc":
        if values.shape[1:] not in (shape, (size,)) or not values.size:
            return None
        rows = np.ascontiguousarray(exact_cast(values, dtype)).reshape(len(values), size)
        return rows.view(np.uint8)
    if set(map(type, values)) == {list} and set(map(len, values)) == {1}:
        values = list(chain.from_iterable(values))
    if set(map(type, values)) == {bytes} and set(map(len, values)) == {size * dtype.itemsize}:
        return list(values)
    return None


def _nested_items(value: Any, depth: int) -> Iterator[Any]:
    """The items under `depth` levels of lists. Flattening reports a value that has too few."""
    if depth and is_listed(value):
        for inner in value:
            yield from _nested_items(inner, depth - 1)
    elif not depth and value is not None:
        yield value
