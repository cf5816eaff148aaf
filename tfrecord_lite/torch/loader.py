"""`TFRecordLoader`: a `Loader` with workers and tensors, which is also a DataLoader."""

from __future__ import annotations

import inspect
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, Sampler, default_convert

from ..arguments import whole_number
from ..errors import CorruptRecordError
from ..order.epochs import Start
from ..reading.collate import Transform
from ..reading.loader import Loader
from ..reading.sources import AnySource
from ..schema.schema import SchemaLike
from ..storage.files import Location
from .dataset import TFRecordDataset, arguments_of
from .frameworks import (
    AccelerateGuard,
    is_lightning_evaluating,
    lightning_overrides,
    refuse_rebuilding,
    refuse_uneven_evaluation,
    should_ignore_sampler_epoch,
)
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
        reading = arguments_of(locals())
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
        dataset = make_dataset(**lightning_overrides())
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
        self._accelerate = AccelerateGuard()
        self._wants_equal_steps = self._plan.division.equal_steps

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
        if is_lightning_evaluating():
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

    def _steps(self, start: Start) -> Generator[tuple[int, Any] | CorruptRecordError]:
        if (transport := self._persistent) is None:
            arguments = {n: getattr(self, n) for n in _WORKER_ARGUMENTS if hasattr(self, n)}
            # A DataLoader draws its workers' seed from this, or else from the caller's generator.
            seed = hash(next(self._reader.seeds(start))) % 2**63
            arguments["generator"] = self.generator or torch.Generator().manual_seed(seed)
            transport = Transport(self._reader, self._collator, self._user_collate_fn, arguments)
            self._persistent = transport if self.persistent_workers else None
        return transport.batches(start)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._settle_rank()
        if self._world_size > 1:
            self._accelerate.refuse_short_schedule()
            refuse_uneven_evaluation(self._reader.whole_epoch)
            self._settle_evaluation()
        return super().__iter__()
