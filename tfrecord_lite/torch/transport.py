"""How a loader's batches get from its workers to the training loop.

The loader runs its workers through an inner DataLoader, whose "indices" are `Request`s and whose
"samples" are `Reply`s. A reply carries a whole decoded block, which is several batches, because a
message costs more than decoding a small batch. Errors travel in replies too, since an exception
that is raised in a worker arrives as text alone.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset, Sampler, get_worker_info

from ..codec.decode.decoder import Decoded
from ..codec.wire.spans import using_allocator
from ..errors import CorruptRecordError, TFRecordError
from ..order.epochs import Start
from ..reading.collate import Collator, seeded
from ..reading.reader import Reader, slice_runs
from .dataset import own_worker
from .shared_memory import Packer
from .tensors import to_tensors


class Request(NamedTuple):
    """Asks whichever worker gets it for its next reply in a pass.

    A worker in `paused` answers with no batches. Replies are bounded in bytes, so they differ in
    their number of batches. Without pauses, those of a worker with small records would pile up in
    the training process.
    """

    pass_number: int
    start: Start
    paused: frozenset[int] = frozenset()


class Reply(NamedTuple):
    """Consecutive batches of one worker. A batch whose records were all skipped has size 0."""

    worker: int
    sizes: list[int]
    batches: Any
    skipped: list[CorruptRecordError]
    failure: TFRecordError | None = None
    is_last: bool = False


class _Responder(Dataset[Reply]):
    """The workers' side. Each worker has a copy, which remembers how far it has read."""

    def __init__(
        self, reader: Reader, collator: Collator, collate_fn: Callable[[Any], Any] | None
    ) -> None:
        self._reader, self._collator, self._collate_fn = reader, collator, collate_fn
        self._pass_number = -1
        self._replies: Generator[Reply] | None = None

    def __getitem__(self, request: Request) -> Reply:
        info = get_worker_info()
        worker = 0 if info is None else info.id
        if self._replies is None or request.pass_number != self._pass_number:
            self.close()
            self._pass_number = request.pass_number
            self._replies = self._reply_to(request, worker, None if info is None else Packer())
        if worker in request.paused:
            return Reply(worker, [], [], [])
        return next(self._replies, Reply(worker, [], [], [], is_last=True))

    def close(self) -> None:
        replies, self._replies = self._replies, None
        if replies is not None:
            replies.close()

    def _reply_to(self, request: Request, worker: int, packer: Packer | None) -> Generator[Reply]:
        batch_size = self._reader.plan.division.batch_size
        # The user's functions may be slow, may make large arrays, and may keep what they are given.
        # So their batches are sent one by one, and are not decoded into shared memory.
        calls_user_code = not self._collator.keeps_columns or self._collate_fn is not None
        can_share = packer and not calls_user_code and self._reader.settings.threads == 1
        share = request.start, *own_worker(self._reader)
        places = self._reader.places(*share)
        try:
            with closing(self._reader.batches(self._collator.decoder, *share)) as groups:
                while True:
                    with using_allocator(packer.allocate if packer and can_share else None):
                        group = next(groups, None)
                    if group is None:
                        return
                    if isinstance(group, CorruptRecordError):
                        yield Reply(worker, [], [], [group])
                        continue
                    batches = slice_runs(group, batch_size)
                    for some in ([each] for each in batches) if calls_user_code else [[*batches]]:
                        finished = self._finish(some, places, packer)
                        yield Reply(worker, list(map(len, some)), finished, [])
        except TFRecordError as error:
            # A subclass that a transform raises might not be picklable.
            if packer is None or type(error).__module__ != TFRecordError.__module__:
                raise
            yield Reply(worker, [], [], [], error)

    def _finish(self, decoded: list[Decoded], places: Iterator[Any], packer: Packer | None) -> Any:
        """The batches as the user will get them, or with a packer as they are sent."""
        batches = []
        for each, place in zip(decoded, places, strict=False):
            batch = self._collator.batch(each, place) if len(each) else None
            if self._collate_fn and batch is not None:
                with seeded((*place, 1)):  # Not the draws that the transforms have had.
                    batch = _collated(self._collate_fn, batch)
            batches.append(batch)
        if self._collate_fn:
            return batches
        return packer.pack(batches) if packer else to_tensors(batches)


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


class _Requests(Sampler[Request]):
    """Repeats `current`, which the training process keeps up to date."""

    def __init__(self) -> None:
        self.current = Request(-1, Start())

    def __iter__(self) -> Iterator[Request]:
        while True:
            yield self.current


class Transport:
    """The training process's side. `arguments` are those of a DataLoader that concern workers."""

    def __init__(
        self,
        reader: Reader,
        collator: Collator,
        collate_fn: Callable[[Any], Any] | None,
        arguments: dict[str, Any],
    ) -> None:
        self._responder, self._requests = _Responder(reader, collator, collate_fn), _Requests()
        self._loader = DataLoader(
            self._responder, None, sampler=self._requests, collate_fn=_unchanged, **arguments
        )

    def batches(self, start: Start) -> Generator[tuple[int, Any] | CorruptRecordError]:
        """The size and the batch of each step of one pass, taken from each worker in turn."""
        pass_number = self._requests.current.pass_number + 1
        self._requests.current = Request(pass_number, start)
        inboxes = [_Inbox() for _ in range(max(1, self._loader.num_workers))]
        replies = iter(self._loader)
        try:
            while not all(inbox.is_closed and not inbox.items for inbox in inboxes):
                for inbox in inboxes:
                    while not (inbox.items or inbox.is_closed):
                        if self._requests.current.pass_number != pass_number:
                            raise RuntimeError(
                                "a newer loop over this loader has taken over its persistent "
                                "workers. For two loops at once, make two loaders."
                            )
                        yield from self._receive(replies, inboxes)
                    if inbox.items:
                        if isinstance(item := inbox.items.popleft(), TFRecordError):
                            raise item
                        yield item
        finally:
            self._responder.close()  # With no workers, it has files open in this process.
            # Torch stops the workers when their iterator is freed, but a traceback can keep that.
            if not self._loader.persistent_workers and hasattr(replies, "_shutdown_workers"):
                replies._shutdown_workers()

    def _receive(self, replies: Iterator[Reply], inboxes: list[_Inbox]) -> list[CorruptRecordError]:
        paused = frozenset(worker for worker, inbox in enumerate(inboxes) if inbox.is_full)
        self._requests.current = self._requests.current._replace(paused=paused)
        reply = next(replies)
        inboxes[reply.worker].add(reply)
        return reply.skipped


class _Inbox:
    """What one worker has sent and the training loop has not yet taken."""

    def __init__(self) -> None:
        self.items: deque[tuple[int, Any] | TFRecordError] = deque()
        self.is_closed = False
        self._batches_per_reply = 0

    def add(self, reply: Reply) -> None:
        self.items += zip(reply.sizes, reply.batches, strict=True)
        if reply.failure:
            self.items.append(reply.failure)
        self.is_closed |= reply.is_last
        self._batches_per_reply = len(reply.sizes) or self._batches_per_reply

    @property
    def is_full(self) -> bool:
        return len(self.items) > self._batches_per_reply


def _unchanged(reply: Any) -> Any:
    return reply
