"""Serialized TensorProtos, as `tf.io.serialize_tensor` and `tf.make_tensor_proto` write them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import ArrayLike

from ...errors import CorruptRecordError, SchemaError, TFRecordError, naming
from ...limits import MAX_DIMENSIONS, MAX_RECORD_BYTES, check_expansion
from ...proto.tensor_pb2 import TensorProto
from ...schema.dtypes import Array, array_dtype, dtype_name, object_array
from ...schema.features import TensorFeature
from ..encode.values import exact_cast, given_bytes, to_array, to_flat
from ..wire.fields import NonCanonicalError
from ..wire.spans import Bytes, Spans, pack, to_bytes
from ..wire.varints import decode_runs
from . import BlobCodec, Shapes, fits_shape

_STRING, _BFLOAT16 = 7, 14
# By TensorFlow's DataType number: the dtype of the stored values, and the list that may hold them.
_TYPES = {
    1: ("float32", "float_val"),
    2: ("float64", "double_val"),
    3: ("int32", "int_val"),
    4: ("uint8", "int_val"),
    5: ("int16", "int_val"),
    6: ("int8", "int_val"),
    _STRING: ("object", "string_val"),
    8: ("complex64", "scomplex_val"),
    9: ("int64", "int64_val"),
    10: ("bool", "bool_val"),
    17: ("uint16", "int_val"),
    18: ("complex128", "dcomplex_val"),
    19: ("float16", "half_val"),
    22: ("uint32", "uint32_val"),
    23: ("uint64", "uint64_val"),
    # NumPy has neither bfloat16, which is read as float32, nor the quantized integers.
    _BFLOAT16: ("uint16", "half_val"),
    11: ("int8", "int_val"),
    12: ("uint8", "int_val"),
    13: ("int32", "int_val"),
    15: ("int16", "int_val"),
    16: ("uint16", "int_val"),
}
# An array is written under the first number that has its dtype.
_NUMBERS = {name: number for number, (name, _) in reversed(_TYPES.items())}


class TensorCodec(BlobCodec[TensorFeature]):
    def __init__(self, key: str, feature: TensorFeature) -> None:
        super().__init__(key, feature)
        if feature.dtype is not None and feature.shape is not None and -1 not in feature.shape:
            self.layout = feature.shape, array_dtype(feature.dtype).newbyteorder("=")

    def encode(self, value: Any) -> bytes:
        dtype = self.feature.dtype
        if not isinstance(dtype, np.dtype):
            array = to_array(value)
            if dtype is not None and array.size and not isinstance(array.flat[0], bytes | str):
                raise SchemaError(f"is a tensor of strings, not of {array.dtype}.")
            if dtype is not None:
                to_flat(array := array.astype(object), dtype)  # Raises for bad UTF-8 under `str`.
        elif (serialized := given_bytes(value)) is None:
            array = exact_cast(value, dtype)
        else:
            try:
                self._as_declared(_parse(serialized, len(serialized), 0))
            except CorruptRecordError as error:
                raise SchemaError(error.args[0]) from None
            return serialized
        self._require_shape(array)
        return _serialized(array)

    def _arrays(self, buffer: Bytes, values: Spans, shapes: Shapes) -> Iterator[Array]:
        tensors = to_bytes(buffer, values).tolist()
        stored_bytes, total = sum(map(len, tensors)), 0
        for data in tensors:
            yield (array := self._as_declared(_parse(data, stored_bytes, total)))
            total += array.nbytes

    def _as_declared(self, array: Array) -> Array:
        self._require_shape(array)
        dtype = self.feature.dtype
        if dtype is not None and array_dtype(dtype).newbyteorder("=") != array.dtype:
            found = dtype_name(bytes if array.dtype == object else array.dtype)
            raise SchemaError(f"is a tensor of {found}, not of {dtype_name(dtype)}.")
        if dtype is not str:
            return array
        try:
            return object_array([item.decode() for item in array.flat]).reshape(array.shape)
        except UnicodeDecodeError:
            raise SchemaError("is a tensor that is not UTF-8. Use the dtype 'string'.") from None

    def _require_shape(self, array: Array) -> None:
        if not fits_shape(array.shape, shape := self.feature.shape):
            raise SchemaError(
                f"has the shape {list(array.shape)}, not {list(shape or ())}. A dimension that "
                "varies is written -1."
            )

    def decoded_bytes(self, buffer: Bytes, values: Spans, shapes: Shapes) -> ArrayLike:
        return list(map(_decoded_bytes, to_bytes(buffer, values).tolist()))


def parse_tensor(data: bytes) -> Array:
    """Parse a serialized TensorProto, as `tf.io.parse_tensor` does.

    Args:
        data: The bytes from `serialize_tensor`, `tf.io.serialize_tensor` or `tf.make_tensor_proto`.

    Returns:
        An array of the tensor's shape and dtype. Strings come as an object array of bytes, and
        bfloat16 as float32.

    Raises:
        CorruptRecordError: If the bytes are not a valid TensorProto.
        SchemaError: If NumPy cannot hold the tensor's dtype or number of dimensions.
        TFRecordError: If the declared shape is implausibly large for so few bytes.

    Example:
        >>> tfr.parse_tensor(tfr.serialize_tensor(np.eye(2, dtype="int32")))
        array([[1, 0],
               [0, 1]], dtype=int32)
    """
    data = memoryview(data).tobytes()
    try:
        return _parse(data, len(data), 0)
    except TFRecordError as error:
        raise type(error)("the value " + error.args[0]) from error.__cause__


def serialize_tensor(array: Any) -> bytes:
    """Serialize an array as a TensorProto, as `tf.io.serialize_tensor` does.

    Args:
        array: Numbers, bytes or text, in anything that `np.asarray` takes. Text becomes UTF-8.

    Returns:
        Bytes that `parse_tensor`, a `TensorFeature` and `tf.io.parse_tensor` read.

    Raises:
        SchemaError: If the rows differ in length, TensorFlow has no such dtype, or the array
            takes 2 GiB or more.

    Example:
        >>> tfr.parse_tensor(tfr.serialize_tensor(["a", "bc"]))
        array([b'a', b'bc'], dtype=object)
    """
    with naming("array"):
        return _serialized(to_array(array))


def _serialized(array: Array) -> bytes:
    if array.dtype.name not in _NUMBERS:
        raise SchemaError(f"holds {array.dtype}, which a tensor cannot.")
    if array.nbytes > MAX_RECORD_BYTES:
        raise SchemaError(f"has {array.nbytes:,} bytes, and a tensor takes less than 2 GiB.")
    tensor = TensorProto(dtype=_NUMBERS[array.dtype.name])
    tensor.tensor_shape.SetInParent()
    for size in array.shape:
        tensor.tensor_shape.dim.add(size=size)
    if array.dtype != object:
        tensor.tensor_content = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    elif all(isinstance(item, bytes | str) for item in array.flat):
        tensor.string_val.extend(to_flat(array, bytes)[1])
    else:
        raise SchemaError("is no tensor, which holds numbers of one NumPy dtype, or strings.")
    return tensor.SerializeToString()


def _decoded_bytes(data: bytes) -> int:
    """The size of a tensor's array. A short list of values can fill any shape."""
    with suppress(DecodeError, RecursionError, KeyError):  # Decoding reports what is wrong.
        tensor = TensorProto.FromString(data)
        count = math.prod(each.size for each in tensor.tensor_shape.dim[:MAX_DIMENSIONS])
        return min(abs(count), 2**62) * np.dtype(_TYPES[tensor.dtype][0]).itemsize
    return len(data)


def _parse(data: bytes, stored_bytes: int, decoded_bytes: int) -> Array:
    """The sizes are those of a whole block, and of what has been decoded of it."""
    try:
        tensor = TensorProto.FromString(data)
    except (DecodeError, RecursionError) as error:
        raise CorruptRecordError("does not parse as a serialized tensor.") from error
    if tensor.dtype not in _TYPES:
        raise SchemaError(f"is no tensor of plain values: its dtype is number {tensor.dtype}.")
    shape = [dimension.size for dimension in tensor.tensor_shape.dim]
    if len(shape) > MAX_DIMENSIONS:
        raise SchemaError(f"has {len(shape)} dimensions, past the limit of {MAX_DIMENSIONS}.")
    if tensor.tensor_shape.unknown_rank or min(shape, default=0) < 0:
        raise CorruptRecordError(f"has the shape {shape}, which is not fully known.")
    name, field = _TYPES[tensor.dtype]
    dtype, count = np.dtype(name), math.prod(shape)
    size = count * (4 if tensor.dtype == _BFLOAT16 else dtype.itemsize)
    if math.prod(filter(None, shape)) * dtype.itemsize >= 2**62:
        size = 2**62  # NumPy cannot index such a shape even if it is empty.
    if (content := tensor.tensor_content) and size < 2**62:
        values = _from_content(content, dtype, count)
    else:
        what, advice = "declares a shape that", "It is probably not a tensor."
        check_expansion(decoded_bytes + size, stored_bytes, what, advice)
        values = _from_list(getattr(tensor, field)[:], dtype, count)
    if tensor.dtype == _BFLOAT16:
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return values.reshape(shape)


def _from_content(content: bytes, dtype: np.dtype[Any], count: int) -> Array:
    if dtype.kind == "O":
        return _strings_from_content(content, count)
    if len(content) != count * dtype.itemsize:
        raise CorruptRecordError(
            f"declares {count:,} values of {dtype}, but holds {len(content):,} bytes."
        )
    stored = np.uint8 if dtype.kind == "b" else dtype.newbyteorder("<")
    return np.frombuffer(content, stored).astype(dtype)


def _strings_from_content(content: bytes, count: int) -> Array:
    """All the lengths come first, as varints, and then all the strings."""
    buffer, _ = pack([content])
    ends = (buffer[: len(content)] < 128).nonzero()[0][: min(count, len(content))] + 1
    if count and len(ends) == count:
        with suppress(NonCanonicalError):
            lengths, _ = decode_runs(buffer, Spans(np.zeros(1, np.int64), ends[-1:]))
            if 0 <= lengths.min() <= lengths.max() <= len(content) == ends[-1] + lengths.sum():
                return to_bytes(buffer, Spans(ends[-1] + lengths.cumsum() - lengths, lengths))
    raise CorruptRecordError(f"declares {count:,} strings, which its bytes do not make.")


def _from_list(items: list[Any], dtype: np.dtype[Any], count: int) -> Array:
    """A list that is too short repeats its last value, and an empty one stands for zeros."""
    if dtype.kind == "O":
        listed = object_array(items or [b""][:count])
    elif dtype.kind == "c":
        if len(items) % 2:
            raise CorruptRecordError("lists half of a complex number.")
        listed = np.array(items, f"f{dtype.itemsize // 2}").view(dtype)
    elif dtype == np.float16:
        listed = np.array(items, np.int64).astype(np.uint16).view(dtype)
    else:
        listed = np.array(items, np.int64 if dtype.itemsize < 4 else dtype).astype(dtype)
    if len(listed) > count:
        raise CorruptRecordError(f"declares {count:,} values, but lists {len(listed):,}.")
    values = np.repeat(listed[-1:], count) if len(listed) else np.zeros(count, dtype)
    values[: len(listed)] = listed
    return values
