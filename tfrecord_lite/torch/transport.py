"""How a loader's batches get from its workers to the training loop.

The loader runs its workers through an inner DataLoader, whose "indices" are `Request`s and whose
"samples" are *replies*: a worker's number and its next *items*. An item is a batch with its size,
the error of a record that was skipped, or an `End`. A reply carries a whole decoded block, which is
several batches, because a message costs more than decoding a small batch.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from copy import copy
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from torch.utils.data import DataLoader, Dataset, get_worker_info

from ..codec.decode.decoder import Decoded
from ..codec.wire.spans import using_allocator
from ..errors import CorruptRecordError, TFRecordError
from ..order.epochs import Start
from ..reading.collate import Collator, seeded
from ..reading.reader import Reader, slice_runs
from .dataset import own_worker
from .shared_memory import Packer
from .tensors import to_tensors


@dataclass
class Request:
    """Asks whichever worker gets it for its next reply in a pass.

    A worker in `paused` answers with no items. Replies are bounded in bytes, so they differ in
    their number of batches. Without pauses, those of a worker with small records would pile up in
    the training process.
    """

    pass_number: int
    start: Start
    paused: frozenset[int] = frozenset()


@dataclass
class End:
    """A worker's last item. It carries any error, as one that is raised arrives as text alone."""

    error: TFRecordError | None = None


class _Responder(Dataset[Any]):
    """The workers' side. Each worker has a copy, which remembers how far it has read."""

    def __init__(
        self, reader: Reader, collator: Collator, collate_fn: Callable[[Any], Any] | None
    ) -> None:
        self._reader, self._collator, self._collate_fn = reader, collator, collate_fn
        self._pass_number = -1
        self._replies: Generator[Any] | None = None

    def __getitem__(self, request: Request) -> tuple[int, Any]:
        worker = info.id if (info := get_worker_info()) else 0
        if self._replies is None or request.pass_number != self._pass_number:
            self.close()
            self._pass_number = request.pass_number
            self._replies = self._read(request.start, *own_worker(self._reader))
        return worker, [] if worker in request.paused else next(self._replies, [End()])

    def close(self) -> None:
        replies, self._replies = self._replies, None
        if replies is not None:
            replies.close()

    def _read(self, start: Start, worker: int, workers: int) -> Generator[Any]:
        """The items of each reply: as the user will get them, or in a worker as they are sent."""
        reader, packer = self._reader, Packer() if get_worker_info() else None
        # The user's functions may be slow, may make large arrays, and may keep what they are given.
        # So their batches are sent one by one, and are not decoded into shared memory.
        calls_user_code = not self._collator.keeps_columns or self._collate_fn is not None
        can_share = not calls_user_code and reader.settings.threads == 1
        # What a `collate_fn` returns may be anything, so torch sends it, by way of /dev/shm.
        send = list if self._collate_fn else packer.pack if packer else to_tensors
        seeds, batch_size = reader.seeds(start, worker, workers), reader.plan.division.batch_size
        try:
            with closing(reader.batches(self._collator.decoder, start, worker, workers)) as results:
                while True:
                    with using_allocator(packer.allocate if packer and can_share else None):
                        runs = next(results, None)
                    if runs is None:
                        return
                    if isinstance(runs, CorruptRecordError):
                        yield [runs]
                        continue
                    items = map(self._item, slice_runs(runs, batch_size), seeds)
                    for some in ([item] for item in items) if calls_user_code else [list(items)]:
                        yield send(some)
        except TFRecordError as error:
            # A subclass that a transform raises might not be picklable.
            if packer is None or type(error).__module__ != TFRecordError.__module__:
                raise
            yield [End(error)]

    def _item(self, decoded: Decoded, seed: tuple[int, ...]) -> tuple[int, Any]:
        """A batch whose records were all skipped has size 0."""
        batch = self._collator.batch(decoded, seed) if len(decoded) else None
        if self._collate_fn and batch is not None:
            with seeded((*seed, 1)):  # Not the draws that the transforms have had.
                batch = _collated(self._collate_fn, batch)
        return len(decoded), batch


def _collated(collate_fn: Callable[[Any], Any], batch: Any) -> Any:
    """Refuse torchvision's `tuple(zip(*batch))` on a stacked batch, where it zips a dict's keys."""
    result = collate_fn(to_tensors(batch))
    if isinstance(batch, dict | tuple) and type(result) in (tuple, list) and len(result):
        first = result[0] if type(result[0]) is tuple and len(result[0]) == len(batch) else ()
        for part, item in zip(batch, first, strict=False):
            if isinstance(part, str | dict) and type(item) is str and item == next(iter(part), 0):
                raise TypeError(
                    "this collate_fn expects a list of records, but was given a stacked batch. "
                    "Pass stack=False."
                )
    return result


class Transport:
    """The training process's side. `arguments` are those of a DataLoader that concern workers."""

    def __init__(
        self,
        reader: Reader,
        collator: Collator,
        collate_fn: Callable[[Any], Any] | None,
        arguments: dict[str, Any],
    ) -> None:
        self._responder = _Responder(reader, collator, collate_fn)
        self._request = Request(-1, Start())
        requests = map(copy, repeat(self._request))  # Each as it stands when it is sent.
        self._loader = DataLoader(
            self._responder, None, sampler=requests, collate_fn=_unchanged, **arguments
        )

    def batches(self, start: Start) -> Generator[tuple[int, Any] | CorruptRecordError]:
        """The size and the batch of each step of one pass, taken from each worker in turn."""
        request, pass_number = self._request, self._request.pass_number + 1
        request.pass_number, request.start, request.paused = pass_number, start, frozenset()
        turns = deque(range(max(1, self._loader.num_workers)))
        # What each worker has sent and the loop has not taken, and how much its last reply held.
        inboxes, reply_sizes = [deque[Any]() for _ in turns], [0 for _ in turns]
        replies = iter(self._loader)
        try:
            while turns:
                if not inboxes[turns[0]]:
                    if request.pass_number != pass_number:
                        raise RuntimeError(
                            "a newer loop over this loader has taken over its persistent workers. "
                            "For two loops at once, make two loaders."
                        )
                    request.paused = frozenset(n for n in turns if len(inboxes[n]) > reply_sizes[n])
                    worker, items = next(replies)
                    inboxes[worker] += items if worker in turns else ()
                    reply_sizes[worker] = len(items) or reply_sizes[worker]
                    del items  # Or its batches would keep their shared memory from being reused.
                elif isinstance(item := inboxes[turns[0]].popleft(), End):
                    if item.error:
                        raise item.error
                    turns.popleft()
                else:
                    turns.rotate(0 if isinstance(item, CorruptRecordError) else -1)
                    yield item
        finally:
            self._responder.close()  # With no workers, it has files open in this process.
            # Torch stops the workers when their iterator is freed, but a traceback can keep that.
            if not self._loader.persistent_workers and hasattr(replies, "_shutdown_workers"):
                replies._shutdown_workers()


def _unchanged(reply: Any) -> Any:
    return reply
