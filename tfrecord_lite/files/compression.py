"""Telling gzip and zlib from plain records, and inflating them as a stream."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from ..codec.frames import HEADER_BYTES, is_sound_header
from .handles import Readable, SourceFile, read_fully

WINDOW_BITS = {"gzip": 31, "zlib": 15}
_MAGIC = {"gzip": re.compile(b"\x1f\x8b\x08"), "zlib": re.compile(b"\x78[\x01\x5e\x9c\xda]")}
_CHUNK_BYTES = 1 << 16
_MOST_OUTPUT_BYTES = 1 << 19
# After damage, the next member is sought from this far back: junk can inflate for a while.
_HISTORY_BYTES = 1 << 20


class InflateError(Exception):
    """The compressed stream is damaged here. All before it has been delivered."""


def to_compression(name: str | None) -> str:
    """One of "auto", "", "gzip" and "zlib"."""
    lowered = name.lower() if isinstance(name, str) else "" if name is None else None
    if lowered not in ("auto", "", "none", *WINDOW_BITS):
        raise ValueError(f"compression is 'auto', None, 'gzip' or 'zlib', not {name!r}")
    return "" if lowered == "none" else str(lowered)


def sniff(head: bytes) -> str:
    """The compression of a file that starts with these 12 bytes."""
    if is_sound_header(head):  # A length can look like either magic number.
        return ""
    if head.startswith(b"\x1f\x8b"):
        return "gzip"
    is_zlib = len(head) > 1 and head[0] & 0x8F == 8 and (head[0] << 8 | head[1]) % 31 == 0
    if not is_zlib or head[1] & 0x20:  # That flag asks for a dictionary.
        return ""
    # A damaged header still has the zeros of a length, and text that starts `x^` does not inflate.
    try:
        zlib.decompressobj().decompress(head)
    except zlib.error:
        return "" if head[0] != 0x78 or head[4:8] == bytes(4) else "zlib"
    return "zlib"


def compression_of(file: SourceFile, asked: str) -> str:
    if asked != "auto":
        return asked
    with file.rewindable(), file.open() as stream:
        return sniff(read_fully(stream, HEADER_BYTES))


def holds_records(file: SourceFile) -> bool:
    """Whether the file starts with a sound frame header, compressed or not."""
    try:
        with open_stream(file, "auto") as (stream, _):
            return is_sound_header(read_fully(stream, HEADER_BYTES))
    except (InflateError, OSError):
        return False


@contextmanager
def open_stream(
    file: SourceFile, compression: str, start: int = 0
) -> Iterator[tuple[Readable, str]]:
    """The file's bytes after any inflating, and its compression."""
    with ExitStack() as stack:
        stream = stack.enter_context(file.open(start))
        if compression == "auto":
            head = read_fully(stream, HEADER_BYTES)
            stream, compression = _Prefixed(head, stream), sniff(head)
        yield (Inflater(file, stream, compression, stack) if compression else stream), compression


class _Prefixed:
    """A stream with the bytes that were taken to sniff it put back."""

    def __init__(self, head: bytes, rest: Readable) -> None:
        self._head, self._rest = head, rest

    def readinto(self, target: memoryview) -> int:
        if not self._head:
            return self._rest.readinto(target)
        count = min(len(self._head), len(target))
        target[:count], self._head = self._head[:count], self._head[count:]
        return count


@cache
def _fast_zlib() -> Any:
    try:
        from isal import isal_zlib
    except ImportError:
        return zlib
    return isal_zlib


class Inflater:
    """Inflates member after member. After an `InflateError`, `recover` seeks the next one."""

    def __init__(self, file: SourceFile, raw: Readable, compression: str, stack: ExitStack) -> None:
        self._file, self._stack, self._compression = file, stack, compression
        # ISA-L cannot copy its state, so to save what precedes damage the file is read again.
        self._start(raw, _fast_zlib() if file.can_reopen else zlib)

    def _start(self, raw: Readable, library: Any) -> None:
        self._raw, self._library = raw, library
        self._member: Any = None
        self._input = self._output = b""
        self._history = bytearray()  # What the current member has consumed lately.
        self._failure: InflateError | None = None
        self._delivered, self._has_begun = 0, False

    def readinto(self, target: memoryview) -> int:
        while not self._output:
            if self._failure:
                raise self._failure
            if not self._inflate(min(len(target), _MOST_OUTPUT_BYTES)):
                return 0
        count = min(len(target), len(self._output))
        target[:count], self._output = self._output[:count], self._output[count:]
        self._delivered += count
        return count

    def _inflate(self, most: int) -> bool:
        """Make some output or a failure, or say that the stream has ended well."""
        self._input = self._input or read_fully(self._raw, _CHUNK_BYTES)
        if self._member is None:
            # Tapes and block devices pad a file with zeros.
            while self._has_begun and self._input and not self._input.lstrip(b"\0"):
                self._input = read_fully(self._raw, _CHUNK_BYTES)
            if not self._input:
                return False
            self._input = self._input.lstrip(b"\0") if self._has_begun else self._input
            self._member = self._library.decompressobj(WINDOW_BITS[self._compression])
            self._history.clear()
        data, member = self._input, self._member
        before = member.copy() if self._library is zlib else None
        try:
            self._output = member.decompress(data, most)
        except self._library.error as error:
            if before is None:
                self._start_again_with_zlib()
            else:
                self._output = _inflate_up_to_damage(before, data)
                self._failure = InflateError(self._describe(error))
            return True
        self._input = member.unused_data if member.eof else member.unconsumed_tail
        if before is not None:
            self._history += data[: len(data) - len(self._input)]
            del self._history[:-_HISTORY_BYTES]
        if member.eof:
            self._member, self._has_begun = None, True
        elif not data and not self._output:
            if before is None:
                self._start_again_with_zlib()
            else:
                self._failure = InflateError(f"the {self._compression} stream is cut short")
        return True

    def _describe(self, error: Exception) -> str:
        name, reason = self._compression, str(error).rpartition(": ")[2]
        if reason != "incorrect header check":
            return f"the {name} stream is damaged ({reason})"
        if self._has_begun:
            return f"the {name} stream is followed by bytes that are not {name}"
        return f"this is not {name} data; leave compression at 'auto' to go by the content"

    def _start_again_with_zlib(self) -> None:
        delivered, scratch = self._delivered, memoryview(bytearray(_MOST_OUTPUT_BYTES))
        self._stack.close()
        self._start(self._stack.enter_context(self._file.open()), zlib)
        while self._delivered < delivered and self.readinto(scratch[: delivered - self._delivered]):
            pass

    def recover(self) -> bool:
        """Move on to the next member, if there is one."""
        data = (bytes(self._history) + self._input)[1:]
        self._member = self._failure = None
        self._input, self._has_begun = b"", True
        while True:
            more = read_fully(self._raw, _CHUNK_BYTES) if len(data) < 2 * _CHUNK_BYTES else None
            data += more or b""
            # A candidate is judged by what follows it, so the last chunk waits for the next round.
            searched = len(data) if more == b"" else max(0, len(data) - _CHUNK_BYTES)
            for magic in _MAGIC[self._compression].finditer(data, 0, searched + 2):
                if self._starts_member(data[magic.start() : magic.start() + _CHUNK_BYTES]):
                    self._input = data[magic.start() :]
                    return True
            if more == b"":
                return False
            data = data[searched:]

    def _starts_member(self, data: bytes) -> bool:
        """A stream inside a payload is followed by more of the payload, not by a member."""
        trial = zlib.decompressobj(WINDOW_BITS[self._compression])
        try:
            output = trial.decompress(data, _MOST_OUTPUT_BYTES)
        except zlib.error:
            return False
        rest = trial.unused_data.lstrip(b"\0")
        return len(output) > HEADER_BYTES and (
            len(rest) < 3 or bool(_MAGIC[self._compression].match(rest))
        )


def _inflate_up_to_damage(member: Any, data: bytes) -> bytes:
    """A failed call gives nothing back, so feed ever smaller pieces until one byte fails."""
    parts, size = [], len(data)
    while size and data:
        trial = member.copy()
        try:
            parts.append(trial.decompress(data[:size]))
            member, data = trial, data[size:]
        except zlib.error:
            size //= 2
    # That byte may still complete some output before the damage in it.
    try:
        while data and (byte := member.decompress(data[:1], 1)):
            parts.append(byte)
            data = member.unconsumed_tail
    except zlib.error:
        pass
    return b"".join(parts)
