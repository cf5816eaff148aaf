"""Values as they will be stored: flat lists of int64, float32 or bytes.

Errors here do not name the key, which the caller adds with `named`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from ..errors import SchemaError, quoted
from ..limits import MAX_DIMENSIONS
from ..schema.dtypes import KIND_NAMES, Array, DType, Kind, kind_of, out_of_range
from ..schema.ragged import Ragged
from ..schema.splits import splits_of
from .spans import Offsets

# One list: its kind and its values, which are a Python list or a 1-D int64 or float32 array.
Flat: TypeAlias = tuple[Kind, Any]

_NONE, _BYTES, _FLOAT, _INT = Kind.NONE, Kind.BYTES, Kind.FLOAT, Kind.INT
_INT64 = np.dtype(np.int64)
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass
class FlatColumn:
    """One key's lists in a batch, end to end.

    `rows` are the records that have the key, or None for all. There is one list for each of them,
    or for a feature list `step_counts` of them. Where `has_kind` is false a list is stored as null.
    """

    kind: Kind
    values: Any
    counts: Offsets
    has_kind: Array | None = None
    rows: Offsets | None = None
    step_counts: Offsets | None = None

    def pieces(self, bounds: Offsets) -> Iterator[FlatColumn]:
        """The column cut at these record numbers."""
        row_bounds = bounds if self.rows is None else self.rows.searchsorted(bounds)
        list_bounds = (
            row_bounds if self.step_counts is None else splits_of(self.step_counts)[row_bounds]
        )
        levels = np.column_stack(
            [bounds, row_bounds, list_bounds, splits_of(self.counts)[list_bounds]]
        )
        for starts, ends in pairwise(levels.tolist()):
            _, rows, lists, values = map(slice, starts, ends)
            yield FlatColumn(
                self.kind,
                self.values[values],
                self.counts[lists],
                None if self.has_kind is None else self.has_kind[lists],
                None if self.rows is None else self.rows[rows] - starts[0],
                None if self.step_counts is None else self.step_counts[rows],
            )

    def rough_bytes(self) -> int:
        values = sum(map(len, self.values)) if isinstance(self.values, list) else self.values.nbytes
        return values + 8 * (len(self.values) + len(self.counts))


def named(error: SchemaError, key: str, record: int | None = None) -> SchemaError:
    """The error as a sentence about a key, unless it is one already."""
    record = error.record if record is None else record
    if error.key is not None:
        return SchemaError(error.args[0], key=error.key, record=record)
    return SchemaError(f"{quoted(key)} {error.args[0]}", key=key, record=record)


def to_flat(value: Any, dtype: DType | None = None) -> Flat:
    """A value typed by itself, or by a schema's dtype."""
    cls = type(value)
    if cls is list and len(value) == 1 and type(value[0]) in (int, float, bytes):
        value, cls = value[0], type(value[0])
    if cls is int and -(2**63) <= value < 2**63:
        flat: Flat = _INT, [value]
    elif cls is float and -_FLOAT32_MAX <= value <= _FLOAT32_MAX:
        flat = _FLOAT, [value]
    elif cls is bytes:
        flat = _BYTES, [value]
    elif cls is np.int64 or cls is np.float32:
        flat = _INT if cls is np.int64 else _FLOAT, [value.item()]
    else:
        flat = _flatten(value, dtype)
    return flat if dtype is None else _as_declared(flat, dtype)


def _flatten(value: Any, dtype: DType | None) -> Flat:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        if type(value) is not np.ndarray and np.ma.is_masked(value):
            raise SchemaError("has masked values inside a list, which cannot hold a null.")
        return _from_numbers(np.asarray(value).reshape(-1), dtype)
    items = _leaves(value, 0)
    types = set(map(type, items))
    if not types:
        return _NONE, []
    if types == {bytes}:
        return _BYTES, items
    if all(issubclass(cls, str | bytes | bytearray | memoryview) for cls in types):
        try:
            return _BYTES, [
                item.encode() if isinstance(item, str) else bytes(item) for item in items
            ]
        except UnicodeEncodeError as error:
            raise SchemaError(f"holds text that is not valid Unicode ({error.reason}).") from None
    strays = [
        cls
        for cls in types
        if not issubclass(cls, int | float | np.integer | np.floating | np.bool_)
        or issubclass(cls, np.timedelta64)
    ]
    if strays:
        raise _unstorable(next(item for item in items if type(item) in strays))
    is_float = any(issubclass(cls, float | np.floating) for cls in types)
    try:
        if is_float or (dtype is not None and kind_of(dtype) == _FLOAT):
            return _from_numbers(np.array(items, np.float64), dtype)
        return _INT, np.array(items if types == {int} else list(map(int, items)), np.int64)
    except OverflowError:
        raise _too_large(
            max(
                (item for item in items if isinstance(item, int | np.integer)),
                key=lambda item: abs(int(item)),
            )
        ) from None


def _leaves(value: Any, depth: int) -> list[Any]:
    """The scalars of nested lists and arrays, in C order."""
    if isinstance(value, str | bytes | bytearray | memoryview | int | float | np.generic | Mapping):
        return [value]
    if depth > MAX_DIMENSIONS:
        raise SchemaError(f"is nested past the limit of {MAX_DIMENSIONS} levels.")
    if isinstance(value, Ragged):
        return _leaves(value.values, depth + 1)
    if isinstance(value, list | tuple | range):
        items = list(value)
    elif hasattr(value, "__array__") and not hasattr(value, "getbands"):
        array = np.asarray(value)
        if array.dtype.kind in "mMV":
            return list(array.flat)  # `tolist` would turn some times into plain integers.
        items = array.reshape(-1).tolist()
    else:
        return [value]
    if set(map(type, items)) <= {int, float, bytes, str, bool}:
        return items
    return [leaf for item in items for leaf in _leaves(item, depth + 1)]


def _from_numbers(array: Array, dtype: DType | None) -> Flat:
    wanted = None if dtype is None else kind_of(dtype)
    if array.dtype.kind == "f" and wanted == _INT:
        # Pandas turns integers into floats to hold a null.
        is_whole = (np.abs(array.astype(np.float64)) <= 2**53) & (array == np.trunc(array))
        if not is_whole.all():
            raise SchemaError(f"holds {array[is_whole.argmin()]}, but its dtype is an integer.")
    elif array.dtype == np.float32:
        return _FLOAT, array
    elif array.dtype.kind == "f" or wanted == _FLOAT:
        try:
            with np.errstate(over="raise", invalid="ignore"):
                return _FLOAT, array.astype(np.float32)
        except FloatingPointError:
            largest = np.abs(array[np.isfinite(array)]).max()
            raise SchemaError(
                f"holds {largest:g}, which is too large for float32. Use a RawFeature."
            ) from None
    elif (
        array.dtype.kind == "u"
        and array.dtype.itemsize == 8
        and (place := out_of_range(array, _INT64)) is not None
    ):
        raise _too_large(array[place])
    return _INT, array.astype(np.int64, copy=False)


def _as_declared(flat: Flat, dtype: DType) -> Flat:
    """Refuse what would not read back under this dtype."""
    (kind, values), wanted = flat, kind_of(dtype)
    if not len(values):
        return wanted, []
    if kind != wanted:
        if _BYTES in (kind, wanted):
            raise SchemaError(
                f"holds {KIND_NAMES[kind]} values, but the schema stores {KIND_NAMES[wanted]}."
            )
        kind, values = _from_numbers(np.asarray(values), dtype)
    if dtype is str:
        try:
            for item in values:
                item.decode()
        except UnicodeDecodeError:
            raise SchemaError("holds bytes that are not UTF-8, but its dtype is str.") from None
    elif kind == _INT and dtype != _INT64:
        place = out_of_range(np.asarray(values), np.dtype(dtype))
        if place is not None:
            raise SchemaError(f"holds {values[place]}, which does not fit its dtype, {dtype}.")
    return kind, values


def _too_large(number: Any) -> SchemaError:
    shown = number if abs(int(number)) < 10**40 else f"a number of {int(number).bit_length()} bits"
    return SchemaError(f"holds {shown}, which does not fit int64. Use a RawFeature or bytes.")


def _unstorable(item: Any) -> SchemaError:
    if isinstance(item, str | bytes | bytearray | memoryview):
        return SchemaError("mixes strings with other values, and a list has one kind.")
    if item is None:
        return SchemaError("has None inside a list, which cannot hold a null.")
    advice = "Convert it to ints, floats, bytes or str."
    if isinstance(item, Mapping):
        advice = "Flatten it into keys such as 'a/b'."
    elif hasattr(item, "getbands"):
        advice = "Give it an ImageFeature in the schema."
    return SchemaError(
        f"holds a value of type {type(item).__name__}, which cannot be stored. {advice}"
    )


def join_flats(flats: list[Flat]) -> FlatColumn:
    """Lists that were typed one by one, as one column. Ints among floats become floats."""
    kinds = {kind for kind, values in flats if len(values)} or {
        max((k for k, _ in flats), default=_NONE)
    }
    kind = min(kinds)
    if kind == _BYTES and len(kinds) > 1:
        first = next(kind for kind, values in flats if len(values)) == _BYTES
        row = next(
            i for i, (kind, values) in enumerate(flats) if len(values) and (kind == _BYTES) != first
        )
        raise SchemaError("holds strings in some rows and numbers in others.", record=row)
    parts = [values for _, values in flats]
    counts = np.fromiter(map(len, parts), np.int64, len(parts))
    if kind in (_INT, _FLOAT):
        dtype = np.int64 if kind == _INT else np.float32
        values: Any = np.concatenate(parts, dtype=dtype, casting="unsafe")
    else:
        values = [item for part in parts for item in part]
    has_kind = np.array([kind != _NONE for kind, _ in flats], bool)
    return FlatColumn(kind, values, counts, None if has_kind.all() else has_kind)
