"""Random orders, as pure functions of the seed and the epoch.

A seed keeps its order in every release, and saved loader states depend on that. Nothing here may
change what it returns.
"""

from __future__ import annotations

import math
from enum import IntEnum

import numpy as np

from ..schema.dtypes import Array


class Purpose(IntEnum):
    """Gives each use of one seed and epoch random numbers of its own."""

    RECORDS = 0
    FILES = 1
    WINDOWS = 2
    MIX = 3
    PASSES = 4
    TURNS = 5
    SPLIT = 6


def generator(seed: int, purpose: Purpose, *counters: int) -> np.random.RandomState:
    """RandomState is the only generator whose streams NumPy keeps the same in every version."""
    words = [half for number in (seed, *counters) for half in divmod(number % 2**64, 2**32)]
    return np.random.RandomState([int(purpose), *words])


def number_dtype(count: int) -> type[np.uint32 | np.int64]:
    """The dtype for the numbers of `count` records. It is narrow, since there is one a record."""
    return np.uint32 if count < 2**32 else np.int64


def permutation(count: int, random: np.random.RandomState) -> Array:
    order = np.arange(count, dtype=number_dtype(count))
    random.shuffle(order)
    return order


class ComputedPermutation:
    """A random order of `count` numbers that takes no memory, and no time to make.

    It is a Feistel network. A number is split into two digits, and each round adds a hash of one
    digit to the other, which can be undone and so sends no two numbers to one place. The digits
    hold a little more than `count`, and a result past it is sent through again.
    """

    _ROUNDS = 6

    def __init__(self, count: int, random: np.random.RandomState) -> None:
        self._count, self._base = count, np.uint64(math.isqrt(count - 1) + 1)
        self._keys = random.randint(0, 2**63, self._ROUNDS, np.uint64)

    def __getitem__(self, places: Array) -> Array:
        numbers = self._scrambled(places.astype(np.uint64))
        while len(outside := (numbers >= self._count).nonzero()[0]):
            numbers[outside] = self._scrambled(numbers[outside])
        return numbers.astype(np.int64)

    def _scrambled(self, numbers: Array) -> Array:
        high, low = np.divmod(numbers, self._base)
        for key in self._keys:
            hashed = (low + key) * np.uint64(0x9E3779B97F4A7C15)
            # Multiplication only moves differences to higher bits, so fold the high half back in.
            hashed = (hashed ^ (hashed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
            high, low = low, (high + (hashed >> np.uint64(32))) % self._base
        joined: Array = high * self._base + low
        return joined


def random_parts(sizes: list[int], seed: int) -> list[Array]:
    """The numbers up to `sum(sizes)`, divided at random into parts of these sizes, each sorted."""
    order = permutation(sum(sizes), generator(seed, Purpose.SPLIT))
    return [np.sort(part) for part in np.split(order, np.cumsum(sizes[:-1], dtype=np.int64))]


def file_order(files: list[int], seed: int | None, *counters: int) -> list[int]:
    """Some files in the order in which a pass streams them. With no seed, they stay as they are."""
    if seed is None:
        return files
    order = permutation(len(files), generator(seed, Purpose.FILES, *counters))
    return [files[place] for place in order.tolist()]
