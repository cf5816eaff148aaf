"""Where tasks run, in local processes or on a user's executor, and how their files come back."""

from __future__ import annotations

import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import CancelledError, Executor, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..storage.folders import RemoteFolder
from ..storage.parallel import map_on_executor

_TASKS_AHEAD = 1024
# In a local worker, the flag that its parent sets once it wants no more results.
_is_stopped: Any = None


@contextmanager
def local_pool(workers: int) -> Iterator[Executor]:
    """Processes whose running tasks end, at their next `raise_if_stopped`, when the block does."""
    is_stopped = multiprocessing.RawValue("b", 0)
    if os.name == "nt":
        workers = min(workers, 61)  # Windows cannot wait for more processes at once.
    executor = ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(is_stopped,))
    try:
        yield executor
    finally:
        is_stopped.value = 1
        executor.shutdown(cancel_futures=True)


def _start_worker(is_stopped: Any) -> None:
    global _is_stopped
    _is_stopped = is_stopped
    # Ctrl-C reaches every process on the terminal, and only the parent should handle it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def raise_if_stopped() -> None:
    if _is_stopped is not None and _is_stopped.value:
        raise CancelledError


def map_tasks(executor: Executor, task: Callable[[Any], Any], items: list[Any]) -> Generator[Any]:
    """Run the task once for each item, and give the results in order."""
    # Dask runs equal calls only once. A file that is named twice would then get one scratch file
    # for both of its copies, so each call is made unique by a random tag.
    tagged = ((os.urandom(16), item) for item in items)
    return map_on_executor(executor, partial(_run_tagged, task), tagged, _TASKS_AHEAD)


def _run_tagged(task: Callable[[Any], Any], tagged: tuple[bytes, Any]) -> Any:
    return task(tagged[1])


@dataclass(frozen=True)
class ScratchFolder:
    """Where tasks leave their files.

    `path` is a folder of the caller's. Workers write to it directly, unless there is a `url`: then
    they upload their files to that remote folder, and the caller downloads them to `path`.
    """

    path: str
    url: str | None = None
    storage_options: Mapping[str, Any] | None = None

    def create(self, write: Callable[[str], None]) -> str:
        """In a task: have `write` make a file at a local path, and return a name for `fetch`."""
        name = os.urandom(12).hex()
        if self.url:
            with tempfile.TemporaryDirectory(prefix="tfrecord_lite-") as folder:
                write(path := os.path.join(folder, name))
                self._folder_of(f"{self.url}/{name}").upload(path, name)
        elif os.path.isdir(self.path):
            write(os.path.join(self.path, name))
        else:
            raise FileNotFoundError(
                f"a worker cannot see {self.path}: the target must be on storage that all share"
            )
        return name

    def fetch(self, name: str) -> str:
        """In the caller: the local path of a file that a task made."""
        path = os.path.join(self.path, name)
        if self.url:
            self._folder_of(f"{self.url}/{name}").download(name, path)
        return path

    def remove_remote(self) -> None:
        if self.url:
            self._folder_of(self.url).remove(self.url.rpartition("/")[2])

    def _folder_of(self, url: str) -> RemoteFolder:
        return RemoteFolder(url, self.storage_options)
