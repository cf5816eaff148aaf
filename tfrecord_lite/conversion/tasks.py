"""The work of a conversion, as tasks that any process can run, and run twice without harm.

A task writes only under random names, which it returns. Whatever a failed attempt left behind is
never referred to, and is removed with the scratch folder.
"""

from __future__ import annotations

import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Executor, ProcessPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..errors import CorruptRecordError
from ..order.epochs import Start
from ..progress import Progress
from ..reading.options import Settings
from ..records.blocks import BLOCK_RECORDS
from ..schema.dtypes import Array
from ..schema.ragged import splits_of
from ..storage.parallel import ordered_map
from ..storage.staging import RemoteFolder
from ..tables import TableDecoder
from ..writing.writer import cuts_by_size
from .formats import OutputSpec
from .formats.tfrecord import Frames

_TASKS_AHEAD = 1024
# Windows cannot wait for more processes at once.
_MOST_PROCESSES = 61 if sys.platform == "win32" else sys.maxsize
# Work is split so as to give about this many tasks, which each read a number of bytes in between.
_TASKS, _TASK_BYTES = 64, (4 << 20, 256 << 20)
# In a local worker: the flag that its parent sets once it wants no more results, and the `shared`.
_is_stopped: Any = None
_shared: Any = None


@dataclass
class TaskResult:
    """What a task found or made. In the caller's process, it counts on the `progress` line too."""

    progress: Progress | None = None
    records: int = 0
    damage: list[CorruptRecordError] = field(default_factory=list)
    value: Any = None

    def count(self, records: int) -> None:
        if _is_stopped is not None and _is_stopped.value:
            raise CancelledError
        self.records += records
        if self.progress:
            self.progress.add(records)


# Called with what the tasks share, one item, and the result to fill in. Returns its `value`.
Task: TypeAlias = Callable[[Any, Any, TaskResult], Any]


class Converted(NamedTuple):
    """The files that were written, in order, their number of records, and what they hold."""

    paths: list[str]
    records: int
    spec: OutputSpec


def numbers_to_write(count: int, settings: Settings) -> Array:
    """Of `count` records, those that a reader with these settings gives, in its order."""
    plan = replace(settings.plan(), sizes=[count])
    epochs = (plan.by_number(Start(n), 0, 1, BLOCK_RECORDS)[1] for n in range(settings.epochs or 0))
    return np.concatenate([np.zeros(0, np.int64), *chain.from_iterable(epochs)])


def task_bytes(total: float) -> int:
    return int(np.clip(total // _TASKS, *_TASK_BYTES))


def cut(spec: OutputSpec, records: int, sizes: Callable[[], Array], parts: int = 1) -> list[int]:
    """The record numbers that cut the target into its shards, or else into about `parts` parts."""
    if spec.max_shard_bytes and records:
        return cuts_by_size(splits_of(sizes()), spec.max_shard_bytes)
    count = spec.shards or max(1, min(parts, records))
    return [records * number // count for number in range(count + 1)]


class ScratchFolder(NamedTuple):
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
                RemoteFolder(f"{self.url}/{name}", self.storage_options).upload(path, name)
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
            RemoteFolder(f"{self.url}/{name}", self.storage_options).download(name, path)
        return path


@dataclass
class Workers:
    """Runs tasks: on the user's `executor`, on `count` local processes, or else in this one.

    Attributes:
        report: Hears of the damage that tasks skip, so that `on_error` runs in this process.
    """

    count: int
    executor: Executor | None
    scratch: ScratchFolder
    report: Callable[[CorruptRecordError], object]
    shows_progress: bool
    shared: Any = None

    @property
    def is_parallel(self) -> bool:
        return self.executor is not None or self.count > 1

    def alone(self) -> Workers:
        return replace(self, count=1, executor=None, scratch=ScratchFolder(self.scratch.path))

    def on_this_disk(self) -> Workers:
        """Those that can read the scratch folder. For a remote target, a cluster cannot."""
        return self.alone() if self.scratch.url else self

    def parts(self, size: float, is_slow: bool = False) -> int:
        """The number of tasks that suits work on this many bytes."""
        count = max(int(size // task_bytes(size)), _TASKS if is_slow else 1)
        return count if self.is_parallel else 1

    @contextmanager
    def sharing(self, shared: Any) -> Iterator[Workers]:
        """Start the local processes. Their running tasks end soon after the block does.

        Each gets `shared` once. A forked one inherits it, so a transform may then be a lambda.
        """
        if self.executor is not None or self.count == 1:
            yield replace(self, shared=shared)
            return
        count, is_stopped = min(self.count, _MOST_PROCESSES), multiprocessing.RawValue("b", 0)
        pool = ProcessPoolExecutor(count, initializer=_start_worker, initargs=(is_stopped, shared))
        try:
            yield replace(self, executor=pool)
        finally:
            is_stopped.value = 1
            pool.shutdown(cancel_futures=True)

    def run(self, task: Task, items: Sequence[Any], verb: str = "") -> Generator[TaskResult]:
        """Run the task once for each item, and give the results in order."""
        with Progress(self.shows_progress and bool(verb), verb) as progress:
            call = partial(_run, task, self.shared, None if self.is_parallel else progress)
            # Dask runs equal calls only once. A file that is named twice would then get one
            # scratch file for both of its copies, so each call is made unique by a random tag.
            tagged = ((os.urandom(16), item) for item in items)
            results = ordered_map(call, tagged, 1, ahead=_TASKS_AHEAD, executor=self.executor)
            with closing(results):
                for result in results:
                    progress.add(result.records if self.is_parallel else 0)
                    for error in result.damage:
                        self.report(error)
                    yield result

    def write(self, read: Task, items: Sequence[Any], spec: OutputSpec) -> Converted:
        """Write the target's files, and return their local paths.

        For an item, `read` gives the batches of one file after another. Unless the target has
        shards, all of those files are parts of one.
        """
        # Tasks leave their batches, to be written here, if their files could not be joined. The
        # same goes for a folder that would be uploaded, since an object store has no empty folders.
        joins = len(items) > 1 and not spec.is_sharded
        is_uploaded = spec.format.is_folder and bool(self.scratch.url) and not spec.is_sharded
        spools = is_uploaded or (joins and not spec.can_concatenate)
        write = write_spool if spools else partial(write_batches, spec)
        results = self.run(partial(_write_files, read, write, self.scratch), items, "converted")
        records, joined = 0, os.path.join(self.scratch.path, os.urandom(12).hex())

        def paths() -> Iterator[str]:
            nonlocal records
            for result in results:
                records += result.records
                yield from map(self.scratch.fetch, result.value)

        with closing(results):
            if spools:
                write_batches(spec, chain.from_iterable(map(read_spool, paths())), joined)
            elif joins:
                _concatenate(paths(), joined)
            else:
                return Converted(list(paths()), records, spec)
        return Converted([joined], records, spec)


def _start_worker(is_stopped: Any, shared: Any) -> None:
    global _is_stopped, _shared
    _is_stopped, _shared = is_stopped, shared
    # Ctrl-C reaches every process on the terminal, and only the parent should handle it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # Or a random transform would draw the same numbers in every forked worker.
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _run(task: Task, shared: Any, progress: Progress | None, tagged: tuple[Any, Any]) -> TaskResult:
    result = TaskResult(progress)
    result.value = task(_shared if shared is None else shared, tagged[1], result)
    return result


def _write_files(
    read: Task, write: Any, scratch: ScratchFolder, shared: Any, item: Any, result: TaskResult
) -> list[str]:
    def counted(batches: Iterable[Any]) -> Iterator[Any]:
        for batch in batches:
            result.count(len(batch.bounds) - 1 if isinstance(batch, Frames) else len(batch))
            yield batch

    with closing(read(shared, item, result)) as files:
        return [scratch.create(partial(write, counted(batches))) for batches in files]


def write_batches(spec: OutputSpec, batches: Iterable[Any], path: str) -> None:
    """Write one file or folder of the target's format."""

    def at_least_one() -> Iterator[Any]:
        batch = None
        for batch in batches:
            yield batch
        if batch is None and spec.metadata:  # An empty table still has columns.
            decoder = TableDecoder(spec.metadata)
            yield decoder.to_table(decoder.empty())

    spec.format.write(path, at_least_one(), spec)


def write_spool(batches: Iterable[Any], path: str) -> None:
    """Append batches to a file, to be read by this same conversion."""
    with open(path, "ab") as file:
        for batch in batches:
            pickle.dump(batch, file, 5)


def read_spool(path: str, removes: bool = True) -> Iterator[Any]:
    """The batches that `write_spool` left. No user's file is unpickled."""
    with open(path, "rb") as file:
        while file.peek(1):
            yield pickle.load(file)
    if removes:
        os.remove(path)


def _concatenate(paths: Iterable[str], joined: str) -> None:
    with open(joined, "xb") as output:
        for path in paths:
            with open(path, "rb") as file:
                shutil.copyfileobj(file, output, 1 << 20)
            os.remove(path)
