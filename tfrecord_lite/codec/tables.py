"""DataFrames and Arrow tables as plain columns. Neither library is imported for the other's sake."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..errors import SchemaError
from ..schema.dtypes import object_array
from ..schema.ragged import unchecked_ragged
from ..schema.splits import splits_of
from .batch_lowering import WithNulls
from .flat import named


def to_columns(table: Any) -> dict[str, Any]:
    """A dict of arrays, lists, `Ragged`s and `WithNulls`."""
    if hasattr(table, "column_names") and hasattr(table, "columns"):
        pairs = zip(table.column_names, table.columns, strict=True)
    elif isinstance(table, Mapping) or (hasattr(table, "iloc") and hasattr(table, "columns")):
        pairs = table.items()
    else:
        raise SchemaError(
            f"a batch is a dict of columns, a DataFrame or an Arrow table, not a {type(table).__name__}."
        )
    columns = {}
    for name, column in pairs:
        try:
            for key, plain in _plain(name, column):
                if key in columns:
                    raise SchemaError("names two columns.")
                columns[key] = plain
        except SchemaError as error:
            raise named(error, str(name)) from None
    return columns


def _plain(name: str, column: Any) -> Iterator[tuple[str, Any]]:
    library = type(column).__module__.partition(".")[0]
    if library == "pyarrow":
        yield from _from_arrow(name, column)
    elif library == "pandas":
        yield name, _from_pandas(column)
    elif hasattr(column, "__array__") and library not in ("numpy", "tfrecord_lite"):
        yield name, np.asarray(column)
    else:
        yield name, column


def _from_pandas(series: Any) -> Any:
    is_present = ~np.asarray(series.isna())
    values = series[is_present]
    # Without its nulls, an extension type fits its plain NumPy twin.
    twin = getattr(values.dtype, "numpy_dtype", None)
    array = (
        values.to_numpy(twin) if twin is not None and twin.kind in "biuf" else np.asarray(values)
    )
    return array if is_present.all() else WithNulls(array, is_present)


def _from_arrow(name: str, column: Any) -> Iterator[tuple[str, Any]]:
    import pyarrow as pa

    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if pa.types.is_struct(array.type):
        for member, child in zip(array.type, array.flatten(), strict=True):
            yield from _from_arrow(f"{name}/{member.name}", child)
        return
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if not array.null_count:
        yield name, arrow_values(array)
    else:
        is_present = array.is_valid()
        yield (
            name,
            WithNulls(
                arrow_values(array.filter(is_present)), is_present.to_numpy(zero_copy_only=False)
            ),
        )


def arrow_values(array: Any) -> Any:
    """An Arrow array with no nulls, as an array or a `Ragged`."""
    import pyarrow as pa

    kind, types = array.type, pa.types
    if array.null_count:
        raise SchemaError("has a null inside a list, which cannot hold one.")
    if isinstance(array, pa.ExtensionArray):
        return arrow_values(array.storage)
    if types.is_dictionary(kind):
        return arrow_values(array.dictionary_decode())
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        values = arrow_values(array.flatten())
        if types.is_fixed_size_list(kind) and isinstance(values, np.ndarray):
            return values.reshape(len(array), kind.list_size, *values.shape[1:])
        return unchecked_ragged(values, splits_of(array.value_lengths().to_numpy()))
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        return array.to_numpy(zero_copy_only=False)
    if (
        types.is_null(kind)
        or "string" in str(kind).partition("<")[0]
        or "binary" in str(kind).partition("<")[0]
    ):
        return object_array(array.to_pylist())
    raise SchemaError(
        f"has the Arrow type {kind}, which cannot be stored. Cast it to numbers or text."
    )
