"""Carrying batches from a worker to the training process.

Torch gives every tensor a shared-memory file of its own, which costs more than decoding a small
batch. So several batches travel together, with all their arrays in one file.
"""

from __future__ import annotations

import pickle
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import TFRecordError
from .tensors import to_tensors

_ALIGNMENT = 64
# Below this, the pipe is quicker than shared memory.
_SMALL_BYTES = 1 << 17


class Parcel(NamedTuple):
    """Consecutive steps of one worker, as sizes and batches, and the errors met on the way."""

    worker: int
    sizes: list[int]
    batches: Any
    skipped: list[TFRecordError]
    failure: TFRecordError | None = None


class Packed:
    """NumPy batches that come out of the worker's queue as tensor batches."""

    def __init__(self, batches: list[Any]) -> None:
        buffers: list[pickle.PickleBuffer] = []
        self._skeleton = pickle.dumps(batches, protocol=5, buffer_callback=buffers.append)
        views, self._bounds, size = [buffer.raw() for buffer in buffers], [], 0
        for view in views:
            self._bounds.append((size, size + len(view)))
            size += -(-len(view) // _ALIGNMENT) * _ALIGNMENT
        self._memory: Any
        if size < _SMALL_BYTES:
            self._memory = target = np.zeros(size, np.uint8)
        else:
            storage = torch.UntypedStorage._new_shared(size)  # type: ignore[no-untyped-call]
            self._memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
            target = self._memory.numpy()
        for view, (start, end) in zip(views, self._bounds, strict=True):
            target.data[start:end] = view

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self._skeleton, self._memory, self._bounds)


def _unpack(skeleton: bytes, memory: Any, bounds: list[tuple[int, int]]) -> Any:
    data = memory.numpy() if isinstance(memory, torch.Tensor) else np.array(memory)
    return to_tensors(pickle.loads(skeleton, buffers=[data[start:end] for start, end in bounds]))
