"""`TFRecordLoader` and `TFRecordDataset`, which put a `Loader` under a DataLoader.

The first is a DataLoader, and follows its own loops. The second is given to one of the user's.
With workers, that never calls its dataset in the training process, and the workers read ahead, so
only the DataLoader's iterator knows when a loop begins and how far it gets. That iterator is found
on the call stack while it starts its workers, which then get the epoch in shared memory.
"""

from __future__ import annotations

import inspect
import os
from array import array
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice, repeat
from multiprocessing.context import get_spawning_popen
from multiprocessing.heap import BufferWrapper
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch
import torch.distributed as distributed
from torch.utils.data import DataLoader, IterableDataset, Sampler, default_convert, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..limits import whole_number
from ..order.epochs import Start
from ..order.state import EpochTracker, Loop
from ..reading.collate import Record
from ..reading.loader import Loader, Steps
from ..reading.options import LoaderOptions
from ..reading.reader import Reader
from ..reading.sources import AnySource, Transform
from ..records.frame_reader import OnDamage
from ..schema.schema import SchemaLike
from ..storage.files import Location
from . import frameworks
from .tensors import to_tensors
from .transport import Responder, Transport, own_worker

if TYPE_CHECKING:
    from google.protobuf.message import Message
    from typing_extensions import Unpack

# The places, among a dataset's shared integers, of its epoch and of how often that has been set.
_EPOCH, _SERIAL = 0, 1
_LOADER_ARGUMENTS = set(inspect.signature(DataLoader.__init__).parameters) - {"self", "in_order"}
# Those that say how workers run, as opposed to what they read.
_WORKER_ARGUMENTS = _LOADER_ARGUMENTS.difference(
    ["batch_sampler", "batch_size", "collate_fn", "dataset", "drop_last", "sampler", "shuffle"]
)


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
        arguments = _arguments_of(locals())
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
        loader = frameworks.dataloader_asking_length(self)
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
        self._reader.require_shareable()
        key = self._shared[_SERIAL], own_worker()[0]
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
            frameworks.refuse_second_sharding()

    def _items(self, start: Start) -> Generator[Any]:
        loader, collator = self._loader, self._loader._collator
        make_steps = self._runs if self._gives_records else loader._steps
        with closing(loader._reported(make_steps, start, *own_worker())) as steps:
            for size, batch in steps:
                if self._gives_records:
                    yield from map(collator.marked, collator.records(batch))
                elif size:
                    yield to_tensors(batch)

    def _runs(self, start: Start, on_damage: OnDamage, *worker: int) -> Steps:
        """Whole runs, in place of batches of one record."""
        decoder = self._loader._collator.decoder
        with closing(self._reader.runs(decoder, start, on_damage, *worker)) as runs:
            yield from ((len(run), run) for run in chain.from_iterable(runs))


class _DatasetMaker(partial[TFRecordDataset]):
    """A loader's own arguments. Lightning hands them back as `source` to make a second loader."""


class _EpochSampler(Sampler[None]):
    """Chooses no records. It is where Lightning, and many a training loop, sets the epoch."""

    def __init__(self, loader: TFRecordLoader) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[None]:
        return repeat(None)

    def set_epoch(self, epoch: int) -> None:
        if not frameworks.should_ignore_sampler_epoch():
            self._loader._settle_rank()
            # Lightning calls `iter` first and names the epoch afterwards.
            self._loader._tracker.set_epoch(whole_number("epoch", epoch), reaches_waiting=True)


class TFRecordLoader(Loader, DataLoader[Any]):
    """A `Loader` that is a DataLoader: it runs in worker processes, and gives tensors.

    It has the order, `len`, `set_epoch` and state of a `Loader`. `len(loader.dataset)` is the
    number of records in an epoch, over all ranks. Bytes and text come as lists, and a `Ragged` or
    `Sparse` holds tensors.

    Args:
        source: As for `Loader`, and so are the arguments that are not listed here.
        num_workers: The number of processes that read, decode and transform.
        rank: This process's rank, by default that of `torch.distributed`. A loader that is made
            before `init_process_group` takes it when it is first used afterwards.
        world_size: The number of ranks, by default that of `torch.distributed`. For a loader that
            one rank uses alone, pass `rank=0, world_size=1`.
        **options: Those of `Loader`, and a DataLoader's other arguments, such as `pin_memory` and
            `persistent_workers`. A `collate_fn` is given each finished batch.

    Raises:
        ValueError: If an argument would make the order unrepeatable, such as a `sampler`.
        FileNotFoundError: If the source has no files.
        CorruptRecordError: If a file is damaged, unless `on_error` says otherwise.
        SchemaError: If a record does not fit the schema, or a mixture's sources differ in columns.

    Example:
        >>> loader = tfr.torch.TFRecordLoader("train.tfrecord", batch_size=4)
        >>> next(iter(loader))["label"]
        tensor([0, 1, 2, 3])
    """

    dataset: TFRecordDataset

    def __init__(
        self,
        source: AnySource | Sequence[AnySource],
        schema: SchemaLike | type[bytes | Message] | None = None,
        *,
        batch_size: int,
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
        **options: Any,
    ) -> None:
        reading = _arguments_of(locals())
        arguments = {name: reading.pop(name) for name in _LOADER_ARGUMENTS & options.keys()}
        for name in ("sampler", "batch_sampler"):
            if arguments.get(name) is not None:
                raise ValueError(
                    f"{name} is refused: the loader chooses its own records. For a sampler, use "
                    "a DataLoader over tfrecord_lite.Dataset."
                )
        whole_number("batch_size", batch_size, least=1)
        if isinstance(source, Iterator) and not hasattr(source, "read"):
            reading["source"] = list(source)  # A generator could be neither read again nor pickled.
        make_dataset = _DatasetMaker(TFRecordDataset, **reading)
        if isinstance(source, _DatasetMaker):
            make_dataset = source
            arguments.pop("dataset", None)
        dataset = make_dataset(**frameworks.lightning_overrides())
        DataLoader.__init__(self, dataset, batch_size=None, num_workers=num_workers, **arguments)
        # The dataset has opened the source. Sharing that keeps both at one epoch.
        vars(self).update(vars(dataset._loader))
        dataset._is_in_loader = True
        vars(self).setdefault("source", make_dataset)
        # Only for callers who read them. If passed to `__init__`, they would make it batch again.
        vars(self).update(batch_size=batch_size, drop_last=self._plan.division.drop_last)
        self._user_collate_fn = None if self.collate_fn is default_convert else self.collate_fn
        self._world_size = dataset._settle_rank()
        self._persistent: Transport | None = None
        self._accelerate = frameworks.AccelerateGuard()
        self._wants_equal_steps = self._plan.division.equal_steps

    @property
    def batch_size(self) -> int | None:
        """The number of records in a full batch, on each rank."""
        frameworks.refuse_rebuilding()
        size: int | None = vars(self)["batch_size"]
        return size

    @batch_size.setter
    def batch_size(self, size: int | None) -> None:
        vars(self)["batch_size"] = size

    @property
    def sampler(self) -> Any:
        """An object whose `set_epoch` chooses the epoch, as that of a `DistributedSampler` does."""
        # Not stored, since a reference cycle would keep persistent workers alive.
        return _EpochSampler(self)

    @sampler.setter
    def sampler(self, unused: Any) -> None:
        """Ignore the placeholder that `DataLoader.__init__` assigns."""

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Has `accelerator.prepare` return the loader as it is, divided and batched already."""
        self._settle_rank()
        self._accelerate.note_prepare(self._world_size)
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, unused: bool) -> None:
        """Ignore what `prepare` assigns."""

    def __len__(self) -> int:
        """The number of batches that this rank gets in a whole epoch."""
        self._settle_rank()
        self._accelerate.note_length(self._world_size)
        self._settle_evaluation()
        return super().__len__()

    def _settle_evaluation(self) -> None:
        """While Lightning evaluates, give up equal steps if they would cost a record."""
        plan = self._plan
        if self._world_size == 1 or not self._wants_equal_steps or plan.division.drop_last:
            return
        loses_records = False
        if frameworks.is_lightning_evaluating():
            epoch = replace(self._reader.whole_epoch(), equal_steps=True)
            loses_records = epoch.records < epoch.total
        if plan.division.equal_steps == loses_records:
            plan.division = replace(plan.division, equal_steps=not loses_records)
            self._persistent = None

    def _settle_rank(self) -> None:
        """Work out again what was worked out for one rank, if a process group has started since."""
        if (world_size := self.dataset._settle_rank()) != self._world_size:
            self._world_size, self._persistent = world_size, None
            if self._tracker.present.start is self._loaded[1]:
                self.load_state_dict(self._loaded[0])

    @property
    def _workers(self) -> int:  # type: ignore[override]
        return max(1, self.num_workers)

    def _steps(self, start: Start, on_damage: OnDamage, *worker: int) -> Steps:
        if (transport := self._persistent) is None:
            arguments = {name: getattr(self, name) for name in _WORKER_ARGUMENTS}
            # A DataLoader draws its workers' seed from this, or else from the caller's generator.
            seed = hash(next(self._reader.seeds(start))) % 2**63
            arguments["generator"] = self.generator or torch.Generator().manual_seed(seed)
            responder = Responder(self._reader, self._collator, self._user_collate_fn)
            transport = Transport(responder, arguments)
            self._persistent = transport if self.persistent_workers else None
        return transport.steps(start, on_damage)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._settle_rank()
        if self._world_size > 1:
            self._accelerate.refuse_short_schedule()
            frameworks.refuse_uneven_evaluation(self._reader.whole_epoch)
            self._settle_evaluation()
        return super().__iter__()


def _arguments_of(variables: dict[str, Any]) -> dict[str, Any]:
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
    callers = (frame.f_locals.get("self") for frame in frameworks.callers_in("dataloader"))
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
