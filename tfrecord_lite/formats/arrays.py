"""Columns as plain arrays that load without pickle, and back.

A ragged column `k` is `k:values` and `k:row_splits`. Bytes are ragged rows of uint8, and arrays of
varying shape are ragged rows of their elements, with `k:shapes`. Deeper levels repeat the pattern.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from ..codec.spans import Spans, pack, to_bytes
from ..errors import SchemaError, TFRecordError, quoted
from ..schema import features
from ..schema.dtypes import Array, object_array
from ..schema.ragged import Ragged, unchecked_ragged
from ..schema.splits import lengths_of

VALUES, ROW_SPLITS, SHAPES, BLANKS = ":values", ":row_splits", ":shapes", ":blanks"


def flatten(name: str, values: Any, feature: features.Feature) -> Iterator[tuple[str, Array]]:
    """The arrays of one part of a column. In place of row splits come the rows' lengths."""
    if isinstance(values, Ragged):
        yield from flatten(name + VALUES, values.values, feature)
        yield name + ROW_SPLITS, values.lengths.astype(np.int64)
    elif values.dtype != object:
        yield name, values
    elif values.ndim > 1:
        inner = values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])
        yield from flatten(
            name, unchecked_ragged(inner, np.arange(len(values) + 1) * values.shape[1]), feature
        )
    elif holds_strings(feature):
        items = values.tolist()
        buffer, spans = pack(
            list(map(str.encode, items)) if items and isinstance(items[0], str) else items
        )
        yield name + VALUES, buffer[: spans.lengths.sum()]
        yield name + ROW_SPLITS, spans.lengths
    elif len(values):
        if len({(item.ndim, item.dtype) for item in values}) > 1 or values[0].dtype == object:
            raise SchemaError(
                f"{quoted(name)} holds arrays of strings, or of more than one rank or dtype, which "
                "plain arrays cannot hold. Read it as bytes, or convert to pickle.",
                key=name,
            )
        yield name + VALUES, np.concatenate(list(values), axis=None)
        yield name + ROW_SPLITS, np.array([item.size for item in values], np.int64)
        yield name + SHAPES, np.array([item.shape for item in values], np.int64)


def holds_strings(feature: features.Feature | None) -> bool:
    """Whether the innermost values of its column are bytes or text, and not arrays."""
    is_open_tensor = isinstance(feature, features.TensorFeature) and (
        feature.shape is None or -1 in feature.shape
    )
    return getattr(feature, "dtype", None) in (bytes, str) and not is_open_tensor


class Rows(Protocol):
    """An array that is read from front to back."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def read(self, count: int) -> Array: ...


class ColumnReader:
    """Puts one column together again, so many rows at a time."""

    def __init__(self, name: str, arrays: Mapping[str, Rows], is_strings: bool) -> None:
        self._name, self._array = name, arrays.get(name)
        if self._array is not None:
            if not self._array.shape:
                raise SchemaError(
                    f"{quoted(name)} is a single value, not a column. Leave it out by naming the "
                    "other keys.",
                    key=name,
                )
            self.size = self._array.shape[0]
            self.bytes = math.prod(self._array.shape) * self._array.dtype.itemsize
            return
        if name + ROW_SPLITS not in arrays:
            raise TFRecordError(f"the arrays of {quoted(name)} are missing.", key=name)
        self._splits, self._shapes = arrays[name + ROW_SPLITS], arrays.get(name + SHAPES)
        self._inner = ColumnReader(name + VALUES, arrays, is_strings)
        self._is_strings = is_strings and name + VALUES in arrays
        if (
            len(self._splits.shape) != 1
            or self._splits.dtype.kind not in "iu"
            or self._splits.read(1).tolist() != [0]
        ):
            raise self._bad_splits()
        self.size, self.bytes = (
            self._splits.shape[0] - 1,
            self._inner.bytes + 8 * self._splits.shape[0],
        )
        self._rows_left, self._position = self.size, 0

    def read(self, count: int) -> Any:
        if self._array is not None:
            return self._array.read(count)
        splits = np.append(0, self._splits.read(count).astype(np.int64) - self._position)
        lengths, total = lengths_of(splits), int(splits[-1])
        self._rows_left, self._position = self._rows_left - count, self._position + total
        if (
            lengths.min(initial=0) < 0
            or self._position > self._inner.size
            or (not self._rows_left and self._position < self._inner.size)
        ):
            raise self._bad_splits()
        values = self._inner.read(total)
        if self._is_strings:
            return to_bytes(values.view(np.uint8), Spans(splits[:-1], lengths))
        rows = unchecked_ragged(values, splits)
        if self._shapes is None:
            return rows
        return object_array(
            [
                row.reshape(shape)
                for row, shape in zip(rows, self._shapes.read(count).tolist(), strict=True)
            ]
        )

    def _bad_splits(self) -> TFRecordError:
        name = self._name + ROW_SPLITS
        return TFRecordError(
            f"{quoted(name)} does not rise from 0 to the number of values.", key=name
        )


def column_names(arrays: Mapping[str, Rows]) -> list[str]:
    """The columns among arrays that came with no metadata."""
    names = dict.fromkeys(arrays)
    for name in sorted(names, key=len, reverse=True):
        stem = name.removesuffix(ROW_SPLITS)
        if stem != name and stem + VALUES in names and stem not in names:
            del names[name], names[stem + VALUES]
            names.pop(stem + SHAPES, None)
            names[stem] = None
    return list(names)
