"""Local copies, and what else `cache_dir` keeps: counts of records, and step indexes.

A *local copy* is a plain file with the valid frames of a compressed or remote one, at the offsets
that they have there once inflated. It is written in a `WorkFolder`, where the processes that want
the same files take turns, so that the first makes the copies and the others find them. A finished
copy moves into `cache_dir`, or else stays in the work folder and goes with it.
"""

from __future__ import annotations

import errno
import hashlib
import io
import math
import os
import re
import tempfile
import threading
import warnings
from collections.abc import Container, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import BinaryIO, NamedTuple, TypeAlias

from ..errors import CorruptRecordError, printable
from ..progress import SILENT_SECONDS, Progress
from ..storage.fetching import read_ahead
from ..storage.files import File, LocalFile, Location, is_url
from ..storage.parallel import ordered_map
from ..storage.staging import PARTIAL_SUFFIX, create, unique_partial_name
from ..storage.work_folder import WorkFolder, random_key, sweep
from .blocks import Block
from .frame_reader import (
    Framing,
    OnDamage,
    for_mapping,
    frames_of,
    map_by_reading,
    map_file,
    raise_damage,
)
from .index import FileMap, index_ends
from .names import CACHE_PREFIX

MAX_CACHE_BYTES = 2**31

# Starts every name in the cache, so that a release never misreads another's files.
_FORMAT = f"{CACHE_PREFIX}2"
# A copy's name has its size, since a copy that is cut between two records looks whole.
_COPY_NAME = re.compile(rf"{_FORMAT}-([0-9a-f]{{32}})-(\d+)\.tfrecord")
_READ_ONLY_ERRORS = (errno.EACCES, errno.EPERM, errno.EROFS)
_FULL_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DOWNLOADS, _INFLATING_THREADS = 32, 8
_THREADED_FILE_BYTES = 1 << 18
# Remote files that add up to less than this many times the largest are fetched in parts.
_FEW_FILES = 12
_READ_AHEAD_BYTES = 64 << 20
# Whatever is deleting copies may also delete one that has just been made again.
_MAX_REMAKES = 3

# The path and the size of each copy, by its key.
_Found: TypeAlias = dict[str, tuple[str, int]]


class Cache:
    """The options `cache_dir` and `max_cache_bytes`. With no folder, `store` keeps nothing."""

    def __init__(self, folder: Location | None = None, max_bytes: int = MAX_CACHE_BYTES) -> None:
        if folder is not None and (not folder or is_url(os.fsdecode(folder))):
            raise ValueError("cache_dir is the path of a local folder: not a URL, and not empty")
        self.folder = None if folder is None else os.path.abspath(os.path.expanduser(folder))
        self.max_bytes = max_bytes
        self._is_read_only, self._swept = False, set[str]()

    def load(self, file: File, suffix: str) -> bytes | None:
        """What `store` kept for this version of the file. It may have been damaged since."""
        if path := self._path(file, suffix):
            with suppress(OSError), open(path, "rb") as stored:
                return stored.read()
        return None

    def store(self, file: File, suffix: str, data: bytes | memoryview) -> None:
        if (path := self._path(file, suffix)) and (work := self._lasting_folder(random_key())):
            try:
                with _naming_options(work.parent), suppress(FileNotFoundError):  # Just deleted.
                    partial, output = _create(work, file)
                    with output:
                        output.write(data)
                    _publish(partial, path)
            finally:
                work.release()

    def _path(self, file: File, suffix: str) -> str | None:
        if self.folder is None or file.version is None:
            return None
        return os.path.join(self.folder, f"{_FORMAT}-{_digest(file.version)}.{suffix}")

    def work_folder(self, key: str) -> WorkFolder:
        """A held folder in `cache_dir` if that can be written, or else in the temporary folder."""
        return self._lasting_folder(key) or self._held(tempfile.gettempdir(), key)

    def _lasting_folder(self, key: str) -> WorkFolder | None:
        """Try it, since permission bits do not tell on a network file system. Warn once if not."""
        if self.folder is None or self._is_read_only:
            return None
        try:
            return self._held(self.folder, key)
        except OSError as error:
            if error.errno not in _READ_ONLY_ERRORS:
                raise
            self._is_read_only = True
            warnings.warn(
                f"cache_dir '{printable(self.folder)}' cannot be written ({error.strerror}). "
                "What it lacks is made anew in each run, with copies in the temporary folder.",
                stacklevel=2,
            )
            return None

    def _held(self, parent: str, key: str) -> WorkFolder:
        if parent not in self._swept:
            self._swept.add(parent)
            sweep(parent)
        folder = WorkFolder(parent, key)
        with _naming_options(parent):
            folder.hold()
        return folder


class TooLargeError(Exception):
    """The copies would take more bytes than they may."""


class _Copy(NamedTuple):
    path: str
    size: int
    frames: FileMap


class LocalCopies:
    """The local copies of some files. Temporary ones last as long as any of them is in use."""

    def __init__(self, files: Sequence[File], framing: Framing, cache: Cache) -> None:
        self._framing, self._cache = framing, cache
        versions = sorted({file.version for file in files if file.version is not None})
        self._key = _digest(*versions) if versions else random_key()
        # The work folder, if a copy lies in it.
        self.folder: WorkFolder | None = None

    def make(
        self,
        files: Sequence[File],
        on_damage: OnDamage,
        max_bytes: float = math.inf,
        is_shown: bool = False,
        remakes: int = _MAX_REMAKES,
    ) -> list[tuple[LocalCopy, FileMap]]:
        """A copy of each file with its map, from those that exist where possible.

        Raises:
            TooLargeError: If they take more than `max_bytes`. No more than that was written.
        """
        # Nothing would show that a file with no version has changed, so its copy is never found.
        keys = [_digest(file.version) if file.version else random_key() for file in files]
        missing, copies = dict(zip(keys, files, strict=True)), dict[str, _Copy]()
        work, found = self.folder, _copies_in(self._cache.folder, missing, max_bytes)
        try:
            while True:
                # Not during the turn, so that all ranks map at once. What fails here is made anew.
                copies |= self._mapped(found, missing)
                if not (missing := {key: missing[key] for key in missing if key not in copies}):
                    break
                work = work or self._cache.work_folder(self._key)
                with _naming_options(work.parent), work.turn():
                    home = work.parent if work.parent == self._cache.folder else work.path
                    room = max_bytes - sum(copy.size for copy in copies.values())
                    found = _copies_in(home, missing.keys() - found.keys(), room)
                    room -= sum(size for _, size in found.values())
                    # Spares the ranks that are waiting, and later runs, finding it out again.
                    verdict = _digest(self._key, self._framing, max_bytes)
                    marker = os.path.join(home, f"{_FORMAT}-{verdict}.too-large")
                    absent = {key: missing[key] for key in missing if key not in found}
                    copier = _Copier(self._framing, work, home, room, is_shown)
                    copies |= copier.copy(absent, on_damage, marker)
            if work and any(os.path.dirname(copy.path) == work.path for copy in copies.values()):
                self.folder = work
        except FileNotFoundError as error:
            was_deleted = work and str(error.filename).startswith(work.path)
            if not (was_deleted and remakes) or any(file.access == "once" for file in files):
                raise
            return self.make(files, on_damage, max_bytes, is_shown, remakes - 1)
        finally:
            if work and work is not self.folder:
                work.release()
        pairs = zip(map(copies.__getitem__, keys), files, strict=True)
        return [(LocalCopy(copy, file, self), copy.frames) for copy, file in pairs]

    def _mapped(self, found: _Found, originals: dict[str, File]) -> dict[str, _Copy]:
        """Those that are whole and valid, and not private to another user."""
        plain, mapped = replace(for_mapping(self._framing), recovers=False), {}
        for key, (path, size) in found.items():
            file = LocalFile(path, size)
            file.records = originals[key].records
            with suppress(FileNotFoundError, PermissionError, CorruptRecordError):
                if os.path.getsize(path) == size:
                    mapped[key] = _Copy(path, size, map_file(file, plain, raise_damage))
        return mapped


def _copies_in(folder: str | None, keys: Container[str], max_bytes: float) -> _Found:
    found = {}
    with suppress(FileNotFoundError, PermissionError):
        for name in os.listdir(folder) if folder and keys else ():
            if (match := _COPY_NAME.fullmatch(name)) and match[1] in keys:
                found[match[1]] = os.path.join(str(folder), name), int(match[2])
    if sum(size for _, size in found.values()) > max_bytes:
        raise TooLargeError
    return found


class _Copier:
    """One turn in a work folder: it copies many files at once, and writes at most `room` bytes."""

    def __init__(
        self, framing: Framing, work: WorkFolder, home: str, room: float, is_shown: bool
    ) -> None:
        self._framing, self._work, self._home, self._room = framing, work, home, room
        advice = f"Making plain local copies in {printable(work.parent)}"
        self._progress = Progress(True, "copied", 0 if is_shown else SILENT_SECONDS, advice)
        self._lock = threading.Lock()

    def copy(self, files: dict[str, File], on_damage: OnDamage, marker: str) -> dict[str, _Copy]:
        """The file `marker` says that these files do not fit."""
        if os.path.exists(marker):
            raise TooLargeError
        copies: dict[str, _Copy] = {}
        self._remove_partial_files()  # Of a process that was killed during its turn.
        try:
            with self._progress, closing(self._results(list(files.values()))) as results:
                for key, (copy, damage) in zip(files, results, strict=True):
                    path = os.path.join(self._home, f"{_FORMAT}-{key}-{copy.size}.tfrecord")
                    # Whoever found the copy of a damaged file would not hear of the damage.
                    if damage or not files[key].version or not _publish(copy.path, path):
                        os.rename(copy.path, path := copy.path.removesuffix(PARTIAL_SUFFIX))
                    copies[key] = copy._replace(path=path)
                    for error in damage:
                        on_damage(error)
        except TooLargeError:
            with suppress(OSError):
                if all(file.version for file in files.values()):
                    open(marker, "wb").close()
                for copy in copies.values():
                    os.remove(copy.path)
            raise
        finally:
            self._remove_partial_files()
        return copies

    def _results(self, files: list[File]) -> Generator[tuple[_Copy, list[CorruptRecordError]]]:
        sizes = [file.size or 0 for file in files if file.access == "remote"]
        # One connection is slow, so it takes many files or many parts to fill the network.
        if sum(sizes) < _FEW_FILES * max(sizes, default=0):
            with read_ahead(files, 1, _READ_AHEAD_BYTES, index_ends) as upcoming:
                yield from map(self._copy_one, upcoming)
            return
        # Inflating releases the GIL, but small files spend their time elsewhere.
        large = sum((file.size or 0) >= _THREADED_FILE_BYTES for file in files)
        threads = _DOWNLOADS if sizes else min(large, _INFLATING_THREADS, os.cpu_count() or 1)
        if not threads or any(file.access in ("serial", "once") for file in files):
            threads = 1
        with closing(ordered_map(self._copy_one, files, threads, ahead=2 * threads)) as results:
            try:
                for _ in files:  # Not `yield from`, whose `close` would wait for the threads...
                    yield next(results)
            finally:
                self._room = -1  # ...before this stops them.

    def _copy_one(self, file: File) -> tuple[_Copy, list[CorruptRecordError]]:
        damage: list[CorruptRecordError] = []
        path, output = _create(self._work, file)

        def keep(block: Block) -> None:
            start, data = int(block.offsets[0]), frames_of(block)
            with self._lock:
                self._room -= start + len(data) - output.tell()
                if self._room < 0:
                    raise TooLargeError
                self._progress.add(len(block))
            output.seek(start)
            output.write(data)

        with output:
            frames = map_by_reading(file, self._framing, damage.append, keep)
            return _Copy(path, output.tell(), frames), damage

    def _remove_partial_files(self) -> None:
        with suppress(OSError):
            for name in os.listdir(self._work.path):
                if name.endswith(PARTIAL_SUFFIX):
                    os.remove(os.path.join(self._work.path, name))


class LocalCopy(LocalFile):
    """A copy, with its original's name and labels. If it has been deleted, it is made again."""

    may_be_replaced = True  # Another machine may put its own, equal copy in this one's place.

    def __init__(self, copy: _Copy, original: File, copies: LocalCopies) -> None:
        super().__init__(copy.path, copy.size)
        self.name, self.part, self.partitions = original.name, original.part, original.partitions
        self.records, self.split = original.records, original.split
        vars(self)["version"] = original.version
        self._original, self._copies = original if original.is_picklable else None, copies
        if original.version is None:  # Only its own bytes can show that a new copy differs.
            self.pin_version()

    def open_descriptor(self) -> int:
        if (folder := self._copies.folder) and not folder.is_held:  # This object was unpickled.
            folder.hold()
        for _ in range(_MAX_REMAKES):
            try:
                return super().open_descriptor()
            except (FileNotFoundError, PermissionError):  # Another user's may have replaced it.
                if self._original is None:
                    raise
            # Any damage was reported when the first copy was made.
            self.path = self._copies.make([self._original], lambda error: None)[0][0].path
        return super().open_descriptor()

    @property
    def is_only_for_speed(self) -> bool:
        """Whether the original is plain and could have been read by range where it lies."""
        original = self._original
        if original is None or original.access == "local":
            return False
        return original.size == self.size and original.serves_ranges()

    def beside(self, name: str) -> None:
        return None


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _create(work: WorkFolder, original: File) -> tuple[str, BinaryIO]:
    """A new partial file, which nobody may read who may not read a local original."""
    path = os.path.join(work.path, unique_partial_name("copy"))
    # A download gets the usual mode. The member of an archive may be private, for all we know.
    mode = 0o666 if original.access == "remote" else 0o600
    if isinstance(original, LocalFile):
        status = os.stat(original.path)
        is_same_group = status.st_gid == os.stat(work.path).st_gid
        mode = 0o600 | status.st_mode & (0o044 if is_same_group or status.st_mode & 0o004 else 0)
    return path, io.BufferedWriter(create(path, mode))


def _publish(partial: str, path: str) -> bool:
    """False if the file of that name is another user's or, on Windows, is open."""
    try:
        os.replace(partial, path)
    except PermissionError:
        return False
    return True


@contextmanager
def _naming_options(folder: str) -> Iterator[None]:
    """Give a full disk its remedies."""
    try:
        yield
    except OSError as error:
        if error.errno not in _FULL_DISK_ERRORS:
            raise
        raise OSError(
            error.errno,
            f"there is no room for local copies in '{printable(folder)}' ({error.strerror}). Give "
            "a cache_dir on a disk with room, or lower max_cache_bytes, above which files that can "
            "be streamed are not copied.",
        ) from None
