"""How each type of feature is flattened to the lists that store it.

A `Rules` class has `flatten_value` for one record's value, and `_flatten_at_once` for a whole
column, with array operations. If that declines a column, by returning None or by raising a
`SchemaError`, the column goes through `flatten_value` row by row, which finds the row at fault.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from ...errors import SchemaError, numbering, plural
from ...schema import features
from ...schema.dtypes import Kind, kind_of
from ...schema.ragged import Ragged, Sparse, lengths_of, ranges, splits_of
from ..arrays import codec_for
from ..decode.lists import rows_holding
from ..wire.spans import Offsets
from .columns import (
    WithNulls,
    gapless_values,
    holds_objects,
    require_inside,
    separate_nulls,
    sparse_to_ragged,
    unnest,
)
from .serialize import Shortcuts, array_shortcuts, scalar_shortcuts
from .values import (
    FlatColumn,
    FlatList,
    exact_cast,
    has_null,
    is_listed,
    is_null,
    join_flats,
    leaves,
    to_flat,
    to_flat_column,
)

# What a feature stores, by key. Most features have one key, which is their name.
FlatLists: TypeAlias = dict[str, FlatList]
FlatColumns: TypeAlias = dict[str, FlatColumn]


class Rules:
    """How the values under one name are flattened. `has_steps` is true for a feature list.

    Attributes:
        keys: The keys that it stores.
        shortcuts: The fast paths for one record's value.
        missing_advice: How to make the feature optional, or None if it is already.
        nan_is_null: Integers have no NaN, so under their dtypes it marks a gap, as in pandas.
    """

    def __init__(self, name: str, feature: Any, has_steps: bool) -> None:
        self.name, self.feature, self.has_steps, self.keys = name, feature, has_steps, [name]
        self.shortcuts: Shortcuts = {}
        self.missing_advice: str | None = None
        self.nan_is_null = False

    def flatten_value(self, value: Any) -> FlatLists:
        """Flatten the value of one record, or of one step."""
        raise NotImplementedError

    def _flatten_at_once(self, column: Any) -> FlatColumns | None:
        """Flatten a column that has no nulls, or decline it."""
        return None

    def flatten_column(self, column: Any) -> FlatColumns:
        """Flatten any column. An error's `record` is the number of the row."""
        column = separate_nulls(column, self.nan_is_null)
        if not isinstance(column, WithNulls):
            return self._flatten_steps(column) if self.has_steps else self.flatten_rows(column)
        with rows_holding(column.is_present.astype(np.int64)):
            flattened = self.flatten_column(column.values)
        rows = column.is_present.nonzero()[0]
        return {
            key: replace(flat, rows=rows if flat.rows is None else rows[flat.rows])
            for key, flat in flattened.items()
        }

    def flatten_rows(self, column: Any) -> FlatColumns:
        if isinstance(column, Sparse):
            column = sparse_to_ragged(column)
        with suppress(SchemaError):
            if (flattened := self._flatten_at_once(column)) is not None:
                return flattened
        by_key: dict[str, list[FlatList]] = {}
        for flats in numbering(map(self.flatten_value, column)):
            for key, flat in flats.items():
                by_key.setdefault(key, []).append(flat)
        return {key: join_flats(flats) for key, flats in by_key.items()}

    def _flatten_steps(self, column: Any) -> FlatColumns:
        """Flatten the steps of all records as one column, with a row for each step."""
        steps, counts = unnest(column, "is a feature list, so it takes a list of steps.")
        if self.feature is None and holds_objects(steps) and has_null(set(map(type, steps))):
            steps = [[] if is_null(step) else step for step in steps]
        if len(steps):
            with rows_holding(counts):
                flattened = self.flatten_rows(steps)
        else:
            flattened = {key: join_flats([]) for key in self.keys}
        for flat in flattened.values():
            flat.step_counts = counts
        return flattened


class ListRules(Rules):
    """For a feature that is one list. Without a feature, the type of the value decides the kind."""

    def __init__(self, name: str, feature: Any, has_steps: bool) -> None:
        super().__init__(name, feature, has_steps)
        self._dtype, self._shape = getattr(feature, "dtype", None), getattr(feature, "shape", None)
        # In the context, a FixedLenSequenceFeature has all its steps in one list.
        is_fixed = isinstance(feature, features.FixedLenFeature)
        self._is_one_row = self._shape is not None and (has_steps or is_fixed)
        if isinstance(feature, features.RaggedFeature):
            self.keys = [name if feature.value_key is None else feature.value_key]
            self._shape = [partition.length for partition in feature.partitions]  # type: ignore[attr-defined]
        self._size = math.prod(self._shape or ())
        self.nan_is_null = feature is not None and kind_of(self._dtype) == Kind.INT  # type: ignore[arg-type]
        # A shortcut would not notice a value that is too large for float16.
        if self._size == 1 and self.keys == [name] and self._dtype != np.float16:
            self.shortcuts = scalar_shortcuts(name, self._dtype)
        if is_fixed and feature.default_value is None:
            self.missing_advice = "give it a default_value"
        elif not getattr(feature, "allow_missing", True):
            self.missing_advice = "pass allow_missing=True"

    def flatten_value(self, value: Any) -> FlatLists:
        if isinstance(value, Sparse) and isinstance(self.feature, features.VarLenFeature):
            value = gapless_values(value)
        flat = to_flat(value, self._dtype)
        if self._misfits(count := len(flat[1])):
            problem = f"which do not divide into rows of {self._size}"
            if self._is_one_row:
                problem = f"but its shape {list(self._shape or ())} takes {self._size:,}"
            raise SchemaError(f"has {plural(count, 'value')}, {problem}.")
        return {self.keys[0]: flat}

    def _flatten_at_once(self, column: Any) -> FlatColumns | None:
        flat = to_flat_column(column, self._dtype)
        is_wrong = flat is None or np.count_nonzero(self._misfits(flat.counts))
        return None if is_wrong else {self.keys[0]: flat}  # type: ignore[dict-item]

    def _misfits(self, counts: Any) -> Any:
        if self._is_one_row or not self._size:
            return counts != self._size
        return self._size > 1 and counts % self._size


class PartitionRules(Rules):
    """For a `RaggedFeature` that has a partition with a key."""

    def __init__(self, name: str, feature: features.RaggedFeature, has_steps: bool) -> None:
        super().__init__(name, feature, has_steps)
        # The innermost uniform partitions store nothing, and only fix the size of a row.
        self._partitions: list[Any] = list(feature.partitions)
        self._row_size = 1
        while isinstance(self._partitions[-1], features.UniformRowLength):
            self._row_size *= self._partitions.pop().length
        value_key = name if feature.value_key is None else feature.value_key
        self._codec = feature.element and codec_for(name, feature.element)
        self.keys = [value_key, *(each.key for each in self._partitions if hasattr(each, "key"))]

    def flatten_value(self, value: Any) -> FlatLists:
        columns = self._flatten_at_once([value])
        return {key: (flat.kind, flat.values) for key, flat in columns.items()}

    def _flatten_at_once(self, column: Any) -> FlatColumns:
        flattened, problem = {}, "is not nested as deeply as its partitions."
        # At each level, `counts` says how many of its rows each record has.
        rows, counts = unnest(column, problem)
        for partition in self._partitions:
            rows, lengths = unnest(rows, problem)
            if isinstance(partition, features.KeyedPartition):
                flattened[partition.key] = _stored_partition(partition, lengths, counts)
            elif np.count_nonzero(lengths != partition.length):
                raise SchemaError(f"has rows of other lengths than {partition!r} gives.")
            counts = lengths_of(splits_of(lengths)[splits_of(counts)])
        rows = list(map(self._codec.encode, rows)) if self._codec else rows
        dtype = self.feature.dtype
        flat = to_flat_column(rows, dtype) or join_flats([to_flat(row, dtype) for row in rows])
        if len(misfits := flat.counts[flat.counts != self._row_size]):
            found = plural(int(misfits[0]), "value")
            raise SchemaError(f"has {found} where its partitions take {self._row_size:,}.")
        return flattened | {self.keys[0]: replace(flat, counts=counts * self._row_size)}


class SparseRules(Rules):
    def flatten_value(self, value: Any) -> FlatLists:
        feature, size = self.feature, list(self.feature.size)
        if not isinstance(value, Sparse) or value.indices.shape[1] != len(size):
            raise SchemaError(f"is a SparseFeature, which takes a Sparse of shape {size}.")
        require_inside(value.indices, size)
        if len((values := to_flat(value.values, feature.dtype))[1]) != len(value.indices):
            raise SchemaError("is a Sparse that does not have one value for each index.")
        axes = zip(feature.index_key, value.indices.T, strict=True)
        return {key: (Kind.INT, axis.copy()) for key, axis in axes} | {feature.value_key: values}

    def flatten_rows(self, column: Any) -> FlatColumns:
        if not isinstance(column, Sparse):
            return super().flatten_rows(column)
        require_inside(column.indices, column.dense_shape)
        # Sorted by row and without its first axis, the column is like one long record.
        order = column.indices[:, 0].argsort(kind="stable")
        indices, values, shape = column.indices[order, 1:], column.values[order], column.dense_shape
        counts = np.bincount(column.indices[:, 0], minlength=len(column))
        with suppress(SchemaError):
            flattened = self.flatten_value(Sparse(indices, values, shape[1:]))
            return {key: FlatColumn(*flat, counts) for key, flat in flattened.items()}
        rows = (slice(*bounds) for bounds in pairwise(splits_of(counts)))
        return super().flatten_rows([Sparse(indices[row], values[row], shape[1:]) for row in rows])


class BlobRules(Rules):
    """For every feature whose bytes values each hold an array. Its codec makes the bytes."""

    def __init__(self, name: str, feature: features.BlobFeature, has_steps: bool) -> None:
        super().__init__(name, feature, has_steps)
        self.codec: Any = codec_for(name, feature)
        # The shape and dtype, if each value is just the memory of such an array.
        self._verbatim = None if self.codec.may_expand else self.codec.layout
        if self._verbatim and not feature.sequence:
            self.shortcuts = array_shortcuts(name, *self._verbatim)
        if not (feature.sequence or has_steps):
            self.missing_advice = "pass sequence=True, and write lists of values"

    def flatten_value(self, value: Any) -> FlatLists:
        if self.feature.sequence and getattr(self.feature, "shape", None) == ():
            value = leaves(value)  # A list of single numbers takes what a float list would.
        elif self.feature.sequence and not is_listed(value):
            raise SchemaError("has sequence=True, so it takes a list of values.")
        items = value if self.feature.sequence else [value]
        return {self.name: (Kind.BYTES, [self.codec.encode(item) for item in items])}

    def _flatten_at_once(self, column: Any) -> FlatColumns | None:
        if not self._verbatim or self.feature.sequence != isinstance(column, Ragged):
            return None
        (shape, dtype), counts = self._verbatim, np.ones(len(column), np.int64)
        if isinstance(column, Ragged):
            column, counts = column.values, column.lengths.astype(np.int64)
        is_numeric = isinstance(column, np.ndarray) and column.dtype.kind in "biufc"
        if is_numeric and column.size and column.shape[1:] in (shape, (math.prod(shape),)):
            rows = np.ascontiguousarray(exact_cast(column, dtype)).reshape(len(column), -1)
            return {self.name: FlatColumn(Kind.BYTES, rows.view(np.uint8), counts)}
        are_bytes = set(map(type, column)) == {bytes}
        if are_bytes and set(map(len, column)) == {self.codec.fixed_bytes()}:
            return {self.name: FlatColumn(Kind.BYTES, list(column), counts)}
        return None

    def arrays(self, value: Any) -> list[Any]:
        """Those of one record. Flattening reports a value that has too few levels of lists."""
        items = [value]
        for _ in range(self.has_steps + self.feature.sequence):
            items = [inner for item in items if is_listed(item) for inner in item]
        return [item for item in items if item is not None]


# This is cached because `encode_example` makes an `Encoder` for every record.
@lru_cache(maxsize=4096)
def rules_for(name: str, feature: features.Feature | None, has_steps: bool) -> Rules:
    if isinstance(feature, features.BlobFeature):
        return BlobRules(name, feature, has_steps)
    if isinstance(feature, features.SparseFeature):
        return SparseRules(name, feature, has_steps)
    if any(hasattr(partition, "key") for partition in getattr(feature, "partitions", ())):
        return PartitionRules(name, feature, has_steps)  # type: ignore[arg-type]
    return ListRules(name, feature, has_steps)


def _stored_partition(
    partition: features.Partition, lengths: Offsets, counts: Offsets
) -> FlatColumn:
    """What is stored under the partition's key, by records that have `counts` of these rows."""
    if isinstance(partition, features.RowLengths):
        return FlatColumn(Kind.INT, lengths, counts)
    splits, count_splits = splits_of(lengths), splits_of(counts)
    if isinstance(partition, features.ValueRowIds):
        if not lengths[count_splits[1:][counts > 0] - 1].all():
            raise SchemaError("ends in an empty row, which ValueRowIds cannot store.")
        ids = ranges(0, counts).repeat(lengths)
        return FlatColumn(Kind.INT, ids, lengths_of(splits[count_splits]))
    skipped, extra = type(partition) is features.RowLimits, type(partition) is features.RowSplits
    firsts, counts = count_splits[:-1], counts + extra
    stored = splits[ranges(firsts + skipped, counts)] - splits[firsts].repeat(counts)
    return FlatColumn(Kind.INT, stored, counts)
