"""gzip and zlib: recognizing them, and reading on past damage.

A file is one or more *members*, each a complete compressed stream with a header of its own. Damage
can make a member repeat earlier bytes, whole records included. Its own checksum shows that, and the
error follows those records. A valid member is lost, with an error, if it lies between a damaged one
and one whose first bytes are damaged.
"""

from __future__ import annotations

import re
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeAlias

from ..codec.wire.frames import HEADER_BYTES, is_valid_header
from ..errors import Message, option_hint
from ..storage.files import Readable, read_fully

WINDOW_BITS = {"gzip": 31, "zlib": 15}
CHUNK_BYTES, MAX_OUTPUT_BYTES = 1 << 17, 1 << 20
_GZIP_MAGIC = b"\x1f\x8b\x08"
_EMPTY_ZLIB_BODY = b"\x03\0\0\0\0\x01"
# After damage, the next member is sought from this far back: junk can inflate for a while.
_HISTORY_CHUNKS = 16


class DecompressionError(Exception):
    """The compressed stream is damaged here. All before it has been delivered."""


# What a decompression yields: bytes-like objects of bounded size, and an error for each damaged
# place. Whatever follows an error is from where reading could go on.
Pieces: TypeAlias = Iterator[Any]


def is_gzip(head: bytes) -> bool:
    """Whether a file that starts with these bytes is gzip, even with a damaged magic number."""
    if head.startswith(_GZIP_MAGIC) or head == _GZIP_MAGIC[:2]:
        return True
    if len(head) < HEADER_BYTES:
        return False
    # With one wrong byte in the magic number, the rest of the header has to make up for it.
    matches = sum(byte == wanted for byte, wanted in zip(head, _GZIP_MAGIC, strict=False))
    effort, system = head[8:10]
    return matches == 2 and effort in (0, 2, 4) and (system < 20 or system == 255)


def is_zlib(head: bytes) -> bool:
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


def inflate_past_damage(compression: str, raw: Readable) -> Pieces:
    """Member after member. After an error, it seeks the next one.

    A failed call gives no output, so saving what precedes damage takes a copy of the state from
    before each call. That is slow, and ISA-L cannot make one.
    """
    search, is_first = _MemberSearch(raw, compression), True
    data = search.read()
    while data:
        member = zlib.decompressobj(WINDOW_BITS[compression])
        history = deque[memoryview](maxlen=_HISTORY_CHUNKS)  # What it has consumed lately
        problem = ""
        while not (member.eof or problem):
            data, before = data or search.read(), member.copy()
            try:
                output = member.decompress(data, MAX_OUTPUT_BYTES)
            except zlib.error as error:
                output = _inflate_up_to_damage(before, data)
                problem = _describe(compression, error, is_first)
            else:
                if not (data or output or member.eof):
                    problem = f"the {compression} stream is cut short"
                rest = member.unused_data if member.eof else member.unconsumed_tail
                history.append(memoryview(data)[: len(data) - len(rest)])
                data = rest
            yield output
        if problem:
            yield DecompressionError(problem)
            # Also after a failed call, zlib tells how much of the input it did not get to.
            recent, unread = b"".join([*history, data]), min(len(data), len(member.unconsumed_tail))
            data = search.next_member(recent, len(recent) - unread)
        else:  # Tapes and block devices pad a file with zeros.
            while not (data := data.lstrip(b"\0")) and (data := search.read()):
                pass
        is_first = False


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


_MAGIC = {"gzip": re.compile(_GZIP_MAGIC), "zlib": re.compile(b"\x78[\x01\x5e\x9c\xda]")}
_LONGEST_MAGIC = 3
_NOT_PADDING = re.compile(b"[^\0]")
# The tag and the length that come before a protobuf value of bytes.
_VALUE_PREFIX = re.compile(rb"[\x0a\x22\x42][\x80-\xff]{0,4}[\x01-\x7f]\Z")
# Enough for a gzip header with a file name, a Huffman table and the first output.
_PEEK_BYTES = 1 << 10
# A candidate that takes or gives this much without failing is a member.
_TRIAL_BYTES = 1 << 17
_TRIAL_OUTPUT_BYTES = 1 << 20
_FIRST_PIECE_BYTES = 1 << 6
# A failure costs as much as the input at hand, so a member that was found begins with little.
_FIRST_INPUT_BYTES = 1 << 12
_FIRST_BUDGET_BYTES = 1 << 20
_BUDGET_PER_BYTE = 16


class _MemberSearch:
    """Finds the next member after damage. It reads ahead, so it replaces the compressed stream.

    Trying a candidate costs time, so the bytes spent on failed tries have a budget that grows with
    the position in the file. Without it, a file full of false starts would take quadratic time.
    """

    def __init__(self, raw: Readable, compression: str) -> None:
        self._raw, self._magic, self._bits = raw, _MAGIC[compression], WINDOW_BITS[compression]
        # `_data[_given:]` has been read ahead. `_offset` counts the bytes before `_data`.
        self._data, self._given, self._offset = b"", 0, 0
        self._is_drained = False
        self._spent = 0

    def read(self) -> bytes:
        """The next chunk of the compressed stream."""
        if data := self._data[self._given : self._given + CHUNK_BYTES]:
            self._given += len(data)
            return data
        data = read_fully(self._raw, CHUNK_BYTES)
        self._data, self._given, self._offset = b"", 0, self._offset + self._given + len(data)
        return data

    def next_member(self, data: bytes, consumed: int) -> bytes:
        """The first bytes of the next member, or none. The stream goes on after them.

        `data` is what was read last, of which the failed member took in `consumed` bytes.
        """
        self._take_back(data)
        reached = self._offset + self._given + consumed
        # Junk can inflate for a while, so the next member may lie among those bytes.
        passed = 1 if self._has_budget(self._given + consumed) else max(1, consumed)
        start = self._find(self._given + passed)
        self._spent += max(0, reached - self._offset - start)
        self._given = min(start + _FIRST_INPUT_BYTES, len(self._data))
        return self._data[start : self._given]

    def _take_back(self, data: bytes) -> None:
        if len(data) <= self._given:
            self._given -= len(data)
        else:
            self._offset = max(0, self._offset + self._given - len(data))
            self._data, self._given = data + self._data[self._given :], 0

    def _has_budget(self, position: int) -> bool:
        return self._spent < _FIRST_BUDGET_BYTES + _BUDGET_PER_BYTE * (self._offset + position)

    def _find(self, position: int) -> int:
        """Where the next member starts in `_data`, or else its end."""
        while True:
            # A candidate is judged by what follows it, so the last bytes wait for the next round.
            end = len(self._data) - (0 if self._is_drained else _TRIAL_BYTES)
            for magic in self._magic.finditer(self._data, position, end + _LONGEST_MAGIC - 1):
                if self._starts_member(magic.start()):
                    return magic.start()
            if self._is_drained:
                return end
            position = max(position, end)
            dropped = max(0, position - HEADER_BYTES)
            more = read_fully(self._raw, _TRIAL_BYTES)
            self._data, self._is_drained = self._data[dropped:] + more, not more
            self._offset, position = self._offset + dropped, position - dropped

    def _starts_member(self, start: int) -> bool:
        """Tell a member from chance, and from a stream that is stored inside a payload."""
        spent = self._spent
        if self._has_budget(start):
            try:
                return self._is_whole_member(start)
            except zlib.error:  # It may be a member that is damaged too.
                pass
        return self._starts_with_frame(start, max(_PEEK_BYTES, self._spent - spent))

    def _is_whole_member(self, start: int) -> bool:
        """Inflate in growing pieces, so that a candidate costs no more than it holds."""
        data, trial = self._data, zlib.decompressobj(self._bits)
        position, end, made = start, min(start + _TRIAL_BYTES, len(data)), 0
        while position < end and made < _TRIAL_OUTPUT_BYTES and not trial.eof:
            piece = data[position : min(end, 2 * position - start + _FIRST_PIECE_BYTES)]
            position += len(piece)
            self._spent += len(piece)
            made += len(trial.decompress(piece, _TRIAL_OUTPUT_BYTES - made))
        if made <= HEADER_BYTES or not trial.eof:
            return made > HEADER_BYTES
        # A stream inside a payload is followed by more of the payload, not by a member.
        position -= len(trial.unused_data)
        after = found.start() if (found := _NOT_PADDING.search(data, position, end)) else end
        self._spent += after - position
        return end - after < _LONGEST_MAGIC or bool(self._magic.match(data, after))

    def _starts_with_frame(self, start: int, reach: int) -> bool:
        sample = self._data[start : start + reach]
        try:
            header = zlib.decompressobj(self._bits).decompress(sample, HEADER_BYTES)
        except zlib.error:
            return False
        before = self._data[max(0, start - HEADER_BYTES) : start]
        return is_valid_header(header) and not (
            is_valid_header(before) or _VALUE_PREFIX.search(before)
        )
