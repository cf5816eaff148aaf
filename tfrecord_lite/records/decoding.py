"""The decode step: the one loop that maps a decoder over fetched blocks.

Everything that decodes runs `decode_events`. A decoder gives columns, and a `finish` function makes
of those whatever the caller needs: statistics, Arrow arrays, pictures.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from copy import copy
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np

from ..codec.decode.decoder import BLOCK_OUTPUT_BYTES, BlockDecoder, Decoded, Decoder
from ..codec.decode.protobuf_fallback import OTHER_PAYLOAD_ADVICE, decode_with_fallback
from ..codec.encode.serialize import Fragment, concatenated, field, list_entry, spans_of
from ..codec.wire.fields import CONTEXT_TAG, find_maps, scan
from ..codec.wire.frames import FRAMING_BYTES, is_valid_payload
from ..codec.wire.spans import Bytes, Spans, pack
from ..errors import CorruptRecordError, SchemaError, TFRecordError, renumbering
from ..schema.dtypes import Array, Kind, object_array
from ..schema.ragged import row_holding
from ..storage.parallel import ordered_map
from .blocks import BLOCK_BYTES, Block, BlockSizer, Event, merge
from .frame_reader import Framing
from .large import large_decoder

ORIGIN_PATH, ORIGIN_RECORD, ORIGIN_STEP = "origin:path", "origin:record", "origin:step"


class MixedDecoder(Decoder):
    """Stands for the `decoders` of unlike sources. File `i` belongs to `source_of_file[i]`.

    Their columns cannot be joined, so a block's columns are whole records and the source of each.
    """

    def __init__(self, decoders: Sequence[Decoder], source_of_file: Array) -> None:
        super().__init__([])
        self.decoders, self.source_of_file = decoders, source_of_file
        self.block_records = min(decoder.block_records for decoder in decoders)

    def split(self, block: Block) -> Iterator[tuple[Decoder, Array]]:
        """Each decoder that the block needs, with its rows."""
        sources = self.source_of_file[block.files]
        for source in np.unique(sources).tolist():
            yield self.decoders[source], (sources == source).nonzero()[0]

    def empty(self) -> Decoded:
        return Decoded(0, [np.empty(0, object), self.source_of_file[:0]])

    def to_records(self, decoded: Decoded) -> Iterator[Any]:
        # Copied, since a batch that is filled up after damage holds a record twice.
        return map(copy, decoded.columns[0])


def sizer_for(
    decoder: BlockDecoder[Any],
    batch_size: int = 1,
    max_records: int | None = None,
    threads: int = 1,
) -> BlockSizer:
    """A sizer for one pass of this decoder. Give it to the fetch step and to `decode_events`."""
    records = decoder.block_records * _block_scale(threads)
    records = min(records, max_records or records)
    target_bytes = decoder.block_bytes or BLOCK_BYTES * _block_scale(threads)
    return BlockSizer(batch_size, records, target_bytes, large_decoder(decoder))


def _block_scale(threads: int) -> int:
    """Threads take turns at the interpreter between NumPy calls, so longer calls gain a sixth."""
    return 2 if threads > 1 else 1


def decode_events(
    events: Iterable[Event],
    decoder: BlockDecoder[Any],
    framing: Framing,
    sizer: BlockSizer | None = None,
    *,
    finish: Callable[[Any], Any] | None = None,
    threads: int = 1,
    origin: bool = False,
    starts_small: bool = False,
) -> Generator[tuple[Block, Any] | CorruptRecordError]:
    """Each block with its result, and between them the error of each record that is skipped.

    Any other error is raised after all the records before it have been given, on any number of
    threads.

    Args:
        events: What the fetch step gives.
        decoder: Turns a block into columns. It sees partition keys as if they were stored.
        framing: Damaged records are skipped if it `recovers`.
        sizer: The one that the events are fetched with, if batches are to be made.
        finish: Maps each decoded block, on the threads. Its errors are treated as the decoder's.
        threads: How many blocks to decode at once.
        origin: Whether to set each decoded block's `origin`.
        starts_small: Do not wait to fill the first block, which from a small file that repeats
            could take thousands of epochs.
    """
    sizer = sizer or BlockSizer(max_records=decoder.block_records)
    max_records = sizer.max_records

    def decode(block: Block) -> tuple[Block, Any, Any]:
        decoded = _decoded(block, decoder) if block.decoded is None else block.decoded
        if origin:
            decoded = replace(decoded, origin=origin_of(block))
        return block, decoded, finish(decoded) if finish else decoded

    blocks = _cut(_join_small(events, max_records, starts_small), decoder, sizer)
    with closing(ordered_map(partial(_around_errors, decode, framing), blocks, threads)) as lists:
        for result in chain.from_iterable(lists):
            if _ends_reading(result, framing):
                raise result
            if isinstance(result, CorruptRecordError):
                yield result
                continue
            block, decoded, finished = result
            if isinstance(decoded, Decoded):  # Small ints grow eightfold when decoded.
                fitting = decoded.records_per_block() * _block_scale(threads)
                sizer.max_records = min(max_records, fitting)
            yield block, finished


def decode_valid(
    events: Iterable[Event], decoder: BlockDecoder[Any], origin: bool = False
) -> Iterator[tuple[Block, Any]]:
    """As `decode_events`, for a look that leaves it to the real pass to report damage."""
    results = decode_events(events, decoder, Framing(recovers=True), origin=origin)
    return (result for result in results if isinstance(result, tuple))


def _decoded(block: Block, decoder: BlockDecoder[Any]) -> Any:
    if not isinstance(decoder, MixedDecoder):
        whole = with_partitions(block, decoder.wants)
        return decoder.decode(whole.buffer, whole.payloads)
    records = np.empty(len(block), object)
    for own, rows in decoder.split(block):
        with renumbering(rows.item):
            records[rows] = object_array(list(own.to_records(_decoded(block[rows], own))))
    return Decoded(len(block), [records, decoder.source_of_file[block.files]])


def _expanded_bytes(block: Block, decoder: BlockDecoder[Any]) -> Array | None:
    if not isinstance(decoder, MixedDecoder):
        return decoder.expanded_bytes(block.buffer, block.payloads)
    sizes = np.zeros(len(block))
    for own, rows in decoder.split(block):
        if (own_sizes := _expanded_bytes(block[rows], own)) is not None:
            sizes[rows] = own_sizes
    return sizes


def _join_small(events: Iterable[Event], max_records: int, starts_small: bool) -> Iterator[Event]:
    """Join neighbouring small blocks, since decoding has a fixed cost for each block.

    With `starts_small`, the first block is passed on at once and the joined ones double in size
    from there, so that what is read ahead stays in proportion to what has been used.
    """
    pending: list[Block] = []
    # How full the pending blocks make one that is worth decoding, from 0 to 1.
    fullness, records_given = 0.0, 0 if starts_small else max_records

    def flush() -> Iterator[Block]:
        nonlocal pending, fullness, records_given
        if pending:
            block, pending, fullness = merge(pending), [], 0.0
            records_given += len(block)
            yield block

    for event in events:
        if (
            not isinstance(event, Block)
            or event.decoded is not None
            or (size := event.payload_bytes) >= BLOCK_BYTES // 8
        ):
            yield from flush()
            yield event
        elif len(event):
            if pending and event.sources is not pending[-1].sources:  # Files are numbered anew.
                yield from flush()
            # A few records that were picked from a block still keep its whole buffer alive.
            held = 0 if pending and event.buffer is pending[-1].buffer else len(event.buffer)
            enough = max(1, min(records_given, max_records // 2))
            fullness += max(len(event) / enough, 4 * size / BLOCK_BYTES, held / (4 * BLOCK_BYTES))
            pending.append(event)
            if fullness >= 1:
                yield from flush()
    yield from flush()


def _cut(events: Iterable[Event], decoder: BlockDecoder[Any], sizer: BlockSizer) -> Iterator[Event]:
    """The events in blocks whose size is bounded both before and after decoding."""
    for event in events:
        if not isinstance(event, Block):
            yield event
            continue
        start = 0
        while start < len(event):
            size = sizer.first_block(event.payloads.lengths[start:], sizer.max_records)
            sizer.position += size
            block = event if size == len(event) else event[start : start + size]
            yield from _bounded(block, decoder)
            start += size


def _bounded(block: Block, decoder: BlockDecoder[Any]) -> Iterator[Block]:
    """The block in parts that each decode to `BLOCK_OUTPUT_BYTES` at most, or have one record."""
    is_divisible = len(block) > 1 and block.decoded is None
    try:
        sizes = _expanded_bytes(block, decoder) if is_divisible else None
    except TFRecordError:  # Decoding will report the bad record. The others must still be measured.
        yield from _bounded(block[: len(block) // 2], decoder)
        yield from _bounded(block[len(block) // 2 :], decoder)
        return
    if sizes is None:
        yield block
        return
    # After a huge size, a sum of floats would round the others away.
    splits, start = np.append(0, np.minimum(sizes, 2 * BLOCK_OUTPUT_BYTES).cumsum()), 0
    while start < len(block):
        end = max(start + 1, int(row_holding(splits, splits[start] + BLOCK_OUTPUT_BYTES)))
        yield block[start:end]
        start = end


def _around_errors(decode: Callable[[Block], Any], framing: Framing, event: Event) -> list[Any]:
    """The decoded parts of a block and the errors between them, up to one that ends reading."""
    results: list[Any] = []
    pending = [event]
    while pending and not (results and _ends_reading(results[-1], framing)):
        if not isinstance(item := pending.pop(), Block):
            results.append(item)
        elif len(item):
            try:
                results.append(decode(item))
            except TFRecordError as error:
                if error.record is None or error.path is not None:
                    raise
                # An earlier record may hold another error, so those before this one are decoded
                # again. Halving the rest keeps many errors from costing their square.
                row, middle = error.record, (error.record + 1 + len(item)) // 2
                located = _locate(error, item, row, framing)
                pending += [item[middle:], item[row + 1 : middle], located, item[:row]]
    return results


def _ends_reading(result: object, framing: Framing) -> bool:
    is_skipped = framing.recovers and isinstance(result, CorruptRecordError)
    return isinstance(result, TFRecordError) and not is_skipped


def _locate(error: TFRecordError, block: Block, row: int, framing: Framing) -> TFRecordError:
    """The decoder's error with its file, record and offset."""
    cause, ((start, end),) = error.__cause__, block.payloads[row : row + 1].bounds()
    if isinstance(error, CorruptRecordError) and error.key is None:
        # A first record that does not parse, but whose checksum is right, is probably not
        # damaged. The file holds some other type of message.
        is_other_message = block.numbers[row] == 0 and (
            framing.checks_payloads or is_valid_payload(block.buffer.data, start, end)
        )
        error_type = SchemaError if is_other_message else CorruptRecordError
        error = error_type(error.args[0] + " " + OTHER_PAYLOAD_ADVICE)
    located = block.locate(error, row)
    located.__cause__ = cause
    if isinstance(located, CorruptRecordError):
        located.size = end - start + FRAMING_BYTES
    return located


def origin_of(block: Block) -> dict[str, Array]:
    """The columns that `origin=True` adds."""
    files, rows = np.unique(block.files, return_inverse=True)
    names = object_array([block.sources[file].name for file in files.tolist()])
    origin = {ORIGIN_PATH: names[rows], ORIGIN_RECORD: block.numbers.astype(np.int64)}
    return origin if block.steps is None else origin | {ORIGIN_STEP: block.steps.astype(np.int64)}


def with_partitions(block: Block, wants: Callable[[str], bool] = lambda key: True) -> Block:
    """The block with the wanted keys of its files' `key=value` folders among its features.

    They are written into the payloads, so that every decoder, and inference, treats them as stored
    keys. They go first: of two entries with one key the last counts, so a record's own key wins.
    """
    files = [0] if len(block.sources) == 1 else np.bincount(block.files).nonzero()[0].tolist()
    entries = [
        b"".join(_entry(*item) for item in block.sources[file].partitions.items() if wants(item[0]))
        for file in files
    ]
    if not any(entries):
        return block
    added, spans = pack(entries)
    prepend = partial(_prepend_entries, spans_of(added, spans[np.searchsorted(files, block.files)]))
    buffer, payloads = decode_with_fallback(
        prepend, block.buffer, block.payloads, wants_lists=True, reject_other_messages=True
    )
    return replace(block, buffer=buffer, payloads=payloads)


@lru_cache(maxsize=4096)
def _entry(key: str, value: bytes) -> bytes:
    return list_entry(key, Kind.BYTES, [value])


def _prepend_entries(entries: Fragment, buffer: Bytes, payloads: Spans) -> tuple[Bytes, Spans]:
    """Make `0A length features rest` into `0A length entries features rest`."""
    # Once it has our entries, another kind of message would pass for an Example. So check first.
    scan(buffer, payloads)
    features, _ = find_maps(buffer, payloads)
    has_features = (payloads.lengths > 0) & (buffer[payloads.starts] == CONTEXT_TAG)
    rest = np.where(has_features, features.ends, payloads.starts)
    head = field(CONTEXT_TAG, concatenated([entries, spans_of(buffer, features)]))
    tail = spans_of(buffer, Spans(rest, payloads.ends - rest))
    return concatenated([head, tail]).pack(len(payloads))
