"""npy, a folder with one `.npy` file per array, and npz, the same files in one zip archive.

The arrays load without pickle, and are written and read some rows at a time. A ragged column `k` is
`k:values` and `k:row_splits`. Bytes are ragged rows of uint8, and arrays of varying shape are
ragged rows of their elements, with `k:shapes`. Deeper levels repeat the pattern.
"""

from __future__ import annotations

import errno
import io
import math
import os
import re
import shutil
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
from numpy.lib import format as npy_format

from ...codec.decode.columns import LENGTH_SUFFIX
from ...codec.encode.columns import unpadded
from ...codec.wire.frames import FRAMING_BYTES
from ...codec.wire.spans import Spans, pack, to_bytes
from ...errors import TFRecordError, error_about, naming, quoted
from ...limits import MAX_DIMENSIONS, check_expansion
from ...records.names import DistinctNames, escaped
from ...schema.dtypes import Array, object_array
from ...schema.features import Feature, FixedLenSequenceFeature
from ...schema.ragged import Ragged, splits_of, unchecked_ragged
from ...storage.files import File, LocalFile
from ...tables import ColumnBatch, Metadata, Presence, holds_strings
from ...writing.targets import METADATA_NAME
from . import Batches, ColumnSelection, OutputSpec, format_of, leave_out_error

_VALUES, _ROW_SPLITS, _SHAPES, _PRESENCE = ":values", ":row_splits", ":shapes", ":blanks"
# The memory for one row inside a record, which becomes a Python object when it is encoded.
_NESTED_ROW_BYTES = 256
# NumPy has a lower limit on headers, but reads the whole header before it applies it.
_LONGEST_HEADER = 1 << 16
_COPY_BYTES = 1 << 20
_SUFFIX = ".npy"
BATCH_BYTES = 8 << 20
_ARRAY_SUFFIXES = (_VALUES, _ROW_SPLITS, _SHAPES, _PRESENCE, LENGTH_SUFFIX)
_LONGEST_COMMENT = 0xFFFF
_COMMENT_START = b'{"version"'
# Names that would lead out of the folder that the archive is unpacked in, or that zip mangles.
_UNSAFE_MEMBER = re.compile(r"^/|^[A-Za-z]:/|(^|/)\.\.(/|$)|[\\\x00-\x1f]|.{4000}", re.S)


def write(path: str, batches: Iterable[ColumnBatch], spec: OutputSpec) -> None:
    assert spec.metadata is not None
    # A zip archive is written one member at a time, so its arrays are first gathered in a folder.
    is_archive = spec.format.name == "npz"
    os.mkdir(folder := f"{path}.arrays" if is_archive else path)
    paths, records = _write_arrays(folder, batches, spec.metadata)
    files = {name: os.path.basename(each) for name, each in paths.items()}
    if is_archive:
        files = {k: (escaped(k) if _UNSAFE_MEMBER.search(k) else k) + _SUFFIX for k in paths}
    # The name of the array in each file whose own name does not tell it.
    renamed = {file: k for k, file in files.items() if _array_name(file, {}, is_archive) != k}
    stored_json = spec.metadata.to_json(records=records, files=renamed).encode()
    if not is_archive:
        Path(folder, METADATA_NAME).write_bytes(stored_json)
        return
    with zipfile.ZipFile(path, "x") as archive:
        for name, array in paths.items():
            # A ZipInfo of our own has a fixed date, so equal input gives equal bytes.
            member = zipfile.ZipInfo(files[name])
            with open(array, "rb") as file, archive.open(member, "w", force_zip64=True) as copy:
                shutil.copyfileobj(file, copy, _COPY_BYTES)
            os.remove(array)
        # In the archive's comment, the metadata does not show up among `numpy.load`'s arrays.
        if len(stored_json) <= _LONGEST_COMMENT:
            archive.comment = stored_json
        else:
            archive.writestr(zipfile.ZipInfo(METADATA_NAME), stored_json)


def written_files(open_file: Callable[[str], File | None], names: list[str]) -> list[str]:
    """Those of a folder's files that a conversion wrote: the metadata and the arrays it names."""
    if (file := open_file(METADATA_NAME)) is None:
        return []
    metadata, document = Metadata.from_json(file.read(), file.name)
    arrays = (name for name in names if name.endswith(_SUFFIX) and "/" not in name)
    return [METADATA_NAME] + [
        name for name in arrays if _is_described(_array_name(name, document, False), metadata)
    ]


def _write_arrays(
    folder: str, batches: Iterable[ColumnBatch], metadata: Metadata
) -> tuple[dict[str, str], int]:
    """The path of each array, and the number of records."""
    arrays: dict[str, _ArrayAppender] = {}
    file_names, records = DistinctNames(), 0
    for batch in batches:
        records += len(batch)
        for column, values in batch.columns.items():
            if _is_padded(metadata, column):  # They are padded once the longest is known.
                parts = [(column, values.values), (column + LENGTH_SUFFIX, values.lengths)]
            else:
                parts = list(_flatten(column, values, metadata.schema[column]))
                if len(metadata.column(column).blanks) > 1:
                    parts.append((column + _PRESENCE, batch.presence[column]))
            for name, array in parts:
                if name not in arrays:
                    path = os.path.join(folder, file_names[name] + _SUFFIX)
                    arrays[name] = _ArrayAppender(path, array, column)
                if (owner := arrays[name].column) != column:
                    raise leave_out_error(column, f"and {quoted(owner)} both need {quoted(name)}.")
                arrays[name].append(array, name != column and name.endswith(_ROW_SPLITS))
    for name in filter(partial(_is_padded, metadata), metadata.schema):
        _pad(arrays[name], np.load(arrays[name + LENGTH_SUFFIX].path), metadata.schema[name])
    return {name: array.path for name, array in arrays.items()}, records


def _flatten(name: str, values: Any, feature: Feature) -> Iterator[tuple[str, Array]]:
    """The arrays of one batch of a column."""
    if isinstance(values, Ragged):
        yield from _flatten(name + _VALUES, values.values, feature)
        yield name + _ROW_SPLITS, values.row_splits.astype(np.int64)
    elif values.dtype != object:
        yield name, values
    elif values.ndim > 1:
        inner = values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])
        rows = unchecked_ragged(inner, np.arange(len(values) + 1) * values.shape[1])
        yield from _flatten(name, rows, feature)
    elif holds_strings(feature):
        items = values.tolist()
        is_text = items and isinstance(items[0], str)
        buffer, spans = pack(list(map(str.encode, items)) if is_text else items)
        yield name + _VALUES, buffer[: spans.lengths.sum()]
        yield name + _ROW_SPLITS, splits_of(spans.lengths)
    elif len(values):
        if len({(item.ndim, item.dtype) for item in values}) > 1 or values[0].dtype == object:
            problem = "holds arrays of strings, or of more than one rank or dtype."
            raise error_about(name, f"{problem} Read it as bytes, or convert to pickle.")
        yield name + _VALUES, np.concatenate(list(values), axis=None)
        yield name + _ROW_SPLITS, splits_of(np.array([item.size for item in values]))
        yield name + _SHAPES, np.array([item.shape for item in values], np.int64)


class _ArrayAppender:
    """A `.npy` file that is appended to. It is closed in between, as there may be thousands."""

    def __init__(self, path: str, like: Array, column: str) -> None:
        self.path, self.column, self.like = path, column, like[:0].copy()
        self._rows = self._last_split = 0
        with open(path, "xb") as file:
            np.save(file, self.like)

    def append(self, array: Array, is_splits: bool = False) -> None:
        if (array.dtype, array.shape[1:]) != (self.like.dtype, self.like.shape[1:]):
            raise error_about(self.column, "changes its rank or dtype from record to record.")
        if is_splits:  # They go on from the last one, which is written only once.
            splits = array + self._last_split
            array, self._last_split = splits[1:] if self._rows else splits, int(splits[-1])
        self._rows += len(array)
        header = npy_format.header_data_from_array_1_0(self.like)
        header["shape"] = (self._rows, *array.shape[1:])
        with open(self.path, "r+b") as file:
            # NumPy pads a header so that its number of rows can be changed in place.
            npy_format.write_array_header_1_0(file, header)
            file.seek(0, os.SEEK_END)
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _pad(steps: _ArrayAppender, counts: Array, feature: Any) -> None:
    """Replace the steps, which lie end to end, by a row for each record."""
    name, shape = steps.column, (int(counts.max(initial=0)), *feature.shape)
    size = len(counts) * math.prod(shape) * steps.like.itemsize
    stored, advice = os.path.getsize(steps.path) + 8 * len(counts), "Read it as a RaggedFeature."
    check_expansion(size, stored, f"padding {quoted(name)}", advice, key=name)
    flat = _ArrayRows(name, partial(open, steps.path, "rb"))
    padded = _ArrayAppender(f"{steps.path}.padded", np.empty((0, *shape), flat.dtype), name)
    default = 0 if feature.default_value is None else feature.default_value
    for some in _batch_slices(len(counts), size):
        rows = np.full((len(counts[some]), *shape), default, flat.dtype)
        rows[np.arange(shape[0]) < counts[some, None]] = flat.read(int(counts[some].sum()))
        padded.append(rows)
    os.replace(padded.path, steps.path)


def _is_padded(metadata: Metadata, name: str) -> bool:
    """Strings are ragged in any case, so padding them would gain nothing."""
    feature = metadata.feature(name)
    return isinstance(feature, FixedLenSequenceFeature) and not holds_strings(feature)


def _batch_slices(records: int, size: int) -> Iterator[slice]:
    step = max(1, min(records * BATCH_BYTES // max(1, size), 1 << 16))
    return (slice(start, min(start + step, records)) for start in range(0, records, step))


def read(files: Sequence[LocalFile], selection: ColumnSelection) -> Iterator[Batches]:
    for file in files:
        is_archive = os.path.isfile(file.path) and format_of(file).name == "npz"
        yield (_read_archive if is_archive else _read_folder)(Path(file.path), selection)


def _read_folder(path: Path, selection: ColumnSelection) -> Batches:
    """A folder of `.npy` files, or one such file."""
    paths = sorted(path.glob("[!.]*.[nN][pP][yY]")) if path.is_dir() else [path]
    stored = own.read_bytes() if (own := path / METADATA_NAME).exists() else None
    files = {each.name: partial(open, each, "rb") for each in paths}
    yield from _batches(files, stored, sum(map(os.path.getsize, paths)), selection, False)


def _read_archive(path: Path, selection: ColumnSelection) -> Batches:
    try:
        with zipfile.ZipFile(path) as archive, ExitStack() as stack:
            members = archive.namelist()
            stored = archive.comment if archive.comment.startswith(_COMMENT_START) else None
            stored = archive.read(METADATA_NAME) if METADATA_NAME in members else stored
            files = {
                member: partial(nullcontext, stack.enter_context(archive.open(member)))
                for member in members
                if member.endswith(_SUFFIX)
            }
            if members and not (files or stored):
                raise TFRecordError("this zip archive holds no .npy arrays. Unpack it first.")
            yield from _batches(files, stored, os.path.getsize(path), selection, True)
    except (TFRecordError, MemoryError):
        raise
    except Exception as error:  # `zipfile` raises whatever its decompressors and seeks raise.
        # Seeking to a damaged offset gives EINVAL. Any other errno is a failure of the disk.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise TFRecordError(f"this is not a valid .npz file ({error}).") from error


def _array_name(file: str, document: dict[str, Any], is_member: bool) -> str:
    stem = file.rpartition(".")[0] if "." in file else file
    return document.get("files", {}).get(file, stem if is_member else unquote(stem))


def _is_described(array: str, metadata: Metadata) -> bool:
    while not metadata.feature(array) and array.endswith(_ARRAY_SUFFIXES):
        array = array.rpartition(":")[0]
    return metadata.feature(array) is not None


def _column_names(arrays: Iterable[str]) -> list[str]:
    """The columns among arrays that came with no metadata."""
    names = dict.fromkeys(arrays)
    for name in sorted(names, key=len, reverse=True):
        stem = name.removesuffix(_ROW_SPLITS)
        if stem != name and stem + _VALUES in names and stem not in names:
            del names[name], names[stem + _VALUES]
            names.pop(stem + _SHAPES, None)
            names[stem] = None
    return list(names)


def _batches(
    files: Mapping[str, Callable[[], Any]],
    stored_json: bytes | None,
    file_bytes: int,
    selection: ColumnSelection,
    is_archive: bool,
) -> Batches:
    """`files` has a function for each file's name, which gives its stream for a `with` block."""
    metadata, document = Metadata.from_json(stored_json, "")
    by_name = {_array_name(file, document, is_archive): files[file] for file in files}
    arrays = {name: _ArrayRows(name, reopen) for name, reopen in by_name.items()}
    # A user may have added arrays later.
    others = _column_names(name for name in arrays if not _is_described(name, metadata))
    names = selection.among([*metadata.schema, *others])
    if (records := document.get("records")) == 0:
        return
    columns = {
        name: _open_column(name, arrays, holds_strings(metadata.feature(name)), file_bytes)
        for name in names
    }
    records = records or max((column.rows for column in columns.values()), default=0)
    if not columns:
        _check_empty_rows([[records]], records, file_bytes, None)
    # For each column that has them, the lengths of its padded rows, or else its blanks.
    beside = {}
    for name, column in columns.items():
        if column.rows != records:
            raise leave_out_error(name, f"has {column.rows:,} rows where others have {records:,}.")
        if _is_padded(metadata, name) or len(metadata.column(name).blanks) > 1:
            other = name + (LENGTH_SUFFIX if _is_padded(metadata, name) else _PRESENCE)
            if not _holds_integers(arrays.get(other), 1) or arrays[other].shape[0] != records:
                raise _damage_error(other, "does not have one integer for each record")
            beside[name] = arrays[other]
    for some in _batch_slices(records, sum(column.size for column in columns.values())):
        count = some.stop - some.start
        batch = ColumnBatch(count, {k: each.read(count) for k, each in columns.items()}, metadata)
        for name, integers in beside.items():
            values, codes = batch.columns[name], integers.read(count)
            if _is_padded(metadata, name):
                if not isinstance(values, np.ndarray) or values.dtype == object:
                    raise _damage_error(name, "is not one padded array")
                with naming(name):
                    batch.columns[name] = unpadded(values, codes)
                continue
            # A row that is marked null or absent is not stored, so any values in it would be lost.
            is_filled = values.lengths > 0 if isinstance(values, Ragged) else True
            if np.any(~np.isin(codes, list(Presence)) | (is_filled & (codes != Presence.LIST))):
                raise _damage_error(name + _PRESENCE, "does not fit the values")
            batch.presence[name] = codes
        yield batch.derive_presence()


class _Column(NamedTuple):
    """A column of `size` bytes. `read` gives a number of its rows, from front to back."""

    rows: int
    size: int
    read: Callable[[int], Any]


def _open_column(
    name: str, arrays: Mapping[str, _ArrayRows], is_strings: bool, file_bytes: int, depth: int = 0
) -> _Column:
    if array := arrays.get(name):
        if not array.shape:
            raise leave_out_error(name, "is a single value, not a column.")
        if not (size := math.prod(array.shape) * array.dtype.itemsize):
            _check_empty_rows([array.shape], 0 if depth else array.shape[0], file_bytes, name)
        return _Column(array.shape[0], size, array.read)
    splits, shapes, values = (arrays.get(name + each) for each in (_ROW_SPLITS, _SHAPES, _VALUES))
    if splits is None:
        raise _damage_error(name, "has no arrays")
    # Records, steps and the bytes of strings come on top of a value's own levels.
    if depth > MAX_DIMENSIONS + 2:
        raise _damage_error(name, f"is nested past the limit of {MAX_DIMENSIONS} levels")
    inner = _open_column(name + _VALUES, arrays, is_strings, file_bytes, depth + 1)
    if is_strings and values and (len(values.shape) != 1 or values.dtype != np.uint8):
        raise _damage_error(name + _VALUES, "is not a list of bytes")
    bad_splits = _damage_error(name + _ROW_SPLITS, "does not rise from 0 to the number of values")
    bad_shapes = _damage_error(name + _SHAPES, "does not give a shape to each row's values")
    left, position = splits.shape[0] - 1 if _holds_integers(splits, 1) else -1, 0
    if left < 0 or splits.read(1).tolist() != [0] or (inner.rows and not left):
        raise bad_splits
    if shapes and not (values and _holds_integers(shapes, 2) and shapes.shape[0] == left):
        raise bad_shapes

    def read(count: int) -> Any:
        nonlocal left, position
        own = np.append(position, splits.read(count).astype(np.int64))
        left, position = left - count, int(own[-1])
        # The splits are compared, since their differences could wrap around.
        is_falling = np.any(own[1:] < own[:-1])
        if is_falling or position > inner.rows or (position < inner.rows and not left):
            raise bad_splits
        rows = unchecked_ragged(inner.read(position - int(own[0])), own - own[0])
        if is_strings and values:
            return to_bytes(rows.values, Spans(rows.row_splits[:-1], rows.lengths))
        if shapes is None:
            return rows
        sizes = shapes.read(count).tolist()
        try:
            items = [row.reshape(shape) for row, shape in zip(rows, sizes, strict=True)]
        except (ValueError, OverflowError):
            raise bad_shapes from None
        empty = [item.shape for item in items if not item.nbytes]
        _check_empty_rows(empty, len(empty), file_bytes, name)
        return object_array(items)

    return _Column(left, inner.size + 8 * left, read)


class _ArrayRows:
    """The rows of a `.npy` stream. `reopen` gives it for a `with` block, at any position."""

    def __init__(self, name: str, reopen: Callable[[], Any]) -> None:
        self._name, self._reopen = name, reopen
        with reopen() as file:
            try:
                self.shape, self._is_fortran, self.dtype = _read_header(file)
            except Exception as error:  # NumPy parses the header as Python source.
                raise _damage_error(name, f"is not a .npy array ({error})") from error
            self._position = file.tell()
        self._whole: Array | None = None

    def read(self, count: int) -> Array:
        """The next rows. An array in Fortran order has to be held in memory whole."""
        if self.dtype.hasobject:
            problem = "is an object array, which is stored as a pickle, and so is never loaded."
            raise leave_out_error(self._name, f"{problem} Save it with a plain dtype.")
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
            while len(data) < size and (chunk := file.read(min(size - len(data), _COPY_BYTES))):
                data += chunk
        if len(data) < size:
            raise _damage_error(self._name, "is cut short")
        self._position += size
        if self.dtype.kind == "U":  # NumPy does not check before it makes a `str` of it.
            codes = np.frombuffer(data, np.dtype(np.uint32).newbyteorder(self.dtype.byteorder))
            if codes.max(initial=0) > sys.maxunicode:
                raise _damage_error(self._name, "holds text that is not valid Unicode")
        return np.ndarray(shape, self.dtype, data)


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


def _holds_integers(array: _ArrayRows | None, rank: int) -> bool:
    return array is not None and len(array.shape) == rank and array.dtype.kind in "iu"


def _check_empty_rows(
    shapes: Sequence[Sequence[int]], records: int, file_bytes: int, key: str | None
) -> None:
    """Refuse a shape such as (10**12, 0), which takes no room in the file but does as records."""
    rows = sum(math.prod(takewhile(bool, shape)) for shape in shapes)
    size = rows * (FRAMING_BYTES if rows == records else _NESTED_ROW_BYTES)
    what = f"{rows:,} empty rows" + ("" if key is None else f" of {quoted(key)}")
    check_expansion(size, file_bytes, what, "The file may be damaged.", key=key)


def _damage_error(name: str, problem: str) -> TFRecordError:
    return TFRecordError(f"{quoted(name)} {problem}.", key=name)
