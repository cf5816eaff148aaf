"""The splits and counts of a TensorFlow Datasets folder, and its syntax `train[:90%]+test`.

A *term* is one of the parts between the plus signs. A slice drops the files that it does not reach,
and marks on the others which records to read.
"""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

from ..errors import Hint, Message, TFRecordError, did_you_mean, listing, plural, quoted
from ..storage.files import File, RecordSlice, peeking

# Gives the number of records of each file, lazily.
CountFiles: TypeAlias = Callable[[Sequence[File]], Generator[int]]

_BOUND = r"\s*(?:(-?\d+(?:_\d+)*(?:\.\d+)?)(%|shard)?\s*)?"
_SLICE = re.compile(rf"([^\[\]]*)\[{_BOUND}(?:(:){_BOUND})?\]")
INFO_NAME = "dataset_info.json"
DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_USUAL_TEMPLATES = None, "", DEFAULT_TEMPLATE
# `mnist-train.tfrecord-00000-of-00001`. A dataset's name has no dash, and a split's may.
_SHARD_NAME = re.compile(r"[^-]+-(?P<split>.+)\.tfrecords?-(?P<index>\d+)-of-(?P<count>\d+)")


class SplitNeededError(TFRecordError):
    """The folder has several splits, and none was chosen."""


class DatasetInfo(NamedTuple):
    """What a dataset_info.json says of the shards.

    Attributes:
        lengths: For each split, the number of records in each shard.
        custom: The split and the records of each shard that a `filepathTemplate` other than the
            default one names, by its path from the folder.
    """

    lengths: dict[str, list[int]]
    custom: dict[str, tuple[str, int]]


def read_json(file: File) -> Any:
    try:
        return json.loads(file.read())
    except (ValueError, RecursionError) as error:
        raise TFRecordError(f"this is not valid JSON: {error}.", path=file.name) from None


def read_info(file: File | None) -> DatasetInfo:
    """Other tools write a file of this name too, so one of another shape just says nothing."""
    info = DatasetInfo({}, {})
    with suppress(ValueError, AttributeError, KeyError, TypeError, OverflowError):
        dataset = read_json(file) if file else {}
        file_format = dataset.get("fileFormat", dataset.get("file_format")) or "tfrecord"
        for split in dataset["splits"]:
            lengths = list(map(int, split.get("shardLengths", split.get("shard_lengths", []))))
            info.lengths[name := split["name"]], count = lengths, f"{len(lengths):05}"
            template = split.get("filepathTemplate", split.get("filepath_template"))
            for number, records in enumerate(lengths if template not in _USUAL_TEMPLATES else ()):
                path = (
                    template.removeprefix("./")
                    .replace("{SHARD_X_OF_Y}", "{SHARD_INDEX}-of-{NUM_SHARDS}")
                    .replace("{SHARD_INDEX}", f"{number:0{len(count)}}")
                    .replace("{NUM_SHARDS}", count)
                    .replace("{FILEFORMAT}", file_format)
                    .replace("{DATASET}", dataset.get("name", ""))
                    .replace("{SPLIT}", name)
                )
                info.custom[path] = name, records
    return info


def label_shards(files: list[File], may_be_custom: bool) -> None:
    """Give each TFDS shard its split, and the count that the dataset_info.json beside it states."""
    by_folder: dict[str, DatasetInfo] = {}
    for file in files:
        shard = _SHARD_NAME.fullmatch(file.base_name)
        if file.split or not (shard or may_be_custom):
            continue
        if (folder := os.path.dirname(file.name)) not in by_folder:
            by_folder[folder] = read_info(file.beside(INFO_NAME))
        if listed := by_folder[folder].custom.get(file.base_name):
            file.split, file.records = listed
        elif shard:
            file.split, lengths = shard["split"], by_folder[folder].lengths.get(shard["split"], [])
            if int(shard["index"]) < len(lengths) == int(shard["count"]):
                file.records = lengths[int(shard["index"])]


def require_one_split(files: list[File], folder: str) -> None:
    if len(splits := sorted({file.split for file in files if file.split})) > 1:
        hint = Hint(" Choose one with split=.", " Choose one with --split.", "split")
        message = Message(f"the folder has the splits {listing(splits)}.", hint)
        raise SplitNeededError(message, path=folder)


def choose_split(files: list[File], split: str, folder: str | None = None) -> list[File]:
    splits = sorted({file.split for file in files if file.split})
    if split in splits:
        return [file for file in files if file.split == split]
    if split == "all" and splits:
        # As in TFDS, the splits follow each other in the order of dataset_info.json.
        order = dict.fromkeys([*read_info(files[0].beside(INFO_NAME)).lengths, *splits])
        return [file for name in order for file in files if file.split == name]
    known = f"Only {listing(splits)} can be read" if splits else "None is named like a TFDS shard"
    message = f"no file here has the split {quoted(split)}. {known}.{did_you_mean(split, splits)}"
    raise TFRecordError(message, path=folder)


class SplitTerm(NamedTuple):
    """`name` is None for any files. `unit` is "%", "shard", or "" for records."""

    text: str
    name: str | None
    bounds: tuple[float | None, float | None] | None = None
    unit: str = ""


def parse_split(split: str) -> list[SplitTerm]:
    if not isinstance(split, str):
        raise TypeError(f'split is one string, such as "train[:90%]", not {split!r}')
    return [_parse_term(text.strip(), split) for text in split.split("+")]


def _parse_term(text: str, split: str) -> SplitTerm:
    if "[" not in text and "]" not in text:
        return SplitTerm(text, text)
    if term := _SLICE.fullmatch(text):
        name, start, start_unit, colon, stop, stop_unit = term.groups()
        first, last = (None if end is None else float(end) for end in (start, stop))
        # As in TFDS, a unit on one end holds for both: `[10:80%]` starts at 10%.
        unit = start_unit or stop_unit or ""
        is_valid = stop_unit in (None, unit) and (unit == "%" or "." not in f"{start}{stop}")
        if is_valid and colon:
            return SplitTerm(text, name or None, (first, last), unit)
        if is_valid and unit == "shard" and first is not None:
            return SplitTerm(text, name or None, (first, first + 1), unit)
    raise TFRecordError(
        f"cannot read the split {quoted(split)}. Write it like 'train', 'train[:90%]', "
        "'train[100:200]', 'train[:4shard]' or 'train+test', with one unit in a slice."
    )


def take_slice(files: list[File], term: SplitTerm, count: CountFiles) -> list[File]:
    """The files that hold records of the term's slice, each with its `part`."""
    if term.bounds is None:
        return files
    start, stop = (int(bound or 0) for bound in term.bounds)
    if term.unit == "shard":
        return files[start : stop or None]  # `[-1shard]` stops at 0, and means the last shard.
    if pipe := next((file for file in files if file.access == "once"), None):
        raise ValueError(f"{pipe.name} can be read only once, and a slice has to count it first")
    # A slice such as `[:100]` need count only the first files.
    enough = max(start, stop) if not term.unit and start >= 0 < stop else math.inf
    counts = _counts(files, enough, count)
    wanted, chosen = _positions(term, sum(counts)), []
    for file, records, position in zip(files, counts, accumulate(counts, initial=0), strict=False):
        low, high = max(wanted.start - position, 0), min(wanted.stop - position, records)
        if low < high:
            file.part = RecordSlice(low, high - low, high == records)
            chosen.append(file)
    return chosen


def _counts(files: list[File], enough: float, count: CountFiles) -> list[int]:
    counts, total = [], 0
    # Remote files are looked at all at once, so the first, which is often enough, goes alone.
    with peeking(files):
        for some in [files] if enough == math.inf else [files[:1], files[1:]]:
            with closing(count(some)) as found:
                for records in found:
                    counts.append(records)
                    if (total := total + records) >= enough:
                        return counts
    return counts


def record_ranges(split: str, total: int) -> list[range]:
    """The numbers, among `total` records, that each term of a split such as "[:90%]" chooses."""
    return [_positions(term, total) for term in parse_split(split)]


def _positions(term: SplitTerm, total: int) -> range:
    """The numbers in the slice, rounded as TFDS does."""
    is_percent, positions = term.unit == "%", []
    for bound, default in zip(term.bounds or (None, None), (0, total), strict=True):
        if bound is not None and abs(bound) > (100 if is_percent else total):
            limit = f"there are only {plural(total, 'record')}"
            limit = "a percentage is at most 100" if is_percent else limit
            raise TFRecordError(f"the split {quoted(term.text)} is out of range: {limit}.")
        position = default if bound is None else round(bound * total / 100 if is_percent else bound)
        positions.append(position + total if position < 0 else position)
    return range(*positions)
