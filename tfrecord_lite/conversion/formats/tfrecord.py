"""TFRecord as a target: payloads framed again, or columns encoded again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ...codec.decode.decoder import BlockDecoder
from ...codec.encode.columns import WithNulls
from ...codec.encode.encoder import Encoder, ExportedColumn
from ...codec.wire.frames import frame_all
from ...codec.wire.spans import Bytes, Offsets, Spans, copy_spans
from ...schema import features
from ...schema.ragged import Ragged
from ...schema.schema import Schema
from ...tables.tabular import ColumnBatch, Metadata, Presence
from ...writing.shards import Sink
from .interface import OutputSpec

# Frames that lie end to end, and their bounds.
Framed = tuple[Bytes, Offsets]


class Reframer(BlockDecoder[Framed]):
    """A block decoder that leaves each payload as it is."""

    block_records = 1 << 16

    def decode(self, buffer: Bytes, payloads: Spans) -> Framed:
        return frame_all(payloads.lengths, partial(copy_spans, buffer, payloads))


def write(path: str, batches: Iterable[Any], spec: OutputSpec) -> None:
    """Write frames as they are, or with `spec.metadata` encode `ColumnBatch`es."""
    with open(path, "wb") as file:
        sink = Sink(file.write, spec.compression)
        for batch in batches:
            for data, _ in [batch] if spec.metadata is None else to_frames(spec.metadata, batch):
                sink.write(data.data)
        sink.finish()


def to_frames(
    metadata: Metadata, batch: ColumnBatch, schema: Schema | None = None
) -> Iterator[Framed]:
    """Encode a batch under the user's schema, or else as its own metadata says."""
    if schema is None and any(
        isinstance(metadata.feature(name), features.RawFeature) for name in batch.columns
    ):
        # Only `encode_batch` adds the keys that hold a raw array's dimensions.
        schema = _schema_of(batch, metadata)
    if schema is not None:
        declared = Metadata(schema)
        columns = {
            name: _for_encoding(batch, name, declared.feature(name)) for name in batch.columns
        }
        return Encoder(schema).encode_batch(columns, None)
    exported = {name: _exported(metadata, batch, name) for name in batch.columns}
    return Encoder(metadata.schema).encode_exported(exported, len(batch))


def _schema_of(batch: ColumnBatch, metadata: Metadata) -> Schema:
    """The metadata's schema without the columns that were left out."""
    groups = metadata.schema.features, metadata.schema.sequences
    return Schema(
        *({name: group[name] for name in group if name in batch.columns} for group in groups)
    )


def _exported(metadata: Metadata, batch: ColumnBatch, name: str) -> ExportedColumn:
    column, presence = metadata.column(name), batch.presence.get(name)
    return ExportedColumn(
        _for_encoding(batch, name, metadata.feature(name)),
        is_kindless=Presence.NULL in column.when_empty
        if presence is None
        else presence == Presence.NULL,
        has_kindless_steps=column.has_null_steps,
    )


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
