"""What a TFDS folder says of its records for people to read: names of classes, and splits.

A label map of the Object Detection API names classes too.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ..errors import TFRecordError, message_of, printable, warn
from ..records.finding import system_for
from ..records.splits import INFO_NAME, read_info
from ..storage.files import File, Location
from .description import FEATURES_NAME, Leaf, read_leaves

_NAMES_SUFFIX = ".labels.txt"
_DETECTION_KEY = "image/object/class/label"
# The names are a list, so a label map's largest number sets its size.
_MAX_CLASS_NUMBER = 10_000_000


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
    if name.endswith(".json"):
        return names_beside(system.file(name))
    if name.lower().endswith((".pbtxt", ".txt")):
        return {_DETECTION_KEY: _read_label_map(system.file(name))}
    try:
        description = system.file(f"{name.rstrip('/')}/{FEATURES_NAME}")
    except FileNotFoundError:
        # Before TFDS 4 there was no description, and only the files' names tell the keys.
        paths = sorted(each for each in system.list_folder(name) if each.endswith(_NAMES_SUFFIX))
        if not paths:
            advice = "No features.json or *.labels.txt; for a label map, give the .pbtxt file"
            raise FileNotFoundError(errno.ENOENT, advice, name) from None
        files = map(system.file, paths)
        return {_key_of(file.base_name): _read_names(file) for file in files}
    return names_beside(description)


def names_beside(description: File) -> dict[str, list[str]]:
    """The names in the files beside a `features.json`. Classes that were only counted have none."""
    leaves = [leaf for leaf in read_leaves(description) if leaf.has_classes]
    files = {leaf.key: description.beside(names_file(leaf)) for leaf in leaves}
    return {key: _read_names(file) for key, file in files.items() if file}


def names_file(leaf: Leaf) -> str:
    return "-".join(name.replace("/", ".") for name in leaf.path) + _NAMES_SUFFIX


def _key_of(file_name: str) -> str:
    return file_name.removesuffix(_NAMES_SUFFIX).replace("-", "/").replace(".", "/")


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
