"""Reading from many files at once: chosen byte ranges, or whole files ahead of their reader.

To read ahead, each remote file is cut into *parts*, which are byte ranges, and one `ordered_map`
fetches the parts of all the files. The bytes requested and not yet read are limited by an
*allowance*. It grows with what has been read, so a reader that stops early downloads little.
"""

from __future__ import annotations

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import islice, pairwise
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from ..codec.wire.spans import Bytes, Offsets, Spans, new_buffer
from ..schema.ragged import lengths_of, splits_of
from .files import File, LocalFile
from .parallel import REQUESTS, ordered_map

if TYPE_CHECKING:  # Importing it takes asyncio, which local reading has no use for.
    from .remote import RemoteFile

_Answer = TypeVar("_Answer")
_Pieces: TypeAlias = deque[bytes | Exception]

_MAX_ALLOWANCE_BYTES = 64 << 20
_ALLOWANCE_PER_BYTE_READ = 16
_MAX_PARTS = 48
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
    reads, threads = [], 1
    for number, (first, end), (low, high) in zip(
        file_numbers[is_new_file].tolist(), pairwise(file_runs.tolist()), places, strict=True
    ):
        file, ranges = files[number], (starts[first:end], lengths[first:end])
        if is_cold and isinstance(file, LocalFile):
            file.prefetch(*ranges)  # One read at a time would leave the disk idle between them.
        if file.access == "remote":
            threads = REQUESTS
        reads.append(partial(file.read_into, view[low:high], *ranges))
    list(ordered_map(lambda read: read(), reads, threads, ahead=len(reads)))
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
    with closing(_Pass(open_files, needed_bytes, prepare)) as downloads:
        yield iter([downloads.add(file) for file in files])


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


class _Part(NamedTuple):
    file: RemoteFile
    start: int
    size: int
    is_last: bool


class _Pass:
    """Chooses the parts, and hands each to its file. Only `_fetch` leaves the reader's thread."""

    def __init__(
        self, open_files: int, needed_bytes: int, prepare: Callable[[File], object] | None
    ) -> None:
        self._open_files, self._prepare = open_files, prepare
        self._first_allowance = max(needed_bytes, open_files * _MIN_PART_BYTES)
        self._bytes_read = 0
        # The files that have parts left to request, in the order in which they will be opened.
        self._next_starts: OrderedDict[RemoteFile, int] = OrderedDict()
        self._held_bytes: Counter[RemoteFile] = Counter()
        # Each part's size, and its bytes in pieces. A failure is the last piece.
        self._arrived: defaultdict[RemoteFile, deque[tuple[int, _Pieces]]] = defaultdict(deque)
        self._waiting: RemoteFile
        self._results = ordered_map(self._fetch, self._parts(), _MAX_PARTS, ahead=self._ahead)

    def add(self, file: File) -> File:
        # One that has a download comes from an outer pass.
        if file.access != "remote" or cast("RemoteFile", file).download:
            return file
        reading = copy.copy(cast("RemoteFile", file))
        reading.download, self._next_starts[reading] = self._download(reading), 0
        return reading

    def _download(self, file: RemoteFile) -> Generator[bytes]:
        """One file's bytes: the parts that were requested, and then any rest as one response."""
        position = 0
        try:
            while file in self._next_starts or self._held_bytes[file]:
                size, pieces = self._next_part(file)
                position += size
                while pieces:
                    if isinstance(piece := pieces.popleft(), Exception):
                        raise piece
                    yield piece
        finally:
            for state in self._next_starts, self._held_bytes, self._arrived:
                state.pop(file, None)
        if not position or position != file.size:
            for piece in file.pieces(position):
                self._bytes_read += len(piece)
                yield piece

    def _next_part(self, file: RemoteFile) -> tuple[int, _Pieces]:
        self._waiting = file
        while not self._arrived[file]:
            part, pieces = next(self._results)
            if self._held_bytes[part.file]:  # Or else its reader has left it.
                self._arrived[part.file].append((part.size, pieces))
        size, pieces = self._arrived[file].popleft()
        self._held_bytes[file] -= max(size, _MIN_PART_BYTES)
        self._bytes_read += max(size, _MIN_PART_BYTES)
        return size, pieces

    def _allowance(self) -> int:
        allowance = max(self._first_allowance, _ALLOWANCE_PER_BYTE_READ * self._bytes_read)
        return min(allowance, _MAX_ALLOWANCE_BYTES)

    def _ahead(self) -> int:
        """Past the allowance, a part is requested only for a reader that has none on its way."""
        has_room = self._held_bytes.total() + _MIN_PART_BYTES <= self._allowance()
        return _MAX_PARTS if has_room or not self._held_bytes[self._waiting] else 1

    def _parts(self) -> Iterator[_Part]:
        while starts := self._next_starts:
            choices = [self._waiting, *islice(starts, self._open_files)]
            file = min(
                (each for each in choices if each in starts), key=self._held_bytes.__getitem__
            )
            start, size = starts[file], self._part_size(file, starts[file])
            self._held_bytes[file] += max(size, _MIN_PART_BYTES)
            starts[file] += size
            if not size or starts[file] == file.size:
                del starts[file]
            yield _Part(file, start, size, is_last=file not in starts)

    def _part_size(self, file: RemoteFile, start: int) -> int:
        """The size of the file's next part, or 0 if the rest has to come as one response."""
        left, allowance = (file.size or 0) - start, self._allowance()
        size = max(_MIN_PART_BYTES, allowance // (_MAX_PARTS if file.is_cheap_to_cut else 8))
        if left <= size or file.serves_ranges():
            return min(left, size)
        # A reader that waited for the whole file would get its first records late.
        most = allowance // self._open_files if file is self._waiting else _MAX_ALLOWANCE_BYTES // 2
        return left if not start and left <= most else 0

    def _fetch(self, part: _Part) -> tuple[_Part, _Pieces]:
        pieces: _Pieces = deque()
        try:
            pieces.extend(part.file.pieces(part.start, part.size))
            if part.is_last and self._prepare:
                with suppress(Exception):
                    self._prepare(part.file)
        except Exception as error:
            pieces.append(error)
        return part, pieces

    def close(self) -> None:
        self._results.close()
        self._arrived.clear()
