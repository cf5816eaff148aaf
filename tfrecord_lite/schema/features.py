"""The features that a schema is made of. Each checks its arguments and is otherwise plain data."""

from __future__ import annotations

import dataclasses
import inspect
import math
import operator
from collections.abc import Iterable
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import numpy as np

from ..errors import SchemaError
from .dtypes import Array, DType, dtype_name, to_default, to_dtype, to_list_dtype

Shape = tuple[int, ...]
_Described = TypeVar("_Described", bound="Described")
_IMAGE_MODES = ("L", "LA", "RGB", "RGBA", "CMYK", "YCbCr", "HSV", "P", "F")
_DEFAULT_QUALITY = 95


class Described:
    """An immutable object that is defined by its constructor's arguments.

    A subclass checks each argument, and stores it in the attribute of the same name. The `repr` is
    source code that rebuilds the object, and decides equality. A schema's JSON has those arguments.
    """

    # The prefix of the class's name in `repr`, such as "RaggedFeature." for a partition.
    _owner = ""
    _defaults: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        parameters = inspect.signature(cls).parameters
        cls._defaults = {name: each.default for name, each in parameters.items()}
        # A pickle from before an argument was added lacks it, and finds the default in the class.
        for name, default in cls._defaults.items():
            if default is not inspect.Parameter.empty:
                setattr(cls, name, default)
        # Users change one argument with `dataclasses.replace`.
        cls.__annotations__ = dict.fromkeys(parameters, Any)
        dataclasses.dataclass(init=False, repr=False, eq=False)(cls)

    def _arguments(self) -> dict[str, Any]:
        """Plain values by parameter name. Those left at their defaults are omitted."""
        plain = {name: _plain(getattr(self, name)) for name in self._defaults}
        return {name: value for name, value in plain.items() if value != self._defaults[name]}

    def _replace(self: _Described, **changes: Any) -> _Described:
        return type(self)(**{name: getattr(self, name) for name in self._defaults} | changes)

    @cached_property
    def _source(self) -> str:
        parts = []
        for name, value in self._arguments().items():
            is_required = self._defaults[name] is inspect.Parameter.empty
            parts.append(_to_source(value) if is_required else f"{name}={_to_source(value)}")
        return f"{self._owner}{type(self).__name__}({', '.join(parts)})"

    def __repr__(self) -> str:
        return self._source

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self):
            raise AttributeError(f"a {type(self).__name__} cannot be changed: make a new one")
        super().__setattr__(name, value)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and repr(other) == repr(self)

    def __hash__(self) -> int:
        return hash(repr(self))


def _plain(value: Any) -> Any:
    """An argument as built-in Python values: a dtype as its name, and an array as lists."""
    if isinstance(value, np.dtype | type):
        return dtype_name(value)
    if isinstance(value, np.ndarray | np.generic):
        # Cast floats to float64 first. `tolist` leaves a long double as a NumPy scalar, which
        # neither JSON nor source code can represent.
        return (value.astype(np.float64) if value.dtype.kind == "f" else value).tolist()
    return list(value) if isinstance(value, tuple) and value else value


def _to_source(value: Any) -> str:
    """Python source for a plain value. `repr` would leave a bare `nan`."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_to_source, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    return repr(value)


def _dimensions(shape: Any) -> list[Any]:
    is_sequence = isinstance(shape, Iterable) and not isinstance(shape, str | bytes)
    return list(shape) if is_sequence else [shape]


def _size(dimension: Any, shape: Any, least: int = 0, advice: str = "") -> int:
    try:
        if operator.index(dimension) >= least:
            return operator.index(dimension)
    except TypeError:
        pass
    raise SchemaError(f"the shape {shape!r} has a dimension of {dimension!r}.{advice}")


def _known_shape(shape: Any) -> Shape:
    advice = (
        " Give a list of sizes, [] for one value. If the length varies, use a RaggedFeature or a"
        " FixedLenSequenceFeature."
    )
    sizes = tuple(_size(dimension, shape, 0, advice) for dimension in _dimensions(shape))
    if math.prod(filter(None, sizes)) >= 2**63:
        raise SchemaError(f"the shape {shape!r} has more elements than an array can.")
    return sizes


def _default(value: Any, dtype: DType, shape: Shape) -> Array | None:
    """A `default_value` as an array of this shape, or of none if it is a single value."""
    if value is None:
        return None
    default = to_default(value, dtype)
    if default.size not in (1, math.prod(shape)):
        other = f", or one for each element of the shape {list(shape)}" if shape else ""
        raise SchemaError(f"this default_value is a single value{other}, not {default.size}.")
    return default.reshape(() if default.size == 1 else shape)


def _open_shape(shape: Any) -> Shape:
    return tuple(-1 if size is None else _size(size, shape, -1) for size in _dimensions(shape))


def _one_of(what: str, value: Any, *choices: str | None) -> Any:
    if not isinstance(value, str | None) or value not in choices:
        raise SchemaError(f"{what} is one of {list(choices)}, not {value!r}.")
    return value


def _dtype_among(what: str, dtype: Any, *names: str) -> np.dtype[Any]:
    return np.dtype(_one_of(what, dtype_name(to_dtype(dtype)), *names))


def _key(key: Any) -> str:
    if not isinstance(key, str):
        raise SchemaError(f"a key is a str, not {key!r}.")
    return key


class Feature(Described):
    """What one column of a batch is made from."""


class FixedLenFeature(Feature):
    """A list of a known size, which is read as an array `[N, *shape]`.

    Args:
        shape: The sizes of one record's value, or `[]` for a single value.
        dtype: A NumPy number type, "string" for bytes, or `str` for UTF-8 text. Records store
            int64, float32 and bytes, and a value that does not fit the dtype is an error.
        default_value: Stands in where the key is absent or has no kind. It is one value, or one for
            each element. Without it, such a record is an error.

    Example:
        >>> tfr.load("train.tfrecord", {"scores": tfr.FixedLenFeature([2], "float32")})["scores"][3]
        array([3. , 0.5], dtype=float32)
    """

    def __init__(self, shape: Iterable[int], dtype: Any, default_value: Any = None) -> None:
        self.shape, self.dtype = _known_shape(shape), to_list_dtype(dtype)
        self.default_value = _default(default_value, self.dtype, self.shape)


class VarLenFeature(Feature):
    """A list of any length, which is read as a `Sparse`. `RaggedFeature` is usually handier.

    The writer takes a list, or a `Sparse` with no gaps.

    Args:
        dtype: As for `FixedLenFeature`.
    """

    def __init__(self, dtype: Any) -> None:
        self.dtype = to_list_dtype(dtype)


class FixedLenSequenceFeature(Feature):
    """Any number of steps of a known shape, which are read as an array `[N, T, *shape]`.

    Each batch is padded to its longest record, and has the true lengths under "name:length".
    `write_batch` removes that padding again, if the writer has this feature.

    Args:
        shape: The sizes of one step.
        dtype: As for `FixedLenFeature`.
        allow_missing: An absent key has no steps, and is not an error.
        default_value: The one value to pad with. The default is zero, or an empty string.
    """

    def __init__(
        self,
        shape: Iterable[int],
        dtype: Any,
        allow_missing: bool = False,
        default_value: Any = None,
    ) -> None:
        self.shape, self.dtype = _known_shape(shape), to_list_dtype(dtype)
        self.allow_missing = bool(allow_missing)
        self.default_value = _default(default_value, self.dtype, ())


class Partition(Described):
    """How a RaggedFeature's values divide into rows."""

    _owner = "RaggedFeature."


class KeyedPartition(Partition):
    """A division that each record stores as an int list under `key`."""

    def __init__(self, key: str) -> None:
        self.key = _key(key)


class RowLengths(KeyedPartition):
    """`key` holds the length of each row."""


class RowSplits(KeyedPartition):
    """`key` holds where each row starts, and then where the last one ends."""


class RowStarts(KeyedPartition):
    """`key` holds where each row starts."""


class RowLimits(KeyedPartition):
    """`key` holds where each row ends."""


class ValueRowIds(KeyedPartition):
    """`key` holds the row of each value, in ascending order."""


class UniformRowLength(Partition):
    """Every row has `length` values."""

    def __init__(self, length: int) -> None:
        self.length = _size(length, [length], least=1)


class RaggedFeature(Feature):
    """A list of any length, which is read as a `Ragged`. An absent key is an empty list.

    Args:
        dtype: As for `FixedLenFeature`.
        value_key: The key to read, if it is not the column's name.
        partitions: Each adds a dimension, from the outside in. `RaggedFeature.RowLengths(key)`,
            `RowSplits`, `RowStarts`, `RowLimits` and `ValueRowIds` name an int list of the record,
            and `UniformRowLength(n)` stores nothing. The writer takes lists that are nested once
            more for each, and writes their keys too.
        row_splits_dtype: "int32" or "int64".
        validate: Accepted as in TensorFlow. Partitions are always checked against their values.
        ignore_empty_kind: Accept an empty list of another kind than `dtype`, which is otherwise an
            error, as in TensorFlow. `infer_schema` sets it where it finds one.
        element: An `ImageFeature`, `RawFeature` or `TensorFeature` that decodes each bytes value
            under the partitions.

    Example:
        >>> tfr.load("train.tfrecord", {"tokens": tfr.RaggedFeature("int64")})["tokens"][2]
        array([0, 1, 2])
    """

    RowLengths: ClassVar = RowLengths
    RowSplits: ClassVar = RowSplits
    RowStarts: ClassVar = RowStarts
    RowLimits: ClassVar = RowLimits
    ValueRowIds: ClassVar = ValueRowIds
    UniformRowLength: ClassVar = UniformRowLength

    def __init__(
        self,
        dtype: Any,
        value_key: str | None = None,
        partitions: Iterable[Partition] = (),
        row_splits_dtype: Any = "int32",
        validate: bool = False,
        *,
        ignore_empty_kind: bool = False,
        element: BlobFeature | None = None,
    ) -> None:
        self.ignore_empty_kind = bool(ignore_empty_kind)
        self.dtype, self.validate = to_list_dtype(dtype), bool(validate)
        self.value_key = None if value_key is None else _key(value_key)
        self.partitions: tuple[Partition, ...] = tuple(_dimensions(partitions))
        if not all(isinstance(partition, Partition) for partition in self.partitions):
            raise SchemaError(
                f"partitions are RaggedFeature.RowLengths and its siblings, not {partitions!r}."
            )
        self.row_splits_dtype = _dtype_among("row_splits_dtype", row_splits_dtype, "int32", "int64")
        self.element = element
        if element is not None:
            self._check_element()

    def _check_element(self) -> None:
        shape = getattr(self.element, "shape", None) or ()
        has_shape_keys = any(isinstance(size, str) for size in shape)
        if not isinstance(self.element, BlobFeature) or self.element.sequence or has_shape_keys:
            raise SchemaError(
                "an element is an ImageFeature, RawFeature or TensorFeature of one value, whose "
                f"shape names no key, not {self.element!r}."
            )
        is_keyed = [isinstance(partition, KeyedPartition) for partition in self.partitions]
        if self.dtype is not bytes or not (is_keyed and all(is_keyed)):
            raise SchemaError(
                "an element needs the dtype 'string' and partitions that each have a key. For a "
                "flat list, use the element by itself, with sequence=True."
            )


class SparseFeature(Feature):
    """A `Sparse` of shape `[N, *size]`, from a list of values and one int list per dimension.

    Args:
        index_key: The key of the indices, or one key for each dimension.
        value_key: The key of the values.
        dtype: As for `FixedLenFeature`.
        size: The size of each dimension.
        already_sorted: Leave each record's indices in their stored order.
    """

    def __init__(
        self,
        index_key: str | Iterable[str],
        value_key: str,
        dtype: Any,
        size: int | Iterable[int],
        already_sorted: bool = False,
    ) -> None:
        self.index_key = tuple(map(_key, _dimensions(index_key)))
        self.value_key, self.dtype = _key(value_key), to_list_dtype(dtype)
        self.size = tuple(_size(dimension, size) for dimension in _dimensions(size))
        self.already_sorted = bool(already_sorted)
        if len(self.size) != len(self.index_key) or not self.size:
            raise SchemaError(f"size {size!r} needs one dimension for each of {index_key!r}.")


class BlobFeature(Feature):
    """The base of the features whose bytes values each hold an array. See `codec.arrays`."""

    sequence: bool


class RawFeature(BlobFeature):
    """The memory of an array in C order, as `tf.io.decode_raw` reads it.

    This keeps any dtype exactly, float64 included. With a fixed shape the column is an array
    `[N, *shape]`, and otherwise an object array of arrays. The writer takes an array or its bytes:
    floats may round to the dtype, and any other change of value is an error. A whole file, such as
    a WAV, is not raw data: read it as bytes, and decode it in a transform.

    Args:
        shape: Each dimension is a size, -1 to follow from the number of bytes, or the name of an
            int feature, as in `["height", "width", 3]`. A name alone is an int list that holds the
            whole shape. The writer stores such keys from the array, or checks those that it gets.
        dtype: A NumPy number type or bool. ">u2" is stored big-endian, and read in native order.
        sequence: The key holds any number of arrays, and the column is a `Ragged`.
        compression: "zlib" if each value is deflated.

    Example:
        >>> schema = {"time": tfr.RawFeature([], "float64")}
        >>> record = tfr.encode_example({"time": 1700000000.25}, schema)
        >>> tfr.parse_example([record], schema)["time"].tolist()
        [1700000000.25]
    """

    def __init__(
        self,
        shape: Iterable[int | str] | str,
        dtype: Any,
        *,
        sequence: bool = False,
        compression: str | None = None,
    ) -> None:
        if isinstance(shape, str):
            self.shape: tuple[int | str, ...] | str = shape
        else:
            advice = " Each is a size, -1 if it varies, or the name of an int feature."
            self.shape = tuple(
                dimension if isinstance(dimension, str) else _size(dimension, shape, -1, advice)
                for dimension in _dimensions(shape)
            )
            if self.shape.count(-1) > 1:
                raise SchemaError(f"the shape {shape!r} has more than one dimension of -1.")
        number_dtype = to_dtype(dtype)
        if not isinstance(number_dtype, np.dtype):
            raise SchemaError("a RawFeature holds numbers. For bytes, use a FixedLenFeature.")
        self.dtype, self.sequence = number_dtype, bool(sequence)
        self.compression: str | None = _one_of("compression", compression, None, "zlib")


class TensorFeature(BlobFeature):
    """A serialized TensorProto, as `tf.io.serialize_tensor` writes it.

    With a `dtype` and a fixed `shape` the column is an array `[N, *shape]`, and otherwise an object
    array of arrays. The writer takes an array, or under a number dtype also a serialized tensor.

    Args:
        dtype: What each tensor must have. It is checked, and never cast to.
        shape: The same for the shape, with -1 for a dimension that varies.
        sequence: The key holds any number of tensors, and the column is a `Ragged`.
    """

    def __init__(
        self,
        dtype: Any = None,
        shape: Iterable[int | None] | None = None,
        *,
        sequence: bool = False,
    ) -> None:
        self.dtype = None if dtype is None else to_dtype(dtype)
        self.shape = None if shape is None else _open_shape(shape)
        self.sequence = bool(sequence)


class ImageFeature(BlobFeature):
    """A JPEG, PNG, GIF, BMP or WebP file, as pixels `[H, W, C]`, also when it is grey.

    EXIF rotation is not applied, and of an animation the first frame is read. An image with more
    pixels than `PIL.Image.MAX_IMAGE_PIXELS` counts as corrupt. The writer stores bytes as they are,
    and encodes an array or a Pillow image at its own size.

    Args:
        mode: Pillow's name for the channels, such as "L", "RGB" or "RGBA". None keeps the image's
            own, or with a `size` means RGB. "P" gives palette indices, and "F" gives the float32
            that TFDS stores in the four bytes of each RGBA pixel.
        size: The (height, width) to resize to, which makes the column an array `[N, H, W, C]`.
            Without it the column is an object array of arrays.
        dtype: "uint8", "uint16" or "float32". White is 255, 65535 or 1.
        sequence: The key holds any number of images, and the column is a `Ragged`.
        resample: "bilinear", "bicubic", or "nearest" for masks. None means bilinear, but nearest
            for palette images. Blending a mask invents classes, so with None it is an error if a
            key's first images have one channel and few levels.
        crop: "center" keeps the aspect ratio and cuts out the middle. None stretches.
        draft: Decode a JPEG at 1/2, 1/4 or 1/8 scale where that still covers `size`. This is
            much faster for large photos, and changes the pixels slightly.
        backend: "pillow" antialiases when it shrinks. "opencv" does not, like TensorFlow's
            default, is faster, and reads and writes 16-bit colour. It needs the `opencv` extra, and
            turns off OpenCV's threads in this process, since they hang in forked workers.
        format: How the writer stores pixels. "png" keeps them exactly. "jpeg" is several times
            smaller for camera frames, and holds 8 bits and no alpha. Any format is read.
        quality: Of a JPEG, from 1 to 100.

    Raises:
        SchemaError: If an argument is not one of its choices, or does not go with another.

    Example:
        >>> schema = {"photo": tfr.ImageFeature("RGB", (8, 8), crop="center")}
        >>> record = tfr.encode_example({"photo": np.zeros((20, 30, 3), np.uint8)}, schema)
        >>> tfr.parse_example([record], schema)["photo"].shape
        (1, 8, 8, 3)
    """

    def __init__(
        self,
        mode: str | None = None,
        size: Iterable[int] | None = None,
        *,
        dtype: Any = "uint8",
        sequence: bool = False,
        resample: str | None = None,
        crop: str | None = None,
        draft: bool = False,
        backend: str = "pillow",
        format: str = "png",
        quality: int = _DEFAULT_QUALITY,
    ) -> None:
        self.mode = _one_of("an image's mode", mode, None, *_IMAGE_MODES)
        self.size = None if size is None else tuple(_size(n, size, 1) for n in _dimensions(size))
        self.dtype = _dtype_among("an image's dtype", dtype, "uint8", "uint16", "float32")
        self.sequence, self.draft = bool(sequence), bool(draft)
        self.resample = _one_of("resample", resample, None, "bilinear", "bicubic", "nearest")
        self.crop = _one_of("an image's crop", crop, None, "center")
        self.backend = _one_of("an image's backend", backend, "pillow", "opencv")
        self.format = _one_of("an image's format", format, "png", "jpeg")
        if self.size is not None and len(self.size) != 2:
            raise SchemaError(f"an image's size is (height, width), not {size!r}.")
        if mode == "F" and self.dtype != np.float32:
            raise SchemaError(f"an image of mode 'F' needs dtype='float32', not {self.dtype}.")
        if crop and size is None:
            raise SchemaError("an image's crop needs a size to crop to.")
        if not (isinstance(quality, int | np.integer) and 1 <= quality <= 100):
            raise SchemaError(f"an image's quality is an int from 1 to 100, not {quality!r}.")
        if format == "png" and quality != _DEFAULT_QUALITY:
            raise SchemaError("an image's quality needs format='jpeg'. A PNG keeps every pixel.")
        if format == "jpeg" and mode in ("P", "F"):
            raise SchemaError(f"a JPEG would garble the values of the mode {mode!r}. Use a PNG.")
        self.quality = int(quality)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 0.1 had no `format`, and stored "bilinear" where no `resample` was given.
        if "format" not in state and state.get("resample") == "bilinear":
            state = state | {"resample": None}
        vars(self).update(state)


def decoded_mode(feature: ImageFeature) -> str | None:
    """None if each image keeps its own mode. Images of one size must share one, to be stacked."""
    return feature.mode or ("RGB" if feature.size else None)
