"""`open_buffer`: a file's bytes as a `ReadBuffer`, inflated whichever compression it has.

To add a compression, write a function that gives its `Pieces`, and a line in `COMPRESSIONS`.
Elsewhere a compression is its name there, and "" stands for none. A gzip or zlib file is one or
more *members*, each a complete compressed stream with a header of its own.
"""

from __future__ import annotations

import io
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

from ..codec.wire.frames import FRAMING_BYTES, HEADER_BYTES, is_valid_header
from ..codec.wire.spans import PADDING, new_buffer
from ..errors import Message, import_extra, option_hint
from ..limits import MAX_INFLATED_BYTES
from ..storage.files import File, PieceStream, Readable

SNIFF_BYTES = 64
_CHUNK_BYTES, _MAX_OUTPUT_BYTES = 1 << 17, 1 << 20
# A file up to this size is read whole and closed at once. A program can then keep a paused reader
# for each of thousands of files.
SMALL_FILE_BYTES = 1 << 20
# To estimate a ratio. The limit on the output is about what gzip can reach.
_SAMPLE_BYTES, _MAX_SAMPLE_OUTPUT_BYTES = 1 << 18, 1 << 28
# A stream's header says how much earlier output to keep. The largest presets ask for 128 MiB.
_MAX_WINDOW_BYTES = MAX_INFLATED_BYTES

# Of a `ReadBuffer`.
_FIRST_GROWTH_BYTES = 1 << 23
_MIN_BUFFER_BYTES = 1 << 12
_DISCARD_BYTES = 1 << 20
_EMPTY = new_buffer(0)

# Of gzip and zlib.
WINDOW_BITS = {"gzip": 31, "zlib": 15}
# The first bytes of a member, which hold the flags of both.
_FLAGS_END = 4
_GZIP_MAGIC = b"\x1f\x8b\x08"
_EMPTY_ZLIB_BODY = b"\x03\0\0\0\0\x01"
# After damage, the next member is sought from this far back: junk can inflate for a while.
_HISTORY_BYTES = 2 << 20
# A failure costs as much as the input at hand, so a member is given little at first.
_FIRST_INPUT_BYTES = 1 << 12
_MAGIC = {"gzip": re.compile(_GZIP_MAGIC), "zlib": re.compile(b"\x78[\x01\x5e\x9c\xda]")}
_LONGEST_MAGIC = 3
# The tag and the length that come before a protobuf value of bytes.
_VALUE_PREFIX = re.compile(rb"[\x0a\x22\x42][\x80-\xff]{0,4}[\x01-\x7f]\Z")
# Enough for a gzip header with a file name, a Huffman table and the first output.
_PEEK_BYTES = 1 << 10
_FIRST_TRIAL_BYTES = 1 << 6
_FIRST_BUDGET_BYTES, _BUDGET_PER_BYTE = 1 << 20, 16

# Of Snappy.
_SIZE_BYTES = 4
_EMPTY_GROUP = bytes(_SIZE_BYTES)
_VARINT = re.compile(rb"[\x80-\xff]{0,4}[\x00-\x7f]")
# A copy takes 3 bytes and gives at most 64.
_MAX_RATIO = 22
# TensorFlow gives a large record a block of its own, so a block may be as large as a record may.
# Other blocks hold many records, and 256 KiB by default, so this size is always allowed.
_ALLOWED_BLOCK_BYTES = 1 << 24


class DecompressionError(Exception):
    """The compressed stream is damaged here. All before it has been delivered."""


# What a decompression yields: bytes-like objects of bounded size, and an error for each damaged
# place. Whatever follows an error is from where reading could go on.
Pieces: TypeAlias = Iterator[Any]
# Opens the compressed file again at its start. The caller does not have to close the result.
Reopen: TypeAlias = Callable[[], "ReadBuffer"]


class ReadBuffer:
    """`array[start:end]` holds the stream from `offset` on.

    Bytes that have been read are never overwritten, so blocks may keep using an earlier buffer.
    """

    # What the bytes were inflated from.
    compression = ""

    def __init__(self, stream: Readable, offset: int = 0, size: int | None = None) -> None:
        self._stream, self._size = stream, size
        self.array, self.start, self.end, self.offset = _EMPTY, 0, 0, offset
        self.is_drained = False
        # The damage that ended the stream, if any. To read on past it, reset both of these.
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

    def take(self, count: int) -> memoryview:
        """The next `count` bytes, or all that are left."""
        self.fill(count)
        data = self.view[:count]
        self.advance(len(data))
        return data

    def _move(self, wanted: int) -> None:
        """Start a new array, sized by the bytes that exist, since a header may claim any length."""
        left = -1 if self._size is None else self._size - self.offset
        # One byte more than the file has lets the next read find its end.
        likely = left + 1 if left >= len(self) else max(_FIRST_GROWTH_BYTES, 4 * len(self))
        buffer = new_buffer(min(max(wanted, _MIN_BUFFER_BYTES), likely))
        buffer[: len(self)] = self.array[self.start : self.end]
        self.array, self.start, self.end = buffer, 0, len(self)


def _deflate(name: str, stored: ReadBuffer, reopen: Reopen | None, _: int) -> Pieces:
    """A file that can be read again is inflated the fast way until that fails."""
    if reopen is None:
        return _inflate_past_damage(name, stored)
    library, member_start = _fast_zlib(), 0

    def new_stream(head: bytes) -> Any:
        nonlocal member_start
        member_start = stored.offset
        # ISA-L ignores reserved flags, so the two passes would disagree on such a member.
        zlib.decompressobj(WINDOW_BITS[name]).decompress(head[:_FLAGS_END])
        return library.decompressobj(WINDOW_BITS[name])

    def chunk_bytes(offset: int) -> int:
        """Large chunks are a tenth faster, but each member that ends in one copies its rest."""
        return min(max(offset - member_start, _CHUNK_BYTES), 4 * _CHUNK_BYTES)

    pieces = _streams(name, new_stream, (library.error, zlib.error), stored, chunk_bytes)
    return _again_at_damage(pieces, lambda: _inflate_past_damage(name, reopen()))


@cache
def _fast_zlib() -> Any:
    try:
        from isal import isal_zlib
    except ImportError:
        return zlib
    return isal_zlib


def _standard(name: str, stored: ReadBuffer, reopen: Reopen | None, _: int) -> Pieces:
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
    inflate = partial(_streams, name, lambda head: new_stream(), error)
    if reopen is None:
        return inflate(stored)

    def chunk_bytes(offset: int) -> int:
        """A failed call has no output, so the chunk that failed is given one byte at a time."""
        return _CHUNK_BYTES if offset + _CHUNK_BYTES < stored.offset else 1

    return _again_at_damage(inflate(stored), lambda: inflate(reopen(), chunk_bytes))


def _streams(
    name: str,
    new_stream: Callable[[bytes], Any],
    errors: Any,
    stored: ReadBuffer,
    chunk_bytes: Callable[[int], int] = lambda offset: _CHUNK_BYTES,
) -> Pieces:
    """Inflate one complete stream after another, up to the first damage."""
    stream: Any = None
    data: Any
    padding = b""
    while data := stored.take(chunk_bytes(stored.offset)):
        # Zeros may follow a stream: xz allows them, and tapes add them.
        while stream or (data := bytes(data).lstrip(padding)):
            if not stream and len(data) < _FLAGS_END:
                data = b"".join([data, stored.take(_FLAGS_END)])
            try:
                stream, padding = stream or new_stream(data), b"\0"
                output = stream.decompress(data, _MAX_OUTPUT_BYTES)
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


def _is_gzip(head: bytes) -> bool:
    """Whether a file that starts with these bytes is gzip, even with a damaged magic number."""
    if head.startswith(_GZIP_MAGIC) or head == _GZIP_MAGIC[:2]:
        return True
    if len(head) < HEADER_BYTES:
        return False
    # With one wrong byte in the magic number, the rest of the header has to make up for it.
    matches = sum(byte == wanted for byte, wanted in zip(head, _GZIP_MAGIC, strict=False))
    effort, system = head[8:10]
    return matches == 2 and effort in (0, 2, 4) and (system < 20 or system == 255)


def _is_zlib(head: bytes) -> bool:
    """Whether a file that starts with these bytes is zlib, and not a damaged frame header."""
    if len(head) < 2:
        return False
    method, flags = head[:2]
    needs_dictionary = flags & 0x20
    if method & 0x8F != 8 or (method << 8 | flags) % 31 or needs_dictionary:
        return False
    # A damaged frame header still has most of the zeros of a length.
    if head[3:8].count(0) >= 4 and head[2:8] != _EMPTY_ZLIB_BODY:
        return False
    try:
        zlib.decompressobj().decompress(head[:HEADER_BYTES])
    except zlib.error:
        return method == 0x78  # What nearly every writer starts with.
    return True


def _inflate_past_damage(compression: str, stored: ReadBuffer) -> Pieces:
    """Member after member. After an error, it seeks the next one.

    A failed call gives no output, so saving what precedes damage takes a copy of the state from
    before each call. That is slow, and ISA-L cannot make one.

    Damage can make a member repeat earlier bytes, whole records included. Its own checksum shows
    that, and the error follows those records. A valid member is lost, with an error, if it lies
    between a damaged one and one whose first bytes are damaged.
    """
    search, start = _MemberSearch(stored, compression), 0
    while search.read(start, 1):
        member, position, problem = zlib.decompressobj(WINDOW_BITS[compression]), start, ""
        while not (member.eof or problem):
            size = min(
                _CHUNK_BYTES - position % _CHUNK_BYTES, _FIRST_INPUT_BYTES + position - start
            )
            data, before = search.read(position, size), member.copy()
            try:
                output = member.decompress(data, _MAX_OUTPUT_BYTES)
            except zlib.error as error:
                output = _inflate_up_to_damage(before, data)
                problem = _describe(compression, error, is_first_member=not start)
            if not (data or output or member.eof or problem):
                problem = f"the {compression} stream is cut short"
            # Also after a failed call, zlib tells how much of the input it did not get to.
            unread = member.unused_data if member.eof else member.unconsumed_tail
            position += max(0, len(data) - len(unread))
            yield output
        if problem:
            yield DecompressionError(problem)
        start = search.next_member(start, position) if problem else search.after_padding(position)


def _describe(compression: str, error: zlib.error, is_first_member: bool) -> str:
    if (reason := str(error).rpartition(": ")[2]) != "incorrect header check":
        return f"the {compression} stream is damaged ({reason})"
    if not is_first_member:
        return f"the {compression} stream is followed by bytes that are not {compression}"
    return Message(
        f"this is not {compression} data, or its first bytes are damaged",
        option_hint("compression", "auto", "; with {}, the content decides"),
    )


def _inflate_up_to_damage(member: Any, data: bytes) -> bytes:
    """The output before the damage in `data`. A piece that fails is halved and tried again."""
    parts, size = [], len(data)
    while size and data:
        trial = member.copy()
        try:
            parts.append(trial.decompress(data[:size]))
            member, data = trial, data[size:]
        except zlib.error:
            size //= 2
    # That byte may still complete some output before the damage in it.
    rest = data[:1]
    with suppress(zlib.error):
        while byte := member.decompress(rest, 1):
            parts.append(byte)
            rest = member.unconsumed_tail
    return b"".join(parts)


class _MemberSearch:
    """Reads the compressed stream by position, and finds the next member after damage.

    Trying a candidate costs time, so the bytes spent on failed tries have a budget that grows with
    the position in the file. Without it, a file full of false starts would take quadratic time.
    """

    def __init__(self, stored: ReadBuffer, compression: str) -> None:
        self._stored = stored
        self._magic, self._bits = _MAGIC[compression], WINDOW_BITS[compression]
        # The latest chunks by their numbers, as far back as any search may go.
        self._chunks: dict[int, memoryview] = {}
        self._chunks_read = self._spent = 0

    def read(self, start: int, size: int) -> bytes:
        numbers = range(start // _CHUNK_BYTES, (start + size - 1) // _CHUNK_BYTES + 1)
        while self._chunks_read < numbers.stop:
            self._chunks[self._chunks_read] = self._stored.take(_CHUNK_BYTES)
            self._chunks.pop(self._chunks_read - 2 * _HISTORY_BYTES // _CHUNK_BYTES, None)
            self._chunks_read += 1
        skips = ((self._chunks[number], start - number * _CHUNK_BYTES) for number in numbers)
        return b"".join([chunk[max(0, skip) : skip + size] for chunk, skip in skips])

    def after_padding(self, position: int) -> int:
        """Tapes and block devices pad a file with zeros."""
        while (data := self.read(position, _FIRST_INPUT_BYTES)).startswith(b"\0"):
            position += len(data) - len(data.lstrip(b"\0"))
        return position

    def next_member(self, start: int, failure: int) -> int:
        """Where to go on after the member that was read from `start` to `failure`."""
        earliest = failure - _HISTORY_BYTES if self._has_budget(failure) else failure
        position = max(start + 1, earliest)
        while data := self.read(position, _FIRST_INPUT_BYTES):
            for magic in self._magic.finditer(data):
                if self._starts_member(found := position + magic.start()):
                    self._spent += max(0, failure - found)
                    return found
            position += max(1, len(data) - _LONGEST_MAGIC + 1)
        return position

    def _has_budget(self, position: int) -> bool:
        return self._spent < _FIRST_BUDGET_BYTES + _BUDGET_PER_BYTE * position

    def _starts_member(self, start: int) -> bool:
        """Tell a member from chance, and from a stream that is stored inside a payload."""
        spent = self._spent
        if self._has_budget(start):
            with suppress(zlib.error):  # It may be a member that is damaged too.
                return self._is_whole_member(start)
        sample = self.read(start, max(_PEEK_BYTES, self._spent - spent))
        try:
            header = zlib.decompressobj(self._bits).decompress(sample, HEADER_BYTES)
        except zlib.error:
            return False
        before = self.read(max(0, start - HEADER_BYTES), min(start, HEADER_BYTES))
        is_in_payload = is_valid_header(before) or _VALUE_PREFIX.search(before)
        return is_valid_header(header) and not is_in_payload

    def _is_whole_member(self, start: int) -> bool:
        """Whether it ends as a member does, or takes or gives a whole chunk without failing."""
        trial, taken, made = zlib.decompressobj(self._bits), 0, 0
        while made < _MAX_OUTPUT_BYTES and not trial.eof:
            # The pieces grow, so that a candidate costs no more than it holds.
            piece = self.read(start + taken, min(taken + _FIRST_TRIAL_BYTES, _CHUNK_BYTES - taken))
            if not piece:
                break
            taken, self._spent = taken + len(piece), self._spent + len(piece)
            made += len(trial.decompress(piece, _MAX_OUTPUT_BYTES - made))
        if made <= HEADER_BYTES or not trial.eof:
            return made > HEADER_BYTES
        # A stream inside a payload is followed by more of the payload, not by a member.
        taken -= len(trial.unused_data)
        following = self.read(start + taken, _CHUNK_BYTES - taken)
        rest = following.lstrip(b"\0")
        self._spent += len(following) - len(rest)
        return len(rest) < _LONGEST_MAGIC or bool(self._magic.match(rest))


def _is_snappy(head: bytes) -> bool:
    """Whether a file that starts with these bytes inflates to a valid frame header, or is empty."""
    if head == _EMPTY_GROUP:  # What Spark writes for a partition with no records.
        return True
    return _starts_with_frame(head) or _starts_with_frame(_first_hadoop_block(head))


def _snappy(stored: ReadBuffer, reopen: Reopen | None, max_record_bytes: int) -> Pieces:
    """Each block's output, or its error. After an error, the next block may still be valid.

    A *block* is a 4-byte big-endian size, and that many bytes of raw Snappy data, which start with
    their inflated size as a varint. TensorFlow's `SNAPPY` writes blocks end to end. Hadoop writes
    them in groups, each after the 4-byte inflated size of the group. Neither has a magic number, a
    checksum or an end mark, so a file that is cut where a block and a record end looks whole.
    """
    cramjam = import_extra("cramjam", "snappy", "Reading a Snappy file")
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
    pieces: Callable[[ReadBuffer, Reopen | None, int], Pieces]
    # We write only what all of TensorFlow's tools read.
    is_writable: bool = False


# The keys are the values of `compression=`. Sniffing takes the first line that matches.
COMPRESSIONS = {
    "gzip": Compression((".gz", ".gzip"), _is_gzip, partial(_deflate, "gzip"), True),
    "zlib": Compression((".zlib", ".zz", ".deflate"), _is_zlib, partial(_deflate, "zlib"), True),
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
    max_inflated_bytes: int = MAX_INFLATED_BYTES,
    opened: Readable | None = None,
) -> Iterator[ReadBuffer]:
    """The file's decompressed bytes. It may have been `opened` at `start` already."""
    with ExitStack() as stack:

        def reopen() -> ReadBuffer:
            return ReadBuffer(stack.enter_context(file.open()))

        buffer = ReadBuffer(opened or stack.enter_context(file.open(start)), start, file.size)
        if file.size and file.size <= SMALL_FILE_BYTES and not buffer.fill(file.size + 1):
            stack.close()
        if _is_sniffed(file, compression):
            buffer.fill(SNIFF_BYTES)
            compression = sniff(buffer.view[:SNIFF_BYTES].tobytes())
        if compression:
            inflate, is_pipe = COMPRESSIONS[compression].pieces, file.access == "once"
            pieces = inflate(buffer, None if is_pipe else reopen, max_inflated_bytes)
            buffer = ReadBuffer(PieceStream(pieces))
            buffer.compression = compression
        yield buffer


def holds_records(file: File) -> bool:
    """Whether the file starts with a valid frame header, compressed or not."""
    try:
        if not (compression := sniff(head := file.read(0, SNIFF_BYTES))):
            return is_valid_header(head)
        with open_buffer(file, compression) as buffer:
            return is_valid_header(buffer.take(HEADER_BYTES))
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
    stored = ReadBuffer(io.BytesIO(sample := file.read(0, _SAMPLE_BYTES)))
    pieces = COMPRESSIONS[compression].pieces(stored, None, MAX_INFLATED_BYTES)
    output = ReadBuffer(PieceStream(pieces))
    output.discard(_MAX_SAMPLE_OUTPUT_BYTES)
    return output.offset / len(sample) if output.offset else 1.0
