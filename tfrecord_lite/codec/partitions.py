"""Dividing each row's values by a RaggedFeature's partitions, which are checked as they go."""

from __future__ import annotations

import numpy as np

from ..errors import SchemaError, quoted
from ..limits import check_expansion
from ..schema import features
from ..schema.dtypes import Array
from ..schema.splits import lengths_of, row_ids, splits_of
from .lists import Lists
from .spans import Offsets


def divide_evenly(counts: Offsets, length: int, key: str) -> Offsets:
    """How many rows of `length` each count makes."""
    row_counts, rest = np.divmod(counts, length) if length else (counts, counts)
    if np.count_nonzero(rest):
        row = int(rest.nonzero()[0][0])
        raise SchemaError(
            f"{quoted(key)} has {counts[row]} values, which do not divide into rows of {length}.",
            record=row,
            key=key,
        )
    return row_counts


def divide(
    partition: features.KeyedPartition, stored: Lists, counts: Offsets
) -> tuple[Offsets, Offsets]:
    """The splits of all the new rows over all the values, and how many rows each count makes."""
    numbers, owners = stored.values, row_ids(stored.counts)
    value_splits, number_splits = splits_of(counts), stored.splits
    totals, bases = counts[owners], value_splits[owners]
    is_first = np.diff(owners, prepend=-1) != 0
    is_last = np.diff(owners, append=len(counts)) != 0

    def require(holds: Array, owner: Array = owners) -> None:
        if not holds.all():
            row = int(owner[holds.argmin()])
            found = numbers[number_splits[row] : number_splits[row + 1]]
            shown = np.array2string(found, threshold=12, separator=", ")
            raise SchemaError(
                f"{quoted(partition.key)} holds {shown}, which as {type(partition).__name__} does "
                f"not divide {counts[row]} values.",
                record=row,
                key=partition.key,
            )

    every_row = np.arange(len(counts))
    require((stored.counts > 0) | (counts == 0), every_row)
    require(numbers >= 0)
    if not isinstance(partition, features.RowLengths):
        require((np.diff(numbers, prepend=0) >= 0) | is_first)
    if isinstance(partition, features.ValueRowIds):
        require(stored.counts == counts, every_row)
        return _divide_by_row_ids(partition.key, numbers, owners, is_last, len(counts))
    require(numbers <= totals)
    if isinstance(partition, features.RowLengths):
        splits = splits_of(numbers)
        require(lengths_of(splits[number_splits]) == counts, every_row)
        return splits, stored.counts
    if not isinstance(partition, features.RowLimits):
        require((numbers == 0) | ~is_first)
    if isinstance(partition, features.RowStarts):
        return np.append(numbers + bases, value_splits[-1]), stored.counts
    require((numbers == totals) | ~is_last)
    if isinstance(partition, features.RowLimits):
        return np.append(0, numbers + bases), stored.counts
    return np.append(0, (numbers + bases)[~is_first]), (stored.counts - 1).clip(0)


def _divide_by_row_ids(
    key: str, ids: Array, owners: Offsets, is_last: Array, owner_count: int
) -> tuple[Offsets, Offsets]:
    if len(ids):
        check_expansion(
            8 * int(ids[is_last].sum(dtype=np.float64)),
            ids.nbytes,
            f"the rows that {quoted(key)} numbers",
            "Check that it holds row ids.",
            key=key,
            record=int(owners[ids.argmax()]),
        )
    row_counts = np.zeros(owner_count, np.int64)
    row_counts[owners[is_last]] = ids[is_last] + 1
    row_splits = splits_of(row_counts)
    lengths = np.bincount(ids + row_splits[owners], minlength=row_splits[-1])
    return splits_of(lengths), row_counts
