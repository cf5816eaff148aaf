"""Columns as `.npy` arrays that load without pickle, written and read some rows at a time.

A ragged column `k` is `k:values` and `k:row_splits`. Bytes are ragged rows of uint8, and arrays of
varying shape are ragged rows of their elements, with `k:shapes`. Deeper levels repeat the pattern.
"""

from __future__ import annotations

import io
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from ...codec.wire.frames import FRAMING_BYTES
from ...codec.wire.spans import Spans, pack, to_bytes
from ...errors import WITH_KEYS, Message, SchemaError, TFRecordError, quoted
from ...limits import MAX_DIMENSIONS, check_expansion
from ...schema import features
from ...schema.dtypes import Array, object_array
from ...schema.ragged import Ragged, unchecked_ragged
from ...schema.splits import lengths_of
from ...tables.tabular import holds_strings

VALUES, ROW_SPLITS, SHAPES, PRESENCE = ":values", ":row_splits", ":shapes", ":blanks"
# The memory for one row inside a record, which becomes a Python object when it is encoded.
_NESTED_ROW_BYTES = 256
# Room for any shape, so that the header can be written last.
_HEADER_BYTES = 256
# NumPy has a lower limit on headers, but reads the whole header before it applies it.
_LONGEST_HEADER = 1 << 16
_READ_BYTES = 1 << 20


def leave_out_error(problem: str, key: str) -> SchemaError:
    advice = Message(" Leave it out by naming the other keys", WITH_KEYS, ".")
    return SchemaError(problem + advice, key=key)


class ArrayAppender:
    """A `.npy` file that is appended to. It is closed in between, as there may be thousands."""

    def __init__(self, path: str, like: Array) -> None:
        self.path, self.dtype, self.row_shape, self.rows = path, like.dtype, like.shape[1:], 0
        with open(path, "xb") as file:
            file.write(bytes(_HEADER_BYTES))

    def append(self, array: Array) -> None:
        with open(self.path, "ab") as file:
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        self.rows += len(array)

    def close(self) -> None:
        shape = (self.rows, *self.row_shape)
        fields = repr({"descr": self.dtype.str, "fortran_order": False, "shape": shape})
        size = _HEADER_BYTES - 10
        with open(self.path, "r+b") as file:
            file.write(npy_format.magic(1, 0) + size.to_bytes(2, "little"))
            file.write(fields.encode().ljust(size - 1) + b"\n")


class ArrayRows:
    """The rows of a `.npy` stream. `reopen` gives it for a `with` block, at any position."""

    def __init__(self, name: str, reopen: Callable[[], Any]) -> None:
        self._name, self._reopen = name, reopen
        with reopen() as file:
            try:
                self.shape, self._is_fortran, self.dtype = _read_header(file)
            except Exception as error:  # NumPy parses the header as Python source.
                raise TFRecordError(
                    f"{quoted(name)} is not a .npy array ({error}).", key=name
                ) from error
            self._position = file.tell()
        self._whole: Array | None = None

    def read(self, count: int) -> Array:
        if self.dtype.hasobject:
            raise leave_out_error(
                f"{quoted(self._name)} is an object array, which is stored as a pickle, and a "
                "pickle is never loaded. An array of a plain dtype would be read.",
                self._name,
            )
        if not self._is_fortran:
            return self._next((count, *self.shape[1:]))
        whole = self._next(self.shape[::-1]).T if self._whole is None else self._whole
        rows, self._whole = whole[:count], whole[count:]
        return rows

    def _next(self, shape: tuple[int, ...]) -> Array:
        # Read in chunks, so that a header that claims a huge shape cannot allocate that much.
        data, size = bytearray(), math.prod(shape) * self.dtype.itemsize
        with self._reopen() as file:
            if file.tell() != self._position:
                file.seek(self._position)
            while len(data) < size and (chunk := file.read(min(size - len(data), _READ_BYTES))):
                data += chunk
        if len(data) < size:
            raise TFRecordError(f"the array {quoted(self._name)} is cut short.", key=self._name)
        self._position += size
        if self.dtype.kind == "U":  # NumPy does not check before it makes a `str` of it.
            codes = np.frombuffer(data, np.dtype(np.uint32).newbyteorder(self.dtype.byteorder))
            if codes.max(initial=0) > sys.maxunicode:
                problem = f"the array {quoted(self._name)} holds text that is not valid Unicode."
                raise TFRecordError(problem, key=self._name)
        return np.ndarray(shape, self.dtype, data)


def file_rows(path: str, name: str | None = None) -> ArrayRows:
    return ArrayRows(name or path, partial(open, path, "rb"))


def _read_header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    version = npy_format.read_magic(file)
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"it has the unknown version {version}")
    is_first = version == (1, 0)
    prefix = file.read(2 if is_first else 4)
    header = io.BytesIO(prefix + file.read(min(int.from_bytes(prefix, "little"), _LONGEST_HEADER)))
    read = npy_format.read_array_header_1_0 if is_first else npy_format.read_array_header_2_0
    shape, is_fortran, dtype = read(header)
    are_counts = all(type(size) is int and size >= 0 for size in shape)
    if not are_counts or math.prod(filter(None, [*shape, dtype.itemsize])) > sys.maxsize:
        raise ValueError("no array has its shape")
    np.empty((0,) * len(shape))  # Raises for more dimensions than this NumPy allows.
    if dtype.subdtype:
        raise ValueError("its dtype has a shape of its own")
    return shape, is_fortran, dtype


def flatten(name: str, values: Any, feature: features.Feature) -> Iterator[tuple[str, Array]]:
    """The arrays of one batch of a column. In place of row splits come the rows' lengths."""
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


def holds_integers(array: ArrayRows, rank: int) -> bool:
    return len(array.shape) == rank and array.dtype.kind in "iu"


def check_empty_rows(
    shapes: Sequence[Sequence[int]], records: int, file_bytes: int, key: str | None
) -> None:
    """Refuse a shape such as (10**12, 0), which takes no room in the file but does as records."""
    rows = sum(math.prod(takewhile(bool, shape)) for shape in shapes)
    size = rows * (FRAMING_BYTES if rows == records else _NESTED_ROW_BYTES)
    what = f"{rows:,} empty rows" + ("" if key is None else f" of {quoted(key)}")
    check_expansion(size, file_bytes, what, "The file may be damaged.", key=key)


class ColumnReader:
    """Reads one column from its arrays, a given number of rows at a time."""

    def __init__(
        self,
        name: str,
        arrays: Mapping[str, ArrayRows],
        is_strings: bool,
        file_bytes: int,
        depth: int = 0,
    ) -> None:
        self._name, self._array, self._file_bytes = name, arrays.get(name), file_bytes
        if self._array is not None:
            if not self._array.shape:
                raise leave_out_error(f"{quoted(name)} is a single value, not a column.", name)
            self.size = self._array.shape[0]
            self.bytes = math.prod(self._array.shape) * self._array.dtype.itemsize
            if not self.bytes:
                check_empty_rows([self._array.shape], 0 if depth else self.size, file_bytes, name)
            return
        if name + ROW_SPLITS not in arrays:
            raise TFRecordError(f"the arrays of {quoted(name)} are missing.", key=name)
        # Records, steps and the bytes of strings come on top of a value's own levels.
        if depth > MAX_DIMENSIONS + 2:
            problem = f"{quoted(name)} is nested past the limit of {MAX_DIMENSIONS} levels."
            raise SchemaError(problem, key=name)
        self._splits, self._shapes = arrays[name + ROW_SPLITS], arrays.get(name + SHAPES)
        self._inner = ColumnReader(name + VALUES, arrays, is_strings, file_bytes, depth + 1)
        values = arrays.get(name + VALUES)
        self._is_strings = is_strings and values is not None
        if is_strings and values and (len(values.shape) != 1 or values.dtype != np.uint8):
            raise TFRecordError(f"{quoted(name + VALUES)} is not a list of bytes.", key=name)
        if (
            not holds_integers(self._splits, 1)
            or not self._splits.shape[0]
            or self._splits.read(1).tolist() != [0]
            or (self._splits.shape[0] == 1 and self._inner.size)
        ):
            raise self._bad_splits()
        if self._shapes and not (
            values
            and holds_integers(self._shapes, 2)
            and self._shapes.shape[0] == self._splits.shape[0] - 1
        ):
            raise self._bad_shapes()
        self.size, self.bytes = (
            self._splits.shape[0] - 1,
            self._inner.bytes + 8 * self._splits.shape[0],
        )
        self._rows_left, self._position = self.size, 0

    def read(self, count: int) -> Any:
        if self._array is not None:
            return self._array.read(count)
        splits = np.append(self._position, self._splits.read(count).astype(np.int64))
        self._rows_left, self._position = self._rows_left - count, int(splits[-1])
        if (
            np.count_nonzero(splits[1:] < splits[:-1])  # Their differences could wrap around.
            or self._position > self._inner.size
            or (not self._rows_left and self._position < self._inner.size)
        ):
            raise self._bad_splits()
        splits = splits - splits[0]
        values = self._inner.read(int(splits[-1]))
        if self._is_strings:
            return to_bytes(values, Spans(splits[:-1], lengths_of(splits)))
        rows = unchecked_ragged(values, splits)
        return rows if self._shapes is None else self._reshaped(rows, self._shapes.read(count))

    def _reshaped(self, rows: Ragged, shapes: Array) -> Array:
        try:
            items = [row.reshape(shape) for row, shape in zip(rows, shapes.tolist(), strict=True)]
        except (ValueError, OverflowError):
            raise self._bad_shapes() from None
        empty = [item.shape for item in items if not item.nbytes]
        check_empty_rows(empty, len(empty), self._file_bytes, self._name)
        return object_array(items)

    def _bad_shapes(self) -> TFRecordError:
        name = self._name + SHAPES
        return TFRecordError(
            f"{quoted(name)} does not give a shape to each row's values.", key=name
        )

    def _bad_splits(self) -> TFRecordError:
        name = self._name + ROW_SPLITS
        return TFRecordError(
            f"{quoted(name)} does not rise from 0 to the number of values.", key=name
        )


def column_names(arrays: Mapping[str, ArrayRows]) -> list[str]:
    """The columns among arrays that came with no metadata."""
    names = dict.fromkeys(arrays)
    for name in sorted(names, key=len, reverse=True):
        stem = name.removesuffix(ROW_SPLITS)
        if stem != name and stem + VALUES in names and stem not in names:
            del names[name], names[stem + VALUES]
            names.pop(stem + SHAPES, None)
            names[stem] = None
    return list(names)
