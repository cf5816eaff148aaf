"""A file on a disk, and telling whether it still holds the bytes that it held when first read.

Its status (inode, size and times) is compared after every read. A status also changes when a file
is merely touched, appended to or copied, so a difference is settled by the checksums of byte ranges
that were remembered earlier: the file's two ends, and whatever was given to `remember`. A rewrite
in place that spares all those bytes passes for a touch.
"""

from __future__ import annotations

import io
import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from operator import attrgetter

from crc32c import crc32c

from .files import File, Pipe, changed_error, fill, joined

# Past this, reading straight into place saves more than slicing the target costs.
_LONG_RANGE_BYTES = 1 << 12
# One system call may give fewer bytes than this.
_LONGEST_READ = 1 << 30
_END_BYTES, _SMALL_FILE_BYTES, _COMPARED_BYTES = 1 << 10, 1 << 15, 1 << 20
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_summary = attrgetter("st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")


def local_file(path: str) -> File:
    status = os.stat(path)
    return LocalFile(path, status.st_size, status) if stat.S_ISREG(status.st_mode) else Pipe(path)


class LocalFile(File):
    """Every read raises a CorruptRecordError if the file has changed since it was found."""

    access = "local"
    # Whether another file with the same bytes at the remembered places may take its name.
    may_be_replaced = False

    def __init__(self, name: str, size: int, status: os.stat_result | None = None) -> None:
        """With no `status`, the version is the one that is first opened."""
        # The program may change its folder between naming a file and reading it.
        self.name, self.path, self.size = name, os.path.abspath(name), size
        self._status: tuple[int, ...] = _summary(status) if status else ()
        # The start, the size and the checksum of each remembered range.
        self._ends: list[tuple[int, int, int]] = []
        self._ranges: list[tuple[int, int, int]] = []

    @cached_property
    def version(self) -> str:  # type: ignore[override]
        """The ends count because a copying tool may keep a changed file's size and time."""
        self.pin_version()
        _, size, modified, _ = self._status
        return f"{self.path} {size} {modified} {self._ends}"

    def open_descriptor(self) -> int:
        # Not io.FileIO, which makes the same `fstat` call as our check but hides the result.
        return os.open(self.path, _READ_FLAGS)

    def open(self, start: int = 0) -> LocalStream:
        return LocalStream(self, start)

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        if size is None or size >= _LONGEST_READ:
            return super().read(start, size)
        descriptor = self.open_descriptor()
        try:
            data = read_at(descriptor, size, start)
            self.require_unchanged(descriptor)
            return data
        finally:
            os.close(descriptor)

    def read_into(self, target: memoryview, starts: Sequence[int], sizes: Sequence[int]) -> None:
        with io.FileIO(descriptor := self.open_descriptor()) as file:
            if len(target) < min(_LONG_RANGE_BYTES * len(starts), _LONGEST_READ):
                parts = list(map(read_at, [descriptor] * len(starts), sizes, starts))
                target[:] = joined(parts, sizes, len(target))
            else:
                for start, size in zip(starts, sizes, strict=True):
                    file.seek(start)
                    done = fill(file, target[:size])
                    target[done:size] = bytes(size - done)
                    target = target[size:]
            self.require_unchanged(descriptor)

    def is_uncached(self, position: int) -> bool:
        """Whether this byte is known to be on a disk and not in the page cache."""
        if not hasattr(os, "RWF_NOWAIT"):  # Only Linux has it.
            return False
        try:
            with io.FileIO(self.path) as file:
                os.preadv(file.fileno(), [bytearray(1)], position, os.RWF_NOWAIT)
        except OSError as error:  # Not every file system can tell. Reading reports other failures.
            return isinstance(error, BlockingIOError)
        return False

    def prefetch(self, starts: list[int], sizes: list[int]) -> None:
        """Have the system start reading these ranges. Call it only once `is_uncached` was true."""
        with suppress(OSError), io.FileIO(self.path) as file:
            for start, size in zip(starts, sizes, strict=True):
                os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_WILLNEED)

    def beside(self, name: str) -> File | None:
        path = self.path[: self.path.rindex(os.sep) + 1] + name
        # Most such files do not exist, which `access` says in a third of the time.
        return local_file(path) if os.access(path, os.F_OK) and os.path.isfile(path) else None

    def pin_version(self) -> None:
        self.read(0, 0)

    def remember(self, start: int, data: bytes | memoryview) -> None:
        size = checksum = 0
        if self._ranges and sum(self._ranges[-1][:2]) == start:
            start, size, checksum = self._ranges.pop()
        self._ranges.append((start, size + len(data), crc32c(data, checksum)))

    def require_unchanged(self, descriptor: int) -> None:
        """Call it after a read: a write changes the file's times before it changes the bytes."""
        now = _summary(os.fstat(descriptor))
        if now == self._status and self._ends:
            return
        if self._status not in ((), now) and (how := self._difference(descriptor, *now[:3])):
            raise changed_error(self.name, how)
        # This is the first read, or else the file may have a new end.
        size = now[1]
        ends = [(0, _END_BYTES), (size - _END_BYTES, _END_BYTES)]
        ends = [(0, size)] if size <= _SMALL_FILE_BYTES else ends
        self._status, self._ends = now, [(*end, _checksum(descriptor, *end)) for end in ends]

    def _difference(self, descriptor: int, inode: int, size: int, modified: int) -> str | None:
        """How a file with this new status differs, or None if its old bytes are intact."""
        old_inode, old_size, old_modified, _ = self._status
        if size < old_size:
            return "it is shorter"
        # A file that is being appended to differs at every read, too often to read it all again.
        ranges = self._ends + ([] if inode == old_inode and size > old_size else self._ranges)
        if any(_checksum(descriptor, start, length) != old for start, length, old in ranges):
            return "its content differs"
        # Some file systems give one file different inode numbers over time, or on each machine.
        is_same_file = inode == old_inode or modified == old_modified
        was_compared_whole = any(length == old_size for _, length, _ in ranges)
        return (
            None
            if is_same_file or was_compared_whole or self.may_be_replaced
            else "it was replaced"
        )


class LocalStream:
    """An open local file. Each read is checked, since the file may be rewritten in place."""

    def __init__(self, source: LocalFile, start: int) -> None:
        self.source, self.file = source, io.FileIO(source.open_descriptor())
        self._position = start

    def __enter__(self) -> LocalStream:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def seek(self, position: int) -> None:
        self._position = position

    def readinto(self, target: memoryview) -> int:
        if hasattr(os, "preadv"):  # A forked process shares the descriptor's own position.
            count = os.preadv(self.file.fileno(), [target[:_LONGEST_READ]], self._position)
        else:
            self.file.seek(self._position)
            count = self.file.readinto(target)
        self._position += count
        # Finding the end where it was expected gives nothing that needs a check.
        if count or not self._position or self._position != self.source.size:
            self.source.require_unchanged(self.file.fileno())
        return count


def _checksum(descriptor: int, start: int, size: int) -> int:
    checksum, end = 0, start + size
    for place in range(start, end, _COMPARED_BYTES):
        checksum = crc32c(read_at(descriptor, min(_COMPARED_BYTES, end - place), place), checksum)
    return checksum


def _seek_and_read(descriptor: int, size: int, start: int, /) -> bytes:
    """For Windows, which has no `os.pread`, and no fork to share the position with."""
    os.lseek(descriptor, start, io.SEEK_SET)
    return os.read(descriptor, size)


read_at = getattr(os, "pread", _seek_and_read)
