"""Random orders, as pure functions of the seed and the epoch.

A seed keeps its order in every release, and saved loader states depend on that. Nothing here may
change what it returns.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np

from ..limits import optional_number
from ..schema.dtypes import Array

_Item = TypeVar("_Item")
_DRAWS_AT_A_TIME = 1024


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


def seed_or_new(seed: int | None) -> int:
    checked = optional_number("seed", seed, least=None)
    return int.from_bytes(os.urandom(8), "little") if checked is None else checked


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


def mix(
    iterables: Iterable[Iterable[_Item]], weights: Sequence[float], *, seed: int | None = None
) -> Iterator[_Item]:
    """Draw each item from one of the iterables, chosen by weight.

    One that ends drops out and the rest go on. One of weight 0 is never drawn from.

    Args:
        iterables: The sources, such as the results of `read`.
        weights: One for each source. They need not sum to 1.
        seed: Fixes the draws. With None, each call has new ones.

    Returns:
        An iterator over the items of the sources.

    Raises:
        ValueError: If the weights do not match the sources, are negative, or are all zero.

    Example:
        >>> sorted(tfr.mix(["ab", "c"], [3, 1], seed=0))
        ['a', 'b', 'c']
    """
    sources = list(iterables)
    shares = to_weights(weights, len(sources), "iterables")
    return _draw(list(map(iter, sources)), shares, generator(seed_or_new(seed), Purpose.MIX))


def to_weights(weights: Any, count: int, noun: str) -> np.ndarray:
    """One weight for each of `count` things, as floats."""
    checked = np.array(weights, float)
    if checked.shape != (count,):
        raise ValueError(f"give one weight for each of the {count} {noun}, not {weights!r}")
    if not (np.isfinite(checked).all() and (checked >= 0).all() and (checked.any() or not count)):
        raise ValueError(f"weights are finite, not negative and not all zero, unlike {weights!r}")
    return checked


def _draw(
    iterators: list[Iterator[_Item]], shares: np.ndarray, random: np.random.RandomState
) -> Iterator[_Item]:
    while shares.any():
        choices = random.choice(len(shares), _DRAWS_AT_A_TIME, p=shares / shares.sum())
        for choice in choices.tolist():
            try:
                item = next(iterators[choice])
            except StopIteration:
                shares[choice] = 0
                break
            yield item
