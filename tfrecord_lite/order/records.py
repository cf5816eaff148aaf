"""Which record stands at each position, where records can be fetched by number.

The data is one endless sequence of *passes*, each of which goes once through all records of a
source. A mixture's sources take turns, each with passes of its own. A plain epoch is one pass, and
any other is the sequence's next stretch. Positions are worked out as they are asked for.

A seed keeps its order in every release. Nothing here may change what it returns.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ..schema.dtypes import Array
from ..schema.splits import ranges, row_ids, splits_of
from .shuffling import ComputedPermutation, Purpose, generator, number_dtype, permutation

# A mixture's sources are put in order for about this many turns at a time.
_TURNS_PER_CHUNK = 1 << 14
# Records are sorted by length in windows of at least this many batches. Evenly spread lengths then
# waste a fiftieth on padding, and a record still has other neighbours in each epoch.
_BATCHES_PER_WINDOW = 50
# A larger source is not shuffled in memory, which would delay each pass in every worker.
MAX_SHUFFLED_RECORDS = 10_000_000


@dataclass
class RecordOrder:
    """The endless sequence. With no seed, nothing in it is random.

    Attributes:
        sizes: The number of records of each source. Records are numbered one source after another.
        weights: Each source's share of the positions, summing to 1. None if there is one source.
        lengths: For each source, the length of each record, if batches are grouped by length.
        batch_size: The size of such a batch.
        joins_passes: Whether a batch may run from one pass into the next.
        max_shuffled: The size past which a source's order is computed position by position.
    """

    sizes: Sequence[int]
    seed: int | None
    weights: Sequence[float] | None
    lengths: Sequence[Array] | None
    batch_size: int
    joins_passes: bool
    max_shuffled: int

    def __post_init__(self) -> None:
        self._first_numbers = splits_of(np.array(self.sizes))
        # For each source, its latest pass and the order of that pass.
        self._passes: dict[int, tuple[int, Array | ComputedPermutation]] = {}

    def records_at(self, positions: Array) -> Array:
        """The record number at each of these rising positions."""
        if self.weights is None:
            return self._draw(0, positions)
        # Sources differ in their lengths, so to group by length they take turns by whole batches.
        turn_size = 1 if self.lengths is None else self.batch_size
        turns, within_turn = np.divmod(positions, turn_size)
        sources, own_turns = self._take_turns(turns, np.array(self.weights))
        draws, numbers = own_turns * turn_size + within_turn, self._first_numbers[sources]
        for source in np.bincount(sources).nonzero()[0].tolist():
            places = (sources == source).nonzero()[0]
            numbers[places] += self._draw(source, draws[places])
        return numbers

    def _draw(self, source: int, draws: Array) -> Array:
        """The source's own number of the record at these rising places in its passes."""
        size = self.sizes[source]
        if self.seed is None and self.lengths is None:
            return draws % size
        numbers = []
        while len(draws):
            pass_number = int(draws[0]) // size
            count = draws.searchsorted((pass_number + 1) * size)
            numbers.append(self._pass(source, pass_number)[draws[:count] - pass_number * size])
            draws = draws[count:]
        return np.concatenate(numbers)

    def _pass(self, source: int, number: int) -> Array | ComputedPermutation:
        if self._passes.get(source, (None,))[0] != number:
            self._passes.pop(source, None)  # Freed before its successor is made.
            self._passes[source] = number, self._new_pass(source, number)
        return self._passes[source][1]

    def _new_pass(self, source: int, number: int) -> Array | ComputedPermutation:
        size = self.sizes[source]
        if self.weights is None:
            random = self._random(Purpose.RECORDS, number)
        else:
            random = self._random(Purpose.PASSES, source, number)
        if random and self.lengths is None and size > self.max_shuffled:
            return ComputedPermutation(size, random)
        order = permutation(size, random) if random else np.arange(size, dtype=number_dtype(size))
        if self.lengths is not None:
            lead = min(size, -number * size % self.batch_size) if self.joins_passes else 0
            _group_by_length(order, self.lengths[source], self.batch_size, lead, random)
        return order

    def _take_turns(self, turns: Array, weights: Array) -> tuple[Array, Array]:
        """The source that has each of these rising turns, and how many turns it has had before."""
        found = []
        while len(turns):
            # Rounding may move a chunk's start by a few turns either way.
            chunk = int(turns[0]) // _TURNS_PER_CHUNK + 1
            while (start := int(_turns_before(chunk, weights).sum())) > turns[0]:
                chunk -= 1
            sources, own_turns = self._chunk(chunk, weights)
            count = turns.searchsorted(start + len(sources))
            places, turns = turns[:count] - start, turns[count:]
            found.append((sources[places], own_turns[places]))
        all_sources, all_own_turns = map(np.concatenate, zip(*found, strict=True))
        return all_sources, all_own_turns

    def _chunk(self, chunk: int, weights: Array) -> tuple[Array, Array]:
        """A source's turn `j` comes at a random time between `j / weight` and `(j + 1) / weight`.

        That holds its share to within a few turns everywhere. With fixed times, equal weights would
        alternate, and one rank could get one source alone.
        """
        first, end = _turns_before(chunk, weights), _turns_before(chunk + 1, weights)
        sources, own_turns = row_ids(end - first), ranges(first, end - first)
        random = self._random(Purpose.TURNS, chunk)
        delays = random.random_sample(len(sources)) if random else 0.5
        order = np.argsort((own_turns + delays) / weights[sources], kind="stable")
        return sources[order], own_turns[order]

    def _random(self, purpose: Purpose, *counters: int) -> np.random.RandomState | None:
        return None if self.seed is None else generator(self.seed, purpose, *counters)


def _turns_before(chunk: int, weights: Array) -> Array:
    """The number of turns that each source has had when the chunk begins."""
    return np.rint(chunk * _TURNS_PER_CHUNK * weights).astype(np.int64)


def _group_by_length(
    order: Array, lengths: Array, batch_size: int, lead: int, random: np.random.RandomState | None
) -> None:
    """Rearrange a pass in place, so that each batch holds records of like length.

    The first `lead` records finish the last batch of the pass before. Whole batches follow, and
    then the `rest`, which begins a batch.
    """
    batches, rest = divmod(len(order) - lead, batch_size)
    windows = max(1, batches // _BATCHES_PER_WINDOW)
    inner_bounds = lead + np.arange(1, windows) * batches // windows * batch_size
    for start, end in pairwise([0, *inner_bounds.tolist(), len(order)]):
        window = order[start:end]
        window[:] = window[np.argsort(lengths[window], kind="stable")]
    if random is None:
        return
    # Take the lead and the rest from random places in their windows. Otherwise the rest would be
    # the longest records, and `drop_last` would drop the same ones in every epoch.
    before, after = random.randint(batches // windows + 1, size=2, dtype=np.int64) * batch_size
    head, tail = order[: lead + before], order[len(order) - rest - after :]
    head[:] = np.roll(head, lead)
    tail[:] = np.roll(tail, -rest)
    whole = order[lead : len(order) - rest].reshape(batches, batch_size)
    whole[:] = whole[permutation(batches, random)]
