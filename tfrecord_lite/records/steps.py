"""`StepReader`: the steps of episodes as records by number, each read from its own bytes alone."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from copy import copy
from functools import cached_property

import numpy as np

from ..codec.steps.assembling import assemble
from ..codec.steps.layout import PAD_SUFFIX, StepDecoder
from ..codec.steps.locating import checksums
from ..codec.wire.frames import HEADER_BYTES
from ..codec.wire.spans import Bytes, Spans
from ..errors import CorruptRecordError, quoted
from ..schema.dtypes import Array
from ..schema.splits import row_holding, splits_of
from ..storage.files import State
from ..storage.ranges import read_spans
from .blocks import Block, Event, in_order
from .frames_at import Origins
from .random_access import RandomAccess
from .step_index import StepIndex


class StepReader(RandomAccess):
    """Gives each step as a short episode. Its origin, as errors name it, is its episode's."""

    def __init__(self, episodes: RandomAccess, decoder: StepDecoder, index: StepIndex) -> None:
        self._episodes, self._decoder, self._index = episodes, decoder, index
        self._splits = splits_of(index.steps)
        self.files, self.names, self.checksums = episodes.files, episodes.names, episodes.checksums
        # The keys to read, by their place in `decoder.stored`.
        self._wanted = list(range(len(decoder.stored)))

    def __len__(self) -> int:
        return int(self._splits[-1])

    @cached_property
    def mean_size(self) -> float:  # type: ignore[override]
        sample = np.arange(0, len(self), len(self) // 256 + 1)
        return float(self.size_of(sample).sum()) / max(1, len(sample))

    def only(self, keys: Collection[str]) -> StepReader:
        reader = copy(self)
        vars(reader).pop("mean_size", None)
        stored = self._decoder.stored
        reader._wanted = [n for n in self._wanted if stored[n][0].request.key in keys] or [0]
        return reader

    def size_of(self, indices: Array) -> Array:
        cells = np.hstack(self._cell_numbers(*self._places(indices)))
        return self._index.cells["length"][cells].clip(0).sum(axis=1, dtype=np.int64)  # type: ignore[no-any-return]

    def origins(self, indices: Array) -> Origins:
        return self._episodes.origins(row_holding(self._splits, indices))

    def read(self, indices: Array) -> Iterator[Event]:
        episodes, steps = self._places(indices)
        origins, by_key = self._episodes.origins(episodes), self._cell_numbers(episodes, steps)
        buffer, spans, is_changed = self._read_cells(np.hstack(by_key), origins)
        columns = splits_of(np.array([numbers.shape[1] for numbers in by_key]))
        keys = [self._decoder.stored[number][0] for number in self._wanted]
        cells = [(key, spans[:, columns[n] : columns[n + 1]]) for n, key in enumerate(keys)]
        flags = {
            name + PAD_SUFFIX: self._within(episodes, steps, window) != steps[:, None] + window
            for name, window in self._decoder.windows.items()
        }
        block = Block(*assemble(buffer, cells, flags, len(indices)), self.names, *origins)
        errors = {}
        for row in np.flatnonzero(is_changed.any(axis=1)).tolist():
            key = keys[row_holding(columns, is_changed[row].argmax())].request.key
            errors[row] = block.locate(_changed_error(key, steps[row]), row)
            errors[row].kind, errors[row].size = "payload", int(block.payloads.lengths[row])
        return in_order(block, np.arange(len(block)), errors)

    def describe(self) -> str:
        return f"{self._episodes.describe()}, as {len(self)} steps"

    def to_state(self) -> State:
        return {"kind": "steps", "episodes": self._episodes.to_state(), "index": vars(self._index)}

    def _places(self, indices: Array) -> tuple[Array, Array]:
        """The episode of each step, and its number within that."""
        episodes = row_holding(self._splits, indices)
        return episodes, indices.astype(np.int64) - self._splits[episodes]

    def _within(self, episodes: Array, steps: Array, window: tuple[int, ...]) -> Array:
        """The steps of each one's window. Past an episode's ends, the edge step repeats."""
        last = self._index.steps[episodes, None] - 1
        return np.minimum(np.maximum(steps[:, None] + window, 0), last)  # type: ignore[no-any-return]

    def _cell_numbers(self, episodes: Array, steps: Array) -> list[Array]:
        """For each wanted key, an array `[steps, window]` of places in the index's cells."""
        stored = self._decoder.stored
        firsts, counts = self._index.first_cells[episodes, None], self._index.steps[episodes, None]
        repeated = sum(key.storage == "repeated" for key, _ in stored)
        return [
            firsts + n
            if n < repeated
            else firsts
            + repeated
            + (n - repeated) * counts
            + self._within(episodes, steps, stored[n][1])
            for n in self._wanted
        ]

    def _read_cells(self, numbers: Array, origins: Origins) -> tuple[Bytes, Spans, Array]:
        """Read each cell once. Returns a buffer, and each cell's span and whether it changed."""
        distinct, firsts, places = np.unique(
            numbers.ravel(), return_index=True, return_inverse=True
        )
        cells, rows = self._index.cells[distinct], firsts // numbers.shape[1]
        files, lengths = origins.files[rows], cells["length"].astype(np.int64)
        stored = Spans(origins.offsets[rows] + HEADER_BYTES + cells["start"], lengths)
        order = np.lexsort((stored.starts, files))
        order = order[lengths[order] > 0]
        starts, is_changed = np.zeros(len(cells), np.int64), np.zeros(len(cells), bool)
        buffer, starts[order] = read_spans(self.files, files[order], stored[order])
        spans = Spans(starts, lengths)
        is_changed[order] = checksums(buffer, spans[order]) != cells["crc"][order]
        places = places.reshape(numbers.shape)
        return buffer, spans[places], is_changed[places]


def _changed_error(key: str, step: int) -> CorruptRecordError:
    return CorruptRecordError(
        f"the bytes of {quoted(key)} for step {step} are not those that were indexed, so the file "
        "has been damaged or changed since.",
        key=key,
    )
