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
from itertools import chain, pairwise
from typing import Any, TypeAlias

import numpy as np

from ...errors import SchemaError, numbering, plural
from ...schema import features
from ...schema.dtypes import Array, Kind, kind_of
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
_TOO_SHALLOW = "is not nested as deeply as its partitions."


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
        if self._size == 1 and self.keys == [name]:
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
        if not is_listed(value):
            raise SchemaError(_TOO_SHALLOW)
        levels, flat = self._unnest_all(value)
        flattened: FlatLists = {self.keys[0]: flat}
        for partition, lengths in levels:
            if isinstance(partition, features.KeyedPartition):
                flattened[partition.key] = Kind.INT, _stored_partition(partition, lengths)[0]
        return flattened

    def _flatten_at_once(self, column: Any) -> FlatColumns | None:
        if not isinstance(column, Ragged):
            return None
        # At each level, `counts` says how many of its rows each record has.
        rows, counts = unnest(column, _TOO_SHALLOW)
        (levels, flat), flattened = self._unnest_all(rows), {}
        for partition, lengths in levels:
            if isinstance(partition, features.KeyedPartition):
                stored = _stored_partition(partition, lengths, counts)
                flattened[partition.key] = FlatColumn(Kind.INT, *stored)
            counts = lengths_of(splits_of(lengths)[splits_of(counts)])
        return flattened | {self.keys[0]: FlatColumn(*flat, counts * self._row_size)}

    def _unnest_all(self, rows: Any) -> tuple[list[Any], FlatList]:
        """Each partition with the lengths of its rows, and the values under them all."""
        levels, dtype = [], self.feature.dtype
        for partition in self._partitions:
            rows, lengths = unnest(rows, _TOO_SHALLOW)
            if not hasattr(partition, "key") and np.count_nonzero(lengths != partition.length):
                raise SchemaError(f"has rows of other lengths than {partition!r} gives.")
            levels.append((partition, lengths))
        rows = list(map(self._codec.encode, rows)) if self._codec else rows
        flat, wanted = to_flat(rows, dtype), self._row_size * len(rows)
        if len(flat[1]) != wanted:
            found = plural(len(flat[1]), "value")
            raise SchemaError(f"has {found} where its partitions take {wanted:,}.")
        return levels, flat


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
        if self.codec.verbatim_array and not feature.sequence:
            self.shortcuts = array_shortcuts(name, *self.codec.verbatim_array)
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
        is_sequence, verbatim = self.feature.sequence, self.codec.verbatim_array
        if verbatim is None or is_sequence != isinstance(column, Ragged):
            return None
        counts = column.lengths.astype(np.int64) if is_sequence else np.ones(len(column), np.int64)
        values = _bytes_of_arrays(column.values if is_sequence else column, *verbatim)
        return None if values is None else {self.name: FlatColumn(Kind.BYTES, values, counts)}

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
    partition: features.KeyedPartition, lengths: Offsets, counts: Any = None
) -> tuple[Array, Any]:
    """What records with `counts` of these rows store under the key, and how many ints each.

    Without `counts`, the rows are those of one record.
    """
    if isinstance(partition, features.RowLengths):
        return lengths, counts
    splits = splits_of(lengths)
    if isinstance(partition, features.ValueRowIds):
        counts = np.array([len(lengths)]) if counts is None else counts
        if not lengths[counts.cumsum()[counts > 0] - 1].all():
            raise SchemaError("ends in an empty row, which ValueRowIds cannot store.")
        return ranges(0, counts).repeat(lengths), lengths_of(splits[splits_of(counts)])
    skipped, extra = type(partition) is features.RowLimits, type(partition) is features.RowSplits
    if counts is None:
        return splits[skipped : len(lengths) + skipped + extra], counts
    firsts, counts = splits_of(counts)[:-1], counts + extra
    return splits[ranges(firsts + skipped, counts)] - splits[firsts].repeat(counts), counts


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
