"""bz2, xz and zstd, which Apache Beam writes. The standard library gives all three one interface.

A file is one or more complete streams, end to end. None of the three can resume inside a stream, so
reading ends at the first damage.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ...errors import import_extra
from ...limits import MAX_INFLATED_BYTES
from ...storage.files import Readable, read_fully
from ..read_buffer import DecompressionError, PieceDecompressor, Reopen

_INPUT_BYTES = 1 << 16
_OUTPUT_BYTES = 1 << 20
# A stream's header says how much earlier output to keep. The largest presets ask for 128 MiB.
_MAX_WINDOW_BYTES = MAX_INFLATED_BYTES


def is_bz2(head: bytes) -> bool:
    return bool(re.match(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", head))


def is_xz(head: bytes) -> bool:
    return head.startswith(b"\xfd7zXZ\0")


def is_zstd(head: bytes) -> bool:
    """The second magic number is that of a frame to skip, with which pzstd starts its files."""
    return bool(re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", head))


def bz2_reader(raw: Readable, reopen: Reopen | None, max_bytes: int) -> PieceDecompressor:
    import bz2

    return _Streams("bz2", bz2.BZ2Decompressor, OSError).reader(raw, reopen)


def xz_reader(raw: Readable, reopen: Reopen | None, max_bytes: int) -> PieceDecompressor:
    import lzma

    def new_stream() -> Any:
        return lzma.LZMADecompressor(lzma.FORMAT_XZ, _MAX_WINDOW_BYTES)

    return _Streams("xz", new_stream, lzma.LZMAError).reader(raw, reopen)


def zstd_reader(raw: Readable, reopen: Reopen | None, max_bytes: int) -> PieceDecompressor:
    # Not cramjam, which inflates a whole frame at once. Beam writes a file as one frame.
    module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    zstd = import_extra(module, "zstd", "Reading a zstd file", module)
    options = {zstd.DecompressionParameter.window_log_max: _MAX_WINDOW_BYTES.bit_length() - 1}

    def new_stream() -> Any:
        return zstd.ZstdDecompressor(options=options)

    return _Streams("zstd", new_stream, zstd.ZstdError).reader(raw, reopen)


class _Streams:
    """Inflates stream after stream.

    A call that meets damage gives none of its output. So a file that can be opened again is then
    read once more, with the input of that call given one byte at a time.
    """

    def __init__(self, name: str, new_stream: Callable[[], Any], error: type[Exception]) -> None:
        self._name, self._new_stream, self._error = name, new_stream, error
        self._chunks_read = 0

    def reader(self, raw: Readable, reopen: Reopen | None) -> PieceDecompressor:
        return PieceDecompressor(self._pieces(raw, reopen))

    def _pieces(self, raw: Readable, reopen: Reopen | None) -> Iterator[bytes | DecompressionError]:
        delivered = 0
        for piece in self._inflate(self._chunks(raw)):
            if isinstance(piece, bytes):
                delivered += len(piece)
            elif reopen and piece.__cause__:
                again = self._inflate(self._chunks(reopen(), self._chunks_read - 1))
                yield from _after(again, delivered)
            yield piece

    def _chunks(self, raw: Readable, split_number: int = -1) -> Iterator[bytes]:
        """The stored bytes. The chunk of that number comes as single bytes, and is the last."""
        self._chunks_read = 0
        while chunk := read_fully(raw, _INPUT_BYTES):
            if self._chunks_read == split_number:
                yield from (chunk[index : index + 1] for index in range(len(chunk)))
                return
            self._chunks_read += 1
            yield chunk

    def _inflate(self, chunks: Iterator[bytes]) -> Iterator[bytes | DecompressionError]:
        stream: Any = None
        is_first = True
        for data in chunks:
            while True:
                if stream is None:
                    # Zeros may follow a stream: xz allows them, and tapes add them.
                    if not (data := data if is_first else data.lstrip(b"\0")):
                        break
                    stream, is_first = self._new_stream(), False
                try:
                    output = stream.decompress(data, _OUTPUT_BYTES)
                except self._error as error:
                    failure = DecompressionError(f"the {self._name} stream is damaged ({error})")
                    failure.__cause__ = error
                    yield failure
                    return
                yield output
                if stream.eof:
                    stream, data = None, stream.unused_data
                elif output or not stream.needs_input:
                    # bz2 claims to need input while it still has output to give.
                    data = b""
                else:
                    break
        if stream is not None:
            yield DecompressionError(f"the {self._name} stream is cut short")


def _after(pieces: Iterator[bytes | DecompressionError], count: int) -> Iterator[bytes]:
    """The output, without its first `count` bytes."""
    for piece in pieces:
        if isinstance(piece, bytes):
            yield piece[count:]
            count = max(0, count - len(piece))
