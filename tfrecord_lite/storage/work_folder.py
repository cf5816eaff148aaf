"""Work folders: the processes of a machine share one, and the last to leave it removes it.

Each process that *holds* the folder has a shared lock on the file `holders` in it. The system drops
the locks of a process however it ends, so a folder whose exclusive lock can be had is not in use.
That is also how a later run tells the folders of killed jobs from those of live ones.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Literal

_NAME = re.compile(r"tfrecord_lite-([0-9a-f]{8})-[0-9a-f]{32}")
_HOLDERS, _TURN = "holders", "turn"
_POLL_SECONDS, _SILENT_POLLS = 0.02, 500
# Some network file systems keep each machine's locks to itself. So the folder of another machine,
# such as a container that is gone, is removed only when it is also this old.
_OTHER_MACHINE_SECONDS = 7 * 24 * 3600

# Windows refuses to open a name while another process is deleting it.
_MAX_REFUSALS = 100 if sys.platform == "win32" else 0
_LOCKED_BYTES = 1 << 30
# What locking raises on a system or a file system that has no locks.
_NO_LOCKS = (OSError, ImportError)


def _try_lock(descriptor: int, how: Literal["shared", "exclusive", "unlocked"]) -> bool:
    with suppress(BlockingIOError, PermissionError):  # Another has it.
        if sys.platform == "win32":
            import msvcrt

            # It has no shared lock, so each sharer locks one of the bytes that a remover needs.
            own_byte = int.from_bytes(os.urandom(4), "little") % _LOCKED_BYTES
            start, size = (own_byte, 1) if how == "shared" else (0, _LOCKED_BYTES)
            mode = msvcrt.LK_UNLCK if how == "unlocked" else msvcrt.LK_NBLCK
            os.lseek(descriptor, start, os.SEEK_SET)
            msvcrt.locking(descriptor, mode, size)
        else:
            from fcntl import LOCK_EX, LOCK_NB, LOCK_SH, LOCK_UN, flock

            modes = {"shared": LOCK_SH, "exclusive": LOCK_EX, "unlocked": LOCK_UN}
            flock(descriptor, modes[how] | LOCK_NB)
        return True
    return False


def random_key() -> str:
    return os.urandom(16).hex()


class WorkFolder:
    """A folder in `parent` that only this user can enter. Equal keys give the same folder.

    It is held from `hold` until `release`, or until this object or the process goes. A forked
    process holds what its parent held, and an unpickled object holds nothing yet.
    """

    def __init__(self, parent: str, key: str) -> None:
        self.parent, self.path = parent, _path(parent, key)
        self._releases: list[Callable[[], object]] = []

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_releases": []}

    @property
    def is_held(self) -> bool:
        return bool(self._releases)

    def hold(self) -> None:
        """Make the folder if need be, also if the system has cleaned it away meanwhile."""
        from multiprocessing.util import Finalize

        if self.is_held and os.path.exists(os.path.join(self.path, _HOLDERS)):
            return
        refusals = 0
        while True:
            try:
                if holding := self._try_to_hold():
                    break
            except PermissionError:
                if (refusals := refusals + 1) > _MAX_REFUSALS:
                    raise
            time.sleep(_POLL_SECONDS)
        # Unlike `atexit`, this also runs in a child of `multiprocessing`. A priority below zero
        # has it wait for the end of the loader's workers, which hold the folder too.
        self._releases.append(Finalize(self, _leave, (self.path, *holding), exitpriority=-1))
        _sweep_at_exit(self.parent, os.getpid())

    def _try_to_hold(self) -> tuple[int, bool] | None:
        """The open `holders` and whether it is locked. None if the folder is being removed."""
        os.makedirs(self.parent, exist_ok=True)
        try:
            os.mkdir(self.path, 0o700)
            is_new = True
        except FileExistsError:
            is_new = False
        try:
            if not (is_new or _is_our_folder(self.path)):  # Anyone can foresee a name in /tmp.
                self.path = _path(self.parent, random_key())
                return None
            descriptor = _open(self.path, _HOLDERS)
        except FileNotFoundError:
            return None
        try:
            if _try_lock(descriptor, "shared") and _is_current(descriptor, self.path):
                return descriptor, True
        except _NO_LOCKS:  # Then a folder can only have one user.
            os.close(descriptor)
            if is_new:
                shutil.rmtree(self.path, ignore_errors=True)
            self.path = _path(self.parent, random_key())
            os.mkdir(self.path, 0o700)
            return _open(self.path, _HOLDERS), False
        os.close(descriptor)
        return None

    def release(self) -> None:
        while self._releases:
            self._releases.pop()()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait until no other process or thread has its turn in the folder."""
        self.hold()
        descriptor, polls = _open(self.path, _TURN), 0
        try:
            with suppress(*_NO_LOCKS):  # Without locks the folder is not shared.
                while not _try_lock(descriptor, "exclusive"):
                    if (polls := polls + 1) == _SILENT_POLLS and sys.stderr:
                        print(f"Waiting for another process in {self.path!r}", file=sys.stderr)
                    time.sleep(_POLL_SECONDS)
            yield
        finally:
            with suppress(*_NO_LOCKS):  # Closing is not enough if the process has forked meanwhile.
                _try_lock(descriptor, "unlocked")
            os.close(descriptor)


def sweep(parent: str) -> None:
    """Remove the work folders that no process holds."""
    with suppress(OSError):
        for found in filter(None, map(_NAME.fullmatch, os.listdir(parent))):
            with suppress(*_NO_LOCKS):
                path = os.path.join(parent, found[0])
                is_old = time.time() - os.lstat(path).st_mtime > _OTHER_MACHINE_SECONDS
                if (found[1] == _owner() or is_old) and _is_our_folder(path):
                    _remove_if_unused(path)


@cache
def _sweep_at_exit(parent: str, process: int) -> None:
    """A folder stays after its release if a forked worker still holds it, which cannot tidy up."""
    from multiprocessing.util import Finalize

    Finalize(None, sweep, (parent,), exitpriority=-2)


def _path(parent: str, key: str) -> str:
    return os.path.join(parent, f"tfrecord_lite-{_owner()}-{key}")


def _owner() -> str:
    """Stands for this machine and this user."""
    windows = os.environ.get("COMPUTERNAME"), os.environ.get("USERNAME")
    owner = windows if sys.platform == "win32" else (os.uname().nodename, os.geteuid())
    return hashlib.sha256(ascii(owner).encode()).hexdigest()[:8]


def _is_our_folder(path: str) -> bool:
    status = os.lstat(path)
    is_ours = sys.platform == "win32" or status.st_uid == os.geteuid()
    return is_ours and stat.S_ISDIR(status.st_mode)


def _open(folder: str, name: str) -> int:
    return os.open(os.path.join(folder, name), os.O_RDWR | os.O_CREAT, 0o600)


def _is_current(descriptor: int, folder: str) -> bool:
    """Whether the open `holders` has not been removed, with its folder, before it was locked."""
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(os.path.join(folder, _HOLDERS)))
    except (FileNotFoundError, PermissionError):
        return False


def _leave(folder: str, descriptor: int, is_locked: bool) -> None:
    os.close(descriptor)
    with suppress(OSError):
        (_remove_if_unused if is_locked else shutil.rmtree)(folder)


def _remove_if_unused(folder: str) -> None:
    """`holders` goes last, so that whoever arrives meanwhile waits and then starts afresh."""
    descriptor = _open(folder, _HOLDERS)
    try:
        if not (_try_lock(descriptor, "exclusive") and _is_current(descriptor, folder)):
            return
        for name in set(os.listdir(folder)) - {_HOLDERS}:
            os.remove(os.path.join(folder, name))
        if sys.platform != "win32":
            os.remove(os.path.join(folder, _HOLDERS))
    finally:
        os.close(descriptor)
    if sys.platform == "win32":  # It removes no open file, so this fails if another has arrived.
        os.remove(os.path.join(folder, _HOLDERS))
    os.rmdir(folder)
