"""TFRecord as a target: payloads framed again, or columns encoded again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...codec.encode.columns import WithNulls
from ...codec.encode.encoder import Encoder
from ...codec.encode.serialize import encode_frames
from ...codec.encode.values import FlatColumn
from ...codec.wire.spans import Bytes, Offsets
from ...schema import features
from ...schema.ragged import Ragged
from ...schema.schema import Schema
from ...tables import ColumnBatch, Metadata, Presence, only_features
from . import OutputSpec


class Frames(NamedTuple):
    """Frames that lie end to end."""

    data: Bytes
    bounds: Offsets


def write(path: str, batches: Iterable[Frames | ColumnBatch], spec: OutputSpec) -> None:
    encoder = TableEncoder()
    lists = ([batch] if isinstance(batch, Frames) else encoder.frames(batch) for batch in batches)
    spec.write_bytes(path, (frames.data.data for each in lists for frames in each))


class TableEncoder:
    """Encodes batches under the user's schema, or else as their own metadata says.

    It keeps its `Encoder` from batch to batch, since that judges a key's floats as a whole.
    """

    def __init__(self, schema: Schema | None = None) -> None:
        self._declared, self._schema, self._encoder = schema, schema, Encoder(schema)

    def frames(self, batch: ColumnBatch) -> Iterator[Frames]:
        schema = self._declared
        if schema is None:
            schema = only_features(batch.metadata.schema, batch.columns)
            if schema != self._schema:
                self._schema, self._encoder = schema, Encoder(schema)
        feature_of = Metadata(schema).feature
        columns = {name: _for_encoding(batch, name, feature_of(name)) for name in batch.columns}
        # Only `encode_batch` adds the keys that hold a raw array's dimensions.
        has_raw = any(isinstance(feature_of(name), features.RawFeature) for name in schema)
        if self._declared is not None or has_raw:
            return map(Frames._make, self._encoder.encode_batch(columns or [{}] * len(batch), None))
        context, feature_lists = {}, {}
        for name, column in columns.items():
            for key, flat in self._encoder.flatten_column(name, column).items():
                if flat.step_counts is None:
                    context[key] = _with_kindless_rows(flat, batch, name)
                elif batch.metadata.column(name).has_null_steps:
                    feature_lists[key] = replace(flat, has_kind=flat.counts > 0)
                else:
                    feature_lists[key] = flat
        return map(Frames._make, encode_frames(context, feature_lists or None, len(batch)))


def _with_kindless_rows(flat: FlatColumn, batch: ColumnBatch, name: str) -> FlatColumn:
    """Give the records that are null in this column a Feature with no kind."""
    blanks, presence = batch.metadata.column(name).blanks, batch.presence.get(name)
    is_null = Presence.NULL in blanks if presence is None else presence == Presence.NULL
    if flat.rows is None or not np.any(is_null):
        return flat
    counts, has_kind = np.zeros(len(batch), np.int64), np.zeros(len(batch), bool)
    counts[flat.rows], has_kind[flat.rows] = flat.counts, True
    rows = (has_kind | is_null).nonzero()[0]
    return replace(flat, counts=counts[rows], has_kind=has_kind[rows], rows=rows)


def _for_encoding(batch: ColumnBatch, name: str, feature: features.Feature | None) -> Any:
    """The rows that hold a list, with arrays where nested lists stand for them."""
    column, is_present = batch.columns[name], None
    if isinstance(column, WithNulls):
        column, is_present = column.values, column.is_present
    elif name in batch.presence and batch.presence[name].any():
        is_present = batch.presence[name] == Presence.LIST
        column = column[is_present]
    feature = getattr(feature, "element", None) or feature
    if isinstance(feature, features.BlobFeature) and isinstance(column, Ragged):
        column = [_to_arrays(row) for row in column]
    return column if is_present is None else WithNulls(column, is_present)


def _to_arrays(rows: Any) -> Any:
    """One array if the rows are even, or else a list of them. A lone string stands for itself."""
    if not isinstance(rows, Ragged):
        return rows[0] if rows.dtype == object and len(rows) == 1 else rows
    values = _to_arrays(rows.values) if isinstance(rows.values, Ragged) else rows.values
    if isinstance(values, np.ndarray) and len(set(rows.lengths.tolist())) == 1:
        return values.reshape(len(rows), int(rows.lengths[0]), *values.shape[1:])
    return list(map(_to_arrays, rows))
