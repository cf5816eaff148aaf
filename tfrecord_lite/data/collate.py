"""Stacking single records back into a batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..codec.columns import ragged
from ..codec.decoder import Decoded, Decoder, concatenate_values
from ..errors import SchemaError, listing
from ..schema.dtypes import object_array
from ..schema.ragged import Ragged, Sparse
from ..schema.splits import row_ids

Transform = Callable[[Any], Any]


class Record(dict[str, Any]):
    """A dict that knows which of its values a transform made, and what stacks it."""

    changed: frozenset[str] = frozenset()
    collator: Collator

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Collator:
    """Values keep the column type of their schema. What a transform makes is stacked by its looks."""

    def __init__(self, decoder: Decoder, transform: Transform | None) -> None:
        self._decoder, self._transform = decoder, transform
        self.has_transform = transform is not None

    def records(self, decoded: Decoded) -> list[Any]:
        records = self._decoder.to_records(decoded)
        return list(records if self._transform is None else map(self._transformed, records))

    def batch(self, decoded: Decoded) -> Any:
        if self._transform is None or not len(decoded):
            return self._decoder.to_batch(decoded)
        return self(self.records(decoded))

    def _transformed(self, record: Any) -> Any:
        assert self._transform is not None
        before = dict(record) if isinstance(record, dict) else {}
        after = self._transform(record)
        if after is None:
            raise TypeError("the transform returned None: it should return the record")
        if type(after) is dict:
            after = Record(after)
            after.changed = frozenset(
                key for key, value in after.items() if before.get(key) is not value
            )
        return after

    @cached_property
    def _empty(self) -> Decoded:
        return self._decoder.empty()

    def __call__(self, records: Sequence[Any]) -> Any:
        records = list(records)
        if not records:
            return self._decoder.to_batch(self._empty)
        if isinstance(records[0], tuple):
            return tuple(stack(items) for items in zip(*records, strict=True))
        if not isinstance(records[0], Mapping):
            return stack(records)
        columns = {
            column.name: (column, empty)
            for column, empty in zip(self._decoder.columns, self._empty.columns, strict=False)
        }
        changed = set().union(*(getattr(record, "changed", ()) for record in records))
        batch: dict[str, Any] = {}
        for key, items in _by_key(records).items():
            if key in columns and key not in changed and not isinstance(items[0], Sparse):
                column, empty = columns[key]
                batch |= column.to_batch(_like(empty, items))
            else:
                batch[key] = stack(items)
        return batch


def _by_key(records: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    for record in records:
        if record.keys() != records[0].keys():
            odd = sorted(map(str, record.keys() ^ records[0].keys()))
            raise SchemaError(f"only some records of a batch have {listing(odd)}.", key=odd[0])
    return {key: [record[key] for record in records] for key in records[0]}


def _like(empty: Any, items: list[Any]) -> Any:
    """The items as a column of the same type as an empty one."""
    if isinstance(empty, Ragged):
        lengths = np.fromiter(map(len, items), np.int64, len(items))
        return ragged(concatenate_values(items), lengths, empty.row_splits.dtype)
    return object_array(items) if empty.dtype == object and empty.ndim == 1 else stack(items)


def stack(items: Sequence[Any]) -> Any:
    """An array if the shapes agree, a `Ragged` if only the lengths differ, or else objects."""
    first = items[0]
    if isinstance(first, np.number | np.bool_):
        return np.array(items)
    if isinstance(first, Mapping):
        return {key: stack(values) for key, values in _by_key(items).items()}
    if isinstance(first, Sparse):
        rows = row_ids(np.array([len(item.values) for item in items]))
        indices = np.column_stack([rows, np.concatenate([item.indices for item in items])])
        shape = [len(items), *np.max([item.dense_shape for item in items], axis=0)]
        return Sparse(indices, np.concatenate([item.values for item in items]), shape)
    if isinstance(first, Ragged):
        return ragged(
            concatenate_values(items), np.array(list(map(len, items))), first.row_splits.dtype
        )
    if (
        not isinstance(first, int | float | complex | list | tuple)
        and not hasattr(first, "__array__")
    ) or isinstance(first, str | bytes):
        return object_array(list(items))
    arrays = list(map(_to_array, items))
    if len({array.shape for array in arrays}) == 1:
        return np.stack(arrays)
    if len({(array.ndim, array.shape[1:]) for array in arrays}) == 1:
        # `[]` would otherwise turn a column of ints into floats.
        filled = [array for array in arrays if len(array)]
        return ragged(np.concatenate(filled), np.array(list(map(len, arrays))))
    return object_array(arrays)


def _to_array(item: Any) -> Any:
    try:
        array = np.asarray(item)
    except ValueError:
        return object_array(list(item))
    return np.array(item, object) if array.dtype.kind in "SU" else array
