"""Staging: output is written under a hidden name, and gets its real name once it is complete.

`staging_path` makes up a unique name, for output that can be made again and is discarded on
failure. A writer's `PartialFile` may hold the only copy of its records, so it has a name that the
user can predict, and it stays. Renaming several files together is the job of `folders.py`.
"""

from __future__ import annotations

import errno
import io
import os
import shutil
import stat
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

PARTIAL_SUFFIX = ".partial"
# Leaves room for the rest of a unique name within the usual limit of 255 bytes.
_LONGEST_LABEL = 48
# The limit of the C runtime on Windows, which has no call that tells it.
_WINDOWS_MAX_DESCRIPTORS = 8192
_partial_files: weakref.WeakValueDictionary[str, PartialFile] = weakref.WeakValueDictionary()


def partial_name(name: str) -> str:
    """The hidden name under which a writer keeps the file `name` until it is complete."""
    return f".{name}{PARTIAL_SUFFIX}"


def unique_partial_name(label: str) -> str:
    """A hidden name that nothing else uses. The label tells a user what a leftover was for."""
    return partial_name(f"{label[:_LONGEST_LABEL]}.{os.urandom(8).hex()}")


@contextmanager
def staging_path(folder: str, label: str) -> Iterator[str]:
    """Yield a free hidden path in the folder, and afterwards remove whatever is still there.

    The caller makes a file or a folder at the path, and renames what it wants to keep.
    """
    os.makedirs(folder, exist_ok=True)
    path = os.path.join(folder, unique_partial_name(label))
    try:
        yield path
    finally:
        with suppress(OSError):  # A failure to tidy up must not hide the result or the real error.
            remove_local(path)


def create(path: str, mode: int | None = None) -> io.FileIO:
    """A new file, which others can at no moment use in more ways than `mode` allows."""
    mode = 0o666 if mode is None else mode & 0o666 | 0o600
    return io.FileIO(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))


def mode_of(path: str) -> int | None:
    try:
        return stat.S_IMODE(os.stat(path).st_mode)
    except OSError:
        return None


def inherit_access(old: str, new: str) -> None:
    """Give a new file or folder the mode and the owners of the old one, where there is one."""
    with suppress(OSError):  # Mounted buckets and FAT disks have one mode for all files.
        before, now = os.stat(old), os.stat(new)
        # A folder that its owner cannot write could be neither moved nor tidied away.
        mode = stat.S_IMODE(before.st_mode) | stat.S_IRWXU * stat.S_ISDIR(now.st_mode)
        if stat.S_IFMT(before.st_mode) != stat.S_IFMT(now.st_mode):
            return
        owner = before.st_uid if now.st_uid == 0 else now.st_uid  # Only root can give a file away.
        if (owner, before.st_gid) != (now.st_uid, now.st_gid):
            try:
                os.chown(new, owner, before.st_gid)
            except OSError:  # What the old group was allowed must not pass to another.
                mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        if mode != stat.S_IMODE(now.st_mode):
            os.chmod(new, mode)


def remove_local(path: str) -> None:
    """Remove a file, a link or a whole folder, if it exists."""
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.remove(path)


def sync_file(path: str) -> None:
    """Flush a file to the disk, so that a power cut cannot leave it published but empty."""
    # Only Windows needs the right to write for this, and mounted buckets may refuse it.
    with open(path, "ab" if os.name == "nt" else "rb") as file:
        os.fsync(file.fileno())


def send_all(file: Any, data: Any) -> None:
    """Write to a file object that may take less than it is given."""
    while data:
        count = file.write(data)
        if count == 0 or (count is None and isinstance(file, io.RawIOBase)):
            raise BlockingIOError(errno.EAGAIN, "The file takes no more bytes")
        # Many file-like objects return nothing, and take everything.
        data = b"" if count is None else data[count:]


class PartialFile:
    """A writer's file under its hidden name, in place of any that an earlier writer left there.

    It is opened once, since a mounted bucket uploads a file at each close. Only when the process
    has used half of its descriptors is it opened for each append, so that any number of shards can
    be under way.
    """

    def __init__(self, path: str, mode: int | None = None) -> None:
        self.path, self._size = path, 0
        if forgotten := _partial_files.get(path):
            forgotten.close()  # Windows cannot replace an open file.
        if os.path.lexists(path):
            # The new file is made while the old one exists, so that it gets a different inode. The
            # old file's writer uses the inode to detect that its file was replaced.
            with staging_path(*os.path.split(path)) as fresh:
                create(fresh, mode).close()
                os.replace(fresh, path)
            self._file = io.FileIO(path, "r+b")
        else:
            self._file = create(path, mode)
        self._inode, _partial_files[path] = os.fstat(self._file.fileno()).st_ino, self
        self._spare_descriptors()

    def append(self, data: Any, sync: bool = False) -> None:
        if self._file.closed:
            self._file = io.FileIO(self.path, "r+b")
        try:
            if self._file.seek(0, os.SEEK_END) != self._size or not self.is_in_place():
                raise OSError(
                    errno.EBUSY, "Something else changed this: is another writer at work?"
                )
            send_all(self._file, memoryview(data))
            self._size += len(data)
            if sync:
                os.fsync(self._file.fileno())
        except OSError as error:
            error.filename = self.path
            raise
        finally:
            self._spare_descriptors()

    def _spare_descriptors(self) -> None:
        # A new descriptor is the lowest that is free, so its number tells how many are in use.
        limit = _WINDOWS_MAX_DESCRIPTORS if os.name == "nt" else os.sysconf("SC_OPEN_MAX")
        if not self._file.closed and self._file.fileno() >= limit // 2 > 0:
            self.close()

    def close(self) -> None:
        self._file.close()

    def is_in_place(self) -> bool:
        """Whether the path still leads to this file, and not to another writer's or to none."""
        try:
            return os.stat(self.path).st_ino == self._inode
        except OSError:
            return False
