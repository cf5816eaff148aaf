"""Python values as they will be stored: flat lists of int64, float32 or bytes.

One value gives a `FlatList`, and a column of them a `FlatColumn`. Error messages here are sentences
without a subject. The caller adds the key with `errors.naming`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, TypeAlias

import numpy as np

from ...errors import SchemaError
from ...limits import MAX_DIMENSIONS
from ...schema.dtypes import KIND_NAMES, Array, DType, Kind, kind_of, out_of_range
from ...schema.ragged import Ragged, lengths_of, row_holding, splits_of
from ..wire.spans import Offsets

# The kind of one list, and its values: a list of bytes, or a 1-D int64 or float32 array. Floats
# stay doubles where the schema does not ask for float32, until `floats.FloatRule` rounds them.
FlatList: TypeAlias = tuple[Kind, Any]
# Gives the record that holds the value at some position, for an error.
RecordOf: TypeAlias = Callable[[int], int] | None

# An enum's attributes are slow to look up.
_NONE, _BYTES, _FLOAT, _INT = Kind.NONE, Kind.BYTES, Kind.FLOAT, Kind.INT
_INT64, _FLOAT32, _FLOAT64 = np.dtype(np.int64), np.dtype(np.float32), np.dtype(np.float64)
KIND_BY_DTYPE: dict[Any, Kind] = {_FLOAT32: _FLOAT, _INT64: _INT}
# Float32 holds every integer up to this one.
EXACT_IN_FLOAT32 = 2.0**24
BYTES_TYPES = (bytes, bytearray, memoryview)
_STRING_TYPES = (str, *BYTES_TYPES)
_NUMBER_TYPES = (int, float, np.integer, np.floating, np.bool_)
_PLAIN_TYPES = {int, float, bytes, str}
FLOAT_TYPES = (float, np.float32, np.float64)
SCALAR_TYPES = (*_STRING_TYPES, *_NUMBER_TYPES)
# These are matched by name, so that pandas need not be imported.
_NULL_TYPES = {"NoneType", "NAType", "NaTType", "MaskedConstant"}


def is_listed(value: Any) -> bool:
    """Whether the value has rows. Strings do not count."""
    if isinstance(value, list | tuple | range | Ragged):
        return True
    return getattr(value, "ndim", 0) > 0 and not isinstance(value, memoryview)


def is_null(value: Any, nan_is_null: bool = False) -> bool:
    """Whether this is None, or what pandas or a masked array has in its place."""
    is_nan = nan_is_null and type(value) in FLOAT_TYPES and value != value
    return is_nan or type(value).__name__ in _NULL_TYPES


def has_null(types: Iterable[type]) -> bool:
    return any(cls.__name__ in _NULL_TYPES for cls in types)


def is_masked(value: Any) -> bool:
    # Using `np.ma` imports it, which is slow, so rule out plain arrays first.
    is_subclass = type(value) is not np.ndarray and isinstance(value, np.ndarray)
    return is_subclass and bool(np.ma.is_masked(value))


def refuse_typed_pair(value: Any) -> None:
    """The `tfrecord` package's writer takes `(b"x", "byte")`. Two words in a tuple are values."""
    if type(value) is not tuple or len(value) != 2 or isinstance(value[0], str):
        return
    if type(value[1]) is str and value[1] in ("byte", "int", "float"):
        raise SchemaError(
            f"is a (value, {value[1]!r}) pair, as the tfrecord package takes. Pass the value "
            "alone, or a list if both are values."
        )


def keeps_doubles(dtype: DType | None) -> bool:
    """Whether floats under this dtype would be expected back with more digits than are stored."""
    return dtype is None or (isinstance(dtype, np.dtype) and dtype.char in "dg")


def given_bytes(value: Any) -> bytes | None:
    """The value if it is already bytes, alone or in the list of one that schemaless reads give."""
    if isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    return bytes(value) if isinstance(value, BYTES_TYPES) else None


def to_flat(value: Any, dtype: DType | None = None) -> FlatList:
    """Flatten a value. Its kind comes from the dtype, or without one from its own type."""
    if type(value) is np.ndarray and (dtype is None or value.dtype == dtype):
        if value.dtype == _INT64:
            return _INT, value.ravel()
        if value.dtype == _FLOAT32 or value.dtype == _FLOAT64:
            return _FLOAT, value.ravel()
    flat = _flatten(value, dtype)
    return flat if dtype is None else _as_declared(flat, dtype)


def _flatten(value: Any, dtype: DType | None) -> FlatList:
    is_array = isinstance(value, np.ndarray)
    if is_array and value.dtype.kind in "biuf" and not is_masked(value):
        return _from_numbers(np.asarray(value).reshape(-1), dtype)
    items = value
    if type(value) is not list or not (types := set(map(type, value))) <= _PLAIN_TYPES:
        types = set(map(type, items := leaves(value)))
    if not types:
        return _BYTES if is_array and value.dtype.kind in "OSUT" else _NONE, []
    if types == {bytes}:
        return _BYTES, items
    if all(issubclass(cls, _STRING_TYPES) for cls in types):
        try:
            return _BYTES, [it.encode() if isinstance(it, str) else bytes(it) for it in items]
        except UnicodeEncodeError as error:
            raise SchemaError(f"holds text that is not valid Unicode ({error.reason}).") from None
    # np.timedelta64 is a subclass of np.integer, but it is not a plain number.
    if np.timedelta64 in types or not all(issubclass(cls, _NUMBER_TYPES) for cls in types):
        odd = (it for it in items if type(it) is np.timedelta64 or not isinstance(it, SCALAR_TYPES))
        raise _unstorable(next(odd, ""))
    float_types = {cls for cls in types if issubclass(cls, float | np.floating)}
    wanted = None if dtype is None else kind_of(dtype)
    try:
        if wanted == _FLOAT or (float_types and wanted != _INT):
            # A long double past float64 would become infinite instead of raising an error.
            array = np.array(items, np.longdouble if np.longdouble in types else np.float64)
            if float_types and float_types != types and keeps_doubles(dtype):
                refuse_rounded_ints(items, array)
            return _from_numbers(array, dtype)
        if float_types:  # The ints beside them must not go by way of float64.
            _from_numbers(np.array([item for item in items if type(item) in float_types]), dtype)
        return _INT, np.array(items if types == {int} else list(map(int, items)), np.int64)
    except OverflowError:
        integers = (int(item) for item in items if isinstance(item, int | np.integer))
        raise _too_large(next(n for n in integers if not -(2**63) <= n < 2**63)) from None


def refuse_rounded_ints(items: Any, floats: Array, record_of: RecordOf = None) -> None:
    """Raise if float32 would change an int. `floats` has the same values."""
    for place in np.flatnonzero(np.abs(floats) >= EXACT_IN_FLOAT32).tolist():
        if isinstance(items[place], float | np.floating):
            continue
        if (number := int(items[place])) != int(to_floats(floats[place : place + 1])[0]):
            remedy = "give the key tfr.RawFeature([], 'float64', sequence=True) in the schema"
            if np.array_equal(floats, np.trunc(floats), equal_nan=True):
                remedy = "give the key tfr.RaggedFeature('int64') in the schema"
            elif number != float(number):
                remedy = "put the ints under a key of their own"
            raise SchemaError(
                f"holds the int {number} among floats, and float32 would change it. To keep it, "
                f"{remedy}. To let it round, give the key the dtype 'float32'.",
                record=record_of(place) if record_of else None,
            )


def leaves(value: Any, depth: int = 0) -> list[Any]:
    """The scalars of nested lists and arrays, in C order."""
    if isinstance(value, (*SCALAR_TYPES, np.generic)):
        return [value]
    if is_masked(value):
        raise SchemaError("has masked values inside a list, which cannot hold a null.")
    if depth > MAX_DIMENSIONS:
        raise SchemaError(f"is nested past the limit of {MAX_DIMENSIONS} levels.")
    if isinstance(value, Ragged):
        return leaves(value.values, depth + 1)
    if isinstance(value, list | tuple | range):
        refuse_typed_pair(value)
        items = list(value)
    elif hasattr(value, "__array__") and not hasattr(value, "getbands"):
        # NumPy would turn the ints of an Arrow or pandas array with nulls into floats.
        is_series = hasattr(value, "isna") and value.ndim == 1
        is_arrow = hasattr(value, "is_valid") and hasattr(value, "null_count")
        if (is_series and has_null(set(map(type, value)))) or (is_arrow and value.null_count):
            raise _unstorable(None)
        array = to_array(value)
        if array.dtype.kind in "mMV":
            return list(array.flat)  # `tolist` would turn some times into plain integers.
        items = array.reshape(-1).tolist()
    else:
        return [value]
    if _are_scalars(items):
        return items
    return [leaf for item in items for leaf in leaves(item, depth + 1)]


def to_array(value: Any) -> Array:
    """Nested lists or a tensor as an array. Strings stay objects: dtype S drops trailing zeros."""
    if is_masked(value):
        raise SchemaError("has masked values, which an array cannot store.")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SchemaError(f"cannot be made a NumPy array ({error}).") from None
    return np.array(value, object) if array.dtype.kind in "SUT" else array


def _from_numbers(array: Array, dtype: DType | None) -> FlatList:
    wanted, is_float = None if dtype is None else kind_of(dtype), array.dtype.kind == "f"
    if wanted == _FLOAT or (is_float and wanted != _INT):
        # Ints go by way of float64, so that they round as they do in a list among floats.
        floats = array if is_float else array.astype(np.float64)
        return _FLOAT, floats if floats.itemsize > 4 and keeps_doubles(dtype) else to_floats(floats)
    if is_float:
        # Pandas turns integers into floats to hold a null. From 2**53 on, they may have changed.
        is_whole = (np.abs(array.astype(np.float64)) < 2**53) & (array == np.trunc(array))
        if not is_whole.all():
            raise SchemaError(f"holds {array[is_whole.argmin()]}, but its dtype is an integer.")
    elif not np.can_cast(array.dtype, _INT64) and out_of_range(array, _INT64) is not None:
        raise _too_large(int(array.max()))
    return _INT, array.astype(np.int64, copy=False)


def to_floats(array: Array, dtype: np.dtype[Any] = _FLOAT32, record_of: RecordOf = None) -> Array:
    """Round to a narrower float. A value that would become infinite is an error."""
    try:
        with np.errstate(over="raise", under="ignore", invalid="ignore"):
            return array.astype(dtype, copy=False)
    except FloatingPointError:
        place = int(np.where(np.isfinite(array), np.abs(array), 0).argmax())
        raise SchemaError(
            f"holds {array[place]:g}, which is too large for {dtype}. Use a RawFeature of float64.",
            record=record_of(place) if record_of else None,
        ) from None


def _as_declared(flat: FlatList, dtype: DType) -> FlatList:
    """Check that the list would read back under this dtype."""
    (kind, values), wanted = flat, kind_of(dtype)
    if not len(values):
        return wanted, [] if wanted == _BYTES else np.empty(0, KIND_NAMES[wanted])
    if kind != wanted:
        advice = " Arrays need an ImageFeature or a RawFeature." if wanted == _BYTES else ""
        raise SchemaError(
            f"holds {KIND_NAMES[kind]} values, but the schema stores {KIND_NAMES[wanted]}.{advice}"
        )
    if dtype is str:
        try:
            for item in values:
                item.decode()
        except UnicodeDecodeError:
            raise SchemaError("holds bytes that are not UTF-8, but its dtype is str.") from None
    elif kind == _INT and dtype != _INT64:
        place = out_of_range(values, np.dtype(dtype))
        if place is not None:
            raise SchemaError(f"holds {values[place]}, which does not fit its dtype, {dtype}.")
    elif dtype == np.float16:
        to_floats(values, np.dtype(dtype))
    return kind, values


def _too_large(number: int) -> SchemaError:
    shown = number if abs(number) < 10**40 else f"a number of {number.bit_length()} bits"
    return SchemaError(f"holds {shown}, which does not fit int64. Use a RawFeature or bytes.")


def _unstorable(item: Any) -> SchemaError:
    if isinstance(item, _STRING_TYPES):
        return SchemaError("mixes strings with numbers, and a list has one kind.")
    if is_null(item):
        return SchemaError("has None inside a list, which cannot hold a null.")
    advice = "Convert it to ints, floats, bytes or str."
    if isinstance(item, Mapping):
        advice = "Flatten it into keys such as 'a/b'."
    elif hasattr(item, "getbands"):
        advice = "Give it an ImageFeature in the schema."
    return SchemaError(
        f"holds a value of type {type(item).__name__}, which cannot be stored. {advice}"
    )


def exact_cast(value: Any, dtype: np.dtype[Any]) -> Array:
    """The value as an array of this dtype. Floats may round; nothing else may change."""
    if (array := to_array(value)).dtype == dtype:
        return array
    if not isinstance(value, np.ndarray) and dtype.kind in "iu" and array.dtype.kind in "fO":
        # Python integers past int64 come out as floats or objects.
        exact = np.array(value, object)
        if all(type(item) is int for item in exact.flat) and out_of_range(exact, dtype) is None:
            return exact.astype(dtype)
    if array.dtype.kind in ("biufc" if dtype.kind == "c" else "biuf"):
        with suppress(FloatingPointError), np.errstate(over="raise", invalid="ignore"):
            cast = array.astype(dtype)
            if dtype.kind not in "fc":
                is_exact = np.array_equal(cast, array) and out_of_range(array, dtype) is None
            elif array.dtype.kind in "iu" and dtype == _FLOAT64:  # It is chosen to keep them whole.
                is_exact = np.abs(cast).max(initial=0) < 2**53 or cast.tolist() == array.tolist()
            else:
                is_exact = True
            if is_exact:
                return cast
    raise SchemaError(f"holds {array.dtype} values that {dtype.name} cannot hold exactly.")


@dataclass
class FlatColumn:
    """One key's lists in a batch, end to end.

    `rows` are the records that have the key, or None for all. There is one list for each of them,
    or for a feature list `step_counts` of them. Where `has_kind` is false, the Feature has no kind.
    """

    kind: Kind
    values: Any
    counts: Offsets
    has_kind: Array | None = None
    rows: Offsets | None = None
    step_counts: Offsets | None = None

    def pieces(self, bounds: Offsets) -> Iterator[FlatColumn]:
        """The column cut at these record numbers, which run from 0 to the end."""
        if len(bounds) == 2:
            yield self
            return
        # The same bounds, counted in the rows that have the key, in their lists and in values.
        in_rows = bounds if self.rows is None else self.rows.searchsorted(bounds)
        in_lists = in_rows if self.step_counts is None else splits_of(self.step_counts)[in_rows]
        levels = np.column_stack([bounds, in_rows, in_lists, splits_of(self.counts)[in_lists]])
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

    def record_of(self, position: int) -> int:
        """The record that holds `values[position]`."""
        row = row_holding(splits_of(self.counts), position)
        if self.step_counts is not None:
            row = row_holding(splits_of(self.step_counts), row)
        return int(row if self.rows is None else self.rows[row])

    def holds_the_same_as(self, other: FlatColumn) -> bool:
        layouts = [(each.counts, each.rows, each.step_counts) for each in (self, other)]
        if self.kind != other.kind or not all(map(np.array_equal, *layouts)):
            return False
        if isinstance(self.values, list) or isinstance(other.values, list):
            return list(map(bytes, self.values)) == list(map(bytes, other.values))
        return self.values.tobytes() == other.values.tobytes()

    def rough_bytes(self) -> int:
        values = sum(map(len, self.values)) if isinstance(self.values, list) else self.values.nbytes
        return values + 8 * (len(self.values) + len(self.counts))


def to_flat_column(column: Any, dtype: DType | None) -> FlatColumn | None:
    """Apply `to_flat` to all rows in one call, or return None if their types do not allow it."""
    if (found := _values_and_counts(column)) is None:
        return None
    values, counts = found
    # An empty Python list has no kind unless the schema gives it one.
    has_kind = counts > 0 if dtype is None and type(values) is list and not counts.all() else None
    return FlatColumn(*to_flat(values, dtype), counts, has_kind)


def _values_and_counts(column: Any) -> tuple[Any, Offsets] | None:
    """All the scalars of a column, and how many each row has."""
    if isinstance(column, Ragged):
        if isinstance(column.values, np.ndarray) and column.dtype != object:
            return column.values, column.lengths * np.int64(math.prod(column.values.shape[1:]))
        if (inner := _values_and_counts(column.values)) is None:
            return None
        return inner[0], lengths_of(splits_of(inner[1])[column.row_splits])
    if isinstance(column, np.ndarray):
        if column.dtype != object or _are_scalars(column.flat):
            return column, np.full(len(column), math.prod(column.shape[1:]), np.int64)
        if column.ndim > 1:
            return None
    if _are_scalars(column):
        return list(column), np.ones(len(column), np.int64)
    types = set(map(type, column))
    if types <= {list, tuple} and _are_scalars(items := list(chain.from_iterable(column))):
        if tuple in types and len(set(map(type, items))) > 1:  # A pair has two types.
            for row in column:
                refuse_typed_pair(row)
        return items, np.fromiter(map(len, column), np.int64, len(column))
    dtypes = {row.dtype for row in column} if types == {np.ndarray} else ()
    if len(dtypes) == 1 and column[0].dtype != object:
        sizes = np.array([row.size for row in column], np.int64)
        return np.concatenate(list(column), axis=None), sizes
    return None


def _are_scalars(items: Any) -> bool:
    return all(issubclass(cls, SCALAR_TYPES) for cls in set(map(type, items)))


def join_flats(flats: list[FlatList]) -> FlatColumn:
    """Join rows that were flattened one by one. Ints among floats become floats."""
    filled = {row: kind for row, (kind, values) in enumerate(flats) if len(values)}
    kinds = set(filled.values()) or {kind for kind, _ in flats} - {Kind.NONE}
    kind = min(kinds, default=Kind.NONE)
    if kind == Kind.BYTES and len(set(filled.values())) > 1:
        starts_with_bytes = filled[min(filled)] == Kind.BYTES
        row = next(row for row, own in filled.items() if (own == Kind.BYTES) != starts_with_bytes)
        raise SchemaError("holds strings in some rows and numbers in others.", record=row)
    parts = [values for _, values in flats]
    counts = np.fromiter(map(len, parts), np.int64, len(parts))
    if kind == Kind.INT:
        values: Any = np.concatenate(parts, dtype=np.int64, casting="unsafe")
    elif kind == Kind.FLOAT:
        dtype = np.result_type(*{part.dtype for own, part in flats if own == Kind.FLOAT})
        values = np.concatenate(parts, dtype=dtype, casting="unsafe")
        if Kind.INT in kinds:
            items = np.concatenate(parts, dtype=object)
            refuse_rounded_ints(items, values, FlatColumn(kind, values, counts).record_of)
    else:
        values = [item for part in parts for item in part]
    has_kind = np.array([kind != Kind.NONE for kind, _ in flats], bool)
    return FlatColumn(kind, values, counts, None if has_kind.all() else has_kind)
