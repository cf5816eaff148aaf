"""`TFRecordLoader`: a DataLoader with exact epochs that can resume from any step."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import repeat
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, Sampler, default_convert

from ..arguments import whole_number
from ..order.state import restore
from ..progress import Progress
from ..reading.collate import Transform
from ..reading.damage import Reporter
from ..reading.dataset import Dataset
from ..records.sources import Source
from ..schema.schema import SchemaLike
from ..storage.files import Location
from .dataset import TFRecordDataset
from .frameworks import lightning_overrides, refuse_rebuilding, should_ignore_sampler_epoch
from .transport import Transport

if TYPE_CHECKING:
    from google.protobuf.message import Message

_LOADER_ARGUMENTS = set(inspect.signature(DataLoader.__init__).parameters) - {"self", "in_order"}
# Those that say how workers run, as opposed to what they read.
_WORKER_ARGUMENTS = (
    "generator",
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "pin_memory_device",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)


@dataclass
class _Place:
    """Where a loader is: a pass begins at `start`, and the training loop has reached `position`."""

    epoch: int = 0
    start: int = 0
    position: int = 0
    # A loop that takes `len(loader)` batches never asks for the one that would end the pass.
    has_given_all: bool = False
    # `iter` has been called, and no batch has been asked for yet.
    is_waiting: bool = False


class _DatasetMaker(partial[TFRecordDataset]):
    """A loader's own arguments. Lightning hands them back as `source` to make a second loader."""


class _EpochSampler(Sampler[None]):
    """Chooses no records. It is where Lightning, and many a training loop, sets the epoch."""

    def __init__(self, loader: TFRecordLoader) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[None]:
        return repeat(None)

    def set_epoch(self, epoch: int) -> None:
        if not should_ignore_sampler_epoch():
            self._loader._follow_trainer(whole_number("epoch", epoch))


class TFRecordLoader(DataLoader[Any]):
    """A DataLoader of tensor batches, with exact epochs, that can resume from any step.

    A pass that gives all its batches moves the loader to the next epoch, which has a new order.

    Args:
        source: A path, glob, folder or URL, or a list of them. Or a `Dataset`, such as a subset,
            whose schema and transform then apply.
        schema: As for `read_batches`; or a protobuf message class, or `bytes` for raw payloads.
        batch_size: The number of records in a batch, on each rank.
        shuffle: Whether to shuffle each epoch.
        seed: Fixes the order of every epoch. It must be the same on all ranks.
        num_workers: The number of processes that read, decode and transform.
        transform: Maps one NumPy record, before records are stacked.
        batch_transform: Maps a NumPy batch, after any `transform`.
        drop_last: Whether to give only full batches.
        equal_steps: Whether all ranks get the same number of batches, at the price of fewer than
            `world_size` records. Turn it off for evaluation, where every record must come once.
        rank: This process's rank, by default that of `torch.distributed`.
        world_size: The number of ranks, by default that of `torch.distributed`.
        cache_dir: Where to keep the record counts of compressed and remote files, and the plain
            copies that `weights` and `group_by_length` make of compressed ones.
        weights: Makes a mixture. The source is then a list with a source or `Dataset` for each
            weight. Each is gone through in passes of its own, as often as its weight takes.
        steps_per_epoch: Makes an epoch this many full batches on every rank, going round again if
            the data runs out. Compressed and remote files then need no counting.
        group_by_length: A key. Records in which it has a like length share a batch.
        stack: With False, a batch is a list of records, and a `collate_fn` is given that list.
        **options: `sample`, the options of `read` other than `shard` and `epochs`, and a
            DataLoader's other arguments, such as `pin_memory` and `persistent_workers`.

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
    # Has `accelerator.prepare` return the loader as it is, since it is divided and batched already.
    _is_accelerate_prepared = True

    def __init__(
        self,
        source: Source | Dataset | Sequence[Source | Dataset],
        schema: SchemaLike | type[bytes | Message] | None = None,
        *,
        batch_size: int,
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
        **options: Any,
    ) -> None:
        arguments = {name: options.pop(name) for name in _LOADER_ARGUMENTS & options.keys()}
        for name in ("sampler", "batch_sampler"):
            if arguments.get(name) is not None:
                raise ValueError(
                    f"{name} is refused: the loader chooses its own records. For a sampler, use "
                    "a DataLoader over tfrecord_lite.Dataset."
                )
        if isinstance(source, Iterator) and not hasattr(source, "read"):
            source = list[Any](source)  # A generator could be neither read again nor pickled.
        make_dataset = _DatasetMaker(
            TFRecordDataset,
            source,
            schema,
            batch_size=whole_number("batch_size", batch_size, least=1),
            shuffle=shuffle,
            seed=seed,
            num_workers=num_workers,
            transform=transform,
            batch_transform=batch_transform,
            drop_last=drop_last,
            equal_steps=equal_steps,
            rank=rank,
            world_size=world_size,
            cache_dir=cache_dir,
            weights=weights,
            steps_per_epoch=steps_per_epoch,
            group_by_length=group_by_length,
            stack=stack,
            **options,
        )
        if isinstance(source, _DatasetMaker):
            make_dataset = source
            arguments.pop("dataset", None)
        dataset = make_dataset(**lightning_overrides())
        super().__init__(dataset, batch_size=None, num_workers=num_workers, **arguments)
        vars(self).setdefault("source", make_dataset)
        # Only for callers who read them. If passed to `__init__`, they would make it batch again.
        vars(self).update(batch_size=batch_size, drop_last=dataset._reader.schedule().drop_last)
        self._user_collate_fn = None if self.collate_fn is default_convert else self.collate_fn
        self._world_size = dataset._settle_rank()
        self._stored_place = _Place()
        self._persistent: Transport | None = None

    @property
    def batch_size(self) -> int | None:
        """The number of records in a full batch, on each rank."""
        refuse_rebuilding()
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

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        return len(self.dataset)

    def set_epoch(self, epoch: int, *, skip_batches: int | None = None) -> None:
        """Choose the epoch of the next pass.

        Args:
            epoch: The pass begins at this epoch's start. Naming the present epoch keeps a
                position that `load_state_dict` restored.
            skip_batches: Begin after this many of the epoch's batches, without decoding them.
                It resumes a run that saved its step but not the loader's state, and that had
                the same files, seed, batch size, ranks and workers.

        Raises:
            ValueError: If a number is negative.

        Example:
            >>> loader = tfr.torch.TFRecordLoader("train.tfrecord", batch_size=16)
            >>> loader.set_epoch(3, skip_batches=len(loader) - 1)
            >>> len(list(loader))
            1
        """
        if skip_batches is None:
            self.dataset.set_epoch(epoch)
            self._place.has_given_all = False
        else:
            self._settle_rank()
            step_size = self.dataset._reader.schedule().step_size
            self._move_to(epoch, whole_number("skip_batches", skip_batches) * step_size)

    def _follow_trainer(self, epoch: int) -> None:
        """As `set_epoch`, but it also reaches a pass that has been made and not begun.

        Lightning calls `iter` first and names the epoch afterwards.
        """
        place = self._place
        # A loader that is cycled beside a longer one is some epochs ahead of its trainer.
        if place.is_waiting and place.start and epoch < place.epoch:
            return
        if place.is_waiting and epoch != place.epoch:
            place.epoch, place.start, place.position = epoch, 0, 0
        self.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Save the position after the last batch that the loop received.

        Returns:
            JSON values, which are the same on all ranks at the same step.

        Example:
            >>> loader = tfr.torch.TFRecordLoader("train.tfrecord", batch_size=16)
            >>> first_batch = next(iter(loader))
            >>> loader.state_dict()["position"]
            16
        """
        self._settle_rank()
        place = self._place
        return {"epoch": place.epoch, "position": place.position, **deepcopy(self._description)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from a saved position.

        Args:
            state: What `state_dict` returned, in this release or an earlier one.

        Raises:
            ValueError: If the state was saved for other files or another order.

        Example:
            >>> loader = tfr.torch.TFRecordLoader("train.tfrecord", batch_size=60)
            >>> first_batch = next(iter(loader))
            >>> loader.load_state_dict(loader.state_dict())
            >>> [len(batch["label"]) for batch in loader]
            [40]
        """
        self._settle_rank()
        self._move_to(*restore(state, self._description))

    def _settle_rank(self) -> None:
        """Drop what was worked out for one rank, if a process group has started since."""
        if (world_size := self.dataset._settle_rank()) == self._world_size:
            return
        self._world_size, self._persistent = world_size, None
        earlier = vars(self).pop("_description", None)
        if earlier is not None and (place := self._place).start:
            # Streamed files cannot go on from a position that one rank had reached alone.
            state = {"epoch": place.epoch, "position": place.start, **earlier}
            restore(state, self._description)

    @cached_property
    def _description(self) -> dict[str, Any]:
        return self.dataset._reader.describe(max(1, self.num_workers))

    @property
    def _place(self) -> _Place:
        """The present place. The epoch is the dataset's, since some trainers set it there."""
        if (epoch := self.dataset._epoch.get()[0]) != self._stored_place.epoch:
            self._stored_place = _Place(epoch)
        return self._stored_place

    def _move_to(self, epoch: int, position: int) -> None:
        """Replace the place, so that a pass which is still running no longer updates it."""
        self.dataset.set_epoch(epoch)
        self._stored_place = _Place(epoch, position, position)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._settle_rank()
        if self._place.has_given_all:
            self._move_to(self._place.epoch + 1, 0)
        place = self._place
        place.position, place.is_waiting = place.start, True
        return self._one_pass(place)

    def _one_pass(self, place: _Place) -> Generator[Any]:
        place.is_waiting = False
        reader = self.dataset._reader
        schedule = reader.schedule(place.start)
        last_step = schedule.steps(reader.rank)
        with (
            Reporter(self.dataset._on_error) as report,
            Progress(reader.settings.progress) as progress,
            closing(self._transport().batches(place.epoch, place.start, report)) as steps,
        ):
            for error in reader.damage:
                report(error)
            for step, (size, batch) in enumerate(steps, 1):
                place.position = place.start + step * schedule.step_size
                place.has_given_all = step == last_step
                progress.add(size)
                if size:
                    yield batch
        if self._place is place:
            self._move_to(place.epoch + 1, 0)

    def _transport(self) -> Transport:
        if self._persistent is not None:
            return self._persistent
        dataset = self.dataset
        arguments = {name: getattr(self, name) for name in _WORKER_ARGUMENTS if hasattr(self, name)}
        transport = Transport(dataset._reader, dataset._collator, self._user_collate_fn, arguments)
        self._persistent = transport if self.persistent_workers else None
        return transport
