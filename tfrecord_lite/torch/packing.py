"""Carrying batches from a worker to the training process in one piece of memory.

Torch gives every tensor a shared-memory file of its own, which costs more than decoding a small
batch. So several batches travel together, with all their arrays in one file.
"""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np
import torch

from .shared_memory import HEADER_BYTES, Pool, borrow
from .tensors import to_tensors

_ALIGNMENT = 64
# Below this, the pipe is quicker than shared memory.
_PIPED_BYTES = 1 << 17
# Smaller arrays are copied out, so that a loop which keeps its labels does not keep its images.
_COPIED_BYTES = 1 << 15


class Packed:
    """NumPy batches that come out of the worker's queue as tensor batches."""

    def __init__(self, batches: list[Any], pool: Pool) -> None:
        buffers: list[pickle.PickleBuffer] = []
        self._skeleton = pickle.dumps(batches, protocol=5, buffer_callback=buffers.append)
        views, self._bounds, size = [buffer.raw() for buffer in buffers], [], HEADER_BYTES
        for view in views:
            self._bounds.append((size, size + len(view)))
            size += -(-len(view) // _ALIGNMENT) * _ALIGNMENT
        self._memory: Any = np.zeros(size, np.uint8) if size < _PIPED_BYTES else pool.lend(size)
        target = np.asarray(self._memory).data
        for view, (start, end) in zip(views, self._bounds, strict=True):
            target[start:end] = view

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self._skeleton, self._memory, self._bounds)


def _unpack(skeleton: bytes, memory: Any, bounds: list[tuple[int, int]]) -> Any:
    is_shared = isinstance(memory, torch.Tensor)
    data = borrow(memory) if is_shared else memory
    buffers = [
        data[start:end] if is_shared and end - start >= _COPIED_BYTES else data[start:end].copy()
        for start, end in bounds
    ]
    return to_tensors(pickle.loads(skeleton, buffers=buffers))
