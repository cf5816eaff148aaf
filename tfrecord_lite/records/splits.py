"""The splits and counts of a TensorFlow Datasets folder, and its syntax `train[:90%]+test`.

A *term* is one of the parts between the plus signs. A slice drops the files that it does not reach,
and marks on the others which records to read.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple, TypeAlias

from ..errors import Hint, Message, TFRecordError, did_you_mean, listing, plural, quoted
from ..storage.files import File, RecordSlice, peeking

# Gives the number of records of each file, lazily.
CountFiles: TypeAlias = Callable[[Sequence[File]], Generator[int]]

_TERM = re.compile(r"(?P<name>[^\[\]]*)(?:\[(?P<slice>[^\[\]]*)\])?")
_BOUND = re.compile(r"(?P<number>-?\d+(?:_\d+)*(?P<decimals>\.\d+)?)(?P<unit>%|shard|)")
INFO_NAME = "dataset_info.json"
DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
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


def custom_named_shards(info: File | None) -> list[ListedShard]:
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
    if not template or template == DEFAULT_TEMPLATE:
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


def label_custom_named(files: list[File]) -> None:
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


def split_of(file: File) -> str | None:
    shard = _SHARD_NAME.fullmatch(file.base_name)
    return file.split or (shard["split"] if shard else None)


def choose_split(files: list[File], split: str | None, folder: str | None = None) -> list[File]:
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


def _is_tfds_folder(files: list[File]) -> bool:
    return any(file.split for file in files) or any(
        files[0].beside(name) for name in (INFO_NAME, "features.json")
    )


def attach_counts(files: list[File]) -> None:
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


def read_json(file: File) -> Any:
    import json

    try:
        return json.loads(file.read())
    except (ValueError, RecursionError) as error:
        raise TFRecordError(f"this is not valid JSON: {error}.", path=file.name) from None


def shard_lengths(info: File | None) -> dict[str, list[int]]:
    """Counts only add a check, so records stay readable beside a file that does not give them."""
    try:
        splits = [] if info is None else read_json(info).get("splits", [])
        return {split["name"]: _lengths_of(split) for split in splits}
    except _MISSHAPEN:
        return {}


def _lengths_of(split: Mapping[str, Any]) -> list[int]:
    return list(map(int, split.get("shardLengths", split.get("shard_lengths", []))))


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
    if term := _TERM.fullmatch(text):
        if term["slice"] is None:
            return SplitTerm(text, term["name"])
        ends = [end.strip() for end in term["slice"].split(":")]
        given = [bound for bound in map(_BOUND.fullmatch, ends) if bound]
        # As in TFDS, a unit on one end holds for both: `[10:80%]` starts at 10%.
        units = {bound["unit"] for bound in given} - {""} or {""}
        unit = min(units)
        is_whole = unit == "%" or not any(bound["decimals"] for bound in given)
        if len(given) == len(ends) - ends.count("") and len(units) == 1 and is_whole:
            numbers = [float(end.removesuffix(unit)) if end else None for end in ends]
            if len(numbers) == 2:
                return SplitTerm(text, term["name"] or None, (numbers[0], numbers[1]), unit)
            if unit == "shard" and len(numbers) == 1 and (shard := numbers[0]) is not None:
                return SplitTerm(text, term["name"] or None, (shard, shard + 1), unit)
    raise TFRecordError(
        f"cannot read the split {quoted(split)}. Write it like 'train', 'train[:90%]', "
        "'train[100:200]', 'train[:4shard]' or 'train+test', with one unit in a slice."
    )


def take_slice(files: list[File], term: SplitTerm, count: CountFiles) -> list[File]:
    """The files that hold records of the term's slice, each with its `part`."""
    assert term.bounds is not None
    if term.unit == "shard":
        start, stop = (int(bound or 0) for bound in term.bounds)
        return files[start : stop or None]  # `[-1shard]` stops at 0, and means the last shard.
    counts = _counts(files, term, count)
    wanted = _positions(term, sum(counts))
    chosen, position = [], 0
    for file, records in zip(files, counts, strict=False):
        low, high = max(wanted.start - position, 0), min(wanted.stop - position, records)
        if low < high:
            file.part = RecordSlice(low, high - low, high == records)
            chosen.append(file)
        position += records
    return chosen


def _counts(files: list[File], term: SplitTerm, count: CountFiles) -> list[int]:
    """Those of the first files. A slice such as `[:100]` need not count the others."""
    for file in files:
        if file.access == "once":
            raise ValueError(
                f"{file.name} can be read only once, and a slice has to count it first"
            )
    start, stop = term.bounds or (None, None)
    enough = stop if not term.unit and stop and min(start or 0, stop) >= 0 else float("inf")
    counts, total = [], 0
    # Remote files are looked at all at once, so the first, which is often enough, goes alone.
    with peeking(files):
        for some in [files] if enough == float("inf") else [files[:1], files[1:]]:
            with closing(count(some)) as found:
                for records in found:
                    counts.append(records)
                    if (total := total + records) >= max(enough, start or 0):
                        return counts
    return counts


def record_ranges(split: str, total: int) -> list[range]:
    """The numbers, among `total` records, that each term of a split such as "[:90%]" chooses."""
    return [_positions(term, total) for term in parse_split(split)]


def _positions(term: SplitTerm, total: int) -> range:
    """The numbers in the slice, rounded as TFDS does."""
    is_percent = term.unit == "%"
    positions = []
    for bound, default in zip(term.bounds or (None, None), (0, total), strict=True):
        if bound is not None and abs(bound) > (100 if is_percent else total):
            limit = (
                "a percentage is at most 100"
                if is_percent
                else f"there are only {plural(total, 'record')}"
            )
            raise TFRecordError(f"the split {quoted(term.text)} is out of range: {limit}.")
        position = default if bound is None else round(bound * total / 100 if is_percent else bound)
        positions.append(position + total if position < 0 else position)
    return range(*positions)
