"""Columns whose bytes values each hold an array: raw bytes, tensors and images."""

from __future__ import annotations

import math
from typing import Any, TypeVar

import numpy as np

from ..errors import SchemaError, plural, quoted
from ..schema import features
from ..schema.dtypes import Array, Kind
from ..schema.splits import row_ids
from .casts import rows_holding
from .columns import Column, Values, ragged
from .lists import Lists
from .raw import decode_raw
from .spans import Offsets, Spans, to_bytes
from .table import Request, Table

_Blob = TypeVar("_Blob", bound=features.BlobFeature)

# What one value is taken to inflate to where the schema does not say. It bounds a block's records.
_UNKNOWN_BYTES = 1 << 19


class BlobColumn(Column[_Blob]):
    """One array per record, or a `Ragged` of them for `sequence=True` and for feature lists."""

    def requests(self) -> list[Request]:
        return [Request(self.name, Kind.BYTES, None, self.has_steps)]

    def decode(self, table: Table) -> Values:
        request = self.requests()[0]
        if not self.has_steps:
            return self._decode_lists(table, table.lists(request), np.arange(table.size))
        lists, counts, _ = table.steps(request)
        with rows_holding(counts):
            return ragged(self._decode_lists(table, lists, row_ids(counts)), counts)

    def _decode_lists(self, table: Table, lists: Lists, records: Offsets) -> Values:
        if self.feature.sequence:
            with rows_holding(lists.counts):
                values = self._decode_values(table, lists.values, records.repeat(lists.counts))
            return ragged(values, lists.counts)
        if np.count_nonzero(lists.counts != 1):
            row = int((lists.counts != 1).argmax())
            advice = "With sequence=True it may hold any number of values."
            if not self.has_steps and not lists.kinds[row] & 3:
                raise table.missing(self.requests()[0], row, advice)
            found = plural(int(lists.counts[row]), "value")
            raise SchemaError(
                f"{quoted(self.name)} has {found}, not one. {advice}", record=row, key=self.name
            )
        return self._decode_values(table, lists.values, records)

    def _decode_values(self, table: Table, values: Spans, records: Offsets) -> Array:
        """One row per value. Errors number the value."""
        raise NotImplementedError


class RawColumn(BlobColumn[features.RawFeature]):
    def requests(self) -> list[Request]:
        shape = self.feature.shape
        keys = [shape] if isinstance(shape, str) else [d for d in shape if isinstance(d, str)]
        return super().requests() + [Request(key, Kind.INT) for key in keys]

    def declared_bytes(self) -> int:
        return _UNKNOWN_BYTES // 8 if self.feature.compression else 8

    def _decode_values(self, table: Table, values: Spans, records: Offsets) -> Array:
        shapes = self._stored_shapes(table, records) if len(self.requests()) > 1 else None
        return decode_raw(table.buffer, values, self.feature, self.name, shapes)

    def _stored_shapes(self, table: Table, records: Offsets) -> list[list[Any]]:
        """The shape of each value, with the dimensions that its record stores filled in."""
        shape, stored = self.feature.shape, {}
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


class TensorColumn(BlobColumn[features.TensorFeature]):
    def declared_bytes(self) -> int:
        return 8 * abs(math.prod(self.feature.shape or ()))

    def _decode_values(self, table: Table, values: Spans, records: Offsets) -> Array:
        from .tensors import decode_tensors

        return decode_tensors(to_bytes(table.buffer, values).tolist(), self.feature, self.name)


class ImageColumn(BlobColumn[features.ImageFeature]):
    def declared_bytes(self) -> int:
        # Decoding dwarfs the cost of a block, and small blocks spread better over threads.
        return _UNKNOWN_BYTES * (8 if self.feature.sequence or self.has_steps else 1)

    def _decode_values(self, table: Table, values: Spans, records: Offsets) -> Array:
        from .images import decode_images

        return decode_images(to_bytes(table.buffer, values).tolist(), self.feature, self.name)
