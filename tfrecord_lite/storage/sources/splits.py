"""The splits and record counts of a TensorFlow Datasets folder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...errors import Hint, Message, TFRecordError, did_you_mean, listing, quoted
from ..files import SourceFile

INFO_NAME = "dataset_info.json"
_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
# `mnist-train.tfrecord-00000-of-00001`. A dataset's name has no dash, and a split's may.
_SHARD_NAME = re.compile(r"[^-]+-(?P<split>.+)\.tfrecords?-(?P<index>\d+)-of-(?P<count>\d+)")
# What JSON of another shape raises when it is taken for a dataset_info.json.
_MISSHAPEN = (ValueError, AttributeError, KeyError, TypeError, OverflowError)


class SplitNeededError(TFRecordError):
    """The folder has several splits, and none was chosen."""


class ListedShard(NamedTuple):
    """A shard that a dataset_info.json describes. `path` is relative to that file's folder."""

    path: str
    split: str
    records: int


def custom_named_shards(info: SourceFile | None) -> list[ListedShard]:
    """The shards of the splits that have a `filepathTemplate` other than TFDS's default."""
    if info is None:
        return []
    try:
        dataset = read_json(info)
        shards = [shard for split in dataset["splits"] for shard in _custom_shards(dataset, split)]
    except _MISSHAPEN:  # Other tools write a file of this name too.
        return []
    for shard in shards:
        if os.path.isabs(shard.path) or os.pardir in re.split(r"[/\\]", shard.path):
            raise TFRecordError(
                f"the filepathTemplate leads out of the folder, to {quoted(shard.path)}. To read "
                "those files, give their own path.",
                path=info.name,
            )
    return shards


def _custom_shards(dataset: Mapping[str, Any], split: Mapping[str, Any]) -> Iterator[ListedShard]:
    template = split.get("filepathTemplate", split.get("filepath_template"))
    if not template or template == _DEFAULT_TEMPLATE:
        return
    lengths = _lengths_of(split)
    count = f"{len(lengths):05}"
    for number, records in enumerate(lengths):
        index = f"{number:0{len(count)}}"
        variables = {
            "{DATASET}": dataset.get("name", ""),
            "{SPLIT}": split["name"],
            "{FILEFORMAT}": dataset.get("fileFormat", dataset.get("file_format")) or "tfrecord",
            "{SHARD_INDEX}": index,
            "{NUM_SHARDS}": count,
            "{SHARD_X_OF_Y}": f"{index}-of-{count}",
        }
        path = template.removeprefix("./")
        for variable, value in variables.items():
            path = path.replace(variable, value)
        yield ListedShard(path, split["name"], records)


def label_custom_named(files: list[SourceFile]) -> None:
    """Give files their split and count from a `filepathTemplate` in the same folder."""
    by_folder: dict[str, dict[str, ListedShard]] = {}
    for file in files:
        if split_of(file) is None:
            folder = os.path.dirname(file.name)
            if folder not in by_folder:
                shards = custom_named_shards(file.beside(INFO_NAME))
                by_folder[folder] = {shard.path: shard for shard in shards}
            if shard := by_folder[folder].get(file.base_name):
                file.split, file.records = shard.split, shard.records


def split_of(file: SourceFile) -> str | None:
    shard = _SHARD_NAME.fullmatch(file.base_name)
    return file.split or (shard["split"] if shard else None)


def choose_split(
    files: list[SourceFile], split: str | None, folder: str | None = None
) -> list[SourceFile]:
    """The files of one split. With none named, a TFDS folder must hold only one."""
    splits = sorted(set(filter(None, map(split_of, files))))
    if split is None:
        if len(splits) > 1 and _is_tfds_folder(files):
            raise SplitNeededError(
                Message(
                    f"the folder has the splits {listing(splits)}.",
                    Hint(" Choose one with split=.", " Choose one with --split.", "split"),
                ),
                path=folder,
            )
        return files
    if split == "all" and splits and split not in splits:
        # As in TFDS, the splits follow each other in the order of dataset_info.json.
        order = [*shard_lengths(files[0].beside(INFO_NAME)), *splits]
        return sorted(filter(split_of, files), key=lambda file: order.index(split_of(file) or ""))
    if split not in splits:
        known = (
            f"The splits are {listing(splits)}."
            if splits
            else "No file is named like a TFDS shard."
        )
        raise TFRecordError(
            f"there is no split {quoted(split)}. {known}{did_you_mean(split, splits)}", path=folder
        )
    return [file for file in files if split_of(file) == split]


def _is_tfds_folder(files: list[SourceFile]) -> bool:
    return any(file.split for file in files) or any(
        files[0].beside(name) for name in (INFO_NAME, "features.json")
    )


def attach_counts(files: list[SourceFile]) -> None:
    """Give each TFDS shard the record count that the dataset_info.json beside it states."""
    by_folder: dict[str, dict[str, list[int]]] = {}
    for file in files:
        if file.records is None and (shard := _SHARD_NAME.fullmatch(file.base_name)):
            folder = os.path.dirname(file.name)
            if folder not in by_folder:
                by_folder[folder] = shard_lengths(file.beside(INFO_NAME))
            lengths = by_folder[folder].get(shard["split"], [])
            if int(shard["index"]) < len(lengths) == int(shard["count"]):
                file.records = lengths[int(shard["index"])]


def read_json(file: SourceFile) -> Any:
    import json

    try:
        return json.loads(file.read_all())
    except (ValueError, RecursionError) as error:
        raise TFRecordError(f"this is not valid JSON: {error}.", path=file.name) from None


def shard_lengths(info: SourceFile | None) -> dict[str, list[int]]:
    """Counts only add a check, so records stay readable beside a file that does not give them."""
    try:
        splits = [] if info is None else read_json(info).get("splits", [])
        return {split["name"]: _lengths_of(split) for split in splits}
    except _MISSHAPEN:
        return {}


def _lengths_of(split: Mapping[str, Any]) -> list[int]:
    return list(map(int, split.get("shardLengths", split.get("shard_lengths", []))))
