"""A folder with one `.npy` file per array, written and read a piece at a time."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.lib import format as npy_format

from ..codec.columns import LENGTH_SUFFIX
from ..errors import SchemaError, TFRecordError, quoted
from ..files.handles import fill
from ..limits import check_expansion
from ..schema.dtypes import Array
from ..schema.features import FixedLenSequenceFeature
from ..schema.ragged import unchecked_ragged
from ..schema.splits import splits_of
from .arrays import BLANKS, ROW_SPLITS, ColumnReader, Rows, column_names, flatten, holds_strings
from .file_names import DistinctNames
from .layout import METADATA_NAME, Layout, Part
from .selection import Selection

SUFFIX = ".npy"
PART_BYTES = 8 << 20
# Room for any shape, so that the header can be written last.
_HEADER_BYTES = 256


class _GrowingArray:
    """A `.npy` file that is appended to. It is open only then, as there may be thousands."""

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
            file.write(
                npy_format.magic(1, 0)
                + size.to_bytes(2, "little")
                + fields.encode().ljust(size - 1)
                + b"\n"
            )


class Sink:
    def __init__(self, folder: str, layout: Layout) -> None:
        os.mkdir(folder)
        self._folder, self._layout, self._records = folder, layout, 0
        self.arrays: dict[str, _GrowingArray] = {}
        self._file_name = DistinctNames()
        self._owners: dict[str, str] = {}
        self._split_ends: dict[str, int] = {}
        self._longest: dict[str, int] = {}

    def add(self, part: Part) -> None:
        self._records += len(part)
        for name, values in part.columns.items():
            if _is_padded(self._layout, name):
                # The steps wait unpadded until the longest record is known.
                self._append(name, name, values.values)
                self._append(name, name + LENGTH_SUFFIX, values.lengths)
                self._longest[name] = int(values.lengths.max(initial=self._longest.get(name, 0)))
                continue
            for array_name, array in flatten(name, values, self._layout.schema[name]):
                self._append(name, array_name, array)
            if len(self._layout.column(name).blanks) > 1:
                self._append(name, name + BLANKS, part.blanks[name])

    def _append(self, column: str, name: str, array: Array) -> None:
        if self._owners.setdefault(name, column) != column:
            raise SchemaError(
                f"{quoted(column)} and {quoted(self._owners[name])} would both need an array "
                f"{quoted(name)}. Leave one out by naming the other keys.",
                key=column,
            )
        is_splits = name != column and name.endswith(ROW_SPLITS)
        if name not in self.arrays:
            self.arrays[name] = _GrowingArray(
                os.path.join(self._folder, self._file_name(name) + SUFFIX), array
            )
            if is_splits:
                self.arrays[name].append(np.zeros(1, np.int64))
        if is_splits:
            splits = splits_of(array) + self._split_ends.get(name, 0)
            array, self._split_ends[name] = splits[1:], int(splits[-1])
        if (array.dtype, array.shape[1:]) != (self.arrays[name].dtype, self.arrays[name].row_shape):
            raise SchemaError(
                f"{quoted(column)} changes its rank or dtype from record to record.", key=column
            )
        self.arrays[name].append(array)

    def finish(self) -> None:
        for array in self.arrays.values():
            array.close()
        for name, longest in self._longest.items():
            self._pad(name, longest)

    def _pad(self, name: str, longest: int) -> None:
        unpadded, feature = self.arrays[name], self._layout.schema[name]
        assert isinstance(feature, FixedLenSequenceFeature)
        row_bytes = longest * math.prod(feature.shape) * unpadded.dtype.itemsize
        check_expansion(
            row_bytes * self._records,
            os.path.getsize(unpadded.path) + 8 * self._records,
            f"padding {quoted(name)}",
            "Read it as a RaggedFeature.",
            key=name,
        )
        steps, lengths = (
            _file_rows(self.arrays[each].path) for each in (name, name + LENGTH_SUFFIX)
        )
        like = np.empty((0, longest, *feature.shape), unpadded.dtype)
        padded = _GrowingArray(os.path.join(self._folder, ".padded"), like)
        for count in part_sizes(self._records, row_bytes * self._records):
            counts = lengths.read(count)
            rows = np.zeros((count, *like.shape[1:]), like.dtype)
            if feature.default_value is not None:
                rows[...] = feature.default_value
            rows[np.arange(longest) < counts[:, None]] = steps.read(int(counts.sum()))
            padded.append(rows)
        padded.close()
        os.replace(padded.path, unpadded.path)

    def metadata(self, odd_files: Mapping[str, str]) -> str:
        """`odd_files` gives the array in each file whose name does not tell it."""
        return self._layout.to_json(records=self._records, files=odd_files)

    def close(self) -> None:
        self.finish()
        files = {os.path.basename(array.path): name for name, array in self.arrays.items()}
        odd_files = {file: name for file, name in files.items() if unquote(file) != name + SUFFIX}
        with open(os.path.join(self._folder, METADATA_NAME), "w", encoding="ascii") as file:
            file.write(self.metadata(odd_files))

    def abort(self) -> None:
        pass


def _is_padded(layout: Layout, name: str) -> bool:
    """Strings are ragged in any case, so padding them would gain nothing."""
    feature = layout.feature(name)
    return isinstance(feature, FixedLenSequenceFeature) and not holds_strings(feature)


def part_sizes(records: int, size: int) -> Iterator[int]:
    step = max(1, min(records * PART_BYTES // max(1, size), 1 << 16))
    return (min(step, records - start) for start in range(0, records, step))


class ArrayRows:
    """The rows of a `.npy` stream. `reopen` gives it for a `with` block, at any position."""

    def __init__(self, name: str, reopen: Callable[[], Any]) -> None:
        self._name, self._reopen = name, reopen
        with reopen() as file:
            try:
                is_first_version = npy_format.read_magic(file) == (1, 0)
                read = (
                    npy_format.read_array_header_1_0
                    if is_first_version
                    else npy_format.read_array_header_2_0
                )
                self.shape, self._is_fortran, self.dtype = read(file)
            except Exception as error:  # NumPy parses the header as Python source.
                raise TFRecordError(
                    f"{quoted(name)} is not a .npy array ({error}).", key=name
                ) from error
            self._position = file.tell()
        self._whole: Array | None = None

    def read(self, count: int) -> Array:
        if self.dtype.hasobject:
            raise SchemaError(
                f"{quoted(self._name)} is an object array, which is stored as a pickle, and a "
                "pickle "
                "is never loaded. Save it with a plain dtype, or leave it out by naming the other "
                "keys.",
                key=self._name,
            )
        if not self._is_fortran:
            return self._next((count, *self.shape[1:]))
        whole = self._next(self.shape[::-1]).T if self._whole is None else self._whole
        rows, self._whole = whole[:count], whole[count:]
        return rows

    def _next(self, shape: tuple[int, ...]) -> Array:
        data = np.empty(math.prod(shape) * self.dtype.itemsize, np.uint8)
        with self._reopen() as file:
            if file.tell() != self._position:
                file.seek(self._position)
            if fill(file, data.data) < len(data):
                raise TFRecordError(f"the array {quoted(self._name)} is cut short.", key=self._name)
        self._position += len(data)
        return np.ndarray(shape, self.dtype, data.data)


def _file_rows(path: str, name: str | None = None) -> ArrayRows:
    return ArrayRows(name or path, partial(open, path, "rb"))


def read(path: str, selection: Selection) -> Iterator[tuple[Layout, Part]]:
    """A folder of `.npy` files, or one such file."""
    folder, files, metadata = os.path.dirname(path), [os.path.basename(path)], None
    if os.path.isdir(path):
        folder, files = path, sorted(name for name in os.listdir(path) if not name.startswith("."))
        if METADATA_NAME in files:
            with open(os.path.join(path, METADATA_NAME), "rb") as file:
                metadata = file.read()
    arrays = {
        file: partial(_file_rows, os.path.join(folder, file))
        for file in files
        if file.lower().endswith(SUFFIX) or folder != path
    }
    return read_arrays(path, arrays, metadata, selection, unquote)


def read_arrays(
    path: str,
    files: Mapping[str, Callable[[str], Rows]],
    metadata: bytes | None,
    selection: Selection,
    decode_name: Callable[[str], str],
) -> Iterator[tuple[Layout, Part]]:
    layout, document = Layout.from_json(metadata, path) if metadata else (Layout(), {})
    names = {
        file: document.get("files", {}).get(
            file, decode_name(file.rpartition(".")[0] if "." in file else file)
        )
        for file in files
    }
    arrays = {name: files[file](name) for file, name in names.items()}
    columns = selection.among(list(layout.schema) if metadata else column_names(arrays))
    if document.get("records") == 0:
        return
    readers = {
        name: ColumnReader(
            name, arrays, metadata is not None and holds_strings(layout.schema[name])
        )
        for name in columns
    }
    records = document.get("records", max((reader.size for reader in readers.values()), default=0))
    for name, reader in readers.items():
        if reader.size != records:
            raise SchemaError(
                f"{quoted(name)} has {reader.size:,} rows where others have {records:,}. Name keys "
                "of one length.",
                key=name,
            )
    for count in part_sizes(records, sum(reader.bytes for reader in readers.values())):
        part = Part(count, {name: reader.read(count) for name, reader in readers.items()})
        for name, values in part.columns.items():
            if _is_padded(layout, name):
                lengths = arrays[name + LENGTH_SUFFIX].read(count)
                steps = values[np.arange(values.shape[1]) < lengths[:, None]]
                part.columns[name] = unchecked_ragged(steps, splits_of(lengths))
            elif len(layout.column(name).blanks) > 1:
                part.blanks[name] = arrays[name + BLANKS].read(count)
        yield layout, part.fill_in_blanks(layout)
