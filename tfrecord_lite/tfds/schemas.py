"""`schema_from_tfds`: the `Schema` that reads the same values as the leaves of a description."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, Literal

import numpy as np

from ..errors import SchemaError, TFRecordError, quoted, warn
from ..inference.schemas import find_keys
from ..reading.options import Settings
from ..schema.features import (
    Feature,
    FixedLenFeature,
    ImageFeature,
    RaggedFeature,
    RawFeature,
    RowLengths,
    UniformRowLength,
)
from ..schema.schema import Schema
from ..storage.files import Location
from .description import MALFORMED, Leaf, features_file, read_leaves

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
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
    stored = cache(partial(_stored_lists, file.location, storage_options))
    features: dict[str, Feature] = {}
    notes = []
    for leaf in read_leaves(file):
        own, problem = _translate(leaf, decode_images, decode_text)
        own = own or {key: each for key, each in stored().items() if _belongs_to(key, leaf)}
        features |= own
        if problem:
            outcome = "read as it is stored" if own else "left out, as no record shows its type"
            notes.append(f"{quoted(leaf.key)} {problem}, so it is {outcome}.")
    if notes and not features:
        raise SchemaError(" ".join(notes), path=file.name)
    if notes:
        warn(f"{file.name}: {' '.join(notes)}")
    return Schema(features)


def schema_of(leaves: list[Leaf], decodes_images: bool = True) -> Schema:
    """The schema that decodes all that it can of these leaves."""
    features: dict[str, Feature] = {}
    for leaf in leaves:
        features |= _translate(leaf, "all" if decodes_images or leaf.kind != "image" else False)[0]
    return Schema(features)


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


def _translate(
    leaf: Leaf, decode_images: bool | str, decode_text: bool = True
) -> tuple[dict[str, Feature], str]:
    """The features that read a leaf, if any do, and any problem to warn of, as in `Leaf`."""
    if leaf.kind == "unknown":
        return {}, leaf.problem
    try:
        if leaf.kind == "text":
            feature, problem = _plain_list(leaf, str if decode_text else bytes), ""
        elif leaf.kind == "image":
            feature, problem = _image(leaf, decode_images)
        elif leaf.encoding == "none":
            feature, problem = _tensor(leaf)
        else:
            feature, problem = _encoded(leaf, decode_images == "all")
    except MALFORMED as error:  # A feature refuses an argument with a ValueError.
        return {}, f"has no counterpart ({str(error).rstrip('.')})"
    if not leaf.stores_shape:
        return {leaf.key: feature}, problem
    shape = leaf.child("shape", shape=(len(leaf.shape),))
    return {shape.key: _plain_list(shape, "int64"), leaf.child("value").key: feature}, problem


def _tensor(leaf: Leaf) -> tuple[Feature, str]:
    dtype = {"bfloat16": "float32", "str_": "string"}.get(leaf.dtype, leaf.dtype)
    if 0 in leaf.shape and not _is_fixed(leaf):
        values_key = leaf.values_key if len(leaf.lengths) > 1 else None
        return RaggedFeature(dtype, values_key), "has a dimension of 0"
    return _plain_list(leaf, dtype), ""


def _encoded(leaf: Leaf, decodes_all: bool) -> tuple[Feature, str]:
    if leaf.dtype == "bfloat16" or leaf.is_optional or (leaf.stores_shape and leaf.lengths):
        problem = "is an encoded tensor that a RawFeature cannot describe" if decodes_all else ""
        stored = replace(leaf, path=(*leaf.path, "value")) if leaf.stores_shape else leaf
        return _undecoded(stored), problem
    if len(leaf.lengths) > 1 and not decodes_all:
        return _undecoded(leaf), ""
    shape = leaf.child("shape").key if leaf.stores_shape else leaf.shape
    compression = "zlib" if leaf.encoding == "zlib" else None
    return _blobs(leaf, RawFeature(shape, leaf.dtype, compression=compression)), ""


def _image(leaf: Leaf, decode_images: bool | str) -> tuple[Feature, str]:
    needs_all = len(leaf.lengths) > 1 or leaf.dtype == "float32"
    if not decode_images or (needs_all and decode_images != "all"):
        return _undecoded(leaf), ""
    if len(leaf.shape) != 3:
        return _undecoded(leaf), f"is an image of {len(leaf.shape)} dimensions"
    height, width, channels = leaf.shape
    backend = "opencv" if leaf.dtype == "uint16" and channels > 1 else "pillow"
    if backend == "opencv" and not find_spec("cv2"):
        problem = "is 16-bit colour, which needs `pip install opencv-python-headless`"
        return _undecoded(leaf), problem
    mode = "F" if leaf.dtype == "float32" else _MODES.get(channels)
    size = (height, width) if mode and min(height, width) > 0 else None
    return _blobs(leaf, ImageFeature(mode, size, dtype=leaf.dtype, backend=backend)), ""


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


def lowest(dtype: Any) -> Any:
    """What TFDS gives for an optional value that is absent."""
    kind = "O" if dtype in (bytes, str, "string", "object") else np.dtype(dtype).kind
    if kind in "Ob":
        return b"" if kind == "O" else False
    return np.finfo(dtype).min if kind == "f" else np.iinfo(dtype).min
