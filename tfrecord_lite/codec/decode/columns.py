"""The last stage of decoding: one class per feature type, from a `FeatureTable` to a column.

A column is an array or a `Ragged` with one row per record, so that it can be sliced and joined
freely. Padding and sparse indices depend on the batch, and are added by `to_batch`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from ...errors import SchemaError, plural, quoted
from ...limits import check_expansion
from ...schema import features
from ...schema.dtypes import Array, DType, Kind, array_dtype, dtype_name, kind_of, zero_of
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
from ..wire.spans import Offsets, Spans
from .lists import Lists, cast, rows_holding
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
        raise NotImplementedError

    def decode(self, table: FeatureTable) -> Values:
        """The column of one block, with a row for each record."""
        raise NotImplementedError

    def declared_bytes(self) -> int:
        """An estimate of the size of one record's row, from the schema alone."""
        return 8

    def may_expand(self) -> bool:
        """Whether a row can be far larger than both its stored bytes and `declared_bytes`."""
        return False

    def decoded_bytes(self, table: FeatureTable) -> Array:
        """The size of each record's row, without decoding it. Called only if `may_expand`."""
        raise NotImplementedError

    def to_batch(self, values: Any) -> dict[str, Any]:
        """The entries that this column adds to a batch."""
        return {self.name: values}

    def to_records(self, values: Any) -> Iterable[Any]:
        """Each record's value. Arrays are copies, so that keeping one does not keep its block."""
        if isinstance(values, Ragged):
            return map(copy_values, values)
        return iter(values) if values.ndim == 1 else map(np.ndarray.copy, values)

    def _request(self, key: str, dtype: DType, size: int | None = None) -> KeyRequest:
        """The request for the values of a list."""
        kind = kind_of(dtype)
        # Single numbers stay int64 until they are cast, so that all of them are decoded together.
        int_dtype = dtype_name(dtype) if kind == Kind.INT and size != 1 else "int64"
        ignore_empty_kind = getattr(self.feature, "ignore_empty_kind", False)
        return KeyRequest(key, kind, size, self.has_steps, ignore_empty_kind, int_dtype)

    def _per_list(
        self, table: FeatureTable, decode: Callable[..., Values], splits_dtype: Any = np.int64
    ) -> Values:
        """Decode the requested lists: one per record, or one per step under a further `Ragged`."""
        requests = self.requests()
        if not self.has_steps:
            return decode(*map(table.lists, requests))
        steps = [table.steps(request) for request in requests if request.has_steps]
        counts = steps[0].counts
        for request, other in zip(requests[1:], steps[1:], strict=False):
            _require_same_counts(requests[0].key, counts, request.key, other.counts, "step")
        with rows_holding(counts):
            return ragged(decode(*(step.lists for step in steps)), counts, splits_dtype)


class FixedLenColumn(Column[features.FixedLenFeature]):
    def requests(self) -> list[KeyRequest]:
        return [self._request(self.name, self.feature.dtype, math.prod(self.feature.shape))]

    def declared_bytes(self) -> int:
        return 8 * math.prod(self.feature.shape)

    def decode(self, table: FeatureTable) -> Values:
        (request,) = self.requests()
        lists, shape, default = table.lists(request), self.feature.shape, self.feature.default_value
        has_kind = lists.kinds & _LIST_BITS != 0
        all_present = np.count_nonzero(has_kind) == table.size
        if not all_present and default is None:
            raise table.missing(request, int(has_kind.argmin()), DEFAULT_ADVICE)
        require_size(self.name, lists, shape, None if all_present else has_kind)
        values = cast(table.buffer, lists, self.feature.dtype, self.name)
        if all_present:
            return values.reshape(table.size, *shape)
        column = np.empty((table.size, *shape), values.dtype)
        column[...] = default
        rows = has_kind.nonzero()[0]
        column[rows] = values.reshape(len(rows), *shape)
        return column


class PaddedColumn(Column[features.FixedLenSequenceFeature]):
    def requests(self) -> list[KeyRequest]:
        return [self._request(self.name, self.feature.dtype)]

    def decode(self, table: FeatureTable) -> Values:
        (request,) = self.requests()
        shape = self.feature.shape
        if self.has_steps:
            lists, counts, is_absent = table.steps(request)
        else:
            lists = table.lists(request)
            counts = divide_evenly(lists.counts, math.prod(shape), self.name)
            is_absent = lists.kinds == Kind.ABSENT
        if not self.feature.allow_missing and np.count_nonzero(is_absent):
            advice = "If it may be absent, pass allow_missing=True."
            raise table.missing(request, int(is_absent.argmax()), advice)
        with rows_holding(counts if self.has_steps else np.ones_like(counts)):
            if self.has_steps:
                require_size(self.name, lists, shape, holder="a step of ")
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
            fill = zero_of(self.feature.dtype) if values.dtype == object else None
        return {self.name: values.to_dense(fill), self.name + LENGTH_SUFFIX: lengths}


class VarLenColumn(Column[features.VarLenFeature]):
    def requests(self) -> list[KeyRequest]:
        return [self._request(self.name, self.feature.dtype)]

    def decode(self, table: FeatureTable) -> Values:
        def decode_lists(lists: Lists) -> Ragged:
            return ragged(cast(table.buffer, lists, self.feature.dtype, self.name), lists.counts)

        return self._per_list(table, decode_lists)

    def to_batch(self, values: Ragged) -> dict[str, Any]:
        return {self.name: to_sparse(values)}

    def to_records(self, values: Ragged) -> Iterable[Sparse]:
        return (to_sparse(copy_values(row)) for row in values)


class RaggedColumn(Column[features.RaggedFeature]):
    def requests(self) -> list[KeyRequest]:
        key = self.name if self.feature.value_key is None else self.feature.value_key
        return [self._request(key, self.feature.dtype)] + [
            KeyRequest(partition.key, Kind.INT, None, self.has_steps)
            for partition in self.feature.partitions
            if isinstance(partition, features.KeyedPartition)
        ]

    def decode(self, table: FeatureTable) -> Values:
        key, splits_dtype = self.requests()[0].key, self.feature.row_splits_dtype

        def decode_lists(lists: Lists, *stored_partitions: Lists) -> Ragged:
            values: Values = self._innermost(table, lists, key)
            counts, stored = lists.counts, list(stored_partitions)
            for partition in reversed(self.feature.partitions):
                if isinstance(partition, features.KeyedPartition):
                    splits, counts = divide(partition, stored.pop(), counts)
                    values = unchecked_ragged(values, narrow_splits(splits, splits_dtype))
                elif isinstance(partition, features.UniformRowLength):
                    counts = divide_evenly(counts, partition.length, key)
                    values = in_rows_of(values, partition.length, splits_dtype)
            return ragged(values, counts, splits_dtype)

        return self._per_list(table, decode_lists, splits_dtype)

    def _innermost(self, table: FeatureTable, lists: Lists, key: str) -> Array:
        return cast(table.buffer, lists, self.feature.dtype, key)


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
            is_outside = (index.values < 0) | (index.values >= feature.size[axis])
            if np.count_nonzero(is_outside):
                position = is_outside.argmax()
                raise SchemaError(
                    f"{quoted(key)} holds the index {index.values[position]}, outside the size of "
                    f"{feature.size[axis]}.",
                    record=row_ids(lists.counts)[position],
                    key=key,
                )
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
        if not self.has_steps:
            return self._decode_lists(table, table.lists(request), np.arange(table.size))
        lists, counts, _ = table.steps(request)
        with rows_holding(counts):
            return ragged(self._decode_lists(table, lists, row_ids(counts)), counts)

    def _decode_lists(self, table: FeatureTable, lists: Lists, records: Offsets) -> Values:
        if self.feature.sequence:
            with rows_holding(lists.counts):
                values = self._decode_values(table, lists.values, records.repeat(lists.counts))
            return ragged(values, lists.counts)
        if np.count_nonzero(lists.counts != 1):
            row = int((lists.counts != 1).argmax())
            advice = "With sequence=True it may hold any number of values."
            if not self.has_steps and not lists.kinds[row] & _LIST_BITS:
                raise table.missing(self.requests()[0], row, advice)
            found = plural(int(lists.counts[row]), "value")
            raise SchemaError(
                f"{quoted(self.name)} has {found}, not one. {advice}", record=row, key=self.name
            )
        return self._decode_values(table, lists.values, records)

    def _decode_values(self, table: FeatureTable, values: Spans, records: Offsets) -> Array:
        """One row per value. `records` has the record that each value belongs to."""
        return self.codec.decode(table.buffer, values, self._stored_shapes(table, records))

    def declared_bytes(self) -> int:
        return self.codec.declared_bytes(is_list=self.feature.sequence or self.has_steps)

    def may_expand(self) -> bool:
        is_open = self.feature.sequence or self.has_steps or self.codec.fixed_bytes() is None
        return is_open and self.codec.may_expand()

    def decoded_bytes(self, table: FeatureTable) -> Array:
        request = self.requests()[0]
        if self.has_steps:
            lists, counts, _ = table.steps(request)
            records = row_ids(counts).repeat(lists.counts)
        else:
            lists = table.lists(request)
            records = row_ids(lists.counts)
        if (fixed := self.codec.fixed_bytes()) is not None:
            return np.bincount(records, minlength=table.size) * float(fixed)
        shapes = self._stored_shapes(table, records)
        sizes = self.codec.decoded_bytes(table.buffer, lists.values, shapes)
        # Floats, because a header may declare a size that overflows an integer.
        return np.bincount(records, np.asarray(sizes, np.float64), table.size)

    def _stored_shapes(self, table: FeatureTable, records: Offsets) -> Shapes:
        """The shape of each value, with the dimensions that its record stores filled in."""
        if not self.codec.shape_keys:
            return None
        shape, stored = self.codec.keyed_shape, {}
        for request in self.requests()[1:]:
            lists = table.lists(request)
            is_wrong = lists.kinds == Kind.ABSENT if shape == request.key else lists.counts != 1
            if np.count_nonzero(is_wrong[records]):
                place = int(is_wrong[records].argmax())
                raise SchemaError(
                    f"the shape of {quoted(self.name)} needs {quoted(request.key)}, which has "
                    f"{plural(int(lists.counts[records[place]]), 'value')} here.",
                    record=place,
                    key=request.key,
                )
            stored[request.key] = ragged(lists.values, lists.counts).to_list()
        if isinstance(shape, str):
            return [stored[shape][record] for record in records.tolist()]
        return [
            [stored[size][record][0] if isinstance(size, str) else size for size in shape]
            for record in records.tolist()
        ]


class RaggedBlobColumn(RaggedColumn):
    """For a `RaggedFeature` with an `element`. Its values are those of a flat list of blobs."""

    @cached_property
    def _flat(self) -> BlobColumn:
        element: Any = self.feature.element
        return BlobColumn(self.requests()[0].key, element._replace(sequence=True), self.has_steps)

    def _innermost(self, table: FeatureTable, lists: Lists, key: str) -> Array:
        with rows_holding(lists.counts):
            return self._flat.codec.decode(table.buffer, lists.values, None)

    def declared_bytes(self) -> int:
        return self._flat.declared_bytes()

    def may_expand(self) -> bool:
        return self._flat.may_expand()

    def decoded_bytes(self, table: FeatureTable) -> Array:
        return self._flat.decoded_bytes(table)


def ragged(values: Values, counts: Offsets, splits_dtype: Any = np.int64) -> Ragged:
    return unchecked_ragged(values, narrow_splits(splits_of(counts), splits_dtype))


def narrow_splits(splits: Offsets, dtype: Any) -> Array:
    """Cast row splits to the feature's `row_splits_dtype`, or raise if they overflow it."""
    if splits[-1] >= 2**31 and dtype == np.int32:
        raise SchemaError(f"{splits[-1]:,} values need row_splits_dtype='int64'.")
    return splits.astype(dtype, copy=False)


def require_size(
    key: str, lists: Lists, shape: tuple[int, ...], among: Array | None = None, holder: str = ""
) -> None:
    """Raise `SchemaError` for the first list whose length is not the size of the shape.

    `among` is a mask of the lists to check, and `holder` goes before the key in the message.
    """
    size = math.prod(shape)
    is_wrong = lists.counts != size if among is None else (lists.counts != size) & among
    if np.count_nonzero(is_wrong):
        row = int(is_wrong.argmax())
        raise SchemaError(
            f"{holder}{quoted(key)} has {plural(int(lists.counts[row]), 'value')}, but the shape "
            f"{list(shape)} takes {size:,}. If its length varies, use a RaggedFeature.",
            record=row,
            key=key,
        )


def _require_same_counts(key: str, counts: Offsets, other: str, others: Offsets, noun: str) -> None:
    if np.count_nonzero(counts != others):
        row = int((counts != others).argmax())
        raise SchemaError(
            f"{quoted(key)} has {plural(int(counts[row]), noun)}, but {quoted(other)} has "
            f"{others[row]}.",
            record=row,
            key=other,
        )


def divide_evenly(counts: Offsets, length: int, key: str) -> Offsets:
    """The number of rows of `length` values in lists of `counts` values."""
    row_counts, rest = np.divmod(counts, length) if length else (counts, counts)
    if np.count_nonzero(rest):
        row = int(rest.nonzero()[0][0])
        raise SchemaError(
            f"{quoted(key)} has {plural(int(counts[row]), 'value')}, which cannot be divided into "
            f"rows of {length}.",
            record=row,
            key=key,
        )
    return row_counts


def divide(
    partition: features.KeyedPartition, stored: Lists, counts: Offsets
) -> tuple[Offsets, Offsets]:
    """Divide lists of `counts` values by the `stored` partition of each, such as its row lengths.

    Returns the row splits over all the values, and the number of rows that each list gave.
    """
    numbers, list_ids = stored.values, row_ids(stored.counts)
    is_first = np.diff(list_ids, prepend=-1) != 0
    is_last = np.diff(list_ids, append=len(counts)) != 0
    is_wrong, is_wrong_list = numbers < 0, (stored.counts == 0) & (counts > 0)
    if isinstance(partition, features.RowLengths):
        is_wrong_list |= lengths_of(splits_of(numbers)[stored.splits]) != counts
    else:
        is_wrong |= (np.diff(numbers, prepend=0) < 0) & ~is_first
    if isinstance(partition, features.ValueRowIds):
        is_wrong_list |= stored.counts != counts
    else:  # Also for lengths, whose sum could otherwise overflow to the right total.
        is_wrong |= numbers > counts[list_ids]
    if isinstance(partition, features.RowStarts | features.RowSplits):
        is_wrong |= is_first & (numbers != 0)
    if isinstance(partition, features.RowLimits | features.RowSplits):
        is_wrong |= is_last & (numbers != counts[list_ids])
    is_wrong_list[list_ids[is_wrong]] = True
    if is_wrong_list.any():
        row = int(is_wrong_list.argmax())
        shown = np.array2string(numbers[list_ids == row], threshold=12, separator=", ")
        raise SchemaError(
            f"{quoted(partition.key)} holds {shown}, which as {type(partition).__name__} does not "
            f"divide {counts[row]} values.",
            record=row,
            key=partition.key,
        )
    if isinstance(partition, features.RowLengths):
        return splits_of(numbers), stored.counts
    if isinstance(partition, features.ValueRowIds):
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
        return splits_of(np.bincount(numbers + rows[list_ids], minlength=rows[-1])), row_counts
    positions = numbers + splits_of(counts)[list_ids]
    if isinstance(partition, features.RowStarts):
        return np.append(positions, counts.sum()), stored.counts
    if isinstance(partition, features.RowLimits):
        return np.append(0, positions), stored.counts
    return np.append(0, positions[~is_first]), (stored.counts - 1).clip(0)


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
