"""What the TensorFlow Datasets folder around some files says of them, to show to a user."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ..errors import TFRecordError, message_of, warn
from ..records.splits import INFO_NAME, read_info
from ..storage.files import File
from .description import FEATURES_NAME, Leaf, read_leaves
from .labels import class_names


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
