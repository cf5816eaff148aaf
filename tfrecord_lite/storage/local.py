"""Telling whether a local file still holds the bytes that it held when it was first read.

Its status (inode, size and times) is compared after every read. A status also changes when a file
is merely touched, appended to or copied, so a difference is settled by the checksums of byte ranges
that were remembered earlier.
"""

from __future__ import annotations

import io
import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from crc32c import crc32c

from .files import File, Pipe, changed_error, fill, joined

# Past this, reading straight into place saves more than slicing the target costs.
_LONG_RANGE_BYTES = 1 << 12
# One system call may give fewer bytes than this.
_LONGEST_READ = 1 << 30

_END_BYTES = 1 << 10
_SMALL_FILE_BYTES = 1 << 15
_READ_BYTES = 1 << 20
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)


class LocalFile(File):
    """Every read raises a CorruptRecordError if the file has changed since it was found."""

    access = "local"

    def __init__(self, name: str, size: int, version: LocalVersion | None = None) -> None:
        # The program may change its folder between naming a file and reading it.
        self.name, self.path, self.size = name, os.path.abspath(name), size
        self._known = version or LocalVersion(None)

    def open_descriptor(self) -> int:
        # Not io.FileIO, which makes the same `fstat` call as our check but hides the result.
        return os.open(self.path, _READ_FLAGS)

    def require_unchanged(self, descriptor: int) -> None:
        if how := self._known.difference(descriptor):
            raise changed_error(self.name, how)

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

    def remember(self, start: int, data: bytes | memoryview) -> None:
        self._known.remember(start, data)

    def pin_version(self) -> None:
        self.read(0, 0)

    def beside(self, name: str) -> File | None:
        path = self.path[: self.path.rindex(os.sep) + 1] + name
        # Most such files do not exist, which `access` says in a third of the time.
        return local_file(path) if os.access(path, os.F_OK) and os.path.isfile(path) else None

    @cached_property
    def version(self) -> str:  # type: ignore[override]
        self.pin_version()
        return f"{self.path} {self._known}"


def local_file(path: str) -> File:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        return Pipe(path)
    return LocalFile(path, status.st_size, LocalVersion(status))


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


class _Status(NamedTuple):
    inode: int
    size: int
    modified: int
    status_changed: int


# The fields of a `_Status` as a plain tuple, which is quicker to make after every read.
_summary = attrgetter("st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")


class _Range(NamedTuple):
    start: int
    size: int
    checksum: int


class LocalVersion:
    """What is known of one version of a local file. It pickles with the file's handle."""

    def __init__(self, status: os.stat_result | None, may_be_replaced: bool = False) -> None:
        """With no `status`, the version is the one that is first opened."""
        self._status = None if status is None else _summary(status)
        self._may_be_replaced = may_be_replaced
        self._ends: list[_Range] | None = None
        self._ranges: list[_Range] = []

    def __str__(self) -> str:
        """The ends are included because a copying tool may keep a changed file's size and time."""
        status = _Status(*self._status or ())
        return f"{status.size} {status.modified} {[each.checksum for each in self._ends or ()]}"

    def remember(self, start: int, data: bytes | memoryview) -> None:
        """Keep a checksum of these bytes, which were read from `start`."""
        if self._ranges and (last := self._ranges[-1]).start + last.size == start:
            self._ranges[-1] = _Range(
                last.start, last.size + len(data), crc32c(data, last.checksum)
            )
        else:
            self._ranges.append(_Range(start, len(data), crc32c(data)))

    def difference(self, descriptor: int) -> str | None:
        """How the open file differs from this version, or None if its old bytes are intact.

        Call it after a read: a write changes the file's times before it changes the bytes.
        """
        before, now = self._status, _summary(os.fstat(descriptor))
        if before == now and self._ends is not None:
            return None
        if (
            before
            and before != now
            and (how := self._compare(descriptor, _Status(*before), _Status(*now)))
        ):
            return how
        # This is the first read, or else the file may have a new end.
        self._status, self._ends = now, _read_ends(descriptor, _Status(*now).size)
        return None

    def _compare(self, descriptor: int, before: _Status, now: _Status) -> str | None:
        if now.size < before.size:
            return "it is shorter"
        is_same_inode = now.inode == before.inode
        ranges = self._ends or []
        # A file that is being appended to differs at every read, too often to read it all again.
        if not (is_same_inode and now.size > before.size):
            ranges = ranges + self._ranges
        if any(_checksum(descriptor, start, size) != old for start, size, old in ranges):
            return "its content differs"
        # Some file systems give one file different inode numbers over time, or on each machine.
        is_same_file = is_same_inode or now.modified == before.modified
        was_compared_whole = any(each.size == before.size for each in ranges)
        if is_same_file or was_compared_whole or self._may_be_replaced:
            return None
        return "it was replaced"


def _read_ends(descriptor: int, size: int) -> list[_Range]:
    """A file's first and last bytes. A small file is one range."""
    if size <= _SMALL_FILE_BYTES:
        return [_Range(0, size, crc32c(read_at(descriptor, size, 0)))]
    return [
        _Range(start, _END_BYTES, crc32c(read_at(descriptor, _END_BYTES, start)))
        for start in (0, size - _END_BYTES)
    ]


def _checksum(descriptor: int, start: int, size: int) -> int:
    checksum, end = 0, start + size
    for position in range(start, end, _READ_BYTES):
        checksum = crc32c(read_at(descriptor, min(_READ_BYTES, end - position), position), checksum)
    return checksum


def _pread_on_windows(descriptor: int, size: int, start: int, /) -> bytes:
    """`os.pread` for Windows, which has none."""
    position = os.lseek(descriptor, 0, io.SEEK_CUR)
    os.lseek(descriptor, start, io.SEEK_SET)
    data = os.read(descriptor, size)
    os.lseek(descriptor, position, io.SEEK_SET)
    return data


read_at = getattr(os, "pread", _pread_on_windows)
