"""One file of a source, whatever it is stored on. It holds no open handle, so that it pickles."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from ..errors import CorruptRecordError
from .streams import Readable, read_fully

if TYPE_CHECKING:
    from .read_ahead import Download

Location: TypeAlias = str | os.PathLike[str]
# An object described by builtins and NumPy arrays alone, so that its pickle names no class of ours.
State: TypeAlias = dict[str, Any]


_URL = re.compile(r"[A-Za-z][\w+.-]+(://|::)")


def is_url(name: str) -> bool:
    return bool(_URL.match(name)) and "://" in name and not os.path.exists(name)


def inner_path(name: str) -> str:
    """The part that names the file: `zip://a/b` of `zip://a/b::s3://bucket/c.zip`.

    In a local path, `::` has no special meaning.
    """
    if "::" not in name or not is_url(name):
        return name
    return next(link for link in name.split("::") if "://" in link)


def changed_error(name: str, how: str) -> CorruptRecordError:
    """Always raised, never skipped: no record of the file can be trusted from here on."""
    error = CorruptRecordError(
        f"the file has changed since it was opened ({how}), so reading on would mix old and new "
        "records. Open the source again to read the new file.",
        path=name,
    )
    error.kind = "changed"
    return error


class RecordSlice(NamedTuple):
    """The `size` records of a file from number `first` on, which may be all the rest."""

    first: int
    size: int
    is_rest: bool

    @property
    def end(self) -> int | None:
        """Where to stop reading. Some damage shows only at the file's end, so the rest has none."""
        return None if self.is_rest else self.first + self.size


class SourceFile:
    """`size` is None where it is not known, and `records` where no dataset_info.json tells it."""

    name: str
    size: int | None = None
    records: int | None = None
    # Its TFDS split, where a dataset_info.json gives that and the file's name does not.
    split: str | None = None
    # The records to read, if a split such as "train[:90%]" has chosen among them.
    part: RecordSlice | None = None
    # Whether it can be read more than once, and whether reading at any offset is also cheap.
    can_reopen = True
    can_seek_cheaply = False
    # Whether another process can read it by a copy of this object.
    is_picklable = True
    # Whether each read is a request that takes a while, and several can be made at once.
    is_concurrent = False
    # What is being downloaded ahead for the next `open`, if anything.
    download: Download | None = None

    def open(self, start: int = 0) -> AbstractContextManager[Readable]:
        raise NotImplementedError

    def head(self, size: int) -> bytes:
        """The first bytes, without reading further or using up a pipe."""
        with self.rewindable(), self.open() as stream:
            return read_fully(stream, size)

    def serves_ranges(self) -> bool:
        """False if a range can only be had by downloading all that comes before it."""
        return True

    def read_ranges(self, starts: list[int], sizes: list[int]) -> list[bytes]:
        """The bytes of each range; fewer, where the file ends."""
        raise NotImplementedError

    @contextmanager
    def range_reader(self) -> Iterator[Callable[[int, int], bytes]]:
        """A function from a start and a size to bytes, for ranges that depend on each other."""
        yield lambda start, size: self.read_ranges([start], [size])[0]

    def read_into(self, target: memoryview, starts: list[int], sizes: list[int]) -> None:
        """Fill the target with the ranges, end to end. Zeros stand in past the file's end."""
        parts = self.read_ranges(starts, sizes)
        if len(data := b"".join(parts)) != len(target):
            data = b"".join(
                part.ljust(size, b"\0") for part, size in zip(parts, sizes, strict=True)
            )
        target[:] = data

    def beside(self, name: str) -> SourceFile | None:
        """The file of that name in the same folder, if there is one."""
        return None

    def modified(self) -> float | None:
        """When it last changed, in seconds."""
        return None

    def identity(self) -> str | None:
        """Text that changes when the file does, if it has a place of its own."""
        return None

    def is_uncached(self, position: int) -> bool:
        """Whether this byte is known to be on a disk and not in the page cache."""
        return False

    def prefetch(self, starts: list[int], sizes: list[int]) -> None:
        """Have the system start reading these ranges. Call it only once `is_uncached` was true."""

    def remember(self, start: int, data: bytes | memoryview) -> None:
        """Note bytes that were read, by which a rewritten file is later told from a touched one."""

    def pin_version(self) -> None:
        """Note what the file holds now, before copies of this object go to other processes."""

    def rewindable(self) -> AbstractContextManager[None]:
        """Let what is read meanwhile be read again, even from a pipe."""
        return nullcontext()

    def to_state(self) -> State:
        """This file as builtins, from which `file_from_state` makes it again."""
        labels = {"name": self.name, "records": self.records, "split": self.split}
        return labels | {"part": self.part and tuple(self.part)} | self._state()

    def _state(self) -> State:
        """The file's `kind`, and what the `from_state` of that kind needs."""
        raise TypeError(f"{self.name} is an open stream, which cannot be pickled: give a path")

    @property
    def known_count(self) -> int | None:
        """The number of records that reading it gives, if that is known without counting."""
        return self.records if self.part is None else self.part.size

    @property
    def base_name(self) -> str:
        return os.path.basename(self.name)

    def read_all(self) -> bytes:
        with self.open() as stream:
            return b"".join(iter(lambda: read_fully(stream, 1 << 18), b""))


def read_by_seeking(file: Any, starts: list[int], sizes: list[int]) -> list[bytes]:
    parts = []
    for start, size in zip(starts, sizes, strict=True):
        file.seek(start)
        parts.append(read_fully(_Adapter(file), size))
    return parts


class _Adapter:
    """A user's file object as a `Readable`."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def readinto(self, target: memoryview) -> int:
        try:
            count = self._file.readinto(target)
        except (AttributeError, NotImplementedError, io.UnsupportedOperation):
            data = self._file.read(min(len(target), 1 << 22))
            if isinstance(data, str):
                raise TypeError("open the file in binary mode: open(path, 'rb')") from None
            count = None if data is None else len(data)
            target[: count or 0] = data or b""
        if count is None:
            raise BlockingIOError("the file object has no data yet: put it in blocking mode")
        return count


class SeekableObject(SourceFile):
    """A user's file object, from where it stood when it was handed over. We never close it."""

    def __init__(self, file: Any, name: str) -> None:
        self.name, self._file, self._origin = name, file, file.tell()
        # Others, such as gzip.GzipFile, may seek by reading from the start.
        self.can_seek_cheaply = isinstance(file, io.BytesIO | io.FileIO) or isinstance(
            getattr(file, "raw", None), io.FileIO
        )
        # Forked processes would move each other's position in a real file.
        self.is_picklable = isinstance(file, io.BytesIO)
        if self.can_seek_cheaply:
            self.size = max(0, file.seek(0, os.SEEK_END) - self._origin)
            file.seek(self._origin)

    @contextmanager
    def open(self, start: int = 0) -> Iterator[Readable]:
        yield _ObjectStream(self._file, self._origin + start)

    def _state(self) -> State:
        if not self.is_picklable:
            return super()._state()
        return {"kind": "memory", "data": self._file.getvalue()[self._origin :]}

    def rewind(self) -> None:
        self._file.seek(self._origin)

    def read_ranges(self, starts: list[int], sizes: list[int]) -> list[bytes]:
        return read_by_seeking(self._file, [self._origin + start for start in starts], sizes)


class _ObjectStream(_Adapter):
    """Keeps a position of its own, since one object may be open twice."""

    def __init__(self, file: Any, position: int) -> None:
        super().__init__(file)
        self._position = position

    def readinto(self, target: memoryview) -> int:
        if self._file.tell() != self._position:
            self._file.seek(self._position)
        count = super().readinto(target)
        self._position += count
        return count


class Pipe(SourceFile):
    """What can be read only once: a file object that cannot seek, or the path of a FIFO."""

    can_reopen = is_picklable = False

    def __init__(self, name: str, file: Any = None) -> None:
        self.name, self._file, self._owns_file = name, file, file is None
        self._kept, self._position = bytearray(), 0
        self._is_keeping = self._is_spent = False

    @contextmanager
    def rewindable(self) -> Iterator[None]:
        self._is_keeping = True
        try:
            yield
        finally:
            self._is_keeping = False

    @contextmanager
    def open(self, start: int = 0) -> Iterator[Readable]:
        if self._is_spent or start:
            raise ValueError(f"{self.name} cannot seek, so it can be read only once")
        self._is_spent, self._position = not self._is_keeping, 0
        if self._file is None:
            self._file = io.FileIO(self.name)
        try:
            yield self
        finally:
            if self._is_spent and self._owns_file:
                self._file.close()

    def readinto(self, target: memoryview) -> int:
        if again := self._kept[self._position : self._position + len(target)]:
            count = len(again)
            target[:count] = again
        else:
            count = _Adapter(self._file).readinto(target)
            if self._is_keeping:
                self._kept += target[:count]
            else:
                self._kept.clear()
        self._position += count
        return count


@contextmanager
def left_in_place(files: Iterable[SourceFile]) -> Iterator[None]:
    """Afterwards, put file objects that can seek back where they stood, ready to be read."""
    try:
        yield
    finally:
        for file in files:
            if isinstance(file, SeekableObject):
                file.rewind()


def object_file(file: Any) -> SourceFile:
    if isinstance(file, io.TextIOBase):
        raise TypeError("open the file in binary mode: open(path, 'rb')")
    name = getattr(file, "name", None)
    name = os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else ""
    name = name or f"<{type(file).__name__}>"
    try:
        if file.seekable():
            return SeekableObject(file, name)
    except (AttributeError, OSError):
        pass
    return Pipe(name, file)
