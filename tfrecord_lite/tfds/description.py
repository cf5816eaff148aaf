"""Between `features.json` and a flat list of leaves. The form of any TFDS release is read.

A *leaf* is a feature that is not a dict or a sequence. TFDS flattens nested dicts into `a/b` keys,
and a sequence of dicts into a dict of sequences, so each leaf is stored by itself.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from ..errors import SchemaError, quoted
from ..records.finding import system_for
from ..records.splits import read_json
from ..storage.files import File, Location

FEATURES_NAME = "features.json"
# The dict that holds the steps of an RLDS episode.
STEPS = "steps"
CHANNELS = {"L": 1, "LA": 2, "RGB": 3, "RGBA": 4}
# What parsing raises for JSON that has another structure.
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError)
# Before TFDS 4.5 a feature named its Python class. These are the later names for each.
_KIND_BY_CLASS = {
    "FeaturesDict": "featuresDict",
    "Sequence": "sequence",
    "Dataset": "sequence",
    "Tensor": "tensor",
    "Scalar": "tensor",
    "ClassLabel": "classLabel",
    "Text": "text",
    "Image": "image",
    "LabeledImage": "image",
    "Video": "video",
    "Audio": "audio",
    "BBoxFeature": "boundingBox",
    "Translation": "translation",
    "TranslationVariableLanguages": "translation",
}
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


@dataclass(frozen=True)
class Leaf:
    """One feature. In `shape` and `lengths`, -1 is a size that varies.

    Attributes:
        path: The names of the dicts around it, and then its own.
        lengths: The lengths of the sequences around it, outermost first.
        encoding: How a tensor is stored: "none" for a plain list, "bytes" or "zlib".
        has_classes: Whether its values are class numbers, as in a label or a segmentation mask.
        classes: How many classes there are. Only set for writing, as is `image_format`.
        problem: Why its kind is "unknown", as the rest of a sentence that starts with its key.
    """

    path: tuple[str, ...] = ()
    lengths: tuple[int, ...] = ()
    kind: Literal["tensor", "image", "text", "unknown"] = "tensor"
    shape: tuple[int, ...] = ()
    dtype: str = "int64"
    encoding: str = "none"
    is_optional: bool = False
    has_classes: bool = False
    classes: int = 0
    image_format: str = "png"
    problem: str = ""

    @property
    def key(self) -> str:
        return "/".join(self.path)

    @property
    def stores_shape(self) -> bool:
        """Whether it is stored as two features, `shape` and `value`."""
        return self.encoding != "none" and self.shape.count(-1) > 1

    @property
    def values_key(self) -> str:
        """The stored key that holds its values."""
        if self.stores_shape:
            return self.child("value").values_key
        return self.child("ragged_flat_values").key if len(self.lengths) > 1 else self.key

    @property
    def row_lengths_keys(self) -> list[str]:
        """The stored keys that divide its values among nested sequences."""
        levels = range(len(self.lengths) - 1)
        return [self.child(f"ragged_row_lengths_{level}").key for level in levels]

    @property
    def is_step(self) -> bool:
        return len(self.path) > 1 and self.path[0] == STEPS

    def child(self, name: str, **fields: Any) -> Leaf:
        return Leaf((*self.path, name), self.lengths, **fields)

    def in_sequence(self, length: int) -> Leaf:
        return replace(self, lengths=(*self.lengths, length))


def nest(record_or_batch: Mapping[str, Any]) -> dict[str, Any]:
    """Divide each key at its slashes, to make nested dicts. The values are not copied.

    Args:
        record_or_batch: A dict with keys such as "steps/observation/image".

    Returns:
        A new dict, such as `{"steps": {"observation": {"image": ...}}}`.

    Raises:
        SchemaError: If one key is also the start of another, as "a" is of "a/b".

    Example:
        >>> tfr.nest({"id": 7, "steps/action": [0.5], "steps/reward": [1]})
        {'id': 7, 'steps': {'action': [0.5], 'reward': [1]}}
    """
    if not isinstance(record_or_batch, Mapping):
        raise TypeError(f"nest takes a dict, not a {type(record_or_batch).__name__}")
    nested: dict[str, Any] = {}
    for key, value in record_or_batch.items():
        *parents, name = key.split("/")
        level = nested
        for depth, parent in enumerate(parents, 1):
            if (prefix := "/".join(parents[:depth])) in record_or_batch:
                raise SchemaError(
                    f"{quoted(prefix)} cannot be both a value and the dict that holds "
                    f"{quoted(key)}. Rename one of them, or leave it out.",
                    key=key,
                )
            level = level.setdefault(parent, {})
        level[name] = value
    return nested


def lowest(dtype: Any) -> Any:
    """What TFDS gives for an optional value that is absent."""
    kind = "O" if dtype in (bytes, str, "string", "object") else np.dtype(dtype).kind
    if kind in "Ob":
        return b"" if kind == "O" else False
    return np.finfo(dtype).min if kind == "f" else np.iinfo(dtype).min


def features_file(folder: Location, storage_options: Mapping[str, Any] | None) -> File:
    """The description in a folder, or the JSON file that is given in place of the folder."""
    name = os.fsdecode(folder)
    name = name if name.endswith(".json") else f"{name.rstrip('/')}/{FEATURES_NAME}"
    try:
        return system_for(name, storage_options).file(name)
    except FileNotFoundError as error:
        advice = "No features.json; name a folder like mnist/3.0.1. Before TFDS 4, use infer_schema"
        raise FileNotFoundError(error.errno or 2, advice, name) from None


def is_description(document: Any) -> bool:
    """Whether parsed JSON starts as a `features.json` does, in any of its forms."""
    marks = {"featuresDict", "features_dict", "pythonClassName", "python_class_name", "content"}
    return isinstance(document, dict) and not marks.isdisjoint(document)


def read_leaves(file: File) -> list[Leaf]:
    description = read_json(file)
    try:
        return list(_leaves(Leaf(), description))
    except (*MALFORMED, RecursionError) as error:
        problem = f"this does not describe TFDS features: {error!r}."
        raise SchemaError(problem, path=file.name) from error


def _leaves(place: Leaf, description: Mapping[str, Any]) -> Iterator[Leaf]:
    """The leaves of one feature. `place` has its path, and the sequences around it."""
    kind, content = _kind_and_content(description)
    if kind == "featuresDict":
        for name, inner in sorted(content.get("features", {}).items()):
            try:
                yield from list(_leaves(place.child(name), inner))
            except MALFORMED as error:
                problem = f"has a malformed description ({error!r})"
                yield place.child(name, kind="unknown", problem=problem)
    elif kind == "sequence":
        yield from _leaves(place.in_sequence(int(content.get("length") or -1)), content["feature"])
    elif kind == "translation":
        is_open = content.get("variableLanguagesPerExample")
        place = place.in_sequence(-1) if is_open else place
        for name in ("language", "translation") if is_open else content["languages"]:
            yield place.child(str(name), kind="text")
    else:
        yield _leaf(place, kind, content)


def _leaf(place: Leaf, kind: str, content: Mapping[str, Any]) -> Leaf:
    shape = _shape(content.get("shape", ()))
    if kind in ("image", "video"):
        if kind == "video":
            place, shape = place.in_sequence(shape[0] if shape else -1), shape[1:]
        shape, dtype = shape or (-1, -1, -1), str(content.get("dtype") or "uint8")
        has_classes = "label" in content or "labels" in content
        return replace(place, kind="image", shape=shape, dtype=dtype, has_classes=has_classes)
    if kind == "classLabel":
        return replace(place, has_classes=True)
    if kind == "boundingBox":
        return replace(place, shape=(4,), dtype="float32")
    if kind == "text":
        holds_ids = content.get("useEncoder")
        return replace(place, shape=(-1,)) if holds_ids else replace(place, kind="text")
    if kind not in ("tensor", "audio"):
        return replace(place, kind="unknown", problem=f"is a {quoted(kind)}, a custom feature")
    if content.get("lazyDecode"):  # The bytes of an audio file.
        return replace(place, dtype="string")
    encoding = (content.get("encoding") or "none").lower()
    if encoding not in ("none", "bytes", "zlib"):
        return replace(place, kind="unknown", problem=f"has the encoding {quoted(encoding)}")
    dtype, is_optional = str(content.get("dtype", "int64")), bool(content.get("optional"))
    return replace(place, shape=shape, dtype=dtype, encoding=encoding, is_optional=is_optional)


def _kind_and_content(description: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The kind of a custom feature is the name of its class."""
    description = _in_camel_case(description)
    for kind in _KIND_BY_CLASS.values():
        if kind in description:
            return kind, _in_camel_case(description[kind])
    full_name = description.get("pythonClassName") or description["type"]
    class_name = full_name.rpartition(".")[2]
    if class_name not in _KIND_BY_CLASS:
        return full_name, {}
    kind = _KIND_BY_CLASS[class_name]
    content = description.get("content")
    if content is None:
        content = json.loads(description.get("jsonFeature", {}).get("json", "{}"))
    if kind == "featuresDict":
        # The oldest files list the features directly, and one of them may be called "features".
        # Its "type" is then a class name, whereas a feature that is called "type" is a dict.
        is_wrapped = "features" in content and not isinstance(content["features"].get("type"), str)
        return kind, content if is_wrapped else {"features": content}
    content = _in_camel_case(content)
    return kind, {"variableLanguagesPerExample": class_name.endswith("Languages"), **content}


def _in_camel_case(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        re.sub("_(.)", lambda match: match[1].upper(), name): value
        for name, value in fields.items()
    }


def _shape(shape: Any) -> tuple[int, ...]:
    sizes = shape.get("dimensions", ()) if isinstance(shape, Mapping) else shape or ()
    return tuple(-1 if size is None else int(size) for size in sizes)


def description_of(leaves: list[Leaf]) -> dict[str, Any]:
    """The content of `features.json`."""
    return _describe(nest({leaf.key: leaf for leaf in leaves}), is_top=True)


def _describe(node: Leaf | Mapping[str, Any], is_top: bool = False) -> dict[str, Any]:
    if isinstance(node, Leaf):
        described = _describe_element(node)
        for length in reversed(node.lengths[node.is_step :]):
            described = _feature("Sequence", sequence={"feature": described, "length": length})
        return described
    features = {name: _describe(inner) for name, inner in node.items()}
    if is_top and isinstance(node.get(STEPS), dict):
        # RLDS tools expect a nested dataset, which is also the one place where TFDS lets the
        # images of a list differ in size.
        features[STEPS] = _feature("Dataset", sequence={"feature": features[STEPS], "length": -1})
    return _feature("FeaturesDict", featuresDict={"features": features})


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
