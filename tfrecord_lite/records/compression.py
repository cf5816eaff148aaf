"""`open_buffer`: a file's bytes as a `ReadBuffer`, inflated whichever compression it has.

To add a compression, write a function that gives its `Pieces`, and a line in `COMPRESSIONS`.
Elsewhere a compression is its name there, and "" stands for none.
"""

from __future__ import annotations

import io
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from itertools import chain, islice
from typing import Any, NamedTuple, TypeAlias

from ..codec.wire.frames import FRAMING_BYTES, HEADER_BYTES, is_valid_header
from ..codec.wire.spans import PADDING, new_buffer
from ..errors import Message, import_extra, option_hint
from ..limits import MAX_INFLATED_BYTES
from ..storage.files import File, Readable, read_fully
from .deflate import (
    CHUNK_BYTES,
    MAX_OUTPUT_BYTES,
    WINDOW_BITS,
    DecompressionError,
    Pieces,
    inflate_past_damage,
    is_gzip,
    is_zlib,
)

# Opens the compressed file again at its start. The caller does not have to close the result.
Reopen: TypeAlias = Callable[[], Readable]

SNIFF_BYTES = 64
# A file up to this size is sniffed from its first full read, which saves a system call.
_SMALL_FILE_BYTES = 1 << 20
# To estimate a ratio, the second sample is tried if the first gives too much output.
_SAMPLE_BYTES = (1 << 18, 1 << 14)
_MAX_SAMPLE_OUTPUT_BYTES = 1 << 24
# A stream's header says how much earlier output to keep. The largest presets ask for 128 MiB.
_MAX_WINDOW_BYTES = MAX_INFLATED_BYTES
# The first bytes of a member, which hold the flags of both gzip and zlib.
_FLAGS_END = 4

# Of a `ReadBuffer`.
_FIRST_GROWTH_BYTES = 1 << 23
_MIN_BUFFER_BYTES = 1 << 12
_DISCARD_BYTES = 1 << 20
_EMPTY = new_buffer(0)

# Of Snappy.
_SIZE_BYTES = 4
_EMPTY_GROUP = bytes(_SIZE_BYTES)
_VARINT = re.compile(rb"[\x80-\xff]{0,4}[\x00-\x7f]")
# A copy takes 3 bytes and gives at most 64.
_MAX_RATIO = 22
# TensorFlow gives a large record a block of its own, so a block may be as large as a record may.
# Other blocks hold many records, and 256 KiB by default, so this size is always allowed.
_ALLOWED_BLOCK_BYTES = 1 << 24


class _Decompressor:
    """Pieces as a stream. Each error is raised once all the bytes before it have been read."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces, self._output = pieces, memoryview(b"")

    def readinto(self, target: memoryview, /) -> int:
        while not self._output:
            if (piece := next(self._pieces, None)) is None:
                return 0
            if isinstance(piece, DecompressionError):
                raise piece
            self._output = memoryview(piece)
        count = min(len(target), len(self._output))
        target[:count], self._output = self._output[:count], self._output[count:]
        return count

    def recover(self) -> bool:
        """Go on after an error, if possible. Errors that follow each other count as one."""
        for piece in self._pieces:
            if not isinstance(piece, DecompressionError):
                self._output = memoryview(piece)
                return True
        return False


class ReadBuffer:
    """`array[start:end]` holds the stream from `offset` on.

    Bytes that have been read are never overwritten, so blocks may keep using an earlier buffer.
    """

    def __init__(self, stream: Readable, offset: int = 0, size: int | None = None) -> None:
        self._stream, self._size = stream, size
        self.array, self.start, self.end, self.offset = _EMPTY, 0, 0, offset
        self.is_drained = False
        # The damage that ended the stream, if any.
        self.failure: DecompressionError | None = None

    def __len__(self) -> int:
        return self.end - self.start

    @property
    def view(self) -> memoryview:
        return self.array.data[self.start : self.end]

    def advance(self, count: int) -> None:
        self.start += count
        self.offset += count

    def fill(self, wanted: int) -> bool:
        """Read until `wanted` bytes are at hand, and say whether the stream had that many."""
        while len(self) < wanted and not self.is_drained:
            room = len(self.array) - PADDING
            if self.end == room or (self.start and self.start + wanted > room):
                self._move(wanted)
                room = len(self.array) - PADDING
            try:
                count = self._stream.readinto(self.array.data[self.end : room])
            except DecompressionError as error:
                count, self.failure = 0, error
            self.end += count
            self.is_drained = not count
        return len(self) >= wanted

    def discard(self, count: int) -> None:
        """Pass over so many bytes, or all that are left, without keeping them."""
        while count > len(self) and not self.is_drained:
            count -= len(self)
            self.advance(len(self))
            self.fill(min(count, _DISCARD_BYTES))
        self.advance(min(count, len(self)))

    def readinto(self, target: memoryview) -> int:
        """Hand on the buffered bytes and then the rest, as to a decompressor after sniffing."""
        if not len(self):
            self.array, self.start, self.end = _EMPTY, 0, 0
            return 0 if self.is_drained else self._stream.readinto(target)
        count = min(len(self), len(target))
        target[:count] = self.view[:count]
        self.advance(count)
        return count

    def recover(self) -> bool:
        """Read on after a `failure`, if there is one and the stream can get past it."""
        stream = self._stream
        if not (self.failure and isinstance(stream, _Decompressor) and stream.recover()):
            return False
        self.is_drained, self.failure = False, None
        return True

    def _move(self, wanted: int) -> None:
        """Start a new array, sized by the bytes that exist, since a header may claim any length."""
        left = -1 if self._size is None else self._size - self.offset
        # One byte more than the file has lets the next read find its end.
        likely = left + 1 if left >= len(self) else max(_FIRST_GROWTH_BYTES, 4 * len(self))
        buffer = new_buffer(min(max(wanted, _MIN_BUFFER_BYTES), likely))
        buffer[: len(self)] = self.array[self.start : self.end]
        self.array, self.start, self.end = buffer, 0, len(self)


def _deflate(name: str, raw: Readable, reopen: Reopen | None, _: int) -> Pieces:
    """A file that can be read again is inflated the fast way until that fails."""
    if reopen is None:
        return inflate_past_damage(name, raw)
    library = _fast_zlib()

    def new_stream(head: bytes) -> Any:
        # ISA-L ignores reserved flags, so the two passes would disagree on such a member.
        zlib.decompressobj(WINDOW_BITS[name]).decompress(head[:_FLAGS_END])
        return library.decompressobj(WINDOW_BITS[name])

    pieces = _streams(name, new_stream, (library.error, zlib.error), _chunks(raw))
    return _again_at_damage(pieces, lambda: inflate_past_damage(name, reopen()))


@cache
def _fast_zlib() -> Any:
    try:
        from isal import isal_zlib
    except ImportError:
        return zlib
    return isal_zlib


def _standard(name: str, raw: Readable, reopen: Reopen | None, _: int) -> Pieces:
    """bz2, xz or zstd, which Apache Beam writes. None can go on after damage."""
    if name == "bz2":
        import bz2

        new_stream: Any = bz2.BZ2Decompressor
        error: type[Exception] = OSError
    elif name == "xz":
        import lzma

        new_stream = partial(lzma.LZMADecompressor, lzma.FORMAT_XZ, _MAX_WINDOW_BYTES)
        error = lzma.LZMAError
    else:  # Not cramjam, which inflates a whole frame at once. Beam writes a file as one frame.
        module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        zstd = import_extra(module, "zstd", "Reading a zstd file", module)
        options = {zstd.DecompressionParameter.window_log_max: _MAX_WINDOW_BYTES.bit_length() - 1}
        new_stream, error = partial(zstd.ZstdDecompressor, options=options), zstd.ZstdError
    inflate, sizes = partial(_streams, name, lambda head: new_stream(), error), list[int]()

    def counted() -> Iterator[bytes]:
        for chunk in _chunks(raw):
            sizes.append(len(chunk))
            yield chunk

    def carefully() -> Pieces:
        """The chunk that failed is given one byte at a time, since a failed call has no output."""
        assert reopen
        chunks = _chunks(reopen())
        last = (bytes([byte]) for chunk in islice(chunks, 1) for byte in chunk)
        return inflate(chain(islice(chunks, len(sizes) - 1), last))

    return _again_at_damage(inflate(counted()), carefully) if reopen else inflate(_chunks(raw))


def _chunks(raw: Readable) -> Iterator[bytes]:
    return iter(partial(read_fully, raw, CHUNK_BYTES), b"")


def _streams(
    name: str, new_stream: Callable[[bytes], Any], errors: Any, chunks: Iterator[bytes]
) -> Pieces:
    """Inflate one complete stream after another, up to the first damage."""
    stream: Any = None
    padding = b""
    for data in chunks:
        # Zeros may follow a stream: xz allows them, and tapes add them.
        while stream or (data := data.lstrip(padding)):
            if not stream and len(data) < _FLAGS_END:
                data += next(chunks, b"")
            try:
                stream, padding = stream or new_stream(data), b"\0"
                output = stream.decompress(data, MAX_OUTPUT_BYTES)
            except errors as error:
                yield DecompressionError(f"the {name} stream is damaged ({error})")
                return
            yield output
            if stream.eof:
                stream, data = None, stream.unused_data
            else:  # zlib gives back the input that it has not used, and the others keep it.
                data = getattr(stream, "unconsumed_tail", b"")
                if not (data or output) and getattr(stream, "needs_input", True):
                    break
    if stream:
        yield DecompressionError(f"the {name} stream is cut short")


def _again_at_damage(pieces: Pieces, carefully: Callable[[], Pieces]) -> Pieces:
    """The pieces up to an error, and from there on those of a second pass from the start."""
    given = 0
    for piece in pieces:
        if isinstance(piece, DecompressionError):
            break
        given += len(piece)
        yield piece
    else:
        return
    has_error = False
    for again in carefully():
        if isinstance(again, DecompressionError):
            has_error = True
        else:
            again, given = again[given:], max(0, given - len(again))
        yield again
    if not has_error:  # Damage must never pass for the end of the file.
        yield piece


def _is_snappy(head: bytes) -> bool:
    """Whether a file that starts with these bytes inflates to a valid frame header, or is empty."""
    if head == _EMPTY_GROUP:  # What Spark writes for a partition with no records.
        return True
    return _starts_with_frame(head) or _starts_with_frame(_first_hadoop_block(head))


def _snappy(raw: Readable, reopen: Reopen | None, max_record_bytes: int) -> Pieces:
    """Each block's output, or its error. After an error, the next block may still be valid.

    A *block* is a 4-byte big-endian size, and that many bytes of raw Snappy data, which start with
    their inflated size as a varint. TensorFlow's `SNAPPY` writes blocks end to end. Hadoop writes
    them in groups, each after the 4-byte inflated size of the group. Neither has a magic number, a
    checksum or an end mark, so a file that is cut where a block and a record end looks whole.
    """
    cramjam, stored = import_extra("cramjam", "snappy", "Reading a Snappy file"), ReadBuffer(raw)
    max_bytes = max(max_record_bytes + FRAMING_BYTES, _ALLOWED_BLOCK_BYTES)
    stored.fill(SNIFF_BYTES)
    head = bytes(stored.view[:SNIFF_BYTES])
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
            problem = f"a snappy block inflates to {inflated:,} bytes, which is past the limit"
            hint = option_hint("max_inflated_bytes", text=" that {} sets")
            yield DecompressionError(Message(problem, hint))
        elif not stored.fill(size):
            yield DecompressionError("the snappy stream is cut short")
            return
        else:
            try:
                yield cramjam.snappy.decompress_raw(stored.view[_SIZE_BYTES:size])
            except cramjam.DecompressionError as error:
                reason = str(error).removeprefix("snappy: ")
                yield DecompressionError(f"the snappy stream is damaged: {reason}")
        stored.discard(size)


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


class Compression(NamedTuple):
    # File name endings, in lower case. They choose what is written, never how a file is read.
    suffixes: tuple[str, ...]
    # Whether a file has this compression, judged by its first `SNIFF_BYTES` (or all, if fewer).
    matches: Callable[[bytes], object]
    # Its last argument is `max_inflated_bytes`, for a reader that has to inflate whole blocks.
    pieces: Callable[[Readable, Reopen | None, int], Pieces]
    # We write only what all of TensorFlow's tools read.
    is_writable: bool = False


# The keys are the values of `compression=`. Sniffing takes the first line that matches.
COMPRESSIONS = {
    "gzip": Compression((".gz", ".gzip"), is_gzip, partial(_deflate, "gzip"), True),
    "zlib": Compression((".zlib", ".zz", ".deflate"), is_zlib, partial(_deflate, "zlib"), True),
    "bz2": Compression(
        (".bz2", ".bzip2"),
        re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)").match,
        partial(_standard, "bz2"),
    ),
    "xz": Compression((".xz", ".lzma"), re.compile(rb"\xfd7zXZ\0").match, partial(_standard, "xz")),
    # The second magic number is that of a frame to skip, with which pzstd starts its files.
    "zstd": Compression(
        (".zst", ".zstd"),
        re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18").match,
        partial(_standard, "zstd"),
    ),
    "snappy": Compression((".snappy",), _is_snappy, _snappy),
}


def compression_names(writable: bool = False) -> list[str]:
    return [name for name, entry in COMPRESSIONS.items() if entry.is_writable or not writable]


def to_compression(name: str | None, writable: bool = False) -> str:
    """A user's `compression` argument as "auto", "" or a key of `COMPRESSIONS`."""
    names = compression_names(writable)
    lowered = name.lower() if isinstance(name, str) else "" if name is None else None
    if lowered not in ("auto", "", "none", *names):
        *others, last = map(repr, ["auto", None, *names])
        why = ", which can only be read" if lowered in COMPRESSIONS else ""
        raise ValueError(f"compression is {', '.join(others)} or {last}, not {name!r}{why}")
    return "" if lowered == "none" else str(lowered)


def compression_by_suffix(suffix: str) -> str:
    lowered = suffix.lower()
    return next((name for name, entry in COMPRESSIONS.items() if lowered in entry.suffixes), "")


def sniff(head: bytes) -> str:
    """The compression of a file that starts with these bytes, which may be damaged."""
    if is_valid_header(head):  # A record's length can look like a magic number.
        return ""
    return next((name for name, entry in COMPRESSIONS.items() if entry.matches(head)), "")


def compression_of(file: File, asked: str) -> str:
    return sniff(file.read(0, SNIFF_BYTES)) if _is_sniffed(file, asked) else asked


def _is_sniffed(file: File, asked: str) -> bool:
    """A gzip file that is served with `Content-Encoding: gzip` arrives inflated, with no size."""
    return asked == "auto" or (asked == "gzip" and file.size is None and not file.serves_ranges())


@contextmanager
def open_buffer(
    file: File,
    compression: str,
    start: int = 0,
    first_read_bytes: int = 0,
    max_inflated_bytes: int = MAX_INFLATED_BYTES,
    opened: Readable | None = None,
) -> Iterator[tuple[ReadBuffer, str]]:
    """The file's decompressed bytes, and its compression.

    `first_read_bytes` is how much the caller is going to ask of the buffer first. `opened` is
    the file at `start`, if the caller has it open already.
    """
    with file.open(start) if opened is None else nullcontext(opened) as stream:
        stored = ReadBuffer(stream, start, file.size)
        if _is_sniffed(file, compression):
            is_small = 0 < (file.size or 0) <= _SMALL_FILE_BYTES
            stored.fill(max(SNIFF_BYTES, first_read_bytes if is_small else 0))
            compression = sniff(stored.view[:SNIFF_BYTES].tobytes())
        if not compression:
            yield stored, compression
            return
        with ExitStack() as stack:
            reopen = (lambda: stack.enter_context(file.open())) if file.access != "once" else None
            pieces = COMPRESSIONS[compression].pieces(stored, reopen, max_inflated_bytes)
            yield ReadBuffer(_Decompressor(pieces)), compression


def holds_records(file: File) -> bool:
    """Whether the file starts with a valid frame header, compressed or not."""
    try:
        # Opening a remote file would start a download of megabytes.
        if file.access == "remote" and not sniff(head := file.read(0, SNIFF_BYTES)):
            return is_valid_header(head)
        with open_buffer(file, "auto") as (buffer, _):
            return buffer.fill(HEADER_BYTES) and is_valid_header(buffer.view)
    except (OSError, ImportError):  # If the file is then read, that says which extra is missing.
        return False


def gzip_trailer_size(file: File) -> int | None:
    """A gzip file ends with the inflated size of its last member, modulo 2**32."""
    if file.size is None or file.size < 4:
        return None
    return int.from_bytes(file.read(file.size - 4, 4), "little")


def compression_ratio(file: File, compression: str) -> float:
    """Decompressed bytes per stored byte at the start of the file; 1 if that cannot be told."""
    if not compression or file.access == "once":
        return 1.0
    for size in _SAMPLE_BYTES:
        sample = file.read(0, size)
        pieces = COMPRESSIONS[compression].pieces(io.BytesIO(sample), None, MAX_INFLATED_BYTES)
        output = ReadBuffer(_Decompressor(pieces))
        output.discard(_MAX_SAMPLE_OUTPUT_BYTES)
        if output.offset < _MAX_SAMPLE_OUTPUT_BYTES:
            break
    return output.offset / len(sample) if output.offset else 1.0
