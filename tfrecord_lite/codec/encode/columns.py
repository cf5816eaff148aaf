"""The columns of a batch: the forms that they come in, and the `FlatColumn` that stores them.

A column has one value for each record. It is an array, a list, a `Ragged`, a `Sparse` or a
`WithNulls`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, compress, pairwise
from typing import Any

import numpy as np

from ...errors import SchemaError
from ...schema.dtypes import Array, DType, Kind
from ...schema.ragged import Ragged, Sparse, lengths_of, row_holding, splits_of, unchecked_ragged
from ..wire.spans import Offsets
from .values import (
    FLOAT_TYPES,
    SCALAR_TYPES,
    FlatList,
    has_null,
    is_listed,
    is_masked,
    is_null,
    refuse_rounded_ints,
    refuse_typed_pair,
    to_even_array,
    to_flat,
)


@dataclass
class WithNulls:
    """A column in which only some rows have a value. `values` holds those alone."""

    values: Any
    is_present: Array

    def __len__(self) -> int:
        return len(self.is_present)


@dataclass
class FlatColumn:
    """One key's lists in a batch, end to end.

    `rows` are the records that have the key, or None for all. There is one list for each of them,
    or for a feature list `step_counts` of them. Where `has_kind` is false, the Feature has no kind.
    """

    kind: Kind
    values: Any
    counts: Offsets
    has_kind: Array | None = None
    rows: Offsets | None = None
    step_counts: Offsets | None = None

    def pieces(self, bounds: Offsets) -> Iterator[FlatColumn]:
        """The column cut at these record numbers, which run from 0 to the end."""
        if len(bounds) == 2:
            yield self
            return
        # The same bounds, counted in the rows that have the key, in their lists and in values.
        in_rows = bounds if self.rows is None else self.rows.searchsorted(bounds)
        in_lists = in_rows if self.step_counts is None else splits_of(self.step_counts)[in_rows]
        levels = np.column_stack([bounds, in_rows, in_lists, splits_of(self.counts)[in_lists]])
        for starts, ends in pairwise(levels.tolist()):
            _, rows, lists, values = map(slice, starts, ends)
            yield FlatColumn(
                self.kind,
                self.values[values],
                self.counts[lists],
                None if self.has_kind is None else self.has_kind[lists],
                None if self.rows is None else self.rows[rows] - starts[0],
                None if self.step_counts is None else self.step_counts[rows],
            )

    def record_count(self) -> int:
        """How many records have the key."""
        return len(self.counts if self.step_counts is None else self.step_counts)

    def record_of(self, position: int) -> int:
        """The record that holds `values[position]`."""
        row = row_holding(splits_of(self.counts), position)
        if self.step_counts is not None:
            row = row_holding(splits_of(self.step_counts), row)
        return int(row if self.rows is None else self.rows[row])

    def holds_the_same_as(self, other: FlatColumn) -> bool:
        layouts = [(each.counts, each.rows, each.step_counts) for each in (self, other)]
        if self.kind != other.kind or not all(map(np.array_equal, *layouts)):
            return False
        if isinstance(self.values, list) or isinstance(other.values, list):
            return list(map(bytes, self.values)) == list(map(bytes, other.values))
        return self.values.tobytes() == other.values.tobytes()

    def rough_bytes(self) -> int:
        values = sum(map(len, self.values)) if isinstance(self.values, list) else self.values.nbytes
        return values + 8 * (len(self.values) + len(self.counts))

    def with_kindless_rows(self, is_kindless: Array | bool, count: int) -> FlatColumn:
        """Give the masked records a Feature with no kind. True masks all that lack the key."""
        if self.rows is None or not np.any(is_kindless):
            return self
        if isinstance(is_kindless, bool):
            is_kindless = np.ones(count, bool)
            is_kindless[self.rows] = False
        counts, is_stored = np.zeros(count, np.int64), is_kindless.copy()
        counts[self.rows], is_stored[self.rows] = self.counts, True
        rows = is_stored.nonzero()[0]
        return replace(self, counts=counts[rows], has_kind=~is_kindless[rows], rows=rows)


def to_flat_column(column: Any, dtype: DType | None) -> FlatColumn | None:
    """Apply `to_flat` to all rows in one call, or return None if their types do not allow it."""
    if (found := _values_and_counts(column)) is None:
        return None
    values, counts = found
    # An empty Python list has no kind unless the schema gives it one.
    has_kind = counts > 0 if dtype is None and type(values) is list and not counts.all() else None
    return FlatColumn(*to_flat(values, dtype), counts, has_kind)


def _values_and_counts(column: Any) -> tuple[Any, Offsets] | None:
    """All the scalars of a column, and how many each row has."""
    if isinstance(column, Ragged):
        if isinstance(column.values, np.ndarray) and column.dtype != object:
            return column.values, column.lengths * np.int64(math.prod(column.values.shape[1:]))
        if (inner := _values_and_counts(column.values)) is None:
            return None
        return inner[0], lengths_of(splits_of(inner[1])[column.row_splits])
    if isinstance(column, np.ndarray):
        if column.dtype != object or _are_scalars(column.flat):
            return column, np.full(len(column), math.prod(column.shape[1:]), np.int64)
        if column.ndim > 1:
            return None
    if _are_scalars(column):
        return list(column), np.ones(len(column), np.int64)
    types = set(map(type, column))
    if types <= {list, tuple} and _are_scalars(items := list(chain.from_iterable(column))):
        if tuple in types and len(set(map(type, items))) > 1:  # A pair has two types.
            for row in column:
                refuse_typed_pair(row)
        return items, np.fromiter(map(len, column), np.int64, len(column))
    dtypes = {row.dtype for row in column} if types == {np.ndarray} else ()
    if len(dtypes) == 1 and column[0].dtype != object:
        sizes = np.array([row.size for row in column], np.int64)
        return np.concatenate(list(column), axis=None), sizes
    return None


def _are_scalars(items: Any) -> bool:
    return all(issubclass(cls, SCALAR_TYPES) for cls in set(map(type, items)))


def join_flats(flats: list[FlatList]) -> FlatColumn:
    """Join rows that were flattened one by one. Ints among floats become floats."""
    filled = {row: kind for row, (kind, values) in enumerate(flats) if len(values)}
    kinds = set(filled.values()) or {kind for kind, _ in flats} - {Kind.NONE}
    kind = min(kinds, default=Kind.NONE)
    if kind == Kind.BYTES and len(set(filled.values())) > 1:
        starts_with_bytes = filled[min(filled)] == Kind.BYTES
        row = next(row for row, own in filled.items() if (own == Kind.BYTES) != starts_with_bytes)
        raise SchemaError("holds strings in some rows and numbers in others.", record=row)
    parts = [values for _, values in flats]
    counts = np.fromiter(map(len, parts), np.int64, len(parts))
    if kind == Kind.INT:
        values: Any = np.concatenate(parts, dtype=np.int64, casting="unsafe")
    elif kind == Kind.FLOAT:
        dtype = np.result_type(*{part.dtype for own, part in flats if own == Kind.FLOAT})
        values = np.concatenate(parts, dtype=dtype, casting="unsafe")
        if Kind.INT in kinds:
            items = np.concatenate(parts, dtype=object)
            refuse_rounded_ints(items, values, FlatColumn(kind, values, counts).record_of)
    else:
        values = [item for part in parts for item in part]
    has_kind = np.array([kind != Kind.NONE for kind, _ in flats], bool)
    return FlatColumn(kind, values, counts, None if has_kind.all() else has_kind)


def separate_nulls(column: Any, nan_is_null: bool = False) -> Any:
    """The column as a `WithNulls` if it has nulls, or else unchanged."""
    if is_masked(column) and column.ndim == 1:
        return WithNulls(column.compressed(), ~np.ma.getmaskarray(column))
    if holds_objects(column):
        types = set(map(type, column))
        if has_null(types) or (nan_is_null and not types.isdisjoint(FLOAT_TYPES)):
            is_present = np.array([not is_null(item, nan_is_null) for item in column])
            if not is_present.all():
                return WithNulls(list(compress(column, is_present)), is_present)
    elif (
        nan_is_null and type(column) is np.ndarray and column.dtype.kind == "f" and column.ndim == 1
    ):
        is_present = ~np.isnan(column)
        return column if is_present.all() else WithNulls(column[is_present], is_present)
    return column


def holds_objects(column: Any) -> bool:
    if isinstance(column, np.ndarray):
        return column.dtype == object and column.ndim == 1
    return isinstance(column, list | tuple)


def present_values(column: Any) -> Any:
    return column.values if isinstance(column, WithNulls) else column


def each_row(column: Any) -> list[Any]:
    """The column's value for each record, or None."""
    column = separate_nulls(column)
    if isinstance(column, WithNulls):
        values = iter(each_row(column.values))
        return [next(values) if is_present else None for is_present in column.is_present]
    return list(sparse_to_ragged(column) if isinstance(column, Sparse) else column)


def all_steps(column: Any) -> tuple[Any, Offsets]:
    """The steps of all records as one column, and the number of steps in each record."""
    lone = column[0] if type(column) is list and len(column) == 1 else None
    if type(lone) is np.ndarray and lone.ndim:
        return lone, np.array([len(lone)], np.int64)
    if isinstance(column, Sparse):
        column = sparse_to_ragged(column)
    if isinstance(column, Ragged):
        return column.values, column.lengths.astype(np.int64)
    if isinstance(column, np.ndarray) and column.ndim > 1:
        steps = column.reshape(column.shape[0] * column.shape[1], *column.shape[2:])
        return steps, np.full(len(column), column.shape[1], np.int64)
    records = [sparse_to_ragged(steps) if isinstance(steps, Sparse) else steps for steps in column]
    for row, steps in enumerate(records):
        if not is_listed(steps):
            raise SchemaError("is a feature list, so it takes a list of steps.", record=row)
        refuse_typed_pair(steps)
    counts = np.fromiter(map(len, records), np.int64, len(records))
    if len(records) == 1 and isinstance(records[0], Ragged):
        return records[0], counts
    are_arrays = set(map(type, records)) == {np.ndarray}
    if are_arrays and len({(steps.dtype, steps.shape[1:]) for steps in records}) == 1:
        return np.concatenate(records), counts
    return list(chain.from_iterable(records)), counts


def unpadded(column: Any, lengths: Any) -> Ragged:
    """The first `lengths[i]` steps of each row `i` of a padded array `[N, T, ...]`."""
    padded = to_even_array(column.data if is_masked(column) else column)
    lengths = np.asarray(lengths)
    fits = padded.ndim > 1 and lengths.shape == padded.shape[:1] and lengths.dtype.kind in "iu"
    if not fits or np.count_nonzero((lengths < 0) | (lengths > padded.shape[1])):
        raise SchemaError(f"has the shape {list(padded.shape)}, which its lengths do not fit.")
    lengths = lengths.astype(np.int64)
    is_real = np.arange(padded.shape[1]) < lengths[:, None]
    return unchecked_ragged(padded[is_real], splits_of(lengths))


def gapless_values(record: Sparse) -> Array:
    """The values of one record, if a plain list of them keeps each in its place."""
    if not np.array_equal(record.indices, np.arange(len(record.values))[:, None]):
        # Converting it as a batch of one row raises an error if it has gaps.
        indices = np.insert(record.indices, 0, 0, axis=1)
        sparse_to_ragged(Sparse(indices, record.values, np.append(1, record.dense_shape)))
    return record.values


def sparse_to_ragged(sparse: Sparse) -> Any:
    """The rows of a `Sparse` whose values are packed to the left, as a VarLenFeature's are."""
    require_inside(sparse.indices, sparse.dense_shape)
    indices, values = sparse.indices, sparse.values
    levels, parent_rows, count = [], indices[:, 0], len(sparse)
    for axis in range(1, indices.shape[1]):
        lengths = np.zeros(count, np.int64)
        np.maximum.at(lengths, parent_rows, indices[:, axis] + 1)
        levels.append(splits_of(lengths))
        parent_rows, count = levels[-1][parent_rows] + indices[:, axis], int(levels[-1][-1])
    if count != len(parent_rows) or not np.array_equal(parent_rows, np.arange(count)):
        raise SchemaError("is a Sparse with gaps in its rows. Give it a SparseFeature.")
    for splits in reversed(levels):
        values = unchecked_ragged(values, splits)
    return values


def require_inside(indices: Array, shape: Any) -> None:
    if np.count_nonzero((indices < 0) | (indices >= shape)):
        raise SchemaError(f"has an index outside its shape, {np.asarray(shape).tolist()}.")
