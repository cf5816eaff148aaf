"""A whole column under one feature, as the flat columns that store it.

Arrays and `Ragged`s of plain values are lowered in one go. Anything else goes row by row through
`lowering`, which also finds the row to blame when the quick way refuses a column.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import numpy as np

from ..errors import SchemaError
from ..schema import features
from ..schema.dtypes import Array, DType, Kind
from ..schema.ragged import Ragged, Sparse, unchecked_ragged
from ..schema.splits import row_holding, splits_of
from . import raw
from .flat import Flat, FlatColumn, join_flats, to_flat
from .lowering import exact_cast, is_listed, lower
from .spans import Offsets
from .tensors import to_tensor_array

Lowered = dict[str, FlatColumn]
_SCALARS = {int, float, bool, bytes, str}
_PLAIN = (
    features.FixedLenFeature
    | features.FixedLenSequenceFeature
    | features.VarLenFeature
    | features.RaggedFeature
)


@dataclass
class WithNulls:
    """A column in which only some rows have a value. `values` holds those alone."""

    values: Any
    is_present: Array

    def __len__(self) -> int:
        return len(self.is_present)


def lower_column(
    name: str, feature: features.Feature | None, column: Any, has_steps: bool
) -> Lowered:
    """Errors have the number of the row as their `record`."""
    column = _without_nulls(column)
    if not isinstance(column, WithNulls):
        return (
            _lower_steps(name, feature, column)
            if has_steps
            else _lower_lists(name, feature, column)
        )
    rows = column.is_present.nonzero()[0]
    try:
        lowered = lower_column(name, feature, column.values, has_steps)
    except SchemaError as error:
        error.record = None if error.record is None else int(rows[error.record])
        raise
    return {
        key: replace(each, rows=rows if each.rows is None else rows[each.rows])
        for key, each in lowered.items()
    }


def unpadded(column: Any, lengths: Any) -> Ragged:
    """The true steps of an array `[N, T, ...]`."""
    padded, lengths = to_tensor_array(column), np.asarray(lengths)
    fits = padded.ndim > 1 and lengths.shape == padded.shape[:1] and lengths.dtype.kind in "iu"
    if not fits or np.count_nonzero((lengths < 0) | (lengths > padded.shape[1])):
        raise SchemaError(f"has the shape {list(padded.shape)}, which its lengths do not fit.")
    lengths = lengths.astype(np.int64)
    return unchecked_ragged(
        padded[np.arange(padded.shape[1]) < lengths[:, None]], splits_of(lengths)
    )


def _without_nulls(column: Any) -> Any:
    if (
        isinstance(column, np.ndarray)
        and type(column) is not np.ndarray
        and np.ma.is_masked(column)
    ):
        if column.ndim == 1:
            return WithNulls(column.compressed(), ~np.ma.getmaskarray(column))  # type: ignore[attr-defined]
    elif (
        isinstance(column, list | tuple)
        or (isinstance(column, np.ndarray) and column.dtype == object and column.ndim == 1)
    ) and type(None) in set(map(type, column)):
        is_present = np.array([item is not None for item in column])
        return WithNulls([item for item in column if item is not None], is_present)
    return column


def _lower_lists(name: str, feature: features.Feature | None, column: Any) -> Lowered:
    if isinstance(column, Sparse):
        column = (
            _sparse_rows(column)
            if isinstance(feature, features.SparseFeature)
            else _sparse_to_ragged(column)
        )
    try:
        if (quick := _lower_at_once(name, feature, column)) is not None:
            return quick
    except SchemaError:
        pass
    by_key: dict[str, tuple[list[int], list[Flat]]] = {}
    for row, value in enumerate(column):
        try:
            lowered = {name: to_flat(value)} if feature is None else lower(name, feature, value)
        except SchemaError as error:
            error.record = row
            raise
        for key, flat in lowered.items():
            rows, flats = by_key.setdefault(key, ([], []))
            rows.append(row)
            flats.append(flat)
    return {
        key: replace(join_flats(flats), rows=None if len(rows) == len(column) else np.array(rows))
        for key, (rows, flats) in by_key.items()
    }


def _lower_at_once(name: str, feature: features.Feature | None, column: Any) -> Lowered | None:
    if isinstance(feature, features.RawFeature):
        return _lower_raw_array(name, feature, column)
    dtype: DType | None = None
    row_size = 1
    if isinstance(feature, features.RaggedFeature):
        if any(isinstance(partition, features.KeyedPartition) for partition in feature.partitions):
            return None
        name = name if feature.value_key is None else feature.value_key
        row_size = math.prod(partition.length for partition in feature.partitions)  # type: ignore[attr-defined]
    elif isinstance(feature, features.FixedLenFeature | features.FixedLenSequenceFeature):
        row_size = math.prod(feature.shape)
    if isinstance(feature, _PLAIN):
        dtype = feature.dtype
    elif feature is not None:
        return None
    if (found := _values_and_counts(column)) is None:
        return None
    values, counts = found
    kind, flat = to_flat(values, dtype)
    if (
        isinstance(values, np.ndarray)
        and values.dtype == object
        and not len(flat)
        and dtype is None
    ):
        kind = Kind.BYTES
    is_fixed = isinstance(feature, features.FixedLenFeature) or not row_size
    if len(flat) != counts.sum() or np.count_nonzero(
        counts != row_size if is_fixed else counts % row_size
    ):
        return None
    # Among Python lists, `[]` has no kind.
    has_kind = (
        counts > 0
        if dtype is None
        and isinstance(column, list | tuple)
        and not counts.all()
        and isinstance(values, list)
        else None
    )
    return {name: FlatColumn(kind, flat, counts, has_kind)}


def _values_and_counts(column: Any) -> tuple[Any, Offsets] | None:
    """All the scalars of a column, if they can be had without a look at each row."""
    if isinstance(column, Ragged):
        if column.dtype != object and isinstance(column.values, np.ndarray):
            return column.values, column.lengths * np.int64(math.prod(column.values.shape[1:]))
        if (inner := _values_and_counts(column.values)) is None:
            return None
        return inner[0], np.diff(splits_of(inner[1])[column.row_splits])
    if isinstance(column, np.ndarray):
        if column.dtype != object or set(map(type, column.flat)) <= _SCALARS:
            return column, np.full(len(column), math.prod(column.shape[1:]))
        if column.ndim > 1:
            return None
    types = set(map(type, column))
    if all(cls in _SCALARS or issubclass(cls, np.generic) for cls in types):
        return list(column), np.ones(len(column), np.int64)
    if types <= {list, tuple} and isinstance(column, list | tuple):
        items = list(chain.from_iterable(column))
        if set(map(type, items)) <= _SCALARS:
            return items, np.fromiter(map(len, column), np.int64, len(column))
    elif (
        types == {np.ndarray}
        and len({row.dtype for row in column}) == 1
        and column[0].dtype != object
    ):
        return np.concatenate(list(column), axis=None), np.array([row.size for row in column])
    return None


def _lower_raw_array(name: str, feature: features.RawFeature, column: Any) -> Lowered | None:
    counts = None
    if feature.sequence and isinstance(column, Ragged):
        column, counts = column.values, column.lengths.astype(np.int64)
    elif feature.sequence:
        return None
    shape = raw.fixed_shape(feature)
    if (
        not isinstance(column, np.ndarray)
        or column.dtype == object
        or column.shape[1:] != shape
        or feature.compression
        or not column.size
    ):
        return None
    rows = (
        np.ascontiguousarray(exact_cast(column, feature.dtype))
        .reshape(len(column), -1)
        .view(np.uint8)
    )
    return {
        name: FlatColumn(
            Kind.BYTES, rows, np.ones(len(rows), np.int64) if counts is None else counts
        )
    }


def _lower_steps(name: str, feature: features.Feature | None, column: Any) -> Lowered:
    """The steps of all records, lowered as one column of lists."""
    if isinstance(feature, features.FixedLenSequenceFeature):
        feature = features.FixedLenFeature(feature.shape, feature.dtype)
    steps, counts = _all_steps(_sparse_to_ragged(column) if isinstance(column, Sparse) else column)
    if isinstance(steps, list) and feature is None:
        steps = [[] if step is None else step for step in steps]
    try:
        lowered = _lower_lists(name, feature, steps) or {name: join_flats([])}
    except SchemaError as error:
        error.record = (
            None if error.record is None else int(row_holding(splits_of(counts), error.record))
        )
        raise
    if isinstance(feature, features.RawFeature) and len(lowered) > 1:
        lowered = {name: lowered[name]}  # Its dimensions are features of the context.
    return {key: replace(each, step_counts=counts) for key, each in lowered.items()}


def _all_steps(column: Any) -> tuple[Any, Offsets]:
    if isinstance(column, Ragged):
        return column.values, column.lengths.astype(np.int64)
    if isinstance(column, np.ndarray) and column.ndim > 1:
        steps = column.reshape(column.shape[0] * column.shape[1], *column.shape[2:])
        return steps, np.full(len(column), column.shape[1])
    records = [_sparse_to_ragged(steps) if isinstance(steps, Sparse) else steps for steps in column]
    for row, steps in enumerate(records):
        if not is_listed(steps):
            raise SchemaError("is a feature list, so it takes a list of steps.", record=row)
    counts = np.fromiter(map(len, records), np.int64, len(records))
    if len(records) == 1 and isinstance(records[0], np.ndarray | Ragged):
        return records[0], counts
    if {type(steps) for steps in records} == {np.ndarray} and len(
        {(steps.dtype, steps.shape[1:]) for steps in records}
    ) == 1:
        return np.concatenate(records), counts
    return list(chain.from_iterable(records)), counts


def _sparse_to_ragged(sparse: Sparse) -> Any:
    """The rows of a `Sparse` whose values are packed to the left, as a VarLenFeature's are."""
    indices, values, shape = sparse.indices, sparse.values, sparse.dense_shape.tolist()
    levels, owners, count = [], indices[:, 0], shape[0]
    for axis in range(1, len(shape)):
        lengths = np.zeros(count, np.int64)
        np.maximum.at(lengths, owners, indices[:, axis] + 1)
        levels.append(splits_of(lengths))
        owners, count = levels[-1][owners] + indices[:, axis], int(levels[-1][-1])
    if not np.array_equal(owners, np.arange(count)):
        raise SchemaError("is a Sparse with gaps in its rows. Give it a SparseFeature.")
    for splits in reversed(levels):
        values = unchecked_ragged(values, splits)
    return values


def _sparse_rows(sparse: Sparse) -> list[Sparse]:
    order = sparse.indices[:, 0].argsort(kind="stable")
    indices, values = sparse.indices[order], sparse.values[order]
    bounds = pairwise(indices[:, 0].searchsorted(np.arange(len(sparse) + 1)).tolist())
    return [
        Sparse(indices[start:end, 1:], values[start:end], sparse.dense_shape[1:])
        for start, end in bounds
    ]
