"""Local copies, and what else `cache_dir` keeps: counts of records, and step indexes.

A *local copy* is a plain file with the valid frames of a compressed or remote one, at the offsets
that they have there once inflated. It is written in a *work folder*, where the processes that want
the same files take turns, so that the first makes the copies and the others find them. A finished
copy moves into `cache_dir`, or else stays in the work folder, which the last to leave removes.
"""

from __future__ import annotations

import errno
import hashlib
import io
import math
import os
import re
import shutil
import stat
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from typing import BinaryIO, Literal, NamedTuple

import numpy as np

from ..errors import CorruptRecordError, printable
from ..progress import SILENT_SECONDS, Progress
from ..storage.fetching import read_ahead
from ..storage.files import File, LocalFile, Location, is_url
from ..storage.parallel import REQUESTS, ordered_map
from ..storage.staging import create, remove_local, staging_path
from .blocks import Block
from .compression import compression_of, compression_ratio, gzip_trailer_size
from .frame_reader import Framing, OnDamage, for_mapping, map_by_reading, map_file, raise_damage
from .index import FileMap, index_ends
from .names import CACHE_PREFIX

MAX_CACHE_BYTES = 2**31

# Starts every name in the cache, so that a release never misreads another's files.
_FORMAT = f"{CACHE_PREFIX}2"
# A copy's name has its size, since a copy that is cut between two records looks whole.
_COPY_NAME = re.compile(rf"{_FORMAT}-([0-9a-f]{{32}})-(\d+)\.tfrecord")
_DOWNLOADS, _INFLATING_THREADS = 32, 8
_THREADED_FILE_BYTES = 1 << 18
# Remote files that add up to less than this many times the largest are fetched in parts.
_FEW_FILES = 12
_READ_AHEAD_BYTES = 64 << 20
# The most that a deflate stream can shrink its data.
_MAX_GZIP_RATIO = 1032
# The other files are taken to inflate at least 0.8 times as much as the least of 64. For that to be
# wrong the sample has to miss a fifth of the bytes, which has a chance below one in a million.
_SAMPLED_FILES, _SAMPLE_MARGIN = 64, 0.8
# Whatever is deleting copies may also delete one that has just been made again.
_MAX_REMAKES = 3

_WORK_FOLDER_NAME = re.compile(r"tfrecord_lite-([0-9a-f]{8})-[0-9a-f]{32}")
_HOLDERS = "holders"
_POLL_SECONDS, _SILENT_POLLS = 0.02, 500
# Some network file systems keep each machine's locks to itself. So the folder of another machine,
# such as a container that is gone, is removed only when it is also this old.
_OTHER_MACHINE_SECONDS = 7 * 24 * 3600
# Windows refuses to open a name while another process is deleting it.
_MAX_REFUSALS = 100 if sys.platform == "win32" else 0
_LOCKED_BYTES = 1 << 30
# What locking raises on a system or a file system that has no locks.
_NO_LOCKS = (OSError, ImportError)


class Cache:
    """The options `cache_dir` and `max_cache_bytes`. With no folder, `store` keeps nothing."""

    def __init__(self, folder: Location | None = None, max_bytes: int = MAX_CACHE_BYTES) -> None:
        if folder is not None and (not folder or is_url(os.fsdecode(folder))):
            raise ValueError("cache_dir is the path of a local folder: not a URL, and not empty")
        self.folder = None if folder is None else os.path.abspath(os.path.expanduser(folder))
        self.max_bytes, self._is_writable = max_bytes, True

    def load(self, file: File, suffix: str) -> bytes:
        """What `store` kept for this version of the file, if anything. It may have been damaged."""
        if self.folder and file.version:
            with suppress(OSError), open(_path_in(self.folder, suffix, file.version), "rb") as kept:
                return kept.read()
        return b""

    def store(self, file: File, suffix: str, data: bytes) -> None:
        if self.folder and self._is_writable and file.version:
            with (
                suppress(FileNotFoundError),  # The folder has just been deleted.
                self._unless_read_only(self.folder),
                staging_path(self.folder, _FORMAT) as staged,
            ):
                with _create(staged, file) as output:
                    output.write(data)
                _publish(staged, _path_in(self.folder, suffix, file.version))

    def work_folder(self, key: str) -> WorkFolder:
        """One in `cache_dir` if that can be written, or else in the temporary folder."""
        if self.folder and self._is_writable:
            with self._unless_read_only(self.folder):
                return WorkFolder(self.folder, key)
        with _naming_options(tempfile.gettempdir()):
            return WorkFolder(tempfile.gettempdir(), key)

    @contextmanager
    def _unless_read_only(self, folder: str) -> Iterator[None]:
        """Try to write, since permission bits do not tell on a network file system."""
        try:
            with _naming_options(folder):
                yield
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            self._is_writable = False
            warnings.warn(
                f"cache_dir '{printable(folder)}' cannot be written ({error.strerror}). "
                "What it lacks is made anew in each run, with copies in the temporary folder.",
                stacklevel=2,
            )


class TooLargeError(Exception):
    """The copies would take more bytes than they may."""


class _Copy(NamedTuple):
    path: str
    size: int
    frames: FileMap


class LocalCopies:
    """The local copies of some files. Temporary ones last as long as any of them is in use."""

    def __init__(
        self, files: Sequence[File], framing: Framing, cache: Cache, is_shown: bool
    ) -> None:
        self._framing, self._cache, self._is_shown = framing, cache, is_shown
        versions = sorted({file.version for file in files if file.version})
        self._key = _digest(*versions) if versions else _random_key()
        # The work folder, which is held on to if a copy lies in it.
        self._work: WorkFolder | None = None

    def __getstate__(self) -> dict[str, object]:
        """The receiver uses the sender's copies while they last, and then makes its own."""
        return vars(self) | {"_work": None}

    def make(
        self, files: Sequence[File], on_damage: OnDamage, max_bytes: float = math.inf
    ) -> list[tuple[LocalCopy, FileMap]]:
        """A copy of each file with its map, from those that exist where possible.

        Raises:
            TooLargeError: If they take more than `max_bytes`. No more than that was written.
        """
        if _surely_too_large(files, self._framing, max_bytes):
            raise TooLargeError
        # Nothing would show that a file with no version has changed, so its copy is never found.
        keys = [_digest(file.version) if file.version else _random_key() for file in files]
        originals = dict(zip(keys, files, strict=True))
        found = _copies_in(self._cache.folder, originals, max_bytes)
        copies = self._mapped(found, originals)
        work, remakes = self._work, 0 if any(f.access == "once" for f in files) else _MAX_REMAKES
        try:
            while missing := {key: file for key, file in originals.items() if key not in copies}:
                # The user may have deleted the folder, or the system cleaned it away.
                if not (work and os.path.exists(os.path.join(work.path, _HOLDERS))):
                    work = self._cache.work_folder(self._key)
                home = work.parent if work.parent == self._cache.folder else work.path
                room = max_bytes - sum(copy.size for copy in copies.values())
                try:
                    with _naming_options(work.parent), work.turn():
                        # One that was found before and is still missing proved to be damaged.
                        found = _copies_in(home, missing.keys() - found.keys(), room)
                        room -= sum(size for _, size in found.values())
                        absent = {key: missing[key] for key in missing if key not in found}
                        copies |= self._copy(absent, work, home, room, on_damage)
                except FileNotFoundError as error:
                    if not (remakes and str(error.filename).startswith(work.path)):
                        raise
                    remakes -= 1
                copies |= self._mapped(found, originals)  # After the turn: all ranks map at once.
            if work and any(os.path.dirname(copy.path) == work.path for copy in copies.values()):
                self._work = work
        finally:
            if work and work is not self._work:
                work.release()
        pairs = zip(map(copies.__getitem__, keys), files, strict=True)
        return [(LocalCopy(copy, file, self), copy.frames) for copy, file in pairs]

    def _mapped(
        self, found: dict[str, tuple[str, int]], originals: dict[str, File]
    ) -> dict[str, _Copy]:
        """Those that are whole and valid, and not private to another user."""
        plain, mapped = replace(for_mapping(self._framing), recovers=False), {}
        for key, (path, size) in found.items():
            file = LocalFile(path, size)
            file.records = originals[key].records
            with suppress(FileNotFoundError, PermissionError, CorruptRecordError):
                if os.path.getsize(path) == size:
                    mapped[key] = _Copy(path, size, map_file(file, plain, raise_damage))
        return mapped

    def _copy(
        self, files: dict[str, File], work: WorkFolder, home: str, room: float, on_damage: OnDamage
    ) -> dict[str, _Copy]:
        """Copy the files and publish each in `home`, if all of them fit in `room` bytes."""
        # Spares the ranks that are waiting, and later runs, finding out again that they do not.
        marker = _path_in(home, "too-large", *sorted(files), self._framing, room)
        if os.path.exists(marker):
            raise TooLargeError
        copies: dict[str, _Copy] = {}
        try:
            with self._copying(list(files.values()), work, room) as results:
                for key, (copy, damage) in zip(files, results, strict=True):
                    path = os.path.join(home, f"{_FORMAT}-{key}-{copy.size}.tfrecord")
                    # Whoever found the copy of a damaged file would not hear of the damage.
                    is_shared = files[key].version and not damage and _publish(copy.path, path)
                    copies[key] = copy._replace(path=path) if is_shared else copy
                    for error in damage:
                        on_damage(error)
        except TooLargeError:
            with suppress(OSError):
                if all(file.version for file in files.values()):
                    open(marker, "wb").close()
                for copy in copies.values():
                    os.remove(copy.path)
            raise
        return copies

    @contextmanager
    def _copying(
        self, files: list[File], work: WorkFolder, room: float
    ) -> Iterator[Iterator[tuple[_Copy, list[CorruptRecordError]]]]:
        """Each file's copy and its damage, made many at once in at most `room` bytes.

        They get random names in the work folder, and unfinished ones go when that does.
        """
        advice, lock = f"Making plain local copies in {printable(work.parent)}", threading.Lock()
        progress = Progress(True, "copied", 0 if self._is_shown else SILENT_SECONDS, advice)

        def write(output: BinaryIO, block: Block) -> None:
            nonlocal room
            start, data = int(block.offsets[0]), block.frames()
            with lock:
                room -= start + len(data) - output.tell()
                if room < 0:
                    raise TooLargeError
                progress.add(len(block))
            output.seek(start)
            output.write(data)

        def copy(file: File) -> tuple[_Copy, list[CorruptRecordError]]:
            damage: list[CorruptRecordError] = []
            with _create(path := os.path.join(work.path, _random_key()), file) as output:
                frames = map_by_reading(file, self._framing, damage.append, partial(write, output))
                return _Copy(path, output.tell(), frames), damage

        threads, in_parts = _threads_for(files), read_ahead(files, 1, _READ_AHEAD_BYTES, index_ends)
        with (
            progress,
            in_parts if threads == 1 else nullcontext(files) as upcoming,
            closing(ordered_map(copy, upcoming, threads, ahead=2 * threads)) as results,
        ):
            try:
                yield results
            finally:
                room = -1  # Stops the threads, which closing the map waits for.


def _surely_too_large(files: Sequence[File], framing: Framing, max_bytes: float) -> bool:
    """Whether the files' sizes, or their gzip trailers, show it without copying anything."""
    # Compression adds a little to data that it cannot shrink.
    stored = sum(max(0, (file.size or 0) * 63 // 64 - 1024) for file in files)
    if stored > max_bytes or stored * _MAX_GZIP_RATIO <= max_bytes:
        return stored > max_bytes
    if compression_of(first := files[0], framing.compression) != "gzip":
        return False
    usual_ratio = cache(lambda: compression_ratio(first, "gzip"))

    def stated_size(file: File) -> int:
        if file.access == "serial" or not file.serves_ranges():
            return 0
        # The shards of one set are compressed alike, which saves half of the requests.
        is_sibling = re.sub(r"\d", "", file.name) == re.sub(r"\d", "", first.name)
        is_gzip = is_sibling or compression_of(file, framing.compression) == "gzip"
        return gzip_trailer_size(file) or 0 if is_gzip else 0

    # In an order drawn by their sizes, the first files are a fair sample of the bytes.
    sizes = np.array([file.size or 1 for file in files])
    order = np.argsort(np.random.RandomState(0).exponential(1 / sizes))
    files, sizes, unseen = [files[n] for n in order], sizes[order], sizes.sum()
    total, least, most = 0, np.inf, 0.0
    threads = REQUESTS if first.access == "remote" else 1
    with closing(ordered_map(stated_size, files, threads)) as inflated_sizes:
        for seen, (size, inflated) in enumerate(zip(sizes, inflated_sizes, strict=True), 1):
            # A file that is cut short ends in four random bytes, so a large size must be likely.
            if inflated * len(files) > max_bytes and inflated > 2 * usual_ratio() * size:
                inflated = 0
            total, unseen = total + inflated, unseen - size
            least, most = min(least, inflated / size), max(most, inflated / size)
            is_sampled = seen >= _SAMPLED_FILES
            if total + is_sampled * unseen * least * _SAMPLE_MARGIN > max_bytes:
                return True
            if is_sampled and total + unseen * most <= max_bytes:
                break
    return False


def _copies_in(folder: str | None, keys: Container[str], room: float) -> dict[str, tuple[str, int]]:
    """The path and the size of each copy that the folder has, by its key."""
    found = {}
    with suppress(FileNotFoundError, PermissionError):
        for name in os.listdir(folder) if folder and keys else ():
            if (match := _COPY_NAME.fullmatch(name)) and match[1] in keys:
                found[match[1]] = os.path.join(str(folder), name), int(match[2])
    if sum(size for _, size in found.values()) > room:
        raise TooLargeError
    return found


def _threads_for(files: list[File]) -> int:
    """One connection is slow, so it takes many files, or many parts of one, to fill the network."""
    if any(file.access in ("serial", "once") for file in files):
        return 1
    if sizes := [file.size or 0 for file in files if file.access == "remote"]:
        return 1 if sum(sizes) < _FEW_FILES * max(sizes) else _DOWNLOADS
    # Inflating releases the GIL, but small files spend their time elsewhere.
    large = sum((file.size or 0) >= _THREADED_FILE_BYTES for file in files)
    return max(1, min(large, _INFLATING_THREADS, os.cpu_count() or 1))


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


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _random_key() -> str:
    return os.urandom(16).hex()


def _path_in(folder: str, suffix: str, *identity: object) -> str:
    return os.path.join(folder, f"{_FORMAT}-{_digest(*identity)}.{suffix}")


def _create(path: str, original: File) -> BinaryIO:
    """A new file, which nobody may read who may not read a local original."""
    # A download gets the usual mode. The member of an archive may be private, for all we know.
    mode = 0o666 if original.access == "remote" else 0o600
    if isinstance(original, LocalFile):
        status = os.stat(original.path)
        is_same_group = status.st_gid == os.stat(os.path.dirname(path)).st_gid
        mode = status.st_mode & (0o044 if is_same_group or status.st_mode & 0o004 else 0)
    return io.BufferedWriter(create(path, mode))


def _publish(staged: str, path: str) -> bool:
    """False if the file of that name is another user's or, on Windows, is open."""
    try:
        os.replace(staged, path)
    except PermissionError:
        return False
    return True


@contextmanager
def _naming_options(folder: str) -> Iterator[None]:
    """Give a full disk its remedies."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(
            error.errno,
            f"there is no room for local copies in '{printable(folder)}' ({error.strerror}). Give "
            "a cache_dir on a disk with room, or lower max_cache_bytes, above which files that can "
            "be streamed are not copied.",
        ) from None


class WorkFolder:
    """A folder in `parent` that only this user can enter. Equal keys give the same folder.

    A process *holds* it by a shared lock on its file `holders`, until `release` or until this
    object goes. A forked process holds what its parent held. The system drops the locks of a
    process however it ends, so a folder whose exclusive lock can be had is not in use. That is also
    how a later run tells killed jobs' folders from live ones.
    """

    def __init__(self, parent: str, key: str) -> None:
        from multiprocessing.util import Finalize

        self.parent, self._key, refusals = parent, key, 0
        _sweep(parent)
        while True:
            try:
                if leave := self._try_to_hold():
                    break
            except PermissionError:
                if (refusals := refusals + 1) > _MAX_REFUSALS:
                    raise
            time.sleep(_POLL_SECONDS)
        # Unlike `atexit`, this also runs in a child of `multiprocessing`. A priority below zero
        # has it wait for the end of the loader's workers, which hold the folder too.
        self.release = Finalize(self, leave, exitpriority=-1)
        _sweep_at_exit(parent, os.getpid())

    @property
    def path(self) -> str:
        return os.path.join(self.parent, f"tfrecord_lite-{_owner()}-{self._key}")

    def _try_to_hold(self) -> Callable[[], None] | None:
        """The function that leaves the folder again, or None if this has to be tried once more."""
        os.makedirs(self.parent, exist_ok=True)
        try:
            if is_new := not os.path.lexists(self.path):
                os.mkdir(self.path, 0o700)
            elif not _is_our_folder(self.path):  # Anyone can foresee a name in /tmp.
                self._key = _random_key()
                return None
            holders = _open(self.path, _HOLDERS)
        except (FileExistsError, FileNotFoundError):  # Another is making or removing it.
            return None
        try:
            if _try_lock(holders, "shared") and _is_current(holders):
                return partial(_leave, self.path, holders)
        except _NO_LOCKS:  # Then a folder is for the one who made it alone.
            holders.close()
            if is_new:
                return partial(shutil.rmtree, self.path, ignore_errors=True)
            self._key = _random_key()
        holders.close()
        return None

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait until no other process or thread has its turn in the folder."""
        with _open(self.path, "turn") as turn:
            try:
                with suppress(*_NO_LOCKS):  # Without locks the folder is not shared.
                    polls = 0
                    while not _try_lock(turn, "exclusive"):
                        if (polls := polls + 1) == _SILENT_POLLS and sys.stderr:
                            print(f"Waiting for another process in {self.path!r}", file=sys.stderr)
                        time.sleep(_POLL_SECONDS)
                os.stat(turn.name)  # Raises if the folder was deleted meanwhile.
                yield
            finally:
                with suppress(*_NO_LOCKS):  # Closing is not enough if the process has forked.
                    _try_lock(turn, "unlocked")


def _try_lock(file: io.FileIO, how: Literal["shared", "exclusive", "unlocked"]) -> bool:
    with suppress(BlockingIOError, PermissionError):  # Another has it.
        if sys.platform == "win32":
            import msvcrt

            # It has no shared lock, so each sharer locks one of the bytes that a remover needs.
            own_byte = int.from_bytes(os.urandom(4), "little") % _LOCKED_BYTES
            start, size = (own_byte, 1) if how == "shared" else (0, _LOCKED_BYTES)
            mode = msvcrt.LK_UNLCK if how == "unlocked" else msvcrt.LK_NBLCK
            file.seek(start)
            msvcrt.locking(file.fileno(), mode, size)
        else:
            from fcntl import LOCK_EX, LOCK_NB, LOCK_SH, LOCK_UN, flock

            modes = {"shared": LOCK_SH, "exclusive": LOCK_EX, "unlocked": LOCK_UN}
            flock(file, modes[how] | LOCK_NB)
        return True
    return False


def _sweep(parent: str) -> None:
    """Remove the work folders that no process holds."""
    with suppress(OSError):
        for found in filter(None, map(_WORK_FOLDER_NAME.fullmatch, os.listdir(parent))):
            with suppress(*_NO_LOCKS):
                path = os.path.join(parent, found[0])
                is_old = time.time() - os.lstat(path).st_mtime > _OTHER_MACHINE_SECONDS
                if (found[1] == _owner() or is_old) and _is_our_folder(path):
                    _remove_if_unused(path)


@cache
def _sweep_at_exit(parent: str, process: int) -> None:
    """A folder stays after its release if a forked worker still holds it, which cannot tidy up."""
    from multiprocessing.util import Finalize

    Finalize(None, _sweep, (parent,), exitpriority=-2)


def _owner() -> str:
    """Stands for this machine and this user."""
    if sys.platform == "win32":
        return _digest(os.environ.get("COMPUTERNAME"), os.environ.get("USERNAME"))[:8]
    return _digest(os.uname().nodename, os.geteuid())[:8]


def _is_our_folder(path: str) -> bool:
    status = os.lstat(path)
    is_ours = sys.platform == "win32" or status.st_uid == os.geteuid()
    return is_ours and stat.S_ISDIR(status.st_mode)


def _open(folder: str, name: str) -> io.FileIO:
    return io.FileIO(os.path.join(folder, name), "a+")


def _is_current(holders: io.FileIO) -> bool:
    """Whether the open file has not been removed, with its folder, before it was locked."""
    try:
        return os.path.samestat(os.fstat(holders.fileno()), os.stat(holders.name))
    except (FileNotFoundError, PermissionError):
        return False


def _leave(folder: str, holders: io.FileIO) -> None:
    holders.close()
    with suppress(OSError):
        _remove_if_unused(folder)


def _remove_if_unused(folder: str) -> None:
    """`holders` goes last, so that whoever arrives meanwhile waits and then starts afresh."""
    with _open(folder, _HOLDERS) as holders:
        if not (_try_lock(holders, "exclusive") and _is_current(holders)):
            return
        for name in set(os.listdir(folder)) - {_HOLDERS}:
            remove_local(os.path.join(folder, name))
        if sys.platform == "win32":  # It removes no open file, so this fails if another arrives.
            holders.close()
        os.remove(holders.name)
    os.rmdir(folder)
