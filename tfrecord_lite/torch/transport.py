"""How a loader's batches get from its workers to the training loop.

The loader runs its workers through an inner DataLoader, whose "indices" are `Request`s and whose
"samples" are *replies*: a worker's number and its next *items*. An item is a batch with its size,
the error of a record that was skipped, or an `End`. A reply carries a whole decoded block, which is
several batches, because a message costs more than decoding a small batch.

Torch gives every tensor a shared-memory file of its own, which costs more still. So all the arrays
of a reply lie in one buffer. Large columns are decoded straight into it, which makes a loader of
photos up to a quarter cheaper. On Linux a buffer is an anonymous memory file, and so does not live
in /dev/shm, which Docker limits to 64 MB.

The kernel takes longer to hand out and zero new shared pages than we take to decode into them, so
a buffer is reused once nobody refers to it. Its first byte is a flag: the worker sets it when it
sends the buffer, and the training process clears it when its last view is gone.
"""

from __future__ import annotations

import os
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Generator
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from multiprocessing import reduction
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from ..codec.decode.decoder import Decoded
from ..codec.wire.spans import using_allocator
from ..errors import CorruptRecordError, TFRecordError
from ..order.epochs import Start
from ..reading.collate import Collator, seeded
from ..reading.loader import Steps
from ..reading.reader import Reader, slice_runs
from ..records.frame_reader import OnDamage
from .tensors import to_tensors

# Where the data starts, after the flag.
_HEADER_BYTES = 64
# A DataLoader has a few messages of each worker in flight. A buffer whose batches the user keeps
# drops out of the pool.
_POOL_SIZE = 6
# The next batches are often a little larger, and should still fit.
_HEADROOM = 1.25
_ALIGNMENT = 64
# Below this size, the worker's pipe is faster than shared memory.
_MIN_SHARED_BYTES = 1 << 17
# Smaller arrays are copied out, so that a loop which keeps its labels does not keep its images.
_MIN_VIEWED_BYTES = 1 << 15

# The buffers that this process has received, and will release. After a fork the child has views of
# them too, and we cannot tell when it drops them, so those are never released.
_received: set[torch.Tensor] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_received.clear)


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


class Transport:
    """The training process's side. `arguments` are those of a DataLoader that concern workers."""

    def __init__(self, responder: Responder, arguments: dict[str, Any]) -> None:
        self._responder = responder
        self._request = Request(-1, Start())
        requests = map(copy, repeat(self._request))  # Each as it stands when it is sent.
        # A reply is a tuple already. The default `collate_fn` would convert what is in it.
        self._loader = DataLoader(responder, None, sampler=requests, collate_fn=tuple, **arguments)

    def steps(self, start: Start, on_damage: OnDamage) -> Steps:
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
                elif isinstance(item, CorruptRecordError):
                    on_damage(item)
                else:
                    turns.rotate(-1)
                    yield item
        finally:
            self._responder.close()  # With no workers, it has files open in this process.
            # Torch stops the workers when their iterator is freed, but a traceback can keep that.
            if not self._loader.persistent_workers and hasattr(replies, "_shutdown_workers"):
                replies._shutdown_workers()


@dataclass
class Responder(Dataset[Any]):
    """The workers' side. Each worker has a copy, which remembers how far it has read."""

    reader: Reader
    collator: Collator
    collate_fn: Callable[[Any], Any] | None
    _pass_number: int = -1
    _replies: Generator[Any] | None = None

    def __getitem__(self, request: Request) -> tuple[int, Any]:
        worker, workers = own_worker()
        if self._replies is None or request.pass_number != self._pass_number:
            self.close()
            self._pass_number = request.pass_number
            self._replies = self._read(request.start, worker, workers)
        return worker, [] if worker in request.paused else next(self._replies, [End()])

    def close(self) -> None:
        replies, self._replies = self._replies, None
        if replies is not None:
            replies.close()

    def _read(self, start: Start, worker: int, workers: int) -> Generator[Any]:
        """The items of each reply: as the user will get them, or in a worker as they are sent."""
        reader, packer = self.reader, Packer() if get_worker_info() else None
        if packer:
            reader.require_shareable()
        # The user's functions may be slow, may make large arrays, and may keep what they are given.
        # So their batches are sent one by one, and are not decoded into shared memory.
        calls_user_code = not self.collator.keeps_columns or self.collate_fn is not None
        can_share = not calls_user_code and reader.settings.threads == 1
        # What a `collate_fn` returns may be anything, so torch sends it, by way of /dev/shm.
        send = list if self.collate_fn else packer.pack if packer else to_tensors
        seeds, batch_size = reader.seeds(start, worker, workers), reader.plan.division.batch_size
        damage: list[Any] = []
        results = reader.runs(self.collator.decoder, start, damage.append, worker, workers)
        try:
            while True:
                with using_allocator(packer.allocate if packer and can_share else None):
                    runs = next(results, None)
                if damage:
                    yield damage.copy()
                    damage.clear()
                if runs is None:
                    return
                items = map(self._item, slice_runs(runs, batch_size), seeds)
                if calls_user_code:
                    yield from (send([item]) for item in items)
                elif runs:
                    yield send(list(items))
        except TFRecordError as error:
            yield damage
            # A subclass that a transform raises might not be picklable.
            if packer is None or type(error).__module__ != TFRecordError.__module__:
                raise
            yield [End(error)]
        finally:
            results.close()

    def _item(self, decoded: Decoded, seed: tuple[int, ...]) -> tuple[int, Any]:
        size, batch = self.collator.step((decoded, seed))
        if self.collate_fn and size:
            with seeded((*seed, 1)):  # Not the draws that the transforms have had.
                batch = _collated(self.collate_fn, batch)
        return size, batch


def own_worker() -> tuple[int, int]:
    """The number of the worker that calls this, and how many there are."""
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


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


class Packer:
    """Packs one worker's batches. Arrays in memory from `allocate` are sent with no copy."""

    def __init__(self) -> None:
        self._buffers: deque[SharedBuffer] = deque(maxlen=_POOL_SIZE)
        # The buffer that will be sent next, and how much of it has been allocated.
        self._buffer: SharedBuffer | None = None
        self._used = _HEADER_BYTES
        # What the last batches needed, and so the next probably will.
        self._expected = 0

    def allocate(self, size: int) -> np.ndarray | None:
        """So many bytes of the buffer that will be sent next, if they fit."""
        if self._buffer is None and self._expected >= _MIN_SHARED_BYTES:
            self._buffer = self.free_buffer(self._expected)
        if self._buffer is None or self._used + size > self._buffer.size:
            return None
        start, self._used = self._used, self._used + _aligned(size)
        return self._buffer.view()[start : start + size]

    def pack(self, batches: list[Any]) -> _Result:
        """NumPy batches, in a form that unpickles as a list of tensor batches."""
        contents: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(batches, protocol=5, buffer_callback=contents.append)
        arrays = [np.asarray(content.raw()) for content in contents]
        buffer, used = self._buffer, self._used
        self._buffer, self._used = None, _HEADER_BYTES
        # Where each array starts in the buffer, or 0 if it lies elsewhere.
        origin = buffer.view().ctypes.data if buffer else 0
        starts = [array.ctypes.data - origin for array in arrays]
        starts = [start if 0 < start < used else 0 for start in starts]
        sizes = [_aligned(len(array)) for array in arrays]
        self._expected = used + sum(size for size, at in zip(sizes, starts, strict=True) if not at)
        if buffer is None or self._expected > buffer.size:
            used, starts, total = _HEADER_BYTES, [0] * len(arrays), _HEADER_BYTES + sum(sizes)
            buffer = self.free_buffer(total) if total >= _MIN_SHARED_BYTES else None
        memory, byte_ranges = buffer.view() if buffer else np.zeros(total, np.uint8), []
        for array, start, size in zip(arrays, starts, sizes, strict=True):
            if not start:
                start, used = used, used + size
                memory[start : start + len(array)] = array
            byte_ranges.append((start, start + len(array)))
        if buffer:
            buffer.mark_sent()
        return _Result(_unpack, pickled, buffer or memory, byte_ranges, buffer is not None)

    def free_buffer(self, size: int) -> SharedBuffer | None:
        """One of at least this size, header included. None if the system refuses one."""
        for buffer in self._buffers:
            if size <= buffer.size <= 4 * size and buffer.is_free:
                return buffer
        try:
            self._buffers.append(SharedBuffer(int(size * _HEADROOM)))
        except (OSError, RuntimeError):  # Torch reports a failed system call as a RuntimeError.
            return None
        return self._buffers[-1]


class _Result(partial[Any]):
    """A call that unpickles as its result, and so is made in the training process."""

    def __reduce__(self) -> tuple[Any, ...]:
        return self.func, self.args


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _unpack(
    pickled: bytes, memory: np.ndarray, byte_ranges: list[tuple[int, int]], is_shared: bool
) -> Any:
    views = (memory[start:end] for start, end in byte_ranges)
    contents = [
        view if is_shared and len(view) >= _MIN_VIEWED_BYTES else view.copy() for view in views
    ]
    return to_tensors(pickle.loads(pickled, buffers=contents))


class SharedBuffer:
    """The worker's side of a buffer. It unpickles as an array over the same memory."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._view: Callable[[], np.ndarray | None] = lambda: None
        self._descriptor: int | None = None
        if hasattr(os, "memfd_create"):
            self._descriptor = os.memfd_create("tfrecord_lite")
            weakref.finalize(self, os.close, self._descriptor)
            self._tensor = _map(self._descriptor, size)
        else:
            self._tensor = torch.empty(size, dtype=torch.uint8, device="cpu")
            self._tensor.share_memory_()  # type: ignore[no-untyped-call]

    def view(self) -> np.ndarray:
        """The buffer as an array. It is not reused while this array or a slice of it is alive."""
        if (array := self._view()) is None:
            array = self._tensor.numpy()
            self._view = weakref.ref(array)
        return array

    def mark_sent(self) -> None:
        self._tensor.numpy()[0] = True

    @property
    def is_free(self) -> bool:
        return self._view() is None and not self._tensor.numpy()[0]

    def __reduce__(self) -> tuple[Any, ...]:
        if self._descriptor is None:
            return _receive, (self._tensor,)
        return _receive_file, (reduction.DupFd(self._descriptor), self.size)


def _map(descriptor: int, size: int) -> torch.Tensor:
    # `mmap.mmap` would hold a file descriptor for each batch that the user keeps.
    path = f"/proc/self/fd/{descriptor}"
    return torch.from_file(path, shared=True, size=size, dtype=torch.uint8, device="cpu")


def _receive_file(handle: Any, size: int) -> np.ndarray:
    descriptor = handle.detach()
    try:
        return _receive(_map(descriptor, size))
    finally:
        os.close(descriptor)


def _receive(tensor: torch.Tensor) -> np.ndarray:
    array = tensor.numpy()
    _received.add(tensor)
    weakref.finalize(array, _release, tensor).atexit = False
    return array


def _release(tensor: torch.Tensor) -> None:
    if tensor in _received:
        _received.discard(tensor)
        tensor.numpy()[0] = False
