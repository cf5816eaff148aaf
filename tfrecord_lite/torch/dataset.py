"""`TFRecordDataset`: one rank's share of each epoch, divided among a DataLoader's workers."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

from ..data.cache import Cache
from ..data.collate import Collator, Record, Transform
from ..data.damage import Reporter
from ..data.feed import Chunk, Feed
from ..data.inference import PayloadDecoder, decoder_for
from ..data.options import FeedOptions, optional_number, to_settings, whole_number
from ..data.order import Deal
from ..data.progress import Progress
from ..files.sources import Location, Source
from ..schema.schema import SchemaLike
from .ranks import count_together, place_in_world
from .tensors import to_tensors

if TYPE_CHECKING:
    from typing_extensions import Unpack

_REFUSED = {
    "shard": "records are divided by rank and world_size",
    "epochs": "each pass is one epoch, so loop over it",
}


class TFRecordDataset(IterableDataset[Any]):
    """Records, or with a `batch_size` whole batches, for a DataLoader of your own.

    Each record goes to one worker of one rank. Call `set_epoch` for a new order. The arguments are
    those of `TFRecordLoader`; use `DataLoader(dataset, batch_size=None)` for whole batches.
    """

    def __init__(
        self,
        source: Source,
        schema: SchemaLike | type[bytes] | None = None,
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
        sample: int | None = 1000,
        **options: Unpack[FeedOptions],
    ) -> None:
        _refuse_what_breaks_order(seed, options)
        settings = to_settings({**options, "shuffle": shuffle, "seed": seed})
        self._batch_size = optional_number("batch_size", batch_size, least=1)
        if batch_transform and batch_size is None:
            raise ValueError("a batch_transform needs a batch_size")
        is_whole_world = rank is None and world_size is None
        rank, world_size = place_in_world(rank, world_size)
        files, sample = settings.files(source), optional_number("sample", sample, least=1)
        decoder = (
            PayloadDecoder() if schema is bytes else decoder_for(files, schema, settings, sample)
        )
        deal = Deal(0, 0, self._batch_size or 1, world_size, bool(drop_last), bool(equal_steps))
        self._feed = Feed(files, decoder, settings, deal, rank, Cache(cache_dir))
        self._collator, self._batch_transform = Collator(decoder, transform), batch_transform
        self._on_error = settings.on_error
        # Counted here, once, and not by each worker in each epoch.
        if self._feed.needs_counts(max(1, whole_number("num_workers", num_workers))):
            if is_whole_world and world_size > 1:
                count_together(self._feed, rank, world_size)
            self._feed.ensure_counts()
        # The epoch and the position in it. Persistent workers would not see an attribute change.
        self._place = torch.zeros(2, dtype=torch.int64, device="cpu").share_memory_()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._place.share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. It reaches persistent workers too."""
        self._place[0] = whole_number("epoch", epoch)

    def __len__(self) -> int:
        """The number of records, or of batches, that this rank gets."""
        self._feed.ensure_counts()
        return self._feed.deal().steps(self._feed.rank)

    def __iter__(self) -> Iterator[Any]:
        return self._items(self._chunks())

    def _chunks(self) -> Generator[Chunk]:
        worker, (epoch, position) = get_worker_info(), self._place.tolist()
        if worker is None:
            return self._feed.run(epoch, position, 0, 1)
        for file in self._feed.files:
            if not file.can_travel:
                raise ValueError(f"workers cannot share the file object {file.name}: give its path")
        return self._feed.run(epoch, position, worker.id, worker.num_workers)

    def _items(self, chunks: Generator[Chunk]) -> Iterator[Any]:
        worker = get_worker_info()
        with (
            closing(chunks),
            Reporter(self._on_error) as report,
            Progress(self._feed.settings.progress) as progress,
        ):
            for error in self._feed.damage if worker is None or worker.id == 0 else ():
                report(error)
            for chunk in chunks:
                for error in chunk.skipped:
                    report(error)
                progress.add(chunk.splits[-1])
                if self._batch_size is None:
                    yield from map(
                        self._stackable, self._collator.records(chunk.decoded[: chunk.splits[-1]])
                    )
                else:
                    yield from (to_tensors(batch) for size, batch in self._batches(chunk) if size)

    def _stackable(self, record: Any) -> Any:
        if not isinstance(record, dict):
            return record
        marked = record if isinstance(record, Record) else Record(record)
        marked.collator = self._collator
        return marked

    def _batches(self, chunk: Chunk) -> Iterator[tuple[int, Any]]:
        """Each step's size and NumPy batch. A step whose records were all skipped has size 0."""
        for start, end in pairwise(chunk.splits):
            batch = self._collator.batch(chunk.decoded[start:end]) if end > start else None
            if self._batch_transform and end > start:
                batch = self._batch_transform(batch)
                if batch is None:
                    raise TypeError("the batch_transform returned None: it should return the batch")
            yield end - start, batch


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
default_collate_fn_map[Record] = _collate_records
