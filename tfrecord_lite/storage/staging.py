"""Staging: output is written under a hidden name, and gets its real name once it is complete.

Giving it that name is called publishing, which `Target.publish` does. Hidden names come in two
forms. `staging_path` makes up a unique one, for output that can be made again and is discarded on
failure. A writer's `PartialFile` may hold the only copy of its records, so it has a name that the
user can predict, and it stays.
"""

from __future__ import annotations

import errno
import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..errors import printable

_PARTIAL_SUFFIX = ".partial"
# Leaves room for the rest of a unique name within the usual limit of 255 bytes.
_LONGEST_LABEL = 48


def partial_name(name: str) -> str:
    """The hidden name under which a writer keeps the file `name` until it is complete."""
    return f".{name}{_PARTIAL_SUFFIX}"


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


def remove_local(path: str) -> None:
    """Remove a file, a link or a whole folder, if it exists."""
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.remove(path)


def sync_file(path: str) -> None:
    """Flush a file to the disk, so that a power cut cannot leave it published but empty."""
    with open(path, "ab") as file:
        os.fsync(file.fileno())


class PartialFile:
    """A file that is open only while it is appended to, so that any number can be under way."""

    def __init__(self, path: str) -> None:
        self.path, self._size = path, 0
        if not os.path.lexists(path):
            self._identity = _create(path)
            return
        # Create the new file while the old one exists, so that it gets a different inode. The old
        # file's writer uses the inode to detect that its file was replaced.
        folder, name = os.path.split(path)
        with staging_path(folder, name) as fresh:
            self._identity = _create(fresh)
            os.replace(fresh, path)

    def append(self, data: Any, sync: bool = False) -> None:
        with open(self.path, "r+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            if size != self._size or os.fstat(file.fileno()).st_ino != self._identity:
                raise OSError(
                    f"{printable(self.path)} was changed by something else: is another writer at "
                    "work?"
                )
            try:
                send_all(file, memoryview(data))
                if sync:
                    os.fsync(file.fileno())
            except OSError as error:
                error.filename = self.path
                raise
            self._size += len(data)

    def sync(self) -> None:
        self.append(b"", sync=True)

    def is_in_place(self) -> bool:
        """Whether the path still leads to this file, and not to another writer's or to none."""
        try:
            return os.stat(self.path).st_ino == self._identity
        except OSError:
            return False


def _create(path: str) -> int:
    with open(path, "xb") as file:
        return os.fstat(file.fileno()).st_ino


def send_all(file: Any, data: Any) -> None:
    """Write to a file object that may take less than it is given."""
    while data:
        count = file.write(data)
        if count == 0 or (count is None and isinstance(file, io.RawIOBase)):
            raise BlockingIOError(errno.EAGAIN, "The file takes no more bytes")
        # Many file-like objects return nothing, and take everything.
        data = b"" if count is None else data[count:]
