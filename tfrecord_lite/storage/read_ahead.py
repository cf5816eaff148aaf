"""Downloading the files of one pass ahead of their reader, in order and within a bound.

Each remote file is cut into *parts*, which are byte ranges that are requested at once. The bytes
requested and not yet read are limited by an *allowance*. It grows with what has been read, so a
reader that stops after a few records downloads little more than those.
"""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

from ..records.index import IndexEnd, index_ends
from .background import Task, map_requests
from .files import SourceFile
from .parallel import map_in_threads
from .streams import Readable

if TYPE_CHECKING:
    from .remote import RemoteFile

_Answer = TypeVar("_Answer")

_MAX_ALLOWANCE_BYTES = 64 << 20
_ALLOWANCE_PER_BYTE_READ = 16
_MAX_PARTS = 32
# A smaller part, which is the end of a file, counts as this large: it took a request too.
_MIN_PART_BYTES = 1 << 18
_DISK_THREADS = 8


@contextmanager
def read_ahead(
    files: Sequence[SourceFile], open_files: int = 1, needed_bytes: int = 0
) -> Iterator[Iterator[SourceFile]]:
    """The files to read in place of these, of which `open_files` are read at a time.

    `needed_bytes` will be read before any record is given, so the allowance starts there.
    A failed request is raised when the reader gets to its bytes. Leaving stops all downloads.
    """
    if not any(file.is_concurrent for file in files):
        yield iter(files)
        return
    with closing(_Scheduler(open_files, needed_bytes)) as scheduler:
        downloads = [scheduler.add(file) if file.is_concurrent else None for file in files]
        pairs = zip(files, downloads, strict=True)
        yield (file if each is None else each.file.reading_from(each) for file, each in pairs)


def look_then_read(
    files: Sequence[SourceFile],
    look: Callable[[int], _Answer],
    needs_reading: Callable[[_Answer], bool],
) -> Generator[tuple[SourceFile, _Answer]]:
    """Each file with what `look` finds for its number, for a job that may spare reading it.

    Remote files are looked at all at once, and those that need reading are then read ahead.
    Local files are looked at several at a time if they have to come from the disk.
    """
    if len(files) > 1 and all(file.can_seek_cheaply for file in files):
        threads = _DISK_THREADS if files[-1].is_uncached((files[-1].size or 0) // 2) else 1
        with closing(map_in_threads(look, range(len(files)), threads)) as found:
            yield from zip(files, found, strict=True)
        return
    remote = [number for number, file in enumerate(files) if file.is_concurrent]
    answers = dict(zip(remote, map_requests(look, remote), strict=True))
    with read_ahead([files[n] for n in remote if needs_reading(answers[n])]) as upcoming:
        for number, file in enumerate(files):
            if file.is_concurrent:
                answer = answers.pop(number)
                yield next(upcoming) if needs_reading(answer) else file, answer
            else:
                yield file, look(number)


class _Part(NamedTuple):
    size: int
    # Gives the bytes, in pieces, and the failure that ended them early, if any.
    task: Task[tuple[deque[bytes], Exception | None]]

    @property
    def weight(self) -> int:
        return max(self.size, _MIN_PART_BYTES)


class _Scheduler:
    """Decides which parts to request. It runs on the reader's thread alone, so it has no lock."""

    def __init__(self, open_files: int, needed_bytes: int) -> None:
        self._open_files = open_files
        self._first_allowance = max(needed_bytes, open_files * _MIN_PART_BYTES)
        self._downloads: list[Download] = []
        # Those that have parts left to request, in the order in which they will be opened.
        self._unrequested: deque[Download] = deque()
        self._parts = self._held_bytes = self.bytes_read = 0

    def add(self, file: SourceFile) -> Download:
        download = Download(cast("RemoteFile", file), self)
        self._downloads.append(download)
        self._unrequested.append(download)
        return download

    def request_parts(self, needed: Download) -> None:
        """Use up the allowance. `needed` gets a part first, and even beyond the allowance."""
        allowance = max(self._first_allowance, _ALLOWANCE_PER_BYTE_READ * self.bytes_read)
        allowance = min(allowance, _MAX_ALLOWANCE_BYTES)
        if not needed.parts and needed.is_requesting:
            size = self._part_size(needed, allowance)
            # Waiting for a whole file would delay its first records, so it is streamed.
            self._request(needed, size if size <= allowance // self._open_files else 0)
        while self._parts < _MAX_PARTS and self._unrequested:
            download = min(islice(self._unrequested, self._open_files), key=Download.held_bytes)
            size = self._part_size(download, allowance)
            if self._held_bytes + max(size, _MIN_PART_BYTES) > allowance:
                break
            self._request(download, size)

    def _part_size(self, download: Download, allowance: int) -> int:
        """The size of the file's next part, or 0 if the rest has to be streamed."""
        file = download.file
        left = (file.size or 0) - download.requested
        size = max(_MIN_PART_BYTES, allowance // (_MAX_PARTS if file.is_cheap_to_cut else 8))
        if left <= size or file.serves_ranges():
            return min(left, size)
        return left if not download.requested and left <= _MAX_ALLOWANCE_BYTES // 2 else 0

    def _request(self, download: Download, size: int) -> None:
        if size:
            self._parts += 1
            self._held_bytes += download.request(size).weight
        if not size or download.requested == download.file.size:
            self.stop_requesting(download)
            download.look_for_indexes()

    def stop_requesting(self, download: Download) -> None:
        if download.is_requesting:
            download.is_requesting = False
            self._unrequested.remove(download)

    def release(self, part: _Part) -> None:
        self._parts -= 1
        self._held_bytes -= part.weight

    def close(self) -> None:
        for download in self._downloads:
            download.close()
        self._downloads.clear()


class Download:
    """One file as a stream: the parts that were requested, and then any rest as one response."""

    def __init__(self, file: RemoteFile, scheduler: _Scheduler) -> None:
        self.file, self._scheduler = file, scheduler
        self.parts: deque[_Part] = deque()
        self.requested, self.is_requesting, self.is_opened = 0, True, False
        self._pieces: deque[bytes] = deque()
        self._piece, self._failure = io.BytesIO(), cast("Exception | None", None)
        self._rest: Readable | None = None
        self._index_ends: Task[list[IndexEnd]] | None = None
        self._stack = ExitStack()

    def held_bytes(self) -> int:
        return sum(part.size for part in self.parts)

    def request(self, size: int) -> _Part:
        fetch = partial(_fetch, self.file, self.requested, size)
        self.parts.append(part := _Part(size, Task(fetch)))
        self.requested += size
        return part

    def look_for_indexes(self) -> None:
        """The reader will ask at the file's end, to learn whether the file was cut short."""
        self._index_ends = Task(partial(index_ends, self.file))

    def index_ends(self) -> list[IndexEnd]:
        task, self._index_ends = self._index_ends, None
        return index_ends(self.file) if task is None else task.result()

    def readinto(self, target: memoryview) -> int:
        while not (count := self._piece.readinto(target)):
            if self._pieces:
                self._piece = io.BytesIO(self._pieces.popleft())
            elif self._failure:
                raise self._failure
            elif self._rest is not None:
                self._scheduler.bytes_read += (count := self._rest.readinto(target))
                break
            elif self.file.size and self.requested == self.file.size and not self.parts:
                break
            else:
                self._take_part()
        return count

    def _take_part(self) -> None:
        self._scheduler.request_parts(self)
        if not self.parts:
            self._rest = self._stack.enter_context(self.file.open(self.requested))
            return
        self._pieces, self._failure = self.parts[0].task.result()
        self._scheduler.release(part := self.parts.popleft())
        self._scheduler.bytes_read += part.weight

    def close(self) -> None:
        self._scheduler.stop_requesting(self)
        while self.parts:
            self._scheduler.release(part := self.parts.pop())
            part.task.cancel()
        if self._index_ends is not None:
            self._index_ends.cancel()
        self._pieces, self._piece, self._index_ends = deque(), io.BytesIO(), None
        self._stack.close()


def _fetch(file: RemoteFile, start: int, size: int) -> tuple[deque[bytes], Exception | None]:
    pieces: deque[bytes] = deque()
    try:
        pieces.extend(file.pieces(start, size))
    except Exception as error:
        return pieces, error
    return pieces, None
