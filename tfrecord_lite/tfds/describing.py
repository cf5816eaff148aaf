"""From a `Schema` to the `features.json` that makes TFDS read the same values.

This is the reverse of `schemas.py`. TFDS has one way to store each of its features, so a feature of
ours that is stored in another way is refused, with the one to use in its place.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from ..errors import SchemaError, quoted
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
from .description import CHANNELS, STEPS, Leaf, lowest, nest

_MODULE_BY_CLASS = {
    "ClassLabel": "class_label_feature",
    "Dataset": "dataset_feature",
    "FeaturesDict": "features_dict",
    "Image": "image_feature",
    "LabeledImage": "labeled_image",
    "Sequence": "sequence_feature",
    "Tensor": "tensor_feature",
    "Text": "text_feature",
}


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
        leaf = _ragged(leaf, feature, schema)
    elif isinstance(feature, VarLenFeature | FixedLenSequenceFeature):
        leaf = _values(leaf.in_sequence(-1), getattr(feature, "shape", ()), feature.dtype)
    elif isinstance(feature, FixedLenFeature):
        leaf = _fixed(leaf, feature)
    elif isinstance(feature, ImageFeature | RawFeature):
        leaf = _array(leaf.in_sequence(-1) if feature.sequence else leaf, feature, schema)
    else:
        remedy = "Use a RawFeature for an array, or a RaggedFeature for each list."
        refuse(name, f"is a {type(feature).__name__}, which TFDS does not have", remedy)
    if leaf.is_step and not leaf.lengths:
        remedy = f"Use a RaggedFeature or sequence=True, or a name outside '{STEPS}/'."
        refuse(name, "must have a value for each step of the episode", remedy)
    return leaf


def _fixed(leaf: Leaf, feature: FixedLenFeature) -> Leaf:
    shape, default = feature.shape, feature.default_value
    if shape and (leaf.is_step or feature.dtype is str):
        return _values(leaf.in_sequence(shape[0]), shape[1:], feature.dtype)
    # TFDS fills in one default only. Under any other, every record must have the key.
    is_optional = default is not None and bool(np.all(default == lowest(feature.dtype)))
    return replace(_values(leaf, shape, feature.dtype), is_optional=is_optional)


def _ragged(leaf: Leaf, feature: RaggedFeature, schema: Schema) -> Leaf:
    rows = [each.length for each in feature.partitions if isinstance(each, UniformRowLength)]
    leaf = replace(leaf, lengths=(-1,) * (1 + len(feature.partitions) - len(rows)))
    partitions = [*map(RowLengths, leaf.row_lengths_keys), *map(UniformRowLength, rows)]
    if (feature.value_key or leaf.key, feature.partitions) != (leaf.values_key, tuple(partitions)):
        theirs = RaggedFeature(feature.dtype, leaf.values_key, partitions, element=feature.element)
        refuse(leaf.key, "is not stored as TFDS stores lists", f"Write it as {theirs}.")
    if isinstance(feature.element, ImageFeature | RawFeature):
        return _array(leaf, feature.element, schema)
    if feature.element:
        refuse(leaf.key, "holds serialized tensors, which TFDS cannot read", "Use a RawFeature.")
    return _values(leaf, tuple(rows), feature.dtype)


def _values(leaf: Leaf, shape: tuple[int, ...], dtype: Any) -> Leaf:
    if dtype is not str:
        return replace(leaf, shape=shape, dtype=dtype_name(dtype))
    if shape:
        refuse(leaf.key, "is a table of text, which TFDS has only as bytes", "Use dtype='string'.")
    return replace(leaf, kind="text")


def _array(leaf: Leaf, feature: ImageFeature | RawFeature, schema: Schema) -> Leaf:
    return (
        _image(leaf, feature) if isinstance(feature, ImageFeature) else _raw(leaf, feature, schema)
    )


def _image(leaf: Leaf, feature: ImageFeature) -> Leaf:
    mode = feature.mode or ("RGB" if feature.size else None)
    if mode not in (None, "L", "RGB", "RGBA", "F"):
        refuse(leaf.key, f"has the mode {mode!r}, which TFDS cannot decode", "Use L, RGB or RGBA.")
    if feature.dtype == np.float32 and mode != "F":
        remedy = "Use uint8 or uint16, or write it with mode='F'."
        refuse(leaf.key, "is an image scaled to float32, which TFDS does not give", remedy)
    shape = (*(feature.size or (-1, -1)), CHANNELS.get(mode or "", 1 if mode == "F" else -1))
    return replace(leaf, kind="image", shape=shape, dtype=feature.dtype.name)


def _raw(leaf: Leaf, feature: RawFeature, schema: Schema) -> Leaf:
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


def description_of(leaves: list[Leaf]) -> dict[str, Any]:
    """The content of `features.json`."""
    tree = nest({leaf.key: leaf for leaf in leaves})
    features = {name: _describe(inner) for name, inner in tree.items()}
    if isinstance(tree.get(STEPS), dict):
        # RLDS tools expect a nested dataset, which is also the one place where TFDS lets the
        # images of a list differ in size.
        features[STEPS] = _feature("Dataset", sequence={"feature": features[STEPS], "length": -1})
    return _feature("FeaturesDict", featuresDict={"features": features})


def _describe(node: Leaf | Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(node, Leaf):
        features = {name: _describe(inner) for name, inner in node.items()}
        return _feature("FeaturesDict", featuresDict={"features": features})
    described = _describe_element(node)
    for length in reversed(node.lengths[node.is_step :]):
        described = _feature("Sequence", sequence={"feature": described, "length": length})
    return described


def _describe_element(leaf: Leaf) -> dict[str, Any]:
    content: dict[str, Any] = {"shape": {"dimensions": leaf.shape}, "dtype": leaf.dtype}
    classes = {"numClasses": leaf.classes}
    if leaf.kind == "text":
        return _feature("Text", text={})
    if leaf.kind == "image" and leaf.has_classes:
        return _feature("LabeledImage", image=content | {"label": classes})
    if leaf.kind == "image":
        return _feature("Image", image=content | {"encodingFormat": leaf.image_format})
    if leaf.has_classes:
        return _feature("ClassLabel", classLabel=classes)
    # Older releases of TFDS refuse a field that they do not know, even if it is false.
    optional = {"optional": True} if leaf.is_optional else {}
    return _feature("Tensor", tensor=content | {"encoding": leaf.encoding} | optional)


def _feature(name: str, **content: Any) -> dict[str, Any]:
    module = f"tensorflow_datasets.core.features.{_MODULE_BY_CLASS[name]}"
    return {"pythonClassName": f"{module}.{name}", **content}
