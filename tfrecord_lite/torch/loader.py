"""`TFRecordLoader`: a DataLoader with exact epochs that can resume from any step."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from functools import cached_property
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from ..data import loader_state
from ..data.collate import Transform
from ..data.damage import Reporter
from ..data.feed import Chunk
from ..data.options import whole_number
from ..data.progress import Progress
from ..errors import TFRecordError
from ..files.sources import Location, Source
from ..schema.schema import SchemaLike
from .dataset import TFRecordDataset
from .parcels import Packed, Parcel
from .tensors import to_tensors

_LOADER_ARGUMENTS = set(inspect.signature(DataLoader.__init__).parameters) - {
    "self",
    "dataset",
    "in_order",
}


class TFRecordLoader(DataLoader[Any]):
    """Batches of tensors, decoded in the workers. It takes a DataLoader's other arguments, and the
    reading options but `shard` and `epochs`.

    `transform` maps one NumPy record before stacking, and `batch_transform` a NumPy batch. `rank`
    and `world_size` default to those of `torch.distributed`. With `equal_steps` all ranks get as many
    batches, at the price of fewer than `world_size` records; without, each record comes exactly once.
    Counts of streamed files are kept in `cache_dir`.

    A pass that runs to its end moves the loader to the next epoch.
    """

    dataset: _Parcels

    def __init__(
        self,
        source: Source,
        schema: SchemaLike | type[bytes] | None = None,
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
        **options: Any,
    ) -> None:
        arguments = {name: options.pop(name) for name in _LOADER_ARGUMENTS & options.keys()}
        parcels = _Parcels(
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
            **options,
        )
        parcels.finish = arguments.pop("collate_fn", None)
        # It is called here, in the training process, so workers need not be able to unpickle it.
        self._on_error, parcels._on_error = parcels._on_error, "raise"
        super().__init__(
            parcels, batch_size=None, num_workers=num_workers, collate_fn=_unchanged, **arguments
        )
        vars(self)["batch_size"] = batch_size
        # Where a new pass starts, and how far the training loop has come.
        self._epoch = self._start = self._position = 0
        self._current_pass: object = None

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        return len(self.dataset)

    @property
    def epoch(self) -> int:
        """The epoch that the next pass reads, or the present one is reading."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Move to the start of another epoch. Naming the present one keeps a restored position."""
        if whole_number("epoch", epoch) != self._epoch:
            self._move_to(int(epoch), 0)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that the loop received. It is JSON, and alike on all ranks."""
        return {"epoch": self._epoch, "position": self._position, **self._description}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from a saved place."""
        self._move_to(*loader_state.restore(state, self._description))

    @cached_property
    def _description(self) -> dict[str, Any]:
        return loader_state.describe(self.dataset._feed, max(1, self.num_workers))

    def _move_to(self, epoch: int, position: int) -> None:
        self._epoch, self._start, self._position, self._current_pass = (
            epoch,
            position,
            position,
            None,
        )

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self._position, self._current_pass = self._start, object()
        return self._one_pass(self._current_pass, self._epoch, self._start)

    def _one_pass(self, token: object, epoch: int, start: int) -> Iterator[Any]:
        feed = self.dataset._feed
        deal = feed.deal()
        self.dataset._place[0], self.dataset._place[1] = epoch, start
        with Reporter(self._on_error) as report, Progress(feed.settings.progress) as progress:
            for error in feed.damage:
                report(error)
            with closing(
                _in_step_order(super().__iter__(), max(1, self.num_workers), report)
            ) as steps:
                for size, batch in steps:
                    if self._current_pass is token:
                        self._position += deal.ranks * deal.batch_size
                    progress.add(size)
                    if size:
                        yield batch
        if self._current_pass is token:
            self._move_to(epoch + 1, 0)


def _in_step_order(parcels: Any, workers: int, report: Reporter) -> Generator[tuple[int, Any]]:
    """One step from each worker in turn, however many a parcel brings."""
    waiting: list[deque[Any]] = [deque() for _ in range(workers)]
    told, turn = set(), 0
    try:
        while True:
            while not waiting[turn] and (parcel := next(parcels, None)):
                waiting[parcel.worker] += zip(parcel.sizes, parcel.batches, strict=True)
                waiting[parcel.worker] += [parcel.failure] * (parcel.failure is not None)
                for error in parcel.skipped:
                    # Workers that share a stream all meet its damage.
                    if (place := (error.path, error.record, error.offset)) not in told:
                        told.add(place)
                        report(error)
            if not any(waiting):
                return
            if waiting[turn]:
                if isinstance(step := waiting[turn].popleft(), TFRecordError):
                    raise step
                yield step
            turn = (turn + 1) % workers
    finally:
        del parcels  # The workers stop when their iterator goes, and a traceback would keep it.


class _Parcels(TFRecordDataset):
    """Gives batches with their errors, which would otherwise leave a worker as text alone."""

    finish: Callable[[Any], Any] | None = None

    def _items(self, chunks: Generator[Chunk]) -> Iterator[Parcel]:
        info = get_worker_info()
        worker = 0 if info is None else info.id
        # A transform may be slow or make large arrays, so its batches go one by one.
        is_plain = not (self._collator.has_transform or self._batch_transform or self.finish)
        try:
            with closing(chunks):
                for chunk in chunks:
                    if is_plain:
                        yield self._parcel(
                            worker, list(self._batches(chunk)), chunk.skipped, info is not None
                        )
                        continue
                    skipped = chunk.skipped
                    for step in self._batches(chunk):
                        yield self._parcel(worker, [step], skipped, info is not None)
                        skipped = []
                    if skipped:
                        yield Parcel(worker, [], [], list(skipped))
        except TFRecordError as error:
            if info is None or type(error).__module__ != TFRecordError.__module__:
                raise
            yield Parcel(worker, [], [], [], error)

    def _parcel(
        self, worker: int, steps: list[tuple[int, Any]], skipped: Any, travels: bool
    ) -> Parcel:
        sizes, batches = [size for size, _ in steps], [batch for _, batch in steps]
        if self.finish:
            return Parcel(
                worker,
                sizes,
                [self.finish(to_tensors(batch)) if size else None for size, batch in steps],
                skipped,
            )
        return Parcel(worker, sizes, Packed(batches) if travels else to_tensors(batches), skipped)


def _unchanged(parcel: Any) -> Any:
    return parcel
