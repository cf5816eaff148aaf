"""Rows of uneven length: `Ragged`, `Sparse`, `StepList`, and arithmetic on row splits.

The splits `[0, 2, 2, 5]` describe rows of 2, 0 and 3 values. The functions validate nothing:
lengths must not be negative, and splits must be sorted and start at 0.

`Ragged` and `Sparse` hold NumPy arrays, and the PyTorch adapter subclasses them to hold tensors.
Users' pickles name this module and their attributes, so neither may be renamed.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from copy import deepcopy
from itertools import pairwise
from typing import Any

import numpy as np

from ..errors import SchemaError, plural
from ..limits import whole_number
from .dtypes import Array, to_default


def splits_of(lengths: Array) -> Array:
    splits = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=splits[1:])
    return splits


def lengths_of(splits: Array) -> Array:
    return splits[1:] - splits[:-1]


def row_holding(splits: Array, position: int | Array) -> Array:
    """The row that the value at `position` belongs to."""
    return np.searchsorted(splits, position, side="right") - 1  # type: ignore[return-value]


def row_ids(lengths: Array) -> Array:
    """The row of each value: lengths `[2, 0, 3]` give `[0, 0, 2, 2, 2]`."""
    return np.arange(len(lengths)).repeat(lengths)


def ranges(starts: Array | int, lengths: Array) -> Array:
    """The ranges laid end to end: starts `[7, 3]` and lengths `[2, 3]` give `[7, 8, 3, 4, 5]`."""
    splits = splits_of(lengths)
    positions = (starts - splits[:-1]).repeat(lengths)
    positions += np.arange(splits[-1])
    return positions


class Ragged:
    """Rows of uneven length: row `i` is `values[row_splits[i]:row_splits[i + 1]]`.

    An integer index gives one row. A slice, an index array or a mask gives a `Ragged`.

    Args:
        values: The rows end to end. An array, or a `Ragged` for a further uneven dimension.
        row_splits: Where each row starts, followed by `len(values)`.

    Raises:
        SchemaError: If `row_splits` are not sorted integers from 0 to `len(values)`.

    Example:
        >>> ragged = tfr.Ragged([1, 2, 3], [0, 2, 2, 3])
        >>> ragged[0], ragged.lengths
        (array([1, 2]), array([2, 0, 1]))
    """

    def __init__(self, values: Any, row_splits: Any) -> None:
        values = values if isinstance(values, Ragged) else _to_array(values)
        splits = np.asarray(row_splits)
        if (
            splits.dtype.kind not in "iu"
            or splits.ndim != 1
            or splits[:1].tolist() + splits[-1:].tolist() != [0, len(values)]
            or (splits[1:] < splits[:-1]).any()
        ):
            raise SchemaError(f"row_splits must be integers that rise from 0 to {len(values)}.")
        self.values: Any = values
        self.row_splits: Any = splits if splits.dtype == np.int32 else splits.astype(np.int64)

    @property
    def lengths(self) -> Any:
        """The length of each row."""
        return lengths_of(self.row_splits)

    @property
    def dtype(self) -> Any:
        """The dtype of the innermost values."""
        return self.values.dtype

    def __len__(self) -> int:
        return len(self.row_splits) - 1

    def __iter__(self) -> Iterator[Any]:
        return (self.values[start:stop] for start, stop in pairwise(self.row_splits.tolist()))

    def __getitem__(self, index: Any) -> Any:
        splits = self.row_splits
        if isinstance(index, slice) and index.step in (None, 1):
            start, stop, _ = index.indices(len(self))
            splits = splits[start : max(start, stop) + 1]
            return unchecked_ragged(self.values[splits[0] : splits[-1]], splits - splits[0])
        if isinstance(index, tuple):
            raise TypeError("index a Ragged one dimension at a time, as in ragged[2][0]")
        if not isinstance(index, slice) and np.ndim(index) == 0:
            row = self._row_at(index)
            return self.values[splits[row] : splits[row + 1]]
        lengths = self.lengths[index]
        values = self.values[ranges(splits[:-1][index], lengths)]
        return unchecked_ragged(values, splits_of(lengths).astype(splits.dtype))

    def _row_at(self, index: Any) -> int:
        if not -len(self) <= (row := operator.index(index)) < len(self):
            raise IndexError(f"index {row} is out of range for {plural(len(self), 'row')}")
        return row % len(self)

    def __repr__(self) -> str:
        return f"Ragged(values={self.values!r}, row_splits={self.row_splits!r})"

    def to_list(self) -> list[Any]:
        """Convert to Python lists.

        Returns:
            A list for each row, nested further for each further dimension.

        Example:
            >>> tfr.Ragged([1, 2, 3], [0, 2, 2, 3]).to_list()
            [[1, 2], [], [3]]
        """
        values = self.values.to_list() if isinstance(self.values, Ragged) else self.values.tolist()
        return [values[start:stop] for start, stop in pairwise(self.row_splits.tolist())]

    def to_dense(self, fill: Any = None, length: int | None = None) -> Any:
        """Pad every row to one length.

        Args:
            fill: The value to pad with. The default is zero, or an empty string.
            length: Longer rows are cut to it. The default is the length of the longest row.

        Returns:
            An array of shape `[rows, length, ...]`.

        Raises:
            SchemaError: If the dtype of the values cannot hold `fill`.

        Example:
            >>> tfr.Ragged([1, 2, 3], [0, 2, 3]).to_dense(-1).tolist()
            [[1, 2], [3, -1]]
            >>> tfr.Ragged([1, 2, 3, 4], [0, 3, 4]).to_dense(length=2).tolist()
            [[1, 2], [4, 0]]
        """
        values = self.values.to_dense(fill) if isinstance(self.values, Ragged) else self.values
        lengths = self.lengths
        longest = int(lengths.max(initial=0))
        width = longest if length is None else whole_number("length", length)
        dense = _filled((len(self) * width, *values.shape[1:]), values, fill)
        if width < longest:
            lengths = np.minimum(lengths, width)
            values = values[ranges(self.row_splits[:-1], lengths)]
        if values.size:
            is_value = np.arange(width) < lengths[:, None]
            _as_items(dense)[is_value.reshape(-1)] = _as_items(values)
        return dense.reshape(len(self), width, *values.shape[1:])


def _as_items(rows: Array) -> Array:
    """View each row as a single item where possible, which NumPy copies much faster."""
    if rows.ndim == 1 or rows.dtype.hasobject or rows[0].nbytes >= 2**31:
        return rows
    return np.ascontiguousarray(rows).reshape(-1).view(f"V{rows[0].nbytes}")


def unchecked_ragged(values: Any, row_splits: Any) -> Ragged:
    """Make a `Ragged` without validating it, from parts that are known to be consistent."""
    ragged = Ragged.__new__(Ragged)
    ragged.values, ragged.row_splits = values, row_splits
    return ragged


class Sparse:
    """An array that stores only some of its values, like `tf.sparse.SparseTensor`.

    Args:
        indices: Where the values are, with a row for each value and a column for each dimension.
        values: The stored values.
        dense_shape: The shape of the whole array.

    Raises:
        SchemaError: If the shape of `indices` does not match the other two.

    Example:
        >>> sparse = tfr.Sparse([[0, 1], [1, 0]], [5, 6], [2, 2])
        >>> np.asarray(sparse).tolist()
        [[0, 5], [6, 0]]
    """

    def __init__(self, indices: Any, values: Any, dense_shape: Any) -> None:
        self.values: Any = _to_array(values)
        self.dense_shape: Any = np.asarray(dense_shape, np.int64)
        indices, shape = np.asarray(indices, np.int64), (len(self.values), len(self.dense_shape))
        is_transposed = min(shape) > 1 and indices.shape == shape[::-1] != shape
        if is_transposed or indices.size != shape[0] * shape[1]:
            raise SchemaError(f"indices must have the shape {shape}, not {indices.shape}.")
        self.indices: Any = indices.reshape(shape)

    def __len__(self) -> int:
        return int(self.dense_shape[0])

    def __repr__(self) -> str:
        return (
            f"Sparse(indices={self.indices!r}, values={self.values!r}, "
            f"dense_shape={self.dense_shape!r})"
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.to_dense(), dtype)

    def to_dense(self, fill: Any = None) -> Any:
        """Convert to an ordinary array.

        Args:
            fill: The value wherever none is stored. The default is zero, or an empty string.

        Returns:
            An array of shape `dense_shape`.

        Raises:
            SchemaError: If the dtype of the values cannot hold `fill`.

        Example:
            >>> tfr.Sparse([[1]], [5], [3]).to_dense(-1)
            array([-1,  5, -1])
        """
        dense = _filled(tuple(self.dense_shape), self.values, fill)
        dense[tuple(self.indices.T)] = self.values
        return dense


def _to_array(values: Any) -> Array:
    """Convert to an array. Strings get dtype object, as NumPy's own drop trailing zero bytes."""
    if isinstance(values, np.ndarray):
        return values
    first = values
    while isinstance(first, list | tuple) and first:
        first = first[0]
    return np.asarray(values, object if isinstance(first, bytes | str) else None)


def _filled(shape: tuple[int, ...], like: Array, fill: Any) -> Array:
    """An array full of `fill`, with the dtype of `like` and, for strings, its type of string."""
    if like.dtype != object:
        if fill is None:
            return np.zeros(shape, like.dtype)
        return np.full(shape, to_default(fill, like.dtype), like.dtype)
    first = like.flat[0] if like.size else None
    if fill is None:
        fill = "" if isinstance(first, str) else b""
    elif isinstance(first, bytes | str) and isinstance(fill, bytes | str):
        fill = to_default(fill, str if isinstance(first, str) else bytes).item()
    dense = np.empty(shape, object)
    dense.fill(fill)
    return dense


class StepList(list[Any]):
    """The steps of a feature list, as `read` gives them when there is no schema.

    The writer stores this type as a feature list again, whereas it flattens other nested lists.
    Copies and slices keep the type. Pickles hold a plain list, so they open without this package.
    """

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return StepList(item) if isinstance(index, slice) else item

    def copy(self) -> StepList:
        return StepList(self)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> StepList:
        return StepList(deepcopy(step, memo) for step in self)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)
