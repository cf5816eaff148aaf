"""Shared memory that a worker fills again once the training process has let go of it.

The kernel takes longer to hand out and zero new shared pages than we take to decode into them. The
first byte of each piece says whether it is lent: the worker sets it, and the borrower clears it.
"""

from __future__ import annotations

import os
import weakref
from collections import deque

import numpy as np
import torch

# Where the data starts, after the flag.
HEADER_BYTES = 64
# A DataLoader has a few parcels of each worker under way. Pieces that stay lent are forgotten.
_MOST_PIECES = 6
_SLACK = 1.25

_forks = 0


class Pool:
    """One worker's pieces."""

    def __init__(self) -> None:
        self._pieces: deque[torch.Tensor] = deque(maxlen=_MOST_PIECES)

    def lend(self, size: int) -> torch.Tensor:
        """At least so many bytes, the header included."""
        for piece in self._pieces:
            if size <= len(piece) <= 4 * size and not piece.numpy()[0]:
                break
        else:
            # As in torch's own collate function: `share_memory_` would allocate and then copy.
            storage = torch.UntypedStorage._new_shared(int(size * _SLACK))  # type: ignore[no-untyped-call]
            piece = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
            self._pieces.append(piece)
        piece.numpy()[0] = True
        return piece


def borrow(piece: torch.Tensor) -> np.ndarray:
    """The piece as an array. It goes back to its worker when the last view of that is gone."""
    data = piece.numpy()
    weakref.finalize(data, _give_back, piece, _forks).atexit = False
    return data


def _give_back(piece: torch.Tensor, forks_before: int) -> None:
    # After a fork, another process has views of it too, and there is no telling for how long.
    if forks_before == _forks:
        piece.numpy()[0] = False


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)
