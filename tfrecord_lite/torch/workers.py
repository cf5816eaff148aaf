"""Telling the workers of a user's own DataLoader which epoch it is.

With workers, a DataLoader never calls its dataset in the training process, and the workers read
ahead, so only the DataLoader's iterator knows when a loop begins and how far it gets. That iterator
is found on the call stack while it starts its workers. A test checks that the installed release of
torch still has the names that are used here.
"""

from __future__ import annotations

import os
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from multiprocessing.context import get_spawning_popen
from multiprocessing.heap import BufferWrapper
from typing import Any
from weakref import WeakSet

from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..reading.reader import Reader
from .frameworks import callers_in


def own_worker(reader: Reader) -> tuple[int, int]:
    """The number of the worker that calls this, and how many there are."""
    if (info := get_worker_info()) is None:
        return 0, 1
    reader.require_shareable()
    return info.id, info.num_workers


class SharedIntegers:
    """Integers that a process shares with its own DataLoader workers, and with nobody else.

    Any other child process gets a copy. Ranks that are started from one parent therefore do not
    change each other's epoch.

    Shared memory is allocated only when a process is started. It comes from the heap of
    `multiprocessing`, which uses a temporary file if /dev/shm is full.
    """

    def __init__(self, values: Sequence[int]) -> None:
        self._own, self._owner_pid = array("q", values), 0
        self._shared: Any = None
        _instances.add(self)

    def __getitem__(self, index: int) -> int:
        return int(self._view()[index])

    def __setitem__(self, index: int, value: int) -> None:
        self._view()[index] = self._own[index] = value

    def share(self) -> None:
        """Prepare for starting a process, which may be a worker."""
        self._own = array("q", self._view())
        if not self._is_shared_here():
            self._shared, self._owner_pid = BufferWrapper(8 * len(self._own)), os.getpid()
            self._view()[:] = self._own

    def _view(self) -> Any:
        return self._shared.create_memoryview().cast("q") if self._is_shared_here() else self._own

    def _is_shared_here(self) -> bool:
        is_worker = get_worker_info() is not None
        return self._shared is not None and (is_worker or self._owner_pid == os.getpid())

    def __reduce__(self) -> tuple[Any, ...]:
        """Only a process that is being started gets the shared memory."""
        if get_spawning_popen() is None:
            return SharedIntegers, (list(self._view()),)
        _before_starting_process()
        return SharedIntegers, (self._own,), {"_shared": self._shared}


_instances: WeakSet[SharedIntegers] = WeakSet()


def _before_starting_process() -> None:
    for instance in list(_instances):
        instance.share()
    iterator: Any = dataloader_iterator() if _instances else None
    is_new = iterator is not None and not isinstance(iterator, _Reporting)
    if is_new and _listeners(iterator._dataset):
        iterator.__class__ = _with_reports(type(iterator))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_starting_process)


def dataloader_iterator() -> Any:
    """The iterator of the DataLoader that is calling this, if one is."""
    callers = (frame.f_locals.get("self") for frame in callers_in("dataloader"))
    return next((each for each in callers if isinstance(each, _BaseDataLoaderIter)), None)


def items_per_batch() -> int:
    """How many items the DataLoader that is calling this takes for one batch."""
    return getattr(getattr(dataloader_iterator(), "_index_sampler", None), "batch_size", 1)


class LoopListener:
    """A dataset that hears of the loops over a DataLoader with workers, in the training process."""

    def _begin_loop(self) -> Callable[[bool], None]:
        """Returns a function, which is called with True for each batch and False at the end."""
        raise NotImplementedError


def _listeners(dataset: object, depth: int = 4) -> list[LoopListener]:
    """The dataset itself, or those that it wraps, as a `ChainDataset` does."""
    if isinstance(dataset, LoopListener):
        return [dataset]
    if isinstance(dataset, IterableDataset):
        dataset = vars(dataset)
    inner = dataset.values() if isinstance(dataset, dict) else dataset
    if not (depth and isinstance(dataset, dict | list | tuple)):
        return []
    found = [each for item in inner for each in _listeners(item, depth - 1)]  # type: ignore[attr-defined]
    return list(dict.fromkeys(found))


class _Reporting(_BaseDataLoaderIter):
    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._on_batch = [each._begin_loop() for each in _listeners(loader.dataset)]
        super()._reset(loader, first_iter)

    def __next__(self) -> Any:
        try:
            batch = super().__next__()
        except StopIteration:
            self._report(False)
            raise
        self._report(True)
        return batch

    def _report(self, is_batch: bool) -> None:
        for on_batch in self._on_batch:
            on_batch(is_batch)


@cache
def _with_reports(iterator_type: type) -> type:
    return type(iterator_type.__name__, (_Reporting, iterator_type), {})
