"""`Supply`: the part of a dataset or a loader that runs in the workers."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from ..codec.memory import Offer
from ..data.chunks import Chunk
from ..data.collate import Collator
from ..data.feed import Feed


class Step(NamedTuple):
    """A batch and its number of records. If all were skipped, that is 0 and there is no batch."""

    size: int
    batch: Any


@dataclass
class Supply:
    feed: Feed
    collator: Collator
    batch_transform: Callable[[Any], Any] | None

    @property
    def has_transform(self) -> bool:
        return self.collator.transform is not None or self.batch_transform is not None

    def require_shareable(self) -> None:
        for file in self.feed.files:
            if not file.can_travel:
                raise ValueError(f"workers cannot share the file object {file.name}: give its path")

    def chunks(self, epoch: int, position: int, offer: Offer | None = None) -> Generator[Chunk]:
        """The share of the worker that calls this."""
        if (worker := get_worker_info()) is None:
            return self.feed.run(epoch, position, 0, 1)
        self.require_shareable()
        return self.feed.run(epoch, position, worker.id, worker.num_workers, offer)

    def steps(self, chunk: Chunk) -> Iterator[Step]:
        """The chunk's NumPy batches, after any transforms."""
        for start, end in pairwise(chunk.splits):
            if start == end:
                yield Step(0, None)
                continue
            batch = self.collator.batch(chunk.decoded[start:end])
            if self.batch_transform is not None and (batch := self.batch_transform(batch)) is None:
                raise TypeError("the batch_transform returned None: it should return the batch")
            yield Step(end - start, batch)
