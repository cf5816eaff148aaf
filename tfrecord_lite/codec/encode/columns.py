"""The columns of a batch, and the tables of other libraries that they are taken from.

A column has one value for each record. It is an array, a list, a `Ragged`, a `Sparse` or a
`WithNulls`. Neither pandas nor pyarrow is imported unless it is in use.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from typing import Any

import numpy as np

from ...errors import SchemaError, error_about, import_extra, naming, numbering
from ...limits import check_expansion
from ...schema.dtypes import Array, object_array
from ...schema.ragged import Ragged, Sparse, splits_of, unchecked_ragged
from ..wire.spans import Offsets
from .values import (
    FLOAT_TYPES,
    has_null,
    is_listed,
    is_masked,
    is_null,
    refuse_typed_pair,
    to_array,
)

# Polars keeps its strings as views, from which Arrow can neither filter nor take.
_ARROW_VIEWS = {"string_view": "large_string", "binary_view": "large_binary"}
_ARROW_OBJECTS = {"null", "string", "large_string", "binary", "large_binary"}
# A stream's record batches are joined until they have this size, since small ones encode slowly.
_STREAM_PIECE_BYTES = 16 << 20


@dataclass
class WithNulls:
    """A column in which only some rows have a value. `values` holds those alone."""

    values: Any
    is_present: Array

    def __len__(self) -> int:
        return len(self.is_present)


def separate_nulls(column: Any, nan_is_null: bool = False) -> Any:
    """The column as a `WithNulls` if it has nulls, or else unchanged."""
    if is_masked(column) and column.ndim == 1:
        return WithNulls(column.compressed(), ~np.ma.getmaskarray(column))
    is_floats = type(column) is np.ndarray and column.dtype.kind == "f" and column.ndim == 1
    if nan_is_null and is_floats and (is_nan := np.isnan(column)).any():
        return WithNulls(column[~is_nan], ~is_nan)
    if holds_objects(column):
        types = set(map(type, column))
        if has_null(types) or (nan_is_null and not types.isdisjoint(FLOAT_TYPES)):
            is_present = np.array([not is_null(item, nan_is_null) for item in column])
            if not is_present.all():
                return WithNulls(list(compress(column, is_present)), is_present)
    return column


def holds_objects(column: Any) -> bool:
    if isinstance(column, np.ndarray):
        return column.dtype == object and column.ndim == 1
    return isinstance(column, list | tuple)


def present_values(column: Any) -> Any:
    return column.values if isinstance(column, WithNulls) else column


def rows_of(columns: Mapping[str, Any], names: set[str], count: int) -> list[dict[str, Any]]:
    """For each record, the values that it has in these columns."""
    rows: list[dict[str, Any]] = [{} for _ in range(count)]
    for name in names & columns.keys():
        column = separate_nulls(columns[name])
        holders = compress(rows, column.is_present) if isinstance(column, WithNulls) else rows
        if isinstance(values := present_values(column), Sparse):
            values = sparse_to_ragged(values)
        for row, value in zip(holders, values, strict=True):
            row[name] = value
    return rows


def unnest(column: Any, problem: str) -> tuple[Any, Offsets]:
    """The items of all rows as one column, and how many each has. A scalar row is the `problem`."""
    lone = column[0] if type(column) is list and len(column) == 1 else None
    if isinstance(lone, Ragged) or (type(lone) is np.ndarray and lone.ndim):
        return lone, np.array([len(lone)], np.int64)
    if isinstance(column, Sparse):
        column = sparse_to_ragged(column)
    if isinstance(column, Ragged):
        return column.values, column.lengths.astype(np.int64)
    if isinstance(column, np.ndarray) and column.ndim > 1:
        items = column.reshape(column.shape[0] * column.shape[1], *column.shape[2:])
        return items, np.full(len(column), column.shape[1], np.int64)
    if (types := set(map(type, column))) != {list}:
        column = [sparse_to_ragged(row) if isinstance(row, Sparse) else row for row in column]
        for number, row in enumerate(column):
            if not is_listed(row):
                raise SchemaError(problem, record=number)
            refuse_typed_pair(row)
    counts = np.fromiter(map(len, column), np.int64, len(column))
    if types == {np.ndarray} and len({(row.dtype, row.shape[1:]) for row in column}) == 1:
        return np.concatenate(column), counts
    return list(chain.from_iterable(column)), counts


def unpadded(column: Any, lengths: Any) -> Ragged:
    """The first `lengths[i]` steps of each row `i` of a padded array `[N, T, ...]`."""
    padded = to_array(column.data if is_masked(column) else column)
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


def is_stream(table: Any) -> bool:
    """Whether the table is read through `__arrow_c_stream__`, for want of a more direct way."""
    # The table itself is not asked, since pandas and DuckDB make each column an attribute.
    return hasattr(type(table), "__arrow_c_stream__") and _pairs(table) is None


def _pairs(table: Any) -> Iterable[tuple[str, Any]] | None:
    """The names and columns of a dict, an Arrow table or a DataFrame."""
    if isinstance(table, Mapping):
        return table.items()
    if not hasattr(cls := type(table), "columns"):
        return None
    if hasattr(cls, "column_names"):
        return zip(table.column_names, table.columns, strict=True)
    if not hasattr(cls, "iloc"):
        return None
    # An index with a name holds data, as after `set_index` or `groupby`. Row numbers have none.
    names = [name for name in table.index.names if name is not None and name not in table.columns]
    return chain(table.items(), ((name, table.index.get_level_values(name)) for name in names))


def stream_pieces(stream: Any) -> Iterator[Any]:
    """The rows of a stream as Arrow tables, so that it need not fit in memory."""
    reader, batches, size = _open_stream(stream), [], 0
    import pyarrow as pa

    for batch in reader:
        batches.append(batch)
        if (size := size + batch.nbytes) >= _STREAM_PIECE_BYTES:
            yield pa.Table.from_batches(batches)
            batches, size = [], 0
    if batches:
        yield pa.Table.from_batches(batches)


def _open_stream(stream: Any) -> Any:
    pa = import_extra("pyarrow", "parquet", f"Writing a {type(stream).__name__}")
    if isinstance(stream, pa.RecordBatchReader):
        return stream  # Through the C interface, its errors would lose their types.
    try:
        return pa.RecordBatchReader.from_stream(stream)
    except pa.ArrowInvalid as error:
        raise SchemaError(f"this {type(stream).__name__} is not a table ({error}).") from None


def to_columns(table: Any) -> dict[str, Any]:
    """A dict of arrays, lists, `Ragged`s and `WithNulls`."""
    if is_stream(table):
        table = _open_stream(table).read_all()
    elif isinstance(table, list | tuple):
        table = _transposed(table)
    if (pairs := _pairs(table)) is None:
        raise SchemaError(
            "a batch is a dict of columns, a list of dicts, a DataFrame or anything with "
            f"__arrow_c_stream__, not a {type(table).__name__}."
        )
    columns = {}
    for name, column in pairs:
        with naming(str(name)):
            for key, plain in _plain_columns(name, column):
                if key in columns:
                    raise error_about(str(key), "names two columns.")
                columns[key] = plain
    return columns


def as_row(row: object) -> Mapping[str, Any]:
    if type(row) is dict or isinstance(row, Mapping):  # The first test is much faster.
        return row
    raise SchemaError(f"a record is a dict of values by key, not a {type(row).__name__}.")


def _transposed(rows: Sequence[Any]) -> dict[str, list[Any]]:
    """A list of dicts as a dict of lists, with None where a row lacks a key."""
    rows = list(numbering(map(as_row, rows)))
    keys = dict.fromkeys(chain.from_iterable(rows))
    check_expansion(
        8 * len(keys) * len(rows),
        8 * sum(map(len, rows)),
        f"{len(keys):,} columns of {len(rows):,} rows",
        "Call write for each row.",
    )
    return {key: [row.get(key) for row in rows] for key in keys}


def _plain_columns(name: str, column: Any) -> Iterator[tuple[str, Any]]:
    library = type(column).__module__.partition(".")[0]
    if library == "pyarrow" and hasattr(column, "null_count"):
        yield from _from_arrow(name, column)
    elif library == "pandas" and hasattr(getattr(column, "dtype", None), "pyarrow_dtype"):
        import pyarrow as pa

        yield from _from_arrow(name, pa.array(column))
    elif library == "pandas" and getattr(column, "ndim", 0) == 1:
        yield name, _from_pandas(column)
    elif isinstance(column, Sparse):  # One from a loader holds torch tensors.
        yield name, Sparse(column.indices, column.values, column.dense_shape)
    elif hasattr(column, "__array__") and not isinstance(column, np.ndarray | np.generic):
        yield from _plain_columns(name, to_array(column))
    elif is_listed(column) or isinstance(column, WithNulls):
        refuse_typed_pair(column)
        yield name, column
    else:
        kind = type(column).__name__
        raise SchemaError(f"is of type {kind}, not a column with a value for each record.")


def _from_pandas(series: Any) -> Any:
    is_present = ~np.asarray(series.isna())
    values = series[is_present]
    # Without its nulls, an extension type fits the matching NumPy dtype.
    array = np.asarray(values, getattr(values.dtype, "numpy_dtype", None))
    return array if is_present.all() else WithNulls(array, is_present)


def _from_arrow(name: str, column: Any) -> Iterator[tuple[str, Any]]:
    import pyarrow as pa

    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    for key, member in struct_members(name, array):
        member = _decoded(member)
        with naming(str(key)):
            values = _arrow_values(member)
        if member.null_count:
            values = WithNulls(values, member.is_valid().to_numpy(zero_copy_only=False))
        yield key, values


def _decoded(array: Any) -> Any:
    """An Arrow array without its dictionary, views or extension type, other than a tensor's."""
    if hasattr(array, "dictionary"):
        return _decoded(array.dictionary).take(array.indices)
    if hasattr(array, "storage") and not hasattr(array.type, "permutation"):
        return _decoded(array.storage)
    plain_type = _ARROW_VIEWS.get(str(array.type))
    return array.cast(plain_type) if plain_type else array


def _arrow_values(array: Any) -> Any:
    """The rows of a decoded Arrow array that are not null, as an array or a `Ragged`."""
    import pyarrow as pa

    arrow_type, types = array.type, pa.types
    if isinstance(arrow_type, pa.FixedShapeTensorType):
        rows = _arrow_values(array.storage)
        axes = arrow_type.permutation or range(len(arrow_type.shape))
        return rows.reshape(len(rows), *arrow_type.shape).transpose(0, *(axis + 1 for axis in axes))
    if is_arrow_list(arrow_type):
        items, lengths = _decoded(array.flatten()), array.value_lengths().drop_null().to_numpy()
        if items.null_count:
            raise SchemaError("has a null inside a list, which cannot hold one.")
        values = _arrow_values(items)
        if types.is_fixed_size_list(arrow_type) and isinstance(values, np.ndarray):
            return values.reshape(len(lengths), arrow_type.list_size, *values.shape[1:])
        return unchecked_ragged(values, splits_of(lengths))
    present = array.drop_null() if array.null_count else array
    if any(test(arrow_type) for test in (types.is_integer, types.is_floating, types.is_boolean)):
        return present.to_numpy(zero_copy_only=False)
    if types.is_fixed_size_binary(arrow_type) or str(arrow_type) in _ARROW_OBJECTS:
        return object_array(present.to_pylist())
    raise SchemaError(
        f"has the Arrow type {arrow_type}, which cannot be stored. Cast it to numbers or text."
    )


def is_arrow_list(arrow_type: Any) -> bool:
    return type(arrow_type).__name__ in ("ListType", "LargeListType", "FixedSizeListType")


def struct_members(name: str, array: Any, is_in_list: bool = False) -> Iterator[tuple[str, Any]]:
    """The arrays without structs that `array` is made of, each as long as it, with their keys.

    A list of structs becomes a list for each member: `[{"b": 1}, {"b": 2}]` gives `a/b: [1, 2]`.
    """
    import pyarrow as pa

    if pa.types.is_struct(array.type):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from struct_members(f"{name}/{field.name}", child, is_in_list)
    elif _is_list_of_structs(array.type):
        splits = splits_of(array.value_lengths().fill_null(0).to_numpy())
        for key, values in struct_members(name, array.flatten(), is_in_list=True):
            is_null = array.is_null().to_numpy(zero_copy_only=False)
            if not is_in_list:
                # A struct has a null where a JSON object would lack the member. As from JSON
                # Lines, a record in which no struct has the member goes without the key.
                valid_before = splits_of(values.is_valid().to_numpy(zero_copy_only=False))
                is_null = np.diff(valid_before[splits]) == 0
            offsets = pa.array(splits, pa.int64())
            yield key, pa.LargeListArray.from_arrays(offsets, values, mask=pa.array(is_null))
    else:
        yield name, array


def _is_list_of_structs(arrow_type: Any) -> bool:
    from pyarrow import types

    return is_arrow_list(arrow_type) and (
        types.is_struct(arrow_type.value_type) or _is_list_of_structs(arrow_type.value_type)
    )
