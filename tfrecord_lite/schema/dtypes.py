"""The dtypes that a feature may ask for, the kind of list that stores each, and casts to them.

`to_dtype` normalizes what a user gives into a `DType`, and the other functions take only that.
A cast of a default value raises `SchemaError` if a number does not fit or a type does not match.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..errors import SchemaError

Array: TypeAlias = NDArray[Any]
# A NumPy dtype, or the class `bytes` or `str`.
DType: TypeAlias = "np.dtype[Any] | type[bytes] | type[str]"


class Kind(IntEnum):
    """What a record holds under a key.

    The three lists have their field numbers in `Feature`. NONE is a Feature with no list, and
    ABSENT means that the record does not have the key.
    """

    NONE = 0
    BYTES = 1
    FLOAT = 2
    INT = 3
    ABSENT = 4


KIND_NAMES = {Kind.BYTES: "bytes", Kind.FLOAT: "float32", Kind.INT: "int64"}
_TEXT_DTYPES: dict[object, DType] = {
    **dict.fromkeys([bytes, "bytes", "string", np.bytes_, object, "object"], bytes),
    **dict.fromkeys([str, "str", np.str_], str),
}


def to_dtype(spec: object) -> DType:
    """Normalize a dtype as a user gives it. TensorFlow's dtypes are recognized by name."""
    is_number_dtype = isinstance(spec, np.dtype) and spec.kind != "O"
    if not (is_number_dtype or isinstance(spec, type | str)):
        spec = getattr(spec, "name", spec)
    if isinstance(spec, type | str) and spec in _TEXT_DTYPES:
        return _TEXT_DTYPES[spec]
    try:
        dtype = None if spec is None else np.dtype(spec)  # type: ignore[call-overload]
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or dtype.kind not in "biufc":
        raise SchemaError(
            f"{spec!r} is not a dtype of a feature. Use a NumPy number type such as 'int64' or "
            "'float32', 'string' for bytes, or str for UTF-8 text."
        )
    return dtype


def to_list_dtype(spec: object) -> DType:
    """As `to_dtype`, for values that are stored in an int64, float or bytes list."""
    dtype = to_dtype(spec)
    if not isinstance(dtype, np.dtype):
        return dtype
    if dtype.kind == "c":
        raise SchemaError(f"no list holds {dtype}. Use a RawFeature or a TensorFeature.")
    return dtype.newbyteorder("=")


def dtype_name(dtype: DType) -> str:
    """The name that `to_dtype` turns back into this dtype."""
    if isinstance(dtype, np.dtype):
        return dtype.name if dtype.isnative else dtype.str
    return "string" if dtype is bytes else "str"


def kind_of(dtype: DType) -> Kind:
    """The kind of list that stores values of this dtype."""
    if not isinstance(dtype, np.dtype):
        return Kind.BYTES
    return Kind.FLOAT if dtype.kind == "f" else Kind.INT


def array_dtype(dtype: DType) -> np.dtype[Any]:
    """The dtype of an array of such values. Never `S`, which drops trailing zero bytes."""
    return dtype if isinstance(dtype, np.dtype) else np.dtype(object)


def zero_of(dtype: DType) -> Any:
    return dtype.type(0) if isinstance(dtype, np.dtype) else dtype()


def out_of_range(values: Array, dtype: np.dtype[Any]) -> int | None:
    """The flat position of the first integer that `dtype` cannot hold, if there is one."""
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not values.size or (low <= int(values.min()) and int(values.max()) <= high):
        return None
    return next(
        position for position, value in enumerate(values.flat) if not low <= int(value) <= high
    )


def object_array(items: list[Any]) -> Array:
    """A 1-D array of the items themselves, even if they are arrays of one shape."""
    return np.fromiter(items, object, len(items))


def to_default(value: object, dtype: DType) -> Array:
    """A user's default or fill value as an array. Raises if it is not a value of the dtype."""
    array = _as_numbers(value, dtype) if isinstance(dtype, np.dtype) else _as_texts(value, dtype)
    if array is None:
        raise SchemaError(f"{value!r} is not a value of dtype {dtype_name(dtype)}.")
    return array


def _as_numbers(value: object, dtype: np.dtype[Any]) -> Array | None:
    try:
        given = np.asarray(value)
    except ValueError:
        return None
    if dtype.kind in "fc":
        fits = given.dtype.kind in "biuf" + dtype.kind
    else:
        fits = given.dtype.kind in "biu" and out_of_range(given, dtype) is None
    try:
        with np.errstate(over="raise"):
            return given.astype(dtype) if fits or not given.size else None
    except FloatingPointError:
        return None


def _as_texts(value: object, dtype: type[bytes] | type[str]) -> Array | None:
    given = np.array(value, object)
    if not all(isinstance(item, bytes | str) for item in given.flat):
        return None
    return object_array([_as_text_type(item, dtype) for item in given.flat]).reshape(given.shape)


def _as_text_type(item: bytes | str, dtype: type[bytes] | type[str]) -> bytes | str:
    try:
        if dtype is bytes:
            return item.encode() if isinstance(item, str) else bytes(item)
        return item.decode() if isinstance(item, bytes) else str(item)
    except UnicodeError:
        raise SchemaError(f"{item!r} is not UTF-8 text.") from None
