"""`TFRecordDataset`: one rank's share of each epoch, divided among a DataLoader's workers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset, get_worker_info

from ..arguments import optional_number, whole_number
from ..codec.decode.decoder import Decoded
from ..order.division import Schedule
from ..progress import Progress
from ..reading.batching import slice_runs
from ..reading.collate import Record, Transform
from ..reading.damage import Reporter
from ..reading.dataset import Dataset
from ..reading.loader_source import SourceOpener
from ..reading.options import LoaderOptions, to_settings
from ..reading.pickling import pack_state, unpack_state
from ..reading.rank_reader import RankReader
from ..records.cache import Cache
from ..records.sources import Source
from ..schema.schema import SchemaLike
from ..storage.files import Location
from .frameworks import dataloader_asking_length, refuse_second_sharding
from .internals import register_collate
from .ranks import count_together, present_world_size, rank_and_world_size
from .shared_integers import SharedIntegers
from .tensors import to_tensors
from .transport import read_own_share

if TYPE_CHECKING:
    from google.protobuf.message import Message
    from typing_extensions import Unpack

# Those of a `TFRecordDataset` that hold only builtins and the user's functions.
_PLAIN_ATTRIBUTES = ("_batch_size", "_follows_distributed", "_collating", "_on_error")
_REFUSED = {
    "shard": "records are divided by rank and world_size",
    "epochs": "each pass is one epoch, so loop over it",
}


class TFRecordDataset(IterableDataset[Any]):
    """Records, or with a `batch_size` whole batches, for a DataLoader of your own.

    Each record goes to one worker of one rank. Call `set_epoch` for a new order.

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

    def __init__(
        self,
        source: Source | Dataset | Sequence[Source | Dataset],
        schema: SchemaLike | type[bytes | Message] | None = None,
        *,
        batch_size: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        num_workers: int = 0,
        transform: Transform | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        equal_steps: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        cache_dir: Location | None = None,
        weights: Sequence[float] | None = None,
        steps_per_epoch: int | None = None,
        group_by_length: str | None = None,
        stack: bool = True,
        sample: int | None = 1000,
        **options: Unpack[LoaderOptions],
    ) -> None:
        _refuse_what_breaks_order(seed, options)
        settings = replace(to_settings(options, LoaderOptions), shuffle=shuffle, seed=seed)
        self._batch_size = optional_number("batch_size", batch_size, least=1)
        steps_per_epoch = optional_number("steps_per_epoch", steps_per_epoch, least=1)
        if steps_per_epoch is not None and settings.limit is not None:
            raise ValueError("limit and steps_per_epoch both set an epoch's length: give one")
        for name, is_given in (
            ("a batch_transform", batch_transform is not None),
            ("steps_per_epoch", steps_per_epoch is not None),
            ("group_by_length", group_by_length is not None),
            ("stack=False", not stack),
        ):
            if is_given and batch_size is None:
                raise ValueError(f"{name} needs a batch_size")
        num_workers = whole_number("num_workers", num_workers)
        self._follows_distributed = rank is None and world_size is None
        rank, world_size = rank_and_world_size(rank, world_size)
        cache, sample = Cache(cache_dir), optional_number("sample", sample, least=1)
        opener = SourceOpener(schema, settings, sample, cache)
        opened = opener.open(source, weights, group_by_length, transform)
        schedule = Schedule(self._batch_size or 1, world_size, bool(drop_last), bool(equal_steps))
        reader = self._reader = RankReader(opened, settings, schedule, rank, cache, steps_per_epoch)
        self._collating: dict[str, Any] = {
            "transform": transform,
            "batch_transform": batch_transform,
            "stack": stack,
        }
        self._collator = opened.collator(**self._collating)
        self._on_error = settings.on_error
        if num_workers:
            reader.require_shareable()
        # Counted here, once, and not by each worker in each epoch.
        if reader.needs_counts(max(1, num_workers)):
            if self._follows_distributed and world_size > 1:
                count_together(reader, rank, world_size)
            reader.ensure_counts()
        # Persistent workers would not see an attribute change.
        self._epoch = SharedIntegers(0)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker can see neither the process group nor the code that started it.
        if get_spawning_popen() is not None:
            self._prepare_pass()
        state = {name: getattr(self, name) for name in _PLAIN_ATTRIBUTES}
        state |= {"reader": self._reader.to_state(), "epoch": self._epoch.to_state()}
        return pack_state(self, (*_PLAIN_ATTRIBUTES, "_reader", "_collator", "_epoch"), state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        unpack_state(self, state)
        vars(self).update({name: state[name] for name in _PLAIN_ATTRIBUTES})
        self._reader = RankReader.from_state(state["reader"])
        self._collator = self._reader.source.collator(**self._collating)
        self._epoch = SharedIntegers.from_state(state["epoch"])

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. It reaches persistent workers too.

        Args:
            epoch: The epoch's number, from 0.

        Raises:
            ValueError: If it is negative.

        Example:
            >>> dataset = tfr.torch.TFRecordDataset("train.tfrecord", shuffle=True)
            >>> first = [record["name"] for record in dataset]
            >>> dataset.set_epoch(1)
            >>> [record["name"] for record in dataset] == first
            False
        """
        self._prepare_pass()
        self._epoch.set(whole_number("epoch", epoch))

    def __len__(self) -> int:
        """The number of records, or of batches, that this rank gets."""
        self._settle_rank()
        reader = self._reader
        reader.ensure_counts()
        items, loader = reader.schedule().steps(reader.rank), dataloader_asking_length(self)
        if loader is None or not loader.batch_size or loader.num_workers < 2:
            return items
        return _in_whole_batches(items, loader.batch_size, loader.num_workers, loader.drop_last)

    def __iter__(self) -> Iterator[Any]:
        self._prepare_pass()
        return self._items(*self._epoch.get())

    def _settle_rank(self) -> int:
        """Take the rank from a process group that is newer than this. Return the world size."""
        reader = self._reader
        if self._follows_distributed and reader.schedule().ranks < present_world_size():
            reader.set_rank(*rank_and_world_size(None, None))
            # Not shared with the other ranks, which may not come here at the same time.
            reader.ensure_counts()
        return reader.schedule().ranks

    def _prepare_pass(self) -> None:
        if self._settle_rank() == present_world_size() > 1:
            refuse_second_sharding()

    def _items(self, epoch: int) -> Iterator[Any]:
        reader, worker = self._reader, get_worker_info()
        with (
            closing(read_own_share(reader, epoch, 0)) as groups,
            Reporter(self._on_error) as report,
            Progress(reader.settings.progress) as progress,
        ):
            for error in reader.damage if worker is None or worker.id == 0 else ():
                report(error)
            for group in groups:
                for error in group.skipped:
                    report(error)
                for run in filter(len, group.runs):
                    progress.add(len(run))
                    yield from self._items_of(run)

    def _items_of(self, run: Decoded) -> Iterator[Any]:
        collator = self._collator
        if self._batch_size is None:
            return map(collator.marked, collator.records(run))
        return (to_tensors(collator.batch(each)) for each in slice_runs([run], self._batch_size))


def _in_whole_batches(items: int, batch_size: int, workers: int, drop_last: bool) -> int:
    """The length from which a DataLoader arrives at the number of batches that it really gives.

    It divides by `batch_size` as if there were one short batch, but each worker ends on its own.
    Trainers stop after `len(loader)` batches, and so would never see the last ones.
    """
    shares = [len(range(worker, items, workers)) for worker in range(workers)]
    batches = sum(share // batch_size if drop_last else -(-share // batch_size) for share in shares)
    return batches * batch_size


def _refuse_what_breaks_order(seed: int | None, options: Any) -> None:
    if seed is None:
        raise ValueError(
            "seed=None is refused: ranks, workers and a resumed run must agree on the order"
        )
    if not options.pop("in_order", True):
        raise ValueError(
            "in_order=False is refused: batches must arrive in order to be resumed from"
        )
    for name, reason in _REFUSED.items():
        if name in options:
            raise ValueError(f"{name} is refused: {reason}")


def _collate_records(records: list[Record], *, collate_fn_map: Any = None) -> Any:
    return to_tensors(records[0].collator(records))


# With this, a DataLoader stacks records of varying length with no collate_fn from its user.
register_collate(Record, _collate_records)
