"""npy, a folder with one `.npy` file per array, and npz, the same files in one zip archive."""

from __future__ import annotations

import errno
import math
import os
import re
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, Any
from urllib.parse import unquote

import numpy as np

from ...codec.decode.columns import LENGTH_SUFFIX
from ...codec.encode.columns import unpadded
from ...codec.encode.values import named
from ...errors import SchemaError, TFRecordError, quoted
from ...limits import check_expansion
from ...schema.dtypes import Array
from ...schema.features import FixedLenSequenceFeature
from ...schema.ragged import Ragged
from ...schema.splits import splits_of
from ...storage.files import File
from ...tables.tabular import ColumnBatch, Metadata, Presence, holds_strings
from ...writing.targets import METADATA_NAME
from . import Batches, ColumnSelection, LocalSource, OutputSpec
from .arrays import (
    PRESENCE,
    ROW_SPLITS,
    SHAPES,
    VALUES,
    ArrayAppender,
    ArrayRows,
    ColumnReader,
    check_empty_rows,
    column_names,
    file_rows,
    flatten,
    holds_integers,
    leave_out_error,
)
from .file_names import DistinctNames, escaped

_SUFFIX = ".npy"
BATCH_BYTES = 8 << 20
_ARRAY_SUFFIXES = (VALUES, ROW_SPLITS, SHAPES, PRESENCE, LENGTH_SUFFIX)
_LONGEST_COMMENT = 0xFFFF
_COMMENT_START = b'{"version"'
# Names that would lead out of the folder that the archive is unpacked in, or that zip mangles.
_UNSAFE_MEMBER = re.compile(r"^/|^[A-Za-z]:/|(^|/)\.\.(/|$)|[\\\x00-\x1f]|.{4000}", re.S)


def write(path: str, batches: Iterable[ColumnBatch], spec: OutputSpec) -> None:
    if spec.format.name == "npz":
        # A zip archive is written one member at a time, so the arrays are first gathered.
        _write_archive(path, _ArrayFolder(f"{path}.arrays", batches, spec))
        os.rmdir(f"{path}.arrays")
        return
    written = _ArrayFolder(path, batches, spec)
    files = {os.path.basename(array.path): name for name, array in written.arrays.items()}
    renamed = {file: name for file, name in files.items() if unquote(file) != name + _SUFFIX}
    with open(os.path.join(path, METADATA_NAME), "w", encoding="ascii") as file:
        file.write(written.metadata_json(renamed))


def _write_archive(path: str, written: _ArrayFolder) -> None:
    members = {
        name: (escaped(name) if _UNSAFE_MEMBER.search(name) else name) + _SUFFIX
        for name in written.arrays
    }
    with zipfile.ZipFile(path, "x") as archive:
        for name, array in written.arrays.items():
            # A ZipInfo of our own has a fixed date, so equal input gives equal bytes.
            with (
                archive.open(zipfile.ZipInfo(members[name]), "w", force_zip64=True) as member,
                open(array.path, "rb") as file,
            ):
                shutil.copyfileobj(file, member, 1 << 20)
            os.remove(array.path)
        renamed = {file: name for name, file in members.items() if file != name + _SUFFIX}
        stored_json = written.metadata_json(renamed).encode()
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
        name for name in arrays if _is_described(_array_name(name, document, unquote), metadata)
    ]


class _ArrayFolder:
    """Makes a folder, and appends each batch to the `.npy` files in it. It writes no metadata."""

    def __init__(self, folder: str, batches: Iterable[ColumnBatch], spec: OutputSpec) -> None:
        assert spec.metadata is not None
        os.mkdir(folder)
        self._folder, self._metadata, self._records = folder, spec.metadata, 0
        self.arrays: dict[str, ArrayAppender] = {}
        self._file_name = DistinctNames()
        self._owners: dict[str, str] = {}
        self._split_ends: dict[str, int] = {}
        self._longest: dict[str, int] = {}
        for batch in batches:
            self._add(batch)
        for array in self.arrays.values():
            array.close()
        for name, longest in self._longest.items():
            self._pad(name, longest)

    def _add(self, batch: ColumnBatch) -> None:
        self._records += len(batch)
        for name, values in batch.columns.items():
            if _is_padded(self._metadata, name):
                # Write the steps unpadded for now. `_pad` pads them to the longest record.
                self._append(name, name, values.values)
                self._append(name, name + LENGTH_SUFFIX, values.lengths)
                self._longest[name] = int(values.lengths.max(initial=self._longest.get(name, 0)))
                continue
            for array_name, array in flatten(name, values, self._metadata.schema[name]):
                self._append(name, array_name, array)
            if len(self._metadata.column(name).when_empty) > 1:
                self._append(name, name + PRESENCE, batch.presence[name])

    def _append(self, column: str, name: str, array: Array) -> None:
        if self._owners.setdefault(name, column) != column:
            raise leave_out_error(
                f"{quoted(column)} needs an array {quoted(name)}, and so does "
                f"{quoted(self._owners[name])}.",
                column,
            )
        is_splits = name != column and name.endswith(ROW_SPLITS)
        if name not in self.arrays:
            self.arrays[name] = ArrayAppender(
                os.path.join(self._folder, self._file_name(name) + _SUFFIX), array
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

    def _pad(self, name: str, longest: int) -> None:
        unpadded_steps, feature = self.arrays[name], self._metadata.schema[name]
        assert isinstance(feature, FixedLenSequenceFeature)
        row_bytes = longest * math.prod(feature.shape) * unpadded_steps.dtype.itemsize
        check_expansion(
            row_bytes * self._records,
            os.path.getsize(unpadded_steps.path) + 8 * self._records,
            f"padding {quoted(name)}",
            "Read it as a RaggedFeature.",
            key=name,
        )
        steps, lengths = (
            file_rows(self.arrays[each].path) for each in (name, name + LENGTH_SUFFIX)
        )
        like = np.empty((0, longest, *feature.shape), unpadded_steps.dtype)
        padded = ArrayAppender(os.path.join(self._folder, ".padded"), like)
        for count in _batch_sizes(self._records, row_bytes * self._records):
            counts = lengths.read(count)
            rows = np.zeros((count, *like.shape[1:]), like.dtype)
            if feature.default_value is not None:
                rows[...] = feature.default_value
            rows[np.arange(longest) < counts[:, None]] = steps.read(int(counts.sum()))
            padded.append(rows)
        padded.close()
        os.replace(padded.path, unpadded_steps.path)

    def metadata_json(self, renamed: Mapping[str, str]) -> str:
        """`renamed` gives the name of the array in each file whose own name does not tell it."""
        return self._metadata.to_json(records=self._records, files=renamed)


def _is_padded(metadata: Metadata, name: str) -> bool:
    """Strings are ragged in any case, so padding them would gain nothing."""
    feature = metadata.feature(name)
    return isinstance(feature, FixedLenSequenceFeature) and not holds_strings(feature)


def _batch_sizes(records: int, size: int) -> Iterator[int]:
    step = max(1, min(records * BATCH_BYTES // max(1, size), 1 << 16))
    return (min(step, records - start) for start in range(0, records, step))


def read(sources: Sequence[LocalSource], selection: ColumnSelection) -> Iterator[Batches]:
    read_one = _read_archive if sources[0].format == "npz" else _read_path
    return (read_one(source.path, selection) for source in sources)


def _read_archive(path: str, selection: ColumnSelection) -> Batches:
    with ExitStack() as stack:
        with _unzipping():
            archive = stack.enter_context(zipfile.ZipFile(path))
            stored_json = archive.comment if archive.comment.startswith(_COMMENT_START) else None
            if METADATA_NAME in archive.namelist():
                stored_json = archive.read(METADATA_NAME)

        def rows(member: str, name: str) -> ArrayRows:
            with _unzipping():
                stream = stack.enter_context(archive.open(member))
            return ArrayRows(name, partial(_unzipping, stream))

        files = {
            member: partial(rows, member)
            for member in archive.namelist()
            if member.endswith(_SUFFIX)
        }
        if not files and not stored_json and archive.namelist():
            raise TFRecordError("this zip archive holds no .npy arrays. Unpack it first.")
        yield from _read_arrays(path, files, os.path.getsize(path), stored_json, selection, str)


@contextmanager
def _unzipping(stream: IO[bytes] | None = None) -> Iterator[IO[bytes] | None]:
    """Report a damaged archive. `zipfile` raises whatever its decompressors and seeks raise."""
    try:
        yield stream
    except (TFRecordError, MemoryError):
        raise
    except Exception as error:
        # Seeking to a damaged offset gives EINVAL. Any other errno is a failure of the disk.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise TFRecordError(f"this is not a valid .npz file ({error}).") from error


def _read_path(path: str, selection: ColumnSelection) -> Batches:
    """A folder of `.npy` files, or one such file."""
    folder, files, stored_json = os.path.dirname(path), [os.path.basename(path)], None
    if os.path.isdir(path):
        folder, files = path, sorted(name for name in os.listdir(path) if not name.startswith("."))
        if METADATA_NAME in files:
            with open(os.path.join(path, METADATA_NAME), "rb") as file:
                stored_json = file.read()
    arrays = {
        file: partial(file_rows, os.path.join(folder, file))
        for file in files
        if file.lower().endswith(_SUFFIX) or folder != path
    }
    file_bytes = sum(os.path.getsize(os.path.join(folder, file)) for file in arrays)
    yield from _read_arrays(path, arrays, file_bytes, stored_json, selection, unquote)


def _read_arrays(
    path: str,
    files: Mapping[str, Callable[[str], ArrayRows]],
    file_bytes: int,
    stored_json: bytes | None,
    selection: ColumnSelection,
    decode_name: Callable[[str], str],
) -> Batches:
    """The records in some `.npy` files, of a folder or an archive.

    `files` maps each file's name to a function that opens it, given the name of its array.
    `decode_name` turns a file's name, less its suffix, into the name of its array.
    """
    metadata, document = Metadata.from_json(stored_json, path)
    arrays = {}
    for file, open_rows in files.items():
        name = _array_name(file, document, decode_name)
        arrays[name] = open_rows(name)
    # A user may have added arrays later.
    others = {name: rows for name, rows in arrays.items() if not _is_described(name, metadata)}
    columns = selection.among([*metadata.schema, *column_names(others)])
    if document.get("records") == 0:
        return
    readers = {
        name: ColumnReader(name, arrays, holds_strings(metadata.feature(name)), file_bytes)
        for name in columns
    }
    records = _common_size(readers, document.get("records"))
    if not readers:
        check_empty_rows([[records]], records, file_bytes, None)
    lengths = {
        name: _integer_per_record(arrays, name + LENGTH_SUFFIX, records)
        for name in readers
        if _is_padded(metadata, name)
    }
    for count in _batch_sizes(records, sum(reader.bytes for reader in readers.values())):
        read = {name: reader.read(count) for name, reader in readers.items()}
        batch = ColumnBatch(count, read, metadata)
        for name, values in batch.columns.items():
            if name in lengths:
                batch.columns[name] = _unpadded(name, values, lengths[name].read(count))
            elif len(metadata.column(name).when_empty) > 1:
                codes = _integer_per_record(arrays, name + PRESENCE, records)
                batch.presence[name] = codes.read(count)
                _check_presence(name, values, batch.presence[name])
        yield batch.derive_presence()


def _array_name(file: str, document: dict[str, Any], decode_name: Callable[[str], str]) -> str:
    stem = file.rpartition(".")[0] if "." in file else file
    return document.get("files", {}).get(file, decode_name(stem))


def _is_described(array: str, metadata: Metadata) -> bool:
    while not metadata.feature(array) and array.endswith(_ARRAY_SUFFIXES):
        array = array.rpartition(":")[0]
    return metadata.feature(array) is not None


def _common_size(readers: Mapping[str, ColumnReader], records: int | None) -> int:
    if records is None:
        records = max((reader.size for reader in readers.values()), default=0)
    for name, reader in readers.items():
        if reader.size != records:
            problem = f"{quoted(name)} has {reader.size:,} rows where others have {records:,}."
            raise leave_out_error(problem, name)
    return records


def _integer_per_record(arrays: Mapping[str, ArrayRows], name: str, records: int) -> ArrayRows:
    if name not in arrays:
        raise TFRecordError(f"the array {quoted(name)} is missing.", key=name)
    if not holds_integers(arrays[name], 1) or arrays[name].shape[0] != records:
        raise TFRecordError(f"{quoted(name)} does not have one integer for each record.", key=name)
    return arrays[name]


def _unpadded(name: str, values: Any, lengths: Array) -> Ragged:
    if not isinstance(values, np.ndarray) or values.dtype == object:
        raise TFRecordError(f"{quoted(name)} is not one padded array.", key=name)
    try:
        return unpadded(values, lengths)
    except SchemaError as error:
        raise named(error, name) from None


def _check_presence(name: str, values: Any, presence: Array) -> None:
    """A row that is marked null or absent is not stored, so any values in it would be lost."""
    is_filled = values.lengths > 0 if isinstance(values, Ragged) else True
    if np.count_nonzero(
        ~np.isin(presence, list(Presence)) | (is_filled & (presence != Presence.LIST))
    ):
        raise TFRecordError(
            f"{quoted(name + PRESENCE)} does not fit the values.", key=name + PRESENCE
        )
