"""From a user's `schema` argument to a decoder, inferring the schema if none is declared.

`open_cursor` is how everything looks at data before it reads it: inference, `convert`, the
commands, and the collator that tries a transform.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ..codec.decode.columns import BlobColumn
from ..codec.decode.decoder import (
    BlockDecoder,
    Decoded,
    Decoder,
    PayloadDecoder,
    columns_of,
    is_message_class,
)
from ..codec.decode.schemaless import SchemalessDecoder
from ..codec.encode.values import leaves
from ..codec.wire.spans import Bytes, Spans
from ..errors import CorruptRecordError, SchemaError, plural, quoted, renumbering, warn
from ..records.blocks import Block, BlockCursor, BlockSizer, Event
from ..records.decoding import decode_events, decode_valid
from ..records.frame_reader import Framing, OnDamage
from ..records.numbered import Records
from ..records.stream import stream
from ..schema.features import ImageFeature
from ..schema.schema import Schema, to_schema
from ..storage.files import File, peeking
from .statistics import Detail, KeyStats, Statistics, collect_statistics, statistics_of

# The keys to read, or None for all.
Names: TypeAlias = list[str] | None
FilesOrRecords: TypeAlias = Sequence[File] | Records

# A sample is counted in records. Past this many bytes, the user is told how to shorten it.
_LARGE_SAMPLE_BYTES = 256 << 20
# A search for keys stops after this many bytes, provided that it has found them.
_KEY_SEARCH_BYTES = 16 << 20
ALL_RECORDS = 1 << 62


@contextmanager
def open_cursor(
    source: FilesOrRecords,
    framing: Framing,
    likely_count: int = ALL_RECORDS,
    consumes: bool = False,
) -> Iterator[BlockCursor]:
    """A cursor, whose `take` gives the next records up to a number of them and of bytes.

    It reads ahead by about `likely_count` at most. Unless it `consumes` the records, even a pipe
    can be read again afterwards.
    """
    sizer = BlockSizer(max_records=min(likely_count, SchemalessDecoder.block_records))
    if isinstance(source, Records):
        with closing(_in_growing_reads(source, sizer)) as events:
            yield BlockCursor(events)
    else:
        with peeking([] if consumes else source), closing(stream(source, framing, sizer)) as events:
            yield BlockCursor(events)


def first_decoded(
    source: FilesOrRecords,
    framing: Framing,
    decoder: BlockDecoder[Any],
    count: int = ALL_RECORDS,
    max_bytes: int | None = None,
    **options: Any,
) -> Generator[Any]:
    """The first records, decoded with the `options` of `decode_events`.

    Damage is passed over, since the read that follows reports it.
    """
    framing = replace(framing, recovers=True)
    with open_cursor(source, framing, count) as cursor:
        results = decode_events(cursor.take(count, max_bytes), decoder, framing, **options)
        yield from (result[1] for result in results if isinstance(result, tuple))


def _in_growing_reads(records: Records, sizer: BlockSizer) -> Generator[Event]:
    start = 0
    while start < len(records):
        end = min(len(records), start + min(start + 16, sizer.max_records))
        yield from records.read(np.arange(start, end), sizer)
        start = end


def holds_examples(source: FilesOrRecords, framing: Framing) -> bool:
    """False if the first record has valid checksums but is some other type of message."""
    with open_cursor(source, framing) as cursor:
        first = next(cursor.take(1), None)
    try:
        if isinstance(first, Block):
            list(decode_valid([first], SchemalessDecoder()))
    except SchemaError:
        return False
    return True


def checked_schema(schema: Any, payloads: bool = False) -> Any:
    """A `schema` argument as None, a list of keys or a `Schema`.

    With `payloads` it may also be `bytes` or a message class.
    """
    if schema is None or (payloads and (schema is bytes or is_message_class(schema))):
        return schema
    if isinstance(schema, Mapping):
        declared_decoder(schema := to_schema(schema))
        return schema
    if isinstance(schema, Iterable) and not isinstance(schema, str | bytes):
        names = list(schema)
        if all(isinstance(name, str) for name in names):
            return names
    advice = " For undecoded records, use read_records." if schema is bytes else ""
    if is_message_class(schema):
        advice = " Messages have no columns: read them with `read`, a Dataset or the loader."
    elif is_message_class(type(schema)):
        raise SchemaError(f"give the class {type(schema).__name__} as the schema, not a message.")
    raise SchemaError(
        f"a schema is a dict of features, a Schema or a list of names, not {schema!r}.{advice}"
    )


def declared_decoder(schema: Any) -> Decoder:
    decoder = Decoder(columns_of(to_schema(schema)))
    decoder.require_distinct_names()
    return decoder


def decoder_for(
    source: FilesOrRecords, schema: Any, framing: Framing, sample: int | None
) -> Decoder:
    """The decoder for a `checked_schema`, inferred from `sample` records if none is declared."""
    if isinstance(schema, list | None):
        return InferredDecoder(sample_statistics(source, framing, schema, sample), schema)
    if not isinstance(schema, Schema):
        return PayloadDecoder(None if schema is bytes else schema)
    decoder = declared_decoder(schema)
    offer_first_images(decoder, source, framing)
    return decoder


def offer_first_images(decoder: Decoder, source: FilesOrRecords, framing: Framing) -> None:
    """Let the decoder look at the first images, should it meet what may be a mask."""
    if isinstance(source, Records) or all(file.access != "once" for file in source):
        for column in decoder.columns:
            if isinstance(column, BlobColumn) and isinstance(column.feature, ImageFeature):
                column.codec.first_values = partial(_first_bytes, source, framing, column.name)


def _first_bytes(source: FilesOrRecords, framing: Framing, key: str) -> list[bytes]:
    """The bytes values of a key in the first few records."""
    decoder = SchemalessDecoder([key])
    blocks = first_decoded(source, framing, decoder, 16, _KEY_SEARCH_BYTES)
    lists = [list(record.values()) for block in blocks for record in decoder.to_records(block)]
    return [value for value in leaves(lists) if isinstance(value, bytes)]


class InferredDecoder(Decoder):
    """Decodes under an inferred schema. If a record does not fit, its error says what would."""

    def __init__(self, statistics: Statistics, names: Names) -> None:
        self.statistics, self.names = statistics, names
        columns = columns_of(statistics.schema(names))
        super().__init__(columns, is_inferred=True, is_complete=names is None)
        statistics.check_column_size(min(self.block_records, statistics.records))

    def decode(self, buffer: Bytes, payloads: Spans) -> Decoded:
        try:
            return super().decode(buffer, payloads)
        except SchemaError as error:
            row, key = error.record, error.key
            if row is None or key is None:
                raise
            with renumbering(lambda _: row):
                stored = SchemalessDecoder(self.names).decode(buffer, payloads[row : row + 1])
            record = statistics_of(stored)
            explained = self.statistics.mixed_kinds_error(record) or self._mismatch(key, record)
            explained.record = row
            raise explained from None

    def _mismatch(self, key: str, record: Statistics) -> SchemaError:
        """The error for a record that does not fit, with the features that it would need."""
        record.merge(self.statistics)
        old, new = self.statistics.schema(self.names), record.schema(self.names)
        changed = [name for name in new if old.get(name) != new[name]]
        changes = ", ".join(f"{quoted(name)}: {new[name]!r}" for name in changed[:5])
        was = f"was {old[key]!r}" if key in old else "never appeared"
        return SchemaError(
            "the record does not fit the schema inferred from the first "
            f"{self.statistics.records:,}, where {quoted(key)} {was}. A schema with {{{changes}}} "
            "would. Pass one, or look at all records with sample=None or "
            "infer_schema(source, sample=None).",
            key=key,
        )


def read_and_infer(
    events: Iterable[Event], source: FilesOrRecords, framing: Framing, names: Names
) -> tuple[Decoder, Generator[Event]]:
    """Read the source's events into memory. Returns a decoder that fits them all, and the events.

    Each block is released as it is yielded, so memory never holds all the data twice.
    """
    requested = find_keys(source, framing, names) if names else Statistics()
    kept: deque[Event] = deque()
    for event in events:
        if isinstance(event, CorruptRecordError) and not framing.recovers:
            raise event
        kept.append(event)
    statistics = collect_statistics(kept, framing, names)
    for key, stats in requested.keys.items():  # With `limit` or `shard`, a rare key may not occur.
        statistics.keys.setdefault(key, KeyStats(kinds=stats.kinds_with_values or stats.kinds))
    statistics.check_column_size(statistics.records)
    return InferredDecoder(statistics, names), (kept.popleft() for _ in range(len(kept)))


def find_keys(
    source: FilesOrRecords,
    framing: Framing,
    names: Names,
    sample: int = 16,
    limit: int = ALL_RECORDS,
) -> Statistics:
    """The statistics of enough of the first records to include every one of the names.

    Raises `SchemaError` for a name that none of the first `limit` records has, so that a typing
    error is found at once.
    """
    return sample_statistics(source, framing, names, sample, keys_only=True, limit=limit)


def sample_statistics(
    source: FilesOrRecords,
    framing: Framing,
    names: Names,
    sample: int | None,
    detail: Detail = Detail.NONE,
    keys_only: bool = False,
    limit: int = ALL_RECORDS,
    on_damage: OnDamage | None = None,
) -> Statistics:
    """The statistics of the first `sample` records, and of more if a name is not among those.

    Damage is left for the read that follows to raise, after the records before it. A caller with no
    such read gives `on_damage`, and uses a pipe up. With `keys_only`, no schema will be made from
    the result, so a key may hold several kinds, and fewer records are read if they are large.
    """
    statistics, count = Statistics(), ALL_RECORDS if sample is None else sample
    options: Any = {"detail": detail, "allow_mixed": keys_only, "on_damage": on_damage}
    try:
        with open_cursor(source, framing, consumes=on_damage is not None) as cursor:
            while count and not cursor.is_spent:
                taken = cursor.take(count, _KEY_SEARCH_BYTES if keys_only else None)
                if not (keys_only or statistics.records):
                    taken = _warning_if_large(taken, sample)
                collect_statistics(taken, framing, names, into=statistics, **options)
                if statistics.records and not statistics.missing(names):
                    break
                count = min(4 * count, 1 << 16, limit - cursor.position)
    except CorruptRecordError as damage:
        if on_damage or (statistics.records and statistics.missing(names)):
            raise
        if not (keys_only or framing.recovers or damage.kind == "format"):
            # With shuffling or random access, valid records beyond the damage can be read before
            # it is reached, so the schema has to fit them too.
            with suppress(SchemaError):
                skipping = replace(framing, recovers=True)
                return sample_statistics(source, skipping, names, sample, detail)
    if statistics.records and (missing := statistics.missing(names)):
        files = source.files if isinstance(source, Records) else source
        where = "" if count else f" in the first {plural(limit, 'record')}"
        absent = find_keys(source, framing, None, 100).no_such_key(missing[0], where)
        absent.path = files[0].name if len(files) == 1 else None
        raise absent
    return statistics


def _warning_if_large(events: Iterable[Event], sample: int | None) -> Iterator[Event]:
    """Pass the events on, and warn once if a sample of this many records takes many bytes."""
    records = size = 0
    for event in events:
        if sample and isinstance(event, Block) and size <= _LARGE_SAMPLE_BYTES:
            records, size = records + len(event), size + event.payload_bytes
            if size > _LARGE_SAMPLE_BYTES:
                warn(
                    f"inferring the schema has read {size >> 20:,} MiB in "
                    f"{plural(records, 'record')}, and its sample is the first {sample:,}. "
                    "To start sooner, pass a schema or a smaller sample=."
                )
        yield event
