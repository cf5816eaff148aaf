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

from ...codec.encode.dataframes import is_arrow_list, struct_members, to_columns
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
                    stored = {METADATA_NAME: spec.metadata.to_json()}
                    writer = pq.ParquetWriter(path, table.schema.with_metadata(stored))
                    stack.enter_context(writer)
                writer.write_table(table.cast(writer.schema), row_group_size=max(1, len(table)))
                del table, group  # Free this row group before the next is gathered.
    except pa.ArrowException as error:
        if isinstance(error, OSError):
            raise
        raise SchemaError(
            f"a column changes its rank or dtype, which Parquet cannot hold ({error})."
        ) from error


def _to_table(batch: ColumnBatch) -> Any:
    if len(batch) and not batch.columns:
        problem = "the records have no features, and Parquet cannot hold rows without columns."
        raise SchemaError(problem)
    return pa.Table.from_batches([to_record_batch(batch)])


def read(sources: Sequence[LocalFile], selection: ColumnSelection) -> Iterator[Batches]:
    return (_read_file(source.path, selection) for source in sources)


def _read_file(path: str, selection: ColumnSelection) -> Batches:
    try:
        with _open(path) as file:
            stored_json = (file.schema_arrow.metadata or {}).get(METADATA_NAME.encode())
            metadata = Metadata.from_json(stored_json, path)[0]
            names, wanted = _wanted(file.schema_arrow, selection)
            tables = _read_tables(path, file, names)
            # A file without rows still gives its columns and their types.
            for table in tables if file.metadata.num_rows else [file.read(names)]:
                yield ColumnBatch(len(table), to_columns(_with_keys(table, wanted)), metadata)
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


def _with_keys(table: Any, wanted: set[str]) -> Any:
    members = [
        (key, member)
        for name, column in zip(table.column_names, table.columns, strict=True)
        for key, member in struct_members(name, column.combine_chunks())
        if key in wanted
    ]
    return pa.table([member for _, member in members], [key for key, _ in members])


def _read_tables(path: str, file: Any, names: list[str]) -> Iterator[Any]:
    """The named columns of `file`, which is the open `ParquetFile` at `path`."""
    with_dictionaries = {
        field.name for field in file.schema_arrow if list(_dictionaries(pa.nulls(0, field.type)))
    }.intersection(names)

    def batches() -> Iterator[Any]:
        paths = [column.path for column in file.schema]
        with _open(path, metadata=file.metadata, read_dictionary=paths) as coded:
            for group in range(file.num_row_groups):
                count = _rows_per_read(coded, group, names)
                for batch in file.iter_batches(count, [group], names, use_threads=False):
                    # A name with a dot in it may have brought other columns along.
                    yield batch if batch.num_columns == len(names) else batch.select(names)

    def size(batch: Any) -> int:
        expanded = sum(_expanded_bytes(batch[name]) for name in with_dictionaries)
        least = len(batch) * _USUAL_BYTES // _MOST_ROWS
        return max(least, batch.get_total_buffer_size() + expanded)

    return map(pa.Table.from_batches, in_groups(batches(), size, _USUAL_BYTES // 2))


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
            arrays = [each for column in batch.columns for each in _dictionaries(column)]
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


def _dictionaries(array: Any) -> Iterator[Any]:
    """The dictionary-encoded arrays in `array`, at any depth."""
    if pa.types.is_dictionary(array.type):
        yield array
    elif pa.types.is_struct(array.type):
        for child in array.flatten():
            yield from _dictionaries(child)
    elif is_arrow_list(array.type):
        yield from _dictionaries(array.flatten())


def _lengths(array: Any) -> Any:
    """The bytes in each entry of a dictionary-encoded array's dictionary."""
    return pc.binary_length(array.dictionary).to_numpy()


def _expanded_bytes(array: Any) -> int:
    """What decoding will add to a column that Arrow keeps encoded, such as a pandas categorical."""
    return sum(
        int(_lengths(each)[each.indices.drop_null().to_numpy()].sum())
        for each in _dictionaries(array)
    )
