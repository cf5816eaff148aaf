"""gzip and zlib: recognizing them, and reading on past damage.

A file is one or more *members*, each a complete compressed stream with a header of its own. Damage
can make a member repeat earlier bytes, whole records included. Its own checksum shows that, and the
error follows those records. A valid member is lost, with an error, if it lies between a damaged one
and one whose first bytes are damaged.
"""

from __future__ import annotations

import re
import zlib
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
    search, start = _MemberSearch(raw, compression), 0
    while search.read(start, 1):
        member, position, problem = zlib.decompressobj(WINDOW_BITS[compression]), start, ""
        while not (member.eof or problem):
            size = min(CHUNK_BYTES - position % CHUNK_BYTES, _FIRST_INPUT_BYTES + position - start)
            data, before = search.read(position, size), member.copy()
            try:
                output = member.decompress(data, MAX_OUTPUT_BYTES)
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

    def __init__(self, raw: Readable, compression: str) -> None:
        self._raw, self._magic, self._bits = raw, _MAGIC[compression], WINDOW_BITS[compression]
        # The latest chunks by their numbers, as far back as any search may go.
        self._chunks: dict[int, bytes] = {}
        self._chunks_read = self._spent = 0

    def read(self, start: int, size: int) -> bytes:
        numbers = range(start // CHUNK_BYTES, (start + size - 1) // CHUNK_BYTES + 1)
        while self._chunks_read < numbers.stop:
            self._chunks[self._chunks_read] = read_fully(self._raw, CHUNK_BYTES)
            self._chunks.pop(self._chunks_read - 2 * _HISTORY_BYTES // CHUNK_BYTES, None)
            self._chunks_read += 1
        skips = ((self._chunks[number], start - number * CHUNK_BYTES) for number in numbers)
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
        while made < MAX_OUTPUT_BYTES and not trial.eof:
            # The pieces grow, so that a candidate costs no more than it holds.
            piece = self.read(start + taken, min(taken + _FIRST_TRIAL_BYTES, CHUNK_BYTES - taken))
            if not piece:
                break
            taken, self._spent = taken + len(piece), self._spent + len(piece)
            made += len(trial.decompress(piece, MAX_OUTPUT_BYTES - made))
        if made <= HEADER_BYTES or not trial.eof:
            return made > HEADER_BYTES
        # A stream inside a payload is followed by more of the payload, not by a member.
        taken -= len(trial.unused_data)
        following = self.read(start + taken, CHUNK_BYTES - taken)
        rest = following.lstrip(b"\0")
        self._spent += len(following) - len(rest)
        return len(rest) < _LONGEST_MAGIC or bool(self._magic.match(rest))
