"""From a user's `schema` argument to a decoder, inferring the schema if none is declared."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

from ..codec.decode.decoder import Decoded, Decoder, PayloadDecoder, columns_of
from ..codec.decode.messages import MessageDecoder, is_message_class
from ..codec.decode.schemaless import SchemalessDecoder
from ..codec.steps.layout import StepDecoder
from ..codec.wire.spans import Bytes, Spans
from ..errors import CorruptRecordError, SchemaError, TFRecordError, plural, quoted, warn
from ..reading.epochs import read_epochs
from ..reading.options import Settings
from ..reading.pipeline import decode_events
from ..records.block_size import BlockSizer
from ..records.blocks import Block, BlockCursor, Event
from ..records.names import partition_keys, warn_of_dropped_keys
from ..records.sequential import SequentialReader
from ..schema.schema import Schema, to_schema
from ..storage.files import SourceFile
from .stats import Statistics, StatisticsDecoder, collect_statistics
from .value_stats import Detail

# The keys to read, or None for all.
Names = list[str] | None

# A sample is counted in records. Past this many bytes, the user is told how to shorten it.
_LARGE_SAMPLE_BYTES = 256 << 20
# A search for keys stops after this many bytes, provided that it has found them.
_KEY_SEARCH_BYTES = 16 << 20
_ALL_RECORDS = 1 << 62


def is_declared(schema: object) -> bool:
    return isinstance(schema, Schema | Mapping)


def to_names(schema: Any) -> Names:
    """The keys to read, from a `schema` argument that is None or lists names."""
    if schema is None:
        return None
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


def checked_schema(files: Sequence[SourceFile], schema: Any, settings: Settings) -> Any:
    """The `schema` argument, after any warning about keys that these files cannot supply.

    Names are returned as a list, since the user may have given an iterator.
    """
    schema = schema if is_declared(schema) else to_names(schema)
    _warn_of_partitions(files, schema, settings)
    return schema


def _warn_of_partitions(files: Sequence[SourceFile], schema: Any, settings: Settings) -> None:
    """Warn if the schema includes a key that is stored only in the names of `key=value` folders."""
    if keys := partition_keys(file.name for file in files):
        wanted = list(to_schema(schema)) if is_declared(schema) else schema
        if keys := [key for key in keys if wanted is None or key in wanted]:
            with suppress(SchemaError):  # Reading will raise it, after the records before it.
                warn_of_dropped_keys(find_keys(files, settings, None, 1).missing(keys))


def declared_decoder(schema: Any) -> Decoder:
    decoder = Decoder(columns_of(to_schema(schema)))
    decoder.require_distinct_names()
    return decoder


def decoder_for(
    files: Sequence[SourceFile], schema: Any, settings: Settings, sample: int | None
) -> Decoder:
    """The decoder for a checked `schema`, inferred from `sample` records if none is declared."""
    if is_declared(schema):
        return declared_decoder(schema)
    names = to_names(schema)
    return InferredDecoder(statistics_to_infer(files, settings, names, sample), names)


def statistics_to_infer(
    files: Sequence[SourceFile],
    settings: Settings,
    names: Names,
    sample: int | None,
    detail: Detail = Detail.NONE,
) -> Statistics:
    """The statistics from which to infer the schema of a read that follows."""
    statistics, damage = sample_statistics(
        files, settings, names, sample, warn_if_large=True, detail=detail
    )
    if damage and damage.kind != "format":
        # With shuffling or random access, valid records beyond the damage can be read before it is
        # reached, so the schema has to fit them too.
        with suppress(SchemaError):
            skipping = replace(settings, on_error="skip")
            statistics, _ = sample_statistics(files, skipping, names, sample, detail=detail)
    return statistics


def decoder_or_payloads(
    files: Sequence[SourceFile], schema: Any, settings: Settings, sample: int | None
) -> Decoder:
    """The decoder for an unchecked `schema` argument, which may be `bytes` or a protobuf class."""
    if schema is bytes:
        return PayloadDecoder()
    if is_message_class(schema):
        return MessageDecoder(schema)
    return decoder_for(files, checked_schema(files, schema, settings), settings, sample)


def decoder_state(decoder: Decoder) -> dict[str, Any]:
    """A decoder from `decoder_or_payloads`, as builtins and a `Schema` or a protobuf class."""
    if isinstance(decoder, MessageDecoder):
        return {"type": "messages", "class": decoder.message_class}
    if isinstance(decoder, PayloadDecoder):
        return {"type": "bytes"}
    if isinstance(decoder, StepDecoder):
        arguments = {"offsets": decoder.windows, "prefix": decoder.prefix}
        return {"type": "steps", "episodes": decoder_state(decoder.episodes), **arguments}
    if isinstance(decoder, InferredDecoder):
        statistics = decoder.statistics.to_state()
        return {"type": "inferred", "statistics": statistics, "names": decoder.names}
    schema = Schema(
        {column.name: column.feature for column in decoder.columns if not column.has_steps},
        {column.name: column.feature for column in decoder.columns if column.has_steps},
    )
    return {"type": "declared", "schema": schema}


def decoder_from_state(state: dict[str, Any]) -> Decoder:
    """The inverse of `decoder_state`. It reads no file."""
    if state["type"] == "bytes":
        return PayloadDecoder()
    if state["type"] == "messages":
        return MessageDecoder(state["class"])
    if state["type"] == "steps":
        return StepDecoder(decoder_from_state(state["episodes"]), state["offsets"], state["prefix"])
    if state["type"] == "inferred":
        return InferredDecoder(Statistics.from_state(state["statistics"]), state["names"])
    return declared_decoder(state["schema"])


class InferredDecoder(Decoder):
    """Decodes under an inferred schema. If a record does not fit, its error says what would."""

    def __init__(self, statistics: Statistics, names: Names) -> None:
        self.statistics, self.names = statistics, names
        self.schema = statistics.schema(names)
        super().__init__(columns_of(self.schema), is_inferred=True, is_complete=names is None)
        statistics.check_column_size(min(self.block_records, statistics.records))

    def decode(self, buffer: Bytes, payloads: Spans) -> Decoded:
        try:
            return super().decode(buffer, payloads)
        except SchemaError as error:
            row, key = error.record, error.key
            if row is None or key is None:
                raise
            try:
                record = StatisticsDecoder(self.names).decode(buffer, payloads[row : row + 1])
            except TFRecordError as damage:
                damage.record = row
                raise
            explained = self.statistics.mixed_kinds_error(record) or self._mismatch(key, record)
            explained.record = row
            raise explained from None

    def _mismatch(self, key: str, record: Statistics) -> SchemaError:
        """The error for a record that does not fit, with the features that it would need."""
        combined = Statistics()
        combined.merge(self.statistics)
        combined.merge(record)
        old, new = self.schema, combined.schema(self.names)
        changed = [
            f"{quoted(name)}: {feature!r}"
            for before, after in ((old.features, new.features), (old.sequences, new.sequences))
            for name, feature in after.items()
            if before.get(name) != feature
        ]
        changes = ", ".join(changed[:5])
        was = f"was {old[key]!r}" if key in old else "never appeared"
        return SchemaError(
            "the record does not fit the schema inferred from the first "
            f"{self.statistics.records:,}, where {quoted(key)} {was}. A schema with {{{changes}}} "
            "would. Pass one, or look at all records with sample=None or "
            "infer_schema(source, sample=None).",
            key=key,
        )


def read_and_infer(
    files: Sequence[SourceFile], settings: Settings, names: Names
) -> tuple[Decoder, Generator[Event]]:
    """Read everything into memory once. Returns a decoder that fits it all, and the blocks.

    Each block is released as it is yielded, so memory never holds all the data twice.
    """
    requested = find_keys(files, settings, names) if names else Statistics()
    events: deque[Event] = deque()
    for event in read_epochs(files, settings, BlockSizer()):
        if isinstance(event, CorruptRecordError) and not settings.skips:
            raise event
        events.append(event)
    statistics = collect_statistics(events, _unreported(settings), names)
    statistics.add_absent_keys(requested)  # With `limit` or `shard`, a rare key may not occur.
    statistics.check_column_size(statistics.records)
    return InferredDecoder(statistics, names), (events.popleft() for _ in range(len(events)))


def find_keys(
    files: Sequence[SourceFile], settings: Settings, names: Names, sample: int = 16
) -> Statistics:
    """The statistics of enough of the first records to include every one of the names.

    Raises `SchemaError` for a name that no record has, so that a typing error is found at once.
    """
    return sample_statistics(files, settings, names, sample, keys_only=True)[0]


def sample_statistics(
    files: Sequence[SourceFile],
    settings: Settings,
    names: Names,
    sample: int | None,
    *,
    keys_only: bool = False,
    warn_if_large: bool = False,
    detail: Detail = Detail.NONE,
) -> tuple[Statistics, CorruptRecordError | None]:
    """The statistics of the first `sample` records, and of more if a name is not among those.

    Damage that ends the sample early is returned, not raised: the read that follows will raise it
    after the records before it. With `keys_only`, no schema will be made from the result, so a key
    may hold several kinds, and fewer records are read if they are large.
    """
    statistics, damage = Statistics(), None
    count = _ALL_RECORDS if sample is None else sample
    with peek(files, settings) as events:
        cursor = BlockCursor(events)
        while not (damage or cursor.is_spent):
            taken = cursor.take(count, _KEY_SEARCH_BYTES if keys_only else None)
            if warn_if_large and not statistics.records:
                taken = warning_if_large(taken, sample)
            try:
                collect_statistics(
                    taken,
                    _unreported(settings),
                    names,
                    detail=detail,
                    allow_mixed=keys_only,
                    into=statistics,
                )
            except CorruptRecordError as error:
                damage = error
            if statistics.records and not statistics.missing(names or ()):
                break
            count = min(4 * count, 1 << 16)
    if names and statistics.records and (missing := statistics.missing(names)):
        raise damage or _no_such_key(files, settings, missing[0])
    return statistics, damage


def _no_such_key(files: Sequence[SourceFile], settings: Settings, name: str) -> SchemaError:
    error = find_keys(files, settings, None, 100).no_such_key(name)
    error.path = files[0].name if len(files) == 1 else None
    return error


def _unreported(settings: Settings) -> Settings:
    """Settings for a preliminary pass. It skips silently, as the real pass reports the damage."""
    on_error: Any = (lambda error: None) if settings.skips else "raise"
    return replace(settings, on_error=on_error, threads=1, epochs=1)


def warning_if_large(events: Iterable[Event], sample: int | None) -> Iterator[Event]:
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


def holds_examples(files: Sequence[SourceFile], settings: Settings) -> bool:
    """False if the first record has valid checksums but is some other type of message."""
    with peek(files, settings) as events:
        first = next(events, None)
    if not isinstance(first, Block):
        return True
    try:
        list(decode_events([first[:1]], SchemalessDecoder(), Settings(on_error="skip")))
    except SchemaError:
        return False
    return True


@contextmanager
def peek(files: Sequence[SourceFile], settings: Settings) -> Iterator[Generator[Event]]:
    """The records in file order, without consuming them: even a pipe can be read again later."""
    with ExitStack() as stack:
        for file in files:
            stack.enter_context(file.rewindable())
        sizer = BlockSizer(max_records=StatisticsDecoder.block_records)
        yield stack.enter_context(
            closing(SequentialReader(files, settings.framing).in_order(sizer))
        )
