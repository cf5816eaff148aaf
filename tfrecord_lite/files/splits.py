"""The splits and record counts of a TensorFlow Datasets folder."""

from __future__ import annotations

import os
import re
from typing import Any

from ..errors import TFRecordError, did_you_mean, listing, quoted
from .handles import SourceFile

INFO_NAME = "dataset_info.json"
# `mnist-train.tfrecord-00000-of-00001`. A dataset's name has no dash, and a split's may.
_SHARD_NAME = re.compile(r"[^-]+-(?P<split>.+)\.tfrecords?-(?P<index>\d+)-of-(?P<count>\d+)")


def choose_split(
    files: list[SourceFile], split: str | None, folder: str | None = None
) -> list[SourceFile]:
    """The files of one split. With none named, a TFDS folder must hold only one."""
    matches = [_SHARD_NAME.fullmatch(file.base_name) for file in files]
    splits = sorted({match["split"] for match in matches if match})
    if split is None:
        if len(splits) > 1 and any(files[0].beside(name) for name in (INFO_NAME, "features.json")):
            raise TFRecordError(
                f"the folder has the splits {listing(splits)}. Choose one with split=.", path=folder
            )
        return files
    if split not in splits:
        known = (
            f"The splits are {listing(splits)}."
            if splits
            else "No file is named like a TFDS shard."
        )
        raise TFRecordError(
            f"there is no split {quoted(split)}. {known}{did_you_mean(split, splits)}", path=folder
        )
    return [
        file
        for file, match in zip(files, matches, strict=True)
        if match and match["split"] == split
    ]


def attach_counts(files: list[SourceFile]) -> None:
    """Give each TFDS shard the record count that the dataset_info.json beside it states."""
    by_folder: dict[str, dict[str, list[int]]] = {}
    for file in files:
        if file.records is None and (shard := _SHARD_NAME.fullmatch(file.base_name)):
            folder = os.path.dirname(file.name)
            if folder not in by_folder:
                by_folder[folder] = _shard_lengths(file.beside(INFO_NAME))
            lengths = by_folder[folder].get(shard["split"], [])
            if int(shard["index"]) < len(lengths) == int(shard["count"]):
                file.records = lengths[int(shard["index"])]


def read_json(file: SourceFile) -> Any:
    import json

    try:
        return json.loads(file.read_all())
    except (ValueError, RecursionError) as error:
        raise TFRecordError(f"this is not valid JSON: {error}.", path=file.name) from None


def _shard_lengths(info: SourceFile | None) -> dict[str, list[int]]:
    """Counts only add a check, so records stay readable beside a file that does not give them."""
    try:
        splits = [] if info is None else read_json(info).get("splits", [])
        return {
            split["name"]: list(map(int, split.get("shardLengths", split.get("shard_lengths", []))))
            for split in splits
        }
    except (ValueError, AttributeError, KeyError, TypeError, OverflowError):
        return {}
