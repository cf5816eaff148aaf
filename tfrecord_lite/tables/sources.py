"""Any source as the stored records of a table, and `read_arrow`, which streams that table.

A `Dataset` with a transform, or of steps, has records that no file holds. `Rewritten` encodes those
as they are read, so that what follows treats them as it does any others.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import tables
from ..codec.decode.decoder import Decoded
from ..codec.encode.encoder import Encoder
from ..codec.wire.spans import pack
from ..errors import SchemaError, numbering
from ..inference.schemas import (
    Names,
    checked_schema,
    first_decoded,
    offer_first_images,
    sample_statistics,
)
from ..inference.statistics import Detail
from ..limits import optional_number
from ..reading.collate import Collator
from ..reading.options import ReadOptions, Settings, to_settings
from ..reading.reader import Reader
from ..reading.sources import AnySource, Part, open_source
from ..records.blocks import Event, Origins
from ..records.decoding import decode_events
from ..records.frame_reader import Framing
from ..records.numbered import Records, concatenated
from ..schema.dtypes import Array
from ..schema.schema import Schema, SchemaLike
from ..storage.files import File
from ..writing.writer import serialized
from . import merged_schemas, only_features

if TYPE_CHECKING:
    from typing_extensions import Unpack

# A transform's results may be far larger than its records, so its blocks are made smaller.
_ASSUMED_GROWTH = 8


def read_arrow(
    source: AnySource,
    schema: SchemaLike | None = None,
    *,
    batch_size: int | None = None,
    sample: int | None = 1000,
    **options: Unpack[ReadOptions],
) -> Any:
    """Stream the records as an Arrow table, for pandas, Polars, DuckDB and the like.

    Args:
        source: Anything that `read` takes. A `Dataset` brings its schema, and its transform's
            results are the rows.
        schema: A `Schema` or a dict of features. The dtype `str` gives strings and `bytes` gives
            binary, each axis of a shape is a level of lists, and nothing is null or padded. With a
            list of the keys to read, or None for all keys, the columns are inferred: one value per
            record is a scalar, an absent key is null, and UTF-8 text is strings.
        batch_size: The most records in a record batch. By default, a batch is a few megabytes.
        sample: Columns are inferred from this many records, in file order. With None they are
            inferred from all, which reads the source twice.
        **options: Those of `read`.

    Returns:
        A `pyarrow.RecordBatchReader`, which can be read once. For pandas, use its
        `read_pandas(types_mapper=pd.ArrowDtype)`: otherwise integers with nulls become floats.

    Raises:
        ImportError: If pyarrow is not installed.
        FileNotFoundError: If the source has no files.
        CorruptRecordError: If a file is damaged, unless `on_error` says otherwise.
        SchemaError: If a record does not fit the columns, whether they were given or inferred.

    Example:
        >>> table = tfr.read_arrow("train.tfrecord", ["name", "tokens"]).read_all()
        >>> table.slice(1, 1).to_pylist()
        [{'name': 'n1', 'tokens': [0, 1]}]
    """
    from . import arrow  # It loads pyarrow.

    settings = to_settings(options)
    batch_size = optional_number("batch_size", batch_size, least=1)
    sample = optional_number("sample", sample, least=1)
    stored = open_stored(source, *split_schema(schema), settings)
    reader, origin = Reader(stored.data, stored.settings), stored.settings.origin
    framing, advice, statistics = settings.framing, "", None
    if stored.schema is not None:
        metadata = tables.declared_metadata(stored.schema)
    else:
        statistics = sample_statistics(reader.source, framing, stored.names, sample, Detail.TEXT)
        metadata = tables.inferred_metadata(statistics, stored.features, is_sample=True)
        metadata = tables.with_text(metadata, statistics)
        advice = (
            f" The columns were inferred from the first {statistics.records:,} records. Look at "
            "all of them with sample=None, or pass a schema."
        )
    metadata = tables.with_origin(metadata) if origin else metadata
    is_complete = stored.schema is None and stored.names is None
    decoder = tables.TableDecoder(metadata, is_complete)
    offer_first_images(decoder, reader.source, framing)
    if statistics:
        statistics.check_column_size(min(decoder.block_records, statistics.records))

    def to_arrow(decoded: Decoded) -> Any:
        return arrow.to_record_batch(decoder.to_table(decoded))

    # Arrow fixes a stream's types before its first batch is read.
    first = first_decoded(reader.source, framing, decoder, finish=to_arrow, origin=origin)
    with closing(first):
        types = arrow.settled_types(to_arrow(decoder.empty()).schema, first)

    def batches() -> Iterator[Any]:
        blocks = reader.decoded(
            decoder, batch_size or 1, lambda d: arrow.with_types(to_arrow(d), types)
        )
        try:
            with closing(blocks):
                for block in blocks:
                    size = batch_size or len(block)
                    yield from (block.slice(start, size) for start in range(0, len(block), size))
        except SchemaError as error:
            if error.key is not None:
                error.args = (error.args[0] + advice,)
            raise

    return arrow.pa.RecordBatchReader.from_batches(types, batches())


class StoredSource(NamedTuple):
    """The records to make a table of.

    Attributes:
        data: Files, or the records of `Dataset`s.
        settings: How to read them. With `origin`, its columns are to be added.
        schema: The features of exactly the columns to make, if they are declared.
        names: Otherwise the keys to keep, or None for all.
        features: With `Rewritten` records, the features of whichever keys they turn out to have.
        parts: One for each `Dataset`.
    """

    data: Records | Sequence[File]
    settings: Settings
    schema: Schema | None = None
    names: Names = None
    features: Schema | None = None
    parts: Sequence[Part] = ()

    @property
    def files(self) -> Sequence[File]:
        return self.data.files if isinstance(self.data, Records) else self.data


def split_schema(schema: Any) -> tuple[Schema | None, Names]:
    """A `schema` argument as its features, or else as its list of keys."""
    schema = checked_schema(schema)
    return (schema, None) if isinstance(schema, Schema) else (None, schema)


def open_stored(
    source: Any, schema: Schema | None, names: Names, settings: Settings
) -> StoredSource:
    """The call's `schema` and `names` have the last word over those of a `Dataset`."""
    opened = open_source(source, settings := replace(settings))
    if not (parts := opened.parts):
        return StoredSource(opened.data, settings, schema, names)
    own = [None if part.decoder.is_inferred else part.decoder.schema for part in parts]
    # Where their schemas differ, only the stored values are common to them all.
    declared = own[0] if own.count(own[0]) == len(own) else None
    if any(map(_is_unstored, parts)) or any(part.keys != parts[0].keys for part in parts):
        parts = [part.with_schema(names) for part in parts]
        records = [
            Rewritten(part, schema, settings.origin)
            if _is_unstored(part) or part.keys is not None
            else part.records
            for part in parts
        ]
        features = merged_schemas(declared or Schema(), schema or Schema())
        settings.origin = False  # It is among their keys by now.
        return StoredSource(concatenated(records), settings, features=features, parts=parts)
    if schema is None and declared:
        schema = parts[0].with_schema(names).decoder.schema
    names = parts[0].keys if names is None else names
    return StoredSource(opened.data, settings, schema, names, parts=parts)


def _is_unstored(part: Part) -> bool:
    return part.transform is not None or not part.records.are_frames


class Rewritten(Records):
    """What a `Dataset` gives, stored by the call's schema or else by the `Dataset`'s features."""

    def __init__(self, part: Part, schema: Schema | None, origin: bool) -> None:
        self._part, self._schema, self._origin = part, schema or Schema(), origin
        self._collator = Collator([part])
        # By the keys of the results, since a feature whose key was dropped would be missed.
        self._encoders: dict[frozenset[str], Encoder] = {}
        self.files = list(map(_without_partitions, part.records.files))
        self.checksums = part.records.checksums
        self.mean_size = _ASSUMED_GROWTH * part.records.mean_size

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_encoders": {}}

    def __len__(self) -> int:
        return len(self._part.records)

    def size_of(self, numbers: Array) -> Array:
        return _ASSUMED_GROWTH * self._part.records.size_of(numbers)

    def origins(self, numbers: Array) -> Origins:
        return self._part.records.origins(numbers)

    def read_block(self, numbers: Array) -> Iterator[Event]:
        # Damage is passed on in its place, for the caller to raise or skip.
        framing = Framing(checks_payloads=self.checksums, recovers=True)
        events, decoder = self._part.records.read_block(numbers), self._part.decoder
        results = decode_events(events, decoder, framing, finish=self._encode, origin=self._origin)
        for result in results:
            if isinstance(result, tuple):
                buffer, payloads = pack(result[1])
                yield replace(result[0], buffer=buffer, payloads=payloads, sources=self.files)
            else:
                yield result

    def _encode(self, decoded: Decoded) -> list[bytes]:
        payloads = list(numbering(map(self._encode_row, self._collator.records(decoded))))
        for encoder in self._encoders.values():
            encoder.finish()
        return payloads

    def _encode_row(self, row: Any) -> bytes:
        if not isinstance(row, Mapping):
            return serialized(row)
        if (encoder := self._encoders.get(keys := frozenset(row))) is None:
            if len(self._encoders) >= 64:  # Keys may come from the data.
                self._encoders.clear()
            own = only_features(self._part.decoder.schema or Schema(), keys)
            self._encoders[keys] = encoder = Encoder(merged_schemas(own, self._schema))
        return b"".join(encoder.encode_row(row, None))


def _without_partitions(file: File) -> File:
    """The transform has seen those keys, and may have dropped them."""
    if file.partitions:
        file = copy(file)
        file.partitions = {}
    return file
