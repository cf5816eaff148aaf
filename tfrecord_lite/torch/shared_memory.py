"""Sending batches from a worker to the training process in shared memory.

Torch gives every tensor a shared-memory file of its own, which costs more than decoding a small
batch. So several batches are pickled together, with all their arrays in one buffer. Large columns
are decoded straight into it, which makes a loader of photos up to a quarter cheaper.

The kernel takes longer to hand out and zero new shared pages than we take to decode into them, so
a buffer is reused once nobody refers to it. Its first byte is a flag: the worker sets it when it
sends the buffer, and the training process clears it when its last view is gone.

On Linux a buffer is an anonymous memory file. Unlike torch's shared tensors, it does not live in
/dev/shm, which Docker limits to 64 MB.
"""

from __future__ import annotations

import os
import pickle
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import reduction
from typing import Any

import numpy as np
import torch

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

_fork_count = 0


@dataclass
class PackedBatches:
    """NumPy batches that unpickle as a list of tensor batches.

    `pickled` is the batches without the contents of their arrays, which lie in `buffer` at
    `byte_ranges`.
    """

    pickled: bytes
    buffer: SharedBuffer | np.ndarray
    byte_ranges: list[tuple[int, int]]

    def __reduce__(self) -> tuple[Any, ...]:
        is_shared = isinstance(self.buffer, SharedBuffer)
        return _unpack, (self.pickled, self.buffer, self.byte_ranges, is_shared)


class Packer:
    """Packs one worker's batches. Arrays in memory from `allocate` are sent with no copy."""

    def __init__(self) -> None:
        self._pool = BufferPool()
        # The buffer that will be sent next, and how much of it has been allocated.
        self._buffer: SharedBuffer | None = None
        self._used = _HEADER_BYTES
        # What the last batches needed, and so the next probably will.
        self._expected = 0

    def allocate(self, size: int) -> np.ndarray | None:
        """So many bytes of the buffer that will be sent next, if they fit."""
        if self._buffer is None and self._expected >= _MIN_SHARED_BYTES:
            self._buffer = self._pool.get(self._expected)
        if self._buffer is None or self._used + size > self._buffer.size:
            return None
        start, self._used = self._used, self._used + _aligned(size)
        return self._buffer.view()[start : start + size]

    def pack(self, batches: list[Any]) -> PackedBatches:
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
            buffer = self._pool.get(total) if total >= _MIN_SHARED_BYTES else None
        memory, byte_ranges = buffer.view() if buffer else np.zeros(total, np.uint8), []
        for array, start, size in zip(arrays, starts, sizes, strict=True):
            if not start:
                start, used = used, used + size
                memory[start : start + len(array)] = array
            byte_ranges.append((start, start + len(array)))
        if buffer:
            buffer.mark_sent()
        return PackedBatches(pickled, buffer or memory, byte_ranges)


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


class BufferPool:
    """One worker's buffers."""

    def __init__(self) -> None:
        self._buffers: deque[SharedBuffer] = deque(maxlen=_POOL_SIZE)

    def get(self, size: int) -> SharedBuffer | None:
        """A free buffer of at least this size, header included. None if the system refuses one."""
        for buffer in self._buffers:
            if size <= buffer.size <= 4 * size and buffer.is_free:
                return buffer
        try:
            self._buffers.append(SharedBuffer(int(size * _HEADROOM)))
        except (OSError, RuntimeError):  # Torch reports a failed system call as a RuntimeError.
            return None
        return self._buffers[-1]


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
    weakref.finalize(array, _release, tensor, _fork_count).atexit = False
    return array


def _release(tensor: torch.Tensor, fork_count_when_received: int) -> None:
    # After a fork the child has views of the buffer too, and we cannot tell when it drops them.
    if fork_count_when_received == _fork_count:
        tensor.numpy()[0] = False


def _count_fork() -> None:
    global _fork_count
    _fork_count += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)
