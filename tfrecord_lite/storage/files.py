"""`File`: the bytes of one path, URL or file object. The kind for a URL is in `remote.py`.

The `File` of a path or a URL holds no open handle and no position. So it pickles, and threads and
forked processes may share it. A read gives bytes of the version that was found, or `changed_error`.
"""

from __future__ import annotations

import io
import os
import re
import stat
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import cached_property
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from crc32c import crc32c

from ..errors import CorruptRecordError

Location: TypeAlias = str | os.PathLike[str]

_URL = re.compile(r"[A-Za-z][\w+.-]+(://|::)")
_PIECE_BYTES = 1 << 18
# Past this, reading straight into place saves more than slicing the target costs.
_LONG_RANGE_BYTES = 1 << 14
# One system call may give fewer bytes than this.
_LONGEST_READ = 1 << 30
_END_BYTES, _SMALL_FILE_BYTES, _COMPARED_BYTES = 1 << 10, 1 << 15, 1 << 20
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_summary = attrgetter("st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")
_object_locks: dict[tuple[int, int], threading.RLock] = {}


def is_url(name: str) -> bool:
    return bool(_URL.match(name)) and "://" in name and not os.path.exists(name)


def inner_path(name: str) -> str:
    """The part that names the file: `zip://a/b` of `zip://a/b::s3://bucket/c.zip`.

    In a local path, `::` has no special meaning.
    """
    if "::" not in name or not is_url(name):
        return name
    return next(link for link in name.split("::") if "://" in link)


def public_name(name: str) -> str:
    """A name as messages show it: without a URL's password, or the query that may sign it."""
    name = re.sub(r"(https?://[^?]*)\?.*", r"\1", name, flags=re.DOTALL)
    name = re.sub(r"(://[^/:]*):[^/]*@", r"\1:***@", name)
    return re.sub(r"(https?://)[^/:]*@", r"\1***@", name)  # A user with no password is a token.


def changed_error(name: str, how: str) -> CorruptRecordError:
    """Always raised, never skipped: no record of the file can be trusted from here on."""
    error = CorruptRecordError(
        f"the file has changed since it was opened ({how}), so reading on would mix old and new "
        "records. Open the source again to read the new file.",
        path=name,
    )
    error.kind = "changed"
    return error


class Readable(Protocol):
    def readinto(self, target: memoryview, /) -> int:
        """Fill some of the target. Only the end of the stream gives 0."""


class PieceStream:
    """A `Readable` over pieces of bytes. An error among them is raised, and reading may go on."""

    def __init__(self, pieces: Iterator[bytes | Exception]) -> None:
        self._pieces, self._piece = filter(None, pieces), memoryview(b"")

    def readinto(self, target: memoryview) -> int:
        if not self._piece:
            if isinstance(piece := next(self._pieces, b""), Exception):
                raise piece
            self._piece = memoryview(piece)
        count = min(len(target), len(self._piece))
        target[:count], self._piece = self._piece[:count], self._piece[count:]
        return count


def fill(stream: Readable, target: memoryview) -> int:
    """Read until the target is full or the stream ends. Gives the number of bytes."""
    done = 0
    while done < len(target) and (count := stream.readinto(target[done:])):
        done += count
    return done


def read_fully(stream: Readable, size: int) -> bytes:
    """`size` bytes, or all that is left."""
    view = memoryview(bytearray(size))
    return view[: fill(stream, view)].tobytes()


class RecordSlice(NamedTuple):
    """The `size` records of a file from number `first` on, which may be all the rest."""

    first: int
    size: int
    is_rest: bool

    @property
    def end(self) -> int | None:
        """Where to stop reading. Some damage shows only at the file's end, so the rest has none."""
        return None if self.is_rest else self.first + self.size


class File:
    """A new kind of file needs only `name` and `open`. The rest is for speed.

    Attributes:
        name: For messages. It holds no secret, so it may not be enough to find the file again.
        size: Its bytes, if that is known.
        version: Text that differs for any other place or content, and is the same in every
            process and run. None if nothing would show that the content has changed.
        access: What a read costs. "local": little, at any offset. "remote": a request, of which
            many can run at once. "serial": perhaps all the bytes before it, as in an archive.
            "once": the file is a pipe, and cannot be read again.
        is_picklable: Whether another process can read it by a copy of this object.
    """

    name: str
    size: int | None = None
    version: str | None = None
    access: Literal["local", "remote", "serial", "once"] = "serial"
    is_picklable = True
    _url = ""

    # Labels from whoever found the file. The first two come from a dataset_info.json, and `part`
    # from a split such as "train[:90%]". `partitions` are the `key=value` folders that it lies in.
    records: int | None = None
    split: str | None = None
    part: RecordSlice | None = None
    partitions: Mapping[str, bytes] = {}

    def open(self, start: int = 0) -> AbstractContextManager[Readable]:
        """The bytes from `start` on, as a stream with a position of its own."""
        raise NotImplementedError

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        """One range, or the rest of the file; less where the file ends."""
        with self.open(start) as stream:
            if size is not None:
                return read_fully(stream, size)
            return b"".join(iter(lambda: read_fully(stream, _PIECE_BYTES), b""))

    def read_into(self, target: memoryview, starts: Sequence[int], sizes: Sequence[int]) -> None:
        """Fill the target with the ranges, end to end. Zeros stand in past the file's end."""
        target[:] = joined(list(map(self.read, starts, sizes)), sizes, len(target))

    def serves_ranges(self) -> bool:
        """False if a range can only be had by downloading all that comes before it."""
        return True

    def beside(self, name: str) -> File | None:
        """The file of that name in the same folder, if there is one."""
        return None

    def remember(self, start: int, data: bytes | memoryview) -> None:
        """Note bytes that were read, by which a rewritten file is later told from a touched one."""

    def pin_version(self) -> None:
        """Note what the file holds now, before copies of this object go to other processes."""

    @property
    def known_count(self) -> int | None:
        """The number of records that reading it gives, if that is known without counting."""
        return self.records if self.part is None else self.part.size

    @property
    def base_name(self) -> str:
        return os.path.basename(self.name)

    @property
    def location(self) -> str:
        """The name with any password or query, by which the file is found again. Never show it."""
        return self._url or self.name


def joined(parts: list[bytes], sizes: Sequence[int], total: int) -> bytes:
    """The parts end to end, each padded with zeros to its size."""
    if len(data := b"".join(parts)) == total:
        return data
    return b"".join(part.ljust(size, b"\0") for part, size in zip(parts, sizes, strict=True))


def object_file(file: Any) -> File:
    """A user's file object, from where it stands now. We never close it."""
    if isinstance(file, io.TextIOBase):
        raise TypeError("open the file in binary mode: open(path, 'rb')")
    name = getattr(file, "name", None)
    name = os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else ""
    name = public_name(name) or f"<{type(file).__name__}>"
    try:
        if file.seekable():
            return SeekableObject(file, name)
    except (AttributeError, OSError):
        pass
    return Pipe(name, file)


def _read_object(file: Any, target: memoryview) -> int:
    try:
        count: int | None = file.readinto(target)
    except (AttributeError, NotImplementedError, io.UnsupportedOperation):
        data = file.read(min(len(target), 1 << 22))
        if isinstance(data, str):
            raise TypeError("open the file in binary mode: open(path, 'rb')") from None
        count = None if data is None else len(data)
        target[: count or 0] = data or b""
    if count is None:
        raise BlockingIOError("the file object has no data yet: put it in blocking mode")
    return count


def _refuse_fork(name: str, process: int) -> None:
    if process != os.getpid():
        raise ValueError(
            f"{name} is an open stream, whose position this forked process shares with its parent, "
            "so each would miss what the other reads. Give a path, or open it after the fork."
        )


def _lock_of(file: object) -> threading.RLock:
    """Several `File`s may have been given one object. After a fork, a held lock stays held."""
    return _object_locks.setdefault((os.getpid(), id(file) % 61), threading.RLock())


class SeekableObject(File):
    def __init__(self, file: Any, name: str) -> None:
        self.name, self._file, self._origin, self._process = name, file, file.tell(), os.getpid()
        self.is_picklable = isinstance(file, io.BytesIO)
        raw = getattr(file, "raw", file)
        # Forked processes share a descriptor's position, so it is read without using that, unless
        # the object is of a class that may change the bytes.
        is_plain = {type(file), type(raw)} <= {io.FileIO, io.BufferedReader, io.BufferedRandom}
        self._is_positional = is_plain and isinstance(raw, io.FileIO) and hasattr(os, "preadv")
        # Others, such as gzip.GzipFile, may seek by reading from the start.
        if self.is_picklable or isinstance(raw, io.FileIO):
            with _lock_of(file):
                self.access, self.size = "local", max(0, file.seek(0, os.SEEK_END) - self._origin)
                if self._is_positional:  # What the caller has written must reach the descriptor.
                    file.flush()
                self.rewind()

    def open(self, start: int = 0) -> AbstractContextManager[Readable]:
        position = self._origin + start

        def readinto(target: memoryview) -> int:
            nonlocal position
            count = self._read_at(position, target)
            position += count
            return count

        return nullcontext(SimpleNamespace(readinto=readinto))

    def _read_at(self, position: int, target: memoryview) -> int:
        if self._is_positional:
            return os.preadv(self._file.fileno(), [target], position)
        if not self.is_picklable:
            _refuse_fork(self.name, self._process)
        with _lock_of(self._file):
            if self._file.tell() != position:
                self._file.seek(position)
            return _read_object(self._file, target)

    def rewind(self) -> None:
        with _lock_of(self._file):
            self._file.seek(self._origin)


class Pipe(File):
    """What can be read only once: a file object that cannot seek, or the path of a FIFO."""

    access, is_picklable = "once", False

    def __init__(self, name: str, file: Any = None) -> None:
        self.name, self._file, self._owns_file = name, file, file is None
        # While any `peeking` is under way, what is read is kept for the next `open`.
        self.peeks, self._kept, self._position = 0, bytearray(), 0
        self._is_spent, self._reader = False, 0

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        """With a `size`, this does not use the pipe up."""
        with peeking([] if size is None else [self]):
            return super().read(start, size)

    @contextmanager
    def open(self, start: int = 0) -> Iterator[Readable]:
        if self._is_spent or start:
            raise ValueError(f"{self.name} cannot seek, so it can be read only once")
        self._is_spent, self._position = not self.peeks, 0
        self._reader = self._reader or os.getpid()
        if self._file is None:
            self._file = io.FileIO(self.name)
        try:
            yield self
        finally:
            if self._is_spent and self._owns_file:
                self._file.close()

    def readinto(self, target: memoryview) -> int:
        _refuse_fork(self.name, self._reader)
        if again := self._kept[self._position : self._position + len(target)]:
            count = len(again)
            target[:count] = again
        else:
            count = _read_object(self._file, target)
            if self.peeks:
                self._kept += target[:count]
            else:
                self._kept.clear()
        self._position += count
        return count


@contextmanager
def peeking(files: Iterable[File]) -> Iterator[None]:
    """Read without consuming: pipes keep what is read, and file objects return to their place."""
    files = list(files)
    pipes = [file for file in files if isinstance(file, Pipe)]
    for pipe in pipes:
        pipe.peeks += 1
    try:
        yield
    finally:
        for pipe in pipes:
            pipe.peeks -= 1
        for file in files:
            if isinstance(file, SeekableObject):
                file.rewind()


def local_file(path: str) -> File:
    status = os.stat(path)
    return LocalFile(path, status.st_size, status) if stat.S_ISREG(status.st_mode) else Pipe(path)


class LocalFile(File):
    """Every read raises a CorruptRecordError if the file has changed since it was found.

    Its status (inode, size and times) is compared after every read. A status also changes when a
    file is merely touched, appended to or copied, so a difference is settled by the checksums of
    byte ranges that were remembered earlier: the file's two ends, and whatever was given to
    `remember`. A rewrite in place that spares all those bytes passes for a touch.
    """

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

    def open(self, start: int = 0) -> closing[LocalStream]:
        return closing(LocalStream(self, start))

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
                # A few at a time, so that they are still in the CPU's cache when they are joined.
                step = _PIECE_BYTES * len(starts) // max(1, len(target))
                for first in range(0, len(starts), step):
                    some, places = sizes[first : first + step], starts[first : first + step]
                    parts = list(map(read_at, [descriptor] * len(some), some, places))
                    data = joined(parts, some, sum(some))
                    target[: len(data)], target = data, target[len(data) :]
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

    def close(self) -> None:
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
