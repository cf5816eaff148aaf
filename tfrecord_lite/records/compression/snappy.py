"""Snappy, in the two layouts that hold TFRecord files. Neither has a magic number or a checksum.

A *block* is a 4-byte big-endian size, and that many bytes of raw Snappy data, which start with
their inflated size as a varint. TensorFlow's `SNAPPY` writes blocks end to end. Hadoop writes them
in groups, each after the 4-byte inflated size of the group.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from ...codec.wire.frames import FRAMING_BYTES, HEADER_BYTES, is_valid_header
from ...errors import Message, import_extra, option_hint
from ...storage.files import Readable
from ..read_buffer import DecompressionError, PieceDecompressor, ReadBuffer, Reopen

_SIZE_BYTES = 4
_EMPTY_GROUP = bytes(_SIZE_BYTES)
_VARINT = re.compile(rb"[\x80-\xff]{0,4}[\x00-\x7f]")
# Enough for a few empty groups, the sizes, and the Snappy data of a frame header.
_HEAD_BYTES = 64
# A copy takes 3 bytes and gives at most 64.
_MAX_RATIO = 22
# TensorFlow gives a large record a block of its own, so a block may be as large as a record may.
# Other blocks hold many records, and 256 KiB by default, so this size is always allowed.
_ALLOWED_BLOCK_BYTES = 1 << 24


def is_snappy(head: bytes) -> bool:
    """Whether a file that starts with these bytes inflates to a valid frame header, or is empty."""
    if head == _EMPTY_GROUP:  # What Spark writes for a partition with no records.
        return True
    return _starts_with_frame(head) or _starts_with_frame(_first_hadoop_block(head))


def snappy_reader(raw: Readable, reopen: Reopen | None, max_bytes: int) -> PieceDecompressor:
    cramjam = import_extra("cramjam", "snappy", "Reading a Snappy file")
    max_block_bytes = max(max_bytes + FRAMING_BYTES, _ALLOWED_BLOCK_BYTES)
    return PieceDecompressor(_pieces(ReadBuffer(raw), max_block_bytes, cramjam))


def _pieces(stored: ReadBuffer, max_bytes: int, cramjam: Any) -> Iterator[Any]:
    """Each block's output, or its error. After an error, the next block may still be valid."""
    stored.fill(_HEAD_BYTES)
    head = bytes(stored.view[:_HEAD_BYTES])
    has_groups = not _starts_with_frame(head) and bool(
        head.startswith(_EMPTY_GROUP) or _sizes(_first_hadoop_block(head))
    )
    left_in_group = 0
    while stored.fill(1) or left_in_group > 0:
        is_whole = stored.fill(_SIZE_BYTES + 5)
        start = bytes(stored.view[: _SIZE_BYTES + 5])
        if has_groups and not left_in_group and len(start) >= _SIZE_BYTES:
            left_in_group = int.from_bytes(start[:_SIZE_BYTES], "big")
            stored.advance(_SIZE_BYTES)
            continue
        sizes = _sizes(start)
        if sizes is None or (has_groups and sizes[1] > left_in_group):
            problem = "is damaged (a block has impossible sizes)" if is_whole else "is cut short"
            yield DecompressionError(f"the snappy stream {problem}")
            return
        size, inflated = sizes
        left_in_group -= inflated if has_groups else 0
        if inflated > max_bytes:
            yield _too_large(inflated)
        elif not stored.fill(size):
            yield DecompressionError("the snappy stream is cut short")
            return
        else:
            yield _inflate(stored.view[_SIZE_BYTES:size], cramjam)
        stored.discard(size)


def _inflate(data: memoryview, cramjam: Any) -> Any:
    try:
        return cramjam.snappy.decompress_raw(data)
    except cramjam.DecompressionError as error:
        reason = str(error).removeprefix("snappy: ")
        return DecompressionError(f"the snappy stream is damaged: {reason}")


def _too_large(inflated: int) -> DecompressionError:
    return DecompressionError(
        Message(
            f"a snappy block inflates to {inflated:,} bytes, which is past the limit",
            option_hint("max_inflated_bytes", text=" that {} sets"),
        )
    )


def _sizes(block: bytes) -> tuple[int, int] | None:
    """A block's stored size, with its own 4 bytes, and its inflated size, if the two can agree."""
    if not (varint := _VARINT.match(block, _SIZE_BYTES)):
        return None
    size = int.from_bytes(block[:_SIZE_BYTES], "big")
    inflated = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(varint[0]))
    # The upper bound is Snappy's own, for data that does not compress.
    is_possible = inflated / _MAX_RATIO < size <= 32 + inflated + inflated // 6
    return (_SIZE_BYTES + size, inflated) if is_possible else None


def _first_hadoop_block(head: bytes) -> bytes:
    return re.sub(rb"\A(\0{4})+", b"", head)[_SIZE_BYTES:]


def _starts_with_frame(block: bytes) -> bool:
    """Whether the start of a block inflates to a valid frame header.

    The sizes alone would also match MP4 files and some damaged headers. cramjam takes only whole
    blocks, and may not be installed, so this follows the first few Snappy elements itself.
    """
    if not (_sizes(block) and (varint := _VARINT.match(block, _SIZE_BYTES))):
        return False
    data, output = block[varint.end() :], b""
    while data and len(output) < HEADER_BYTES:
        upper, kind = divmod(data[0], 4)
        width = (max(0, upper - 59), 1, 2, 4)[kind]
        operand, data = int.from_bytes(data[1 : 1 + width], "little"), data[1 + width :]
        if kind == 0:  # Bytes as they are. If there are many, the operand counts them.
            count = 1 + (operand if width else upper)
            output, data = output + data[:count], data[count:]
        else:  # A copy of earlier output, from as far back as the operand says.
            count = 4 + upper % 8 if kind == 1 else 1 + upper
            output += (output[-operand:] * count)[:count]
    return is_valid_header(output)
