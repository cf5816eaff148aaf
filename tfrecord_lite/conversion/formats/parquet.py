"""Parquet, through pyarrow. It is read in batches of a few megabytes once decoded.

pyarrow reads a number of rows, not of bytes, and a file's metadata gives only stored sizes. A
dictionary stores a value once however many rows have it, so those say little about memory. Each
read is therefore sized for the case that every row has the longest value, and small reads are
joined again.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from ...codec.encode.columns import is_arrow_list, struct_members, to_columns
from ...errors import SchemaError, TFRecordError, import_extra
from ...storage.files import LocalFile
from ...tables import ColumnBatch, Metadata
from ...tables.arrow import to_record_batch
from ...writing.targets import METADATA_NAME
from . import Batches, ColumnSelection, OutputSpec, in_groups

pa = import_extra("pyarrow", "parquet", "Parquet")
pc = import_extra("pyarrow.compute", "parquet", "Parquet")
pq = import_extra("pyarrow.parquet", "parquet", "Parquet")

_ROW_GROUP_BYTES = 24 << 20
# What a read should take, and what it may take if all its values are as long as they can be.
_USUAL_BYTES = 4 << 20
_WORST_BYTES = 16 << 20
_MOST_ROWS = 1 << 14
# Reads of this few rows are taken as safe where the length of the values is costly to find out.
_FEW_ROWS = 64
_open = partial(pq.ParquetFile, buffer_size=1 << 16, pre_buffer=False)


def write(path: str, batches: Iterable[ColumnBatch], spec: OutputSpec) -> None:
    assert spec.metadata is not None
    writer = None
    try:
        with ExitStack() as stack:
            for group in in_groups(map(_to_table, batches), lambda t: t.nbytes, _ROW_GROUP_BYTES):
                # A column has Arrow's null type in a batch where it has no values. Promotion gives
                # it the type that it has in the other batches.
                table = pa.concat_tables(group, promote_options="default")
                if writer is None:
                    schema = table.schema.with_metadata({METADATA_NAME: spec.metadata.to_json()})
                    writer = stack.enter_context(pq.ParquetWriter(path, schema))
                writer.write_table(table.cast(writer.schema), row_group_size=max(1, len(table)))
                del table, group  # Free this row group before the next is gathered.
    except pa.ArrowException as error:  # Arrow's OSErrors are not among these.
        problem = f"a column changes its rank or dtype, which Parquet cannot hold ({error})."
        raise SchemaError(problem) from error


def _to_table(batch: ColumnBatch) -> Any:
    if len(batch) and not batch.columns:
        raise SchemaError("the records have no features, and a row of Parquet needs a column.")
    return pa.Table.from_batches([to_record_batch(batch)])


def read(files: Sequence[LocalFile], selection: ColumnSelection) -> Iterator[Batches]:
    return (_read_file(file.path, selection) for file in files)


def _read_file(path: str, selection: ColumnSelection) -> Batches:
    try:
        with _open(path) as file:
            stored_json = (file.schema_arrow.metadata or {}).get(METADATA_NAME.encode())
            metadata = Metadata.from_json(stored_json, path)[0]
            names, wanted = _wanted(file.schema_arrow, selection)
            groups = in_groups(_read_batches(path, file, names), _decoded_bytes, _USUAL_BYTES // 2)
            tables = map(pa.Table.from_batches, groups)
            # A file without rows still gives its columns and their types.
            for table in tables if file.metadata.num_rows else [file.read(names)]:
                yield ColumnBatch(len(table), _to_columns(table, wanted), metadata)
    except pa.ArrowException as error:
        raise TFRecordError(f"this is not a valid Parquet file ({error}).") from error


def _wanted(schema: Any, selection: ColumnSelection) -> tuple[list[str], set[str]]:
    """The columns to read, and their keys to keep. A user may name a struct's member as `a/b`."""
    pairs = [
        (field.name, key)
        for field in schema
        if not field.name.startswith("__index_level_")  # An index that had no name in pandas.
        for key, _ in struct_members(field.name, pa.nulls(0, field.type))
    ]
    chosen = set(selection.among(name for pair in pairs for name in pair))
    pairs = [pair for pair in pairs if chosen.intersection(pair)]
    return list(dict(pairs)), {key for _, key in pairs}


def _to_columns(table: Any, wanted: set[str]) -> dict[str, Any]:
    members = [
        (key, member)
        for name, column in zip(table.column_names, table.columns, strict=True)
        for key, member in struct_members(name, column.combine_chunks())
        if key in wanted
    ]
    return to_columns(pa.table([member for _, member in members], [key for key, _ in members]))


def _read_batches(path: str, file: Any, names: list[str]) -> Iterator[Any]:
    """The named columns of `file`, which is the open `ParquetFile` at `path`."""
    paths = [column.path for column in file.schema]
    with _open(path, metadata=file.metadata, read_dictionary=paths) as coded:
        for group in range(file.num_row_groups):
            count = _rows_per_read(coded, group, names)
            yield from file.iter_batches(count, [group], names, use_threads=False)


def _decoded_bytes(batch: Any) -> int:
    """Arrow keeps some columns encoded, such as a pandas categorical. No row counts as tiny."""
    size = batch.get_total_buffer_size()
    for array in _dictionaries(batch.columns):
        size += int(_lengths(array)[array.indices.drop_null().to_numpy()].sum())
    return max(size, len(batch) * _USUAL_BYTES // _MOST_ROWS)


def _rows_per_read(file: Any, group: int, names: list[str]) -> int:
    """How many rows of a row group to read at a time. `file` gives strings as dictionaries."""
    metadata, prefixes = file.metadata.row_group(group), tuple(f"{name}." for name in names)
    chunks = [
        (metadata.column(number), column)
        for number, column in enumerate(file.schema)
        if f"{column.path}.".startswith(prefixes)
    ]
    stored = sum(
        chunk.total_uncompressed_size + max(8, column.length) * chunk.num_values
        for chunk, column in chunks
    )
    total_rows = max(1, metadata.num_rows)
    rows = max(1, min(_MOST_ROWS, _USUAL_BYTES * total_rows // max(1, stored)))
    repeating = [chunk for chunk, _ in chunks if _may_repeat_values(chunk)]
    # No value is longer than its whole chunk, which settles small row groups without reading.
    worst = sum(chunk.num_values * chunk.total_uncompressed_size for chunk in repeating)
    values_per_read = sum(chunk.num_values for chunk in repeating) * rows // total_rows
    if worst > _WORST_BYTES and values_per_read > _FEW_ROWS:
        worst = sum(chunk.num_values * _longest(file, group, chunk, rows) for chunk in repeating)
        rows = min(rows, _WORST_BYTES * total_rows // max(1, worst))
    return max(1, rows)


def _longest(file: Any, group: int, chunk: Any, rows: int) -> int:
    """The length of the longest value that the chunk can repeat, or an estimate of it."""
    if "DELTA_BYTE_ARRAY" not in chunk.encodings:
        # The first value that is read brings the chunk's whole dictionary with it.
        for batch in file.iter_batches(rows, [group], [chunk.path_in_schema], use_threads=False):
            arrays = list(_dictionaries(batch.columns))
            if not arrays:  # Extension types, such as JSON, are always decoded.
                break
            if lengths := [_lengths(each).max() for each in arrays if len(each.dictionary)]:
                return int(max(lengths))
    return min(chunk.total_uncompressed_size, _WORST_BYTES // _FEW_ROWS)


def _may_repeat_values(chunk: Any) -> bool:
    """Whether its strings come from a dictionary, or share their start with the one before."""
    return chunk.physical_type == "BYTE_ARRAY" and any(
        "DICTIONARY" in encoding or encoding == "DELTA_BYTE_ARRAY" for encoding in chunk.encodings
    )


def _dictionaries(arrays: list[Any]) -> Iterator[Any]:
    """The dictionary-encoded arrays in these, at any depth."""
    for array in arrays:
        if pa.types.is_dictionary(array.type):
            yield array
        elif pa.types.is_struct(array.type):
            yield from _dictionaries(array.flatten())
        elif is_arrow_list(array.type):
            yield from _dictionaries([array.flatten()])


def _lengths(array: Any) -> Any:
    """The bytes in each entry of a dictionary-encoded array's dictionary."""
    return pc.binary_length(array.dictionary).to_numpy()
