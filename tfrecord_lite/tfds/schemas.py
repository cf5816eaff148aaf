"""Between the leaves of a TFDS description and a `Schema` that reads the same values.

`schema_from_tfds` and `schema_of` go one way, and `leaves_of` the other. TFDS has one way to store
each of its features, so one of ours that is stored otherwise is refused, with the one to use.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any, Literal, NoReturn

import numpy as np

from ..errors import SchemaError, TFRecordError, quoted, warn
from ..inference.schemas import find_keys
from ..reading.options import Settings
from ..schema.dtypes import dtype_name
from ..schema.features import (
    Feature,
    FixedLenFeature,
    FixedLenSequenceFeature,
    ImageFeature,
    RaggedFeature,
    RawFeature,
    RowLengths,
    UniformRowLength,
    VarLenFeature,
)
from ..schema.schema import Schema
from ..storage.files import Location
from .description import CHANNELS, MALFORMED, STEPS, Leaf, features_file, lowest, nest, read_leaves

_MODES = {channels: mode for mode, channels in CHANNELS.items()}
# What a feature of unknown kind stores is looked up in this many records. TFDS writes every key to
# every record, and an episode may take tens of megabytes, so a few are enough.
_SAMPLE_RECORDS = 4


def schema_from_tfds(
    folder: Location,
    *,
    decode_images: bool | Literal["all"] = True,
    decode_text: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Schema:
    """Return the schema that a TensorFlow Datasets folder describes, with flat `a/b` keys.

    A sequence, such as the steps of an RLDS episode, becomes a `Ragged`. A feature that cannot be
    decoded, such as one of a custom class, is read as it is stored, and named in a warning.

    Args:
        folder: The path or URL of the folder that holds `features.json`, or of that file.
        decode_images: Decode images to pixels. If false, they stay encoded bytes. "all" also
            decodes float32 images, and images and encoded tensors in nested sequences.
        decode_text: Decode text to `str`. If false, it stays bytes, which need not be UTF-8.
        storage_options: Passed to fsspec for a URL.

    Returns:
        A schema for the records in that folder.

    Raises:
        FileNotFoundError: If there is no `features.json`.
        SchemaError: If the file is not a TFDS description, or none of its features can be read.

    Example:
        >>> import json, pathlib
        >>> features = {"featuresDict": {"features": {"label": {"classLabel": {}}}}}
        >>> _ = pathlib.Path("features.json").write_text(json.dumps(features))
        >>> tfr.load("train.tfrecord", tfr.schema_from_tfds("."))["label"][:3].tolist()
        [0, 1, 2]
    """
    if isinstance(decode_images, str) and decode_images != "all":
        raise ValueError(f"decode_images is True, False or 'all', not {decode_images!r}")
    file = features_file(folder, storage_options)
    translator = _Translator(bool(decode_images), decode_images == "all", decode_text)
    features = dict(entry for leaf in read_leaves(file) for entry in translator.entries(leaf))
    stored = _stored_lists(file.location, storage_options) if translator.unknown else {}
    for leaf in translator.unknown:
        own = {key: each for key, each in stored.items() if _belongs_to(key, leaf)}
        features = own | features
        outcome = "is read as it is stored" if own else "is left out, as no record shows its type"
        translator.notes.append(f"{quoted(leaf.key)} {leaf.problem}, so it {outcome}.")
    if translator.unknown and not features:
        raise SchemaError(" ".join(translator.notes), path=file.name)
    if translator.notes:
        warn(f"{file.name}: {' '.join(translator.notes)}")
    return Schema(features)


def schema_of(leaves: list[Leaf], decodes_images: bool = True) -> Schema:
    """The schema that decodes all that it can of these leaves."""
    translator = _Translator(decodes_images, decodes_all=True, decodes_text=True)
    return Schema(dict(entry for leaf in leaves for entry in translator.entries(leaf)))


def _belongs_to(key: str, leaf: Leaf) -> bool:
    return not leaf.path or key == leaf.key or key.startswith(leaf.key + "/")


def _stored_lists(description: str, storage_options: Any) -> dict[str, Feature]:
    """A list of any length for each key of the first records beside the description."""
    with suppress(OSError, TFRecordError):
        settings = Settings(split="all", storage_options=storage_options)
        files = settings.files(os.path.dirname(description) or os.curdir)
        inferred: Any = find_keys(files, settings.framing, None, _SAMPLE_RECORDS).schema().features
        return {key: RaggedFeature(feature.dtype) for key, feature in inferred.items()}
    return {}


@dataclass
class _Translator:
    """Collects the leaves that it has no feature for, and notes on those it leaves undecoded."""

    decodes_images: bool
    decodes_all: bool
    decodes_text: bool
    unknown: list[Leaf] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def entries(self, leaf: Leaf) -> list[tuple[str, Feature]]:
        if leaf.kind != "unknown":
            try:
                return list(self._translate(leaf))
            except MALFORMED as error:  # A feature refuses an argument with a ValueError.
                leaf = replace(leaf, problem=f"has no counterpart ({str(error).rstrip('.')})")
        self.unknown.append(leaf)
        return []

    def _translate(self, leaf: Leaf) -> Iterator[tuple[str, Feature]]:
        if leaf.kind == "text":
            yield leaf.key, _plain_list(leaf, str if self.decodes_text else bytes)
        elif leaf.kind == "image":
            yield leaf.key, self._image(leaf)
        elif leaf.stores_shape:
            shape, value = leaf.child("shape", shape=(len(leaf.shape),)), leaf.child("value")
            yield shape.key, _plain_list(shape, "int64")
            yield value.key, self._encoded(replace(leaf, path=value.path), shape.key)
        elif leaf.encoding != "none":
            yield leaf.key, self._encoded(leaf, leaf.shape)
        else:
            yield leaf.key, self._tensor(leaf)

    def _tensor(self, leaf: Leaf) -> Feature:
        dtype = {"bfloat16": "float32", "str_": "string"}.get(leaf.dtype, leaf.dtype)
        if 0 in leaf.shape and not _is_fixed(leaf):
            self._note(leaf, "has a dimension of 0")
            return RaggedFeature(dtype, leaf.values_key if len(leaf.lengths) > 1 else None)
        return _plain_list(leaf, dtype)

    def _encoded(self, leaf: Leaf, shape: tuple[int, ...] | str) -> Feature:
        if leaf.dtype == "bfloat16" or leaf.is_optional or (leaf.stores_shape and leaf.lengths):
            if self.decodes_all:
                self._note(leaf, "is an encoded tensor that a RawFeature cannot describe")
            return _undecoded(leaf)
        if len(leaf.lengths) > 1 and not self.decodes_all:
            return _undecoded(leaf)
        compression = "zlib" if leaf.encoding == "zlib" else None
        return _blobs(leaf, RawFeature(shape, leaf.dtype, compression=compression))

    def _image(self, leaf: Leaf) -> Feature:
        needs_all = len(leaf.lengths) > 1 or leaf.dtype == "float32"
        if not self.decodes_images or (needs_all and not self.decodes_all):
            return _undecoded(leaf)
        if len(leaf.shape) != 3:
            self._note(leaf, f"is an image of {len(leaf.shape)} dimensions")
            return _undecoded(leaf)
        height, width, channels = leaf.shape
        backend = "opencv" if leaf.dtype == "uint16" and channels > 1 else "pillow"
        if backend == "opencv" and not find_spec("cv2"):
            self._note(leaf, "is 16-bit colour, which needs `pip install opencv-python-headless`")
            return _undecoded(leaf)
        mode = "F" if leaf.dtype == "float32" else _MODES.get(channels)
        size = (height, width) if mode and min(height, width) > 0 else None
        return _blobs(leaf, ImageFeature(mode, size, dtype=leaf.dtype, backend=backend))

    def _note(self, leaf: Leaf, problem: str) -> None:
        self.notes.append(f"{quoted(leaf.key)} {problem}, so it is read as it is stored.")


def _is_fixed(leaf: Leaf) -> bool:
    return len(leaf.lengths) < 2 and -1 not in (*leaf.lengths, *leaf.shape)


def _undecoded(leaf: Leaf) -> Feature:
    return _plain_list(replace(leaf, shape=()), bytes)


def _blobs(leaf: Leaf, element: Any) -> Feature:
    """An `ImageFeature` or a `RawFeature`, in as many sequences as the leaf has."""
    if len(leaf.lengths) < 2:
        return element._replace(sequence=bool(leaf.lengths))
    return RaggedFeature(
        bytes, leaf.values_key, map(RowLengths, leaf.row_lengths_keys), element=element
    )


def _plain_list(leaf: Leaf, dtype: Any) -> Feature:
    """Values that are stored in a plain list."""
    if _is_fixed(leaf):
        default = lowest(dtype) if leaf.is_optional else None
        return FixedLenFeature([*leaf.lengths, *leaf.shape], dtype, default)
    inner = leaf.shape if leaf.lengths else leaf.shape[1:]
    rows = [] if -1 in inner else [UniformRowLength(size) for size in inner]
    if len(leaf.lengths) < 2:
        return RaggedFeature(dtype, partitions=rows)
    return RaggedFeature(dtype, leaf.values_key, [*map(RowLengths, leaf.row_lengths_keys), *rows])


def leaves_of(schema: Schema) -> dict[str, Leaf]:
    """A leaf for each name of the schema. An image with no mode has -1 channels."""
    for name in schema.sequences:
        remedy = f"Write it as a RaggedFeature, under '{STEPS}/' for an episode."
        refuse(name, "is a feature list of a SequenceExample, and TFDS reads Examples", remedy)
    if not len(schema):
        raise SchemaError("the schema has no features.")
    leaves = {name: _leaf(name, feature, schema) for name, feature in schema.items()}
    for leaf in list(leaves.values()):
        if leaf.stores_shape:
            del leaves[leaf.child("shape").key]
    nest({leaf.key: leaf for leaf in leaves.values()})  # Refuses "a" beside "a/b".
    return leaves


def refuse(key: str, problem: str, remedy: str) -> NoReturn:
    raise SchemaError(f"{quoted(key)} {problem}. {remedy}", key=key)


def _leaf(name: str, feature: Feature, schema: Schema) -> Leaf:
    leaf = Leaf(tuple(name.split("/")))
    if isinstance(feature, RaggedFeature):
        leaf = _ragged_leaf(leaf, feature, schema)
    elif isinstance(feature, VarLenFeature | FixedLenSequenceFeature):
        leaf = _values_leaf(leaf.in_sequence(-1), getattr(feature, "shape", ()), feature.dtype)
    elif isinstance(feature, FixedLenFeature):
        leaf = _fixed_leaf(leaf, feature)
    elif isinstance(feature, ImageFeature | RawFeature):
        leaf = _blob_leaf(leaf.in_sequence(-1) if feature.sequence else leaf, feature, schema)
    else:
        remedy = "Use a RawFeature for an array, or a RaggedFeature for each list."
        refuse(name, f"is a {type(feature).__name__}, which TFDS does not have", remedy)
    if leaf.is_step and not leaf.lengths:
        remedy = f"Use a RaggedFeature or sequence=True, or a name outside '{STEPS}/'."
        refuse(name, "must have a value for each step of the episode", remedy)
    return leaf


def _fixed_leaf(leaf: Leaf, feature: FixedLenFeature) -> Leaf:
    shape, default = feature.shape, feature.default_value
    if shape and (leaf.is_step or feature.dtype is str):
        return _values_leaf(leaf.in_sequence(shape[0]), shape[1:], feature.dtype)
    # TFDS fills in one default only. Under any other, every record must have the key.
    is_optional = default is not None and bool(np.all(default == lowest(feature.dtype)))
    return replace(_values_leaf(leaf, shape, feature.dtype), is_optional=is_optional)


def _ragged_leaf(leaf: Leaf, feature: RaggedFeature, schema: Schema) -> Leaf:
    rows = [each.length for each in feature.partitions if isinstance(each, UniformRowLength)]
    leaf = replace(leaf, lengths=(-1,) * (1 + len(feature.partitions) - len(rows)))
    partitions = [*map(RowLengths, leaf.row_lengths_keys), *map(UniformRowLength, rows)]
    if (feature.value_key or leaf.key, feature.partitions) != (leaf.values_key, tuple(partitions)):
        theirs = RaggedFeature(feature.dtype, leaf.values_key, partitions, element=feature.element)
        refuse(leaf.key, "is not stored as TFDS stores lists", f"Write it as {theirs}.")
    if isinstance(feature.element, ImageFeature | RawFeature):
        return _blob_leaf(leaf, feature.element, schema)
    if feature.element:
        refuse(leaf.key, "holds serialized tensors, which TFDS cannot read", "Use a RawFeature.")
    return _values_leaf(leaf, tuple(rows), feature.dtype)


def _values_leaf(leaf: Leaf, shape: tuple[int, ...], dtype: Any) -> Leaf:
    if dtype is not str:
        return replace(leaf, shape=shape, dtype=dtype_name(dtype))
    if shape:
        refuse(leaf.key, "is a table of text, which TFDS has only as bytes", "Use dtype='string'.")
    return replace(leaf, kind="text")


def _blob_leaf(leaf: Leaf, feature: ImageFeature | RawFeature, schema: Schema) -> Leaf:
    if isinstance(feature, RawFeature):
        return _raw_leaf(leaf, feature, schema)
    mode = feature.mode or ("RGB" if feature.size else None)
    if mode not in (None, "L", "RGB", "RGBA", "F"):
        refuse(leaf.key, f"has the mode {mode!r}, which TFDS cannot decode", "Use L, RGB or RGBA.")
    if feature.dtype == np.float32 and mode != "F":
        remedy = "Use uint8 or uint16, or write it with mode='F'."
        refuse(leaf.key, "is an image scaled to float32, which TFDS does not give", remedy)
    shape = (*(feature.size or (-1, -1)), CHANNELS.get(mode or "", 1 if mode == "F" else -1))
    return replace(leaf, kind="image", shape=shape, dtype=feature.dtype.name)


def _raw_leaf(leaf: Leaf, feature: RawFeature, schema: Schema) -> Leaf:
    # `tf.io.decode_raw` has no uint32, and TFDS calls it for little-endian bytes.
    if feature.dtype.str[0] == ">" or feature.dtype == np.uint32:
        remedy = "Write it as a little-endian dtype other than uint32."
        refuse(leaf.key, f"holds raw {dtype_name(feature.dtype)}, which TFDS cannot read", remedy)
    leaf = replace(leaf, dtype=feature.dtype.name, encoding=feature.compression or "bytes")
    sizes = tuple(size for size in feature.shape if isinstance(size, int))
    if len(sizes) == len(feature.shape):
        return replace(leaf, shape=sizes)
    outer = replace(leaf, path=leaf.path[:-1] if leaf.path[-1] == "value" else leaf.path)
    shape_key, value_key = outer.child("shape").key, outer.child("value").key
    rank: tuple[Any, ...] = getattr(schema.get(shape_key), "shape", ())
    is_theirs = (leaf.key, feature.shape) == (value_key, shape_key) and not leaf.lengths
    if not is_theirs or len(rank) != 1 or rank[0] < 2:
        remedy = (
            f"Use one dimension of -1. For more, outside a sequence, write {value_key!r} as "
            f"RawFeature({shape_key!r}, dtype), and {shape_key!r} as "
            "FixedLenFeature([rank], 'int64')."
        )
        refuse(leaf.key, "takes its shape from keys that TFDS does not know", remedy)
    return replace(outer, shape=(-1,) * rank[0])


def with_classes(leaf: Leaf, names: list[str]) -> Leaf:
    """The leaf as class numbers: labels, or the pixels of a mask."""
    is_mask = leaf.kind == "image" and leaf.shape[-1] in (1, -1) and leaf.dtype != "float32"
    is_list = leaf.kind == "tensor" and leaf.encoding == "none" and "int" in leaf.dtype
    if is_list and len(leaf.shape) == 1 and not leaf.lengths:
        leaf = replace(leaf.in_sequence(leaf.shape[0]), shape=())
    if not (is_mask or (is_list and not leaf.shape)):
        remedy = "Leave it out of class_names."
        refuse(leaf.key, "is not an integer, a list of them or a one-channel image", remedy)
    dtype = leaf.dtype if is_mask else "int64"
    return replace(leaf, dtype=dtype, has_classes=True, classes=len(names), is_optional=False)
