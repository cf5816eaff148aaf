"""`TFRecordDataset`: one rank's share of each epoch, divided among a DataLoader's workers.

With workers, a DataLoader never calls its dataset in the training process, and the workers read
ahead, so only the DataLoader's iterator knows when a loop begins and how far it gets. That iterator
is found on the call stack while it starts its workers, which then get the epoch in shared memory.
"""

from __future__ import annotations

import os
from array import array
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from multiprocessing.context import get_spawning_popen
from multiprocessing.heap import BufferWrapper
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch.distributed as distributed
from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..arguments import whole_number
from ..order.epochs import Start
from ..order.state import EpochTracker, Loop
from ..reading.collate import Collator, Record, Transform
from ..reading.loader import Loader
from ..reading.options import LoaderOptions
from ..reading.reader import Reader
from ..reading.sources import AnySource
from ..schema.schema import SchemaLike
from ..storage.files import Location
from .frameworks import callers_in, dataloader_asking_length, refuse_second_sharding
from .tensors import to_tensors

if TYPE_CHECKING:
    from google.protobuf.message import Message
    from typing_extensions import Unpack

# The places, among a dataset's shared integers, of its epoch and of how often that has been set.
_EPOCH, _SERIAL = 0, 1


class TFRecordDataset(IterableDataset[Any]):
    """Records, or with a `batch_size` whole batches, for a DataLoader of your own.

    Each record goes to one worker of one rank, and uneven records need no `collate_fn`. Loops over
    the DataLoader move from epoch to epoch as those over a `Loader` do. It cannot resume in
    mid-epoch. If the DataLoader does the batching, each worker ends on a short batch of its own.
    `on_error` runs in the workers, and an error from one keeps only its class and its message.

    Args:
        source: As for `TFRecordLoader`, and so are the arguments that are not listed here.
        batch_size: With None, it gives NumPy records. With a number, it gives tensor batches: use
            `DataLoader(dataset, batch_size=None)`.
        num_workers: That of your DataLoader, so that streamed files are counted only once.

    Raises:
        ValueError: If an argument would make the order unrepeatable, such as `seed=None`.
        FileNotFoundError: If the source has no files.

    Example:
        >>> from torch.utils.data import DataLoader
        >>> dataset = tfr.torch.TFRecordDataset("train.tfrecord")
        >>> next(iter(DataLoader(dataset, batch_size=4)))["label"]
        tensor([0, 1, 2, 3])
    """

    def __init__(  # type: ignore[misc]  # `cache_dir` is an option too.
        self,
        source: AnySource | Sequence[AnySource],
        schema: SchemaLike | type[bytes | Message] | None = None,
        *,
        batch_size: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        num_workers: int = 0,
        transform: Transform | None = None,
        batch_transform: Transform | None = None,
        drop_last: bool = False,
        equal_steps: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        cache_dir: Location | None = None,
        weights: Sequence[float] | None = None,
        steps_per_epoch: int | None = None,
        group_by_length: str | None = None,
        stack: bool = True,
        ragged: Sequence[str] | None = None,
        sample: int | None = 1000,
        **options: Unpack[LoaderOptions],
    ) -> None:
        arguments = arguments_of(locals())
        if not arguments.pop("in_order", True):
            raise ValueError(
                "in_order=False is refused: batches must arrive in order to be resumed from"
            )
        for name, is_given in (
            ("a batch_transform", batch_transform is not None),
            ("steps_per_epoch", steps_per_epoch is not None),
            ("group_by_length", group_by_length is not None),
            ("stack=False", not stack),
        ):
            if is_given and batch_size is None:
                raise ValueError(f"{name} needs a batch_size")
        self._gives_records, self._is_in_loader = batch_size is None, False
        self._follows_distributed = rank is None and world_size is None
        workers = whole_number("num_workers", arguments.pop("num_workers"))
        if world_size is None:
            world_size = arguments["world_size"] = _present_world_size()
        if rank is None and world_size != 1 and _present_world_size() > 1:
            arguments["rank"] = distributed.get_rank()
        arguments["batch_size"] = 1 if batch_size is None else batch_size
        self._loader = Loader(**arguments)
        reader = self._reader = self._loader._reader
        if workers:
            reader.require_shareable()
        is_together = self._follows_distributed and world_size > 1
        counter = partial(_count_together, reader) if is_together else None
        reader.prepare(Start(), max(1, workers), counter)
        if reader.records is None and steps_per_epoch is not None:
            reader.seen_counts = SharedIntegers(reader.seen_counts)
        # Workers that are running would not see an attribute change.
        self._shared = SharedIntegers([0, 0])
        # The passes that each worker has begun under each serial number, in the worker's own copy.
        self._passes_begun = Counter[tuple[int, int]]()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker can see neither the process group nor the code that started it.
        if get_spawning_popen() is not None:
            self._prepare_pass()
        return vars(self)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop. It reaches persistent workers too.

        Args:
            epoch: The epoch's number, from 0.

        Raises:
            ValueError: If it is negative.

        Example:
            >>> dataset = tfr.torch.TFRecordDataset("train.tfrecord", shuffle=True)
            >>> first = [record["name"] for record in dataset]
            >>> dataset.set_epoch(0)
            >>> [record["name"] for record in dataset] == first
            True
        """
        self._prepare_pass()
        self._loader._tracker.set_epoch(whole_number("epoch", epoch))
        self._tell_workers(epoch)

    def __len__(self) -> int:
        """The number of records, or of batches, that this rank gets.

        As a `TFRecordLoader`'s `dataset`, the number of records that all ranks get together.
        """
        self._settle_rank()
        if self._is_in_loader:
            return self._reader.whole_epoch().records
        items = self._reader.whole_epoch().steps(self._reader.plan.rank)
        loader = dataloader_asking_length(self)
        if loader is None or not loader.batch_size or loader.num_workers < 2:
            return items
        return _in_whole_batches(items, loader.batch_size, loader.num_workers, loader.drop_last)

    def __iter__(self) -> Iterator[Any]:
        self._prepare_pass()
        return self._in_worker() if get_worker_info() else self._here(self._begin_loop())

    def _here(self, loop: Loop) -> Iterator[Any]:
        """All that matters of how far the loop gets is whether it asks for a second batch."""
        tracker = self._loader._tracker
        sampler = getattr(_dataloader_iterator(), "_index_sampler", None)
        with closing(self._items(loop.start)) as items:
            tracker.advance(loop)
            yield from islice(items, getattr(sampler, "batch_size", 1))
            tracker.advance(loop)
            yield from items
        tracker.end(loop)

    def _in_worker(self) -> Iterator[Any]:
        """The epoch is read only at the first item, since workers start before their loop does."""
        key = self._shared[_SERIAL], own_worker(self._reader)[0]
        self._passes_begun[key] += 1  # A wrapper may go round several times in one loop.
        yield from self._items(Start(self._shared[_EPOCH] + self._passes_begun[key] - 1))

    def _begin_loop(self) -> Loop:
        self._settle_rank()
        loop = self._loader._tracker.begin()
        self._tell_workers(loop.start.epoch)
        return loop

    def _tell_workers(self, epoch: int) -> None:
        self._shared[_EPOCH] = epoch
        self._shared[_SERIAL] += 1

    def _settle_rank(self) -> int:
        """Take the rank from a process group that is newer than this. Return the world size."""
        plan = self._reader.plan
        if self._follows_distributed and plan.division.ranks < (ranks := _present_world_size()):
            plan.rank, plan.division = distributed.get_rank(), replace(plan.division, ranks=ranks)
            # It counts alone, since the other ranks may not come here at the same time.
            self._reader.whole_epoch()
        return plan.division.ranks

    def _prepare_pass(self) -> None:
        if self._settle_rank() == _present_world_size() > 1:
            refuse_second_sharding()

    def _items(self, start: Start) -> Generator[Any]:
        reader, collator = self._reader, self._loader._collator
        make_steps = partial(_runs, reader) if self._gives_records else reader.steps
        steps = make_steps(collator, start, *own_worker(reader))
        with closing(self._loader._reported(steps)) as reported:
            for size, batch in reported:
                if self._gives_records:
                    yield from map(collator.marked, collator.records(batch))
                elif size:
                    yield to_tensors(batch)


def _runs(reader: Reader, collator: Collator, start: Start, *worker: int) -> Generator[Any]:
    """As `Reader.steps`, with whole runs in place of batches of one record."""
    with closing(reader.batches(collator.decoder, start, *worker)) as results:
        for runs in results:
            yield from [(len(run), run) for run in runs] if isinstance(runs, list) else [runs]


def arguments_of(variables: dict[str, Any]) -> dict[str, Any]:
    """The arguments of an `__init__`, from its `locals()`, to pass them on."""
    others = ("self", "__class__", "options")
    return {k: v for k, v in variables.items() if k not in others} | dict(variables["options"])


def _present_world_size() -> int:
    is_distributed = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if is_distributed else 1


def _count_together(reader: Reader) -> list[int]:
    """Let each rank count its share of the files. An error is raised on all, so that none hangs."""
    if all(file.known_count is not None for file in reader.files):
        return reader.count(reader.files)
    rank, ranks = reader.plan.rank, reader.plan.division.ranks
    own: list[int] | Exception
    try:
        own = reader.count(reader.files[rank::ranks])
    except (OSError, ValueError) as error:
        own = error
    shares: list[Any] = [None] * ranks
    distributed.all_gather_object(shares, own)
    counts = [0] * len(reader.files)
    for other, share in enumerate(shares):
        if isinstance(share, Exception):
            raise share
        counts[other::ranks] = share
    return counts


def _in_whole_batches(items: int, batch_size: int, workers: int, drop_last: bool) -> int:
    """The length from which a DataLoader arrives at the number of batches that it really gives.

    It divides by `batch_size` as if there were one short batch, but each worker ends on its own.
    Trainers stop after `len(loader)` batches, and so would never see the last ones.
    """
    shares = [len(range(worker, items, workers)) for worker in range(workers)]
    batches = sum(share // batch_size if drop_last else -(-share // batch_size) for share in shares)
    return batches * batch_size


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
    iterator: Any = _dataloader_iterator() if _instances else None
    is_new = iterator is not None and not isinstance(iterator, _TrackedIterator)
    if is_new and _datasets_in(iterator._dataset):
        iterator.__class__ = type(type(iterator).__name__, (_TrackedIterator, type(iterator)), {})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_starting_process)


def _dataloader_iterator() -> Any:
    """The iterator of the DataLoader that is calling this, if one is."""
    callers = (frame.f_locals.get("self") for frame in callers_in("dataloader"))
    return next((each for each in callers if isinstance(each, _BaseDataLoaderIter)), None)


def _datasets_in(dataset: object, depth: int = 4) -> list[TFRecordDataset]:
    """The dataset itself, or those that it wraps, as a `ChainDataset` does."""
    if isinstance(dataset, TFRecordDataset):
        return [dataset]
    inner = vars(dataset) if isinstance(dataset, IterableDataset) else dataset
    if not (depth and isinstance(inner, dict | list | tuple)):
        return []
    items = inner.values() if isinstance(inner, dict) else inner
    return list(dict.fromkeys(each for item in items for each in _datasets_in(item, depth - 1)))


class _TrackedIterator(_BaseDataLoaderIter):
    """Mixed into the iterator of a DataLoader with workers, to tell our datasets of its loops."""

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._loops: list[tuple[EpochTracker, Loop]] = []
        super()._reset(loader, first_iter)

    def _next_index(self) -> Any:
        """Only now have all persistent workers left the last loop, which must not see this one."""
        if not self._loops:
            datasets = _datasets_in(self._dataset)
            self._loops = [(each._loader._tracker, each._begin_loop()) for each in datasets]
        return super()._next_index()  # type: ignore[no-untyped-call]

    def __next__(self) -> Any:
        try:
            batch = super().__next__()
        except StopIteration:
            for tracker, loop in self._loops:
                tracker.end(loop)
            raise
        for tracker, loop in self._loops:
            tracker.advance(loop)
        return batch


def _collate_records(records: list[Record], *, collate_fn_map: Any = None) -> Any:
    return to_tensors(records[0].collator(records))


# With this, a DataLoader stacks records of varying length with no collate_fn from its user.
default_collate_fn_map[Record] = _collate_records
