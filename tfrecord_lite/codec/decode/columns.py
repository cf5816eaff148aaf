"""The last stage of decoding: one class per feature type, from a `FeatureTable` to a column.

A column is an array or a `Ragged` with one row per record, so that it can be sliced and joined
freely. Padding and sparse indices depend on the batch, and are added by `to_batch`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from ...errors import SchemaError, error_about, plural, quoted, renumbering
from ...limits import check_expansion
from ...schema import features
from ...schema.dtypes import Array, Kind, array_dtype, dtype_name, kind_of
from ...schema.ragged import (
    Ragged,
    Sparse,
    lengths_of,
    ranges,
    row_ids,
    splits_of,
    unchecked_ragged,
)
from ..arrays import BlobCodec, Shapes, codec_for
from ..wire.spans import Offsets
from .lists import Lists, cast, first_true, rows_holding
from .table import FeatureTable, KeyRequest

Values: TypeAlias = Array | Ragged
_Feature = TypeVar("_Feature", bound=features.Feature)

LENGTH_SUFFIX = ":length"
# Set in the three kinds of list, and clear in Kind.NONE and Kind.ABSENT.
_LIST_BITS = 3
DEFAULT_ADVICE = "If it may be absent, give it a default_value."


@dataclass
class Column(Generic[_Feature]):
    """How one entry of a schema is decoded. `has_steps` is true among the feature lists."""

    name: str
    feature: _Feature
    has_steps: bool

    def requests(self) -> list[KeyRequest]:
        """The keys that `decode` reads. The first is the key of the values."""
        return [self._request(self.name)]

    def decode(self, table: FeatureTable) -> Values:
        """The column of one block, with a row for each record."""
        raise NotImplementedError

    def declared_bytes(self) -> int:
        """An estimate of the size of one record's row, from the schema alone."""
        return 8

    def expanding_blobs(self) -> BlobColumn | None:
        """The blobs in a row, if they can decode to far more than both stored and declared."""
        return None

    def to_batch(self, values: Any) -> dict[str, Any]:
        """The entries that this column adds to a batch."""
        return {self.name: values}

    def to_records(self, values: Any) -> Iterable[Any]:
        """Each record's value. Arrays are copies, so that keeping one does not keep its block."""
        if isinstance(values, Ragged):
            return map(copy_values, values)
        return iter(values) if values.ndim == 1 else map(np.ndarray.copy, values)

    def _request(self, key: str, size: int | None = None) -> KeyRequest:
        """The request for the values of a list."""
        feature: Any = self.feature
        kind, ignores_empty = kind_of(feature.dtype), getattr(feature, "ignore_empty_kind", False)
        # Single numbers stay int64 until they are cast, so that all of them are decoded together.
        int_dtype = dtype_name(feature.dtype) if kind == Kind.INT and size != 1 else "int64"
        return KeyRequest(key, kind, size, self.has_steps, ignores_empty, int_dtype)


class FixedLenColumn(Column[features.FixedLenFeature]):
    def requests(self) -> list[KeyRequest]:
        return [self._request(self.name, math.prod(self.feature.shape))]

    def declared_bytes(self) -> int:
        return 8 * math.prod(self.feature.shape)

    def decode(self, table: FeatureTable) -> Values:
        (request,) = self.requests()
        lists, shape, default = table.lists(request), self.feature.shape, self.feature.default_value
        has_kind = lists.kinds & _LIST_BITS != 0
        first_absent = first_true(~has_kind)
        if first_absent is not None and default is None:
            raise table.missing(request, first_absent, DEFAULT_ADVICE)
        require_size(self.name, lists, shape, has_kind)
        values = cast(table.buffer, lists, self.feature.dtype, self.name)
        if first_absent is None:
            return values.reshape(table.size, *shape)
        column = np.empty((table.size, *shape), values.dtype)
        column[...] = default
        rows = has_kind.nonzero()[0]
        column[rows] = values.reshape(len(rows), *shape)
        return column


class PaddedColumn(Column[features.FixedLenSequenceFeature]):
    def decode(self, table: FeatureTable) -> Values:
        (request,) = self.requests()
        shape = self.feature.shape
        lists, counts = table.steps(request)
        absent = None if self.feature.allow_missing else first_true(table.is_absent(request))
        if absent is not None:
            raise table.missing(request, absent, "If it may be absent, pass allow_missing=True.")
        with rows_holding(counts):
            if self.has_steps:
                require_size(self.name, lists, shape, holder="a step of ")
            else:
                counts = divide_evenly(lists.counts, math.prod(shape), self.name)
            values = cast(table.buffer, lists, self.feature.dtype, self.name)
        return ragged(values.reshape(int(counts.sum()), *shape), counts)

    def to_batch(self, values: Ragged) -> dict[str, Any]:
        lengths, default = values.lengths, self.feature.default_value
        step_bytes = values.dtype.itemsize * math.prod(self.feature.shape)
        check_expansion(
            len(values) * int(lengths.max(initial=0)) * step_bytes,
            values.values.nbytes + lengths.nbytes,
            f"padding {quoted(self.name)}",
            "Read it as a RaggedFeature, or in smaller batches.",
            key=self.name,
        )
        if default is not None:
            fill = default.item()
        else:
            fill = None if isinstance(self.feature.dtype, np.dtype) else self.feature.dtype()
        return {self.name: values.to_dense(fill), self.name + LENGTH_SUFFIX: lengths}


class VarLenColumn(Column[features.VarLenFeature]):
    def decode(self, table: FeatureTable) -> Values:
        lists, counts = table.steps(self.requests()[0])
        with rows_holding(counts):
            rows = ragged(cast(table.buffer, lists, self.feature.dtype, self.name), lists.counts)
        return ragged(rows, counts) if self.has_steps else rows

    def to_batch(self, values: Ragged) -> dict[str, Any]:
        return {self.name: to_sparse(values)}

    def to_records(self, values: Ragged) -> Iterable[Sparse]:
        return (to_sparse(copy_values(row)) for row in values)


class RaggedColumn(Column[features.RaggedFeature]):
    def requests(self) -> list[KeyRequest]:
        key = self.name if self.feature.value_key is None else self.feature.value_key
        return [self._request(key)] + [
            KeyRequest(partition.key, Kind.INT, None, self.has_steps)
            for partition in self.feature.partitions
            if isinstance(partition, features.KeyedPartition)
        ]

    @cached_property
    def _blobs(self) -> BlobColumn | None:
        """If the feature has an `element`, the column of its values as one flat list."""
        if not (element := self.feature.element):
            return None
        return BlobColumn(self.requests()[0].key, element._replace(sequence=True), self.has_steps)

    def declared_bytes(self) -> int:
        return self._blobs.declared_bytes() if self._blobs else super().declared_bytes()

    def expanding_blobs(self) -> BlobColumn | None:
        return self._blobs and self._blobs.expanding_blobs()

    def decode(self, table: FeatureTable) -> Values:
        request, *others = self.requests()
        lists, counts = table.steps(request)
        stored_partitions = []
        for other in others:
            stored, other_counts = table.steps(other)
            _require_same_counts(request.key, counts, other.key, other_counts, "step")
            stored_partitions.append(stored)
        with rows_holding(counts):
            rows = self._to_rows(table, request.key, lists, stored_partitions)
        return ragged(rows, counts, self.feature.row_splits_dtype) if self.has_steps else rows

    def _to_rows(self, table: FeatureTable, key: str, lists: Lists, stored: list[Lists]) -> Ragged:
        """A row for each list, divided by the partitions from the inside out."""
        values: Values
        counts, splits_dtype = lists.counts, self.feature.row_splits_dtype
        if self._blobs:
            with rows_holding(counts):
                values = self._blobs.codec.decode(table.buffer, lists.values, None)
        else:
            values = cast(table.buffer, lists, self.feature.dtype, key)
        for partition in reversed(self.feature.partitions):
            if isinstance(partition, features.KeyedPartition):
                lengths, counts = divide(partition, stored.pop(), counts)
                values = ragged(values, lengths, splits_dtype)
            elif isinstance(partition, features.UniformRowLength):
                counts = divide_evenly(counts, partition.length, key)
                values = in_rows_of(values, partition.length, splits_dtype)
        return ragged(values, counts, splits_dtype)


class SparseColumn(Column[features.SparseFeature]):
    """Until `to_batch`, the column is a `Ragged` of `(index, value)` pairs."""

    def requests(self) -> list[KeyRequest]:
        indexes = [KeyRequest(key, Kind.INT) for key in self.feature.index_key]
        return [KeyRequest(self.feature.value_key, kind_of(self.feature.dtype)), *indexes]

    def decode(self, table: FeatureTable) -> Values:
        feature = self.feature
        lists, *indexes = map(table.lists, self.requests())
        pair = [("index", np.int64, (len(indexes),)), ("value", array_dtype(feature.dtype))]
        pairs = np.empty(len(lists.values), pair)
        pairs["value"] = cast(table.buffer, lists, feature.dtype, feature.value_key)
        for axis, (key, index) in enumerate(zip(feature.index_key, indexes, strict=True)):
            _require_same_counts(feature.value_key, lists.counts, key, index.counts, "value")
            size = feature.size[axis]
            if (place := first_true((index.values < 0) | (index.values >= size))) is not None:
                problem = f"holds the index {index.values[place]}, outside the size of {size}."
                raise error_about(key, problem, row_ids(lists.counts)[place])
            pairs["index"][:, axis] = index.values
        if not feature.already_sorted:
            pairs = pairs[np.lexsort((*pairs["index"].T[::-1], row_ids(lists.counts)))]
        return ragged(pairs, lists.counts)

    def to_batch(self, values: Ragged) -> dict[str, Any]:
        indices = np.column_stack([row_ids(values.lengths), values.values["index"]])
        shape = (len(values), *self.feature.size)
        return {self.name: Sparse(indices, values.values["value"].copy(), shape)}

    def to_records(self, values: Ragged) -> Iterable[Sparse]:
        size = self.feature.size
        return (Sparse(row["index"].copy(), row["value"].copy(), size) for row in values)


class BlobColumn(Column[features.BlobFeature]):
    """Bytes values that each hold an array, which the feature's codec decodes.

    One array per record, or a `Ragged` of them for `sequence=True` and for feature lists.
    """

    @cached_property
    def codec(self) -> BlobCodec[Any]:
        return codec_for(self.name, self.feature)

    def requests(self) -> list[KeyRequest]:
        shape_requests = [KeyRequest(key, Kind.INT) for key in self.codec.shape_keys]
        return [KeyRequest(self.name, Kind.BYTES, None, self.has_steps), *shape_requests]

    def decode(self, table: FeatureTable) -> Values:
        request = self.requests()[0]
        lists, counts = table.steps(request)
        shapes = self._stored_shapes(table, lists, counts)
        if not self.feature.sequence and (row := first_true(lists.counts != 1)) is not None:
            advice = "With sequence=True it may hold any number of values."
            if not self.has_steps and not lists.kinds[row] & _LIST_BITS:
                raise table.missing(request, row, advice)
            problem = f"has {plural(int(lists.counts[row]), 'value')}, not one. {advice}"
            raise error_about(self.name, problem, row_ids(counts)[row])
        with renumbering(lambda value: row_ids(counts).repeat(lists.counts)[value]):
            values: Values = self.codec.decode(table.buffer, lists.values, shapes)
        if self.feature.sequence:
            values = ragged(values, lists.counts)
        return ragged(values, counts) if self.has_steps else values

    def declared_bytes(self) -> int:
        return self.codec.declared_bytes(is_list=self.feature.sequence or self.has_steps)

    def expanding_blobs(self) -> BlobColumn | None:
        is_open = self.feature.sequence or self.has_steps or self.codec.fixed_bytes() is None
        return self if is_open and self.codec.may_expand else None

    def decoded_bytes(self, table: FeatureTable) -> Array:
        """The size of each record's row, without decoding it."""
        lists, counts = table.steps(self.requests()[0])
        records = row_ids(counts).repeat(lists.counts)
        if (fixed := self.codec.fixed_bytes()) is not None:
            return np.bincount(records, minlength=table.size) * float(fixed)
        shapes = self._stored_shapes(table, lists, counts)
        sizes = self.codec.decoded_bytes(table.buffer, lists.values, shapes)
        # Floats, because a header may declare a size that overflows an integer.
        return np.bincount(records, np.asarray(sizes, float), table.size)

    def _stored_shapes(self, table: FeatureTable, values: Lists, counts: Offsets) -> Shapes:
        """The shape of each value, with the dimensions that its record stores filled in."""
        if not self.codec.shape_keys:
            return None
        shape, stored = self.codec.feature.shape, {}
        records = row_ids(counts).repeat(values.counts)
        for request in self.requests()[1:]:
            lists = table.lists(request)
            is_wrong = lists.kinds == Kind.ABSENT if shape == request.key else lists.counts != 1
            if (place := first_true(is_wrong[records])) is not None:
                found = plural(int(lists.counts[records[place]]), "value")
                need = f"the shape of {quoted(self.name)} needs {quoted(request.key)}"
                problem = f"{need}, which has {found} here."
                raise SchemaError(problem, record=records[place], key=request.key)
            stored[request.key] = ragged(lists.values, lists.counts).to_list()
        if isinstance(shape, str):
            return [stored[shape][record] for record in records.tolist()]
        return [
            [stored[size][record][0] if isinstance(size, str) else size for size in shape]
            for record in records.tolist()
        ]


def ragged(values: Values, counts: Offsets, splits_dtype: Any = np.int64) -> Ragged:
    """Rows of `counts` values. Raises if the splits overflow the feature's `row_splits_dtype`."""
    splits = splits_of(counts)
    if splits[-1] >= 2**31 and splits_dtype == np.int32:
        raise SchemaError(f"{splits[-1]:,} values need row_splits_dtype='int64'.")
    return unchecked_ragged(values, splits.astype(splits_dtype, copy=False))


def require_size(
    key: str, lists: Lists, shape: tuple[int, ...], among: Array | bool = True, holder: str = ""
) -> None:
    """Raise `SchemaError` for the first list whose length is not the size of the shape.

    `among` is a mask of the lists to check, and `holder` goes before the key in the message.
    """
    size = math.prod(shape)
    if (row := first_true((lists.counts != size) & among)) is not None:
        problem = (
            f"{holder}{quoted(key)} has {plural(int(lists.counts[row]), 'value')}, but the shape "
            f"{list(shape)} takes {size:,}. If its length varies, use a RaggedFeature."
        )
        raise SchemaError(problem, record=row, key=key)


def _require_same_counts(key: str, counts: Offsets, other: str, others: Offsets, noun: str) -> None:
    if (row := first_true(counts != others)) is not None:
        problem = f"{quoted(key)} has {plural(int(counts[row]), noun)}, but {quoted(other)} has"
        raise SchemaError(f"{problem} {others[row]}.", record=row, key=other)


def divide_evenly(counts: Offsets, length: int, key: str) -> Offsets:
    """The number of rows of `length` values in lists of `counts` values."""
    row_counts, rest = np.divmod(counts, length) if length else (counts, counts)
    if (row := first_true(rest != 0)) is not None:
        found = plural(int(counts[row]), "value")
        raise error_about(key, f"has {found}, which cannot be divided into rows of {length}.", row)
    return row_counts


def divide(
    partition: features.KeyedPartition, stored: Lists, counts: Offsets
) -> tuple[Offsets, Offsets]:
    """Divide lists of `counts` values by the `stored` partition of each, such as its row lengths.

    Returns the length of every row, and the number of rows that each list gave.
    """
    numbers, list_ids = stored.values, row_ids(stored.counts)
    is_first = np.diff(list_ids, prepend=-1) != 0
    is_last = np.roll(is_first, -1)
    previous = np.where(is_first, 0, np.roll(numbers, 1))
    # `lengths` is how many values each number accounts for. In each list they must add up.
    is_wrong = (numbers < 0) | (numbers > counts[list_ids])
    if isinstance(partition, features.RowLengths):
        lengths = numbers
    elif isinstance(partition, features.RowStarts):
        lengths = np.where(is_last, counts[list_ids], np.roll(numbers, -1)) - numbers
    elif isinstance(partition, features.RowLimits):
        lengths = numbers - previous
    elif isinstance(partition, features.RowSplits):
        lengths = np.where(is_first, 0, numbers - previous)
    else:
        lengths, is_wrong = np.ones_like(numbers), numbers < previous
    is_wrong_list = lengths_of(splits_of(lengths)[splits_of(stored.counts)]) != counts
    is_wrong_list[list_ids[is_wrong | (lengths < 0)]] = True
    if (row := first_true(is_wrong_list)) is not None:
        shown = np.array2string(numbers[list_ids == row], threshold=12, separator=", ")
        problem = f"which as {type(partition).__name__} does not divide {counts[row]} values."
        raise error_about(partition.key, f"holds {shown}, {problem}", row)
    if isinstance(partition, features.RowSplits):
        return lengths[~is_first], (stored.counts - 1).clip(0)
    if not isinstance(partition, features.ValueRowIds):
        return lengths, stored.counts
    check_expansion(
        8 * int(numbers[is_last].sum(dtype=np.float64)),
        numbers.nbytes,
        f"the rows that {quoted(partition.key)} numbers",
        "Check that it holds row ids.",
        key=partition.key,
        record=int(list_ids[numbers.argmax()]) if len(numbers) else None,
    )
    row_counts = np.zeros(len(counts), np.int64)
    row_counts[list_ids[is_last]] = numbers[is_last] + 1
    rows = splits_of(row_counts)
    return np.bincount(numbers + rows[list_ids], minlength=rows[-1]), row_counts


def in_rows_of(values: Values, length: int, splits_dtype: Any) -> Values:
    if isinstance(values, Ragged):
        return unchecked_ragged(values, np.arange(0, len(values) + 1, length, dtype=splits_dtype))
    return values.reshape(len(values) // length, length, *values.shape[1:])


def copy_values(values: Any) -> Any:
    if isinstance(values, Ragged):
        return unchecked_ragged(copy_values(values.values), values.row_splits.copy())
    return values.copy()


def to_sparse(values: Values) -> Sparse:
    axes, shape = [np.arange(len(values))], [len(values)]
    while isinstance(values, Ragged):
        lengths = values.lengths
        axes = [*(axis.repeat(lengths) for axis in axes), ranges(0, lengths)]
        shape.append(int(lengths.max(initial=0)))
        values = values.values
    return Sparse(np.column_stack(axes), values, shape)
