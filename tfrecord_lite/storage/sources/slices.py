"""The split syntax of TensorFlow Datasets, such as `train[:90%]+test`, applied to files.

A *term* is one of the parts between the plus signs. A slice drops the files that it does not reach,
and marks on the others which records to read.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import NamedTuple, TypeAlias

from ...errors import TFRecordError, plural, quoted
from ..files import RecordSlice, SourceFile, left_in_place

# Gives the number of records of each file, lazily.
CountFiles: TypeAlias = Callable[[Sequence[SourceFile]], Generator[int]]

_TERM = re.compile(r"(?P<name>[^\[\]]*)(?:\[(?P<slice>[^\[\]]*)\])?")
_BOUND = re.compile(r"(?P<number>-?\d+(?:_\d+)*(?P<decimals>\.\d+)?)(?P<unit>%|shard|)")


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
        units = {bound["unit"] for bound in given} or {""}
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


def take_slice(files: list[SourceFile], term: SplitTerm, count: CountFiles) -> list[SourceFile]:
    """The files that hold records of the term's slice, each with its `part`."""
    assert term.bounds is not None
    if term.unit == "shard":
        start, stop = (int(bound or 0) for bound in term.bounds)
        return files[start : stop or None]  # `[-1shard]` stops at 0, and means the last shard.
    counts = _counts(files, term, count)
    first, end = _positions(term, *term.bounds, sum(counts))
    chosen, position = [], 0
    for file, records in zip(files, counts, strict=False):
        low, high = max(first - position, 0), min(end - position, records)
        if low < high:
            file.part = RecordSlice(low, high - low, high == records)
            chosen.append(file)
        position += records
    return chosen


def _counts(files: list[SourceFile], term: SplitTerm, count: CountFiles) -> list[int]:
    """Those of the first files. A slice such as `[:100]` need not count the others."""
    for file in files:
        if not file.can_reopen:
            raise ValueError(
                f"{file.name} can be read only once, and a slice has to count it first"
            )
    start, stop = term.bounds or (None, None)
    enough = stop if not term.unit and stop and min(start or 0, stop) >= 0 else float("inf")
    counts, total = [], 0
    # Remote files are looked at all at once, so the first, which is often enough, goes alone.
    with left_in_place(files):
        for some in [files] if enough == float("inf") else [files[:1], files[1:]]:
            with closing(count(some)) as found:
                for records in found:
                    counts.append(records)
                    if (total := total + records) >= max(enough, start or 0):
                        return counts
    return counts


def _positions(
    term: SplitTerm, start: float | None, stop: float | None, total: int
) -> tuple[int, int]:
    """Where the slice begins and ends among `total` records, rounded as TFDS does."""
    is_percent = term.unit == "%"
    positions = []
    for bound, default in (start, 0), (stop, total):
        if bound is not None and abs(bound) > (100 if is_percent else total):
            limit = (
                "a percentage is at most 100"
                if is_percent
                else f"there are only {plural(total, 'record')}"
            )
            raise TFRecordError(f"the split {quoted(term.text)} is out of range: {limit}.")
        position = default if bound is None else round(bound * total / 100 if is_percent else bound)
        positions.append(position + total if position < 0 else position)
    return positions[0], positions[1]
