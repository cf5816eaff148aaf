"""The decode step: the one loop that maps a decoder over fetched blocks.

Everything that decodes runs `decode_events`, and differs only in the events and the decoder that it
passes. `decode_blocks` adds `on_error` and progress, and `decode_files` adds planning and fetching.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

from ..codec.decode.decoder import BlockDecoder, Decoded
from ..codec.decode.protobuf_fallback import OTHER_PAYLOAD_ADVICE, UnparsableError
from ..codec.wire.frames import FRAMING_BYTES, is_valid_payload
from ..errors import CorruptRecordError, SchemaError, TFRecordError
from ..progress import Progress
from ..records.block_size import BLOCK_BYTES, BlockSizer
from ..records.blocks import Block, Event, join_small_blocks
from ..storage.files import SourceFile
from ..storage.parallel import map_in_threads
from .damage import Reporter
from .epochs import read_epochs
from .options import Settings

_Result = TypeVar("_Result")


def decode_files(
    files: Sequence[SourceFile],
    decoder: BlockDecoder[_Result],
    settings: Settings,
    batch_size: int = 1,
) -> Generator[_Result]:
    """Every record that the settings ask for, decoded block by block."""
    target_bytes, large_records = decoder.block_bytes or BLOCK_BYTES, decoder.for_large_records()
    sizer = BlockSizer(batch_size, decoder.block_records, target_bytes, large_records)
    with closing(read_epochs(files, settings, sizer)) as events:
        yield from decode_blocks(events, decoder, settings, sizer)


def decode_blocks(
    events: Iterable[Event],
    decoder: BlockDecoder[_Result],
    settings: Settings,
    sizer: BlockSizer | None = None,
) -> Generator[_Result]:
    """The decoded blocks. Skipped records go to `on_error`."""
    with (
        closing(decode_events(events, decoder, settings, sizer)) as results,
        Reporter(settings.on_error) as report,
        Progress(settings.progress) as progress,
    ):
        for block, decoded in report.without_errors(results):
            if not settings.shuffle:  # Earlier files are finished, so their warnings are complete.
                report.flush(except_path=block.names[block.files[0]])
            progress.add(len(block))
            yield decoded


def decode_events(
    events: Iterable[Event],
    decoder: BlockDecoder[_Result],
    settings: Settings,
    sizer: BlockSizer | None = None,
) -> Generator[tuple[Block, _Result] | CorruptRecordError]:
    """Each block with its result, and between them the error of each record that is skipped.

    Any other error is raised after all the records before it have been given, on any number of
    threads. Pass the `sizer` that the events are fetched with, if batches are to be made.
    """
    sizer = sizer or BlockSizer(max_records=decoder.block_records)
    max_records = sizer.max_records
    # Filling the first block from a small file could take thousands of epochs.
    joined = join_small_blocks(events, max_records, starts_small=settings.epochs != 1)
    decode = partial(_decode_around_errors, decoder, settings)
    with closing(map_in_threads(decode, _cut(joined, decoder, sizer), settings.threads)) as lists:
        for results in lists:
            for result in results:
                if not isinstance(result, TFRecordError):
                    if isinstance(result[1], Decoded):  # Small ints grow eightfold when decoded.
                        sizer.max_records = min(max_records, result[1].records_per_block())
                    yield result
                elif settings.skips and isinstance(result, CorruptRecordError):
                    yield result
                else:
                    raise result


def _cut(events: Iterable[Event], decoder: BlockDecoder[Any], sizer: BlockSizer) -> Iterator[Event]:
    """The events in blocks whose size is bounded both before and after decoding."""
    for event in events:
        if not isinstance(event, Block):
            yield event
            continue
        for rows in sizer.split(event.payloads.lengths):
            block = event if rows == slice(0, len(event)) else event[rows]
            if block.decoded is not None:
                yield block
                continue
            start = 0
            for count in decoder.for_files(block.files).block_sizes(block.buffer, block.payloads):
                yield block if count == len(block) else block[start : start + count]
                start += count


def _decode_around_errors(
    decoder: BlockDecoder[_Result], settings: Settings, event: Event
) -> list[tuple[Block, _Result] | TFRecordError]:
    """The decoded parts of a block and the errors between them, up to one that ends reading."""
    results: list[tuple[Block, _Result] | TFRecordError] = []
    pending = [event]
    while pending:
        item = pending.pop()
        if not isinstance(item, Block):
            results.append(item)
            if not (settings.skips and isinstance(item, CorruptRecordError)):
                break
        elif len(item):
            try:
                results.append((item, _decode(decoder, item)))
            except TFRecordError as error:
                if error.record is None:
                    raise
                # An earlier record may hold another error, so those before this one are decoded
                # again. Halving the rest keeps a block with many errors from costing their square.
                row, middle = error.record, (error.record + 1 + len(item)) // 2
                located = _locate(error, item, row, settings.checksums)
                pending += [item[middle:], item[row + 1 : middle], located, item[:row]]
    return results


def _decode(decoder: BlockDecoder[_Result], block: Block) -> _Result:
    if block.decoded is not None:
        return decoder.from_columns(block.decoded)
    return decoder.for_files(block.files).decode(block.buffer, block.payloads)


def _locate(error: TFRecordError, block: Block, row: int, is_checked: bool) -> TFRecordError:
    """The decoder's error with its file, record and offset."""
    cause = error.__cause__
    if isinstance(error, UnparsableError):
        # A first record that does not parse, but whose checksum is right, is probably not damaged.
        # The file holds some other type of message.
        ((start, end),) = block.payloads[row : row + 1].bounds()
        is_other_message = block.numbers[row] == 0 and (
            is_checked or is_valid_payload(block.buffer.data, start, end)
        )
        error_type = SchemaError if is_other_message else CorruptRecordError
        error = error_type(error.args[0] + " " + OTHER_PAYLOAD_ADVICE)
    located = block.locate(error, row)
    located.__cause__ = cause
    if isinstance(located, CorruptRecordError):
        located.size = int(block.payloads.lengths[row]) + FRAMING_BYTES
    return located
