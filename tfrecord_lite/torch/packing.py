"""Carrying batches from a worker to the training process in one piece of memory.

Torch gives every tensor a shared-memory file of its own, which costs more than decoding a small
batch. So several batches travel together, with all their arrays in one file.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from dataclasses import dataclass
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


@dataclass
class Packed:
    """NumPy batches that come out of the worker's queue as tensor batches."""

    skeleton: bytes
    memory: Any
    bounds: list[tuple[int, int]]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self.skeleton, self.memory, self.bounds)


class Packer:
    """Packs one worker's batches. Arrays in memory that it has offered stay where they are."""

    def __init__(self) -> None:
        self._pool = Pool()
        self._piece: torch.Tensor | None = None
        self._used = HEADER_BYTES
        # What the last batches needed, and so the next will.
        self._expected = 0

    def offer(self, size: int) -> np.ndarray | None:
        """So many bytes of the piece that will travel next, if they fit."""
        if self._piece is None and self._expected >= _PIPED_BYTES:
            self._piece = self._pool.lend(self._expected)
        if self._piece is None or self._used + size > len(self._piece):
            return None
        start, self._used = self._used, self._used + _aligned(size)
        return self._piece.numpy()[start : start + size]

    def pack(self, batches: list[Any]) -> Packed:
        buffers: list[pickle.PickleBuffer] = []
        skeleton = pickle.dumps(batches, protocol=5, buffer_callback=buffers.append)
        arrays = [np.asarray(buffer.raw()) for buffer in buffers]
        piece, used = self._piece, self._used
        self._piece, self._used = None, HEADER_BYTES
        starts = [0] * len(arrays) if piece is None else _places_in(piece.numpy()[:used], arrays)
        self._expected = used + _room_for(a for a, at in zip(arrays, starts, strict=True) if not at)
        if piece is not None and self._expected <= len(piece):
            return Packed(skeleton, piece, _fill(piece.numpy(), used, arrays, starts))
        size = HEADER_BYTES + _room_for(arrays)
        memory: Any = np.zeros(size, np.uint8) if size < _PIPED_BYTES else self._pool.lend(size)
        bounds = _fill(np.asarray(memory), HEADER_BYTES, arrays, [0] * len(arrays))
        return Packed(skeleton, memory, bounds)


def _room_for(arrays: Iterable[np.ndarray]) -> int:
    return sum(_aligned(len(array)) for array in arrays)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _places_in(memory: np.ndarray, arrays: list[np.ndarray]) -> list[int]:
    """Where each array starts in the memory, or 0 if it lies elsewhere."""
    origin = memory.ctypes.data
    starts = [array.ctypes.data - origin for array in arrays]
    return [start if 0 < start < len(memory) else 0 for start in starts]


def _fill(
    memory: np.ndarray, used: int, arrays: list[np.ndarray], starts: list[int]
) -> list[tuple[int, int]]:
    """Add the arrays that have no place yet, and give the bounds of all."""
    bounds = []
    for array, start in zip(arrays, starts, strict=True):
        if not start:
            start, used = used, used + _aligned(len(array))
            memory[start : start + len(array)] = array
        bounds.append((start, start + len(array)))
    return bounds


def _unpack(skeleton: bytes, memory: Any, bounds: list[tuple[int, int]]) -> Any:
    is_shared = isinstance(memory, torch.Tensor)
    data = borrow(memory) if is_shared else memory
    buffers = [
        data[start:end] if is_shared and end - start >= _COPIED_BYTES else data[start:end].copy()
        for start, end in bounds
    ]
    return to_tensors(pickle.loads(skeleton, buffers=buffers))
