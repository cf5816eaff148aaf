"""The dtypes that a feature may ask for, the kind of list that stores each, and casts to them.

`to_dtype` normalizes what a user gives into a `DType`, and the other functions take only that.
A cast of a default value raises `SchemaError` if a number does not fit or a type does not match.
"""

from __future__ import annotations

from contextlib import suppress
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


def int_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def out_of_range(values: Array, dtype: np.dtype[Any]) -> int | None:
    """The flat position of the first integer that `dtype` cannot hold, if there is one."""
    low, high = int_range(dtype)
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
    # Ragged lists and bad UTF-8 raise a ValueError.
    with suppress(ValueError, FloatingPointError), np.errstate(over="raise"):
        given = np.array(value, None if isinstance(dtype, np.dtype) else object)
        if not isinstance(dtype, np.dtype):
            if all(isinstance(item, bytes | str) for item in given.flat):
                encoded = [it.encode() if isinstance(it, str) else bytes(it) for it in given.flat]
                items: list[Any] = encoded if dtype is bytes else [it.decode() for it in encoded]
                return object_array(items).reshape(given.shape)
        elif not given.size or (
            given.dtype.kind in "biuf" + dtype.kind
            if dtype.kind in "fc"
            else given.dtype.kind in "biu" and out_of_range(given, dtype) is None
        ):
            return given.astype(dtype)
    raise SchemaError(f"{value!r} is not a value of dtype {dtype_name(dtype)}.")
