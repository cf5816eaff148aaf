"""Reading from many files at once: chosen byte ranges, or whole files ahead of their reader.

To read ahead, each remote file is cut into *parts*, which are byte ranges, and one `ordered_map`
fetches the parts of all the files. The bytes requested and not yet read are limited by an
*allowance*. It grows with what has been read, so a reader that stops early downloads little.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import islice, pairwise
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

import numpy as np

from ..codec.wire.spans import Bytes, Offsets, Spans, new_buffer
from ..schema.ragged import lengths_of, splits_of
from .files import File, LocalFile
from .parallel import REQUESTS, ordered_map

if TYPE_CHECKING:  # Importing it takes asyncio, which local reading has no use for.
    from .remote import RemoteFile

_Answer = TypeVar("_Answer")

_MAX_ALLOWANCE_BYTES = 64 << 20
_ALLOWANCE_PER_BYTE_READ = 16
_MAX_PARTS = 32
# A smaller part, which is the end of a file, counts as this large: it took a request too.
_MIN_PART_BYTES = 1 << 18
_DISK_THREADS = 8
# Probing the page cache takes as long as a few small reads, so it is done only for many ranges.
_MANY_RANGES, _PROBES = 16, 4


def read_spans(files: Sequence[File], file_numbers: Offsets, spans: Spans) -> tuple[Bytes, Offsets]:
    """Read span `i` from `files[file_numbers[i]]`. Give them sorted by file and then by start.

    Returns a buffer that holds them end to end, and where each starts in it.
    """
    splits = splits_of(spans.lengths)
    buffer = new_buffer(int(splits[-1]))
    # Neighbouring spans are read in one call.
    is_new_file = np.diff(file_numbers, prepend=-1) != 0
    is_first = is_new_file.copy()
    is_first[1:] |= spans.starts[1:] != spans.ends[:-1]
    firsts = is_first.nonzero()[0]
    run_splits = np.append(splits[firsts], splits[-1])
    starts, lengths = spans.starts[firsts].tolist(), lengths_of(run_splits).tolist()
    file_runs = np.append(is_new_file[firsts].nonzero()[0], len(firsts))
    is_cold = len(firsts) >= _MANY_RANGES and any_uncached(files, file_numbers, spans)
    view, places = buffer.data, pairwise(run_splits[file_runs].tolist())
    reads, requests = list[Callable[[], None]](), list[Callable[[], None]]()
    for number, (first, end), (low, high) in zip(
        file_numbers[is_new_file].tolist(), pairwise(file_runs.tolist()), places, strict=True
    ):
        file, ranges = files[number], (starts[first:end], lengths[first:end])
        if is_cold and isinstance(file, LocalFile):
            file.prefetch(*ranges)  # One read at a time would leave the disk idle between them.
        read = partial(file.read_into, view[low:high], *ranges)
        (requests if file.access == "remote" else reads).append(read)
    for local_read in reads:
        local_read()
    if requests:
        list(ordered_map(lambda request: request(), requests, REQUESTS, ahead=len(requests)))
    return buffer, splits[:-1]


def any_uncached(files: Sequence[File], file_numbers: Offsets, spans: Spans) -> bool:
    """Judged by a few spans. Their middles are probed, since mapping has read their headers."""
    rows = slice(None, None, -(-len(spans) // _PROBES))
    middles = spans.starts[rows] + spans.lengths[rows] // 2
    probes = zip([files[n] for n in file_numbers[rows].tolist()], middles.tolist(), strict=True)
    return any(isinstance(file, LocalFile) and file.is_uncached(at) for file, at in probes)


@contextmanager
def read_ahead(
    files: Sequence[File],
    open_files: int = 1,
    needed_bytes: int = 0,
    prepare: Callable[[File], object] | None = None,
) -> Iterator[Iterator[File]]:
    """The files to read in place of these. Leaving the block stops all downloads.

    A failed request is raised when the reader gets to its bytes.

    Args:
        files: They must be opened in this order, on one thread.
        open_files: How many are read at a time, in turns.
        needed_bytes: How much will be read before any record is given. The allowance starts there.
        prepare: Called in the background for each remote file, with the last of its parts. It is
            for look-ups that the file remembers, such as `beside`. Its errors are ignored.
    """
    # Those that have a download come from an outer call.
    if not any(file.access == "remote" and not getattr(file, "download", None) for file in files):
        yield iter(files)
        return
    with closing(_Pass(open_files, needed_bytes, prepare)) as downloads:
        yield iter([downloads.add(file) if file.access == "remote" else file for file in files])


def look_then_read(
    files: Sequence[File],
    look: Callable[[int], _Answer],
    needs_reading: Callable[[_Answer], bool],
    prepare: Callable[[File], object] | None = None,
) -> Generator[tuple[File, _Answer]]:
    """Each file with what `look` finds for its number, for a job that may spare reading it.

    Remote files are looked at all at once, and those that need reading are then read ahead.
    Local files are looked at several at a time if they have to come from the disk.
    """
    if len(files) > 1 and all(isinstance(file, LocalFile) for file in files):
        last = cast(LocalFile, files[-1])
        threads = _DISK_THREADS if last.is_uncached((last.size or 0) // 2) else 1
        with closing(ordered_map(look, range(len(files)), threads)) as found:
            yield from zip(files, found, strict=True)
        return
    remote = [number for number, file in enumerate(files) if file.access == "remote"]
    answers = dict(zip(remote, ordered_map(look, remote, REQUESTS), strict=True))
    unread = [files[number] for number in remote if needs_reading(answers[number])]
    with read_ahead(unread, prepare=prepare) as upcoming:
        for number, file in enumerate(files):
            if number in answers:
                answer = answers.pop(number)
                yield next(upcoming) if needs_reading(answer) else file, answer
            else:
                yield file, look(number)


class _Pass:
    """Chooses the parts, and hands each to its download. It runs on the reader's thread alone."""

    def __init__(
        self, open_files: int, needed_bytes: int, prepare: Callable[[File], object] | None
    ) -> None:
        self._open_files, self._prepare = open_files, prepare
        self._first_allowance = max(needed_bytes, open_files * _MIN_PART_BYTES)
        # Those that have parts left to request, in the order in which they will be opened.
        self._unrequested: deque[_Download] = deque()
        self._downloads: list[_Download] = []
        self._waiting: _Download
        self.bytes_read = self.held_bytes = 0
        self._results = ordered_map(_Part.fetch, self._parts(), _MAX_PARTS, ahead=self._ahead)

    def add(self, file: File) -> File:
        self._unrequested.append(download := _Download(cast("RemoteFile", file), self))
        self._downloads.append(download)
        (reading := copy.copy(download.file)).download = download
        return reading

    def wait_for(self, download: _Download) -> None:
        """Take the next part that has arrived, which may be another file's."""
        self._waiting = download
        part, pieces = next(self._results)
        if not part.download.is_closed:
            part.download.arrived.append((part.size, pieces))

    def _allowance(self) -> int:
        allowance = max(self._first_allowance, _ALLOWANCE_PER_BYTE_READ * self.bytes_read)
        return min(allowance, _MAX_ALLOWANCE_BYTES)

    def _ahead(self) -> int:
        """Past the allowance, a part is requested only for a reader that has none on its way."""
        is_starved = self._waiting.is_requesting and not self._waiting.held_bytes
        has_room = self.held_bytes + _MIN_PART_BYTES <= self._allowance()
        return _MAX_PARTS if has_room or is_starved else 1

    def _parts(self) -> Iterator[_Part]:
        while self._unrequested:
            choices = [self._waiting, *islice(self._unrequested, self._open_files)]
            download = min(
                filter(attrgetter("is_requesting"), choices), key=attrgetter("held_bytes")
            )
            start, size = download.requested, self._part_size(download)
            download.requested += size
            download.hold(max(size, _MIN_PART_BYTES))
            if not size or download.requested == download.file.size:
                self.stop_requesting(download)
            yield _Part(download, start, size, None if download.is_requesting else self._prepare)

    def _part_size(self, download: _Download) -> int:
        """The size of the file's next part, or 0 if the rest has to come as one response."""
        file, allowance = download.file, self._allowance()
        left = (file.size or 0) - download.requested
        size = max(_MIN_PART_BYTES, allowance // (_MAX_PARTS if file.is_cheap_to_cut else 8))
        if left <= size or file.serves_ranges():
            return min(left, size)
        # A reader that waited for the whole file would get its first records late.
        most = (
            allowance // self._open_files
            if download is self._waiting
            else _MAX_ALLOWANCE_BYTES // 2
        )
        return left if not download.requested and left <= most else 0

    def stop_requesting(self, download: _Download) -> None:
        if download.is_requesting:
            download.is_requesting = False
            self._unrequested.remove(download)

    def close(self) -> None:
        self._results.close()
        for download in self._downloads:
            download.close()


class _Download:
    """One file's bytes: the parts that were requested, and then any rest as one response."""

    def __init__(self, file: RemoteFile, owner: _Pass) -> None:
        self.file, self._pass = file, owner
        self.requested = self.held_bytes = 0
        self.is_requesting, self.is_closed = True, False
        # Each part's size, and its bytes in pieces. A failure is the last piece.
        self.arrived: deque[tuple[int, deque[bytes | Exception]]] = deque()

    def hold(self, size: int) -> None:
        self.held_bytes += size
        self._pass.held_bytes += size

    def pieces(self) -> Generator[bytes]:
        while self.is_requesting or self.held_bytes:
            while not self.arrived:
                self._pass.wait_for(self)
            size, pieces = self.arrived.popleft()
            self.hold(-max(size, _MIN_PART_BYTES))
            self._pass.bytes_read += max(size, _MIN_PART_BYTES)
            while pieces:
                if isinstance(piece := pieces.popleft(), Exception):
                    raise piece
                yield piece
        if not self.requested or self.requested != self.file.size:
            for piece in self.file.pieces(self.requested):
                self._pass.bytes_read += len(piece)
                yield piece

    def close(self) -> None:
        self._pass.stop_requesting(self)
        self.hold(-self.held_bytes)
        self.is_closed = True
        self.arrived.clear()


class _Part(NamedTuple):
    download: _Download
    start: int
    size: int
    prepare: Callable[[File], object] | None

    def fetch(self) -> tuple[_Part, deque[bytes | Exception]]:
        pieces: deque[bytes | Exception] = deque()
        try:
            pieces.extend(self.download.file.pieces(self.start, self.size))
            if self.prepare:
                with suppress(Exception):
                    self.prepare(self.download.file)
        except Exception as error:
            pieces.append(error)
        return self, pieces
