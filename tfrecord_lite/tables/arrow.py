"""Decoded columns as Arrow arrays: nullable scalar columns, and list columns for all else."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from ..codec.decode.lists import rows_holding
from ..errors import SchemaError, error_about, import_extra, plural, quoted
from ..schema.dtypes import Array
from ..schema.ragged import Ragged
from . import ColumnBatch, Metadata, Presence, holds_strings

pa = import_extra("pyarrow", "parquet", "An Arrow table")

# The longest result of `_even_splits` for each length, for as long as some batch holds it.
_SHARED_SPLITS: WeakValueDictionary[int, Array] = WeakValueDictionary()


def to_record_batch(batch: ColumnBatch) -> Any:
    """A key that is absent from a record, or has no kind there, is null."""
    if not batch.columns:  # Arrow takes the number of rows from a column.
        return pa.record_batch([pa.nulls(len(batch))], [""]).select([])
    arrays = [_column(name, batch) for name in batch.columns]
    return pa.RecordBatch.from_arrays(arrays, list(batch.columns))


def settled_types(types: Any, batches: Iterator[Any]) -> Any:
    """Where a feature leaves its rank or dtype open, the first value in the batches tells."""
    while any(map(_is_open, types.types)) and (batch := next(batches, None)) is not None:
        pairs = zip(types, batch.schema, strict=True)
        types = pa.schema([new if _is_open(old.type) else old for old, new in pairs])
    return types


def with_types(batch: Any, types: Any) -> Any:
    """The record batch under a stream's schema. Only a column of an open type may differ."""
    if batch.schema == types:
        return batch
    for column, field in zip(batch.columns, types, strict=True):
        if column.type != field.type and not _is_open(column.type):
            is_list = pa.types.is_list(column.type)
            row = int((column.value_lengths().to_numpy() > 0).argmax()) if is_list else 0
            raise _changed_type_error(field.name, field.type, column.type, row)
    columns = [column.cast(kind) for column, kind in zip(batch.columns, types.types, strict=True)]
    return pa.record_batch(columns, schema=types)


def _is_open(kind: Any) -> bool:
    """Whether a column has had no value to take its type from."""
    return _is_open(kind.value_type) if pa.types.is_list(kind) else pa.types.is_null(kind)


def _column(name: str, batch: ColumnBatch) -> Any:
    values, presence, metadata = batch.columns[name], batch.presence.get(name), batch.metadata
    try:
        if metadata.column(name).is_scalar:
            return _scalars(values, name, metadata)
        is_null = presence != Presence.LIST if presence is not None and presence.any() else None
        return _to_arrow(values, name, metadata, is_null)
    except pa.ArrowException as error:
        problem = f"an Arrow or Parquet column cannot hold {quoted(name)} ({error})."
        raise SchemaError(problem, key=name) from error


def _scalars(rows: Ragged, name: str, metadata: Metadata) -> Any:
    """The one value of each row, or a null."""
    lengths = rows.lengths
    if lengths.max(initial=0) > 1:
        row = int((lengths > 1).argmax())
        raise error_about(name, f"has {plural(int(lengths[row]), 'value')}, not one.", row)
    with rows_holding(lengths):
        values = _to_arrow(rows.values, name, metadata)
    if len(values) == len(rows):
        return values
    return values.take(pa.array(rows.row_splits[:-1], mask=lengths == 0))


def _to_arrow(values: Any, name: str, metadata: Metadata, is_null: Array | None = None) -> Any:
    if isinstance(values, Ragged):
        with rows_holding(values.lengths):
            return _lists(values.row_splits, _to_arrow(values.values, name, metadata), is_null)
    if values.ndim > 1:
        inner = values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])
        return _lists(_even_splits(*values.shape[:2]), _to_arrow(inner, name, metadata))
    if values.dtype != object:
        return pa.array(values)
    feature = metadata.schema[name]
    if not len(values) and not holds_strings(feature):
        return pa.array([])
    if len(values) and isinstance(values[0], np.ndarray):
        return _joined([_to_arrow(item[None], name, metadata) for item in values], name)
    if name in metadata.text:
        return _to_text(values, name)
    return pa.array(values, pa.string() if getattr(feature, "dtype", None) is str else pa.binary())


def _even_splits(rows: int, length: int) -> Array:
    """The splits of `rows` lists of one length.

    For RGB pixels they are larger than the values, and making them for each batch would take twice
    as long as reading it. Arrow's arrays never change, so batches share them.
    """
    splits = _SHARED_SPLITS.get(length)
    if splits is None or len(splits) <= rows:
        if rows * length > np.iinfo(np.int32).max:
            raise pa.ArrowCapacityError(f"{rows * length:,} values are too many for one batch")
        splits = np.arange(rows + 1, dtype=np.int32)
        splits *= length if rows else 0  # With no rows, the length need not fit int32.
        splits.flags.writeable = False
        _SHARED_SPLITS[length] = splits
    return splits[: rows + 1]


def _joined(arrays: list[Any], name: str) -> Any:
    for row, array in enumerate(arrays):
        if array.type != arrays[0].type:
            raise _changed_type_error(name, arrays[0].type, array.type, row)
    return pa.concat_arrays(arrays)


def _changed_type_error(name: str, earlier: Any, later: Any, row: int) -> SchemaError:
    problem = f"changes its rank or dtype from {earlier} to {later}, and an Arrow or Parquet column"
    advice = "Give it the dtype bytes, to leave it serialized."
    return error_about(name, f"{problem} has one type. {advice}", row)


def _to_text(values: Array, name: str) -> Any:
    try:
        return pa.array(values, pa.binary()).cast(pa.string())
    except pa.ArrowInvalid:
        is_valid = [value.decode(errors="ignore").encode() == value for value in values]
        advice = "In a schema, the dtype bytes reads it as binary."
        problem = f"holds bytes that are not UTF-8 text. {advice}"
        raise error_about(name, problem, is_valid.index(False)) from None


def _lists(splits: Array, values: Any, is_null: Array | None = None) -> Any:
    mask = None if is_null is None else pa.array(is_null)
    return pa.ListArray.from_arrays(pa.array(splits, pa.int32()), values, mask=mask)
