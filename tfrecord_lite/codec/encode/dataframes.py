"""Tables as plain columns. Neither pandas nor pyarrow is imported unless it is in use."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from ...errors import SchemaError, import_extra, quoted
from ...limits import check_expansion
from ...schema.dtypes import object_array
from ...schema.ragged import Sparse, splits_of, unchecked_ragged
from .columns import WithNulls
from .values import naming, to_array

_ARROW_VIEWS = {"string_view", "binary_view"}
_ARROW_OBJECTS = {"null", "string", "large_string", "binary", "large_binary", *_ARROW_VIEWS}
# A stream's record batches are joined until they have this size, since small ones encode slowly.
_STREAM_PIECE_BYTES = 16 << 20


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
        for key, plain in _plain_columns(name, column):
            if key in columns:
                raise SchemaError(f"{quoted(str(key))} names two columns.", key=str(key))
            columns[key] = plain
    return columns


def _transposed(rows: Sequence[Any]) -> dict[str, list[Any]]:
    """A list of dicts as a dict of lists, with None where a row lacks a key."""
    if not all(issubclass(cls, Mapping) for cls in set(map(type, rows))):
        number = [isinstance(row, Mapping) for row in rows].index(False)
        problem = f"a row of a batch is a dict, not a {type(rows[number]).__name__}."
        raise SchemaError(problem, record=number)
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
        with naming(str(name)):
            array = to_array(column)
        yield name, array
    else:
        yield name, column


def _from_pandas(series: Any) -> Any:
    is_present = ~np.asarray(series.isna())
    values = series[is_present]
    # Without its nulls, an extension type fits the matching NumPy dtype.
    dtype = getattr(values.dtype, "numpy_dtype", None)
    array = (
        values.to_numpy(dtype) if dtype is not None and dtype.kind in "biuf" else np.asarray(values)
    )
    return array if is_present.all() else WithNulls(array, is_present)


def _from_arrow(name: str, column: Any) -> Iterator[tuple[str, Any]]:
    import pyarrow as pa

    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    for key, member in struct_members(name, array):
        member = _decoded(member)
        with naming(str(key)):
            if member.null_count:
                is_present = member.is_valid()
                present = member.cast(_without_views(member.type)).filter(is_present)
                plain = WithNulls(_arrow_values(present), is_present.to_numpy(zero_copy_only=False))
            else:
                plain = _arrow_values(member)
        yield key, plain


def _without_views(arrow_type: Any) -> Any:
    """Polars keeps its strings as views, from which Arrow can neither filter nor take."""
    import pyarrow as pa

    if is_arrow_list(arrow_type):
        inner = _without_views(arrow_type.value_type)
        return arrow_type if inner == arrow_type.value_type else pa.large_list(inner)
    return pa.large_binary() if str(arrow_type) in _ARROW_VIEWS else arrow_type


def _decoded(array: Any) -> Any:
    """The values of an array that may be dictionary-encoded."""
    if not hasattr(array, "dictionary"):
        return array
    return array.dictionary.cast(_without_views(array.dictionary.type)).take(array.indices)


def _arrow_values(array: Any) -> Any:
    """An Arrow array with no nulls, as an array or a `Ragged`."""
    import pyarrow as pa

    array = _decoded(array)
    arrow_type, types = array.type, pa.types
    if array.null_count:
        raise SchemaError("has a null inside a list, which cannot hold one.")
    if isinstance(arrow_type, pa.FixedShapeTensorType):
        tensors = _arrow_values(array.storage).reshape(len(array), *arrow_type.shape)
        axes = arrow_type.permutation or range(len(arrow_type.shape))
        return tensors.transpose(0, *(axis + 1 for axis in axes))
    if isinstance(array, pa.ExtensionArray):
        return _arrow_values(array.storage)
    if is_arrow_list(arrow_type):
        values = _arrow_values(array.flatten())
        if types.is_fixed_size_list(arrow_type) and isinstance(values, np.ndarray):
            return values.reshape(len(array), arrow_type.list_size, *values.shape[1:])
        return unchecked_ragged(values, splits_of(array.value_lengths().to_numpy()))
    if any(test(arrow_type) for test in (types.is_integer, types.is_floating, types.is_boolean)):
        return array.to_numpy(zero_copy_only=False)
    if types.is_fixed_size_binary(arrow_type) or str(arrow_type) in _ARROW_OBJECTS:
        return object_array(array.to_pylist())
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
