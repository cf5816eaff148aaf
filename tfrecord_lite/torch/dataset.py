"""`TFRecordDataset`: one rank's share of each epoch, divided among a DataLoader's workers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any

import torch.distributed as distributed
from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

from ..arguments import whole_number
from ..order.epochs import Start
from ..order.passes import Pass
from ..progress import Progress
from ..reading.collate import Record, Transform
from ..reading.damage import Reporter
from ..reading.loader import LoaderCore, arguments_of
from ..reading.options import LoaderOptions
from ..reading.reader import Reader
from ..reading.sources import AnySource
from ..schema.schema import SchemaLike
from ..storage.files import Location
from .frameworks import dataloader_asking_length, refuse_second_sharding
from .tensors import to_tensors
from .workers import LoopListener, SharedIntegers, items_per_batch, own_worker

if TYPE_CHECKING:
    from google.protobuf.message import Message
    from typing_extensions import Unpack

# The places, among a dataset's shared integers, of its epoch and of how often that has been set.
_EPOCH, _SERIAL = 0, 1


class TFRecordDataset(IterableDataset[Any], LoopListener):
    """Records, or with a `batch_size` whole batches, for a DataLoader of your own.

    Each record goes to one worker of one rank, and uneven records need no `collate_fn`. Loops over
    the DataLoader move from epoch to epoch as those over a `Loader` do. It cannot resume in
    mid-epoch, and `on_error` runs in the workers.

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
        self._core = LoaderCore(**arguments)
        reader = self._core.reader
        if workers:
            reader.require_shareable()
        if reader.needs_counts(Start(), max(1, workers)):
            if self._follows_distributed and world_size > 1:
                _count_together(reader)
            reader.ensure_counts(Start())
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
        self._core.passes.set_epoch(whole_number("epoch", epoch))
        self._tell_workers(epoch)

    def __len__(self) -> int:
        """The number of records, or of batches, that this rank gets.

        As a `TFRecordLoader`'s `dataset`, the number of records that all ranks get together.
        """
        self._settle_rank()
        if self._is_in_loader:
            return self._core.whole_epoch().records
        items = self._core.whole_epoch().steps(self._core.plan.rank)
        loader = dataloader_asking_length(self)
        if loader is None or not loader.batch_size or loader.num_workers < 2:
            return items
        return _in_whole_batches(items, loader.batch_size, loader.num_workers, loader.drop_last)

    def __iter__(self) -> Iterator[Any]:
        self._prepare_pass()
        if get_worker_info() is None:
            return self._one_pass(self._core.passes.begin())
        return self._pass_in_worker()

    def _one_pass(self, this: Pass) -> Iterator[Any]:
        """All that matters of how far the loop gets is whether it asks for a second batch."""
        passes = self._core.passes
        with closing(self._items(this.start)) as items:
            passes.advance(this)
            yield from islice(items, items_per_batch())
            passes.advance(this)
            yield from items
        passes.end(this)

    def _pass_in_worker(self) -> Iterator[Any]:
        """The epoch is read only at the first item, since workers start before their loop does."""
        key = self._shared[_SERIAL], own_worker(self._core.reader)[0]
        self._passes_begun[key] += 1  # A wrapper may go round several times in one loop.
        yield from self._items(Start(self._shared[_EPOCH] + self._passes_begun[key] - 1))

    def _begin_loop(self) -> Callable[[bool], None]:
        self._prepare_pass()
        this = self._core.passes.begin()
        self._tell_workers(this.start.epoch)
        return partial(self._follow, this)

    def _follow(self, this: Pass, is_batch: bool) -> None:
        (self._core.passes.advance if is_batch else self._core.passes.end)(this)

    def _tell_workers(self, epoch: int) -> None:
        self._shared[_EPOCH] = epoch
        self._shared[_SERIAL] += 1

    def _settle_rank(self) -> int:
        """Take the rank from a process group that is newer than this. Return the world size."""
        plan = self._core.plan
        if self._follows_distributed and plan.division.ranks < (ranks := _present_world_size()):
            plan.rank, plan.division = distributed.get_rank(), replace(plan.division, ranks=ranks)
            # Not shared with the other ranks, which may not come here at the same time.
            self._core.reader.ensure_counts(Start())
        return plan.division.ranks

    def _prepare_pass(self) -> None:
        if self._settle_rank() == _present_world_size() > 1:
            refuse_second_sharding()

    def _items(self, start: Start) -> Generator[Any]:
        core, collator = self._core, self._core.collator
        worker, workers = own_worker(core.reader)
        core.prepare(start, workers)
        with Reporter(core.on_error) as report, Progress(core.reader.settings.progress) as progress:
            for error in () if worker else core.reader.damage:
                report(error)
            if self._gives_records:
                with closing(core.runs(start, report, worker, workers)) as runs:
                    for run in filter(len, runs):
                        progress.add(len(run))
                        yield from map(collator.marked, collator.records(run))
            else:
                with closing(core.steps(start, report, worker, workers)) as steps:
                    for size, batch in steps:
                        progress.add(size)
                        yield from [to_tensors(batch)] if size else ()


def _present_world_size() -> int:
    is_distributed = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if is_distributed else 1


def _count_together(reader: Reader) -> None:
    """Let each rank count its share of the files. An error is raised on all, so that none hangs."""
    if all(file.known_count is not None for file in reader.files):
        return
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
    reader.plan.counts = counts


def _in_whole_batches(items: int, batch_size: int, workers: int, drop_last: bool) -> int:
    """The length from which a DataLoader arrives at the number of batches that it really gives.

    It divides by `batch_size` as if there were one short batch, but each worker ends on its own.
    Trainers stop after `len(loader)` batches, and so would never see the last ones.
    """
    shares = [len(range(worker, items, workers)) for worker in range(workers)]
    batches = sum(share // batch_size if drop_last else -(-share // batch_size) for share in shares)
    return batches * batch_size


def _collate_records(records: list[Record], *, collate_fn_map: Any = None) -> Any:
    return to_tensors(records[0].collator(records))


# With this, a DataLoader stacks records of varying length with no collate_fn from its user.
default_collate_fn_map[Record] = _collate_records
