"""The stream behind `read_arrow`. Arrow fixes its types before the first batch is read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from ..codec.decode.decoder import BlockDecoder, Decoded
from ..codec.decode.large import LargeRecordDecoder
from ..codec.wire.spans import Bytes, Spans, pack
from ..errors import SchemaError
from ..inference.schemas import declared_decoder, first_records, is_declared, statistics_to_infer
from ..inference.values import Detail
from ..reading.options import Settings
from ..reading.reader import Reader, decoded_blocks
from ..schema.schema import to_schema
from ..storage.files import SourceFile
from .arrow import changed_type_error, pa, to_record_batch
from .tabular import (
    ColumnBatch,
    ColumnBatchDecoder,
    Metadata,
    declared_metadata,
    open_metadata,
    with_text,
)


def open_reader(
    files: Sequence[SourceFile],
    schema: Any,
    settings: Settings,
    batch_size: int | None,
    sample: int | None,
) -> Any:
    """A `RecordBatchReader` for a checked `schema` argument."""
    if is_declared(schema):
        declared_decoder(schema)  # Refuses keys that collide.
        decoder = _ArrowDecoder(declared_metadata(to_schema(schema)))
        decoder.types = _declared_types(files, decoder, settings)
    else:
        statistics = statistics_to_infer(files, settings.framing, schema, sample, Detail.TEXT)
        advice = (
            f" The columns were inferred from the first {statistics.records:,} records. Look at "
            "all of them with sample=None, or pass a schema."
        )
        metadata = with_text(open_metadata(statistics), statistics)
        decoder = _ArrowDecoder(metadata, is_complete=schema is None, advice=advice)
        statistics.check_column_size(min(decoder.block_records, statistics.records))
        decoder.types = decoder.decode(*pack([])).schema

    def batches() -> Iterator[Any]:
        with closing(Reader(files, settings).decoded(decoder, batch_size or 1)) as blocks:
            for block in blocks:
                size = batch_size or len(block)
                yield from (block.slice(start, size) for start in range(0, len(block), size))

    return pa.RecordBatchReader.from_batches(decoder.types, batches())


class _ArrowDecoder(BlockDecoder[Any]):
    """Decodes a block into a record batch, which has the `types` once those are set.

    `advice` is added to the error for a record that does not fit.
    """

    def __init__(self, metadata: Metadata, is_complete: bool = False, advice: str = "") -> None:
        self._metadata, self._advice = metadata, advice
        self._decoder = ColumnBatchDecoder(metadata, is_complete)
        self.block_records = self._decoder.block_records
        self.types: Any = None

    def block_sizes(self, buffer: Bytes, payloads: Spans) -> Iterator[int]:
        return self._decoder.block_sizes(buffer, payloads)

    def decode(self, buffer: Bytes, payloads: Spans) -> Any:
        return self._to_arrow(partial(self._decoder.decode, buffer, payloads))

    def wants(self, key: str) -> bool:
        return self._decoder.wants(key)

    def for_large_records(self) -> LargeRecordDecoder | None:
        return self._decoder.for_large_records()

    def from_columns(self, decoded: Decoded) -> Any:
        return self._to_arrow(partial(self._decoder.from_columns, decoded))

    def _to_arrow(self, decode: Callable[[], ColumnBatch]) -> Any:
        """Call `decode` and convert its result. Errors from either step get the `advice`."""
        try:
            batch = to_record_batch(decode(), self._metadata)
        except SchemaError as error:
            if error.key is not None:
                error.args = (error.args[0] + self._advice,)
            raise
        if self.types is None or batch.schema == self.types:
            return batch
        return pa.record_batch(list(map(_as_field, batch.columns, self.types)), schema=self.types)


def _declared_types(files: Sequence[SourceFile], decoder: _ArrowDecoder, settings: Settings) -> Any:
    """The Arrow schema. Where a feature leaves its rank or dtype open, the first value tells."""
    types = decoder.decode(*pack([])).schema
    if not any(map(_is_open, types.types)):
        return types
    # The read that follows reports any damage.
    quiet = replace(settings, on_error=lambda error: None, progress=False, threads=1)
    with (
        first_records(files, quiet.framing) as events,
        closing(decoded_blocks(events, decoder, quiet)) as batches,
    ):
        for batch in batches:
            pairs = zip(types, batch.schema, strict=True)
            types = pa.schema([new if _is_open(old.type) else old for old, new in pairs])
            if not any(map(_is_open, types.types)):
                break
    return types


def _is_open(kind: Any) -> bool:
    """Whether this is the type of a column that has had no value to take its type from."""
    return _is_open(kind.value_type) if pa.types.is_list(kind) else pa.types.is_null(kind)


def _as_field(column: Any, field: Any) -> Any:
    if column.type != field.type and not _is_open(column.type):
        is_list = pa.types.is_list(column.type)
        row = int((column.value_lengths().to_numpy() > 0).argmax()) if is_list else 0
        raise changed_type_error(field.name, field.type, column.type, row)
    return column.cast(field.type)
