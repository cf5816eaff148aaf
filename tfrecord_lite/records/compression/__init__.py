"""The table of compressions, and opening a file whichever of them it has.

To add a compression, write a module beside `deflate.py` and give it a line in `COMPRESSIONS`.
Elsewhere a compression is its name in that table, and "" stands for none.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

from ...codec.wire.frames import HEADER_BYTES, is_valid_header
from ...limits import MAX_INFLATED_BYTES
from ...storage.files import File, Readable
from ..read_buffer import Decompressor, ReadBuffer, Reopen
from .deflate import Inflater, is_gzip, is_zlib
from .snappy import is_snappy, snappy_reader
from .standard import bz2_reader, is_bz2, is_xz, is_zstd, xz_reader, zstd_reader


class Compression(NamedTuple):
    # File name endings, in lower case. They choose what is written, never how a file is read.
    suffixes: tuple[str, ...]
    # Whether a file has this compression, judged by its first `SNIFF_BYTES` (or all, if fewer).
    matches: Callable[[bytes], bool]
    # Its last argument is `max_inflated_bytes`, for a reader that has to inflate whole blocks.
    reader: Callable[[Readable, Reopen | None, int], Decompressor]
    # We write only what all of TensorFlow's tools read, which `deflater` makes.
    is_writable: bool = False


# The keys are the values of `compression=`. Sniffing takes the first line that matches.
COMPRESSIONS = {
    "gzip": Compression((".gz", ".gzip"), is_gzip, partial(Inflater, "gzip"), True),
    "zlib": Compression((".zlib", ".zz", ".deflate"), is_zlib, partial(Inflater, "zlib"), True),
    "bz2": Compression((".bz2", ".bzip2"), is_bz2, bz2_reader),
    "xz": Compression((".xz", ".lzma"), is_xz, xz_reader),
    "zstd": Compression((".zst", ".zstd"), is_zstd, zstd_reader),
    "snappy": Compression((".snappy",), is_snappy, snappy_reader),
}

SNIFF_BYTES = 64
# A file up to this size is sniffed from its first full read, which saves a system call.
_SMALL_FILE_BYTES = 1 << 20
# To estimate a ratio, the second sample is tried if the first gives too much output.
_SAMPLE_BYTES = (1 << 18, 1 << 14)
_MAX_SAMPLE_OUTPUT_BYTES = 1 << 24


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
            reader = COMPRESSIONS[compression].reader(stored, reopen, max_inflated_bytes)
            yield ReadBuffer(reader), compression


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
        reader = COMPRESSIONS[compression].reader(io.BytesIO(sample), None, MAX_INFLATED_BYTES)
        output = ReadBuffer(reader)
        output.discard(_MAX_SAMPLE_OUTPUT_BYTES)
        if output.offset < _MAX_SAMPLE_OUTPUT_BYTES:
            break
    return output.offset / len(sample) if output.offset else 1.0
