"""Reading what a folder of any TFDS release says of its records: leaves, class names and splits.

A *leaf* is a feature that is not a dict or a sequence. TFDS flattens nested dicts into `a/b` keys,
which `nest` undoes, and a sequence of dicts into a dict of sequences, so each leaf is stored by
itself. A label map of the Object Detection API names classes too.
"""

from __future__ import annotations

import errno
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ..errors import SchemaError, TFRecordError, message_of, printable, quoted, warn
from ..records.finding import INFO_NAME, read_info, read_json, system_for
from ..storage.files import File, Location

FEATURES_NAME = "features.json"
# The dict that holds the steps of an RLDS episode.
STEPS = "steps"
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
_NAMES_SUFFIX = ".labels.txt"
_DETECTION_KEY = "image/object/class/label"
# The names are a list, so a label map's largest number sets its size.
_MAX_CLASS_NUMBER = 10_000_000


@dataclass(frozen=True)
class Leaf:
    """One feature. In `shape` and `lengths`, -1 is a size that varies.

    Attributes:
        path: The names of the dicts around it, and then its own.
        lengths: The lengths of the sequences around it, outermost first.
        encoding: How a tensor is stored: "none" for a plain list, "bytes" or "zlib".
        has_classes: Whether its values are class numbers, as in a label or a segmentation mask.
        classes: Their names. Only set for writing, as is `image_format`.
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
    classes: tuple[str, ...] = ()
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


def class_names(
    path: Location, *, storage_options: Mapping[str, Any] | None = None
) -> dict[str, list[str]]:
    """Return the names of the classes, for each key that holds class numbers.

    Args:
        path: The path or URL of a TensorFlow Datasets folder or of its `features.json`, or of an
            object-detection label map, whose name ends in `.pbtxt`.
        storage_options: Passed to fsspec for a URL.

    Returns:
        For each key whose classes have names, a list that is indexed by class number. A label map
        gives the key "image/object/class/label", with "" for each number that it does not use.

    Raises:
        FileNotFoundError: If there is no such file, or the folder has neither `features.json` nor
            files of names.
        TFRecordError: If a file is malformed.

    Example:
        >>> import pathlib
        >>> _ = pathlib.Path("map.pbtxt").write_text("item { id: 1 name: 'cat' }")
        >>> tfr.class_names("map.pbtxt")
        {'image/object/class/label': ['', 'cat']}
    """
    name = os.fsdecode(path)
    system = system_for(name, storage_options)
    if name.lower().endswith((".pbtxt", ".txt")):
        return {_DETECTION_KEY: _read_label_map(system.file(name))}
    try:
        return names_beside(features_file(name, storage_options))
    except FileNotFoundError:
        if name.endswith(".json"):
            raise
    # Before TFDS 4 there was no description, and only the files' names tell the keys.
    paths = sorted(each for each in system.list_folder(name) if each.endswith(_NAMES_SUFFIX))
    if not paths:
        advice = "No features.json or *.labels.txt; for a label map, give the .pbtxt file"
        raise FileNotFoundError(errno.ENOENT, advice, name)
    return {
        re.sub("[-.]", "/", file.base_name.removesuffix(_NAMES_SUFFIX)): _read_names(file)
        for file in map(system.file, paths)
    }


def names_beside(description: File) -> dict[str, list[str]]:
    """The names in the files beside a `features.json`. Classes that were only counted have none."""
    leaves = [leaf for leaf in read_leaves(description) if leaf.has_classes]
    files = {leaf.key: description.beside(names_file(leaf)) for leaf in leaves}
    return {key: _read_names(file) for key, file in files.items() if file}


def names_file(leaf: Leaf) -> str:
    return "-".join(name.replace("/", ".") for name in leaf.path) + _NAMES_SUFFIX


def _read_text(file: File) -> str:
    try:
        return file.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise TFRecordError(f"this is not UTF-8 text: {error}.", path=file.name) from None


def _read_names(file: File) -> list[str]:
    """One name on each line. Blank lines take no number, as in TFDS."""
    return list(filter(None, map(str.strip, _read_text(file).split("\n"))))


def _read_label_map(file: File) -> list[str]:
    from google.protobuf import text_format

    try:
        items = text_format.Parse(_read_text(file), _new_label_map(), allow_unknown_field=True).item
    except (text_format.ParseError, RecursionError) as error:
        reason = printable(str(error)[:200])
        raise TFRecordError(f"this is not a label map: {reason}", path=file.name) from None
    if not items or not all(
        item.HasField("id") and 0 <= item.id <= _MAX_CLASS_NUMBER for item in items
    ):
        raise TFRecordError(
            f"a label map has items that each have an id from 0 to {_MAX_CLASS_NUMBER:,}, such as "
            "`item { id: 1 name: 'cat' }`.",
            path=file.name,
        )
    names = [""] * (max(item.id for item in items) + 1)
    for item in reversed(items):  # Of items with one id, the first counts.
        names[item.id] = item.display_name or item.name
    return names


def _new_label_map() -> Any:
    """An empty message with the fields of `StringIntLabelMap` that give names and numbers."""
    from google.protobuf import descriptor_pb2, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="label_map.proto")
    types = descriptor_pb2.FieldDescriptorProto
    item = file.message_type.add(name="Item")
    item.field.add(name="name", number=1, type=types.TYPE_STRING)
    item.field.add(name="id", number=2, type=types.TYPE_INT32)
    item.field.add(name="display_name", number=3, type=types.TYPE_STRING)
    items = file.message_type.add(name="LabelMap").field.add(name="item", number=1)
    items.label, items.type, items.type_name = types.LABEL_REPEATED, types.TYPE_MESSAGE, ".Item"
    return message_factory.GetMessages([file])["LabelMap"]()


@dataclass
class TfdsFolder:
    """Each part is empty if the files have no such description.

    Attributes:
        splits: The number of records in each split of the folder.
        leaves: The features of `features.json`, by the stored key that holds their values.
        class_names: Names by class number, under the same keys.
    """

    path: str = ""
    splits: dict[str, int] = field(default_factory=dict)
    leaves: dict[str, Leaf] = field(default_factory=dict)
    class_names: dict[str, list[str]] = field(default_factory=dict)


def find_tfds_folder(
    files: Sequence[File], storage_options: Mapping[str, Any] | None
) -> TfdsFolder:
    """A description that cannot be read is a warning, since the records can be shown without it."""
    path, *other_paths = {os.path.dirname(file.name) or os.curdir for file in files}
    if other_paths:
        return TfdsFolder()
    lengths = read_info(files[0].beside(INFO_NAME)).lengths
    folder = TfdsFolder(path, {split: sum(each) for split, each in lengths.items() if each})
    description = files[0].beside(FEATURES_NAME)
    if not (description or lengths):
        return folder
    try:
        leaves = read_leaves(description) if description else []
        folder.leaves = {leaf.values_key: leaf for leaf in leaves}
        stored_keys = {leaf.key: leaf.values_key for leaf in leaves}
        with suppress(FileNotFoundError):
            names = class_names(path, storage_options=storage_options)
            folder.class_names = {stored_keys.get(key, key): names[key] for key in names}
    except TFRecordError as error:
        warn(f"{message_of(error)} Going on without it.")
    return folder
